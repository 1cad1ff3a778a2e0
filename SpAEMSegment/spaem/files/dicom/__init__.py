"""DICOM in and out. pydicom loads only when a file needs it."""

from spaem.files.dicom.discovery import (
    filter_dicom_files,
    find_dicom_files,
    group_into_scans,
    is_dicom,
    list_series_files,
    read_outlines_header,
)
from spaem.files.dicom.outlines import read_outlines
from spaem.files.dicom.pairing import find_outline_pairings, find_referenced_scan, read_scan_containing
from spaem.files.dicom.series import Series, read_series
from spaem.files.dicom.source import DicomSource

__all__ = [
    "DicomSource",
    "Series",
    "filter_dicom_files",
    "find_dicom_files",
    "find_outline_pairings",
    "find_referenced_scan",
    "group_into_scans",
    "is_dicom",
    "list_series_files",
    "read_outlines",
    "read_outlines_header",
    "read_scan_containing",
    "read_series",
]

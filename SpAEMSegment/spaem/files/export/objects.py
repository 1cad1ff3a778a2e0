"""Assembly of all the DICOM objects of one export. Importing this module imports pydicom."""

import importlib.util
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.editing.structures import OtherStructure
from spaem.files.dicom.source import DicomSource, has_source_geometry
from spaem.files.export.calibrated import create_calibrated_copy
from spaem.files.export.datasets import encode_dataset
from spaem.files.export.document import build_pdf_document
from spaem.files.export.segments import ExportedSegment, list_segments
from spaem.files.export.series import ReferencedSeries
from spaem.files.export.structure_set import encode_structure_set
from spaem.measure import Report, Structure

_VOLUME_TOLERANCE = 0.01
_SCAN_ID_LENGTH = 8


def has_highdicom() -> bool:
    return importlib.util.find_spec("highdicom") is not None


def encode_objects(
    scans: Sequence[tuple[Image, DicomSource]],
    labelmaps: Sequence[Image],
    report: Report,
    other_structures: Sequence[OtherStructure],
    assisted: bool,
) -> dict[Path, bytes]:
    """Return the content of each file by its relative path. Without highdicom there is no SEG or SR."""
    export_time = datetime.now()
    # One still of a pair has none of the pair's sizes.
    outline_report = replace(report, structures=(Structure(1, report.total.name, 1),)) if report.views else report
    files: dict[Path, bytes] = {}
    all_series, all_segments = [], []
    for index, ((scan, source), labels) in enumerate(zip(scans, labelmaps, strict=True)):
        series = ReferencedSeries.from_source(scan, source, export_time)
        if not (has_source_geometry(scan) and series.uid):
            axes = np.linalg.solve(labels.directions, report.axes[index]) if report.axes else None
            series, slice_files = create_calibrated_copy(series, axes)
            directory = Path(f"series-{_get_scan_id(series)}")
            files |= {directory / f"{number:04}.dcm": content for number, content in enumerate(slice_files, 1)}
        if not report.views:
            _check_volume(scan, labels, report)
        all_series.append(series)
        all_segments.append(list_segments(series, labels, outline_report, other_structures, assisted))

    document = build_pdf_document(all_series, labelmaps, all_segments[0], report)
    files[Path(f"pdf-{_get_scan_id(all_series[0])}.dcm")] = encode_dataset(document)
    for series, segments in zip(all_series, all_segments, strict=True):
        files[Path(f"rtstruct-{_get_scan_id(series)}.dcm")] = encode_structure_set(series, segments, report)
    return files | _encode_seg_and_sr(all_series, all_segments, labelmaps, report) if has_highdicom() else files


def _get_scan_id(series: ReferencedSeries) -> str:
    return series.scan_uid[-_SCAN_ID_LENGTH:]


def _check_volume(scan: Image, labels: Image, report: Report) -> None:
    voxel_count = sum(np.count_nonzero(labels.array == structure.value) for structure in report.structures)
    volume_ml = voxel_count * scan.voxel_mm3 / 1000
    if not math.isclose(volume_ml, report.total.volume_ml or volume_ml, rel_tol=_VOLUME_TOLERANCE):
        raise InputError(f"{labels.name}: has another volume on the scan's own slices; it may reach beyond them")


def _encode_seg_and_sr(
    all_series: list[ReferencedSeries],
    all_segments: list[list[ExportedSegment]],
    labelmaps: Sequence[Image],
    report: Report,
) -> dict[Path, bytes]:
    from spaem.files.export.measurements import SegmentedScan, build_measurement_report
    from spaem.files.export.segmentation import build_segmentation

    logger = logging.getLogger("highdicom")
    level = logger.level
    logger.setLevel(logging.ERROR)  # Slicer's log must not be written from a worker thread.
    try:
        scans = [
            SegmentedScan(series, segments, build_segmentation(series, segments, report.approval), labels)
            for series, segments, labels in zip(all_series, all_segments, labelmaps, strict=True)
        ]
        files = {Path(f"seg-{_get_scan_id(scan.series)}.dcm"): encode_dataset(scan.segmentation) for scan in scans}
        document = build_measurement_report(scans, report)
    finally:
        logger.setLevel(level)
    return files | {Path(f"sr-{_get_scan_id(all_series[0])}.dcm"): encode_dataset(document)}

"""Reading and writing what users have. SimpleITK and pydicom load only when a file needs them."""

from spaem.files.case_tables import read_boxes, read_points, read_psa
from spaem.files.cases import CaseFiles, find_cases, match_labels, read_case
from spaem.files.export import export_dicom
from spaem.files.images import find_loaded_calibration, read_image, read_panes
from spaem.files.labels import read_labels, read_mask
from spaem.files.priors import read_prior, write_prior
from spaem.files.styles import SegmentStyle, get_segment_style
from spaem.files.tables import write_table
from spaem.files.writing import check_output, write_bytes, write_image, write_labels

__all__ = [
    "CaseFiles",
    "SegmentStyle",
    "check_output",
    "export_dicom",
    "find_cases",
    "find_loaded_calibration",
    "get_segment_style",
    "match_labels",
    "read_boxes",
    "read_case",
    "read_image",
    "read_labels",
    "read_mask",
    "read_panes",
    "read_points",
    "read_prior",
    "read_psa",
    "write_bytes",
    "write_image",
    "write_labels",
    "write_prior",
    "write_table",
]

"""DICOM segmentations and RT structure sets, read as masks on a scan."""

from dataclasses import replace

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files.dicom import references
from spaem.files.dicom.header import Header
from spaem.files.dicom.pairing import find_referenced_scan
from spaem.files.dicom.rtstruct import read_structure_set
from spaem.files.dicom.seg import read_segmentation
from spaem.files.dicom.segments import LazySegment
from spaem.files.dicom.source import DicomSource, has_source_geometry


def read_outlines(header: Header, scan: Image | None, whole: bool = False) -> tuple[Image, list[LazySegment]]:
    """Return a grid and the segments on it.

    The grid is that of `scan` if one is given, and `whole` extends it to hold the contours that reach beyond it.
    """
    if scan is not None and isinstance(scan.source, DicomSource):
        if _is_on_rotated_copy(header, scan.source):
            copy = find_referenced_scan(header)
            if copy is None or copy.shape != scan.shape:
                raise InputError(f"{header.path}: lies on a rotated copy of {scan.name}; keep that series beside it")
            return replace(scan, name=str(header.path)), read_outlines(header, copy)[1]
        frame_uids = references.get_frame_of_reference_uids(header)
        if frame_uids and has_source_geometry(scan) and scan.source.series["FrameOfReferenceUID"] not in frame_uids:
            raise InputError(f"{header.path}: was drawn in another frame of reference than {scan.name}")
    is_segmentation = header.get("Modality") == "SEG"
    grid, segments = read_segmentation(header, scan) if is_segmentation else read_structure_set(header, scan, whole)
    return replace(grid, name=str(header.path)), segments


def _is_on_rotated_copy(header: Header, source: DicomSource) -> bool:
    """Return whether the outlines were exported for `source`, on a copy that has its voxels but other coordinates."""
    return (
        header.get("PositionReferenceIndicator") == references.REORIENTED_INDICATOR
        and source.slices[0].uid in references.get_original_instance_uids(header)
        and source.slices[0].uid not in references.get_referenced_instance_uids(header)
    )

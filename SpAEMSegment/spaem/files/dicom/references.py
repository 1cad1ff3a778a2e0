"""The UIDs by which a segmentation or a structure set refers to its scan."""

from typing import TYPE_CHECKING

from spaem.files.dicom.header import Header

if TYPE_CHECKING:
    from pydicom import Dataset

REORIENTED_INDICATOR = "SPAEM PROBE POSTERIOR"
"""The Position Reference Indicator of a calibrated copy that is rotated from its source, and of its outlines."""


def get_frame_of_reference_uids(header: Header) -> set[str]:
    items = [header, *(header.get("ReferencedFrameOfReferenceSequence") or [])]
    uids = {item.get("FrameOfReferenceUID") for item in items}
    uids |= {roi.get("ReferencedFrameOfReferenceUID") for roi in header.get("StructureSetROISequence") or []}
    return set(filter(None, uids))


def get_referenced_series_uid(header: Header) -> str | None:
    """Return the UID of the series that the outlines lie on."""
    return _get_series_item(header).get("SeriesInstanceUID") or None


def get_referenced_instance_uids(header: Header) -> set[str]:
    """Return the UIDs of the images that the outlines lie on."""
    series = _get_series_item(header)
    return _collect_instance_uids(series.get("ContourImageSequence") or series.get("ReferencedInstanceSequence"))


def get_original_instance_uids(header: Header) -> set[str]:
    """Return the UIDs of the images that the outlines were derived from, which a calibrated copy may stand in for."""
    return _collect_instance_uids(header.get("SourceImageSequence"))


def _collect_instance_uids(items: "list[Dataset] | None") -> set[str]:
    return {uid for item in items or [] if (uid := item.get("ReferencedSOPInstanceUID"))}


def _get_series_item(header: Header) -> "Dataset":
    from pydicom import Dataset

    items = [
        series
        for frame in header.get("ReferencedFrameOfReferenceSequence") or []
        for study in frame.get("RTReferencedStudySequence") or []
        for series in study.get("RTReferencedSeriesSequence") or []
    ]
    return next(iter(items or header.get("ReferencedSeriesSequence") or []), Dataset())

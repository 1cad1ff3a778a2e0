"""Writer of the DICOM segmentation."""

import highdicom
import numpy as np
from pydicom.dataset import Dataset
from pydicom.sr.coding import Code

from spaem import __version__
from spaem.files.dicom.source import LOSSY_COMPRESSION_KEYWORDS, REQUIRED_STUDY_KEYWORDS
from spaem.files.export.datasets import (
    MANUFACTURER,
    create_code_item,
    create_item,
    create_reference_item,
    generate_uid,
    truncate_text,
)
from spaem.files.export.segments import ExportedSegment
from spaem.files.export.series import ReferencedSeries, SeriesNumber
from spaem.files.styles import Concept
from spaem.measure.approval import Approval, format_approval_status

_ALGORITHM_FAMILY = Code("123110", "DCM", "Artificial Intelligence")


def build_segmentation(series: ReferencedSeries, segments: list[ExportedSegment], approval: Approval | None) -> Dataset:
    """Return a binary SEG. Empty frames are kept, so that every reader restores the scan's whole grid."""
    frame_order = np.argsort([reference.frame or 0 for reference in series.slices], kind="stable")
    dataset = highdicom.seg.Segmentation(
        _create_source_images(series, frame_order), _stack_masks(segments)[frame_order], "BINARY",
        list(map(_describe_segment, segments)), series_instance_uid=generate_uid(), series_number=1,
        sop_instance_uid=generate_uid(), instance_number=1, manufacturer=MANUFACTURER,
        manufacturer_model_name=MANUFACTURER, software_versions=__version__, device_serial_number="none",
        content_label="SPAEM", content_description=truncate_text(format_approval_status(approval)),
        omit_empty_frames=False,
    )  # fmt: skip
    dataset.ReferencedSeriesSequence.extend(series.create_original_series_items())
    dataset.SourceImageSequence.extend(map(create_reference_item, series.original_instances))
    return series.set_common_attributes(dataset, SeriesNumber.SEG, f"{MANUFACTURER} segmentation")


def convert_concept(concept: Concept) -> Code:
    return Code(concept.value, concept.scheme, concept.meaning)


def create_placeholder_header(series: ReferencedSeries, **attributes: object) -> Dataset:
    """Return a header for highdicom to copy from. Its patient is empty, as highdicom rejects nonconforming values."""
    study_uid = series.source.study["StudyInstanceUID"]
    return create_item(**dict.fromkeys(REQUIRED_STUDY_KEYWORDS, "") | {"StudyInstanceUID": study_uid} | attributes)


def _stack_masks(segments: list[ExportedSegment]) -> np.ndarray:
    """Return a labelmap (k, j, i) of segment numbers or, if segments overlap, their masks as (k, j, i, segment)."""
    labelmap = np.zeros(segments[0].mask.shape, np.min_scalar_type(len(segments)))
    for segment in segments:
        labelmap[segment.mask] = segment.number
    if np.count_nonzero(labelmap) == sum(np.count_nonzero(segment.mask) for segment in segments):
        return labelmap
    return np.moveaxis(np.array([segment.mask for segment in segments], np.uint8), 0, -1)


def _describe_segment(segment: ExportedSegment) -> highdicom.seg.SegmentDescription:
    style, site = segment.style, segment.site
    algorithm = highdicom.AlgorithmIdentificationSequence(MANUFACTURER, _ALGORITHM_FAMILY, __version__)
    description = highdicom.seg.SegmentDescription(
        segment.number, segment.name, convert_concept(style.category), convert_concept(style.property_type),
        segment.algorithm_type, None if segment.algorithm_type == "MANUAL" else algorithm, segment.tracking_uid,
        segment.name,
        anatomic_regions=[convert_concept(site)] if site and site != style.property_type else None,
        display_color=highdicom.color.CIELabColor.from_rgb(*(round(255 * channel) for channel in style.colour)),
    )  # fmt: skip
    if style.laterality:
        (property_type,) = description.SegmentedPropertyTypeCodeSequence
        property_type.SegmentedPropertyTypeModifierCodeSequence = [create_code_item(style.laterality)]
    return description


def _create_source_images(series: ReferencedSeries, frame_order: np.ndarray) -> list[Dataset]:
    """Return the parts of the series' headers that highdicom reads. `frame_order` is the slice of each frame."""
    first = series.slices[0]
    shared: dict[str, object] = {
        "SOPClassUID": first.sop_class, "SOPInstanceUID": first.uid, "SeriesInstanceUID": series.uid, "Modality": "OT",
        "FrameOfReferenceUID": series.frame_of_reference_uid, "PositionReferenceIndicator": series.position_reference,
        "Rows": series.scan.shape[1], "Columns": series.scan.shape[2],
        **series.get_source_attributes(("Modality", *LOSSY_COMPRESSION_KEYWORDS)),
    }  # fmt: skip
    if first.frame is None:
        shared |= series.get_pixel_measures() | {"ImageOrientationPatient": series.get_orientation()}
        return [
            create_placeholder_header(
                series, **shared | {"SOPInstanceUID": reference.uid, "ImagePositionPatient": series.get_position(index)}
            )
            for index, reference in enumerate(series.slices)
        ]
    shared_group = create_item(
        PixelMeasuresSequence=[create_item(**series.get_pixel_measures())],
        PlaneOrientationSequence=[create_item(ImageOrientationPatient=series.get_orientation())],
    )
    frame_groups = [
        create_item(PlanePositionSequence=[create_item(ImagePositionPatient=series.get_position(index))])
        for index in frame_order
    ]
    shared |= {"SharedFunctionalGroupsSequence": [shared_group], "PerFrameFunctionalGroupsSequence": frame_groups}
    return [create_placeholder_header(series, NumberOfFrames=len(frame_groups), **shared)]

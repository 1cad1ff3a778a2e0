"""Writer of the RT structure set, for planning systems."""

import struct
from functools import cache

import numpy as np
from pydicom.dataset import Dataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from spaem.files import styles
from spaem.files.dicom.contours import trace_contours
from spaem.files.export.datasets import (
    MANUFACTURER,
    create_code_item,
    create_item,
    create_reference_item,
    encode_dataset,
    format_decimals,
    generate_uid,
    set_attributes,
    truncate_text,
)
from spaem.files.export.segments import ExportedSegment
from spaem.files.export.series import ReferencedSeries, SeriesNumber
from spaem.measure import Report

_DETACHED_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
_SHORT_TEXT_BYTES = 1024
_ITEM_TAG, _POINT_COUNT_TAG, _CONTOUR_DATA_TAG = (0xFFFE, 0xE000), (0x3006, 0x0046), (0x3006, 0x0050)


def encode_structure_set(series: ReferencedSeries, segments: list[ExportedSegment], report: Report) -> bytes:
    """Return the file in implicit VR, which every planning system accepts and which does not limit a contour's size."""
    image_items = list(map(create_reference_item, series.slices))
    study_item = create_item(
        ReferencedSOPClassUID=_DETACHED_STUDY_CLASS,
        ReferencedSOPInstanceUID=series.source.study["StudyInstanceUID"],
        RTReferencedSeriesSequence=[create_item(SeriesInstanceUID=series.uid, ContourImageSequence=image_items)],
    )
    frame_item = create_item(FrameOfReferenceUID=series.frame_of_reference_uid, RTReferencedStudySequence=[study_item])
    dataset = create_item(
        SOPClassUID=RTStructureSetStorage, SOPInstanceUID=generate_uid(), Modality="RTSTRUCT", OperatorsName="",
        InstanceNumber=1, StructureSetLabel=MANUFACTURER, StructureSetDate=f"{series.export_time:%Y%m%d}",
        StructureSetTime=f"{series.export_time:%H%M%S}", ApprovalStatus="UNAPPROVED",
        FrameOfReferenceUID=series.frame_of_reference_uid, PositionReferenceIndicator=series.position_reference,
        ReferencedFrameOfReferenceSequence=[frame_item],
        StructureSetROISequence=[_create_roi_item(series, segment) for segment in segments],
        ROIContourSequence=[_create_contours_item(series, segment, image_items) for segment in segments],
        RTROIObservationsSequence=[_create_observation_item(segment, report) for segment in segments],
    )  # fmt: skip
    if approval := report.approval:
        dataset.ApprovalStatus, dataset.ReviewerName = "APPROVED", truncate_text(approval.by)
        dataset.ReviewDate, dataset.ReviewTime = f"{approval.time:%Y%m%d}", f"{approval.time:%H%M%S}"
    if report.flags:
        messages = " ".join(flag.message for flag in report.flags)
        dataset.StructureSetDescription = truncate_text(messages, _SHORT_TEXT_BYTES)
    if series.original_instances:
        dataset.SourceImageSequence = list(map(create_reference_item, series.original_instances))
    series.set_common_attributes(dataset, SeriesNumber.RTSTRUCT, f"{MANUFACTURER} contours")
    return encode_dataset(dataset, ImplicitVRLittleEndian)


def _create_roi_item(series: ReferencedSeries, segment: ExportedSegment) -> Dataset:
    item = create_item(
        ROINumber=segment.number, ReferencedFrameOfReferenceUID=series.frame_of_reference_uid, ROIName=segment.name,
        ROIGenerationAlgorithm=segment.algorithm_type, ROIGenerationDescription=MANUFACTURER,
    )  # fmt: skip
    volume_ml = segment.structure.volume_ml
    return set_attributes(item, ROIVolume=format_decimals([volume_ml])[0]) if volume_ml else item


def _create_observation_item(segment: ExportedSegment, report: Report) -> Dataset:
    style = segment.style
    if style.category == styles.RT_TARGET:
        interpreted_type = style.property_type.meaning  # PTV, CTV and GTV are also defined terms.
    elif style.category == styles.ALTERED_STRUCTURE:
        interpreted_type = "" if report.tissue else "GTV"  # Abnormal tissue in a brain may be an infarct or a cavity.
    else:
        interpreted_type = "ORGAN"
    code_item = create_code_item(style.property_type)
    if style.laterality:
        code_item.SegmentedPropertyTypeModifierCodeSequence = [create_code_item(style.laterality)]
    return create_item(
        ObservationNumber=segment.number, ReferencedROINumber=segment.number, RTROIInterpretedType=interpreted_type,
        ROIInterpreter="", RTROIIdentificationCodeSequence=[code_item],
        SegmentedPropertyCategoryCodeSequence=[create_code_item(style.category)],
    )  # fmt: skip


def _create_contours_item(series: ReferencedSeries, segment: ExportedSegment, image_items: list[Dataset]) -> Dataset:
    """A brain has ten thousand contours and half a million points, and pydicom would create an object for each.

    Implicit VR writes no types, so the sequence can be given as bytes that are already encoded.
    """
    matrix = series.ijk_to_lps

    @cache
    def encode_prefix(slice_index: int) -> bytes:
        file = DicomBytesIO()
        file.is_little_endian = file.is_implicit_VR = True
        item = create_item(ContourImageSequence=[image_items[slice_index]], ContourGeometricType="CLOSED_PLANAR")
        write_dataset(file, item)
        return file.getvalue()

    def encode_contour(polygon: np.ndarray) -> bytes:
        points = polygon[:, ::-1] @ matrix[:3, :3].T + matrix[:3, 3]
        data = _encode_element(_CONTOUR_DATA_TAG, (b"%.4f\\" * points.size % tuple(points.ravel().tolist()))[:-1])
        point_count = _encode_element(_POINT_COUNT_TAG, b"%d" % len(points))
        return _encode_element(_ITEM_TAG, encode_prefix(int(polygon[0, 0])) + point_count + data)

    # With its planes stated, a reader knows that the structure is absent from a slice that has no contour.
    measures, (slice_count, row_count, column_count) = series.get_pixel_measures(), series.scan.shape
    planes_item = create_item(
        PixelSpacing=measures["PixelSpacing"], SpacingBetweenSlices=measures["SpacingBetweenSlices"],
        ImageOrientationPatient=series.get_orientation(), ImagePositionPatient=series.get_position(0),
        NumberOfFrames=slice_count, Rows=row_count, Columns=column_count,
    )  # fmt: skip
    item = create_item(
        ReferencedROINumber=segment.number,
        ROIDisplayColor=[round(255 * channel) for channel in segment.style.colour],
        SourcePixelPlanesCharacteristicsSequence=[planes_item],
    )
    polygons = sorted(trace_contours(segment.mask), key=lambda polygon: polygon[0, 0])
    item.add_new("ContourSequence", "OB", b"".join(map(encode_contour, polygons)))
    return item


def _encode_element(tag: tuple[int, int], value: bytes) -> bytes:
    padding = len(value) % 2
    return struct.pack("<HHI", *tag, len(value) + padding) + value + b" " * padding

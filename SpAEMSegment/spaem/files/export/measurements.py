"""Writer of the TID 1500 measurement report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from highdicom import sr
from pydicom.dataset import Dataset
from pydicom.sr.coding import Code

from spaem import __version__
from spaem.core.image import Image
from spaem.files.dicom.source import SliceReference
from spaem.files.export.datasets import (
    MANUFACTURER,
    create_item,
    create_reference_item,
    derive_uid,
    generate_uid,
    truncate_text,
)
from spaem.files.export.quantities import PRIVATE_SCHEME, VOLUME, Measurement, arrange_groups
from spaem.files.export.segmentation import convert_concept, create_placeholder_header
from spaem.files.export.segments import ExportedSegment
from spaem.files.export.series import ReferencedSeries, SeriesNumber, list_instances
from spaem.files.export.study import is_valid_uid
from spaem.files.styles import Concept
from spaem.measure import Report
from spaem.measure.diameters import Diameter

_VOXEL_SUM_METHOD = Code("126030", "DCM", "Sum of segmented voxel method for volume")
_TWO_PLANE_METHOD = Code("two_planes", PRIVATE_SCHEME, "Shape model fitted to a transverse and a sagittal outline")
_COMMENT = Code("121106", "DCM", "Comment")
_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
_DEVICE = sr.CodedConcept("121007", "DCM", "Device")

type _Group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations | sr.MeasurementsAndQualitativeEvaluations
type _Evidence = dict[tuple[str, str], list[SliceReference]]
"""Instances by study UID and series UID."""


@dataclass(frozen=True)
class SegmentedScan:
    """One scan with its SEG. `labels` lie on its voxels, in the coordinates in which they were measured."""

    series: ReferencedSeries
    segments: list[ExportedSegment]
    segmentation: Dataset
    labels: Image


def build_measurement_report(scans: Sequence[SegmentedScan], report: Report) -> Dataset:
    """Return the SR of one scan, or of the two stills of a pair."""
    series, segments = scans[0].series, scans[0].segments
    groups = []
    for segment, measurements in zip(segments, arrange_groups(report, [] if report.views else segments), strict=False):
        group = _create_pair_group(segment) if report.views else _create_segment_group(scans[0], segment)
        # highdicom admits no coordinates in a segment's group, although TID 1419 is extensible.
        for measurement in measurements:
            group[0].ContentSequence.extend(_create_numeric_item(measurement, scans, is_pair=bool(report.views)))
        # Every group has the warnings, so that no measurement is copied without them.
        for flag in report.flags:
            group[0].ContentSequence.append(sr.TextContentItem(_COMMENT, f"Warning: {flag.message}", "CONTAINS"))
        groups.append(group)

    evidence = _list_evidence(scans)
    headers = [
        create_item(
            StudyInstanceUID=series.source.study["StudyInstanceUID"], SeriesInstanceUID=uid,
            SOPClassUID=instance.sop_class, SOPInstanceUID=instance.uid,
        )
        for (_, uid), instances in evidence.items()
        for instance in instances
    ]  # fmt: skip
    headers[0].update(create_placeholder_header(series))  # highdicom copies the patient from the first.
    device = sr.DeviceObserverIdentifyingAttributes(derive_uid(f"({MANUFACTURER!r},)"), MANUFACTURER, MANUFACTURER)
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(_DEVICE, device))
    document = sr.ComprehensiveSR(
        headers, sr.MeasurementReport(context, _PROCEDURE, groups), generate_uid(), 1, generate_uid(), 1, MANUFACTURER,
        is_complete=True, is_final=report.approval is not None, record_evidence=False,
    )  # fmt: skip
    # All of it is this procedure's evidence, which is where Slicer looks for the segmentations.
    document.CurrentRequestedProcedureEvidenceSequence = _create_evidence_items(evidence)
    series.set_common_attributes(document, SeriesNumber.SR, f"{MANUFACTURER} measurements")
    if approval := report.approval:
        observer = create_item(
            VerifyingObserverName=truncate_text(approval.by), VerifyingObserverIdentificationCodeSequence=[],
            VerifyingOrganization=document.get("InstitutionName") or "Not stated",
            VerificationDateTime=f"{approval.time:%Y%m%d%H%M%S%z}",
        )  # fmt: skip
        document.VerificationFlag, document.VerifyingObserverSequence = "VERIFIED", [observer]
    return document


def _is_valid_reference(reference: SliceReference) -> bool:
    """DCMTK, and therefore Slicer, discards an SR that holds a nonconforming UID, so such references are omitted."""
    return is_valid_uid(reference.sop_class) and is_valid_uid(reference.uid)


def _list_evidence(scans: Sequence[SegmentedScan]) -> _Evidence:
    """Return the instances that the report is based on."""
    references: _Evidence = defaultdict(list)
    for scan in scans:
        series, seg = scan.series, scan.segmentation
        study_uid = series.source.study["StudyInstanceUID"]
        references[study_uid, seg.SeriesInstanceUID].append(SliceReference(seg.SOPClassUID, seg.SOPInstanceUID))
        references[study_uid, series.uid] += series.slices
        references[study_uid, series.source.series.get("SeriesInstanceUID", "")] += series.original_instances
    evidence = {key: list(filter(_is_valid_reference, list_instances(items))) for key, items in references.items()}
    return {key: instances for key, instances in evidence.items() if instances and is_valid_uid(key[1])}


def _create_evidence_items(evidence: _Evidence) -> list[Dataset]:
    series_items = defaultdict(list)
    for (study_uid, series_uid), instances in evidence.items():
        items = list(map(create_reference_item, instances))
        series_items[study_uid].append(create_item(SeriesInstanceUID=series_uid, ReferencedSOPSequence=items))
    return [create_item(StudyInstanceUID=uid, ReferencedSeriesSequence=items) for uid, items in series_items.items()]


def _create_sites(site: Concept | None, laterality: Concept | None) -> list[sr.FindingSite] | None:
    return (
        [sr.FindingSite(convert_concept(site), convert_concept(laterality) if laterality else None)] if site else None
    )


def _create_segment_group(scan: SegmentedScan, segment: ExportedSegment) -> _Group:
    reference = sr.ReferencedSegment(
        scan.segmentation.SOPClassUID, scan.segmentation.SOPInstanceUID, segment.number,
        source_series=sr.SourceSeriesForSegmentation(scan.series.uid),
    )  # fmt: skip
    if not is_valid_uid(scan.series.uid):
        del reference[-1]
    return sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(segment.tracking_uid, segment.name),
        referenced_segment=reference,
        finding_type=convert_concept(segment.style.property_type),
        finding_sites=_create_sites(segment.site, segment.style.laterality),
        algorithm_id=None
        if segment.algorithm_type == "MANUAL"
        else sr.AlgorithmIdentification(MANUFACTURER, __version__),
    )


def _create_pair_group(segment: ExportedSegment) -> _Group:
    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(segment.tracking_uid, segment.name),
        finding_type=convert_concept(segment.style.property_type),
        finding_sites=_create_sites(segment.site, segment.style.laterality),
        method=_TWO_PLANE_METHOD,
        algorithm_id=sr.AlgorithmIdentification(MANUFACTURER, __version__),
    )


def _create_numeric_item(measurement: Measurement, scans: Sequence[SegmentedScan], is_pair: bool) -> sr.Measurement:
    quantity, diameter = measurement.quantity, measurement.diameter
    return sr.Measurement(
        convert_concept(quantity.concept),
        float(f"{measurement.value:.6g}"),
        convert_concept(quantity.unit),
        method=_VOXEL_SUM_METHOD if quantity == VOLUME and not is_pair else None,
        finding_sites=_create_sites(measurement.site, measurement.laterality),
        referenced_coordinates=_create_coordinates(scans[diameter.picture], diameter) if diameter else None,
    )


def _create_coordinates(scan: SegmentedScan, diameter: Diameter) -> list[sr.CoordinatesForMeasurement] | None:
    """Return a line on the slice that `diameter` lies in or, if it crosses slices, a point on the slice of each end."""
    ends = scan.labels.to_index(diameter.ends)
    # An end between two slices belongs to the inner one.
    slice_indices = np.rint(ends[:, 0] + 1e-3 * np.sign(ends[::-1, 0] - ends[:, 0])).clip(0, scan.labels.shape[0] - 1)
    references = [scan.series.slices[int(index)] for index in slice_indices]
    if not (is_valid_uid(scan.series.uid) and all(map(_is_valid_reference, references))):
        return None
    points = (ends[:, :0:-1] + 0.5).clip(0, scan.labels.shape[:0:-1])  # DICOM counts from the first pixel's corner.
    images = [
        sr.SourceImageForRegion(reference.sop_class, reference.uid, [reference.frame] if reference.frame else None)
        for reference in references
    ]
    if references[0] == references[1]:
        return [sr.CoordinatesForMeasurement("POLYLINE", points, images[0])]
    return [
        sr.CoordinatesForMeasurement("POINT", point[None], image) for point, image in zip(points, images, strict=True)
    ]

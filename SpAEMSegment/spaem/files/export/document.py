"""Writer of the report as an Encapsulated PDF, which a PACS displays without understanding the SR."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydicom.dataset import Dataset
from pydicom.uid import EncapsulatedPDFStorage

from spaem.core.image import Image
from spaem.files.dicom.identity import format_identity
from spaem.files.export.datasets import (
    MANUFACTURER,
    create_code_item,
    create_item,
    create_reference_item,
    generate_uid,
)
from spaem.files.export.segments import ExportedSegment
from spaem.files.export.series import ReferencedSeries, SeriesNumber, list_instances
from spaem.files.pdf import convert_html_to_pdf
from spaem.files.styles import Concept
from spaem.measure import Report
from spaem.measure.diameters import Diameter
from spaem.pictures import report_page

_TITLE = Concept("18748-4", "Diagnostic Imaging Report", "LN")


def build_pdf_document(
    all_series: Sequence[ReferencedSeries], labelmaps: Sequence[Image], segments: list[ExportedSegment], report: Report
) -> Dataset:
    """Return the one-page report of one scan or of a pair. `labelmaps` are in the coordinates of `report`."""
    first = all_series[0]
    # An image's name is a path on this computer, so the page shows the series' description instead.
    images = [
        replace(series.scan, name=series.source.series.get("SeriesDescription") or "no description")
        for series in all_series
    ]
    # A sweep is drawn as it is exported, with the probe posterior. A still is drawn as the scanner displayed it.
    if first.scan.is_2d:
        images = [replace(image, affine=labels.affine) for image, labels in zip(images, labelmaps, strict=True)]
    else:
        report = _transform_report(report, first.scan.affine @ np.linalg.inv(labelmaps[0].affine))
        labelmaps = [replace(labelmaps[0], affine=first.scan.affine)]
    # Only the whole gland, which comes first, and the other structures have no label value.
    others = tuple(segment.structure for segment in segments[1:] if segment.structure.value is None)
    report = replace(report, other_structures=others)
    colours = {
        segment.structure.value: [round(255 * channel) for channel in segment.style.colour]
        for segment in segments
        if segment.structure.value is not None
    }
    html = report_page(
        report, images[0], labelmaps[0], colours=colours, identity=format_identity(first.source.study),
        axes=report.axes[0] if report.axes else None, second=(images[1], labelmaps[1]) if report.views else None,
    )  # fmt: skip
    pdf = convert_html_to_pdf(html)
    sources = list_instances(reference for series in all_series for reference in series.source.slices)
    dataset = create_item(
        SOPClassUID=EncapsulatedPDFStorage, SOPInstanceUID=generate_uid(), Modality="DOC", InstanceNumber=1,
        ConversionType="WSD", ContentDate=f"{first.export_time:%Y%m%d}", ContentTime=f"{first.export_time:%H%M%S}",
        AcquisitionDateTime="", DocumentTitle=f"{MANUFACTURER} report",
        ConceptNameCodeSequence=[create_code_item(_TITLE)],
        SourceInstanceSequence=list(map(create_reference_item, sources)),
        VerificationFlag="VERIFIED" if report.approval else "UNVERIFIED",
        MIMETypeOfEncapsulatedDocument="application/pdf", EncapsulatedDocument=pdf + bytes(len(pdf) % 2),
        EncapsulatedDocumentLength=len(pdf),
    )  # fmt: skip
    first.set_common_attributes(dataset, SeriesNumber.DOC, f"{MANUFACTURER} report")
    # The page shows the patient's name and ID, which identify nobody only if the source was de-identified.
    dataset.BurnedInAnnotation = "NO" if dataset.get("PatientIdentityRemoved") == "YES" else "YES"
    return dataset


def _transform_report(report: Report, matrix: np.ndarray) -> Report:
    """Return `report` with its diameters and axes moved by the rigid (4, 4) `matrix`."""
    rotation, translation = matrix[:3, :3], matrix[:3, 3]
    diameters = {
        name: Diameter.from_endpoints(np.array(diameter.ends) @ rotation.T + translation)
        for name, diameter in report.diameters.items()
    }
    return replace(report, diameters=diameters, axes=tuple(rotation @ axes for axes in report.axes))

"""Reading a segmentation that has been edited, and restoring a case as a reader saved it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spaem.batch.records import CaseRecord, StoredFit
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.editing.montage import Montage
from spaem.files.labels import read_edited_labels
from spaem.measure import Report
from spaem.measure.approval import Approval, override_flags
from spaem.pipeline import CaseResult, FitRecord


@dataclass(frozen=True)
class EditedLabels:
    """`labels` on the scan's grid, and the name that each class now has."""

    labels: Image
    classes: dict[int, str]


@dataclass(frozen=True)
class MeasuredCase:
    """`labels` has the labelmap of each of `result.views`, which `report` measures."""

    result: CaseResult
    labels: list[Image]
    report: Report


def resample_to_scan(labels: Image, scan: Image) -> Image:
    """Return `labels` on the grid of `scan`. Slicer may crop a segmentation, which would look truncated."""
    if np.allclose(np.sort(labels.spacing), np.sort(scan.spacing), rtol=1e-3):
        labels = Image(resample(labels, scan, nearest=True), scan.affine, scan.name)
    return replace(labels, uncalibrated=scan.uncalibrated, spacing_sources=scan.spacing_sources)


def read_edit(path: Path, view: CaseResult) -> EditedLabels | None:
    """Return the method's segments in the file at `path`, or None if they cannot be read."""
    try:
        labels, classes = read_edited_labels(path, view.fit.classes)
    except InputError:
        return None
    return EditedLabels(resample_to_scan(labels, view.image), classes)


def restore_review(
    result: CaseResult, edits: Sequence[EditedLabels], record: CaseRecord, stored_review: StoredFit
) -> MeasuredCase:
    """Return the case with the labels, live settings, spacing, PSA and approval that the worklist saved."""
    review, row, method = FitRecord.from_dict(stored_review), record.row, result.method
    approval = Approval(row["approved_by"], row["approved_at"]) if "approved_by" in row else None
    psa = row.get("psa_ng_ml") if result.job.psa == record.psa else result.job.psa
    if result.second:
        from spaem.pipeline.montage import PairMethod  # A brain batch does not import the prostate method.

        montage = Montage.from_list(review.details["montage"])
        frame = montage.join([edit.labels.array for edit in edits])
        details = review.details | {"approved": bool(approval)}
        report = PairMethod(montage).measure(frame, edits[0].classes, review.flags, details, review.settings, None, psa)
        first, second = (
            replace(view, image=montage.apply_tile_geometry(index, view.image))
            for index, view in enumerate(result.views)
        )
        return MeasuredCase(
            replace(first, second=second), montage.split(frame.array), replace(report, approval=approval)
        )
    fit = method.revise_fit(result.fit, review.settings, edits[0].labels)
    scan = replace(result.image.with_spacing(review.spacing), uncalibrated=review.uncalibrated)
    labels = scan.with_array(resample(edits[0].labels, result.image, nearest=True))
    flags = tuple(override_flags(review.flags)) if approval else review.flags
    report = method.measure_record(labels, replace(review, classes=edits[0].classes, flags=flags), psa)
    return MeasuredCase(replace(result, image=scan, fit=fit), [labels], replace(report, approval=approval))

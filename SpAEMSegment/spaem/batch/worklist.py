"""A finished batch as a list of cases to review, and saving each reviewed case back into it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from spaem.batch.case import compute_inputs_digest
from spaem.batch.case_outputs import release_optional_outputs, stage_export, stage_thumbnails
from spaem.batch.edits import resample_to_scan
from spaem.batch.layout import PRIOR_FILENAME, RECORDS_DIRECTORY, WORKLIST_FILENAME, OutputPaths
from spaem.batch.locking import lock_directory
from spaem.batch.records import StoredFit, WorklistRecord
from spaem.batch.rows import CaseStatus, ResultRow, build_result_row
from spaem.batch.summary import check_summary_files, write_batch_summary
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.editing.montage import Montage
from spaem.editing.structures import OtherStructure
from spaem.files.export import DicomExport, export_dicom, export_pair
from spaem.files.labels import read_edited_labels
from spaem.files.writing import OutputTransaction, compute_file_digest, stage_labels
from spaem.measure import Report
from spaem.pipeline import FitRecord, Inputs, Job
from spaem.pipeline.job import read_inputs
from spaem.pipeline.montage import split_pair_labelmaps
from spaem.pipeline.pair_job import read_pair

_OUTLIER_STATE = "stands out"
_REVIEW_ORDER = (CaseStatus.DOUBTFUL, _OUTLIER_STATE, CaseStatus.OK, CaseStatus.APPROVED, CaseStatus.FAILED)


@dataclass
class WorklistCase:
    job: Job
    output_paths: OutputPaths
    row: ResultRow

    @property
    def state(self) -> str:
        """The status, or "stands out" for an outlier of the cohort that has no flag."""
        is_outlier = self.row["status"] == CaseStatus.OK and self.row.get("stands_out")
        return _OUTLIER_STATE if is_outlier else self.row["status"]


@dataclass(frozen=True)
class OpenedCase:
    """`record` says how the `labels` were made, in the form that a scene stores.

    For a pair, `inputs` and `labels` are on the montage of `pictures`, each of which has its own job.
    """

    case: WorklistCase
    inputs: Inputs
    labels: Image
    record: StoredFit
    psa: float | None
    pictures: Sequence[tuple[Job, Image]] = ()

    @property
    def method(self) -> str:
        return self.record["method"]


@dataclass(frozen=True)
class _ReviewedView:
    """`labels` are on the grid of the scan's file, and `scan` has the spacing at which they were measured."""

    scan: Image
    labels: Image
    provenance: Mapping[str, Any]


class Worklist:
    """`cases` are in review order, the doubtful ones first."""

    def __init__(self, directory: Path, task_digest: str, cases: list[WorklistCase]) -> None:
        self.directory, self._task_digest, self._cases_in_table_order = directory, task_digest, cases
        self.cases = sorted(cases, key=lambda case: _REVIEW_ORDER.index(case.state))

    @classmethod
    def read(cls, directory: Path) -> Self:
        record = WorklistRecord.read(directory / RECORDS_DIRECTORY / WORKLIST_FILENAME)
        if not record:
            raise InputError(f"{directory}: holds no finished batch; run it, or run it again")
        cases = [
            WorklistCase(entry.job, OutputPaths(directory / entry.segmentation_name), entry.row)
            for entry in record.entries
        ]
        return cls(directory, record.task_digest, cases)

    def read_prior_bytes(self) -> bytes:
        """Return the file of the batch's prior, with which a case must be refitted. Empty for the built-in prior."""
        return (self.directory / RECORDS_DIRECTORY / PRIOR_FILENAME).read_bytes()

    def open_case(self, case: WorklistCase) -> OpenedCase:
        """Read the scan, and the segmentation as it is now in its file."""
        if case.row["status"] == CaseStatus.FAILED:
            raise InputError(case.row["error"])
        record = case.output_paths.read_record()
        if not (record and record.fit and record.inputs_digest == compute_inputs_digest(case.job, self._task_digest)):
            raise InputError(f"{case.job.name}: its scan has changed since the batch; run that again")
        segmentations = case.output_paths.list_segmentations(record.second_view)
        stills = read_pair(case.job) if record.second_view else []
        inputs = Inputs([image for _, image in stills]) if stills else read_inputs(case.job)[0]
        classes = FitRecord.from_dict(record.fit).classes
        labelmaps = [
            resample_to_scan(read_edited_labels(path, classes)[0], scan)
            for path, scan in zip(segmentations, inputs.images, strict=False)
        ]
        present_digests = tuple(map(compute_file_digest, segmentations))
        if record.review and present_digests == record.measured_digests:
            stored_fit = record.review
        elif present_digests == record.written_digests:
            stored_fit = record.fit
        else:  # No labels have the empty fingerprint, so the panel treats these as edited.
            stored_fit = record.fit | {"fingerprint": []}
        labels = labelmaps[0]
        if stills:
            montage = Montage.from_list(stored_fit["details"]["montage"])
            stills = [(job, montage.apply_tile_geometry(index, image)) for index, (job, image) in enumerate(stills)]
            inputs = Inputs([montage.join([image.array for image in inputs.images])])
            labels = montage.join([labelmap.array for labelmap in labelmaps])
        return OpenedCase(case, inputs, labels, stored_fit, case.row.get("psa_ng_ml"), stills)

    def save_case(
        self,
        opened: OpenedCase,
        displayed_scan: Image,
        labels: Image,
        report: Report,
        provenance: Mapping[str, Any],
        is_assisted: bool,
        review: StoredFit,
        other_structures: Sequence[OtherStructure] = (),
    ) -> list[ResultRow]:
        """Replace a case's segmentation, thumbnail, row and any export. Returns the rows of the whole table.

        `labels` lie on `displayed_scan`, which is the case's scan after any move or change of spacing by the reader.
        """
        labels = displayed_scan.with_array(resample(labels, displayed_scan, nearest=True))
        views = _split_into_views(opened, labels, report, provenance, review)
        structures = [
            replace(other, mask=displayed_scan.with_array(resample(other.mask, displayed_scan, nearest=True)))
            for other in other_structures
        ]
        with lock_directory(self.directory / RECORDS_DIRECTORY):
            check_summary_files(self.directory)
            with OutputTransaction() as transaction:
                row = _stage_review(transaction, opened.case, views, report, is_assisted, review, structures)
            opened.case.row = row
            cases = self._cases_in_table_order
            jobs, output_paths = [case.job for case in cases], [case.output_paths for case in cases]
            rows = list(map(_read_current_row, cases))
            return write_batch_summary(self.directory, self._task_digest, jobs, output_paths, rows).rows


def _split_into_views(
    opened: OpenedCase, labels: Image, report: Report, provenance: Mapping[str, Any], review: StoredFit
) -> list[_ReviewedView]:
    fit_record, scan = FitRecord.from_dict(review), opened.inputs.images[0]
    if not opened.pictures:
        measured_scan = replace(scan.with_spacing(fit_record.spacing), uncalibrated=fit_record.uncalibrated)
        return [_ReviewedView(measured_scan, scan.with_array(labels.array), provenance)]
    montage = Montage.from_list(fit_record.details["montage"])
    return [
        _ReviewedView(montage.apply_tile_geometry(index, opened.pictures[index][1]), labelmap, view_provenance)
        for index, (labelmap, view_provenance) in enumerate(split_pair_labelmaps(labels, review, report))
    ]


def _stage_review(
    transaction: OutputTransaction,
    case: WorklistCase,
    views: Sequence[_ReviewedView],
    report: Report,
    is_assisted: bool,
    review: StoredFit,
    other_structures: Sequence[OtherStructure],
) -> ResultRow:
    output_paths, fit_record = case.output_paths, FitRecord.from_dict(review)
    if not (record := output_paths.read_record()):
        raise InputError(f"{case.job.name}: is no longer in {output_paths.directory}")
    digests = []
    segmentations = output_paths.list_segmentations(record.second_view)
    for path, measured_digest, view in zip(segmentations, record.measured_digests, views, strict=True):
        if compute_file_digest(path) not in ("", measured_digest):
            transaction.keep_copy(path)
        staged_path = transaction.stage(path)
        stage_labels(transaction, path, view.labels, fit_record.classes, view.provenance, is_assisted)
        digests.append(compute_file_digest(staged_path))
    scans, labelmaps = [view.scan for view in views], [view.scan.with_array(view.labels.array) for view in views]
    stage_thumbnails(transaction, output_paths, list(zip(scans, labelmaps, strict=True)), report)
    row = build_result_row(report, fit_record.classes, segmentations[0].name, fit_record.version, bool(case.job.box))
    row |= {column: record.row[column] for column in ("second_file", "second_segmentation") if column in record.row}
    dicom_files = record.dicom_files
    if dicom_files is not None:
        create_export = partial(_create_export, scans, labelmaps, report, is_assisted, other_structures)
        dicom_files, export_cells = stage_export(transaction, output_paths, record, create_export)
        row |= export_cells
    if is_assisted:  # The optional outputs describe other labels. The next batch writes them again.
        for path in release_optional_outputs(transaction, output_paths.directory, record):
            transaction.remove(path)
    record = replace(record, measured_digests=tuple(digests), row=row, dicom_files=dicom_files, review=review)
    transaction.write_bytes(output_paths.record, record.to_bytes())
    return row


def _create_export(
    scans: list[Image],
    labelmaps: list[Image],
    report: Report,
    is_assisted: bool,
    other_structures: Sequence[OtherStructure],
) -> DicomExport:
    if len(scans) == 2:
        return export_pair(scans, labelmaps, report, assisted=is_assisted)
    return export_dicom(scans[0], labelmaps[0], report, assisted=is_assisted, other_structures=other_structures)


def _read_current_row(case: WorklistCase) -> ResultRow:
    """Return the row in the case's record, because a colleague may have reviewed it since the worklist was read."""
    record = None if case.row["status"] == CaseStatus.FAILED else case.output_paths.read_record()
    return record.row if record else case.row

"""One case of a batch. Its files are replaced in an order that is safe to interrupt at any point."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from spaem import __version__
from spaem.batch.case_outputs import stage_export, stage_optional_outputs, stage_thumbnails
from spaem.batch.edits import EditedLabels, MeasuredCase, read_edit, restore_review
from spaem.batch.layout import OutputPaths
from spaem.batch.records import CaseRecord, StoredFit
from spaem.batch.rows import ResultRow, build_result_row, create_failed_row
from spaem.core.errors import CancelledError, FlagCode, InputError
from spaem.core.execution import ProgressCallback
from spaem.core.settings import Settings
from spaem.files.read_errors import OUT_OF_MEMORY_MESSAGE
from spaem.files.writing import OutputTransaction, WriteError, check_unnamed_output, compute_file_digest, stage_labels
from spaem.pipeline import CaseResult, Job, get_method, run_job

if TYPE_CHECKING:
    from spaem.model import Prior


@dataclass(frozen=True)
class BatchTask:
    """What all the cases of a batch share. `outputs` are the names of the optional outputs."""

    method: str
    settings: Settings
    prior: "Prior | None"
    exports_dicom: bool = False
    outputs: tuple[str, ...] = ()

    def compute_digest(self) -> str:
        description = json.dumps([__version__, self.method, self.settings.to_dict()]).encode()
        return hashlib.sha256(description + (self.prior.to_bytes() if self.prior else b"")).hexdigest()


@dataclass(frozen=True)
class CaseOutcome:
    row: ResultRow
    is_reused: bool = False
    is_write_error: bool = False


def compute_inputs_digest(job: Job, task_digest: str) -> str:
    """Return a digest of all that the labels of `job` depend on.

    Stored records must keep their digest, so a value that release 0.2.0 lacked is appended only if it is set.
    """
    values: list[object] = [task_digest, job.contrasts, job.box, job.points, job.spacing, bool(job.mask)]
    values += map(compute_file_digest, job.get_source_files())
    if job.lesions:
        values.append("lesions")
    if job.pane is not None or job.mask_segments:
        values.append((job.pane, job.mask_segments))
    if job.frame is not None:
        values.append(job.frame)
    if job.second:
        values.append(compute_inputs_digest(job.second, ""))
    if job.series:
        values.append({"series": job.series})
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def find_reusable_row(task: BatchTask, job: Job, output_paths: OutputPaths, inputs_digest: str) -> ResultRow | None:
    """Return the row from an earlier run, if its inputs are unchanged and all its outputs are present."""
    record = output_paths.read_record()
    if not (record and record.fit) or (record.inputs_digest, record.psa) != (inputs_digest, job.psa):
        return None
    if record.measured_digests != tuple(map(compute_file_digest, output_paths.list_segmentations(record.second_view))):
        return None
    if set(task.outputs) - set(record.outputs) or (task.exports_dicom and record.dicom_files is None):
        return None
    required_paths = [output_paths.directory / name for name in record.output_files]
    if task.exports_dicom:
        required_paths += [output_paths.dicom_directory / name for name in record.dicom_files or ()]
    return record.row if all(path.exists() for path in required_paths) else None


def process_case(
    task: BatchTask, job: Job, output_paths: OutputPaths, inputs_digest: str, progress: ProgressCallback
) -> CaseOutcome:
    """Run `job` and replace its files. Any failure becomes the case's row, and leaves its previous files unchanged."""
    try:
        if not output_paths.record.exists():
            check_unnamed_output(output_paths.segmentation)
        result = run_job(get_method(task.method), job, task.settings, task.prior, progress)
        return CaseOutcome(_CaseWriter(task, result, output_paths, inputs_digest).write())
    except CancelledError:
        raise
    except InputError as error:
        return CaseOutcome(create_failed_row(str(error)), is_write_error=isinstance(error, WriteError))
    except MemoryError:
        return CaseOutcome(create_failed_row(f"{job.images[0]}: {OUT_OF_MEMORY_MESSAGE}"))
    except Exception as error:  # One case must not stop the others.
        return CaseOutcome(create_failed_row(f"{job.images[0]}: {type(error).__name__}: {error}"))


class _CaseWriter:
    """Combines a new `result` with the edits and the review in the case's present files, and writes the outcome."""

    def __init__(self, task: BatchTask, result: CaseResult, output_paths: OutputPaths, inputs_digest: str) -> None:
        self._task, self._result, self._output_paths, self._inputs_digest = task, result, output_paths, inputs_digest
        self._previous = previous = output_paths.read_record()
        self._second_view = result.second.fit.details["view"] if result.second else ""
        self._segmentations = output_paths.list_segmentations(self._second_view)
        self._present_digests = tuple(map(compute_file_digest, self._segmentations))
        self._unedited_digests = {*previous.written_digests, *previous.replaced_digests} if previous else set()

    def write(self) -> ResultRow:
        edits, review = self._read_edits()
        if review and self._previous:
            case = restore_review(self._result, [edit for edit in edits if edit], self._previous, review)
        else:
            case = self._measure(edits)
        with OutputTransaction() as transaction:
            # The record precedes the segmentations: without them it is redone, but the reverse looks like an edit.
            record = self._stage_derived_files(transaction, case, is_edited=any(edits), review=review)
            transaction.stage(self._output_paths.record)
            written_digests, measured_digests = list(self._present_digests), list(self._present_digests)
            for index, edit in enumerate(edits):
                if edit and self._previous:
                    written_digests[index] = self._previous.written_digests[index]
                else:
                    written_digests[index] = measured_digests[index] = self._stage_segmentation(
                        transaction, case, index
                    )
            self._remove_obsolete_segmentation(transaction)
            record = replace(record, written_digests=tuple(written_digests), measured_digests=tuple(measured_digests))
            transaction.write_bytes(self._output_paths.record, record.to_bytes())
        return record.row

    def _read_edits(self) -> tuple[list[EditedLabels | None], StoredFit | None]:
        """Return the labels to retain for each view, and the review if all are still as a reader saved them."""
        previous, views = self._previous, self._result.views
        if not previous or (previous.inputs_digest, previous.second_view) != (self._inputs_digest, self._second_view):
            return [None] * len(views), None
        if previous.review and previous.measured_digests == self._present_digests:
            edits = list(map(read_edit, self._segmentations, views))
            if all(edits):
                return edits, previous.review
        return [
            read_edit(path, view) if digest and digest not in self._unedited_digests else None
            for path, view, digest in zip(self._segmentations, views, self._present_digests, strict=True)
        ], None

    def _measure(self, edits: list[EditedLabels | None]) -> MeasuredCase:
        result, first_edit = self._result, edits[0]
        labels = [edit.labels if edit else view.fit.labels() for edit, view in zip(edits, result.views, strict=True)]
        if first_edit:
            result = result.with_edited_labels(first_edit.labels)
        classes = first_edit.classes if first_edit else None
        flags = [FlagCode.EDITED.create_flag()] if any(edits) else []
        return MeasuredCase(result, labels, result.create_report(labels, classes, flags))

    def _stage_derived_files(
        self, transaction: OutputTransaction, case: MeasuredCase, is_edited: bool, review: StoredFit | None
    ) -> CaseRecord:
        """Stage all but the segmentations and the record. Returns the record, without the segmentations' digests."""
        result, report, output_paths, previous = case.result, case.report, self._output_paths, self._previous
        views = [(view.image, labels) for view, labels in zip(result.views, case.labels, strict=True)]
        stage_thumbnails(transaction, output_paths, views, report)
        row = build_result_row(
            report, result.fit.classes, output_paths.segmentation.name, __version__, bool(result.job.box)
        )
        if result.second:
            row |= {"second_file": str(result.second.job.images[0]), "second_segmentation": self._segmentations[1].name}
        # An export or optional output, once made, follows the result: a plan must never receive outdated contours.
        dicom_files = None
        if self._task.exports_dicom or (previous and previous.dicom_files):
            create_export = partial(result.create_dicom_export, case.labels, report, is_edited)
            dicom_files, export_cells = stage_export(transaction, output_paths, previous, create_export)
            row |= export_cells
        outputs = tuple(sorted({*self._task.outputs, *(previous.outputs if previous else ())}))
        return CaseRecord(
            inputs_digest=self._inputs_digest,
            written_digests=(),
            measured_digests=(),
            psa=result.job.psa,
            row=row,
            replaced_digests=tuple(digest for digest in self._present_digests if digest in self._unedited_digests),
            dicom_files=dicom_files,
            outputs=outputs,
            output_files=stage_optional_outputs(transaction, output_paths, previous, outputs, result, report),
            fit=previous.fit if previous and previous.fit and review else _create_stored_fit(result),
            review=review,
            second_view=self._second_view,
        )

    def _stage_segmentation(self, transaction: OutputTransaction, case: MeasuredCase, index: int) -> str:
        """Stage the segmentation of view `index`, keeping a copy of an edited one. Returns the new file's digest."""
        path, view = self._segmentations[index], case.result.views[index]
        if index == 0:
            is_on_record = self._output_paths.record.exists()
        else:
            is_on_record = self._previous is not None and self._previous.second_view == self._second_view
        staged_path = transaction.stage(path, is_user_specified=is_on_record)
        provenance = view.build_provenance(case.report)
        stage_labels(transaction, path, case.labels[index], view.fit.classes, provenance, view.has_prompts)
        digest = compute_file_digest(staged_path)
        # The file is read again, because it may have been saved while the other outputs were being staged.
        if compute_file_digest(path) not in ("", digest, *self._unedited_digests):
            transaction.keep_copy(path)
        return digest

    def _remove_obsolete_segmentation(self, transaction: OutputTransaction) -> None:
        """Remove an unedited second segmentation whose view the case no longer has."""
        if self._previous and self._previous.second_view not in ("", self._second_view):
            path = self._output_paths.list_segmentations(self._previous.second_view)[1]
            if compute_file_digest(path) in self._unedited_digests:
                transaction.remove(path)


def _create_stored_fit(result: CaseResult) -> StoredFit:
    if result.second:
        from spaem.pipeline.montage import make_pair_record  # A brain batch does not import the prostate method.

        return make_pair_record(result)
    flags = (*result.fit.flags, *result.flags)
    return result.method.create_record(result.fit, result.image, flags, result.has_prompts).to_dict()

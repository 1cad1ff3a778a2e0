"""The files that summarise a batch: its results table, contact sheet and worklist."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spaem.batch.annotations import Annotations, read_annotations
from spaem.batch.layout import (
    CONTACT_SHEET_FILENAME,
    RECORDS_DIRECTORY,
    RESULTS_FILENAME,
    WORKLIST_FILENAME,
    OutputPaths,
)
from spaem.batch.records import WorklistEntry, WorklistRecord
from spaem.batch.review import add_outlier_scores, render_review_page
from spaem.batch.rows import CaseStatus, ResultRow, align_columns
from spaem.core.calibration import NO_STEP_MESSAGE
from spaem.core.errors import FlagCode
from spaem.files.ownership import HTML_STAMP
from spaem.files.tables import encode_table
from spaem.files.writing import OutputTransaction, check_output, check_unnamed_output
from spaem.pipeline import Job

PENDING_RESULTS_FILENAME = "results.before-rerun.csv"
"""An annotated table has this name while a run is unfinished."""
_PREVIOUS_WORKLIST_FILENAME = "previous-worklist"


@dataclass(frozen=True)
class BatchResult:
    """`rows` are those that SpAEM wrote to `table`. `reused` counts the cases that an earlier run had finished.

    `write_errors` has the error of each case whose result could not be written. `kept_table` is a copy of the
    previous table, if that had changes by the user which the new one cannot hold.
    """

    rows: list[ResultRow]
    reused: int
    table: Path
    sheet: Path
    write_errors: tuple[str, ...] = ()
    kept_table: Path | None = None

    @property
    def failed(self) -> int:
        return sum(row["status"] == CaseStatus.FAILED for row in self.rows)

    @property
    def doubtful(self) -> int:
        return sum(row["status"] == CaseStatus.DOUBTFUL for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        return {
            "cases": len(self.rows),
            "failed": self.failed,
            "doubtful": self.doubtful,
            "reused": self.reused,
            "table": str(self.table),
            "sheet": str(self.sheet),
            "kept_table": self.kept_table and str(self.kept_table),
            "rows": self.rows,
        }

    def to_text(self) -> str:
        lines = [f"Failed: {row['error']}" for row in self.rows if row["status"] == CaseStatus.FAILED]
        lines += [f"Note on {row['case']}: {row['note']}" for row in self.rows if row["note"]]
        ok_count = len(self.rows) - self.failed - self.doubtful
        reused_text = f" ({self.reused} from an earlier run)" if self.reused else ""
        lines.append(f"Cases: {ok_count} ok, {self.doubtful} doubtful, {self.failed} failed{reused_text}")
        if flag_counts := Counter(code for row in self.rows for code in (row["flags"] or "").split()):
            lines.append(f"Flags: {', '.join(f'{code} {count}' for code, count in flag_counts.most_common())}")
        lines += [f"Table: {self.table}", f"Outlines: {self.sheet}"]
        if self.kept_table:
            lines.append(f"The previous table, with all your changes: {self.kept_table}")
        return "\n".join(lines)


def check_summary_files(output_directory: Path) -> Annotations:
    """Raise `InputError` unless the summary may be replaced. Returns the annotations in the present table."""
    table_path = check_output(output_directory / RESULTS_FILENAME)
    sheet_path = check_output(output_directory / CONTACT_SHEET_FILENAME)
    if not (output_directory / RECORDS_DIRECTORY / WORKLIST_FILENAME).exists():  # Release 0.2.0 wrote no stamp.
        check_unnamed_output(sheet_path)
    if not table_path.exists():
        return Annotations()
    return read_annotations(
        table_path, _read_written_rows(output_directory, WORKLIST_FILENAME, _PREVIOUS_WORKLIST_FILENAME)
    )


def withdraw_summary(output_directory: Path) -> None:
    """Remove the summary before a run, so that no measurement outlives its segmentation. Annotations are retained."""
    is_annotated = not check_summary_files(output_directory).is_empty
    table_path, pending_path = output_directory / RESULTS_FILENAME, output_directory / PENDING_RESULTS_FILENAME
    worklist_path = output_directory / RECORDS_DIRECTORY / WORKLIST_FILENAME
    with OutputTransaction() as transaction:
        if is_annotated:
            if pending_path.exists() and pending_path.read_bytes() != table_path.read_bytes():
                transaction.keep_copy(pending_path)
            transaction.write_bytes(pending_path, table_path.read_bytes())
        if worklist_path.exists() and (is_annotated or not pending_path.exists()):
            transaction.write_bytes(worklist_path.with_name(_PREVIOUS_WORKLIST_FILENAME), worklist_path.read_bytes())
        for path in (table_path, output_directory / CONTACT_SHEET_FILENAME, worklist_path):
            transaction.remove(path)


def write_batch_summary(
    output_directory: Path,
    task_digest: str,
    jobs: Sequence[Job],
    output_paths: Sequence[OutputPaths],
    case_rows: Sequence[ResultRow],
) -> BatchResult:
    """Write the table, the contact sheet and the worklist for `jobs`, whose results are `case_rows`."""
    kept_names = sorted(path.name for path in output_directory.glob("*.kept-*"))
    case_rows = [row if job.age is None else row | {"age": job.age} for job, row in zip(jobs, case_rows, strict=True)]
    rows = align_columns([
        {**row, "case": job.name, "file": str(job.images[0]) if job.images else "",
         "note": _build_note(job, paths, row, kept_names)}
        for job, paths, row in zip(jobs, output_paths, add_outlier_scores(case_rows), strict=True)
    ])  # fmt: skip
    entries = list(map(WorklistEntry, jobs, (paths.segmentation.name for paths in output_paths), rows))
    page = render_review_page(rows, output_paths, output_directory.resolve().name) + HTML_STAMP

    table_path, sheet_path = output_directory / RESULTS_FILENAME, output_directory / CONTACT_SHEET_FILENAME
    pending_path, records_directory = output_directory / PENDING_RESULTS_FILENAME, output_directory / RECORDS_DIRECTORY
    annotated_path, annotations, kept_table = table_path, check_summary_files(output_directory), None
    if annotations.is_empty and pending_path.exists():
        annotated_path = pending_path
        annotations = read_annotations(pending_path, _read_written_rows(output_directory, _PREVIOUS_WORKLIST_FILENAME))
    table_content = encode_table(annotations.apply(rows))
    with OutputTransaction() as transaction:
        if not annotations.fits(rows) and annotated_path.read_bytes() != table_content:
            kept_table = transaction.keep_copy(annotated_path, table_path)
        if annotated_path != pending_path and pending_path.exists():  # The table was saved again during the run.
            transaction.keep_copy(pending_path)
        transaction.write_bytes(records_directory / WORKLIST_FILENAME, WorklistRecord(task_digest, entries).to_bytes())
        transaction.write_bytes(table_path, table_content)
        transaction.write_bytes(sheet_path, page.encode(errors="replace"))
        transaction.remove(pending_path)
        transaction.remove(records_directory / _PREVIOUS_WORKLIST_FILENAME)
    return BatchResult(rows, 0, table_path, sheet_path, kept_table=kept_table)


def _read_written_rows(output_directory: Path, *worklist_names: str) -> list[ResultRow] | None:
    """Return the rows in the first of `worklist_names` that can be read."""
    for name in worklist_names:
        if worklist := WorklistRecord.read(output_directory / RECORDS_DIRECTORY / name):
            return [entry.row for entry in worklist.entries]
    return None


def _build_note(job: Job, output_paths: OutputPaths, row: ResultRow, kept_names: list[str]) -> str | None:
    """Notes on files follow the directory's present content, so that each lasts as long as its file."""
    notes = [row.get("note"), job.psa_note]
    if FlagCode.UNCALIBRATED in (row.get("flags") or "").split():
        lacks_only_step = NO_STEP_MESSAGE in row["warnings"]
        options = "--step, or a step column" if lacks_only_step else "--spacing, or spacing_i and spacing_j columns"
        notes.append(f"Give {options} in a table of cases.")
    notes += [f"An edited segmentation is kept as {name}." for name in output_paths.filter_backup_names(kept_names)]
    if row["status"] == CaseStatus.FAILED and output_paths.segmentation.exists() and output_paths.read_record():
        notes.append(f"{output_paths.segmentation.name} is from an earlier run.")
    return " ".join(filter(None, notes)) or None

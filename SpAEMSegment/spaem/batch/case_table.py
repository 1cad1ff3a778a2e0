"""Jobs from a table of cases, and the boxes, PSAs and ages that other tables add to them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from spaem.batch.bids import BidsName
from spaem.batch.directories import list_subject_directories
from spaem.core.errors import InputError
from spaem.files.case_tables import CaseIdentity, read_case_rows
from spaem.files.names import get_stem
from spaem.files.tables import BOX_COLUMNS, TableRow, read_table
from spaem.pipeline import Job

_CHANNEL_COLUMNS = ("t1", "t2", "pd", "flair")
_PARTICIPANTS_FILENAME = "participants.tsv"


def read_table_jobs(path: Path, is_multichannel: bool, contrasts: Sequence[str]) -> list[Job]:
    """Return a job for each row. `contrasts` selects channel columns; by default all that a row fills."""
    image_columns = ["image", *_CHANNEL_COLUMNS] if is_multichannel else ["image", "transverse"]
    jobs = []
    for row in read_table(path, *([column] for column in image_columns)):
        try:
            jobs.append(
                _apply_values(_parse_brain_row(row, contrasts) if is_multichannel else _parse_scan_row(row), row)
            )
        except InputError as error:
            jobs.append(Job(row.get_text("case") or f"line {row.line_number}", (), problem=str(error)))
    return jobs


def apply_table(jobs: Sequence[Job], path: Path | str, required_columns: Sequence[str]) -> list[Job]:
    """Return `jobs` with the values in the rows of the table at `path` that identify them."""
    cases = [CaseIdentity(job.name, job.images[0] if job.images else None) for job in jobs]
    rows = read_case_rows(path, required_columns, cases)
    return [_apply_values(job, rows[index]) if index in rows else job for index, job in enumerate(jobs)]


def apply_participant_ages(jobs: Sequence[Job], dataset_directory: Path) -> list[Job]:
    """Return `jobs` with the ages in a BIDS dataset's `participants.tsv`, if it has that file and column."""
    ages = defaultdict(set)
    with suppress(InputError):
        for row in read_table(dataset_directory / _PARTICIPANTS_FILENAME, ("case", "age")):
            ages[row.get_text("case")].add(_get_age(row))
    updated_jobs = []
    for job in jobs:
        name = BidsName.from_path(job.images[0]) if job.images else None
        subject_ages = ages[f"sub-{name.entities['sub']}"] if name else set()
        updated_jobs.append(replace(job, age=next(iter(subject_ages))) if len(subject_ages) == 1 else job)
    return updated_jobs


def _parse_brain_row(row: TableRow, contrasts: Sequence[str]) -> Job:
    columns = [column for column in contrasts or _CHANNEL_COLUMNS if row.get_text(column)]
    if columns and len(columns) < len(contrasts):
        raise InputError(f"{row.location}: names no {next(name for name in contrasts if name not in columns)} image")
    job = _create_job(row, columns or ["image"])
    return replace(
        job,
        contrasts=tuple(columns or row.get_text("contrast").lower().split()),
        mask=_get_path(row, "mask"),
        lesions=_get_path(row, "lesions"),
    )


def _parse_scan_row(row: TableRow) -> Job:
    job = _create_job(row, ["transverse" if row.get_text("transverse") else "image"])
    sagittal_path, pane, frame = (
        _get_path(row, "sagittal"),
        _get_index(row, "sagittalpane"),
        _get_index(row, "sagittalframe"),
    )
    second = None
    if sagittal_path or (pane, frame) != (None, None):
        second = Job(job.name, (sagittal_path or job.images[0],), pane=pane, frame=frame)
    return replace(job, pane=_get_index(row, "pane"), frame=_get_index(row, "frame"), second=second)


def _create_job(row: TableRow, image_columns: Sequence[str]) -> Job:
    images = tuple(path for column in image_columns if (path := _get_path(row, column)))
    if not images:
        raise InputError(f"{row.location}: names no image")
    default_name = "_".join([*list_subject_directories(images[0], row.path.parent), get_stem(images[0])])
    series = tuple(row.get_text(f"{column}series") or row.get_text("series") for column in image_columns)
    return Job(row.get_text("case") or default_name, images, series=series if any(series) else ())


def _apply_values(job: Job, row: TableRow) -> Job:
    """Return `job` with the numbers in `row`. A malformed box or spacing becomes the job's problem."""
    psa, psa_note = row.get_psa()
    if psa is not None or psa_note:
        job = replace(job, psa=psa, psa_note=psa_note)
    if (age := _get_age(row)) is not None:
        job = replace(job, age=age)
    try:
        second = job.second and replace(
            job.second,
            box=row.get_numbers([f"sagittal{column}" for column in BOX_COLUMNS]) or job.second.box,
            spacing=row.get_numbers(["sagittalspacingi", "sagittalspacingj"]) or job.second.spacing,
        )
        step = row.get_numbers(["spacingk"]) or row.get_numbers(["step"]) or []
        spacing = (row.get_numbers(["spacingi", "spacingj"]) or []) + step
        return replace(job, second=second, box=row.get_numbers(BOX_COLUMNS) or job.box, spacing=spacing or job.spacing)
    except InputError as error:
        return replace(job, problem=str(error))


def _get_path(row: TableRow, column: str) -> Path | None:
    cell = row.get_text(column)
    return row.path.parent / Path(cell.replace("\\", "/")).expanduser() if cell else None


def _get_index(row: TableRow, column: str) -> int | None:
    """Return the zero-based index for a cell that counts from 1."""
    number = row.get_number(column)
    if number is not None and not (number >= 1 and number.is_integer()):
        raise InputError(f"{row.location}: {row.get_text(column)} under {column} is not a whole number from 1")
    return None if number is None else int(number) - 1


def _get_age(row: TableRow) -> float | None:
    """Return the age in years, or None for a blank cell or a range such as 89+. No measurement depends on it."""
    with suppress(InputError):
        return row.get_number("age")
    return None

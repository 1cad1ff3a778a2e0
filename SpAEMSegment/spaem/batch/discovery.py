"""The jobs of a cohort, from a directory or a table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spaem.batch.case_table import apply_participant_ages, apply_table, read_table_jobs
from spaem.batch.directories import find_directory_jobs
from spaem.batch.layout import RESULTS_FILENAME
from spaem.core.errors import InputError
from spaem.files.tables import BOX_COLUMNS
from spaem.files.writing import check_output
from spaem.pipeline import InputType, Job, get_method
from spaem.pipeline.exam import resolve_exam


def find_jobs(
    method: str,
    source: Path | str,
    out_dir: Path | str,
    contrasts: Sequence[str] = (),
    boxes: Path | str | None = None,
    psa: Path | str | None = None,
    spacing: Sequence[float] | None = None,
    *,
    series: Sequence[str] = (),
    ages: Path | str | None = None,
) -> list[Job]:
    """Return the jobs in a directory or a CSV file, without reading any pixels. One that cannot run has a `problem`.

    `contrasts` are the channels for "tissue": by default T1 in a directory, and all that a table lists. `boxes`, `psa`
    and `ages` are CSV files. `spacing` (mm), and the `series` of a DICOM directory, apply where a table gives none.
    """
    source, output_directory = Path(source), Path(out_dir)
    input_types = get_method(method).input_types
    is_multichannel = InputType.CHANNELS in input_types
    check_output(output_directory / RESULTS_FILENAME, filter(None, [source, boxes, psa, ages]))
    if source.resolve() == output_directory.resolve():
        raise InputError(f"{output_directory}: holds the scans; choose another directory for the results")
    if source.is_file():
        jobs = read_table_jobs(source, is_multichannel, contrasts)
    else:
        jobs = find_directory_jobs(source, output_directory, is_multichannel, contrasts)
        jobs = apply_participant_ages(jobs, source) if is_multichannel else jobs
    if not jobs:
        raise InputError(f"{source}: holds no scans")
    for table, columns in ((boxes, BOX_COLUMNS), (psa, ("psa",)), (ages, ("age",))):
        if table:
            jobs = apply_table(jobs, table, columns)
    jobs = [_apply_defaults(job, spacing, series) for job in jobs]
    return list(map(_resolve_exam, jobs)) if InputType.SECOND_VIEW in input_types else jobs


def _apply_defaults(job: Job, spacing: Sequence[float] | None, series: Sequence[str]) -> Job:
    if series and not job.series and job.images and job.images[0].is_dir():
        job = replace(job, series=tuple(series))
    return replace(job, spacing=job.spacing or spacing)


def _resolve_exam(job: Job) -> Job:
    try:
        return job if job.problem else resolve_exam(job, "list the pair in a table of cases")
    except InputError as error:
        return replace(job, problem=str(error))

"""Running a cohort on all cores."""

import queue
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from spaem.batch import bids
from spaem.batch.case import BatchTask, CaseOutcome, compute_inputs_digest, find_reusable_row, process_case
from spaem.batch.case_outputs import BIDS_OUTPUT, get_output_directory_name
from spaem.batch.layout import DICOM_DIRECTORY, PRIOR_FILENAME, RECORDS_DIRECTORY, OutputPaths
from spaem.batch.locking import lock_directory
from spaem.batch.rows import create_failed_row
from spaem.batch.summary import BatchResult, check_summary_files, withdraw_summary, write_batch_summary
from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress
from spaem.core.settings import Settings
from spaem.core.worker import Worker, WorkerDiedError, get_worker_count
from spaem.files.stills import get_second_output_path
from spaem.files.transaction import remove_temporary_files, translate_write_errors
from spaem.files.writing import LABEL_SUFFIXES, check_output, write_bytes
from spaem.measure.formatting import format_duration
from spaem.measure.pair import VIEWS
from spaem.pipeline import InputType, Job, get_method

if TYPE_CHECKING:
    from spaem.model import Prior

_PROGRESS_INTERVAL_SECONDS = 0.05


def run_batch(
    method: str,
    jobs: Sequence[Job],
    out_dir: Path | str,
    settings: Settings,
    prior: "Prior | None" = None,
    *,
    suffix: str = ".seg.nrrd",
    dicom: bool = False,
    outputs: Sequence[str] = (),
    workers: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BatchResult:
    """Run "segment" or "tissue" on each of `jobs` that an earlier run into `out_dir` has not finished.

    With `dicom`, each case that came from DICOM is also exported. `outputs` names optional outputs as the command's
    options do, such as "structures"; with "bids" among them, `out_dir` becomes a BIDS derivatives dataset.

    `progress` is called only from the calling thread, many times a second. Cancelling keeps the finished cases.
    """
    if workers is not None and workers < 1:
        raise InputError(f"the number of workers must be one or more, not {workers}")
    output_directory, selected_method = Path(out_dir), get_method(method)
    check_output(f"case{suffix}", suffixes=LABEL_SUFFIXES)
    output_paths = [OutputPaths.from_case_name(job.name, output_directory, suffix) for job in jobs]
    jobs = _fail_name_collisions(jobs, output_paths)
    supported_outputs = set(selected_method.optional_outputs)
    if InputType.CHANNELS in selected_method.input_types:
        supported_outputs.add(BIDS_OUTPUT)
    if unsupported_outputs := set(outputs) - supported_outputs:
        raise InputError(f"{selected_method.command} has no output called {min(unsupported_outputs)!r}")
    if BIDS_OUTPUT in outputs:
        bids.check_dataset(jobs, output_directory)
    task = BatchTask(selected_method.command, settings, prior, dicom, tuple(outputs))
    records_directory = output_directory / RECORDS_DIRECTORY
    if not records_directory.is_dir():  # A refusal must leave no trace in a directory that holds no batch.
        check_summary_files(output_directory)
    with translate_write_errors(output_directory):
        records_directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(records_directory):
        with translate_write_errors(output_directory):
            remove_temporary_files(output_directory)
        withdraw_summary(output_directory)
        write_bytes(records_directory / PRIOR_FILENAME, prior.to_bytes() if prior else b"")
        if BIDS_OUTPUT in outputs:
            directories = map(get_output_directory_name, (DICOM_DIRECTORY, *selected_method.optional_outputs))
            bids.write_dataset_files(output_directory, [f"/*{suffix}", *(f"/{name}" for name in directories)])
        task_digest = task.compute_digest()
        outcomes = _run_cases(task, task_digest, jobs, output_paths, workers or get_worker_count(), progress)
        rows = [outcome.row for outcome in outcomes]
        result = write_batch_summary(output_directory, task_digest, jobs, output_paths, rows)
    write_errors = tuple(outcome.row["error"] for outcome in outcomes if outcome.is_write_error)
    return replace(result, reused=sum(outcome.is_reused for outcome in outcomes), write_errors=write_errors)


def _run_cases(
    task: BatchTask,
    task_digest: str,
    jobs: Sequence[Job],
    output_paths: Sequence[OutputPaths],
    core_count: int,
    progress: ProgressCallback,
) -> list[CaseOutcome]:
    outcomes: dict[int, CaseOutcome] = {}
    worker_count = max(1, min(core_count, len(jobs)))
    workers = [Worker(partial(process_case, task), core_count // worker_count) for _ in range(worker_count)]
    pending_indices: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for index_or_sentinel in (*range(len(jobs)), *[None] * worker_count):
        pending_indices.put(index_or_sentinel)

    def consume_queue(worker: Worker) -> None:
        with closing(worker):
            for index in iter(pending_indices.get, None):
                worker.check_cancelled()
                outcomes[index] = _run_case(worker, task, task_digest, jobs[index], output_paths[index])

    start_time = time.monotonic()
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            running = {pool.submit(consume_queue, worker) for worker in workers}
            while running:
                _report_progress(progress, list(outcomes.values()), len(jobs), time.monotonic() - start_time)
                finished, running = wait(running, _PROGRESS_INTERVAL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
        finally:
            for worker in workers:
                worker.stop()
    progress(1, f"{len(jobs)} of {len(jobs)} cases")
    return [outcomes[index] for index in range(len(jobs))]


def _run_case(worker: Worker, task: BatchTask, task_digest: str, job: Job, output_paths: OutputPaths) -> CaseOutcome:
    if job.problem:
        return CaseOutcome(create_failed_row(job.problem))
    try:
        inputs_digest = compute_inputs_digest(job, task_digest)
    except (InputError, OSError) as error:
        return CaseOutcome(create_failed_row(str(error)))
    if row := find_reusable_row(task, job, output_paths, inputs_digest):
        return CaseOutcome(row, is_reused=True)
    try:
        return worker.run(job, output_paths, inputs_digest)
    except WorkerDiedError:
        cause = "its process died; the file may be corrupt or too large for the memory"
        return CaseOutcome(create_failed_row(f"{job.images[0]}: {cause}"))


def _report_progress(
    progress: ProgressCallback, outcomes: Sequence[CaseOutcome], case_count: int, elapsed_seconds: float
) -> None:
    message = f"{len(outcomes)} of {case_count} cases"
    if computed_count := sum(not outcome.is_reused for outcome in outcomes):
        message += f", {format_duration(elapsed_seconds * (case_count - len(outcomes)) / computed_count)} left"
    progress(len(outcomes) / case_count, message)


def _fail_name_collisions(jobs: Sequence[Job], output_paths: Sequence[OutputPaths]) -> list[Job]:
    """Give a problem to each job whose segmentation would replace an input or an earlier job's segmentation."""
    input_paths = {path.resolve() for job in jobs for path in job.get_input_paths()}
    used_names: set[str] = set()
    checked_jobs = []
    for job, paths in zip(jobs, output_paths, strict=True):
        # Either view of a pair may become its second image.
        second_paths = [get_second_output_path(paths.segmentation, view) for view in VIEWS if job.second]
        segmentations = [paths.segmentation, *second_paths]
        problem, names = job.problem, {path.name.casefold() for path in segmentations}
        if overwritten := [path for path in segmentations if path.resolve() in input_paths]:
            problem = f"{overwritten[0]}: is an input, and would be overwritten; choose another output directory"
        elif names & used_names:
            problem = f"{job.name}: an earlier case has the same name"
        used_names |= names
        checked_jobs.append(replace(job, problem=problem))
    return checked_jobs

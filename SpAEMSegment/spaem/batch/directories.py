"""Jobs from a directory of scans or of subjects."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from spaem.batch import bids, pairs
from spaem.batch.brain_files import find_brain_jobs
from spaem.batch.layout import RECORDS_DIRECTORY
from spaem.core.errors import InputError
from spaem.files.cases import exclude_labelmaps, list_scans
from spaem.files.dicom.exam import are_stills_of_one_study
from spaem.files.names import LABEL_WORDS, get_stem, has_label_name, split_words
from spaem.pipeline import Job

_SKIPPED_DIRECTORIES = {*LABEL_WORDS, "labelstr", "labelsts", "masks", "segmentations", "__macosx"}
_COLLECTION_DIRECTORIES = {"images", "imagestr", "imagests", "scans"}
_GENERIC_NAMES = {*_COLLECTION_DIRECTORIES, "anat", "dicom"}


def find_directory_jobs(
    root: Path, output_directory: Path, is_multichannel: bool, contrasts: Sequence[str]
) -> list[Job]:
    """Return a job for each scan in and below `root`. A brain's channels are `contrasts`, by default T1."""
    jobs: list[Job] = []
    scans_by_directory = defaultdict(list)
    for path in _walk_scans(root, {output_directory.resolve()}, jobs):
        for scan in [path] if is_multichannel else pairs.split_series_by_view(path):
            scans_by_directory[root if scan == root else scan.parent].append(scan)
    shared_masks = list_scans(root / "masks")[0] if is_multichannel and (root / "masks").is_dir() else []
    for directory, scans in scans_by_directory.items():
        is_subject = directory != root and directory.name.lower() not in _COLLECTION_DIRECTORIES
        if not is_multichannel:
            directory_jobs = _find_scan_jobs(directory, scans, is_subject)
        elif bids.is_anat_directory(directory, scans):
            jobs += bids.find_anat_jobs(scans, contrasts or ["t1"])
            continue
        else:
            directory_jobs = list(find_brain_jobs(scans, shared_masks, contrasts or ["t1"], is_subject))
        is_only_case = is_subject and len(directory_jobs) == 1 and directory_jobs[0].images[0] != directory
        jobs += [replace(job, name=_build_case_name(job, root, is_only_case)) for job in directory_jobs]
    if not is_multichannel:
        jobs = pairs.pair_still_jobs(jobs, root)
    name_counts = Counter(job.name.casefold() for job in jobs)
    return [
        replace(job, name="_".join(job.images[0].relative_to(root).parts))
        if name_counts[job.name.casefold()] > 1
        else job
        for job in jobs
    ]


def list_subject_directories(path: Path, root: Path) -> list[str]:
    """Return the names of the directories between `root` and `path`, without generic ones such as "images"."""
    parts = path.relative_to(root).parent.parts if path.is_relative_to(root) else ()
    return [part for part in parts if part.lower() not in {*_GENERIC_NAMES, ".."}]


def _walk_scans(directory: Path, visited: set[Path], failed_jobs: list[Job]) -> Iterator[Path]:
    """Yield the scans in and below `directory`. A subdirectory that cannot be listed is added to `failed_jobs`."""
    visited.add(directory.resolve())
    scans, subdirectories = list_scans(directory)
    if (directory / RECORDS_DIRECTORY).is_dir():  # The output of another batch.
        return
    yield from scans
    is_bids = any(
        path.name == "anat" or path.name.startswith(("sub-", "ses-")) for path in (directory, *subdirectories)
    )
    skipped_names = _SKIPPED_DIRECTORIES | (bids.NON_ANATOMICAL_DIRECTORIES if is_bids else set())
    for subdirectory in subdirectories:
        if subdirectory.name.lower() not in skipped_names and subdirectory.resolve() not in visited:
            try:
                yield from _walk_scans(subdirectory, visited, failed_jobs)
            except InputError as error:
                failed_jobs.append(Job(subdirectory.name, (subdirectory,), problem=str(error)))


def _find_scan_jobs(directory: Path, scans: Sequence[Path], is_subject: bool) -> list[Job]:
    images = exclude_labelmaps(scans)
    if is_subject:
        images = [path for path in images if not has_label_name(path)] or images
        # An exam whose stills each have their own series is one case, unless their names pair them.
        if len(images) > 1 and pairs.split_series_by_view(directory) == [directory] and are_stills_of_one_study(images):
            return [Job(directory.name, (directory,))]
    return [Job(get_stem(path.resolve() if path == directory else path), (path,)) for path in images]


def _build_case_name(job: Job, root: Path, is_only_case: bool) -> str:
    """Return the job's name with those of its directories, or theirs alone if it is their only case."""
    directory_names = list_subject_directories(job.images[0], root)
    if directory_names and (is_only_case or job.name.lower() in _GENERIC_NAMES):
        return "_".join(directory_names)
    name_words = f" {' '.join(split_words(job.name))} "
    return "_".join(
        [*(name for name in directory_names if f" {' '.join(split_words(name))} " not in name_words), job.name]
    )

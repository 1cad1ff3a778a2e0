"""Pairs of stills in a cohort's directories, found by the views that their names state."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spaem.files import dicom
from spaem.files.names import get_stem, split_words
from spaem.files.stills import is_still, parse_view_name
from spaem.measure.pair import VIEWS
from spaem.pipeline import Job


def split_series_by_view(scan: Path) -> list[Path]:
    """Return the files of a series that are named for both views, since they are stills; otherwise `[scan]`."""
    files = dicom.list_series_files(scan) if scan.is_dir() else []
    return files if {parse_view_name(get_stem(file))[0] for file in files} >= set(VIEWS) else [scan]


def pair_still_jobs(jobs: Sequence[Job], root: Path) -> list[Job]:
    """Return one job for each two stills whose paths differ only in the view, such as p1_trans.png and p1_sag.png."""
    groups: dict[tuple[str, ...], dict[str, list[Job]]] = defaultdict(lambda: defaultdict(list))
    for job in (job for job in jobs if not job.problem):
        path = job.images[0]
        parts = [*path.relative_to(root).parent.parts, get_stem(path)]
        if view_indices := [index for index, part in enumerate(parts) if parse_view_name(part)[0]]:
            view, parts[view_indices[-1]] = parse_view_name(parts[view_indices[-1]])
            groups[split_words(" ".join(parts))][view].append(job)
    replacements: dict[int, Job | None] = {}
    for group in groups.values():
        members = [*group["transverse"], *group["sagittal"]]
        if not (group["transverse"] and group["sagittal"] and all(is_still(job.images[0]) for job in members)):
            continue
        first, second = members[0], members[-1]
        file_names = ", ".join(job.images[0].name for job in members)
        problem = f"{first.images[0]}: which of {file_names} are a pair is unclear; list the cases in a CSV file"
        # A case that was named after its directory alone may have had nothing but the view for a name.
        name = parse_view_name(first.name)[1] or parse_view_name(get_stem(first.images[0]))[1] or root.resolve().name
        replacements |= {id(job): None for job in members}
        replacements[id(first)] = replace(first, name=name, second=second, problem=problem if len(members) > 2 else "")
    return [replacement for job in jobs if (replacement := replacements.get(id(job), job))]

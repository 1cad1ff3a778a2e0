"""Turning an exam's directory of separate stills into a pair."""

from dataclasses import replace

from spaem.core.calibration import format_spacing
from spaem.core.errors import InputError
from spaem.files.dicom.exam import find_exam_stills, format_candidates, may_hold_sweep
from spaem.files.dicom.header import Header
from spaem.files.dicom.panes import read_declared_panes
from spaem.files.names import get_stem
from spaem.files.stills import parse_view_name
from spaem.pipeline.job import Job


def resolve_exam(job: Job, remedy: str) -> Job:
    """Return `job` as a pair if its image is a directory with exactly two stills, or with one named for each view.

    Any other set of stills raises an `InputError` that lists them and ends with `remedy`. Other jobs are unchanged.
    """
    directory = job.images[0]
    if job.second or job.frame is not None or not directory.is_dir():
        return job
    stills = find_exam_stills(directory, job.series[0] if job.series else None)
    views = list(map(_get_stated_view, stills))
    if views.count("transverse") == views.count("sagittal") == 1:
        stills = [stills[views.index("transverse")], stills[views.index("sagittal")]]
    elif len(stills) < 2 or (may_hold_sweep(stills) and not {"transverse", "sagittal"} <= set(views)):
        return job
    elif len(stills) > 2:
        candidates = format_candidates([
            f"{still.path.relative_to(directory)} ({format_spacing(read_declared_panes(still)[0].pixel_spacing)})"
            for still in stills
        ])  # fmt: skip
        raise InputError(f"{directory}: holds {len(stills)} separate stills; {remedy}: {candidates}")
    return replace(job, images=(stills[0].path,), series=(), second=Job(job.name, (stills[1].path,)))


def _get_stated_view(header: Header) -> str:
    texts = (get_stem(header.path), header.get("ImageComments"), header.get("SeriesDescription"))
    return next((view for text in texts if (view := parse_view_name(str(text or ""))[0])), "")

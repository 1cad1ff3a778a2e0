"""Reading the pair of stills that a `Job` names, and running it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image, SpacingSource
from spaem.files.dicom import DicomSource
from spaem.files.export import check_source
from spaem.files.spacing import apply_measurement_spacing, lacks_pixel_spacing
from spaem.model import Prior
from spaem.outline import OutlineFit, OutlineSettings
from spaem.pipeline.job import CaseResult, Job, create_box, read_selected_image
from spaem.pipeline.outline import METHOD
from spaem.pipeline.pair import StillPair
from spaem.pipeline.split_screen import find_screen_panes


@dataclass(frozen=True)
class _PairInputs:
    """The `pair` as its files have it, and the job that holds each still's prompts and spacing."""

    jobs: Sequence[Job]
    pair: StillPair

    def apply_spacings(self) -> StillPair:
        """A spacing that is given once applies to each still that has none, and never replaces the second one's."""
        first_image, second_image = self.pair.images
        first, second = (job.spacing for job in self.jobs)
        is_shared = False
        if second is None and lacks_pixel_spacing(second_image):
            is_shared = len(first or ()) > 1 and lacks_pixel_spacing(first_image)
            first, second = first if lacks_pixel_spacing(first_image) else None, first
        images, spacing_flags = zip(*map(apply_measurement_spacing, self.pair.images, (first, second)), strict=True)
        if is_shared:
            images = tuple(image.with_spacing_source(SpacingSource.USER_SHARED) for image in images)
        flags = [added + read for added, read in zip(spacing_flags, self.pair.flags, strict=True)]
        return replace(self.pair, images=images, flags=flags)


def run_pair(
    job: Job,
    original: Image,
    settings: OutlineSettings,
    prior: Prior | None,
    progress: ProgressCallback,
    for_dicom: bool,
) -> CaseResult[OutlineFit] | None:
    """Fit `original` with the still of `job.second` or, without one, fit its two panes if they are the two views."""
    inputs = _select_stills(job, original)
    if not inputs:
        return None
    for image in inputs.pair.images if for_dicom else ():
        check_source(image)
    pair, boxes = inputs.apply_spacings(), [create_box(still_job.box) for still_job in inputs.jobs]
    fits = (pair.fit if job.second else pair.fit_if_two_views)(prior, settings, boxes, progress)
    if not fits:
        return None
    first, second = (
        CaseResult(METHOD, still_job, image, METHOD.apply_points(fit, still_job.points), flags)
        for still_job, image, fit, flags in zip(inputs.jobs, pair.images, fits, pair.flags, strict=True)
    )
    return replace(first, second=second)


def read_pair(job: Job) -> list[tuple[Job, Image]]:
    """Return the two stills of a job that `run_pair` has fitted, each with the job that holds its prompts."""
    inputs = _select_stills(job, read_selected_image(job, job.images[0]))
    if not inputs:
        raise InputError(f"{job.name}: no longer shows two pictures")
    return list(zip(inputs.jobs, inputs.apply_spacings().images, strict=True))


def _select_stills(job: Job, original: Image) -> _PairInputs | None:
    if job.second:
        return _select_named_stills(job, job.second, original)
    if job.pane is not None or not (panes := _read_panes(job, original)):
        return None
    # The job's box and points belong to the pane in which they lie, which comes first.
    first = original.source.pane_index if isinstance(original.source, DicomSource) else 0
    if len(points := np.reshape([*(job.box or ()), *np.ravel(job.points)], (-1, 3))):
        centres = [pane.to_ras(np.argwhere(pane.array >= pane.array.mean()).mean(axis=0)) for pane in panes]
        first = int(np.linalg.norm(np.array(centres) - points.mean(axis=0), axis=1).argmin())
    second_job = Job(job.name, job.images, spacing=None if lacks_pixel_spacing(panes[1 - first]) else job.spacing)
    return _PairInputs([job, second_job], StillPair([panes[first], panes[1 - first]]))


def _select_named_stills(job: Job, second: Job, original: Image) -> _PairInputs:
    """One frame that is named as both stills stands for its two panes."""
    is_one_file = job.images[0].resolve() == second.images[0].resolve()
    if is_one_file and second.frame is None:
        second = replace(second, frame=job.frame)
    is_pane_specified = job.pane is not None, second.pane is not None
    second_image = read_selected_image(second, second.images[0])
    if not (is_one_file and job.frame == second.frame and (panes := _read_panes(job, original))):
        return _PairInputs(
            [job, second], StillPair.from_stills([original, second_image], True, None, is_pane_specified)
        )
    first_index = (0 if second.pane is None else 1 - second.pane) if job.pane is None else job.pane
    second_index = 1 - first_index if second.pane is None else second.pane
    return _PairInputs([job, second], StillPair([panes[first_index], panes[second_index]], any(is_pane_specified)))


def _read_panes(job: Job, original: Image) -> list[Image]:
    return find_screen_panes(original, lambda index: read_selected_image(replace(job, pane=index), job.images[0]))

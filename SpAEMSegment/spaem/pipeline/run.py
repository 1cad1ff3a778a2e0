"""Running one case: a scan, or a pair of stills."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from spaem.core.execution import ProgressCallback, ignore_progress, parallel_map
from spaem.core.settings import Settings
from spaem.pipeline.job import CaseResult, Job, prepare_inputs, read_originals
from spaem.pipeline.method import Fit, InputType, Method

if TYPE_CHECKING:
    from spaem.model import Prior
    from spaem.outline import OutlineSettings


def run_job[SettingsT: Settings, FitT: Fit](
    method: Method[SettingsT, FitT],
    job: Job,
    settings: SettingsT,
    prior: "Prior | None",
    progress: ProgressCallback = ignore_progress,
    for_dicom: bool = False,
) -> CaseResult[FitT]:
    """Read the job's files and fit them. With `for_dicom`, a scan that could not be exported is rejected first.

    A job with a `second` is a pair, and so is a single frame whose two panes are the two views.
    """
    steps: list[Callable[[], Any]] = [lambda: read_originals(job)]
    originals = parallel_map(lambda step: step(), steps + [method.preload_model] * (prior is None))[0]
    if InputType.SECOND_VIEW in method.input_types and (job.second or originals[0].is_2d):
        from spaem.pipeline.pair_job import run_pair  # Imported here, so that a head does not load the prostate's code.

        if pair := run_pair(job, originals[0], cast("OutlineSettings", settings), prior, progress, for_dicom):
            return cast("CaseResult[FitT]", pair)
    may_be_ultrasound = InputType.CHANNELS not in method.input_types
    inputs, flags = prepare_inputs(job, originals, prior, for_dicom, may_be_ultrasound)
    fit = method.fit(inputs, method.with_contrasts(settings, job.contrasts), progress)
    return CaseResult(method, job, inputs.images[0], method.apply_points(fit, job.points), flags)

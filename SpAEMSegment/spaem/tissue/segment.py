"""The tissue method, as a sequence of stages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spaem.core.blas import single_threaded_blas
from spaem.core.execution import ProgressCallback, ignore_progress, make_monotonic, scale_progress
from spaem.core.image import Image
from spaem.tissue.alignment import align_channels
from spaem.tissue.fit import TissueFit
from spaem.tissue.head_detection import locate_brain
from spaem.tissue.inputs import resample_mask, select_reference_channel
from spaem.tissue.markov import CancellationCheck
from spaem.tissue.settings import TissueSettings
from spaem.tissue.solver import TissueSolver
from spaem.tissue.subject import prepare_subject

if TYPE_CHECKING:
    from spaem.model import Prior

_DEFAULT_SETTINGS = TissueSettings()


@single_threaded_blas()
def segment_tissue(
    channels: Sequence[Image],
    settings: TissueSettings = _DEFAULT_SETTINGS,
    mask: Image | None = None,
    prior: "Prior | None" = None,
    progress: ProgressCallback = ignore_progress,
    lesions: Image | None = None,
) -> TissueFit:
    """Classify the non-zero voxels of `mask`, or by default the cranium, on the grid of the first of `channels`.

    A site's `prior` replaces the built-in anatomy. The non-zero voxels of `lesions` are excluded from the fit and get
    the class `settings.lesion_class`. If `lesions` is on the grid of a later channel, it is registered with it.
    """

    def begin_stage(fraction: float, name: str) -> CancellationCheck:
        progress(fraction, name)
        return lambda: progress(fraction, name)

    reference_index, grid = select_reference_channel(channels, settings), channels[0].to_canonical()

    check_cancelled = begin_stage(0.0, "Finding the anatomy")
    user_mask = None if mask is None else grid.with_array(resample_mask(mask, grid, check_cancelled))
    network_progress = make_monotonic(scale_progress(progress, 0, 0.35))
    brain = locate_brain(channels[reference_index].to_canonical(), user_mask, settings, network_progress)

    check_cancelled = begin_stage(0.35, "Registering the channels")
    aligned = align_channels(channels, reference_index, brain, check_cancelled)
    if not (brain.head.scan.same_grid(grid) and aligned.images[reference_index].to_canonical().same_grid(grid)):
        reference = Image(aligned.arrays[reference_index], grid.affine, brain.head.scan.name)
        brain = locate_brain(reference, user_mask, settings, lambda fraction, name: check_cancelled())

    check_cancelled = begin_stage(0.45, "Estimating the bias field")
    subject = prepare_subject(channels, aligned, brain, lesions, settings, check_cancelled)
    solver = TissueSolver(subject, settings, prior, check_cancelled)
    solver.solve(settings.alpha, scale_progress(progress, 0.55, 0.95))

    fit = TissueFit(solver, settings, begin_stage(0.95, "Checking the result"))
    progress(1.0, "Done")
    return fit

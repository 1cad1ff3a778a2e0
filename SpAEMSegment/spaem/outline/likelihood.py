"""Stage 3, EM: the class likelihoods of this scan under ξ (equations 7, 9 and 10)."""

from dataclasses import dataclass

import numpy as np

from spaem.core.distance import compute_log_blur
from spaem.core.execution import ProgressCallback
from spaem.core.filters import downsample_image, gaussian_blur
from spaem.core.resample import resample
from spaem.editing.constraints import get_finest_spacing
from spaem.em.classes import ClassFit, fit_classes
from spaem.em.decision import Scores
from spaem.em.likelihood import Mixture, softmax_in_place
from spaem.em.local_means import fit_local_means
from spaem.outline.settings import OutlineSettings
from spaem.outline.spatial_prior import AtlasPrior, SpatialPrior, SurfacePrior, get_region_between

GEL_INTENSITY_POWER = 0.6
"""Grey maps darken the middle of a high-contrast edge. In a test object, this power of the intensity restores it."""
_WINDOW_VOXELS = 3.0  # σ of the local means, in voxels of the working grid: about 3 mm for a prostate.
_MAX_LOG_RATIO = 5.0  # No single voxel may outweigh its neighbours, or speckle would decide.
_BAND_VOXELS = 4.0  # EM fits the voxels within this distance of the boundary, and all those of an organ with parts.


@dataclass(frozen=True, eq=False)
class SurfaceLikelihood:
    """The two terms of equation 11 on the working grid.

    `organ` holds (z, y, x) log-odds of the organ against the background. `parts` holds (classes, z, y, x)
    log-probabilities within the organ, if it has several classes.
    """

    organ: Scores
    parts: Scores | None
    mixture: Mixture


type Likelihood = ClassFit | SurfaceLikelihood


def fit_likelihood(spatial_prior: SpatialPrior, settings: OutlineSettings, progress: ProgressCallback) -> Likelihood:
    """Under an atlas, fit the paper's Gaussians to its features. Under a surface, fit local means to intensity."""
    if isinstance(spatial_prior, AtlasPrior):
        return fit_classes(spatial_prior.scan.get_amplitude_image(), spatial_prior.atlas, settings, progress)
    progress(0, "Fitting the classes")
    scan, grid, distance = spatial_prior.scan, spatial_prior.distance, spatial_prior.distance.array
    voxel_mm, half_voxel = get_finest_spacing(grid), scan.coarse.spacing / 2
    region = get_region_between(scan.coarse, grid.corners[0] + half_voxel, grid.corners[-1] - half_voxel)
    block = scan.coarse.cropped(region)
    intensity, fan = (
        resample(downsample_image(block.with_array(array), grid.spacing), grid)
        for array in (block.array, scan.fan[region])
    )
    depth = distance / np.float32(_BAND_VOXELS * voxel_mm)
    mask = (depth > -1) & (fan > 0.9) & ((depth < 1) | (spatial_prior.parts is not None))
    log_parts = _compute_part_log_prior(spatial_prior)
    log_prior = np.concatenate([np.zeros((1, *grid.shape), np.float32), spatial_prior.log_odds + log_parts])
    if spatial_prior.is_test_object:
        intensity = np.maximum(intensity, 0) ** np.float32(GEL_INTENSITY_POWER)
    fit = fit_local_means(grid.with_array(intensity), log_prior, mask, _WINDOW_VOXELS * voxel_mm)

    background, classes = fit.log_likelihood[0], fit.log_likelihood[1:]
    organ = classes[0] if spatial_prior.parts is None else softmax_in_place(classes + log_parts)
    log_ratio = gaussian_blur((organ - background).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO), voxel_mm / grid.spacing)
    # The local means are undefined beyond their band, so there the image term takes the sign of the prior.
    log_ratio += depth * (1 + 4 * np.square(depth))
    # At the user's points both terms are zero, so the outline passes through them at every α.
    log_ratio += spatial_prior.point_weights * (spatial_prior.log_odds - log_ratio)
    parts = None
    if spatial_prior.parts:
        part_ratios = gaussian_blur(
            np.maximum(classes - classes.max(axis=0), -_MAX_LOG_RATIO), voxel_mm / 2 / grid.spacing
        )
        # Likewise, the image cannot assign a class where the prior rules it out.
        parts = Scores(log_parts, part_ratios + 2 * np.minimum(log_parts + _MAX_LOG_RATIO / 2, 0))
    return SurfaceLikelihood(Scores(spatial_prior.log_odds, log_ratio), parts, fit.mixture)


def _compute_part_log_prior(spatial_prior: SurfacePrior) -> np.ndarray:
    """Return the (classes, z, y, x) log-probability of each class, given that the voxel is in the organ."""
    grid = spatial_prior.distance
    if spatial_prior.parts is None:
        return np.zeros((1, *grid.shape), np.float32)
    probabilities = spatial_prior.parts.resample_to(grid)[1:]
    # Where no class has any probability, the nearest one continues.
    nearest = compute_log_blur(probabilities, 2 * get_finest_spacing(grid) / grid.spacing)
    softmax_in_place(nearest)
    probabilities += 1e-3 * nearest
    return np.log(probabilities / probabilities.sum(axis=0))

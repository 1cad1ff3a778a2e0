"""A site's own atlas as the spatial prior."""

from typing import TYPE_CHECKING

import numpy as np

from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.filters import gaussian_blur
from spaem.core.grid_resampler import GridResampler
from spaem.core.image import Image
from spaem.tissue.estimation import Estimate
from spaem.tissue.markov import CancellationCheck
from spaem.tissue.masked_region import MaskedRegion
from spaem.tissue.potentials import MIN_PROBABILITY, compute_prior_costs

if TYPE_CHECKING:
    from spaem.model import Prior

_MAX_AXIS_VOXELS = 96
"""An atlas of a few brains has no finer detail than this."""
_MIN_CORRELATION = 0.3
_ALIGNMENT_ERROR_MM = 2.5
"""Bounding boxes align brains only to this accuracy, so the atlas is blurred by as much."""


def compute_site_prior_costs(
    prior: "Prior", region: MaskedRegion, coarse: Estimate, class_order: np.ndarray, check_cancelled: CancellationCheck
) -> tuple[np.ndarray, list[Flag]]:
    """Return (classes, *region.shape) values of −log ξ for the classes of `coarse` in `class_order`, and any flag.

    The atlas is scaled to the bounding box of the mask.
    """
    from spaem.model import Box  # Imported here to keep it out of the start-up time of a fit with no site prior.

    if len(prior.classes) != len(class_order):
        raise InputError(
            f"{prior.name}: needs {len(class_order)} classes, one for each tissue, but has {len(prior.classes)}"
        )
    shape = np.minimum(region.shape, _MAX_AXIS_VOXELS)
    steps = np.maximum(np.subtract(region.shape, 1), 1) / np.maximum(shape - 1, 1)
    grid = Image(np.broadcast_to(False, shape), region.grid.affine * [*steps, 1])
    check_cancelled()
    atlas = gaussian_blur(prior.resample_atlas(grid, Box.around(region.grid))[1:], _ALIGNMENT_ERROR_MM / grid.spacing)
    check_cancelled()
    mask, samples = region.mask[coarse.slices], GridResampler(grid, region.grid.cropped(coarse.slices))(atlas)
    atlas_order, correlation = _match_classes(samples[:, mask], np.argsort(class_order)[coarse.labels[mask]])
    message = "The site prior does not match this brain: it needs a mask of the whole brain, in the right orientation."
    flags = [Flag(FlagCode.PRIOR, message)] if correlation < _MIN_CORRELATION else []
    return compute_prior_costs(atlas[atlas_order], grid, region), flags


def _match_classes(atlas: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the atlas's class for each class of `labels`, and the highest correlation between any two classes.

    `atlas` is (classes, samples). Its order follows the site's label values, which are arbitrary.
    """
    membership = (labels == np.arange(len(atlas))[:, None]).astype(float)
    first, second = (
        rows - rows.mean(axis=1, keepdims=True) for rows in (membership, atlas / (atlas.sum(axis=0) + MIN_PROBABILITY))
    )
    correlations = first @ second.T / (np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1)) + 1e-12)
    sizes = atlas.sum(axis=1)
    if len(atlas) == 3:
        # Sites differ on the boundary of CSF and grey matter, but agree on white matter, and that CSF is the smaller.
        keys = np.where(np.arange(3) == correlations[2].argmax(), np.inf, sizes)
    else:
        keys = atlas @ labels / (sizes + MIN_PROBABILITY)
    return np.argsort(keys, kind="stable"), float(correlations.max())

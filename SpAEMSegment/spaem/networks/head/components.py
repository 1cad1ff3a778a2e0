"""Connected components of the head's masks, in 2 mm voxels. SciPy's import would take longer than they do."""

import numpy as np

from spaem.core.filters import gaussian_blur
from spaem.core.morphology import dilate_mask, erode_mask

_DENSITY_SIGMA = 6
"""In voxels of 4 mm."""
_MIN_SEED_DENSITY = 0.95
_OPENING_RADIUS = 3
_BRIDGE_RADIUS = 5


def select_seeded_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the face-connected components of `mask` that contain a voxel of `seeds`."""
    # With a border of zeros, a neighbour is at a fixed offset in the flattened array.
    allowed, reached = np.pad(mask, 1).ravel(), np.pad(seeds & mask, 1)
    flattened, count = reached.ravel(), -1
    while count < (count := int(np.count_nonzero(flattened))):
        for offset in reached.strides * 2:
            flattened[offset:] |= flattened[:-offset] & allowed[offset:]
            flattened[:-offset] |= flattened[offset:] & allowed[:-offset]
    return reached[1:-1, 1:-1, 1:-1]


def select_border_components(mask: np.ndarray) -> np.ndarray:
    """Return the components of `mask` that touch the array's border. An axis of length one has no border."""
    border = np.ones(mask.shape, bool)
    border[tuple(slice(1, -1) if size > 1 else slice(None) for size in mask.shape)] = False
    return select_seeded_components(mask, border)


def select_main_component(weights: np.ndarray, padding_mask: np.ndarray) -> np.ndarray:
    """Return the component of `weights > 0` with the highest density. Slices that are all padding do not split it."""
    mask = weights > 0
    density = gaussian_blur(weights[::2, ::2, ::2], _DENSITY_SIGMA) * mask[::2, ::2, ::2]
    seeds = np.zeros(mask.shape, bool)
    seeds[::2, ::2, ::2] = density >= density.max() * _MIN_SEED_DENSITY
    bridges = np.zeros(mask.shape, bool)
    for axes in ((1, 2), (0, 2), (0, 1)):
        is_missing, occupied = np.array(padding_mask.all(axis=axes)), np.flatnonzero(mask.any(axis=axes))
        is_missing[: occupied.min(initial=len(is_missing))] = is_missing[occupied.max(initial=0) :] = False
        widened = np.convolve(is_missing, np.ones(2 * _BRIDGE_RADIUS + 1))[_BRIDGE_RADIUS:-_BRIDGE_RADIUS]
        bridges |= np.expand_dims(widened > 0, axes)
    # The opening removes what a thin connection attaches, such as the neck by the spinal canal.
    eroded = erode_mask(mask, _OPENING_RADIUS)
    core = select_seeded_components(eroded | bridges, seeds) & eroded
    return dilate_mask(core, 2 * _OPENING_RADIUS, within=mask) if core.any() else select_seeded_components(mask, seeds)

"""Subsampling of arrays, and their division into cache-sized slabs."""

from collections.abc import Sequence

import numpy as np

from spaem.core.execution import split_range

_SLAB_VOXELS = 2**17
_MIN_SAMPLES_PER_AXIS = 32


def make_strided_region(strides: np.ndarray) -> tuple[slice, ...]:
    """Return the slices that select the central voxel of each block of `strides` voxels per axis."""
    return tuple(slice(stride // 2, None, stride) for stride in strides.tolist())


def subsample_voxels(array: np.ndarray) -> np.ndarray:
    """Return a strided view of `array` with 32 to 63 samples along each axis that is long enough."""
    return array[make_strided_region(np.maximum(np.array(array.shape) // _MIN_SAMPLES_PER_AXIS, 1))]


def split_into_slabs(shape: tuple[int, ...]) -> list[slice]:
    """Divide the first axis of a 3D `shape` into ranges of slices that fit in the CPU cache."""
    return split_range(shape[0], max(1, _SLAB_VOXELS // (shape[1] * shape[2])))


def compute_quantiles(values: np.ndarray, probabilities: Sequence[float]) -> list[float]:
    """Return the nearest-rank quantile of all `values` at each of `probabilities`, which lie in [0, 1]."""
    sorted_values = np.sort(values, axis=None)
    return [float(sorted_values[round(probability * (len(sorted_values) - 1))]) for probability in probabilities]

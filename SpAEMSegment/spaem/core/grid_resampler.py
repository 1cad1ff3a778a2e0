"""Repeated resampling of smooth maps between two grids with parallel axes."""

from collections.abc import Callable

import numpy as np

from spaem.core.execution import parallel_map, split_range
from spaem.core.filters import apply_separable_filter, build_interpolation_matrix
from spaem.core.image import Image

_SLAB_VOXELS = 2**18


class GridResampler:
    """Averages along axes where the target is coarser, and interpolates where it is finer. Edges are extended."""

    def __init__(self, source: Image, target: Image) -> None:
        index_transform = np.linalg.solve(source.affine, target.affine)
        self._target_shape = target.shape
        self._matrices = []
        for axis, (target_size, source_size) in enumerate(zip(target.shape, source.shape, strict=True)):
            step = index_transform[axis, axis]
            centres = index_transform[axis, 3] + step * np.arange(target_size)
            self._matrices.append(_build_axis_matrix(centres, step, source_size).astype(np.float32))
        voxels_per_slice = max(source.array.size, target.array.size) / target.shape[0]
        self._slabs = split_range(target.shape[0], max(int(_SLAB_VOXELS / voxels_per_slice), 2))

    def __call__(
        self,
        maps: np.ndarray,
        before: Callable[[np.ndarray], np.ndarray] = np.asarray,
        after: Callable[[np.ndarray], object] = id,
    ) -> np.ndarray:
        """Resample `maps` from shape (..., *source.shape) to float32 of shape (..., *target.shape).

        While a slab is in the CPU cache, `before` converts its input and `after` modifies its result in place.
        """
        result = np.empty((*maps.shape[:-3], *self._target_shape), np.float32)

        def fill_slab(slab: slice) -> None:
            source_indices = np.flatnonzero(self._matrices[0][slab].any(axis=0))
            source_slab = slice(source_indices[0], source_indices[-1] + 1)
            planes = apply_separable_filter(before(maps[..., source_slab, :, :]), [None, *self._matrices[1:]])
            for index in np.ndindex(maps.shape[:-3]):
                output = result[index][slab].reshape(slab.stop - slab.start, -1)
                np.matmul(self._matrices[0][slab, source_slab], planes[index].reshape(len(planes[index]), -1), output)
                after(output)

        parallel_map(fill_slab, self._slabs)
        return result


def _build_axis_matrix(centres: np.ndarray, width: float, size: int) -> np.ndarray:
    """Return (len(centres), size) weights of the source samples in target samples that are `width` samples wide."""
    if width < 1 + 1e-3:
        return build_interpolation_matrix(centres.round(3), size)
    offsets = np.clip(centres, 0, size - 1)[:, None] - np.arange(size)
    overlaps = np.clip((width + 1) / 2 - np.abs(offsets), 0, 1).round(4)
    return overlaps / overlaps.sum(axis=1, keepdims=True)

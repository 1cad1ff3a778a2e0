"""Resampling from one grid to another in physical space, and interpolation at arbitrary indices."""

import math

import numpy as np

from spaem.core.execution import parallel_map, split_range
from spaem.core.image import Image
from spaem.core.sampling import split_into_slabs

_MIN_VOXELS_FOR_SLABS = 2**21  # A larger result is computed in slabs, whose temporary arrays stay in the CPU cache.
_MAX_SKEW_VOXELS = 1e-3  # Grids that deviate by less over their whole extent are treated as axis-aligned.
_OBLIQUE_SLAB_SLICES = 8


def resample(source: Image, grid: Image, *, nearest: bool = False, outside: float = 0) -> np.ndarray:
    """Return `source` sampled at the voxels of `grid`, with shape `grid.shape`.

    Interpolation is linear and gives float32 or, with `nearest`, keeps the source's dtype. A source voxel extends half
    a step to each side of its centre, and positions beyond that get the value `outside`. If the grids are the same,
    the result may be the source's own array.
    """
    array = source.array if nearest else source.array.astype(np.float32, copy=False)
    if source.same_grid(grid):
        return array
    index_transform = np.linalg.solve(source.affine, grid.affine)[:3]
    source_axes = np.abs(index_transform[:, :3]).argmax(axis=0)
    skew = index_transform[:, :3].copy()
    skew[source_axes, range(3)] = 0
    if len(set(source_axes)) < 3 or (np.abs(skew) @ grid.shape).max() > _MAX_SKEW_VOXELS:
        return _resample_oblique(array, index_transform, grid.shape, nearest, outside)
    array = array.transpose(source_axes)
    positions = [
        index_transform[source_axis, axis] * np.arange(grid.shape[axis]) + index_transform[source_axis, 3]
        for axis, source_axis in enumerate(source_axes)
    ]
    is_outside = [~_is_inside_axis(line, size) for line, size in zip(positions, array.shape, strict=True)]
    # Gathering along the last axis is slowest, so it is done when the array is smallest.
    is_upsampling = grid.array[0].size > array[0].size or grid.array.size > array.size
    upsampling_order = (0, 2, 1) if grid.shape[0] < array.shape[0] else (2, 1, 0)
    for axis in upsampling_order if is_upsampling else (0, 1, 2):
        array = _resample_axis(array, positions[axis], axis, nearest)
    for axis in range(3):
        np.moveaxis(array, axis, 0)[is_outside[axis]] = outside
    return array


def interpolate(arrays: np.ndarray, indices: np.ndarray, nearest: bool = False) -> np.ndarray:
    """Interpolate the last d axes of `arrays` at continuous `indices` of shape (d, ...), clamped to the edges.

    The result has the leading axes of `arrays`, followed by the trailing axes of `indices`.
    """
    batch_shape, shape = arrays.shape[: -len(indices)], arrays.shape[-len(indices) :]
    flat, first_corner = arrays.reshape(*batch_shape, -1), np.zeros(indices.shape[1:], np.intp)
    strides_and_weights = []
    for axis, (axis_indices, size) in enumerate(zip(indices, shape, strict=True)):
        positions, stride = np.clip(axis_indices, 0, size - 1), math.prod(shape[axis + 1 :])
        lower = np.floor(positions + 0.5) if nearest else np.minimum(np.floor(positions), max(size - 2, 0))
        first_corner += lower.astype(np.intp) * stride
        if not nearest and size > 1:
            strides_and_weights.append((stride, (positions - lower).astype(np.result_type(arrays, np.float32))))

    def blend_corners(corner: np.ndarray, depth: int) -> np.ndarray:
        if depth == len(strides_and_weights):
            return flat.take(corner, -1)
        stride, weight = strides_and_weights[depth]
        low, high = blend_corners(corner, depth + 1), blend_corners(corner + stride, depth + 1)
        return low + np.subtract(high, low, dtype=weight.dtype) * weight

    return blend_corners(first_corner, 0)


def _is_inside_axis(positions: np.ndarray, size: int) -> np.ndarray:
    return (positions >= -0.5 - 1e-4) & (positions <= size - 0.5 + 1e-4)


def _resample_axis(array: np.ndarray, positions: np.ndarray, axis: int, nearest: bool) -> np.ndarray:
    shape = [*array.shape[:axis], len(positions), *array.shape[axis + 1 :]]
    if math.prod(shape) < _MIN_VOXELS_FOR_SLABS:
        return _interpolate_axis(array, positions, axis, nearest)
    if axis == 0:
        array = np.ascontiguousarray(array)  # Otherwise `take` copies the whole array for each slab.
    result = np.empty(shape, array.dtype)

    def fill_slab(slab: slice) -> None:
        slab_array, slab_positions = (array[slab], positions) if axis else (array, positions[slab])
        result[slab] = _interpolate_axis(slab_array, slab_positions, axis, nearest)

    parallel_map(fill_slab, split_into_slabs(result.shape))
    return result


def _interpolate_axis(array: np.ndarray, positions: np.ndarray, axis: int, nearest: bool) -> np.ndarray:
    last_index = array.shape[axis] - 1
    positions = np.clip(positions, 0, last_index).round(5)
    lower = np.floor(positions + 0.5 * nearest).astype(np.intp)
    result = array.take(lower, axis)
    if not nearest and (positions != lower).any():
        increment = array.take(np.minimum(lower + 1, last_index), axis)
        increment -= result
        increment *= (positions - lower).astype(np.float32).reshape([-1 if index == axis else 1 for index in range(3)])
        result += increment
    return result


def _resample_oblique(
    array: np.ndarray, index_transform: np.ndarray, shape: tuple[int, ...], nearest: bool, outside: float
) -> np.ndarray:
    from scipy import ndimage  # Slow to import, and aligned grids do not need it.

    result = np.empty(shape, array.dtype)
    # Edge padding lets the outer half voxel be interpolated like the interior.
    padded = np.pad(array, 1, mode="edge")
    inside = np.ones(array.shape, bool)

    def fill_slab(slab: slice) -> None:
        matrix, offset = index_transform[:, :3], index_transform[:, 3] + slab.start * index_transform[:, 0]
        output = result[slab]
        ndimage.affine_transform(padded, matrix, offset + 1, output.shape, output, order=0 if nearest else 1)
        output[~ndimage.affine_transform(inside, matrix, offset, output.shape, order=0, mode="grid-constant")] = outside

    parallel_map(fill_slab, split_range(shape[0], _OBLIQUE_SLAB_SLICES))
    return result

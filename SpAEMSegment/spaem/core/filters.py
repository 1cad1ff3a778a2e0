"""Smoothing and downsampling as matrix products, whose cost does not depend on the width of the kernel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.execution import parallel_map, split_range
from spaem.core.image import Image

_SLAB_VOXELS = 500_000
_MIN_SIGMA_SAMPLES, _KERNEL_RADIUS_SIGMAS = 0.2, 4


def apply_separable_filter(array: np.ndarray, matrices: Sequence[np.ndarray | None]) -> np.ndarray:
    """Multiply each of the last three axes of `array` by its (new length, old length) matrix, and return float32.

    An axis whose matrix is None is unchanged.
    """
    result = array.astype(np.float32, order="C", copy=False)
    steps = [(matrix.astype(np.float32), axis) for axis, matrix in enumerate(matrices) if matrix is not None]
    # The axis that shrinks most goes first, which makes the later products smaller.
    for matrix, axis in sorted(steps, key=lambda step: step[0].shape[0] / step[0].shape[1]):
        *batch_shape, slices, rows, columns = result.shape
        if axis == 0:
            result = (matrix @ result.reshape(*batch_shape, slices, -1)).reshape(*batch_shape, -1, rows, columns)
        elif axis == 1:
            result = matrix @ result
        else:
            result = (result.reshape(-1, columns) @ matrix.T).reshape(*batch_shape, slices, rows, -1)
    return result


def build_gaussian_matrix(size: int, sigma: float) -> np.ndarray | None:
    """Return (size, size) Gaussian weights whose rows sum to 1, or None if they would be the identity.

    `sigma` is in samples.
    """
    if sigma < _MIN_SIGMA_SAMPLES or size == 1:
        return None
    distances = np.subtract.outer(np.arange(size), np.arange(size)) / sigma
    weights = np.where(np.abs(distances) <= _KERNEL_RADIUS_SIGMAS, np.exp(-0.5 * distances**2), 0)
    return weights / weights.sum(axis=1, keepdims=True)


def gaussian_blur(array: np.ndarray, sigmas: ArrayLike) -> np.ndarray:
    """Smooth the last three axes of `array` with one or three `sigmas`, in voxels, and return float32.

    At the edges the kernel is renormalized over the voxels inside the array.
    """
    axes = zip(array.shape[-3:], np.broadcast_to(sigmas, 3), strict=True)
    return apply_separable_filter(array, [build_gaussian_matrix(size, sigma) for size, sigma in axes])


def make_coarse_grid(image: Image, spacing: ArrayLike) -> Image:
    """Return an empty grid with the extent of `image` and about `spacing` mm per voxel. No axis is made finer."""
    old_shape = np.array(image.shape)
    # The offset keeps the last digit of a header's spacing from deciding how an exact half is rounded.
    new_shape = np.clip(np.rint(old_shape * image.spacing / spacing + 1e-3), 1, old_shape).astype(int)
    factors = old_shape / new_shape
    affine = image.affine * [*factors, 1]
    affine[:3, 3] = image.to_ras((factors - 1) / 2)
    return Image(np.broadcast_to(False, new_shape), affine, image.name, image.uncalibrated)


def downsample_image(image: Image, spacing: ArrayLike) -> Image:
    """Return the float32 block means of `image` on `make_coarse_grid(image, spacing)`."""
    grid = make_coarse_grid(image, spacing)
    sizes = zip(grid.shape, image.shape, strict=True)
    matrices = [None if new == old else build_averaging_matrix(new, old) for new, old in sizes]
    if image.array.size < 2 * _SLAB_VOXELS or grid.shape[1:] == image.shape[1:]:
        return grid.with_array(apply_separable_filter(image.array, matrices))
    # Converting a few frames at a time keeps the floats in the CPU cache.
    slabs = split_range(image.shape[0], max(1, _SLAB_VOXELS // image.array[0].size))
    frames = parallel_map(lambda slab: apply_separable_filter(image.array[slab], [None, *matrices[1:]]), slabs)
    return grid.with_array(apply_separable_filter(np.concatenate(frames), [matrices[0], None, None]))


def build_interpolation_matrix(positions: np.ndarray, size: int) -> np.ndarray:
    """Return (len(positions), size) linear interpolation weights. Positions are clamped to [0, size − 1]."""
    return np.maximum(1 - np.abs(np.subtract.outer(np.clip(positions, 0, size - 1), np.arange(size))), 0)


def build_averaging_matrix(new_size: int, old_size: int) -> np.ndarray:
    """Return the (new_size, old_size) weights that average samples by their overlap, over the same extent."""
    edges = np.linspace(0, old_size, new_size + 1)[:, None]
    return np.diff(np.clip(edges - np.arange(old_size), 0, 1), axis=0) * new_size / old_size


def average_onto_grid(image: Image, grid: Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `image` in each voxel of `grid`, and a float32 mask of the voxels that lie mostly inside it.

    Both must be axis-aligned with positive spacing. Where `grid` is the finer, this is linear interpolation.
    """
    matrices, region, is_scanned = [], [], np.ones((), np.float32)
    for axis, (size, step) in enumerate(zip(grid.shape, grid.spacing / image.spacing, strict=True)):
        centres = grid.affine[axis, 3] - image.affine[axis, 3]
        centres = centres / image.spacing[axis] + step * np.arange(size)
        width = max(step, 1)
        weights = ((width + 1) / 2 - np.abs(np.subtract.outer(centres, np.arange(image.shape[axis])))).clip(0, 1)
        is_inside = weights.sum(axis=1) > 0.499 * width
        weights *= (is_inside / np.maximum(weights.sum(axis=1), 1e-9))[:, None]
        used = np.flatnonzero(weights.any(axis=0))
        region.append(slice(used[0], used[-1] + 1) if used.size else slice(1))
        matrices.append(weights[:, region[-1]])
        is_scanned = np.multiply.outer(is_scanned, is_inside)
    return apply_separable_filter(image.array[tuple(region)], matrices), is_scanned

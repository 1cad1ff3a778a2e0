"""Smooth deformation of a signed distance field, so that its zero level passes through given points."""

import numpy as np

from spaem.core.image import Image
from spaem.core.resample import interpolate

type Kernel = tuple[tuple[float, float], ...]
"""A sum of Gaussians: each one's σ, in the field's finest voxels, and its weight."""

_WIDTH_VOXELS = 6.5
FIT_ERROR_KERNEL: Kernel = ((3.0, 0.2), (_WIDTH_VOXELS, 0.45), (13.0, 0.35))
"""The covariance of a fitted outline's error, by which an edge point also corrects its wider surroundings."""
LOCAL_KERNEL: Kernel = ((3.0, 0.25), (_WIDTH_VOXELS, 0.75))
"""For a manual edit, which should change only what is near it."""
_MAX_SLOPE = 0.9  # Of the offsets. A large displacement widens the kernel, so that the surface cannot fold.
_RIDGE = 2e-3  # Settles two coincident points at their mean.


def compute_point_offsets(
    distance: Image, points: np.ndarray, kernel: Kernel = FIT_ERROR_KERNEL, noise: np.ndarray | float = 0
) -> np.ndarray:
    """Return the (z, y, x) offsets, in millimetres, that make the signed `distance` zero at the (n, 3) `points`.

    The offsets are the mean of a Gaussian process, so they are smooth and vanish far from the points. `points` are in
    the coordinates of `distance`, oldest first: one that a newer point contradicts is ignored. `noise` is each
    point's variance relative to the kernel's.
    """
    indices = distance.to_index(points) * (np.array(distance.shape) > 1)
    residuals = -interpolate(distance.array, indices.T).astype(float)
    positions, voxel_mm = indices * distance.spacing, get_finest_spacing(distance)
    squared_gaps = np.square(positions[:, None] - positions).sum(axis=-1)
    active = ~_find_superseded(squared_gaps, residuals, voxel_mm)
    indices, residuals, squared_gaps = indices[active], residuals[active], squared_gaps[np.ix_(active, active)]
    slope = sum(weight / width for width, weight in kernel) * np.exp(-0.5)
    unit_mm = max(voxel_mm, np.abs(residuals).max() * slope / _MAX_SLOPE)
    covariance = sum(weight * np.exp(-0.5 * squared_gaps / (width * unit_mm) ** 2) for width, weight in kernel)
    coefficients = np.linalg.solve(
        covariance + np.diag(np.broadcast_to(_RIDGE + noise, len(active))[active]), residuals
    )
    widths, weights = np.repeat(kernel, len(indices), axis=0).T
    return _sum_gaussians(
        distance, np.tile(indices, (len(kernel), 1)), widths * unit_mm, weights * np.tile(coefficients, len(kernel))
    )


def compute_point_weights(grid: Image, points: np.ndarray) -> np.ndarray:
    """Return the (z, y, x) fraction of the boundary's error that the (n, 3) `points` remove: 1 at each, 0 far away."""
    remaining = np.ones(grid.shape, np.float32)
    width_mm = np.array([_WIDTH_VOXELS * get_finest_spacing(grid)])
    for index in grid.to_index(points) * (np.array(grid.shape) > 1):
        remaining *= 1 - _sum_gaussians(grid, index[None], width_mm, np.ones(1))
    return 1 - remaining


def get_finest_spacing(grid: Image) -> float:
    """Return the smallest spacing, in millimetres, among the axes that have more than one voxel."""
    return float(grid.spacing[np.array(grid.shape) >= min(max(grid.shape), 2)].min())


def _find_superseded(squared_gaps: np.ndarray, residuals: np.ndarray, voxel_mm: float) -> np.ndarray:
    """Return which points lie above or below a newer one, so that no smooth surface could pass through both."""
    normal_gaps = np.abs(np.subtract.outer(residuals, residuals))
    tangential_gaps = np.sqrt(np.maximum(squared_gaps - normal_gaps**2, 0))
    conflicts = tangential_gaps < np.minimum(1.2 * normal_gaps, _WIDTH_VOXELS * voxel_mm)
    return np.asarray(np.triu(conflicts, 1).any(axis=1))


def _sum_gaussians(grid: Image, indices: np.ndarray, widths_mm: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Return the (z, y, x) sum of Gaussians centred at the (n, 3) `indices`, as one matrix product."""
    z, y, x = (
        np.exp(-0.5 * np.minimum(((np.arange(size)[:, None] - centres) * step / widths_mm) ** 2, 40)).astype(np.float32)
        for size, centres, step in zip(grid.shape, indices.T, grid.spacing, strict=True)
    )
    return ((z[:, None] * y).reshape(-1, len(heights)) @ (x * heights.astype(np.float32)).T).reshape(grid.shape)

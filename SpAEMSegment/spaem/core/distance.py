"""Smooth signed distance fields, computed by Gaussian convolution.

A Gaussian blur of a half-space is the normal distribution function of the distance to its edge, so the distance can be
read back from the blurred mask. That takes two separable matrix products, resolves fractions of a voxel, and needs no
SciPy import, which alone would take longer than a fit.
"""

import math
from functools import cache

import numpy as np

from spaem.core.image import Image

MAX_DISTANCE_SIGMAS = 21.0
"""Distances saturate at this many kernel widths, where the product of three kernel weights nears float64's limit."""


def compute_signed_distance(coverage: Image, sigma_mm: float) -> Image:
    """Return the distance to a region's boundary in millimetres: float32, positive inside.

    `coverage` is the fraction of each voxel inside the region. Detail narrower than `sigma_mm` is smoothed away, and
    the volume is preserved. The region is taken to continue through the edge of the grid.
    """
    # Rounding errors in a full voxel would count as outside, and cap the depth.
    inside = coverage.array.round(4).astype(np.float64)
    log_inside, log_outside = compute_log_blur(np.array([inside, 1 - inside]), sigma_mm / coverage.spacing)
    log_odds = log_inside - log_outside
    roots, quantiles = _get_probit_table()
    indices = np.minimum(np.sqrt(np.abs(log_odds)) * np.float32(1 / roots[1]), np.float32(len(roots) - 1.001))
    lower = indices.astype(np.intp)
    distance = quantiles.take(lower) + np.diff(quantiles).take(lower) * (indices - lower.astype(np.float32))
    distance = np.copysign(distance, log_odds)
    # Blurring moves a convex boundary inwards. One Newton step on the volume moves it back.
    smoothed = np.clip(0.5 + distance / 2, 0, 1)
    if area := np.count_nonzero(np.abs(distance) < 1) / 2:
        distance += np.float32(np.clip((inside.sum() - smoothed.sum(dtype=float)) / area, -0.5, 0.5))
    return coverage.with_array(distance * np.float32(sigma_mm))


def compute_coverage(field: Image) -> Image:
    """Return the fraction of each voxel in which a smooth `field` is positive, from its value and gradient."""
    array = field.array
    change = np.zeros(array.shape, np.float32)
    for axis, size in enumerate(array.shape):
        # The image samples a thick slice at its centre, so only the finer axes are anti-aliased.
        if size > 1 and field.spacing[axis] < 1.5 * field.spacing[np.array(array.shape) > 1].min():
            change += np.square(np.gradient(array, axis=axis))
    return field.with_array(np.clip(0.5 + array / (np.sqrt(change) + np.float32(1e-6)), 0, 1))


def compute_log_blur(arrays: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """Return the float32 logarithm of the Gaussian blur of (n, z, y, x) non-negative `arrays`; `sigmas` are in voxels.

    The kernel is not truncated, so the result still falls with the squared distance far from any non-zero voxel.
    """
    count, *shape = arrays.shape
    z, y, x = (_build_kernel_matrix(size, float(sigma)) for size, sigma in zip(shape, sigmas, strict=True))
    blurred = y @ (arrays.astype(np.float64, copy=False).reshape(-1, shape[2]) @ x.T).reshape(-1, *shape[1:])
    blurred = z @ blurred.reshape(count, shape[0], -1)
    return np.log(np.maximum(blurred, 1e-300)).astype(np.float32).reshape(arrays.shape)


def _build_kernel_matrix(size: int, sigma: float) -> np.ndarray:
    offsets = np.subtract.outer(np.arange(size), np.arange(size)) / sigma
    # The floor keeps subnormal numbers, which are slow, out of the products.
    weights = np.exp(-0.5 * np.minimum(np.abs(offsets), MAX_DISTANCE_SIGMAS) ** 2)
    return weights / weights.sum(axis=1, keepdims=True)


@cache
def _get_probit_table() -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spaced square roots of log-odds, and the standard normal quantile of each."""
    quantiles = np.linspace(0, MAX_DISTANCE_SIGMAS, 500)
    tails = np.array([math.erfc(quantile / math.sqrt(2)) / 2 for quantile in quantiles])
    sample_roots = np.sqrt(np.maximum(np.log1p(-tails) - np.log(tails), 0))
    roots = np.linspace(0, sample_roots[-1], 256)
    return roots, np.interp(roots**2, sample_roots**2, quantiles).astype(np.float32)

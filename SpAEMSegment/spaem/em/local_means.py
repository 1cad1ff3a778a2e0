"""EM under ξ (equations 7, 9 and 10) with class means that vary smoothly over the image.

One Gaussian per class cannot describe an organ whose surroundings are bright on one side and dark on another. Here each
class's mean is a Gaussian-weighted local average, and the classes share one variance, so the likelihoods cross where
the intensity is halfway between the local means.
"""

from dataclasses import dataclass

import numpy as np

from spaem.core.filters import apply_separable_filter, build_gaussian_matrix, build_interpolation_matrix
from spaem.core.image import Image
from spaem.em.likelihood import Mixture, softmax_in_place

MAX_ITERATIONS = 10
_TOLERANCE = 0.01  # EM has converged when the mean absolute change of the posterior is smaller.
_SHRINKAGE = 0.01  # The weight, in a class's local mean, of the local mean of all classes.


@dataclass(frozen=True, eq=False)
class LocalMeansFit:
    """`log_likelihood` is (classes, z, y, x), up to a constant per voxel, and zero where no voxel was fitted.

    `mixture` summarises the fit for the report: each class's mean over all its voxels, and the shared variance.
    """

    log_likelihood: np.ndarray
    mixture: Mixture


def fit_local_means(intensity: Image, log_prior: np.ndarray, mask: np.ndarray, sigma_mm: float) -> LocalMeansFit:
    """Fit the voxels of `intensity` in the boolean `mask`, under the (classes, z, y, x) logarithm of ξ.

    `sigma_mm` is the width of the Gaussian window over which each class's mean is taken.
    """
    pooling, expansion = _build_window_matrices(intensity.shape, sigma_mm / intensity.spacing)
    indices = np.flatnonzero(mask)
    class_count, voxel_count = len(log_prior), max(len(indices), 1)
    values = intensity.array.ravel().take(indices)
    log_prior = log_prior.reshape(class_count, -1).take(indices, axis=1)
    posterior = log_prior.copy()
    softmax_in_place(posterior)
    volumes = np.zeros((2 * class_count, intensity.array.size), np.float32)
    history: list[float] = []
    converged = False
    while not converged and len(history) < MAX_ITERATIONS:
        # M step, equations 9 and 10, within the window.
        for volume, row in zip(volumes, (*posterior, *(posterior * values)), strict=True):
            volume[indices] = row
        counts, sums = apply_separable_filter(volumes.reshape(2, class_count, *intensity.shape), pooling)
        means = (sums + _SHRINKAGE * sums.sum(axis=0)) / (counts + _SHRINKAGE * counts.sum(axis=0) + 1e-12)
        means = apply_separable_filter(means, expansion).reshape(class_count, -1).take(indices, axis=1)
        squared_errors = np.square(values - means)
        variance = max(float(np.vdot(posterior, squared_errors)) / voxel_count, 1e-6)
        # E step, equation 7.
        log_likelihood = squared_errors * np.float32(-0.5 / variance)
        previous, posterior = posterior, log_prior + log_likelihood
        log_evidence = float(softmax_in_place(posterior).sum(dtype=float)) / voxel_count
        history.append(log_evidence - 0.5 * float(np.log(2 * np.pi * variance)))
        converged = bool(np.abs(posterior - previous).sum() / (2 * voxel_count) < _TOLERANCE)

    for volume, row in zip(volumes, log_likelihood, strict=False):
        volume[indices] = row
    totals = np.maximum(posterior.sum(axis=1, dtype=float), 1e-6)
    class_means, variances = (posterior @ values / totals)[:, None], np.full((class_count, 1), variance)
    mixture = Mixture(class_means, variances, totals, "gaussian", np.ones(class_count), tuple(history), converged)
    return LocalMeansFit(volumes[:class_count].reshape(class_count, *intensity.shape), mixture)


def _build_window_matrices(
    shape: tuple[int, ...], sigmas: np.ndarray
) -> tuple[list[np.ndarray | None], list[np.ndarray | None]]:
    """Return, per axis, a Gaussian filter sampled about once per σ, and the interpolation back to every voxel."""
    pooling: list[np.ndarray | None] = []
    expansion: list[np.ndarray | None] = []
    for size, sigma in zip(shape, sigmas, strict=True):
        window = build_gaussian_matrix(size, sigma)
        if window is None or sigma < 1:
            pooling.append(window)
            expansion.append(None)
            continue
        count = max(round(size / sigma), 2)
        pooling.append(build_interpolation_matrix(np.linspace(0, size - 1, count), size) @ window)
        expansion.append(build_interpolation_matrix(np.linspace(0, count - 1, size), count))
    return pooling, expansion

"""Partial volume estimation: each tissue's fraction of each voxel.

A voxel's intensity is the mixture Σ f_k·μ_k of the pure means, plus noise. The labels around it give a prior mean g
for f, with the covariance diag(g) − ggᵀ of a Dirichlet distribution. Each channel then applies one Kalman update. A
voxel inside one tissue therefore stays pure however noisy it is, and at a boundary intensity decides.
"""

import numpy as np

from spaem.core.execution import parallel_map
from spaem.core.sampling import split_into_slabs
from spaem.tissue.estimation import find_interior_samples
from spaem.tissue.masked_region import Samples
from spaem.tissue.mean_fields import IntensityModel
from spaem.tissue.potentials import UnaryPotentials

_CENTRE_VOTES = np.uint8(4)
"""A voxel's own label counts as much as this many of its six neighbours' labels."""
_SAMPLE_COUNT = 100_000
_SHIFT_SHRINKAGE = 20


def estimate_partial_volumes(
    potentials: UnaryPotentials, model: IntensityModel, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the masked region's mixed voxels, and their (classes, voxels) fractions."""
    region, evaluate_means, class_count = (
        potentials.region,
        potentials.make_mean_evaluator(model),
        model.levels.shape[1],
    )
    class_indices = np.arange(class_count, dtype=np.uint8)[:, None, None, None]
    padded, shifts = np.pad(labels, 1, mode="edge"), _estimate_pure_shifts(potentials, model, labels)

    def estimate_slab(slab: slice) -> tuple[np.ndarray, np.ndarray]:
        membership = (padded[slab.start : slab.stop + 2] == class_indices).view(np.uint8)
        interior = (slice(None), *[slice(1, -1)] * 3)
        votes = membership[interior] * _CENTRE_VOTES
        for axis in (1, 2, 3):
            for side in (slice(None, -2), slice(2, None)):
                votes += membership[(*interior[:axis], side, *interior[axis + 1 :])]
        votes = votes.reshape(class_count, -1)
        indices = np.flatnonzero(region.mask[slab].ravel() & ((votes > 0).sum(axis=0, dtype=np.uint8) > 1))
        fractions = votes.take(indices, axis=1).astype(np.float32)
        fractions /= fractions.sum(axis=0)
        covariance = fractions * (np.eye(class_count, dtype=np.float32)[:, :, None] - fractions[:, None])
        for index, channel in enumerate(potentials.channels):
            means = evaluate_means(index, slab, None).reshape(class_count, -1).take(indices, axis=1)
            means = (means + shifts[index][:, None]) * channel.valid[slab].take(indices)
            cross_covariance = (covariance * means).sum(axis=1)
            gain = cross_covariance / ((cross_covariance * means).sum(axis=0) + np.float32(model.noise[index] ** 2))
            fractions += gain * (channel.values[slab].take(indices) - (fractions * means).sum(axis=0))
            if index + 1 < len(potentials.channels):
                covariance -= gain * cross_covariance[:, None]
        np.maximum(fractions, 0, out=fractions)
        return indices + slab.start * labels[0].size, fractions / fractions.sum(axis=0)

    indices, fractions = zip(*parallel_map(estimate_slab, split_into_slabs(region.shape)), strict=True)
    return np.concatenate(indices), np.concatenate(fractions, axis=1)


def _estimate_pure_shifts(potentials: UnaryPotentials, model: IntensityModel, labels: np.ndarray) -> np.ndarray:
    """Return the (channels, classes) mean residuals of each class's interior. Mixed voxels bias the fitted means."""
    samples = Samples(potentials.region, potentials.channels, _SAMPLE_COUNT, smooth=False)
    is_interior, sampled_labels = find_interior_samples(labels, samples), labels[samples.slices]
    means = model.spline.build_design(samples.positions).evaluate(model.fields)
    if potentials.offsets:
        means += [offsets[:, *samples.slices] for offsets in potentials.offsets]
    shifts = np.zeros(model.levels.shape, np.float32)
    for index, label in np.ndindex(shifts.shape):
        mask = is_interior & (sampled_labels == label) & samples.valid[index]
        residuals = (samples.values[index] - means[index, label])[mask]
        shifts[index, label] = residuals.sum() / (len(residuals) + _SHIFT_SHRINKAGE)
    return shifts

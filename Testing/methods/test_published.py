"""The published method from amplitudes to labels, against a direct SciPy implementation."""

import tracemalloc

import numpy as np
import pytest
from scipy import ndimage, stats

from spaem.core.execution import ignore_progress
from spaem.core.image import Image
from spaem.em import classes
from spaem.em.atlas import Atlas
from spaem.em.classes import fit_classes
from spaem.outline import OutlineSettings
from spaem.preprocessing import amplitude
from spaem.preprocessing.features import estimate_nakagami_shape

SETTINGS = OutlineSettings(preset="paper", modality="ultrasound", attenuation=0, window=2.5)
SPACING = [2, 0.5, 0.5]


def create_sweep(frames=8):
    """Return amplitudes, a fan with one empty frame, and a ξ that has 0, 1 and intermediate values."""
    z, y, x = np.ogrid[-1 : 1 : frames * 1j, -1:1:50j, -1:1:60j]
    radius = np.sqrt(z**2 + y**2 + x**2)
    fan = np.broadcast_to((np.abs(x) < 0.9 - 0.3 * y) & (z < 1), radius.shape)
    array = np.random.default_rng(0).rayleigh(np.where(radius + 0.2 * x < 0.65, 0.6, 0.9)).astype(np.float32) * fan
    return array, fan, np.clip(1.5 - 1.6 * radius, 0, 1).astype(np.float32)


def compute_reference_likelihood(array, fan, probability, iterations):
    """Return each class's log-likelihood in the fan."""
    array, size = array.astype(float), (1, 5, 5)
    floored = np.maximum(array, 1e-3) ** 2
    mean, power, floored_power, logs = (
        ndimage.uniform_filter(item, size) for item in (array, array**2, floored, np.log(floored))
    )
    value_range = ndimage.maximum_filter(array, size) - ndimage.minimum_filter(array, size)
    moment_features = [
        np.sqrt((power - mean**2).clip(0)),
        np.sqrt(power.clip(0) / 2),
        estimate_nakagami_shape(np.log(floored_power) - logs),
    ]
    data = np.array([array, mean, ndimage.median_filter(array, size), value_range, *moment_features])[:, fan].T
    gamma = prior = np.array([1 - probability[fan], probability[fan]], float)
    for _ in range(iterations + 1):
        means = [np.average(data, 0, weights) for weights in gamma]
        stds = [
            np.average((data - mean_row) ** 2, 0, weights) ** 0.5
            for mean_row, weights in zip(means, gamma, strict=True)
        ]
        likelihood = np.array([stats.norm.logpdf(data, *pair).sum(axis=1) for pair in zip(means, stds, strict=True)])
        joint = prior * np.exp(likelihood - likelihood.max(axis=0)) + 1e-300 * prior
        gamma = joint / joint.sum(axis=0)
    return likelihood


def fit_sweep(array, fan, probability, slice_axis=0):
    affine = np.diag([*np.insert(SPACING[1:], slice_axis, SPACING[0]), 1])
    array, fan, probability = (np.moveaxis(item, 0, slice_axis) for item in (array, fan, probability))
    return fit_classes(
        amplitude.AmplitudeImage(Image(array, affine), fan), Atlas(probability[None], affine), SETTINGS, ignore_progress
    )


@pytest.mark.parametrize("slice_axis", range(3))
@pytest.mark.parametrize("low_memory_count", [1, 10**9])
def test_labels_equal_the_reference_implementation_at_every_alpha(slice_axis, low_memory_count, monkeypatch):
    monkeypatch.setattr(classes, "_LOW_MEMORY_VOXEL_COUNT", low_memory_count)
    monkeypatch.setattr(amplitude, "_SLAB_VOXELS", 3000)
    array, fan, probability = create_sweep()
    fit = fit_sweep(array, fan, probability, slice_axis)
    likelihood, decision = (
        compute_reference_likelihood(array, fan, probability, len(fit.mixture.history)),
        fit.create_decision(ignore_progress),
    )
    actual = np.moveaxis(fit.likelihood, slice_axis + 1, 1)[:, fan]
    np.testing.assert_allclose(actual, likelihood, rtol=2e-3, atol=2e-3)
    for alpha in (0.875, 0.3, 0, 1):
        out = np.zeros(fit.grid.shape, np.uint8)
        decision.write_labels(out, np.uint8([0, 1]), np.full(len(out), alpha), np.s_[:, :, :])
        weights = np.exp((1 - alpha) * (likelihood - likelihood.max(axis=0)).clip(-700))
        expected = (np.array([1 - probability[fan], probability[fan]]) ** alpha * weights).argmax(axis=0)
        assert np.count_nonzero(np.moveaxis(out, slice_axis, 0)[fan] != expected) <= 1


def test_peak_memory_excludes_voxels_that_the_prior_decides(monkeypatch):
    monkeypatch.setattr(amplitude, "_SLAB_VOXELS", 30_000)
    monkeypatch.setenv("SPAEM_THREADS", "1")
    array, fan, probability = create_sweep(600)
    tracemalloc.start()
    try:
        fit_sweep(array, fan, probability).create_decision(ignore_progress)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 7 * 4 * np.count_nonzero(fan)

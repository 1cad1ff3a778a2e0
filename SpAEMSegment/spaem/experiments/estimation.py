"""Figures 5 and 6: how accurately EM recovers the known parameters of a synthetic image."""

from dataclasses import dataclass

import numpy as np

from spaem.core.execution import ProgressCallback, ignore_progress
from spaem.core.image import AXIAL, Image
from spaem.core.resample import resample
from spaem.em.mixture import fit_mixture
from spaem.experiments.results import (
    CLASS_NAMES,
    FEATURE_COUNTS,
    PIXEL_COUNTS,
    EstimatorVariance,
    FitCriteria,
    GoodnessOfFit,
    ParameterStatistics,
)
from spaem.measure.estimates import cramer_rao_bound, cramer_von_mises
from spaem.phantoms.ultrasound import ultrasound_phantom

MEANS = np.array([4.0, 1.0])
VARIANCE = 1.0
_GRID_SIZE, _PIXEL_MM = 128, 0.7
_EM_TOLERANCE = 1e-5  # Far below the estimates' standard deviation, so that EM has reached the maximum likelihood.


@dataclass(frozen=True, eq=False)
class PhantomSections:
    """Central transverse sections of phantom glands: `masks` is (glands, pixels), on a grid fixed to the probe."""

    masks: np.ndarray

    @classmethod
    def from_phantoms(cls, count: int = 43) -> "PhantomSections":
        masks = []
        for seed in range(count):
            _, labels = ultrasound_phantom(seed, spacing=(1, 1, 4), end_fire=False)
            affine = np.eye(4)
            affine[:3, :3] = AXIAL * _PIXEL_MM
            height = labels.to_ras(np.argwhere(labels.array).mean(axis=0))[2]
            affine[:3, 3] = _GRID_SIZE * _PIXEL_MM / 2, _GRID_SIZE * _PIXEL_MM - 5, height
            masks.append(resample(labels, Image(np.empty((1, _GRID_SIZE, _GRID_SIZE)), affine)).ravel() > 0.5)
        return cls(np.array(masks))

    def compute_prior(self, excluded_index: int | None = None) -> np.ndarray:
        """Return the (2, pixels) spatial prior of equation 1, from all masks but `excluded_index`."""
        probability = np.delete(self.masks, [] if excluded_index is None else excluded_index, axis=0).mean(
            axis=0, dtype=np.float32
        )
        return np.array([1 - probability, probability])


def generate_features(gland: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Return (count, pixels) independent Gaussian features for the (pixels,) Boolean mask `gland`."""
    return random.normal(MEANS[gland.astype(int)], VARIANCE**0.5, (count, len(gland))).astype(np.float32)


def measure_estimator_variance(
    sections: PhantomSections, trial_count: int, progress: ProgressCallback = ignore_progress
) -> EstimatorVariance:
    """Figure 5: measure the variance and bias of the prostate's estimated parameters over `trial_count` images.

    Each pixel's class is drawn from the prior, as the paper's model assumes.
    """
    random, full_prior = np.random.default_rng(5), sections.compute_prior()
    estimates = np.empty((2, len(FEATURE_COUNTS), len(PIXEL_COUNTS), trial_count))
    gland_pixel_counts = []
    for column, pixel_count in enumerate(PIXEL_COUNTS):
        prior = np.ascontiguousarray(full_prior[:, random.permutation(full_prior.shape[1])[:pixel_count]])
        gland_pixel_counts.append(float(prior[1].sum()))
        for trial in range(trial_count):
            progress((column + trial / trial_count) / len(PIXEL_COUNTS), "Estimating against the Cramér–Rao bound")
            features = generate_features(random.random(pixel_count) < prior[1], max(FEATURE_COUNTS), random)
            for row, feature_count in enumerate(FEATURE_COUNTS):
                fit = fit_mixture(features[:feature_count], prior, tolerance=_EM_TOLERANCE)
                estimates[:, row, column, trial] = fit.means[1, 0], fit.variances[1, 0]
    parameters = zip(
        ("mean", "variance"),
        estimates,
        (MEANS[1], VARIANCE),
        cramer_rao_bound(VARIANCE, gland_pixel_counts),
        strict=True,
    )
    statistics = {
        name: ParameterStatistics(bound, values.var(axis=2, ddof=1), values.mean(axis=2) - truth)
        for name, values, truth, bound in parameters
    }
    return EstimatorVariance(trial_count, gland_pixel_counts, statistics)


def measure_goodness_of_fit(
    sections: PhantomSections, trial_count: int, progress: ProgressCallback = ignore_progress
) -> GoodnessOfFit:
    """Figure 6: measure each class's Cramér–von Mises criterion over `trial_count` images, for SpAEM and plain EM.

    In a "drawn" image, each pixel's class is drawn from the prior. A "whole" image has one gland, which is held out of
    the prior.
    """
    random, full_prior = np.random.default_rng(6), sections.compute_prior()
    held_out_priors = [sections.compute_prior(index) for index in range(len(sections.masks))]
    criteria = np.empty((2, 2, len(CLASS_NAMES), trial_count))
    for trial in range(trial_count):
        progress(trial / trial_count, "Measuring the goodness of fit")
        case = trial % len(held_out_priors)
        images = (
            (random.random(full_prior.shape[1]) < full_prior[1], full_prior),
            (sections.masks[case], held_out_priors[case]),
        )
        for image_index, (gland, prior) in enumerate(images):
            features = generate_features(gland, 1, random)
            for method_index, plain in enumerate((False, True)):
                fit = fit_mixture(features, prior, plain=plain, tolerance=_EM_TOLERANCE)
                criteria[image_index, method_index, :, trial] = [
                    cramer_von_mises(mean, variance, truth, VARIANCE)
                    for mean, variance, truth in zip(fit.means[:, 0], fit.variances[:, 0], MEANS, strict=True)
                ]
    return GoodnessOfFit(trial_count, {"drawn": FitCriteria(*criteria[0]), "whole": FitCriteria(*criteria[1])})

"""Fitting a source's `Calibration` to cases that its models did not learn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from spaem.measure.agreement import compute_dice
from spaem.outline import OutlineFit
from spaem.outline.assessment import MIN_CONFIDENCE
from spaem.outline.calibration import Calibration, ConfidenceModel, Feature
from spaem.prior.tuning import estimate_range_scale

MIN_CORRECT_DICE = 0.7
"""The confidence model predicts whether an outline reaches this Dice."""
_EFFECTS = {
    Feature.CERTAINTY: 1,
    Feature.AGREEMENT: 1,
    Feature.DETECTOR_DICE: 1,
    Feature.RELATIVE_STD: -1,
    Feature.SIZE_DEVIATION: -1,
    Feature.SHAPE_DEVIATION: -1,
    Feature.NO_PROBE: -1,
    Feature.LARGE_FIELD: -1,
    Feature.HAS_BOX: 1,
    Feature.IS_2D: 0,
    Feature.IS_SAGITTAL_STILL: 0,
}
"""The sign to which each weight is constrained, or 0 for either, so that the model extrapolates safely."""
_RIDGE = 0.5  # On the weights of the standardised features.


@dataclass(frozen=True)
class CalibrationSample:
    """One fit's confidence `features`, its true `dice`, and its log volume's error over the fit's estimate of that."""

    features: Mapping[Feature, float]
    dice: float
    standardized_error: float

    @classmethod
    def from_fit(cls, fit: OutlineFit, truth: np.ndarray) -> Self:
        """`truth` is on the scan's grid, and empty if the scan has no such organ."""
        outline = fit.labels().array != 0
        error = np.log1p(np.count_nonzero(outline)) - np.log1p(np.count_nonzero(truth))
        dice = compute_dice(outline, truth != 0) if truth.any() else 0
        return cls(fit.assessment.features, dice, float(error / fit.assessment.volume_log_std))


def fit_calibration(
    samples: Sequence[CalibrationSample],
    features: Sequence[Feature] = tuple(Feature),
    min_dice: float = MIN_CORRECT_DICE,
) -> Calibration:
    """Return the confidence model over `features`, and the range's scales. `samples` must include wrong outlines."""
    confidence = fit_confidence_model(samples, features, min_dice)
    # The range is for the volumes that are reported. A wrong organ is for the confidence model to catch.
    correct = [
        sample
        for sample in samples
        if sample.dice >= MIN_CORRECT_DICE and confidence.predict(sample.features) >= MIN_CONFIDENCE
    ]
    # A still has an area, not a volume, so it sets the scale only for a source that has no sweeps.
    correct = [sample for sample in correct if not sample.features[Feature.IS_2D]] or correct
    free, boxed = (
        np.array([sample.standardized_error for sample in correct if sample.features[Feature.HAS_BOX] == has_box])
        for has_box in (False, True)
    )
    return Calibration(
        range_scale=estimate_range_scale(free),
        range_scale_boxed=estimate_range_scale(boxed if len(boxed) else free),
        confidence=confidence,
    )


def fit_confidence_model(
    samples: Sequence[CalibrationSample], features: Sequence[Feature], min_dice: float = MIN_CORRECT_DICE
) -> ConfidenceModel:
    """Fit a ridge-regularised logistic regression for whether a sample's Dice reaches `min_dice`."""
    inputs = np.array([[sample.features[name] for name in features] for sample in samples], float)
    signs = np.array([1 if sample.dice >= min_dice else -1 for sample in samples])
    means, scales = inputs.mean(axis=0), np.maximum(inputs.std(axis=0), 1e-6)
    design = signs[:, None] * np.column_stack([np.ones(len(inputs)), (inputs - means) / scales])
    penalties = np.array([0, *[_RIDGE] * len(features)])

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = design @ weights
        return penalties @ weights**2 / 2 - log_expit(margins).sum(), penalties * weights - expit(-margins) @ design

    bounds = [
        (0 if sign > 0 else None, 0 if sign < 0 else None) for sign in (0, *(_EFFECTS[name] for name in features))
    ]
    solution = minimize(compute_loss, np.zeros(len(penalties)), jac=True, bounds=bounds).x
    weights = solution[1:] / scales
    intercept = round(float(solution[0] - weights @ means), 2)
    return ConfidenceModel(intercept, dict(zip(features, weights.round(2).tolist(), strict=True)))

"""Dice as a function of α: one curve for tuning a prior, for validation and for the panel's plot."""

from collections.abc import Collection, Iterable

import numpy as np

from spaem.core.execution import ProgressCallback, ignore_progress
from spaem.measure.agreement import compute_dice, compute_mean_class_dice
from spaem.outline.fit import OutlineFit

ALPHAS = np.linspace(0, 1, 11).round(1)


def compute_dice_by_alpha(
    fit: OutlineFit, truth: np.ndarray, alphas: Iterable[float] = ALPHAS, progress: ProgressCallback = ignore_progress
) -> list[float]:
    """Return `compute_label_dice` with each of `alphas` in all thirds of the gland. `truth` is on the scan's grid."""
    scores = []
    for alpha in alphas:
        progress(alpha, "Trying each α")
        scores.append(compute_label_dice(fit.labels(alpha, alpha, alpha).array, truth, fit.classes))
    return scores


def compute_label_dice(labels: np.ndarray, truth: np.ndarray, values: Collection[int]) -> float:
    """Return the mean Dice of the label `values` that `truth` shares, or of the unions if either has one class."""
    true_values = np.unique(truth[truth != 0]).tolist() if len(values) > 1 else []
    shared = [value for value in values if value in true_values] if len(true_values) > 1 else []
    return compute_mean_class_dice(labels, truth, shared) if shared else compute_dice(labels, truth)

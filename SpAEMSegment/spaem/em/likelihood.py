"""The classes' distributions.

Every likelihood here is exp(weights · statistics), so one matrix product is the E step and another the M step.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spaem.core.execution import split_range
from spaem.measure.estimates import cramer_rao_bound
from spaem.preprocessing.features import estimate_nakagami_shape

LOG_ZERO = np.float32(-1e20)
"""Represents log 0: far below any log-likelihood, but it gives 0 rather than NaN when multiplied by α = 0."""
MAX_LOG_ODDS = 40
"""A more extreme probability would put subnormal numbers, which are slow, into later products."""
_VARIANCE_FLOOR = 1e-4  # Of the feature's overall variance, so that a flat class keeps a finite likelihood.
CHUNK_SIZE = 1 << 15
"""The number of voxels whose statistics fit in the processor's cache."""


def compute_log_probability(probability: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(probability, dtype=np.float32)
    return np.fmax(logs, LOG_ZERO, out=logs)


@dataclass(frozen=True, eq=False)
class Mixture:
    """`means` and `variances` are (classes, features), and `counts` are the expected numbers of voxels per class.

    Under a Rayleigh or Nakagami `likelihood`, the first feature is an amplitude with the Nakagami `shapes`. `history`
    is the mean log-likelihood per voxel before each iteration.
    """

    means: np.ndarray
    variances: np.ndarray
    counts: np.ndarray
    likelihood: str
    shapes: np.ndarray
    history: tuple[float, ...] = ()
    converged: bool = False

    @property
    def standard_errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the means and of the variances (equations 15 and 16), for independent voxels of known class."""
        mean_bounds, variance_bounds = cramer_rao_bound(self.variances, self.counts[:, None])
        return np.sqrt(mean_bounds), np.sqrt(variance_bounds)

    def compute_log_likelihood(self, features: np.ndarray) -> np.ndarray:
        """Return the (classes, voxels) log-likelihood of (features, voxels) `features`."""
        return self._combine_log_likelihoods(features, np.eye(len(self.means)))

    def compute_log_odds(self, features: np.ndarray) -> np.ndarray:
        """Return the (voxels,) log-likelihood of the second of two classes minus that of the first."""
        return self._combine_log_likelihoods(features, np.array([[-1, 1]]))[0]

    def _combine_log_likelihoods(self, features: np.ndarray, factors: np.ndarray) -> np.ndarray:
        statistics = SufficientStatistics(
            self.means.mean(axis=0), np.sqrt(self.variances.mean(axis=0)), self.likelihood
        )
        weights = (factors @ statistics.compute_weights(self)).astype(np.float32)
        result = np.empty((len(weights), features.shape[1]), np.float32)
        for part in split_range(features.shape[1], CHUNK_SIZE):
            result[:, part] = weights @ statistics.compute(features[:, part])
        return result

    def to_details(self) -> dict[str, Any]:
        """Return the entries of a report's `details`."""
        mean_errors, variance_errors = self.standard_errors
        return {
            "iterations": len(self.history),
            "stopped": "converged" if self.converged else "iteration limit",
            "means": self.means.tolist(),
            "mean_errors": mean_errors.tolist(),
            "variances": self.variances.tolist(),
            "variance_errors": variance_errors.tolist(),
        }


@dataclass(frozen=True, eq=False)
class SufficientStatistics:
    """Rows of 1, z, z² and, for an amplitude, its logarithm. z = x − `centre` keeps float32 sums accurate."""

    centre: np.ndarray
    scale: np.ndarray
    likelihood: str

    @property
    def row_count(self) -> int:
        return 1 + 2 * len(self.centre) + (self.likelihood != "gaussian")

    def compute(self, features: np.ndarray) -> np.ndarray:
        """Return the (statistics, voxels) rows of (features, voxels) `features`."""
        count = len(features)
        rows = np.empty((self.row_count, features.shape[1]), np.float32)
        rows[0] = 1
        scores = np.subtract(features, self.centre.astype(np.float32)[:, None], out=rows[1 : 1 + count])
        np.square(scores, out=rows[1 + count : 1 + 2 * count])
        if self.likelihood != "gaussian":
            np.log(np.maximum(features[0], 1e-3 * self.scale[0]), out=rows[-1])
        return rows

    def estimate_mixture(self, sums: np.ndarray) -> Mixture:
        """The M step, from the (classes, statistics) γ-weighted `sums`."""
        count = len(self.centre)
        counts = np.maximum(sums[:, 0], 1e-6)
        averages = sums / counts[:, None]
        first, second = averages[:, 1 : 1 + count], averages[:, 1 + count : 1 + 2 * count]
        means = self.centre + first
        variances = np.maximum(second - first**2, _VARIANCE_FLOOR * self.scale**2)
        shapes = np.ones(len(sums))
        if self.likelihood == "nakagami":
            shapes = estimate_nakagami_shape(np.log(means[:, 0] ** 2 + variances[:, 0]) - 2 * averages[:, -1])
        return Mixture(means, variances, counts, self.likelihood, shapes)

    def compute_weights(self, mixture: Mixture) -> np.ndarray:
        """Return the (classes, statistics) weights whose product with the statistics is the log-likelihood."""
        means, variances = mixture.means - self.centre, mixture.variances
        constant = -0.5 * (np.log(2 * np.pi * variances) + means**2 / variances)
        linear, square, logarithm = means / variances, -0.5 / variances, []
        if self.likelihood != "gaussian":
            from scipy.special import gammaln

            # log p = log 2 + m log(m/Ω) − log Γ(m) + (2m − 1) log x − m x²/Ω, with x = centre + z.
            shape, centre = mixture.shapes, self.centre[0]
            rate = shape / (mixture.means[:, 0] ** 2 + mixture.variances[:, 0])
            constant[:, 0] = np.log(2) + shape * np.log(rate) - gammaln(shape) - rate * centre**2
            linear[:, 0], square[:, 0], logarithm = -2 * rate * centre, -rate, [2 * shape - 1]
        return np.column_stack([constant.sum(axis=1), linear, square, *logarithm])


def softmax_in_place(scores: np.ndarray) -> np.ndarray:
    """Convert (classes, ...) logits to probabilities in place, and return their log-sum-exp."""
    maximum = scores.max(axis=0)
    scores -= maximum
    np.exp(np.maximum(scores, -MAX_LOG_ODDS, out=scores), out=scores)
    total = scores.sum(axis=0)
    scores /= total
    return maximum + np.log(total)

"""Batches of voxels, as EM stores them, and their contribution to each E step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from spaem.core.execution import split_range
from spaem.em.likelihood import (
    CHUNK_SIZE,
    MAX_LOG_ODDS,
    SufficientStatistics,
    compute_log_probability,
    softmax_in_place,
)

SAMPLE_SIZE = 60_000
"""The approximate number of voxels in EM's first iterations."""
_MAX_STRIDE = 101  # The sample of a very large scan grows with it, which saves iterations on all its voxels.
_CENTRE_SAMPLE_SIZE = 256  # Enough for a centre that keeps float32 sums of squares accurate.


def get_sample_slice(voxel_count: int, offset: int = 0) -> slice:
    """Return the part of an even sample of `voxel_count` voxels that falls in a batch starting at `offset`."""
    stride = min(voxel_count // SAMPLE_SIZE | 1, _MAX_STRIDE)
    return slice(-offset % stride, None, stride)


def get_undecided_mask(prior: np.ndarray) -> np.ndarray:
    """Return where a (2, ...) ξ allows both classes."""
    return (prior[0] > 0) & (prior[1] > 0)


def get_active_mask(prior: np.ndarray, plain: bool, likelihood: str) -> np.ndarray:
    """Return the voxels of a (classes, voxels) ξ that each E step must visit."""
    return (
        get_undecided_mask(prior)
        if _is_binary_gaussian(prior, likelihood) and not plain
        else np.ones(prior.shape[1], bool)
    )


def _is_binary_gaussian(prior: np.ndarray, likelihood: str) -> bool:
    return len(prior) == 2 and likelihood == "gaussian"


@dataclass(frozen=True, eq=False)
class Batch:
    """(features, voxels) `features` and (classes, voxels) `log_prior` of the voxels that each E step visits.

    `sample` and `bounds` cover all the batch's voxels, with the rows of ξ after those of the features.
    `restore_features` recomputes any feature that was omitted to save memory.
    """

    features: np.ndarray
    log_prior: np.ndarray
    sample: np.ndarray
    bounds: np.ndarray
    feature_count: int
    voxel_count: int
    restore_features: Callable[[np.ndarray], np.ndarray] = field(default=np.asarray, kw_only=True)

    @classmethod
    def from_features(
        cls, features: np.ndarray, prior: np.ndarray, sample: slice, plain: bool, likelihood: str
    ) -> "Batch":
        bounds = np.vstack([np.transpose([rows.min(axis=1), rows.max(axis=1)]) for rows in (features, prior)])
        summary = (np.vstack([features[:, sample], prior[:, sample]]), bounds, len(features), features.shape[1])
        if _is_binary_gaussian(prior, likelihood):
            return _BinaryBatch.from_active_mask(features, prior, summary, get_active_mask(prior, plain, likelihood))
        return cls(features, compute_log_probability(prior), *summary)

    def iterate_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the visited voxels' features in chunks that fit the processor's cache, each with its slice."""
        return (
            (part, self.restore_features(self.features[:, part]))
            for part in split_range(self.features.shape[1], CHUNK_SIZE)
        )

    def accumulate_statistics(
        self,
        statistics: SufficientStatistics,
        weights: np.ndarray,
        log_mixing_weights: np.ndarray | None,
        minority: int,
    ) -> tuple[np.ndarray, float]:
        """Return each class's γ-weighted sums of the statistics, and the total log-likelihood.

        In plain EM, `log_mixing_weights` replace ξ. `minority` is the index of the smallest class.
        """
        sums, total, weights = np.zeros(weights.shape), 0.0, weights.astype(np.float32)
        for part, features in self.iterate_chunks():
            rows = statistics.compute(features)
            posterior = weights @ rows
            posterior += self.log_prior[:, part] if log_mixing_weights is None else log_mixing_weights[:, None]
            total += softmax_in_place(posterior).sum(dtype=float)
            sums += posterior @ rows.T
        return sums, total


@dataclass(frozen=True, eq=False)
class _BinaryBatch(Batch):
    """Two Gaussian classes, in a third of the time. `log_prior` is the second class's log-odds.

    A voxel whose ξ is 0 or 1 never changes class, so only the `moments` of those are stored. The posterior is computed
    for the minority class alone, and the other class gets the remainder of the sums.
    """

    moments: np.ndarray
    """(3, 3, features): count, mean and variance of each class's fixed voxels, and then of the undecided ones."""
    log_totals: np.ndarray
    """Each class's sum of log ξ."""

    @classmethod
    def from_active_mask(
        cls,
        features: np.ndarray,
        prior: np.ndarray,
        summary: tuple[np.ndarray, np.ndarray, int, int],
        active: np.ndarray,
    ) -> Self:
        *fixed, features = (
            _select_columns(features, mask) for mask in (*(~active & (row > 0) for row in prior), active)
        )
        logs = compute_log_probability(_select_columns(prior, active))
        moments = np.array([_compute_moments(part) for part in (*fixed, features)])
        return cls(features, logs[1] - logs[0], *summary, moments, logs.sum(axis=1).astype(float))

    def accumulate_statistics(
        self,
        statistics: SufficientStatistics,
        weights: np.ndarray,
        log_mixing_weights: np.ndarray | None,
        minority: int,
    ) -> tuple[np.ndarray, float]:
        counts, means, variances = self.moments.swapaxes(0, 1)
        means = means - statistics.centre
        fixed_sums = counts[:, :1] * np.column_stack([np.ones(3), means, variances + means**2])
        if log_mixing_weights is not None:
            weights = weights + np.outer(log_mixing_weights, np.eye(1, weights.shape[1]))
        majority, slopes = 1 - minority, (weights[minority] - weights[1 - minority]).astype(np.float32)
        sums = fixed_sums[:2].copy()
        sums[majority] += fixed_sums[2]
        total = np.vdot(weights, sums) + (self.log_totals[majority] if log_mixing_weights is None else 0)
        minority_sums = np.zeros(len(slopes))
        for part, features in self.iterate_chunks():
            rows = statistics.compute(features)
            logs = slopes @ rows
            if log_mixing_weights is None:
                (np.add if minority else np.subtract)(logs, self.log_prior[part], out=logs)
            odds = np.exp(logs.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))
            odds_plus_one = odds + 1
            minority_sums += rows @ np.divide(odds, odds_plus_one, out=odds)
            # log(1 + odds), which past the clip is the log-odds itself.
            total += float(np.maximum(np.log(odds_plus_one, out=odds_plus_one), logs, out=odds_plus_one).sum())
        sums[minority] += minority_sums
        sums[majority] -= minority_sums
        return sums, total


def _select_columns(rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `rows[:, mask]`. Row by row is faster, since NumPy then copies whole runs."""
    if mask.all():
        return rows
    result = np.empty((len(rows), np.count_nonzero(mask)), rows.dtype)
    for out, row in zip(result, rows if result.size else (), strict=False):
        out[:] = row[mask]
    return result


def _compute_moments(features: np.ndarray) -> np.ndarray:
    rows, count = features.shape
    if not count:
        return np.zeros((3, rows))
    centre, ones = features[:, :: count // _CENTRE_SAMPLE_SIZE + 1].mean(axis=1), np.ones(CHUNK_SIZE, np.float32)
    sums = np.zeros((2, rows))
    for part in split_range(count, CHUNK_SIZE):
        centred = features[:, part] - centre[:, None]
        sums += centred @ ones[: centred.shape[1]], np.vecdot(centred, centred)
    first, second = sums / count
    return np.array([np.full(rows, count), centre + first, second - first**2])

"""Spatially aware EM (equations 7, 9 and 10), and plain EM as its baseline."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress, parallel_map, split_range
from spaem.em.batches import SAMPLE_SIZE, Batch, get_sample_slice
from spaem.em.likelihood import Mixture, SufficientStatistics

__all__ = ["Mixture", "fit_batches", "fit_mixture", "get_value_bounds", "is_uniform"]

_BATCH_SIZE = 1 << 17
_MIN_CLASS_SAMPLE_SIZE = 200  # The number of voxels of each class that a representative sample needs.
_UNIFORM_TOLERANCE = 1e-4  # A ξ that varies less than this carries no spatial information.


def fit_mixture(
    features: np.ndarray,
    prior: np.ndarray,
    *,
    plain: bool = False,
    likelihood: str = "gaussian",
    start: Mixture | None = None,
    iterations: int = 300,
    tolerance: float = 1e-3,
    progress: ProgressCallback = ignore_progress,
) -> Mixture:
    """Run EM on (features, voxels) `features` under the (classes, voxels) `prior` ξ.

    EM begins at `start`, or else at the classes' moments under ξ. With `plain`, it learns one mixing weight per class,
    and ξ only initialises it. It stops when no mean or standard deviation moves by more than `tolerance` times its
    feature's standard deviation. A uniform ξ would initialise all classes identically, so they then start in ascending
    order of the first feature.
    """
    voxel_count = features.shape[1]
    batches = [
        Batch.from_features(
            features[:, part], prior[:, part], get_sample_slice(voxel_count, part.start), plain, likelihood
        )
        for part in split_range(voxel_count, _BATCH_SIZE)
    ]
    return fit_batches(batches, plain, likelihood, progress, start, iterations, tolerance)


def fit_batches(
    batches: Sequence[Batch],
    plain: bool,
    likelihood: str,
    progress: ProgressCallback,
    start: Mixture | None = None,
    iterations: int = 300,
    tolerance: float = 1e-3,
) -> Mixture:
    """Run `fit_mixture` on voxels that are stored in batches."""
    feature_count, voxel_count = batches[0].feature_count, sum(batch.voxel_count for batch in batches)
    features, prior = np.split(np.hstack([batch.sample for batch in batches]), [feature_count])
    if not np.diff(get_value_bounds(batches)[0]).any():
        raise InputError("The image is constant within its foreground")
    feature_std = features.std(axis=1, dtype=float)
    centre = features.mean(axis=1, dtype=float).astype(np.float32).astype(float)
    statistics = SufficientStatistics(centre, np.where(feature_std > 0, feature_std, 1), likelihood)
    if start is None and voxel_count >= 4 * SAMPLE_SIZE and prior.sum(axis=1).min() > _MIN_CLASS_SAMPLE_SIZE:
        # Converging on a sample first leaves only a few iterations on all voxels.
        start = fit_mixture(
            features, prior, plain=plain, likelihood=likelihood, iterations=iterations, tolerance=tolerance / 4,
            progress=progress,
        )  # fmt: skip
    elif start is None and is_uniform(batches):
        start = statistics.estimate_mixture(
            (_assign_by_rank(features[0], prior[:, 0]) @ statistics.compute(features).T).astype(float)
        )

    def run_iteration(weights: np.ndarray, counts: np.ndarray, uses_mixing_weights: bool) -> tuple[Mixture, float]:
        log_mixing_weights = np.log(counts / counts.sum()).astype(np.float32) if uses_mixing_weights else None

        def accumulate_batch(batch: Batch) -> tuple[np.ndarray, float]:
            progress(min(len(history) / 40, 0.99), "Fitting the classes")
            return batch.accumulate_statistics(statistics, weights, log_mixing_weights, int(counts.argmin()))

        totals, likelihoods = zip(*parallel_map(accumulate_batch, batches), strict=True)
        return statistics.estimate_mixture(np.sum(totals, axis=0)), sum(likelihoods) / voxel_count

    history: list[float] = []
    # With no weights, the posterior is ξ itself.
    mixture = start or run_iteration(np.zeros((len(prior), statistics.row_count)), prior.sum(axis=1), False)[0]
    converged = False
    while not converged and len(history) < iterations:
        previous, (mixture, log_likelihood) = (
            mixture,
            run_iteration(statistics.compute_weights(mixture), mixture.counts, plain),
        )
        history.append(log_likelihood)
        changes = [mixture.means - previous.means, np.sqrt(mixture.variances) - np.sqrt(previous.variances)]
        converged = bool(np.abs(np.array(changes) / statistics.scale).max() < tolerance)
    return replace(mixture, history=tuple(history), converged=converged)


def get_value_bounds(batches: Sequence[Batch]) -> list[np.ndarray]:
    """Return the (features, 2) minimum and maximum of each feature, and the (classes, 2) ones of ξ."""
    bounds = np.array([batch.bounds for batch in batches])
    return np.split(np.transpose([bounds[..., 0].min(axis=0), bounds[..., 1].max(axis=0)]), [batches[0].feature_count])


def is_uniform(batches: Sequence[Batch]) -> bool:
    return bool(np.diff(get_value_bounds(batches)[1]).max() < _UNIFORM_TOLERANCE)


def _assign_by_rank(values: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return (classes, voxels) memberships that divide the sorted `values` among the classes by their `fractions`."""
    ranks = np.empty(len(values), np.float32)
    ranks[np.argsort(values, kind="stable")] = np.linspace(0, 1, len(values))
    return np.eye(len(fractions), dtype=np.float32)[:, np.searchsorted(fractions.cumsum()[:-1], ranks)]

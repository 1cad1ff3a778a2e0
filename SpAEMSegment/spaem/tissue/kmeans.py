"""The initial labels by k-means, which in one dimension has an exact solution and needs no random start."""

import numpy as np

_BIN_COUNT = 128


def fit_k_means(values: np.ndarray, class_count: int) -> np.ndarray:
    """Return the ascending centres of the optimal partition of a histogram of `values`, by dynamic programming."""
    values = np.sort(values.astype(float))
    boundaries = np.flatnonzero(np.diff(values)) + 1
    if len(boundaries) > 2 * _BIN_COUNT:
        # Bins of equal width find a small, distant class, and bins of equal count divide a narrow peak.
        uniform = np.searchsorted(boundaries, np.searchsorted(values, np.linspace(values[0], values[-1], _BIN_COUNT)))
        boundaries = boundaries[
            sorted(
                {
                    *uniform.clip(max=len(boundaries) - 1),
                    *np.linspace(0, len(boundaries) - 1, _BIN_COUNT // 2).astype(int),
                }
            )
        ]
    edges = np.r_[0, boundaries, len(values)]
    sums = np.r_[0, values.cumsum()][edges]
    sizes = edges - edges[:, None]
    # Minimising the squared error maximises the sum of (Σy)²/n over the clusters.
    scores = np.where(sizes > 0, (sums - sums[:, None]) ** 2 / np.maximum(sizes, 1), -np.inf)
    best_scores, choices = scores[0], []
    for _ in range(class_count - 1):
        candidates = best_scores[:, None] + scores
        choices.append(candidates.argmax(axis=0))
        best_scores = candidates.max(axis=0)
    path = [len(edges) - 1]
    for choice in reversed(choices):
        path.append(choice[path[-1]])
    ends = [0, *reversed(path)]
    return np.diff(sums[ends]) / np.diff(edges[ends])


def initialize_labels(values: np.ndarray, valid: np.ndarray, class_count: int) -> np.ndarray:
    """Return a label for each of the (channels, ...) `values`, from the clusters of those that are `valid`.

    The clusters are those of the first channel, unless those along the channels' principal axis are far more compact,
    as when no single channel separates the classes.
    """
    labels, all_valid = _assign_clusters(values[0], valid[0], class_count), np.logical_and.reduce(valid)
    samples = values[:, all_valid].astype(float)
    if len(values) == 1 or not samples.size or not np.ptp(samples, axis=1).all():
        return labels
    axis = np.linalg.eigh(np.corrcoef(samples))[1][:, -1] / samples.std(axis=1)
    projections = np.tensordot(axis, values, 1)
    if count_distinct(projections[all_valid]) < class_count:
        return labels
    joint_labels = _assign_clusters(projections, all_valid, class_count)
    return (
        joint_labels
        if _compute_variance_product(samples, joint_labels[all_valid])
        < _compute_variance_product(samples, labels[all_valid]) / 4
        else labels
    )


def _assign_clusters(values: np.ndarray, valid: np.ndarray, class_count: int) -> np.ndarray:
    centres = fit_k_means(values[valid], class_count)
    return np.searchsorted((centres[1:] + centres[:-1]) / 2, values).astype(np.uint8)


def _compute_variance_product(values: np.ndarray, labels: np.ndarray) -> float:
    """Return the product over the channels of the within-cluster variance."""
    counts = np.maximum(np.bincount(labels), 1)
    return float(np.prod([np.var(row - (np.bincount(labels, row) / counts)[labels]) + 1e-9 for row in values]))


def count_distinct(values: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(values)))) + 1

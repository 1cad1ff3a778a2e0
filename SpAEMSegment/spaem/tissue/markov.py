"""The second-order Markov random field, and its minimisation by iterated conditional modes (ICM).

Arrays are flattened. The mask never includes the array's border, so each neighbour is at a fixed offset. An axis of
length one has neither a border nor neighbours.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.execution import parallel_map, split_range

OUTSIDE = 255
_CHUNK_VOXELS = 2**18
_BATCH_VOXELS = 2**14
_ROUNDING_TOLERANCE = 1e-3

type CancellationCheck = Callable[[], None]
"""Called between short steps of work, so that the caller can report progress or cancel."""


def never_cancel() -> None:
    """The `CancellationCheck` of a caller that cannot be cancelled."""


class Neighbourhood:
    """The 6 face and 12 edge neighbours, weighted by inverse distance: 1 and 1/√2 for cubic voxels.

    `axes` has the offset and weight of the next voxel along each axis. `chunks` cover all but the border.
    """

    def __init__(self, shape: tuple[int, ...], spacing: ArrayLike, origin: Sequence[int] = (0, 0, 0)) -> None:
        """A window passes its `origin` in the whole array, so that its voxels are updated in the same order."""
        steps = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if 0 < np.abs(step).sum() < 3])
        steps = steps[~steps[:, np.equal(shape, 1)].any(axis=1)]
        distances = np.linalg.norm(steps * np.asarray(spacing), axis=1)
        self.weights = (distances.min() / distances).round(4).astype(np.float32)
        self.offsets = steps @ [shape[1] * shape[2], shape[2], 1]
        self.axes = [
            (int(self.offsets[row]), float(self.weights[row])) for row in np.flatnonzero(steps.sum(axis=1) == 1)
        ]
        border = sum(offset for offset, _ in self.axes)
        self.chunks = [
            slice(chunk.start + border, chunk.stop + border)
            for chunk in split_range(math.prod(shape) - 2 * border, _CHUNK_VOXELS)
        ]
        parities = [((first + np.arange(size)) % 2).astype(np.uint8) for first, size in zip(origin, shape, strict=True)]
        self.parity = (4 * parities[0][:, None, None] + (2 * parities[1][:, None] + parities[2])).ravel()
        self._weight_groups = [(weight, np.flatnonzero(self.weights == weight)) for weight in sorted(set(self.weights))]

    def get_neighbour_labels(self, labels: np.ndarray, chunk: slice) -> list[np.ndarray]:
        """Return, for each offset, the labels of the neighbours of the voxels in `chunk`."""
        return [labels[chunk.start + offset : chunk.stop + offset] for offset in self.offsets]

    def sum_matching_weights(self, neighbours: list[np.ndarray] | np.ndarray, label: np.ndarray) -> np.ndarray:
        """Return the total weight of the `neighbours` that have `label`, which is broadcast against each of them."""
        total = np.zeros((*label.shape[:-1], len(neighbours[0])), np.float32)
        for weight, members in self._weight_groups:
            if isinstance(neighbours, np.ndarray):  # For few voxels, the call overhead dominates.
                count = (neighbours[members] == label[..., None, :]).view(np.uint8).sum(axis=-2, dtype=np.uint8)
            else:
                count = np.zeros(total.shape, np.uint8)
                for member in members:
                    count += (neighbours[member] == label).view(np.uint8)
            total += weight * count
        return total


@dataclass(frozen=True, eq=False)
class Energy:
    """Σ costs[label, voxel] − β·Σ weight over the pairs of neighbours with equal labels.

    `unary_labels` are the labels of lowest cost, and `margins` their difference to the second lowest. Outside the mask
    they are `OUTSIDE` and effectively infinite.
    """

    neighbourhood: Neighbourhood
    beta: float
    costs: np.ndarray
    unary_labels: np.ndarray
    margins: np.ndarray

    def minimise(self, check_cancelled: CancellationCheck = never_cancel) -> np.ndarray:
        """Return the labels to which ICM converges."""
        *_, labels = self.iterate_sweeps(check_cancelled)
        return labels

    def iterate_sweeps(self, check_cancelled: CancellationCheck = never_cancel) -> Iterator[np.ndarray]:
        """Yield the labels, one array that is changed in place, after each sweep from `unary_labels` to convergence.

        A sweep updates the eight parity groups in turn. No two voxels of a group are neighbours, so a parallel update
        equals a sequential one. Each voxel's slack is a lower bound on its label's margin, and the voxel is evaluated
        again only when changes of its neighbours have made that negative.
        """
        neighbourhood, labels = self.neighbourhood, self.unary_labels.copy()
        slack = np.empty(labels.shape, np.float32)
        slack[: neighbourhood.chunks[0].start] = slack[neighbourhood.chunks[-1].stop :] = np.inf

        def initialize_slack(chunk: slice) -> np.ndarray:
            check_cancelled()
            # In the worst case, all the neighbours that disagree with a voxel have one label.
            margin = neighbourhood.sum_matching_weights(
                neighbourhood.get_neighbour_labels(labels, chunk), labels[chunk]
            )
            margin *= 2 * self.beta
            margin -= self.beta * float(neighbourhood.weights.sum()) + _ROUNDING_TOLERANCE
            np.add(margin, self.margins[chunk], out=slack[chunk])
            return np.flatnonzero(slack[chunk] < 0) + chunk.start

        pending = (
            np.concatenate(parallel_map(initialize_slack, neighbourhood.chunks)) if self.beta else np.empty(0, np.intp)
        )
        while True:
            change_count = 0
            for group in range(8):
                in_group = neighbourhood.parity.take(pending) == group
                if not in_group.any():
                    continue
                indices, deferred = np.sort(pending[in_group]), [pending[~in_group]]
                indices = np.append(indices[0], indices[1:][indices[1:] != indices[:-1]])
                for batch in split_range(len(indices), _BATCH_VOXELS):
                    check_cancelled()
                    changed = self._update_labels(labels, slack, indices[batch])
                    change_count += len(changed)
                    deferred.append(self._reduce_slack(labels, slack, changed))
                pending = np.concatenate(deferred)
            yield labels
            if not change_count or not len(pending):
                return

    def compute_posteriors(self, labels: np.ndarray) -> np.ndarray:
        """Return the (classes, voxels) probabilities given the image and the neighbours' labels."""
        result = np.zeros(self.costs.shape, np.float32)

        def fill_chunk(chunk: slice) -> None:
            local_costs = self._compute_local_costs(
                self.costs[:, chunk], self.neighbourhood.get_neighbour_labels(labels, chunk)
            )
            likelihoods = np.exp(np.maximum(local_costs.min(axis=0) - local_costs, -60))
            result[:, chunk] = likelihoods * ((labels[chunk] != OUTSIDE) / likelihoods.sum(axis=0))

        parallel_map(fill_chunk, self.neighbourhood.chunks)
        return result

    def _compute_local_costs(self, costs: np.ndarray, neighbours: list[np.ndarray] | np.ndarray) -> np.ndarray:
        classes = np.arange(len(costs), dtype=np.uint8)[:, None]
        return costs - self.beta * self.neighbourhood.sum_matching_weights(neighbours, classes)

    def _update_labels(self, labels: np.ndarray, slack: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Give the voxels at `indices` their best label, keeping the current one in a tie. Return the changed ones."""
        local_costs = self._compute_local_costs(
            self.costs.take(indices, axis=1), labels.take(self.neighbourhood.offsets[:, None] + indices)
        )
        best_labels, lowest, margin = find_two_lowest(local_costs)
        changed = lowest < local_costs[labels.take(indices), np.arange(len(indices))]
        labels[indices[changed]] = best_labels[changed]
        slack[indices] = margin - _ROUNDING_TOLERANCE
        return indices[changed]

    def _reduce_slack(self, labels: np.ndarray, slack: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """Reduce the slack of the neighbours that disagree with `changed` voxels. Return those now below zero."""
        neighbours = self.neighbourhood.offsets[:, None] + changed
        disagreeing = np.flatnonzero(labels.take(neighbours) != labels.take(changed))
        neighbours = neighbours.take(disagreeing)
        losses = np.repeat(2 * self.beta * self.neighbourhood.weights, len(changed)).take(disagreeing)
        np.subtract.at(slack, neighbours, losses)
        return neighbours[slack.take(neighbours) < 0]


def find_two_lowest(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the argmin along the first axis, the minimum, and its difference to the second lowest value."""
    best_labels = (costs[1] < costs[0]).view(np.uint8)
    lowest, second = np.minimum(costs[0], costs[1]), np.maximum(costs[0], costs[1])
    for label in range(2, len(costs)):
        np.maximum(best_labels, (costs[label] < lowest) * np.uint8(label), out=best_labels)
        np.minimum(second, np.maximum(lowest, costs[label]), out=second)
        np.minimum(lowest, costs[label], out=lowest)
    second -= lowest
    return best_labels, lowest, second

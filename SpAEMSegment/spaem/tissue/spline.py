"""Smooth fields as cubic B-splines, fitted by penalised least squares."""

import functools
import itertools
from collections import Counter

import numpy as np

from spaem.core.filters import apply_separable_filter

type Positions = list[np.ndarray]
"""The coordinates of a grid of points along each axis, in voxels of the array that the spline spans."""

_MAX_SPANS = 8


class Spline:
    """A control grid over an array of `shape` voxels, with knots at most about `knot_spacing_mm` apart."""

    def __init__(self, shape: tuple[int, ...], spacing: np.ndarray, knot_spacing_mm: float) -> None:
        self.shape, self.spacing = shape, spacing
        self.spans = np.clip(np.ceil(np.multiply(shape, spacing) / knot_spacing_mm - 0.25), 1, _MAX_SPANS).astype(int)
        self.control_shape = tuple(
            int(spans) + 3 if size > 1 else 1 for spans, size in zip(self.spans, shape, strict=True)
        )

    def evaluate_basis(self, axis: int, positions: np.ndarray) -> np.ndarray:
        """Return the (positions, control points) basis along `axis`. Beyond the array, a field is constant."""
        if self.shape[axis] == 1:
            return np.ones((len(positions), 1))
        knots = np.clip((positions + 0.5) / self.shape[axis], 0, 1) * self.spans[axis]
        distances = np.abs(knots[:, None] + 1 - np.arange(self.control_shape[axis]))
        return (np.maximum(2 - distances, 0) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6

    def build_design(self, positions: Positions) -> "DesignMatrix":
        return DesignMatrix([self.evaluate_basis(axis, coordinates) for axis, coordinates in enumerate(positions)])

    @functools.cached_property
    def penalties(self) -> list[np.ndarray]:
        """For orders 0, 1 and 2, the matrix P such that cᵀPc is the mean squared derivative, per millimetre."""
        grams = [[self._compute_gram_matrix(axis, order) for order in range(3)] for axis in range(3)]
        penalties = []
        for order in range(3):
            terms = Counter(tuple(map(axes.count, range(3))) for axes in itertools.product(range(3), repeat=order))
            products = (
                np.kron(count * grams[0][k], np.kron(grams[1][j], grams[2][i])) for (k, j, i), count in terms.items()
            )
            penalties.append(functools.reduce(np.add, products))
        return penalties

    def _compute_gram_matrix(self, axis: int, order: int) -> np.ndarray:
        points, step = np.linspace(-0.5, self.shape[axis] - 0.5, 8 * self.spans[axis] + 1, retstep=True)
        derivative = np.diff(self.evaluate_basis(axis, points), order, axis=0) / (step * self.spacing[axis]) ** order
        return derivative.T @ derivative / len(derivative)


class DesignMatrix:
    """A spline's basis on a grid of points: the Kronecker product of one matrix per axis, which is never formed."""

    def __init__(self, bases: list[np.ndarray]) -> None:
        self.bases = bases
        self.control_shape = tuple(basis.shape[1] for basis in bases)

    def evaluate(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the float32 fields of (..., *control_shape) `coefficients`."""
        return apply_separable_filter(coefficients, self.bases)

    def fit(self, weights: np.ndarray, weighted_values: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        """Return the coefficients c that minimise Σ weights·(values − field)² + cᵀ·penalty·c."""
        pairs = [(basis[:, :, None] * basis[:, None]).reshape(len(basis), -1) for basis in self.bases]
        normal = _contract_axes(weights, pairs).reshape(np.repeat(self.control_shape, 2)).transpose(0, 2, 4, 1, 3, 5)
        right_side = _contract_axes(weighted_values, self.bases).ravel()
        return np.linalg.solve(normal.reshape(penalty.shape) + penalty, right_side).reshape(self.control_shape)


def _contract_axes(array: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    """Contract each axis with a matrix's rows, in float64 because normal equations amplify rounding errors."""
    result = matrices[1].T @ (array.astype(float) @ matrices[2])
    return np.tensordot(matrices[0], result, (0, 0))

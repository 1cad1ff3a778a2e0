"""The mean of each class in each channel: a level, times a shared gain field, plus the class's field."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.tissue.markov import CancellationCheck
from spaem.tissue.masked_region import Samples
from spaem.tissue.spline import Spline

_GAIN_BENDING_MM, _GAIN_SLOPE_MM, _CLASS_BENDING_MM = 11.0, 3.0, 20.0
"""A field follows detail whose wavelength exceeds about 2π times these lengths."""
_CLASS_SHRINKAGE = 0.03
"""A class's field is shrunk to the shared gain as if this fraction of all voxels, spread evenly, lay on it."""
_MIN_VARIANCE = 1e-6


@dataclass(frozen=True, eq=False)
class IntensityModel:
    """The first axis of every array is the channel."""

    spline: Spline
    levels: np.ndarray
    """(channels, classes)."""
    gains: np.ndarray
    """(channels, *spline.control_shape) coefficients."""
    fields: np.ndarray
    """(channels, classes, *spline.control_shape) coefficients of the class means."""
    variances: np.ndarray
    """About the class means, over all voxels."""
    noise: np.ndarray
    """The standard deviation about the class means, under the weights of the fit."""

    def reorder_classes(self, order: np.ndarray) -> Self:
        return replace(self, levels=self.levels[:, order], fields=self.fields[:, order])

    def compute_separation(self) -> float:
        """Return the distance between the two closest classes over all channels, in standard deviations of noise."""
        levels = self.levels / self.noise[:, None]
        distances = np.linalg.norm(levels[:, :, None] - levels[:, None], axis=0)
        return float(distances[np.triu_indices(len(distances), 1)].min())


class MeanFieldFitter:
    """Penalised least-squares means on one control grid."""

    def __init__(self, spline: Spline, samples: Samples, class_count: int) -> None:
        self._spline, self._samples = spline, samples
        self._class_indices = np.arange(class_count, dtype=np.uint8)[:, None, None, None]
        self._design = spline.build_design(samples.positions)
        magnitude, slope, bending = spline.penalties
        self._gain_penalty = _GAIN_BENDING_MM**4 * bending + _GAIN_SLOPE_MM**2 * slope + 1e-6 * magnitude
        self._class_penalty = _CLASS_BENDING_MM**4 * bending + _CLASS_SHRINKAGE * magnitude

    def fit(
        self,
        labels: np.ndarray,
        weights: np.ndarray,
        previous: IntensityModel | None,
        check_cancelled: CancellationCheck,
        offsets: np.ndarray | None = None,
        *,
        is_adaptive: bool,
    ) -> tuple[IntensityModel, np.ndarray]:
        """Return the model that best explains the samples' `labels`, and its (classes, *samples shape) costs.

        `offsets` is (channels, *samples shape): the difference of each sample's structure from its class's mean.
        With `is_adaptive`, each class has its own field in addition to the gain.
        """
        samples, membership = self._samples, labels == self._class_indices
        gains = np.ones((len(samples.values), *labels.shape), np.float32)
        if previous is not None:
            gains = previous.spline.build_design(samples.positions).evaluate(previous.gains)
        costs, parameters = np.zeros(membership.shape, np.float32), []
        for index, (values, valid, gain) in enumerate(zip(samples.values, samples.valid, gains, strict=True)):
            is_member, valid_weights = membership & valid, weights * valid
            values = values if offsets is None else values - offsets[index]
            levels, gain, fields = self._fit_channel(
                values, is_member * valid_weights, gain, is_adaptive, check_cancelled
            )
            if previous is not None and (is_empty := ~is_member.any(axis=(1, 2, 3))).any():
                # An empty class keeps its level, and therefore its rank.
                levels[is_empty] = previous.levels[index, is_empty]
                fields[is_empty] = np.multiply.outer(levels[is_empty], gain)
            squares = np.square(self._design.evaluate(fields) - values)
            errors = (squares * is_member).sum(axis=0)
            variance = max(errors.sum() / max(np.count_nonzero(valid), 1), _MIN_VARIANCE)
            noise = max((errors * valid_weights).sum() / max(valid_weights.sum(), 1e-6), _MIN_VARIANCE) ** 0.5
            costs += squares * (valid * np.float32(0.5 / variance))
            parameters.append((levels, gain, fields, variance, noise))
        return IntensityModel(
            self._spline, *(np.array(column, float) for column in zip(*parameters, strict=True))
        ), costs

    def _fit_channel(
        self,
        values: np.ndarray,
        class_weights: np.ndarray,
        previous_gain: np.ndarray,
        is_adaptive: bool,
        check_cancelled: CancellationCheck,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the levels, and the coefficients of the gain and of the class means."""
        check_cancelled()
        levels = _fit_levels(class_weights, values, previous_gain)
        # Tissue varies in proportion to its intensity, so brighter classes get no more weight than the median one.
        squares = np.maximum(levels**2, np.float32(1e-12))
        precisions = np.minimum(np.sort(squares)[len(squares) // 2] / squares, 1)
        weights, signals = (
            np.einsum("k,k...->...", precisions * factor, class_weights) for factor in (squares, levels)
        )
        penalty = max(float(weights.sum()), 1e-12) * self._gain_penalty
        coefficients = 1 + self._design.fit(weights, signals * values - weights, penalty)
        gain = self._design.evaluate(coefficients)
        levels = _fit_levels(class_weights, values, gain)
        fields = levels[:, None, None, None] * coefficients
        if is_adaptive:
            penalty = max(float(class_weights.sum()), 1e-12) * self._class_penalty
            for field, level, weights in zip(fields, levels, class_weights, strict=True):
                check_cancelled()
                field += self._design.fit(weights, weights * (values - level * gain), penalty)
        return levels, coefficients, fields


def _fit_levels(class_weights: np.ndarray, values: np.ndarray, gain: np.ndarray) -> np.ndarray:
    rows = class_weights.reshape(len(class_weights), -1)
    return rows @ (gain * values).ravel() / np.maximum(rows @ np.square(gain).ravel(), 1e-12)

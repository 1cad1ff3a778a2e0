"""The grid, random parameters and smooth functions from which ultrasound phantoms are built."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.filters import apply_separable_filter

_LATTICE_SIZE = 32
_TYPICAL_RANGE_FRACTION = 0.35


class Grid(NamedTuple):
    """Millimetres from the probe's centre along each array axis: superior, anterior and to the patient's left."""

    z: np.ndarray
    y: np.ndarray
    x: np.ndarray

    @classmethod
    def from_bounds(cls, low: ArrayLike, high: ArrayLike, spacing: ArrayLike) -> "Grid":
        lines = (np.arange(*ends) for ends in np.broadcast(low, np.add(high, spacing), spacing))
        return cls(*np.ix_(*(line.astype(np.float32) for line in lines)))

    @property
    def spacing(self) -> list[float]:
        return [float(line.flat[1] - line.flat[0]) for line in self]


class NoiseField:
    """A smooth random field of unit variance with features about `size` millimetres wide, the same on any grid."""

    def __init__(self, random: np.random.Generator, size: ArrayLike) -> None:
        self._values = random.standard_normal((_LATTICE_SIZE,) * 3, np.float32)
        self._sizes = np.broadcast_to(size, 3)

    def evaluate(self, grid: tuple[np.ndarray, ...]) -> np.ndarray:
        matrices = []
        for line, size in zip(grid, self._sizes, strict=True):
            distance = (
                line.reshape(-1, 1) / size - np.arange(_LATTICE_SIZE) + _LATTICE_SIZE / 2
            ) % _LATTICE_SIZE - _LATTICE_SIZE / 2
            weights = np.where(np.abs(distance) < 3, np.exp(-(distance**2)), 0)
            matrices.append(weights / np.linalg.norm(weights, axis=1, keepdims=True))
        return apply_separable_filter(self._values, matrices)


class ParameterSampler:
    """Draws uniformly from each range or, if `is_typical`, from a narrow range around its default value."""

    def __init__(self, seed: int, stream: int, is_typical: bool) -> None:
        self.random = np.random.default_rng([seed, stream])
        self.is_typical = is_typical

    def __call__(self, low: float, high: float, default: float | None = None) -> float:
        value = self.random.uniform(low, high)
        default = (low + high) / 2 if default is None else default
        return default + _TYPICAL_RANGE_FRACTION * (value - default) if self.is_typical else value

    def draw_bernoulli(self, probability: float) -> bool:
        """Return True with `probability`. A typical case gets the more probable outcome."""
        return bool(self.random.random() < (round(probability) if self.is_typical else probability))

    def draw_noise(self, size: ArrayLike) -> NoiseField:
        return NoiseField(self.random, size)


class PhantomSamplers(NamedTuple):
    """Independent random streams, so that the acquisition's settings cannot change the anatomy."""

    acquisition: ParameterSampler
    anatomy: ParameterSampler
    texture: ParameterSampler
    scanner: ParameterSampler

    @classmethod
    def from_seed(cls, seed: int, is_typical: bool = False) -> Self:
        return cls(*(ParameterSampler(seed, stream, is_typical) for stream in range(4)))


def smooth_step(value: np.ndarray) -> np.ndarray:
    """Return a sigmoid that rises from 0 to 1 as `value` passes from about −1 to 1."""
    return 0.5 + 0.5 * np.tanh(value)


def gaussian(value: np.ndarray) -> np.ndarray:
    # The cap keeps far tails clear of subnormal numbers, which are many times slower.
    return np.exp(-np.minimum(value * value, 20))


def smooth_max(a: np.ndarray, b: np.ndarray, radius: float) -> np.ndarray:
    """Return the intersection of two signed distances, with its corners rounded over `radius` millimetres."""
    return np.maximum(a, b) + np.square(np.maximum(radius - np.abs(a - b), 0)) / (4 * radius)

"""The seven features of the paper's table 2, over a square window within each frame."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from spaem.core.image import Image, find_bounding_region
from spaem.core.median import median_filter

_MAX_MEDIAN_SIZE = 13
_MIN_AMPLITUDE = 1e-3  # Of the mean amplitude: keeps the logarithm of a black pixel finite.


def estimate_nakagami_shape(y: np.ndarray) -> np.ndarray:
    """Return Greenwood and Durand's solution of ln m − ψ(m) = y. A uniform window, where y = 0, gets m = 500."""
    y = np.clip(y, 1e-3, 17)
    low = 0.5000876 + y * (0.1648852 - 0.0544274 * y)
    high = (8.898919 + y * (9.059950 + 0.9775373 * y)) / (17.79728 + y * (11.968477 + y))
    return np.where(y <= 0.5772, low, high) / y


def compute_features(frames: Image, inside: np.ndarray, names: Sequence[str], window: float) -> np.ndarray:
    """Return (features, voxels `inside`), for `frames` along the first axis whose mean amplitude is about 1.

    The window is the odd number of pixels nearest to `window` millimetres, at least three, mirrored at the edges.
    """
    result = np.empty((len(names), np.count_nonzero(inside)), np.float32)
    if result.size:
        half_sizes = np.maximum(np.rint((window / frames.spacing[1:] - 1) / 2), 1).astype(int)
        region = find_bounding_region(inside, [0, *half_sizes])
        windows = _WindowFeatures(frames.array[region], inside[region], half_sizes.tolist())
        for row, name in zip(result, names, strict=True):
            row[:] = getattr(windows, name)
    return result


def insert_rayleigh_feature(names: Sequence[str], others: np.ndarray) -> np.ndarray:
    """Return the features `names`, given all `others`: the Rayleigh scale follows from the mean and deviation."""
    row, result = names.index("rayleigh"), np.empty((len(names), others.shape[1]), np.float32)
    result[:row], result[row + 1 :] = others[:row], others[row:]
    power = np.square(result[names.index("mean")]) + np.square(result[names.index("deviation")])
    np.sqrt(power / 2, out=result[row])
    return result


class _WindowFeatures:
    """Each feature at the voxels inside, as a property, so that shared sums are taken once.

    The padded frames lie end to end in one line, and a window's value is kept at its first pixel.
    """

    def __init__(self, frames: np.ndarray, inside: np.ndarray, half_sizes: list[int]) -> None:
        self._frames, self._inside, self._half_sizes = frames, inside, half_sizes
        self._sizes = [2 * half + 1 for half in half_sizes]
        self._count, self._width = self._sizes[0] * self._sizes[1], frames.shape[2] + 2 * half_sizes[1]

    @cached_property
    def _padded(self) -> np.ndarray:
        return np.pad(self._frames, [(0, 0), *((half, half) for half in self._half_sizes)], mode="symmetric").ravel()

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.pad(self._inside, [(0, 0), *((0, 2 * half) for half in self._half_sizes)]).ravel()

    def _select_voxels(self, line: np.ndarray) -> np.ndarray:
        return line[self._starts[: len(line)]]

    def _reduce_windows(self, combine: Callable[..., np.ndarray], line: np.ndarray) -> np.ndarray:
        for size, step in zip(self._sizes, (self._width, 1), strict=True):
            runs, count, start = line, len(line) - (size - 1) * step, step
            line = runs[:count]
            # Runs of 2, 4, 8... pixels are made by doubling, and the window from the binary digits of its odd size.
            for digit in range(1, size.bit_length()):
                runs = combine(runs[: -(step << digit - 1)], runs[step << digit - 1 :])
                if size >> digit & 1:
                    line, start = combine(line, runs[start : start + count]), start + (step << digit)
        return line

    def _average_windows(self, line: np.ndarray) -> np.ndarray:
        return self._select_voxels(self._reduce_windows(np.add, line)) / self._count

    @property
    def intensity(self) -> np.ndarray:
        return self._frames[self._inside]

    @cached_property
    def mean(self) -> np.ndarray:
        return self._average_windows(self._padded)

    @cached_property
    def _power(self) -> np.ndarray:
        return self._average_windows(np.square(self._padded))

    @property
    def median(self) -> np.ndarray:
        # Pixels so fine share their speckle, so a wide window's median is taken over an even lattice of them.
        steps = [-(-size // _MAX_MEDIAN_SIZE) for size in self._sizes]
        row_offsets, column_offsets = (
            range(size)[size // 2 % step :: step] for size, step in zip(self._sizes, steps, strict=True)
        )
        padded = self._padded.reshape(-1, self._width)[row_offsets[0] :, column_offsets[0] :]
        result = np.empty((len(padded), self._width), padded.dtype)
        for row, column in itertools.product(*map(range, steps)):
            lattice = np.s_[row :: steps[0], column : padded.shape[1] : steps[1]]
            result[lattice] = median_filter(padded[lattice], (len(row_offsets), len(column_offsets)))
        return self._select_voxels(result.ravel())

    @property
    def range(self) -> np.ndarray:
        highest, lowest = (self._reduce_windows(operation, self._padded) for operation in (np.maximum, np.minimum))
        return self._select_voxels(highest - lowest)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.maximum(self._power - np.square(self.mean), 0))

    @property
    def rayleigh(self) -> np.ndarray:
        return np.sqrt(self._power / 2)

    @property
    def nakagami(self) -> np.ndarray:
        squared = np.square(np.maximum(self._padded, _MIN_AMPLITUDE))
        return estimate_nakagami_shape(np.log(self._average_windows(squared)) - self._average_windows(np.log(squared)))

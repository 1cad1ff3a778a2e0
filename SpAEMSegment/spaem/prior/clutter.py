"""Structured noise that training adds to a scan, so that the detector relies on no single edge."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

_TILE_SIZE, _TILE_COUNT = 64, 18
_MAX_STRENGTH = 22  # In levels of the sampler's bytes.


@dataclass(frozen=True, eq=False)
class Clutter:
    """`tile` is periodic. Its real part is added to brightness, and its imaginary part to texture."""

    tile: np.ndarray
    offset: np.ndarray
    strength: float

    @classmethod
    def from_random(cls, random: np.random.Generator) -> Self:
        offset = random.integers(_TILE_SIZE, size=3, dtype=np.int32)
        return cls(_create_tile(random.integers(_TILE_COUNT)), offset, random.uniform(0, _MAX_STRENGTH))

    def sample(self, indices: list[np.ndarray]) -> np.ndarray:
        """Return the (..., 2) additions at voxel `indices`."""
        z, y, x = ((index + offset) & (_TILE_SIZE - 1) for index, offset in zip(indices, self.offset, strict=True))
        return (self.strength * self.tile.ravel().take((z * _TILE_SIZE + y) * _TILE_SIZE + x))[..., None].view(
            np.float32
        )


@cache
def _create_tile(seed: int) -> np.ndarray:
    """Return a random field with a power-law spectrum, slightly stretched along each axis."""
    random = np.random.default_rng(seed)
    frequencies = np.ix_(*[np.fft.fftfreq(_TILE_SIZE)] * 3)
    stretch = np.exp(random.normal([0.3, 0, 0], 0.5))
    squares = sum((frequency * factor) ** 2 for frequency, factor in zip(frequencies, stretch, strict=True))
    spectrum = (squares + random.uniform(0.02, 0.06) ** 2) ** -1.1 * np.exp(-8 * squares)
    tile = np.fft.ifftn(spectrum * (random.standard_normal((_TILE_SIZE, _TILE_SIZE, _TILE_SIZE, 2)) @ [1, 1j]))
    # Squaring gives the long tails of calcifications and shadows.
    tile = tile.real * (0.7 + 0.3 * np.abs(tile.real) / tile.real.std()) + 1j * tile.imag
    tile /= tile.imag.std()
    if seed % 3 == 0:
        # Wide shadows, as behind gas or where the probe lost contact.
        shade = np.fft.ifftn(np.exp(-900 * squares) * np.fft.fftn(random.standard_normal((_TILE_SIZE,) * 3))).real
        tile -= 12 * np.clip((shade - shade.mean()) / shade.std() - 0.6, 0, 1)
    return tile.astype(np.complex64)

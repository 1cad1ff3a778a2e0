"""The atlas: the fraction of training cases that have each class at each voxel (equation 1)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.image import Image, find_bounding_region
from spaem.core.resample import resample

_QUANTIZATION_LEVELS = 55440  # Divisible by 1 to 12, so that the fractions of a few cases are exact.


@dataclass(frozen=True, eq=False)
class Atlas:
    """(classes, z, y, x) `probabilities`, without the background, on the grid of `affine`."""

    probabilities: np.ndarray
    affine: np.ndarray
    name: str = "the prior"

    def quantize(self) -> np.ndarray:
        """Return the probabilities as the uint16 levels that a prior's file stores."""
        return np.rint(self.probabilities.clip(0, 1) * _QUANTIZATION_LEVELS).astype(np.uint16)

    @classmethod
    def from_quantized(cls, levels: np.ndarray, affine: np.ndarray, name: str = "the prior") -> Self:
        return cls(levels / np.float32(_QUANTIZATION_LEVELS), affine, name)

    def transform(self, matrix: np.ndarray) -> "Atlas":
        """Return the atlas in the coordinates to which the (4, 4) `matrix` maps its own."""
        return replace(self, affine=matrix @ self.affine)

    def get_class_images(self) -> list[Image]:
        return [Image(probability, self.affine, self.name) for probability in self.probabilities]

    def get_foreground(self) -> Image:
        """Return the probability of any class."""
        return Image(self.probabilities.sum(axis=0).clip(0, 1), self.affine, self.name)

    def get_bounding_box(self, is_2d: bool = False) -> BoundingBox:
        """Return the box in which the probability is at least half its peak, centred on z = 0 if `is_2d`."""
        organ = self.get_foreground()
        peak = organ.array.max()
        corners = organ.cropped(find_bounding_region(organ.array >= peak / 2)).corners
        low, high = corners.min(axis=0), corners.max(axis=0)
        return BoundingBox((high + low) * [not is_2d, 1, 1] / 2, (high - low) / 2)

    def resample_to(self, grid: Image) -> np.ndarray:
        """Return ξ at the voxels of `grid`: (1 + classes, z, y, x), with the background first."""
        result = np.empty((1 + len(self.probabilities), *grid.shape), np.float32)
        for out, image in zip(result[1:], self.get_class_images(), strict=True):
            out[...] = resample(image, grid)
        np.maximum(1 - result[1:].sum(axis=0), 0, out=result[0])
        return result

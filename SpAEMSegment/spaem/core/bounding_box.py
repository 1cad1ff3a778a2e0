"""Axis-aligned bounding boxes in a scan's coordinate frame."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

SWAP_FIRST_AND_LAST_AXES = np.eye(4)[[2, 1, 0, 3]]
"""A (4, 4) permutation that turns a sagittal plane into a frame."""


@dataclass(frozen=True, eq=False)
class BoundingBox:
    """One box, with `centre` and `half_widths` of shape (3,) in mm, or a batch of boxes, with shape (n, 3).

    Normalized coordinates run from −1 to 1 across the box. A negative half-width mirrors them along that axis.
    """

    centre: np.ndarray
    half_widths: np.ndarray

    @classmethod
    def from_corners(cls, low: np.ndarray, high: np.ndarray) -> Self:
        """Create a box from its minimum and maximum coordinates, in mm."""
        return cls((high + low) / 2, (high - low) / 2)

    @classmethod
    def stack(cls, boxes: Iterable["BoundingBox"]) -> Self:
        """Concatenate boxes, or batches of boxes, into one batch."""
        centres, half_widths = zip(*((box.centre, box.half_widths) for box in boxes), strict=True)
        return cls(np.vstack(centres), np.vstack(half_widths))

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, index: int | np.integer | slice | np.ndarray | list[int] | None) -> "BoundingBox":
        """Index a batch as NumPy does. The index None turns a single box into a batch of one."""
        return BoundingBox(self.centre[index], self.half_widths[index])

    def permute_axes(self, matrix: np.ndarray) -> "BoundingBox":
        """Return the box transformed by a (4, 4) `matrix` that only permutes or reverses axes."""
        permutation = np.rint(matrix[:3, :3].T)
        return BoundingBox(self.centre @ permutation, self.half_widths @ np.abs(permutation))

    def scale_by(self, factors: ArrayLike) -> "BoundingBox":
        """Return the box scaled about its centre. `factors` broadcasts with `half_widths`."""
        half_widths = self.half_widths * np.asarray(factors)
        return BoundingBox(np.broadcast_to(self.centre, half_widths.shape), half_widths)

    @property
    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The points, in mm, whose normalized coordinates are all −1 and all 1."""
        return self.centre - self.half_widths, self.centre + self.half_widths

    @property
    def matrix(self) -> np.ndarray:
        """The (4, 4) affine from normalized coordinates to mm."""
        matrix = np.diag([*self.half_widths, 1])
        matrix[:3, 3] = self.centre
        return matrix

    def to_millimetres(self, normalized_points: np.ndarray) -> np.ndarray:
        """Convert (..., 3) points from normalized coordinates to mm."""
        return self.centre + self.half_widths * normalized_points

    def to_normalized(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 3) points from mm to normalized coordinates."""
        return (points - self.centre) / self.half_widths

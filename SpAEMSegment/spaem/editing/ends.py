"""The first and last slices of a gland, as a reader sets them."""

from dataclasses import dataclass

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image


def find_long_axis(grid: Image, axes: np.ndarray) -> tuple[int, bool]:
    """Return the array axis nearest to the first column of `axes`, and whether the apex is at its low end."""
    cosines = axes[:, 0] @ grid.directions
    axis = int(np.abs(cosines).argmax())
    return axis, bool(cosines[axis] > 0)


def find_labelled_slices(labels: Image, axis: int) -> np.ndarray:
    """Return the indices along `axis` of the slices that contain any label."""
    return np.flatnonzero(labels.array.any(axis=tuple({0, 1, 2} - {axis})))


@dataclass(frozen=True)
class Ends:
    """The indices of the organ's first and last slices along the array `axis`. None leaves that end to the fit."""

    axis: int = 0
    first: int | None = None
    last: int | None = None

    @property
    def is_set(self) -> bool:
        return self.first is not None or self.last is not None

    def contains(self, indices: np.ndarray) -> np.ndarray:
        """Return which slice `indices` lie between the ends, inclusive."""
        return (indices >= (-np.inf if self.first is None else self.first)) & (
            indices <= (np.inf if self.last is None else self.last)
        )

    def with_end(self, labels: Image, axes: np.ndarray, end: str, point: np.ndarray) -> "Ends":
        """Return these ends with the "apex" or the "base" of `labels` on the slice through the RAS `point`."""
        axis, apex_first = find_long_axis(labels, axes)
        index, labelled = round(float(labels.to_index(point)[axis])), find_labelled_slices(labels, axis)
        if not len(labelled):
            raise InputError("Nothing is outlined, so there are no ends to set")
        if not 0 <= index < labels.shape[axis]:
            raise InputError("This slice lies outside the scan")
        is_first, middle = apex_first == (end == "apex"), (labelled[0] + labelled[-1]) / 2
        if index > middle if is_first else index < middle:
            other = "base" if end == "apex" else "apex"
            raise InputError(f"This slice is nearer the {other}. If the ends are named wrongly, swap them first.")
        current = self if axis == self.axis else Ends(axis)
        return Ends(axis, index, current.last) if is_first else Ends(axis, current.first, index)

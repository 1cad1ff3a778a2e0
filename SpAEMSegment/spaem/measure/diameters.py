"""A gland's width, height and length as PI-RADS v2.1 defines them, each between two points on the outline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.image import Image, find_bounding_region
from spaem.core.resample import resample
from spaem.measure.extent import compute_extent_along_axes

# Penalties, in mm of length per mm of sideways offset between the two endpoints. The width and the length may tilt
# with an oblique gland. The height stays perpendicular to them, or it would end in a posterolateral horn.
_TILT_PENALTY, _HEIGHT_TILT_PENALTY = 0.15, 3.0
_OFF_CENTRE_PENALTY = 1e-3  # Among diameters of equal length, this selects the most central one.


@dataclass(frozen=True)
class Diameter:
    """A line between two RAS points, in mm. In a pair of stills, `picture` is the index of the still that it is on."""

    ends: tuple[tuple[float, ...], ...]
    picture: int = 0

    @classmethod
    def from_endpoints(cls, ends: ArrayLike, picture: int = 0) -> Self:
        """Create a diameter from (2, 3) RAS points."""
        return cls(tuple(map(tuple, np.asarray(ends, float).reshape(2, 3).tolist())), picture)

    @property
    def length_mm(self) -> float:
        return math.dist(*self.ends)

    def to_dict(self) -> dict[str, Any]:
        """Return the diameter's entry in the JSON report. The keys are a released format."""
        return {"ends": self.ends, "picture": self.picture}


def compute_ellipsoid_volume_ml(diameters: Sequence[Diameter]) -> float:
    """Return π/6 times the product of three `diameters`, in mL."""
    return math.pi / 6 * math.prod(diameter.length_mm for diameter in diameters) / 1000


def measure_diameters(mask: Image, axes: np.ndarray, normal_axis: int | None = None) -> dict[str, Diameter]:
    """Return the maximum transverse "width" and the mid-sagittal "height" and "length" of a non-empty Boolean `mask`.

    `axes` is (3, 3), as `get_organ_axes` returns it. A single frame has only two diameters, and `normal_axis` is then
    the column of `axes` that is perpendicular to it.
    """
    gland = align_mask_to_axes(mask, axes)
    if normal_axis is not None:
        lateral, height = _measure_in_plane(gland, normal_axis)
        return {"width": lateral, "height": height} if normal_axis == 0 else {"height": height, "length": lateral}
    slice_widths = np.count_nonzero(gland.array, axis=2).max(axis=1)
    widest_indices = np.flatnonzero(slice_widths == slice_widths.max())
    sagittal_areas = np.count_nonzero(gland.array, axis=(0, 1))
    sagittal_indices = np.flatnonzero(sagittal_areas)
    centroid = np.average(sagittal_indices, weights=sagittal_areas[sagittal_indices])
    width, _ = _measure_in_plane(gland, 0, widest_indices[len(widest_indices) // 2])
    length, height = _measure_in_plane(gland, 2, sagittal_indices[np.abs(sagittal_indices - centroid).argmin()])
    return {"width": width, "height": height, "length": length}


def align_mask_to_axes(mask: Image, axes: np.ndarray) -> Image:
    """Return the bounding block of a non-empty Boolean `mask`, on a grid along the (3, 3) columns of `axes`."""
    gland = mask.to_canonical(axes)
    if not np.allclose(gland.directions, axes, atol=1e-3) and not mask.is_2d:
        (low, high), step = compute_extent_along_axes(gland, axes), gland.spacing.min()
        affine = np.eye(4)
        affine[:3] = np.column_stack([axes * step, np.linalg.solve(axes.T, low + step / 2)])
        grid = Image(np.broadcast_to(False, np.ceil((high - low) / step).astype(int)), affine)
        rotated = grid.with_array(resample(gland, grid) >= 0.5)
        gland = rotated if rotated.array.any() else gland
    return gland.cropped(find_bounding_region(gland.array))


def _measure_in_plane(gland: Image, normal_axis: int, index: int = 0) -> tuple[Diameter, Diameter]:
    """Return the width (transverse plane) or length (sagittal plane) in slice `index`, and the perpendicular height."""
    plane = gland.cropped(tuple(slice(index, index + 1) if axis == normal_axis else slice(None) for axis in range(3)))
    lateral_axis, depth_axis = (0 if normal_axis else 2), 1
    points = plane.to_ras(np.concatenate([_find_edge_points(plane.array, axis) for axis in (lateral_axis, depth_axis)]))
    lateral, depth = plane.directions[:, lateral_axis], plane.directions[:, depth_axis]
    lateral_ends = _find_caliper_endpoints(points, lateral, depth, _TILT_PENALTY)
    lateral = (lateral_ends[1] - lateral_ends[0]) / np.linalg.norm(lateral_ends[1] - lateral_ends[0])
    depth = depth - (depth @ lateral) * lateral
    height_ends = _find_caliper_endpoints(points, depth / np.linalg.norm(depth), lateral, _HEIGHT_TILT_PENALTY)
    return Diameter.from_endpoints(lateral_ends), Diameter.from_endpoints(height_ends)


def _find_edge_points(mask: np.ndarray, axis: int) -> np.ndarray:
    """Return (n, 3) continuous indices at which each line along `axis` first enters and last leaves `mask`."""
    lines = np.nonzero(mask.any(axis=axis))
    first, last = mask.argmax(axis=axis), mask.shape[axis] - 1 - np.flip(mask, axis).argmax(axis=axis)
    positions = np.concatenate([first[lines] - 0.5, last[lines] + 0.5])
    return np.insert(np.tile(np.transpose(lines), (2, 1)).astype(float), axis, positions, axis=1)


def _find_caliper_endpoints(
    points: np.ndarray, direction: np.ndarray, perpendicular: np.ndarray, tilt_penalty: float
) -> np.ndarray:
    """Return the (2, 3) `points` that maximize distance along `direction` − `tilt_penalty` × perpendicular distance."""
    positions, offsets = np.array([direction, perpendicular]) @ (points - points.mean(axis=0)).T
    order = np.argsort(offsets, kind="stable")
    positions, offsets = positions[order], offsets[order]
    centre_penalties = _OFF_CENTRE_PENALTY * np.abs(offsets)
    candidates = []
    # With the points sorted by offset, each point's best partner among the earlier ones is a running maximum.
    for sign in (1, -1):
        partner_scores = -sign * positions + tilt_penalty * offsets - centre_penalties
        scores = np.maximum.accumulate(partner_scores) + sign * positions - tilt_penalty * offsets - centre_penalties
        index = int(scores.argmax())
        candidates.append((scores[index], [int(partner_scores[: index + 1].argmax()), index][::sign]))
    return points[order[max(candidates)[1]]]

"""Structures that a treatment plan needs beside the gland: a tube for the urethra, and a target volume with margins."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import InputError
from spaem.core.image import Image, find_bounding_region

MAX_MARGIN_MM = 20.0
_CENTERLINE_STEP_MM = 0.25
_SURFACE_OFFSET_VOXELS = 0.25  # The outermost voxel centres of a curved surface lie this far inside it.


@dataclass(frozen=True, eq=False)
class OtherStructure:
    """A structure that is exported with a result but is not part of it. It may overlap the gland and other structures.

    `mask` is boolean. `code` is a SNOMED CT value and its meaning, and `color` is RGB in [0, 1]; None selects either
    by `name`. `is_generated` is True if SpAEM computed the mask, and False if the user drew or edited it.
    """

    name: str
    mask: Image
    code: tuple[str, str] | None = None
    color: tuple[float, ...] | None = None
    is_generated: bool = False


@dataclass(frozen=True)
class Margins:
    """The distance, in millimetres, by which a target volume extends beyond the gland in each direction."""

    apex: float = 3.0
    base: float = 3.0
    anterior: float = 3.0
    posterior: float = 0.0
    right: float = 3.0
    left: float = 3.0

    def __post_init__(self) -> None:
        for direction, margin_mm in self.to_dict().items():
            if not 0 <= margin_mm <= MAX_MARGIN_MM:
                raise InputError(f"The {direction} margin must be from 0 to {MAX_MARGIN_MM:g} mm, not {margin_mm:g}")

    def to_dict(self) -> dict[str, float]:
        return {
            "apex": self.apex,
            "base": self.base,
            "anterior": self.anterior,
            "posterior": self.posterior,
            "right": self.right,
            "left": self.left,
        }


def expand_by_margins(mask: Image, axes: np.ndarray, margins: Margins) -> Image:
    """Return the boolean Minkowski sum of `mask` and an ellipsoid whose semi-axes in each octant are `margins`.

    The columns of `axes` (3, 3) point in RAS towards the base, posterior and the patient's left. Each margin is applied
    along the nearest array axis, so along that axis it is rounded to a whole number of voxels.
    """
    canonical = mask.to_canonical(axes)
    expanded = np.zeros(canonical.shape, bool)
    if not canonical.array.any():
        return mask.from_canonical(expanded, axes)
    margins_mm = np.array(
        [[margins.apex, margins.base], [margins.anterior, margins.posterior], [margins.right, margins.left]]
    )
    radii = margins_mm / canonical.spacing[:, None]
    region = find_bounding_region(canonical.array, np.ceil(radii.max(axis=1)))
    # The squared ellipsoidal distance is a sum over the axes, so it can be minimised along one axis at a time.
    distance = np.where(canonical.array[region], np.float32(0), np.float32(np.inf))
    for axis, (negative_radius, positive_radius) in enumerate(radii):
        source = np.moveaxis(distance, axis, 0)
        distance = distance.copy()
        target = np.moveaxis(distance, axis, 0)
        for step, radius in ((-1, negative_radius), (1, positive_radius)):
            max_offset = int(radius + 0.5)
            for offset in range(1, max_offset + 1):
                cost = np.float32((offset / max(radius + _SURFACE_OFFSET_VOXELS, max_offset)) ** 2)
                shifted = target[::step][offset:]
                np.minimum(shifted, source[::step][:-offset] + cost, out=shifted)
    expanded[region] = distance <= 1
    return mask.from_canonical(expanded, axes)


def rasterize_tube(grid: Image, points_ras: ArrayLike, diameter_mm: float) -> Image:
    """Return a boolean mask on `grid` of a tube along a smooth curve through `points_ras` (n, 3), given in any order.

    The tube ends on the slices of its first and last points. Fewer than two distinct points give an empty mask.
    """
    from scipy.spatial import KDTree

    if not diameter_mm > 0:
        raise InputError(f"The tube's diameter must be more than 0 mm, not {diameter_mm:g}")
    mask = np.zeros(grid.shape, bool)
    centerline = _interpolate_centerline(np.reshape(points_ras, (-1, 3)))
    if not len(centerline):
        return grid.with_array(mask)
    indices = grid.to_index(centerline)
    padding = diameter_mm / 2 / grid.spacing
    padding[np.abs((indices[-1] - indices[0]) * grid.spacing).argmax()] = 0
    starts = np.clip(np.rint(indices.min(axis=0) - padding), 0, grid.shape).astype(int)
    stops = np.clip(np.rint(indices.max(axis=0) + padding) + 1, 0, grid.shape).astype(int)
    candidates = np.indices(stops - starts).reshape(3, -1).T + starts
    distances, _ = KDTree(centerline).query(grid.to_ras(candidates), distance_upper_bound=diameter_mm / 2)
    mask[tuple(candidates[np.isfinite(distances)].T)] = True
    return grid.with_array(mask)


def _interpolate_centerline(points: np.ndarray) -> np.ndarray:
    """Return (m, 3) samples of a curve through `points` (n, 3), which are ordered along their principal axis."""
    from scipy.interpolate import PchipInterpolator

    points = np.unique(points, axis=0)
    if len(points) < 2:
        return np.empty((0, 3))
    principal_axis = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2][0]
    points = points[np.argsort(points @ principal_axis)]
    arc_lengths = np.concatenate([[0], np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1))])
    samples = np.linspace(0, arc_lengths[-1], int(arc_lengths[-1] / _CENTERLINE_STEP_MM) + 2)
    return PchipInterpolator(arc_lengths, points)(samples)  # Unlike a cubic spline, it does not overshoot.

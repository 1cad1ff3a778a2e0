"""Stage 2, the spatial prior: ξ for one scan, and the interface of its sources.

All geometry is in the scan's local coordinates, in millimetres.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.bounding_box import BoundingBox
from spaem.core.distance import MAX_DISTANCE_SIGMAS, compute_coverage, compute_signed_distance
from spaem.core.errors import Flag, InputError
from spaem.core.execution import ProgressCallback
from spaem.core.filters import make_coarse_grid
from spaem.core.image import Image, Region, find_bounding_region
from spaem.core.resample import interpolate, resample
from spaem.editing.constraints import compute_point_offsets, compute_point_weights, get_finest_spacing
from spaem.em.atlas import Atlas
from spaem.model import Prior
from spaem.outline.calibration import Calibration, SourceEvidence
from spaem.preprocessing.scan import Scan

PROBIT_SLOPE = 1.7
"""A logistic curve of slope 1.7 / σ equals the normal distribution function to within 0.01."""
_VOXELS_PER_HALF_WIDTH = 20  # The resolution of the working grid.
_GRID_MARGIN = 0.4  # In half-widths, around the organ.


class FarPointError(InputError):
    """A correction point lies too far from the outline to deform it."""


@dataclass(frozen=True, eq=False)
class Prompts:
    """What the user supplied: a `box` around the organ, and (n, 3) `points` on its boundary."""

    box: BoundingBox | None = None
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))


@dataclass(frozen=True, eq=False)
class _BasePrior:
    """`scan` is the input, which a source may have reoriented. `classes` are names by label value."""

    scan: Scan
    name: str
    classes: dict[int, str]
    view: str = field(default="transverse", kw_only=True)
    sagittal_log_odds: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True, eq=False)
class AtlasPrior(_BasePrior):
    """ξ as the paper has it (equation 1): the `atlas` of `prior`, registered to the scan."""

    atlas: Atlas
    prior: Prior
    has_box: bool


@dataclass(frozen=True, eq=False)
class SurfacePrior(_BasePrior):
    """ξ as an estimated boundary with a normal error, on a working grid of about 1 mm around the organ.

    `distance` is the signed distance to the boundary, positive inside, and `boundary_std` is its (z, y, x) standard
    deviation, both in millimetres. `parts` holds the probabilities that divide an organ of several classes.
    """

    distance: Image
    boundary_std: np.ndarray
    calibration: Calibration
    evidence: SourceEvidence
    parts: Atlas | None = None
    flags: tuple[Flag, ...] = ()
    is_test_object: bool = False
    separation: float = 0.0
    """The distance between the intensities inside and outside the boundary, in standard deviations, if measured."""
    protrusion_mm: float | None = None
    """How far a median lobe protrudes into the bladder, if one was found."""
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    point_weights: np.ndarray | float = 0.0
    """(z, y, x): 1 at each of the user's `points`, and 0 far from them."""
    point_log_volume_change: float = 0.0

    @cached_property
    def log_odds(self) -> np.ndarray:
        """(z, y, x): of the organ against the background."""
        return PROBIT_SLOPE * self.distance.array / self.boundary_std

    @cached_property
    def box(self) -> BoundingBox:
        """The bounding box of the boundary, within the scan."""
        return compute_field_box(self.distance)

    @cached_property
    def boundary_mask(self) -> np.ndarray:
        """(z, y, x): the voxels next to the boundary, of which there is at least one."""
        magnitude = np.abs(self.distance.array)
        return magnitude <= max(get_finest_spacing(self.distance), magnitude.min())

    def get_probability(self) -> Image:
        """Return ξ of the whole organ."""
        return self.distance.with_array(sigmoid(self.log_odds))

    def with_points(self, points: np.ndarray) -> Self:
        """Return the prior whose boundary is deformed smoothly to pass through the (n, 3) `points`."""
        if not len(points):
            return self
        points = points * [not self.distance.is_2d, 1, 1]
        distance, boundary_std = self.distance, self.boundary_std
        low, high = self.box.corners
        if ((points < low) | (points > high)).any():
            box = BoundingBox.from_corners(np.minimum(low, points.min(axis=0)), np.maximum(high, points.max(axis=0)))
            grid = create_working_grid(self.scan, box, get_finest_spacing(distance))
            boundary_std = resample(distance.with_array(boundary_std), grid, outside=float(boundary_std.mean()))
            distance = to_signed_distance(distance, grid)
        indices = distance.to_index(points)
        is_off_grid = ((indices < -1.5) | (indices > np.array(distance.shape) + 0.5)).any()
        depths = interpolate(distance.array, indices.T)
        if is_off_grid or depths.min() < (1 - MAX_DISTANCE_SIGMAS) * get_finest_spacing(distance):
            raise FarPointError("A correction point lies far from the outline: put it on the boundary, or draw a box")
        corrected = distance.with_array(distance.array + compute_point_offsets(distance, points))
        before, after = (int(np.count_nonzero(image.array > 0)) + 1 for image in (distance, corrected))
        return replace(
            self,
            distance=corrected,
            boundary_std=boundary_std,
            points=points,
            point_weights=compute_point_weights(distance, points),
            point_log_volume_change=float(np.log(after / before)),
        )


type SpatialPrior = AtlasPrior | SurfacePrior


class SpatialPriorSource(Protocol):
    """A way to obtain ξ for a scan."""

    @property
    def uses_points(self) -> bool:
        """Whether `estimate` reads `prompts.points`. The pipeline makes the outline pass through them either way."""

    def estimate(self, scan: Scan, prompts: Prompts, progress: ProgressCallback) -> SpatialPrior: ...


def create_working_grid(scan: Scan, box: BoundingBox, spacing_mm: float | None = None) -> Image:
    """Return an empty grid around `box`, within the scan. No axis is finer than the scan's."""
    size_mm = float(np.exp(np.log(box.half_widths[int(scan.coarse.is_2d) :]).mean()))
    low, high = box.corners
    region = get_region_between(scan.coarse, low - _GRID_MARGIN * size_mm, high + _GRID_MARGIN * size_mm)
    return make_coarse_grid(scan.coarse.cropped(region), spacing_mm or size_mm / _VOXELS_PER_HALF_WIDTH)


def to_signed_distance(level_set: Image, grid: Image) -> Image:
    """Return, on `grid`, the signed distance in millimetres to the region in which `level_set` is positive."""
    values = resample(level_set, grid, outside=min(float(level_set.array.min()), -1))
    return compute_signed_distance(compute_coverage(grid.with_array(values)), get_finest_spacing(grid))


def compute_field_box(level_set: Image) -> BoundingBox:
    """Return the bounding box of the voxels in which `level_set` is positive, or of its maximum if there are none."""
    mask = level_set.array >= min(level_set.array.max(), 0)
    box = BoundingBox.from_corners(*level_set.cropped(find_bounding_region(mask)).corners[[0, -1]])
    if level_set.is_2d:
        box.centre[0], box.half_widths[0] = 0, box.half_widths[1:].mean()
    return box


def get_region_between(grid: Image, low: np.ndarray, high: np.ndarray) -> Region:
    """Return the voxels of an axis-aligned `grid` between two corners: at least two along any axis that has two."""
    last_index = np.array(grid.shape) - 1
    first, last = np.rint(grid.to_index([low, high])).clip(0, last_index).astype(int)
    first = np.minimum(first, np.maximum(last - 1, 0))
    last = np.maximum(last, np.minimum(first + 1, last_index))
    return tuple(slice(int(start), int(stop) + 1) for start, stop in zip(first, last, strict=True))

"""A 3D array with its geometry in the patient's RAS coordinates, and operations on regions of arrays."""

import itertools
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import InputError

type Region = tuple[slice, ...]
"""One slice per array axis."""

MAX_VOXELS = 2**29
AXIAL = np.array([[0.0, 0, -1], [0, -1, 0], [1, 0, 0]])
"""The usual axes of an axial stack, as columns in RAS: towards superior, posterior and the patient's left."""
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class SpacingSource(StrEnum):
    """The origin of the spacing along one axis. Scenes store the values."""

    ULTRASOUND_REGION = "ultrasound-region"
    POSITIONS = "positions"
    SLICE_SPACING = "slice-spacing"
    """DICOM's Spacing Between Slices, which a writer can omit if it is unknown."""
    HEADER = "header"
    """A field that a writer fills in whether or not it knows the value, or the matrix that a program passed."""
    DEFAULT = "default"
    """A placeholder for a value that the file lacks."""
    USER = "user"
    USER_SHARED = "user-shared"
    """Specified once for both stills of a pair, which may have been taken at different depth settings."""


class CoordinateSystem(StrEnum):
    """What the matrix of an image maps to."""

    PATIENT = "patient"
    TEMPLATE = "template"
    """The anatomy has been scaled or warped to a template, so its sizes are not the patient's."""
    UNKNOWN = "unknown"
    """The file states no orientation, or two that are mirror images, so left and right are unknown."""


type SpacingSources = tuple[SpacingSource, ...]


@dataclass(frozen=True, eq=False)
class Image:
    """A 3D `array` and the (4, 4) `affine` from its indices, in the array's own axis order, to RAS millimetres.

    A 2D frame has one axis of length 1. `name` is used in error messages. `uncalibrated` is the reason why the spacing
    is unreliable, or "". `spacing_sources` has the origin of each array axis's spacing. `source` is metadata that the
    reader passes to the writers. It may identify a patient, so no method reads or stores it.
    """

    array: np.ndarray
    affine: np.ndarray
    name: str = "the image"
    uncalibrated: str = ""
    spacing_sources: SpacingSources = (SpacingSource.HEADER,) * 3
    source: object = field(default=None, repr=False)
    coordinate_system: CoordinateSystem = CoordinateSystem.PATIENT
    series_type: str = ""
    """What the file says that the scan is, such as "ultrasound", "CT" or "diffusion MRI"; empty if it does not."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "affine", np.asarray(self.affine, float))
        if self.array.ndim != 3 or self.array.size == 0:
            raise InputError(f"{self.name}: expected a 2D or 3D image, not an array of shape {self.array.shape}")
        if self.array.dtype.kind not in "buif":
            raise InputError(f"{self.name}: voxels of type {self.array.dtype} are not supported")
        if self.affine.shape != (4, 4) or not np.isfinite(self.affine).all() or self.voxel_mm3 < 1e-15:
            raise InputError(f"{self.name}: the voxel spacing or orientation is zero or not a number")

    @classmethod
    def from_ijk(cls, array: np.ndarray, ijk_to_ras: ArrayLike, name: str = "the image") -> Self:
        """Create an image from Slicer's and ITK's convention: `array[k, j, i]` and a (4, 4) `ijk_to_ras`.

        A fourth axis of length 3 or 4 is RGB or RGBA, and is converted to grey.
        """
        if array.size > 4 * MAX_VOXELS or np.prod(array.shape[:3]) > MAX_VOXELS:
            raise InputError(f"{name}: more than the limit of {MAX_VOXELS:,} voxels")
        if array.ndim == 4 and array.shape[3] in (3, 4):
            red, green, blue = (array[..., channel].astype(np.float32) for channel in range(3))
            # Written as differences from green, so that grey stored as colour keeps its exact value.
            array = green + _LUMA_WEIGHTS[0] * (red - green) + _LUMA_WEIGHTS[2] * (blue - green)
        elif array.ndim == 4 and array.shape[3] == 1:
            array = array[..., 0]
        return cls(array, np.asarray(ijk_to_ras, float)[:, [2, 1, 0, 3]], name)

    @property
    def ijk_to_ras(self) -> np.ndarray:
        """The (4, 4) affine in Slicer's convention, where i is the last array axis."""
        return self.affine[:, [2, 1, 0, 3]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def spacing(self) -> np.ndarray:
        """The (3,) voxel size in mm along each array axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def directions(self) -> np.ndarray:
        """The (3, 3) matrix whose columns are the RAS unit vectors of the array axes."""
        return self.affine[:3, :3] / self.spacing

    @property
    def voxel_mm3(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3])))

    @property
    def is_2d(self) -> bool:
        return min(self.shape) == 1

    @property
    def centre(self) -> np.ndarray:
        """The (3,) centre of the image, in RAS."""
        return self.to_ras((np.array(self.shape) - 1) / 2)

    @property
    def corners(self) -> np.ndarray:
        """The (8, 3) outer corners of the corner voxels, in RAS."""
        return self.to_ras(list(itertools.product(*[(-0.5, size - 0.5) for size in self.shape])))

    def to_ras(self, indices: ArrayLike) -> np.ndarray:
        """Convert (..., 3) continuous array indices to RAS points in mm."""
        return np.asarray(indices) @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_index(self, points: ArrayLike) -> np.ndarray:
        """Convert (..., 3) RAS points in mm to continuous array indices."""
        return (np.asarray(points) - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def with_array(self, array: np.ndarray) -> Self:
        """Return an image with the same geometry and metadata, and the voxels `array`."""
        return replace(self, array=array)

    def with_spacing(self, spacing: ArrayLike) -> Self:
        """Return the same voxels and origin with a user-specified `spacing` in mm along i, j and, optionally, k."""
        steps = np.asarray(spacing, float).ravel()
        if len(steps) not in (2, 3) or not np.all(np.isfinite(steps) & (steps > 0)):
            raise InputError(f"{self.name}: the spacing must be two or three positive numbers, in millimetres")
        scale = np.ones(4)
        axes = [2, 1, 0][: len(steps)]
        scale[axes] = steps / self.spacing[axes]
        is_complete = len(steps) == 3 or self.shape[0] == 1
        step_source = SpacingSource.USER if is_complete else self.spacing_sources[0]
        return replace(
            self,
            affine=self.affine * scale,
            uncalibrated="" if is_complete else self.uncalibrated,
            spacing_sources=(step_source, SpacingSource.USER, SpacingSource.USER),
        )

    @property
    def spacing_confirmed(self) -> bool:
        """Whether the user specified the spacing of every axis."""
        return all(source in (SpacingSource.USER, SpacingSource.USER_SHARED) for source in self.spacing_sources)

    def with_spacing_source(self, source: SpacingSource) -> Self:
        """Return a copy in which the spacing of every axis comes from `source`."""
        return replace(self, spacing_sources=(source,) * 3)

    def same_grid(self, other: "Image") -> bool:
        """Return whether the voxels of both images coincide to within 1% of a voxel."""
        return self.shape == other.shape and np.abs(self.corners - other.corners).max() < 0.01 * self.spacing.min()

    def cropped(self, region: Region) -> Self:
        """Return a view of `region`, whose slices may have steps. Each voxel keeps its RAS position."""
        starts, _, steps = np.transpose(
            [axis_slice.indices(size) for axis_slice, size in zip(region, self.shape, strict=True)]
        )
        affine = self.affine * [*steps, 1]
        affine[:3, 3] = self.to_ras(starts)
        return replace(self, array=self.array[region], affine=affine)

    def to_canonical(self, axes: np.ndarray = AXIAL) -> Self:
        """Return a transposed and flipped view whose array axes are nearest to the (3, 3) columns of `axes`.

        Methods work on this view, so that the voxel order of a file cannot change a result.
        """
        order, flips = self._find_axis_permutation(axes)
        sources = tuple(self.spacing_sources[axis] for axis in order)
        transposed = replace(
            self, array=self.array.transpose(order), affine=self.affine[:, [*order, 3]], spacing_sources=sources
        )
        return transposed.cropped(flips)

    def from_canonical(self, array: np.ndarray, axes: np.ndarray = AXIAL) -> Self:
        """Return `array`, which lies on the grid of `to_canonical(axes)`, as a view on this image's grid."""
        order, flips = self._find_axis_permutation(axes)
        return self.with_array(array[flips].transpose(np.argsort(order)))

    def to_canonical_region(self, region: Region, axes: np.ndarray = AXIAL) -> Region:
        """Return the region of `to_canonical(axes)` that has the voxels of `region` in this image."""
        order, flips = self._find_axis_permutation(axes)
        ranges = [range(self.shape[axis])[region[axis]] for axis in order]
        return tuple(
            slice(indices.start, indices.stop) if flip.step > 0 else slice(size - indices.stop, size - indices.start)
            for indices, flip, size in zip(ranges, flips, (self.shape[axis] for axis in order), strict=True)
        )

    def _find_axis_permutation(self, axes: np.ndarray) -> tuple[tuple[int, ...], tuple[slice, ...]]:
        cosines = axes.T @ self.directions
        order = max(
            itertools.permutations(range(3)), key=lambda permutation: np.abs(cosines[range(3), permutation]).sum()
        )
        return order, tuple(slice(None, None, 1 if cosine >= 0 else -1) for cosine in cosines[range(3), order])


def find_bounding_region(mask: np.ndarray, margin: ArrayLike = 0) -> Region:
    """Return the bounding block of the non-zero voxels of a non-empty 3D `mask`, plus `margin` voxels per axis."""
    projection = np.asarray(mask.any(axis=0))
    occupied_indices = [
        np.flatnonzero(line) for line in (mask.any(axis=(1, 2)), projection.any(axis=1), projection.any(axis=0))
    ]
    return tuple(
        slice(max(int(line[0] - axis_margin), 0), min(int(line[-1] + axis_margin) + 1, size))
        for line, axis_margin, size in zip(occupied_indices, np.broadcast_to(margin, 3), mask.shape, strict=True)
    )


def intersect_regions(first: Region, second: Region, shape: tuple[int, ...]) -> tuple[Region, Region]:
    """Return the intersection of two regions of an array of `shape`, relative to each of them. It may be empty."""
    in_first, in_second = [], []
    for first_slice, second_slice, size in zip(first, second, shape, strict=True):
        first_range, second_range = range(size)[first_slice], range(size)[second_slice]
        start = max(first_range.start, second_range.start)
        stop = max(min(first_range.stop, second_range.stop), start)
        in_first.append(slice(start - first_range.start, stop - first_range.start))
        in_second.append(slice(start - second_range.start, stop - second_range.start))
    return tuple(in_first), tuple(in_second)


def get_label_values(labels: Image) -> np.ndarray:
    """Return the distinct non-zero values of `labels`, in ascending order."""
    return np.unique(labels.array[labels.array != 0])

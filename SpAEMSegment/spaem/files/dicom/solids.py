"""A stack of closed planar contours as a solid that can be sampled on any grid (PS3.3 C.8.8.6)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image

_PLANE_TOLERANCE_MM = 0.05  # Planning systems round their points to a hundredth of a millimetre.
_MAX_OFF_PLANE_MM = 0.5
_MAX_SLICE_SPREAD = 0.25  # In steps: how far a contour may leave a slice that it is parallel to.
_TIE_BREAK = 0.04  # In steps: a slice halfway between two planes goes to the later, however they were rounded.
_MAX_BRIDGED_GAP_MM = 10.5  # Planes further apart than this belong to separate pieces.
# A gap this many times as long as its neighbours separates two pieces, in evenly and in unevenly contoured solids.
_REGULAR_GAP_RATIO, _IRREGULAR_GAP_RATIO = 1.75, 3.0
_MIN_REGULAR_FRACTION = 0.6  # Of the gaps: how many are equal in an evenly contoured solid.
_NESTED_FRACTION = 0.95  # Of a contour's pixels: how many must be inside a larger contour for it to be a hole.
_OVERSAMPLING = 2


@dataclass(frozen=True)
class Solid:
    """The contours of one ROI. `planes[n]` holds the polygons, each (m, 3) in RAS, at `heights[n]` along `normal`.

    Heights are in millimetres and ascend. `declared_step` is the distance between the planes that the ROI was drawn
    on, if the file states it. With `is_xor`, all overlaps of polygons cancel; otherwise only nested ones are holes.
    """

    normal: np.ndarray
    heights: np.ndarray
    planes: list[list[np.ndarray]]
    declared_step: float | None = None
    is_xor: bool = False

    @classmethod
    def from_polygons(
        cls, name: str, polygons: Sequence[np.ndarray], declared_step: float | None = None, is_xor: bool = False
    ) -> Self:
        """Group `polygons` into parallel planes. Raises `InputError`, which starts with `name`, if there are none."""
        points, lengths = np.concatenate(polygons), np.array([len(polygon) for polygon in polygons])
        centroids = np.add.reduceat(points, np.cumsum(lengths) - lengths) / lengths[:, None]
        centred = points - np.repeat(centroids, lengths, axis=0)
        normal = np.linalg.eigh(centred.T @ centred)[1][:, 0]
        normal *= np.sign(normal[np.abs(normal).argmax()])
        if np.abs(centred @ normal).max() > _MAX_OFF_PLANE_MM:
            raise InputError(f"{name}: its contours are not in parallel planes")
        heights = centroids @ normal
        order = np.argsort(heights, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(heights[order]) > _PLANE_TOLERANCE_MM) + 1)
        planes = [[polygons[index] for index in group] for group in groups]
        return cls(normal, np.array([heights[group].mean() for group in groups]), planes, declared_step, is_xor)

    @property
    def points(self) -> np.ndarray:
        """(n, 3): all vertices, in RAS."""
        return np.concatenate([polygon for plane in self.planes for polygon in plane])

    @property
    def step(self) -> float | None:
        """The usual distance between adjacent planes in millimetres, or None if the contours do not show it."""
        gaps = np.diff(self.heights)
        return self.declared_step or (float(np.median(gaps[gaps < 1.5 * gaps.min()])) if len(gaps) else None)

    @property
    def frame(self) -> np.ndarray:
        """(3, 3) orthonormal columns in RAS: the normal, then the directions of rows and of columns in a plane."""
        reference = -np.eye(3)[int(abs(self.normal[0]) > 0.7)]
        down = np.cross(self.normal, reference)
        down /= np.linalg.norm(down)
        return np.column_stack([self.normal, down, np.cross(down, self.normal)])

    def sample(self, grid: Image) -> np.ndarray:
        """Return a Boolean array of the shape of `grid`: whether each voxel centre is inside the solid."""
        mask = np.zeros(grid.shape, bool)
        rates = self.normal @ grid.affine[:3, :3]  # Millimetres along the normal for each step along an array axis.
        axis = int(np.abs(rates / grid.spacing).argmax())
        indices = grid.to_index(self.points)
        drift = np.delete(np.abs(rates) * np.ptp(indices, axis=0), axis).sum()
        if drift < _MAX_SLICE_SPREAD * abs(rates[axis]):
            self._sample_parallel(grid, axis, indices.mean(axis=0), mask)
        else:
            self._sample_oblique(grid, abs(rates[axis]), mask)
        return mask

    def _sample_parallel(self, grid: Image, axis: int, centre_index: np.ndarray, mask: np.ndarray) -> None:
        """Fill each slice across `axis` from the contours of its slab, projected along the normal."""
        rate = self.normal @ grid.affine[:3, axis]
        slice_heights = (
            self.normal @ grid.to_ras(centre_index) + (np.arange(grid.shape[axis]) - centre_index[axis]) * rate
        )
        plane_indices = self._find_planes(slice_heights, abs(rate))
        to_index = np.delete(np.linalg.inv(grid.affine)[:3], axis, axis=0)
        for section, height, index in zip(np.moveaxis(mask, axis, 0), slice_heights, plane_indices, strict=True):
            if index >= 0:
                offset = to_index[:, :3] @ self.normal * (height - self.heights[index]) + to_index[:, 3]
                polygons = [polygon @ to_index[:, :3].T + offset for polygon in self.planes[index]]
                section[:] = fill_contours(polygons, section.shape, self.is_xor)

    def _sample_oblique(self, grid: Image, grid_step: float, mask: np.ndarray) -> None:
        """Rasterise the planes finely, and look up each voxel within the solid's bounding box."""
        frame, pixel_size = self.frame, grid.spacing.min() / _OVERSAMPLING
        points, visible = self.points, grid.corners @ frame[:, 1:]
        lower = np.maximum((points @ frame[:, 1:]).min(axis=0), visible.min(axis=0)) - pixel_size
        upper = np.minimum((points @ frame[:, 1:]).max(axis=0), visible.max(axis=0)) + pixel_size
        shape = tuple(np.ceil((upper - lower).clip(0) / pixel_size).astype(int) + 1)
        rasters = np.zeros((len(self.planes) + 1, shape[0], -(-shape[1] // 8)), np.uint8)  # Index -1 is empty.
        for raster, plane in zip(rasters, self.planes, strict=False):
            polygons = [(polygon @ frame[:, 1:] - lower) / pixel_size for polygon in plane]
            raster[:] = np.packbits(fill_contours(polygons, shape, self.is_xor), axis=1, bitorder="little")

        margin = max(_MAX_BRIDGED_GAP_MM, self.declared_step or 0, grid_step) * self.normal
        bounds = grid.to_index(np.concatenate([points - margin, points + margin]))
        starts, stops = np.floor(bounds.min(axis=0)).clip(0), np.minimum(np.ceil(bounds.max(axis=0)) + 1, grid.shape)
        k, j, i = (np.arange(start, stop, dtype=int) for start, stop in zip(starts, stops, strict=True))
        matrix = frame.T @ grid.affine[:3]
        in_slice = matrix[:, 1, None, None] * j[:, None] + matrix[:, 2, None, None] * i + matrix[:, 3, None, None]
        for index in k:
            coordinates = in_slice + matrix[:, 0, None, None] * index
            rows, columns = (
                np.rint((coordinates[axis + 1] - lower[axis]) / pixel_size).astype(int).clip(0, shape[axis] - 1)
                for axis in range(2)
            )
            packed = rasters[self._find_planes(coordinates[0], grid_step), rows, columns // 8]
            mask[index][np.ix_(j, i)] = packed >> columns % 8 & 1

    def _find_planes(self, heights: np.ndarray, grid_step: float) -> np.ndarray:
        """Return the index of the plane whose slab holds each of `heights`, or -1."""
        lower, upper = self._compute_slabs(grid_step)
        heights = heights + _TIE_BREAK * min(grid_step, float((upper - lower).min()))
        indices = np.searchsorted(lower, heights, side="right") - 1
        return np.where(heights < upper[indices], indices, -1)

    def _compute_slabs(self, grid_step: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper heights of the slab that each plane represents.

        A slab reaches halfway to the next plane. Where a piece of the solid ends, it reaches as far as on its other
        side. A gap separates two pieces if it is much longer than the gaps beside it, as when a plane is left out.
        """
        gaps = np.diff(self.heights)
        if self.declared_step:
            is_bridged = gaps < _REGULAR_GAP_RATIO * self.declared_step
        else:
            is_bridged = gaps < max(_MAX_BRIDGED_GAP_MM, _REGULAR_GAP_RATIO * grid_step)
            if len(gaps) > 1:
                is_regular = np.isclose(gaps, np.median(gaps), rtol=0.1).mean() >= _MIN_REGULAR_FRACTION
                padded = np.pad(gaps, 1)
                ratio = _REGULAR_GAP_RATIO if is_regular else _IRREGULAR_GAP_RATIO
                is_bridged &= gaps < ratio * np.maximum(padded[:-2], padded[2:])
        isolated_thickness = self.declared_step or (np.median(gaps[is_bridged]) if is_bridged.any() else grid_step)
        bridged = np.pad(gaps * is_bridged, 1)
        below, above = bridged[:-1], bridged[1:]
        end_thickness = np.where(below + above > 0, below + above, isolated_thickness)
        limits = np.pad(gaps, 1, constant_values=np.inf)
        below = np.minimum(np.where(below > 0, below, end_thickness), limits[:-1])
        above = np.minimum(np.where(above > 0, above, end_thickness), limits[1:])
        return self.heights - below / 2, self.heights + above / 2


def fill_contours(polygons: Sequence[np.ndarray], shape: tuple[int, ...], is_xor: bool = False) -> np.ndarray:
    """Return which pixel centres lie inside `polygons`, each (n, 2) as rows and columns, in an array of `shape`.

    A polygon that lies within another is a hole, and one within a hole is an island. Polygons that overlap in part are
    united, and a duplicate counts once. With `is_xor`, a pixel is inside if an odd number of polygons cover it.
    """
    windings = _count_windings(polygons, shape)
    if is_xor or len(polygons) == 1 or windings.max() <= 1:
        return windings % 2 == 1
    masks = sorted((_count_windings([polygon], shape) % 2 == 1 for polygon in polygons), key=np.count_nonzero)
    result, containers = np.zeros(shape, bool), list[np.ndarray]()
    for mask in reversed(masks):
        threshold = _NESTED_FRACTION * np.count_nonzero(mask)
        around = [container for container in containers if np.count_nonzero(container & mask) >= threshold]
        if not any(np.count_nonzero(container ^ mask) <= 0.01 * threshold for container in around):
            result[mask] = len(around) % 2 == 0
            containers.append(mask)
    return result


def _count_windings(polygons: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the sum over `polygons` of each pixel centre's winding number, with every polygon oriented positively."""
    starts, lengths = np.concatenate(polygons), np.array([len(polygon) for polygon in polygons])
    first_indices = np.cumsum(lengths) - lengths
    successors = np.arange(len(starts)) + 1
    successors[first_indices + lengths - 1] = first_indices
    stops = starts[successors]
    areas = np.add.reduceat(starts[:, 0] * stops[:, 1] - starts[:, 1] * stops[:, 0], first_indices)
    first_rows, last_rows = np.sort(np.ceil([starts[:, 0], stops[:, 0]]).clip(0, shape[0]).astype(np.intp), axis=0)
    edges = np.repeat(np.arange(len(starts)), last_rows - first_rows)
    rows = np.arange(len(edges)) - np.searchsorted(edges, edges) + first_rows[edges]
    # Interpolating from the upper end makes both sides of a keyhole's channel round alike.
    is_downward = starts[:, 0] < stops[:, 0]
    tops = np.where(is_downward[:, None], starts, stops)[edges]
    runs = np.where(is_downward[:, None], stops - starts, starts - stops)[edges]
    columns = np.ceil(tops[:, 1] + (rows - tops[:, 0]) * runs[:, 1] / runs[:, 0]).clip(0, shape[1]).astype(np.intp)
    signs = np.where(is_downward == np.repeat(areas >= 0, lengths), 1, -1).astype(np.int8)
    changes = np.zeros((shape[0], shape[1] + 1), np.int8)
    np.add.at(changes, (rows, columns), signs[edges])
    return np.cumsum(changes[:, :-1], axis=1, dtype=np.int8)

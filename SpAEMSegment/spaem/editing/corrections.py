"""A reader's corrections to an outline, as one value that outlasts any fit.

Drags and edge points become anchors, through which `LabelCorrector` deforms one smooth surface. Painted voxels are kept
exactly, and pin the surface under them, so that it still meets them after α has moved. Positions are voxel indices of
the scan's grid, so they follow any transform of it.
"""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.filters import gaussian_blur
from spaem.core.image import Image, Region, find_bounding_region, intersect_regions
from spaem.editing.edits import drag_labels, get_drag_radius
from spaem.editing.ends import Ends

_HOLD_MM = 1.0  # Voxels this near a painted one are held with it, so that no sliver opens between them and the surface.
_PIN_MM = 3.0  # The surface is pinned within this distance of painted voxels, at about this spacing.
_SEARCH_MM = 12.0  # How far from a drag's start, or from a point, the boundary is looked for.


class AnchorType(StrEnum):
    POINT = "point"
    DRAG = "drag"
    PIN = "pin"
    """Holds the surface in place under painted voxels."""
    OVERRIDDEN = "overridden"
    """An edge point that a later correction contradicts."""


class Anchor(NamedTuple):
    """A position on the surface, as fractional voxel indices."""

    position: tuple[float, ...]
    anchor_type: AnchorType


@dataclass(frozen=True)
class PaintedVoxels:
    """A block of `shape` at the index `origin`. `data` is its zlib-compressed int32 labels, with −1 if not painted."""

    origin: tuple[int, ...]
    shape: tuple[int, ...]
    data: bytes = field(repr=False)

    @classmethod
    def from_mask(cls, labels: np.ndarray, mask: np.ndarray) -> Self | None:
        if not mask.any():
            return None
        region = find_bounding_region(mask)
        block = np.where(mask[region], labels[region].astype(np.int32), -1).astype("<i4")
        return cls(tuple(part.start for part in region), block.shape, zlib.compress(block.tobytes(), 1))

    @cached_property
    def values(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.data), "<i4").reshape(self.shape)

    @property
    def region(self) -> Region:
        return tuple(slice(start, start + size) for start, size in zip(self.origin, self.shape, strict=True))

    def write_to(self, out: np.ndarray, window: Region, shape: tuple[int, ...]) -> None:
        """Copy the painted voxels into `out`, which is `window` of a grid of this `shape`."""
        in_block, in_window = intersect_regions(self.region, window, shape)
        np.copyto(out[in_window], self.values[in_block], "unsafe", self.values[in_block] >= 0)


@dataclass(frozen=True)
class Corrections:
    """`anchors` are oldest first. Each `with_` method takes the displayed labels, with their corrections."""

    anchors: tuple[Anchor, ...] = ()
    ends: Ends = field(default_factory=Ends)
    paint: PaintedVoxels | None = None

    def __bool__(self) -> bool:
        return bool(self.anchors or self.paint) or self.ends.is_set

    @property
    def is_edited(self) -> bool:
        """Whether the reader dragged or painted, rather than only guiding the method."""
        return bool(self.paint) or any(anchor.anchor_type == AnchorType.DRAG for anchor in self.anchors)

    def with_drag(self, labels: Image, start: ArrayLike, end: ArrayLike) -> Self:
        """Return these corrections with the boundary near the RAS point `start` moved by `end` − `start`."""
        origin = labels.to_index(start)
        shift = labels.to_index(end) - origin
        # A drag within a slice moves that slice's contour, wherever in its thickness the view lies.
        fixed_axes = np.flatnonzero(np.abs(shift) < 1e-6).tolist()
        slice_axis = max(fixed_axes, key=lambda axis: (labels.shape[axis] == 1, labels.spacing[axis]), default=None)
        grabbed, is_outer = _find_nearest_boundary(labels, origin, slice_axis)
        if not is_outer or self._is_near_paint(labels, origin + shift, get_drag_radius(start, end)):
            # A boundary between two classes is not the surface, and painted detail has to move with the drag.
            return self.with_paint(labels, drag_labels(labels, start, end))
        is_moved = [bool(_measure_mm(labels, anchor.position, grabbed) < _PIN_MM) for anchor in self.anchors]
        return replace(self, anchors=(*self._override(is_moved), _create_anchor(grabbed + shift, AnchorType.DRAG)))

    def with_points(self, labels: Image, points: ArrayLike) -> Self:
        """Return these corrections with exactly these (n, 3) RAS edge points. Those not yet known become the newest."""
        anchors = [_create_anchor(index, AnchorType.POINT) for index in labels.to_index(np.reshape(points, (-1, 3)))]
        positions = {anchor.position for anchor in anchors}
        edits = (AnchorType.DRAG, AnchorType.PIN)
        kept = tuple(anchor for anchor in self.anchors if anchor.anchor_type in edits or anchor.position in positions)
        known = {anchor.position for anchor in kept if anchor.anchor_type not in edits}
        result = replace(self, anchors=kept)
        for anchor in (anchor for anchor in anchors if anchor.position not in known):
            if result.paint:
                start, end = (
                    labels.to_ras(_find_nearest_boundary(labels, anchor.position)[0]),
                    labels.to_ras(anchor.position),
                )
                if result._is_near_paint(labels, anchor.position, get_drag_radius(start, end)):
                    before, labels = labels, drag_labels(labels, start, end)
                    result, anchor = (
                        result.with_paint(before, labels),
                        anchor._replace(anchor_type=AnchorType.OVERRIDDEN),
                    )
            result = replace(result, anchors=(*result.anchors, anchor))
        return result

    def with_ends(self, ends: Ends) -> Self:
        """Return these corrections with other `ends`, and without what was painted beyond them."""
        paint = self.paint
        if paint and ends != self.ends:
            indices = np.arange(paint.shape[ends.axis]) + paint.origin[ends.axis]
            is_within = np.moveaxis(ends.contains(indices)[:, None, None], 0, ends.axis)
            clipped = PaintedVoxels.from_mask(paint.values, (paint.values >= 0) & is_within)
            paint = clipped and replace(clipped, origin=tuple(np.add(clipped.origin, paint.origin).tolist()))
        return replace(self, ends=ends, paint=paint)

    def with_paint(self, before: Image, after: Image, has_surface: bool = True) -> Self:
        """Return these corrections with the voxels that differ between `before` and `after` held as in `after`.

        Pass `has_surface` as for `LabelCorrector`.
        """
        return self._hold(after, before.array != after.array, before if has_surface else None)

    def with_mask(self, labels: Image, mask: np.ndarray, has_surface: bool = True) -> Self:
        """Return these corrections with the voxels of the boolean `mask` held as in `labels`."""
        return self._hold(labels, mask, labels if has_surface else None)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which JSON can hold."""
        paint, ends = self.paint, self.ends
        return {
            "anchors": [[*anchor.position, anchor.anchor_type.value] for anchor in self.anchors],
            "ends": [ends.axis, ends.first, ends.last],
            "paint": paint
            and {
                "origin": list(paint.origin),
                "shape": list(paint.shape),
                "data": base64.b64encode(paint.data).decode(),
            },
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        paint = stored["paint"]
        return cls(
            tuple(Anchor(tuple(position), AnchorType(name)) for *position, name in stored["anchors"]),
            Ends(*stored["ends"]),
            paint and PaintedVoxels(tuple(paint["origin"]), tuple(paint["shape"]), base64.b64decode(paint["data"])),
        )

    def _hold(self, labels: Image, changed: np.ndarray, surface: Image | None) -> Self:
        """Hold `labels` at and around the `changed` voxels, and pin the boundary of `surface` near them."""
        if not changed.any():
            return self
        mask = np.zeros(labels.shape, bool)
        if self.paint:
            mask[self.paint.region] = self.paint.values >= 0
        if surface is None:
            return replace(self, paint=PaintedVoxels.from_mask(labels.array, mask | changed))
        region = find_bounding_region(changed, np.ceil(2 * _PIN_MM / labels.spacing))
        origin = np.array([part.start for part in region])
        held, nearby = (_dilate_mm(changed[region], distance, labels.spacing) for distance in (_HOLD_MM, _PIN_MM))

        # Earlier paint is not part of the smooth surface, and already has its pins.
        faces = _find_boundary_faces(surface.array[region] != 0, labels.spacing)
        faces = faces[(nearby & ~mask[region])[tuple(faces.astype(int).T)]] + origin
        cells = np.floor(faces * labels.spacing / _PIN_MM)
        pins = [_create_anchor(face, AnchorType.PIN) for face in faces[np.unique(cells, axis=0, return_index=True)[1]]]

        def is_contradicted(anchor: Anchor) -> bool:
            index = np.rint(anchor.position).astype(int) - origin
            return (
                anchor.anchor_type != AnchorType.PIN
                and (index >= 0).all()
                and (index < held.shape).all()
                and held[tuple(index)]
            )

        anchors = self._override([bool(is_contradicted(anchor)) for anchor in self.anchors])
        mask[region] |= held
        return replace(self, anchors=(*pins, *anchors), paint=PaintedVoxels.from_mask(labels.array, mask))

    def _override(self, is_overridden: list[bool]) -> tuple[Anchor, ...]:
        """Return the anchors without these. An edge point is only marked, since the reader's list still has it."""
        return tuple(
            anchor._replace(anchor_type=AnchorType.OVERRIDDEN) if is_dropped else anchor
            for anchor, is_dropped in zip(self.anchors, is_overridden, strict=True)
            if not is_dropped or anchor.anchor_type in (AnchorType.POINT, AnchorType.OVERRIDDEN)
        )

    def _is_near_paint(self, labels: Image, index: ArrayLike, radius_mm: float) -> bool:
        if not self.paint:
            return False
        block = intersect_regions(self.paint.region, _get_region_around(labels, index, radius_mm), labels.shape)[0]
        return bool((self.paint.values[block] >= 0).any())


def _create_anchor(index: np.ndarray, anchor_type: AnchorType) -> Anchor:
    return Anchor(tuple((index.round(3) + 0).tolist()), anchor_type)


def _measure_mm(grid: Image, first: ArrayLike, second: ArrayLike) -> np.ndarray:
    return np.linalg.norm(np.subtract(first, second) * grid.spacing, axis=-1)


def _get_region_around(grid: Image, index: ArrayLike, radius_mm: float) -> Region:
    low, high = (
        np.rint(index + np.outer([-1, 1], radius_mm / grid.spacing)).clip(0, np.array(grid.shape) - 1).astype(int)
    )
    return tuple(slice(int(start), int(stop) + 1) for start, stop in zip(low, high, strict=True))


def _dilate_mm(mask: np.ndarray, distance_mm: float, spacing: np.ndarray) -> np.ndarray:
    """Dilate by about `distance_mm`. Thresholding a blur takes the same time at any voxel size."""
    return mask | (gaussian_blur(mask, distance_mm / 2 / spacing) > 0.02)


def _find_boundary_faces(labels: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the (n, 3) centres of the voxel faces between different labels, except those between thick slices."""
    axes = [axis for axis in range(3) if labels.shape[axis] > 1]
    return np.concatenate(
        [np.empty((0, 3))]
        + [
            np.argwhere(np.diff(labels, axis=axis)) + np.eye(3)[axis] / 2
            for axis in axes
            if spacing[axis] < 1.5 * spacing[axes].min()
        ]
    )


def _find_nearest_boundary(labels: Image, index: ArrayLike, slice_axis: int | None = None) -> tuple[np.ndarray, bool]:
    """Return the boundary position nearest to `index`, within its slice if `slice_axis` is given.

    The second value is True if that boundary is the organ's outer one, or if there is none nearby.
    """
    position, region = np.array(index, float), list(_get_region_around(labels, index, _SEARCH_MM))
    if slice_axis is not None:
        position[slice_axis] = slice_index = int(np.rint(position[slice_axis]).clip(0, labels.shape[slice_axis] - 1))
        region[slice_axis] = slice(slice_index, slice_index + 1)
    block, origin = labels.array[tuple(region)], np.array([part.start for part in region])
    faces = _find_boundary_faces(block, labels.spacing)
    if not len(faces):
        return position, True
    face = faces[_measure_mm(labels, faces + origin, position).argmin()]
    return face + origin, any(block[tuple(side(face).astype(int))] == 0 for side in (np.floor, np.ceil))

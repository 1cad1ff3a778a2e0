"""Applying a reader's corrections to a labelmap, as constraints on one smooth surface."""

from dataclasses import dataclass

import numpy as np

from spaem.core.distance import compute_log_blur, compute_signed_distance
from spaem.core.filters import (
    apply_separable_filter,
    build_averaging_matrix,
    build_interpolation_matrix,
    make_coarse_grid,
)
from spaem.core.image import Image, Region, find_bounding_region, intersect_regions
from spaem.core.resample import interpolate
from spaem.editing.constraints import LOCAL_KERNEL, compute_point_offsets, get_finest_spacing
from spaem.editing.corrections import AnchorType, Corrections
from spaem.editing.ends import Ends

_VOXELS_PER_RADIUS = 20  # The resolution of the surface's grid.
_MARGIN_VOXELS = 10  # Around the organ and the anchors. The grid grows in steps of this size.
_MIN_CHANGE_VOXELS = 0.1  # Where the surface moves less than this, the labels stay exactly as they were.
_PIN_NOISE = 0.05  # A pin lies on a voxel's face, so it is less exact than a point. Relative to the kernel's variance.


@dataclass(frozen=True, eq=False)
class _Surface:
    """The organ's signed `distance`, on a coarse grid whose coordinates are the labels' indices times their spacing.

    The grid covers `region` of the labels. `class_scores` are (classes, z, y, x): highest for the nearest of `values`.
    """

    region: Region
    distance: Image
    values: np.ndarray
    class_scores: np.ndarray | None


class LabelCorrector:
    """Applies corrections to `base`, the labels of a fit or of a stored result. Keep it while only they change.

    Labels that are not one organ, such as tissue classes, have no surface: with `has_surface` False only paint applies.
    """

    def __init__(self, base: Image, has_surface: bool = True) -> None:
        self._base, self._has_surface = base, has_surface
        self._organ: tuple[Region, np.ndarray] | None = None
        self._surface: _Surface | None = None
        self._solution: tuple[Corrections, _Surface, np.ndarray] | None = None

    def apply(self, corrections: Corrections, region: Region | None = None) -> Image:
        """Return the corrected labels, or only `region` of them."""
        window = tuple(
            slice(*part.indices(size)) for part, size in zip(region or np.s_[:, :, :], self._base.shape, strict=True)
        )
        result = self._base.cropped(window)
        if not corrections:
            return result
        out = result.array.copy()
        if self._has_surface and (corrections.anchors or corrections.ends.is_set) and self._find_organ():
            self._write_surface(out, window, *self._solve(corrections))
            ends = corrections.ends
            np.moveaxis(out, ends.axis, 0)[~ends.contains(np.r_[window[ends.axis]])] = 0
        if corrections.paint:
            corrections.paint.write_to(out, window, self._base.shape)
        return result.with_array(out)

    def _find_organ(self) -> tuple[Region, np.ndarray] | None:
        """Return the bounding region of the labels, and the organ's mask in it; None if they are empty."""
        if self._organ is None and self._base.array.any():
            region = find_bounding_region(self._base.array)
            self._organ = region, self._base.array[region] != 0
        return self._organ

    def _solve(self, corrections: Corrections) -> tuple[_Surface, np.ndarray]:
        """Return the base's surface and its corrected signed distance. A preview asks for several slices of one."""
        solution = self._solution
        if solution is None or solution[0] != corrections:
            ends, spacing = corrections.ends, self._base.spacing
            anchors = [
                anchor
                for anchor in corrections.anchors
                if anchor.anchor_type != AnchorType.OVERRIDDEN and ends.contains(np.rint(anchor.position[ends.axis]))
            ]
            indices = np.reshape([anchor.position for anchor in anchors], (-1, 3))
            noise = np.array([_PIN_NOISE * (anchor.anchor_type == AnchorType.PIN) for anchor in anchors])
            surface = self._get_surface(indices, ends)
            distance = _deform(surface.distance, indices * spacing, noise)
            distance, tips = _extend_to_ends(distance, ends, float(spacing[ends.axis]))
            if len(tips) and anchors:
                # The extension may have moved the surface off an anchor near that end.
                distance = _deform(distance, np.vstack([tips, indices * spacing]), np.r_[np.zeros(len(tips)), noise])
            solution = self._solution = corrections, surface, distance.array
        return solution[1:]

    def _get_surface(self, anchor_indices: np.ndarray, ends: Ends) -> _Surface:
        """Return the base's surface on a grid that also contains the anchors and the ends."""
        assert self._organ
        base, (organ_region, mask) = self._base, self._organ
        is_spatial = np.array(base.shape) > 1
        size_mm = np.count_nonzero(mask) * base.spacing[is_spatial].prod()
        radius_mm = np.sqrt(size_mm / np.pi) if base.is_2d else np.cbrt(size_mm * 3 / (4 * np.pi))
        voxel_mm = radius_mm / _VOXELS_PER_RADIUS
        step = np.ceil(_MARGIN_VOXELS * max(voxel_mm, get_finest_spacing(base)) / base.spacing)

        bounds = np.transpose([(part.start, part.stop) for part in organ_region]).astype(float)
        targets = np.vstack([anchor_indices, bounds.mean(axis=0), bounds.mean(axis=0)])
        for target, end in zip(targets[-2:], (ends.first, ends.last), strict=True):
            target[ends.axis] = target[ends.axis] if end is None else end
        overhang = np.maximum([bounds[0] - targets.min(axis=0), targets.max(axis=0) - bounds[1]], 0)
        low, high = (bounds + [[-1], [1]] * step * np.ceil(overhang / step + 0.5)).clip(0, base.shape).astype(int)
        region = tuple(slice(int(start), int(stop)) for start, stop in zip(low, high, strict=True))
        if self._surface and self._surface.region == region:
            return self._surface

        grid = make_coarse_grid(Image(base.array, np.diag([*base.spacing, 1])).cropped(region), voxel_mm)
        matrices = [
            build_averaging_matrix(size, outer.stop - outer.start)[
                :, inner.start - outer.start : inner.stop - outer.start
            ]
            for size, outer, inner in zip(grid.shape, region, organ_region, strict=True)
        ]
        sigma_mm, labels = get_finest_spacing(grid), base.array[organ_region]
        distance = compute_signed_distance(grid.with_array(apply_separable_filter(mask, matrices).clip(0, 1)), sigma_mm)
        values, class_scores = labels.max(keepdims=True).ravel(), None
        if np.count_nonzero(labels == values[0]) < np.count_nonzero(mask):
            values = np.unique(labels[mask])
            coverages = np.array([apply_separable_filter(labels == value, matrices) for value in values])
            class_scores = compute_log_blur(coverages, 1.5 * sigma_mm / grid.spacing)
        self._surface = _Surface(region, distance, values, class_scores)
        return self._surface

    def _write_surface(self, out: np.ndarray, window: Region, surface: _Surface, distance: np.ndarray) -> None:
        """Relabel the voxels of `out`, which is `window` of the base, that the surface has moved across."""
        grid, voxel_mm = surface.distance, get_finest_spacing(surface.distance)
        change = distance - grid.array
        is_affected = (np.abs(change) > _MIN_CHANGE_VOXELS * voxel_mm) & (
            np.abs(distance) < np.abs(change) + 2 * voxel_mm
        )
        if not is_affected.any():
            return
        block = find_bounding_region(is_affected, 1)
        affected = grid.cropped(block)
        low, high = np.rint(affected.corners[[0, -1]] / self._base.spacing + 0.5).astype(int)
        in_region, in_window = intersect_regions(tuple(map(slice, low, high)), window, self._base.shape)
        target = out[in_window]
        if not target.size:
            return
        matrices = [
            build_interpolation_matrix(((np.r_[part] + start) * step - offset) / spacing, size)
            for part, start, step, offset, spacing, size in zip(
                in_region,
                low,
                self._base.spacing,
                affected.affine[:3, 3],
                affected.spacing,
                affected.shape,
                strict=True,
            )
        ]
        is_inside = apply_separable_filter(distance[block], matrices) > 0
        shift = apply_separable_filter(change[block] / np.float32(_MIN_CHANGE_VOXELS * voxel_mm), matrices)
        target[(shift < -1) & ~is_inside] = 0
        is_added = (shift > 1) & is_inside & (target == 0)
        if surface.class_scores is None:
            target[is_added] = surface.values[0]
        else:
            scores = [apply_separable_filter(each[block], matrices)[is_added] for each in surface.class_scores]
            target[is_added] = surface.values[np.argmax(scores, axis=0)]


def _deform(distance: Image, points: np.ndarray, noise: np.ndarray) -> Image:
    return (
        distance.with_array(distance.array + compute_point_offsets(distance, points, LOCAL_KERNEL, noise))
        if len(points)
        else distance
    )


def _extend_to_ends(distance: Image, ends: Ends, slice_mm: float) -> tuple[Image, np.ndarray]:
    """Stretch each tip that falls short of its end. Return the result, and the (n, 3) positions of the moved tips.

    Only a length of about the shortfall itself is stretched, so the rest of the organ is unchanged.
    """
    axis, tips = ends.axis, []
    size, voxel_mm = distance.shape[axis], get_finest_spacing(distance)
    for sign, end in ((-1, ends.first), (1, ends.last)):
        if end is None:
            continue
        slices = np.moveaxis(distance.array, axis, 0)[::sign]
        positions = sign * (distance.affine[axis, 3] + distance.spacing[axis] * np.arange(size))[::sign]
        depths = slices.max(axis=(1, 2))
        if depths.max() <= 0 or np.interp(sign * end * slice_mm, positions, depths) > voxel_mm / 4:
            continue
        last = int(np.flatnonzero(depths > 0)[-1])
        tip = float(np.interp(0, -depths[last : last + 2], positions[last : last + 2]))
        target = sign * end * slice_mm + max(slice_mm, 1.5 * voxel_mm) / 2
        shortfall = max(target - tip, 0)
        fraction = (1 + (positions - target) / (2 * shortfall + 2 * voxel_mm)).clip(0, 1)
        sources = positions - shortfall * fraction**2 * (3 - 2 * fraction)
        matrix = build_interpolation_matrix((sources - positions[0]) / distance.spacing[axis], size)[::sign, ::sign]
        distance = distance.with_array(
            apply_separable_filter(distance.array, [matrix if n == axis else None for n in range(3)])
        )
        index = np.insert(np.unravel_index(slices[last].argmax(), slices[last].shape), axis, 0)
        point = distance.to_ras(index)
        point[axis] = sign * target
        # At the edge of the scan the tip lies beyond the grid, where no constraint can hold it.
        if abs(interpolate(distance.array, distance.to_index(point)[:, None])[0]) < voxel_mm / 2:
            tips.append(point)
    return distance, np.reshape(tips, (-1, 3))

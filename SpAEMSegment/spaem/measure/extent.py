"""The extent of a mask along an organ's axes, and its truncation by the edges of the image."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.image import Image, Region

# An ellipsoid that is cut where its cross-section is a fifth of the largest has lost 0.8% of its volume.
_MAX_EDGE_SECTION_RATIO = 0.2
MAX_END_SECTION_RATIO = 0.7
"""The same limit at the apex and base, where readers' last outline has up to this fraction of the largest area."""
_SIDE_NAMES = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))


def get_organ_axes(image: Image, axes: ArrayLike | None) -> np.ndarray:
    """Return (3, 3) unit columns in RAS: apex to base, anterior to posterior, and right to left.

    They are the normalized `axes` or, if that is None, the canonical axes of `image`.
    """
    columns = image.to_canonical().affine[:3, :3] if axes is None else np.asarray(axes, float)
    return columns / np.linalg.norm(columns, axis=0)


def to_memory_order(image: Image) -> Image:
    """Return a view of `image` with positive, decreasing strides, which NumPy traverses many times faster."""
    order = np.argsort(-np.abs(image.array.strides), kind="stable")
    transposed = replace(image, array=image.array.transpose(order), affine=image.affine[:, [*order, 3]])
    return transposed.cropped(tuple(slice(None, None, -1 if stride < 0 else 1) for stride in transposed.array.strides))


def compute_extent_along_axes(mask: Image, axes: np.ndarray) -> np.ndarray:
    """Return (2, 3): the minimum and maximum coordinate in mm of a non-empty Boolean `mask` along each of `axes`.

    The extent includes the outer half of the extreme voxels.
    """
    array = mask.array
    # In any direction, the extreme voxel is the first or the last of its row.
    first_columns = array.argmax(axis=2)
    slices, rows = np.nonzero((first_columns > 0) | array[:, :, 0])
    last_columns = array.shape[2] - 1 - np.ascontiguousarray(array[:, :, ::-1]).argmax(axis=2)
    indices = np.hstack([[slices, rows, columns[slices, rows]] for columns in (first_columns, last_columns)])
    steps = axes.T @ mask.affine[:3, :3]
    coordinates = steps @ indices + (axes.T @ mask.affine[:3, 3])[:, None]
    half_voxel = np.linalg.norm(steps, axis=1) / 2
    return np.array([coordinates.min(axis=1) - half_voxel, coordinates.max(axis=1) + half_voxel])


def compute_cap_fraction(section_ratio: float) -> float:
    """Return the fraction of an ellipsoid's volume beyond a cut whose area is `section_ratio` times the largest."""
    cap_height = 1 - np.sqrt(max(1 - section_ratio, 0))
    return float(cap_height**2 * (3 - cap_height) / 4)


def find_truncated_sides(
    mask: np.ndarray, region: Region, grid: Image, apex_to_base: np.ndarray | None = None
) -> list[str]:
    """Return the sorted anatomical names of the edges of `grid` that truncate `mask`, which covers `region` of it.

    A mask that tapers to its end in the outermost voxels is not truncated. `apex_to_base` is a (3,) unit vector in
    RAS, along which `MAX_END_SECTION_RATIO` applies.
    """
    sides = []
    for axis, (axis_slice, size) in enumerate(zip(region, grid.shape, strict=True)):
        if size == 1 or (axis_slice.start > 0 and axis_slice.stop < size):
            continue
        areas = np.count_nonzero(mask, axis=tuple({0, 1, 2} - {axis})).astype(float)
        max_ratio = _MAX_EDGE_SECTION_RATIO
        if grid.is_2d:
            areas **= 2  # A chord is taken as the diameter of a cross-section.
        elif apex_to_base is not None and abs(apex_to_base @ grid.directions[:, axis]) > np.sqrt(0.5):
            max_ratio = MAX_END_SECTION_RATIO
        for touches_edge, sign in ((axis_slice.start == 0, -1), (axis_slice.stop == size, 1)):
            areas_from_edge = areas[::-sign]
            # The image ends half a step beyond its last slice, so the area is extrapolated to there.
            edge_area = areas_from_edge[0] - max(areas_from_edge[:2][-1] - areas_from_edge[0], 0) / 2
            if touches_edge and edge_area > max_ratio * areas.max():
                outward = sign * grid.affine[:3, axis]
                ras_axis = int(np.abs(outward).argmax())
                sides.append(_SIDE_NAMES[ras_axis][int(outward[ras_axis] > 0)])
    return sorted(sides)

"""Manual edits of a labelmap: picking its boundary, and warping it by a drag."""

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.image import Image

_MIN_DRAG_RADIUS_MM = 10.0
_RADIUS_PER_DISPLACEMENT = 2.5  # Above π/2, the steepest slope of the falloff, the warp cannot fold.


def get_drag_radius(start: ArrayLike, end: ArrayLike) -> float:
    """Return the distance from `end`, in millimetres, within which `drag_labels` moves voxels."""
    return max(_MIN_DRAG_RADIUS_MM, _RADIUS_PER_DISPLACEMENT * float(np.linalg.norm(np.subtract(end, start))))


def drag_labels(labels: Image, start: ArrayLike, end: ArrayLike) -> Image:
    """Return the labels warped so that the RAS point `start` moves to `end`, with a falloff around it."""
    radius = get_drag_radius(start, end)
    centre, shift = labels.to_index(end), np.linalg.solve(labels.affine[:3, :3], np.subtract(end, start))
    # The displayed slice follows the mouse exactly, wherever in its thickness the view lies.
    centre = np.where(np.abs(shift) < 1e-6, np.rint(centre), centre)
    low = np.clip(np.floor(centre - radius / labels.spacing), 0, labels.shape).astype(int)
    high = np.clip(np.ceil(centre + radius / labels.spacing) + 1, 0, labels.shape).astype(int)
    indices = np.ix_(*(np.arange(first, last, dtype=np.int32) for first, last in zip(low, high, strict=True)))
    k, j, i = (((indices[n] - centre[n]) * labels.spacing[n] / radius).astype(np.float32) for n in range(3))
    weight = (1 + np.cos(np.float32(np.pi) * np.sqrt(np.minimum(k * k + j * j + i * i, 1)))) / 2
    sources = [
        np.clip(index - np.rint(weight * np.float32(step)).astype(np.int32), 0, size - 1) if abs(step) >= 0.5 else index
        for index, step, size in zip(indices, shift, labels.shape, strict=True)
    ]
    region, array = tuple(map(slice, low, high)), labels.array.copy()
    array[region] = labels.array[tuple(sources)]
    # Rounding each axis separately can leave isolated pixels, which take the value of their four neighbours.
    slice_axis = max(range(3), key=lambda axis: (labels.shape[axis] == 1, labels.spacing[axis]))
    after, before = (np.moveaxis(each[region], slice_axis, 0) for each in (array, labels.array))
    above, *others = after[:, :-2, 1:-1], after[:, 2:, 1:-1], after[:, 1:-1, :-2], after[:, 1:-1, 2:]
    is_isolated = np.all([above == other for other in others], axis=0) & (after != before)[:, 1:-1, 1:-1]
    after[:, 1:-1, 1:-1][is_isolated] = above[is_isolated]
    return labels.with_array(array)


def is_near_edge(labels: Image, point: ArrayLike, directions: np.ndarray, distance: float) -> bool:
    """Return whether a boundary is within `distance` mm of the RAS `point`, in the plane of (3, 2) `directions`."""
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) @ directions.T * distance
    indices = np.rint(labels.to_index(np.asarray(point) + np.concatenate([ring, ring / 2]))).astype(int)
    is_inside = ((indices >= 0) & (indices < labels.shape)).all(axis=1)
    return len(np.unique(labels.array[tuple(indices[is_inside].T)])) > 1

"""Local coordinates: millimetres from a grid's centre along its own axes, rotated so that the probe lies below."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.bounding_box import BoundingBox
from spaem.core.image import Image

SIDES = {
    "posterior": (1, 1), "anterior": (1, -1), "left": (2, 1), "right": (2, -1), "superior": (0, 1), "inferior": (0, -1)
}  # fmt: skip
"""For each side of a canonical scan, its array axis and which end of it."""
_MIN_COMPONENT_FRACTION = 0.005  # Of the largest component: a smaller one is a stray mark.


@dataclass(frozen=True, eq=False)
class Orientation:
    """`grid` is a view of `source` whose affine gives local coordinates.

    The columns of `axes` are the local axes in RAS: along the gland, towards the probe, and across.
    `to_local` takes RAS to local coordinates.
    """

    source: Image
    grid: Image
    axes: np.ndarray
    to_local: np.ndarray

    @property
    def rotation_from_header(self) -> np.ndarray:
        """The (3, 3) rotation from the local axes that the header implies to these."""
        return np.rint(np.linalg.solve(self.axes, compute_orientation(self.source).axes))

    @property
    def probe_side(self) -> str:
        cosines = self.axes[:, 1] @ self.source.to_canonical().directions
        return max(SIDES, key=lambda side: cosines[SIDES[side][0]] * SIDES[side][1])

    def reorient_to_local(self, image: Image) -> Image:
        """Return `image`, which has the source's axes but another grid, in local coordinates and their axis order."""
        view = self.image_to_local(image.to_canonical(self.axes))
        return replace(view, affine=view.affine.round(9))

    def points_to_local(self, ras: ArrayLike) -> np.ndarray:
        return np.asarray(ras) @ self.to_local[:3, :3].T + self.to_local[:3, 3]

    def image_to_local(self, image: Image) -> Image:
        return replace(image, affine=self.to_local @ image.affine)

    def image_to_ras(self, image: Image) -> Image:
        return replace(image, affine=np.linalg.solve(self.to_local, image.affine))


def compute_orientation(image: Image, probe: str | None = None, scale: ArrayLike = 1) -> Orientation:
    """Return the local frame. Without `probe` the header decides. `scale` multiplies the spacing."""
    header = image.to_canonical()
    probe_axis, end = SIDES[probe or "posterior"]
    order = [0, 1, 2]
    if probe_axis != 1:
        # This header does not give true directions, so the sweep runs along the coarser of the other axes.
        sweep_axis, lateral_axis = sorted({0, 1, 2} - {probe_axis}, key=lambda axis: -round(header.spacing[axis], 3))
        order = [sweep_axis, probe_axis, lateral_axis]
    order.sort(key=lambda axis: header.shape[axis] > 1)
    if header.shape[probe_axis] > 1:
        order.insert(1, order.pop(order.index(probe_axis)))
    axes = (header.directions * np.where(np.arange(3) == probe_axis, end, 1))[:, order]
    view = image.to_canonical(axes)
    grid = centre_on_origin(view, (header.spacing * scale * header.shape)[order])
    return Orientation(image, grid, axes, grid.affine @ np.linalg.inv(view.affine))


def centre_on_origin(image: Image, size: np.ndarray) -> Image:
    """Return the voxels as a block of `size` millimetres around the origin."""
    spacing = size / image.shape
    affine = np.diag([*spacing, 1])
    affine[:3, 3] = (spacing - size) / 2
    return replace(image, affine=affine)


def compute_mask_bounding_box(mask: Image) -> BoundingBox:
    """Return the box around the non-zero voxels of `mask`, in local coordinates, ignoring stray marks."""
    filled = mask.array != 0
    region = tuple(
        _find_occupied_range(np.count_nonzero(filled, axis=other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))
    )
    return BoundingBox.from_corners(*mask.cropped(region).corners[[0, -1]])


def _find_occupied_range(counts: np.ndarray) -> slice:
    """Return the range of the runs of non-empty planes, ignoring runs that hold very few voxels."""
    runs = np.cumsum(counts == 0)
    sizes = np.bincount(runs, counts)
    planes = np.flatnonzero((counts > 0) & (sizes[runs] > _MIN_COMPONENT_FRACTION * sizes.max()))
    return slice(int(planes[0]), int(planes[-1]) + 1)

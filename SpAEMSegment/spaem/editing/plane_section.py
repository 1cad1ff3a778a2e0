"""The voxels that a plane passes through, as a 2D array."""

from dataclasses import dataclass

import numpy as np

from spaem.core.image import Image, Region


@dataclass(frozen=True, eq=False)
class PlaneSection:
    """The section's rows and columns are the grid's two axes other than `axis`, which is nearest to the normal.

    `region` contains the voxels. `to_index` and `to_ras` map (row, column, 1) to a homogeneous point on the plane.
    """

    axis: int
    region: Region
    to_index: np.ndarray
    to_ras: np.ndarray

    @classmethod
    def from_plane(cls, grid: Image, normal: np.ndarray, point: np.ndarray) -> "PlaneSection":
        slopes = normal @ grid.affine[:3, :3]
        axis = int(np.abs(slopes).argmax())
        to_index = np.delete(np.eye(4), axis, axis=1)
        to_index[axis] = np.append(-np.delete(slopes, axis), normal @ (point - grid.affine[:3, 3])) / slopes[axis]
        rows, columns = np.delete(grid.shape, axis) - 1
        depths = np.floor(to_index[axis] @ [[0, 0, rows, rows], [0, columns, 0, columns], [1] * 4] + 0.5)
        first, last = np.clip([depths.min(), depths.max()], 0, grid.shape[axis] - 1).astype(int).tolist()
        region = tuple(slice(first, last + 1) if n == axis else slice(0, size) for n, size in enumerate(grid.shape))
        return cls(axis, region, to_index, grid.affine @ to_index)

    def extract_pixels(self, block: np.ndarray) -> np.ndarray:
        """Return the section of `block`, the voxels of `region`. It is zero where the plane leaves the grid."""
        block = np.moveaxis(block, self.axis, 0)
        row_slope, column_slope, offset = self.to_index[self.axis]
        offset += 0.5 - self.region[self.axis].start
        ends = offset + np.add.outer([0, row_slope * (block.shape[1] - 1)], [0, column_slope * (block.shape[2] - 1)])
        if ends.min() >= 0 and ends.max() < 1:
            return np.ascontiguousarray(block[0])
        depths = np.floor(
            np.add.outer(offset + row_slope * np.arange(block.shape[1]), column_slope * np.arange(block.shape[2]))
        )
        clipped = depths.clip(0, len(block) - 1)
        return np.take_along_axis(block, clipped.astype(np.intp)[None], 0)[0] * (clipped == depths)


def find_boundary_edges(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pixel edges on a 2D mask's boundary: (n, 2) starts, stops, and unit vectors into the mask."""
    padded, starts, stops, inwards = np.pad(mask, 1), [], [], []
    for step, before, after in (
        ((1, 0), padded[:-1, 1:-1], padded[1:, 1:-1]),
        ((0, 1), padded[1:-1, :-1], padded[1:-1, 1:]),
    ):
        indices = np.unravel_index(np.flatnonzero(before != after), after.shape)
        starts.append(np.column_stack(indices) - 0.5)
        stops.append(starts[-1] + step[::-1])
        inwards.append(np.outer(np.where(after[indices], 1, -1), step))
    return np.concatenate(starts), np.concatenate(stops), np.concatenate(inwards)

"""The forward pass of a residual U-Net in NumPy. Every shipped network is built on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spaem.core.execution import ProgressCallback, ignore_progress, parallel_map, split_range

PATCH_SIZE = 4
MATRIX_ROW_COUNT = 2048
"""The number of rows in each matrix product, chosen so that the operands stay in the processor's cache."""

type Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Architecture:
    """The layer sizes of a U-Net whose positions are cells of 2×2×2 voxels.

    Each level merges 2×2×2 cells of the previous one, and has `widths[level]` channels and `depths[level]` encoder
    convolutions. The first `in_plane_levels` levels merge 1×2×2 instead, which suits thick slices. With `is_2d`, the
    network treats each slice as a separate image.
    """

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    is_2d: bool = False
    input_channels: int = 1
    in_plane_levels: int = 0

    def get_cell_shape(self, level: int) -> Shape:
        """Return how many positions of the previous level (voxels, for level 0) form one cell of `level`."""
        return 1 if self.is_2d or level < self.in_plane_levels else 2, 2, 2

    @property
    def cell(self) -> Shape:
        """The size of a cell of level 0, in voxels."""
        return self.get_cell_shape(0)

    @property
    def padding(self) -> Shape:
        """The number of voxels by which the input exceeds the output on each side."""
        return int(not self.is_2d), 1, 1

    @property
    def patch(self) -> Shape:
        """The size of the input window of one cell, in voxels."""
        return self.cell[0] + 2 * self.padding[0], PATCH_SIZE, PATCH_SIZE

    @property
    def stride(self) -> np.ndarray:
        """(3,): each output dimension must be a multiple of this number of voxels."""
        return np.prod([self.get_cell_shape(level) for level in range(len(self.widths))], axis=0)


class UNet:
    """A network with stored `arrays`. Each weight has shape (outputs, inputs), with a kernel's channels last."""

    def __init__(self, architecture: Architecture, arrays: Mapping[str, np.ndarray]) -> None:
        self.architecture = architecture
        self._arrays = {name: np.ascontiguousarray(array.T, np.float32) for name, array in arrays.items()}

    def predict_logits(self, image: np.ndarray) -> np.ndarray:
        """Return the (classes, k, j, i) logits of a padded input, for a network with a per-voxel `logits` layer."""
        outputs = self.apply_linear("logits", relu(self.compute_features(self.extract_patches(image))))
        cell = self.architecture.cell
        class_count = outputs.shape[-1] // math.prod(cell)
        logits = np.empty((class_count, *np.multiply(outputs.shape[:3], cell)), np.float32)
        cells = self.view_cells(np.moveaxis(logits, 0, -1))
        cells[...] = outputs.reshape(cells.shape)
        return logits

    def extract_patches(self, image: np.ndarray) -> np.ndarray:
        """Return the (k, j, i, values) window of each cell of a padded input of shape ([channels,] k, j, i)."""
        channels = image.reshape(-1, *image.shape[-3:])
        windows = sliding_window_view(channels, self.architecture.patch, axis=(1, 2, 3))
        cells = np.moveaxis(windows[:, :: self.architecture.cell[0], ::2, ::2], 0, -1)
        return cells.reshape(*cells.shape[:3], -1)

    def compute_features(self, patches: np.ndarray, progress: ProgressCallback = ignore_progress) -> np.ndarray:
        """Return the (k, j, i, channels) decoder output of each cell."""
        features, skips, level_count = self.apply_linear("stem", patches), [], len(self.architecture.depths)
        for level, depth in enumerate(self.architecture.depths):
            progress(level / (2 * level_count), "Finding the anatomy")
            if level:
                skips.append(features)
                cells = self.view_cells(features, level)
                features = self.apply_linear(f"down{level - 1}", cells.reshape(*cells.shape[:3], -1))
            for index in range(depth):
                self._add_convolution(f"encoder{level}_{index}", features)
            if not depth:
                relu(features)
        for level in reversed(range(len(skips))):
            progress(1 - (level + 1) / (2 * level_count), "Finding the anatomy")
            cells = self.view_cells(skips[level], level + 1)
            cells += self.apply_linear(f"up{level}", relu(features)).reshape(cells.shape)
            features = skips[level]
            self._add_convolution(f"decoder{level}", features)
        return features

    def apply_linear(self, name: str, values: np.ndarray) -> np.ndarray:
        """Apply the affine layer `name` along the last axis of `values`."""
        result = values.reshape(-1, values.shape[-1]) @ self._arrays[f"{name}.weight"]
        result += self._arrays[f"{name}.bias"]
        return result.reshape(*values.shape[:-1], -1)

    def view_cells(self, array: np.ndarray, level: int = 0) -> np.ndarray:
        """Return a view of a (2k, 2j, 2i, channels) array as (k, j, i, 2, 2, 2, channels), for the cells of `level`."""
        (slice_count, row_count, column_count, _), depth = array.shape, self.architecture.get_cell_shape(level)[0]
        cells = array.reshape(slice_count // depth, depth, row_count // 2, 2, column_count // 2, 2, -1)
        return cells.transpose(0, 2, 4, 1, 3, 5, 6)

    def _add_convolution(self, name: str, features: np.ndarray) -> None:
        """Add a 3×3×3 convolution of the rectified (k, j, i, channels) `features` to `features`, in place.

        One matrix product applies the kernel's three planes to each 3×3 window. The results are summed one slice apart.
        """
        slice_count, row_count, column_count, width = features.shape
        planes = self._arrays[f"{name}.weight"].reshape(-1, 9 * width, width).transpose(1, 0, 2).reshape(9 * width, -1)
        padded = np.zeros((slice_count, row_count + 2, column_count + 2, width), np.float32)
        np.maximum(features, 0, out=padded[:, 1:-1, 1:-1])
        windows = sliding_window_view(padded, (3, 3), axis=(1, 2)).transpose(0, 1, 2, 4, 5, 3)
        plane_count = planes.shape[1] // width

        def convolve_rows(rows: slice) -> None:
            products = windows[:, rows].reshape(-1, 9 * width) @ planes
            products = products.reshape(slice_count, -1, column_count, plane_count, width)
            total = products[..., plane_count // 2, :] + self._arrays[f"{name}.bias"]
            if plane_count > 1:
                total[1:] += products[:-1, ..., 0, :]
                total[:-1] += products[1:, ..., 2, :]
            features[:, rows] += total

        parallel_map(convolve_rows, split_range(row_count, max(MATRIX_ROW_COUNT // (slice_count * column_count), 1)))


def relu(values: np.ndarray) -> np.ndarray:
    """Set the negative elements of `values` to zero in place, and return it."""
    return np.maximum(values, 0, out=values)

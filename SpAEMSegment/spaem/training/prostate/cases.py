"""Labelled scans as one tensor on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from spaem.core.image import Image
from spaem.training.loop import DEVICE
from spaem.training.sampler import to_tensor


@dataclass(frozen=True)
class LabelledScan:
    """An image and its labels on one grid."""

    image: Image
    labels: np.ndarray


def read_labelled_scans(directory: Path) -> list[LabelledScan]:
    """Read each file in `directory`/images with the file of the same name in `directory`/labels, in name order."""
    from spaem.files import read_image

    paths = sorted((directory / "images").iterdir())
    return [LabelledScan(read_image(path), read_image(directory / "labels" / path.name).array) for path in paths]


class VolumeSet:
    """Holds the (channels, k, j, i) arrays of all cases in one stack, with a slice of zeros around each.

    Every case must have the same number of rows and columns.
    """

    def __init__(self, volumes: Sequence[np.ndarray], spacings_mm: Sequence[np.ndarray]) -> None:
        padded = [np.pad(volume, ((0, 0), (1, 1), (0, 0), (0, 0))) for volume in volumes]
        self._stack = torch.from_numpy(np.concatenate(padded, axis=1)).to(DEVICE).float()[None]
        self.frame_shape: tuple[int, ...] = volumes[0].shape[2:]
        self.spacings_mm = to_tensor(spacings_mm)
        """(cases, 3)."""
        self.slice_counts = to_tensor([volume.shape[1] for volume in volumes])
        self._first_slices = (self.slice_counts + 2).cumsum(0) - self.slice_counts - 1

    def draw_case_indices(self, batch_size: int) -> torch.Tensor:
        return torch.randint(len(self.slice_counts), (batch_size,), device=DEVICE)

    def sample_voxels(
        self, case_indices: torch.Tensor, voxel_indices: Sequence[torch.Tensor], channel_count: int | None = None
    ) -> torch.Tensor:
        """Return (batch, channels, k, j, i) values, interpolated at three fields of fractional `voxel_indices`."""
        first_slice, slice_count = select_rows(torch.stack([self._first_slices, self.slice_counts], 1), case_indices)
        indices = first_slice + voxel_indices[0].clamp(min=-1).minimum(slice_count), *voxel_indices[1:]
        positions = [(2 * index + 1) / size - 1 for index, size in zip(indices, self._stack.shape[2:], strict=True)]
        grid = torch.stack(torch.broadcast_tensors(*positions[::-1]), -1)
        values = functional.grid_sample(self._stack[:, :channel_count], grid.flatten(0, 1)[None], align_corners=False)
        return values[0].unflatten(1, grid.shape[:2]).transpose(0, 1)


def select_rows(table: torch.Tensor, case_indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return each column of a (cases, columns) `table` at `case_indices`, with shape (batch, 1, 1, 1)."""
    return table[case_indices][:, :, None, None, None].unbind(1)

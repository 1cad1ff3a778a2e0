"""What the readers of DICOM segmentations and structure sets return."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spaem.core.image import Image
from spaem.files.read_errors import check_voxel_count


@dataclass(frozen=True)
class LazySegment:
    """One structure. `create_mask` computes its Boolean array on demand: a plan has dozens, and few are used."""

    name: str
    number: int
    create_mask: Callable[[], np.ndarray]


def create_grid(path: Path, shape: tuple[int, ...], ijk_to_ras: np.ndarray) -> Image:
    """Return an image of `shape` (k, j, i) that allocates no voxels. Raises `InputError` past the size limit."""
    check_voxel_count(path, map(int, shape))
    return Image.from_ijk(np.broadcast_to(False, shape), ijk_to_ras, str(path))

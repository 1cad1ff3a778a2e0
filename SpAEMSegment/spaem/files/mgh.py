"""Reader for FreeSurfer's `.mgh` and `.mgz`."""

import math
from pathlib import Path

import numpy as np

from spaem.core.calibration import NO_SPACING_MESSAGE
from spaem.core.errors import InputError
from spaem.core.image import CoordinateSystem
from spaem.files.geometry import Geometry, get_volume_shape, open_decompressed, read_raw_values
from spaem.files.read_errors import WRONG_FORMAT_MESSAGE, check_voxel_count

_HEADER_DTYPE = np.dtype(
    [
        ("version", ">i4"), ("sizes", ">i4", 4), ("type", ">i4"), ("dof", ">i4"), ("good_ras_flag", ">i2"),
        ("spacing", ">f4", 3), ("axes", ">f4", (3, 3)), ("centre", ">f4", 3),
    ]
)  # fmt: skip
_VOXEL_OFFSET = 284
_DTYPES = {0: ">u1", 1: ">i4", 3: ">f4", 4: ">i2", 10: ">u2"}
_DEFAULT_AXES = np.array([[-1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # FreeSurfer assumes coronal slices.


def read_geometry(path: Path) -> Geometry:
    header = _read_header(path)
    shape = get_volume_shape(path, header["sizes"].tolist())
    check_voxel_count(path, shape)
    has_geometry = header["good_ras_flag"] > 0
    ijk_to_ras = np.eye(4)
    ijk_to_ras[:3, :3] = header["axes"].T * header["spacing"] if has_geometry else _DEFAULT_AXES
    ijk_to_ras[:3, 3] = (header["centre"] if has_geometry else 0) - ijk_to_ras[:3, :3] @ shape[::-1] / 2
    if has_geometry:
        return Geometry(shape, ijk_to_ras)
    return Geometry(shape, ijk_to_ras, NO_SPACING_MESSAGE, coordinate_system=CoordinateSystem.UNKNOWN)


def read_volume(path: Path) -> tuple[np.ndarray, Geometry]:
    """Return the voxels as (k, j, i, 1), and their geometry."""
    geometry, dtype = read_geometry(path), np.dtype(_DTYPES[int(_read_header(path)["type"])])
    values = read_raw_values(path, _VOXEL_OFFSET, dtype, math.prod(geometry.shape))
    return values.reshape(*geometry.shape, 1), geometry


def _read_header(path: Path) -> np.ndarray:
    with open_decompressed(path) as file:
        header = np.frombuffer(file.read(_HEADER_DTYPE.itemsize), _HEADER_DTYPE)[0]
    # FreeSurfer 8 stores an intent code in the upper bytes of the version.
    if header["version"] & 0xFF != 1 or header["type"] not in _DTYPES:
        raise InputError(f"{path}: {WRONG_FORMAT_MESSAGE}")
    return header

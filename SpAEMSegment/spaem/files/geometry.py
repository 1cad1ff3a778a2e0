"""The geometry that every volume reader returns, and the raw reading that the binary formats share."""

import gzip
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from spaem.core.calibration import AlternativeSpacing, find_spacing_problem, lacks_only_step
from spaem.core.errors import InputError
from spaem.core.image import CoordinateSystem, Image, SpacingSource
from spaem.files.names import has_diffusion_name, has_template_name
from spaem.files.read_errors import CORRUPT_FILE_MESSAGE

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
UNCALIBRATED_NOTE = "SpAEM: spacing unknown"
"""Written into the header of a result whose scan was uncalibrated."""
UNCALIBRATED_SOURCE_MESSAGE = "it was made from an image of unknown spacing"
_BLOCK_BYTES = 2**22
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Geometry:
    """The content of a volume's header.

    `shape` is (k, j, i). `missing_spacing` says why `ijk_to_ras` holds placeholder values, or is empty.
    `alternatives` are other fields that state the spacing, `source` is the value for `Image.source`, and `fields`
    are the header's text fields.
    """

    shape: tuple[int, ...]
    ijk_to_ras: np.ndarray
    missing_spacing: str = ""
    source: object = None
    fields: dict[str, str] = field(default_factory=dict)
    alternatives: tuple[AlternativeSpacing, ...] = ()
    coordinate_system: CoordinateSystem = CoordinateSystem.PATIENT

    def create_image(self, array: np.ndarray, name: str) -> Image:
        """Return a (k, j, i) `array` on this grid, with its spacing sources and any spacing problem."""
        has_pixel_spacing = not self.missing_spacing or lacks_only_step(self.missing_spacing)
        pixel_source = SpacingSource.HEADER if has_pixel_spacing else SpacingSource.DEFAULT
        step_source = SpacingSource.DEFAULT if self.missing_spacing else SpacingSource.HEADER
        image = replace(
            Image.from_ijk(array, self.ijk_to_ras, name),
            uncalibrated=self.missing_spacing,
            spacing_sources=(step_source, pixel_source, pixel_source),
            source=self.source,
            series_type="diffusion MRI" if has_diffusion_name(Path(name)) else "",
            coordinate_system=CoordinateSystem.TEMPLATE if has_template_name(Path(name)) else self.coordinate_system,
        )
        return replace(image, uncalibrated=find_spacing_problem(image, alternatives=self.alternatives))


def get_volume_shape(path: Path, sizes: Sequence[int]) -> tuple[int, ...]:
    """Return the (k, j, i) shape of a file whose axis `sizes` start with i. Raises if it holds several volumes."""
    if min(sizes) < 1:
        raise InputError(f"{path}: {CORRUPT_FILE_MESSAGE}")
    if (volume_count := math.prod(sizes[3:])) > 1:
        raise InputError(f"{path}: holds a series of {volume_count} volumes; save the one to use as a separate file")
    return (*sizes, 1, 1)[2::-1]


def open_decompressed(path: Path) -> gzip.GzipFile | io.BufferedReader:
    """Open `path` for binary reading, through gzip if it is compressed."""
    with path.open("rb") as file:
        is_compressed = file.read(2) == _GZIP_MAGIC
    return gzip.open(path) if is_compressed else path.open("rb")


def read_raw_values(path: Path, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
    """Return `count` values of `dtype` from byte `offset` of a plain or gzipped file, in native byte order."""
    content = np.empty(count * dtype.itemsize, np.uint8)
    with open_decompressed(path) as file:
        file.seek(offset)
        blocks = np.split(content, range(_BLOCK_BYTES, content.size, _BLOCK_BYTES))
        bytes_read = sum(file.readinto(block.data) for block in blocks)
        while file.read(_BLOCK_BYTES):  # gzip verifies its checksum at the end of the stream.
            pass
    if bytes_read < content.size:
        raise InputError(f"{path}: {CORRUPT_FILE_MESSAGE}")
    return content.view(dtype).astype(dtype.newbyteorder("="), copy=False)

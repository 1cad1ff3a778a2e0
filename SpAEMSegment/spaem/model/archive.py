"""The prior's file: a versioned `.npz` of a JSON header and plain arrays, described in docs/prior-format.md."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from spaem import __version__
from spaem.core.errors import InputError
from spaem.core.image import MAX_VOXELS

FORMAT_VERSION = 4
_READ_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    IndexError,
    OSError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)

type Header = dict[str, Any]
type Arrays = dict[str, np.ndarray]


class UnsupportedVersionError(InputError):
    def __init__(self, name: str, unknown: str) -> None:
        super().__init__(f"{name}: made by a newer SpAEM ({unknown}); update SpAEM to open it")


def pack_archive(header: Header, arrays: Arrays) -> bytes:
    """Return the file's content. Equal inputs give equal bytes."""
    text = json.dumps({"format": FORMAT_VERSION, "software": __version__} | header)
    file = io.BytesIO()
    np.savez_compressed(file, header=np.array(text), **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def unpack_archive[Content](data: bytes, name: str, read: Callable[[Header, Arrays], Content]) -> Content:
    """Return the result of `read` on the file's header and arrays. Any error in either becomes an `InputError`."""
    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()) > 2 * MAX_VOXELS:
            raise ValueError
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            arrays = dict(file)
        header = json.loads(arrays.pop("header").item())
        if header["format"] <= FORMAT_VERSION:
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise ValueError
            return read(header, arrays)
    except UnsupportedVersionError:
        raise
    except (*_READ_ERRORS, MemoryError) as error:
        raise InputError(f"{name}: not a SpAEM prior, or a damaged one") from error
    raise UnsupportedVersionError(name, f"prior format {header['format']}")

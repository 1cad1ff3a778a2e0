"""Writing an image to an open file. ITK's writers can report success on a full disk, and cannot open every name."""

import gzip
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spaem.core.image import Image
from spaem.core.sampling import split_into_slabs
from spaem.files import nifti
from spaem.files.geometry import LPS_TO_RAS, UNCALIBRATED_NOTE
from spaem.files.itk import NOTES_FIELD
from spaem.files.names import get_image_suffix
from spaem.files.ownership import STAMP_FIELD, create_stamp

# The name of each dtype in NRRD and in MetaImage.
_TYPE_NAMES = {
    "u1": ("unsigned char", "UCHAR"), "i1": ("signed char", "CHAR"), "u2": ("unsigned short", "USHORT"),
    "i2": ("short", "SHORT"), "u4": ("unsigned int", "UINT"), "i4": ("int", "INT"),
    "u8": ("unsigned long long int", "ULONG_LONG"), "i8": ("long long int", "LONG_LONG"),
    "f4": ("float", "FLOAT"), "f8": ("double", "DOUBLE"),
}  # fmt: skip
_SAMPLE_STRIDE, _MAX_NONINTEGER_FRACTION = 61, 0.7


def encode_image(file: BinaryIO, path: Path, image: Image, nrrd_fields: Mapping[str, str], is_result: bool) -> None:
    """Write `image` to `file` in the format that `path` names. With `is_result`, stamp it as SpAEM's output."""
    array = image.array.view(np.uint8) if image.array.dtype == bool else image.array
    array = array.astype(np.dtype("<f4" if array.dtype == np.float16 else array.dtype).newbyteorder("<"), copy=False)
    image = image.with_array(array)
    notes = {NOTES_FIELD: UNCALIBRATED_NOTE} if image.uncalibrated else {}
    if is_result:
        notes[STAMP_FIELD] = create_stamp(array)
    match get_image_suffix(path):
        case ".nii":
            file.write(nifti.encode_header(path, image, "; ".join(notes.values())))
            file.writelines(_iterate_slabs(array))
        case ".nii.gz":
            _write_gzip(file, nifti.encode_header(path, image, "; ".join(notes.values())), array)
        case ".mha":
            content = zlib.compress(np.ascontiguousarray(array).data, _select_compression_level(array))
            file.writelines([_encode_metaimage_header(image, notes, len(content)), content])
        case _:
            file.write(_encode_nrrd_header(image, {**nrrd_fields, **notes}))
            _write_gzip(file, b"", array)


def _write_gzip(file: BinaryIO, header: bytes, array: np.ndarray) -> None:
    # Without a name and a time, equal results give equal bytes.
    with gzip.GzipFile("", "wb", _select_compression_level(array), file, mtime=0) as stream:
        stream.write(header)
        stream.writelines(_iterate_slabs(array))


def _iterate_slabs(array: np.ndarray) -> Iterable[bytes]:
    return (array[slab].tobytes() for slab in split_into_slabs(array.shape))


def _select_compression_level(array: np.ndarray) -> int:
    """Return 0 for mostly non-integer floats, which compress little and slowly; otherwise the fastest level."""
    if array.dtype.kind != "f":
        return 1
    sample = array.flat[::_SAMPLE_STRIDE]
    return 0 if np.mean(sample != np.rint(sample)) > _MAX_NONINTEGER_FRACTION else 1


def _format_numbers(values: Iterable[float], separator: str = " ") -> str:
    return separator.join(f"{value + 0:.17g}" for value in values)  # Adding zero removes the sign of -0.0.


def _encode_nrrd_header(image: Image, fields: Mapping[str, str]) -> bytes:
    *axes, origin = (f"({_format_numbers(column, ',')})" for column in (LPS_TO_RAS @ image.ijk_to_ras)[:3].T)
    escapes = {ord("\\"): "\\\\", ord("\n"): "\\n", ord("\r"): " "}
    lines = [
        "NRRD0004",
        f"type: {_TYPE_NAMES[image.array.dtype.str[1:]][0]}",
        "dimension: 3",
        "space: left-posterior-superior",
        f"sizes: {_format_numbers(image.shape[::-1])}",
        f"space directions: {' '.join(axes)}",
        "kinds: domain domain domain",
        "endian: little",
        "encoding: gzip",
        f"space origin: {origin}",
        *(f"{key}:={text.translate(escapes)}" for key, text in sorted(fields.items())),
    ]
    return "\n".join([*lines, "", ""]).encode(errors="replace")


def _encode_metaimage_header(image: Image, fields: Mapping[str, str], compressed_size: int) -> bytes:
    ijk_to_lps, spacing = LPS_TO_RAS @ image.ijk_to_ras, image.spacing[::-1]
    header = {
        "ObjectType": "Image",
        "NDims": 3,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "CompressedData": True,
        "CompressedDataSize": compressed_size,
        "TransformMatrix": _format_numbers((ijk_to_lps[:3, :3] / spacing).T.ravel()),
        "Offset": _format_numbers(ijk_to_lps[:3, 3]),
        "ElementSpacing": _format_numbers(spacing),
        **fields,
        "DimSize": _format_numbers(image.shape[::-1]),
        "ElementType": f"MET_{_TYPE_NAMES[image.array.dtype.str[1:]][1]}",
        "ElementDataFile": "LOCAL",
    }
    return "".join(f"{key} = {value}\n" for key, value in header.items()).encode()

"""Pixel data of DICOM files.

pydicom decodes it and applies palettes. Compressed grey and 8-bit colour pixels go to GDCM, which SimpleITK contains:
it is up to five times as fast, releases the GIL, and is the only decoder of lossless JPEG that Slicer bundles.
"""

import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from spaem.core.errors import InputError
from spaem.core.execution import parallel_map, split_range
from spaem.files import itk
from spaem.files.dicom.header import Header
from spaem.files.read_errors import CORRUPT_FILE_MESSAGE, translate_read_errors

if TYPE_CHECKING:
    from pydicom import Dataset

_IMPLICIT_VR = "1.2.840.10008.1.2"
_BIG_ENDIAN = "1.2.840.10008.1.2.2"
_DEFLATED_DATASET = "1.2.840.10008.1.2.1.99"
_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
_RLE = "1.2.840.10008.1.2.5"
_JPEG_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}" for number in (50, 51, 57, 70, 80, 81, 90, 91)}  # With -LS and 2000.
_BIT_PACKED_SYNTAXES = (None, _IMPLICIT_VR, f"{_IMPLICIT_VR}.1", _BIG_ENDIAN, _DEFLATED_DATASET, _DEFLATED_FRAMES)
_PIXEL_DATA_TAG = 0x7FE00010
_MULTI_FRAME_CAPTURE = "1.2.840.10008.5.1.4.1.1.7.3"
_PALETTE = "PALETTE COLOR"
_RESCALE_DEFAULTS = {"RescaleSlope": 1, "RescaleIntercept": 0}
_LAYOUT_KEYWORDS = (
    "Rows", "Columns", "SamplesPerPixel", "PlanarConfiguration", "PhotometricInterpretation", "BitsAllocated",
    "BitsStored", "PixelRepresentation",
)  # fmt: skip
_FILES_PER_TASK = 12


def read_frames(header: Header) -> np.ndarray:
    """Return (frame, row, column, component): grey or RGB, each frame rescaled by its own slope and intercept."""
    with translate_read_errors(header.path):
        if _is_read_by_gdcm(header):
            return _read_with_gdcm(header, header.path)
        return _convert_stored_values([header], read_stored_values(header))


def read_slices(headers: list[Header]) -> list[np.ndarray]:
    """Return (row, column, component) for each single-frame file, as `read_frames` does."""
    first = headers[0]
    keywords = (*_LAYOUT_KEYWORDS, *(_RESCALE_DEFAULTS if first.is_compressed else ()))
    layouts = {(header.transfer_syntax, *(str(header.get(keyword)) for keyword in keywords)) for header in headers}
    # A series is decoded in few calls if its files agree. After a failure, reading each file names the one at fault.
    if len(layouts) == 1 and first.get("PhotometricInterpretation") != _PALETTE:
        with suppress(InputError), translate_read_errors(first.path):
            if not first.is_compressed and first.get("BitsAllocated") > 1:
                return list(_convert_stored_values(headers, _decode_uncompressed(headers)))
            if all(_is_read_by_gdcm(header) and header.is_single_frame_class for header in headers):
                batches = [
                    [header.path for header in headers[part]] for part in split_range(len(headers), _FILES_PER_TASK)
                ]
                return [frame for batch in parallel_map(itk.read_dicom_slices, batches) for frame in batch]
    return [frames[0] for frames in (parallel_map if first.is_compressed else map)(read_frames, headers)]


def read_stored_values(header: Header) -> np.ndarray:
    """Return (frame, row, column, component) before any palette, inversion or rescaling. YBR is converted to RGB."""
    syntax = header.transfer_syntax
    if not header.is_compressed or syntax == _DEFLATED_DATASET:
        return _decode_uncompressed([header])
    if syntax not in (_RLE, _DEFLATED_FRAMES, *_JPEG_SYNTAXES):
        raise InputError(
            f"{header.path}: is DICOM compressed as {syntax.name}, which is not read; export it uncompressed or as JPEG"
        )
    if syntax == _DEFLATED_FRAMES:
        return _decode_with_pydicom(_create_pixel_dataset(header, _IMPLICIT_VR, b"".join(_inflate_frames(header))))
    dataset = _create_pixel_dataset(header, syntax, _read_pixel_data(header))
    if syntax == _RLE:
        dataset.BitsAllocated = max(dataset.BitsAllocated, 8)  # RLE stores a one-bit pixel as a byte.
    if syntax == _RLE or dataset.BitsStored < 8:
        return _decode_with_pydicom(dataset)
    # GDCM would apply a palette, or the first frame's slope to all frames, so it gets a file with the pixels alone.
    if dataset.SamplesPerPixel == 1:
        dataset.PhotometricInterpretation = "MONOCHROME2"
    dataset.add_new("SOPClassUID", "UI", _MULTI_FRAME_CAPTURE)
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.preamble = bytes(128)
    with tempfile.TemporaryDirectory() as directory:
        dataset.save_as(path := Path(directory, "pixels.dcm"))
        return _read_with_gdcm(header, path)


def create_frame_reader(header: Header) -> Callable[[int], np.ndarray]:
    """Return a function from a frame index of a segmentation to its (row, column) values.

    One-bit frames stay packed until they are requested, since a segmentation may have thousands.
    """
    pixel_count = header.frame_shape[0] * header.frame_shape[1]
    if header.get("BitsAllocated") != 1 or header.transfer_syntax not in _BIT_PACKED_SYNTAXES:
        values = read_stored_values(header)
        return lambda index: values[index, ..., 0]
    if header.transfer_syntax == _DEFLATED_FRAMES:  # Each frame starts on a byte boundary.
        content, stride = np.frombuffer(b"".join(_inflate_frames(header)), np.uint8), -(-pixel_count // 8) * 8
    else:
        content, stride = np.frombuffer(_read_pixel_data(header), np.uint8), pixel_count
    if 8 * len(content) < stride * header.frame_count:
        raise InputError(f"{header.path}: {CORRUPT_FILE_MESSAGE}")

    def read_frame(index: int) -> np.ndarray:
        start, bit_offset = divmod(index * stride, 8)
        bits = np.unpackbits(content[start : start + pixel_count // 8 + 2], bitorder="little")
        return bits[bit_offset : bit_offset + pixel_count].reshape(header.frame_shape)

    return read_frame


def _is_read_by_gdcm(header: Header) -> bool:
    """Return whether GDCM gives the final values from the file itself. It misreads wider colour and some palettes."""
    return (
        header.transfer_syntax in (_RLE, *_JPEG_SYNTAXES)
        and header.get("PhotometricInterpretation") not in (_PALETTE, "MONOCHROME1")
        and header.get("BitsAllocated") in ((8,) if header.get("SamplesPerPixel") == 3 else (8, 16))
        and (header.get("BitsStored") or 8) >= 8
        and not header.get("PerFrameFunctionalGroupsSequence")
    )


def _read_with_gdcm(header: Header, path: Path) -> np.ndarray:
    with itk.open_reader(path, "GDCM") as reader:
        values = itk.read_voxels(reader)
    if values.shape[:3] != (header.frame_count, *header.frame_shape):
        raise InputError(f"{header.path}: {CORRUPT_FILE_MESSAGE}")
    return values


def _read_pixel_data(header: Header) -> bytes:
    """Return the value of the Pixel Data element, in little-endian byte order."""
    from pydicom import dcmread
    from pydicom.filereader import read_dataset

    syntax = header.transfer_syntax or _IMPLICIT_VR
    with header.path.open("rb") as file:
        if syntax == _DEFLATED_DATASET:
            dataset: Dataset = dcmread(file, force=True)
        else:
            file.seek(header.pixel_data_offset)
            encoding = syntax == _IMPLICIT_VR, syntax != _BIG_ENDIAN
            dataset = read_dataset(file, *encoding, stop_when=lambda tag, _vr, _length: tag > _PIXEL_DATA_TAG)
    if "FloatPixelData" in dataset or "DoubleFloatPixelData" in dataset:
        raise InputError(f"{header.path}: is {header.description} with floating-point pixels, which is not read")
    element = dataset.get_item(_PIXEL_DATA_TAG)
    if not (element and element.value):
        raise InputError(f"{header.path}: {CORRUPT_FILE_MESSAGE}")
    if syntax == _BIG_ENDIAN and element.VR == "OW":
        return np.frombuffer(element.value, f"u{max(header.get('BitsAllocated') // 8, 2)}").byteswap().tobytes()
    return element.value


def _inflate_frames(header: Header) -> list[bytes]:
    """Return the frames of Deflated Image Frame Compression, which pydicom 3.0 does not decode."""
    from pydicom import encaps

    content = _read_pixel_data(header)
    # pydicom 3 yields the offset table as the first fragment.
    fragments = encaps.decode_data_sequence(content) if _is_pydicom_2() else [*encaps.generate_fragments(content)][1:]
    max_length = _count_frame_bytes(header)
    return [zlib.decompressobj(-zlib.MAX_WBITS).decompress(fragment, max_length) for fragment in fragments]


def _count_frame_bytes(header: Header) -> int:
    is_subsampled = header.get("PhotometricInterpretation") == "YBR_FULL_422"
    bits_per_pixel = header.get("BitsAllocated") * (2 if is_subsampled else header.get("SamplesPerPixel") or 1)
    return -(-header.frame_shape[0] * header.frame_shape[1] * bits_per_pixel // 8)


def _create_pixel_dataset(header: Header, syntax: str, pixel_data: bytes) -> "Dataset":
    """Return a dataset with only the pixel layout of `header`. Parsing the whole file again would double the time."""
    from pydicom.dataset import Dataset, FileMetaDataset

    dataset, bits = Dataset(), header.get("BitsAllocated")
    defaults = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "BitsStored": bits}
    for keyword in _LAYOUT_KEYWORDS:
        setattr(dataset, keyword, header.get(keyword) or defaults.get(keyword, 0))
    dataset.NumberOfFrames, dataset.HighBit = header.frame_count, dataset.BitsStored - 1
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.add_new("TransferSyntaxUID", "UI", syntax)
    dataset.add_new(_PIXEL_DATA_TAG, "OW" if syntax == _IMPLICIT_VR else "OB", pixel_data)
    dataset[_PIXEL_DATA_TAG].is_undefined_length = syntax != _IMPLICIT_VR
    if _is_pydicom_2():
        dataset.is_implicit_VR, dataset.is_little_endian = syntax == _IMPLICIT_VR, True
    return dataset


def _decode_uncompressed(headers: list[Header]) -> np.ndarray:
    """Decode the frames of files that have the same pixel layout, in one call."""
    first = headers[0]
    length = _count_frame_bytes(first) if len(headers) > 1 else None  # Each file's data is padded to an even length.
    dataset = _create_pixel_dataset(first, _IMPLICIT_VR, b"".join(_read_pixel_data(item)[:length] for item in headers))
    dataset.NumberOfFrames = first.frame_count * len(headers)
    return _decode_with_pydicom(dataset)


def _is_pydicom_2() -> bool:
    import pydicom

    return pydicom.__version__.startswith("2.")


def _decode_with_pydicom(dataset: "Dataset") -> np.ndarray:
    frame_count = int(dataset.NumberOfFrames)
    values = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)[:frame_count]
    if _is_pydicom_2():  # Slicer 5.10's. Later versions do both of these themselves.
        from pydicom.pixel_data_handlers.util import convert_color_space

        if dataset.PhotometricInterpretation.startswith("YBR_FULL"):
            return convert_color_space(values, "YBR_FULL", "RGB")
        if unused_bits := dataset.BitsAllocated - dataset.BitsStored:
            return values << unused_bits >> unused_bits
    return values


def _convert_stored_values(headers: list[Header], values: np.ndarray) -> np.ndarray:
    """Apply the palette, or else the inversion of MONOCHROME1 and each frame's rescaling."""
    first = headers[0]
    if first.get("PhotometricInterpretation") == _PALETTE:
        return _apply_palette(first, values[..., 0])
    if first.get("PhotometricInterpretation") == "MONOCHROME1":
        values = (
            ~values if values.dtype.kind == "i" else 2 ** (first.get("BitsStored") or 8 * values.itemsize) - 1 - values
        )
    frames = [(header, index) for header in headers for index in range(header.frame_count)]
    dtype = np.float32 if values.itemsize < 4 else np.float64
    slopes, intercepts = (
        np.array(
            [
                header.get_frame_value(index, "PixelValueTransformationSequence", keyword) or default
                for header, index in frames
            ],
            dtype,
        )[:, None, None, None]
        for keyword, default in _RESCALE_DEFAULTS.items()
    )
    if (slopes == 1).all() and not intercepts.any():
        return values
    scaled = values * slopes
    scaled += intercepts
    return scaled


def _apply_palette(header: Header, indices: np.ndarray) -> np.ndarray:
    """Return (frame, row, column, 3). pydicom expands the palette once, for every possible index."""
    import pydicom

    module = pydicom.pixel_data_handlers.util if _is_pydicom_2() else pydicom.pixels
    limits = np.iinfo(indices.dtype)
    palette = module.apply_color_lut(np.arange(limits.min, limits.max + 1), header.dataset)[:, :3]
    if indices.itemsize == 1 and palette.max() > 255:
        palette = palette >> 8
    palette = palette.astype(np.uint8) if indices.itemsize == 1 else palette
    return np.roll(palette, limits.min, axis=0)[indices]

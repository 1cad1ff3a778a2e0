"""One validated DICOM header, with uniform access to top-level attributes and functional groups."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spaem.core.errors import InputError
from spaem.files.read_errors import (
    CORRUPT_FILE_MESSAGE,
    check_voxel_count,
    suppress_pydicom_warnings,
    translate_read_errors,
)

if TYPE_CHECKING:
    from pydicom import FileDataset

OUTLINE_MODALITIES = {"SEG": "a DICOM segmentation", "RTSTRUCT": "an RT structure set"}
_NON_SCAN_MODALITIES = {*OUTLINE_MODALITIES, "RTDOSE"}
_UNDEFINED_LENGTH = 0xFFFFFFFF

type ValueCache = dict[tuple[int, bytes], Any]
"""Parsed values by tag and raw bytes. The slices of a series repeat most values, and pydicom parses them slowly."""


class Header:
    """The attributes of the file at `path`. `pixel_data_offset` is the byte offset of its Pixel Data element."""

    def __init__(self, path: Path, dataset: "FileDataset", pixel_data_offset: int, value_cache: ValueCache) -> None:
        self.path, self.pixel_data_offset, self._value_cache = path, pixel_data_offset, value_cache
        self.dataset: Any = dataset  # The type of each attribute depends on its keyword.
        self._elements = dict(zip(map(int, self.dataset.keys()), self.dataset.values(), strict=True))
        self.transfer_syntax = self.dataset.file_meta.get("TransferSyntaxUID")
        self.frame_count = int(self.get("NumberOfFrames") or 1)
        self.frame_shape = (int(self.get("Rows") or 0), int(self.get("Columns") or 0))

    def get(self, keyword: str) -> Any:
        """Return the value of a top-level attribute, or None."""
        tag = _get_tag(keyword)
        element = self._elements.get(tag)
        if element is None or not element.is_raw:
            return None if element is None else element.value
        key = tag, element.value or b""
        if key not in self._value_cache:
            with suppress_pydicom_warnings:
                self._value_cache[key] = self.dataset.get(keyword)
        return self._value_cache[key]

    def get_frame_value(self, frame_index: int, sequence_keyword: str, keyword: str) -> Any:
        """Return an attribute from the frame's functional groups, or the shared ones, or the top level."""
        per_frame_groups = self.get("PerFrameFunctionalGroupsSequence") or []
        groups = [per_frame_groups[frame_index]] if frame_index < len(per_frame_groups) else []
        for group in (*groups, *(self.get("SharedFunctionalGroupsSequence") or [])):
            with suppress_pydicom_warnings:
                for item in group.get(sequence_keyword) or []:
                    if (value := item.get(keyword)) is not None:
                        return value
        return self.get(keyword)

    @property
    def is_scan(self) -> bool:
        return all(self.frame_shape) and self.get("Modality") not in _NON_SCAN_MODALITIES

    @property
    def is_ultrasound(self) -> bool:
        return self.get("Modality") == "US" or "Ultrasound" in self._sop_class_name

    @property
    def is_secondary_capture(self) -> bool:
        return "Secondary Capture" in self._sop_class_name

    @property
    def is_single_frame_class(self) -> bool:
        """Whether its SOP class is a current one that stores one frame per file."""
        name = self._sop_class_name
        return name.endswith("Image Storage") and not any(word in name for word in ("Multi", "Enhanced", "Retired"))

    @property
    def description(self) -> str:
        """The type of object, as a noun phrase for messages."""
        name = self._sop_class_name.removesuffix(" Storage") or "unknown"
        return OUTLINE_MODALITIES.get(self.get("Modality")) or f"a DICOM object of the class {name!r}"

    @property
    def is_compressed(self) -> bool:
        """Whether the pixel data is encoded. An unknown transfer syntax is assumed to be."""
        syntax = self.transfer_syntax
        return bool(syntax) and (not syntax.is_transfer_syntax or syntax.is_compressed or syntax.is_deflated)

    @property
    def _sop_class_name(self) -> str:
        return getattr(self.get("SOPClassUID"), "name", "")


def read_header(path: Path, value_cache: ValueCache | None = None) -> Header:
    """Return the header of `path`. Raises `InputError` if the file is truncated or exceeds the size limit."""
    import pydicom

    with translate_read_errors(path), path.open("rb") as file:
        dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        header = Header(path, dataset, file.tell(), {} if value_cache is None else value_cache)
        bit_count, (rows, columns) = int(header.get("BitsAllocated") or 0), header.frame_shape
        # A one-bit segmentation has a frame per segment and slice, and they are never all unpacked at once.
        check_voxel_count(path, [header.frame_count // (8 if bit_count == 1 else 1), rows, columns])
        is_subsampled = header.get("PhotometricInterpretation") == "YBR_FULL_422"
        sample_count = 2 if is_subsampled else header.get("SamplesPerPixel") or 1
        pixel_bytes = 0 if header.is_compressed else header.frame_count * rows * columns * bit_count * sample_count // 8
        if path.stat().st_size - header.pixel_data_offset < pixel_bytes:
            raise InputError(f"{path}: {CORRUPT_FILE_MESSAGE}")
        # Reports and plans have no rows, but neither has an image that is truncated within its header.
        if not (bit_count and rows and columns) and (_has_image_class(dataset) or _is_last_element_truncated(dataset)):
            raise InputError(f"{path}: {CORRUPT_FILE_MESSAGE}")
    return header


def _is_last_element_truncated(dataset: "FileDataset") -> bool:
    element: Any = next(reversed(dataset.values()), None)  # type: ignore[call-overload, unused-ignore]
    return element is None or (element.is_raw and len(element.value or b"") < element.length < _UNDEFINED_LENGTH)


def _has_image_class(dataset: "FileDataset") -> bool:
    sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    return "Image Storage" in getattr(sop_class, "name", "Image Storage")


@cache
def _get_tag(keyword: str) -> int:
    from pydicom.datadict import keyword_dict

    return keyword_dict[keyword]

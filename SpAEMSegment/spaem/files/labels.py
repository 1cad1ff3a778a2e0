"""Reading labelmaps, Slicer segmentations and masks."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spaem.core.errors import InputError, SegmentChoiceError
from spaem.core.image import Image, get_label_values
from spaem.files import dicom
from spaem.files.images import convert_to_grey, read_components
from spaem.files.names import FORMATS, get_image_suffix, split_words
from spaem.files.read_errors import CORRUPT_FILE_MESSAGE, translate_read_errors
from spaem.files.styles import format_segment_id

_MAX_LABEL_VALUE = 65535
_MAX_ROUNDING_ERROR = 0.02  # NIfTI tools store labels as scaled integers, which leaves them slightly off.
_BRAIN_NAMES = ("brain", "brain mask", "whole brain")
_FIRST_SEGMENT_FIELD = "Segment0_ID"


class Segment(NamedTuple):
    """`mask` is a Boolean (k, j, i) array, or a function that creates it when the segment is used."""

    name: str
    value: int
    mask: np.ndarray | Callable[[], np.ndarray]

    def get_mask(self) -> np.ndarray:
        return self.mask() if callable(self.mask) else self.mask


def read_labels(
    path: Path | str, segments: Sequence[str] = (), scan: Image | None = None, *, whole: bool = False
) -> tuple[Image, dict[int, str]]:
    """Return an integer labelmap, and the name of each value that has one. `segments` selects by name or value.

    A voxel holds one label. Where segments overlap, the later of `segments` wins. If none is selected, a segment
    called prostate is used alone, and otherwise the file is refused.

    A DICOM segmentation or structure set is put on the grid of `scan`, by default the scan that it refers to if that
    is stored nearby. With `whole`, that grid is extended to hold contours that reach beyond it.
    """
    path = Path(path)
    if header := dicom.read_outlines_header(path):
        with translate_read_errors(path):
            grid, outlines = dicom.read_outlines(header, scan or dicom.find_referenced_scan(header), whole)
            all_segments = [Segment(outline.name, outline.number, outline.create_mask) for outline in outlines]
            return flatten_segments(grid, all_segments, segments)
    image, layers, fields = _read_layers(path)
    if _FIRST_SEGMENT_FIELD in fields:
        with translate_read_errors(path):
            return flatten_segments(image, list(_parse_segments(image, layers, fields).values()), segments)
    return select_labels(_merge_components(image, layers), segments), {}


def read_edited_labels(path: Path, classes: Mapping[int, str]) -> tuple[Image, dict[int, str]]:
    """Return the segments of a result with `classes` from a file that may have been edited, and their present names.

    Slicer keeps a segment's ID through every edit. A segment that was redrawn is found by name, or by being alone.
    """
    image, layers, fields = _read_layers(path)
    if _FIRST_SEGMENT_FIELD not in fields:
        labels = select_labels(_merge_components(image, layers))
        if len(classes) == 1 and len(get_label_values(labels)) == 1:
            labels = labels.with_array((labels.array != 0) * np.uint16(*classes))
        return labels, dict(classes)
    with translate_read_errors(path):
        segments_by_id = _parse_segments(image, layers, fields)
    is_single_segment = len(segments_by_id) == len(classes) == 1
    array, names = np.zeros(image.shape, np.uint16), dict(classes)
    for value, name in classes.items():
        name_matches = (
            segment
            for segment in segments_by_id.values()
            if is_single_segment or split_words(segment.name) == split_words(name)
        )
        if match := segments_by_id.get(format_segment_id(value)) or next(name_matches, None):
            array[match.get_mask()], names[value] = value, match.name
        elif len(classes) == 1:
            raise InputError(f"{path}: none of its segments is the {name}")
    return image.with_array(array), names


def select_labels(labelmap: Image, segments: Sequence[str] = ()) -> Image:
    """Return `labelmap` as integers, with only the values in `segments` if that is not empty."""
    labels = _convert_to_integers(labelmap)
    if not segments:
        return labels
    if not all(name.isdecimal() for name in segments):
        raise InputError(f"{labels.name}: a labelmap has no segment names; choose its labels by number")
    return labels.with_array(labels.array * np.isin(labels.array, list(map(int, segments))))


def read_mask(path: Path | str, scan: Image | None = None, segments: Sequence[str] = ()) -> Image:
    """Return a Boolean image: the non-zero voxels of any layer, or those of `segments`. NaN is outside.

    A plan outlines the body, the eyes and much else, so among several structures only the brain is a default.
    """
    path = Path(path)
    header = dicom.read_outlines_header(path)
    if header and not segments:
        with translate_read_errors(path):
            names = [outline.name for outline in dicom.read_outlines(header, scan)[1]]
        segments = [name for name in names if " ".join(split_words(name)) in _BRAIN_NAMES][:1]
        if not segments and len(names) > 1 and header.get("Modality") == "RTSTRUCT":
            raise SegmentChoiceError(f"{path}: holds several structures; choose among {', '.join(map(repr, names))}")
        segments = segments or names
    if segments:
        labels = read_labels(path, segments, scan)[0]
        return labels.with_array(labels.array != 0)
    image, layers, fields = _read_layers(path)
    values = layers.any(axis=3) if _FIRST_SEGMENT_FIELD in fields else _merge_components(image, layers).array
    return image.with_array((values != 0) & ~np.isnan(values))


def flatten_segments(
    grid: Image, segments: Sequence[Segment], selected_names: Sequence[str] = ()
) -> tuple[Image, dict[int, str]]:
    """Return one labelmap of `segments` on `grid`, and its names, by the rules of `read_labels`."""
    available_names = ", ".join(repr(segment.name) for segment in segments)
    selected_segments = []
    for name in selected_names:
        if not (matches := _find_segments(segments, name)):
            raise InputError(f"{grid.name}: has no segment {name!r}, only {available_names}")
        selected_segments += matches
    array = np.zeros(grid.shape, np.uint16)
    names: dict[int, str] = {}
    for segment in selected_segments or segments:
        mask = segment.get_mask()
        if not selected_names and array[mask].any():
            if _find_segments(segments, "prostate"):
                return flatten_segments(grid, segments, ["prostate"])
            raise SegmentChoiceError(f"{grid.name}: its segments overlap; choose among {available_names}")
        if mask.any():
            # Each layer numbers its segments from 1, so a value can be in use.
            value = next(value for value in itertools.count(segment.value) if value not in names)
            array[mask], names[value] = value, segment.name
    return _convert_to_integers(grid.with_array(array)), names


def _find_segments(segments: Sequence[Segment], name_or_value: str) -> list[Segment]:
    name_matches = [segment for segment in segments if split_words(segment.name) == split_words(name_or_value)]
    return name_matches or [segment for segment in segments if str(segment.value) == name_or_value]


def _read_layers(path: Path) -> tuple[Image, np.ndarray, dict[str, str]]:
    if FORMATS.get(get_image_suffix(path)) == "JPEG":
        raise InputError(f"{path}: JPEG blurs label values; save the mask as PNG")
    return read_components(path)


def _merge_components(image: Image, components: np.ndarray) -> Image:
    """Return one value per voxel of (k, j, i, component). Several colours do not say which label each one is."""
    if components.shape[3] not in (3, 4):
        return convert_to_grey(image, components)
    red, green, blue = np.moveaxis(components[..., :3], 3, 0)
    maximum = np.maximum(np.maximum(red, green), blue)
    if ((red != green) | (green != blue)).any() and np.ptp(components[maximum != 0][:, :3], axis=0).any():
        raise InputError(f"{image.name}: an image in several colours, not a labelmap")
    return image.with_array(maximum)


def _parse_segments(image: Image, layers: np.ndarray, fields: dict[str, str]) -> dict[str, Segment]:
    """Return the segments of a `.seg.nrrd` by ID."""
    segments: dict[str, Segment] = {}
    for index in itertools.takewhile(lambda index: f"Segment{index}_ID" in fields, itertools.count()):
        # Before Slicer 4.11 each segment had its own layer, and no label value.
        layer = int(fields.get(f"Segment{index}_Layer", index if layers.shape[3] > 1 else 0))
        value = int(fields.get(f"Segment{index}_LabelValue", 0))
        if not (0 <= layer < layers.shape[3] and 0 <= value <= _MAX_LABEL_VALUE):
            raise InputError(f"{image.name}: {CORRUPT_FILE_MESSAGE}")
        mask = layers[..., layer] == value if value else layers[..., layer] != 0
        segment_id = fields[f"Segment{index}_ID"]
        key = f"{segment_id} {index}" if segment_id in segments else segment_id
        segments[key] = Segment(fields.get(f"Segment{index}_Name", segment_id), value or index + 1, mask)
    return segments


def _convert_to_integers(image: Image) -> Image:
    array = image.array
    if array.dtype.kind == "f":
        array = np.nan_to_num(array)
        rounded = np.rint(array)
        if np.abs(array - rounded).max() <= _MAX_ROUNDING_ERROR and rounded.any() == array.any():
            array = rounded
        elif np.ptp(array[array != 0]) == 0:
            array = array != 0
        else:
            raise InputError(f"{image.name}: not a labelmap: it holds fractions; threshold it first")
    max_value = array.max()
    if array.min() < 0 or max_value > _MAX_LABEL_VALUE:
        raise InputError(f"{image.name}: not a labelmap: its values must be from 0 to {_MAX_LABEL_VALUE}")
    return image.with_array(array.astype(np.uint8 if max_value < 256 else np.uint16, copy=False))

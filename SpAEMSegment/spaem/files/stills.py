"""Stills: one frame of a cine loop, and the view that a file's name states."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from spaem.core.calibration import lacks_only_step
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files import dicom
from spaem.files.images import read_image
from spaem.files.names import get_stem

VIEW_WORDS = {
    **dict.fromkeys(["transverse", "transversal", "trans", "tran", "tra", "trv", "tv", "axial", "ax"], "transverse"),
    **dict.fromkeys(["sagittal", "sagital", "saggital", "sag", "longitudinal", "long"], "sagittal"),
}
_WORD = re.compile(r"[^\W\d_](?:(?![A-Z][a-z])[^\W\d_])*")  # Letters, up to a capital that starts a word.
_MAX_STILL_BYTES = 2**25  # A colour frame of ten million pixels.


def extract_frame(image: Image, index: int | None) -> Image:
    """Return the frame at `index`, counted from 0, which needs no step between frames. None returns `image`."""
    if index is None:
        return image
    if not 0 <= index < image.shape[0]:
        raise InputError(f"{image.name}: has no frame {index + 1}; it holds {image.shape[0]}")
    if image.shape[0] == 1:
        return image
    frame, source = image.cropped((slice(index, index + 1), slice(None), slice(None))), image.source
    if isinstance(source, dicom.DicomSource):
        frame_slices = source.slices[index : index + 1]
        source = replace(
            source, slices=frame_slices, shape=frame.shape, ijk_to_ras=frame.ijk_to_ras, has_positions=False
        )
    return replace(frame, source=source, uncalibrated="" if lacks_only_step(image.uncalibrated) else image.uncalibrated)


def is_still(path: Path) -> bool:
    """Return whether the file or directory `path` can be read, and holds one frame."""
    with suppress(InputError, OSError):
        files = dicom.list_series_files(path) if path.is_dir() else [path]
        return len(files) == 1 and files[0].stat().st_size < _MAX_STILL_BYTES and read_image(path).is_2d
    return False


def parse_view_name(name: str) -> tuple[str, str]:
    """Return the view that `name` states, or "", and the name without that word. The last such word counts."""
    matches = [word for word in _WORD.finditer(name) if word[0].lower() in VIEW_WORDS]
    if not matches:
        return "", name
    before, after = name[: matches[-1].start()].rstrip(" _.-"), name[matches[-1].end() :]
    return VIEW_WORDS[matches[-1][0].lower()], (before + after).strip(" _.-")


def get_second_output_path(path: Path, view: str) -> Path:
    """Return the output path of a pair's second still, whose `view` is added to the first one's `path`."""
    return path.with_name(f"{get_stem(path)}_{view}{path.name.removeprefix(get_stem(path))}")

"""Finding the DICOM files in a directory, and the scans that they form."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from spaem.core.errors import InputError
from spaem.files.dicom.header import OUTLINE_MODALITIES, Header, ValueCache, read_header
from spaem.files.names import get_image_suffix, list_visible_entries
from spaem.files.read_errors import translate_read_errors

_PREAMBLE_BYTES = 128
_MAX_DEPTH = 6  # Scanners nest patient, study and series below one or two more levels.


def is_dicom(path: Path) -> bool:
    """Return True for a `.dcm` file, or a file without an image extension that starts as DICOM."""
    if get_image_suffix(path) or path.name.upper() == "DICOMDIR" or not path.is_file():
        return get_image_suffix(path) == ".dcm" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] == b"DICM"


def get_name_pattern(path: Path) -> str:
    """Return the file name with each run of digits replaced by 0."""
    return re.sub(r"[0-9]+", "0", path.name)


def filter_dicom_files(entries: Sequence[Path]) -> list[Path]:
    """Return the DICOM files, and those named like them: a slice too corrupt to be recognised must raise an error."""
    patterns = {entry: get_name_pattern(entry) for entry in entries if not entry.is_dir()}
    dicom_patterns = set()
    for entry, pattern in patterns.items():
        if pattern not in dicom_patterns and is_dicom(entry):
            dicom_patterns.add(pattern)
    return [entry for entry, pattern in patterns.items() if pattern in dicom_patterns]


def list_series_files(directory: Path) -> list[Path]:
    """Return the DICOM files in `directory`, or else in its only subdirectory."""
    entries = list_visible_entries(directory)
    if files := filter_dicom_files(entries):
        return files
    subdirectories = [entry for entry in entries if entry.is_dir()]
    return list_series_files(subdirectories[0]) if len(subdirectories) == 1 else []


def find_dicom_files(directory: Path) -> list[Path]:
    """Return the DICOM files in `directory` or, if it has none, those of each subdirectory, recursively."""
    return list(_walk_dicom_files(directory, _MAX_DEPTH, set()))


def group_into_scans(directory: Path, files: Sequence[Path]) -> list[Path]:
    """Return `[directory]` if `files` include the slices of a series; otherwise each file that is a scan."""
    series_uids, scans, has_multiframe = set(), [], False
    value_cache: ValueCache = {}
    for file in files:
        try:
            header = read_header(file, value_cache)
        except InputError:
            scans.append(file)  # Reading it as a case reports the error.
            continue
        if header.is_scan:
            has_multiframe |= header.frame_count > 1
            if not has_multiframe and header.get("SeriesInstanceUID") in series_uids:
                return [directory]
            series_uids.add(header.get("SeriesInstanceUID"))
            scans.append(file)
    return scans


def read_outlines_header(path: Path) -> Header | None:
    """Return the header if `path` is a SEG or RTSTRUCT, or a directory whose only DICOM file is one; else None."""
    with translate_read_errors(path):
        files = list_series_files(path) if path.is_dir() else [path] if is_dicom(path) else []
    header = read_header(files[0]) if len(files) == 1 else None
    return header if header and header.get("Modality") in OUTLINE_MODALITIES else None


def _walk_dicom_files(directory: Path, depth: int, visited: set[Path]) -> Iterator[Path]:
    visited.add(directory.resolve())
    entries = list_visible_entries(directory)
    files = filter_dicom_files(entries)
    yield from files
    if depth and not files:
        for entry in entries:
            if entry.is_dir() and entry.resolve() not in visited:
                yield from _walk_dicom_files(entry, depth - 1, visited)

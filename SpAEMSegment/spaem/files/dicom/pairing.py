"""Pairing of a segmentation or a structure set with the scan that it was drawn on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files.dicom import references
from spaem.files.dicom.discovery import filter_dicom_files
from spaem.files.dicom.header import OUTLINE_MODALITIES, Header, ValueCache, read_header
from spaem.files.dicom.rtstruct import list_contour_points
from spaem.files.dicom.series import read_series
from spaem.files.names import list_visible_entries
from spaem.files.read_errors import suppress_pydicom_warnings, translate_read_errors

_ON_SLICE_TOLERANCE_MM = 0.1

type _Series = list[Header]


@dataclass(frozen=True)
class OutlinePairing:
    """A file of outlines with one file of its scan, if that was found; or an unreadable file with its `problem`."""

    outline_path: Path
    scan_path: Path | None = None
    problem: str = ""


def find_outline_pairings(directory: Path, scan_directory: Path | None = None) -> list[OutlinePairing]:
    """Pair each segmentation and structure set below `directory` with a scan from there or from `scan_directory`."""
    unreadable: list[OutlinePairing] = []
    headers = _read_headers(_walk_dicom_files(directory), unreadable)
    outlines = {
        header.get("SOPInstanceUID") or header.path: header
        for header in headers
        if header.get("Modality") in OUTLINE_MODALITIES
    }
    if not outlines:
        return []
    if scan_directory is not None and not scan_directory.resolve().is_relative_to(directory.resolve()):
        headers = _read_headers(_walk_dicom_files(scan_directory)) + headers
    all_series = _group_into_series(headers)
    uid_matches = [_match_by_uid(header, all_series) for header in outlines.values()]
    pairs = []
    for header, series in zip(outlines.values(), uid_matches, strict=True):
        # A series whose UIDs other outlines refer to has not been renumbered, so it is not the one that is missing.
        if not series and (candidate := _match_by_frame_of_reference(header, all_series)) not in uid_matches:
            series = candidate
        pairs.append((header, series[0].path if series else None))
    # If one program exported a scan's outline in both forms, only the segmentation is used: it has the exact voxels.
    segmented = {
        (path, header.get("Manufacturer")) for header, path in pairs if path and header.get("Modality") == "SEG"
    }
    return [
        OutlinePairing(header.path, path)
        for header, path in pairs
        if header.get("Modality") == "SEG" or (path, header.get("Manufacturer")) not in segmented
    ] + unreadable


def read_scan_containing(header: Header, path: Path) -> Image:
    """Read the scan of the outlines in `header`, given the `path` of one file. Its directory may hold other series."""
    for series in _group_into_series(_read_headers(filter_dicom_files(list_visible_entries(path.parent)))):
        if path in (paths := [member.path for member in series]):
            return _read_complete_scan(header, paths)
    return _read_complete_scan(header, [path])


def find_referenced_scan(header: Header) -> Image | None:
    """Read the scan that `header` refers to, if it is in the same directory, a subdirectory or a sibling directory."""
    nearby_series: list[_Series] = []
    for directory_series in _list_nearby_series(header):
        if series := _match_by_uid(header, directory_series):
            return _read_complete_scan(header, [member.path for member in series])
        nearby_series += directory_series
    series = _match_by_frame_of_reference(header, nearby_series)
    return _read_complete_scan(header, [member.path for member in series]) if series else None


def _list_nearby_series(header: Header) -> Iterator[list[_Series]]:
    """Yield the series of each directory near `header` that may hold its scan."""
    start = header.path.absolute().parent
    with suppress_pydicom_warnings:
        uids = {references.get_referenced_series_uid(header), *references.get_frame_of_reference_uids(header)} - {None}
    for directory in dict.fromkeys([start, *_list_entries(start), *_list_entries(start.parent)]):
        entries = _list_entries(directory)
        # There may be hundreds of sibling directories, so each is judged by its middle file.
        with suppress(OSError):
            samples = _read_headers(filter_dicom_files(entries[len(entries) // 2 :][:1]))
            keywords = ("SeriesInstanceUID", "FrameOfReferenceUID")
            if directory == start or any(sample.get(keyword) in uids for sample in samples for keyword in keywords):
                yield _group_into_series(_read_headers(filter_dicom_files(entries)))


def _read_complete_scan(header: Header, paths: Sequence[Path]) -> Image:
    """A slice that is missing from either end leaves no gap in the series, but the outlines still list it."""
    series = read_series(paths[0].parent if len(paths) > 1 else paths[0], paths)
    present = {member.get("SOPInstanceUID") for member in series.stack.headers}
    with suppress_pydicom_warnings:
        referenced = references.get_referenced_instance_uids(header)
    if referenced & present and referenced - present:
        raise InputError(f"{header.path}: {len(referenced - present)} of the slices that it refers to are missing")
    return series.get_image()


def _list_entries(directory: Path) -> list[Path]:
    with suppress(OSError):
        return list_visible_entries(directory)
    return []


def _walk_dicom_files(directory: Path) -> Iterator[Path]:
    entries = list_visible_entries(directory)
    yield from filter_dicom_files(entries)
    for entry in entries:
        if entry.is_dir() and not (entry.is_symlink() and directory.resolve().is_relative_to(entry.resolve())):
            yield from _walk_dicom_files(entry)


def _read_headers(paths: Iterable[Path], unreadable: list[OutlinePairing] | None = None) -> list[Header]:
    value_cache: ValueCache = {}
    headers = []
    for path in paths:
        try:
            headers.append(read_header(path, value_cache))
        except InputError as error:
            if unreadable is not None:
                unreadable.append(OutlinePairing(path, problem=str(error)))
    return headers


def _group_into_series(headers: Sequence[Header]) -> list[_Series]:
    """Each multi-frame file is a series of its own."""
    groups = defaultdict(list)
    for header in headers:
        if header.is_scan:
            key = header.get("SeriesInstanceUID"), header.frame_count > 1 and header.get("SOPInstanceUID")
            groups[key].append(header)
    return list(groups.values())


def _match_by_uid(header: Header, all_series: list[_Series]) -> _Series | None:
    """Match by instance UIDs, which distinguish the sweeps of one series, and else by the series UID."""
    with suppress_pydicom_warnings:
        instance_uids = references.get_referenced_instance_uids(header)
        series_uids = {references.get_referenced_series_uid(header)} - {None}
    for keyword, uids in (("SOPInstanceUID", instance_uids), ("SeriesInstanceUID", series_uids)):
        matches = [series for series in all_series if any(member.get(keyword) in uids for member in series)]
        if len(matches) == 1:
            return matches[0]
    return None


def _match_by_frame_of_reference(header: Header, all_series: list[_Series]) -> _Series | None:
    """Match among the patient's series in the same frame of reference, which anonymisers keep consistent.

    Of several, the match is the only one that has the outlines on its slices, or the number of slices that they list.
    """
    with suppress_pydicom_warnings:
        frame_uids, patient_id = references.get_frame_of_reference_uids(header), header.get("PatientID")
        slice_count = len(references.get_referenced_instance_uids(header))
    matches = [
        series
        for series in all_series
        if series[0].get("FrameOfReferenceUID") in frame_uids
        and (not patient_id or series[0].get("PatientID") in (patient_id, "", None))
    ]
    if len(matches) > 1:
        with suppress(InputError), translate_read_errors(header.path):
            points = _list_outline_points(header)
            matches = [series for series in matches if _are_on_slices(points, series)] or matches
    if len(matches) > 1:
        matches = [series for series in matches if len(series) == slice_count]
    return matches[0] if len(matches) == 1 else None


def _list_outline_points(header: Header) -> np.ndarray:
    """Return (n, 3) in LPS: points in the planes of the outlines."""
    return _list_positions([header]) if header.get("Modality") == "SEG" else list_contour_points(header) * [-1, -1, 1]


def _list_positions(headers: list[Header]) -> np.ndarray:
    """Return (n, 3) in LPS: the positions of all frames that state one."""
    positions = (
        header.get_frame_value(index, "PlanePositionSequence", "ImagePositionPatient")
        for header in headers
        for index in range(header.frame_count)
    )
    return np.array([list(position) for position in positions if position], float).reshape(-1, 3)


def _are_on_slices(points: np.ndarray, series: _Series) -> bool:
    orientation = series[0].get_frame_value(0, "PlaneOrientationSequence", "ImageOrientationPatient")
    positions = _list_positions(series)
    if not (orientation and len(positions) and len(points)):
        return False
    normal = np.cross(*np.array(list(orientation), float).reshape(2, 3))
    distances = np.abs(np.subtract.outer(points @ normal, positions @ normal)).min(axis=1)
    return bool(np.median(distances) < _ON_SLICE_TOLERANCE_MM)

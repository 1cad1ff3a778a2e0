"""The files of one series in slice order, and the geometry of their frames."""

import filecmp
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import SpacingSource
from spaem.files.dicom.discovery import get_name_pattern
from spaem.files.dicom.exam import format_candidates, select_series
from spaem.files.dicom.header import OUTLINE_MODALITIES, Header, ValueCache, read_header
from spaem.files.names import natural_sort_key
from spaem.files.read_errors import check_voxel_count

_POSITION_TOLERANCE_MM = 1e-3
_DIRECTION_TOLERANCE = 1e-3
_MAX_POSITION_ERROR = 0.1  # As a fraction of the step: the distance of a slice from its position in an even stack.
_TIME_KEYWORDS = ("AcquisitionDateTime", "AcquisitionDate", "AcquisitionTime", "ContentDate", "ContentTime")

type Frame = tuple[Header, int]


@dataclass(frozen=True)
class Stack:
    """`order` sorts the frames of `headers` into slices. `matrix` (4, 4) maps (mm along i, mm along j, k) to LPS.

    `step_source` is where the step came from. `has_patient_positions` is True if the files position each slice in
    patient coordinates.
    """

    headers: list[Header]
    order: np.ndarray
    matrix: np.ndarray
    step_source: SpacingSource
    has_patient_positions: bool

    @property
    def frames(self) -> list[Frame]:
        """In file order."""
        return _list_frames(self.headers)

    @property
    def has_step(self) -> bool:
        """Whether the files give the step, or need none."""
        return self.step_source is not SpacingSource.DEFAULT or len(self.order) == 1


def read_stack(name: Path, files: Sequence[Path], series: str | None = None) -> Stack:
    """Return the stack of the scan among `files`, or of the one that `series` selects. Errors refer to `name`."""
    headers = _read_series_headers(name, files, series)
    first, frames = headers[0], _list_frames(headers)
    matrix = np.eye(4)
    orientations, has_patient_orientations = _read_vectors(frames, "PlaneOrientation", "ImageOrientation")
    if len(orientations) == len(frames):
        if np.ptp(orientations, axis=0).max() > _DIRECTION_TOLERANCE:
            raise InputError(f"{name}: the slices are not parallel; reconstruct the sweep as a volume first")
        row_direction, column_direction = orientations[0].reshape(2, 3)
        matrix[:3, :3] = np.transpose([row_direction, column_direction, np.cross(row_direction, column_direction)])

    order = np.arange(len(frames))
    positions, has_patient_positions = _read_vectors(frames, "PlanePosition", "ImagePosition")
    are_distinct = len(positions) == len(frames) and np.ptp(positions, axis=0).max() > _POSITION_TOLERANCE_MM
    if are_distinct:
        order = np.argsort(positions @ matrix[:3, 2], kind="stable")
        positions = positions[order]
        matrix[:3, 2] = _compute_step_vector(name, positions, matrix[:3, 2])
        step_source = SpacingSource.POSITIONS
    else:
        # Frames that each state the same position are a cine loop, whatever slice spacing the scanner was set to.
        is_stationary = len(positions) > 1 and (len(headers) > 1 or first.get("PerFrameFunctionalGroupsSequence"))
        step = 0.0 if is_stationary else read_slice_spacing(first)
        headers = _sort_without_positions(name, headers)
        matrix[:3, 2] *= step or 1
        step_source = SpacingSource.SLICE_SPACING if step else SpacingSource.DEFAULT
    if len(positions):
        matrix[:3, 3] = positions[0]
    is_positioned = has_patient_orientations and has_patient_positions and (are_distinct or len(frames) == 1)
    return Stack(headers, order, matrix, step_source, is_positioned)


def read_slice_spacing(header: Header) -> float:
    """Return Spacing Between Slices in mm, or 0 if it is absent."""
    return abs(float(header.get_frame_value(0, "PixelMeasuresSequence", "SpacingBetweenSlices") or 0))


def _list_frames(headers: Sequence[Header]) -> list[Frame]:
    return [(header, index) for header in headers for index in range(header.frame_count)]


def _read_vectors(frames: list[Frame], group: str, attribute: str) -> tuple[np.ndarray, bool]:
    """Return the vectors that the frames state, and whether all are in patient rather than volume coordinates."""
    patient_values = [
        header.get_frame_value(index, f"{group}Sequence", f"{attribute}Patient") for header, index in frames
    ]
    values = [
        value or header.get_frame_value(index, f"{group}VolumeSequence", f"{attribute}Volume")
        for value, (header, index) in zip(patient_values, frames, strict=True)
    ]
    return np.array([list(value) for value in values if value], float), all(patient_values)


def _read_series_headers(name: Path, files: Sequence[Path], series: str | None) -> list[Header]:
    value_cache: ValueCache = {}
    headers = [read_header(file, value_cache) for file in files]
    scans = [header for header in headers if header.is_scan]
    if not scans:
        if len(headers) != 1:
            raise InputError(f"{name}: holds no DICOM image")
        is_outline = headers[0].get("Modality") in OUTLINE_MODALITIES
        advice = "; give it as labels, a mask or a reference" if is_outline else ""
        raise InputError(f"{name}: is {headers[0].description}, not a scan{advice}")
    scans = _remove_duplicates(select_series(name, scans, series))
    if len(scans) > 1 and any(header.frame_count > 1 for header in scans):
        candidates = format_candidates([f"{header.path.name} ({header.frame_count} frames)" for header in scans])
        raise InputError(f"{name}: holds several scans in one series; name one of its files: {candidates}")
    check_voxel_count(name, [len(scans), *scans[0].frame_shape])
    return scans


def _remove_duplicates(headers: list[Header]) -> list[Header]:
    if len({header.get("SOPInstanceUID") for header in headers}) == len(headers):
        return headers
    keywords = ("SOPInstanceUID", "InstanceNumber", "ImagePositionPatient")
    distinct = {
        str([header.get(keyword) for keyword in keywords]) if header.get("SOPInstanceUID") else header.path: header
        for header in headers
    }
    if len(distinct) > 1:
        return list(distinct.values())
    # Some anonymisers give every slice the same header. Two blank frames then have the same bytes too, so a copy is
    # recognised by a name unlike the others.
    common_pattern = statistics.mode(get_name_pattern(header.path) for header in headers)
    originals = [header for header in headers if get_name_pattern(header.path) == common_pattern]
    return originals + [
        header
        for header in headers
        if get_name_pattern(header.path) != common_pattern
        and not any(filecmp.cmp(header.path, original.path, shallow=False) for original in originals)
    ]


def _sort_without_positions(name: Path, headers: list[Header]) -> list[Header]:
    """Sort slices by instance number, or else by the number in their file names, or else by time."""
    if len(headers) == 1:
        return headers
    headers = sorted(headers, key=lambda header: natural_sort_key(header.path))
    numbers = [int(header.get("InstanceNumber") or 0) for header in headers]
    if len(set(numbers)) == 1:
        times = [" ".join(str(header.get(keyword) or "") for keyword in _TIME_KEYWORDS) for header in headers]
        numbers = _extract_counter([header.path.name for header in headers])
        if len(set(times)) == len(times) and (not numbers or times != sorted(times)):
            return [headers[index] for index in np.argsort(times)]
        if not numbers:
            raise InputError(f"{name}: the slices have no positions, numbers or times, so their order is unknown")
    sorted_numbers = np.sort(numbers)
    if len(gaps := np.flatnonzero(np.diff(sorted_numbers) != 1)):
        low, high = sorted_numbers[gaps[0] : gaps[0] + 2]
        cause = f"number {low} comes twice" if low == high else f"after number {low} comes {high}; one may be missing"
        raise InputError(f"{name}: the slices have no positions and are not numbered in sequence: {cause}")
    return [headers[index] for index in np.argsort(numbers)]


def _extract_counter(names: list[str]) -> list[int]:
    """Return the values of the only number in which `names` differ, if it can be a counter; else an empty list."""
    digit_runs = [re.findall(r"[0-9]+", name) for name in names]
    if len({len(runs) for runs in digit_runs}) > 1:
        return []
    varying = [list(map(int, column)) for column in zip(*digit_runs, strict=True) if len(set(column)) > 1]
    return varying[0] if len(varying) == 1 and max(varying[0]) - min(varying[0]) < 100 * len(names) else []


def _compute_step_vector(name: Path, positions: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return the (3,) offset between slices in mm. A tilted gantry makes it differ from `normal` in direction."""
    step = (positions[-1] - positions[0]) / (len(positions) - 1)
    gaps = np.diff(positions @ normal)
    if gaps.min() < _POSITION_TOLERANCE_MM:
        raise InputError(f"{name}: several images have the same position; keep one echo or time point")
    errors = positions - positions[0] - np.outer(np.arange(len(positions)), step)
    if np.abs(errors).max() > _MAX_POSITION_ERROR * gaps.mean():
        gap_range = f"{gaps.min():.3g} to {gaps.max():.3g} mm"
        raise InputError(f"{name}: the slices are unevenly spaced ({gap_range}); one may be missing")
    return step

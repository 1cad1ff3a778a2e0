"""An exam's directory: selecting one of its series, and telling separate stills from the slices of a sweep."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spaem.core.errors import InputError
from spaem.files.dicom.discovery import find_dicom_files, is_dicom
from spaem.files.dicom.header import Header, ValueCache, read_header
from spaem.files.dicom.panes import read_declared_panes
from spaem.files.names import split_words
from spaem.files.read_errors import suppress_pydicom_warnings, translate_read_errors

MIN_SWEEP_FRAME_COUNT = 5
"""Fewer single frames than this, with neither positions nor a step, are separate views."""
_MAX_LISTED_CANDIDATES = 12


def select_series(name: Path, headers: Sequence[Header], selector: str | None) -> list[Header]:
    """Return the `headers` of one series: the only one, or the one whose number, UID or description is `selector`."""
    groups: dict[tuple[str, tuple[int, int]], list[Header]] = {}
    for header in headers:
        groups.setdefault((header.get("SeriesInstanceUID"), header.frame_shape), []).append(header)
    candidates = list(groups.values())
    matches = candidates if selector is None else _match_series(candidates, selector)
    if len(matches) == 1:
        return matches[0]
    if selector is None:
        cause = f"holds {len(candidates)} DICOM series"
    else:
        cause = f"has {len(matches) or 'no'} series that match {selector!r}"
    raise InputError(f"{name}: {cause}; choose one with --series: {_describe_series(matches or candidates)}")


def find_exam_stills(directory: Path, selector: str | None = None) -> list[Header]:
    """Return the ultrasound frames in `directory`, if none has a position or a step; otherwise an empty list.

    `selector` restricts the search to the series that it matches.
    """
    value_cache: ValueCache = {}
    stills = []
    with translate_read_errors(directory):
        for path in find_dicom_files(directory):
            header = read_header(path, value_cache)
            if header.is_scan and (selector is None or _match_series([[header]], selector)):
                if not is_separate_still(header):
                    return []
                stills.append(header)
    return stills


def may_hold_sweep(stills: Sequence[Header]) -> bool:
    """Return True if a series among `stills` has at least `MIN_SWEEP_FRAME_COUNT` frames of one size and spacing."""
    series: dict[str, list[Header]] = {}
    for header in stills:
        series.setdefault(header.get("SeriesInstanceUID"), []).append(header)
    with suppress_pydicom_warnings:
        return any(len(frames) >= MIN_SWEEP_FRAME_COUNT and _have_one_scale(frames) for frames in series.values())


def is_separate_still(header: Header) -> bool:
    """Return True for one ultrasound or captured frame that has no position in a volume."""
    has_position = header.get_frame_value(0, "PlanePositionSequence", "ImagePositionPatient")
    has_step = header.get_frame_value(0, "PixelMeasuresSequence", "SpacingBetweenSlices")
    is_frame = header.frame_count == 1 and (header.is_ultrasound or header.is_secondary_capture)
    return is_frame and not (has_position or has_step)


def format_candidates(descriptions: Sequence[str]) -> str:
    """Return `descriptions` as one line, shortened if there are many."""
    omitted_count = len(descriptions) - _MAX_LISTED_CANDIDATES
    listed = ", ".join(descriptions[:_MAX_LISTED_CANDIDATES])
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def are_stills_of_one_study(paths: Sequence[Path]) -> bool:
    """Return True if all `paths` are separate DICOM stills with the same Study Instance UID."""
    study_uids = set()
    for path in paths:
        try:
            if not (is_dicom(path) and is_separate_still(header := read_header(path))):
                return False
        except (InputError, OSError):
            return False
        study_uids.add(header.get("StudyInstanceUID"))
    return len(study_uids) == 1 and all(study_uids)


def _have_one_scale(headers: Sequence[Header]) -> bool:
    """Return True if the frames have the same size and pixel spacing."""
    layouts = [[*header.frame_shape, *read_declared_panes(header)[0].pixel_spacing] for header in headers]
    return np.allclose(layouts, layouts[0], rtol=1e-3, atol=0)


def _match_series(candidates: Sequence[list[Header]], selector: str) -> list[list[Header]]:
    """Return the series with this number or UID; else with this description; else with its words in theirs."""
    selector_words = split_words(selector)
    exact, described, partial = [], [], []
    for headers in candidates:
        description_words = split_words(str(headers[0].get("SeriesDescription") or ""))
        if selector in (_get_series_number(headers[0]), headers[0].get("SeriesInstanceUID")):
            exact.append(headers)
        elif description_words == selector_words:
            described.append(headers)
        elif not selector.isdecimal() and set(selector_words) <= set(description_words):
            partial.append(headers)
    return exact or described or partial


def _get_series_number(header: Header) -> str:
    number = header.get("SeriesNumber")
    return "" if number in (None, "") else str(int(number))


def _describe_series(candidates: Sequence[list[Header]]) -> str:
    numbers = [_get_series_number(headers[0]) for headers in candidates]
    descriptions = []
    for headers, number in zip(candidates, numbers, strict=True):
        identifier = number if number and numbers.count(number) == 1 else headers[0].get("SeriesInstanceUID")
        frame_count = sum(header.frame_count for header in headers)
        details = [headers[0].get("Modality"), headers[0].get("SeriesDescription"), f"{frame_count} frames"]
        descriptions.append(f"{identifier} ({', '.join(str(detail) for detail in details if detail)})")
    return format_candidates(descriptions)

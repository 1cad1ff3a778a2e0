"""Tables that give a value for each case, such as a box or a PSA, and lists of points."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spaem.core.errors import InputError
from spaem.files.names import get_image_suffix, get_stem, split_words
from spaem.files.read_errors import translate_read_errors
from spaem.files.tables import BOX_COLUMNS, TableRow, is_psa_limit, read_table

_LPS_TO_RAS_SIGNS = (-1, -1, 1)


@dataclass(frozen=True)
class CaseIdentity:
    """A case's name and, if known, the path of its scan. A table may use either."""

    name: str
    path: Path | None = None


@dataclass(frozen=True)
class _RowIdentifier:
    """`text` is an identifier, or the stem of a file that a row names. `directory_name` is that file's directory."""

    text: str
    directory_name: str = ""

    @classmethod
    def from_row(cls, row: TableRow) -> "_RowIdentifier":
        cell = row.get_text("case")
        path = Path((cell or row.get_text("image")).replace("\\", "/"))
        # An identifier such as 2024/17 is not a path.
        return cls(cell) if cell and not get_image_suffix(path) else cls(get_stem(path), path.parent.name)


def match_rows_to_cases(rows: Iterable[TableRow], cases: Sequence[CaseIdentity]) -> dict[int, TableRow]:
    """Return the row of each case that has one, by index in `cases`.

    An identifier must equal a whole name. It may differ in letter case and separators, or lack leading zeros that a
    spreadsheet removed, as long as it then fits only one case.
    """
    identified_rows = [(_RowIdentifier.from_row(row), row) for row in rows]
    has_leading_zeros = any(_strip_zeros(key.text) != key.text for key, _ in identified_rows)
    exact_index: dict[str, set[int]] = defaultdict(set)
    stem_index: dict[str, set[int]] = defaultdict(set)
    word_index: dict[tuple[str, ...], set[int]] = defaultdict(set)
    unpadded_index: dict[str, set[int]] = defaultdict(set)
    for index, case in enumerate(cases):
        exact_index[_compose(case.name)].add(index)
        if case.path:
            stem_index[_compose(get_stem(case.path))].add(index)
        for name in (case.name, *([get_stem(case.path)] if case.path else [])):
            word_index[split_words(name)].add(index)
            if name.isdecimal() and not has_leading_zeros:
                unpadded_index[_strip_zeros(name)].add(index)
    matches: dict[int, TableRow] = {}
    for key, row in identified_rows:
        text = _compose(key.text)
        names = set() if key.directory_name else exact_index[text]
        indices = (
            names or stem_index[text] or exact_index[text] or word_index[split_words(text)] or unpadded_index[text]
        )
        candidates = [index for index in indices if _is_in_directory(cases[index].path, key.directory_name)]
        if len(candidates) == 1 and matches.setdefault(candidates[0], row).cells != row.cells:
            raise InputError(f"{row.location}: {cases[candidates[0]].name} is listed twice, with different values")
    return matches


def read_case_rows(path: Path | str, columns: Sequence[str], cases: Sequence[CaseIdentity]) -> dict[int, TableRow]:
    """Return `match_rows_to_cases` for a table that has `columns`. Raises `InputError` if no case is listed."""
    rows = match_rows_to_cases(read_table(path, ("case", *columns), ("image", *columns)), cases)
    if cases and not rows:
        raise InputError(f"{path}: lists none of the cases, such as {cases[0].name}")
    return rows


def read_boxes(path: Path | str, names: Collection[str]) -> dict[str, list[float]]:
    """Return two opposite corners, as six RAS millimetres, for each of `names` that has them."""
    rows = _read_rows_by_name(path, BOX_COLUMNS, names)
    return {name: corners for name, row in rows.items() if (corners := row.get_numbers(BOX_COLUMNS))}


def read_psa(path: Path | str, names: Collection[str]) -> dict[str, float]:
    """Return the PSA in ng/mL for each of `names` that has one. A limit, such as <0.1, is omitted."""
    return {
        name: psa
        for name, row in _read_rows_by_name(path, ["psa"], names).items()
        if not is_psa_limit(row.get_text("psa")) and (psa := row.get_number("psa")) is not None
    }


def read_points(path: Path | str) -> np.ndarray:
    """Return (n, 3) RAS millimetres from a Slicer point list (`.mrk.json`), or from columns r, a, s or l, p, s."""
    path = Path(path)
    if path.suffix.lower() == ".json":
        with translate_read_errors(path):
            points = _read_markups(path)
    else:
        rows = read_table(path, "ras", "lps")
        columns, signs = ("ras", (1, 1, 1)) if rows and "r" in rows[0].cells else ("lps", _LPS_TO_RAS_SIGNS)
        points = [np.multiply(point, signs) for row in rows if (point := row.get_numbers(columns))]
    if not points:
        raise InputError(f"{path}: holds no points")
    return np.array(points, float)


def _read_rows_by_name(path: Path | str, columns: Sequence[str], names: Collection[str]) -> dict[str, TableRow]:
    cases = [CaseIdentity(name) for name in dict.fromkeys(names)]
    return {cases[index].name: row for index, row in read_case_rows(path, columns, cases).items()}


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _strip_zeros(text: str) -> str:
    return (text.lstrip("0") or "0") if text.isdecimal() else text


def _is_in_directory(path: Path | None, directory_name: str) -> bool:
    """Compare only the last directory, so that a table still applies after the cohort has been moved."""
    if path is None or directory_name in ("", ".."):
        return True
    return split_words(path.absolute().parent.name) == split_words(directory_name)


def _read_markups(path: Path) -> list[np.ndarray]:
    try:
        return [
            np.multiply(point["position"], 1 if markup.get("coordinateSystem") == "RAS" else _LPS_TO_RAS_SIGNS)
            for markup in json.loads(path.read_bytes())["markups"]
            for point in markup["controlPoints"]
            if point.get("positionStatus", "defined") == "defined"
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not a Slicer point list") from error

"""Carrying what a user typed into `results.csv` over to the table that replaces it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from spaem.batch.rows import LEADING_COLUMNS, ResultRow
from spaem.core.errors import InputError
from spaem.files.tables import format_spreadsheet_cell, read_table_lines, unescape_cell

type _RowKey = tuple[str, int]
"""A case name, and the number of earlier rows with that name."""

_ROUNDING_TOLERANCE = 1e-4


@dataclass
class Annotations:
    """The differences between a results table and the rows that SpAEM wrote to it.

    `cells` has the content of the user's `headings` for each row. `notes` has the text that was typed into SpAEM's
    columns. `is_complete` is False if the table has other changes, such as added rows or altered numbers.
    """

    headings: list[str] = field(default_factory=list)
    cells: dict[_RowKey, list[str]] = field(default_factory=dict)
    notes: dict[_RowKey, str] = field(default_factory=dict)
    is_complete: bool = True

    @property
    def is_empty(self) -> bool:
        return self.is_complete and not (self.headings or self.notes)

    def fits(self, rows: Sequence[ResultRow]) -> bool:
        """Return True if `apply` to `rows` loses nothing that the user typed."""
        annotated_keys = {*self.notes, *(key for key, cells in self.cells.items() if any(cells))}
        return self.is_complete and annotated_keys <= set(_list_keys(row["case"] for row in rows))

    def apply(self, rows: Sequence[ResultRow]) -> list[list[str]]:
        """Return the lines of a table of `rows`, which have equal keys, with the user's notes and columns."""
        columns = list(rows[0] if rows else LEADING_COLUMNS)
        lines = [[*columns, *(f"{heading} (yours)" if heading in columns else heading for heading in self.headings)]]
        for key, row in zip(_list_keys(row["case"] for row in rows), rows, strict=True):
            note = " ".join(filter(None, [row["note"], self.notes.get(key)]))
            cells = [format_spreadsheet_cell(value) for value in (row | {"note": note}).values()]
            lines.append(cells + self.cells.get(key, [""] * len(self.headings)))
        return lines


def read_annotations(path: Path, written_rows: Sequence[ResultRow] | None) -> Annotations:
    """Compare the table at `path` with `written_rows`, which are None if they are no longer on record.

    Raises `InputError` if it is not a results table.
    """
    try:
        table = read_table_lines(
            path, ("case", "status", "flags"), ("image", "status", "flags"), ("case", "image", "status")
        )
    except InputError as error:
        if isinstance(error.__cause__, UnicodeDecodeError) and written_rows is not None:
            raise
        cause = "would be overwritten, and is not the table of a SpAEM batch"
        raise InputError(f"{path}: {cause}; move it, or choose another output directory") from error
    if not written_rows:
        return Annotations(is_complete=False)
    lines = [cells for number, cells in table.lines.items() if number >= table.heading_line_number]
    width = max(map(len, lines))
    headings, *body = ([*cells, *[""] * (width - len(cells))] for cells in lines)
    names = [unescape_cell(heading.strip()) for heading in headings]
    column_indices = {name: names.index(name) for name in written_rows[0] if name in names}
    user_indices = [
        index
        for index in range(width)
        if index not in column_indices.values() and any(line[index] for line in (headings, *body))
    ]
    annotations = Annotations([headings[index] for index in user_indices], is_complete=len(lines) == len(table.lines))
    rows_by_key = dict(zip(_list_keys(row["case"] for row in written_rows), written_rows, strict=True))
    saved_rows = [{name: unescape_cell(line[index]) for name, index in column_indices.items()} for line in body]
    for key, saved_row, line in zip(_match_rows(saved_rows, written_rows), saved_rows, body, strict=True):
        if key not in rows_by_key:
            annotations.is_complete = False
            continue
        annotations.cells[key] = [line[index] for index in user_indices]
        notes = []
        for column, cell in saved_row.items():
            if column != "case" and _is_changed(cell, written_value := rows_by_key[key][column]):
                written_text = written_value if isinstance(written_value, str) else ""
                if typed_text := cell.replace(written_text, "").strip():
                    notes.append(typed_text if column == "note" else f"[{column}: {typed_text}]")
                annotations.is_complete &= column == "note"
        if notes:
            annotations.notes[key] = " ".join(notes)
    return annotations


def _list_keys(case_names: Iterable[str]) -> list[_RowKey]:
    counts: Counter[str] = Counter()
    keys = []
    for name in case_names:
        keys.append((name, counts[name]))
        counts[name] += 1
    return keys


def _match_rows(saved_rows: Sequence[dict[str, str]], written_rows: Sequence[ResultRow]) -> list[_RowKey]:
    """Return the key of each saved row. One whose case name was changed, as from 007 to 7, is found by its file."""
    case_names = {row["case"] for row in written_rows}
    file_counts = Counter(row["file"] for row in written_rows)
    names_by_file = {row["file"]: row["case"] for row in written_rows if row["file"] and file_counts[row["file"]] == 1}
    return _list_keys(
        names_by_file.get(row.get("file")) or (row["case"] if row.get("case") in case_names else "")
        for row in saved_rows
    )


def _is_changed(cell: str, written_value: object) -> bool:
    """Return True unless `cell` is `written_value` as a spreadsheet may save it."""
    if isinstance(written_value, int | float) and not isinstance(written_value, bool):
        try:
            return not math.isclose(float(cell.replace(",", ".")), written_value, rel_tol=_ROUNDING_TOLERANCE)
        except ValueError:
            return True
    written_text = unescape_cell(format_spreadsheet_cell(written_value)).encode(errors="replace").decode()
    return cell.strip().casefold() != written_text.strip().casefold()

"""Reading and writing CSV files in the forms that spreadsheets save and open."""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from spaem.core.errors import InputError
from spaem.files.names import split_words
from spaem.files.read_errors import translate_read_errors
from spaem.files.writing import write_bytes

BOX_COLUMNS = ("r0", "a0", "s0", "r1", "a1", "s1")
_DELIMITERS = ",;\t|"
_CASE_HEADINGS = (
    "case", "caseid", "casename", "subject", "subjectid", "participantid", "patient", "patientid", "id", "name",
)  # fmt: skip
_HEADING_SYNONYMS = {
    "file": "image", "filename": "image", "path": "image", "scan": "image", "trans": "transverse",
    "axial": "transverse", "sag": "sagittal", "t1w": "t1", "t2w": "t2", "pdw": "pd",
}  # fmt: skip
_PSA_UNITS = ("", "ng/ml", "ngml", "ug/l", "μg/l")
_LENGTH_UNITS = ("", "mm")
_LENGTH_HEADING = re.compile(r"(sagittal)?([ras][01]|spacing[ijk])|[raslp]|step")
_MISSING_VALUES = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
# Text that a spreadsheet would evaluate as a formula, or convert to a number, a date or a Boolean.
_REINTERPRETED_TEXT = re.compile(rf"(?is)\s*([-=+@'].*|true|false|(?=.*\d)([\d\s.,:/%$()-]|e[+-]?\d|{_MONTH})+)")


@dataclass(frozen=True)
class TableLines:
    """A CSV file's cells by line number, without blank lines. `heading_line_number` is the line of the headings."""

    lines: dict[int, list[str]]
    heading_line_number: int
    delimiter: str


@dataclass(frozen=True)
class TableRow:
    """One line's cells by normalised heading. `decimal_marks` are those that the file is known to use."""

    cells: dict[str, str]
    path: Path
    line_number: int
    decimal_marks: str

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}"

    def get_text(self, column: str) -> str:
        """Return the cell, or "" if there is no such column."""
        return unescape_cell(self.cells.get(column, ""))

    def get_number(self, column: str) -> float | None:
        """Return the cell's value, or None if it is blank. Raises `InputError` if it is not one definite number."""
        cell = re.sub(r"(?i)\s*(mm|ng/ml)$", "", self.get_text(column)).replace("−", "-").replace("–", "-")
        if cell.lower() in _MISSING_VALUES:
            return None
        # A length in a patient never reaches thousands of millimetres, but PSA does reach thousands.
        ambiguous = re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", cell) if column == "psa" else None
        if ambiguous and ambiguous[1] != self.decimal_marks:
            advice = "write it as 1234 or 1.2340"
            raise InputError(f"{self.location}: {cell} under {column} may be thousands or decimals; {advice}")
        if grouped := re.fullmatch(r"[+-]?\d{1,3}(?:(\s)\d{3}(?:[.,]\d+)?|([.,])\d{3}(?!\2)[.,]\d+)", cell):
            cell = cell.replace(grouped[1] or grouped[2], "")
        if not re.fullmatch(r"(?i)[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", cell):
            raise InputError(f"{self.location}: {cell!r} under {column} is not a number")
        return float(cell.replace(",", "."))

    def get_numbers(self, columns: Sequence[str]) -> list[float] | None:
        """Return the values of all `columns`, or None if all are blank."""
        values = {column: value for column in columns if (value := self.get_number(column)) is not None}
        if values and len(values) < len(columns):
            blank_column = next(column for column in columns if column not in values)
            raise InputError(f"{self.location}: no number under {blank_column}")
        return list(values.values()) or None

    def get_psa(self) -> tuple[float | None, str]:
        """Return the PSA in ng/mL, or None and a note: an unusable PSA must cost only the density."""
        cell = self.get_text("psa")
        if is_psa_limit(cell):
            return None, format_psa_limit_note(cell)
        try:
            psa = self.get_number("psa")
        except InputError as error:
            return None, f"No PSA density: {error}."
        if psa is not None and psa < 0:
            return None, f"No PSA density: {self.location}: a PSA cannot be {cell}."
        return psa, ""


def is_psa_limit(text: str) -> bool:
    """Return True if a laboratory result is only a bound, such as <0.1."""
    return bool(re.fullmatch(r"(?i)\s*(([<>≤≥]=?|less than|greater than)\s*[\d.,]+\s*(ng/ml)?|undetect\w*)\s*", text))


def format_psa_limit_note(text: str) -> str:
    return f"No PSA density: a PSA of {text.strip()} is a limit, not a value."


def read_table(path: Path | str, *required_headings: Collection[str]) -> list[TableRow]:
    """Return the rows below the first line that has all the headings of one of `required_headings`."""
    path = Path(path)
    table = read_table_lines(path, *required_headings)
    heading_cells = table.lines[table.heading_line_number]
    headings = _normalize_headings(heading_cells)
    used_headings = {heading for alternative in required_headings for heading in alternative}
    _check_headings(f"{path}, line {table.heading_line_number}", heading_cells, headings, used_headings)
    lines = {
        line_number: [cell.strip() for cell in cells]
        for line_number, cells in table.lines.items()
        if line_number > table.heading_line_number and cells != heading_cells
    }
    for line_number, cells in lines.items():
        if any(cells[len(headings) :]):
            cause = "more cells than headings; is a comma used as a decimal mark?"
            raise InputError(f"{path}, line {line_number}: {cause}")
    decimal_marks = _find_decimal_marks(lines.values(), table.delimiter)
    return [
        TableRow(dict(zip(headings, cells, strict=False)), path, line_number, decimal_marks)
        for line_number, cells in lines.items()
    ]


def read_table_lines(path: Path, *required_headings: Collection[str]) -> TableLines:
    """Return the uninterpreted cells of a UTF-8 file, split at the delimiter that separates `required_headings`."""
    with translate_read_errors(path):
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{path}: is not UTF-8 text; save it as CSV UTF-8") from error
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            numbered_lines = [(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise InputError(f"{path}: not a CSV file: {error}") from error
        lines = {line_number: cells for line_number, cells in numbered_lines if any(map(str.strip, cells))}
        for line_number, cells in lines.items():
            headings = set(_normalize_headings(cells))
            if any(headings.issuperset(alternative) for alternative in required_headings):
                return TableLines(lines, line_number, delimiter)
    expected = " or ".join(", ".join(alternative) for alternative in required_headings)
    raise InputError(f"{path}: no line has the headings {expected}; it must be a table saved as CSV UTF-8")


def write_table(path: Path | str, rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write `rows` as CSV, with `columns` first. Text that a spreadsheet would reinterpret gets an apostrophe."""
    headings = list(dict.fromkeys([*columns, *(key for row in rows for key in row)]))
    lines: list[Sequence[object]] = [headings, *([row.get(heading) for heading in headings] for row in rows)]
    write_bytes(path, encode_table([[format_spreadsheet_cell(value) for value in line] for line in lines]))


def encode_table(lines: Sequence[Sequence[str]]) -> bytes:
    """Return CSV. Non-ASCII text gets a byte-order mark, without which Excel decodes it wrongly."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(lines)
    text = buffer.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")


def format_spreadsheet_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and _REINTERPRETED_TEXT.fullmatch(value):
        return f"'{value}"
    return "" if value is None else str(value)


def unescape_cell(cell: str) -> str:
    """Return `cell` without a leading apostrophe or `="..."`, which keep text as text in a spreadsheet."""
    return re.sub(r"""^="(.*)"$|^'(.*)$""", r"\1\2", cell)


def _split_heading(cell: str) -> tuple[str, str]:
    """Return the name and the unit in a heading such as "PSA (ng/mL)", in lower case and without separators."""
    name, *unit = re.split(r"[(\[]|[ _](?=(?:[cm]m|ng[/_]?ml)$)", cell.strip().casefold().lstrip("#"), maxsplit=1)
    return "".join(split_words(name)), re.sub(r"[])\s_]", "", "".join(unit))


def _normalize_headings(cells: list[str]) -> list[str]:
    names = [_HEADING_SYNONYMS.get(name, name) for name, _ in map(_split_heading, cells)]
    case_heading = next((name for name in _CASE_HEADINGS if name in names), None)
    return ["case" if name == case_heading else name for name in names]


def _check_headings(location: str, cells: list[str], headings: list[str], used_headings: set[str]) -> None:
    for cell, heading in zip(cells, headings, strict=True):
        if heading in {*used_headings, *BOX_COLUMNS, "psa"} and headings.count(heading) > 1:
            raise InputError(f"{location}: two columns are headed {heading}")
        unit = _split_heading(cell)[1]
        if heading == "psa" and unit not in _PSA_UNITS:
            raise InputError(f"{location}: {cell.strip()!r} must be in ng/mL")
        if _LENGTH_HEADING.fullmatch(heading) and unit not in _LENGTH_UNITS:
            raise InputError(f"{location}: {cell.strip()!r} must be in mm")


def _find_decimal_marks(lines: Collection[list[str]], delimiter: str) -> str:
    """Return the marks in those numbers that cannot be grouped thousands, or else the delimiter's usual mark."""
    decimal = re.compile(r"[+-]?(?:\d*([.,])(?:\d{1,2}|\d{4,})|0([.,])\d+)")
    marks = {match[1] or match[2] for cells in lines for cell in cells if (match := decimal.fullmatch(cell))}
    return "".join(marks) or ("" if delimiter == ";" else ".")

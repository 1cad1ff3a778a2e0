"""Plain-text formatting of measurements and tables."""

from collections.abc import Sequence


def format_measurement(value: float | tuple[float, float] | None, number_format: str) -> str:
    """Return a number or a (low, high) range in `number_format`, or "-" for None."""
    if isinstance(value, tuple):
        return " to ".join(format(limit, number_format) for limit in value)
    return "-" if value is None else format(value, number_format)


def format_duration(seconds: float) -> str:
    """Return `seconds` in whole seconds or, from 100 s, in whole minutes."""
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def format_table(table: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row of `table`, with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]

"""Small SVG plots for browsers, Markdown pages and print."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from html import escape

import numpy as np
from numpy.typing import ArrayLike

from spaem.pictures.views import get_class_colour

_SERIES_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _HEIGHT = 580, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 410, 34, 270


def line_plot(
    x: ArrayLike,
    series: Mapping[str, ArrayLike],
    *,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    log: bool = False,
    dashed: Collection[str] = (),
) -> str:
    """Return an SVG with a line over the (n,) values `x` for each (n,) item of `series`. NaN points are omitted.

    With `log`, both axes are logarithmic. The series named in `dashed` are drawn dashed and without markers.
    """
    x_values, rows = np.asarray(x, float), np.array(list(series.values()), float)
    to_x, x_ticks = _create_axis(x_values, _LEFT, _RIGHT, log)
    to_y, y_ticks = _create_axis(rows, _BOTTOM, _TOP, log)
    elements = []
    for series_index, (name, y_values) in enumerate(zip(series, rows, strict=True)):
        points = [
            (to_x(point_x), to_y(point_y))
            for point_x, point_y in zip(x_values, y_values, strict=True)
            if _is_plottable(np.array([point_x, point_y]), log).all()
        ]
        colour = _get_series_colour(series_index)
        path = " ".join(f"{point_x:.1f},{point_y:.1f}" for point_x, point_y in points)
        dashes = ' stroke-dasharray="5 4"' if name in dashed else ""
        elements.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"{dashes}/>')
        if name not in dashed:
            elements += [
                f'<circle cx="{point_x:.1f}" cy="{point_y:.1f}" r="2.5" fill="{colour}"/>'
                for point_x, point_y in points
            ]
    return _render_figure(elements, x_ticks, y_ticks, list(series), title, x_label, y_label)


def bar_plot(
    groups: Sequence[str], series: Mapping[str, ArrayLike], *, title: str = "", x_label: str = "", y_label: str = ""
) -> str:
    """Return an SVG with one bar per item of `series` in each of `groups`. Bars start at zero, and NaN is omitted."""
    rows = np.array(list(series.values()), float)
    to_y, y_ticks = _create_axis(np.append(rows, 0), _BOTTOM, _TOP, False)
    group_width = (_RIGHT - _LEFT) / len(groups)
    bar_width = 0.8 * group_width / len(rows)
    elements = []
    for series_index, group in np.argwhere(np.isfinite(rows)):
        left = _LEFT + (group + 0.1) * group_width + series_index * bar_width
        top, bottom = sorted((to_y(0), to_y(rows[series_index, group])))
        geometry = f'x="{left:.1f}" y="{top:.1f}" width="{bar_width:.1f}" height="{bottom - top:.1f}"'
        elements.append(f'<rect {geometry} fill="{_get_series_colour(series_index)}"/>')
    x_ticks = [(_LEFT + (group + 0.5) * group_width, name) for group, name in enumerate(groups)]
    return _render_figure(elements, x_ticks, y_ticks, list(series), title, x_label, y_label)


def scatter_plot(
    x: ArrayLike,
    series: Mapping[str, ArrayLike],
    names: Sequence[str],
    *,
    ringed: Sequence[bool] = (),
    title: str = "",
    x_label: str = "",
    y_label: str = "",
) -> str:
    """Return an SVG with a point per case in each of `series`, in the class colours.

    `x`, each series, the tooltips `names` and the highlights `ringed` all have one item per case.
    """
    x_values, rows = np.asarray(x, float), np.array(list(series.values()), float)
    to_x, x_ticks = _create_axis(x_values, _LEFT, _RIGHT, False)
    to_y, y_ticks = _create_axis(rows, _BOTTOM, _TOP, False)
    colours, elements = [f"#{bytes(get_class_colour(series_index)).hex()}" for series_index in range(len(rows))], []
    for series_index, index in np.argwhere(np.isfinite(rows)):
        ring = ' stroke="black" stroke-width="1.5"' if ringed and ringed[index] else ""
        position = f'cx="{to_x(x_values[index]):.1f}" cy="{to_y(rows[series_index, index]):.1f}"'
        tooltip = f"<title>{escape(names[index])}</title>"
        elements.append(f'<circle {position} r="3.5" fill="{colours[series_index]}"{ring}>{tooltip}</circle>')
    return _render_figure(elements, x_ticks, y_ticks, list(series), title, x_label, y_label, colours)


def _get_series_colour(series_index: int) -> str:
    return _SERIES_COLOURS[series_index % len(_SERIES_COLOURS)]


def _is_plottable(values: np.ndarray, log: bool) -> np.ndarray:
    return np.isfinite(values) & ((values > 0) | (not log))


def _create_axis(
    values: np.ndarray, start: float, stop: float, log: bool
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """Return the function from data values to SVG coordinates, and the coordinate and text of each tick."""
    scale: Callable[[float], float] = math.log10 if log else float
    plotted = values[_is_plottable(values, log)]
    low, high = (scale(plotted.min()), scale(plotted.max())) if plotted.size else (0, 1)
    min_step = (high - low or abs(high) or 1) / 6
    steps = (factor * 10.0 ** math.floor(math.log10(min_step)) for factor in (1, 2, 5, 10))
    step = 1 if log else next(step for step in steps if step >= min_step)
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)

    def to_position(value: float) -> float:
        return start + (scale(value) / step - first) / (last - first) * (stop - start)

    ticks = [10.0**count if log else count * step for count in range(first, last + 1)]
    return to_position, [(to_position(tick), f"{tick:g}") for tick in ticks]


def _render_text(x: float, y: float, text: str, anchor: str = "middle", attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{attributes}>{escape(text)}</text>'


def _render_figure(
    elements: list[str],
    x_ticks: list[tuple[float, str]],
    y_ticks: list[tuple[float, str]],
    names: list[str],
    title: str,
    x_label: str,
    y_label: str,
    colours: Sequence[str] = _SERIES_COLOURS,
) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _render_text(_LEFT, _TOP - 14, title, "start", ' font-weight="bold"'),
        _render_text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, x_label),
        _render_text(-(_TOP + _BOTTOM) / 2, 16, y_label, attributes=' transform="rotate(-90)"'),
        *(_render_text(x, _BOTTOM + 17, text) for x, text in x_ticks),
    ]
    for y, text in y_ticks:
        parts += [f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#ddd"/>', _render_text(_LEFT - 6, y + 4, text, "end")]
    for series_index, name in enumerate(names):
        y = _TOP + 18 * series_index
        parts.append(
            f'<path d="M{_RIGHT + 12} {y}h14" stroke="{colours[series_index % len(colours)]}" stroke-width="6"/>'
        )
        parts.append(_render_text(_RIGHT + 31, y + 4, name, "start"))
    return "\n".join([*parts, *elements, "</svg>\n"])

"""The one-page report of a result. Its HTML is simple enough for Qt and the DICOM export to convert it to PDF."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.editing.ends import find_labelled_slices, find_long_axis
from spaem.measure import Diameter, Report
from spaem.measure.approval import format_approval_status
from spaem.measure.extent import get_organ_axes
from spaem.pictures.diameters import DIAMETER_COLOURS, find_diameter_slice, render_diameter_plane
from spaem.pictures.pages import render_colour_legend, render_html_page, render_image_tag
from spaem.pictures.redaction import get_frame_axis, redact_burned_in_text
from spaem.pictures.sections import SCALE_BAR_MM, render_sections
from spaem.pictures.views import ColourMap, get_class_colour, png_bytes, three_views

PAGE_WIDTH_PX = 680
"""The width of the page's content in CSS pixels, which is 180 mm."""
_ROW_COUNT, _COLUMN_COUNT, _TILE_SIZE_PX, _HEAD_VIEW_SIZE_PX = 2, 4, 400, 440
_SCALE_BAR_CAPTION = f"The bar is {SCALE_BAR_MM} mm."

type _LabelledScans = Sequence[tuple[Image, Image]]
"""One scan and its labelmap, or two for a pair of stills."""


def report_page(
    report: Report,
    image: Image,
    labels: Image,
    title: str | None = None,
    colours: ColourMap | None = None,
    identity: Mapping[str, str] | None = None,
    axes: np.ndarray | None = None,
    defaults: Mapping[str, object] | None = None,
    second: tuple[Image, Image] | None = None,
) -> str:
    """Return a self-contained HTML page with the flags, measurements, slices and settings of a result.

    `identity` maps headings to the patient's and study's identifiers. Without it, the page names no patient, scan or
    reader. With the organ's (3, 3) `axes`, slices are ordered from apex to base. Settings that equal their `defaults`
    are omitted. For a pair of stills, `second` is the other still and its labelmap.
    """
    names = {structure.value: structure.name for structure in report.structures if structure.value is not None}
    colours = {value: (colours or {}).get(value, get_class_colour(index)) for index, value in enumerate(names)}
    scans = [(image, labels), second] if second else [(image, labels)]
    if report.tissue:
        pixels = three_views(image, labels, size=_HEAD_VIEW_SIZE_PX, colours=colours)
        caption = "" if image.is_2d else "Axial, coronal and sagittal."
    elif image.is_2d:
        pixels, caption = render_stills(report, scans, 2 * _TILE_SIZE_PX, colours), _describe_stills(report, scans)
    else:
        pixels, caption = _render_sweep(report, image, labels, colours, axes)
    scan_names = list(dict.fromkeys(scan.name for scan, _ in scans))
    messages = [flag.message for flag in report.flags]
    if identity is None:
        identifiers = []
        for name in scan_names:
            messages = [message.replace(f"{name}: ", "") for message in messages]
    else:
        identifiers = [*identity.items(), ("Scan", " and ".join(scan_names))]
    legend = [(name, colours[value]) for value, name in names.items()]
    legend += [(name.capitalize(), DIAMETER_COLOURS[name]) for name in _get_reported_diameters(report)]
    image_width = PAGE_WIDTH_PX // 2 if image.is_2d and not second else PAGE_WIDTH_PX
    elements = [
        f"<p>{' &nbsp; '.join(f'{escape(name)}:&nbsp;<b>{escape(text)}</b>' for name, text in identifiers)}</p>",
        _render_review_status(report, names_reader=identity is not None),
        *(f'<p class="flagged"><b>Warning:</b> {escape(message)}</p>' for message in messages),
        *map(_render_table, _build_tables(report)),
        f"<p>{render_image_tag(png_bytes(pixels), 'The result on the scan', image_width)}</p>",
        f'<p class="small">{caption} {render_colour_legend(legend)}</p>',
        f'<p class="small">{escape(_describe_settings(report, scans, defaults or {}))}</p>',
    ]
    subject = "Brain volumes" if report.tissue else f"{report.total.name} {'area' if report.is_2d else 'volume'}"
    return render_html_page(title or subject, "\n".join(elements), report.version, "report")


def render_stills(report: Report, scans: _LabelledScans, size: int, colours: ColourMap) -> np.ndarray:
    """Return a uint8 RGB picture of a still, or of a pair with the transverse still first, with outlines and diameters.

    Each still is `size` pixels square, plus a 2-pixel border.
    """
    # A still's header describes every view as transverse, so its orientation letters would be wrong for a sagittal one.
    has_orientation = not report.views and report.details.get("view") != "sagittal"
    tiles = []
    for index, (scan, scan_labels) in enumerate(scans):
        image, labels = redact_burned_in_text(scan), _resample_labels(scan_labels, scan)
        if report.views:  # A pair is measured as a single structure.
            labels = labels.with_array(labels.array != 0)
            colours = {1: next(iter(colours.values()), get_class_colour(0))}
        diameters = {name: line for name, line in _get_reported_diameters(report).items() if line.picture == index}
        axis, has_scale = get_frame_axis(image), not scan_labels.uncalibrated
        tiles.append(render_diameter_plane(image, labels, diameters, axis, size, colours, has_scale, has_orientation))
    return _join_tiles([tiles[::-1] if _is_sagittal_first(report) else tiles])


def _render_sweep(
    report: Report, image: Image, labels: Image, colours: ColourMap, axes: np.ndarray | None
) -> tuple[np.ndarray, str]:
    """Return a grid of evenly spaced slices through the organ, with the planes of its diameters, and the caption."""
    has_scale, labels = not labels.uncalibrated, _resample_labels(labels, image)
    organ_axes = get_organ_axes(image, axes)
    slice_axis, is_apex_first = find_long_axis(image, organ_axes)
    labelled = find_labelled_slices(labels, slice_axis) if labels.array.any() else np.arange(image.shape[slice_axis])
    indices = np.unique(
        np.rint(np.linspace(labelled[0], labelled[-1], _ROW_COUNT * _COLUMN_COUNT)).astype(int)
    ).tolist()
    if not is_apex_first:
        indices.reverse()
    planes = {}
    if diameters := _get_reported_diameters(report):
        sagittal_axis, _ = find_long_axis(image, organ_axes[:, ::-1])
        names_by_axis = {slice_axis: ["width"], sagittal_axis: ["height", "length"]}
        planes = {axis: {name: diameters[name] for name in names} for axis, names in names_by_axis.items()}

    # Burned-in text is legible only in whole frames, so only the frames that are drawn are searched for it.
    frame_axis = get_frame_axis(image)
    frame_indices = set(indices) if slice_axis == frame_axis else set()
    if frame_axis in planes:
        frame_indices.add(find_diameter_slice(image, planes[frame_axis], frame_axis))
    image = redact_burned_in_text(image, frame_indices)

    tiles = render_sections(image, labels, slice_axis, indices, _TILE_SIZE_PX, colours, has_scale)
    blank_tile = np.full_like(tiles[0], 255)
    tiles += [blank_tile] * (_ROW_COUNT * _COLUMN_COUNT - len(tiles) if planes else -len(tiles) % _COLUMN_COUNT)
    rows = [tiles[start : start + _COLUMN_COUNT] for start in range(0, len(tiles), _COLUMN_COUNT)]
    for row, (axis, plane_diameters) in zip(rows, planes.items(), strict=False):
        row.append(render_diameter_plane(image, labels, plane_diameters, axis, _TILE_SIZE_PX, colours, has_scale))
    slice_numbers = ", ".join(str(index + 1) for index in indices)
    order = "" if axes is None else ", from apex to base"
    sentences = [f"Slices {slice_numbers} of {image.shape[slice_axis]}{order}."]
    if planes:
        sentences.append("On the right, the widest transverse plane and the mid-sagittal one.")
    if has_scale:
        sentences.append(_SCALE_BAR_CAPTION)
    return _join_tiles(rows), " ".join(sentences)


def _describe_stills(report: Report, scans: _LabelledScans) -> str:
    sentences = []
    if report.views:
        sentences.append("Transverse and sagittal; the volume is that of a shape model fitted to both outlines.")
    if any(not labels.uncalibrated for _, labels in scans):
        sentences.append(_SCALE_BAR_CAPTION)
    return " ".join(sentences)


def _is_sagittal_first(report: Report) -> bool:
    return report.views[:1] == ("sagittal",)


def _get_reported_diameters(report: Report) -> dict[str, Diameter]:
    """Return the diameters whose lengths are not withheld."""
    return {name: diameter for name, diameter in report.diameters.items() if report.total.diameters_mm.get(name)}


def _resample_labels(labels: Image, image: Image) -> Image:
    return image.with_array(resample(labels, image, nearest=True))


def _join_tiles(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    border = ((2, 2), (2, 2), (0, 0))
    return np.vstack([np.hstack([np.pad(tile, border, constant_values=255) for tile in row]) for row in rows])


def _render_review_status(report: Report, names_reader: bool) -> str:
    sentences = [f"<b>{escape(format_approval_status(report.approval, named=names_reader))}.</b>"]
    if report.details.get("edited_by_hand"):
        sentences.append("Corrected by hand.")
    if report.details.get("dragged"):
        sentences.append("Diameters placed by hand.")
    return f"<p>{' '.join(sentences)}</p>"


def _build_tables(report: Report) -> list[list[list[str]]]:
    """Return the report's tables, with the PSA added. The table of a single structure is transposed."""
    main_table, *other_tables = report.to_tables()
    if len(main_table) == 2:
        (_, *headings), (name, *cells) = main_table
        main_table = [[name, ""], *map(list, zip(headings, cells, strict=True))]
        main_table += [] if report.psa is None else [["PSA (ng/mL)", f"{report.psa:g}"]]
    elif report.psa is not None:  # As a row of the main table, it would stand under the heading of the volume.
        other_tables.insert(0, [[f"PSA (ng/mL): {report.psa:g}"]])
    return [main_table, *other_tables]


def _describe_settings(report: Report, scans: _LabelledScans, defaults: Mapping[str, object]) -> str:
    """Return the spacing and the settings as one line, omitting settings that are off, automatic or at the default."""
    spacings = " and ".join(
        "unknown"
        if labels.uncalibrated
        else " × ".join(f"{step:.3g}" for step in image.spacing[np.greater(image.shape, 1)][::-1]) + " mm"
        for image, labels in (scans[::-1] if _is_sagittal_first(report) else scans)
    )
    values = {name: report.details.get(name) for name in ("prior", "box", "points", "alpha", "beta")}
    values |= {name: value for name, value in report.settings.items() if value not in (None, defaults.get(name))}
    phrases = [
        _format_setting(name, value)
        for name, value in values.items()
        if value or (name.startswith("alpha") and value is not None)
    ]
    return f"Spacing {spacings}. Settings: {'; '.join(phrases)}." if phrases else f"Spacing {spacings}."


def _format_setting(name: str, value: object) -> str:
    name = name.replace("_", " ").replace("alpha", "α").replace("beta", "β")
    match value:
        case True:
            return name
        case list() | tuple():
            return f"{name}: {', '.join(map(str, value))}"
        case float():
            return f"{name}: {value:.3g}"
    return f"{name}: {value}"


def _render_table(table: Sequence[Sequence[str]]) -> str:
    rows = _render_row("th", table[0]) + "".join(_render_row("td", row) for row in table[1:])
    return f'<table width="100%" cellspacing="0" cellpadding="2">{rows}</table>'


def _render_row(tag: str, cells: Sequence[str]) -> str:
    elements = (
        f'<{tag} align="{"right" if index else "left"}">{escape(cell)}</{tag}>' for index, cell in enumerate(cells)
    )
    return f"<tr>{''.join(elements)}</tr>"

"""A report as rich text for the panel."""

import html
from itertools import zip_longest

from slicer.i18n import tr as _

from spaem.measure import Report
from SpAEMCommonLib import widgets


def formatReport(report: Report, reportIfApproved: Report | None) -> str:
    """`reportIfApproved` has the measurements that an approval would release. They are shown, marked as withheld."""
    if not reportIfApproved:
        return _formatMeasurements(report)
    notice = html.escape(_("Withheld: not reported or exported unless you check the outline and approve it."))
    return (
        f'<div style="color:{widgets.WARNING_COLOUR}"><b>{notice}</b>'
        f"<div>{_formatMeasurements(reportIfApproved, _('withheld'))}</div></div>"
    )


def _formatMeasurements(report: Report, mark: str = "") -> str:
    table = _formatTissues(report) if report.tissue else _formatOrgan(report, mark)
    others = [
        _formatSize(structure.name, structure.volume_ml, structure.area_mm2) for structure in report.other_structures
    ]
    return table + _formatColumns(others) if others else table


def _formatTissues(report: Report) -> str:
    totals = [f"{name}: <b>{volume}</b> mL" for name, volume, *_sides in report.to_brain_table()[1:3]]
    return widgets.formatTableHtml(report.to_table()) + (f"<p>{' &nbsp; '.join(totals)}</p>" if report.brain_ml else "")


def _formatOrgan(report: Report, mark: str) -> str:
    """The whole organ's size is the headline. Its other measurements and its zones follow in two columns."""
    headings, *rows = report.to_table()
    (_structure, sizeHeading, *otherHeadings), (name, size, *otherCells) = headings, rows[-1]
    cells = list(zip(otherHeadings, otherCells, strict=True))
    headline = f"{name}, {sizeHeading[0].lower()}{sizeHeading[1:]}: {size}" + (f" ({mark})" if mark else "")
    sizeRange = " &nbsp; {}: {}".format(*map(html.escape, cells.pop(0))) if report.total.volume_range_ml else ""
    if len(report.structures) > 1:
        cells = [(heading, cell) for heading, cell in cells if cell != f"{1:.1%}"]  # The total's fraction of itself.
        for zone in report.structures:
            cells.append(_formatSize(zone.name, zone.volume_ml, zone.area_mm2))
            if zone.psa_density is not None:
                cells.append((_("{name} density").format(name=zone.name), f"{zone.psa_density:.3f}"))
    return f"<big><b>{html.escape(headline)}</b></big>{sizeRange}{_formatColumns(cells)}"


def _formatSize(name: str, volumeMl: float | None, areaMm2: float | None) -> tuple[str, str]:
    if areaMm2 is not None:
        return f"{name} (mm²)", f"{areaMm2:.0f}"
    return (name, "-") if volumeMl is None else (f"{name} (mL)", f"{volumeMl:.{1 if volumeMl >= 10 else 2}f}")


def _formatColumns(cells: list[tuple[str, str]]) -> str:
    pairs = [f'<td>{html.escape(heading)}</td><td align="right">{html.escape(cell)}</td>' for heading, cell in cells]
    rowCount = (len(pairs) + 1) // 2
    rows = (
        f'<tr>{left}<td width="16"></td>{right}</tr>'
        for left, right in zip_longest(pairs[:rowCount], pairs[rowCount:], fillvalue="")
    )
    return f'<table width="100%" cellspacing="2">{"".join(rows)}</table>'

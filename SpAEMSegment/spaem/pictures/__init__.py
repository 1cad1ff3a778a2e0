"""Renderings of results: slices with the outline, SVG plots and self-contained HTML pages."""

from spaem.pictures.pages import NOTICE, Tile, contact_sheet
from spaem.pictures.plots import bar_plot, line_plot, scatter_plot
from spaem.pictures.report import report_page
from spaem.pictures.views import get_class_colour, png_bytes, render_slice_strip, three_views

__all__ = [
    "NOTICE",
    "Tile",
    "bar_plot",
    "contact_sheet",
    "get_class_colour",
    "line_plot",
    "png_bytes",
    "render_slice_strip",
    "report_page",
    "scatter_plot",
    "three_views",
]

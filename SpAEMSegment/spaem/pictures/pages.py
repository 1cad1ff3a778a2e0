"""Self-contained HTML pages. They load no resources, run no scripts, and escape all user text."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from spaem import __version__
from spaem.pictures.views import get_class_colour

NOTICE = "SpAEM is research software, not a medical device. Check the result on every slice before you use it."

_STYLE = """
@page { margin: 14mm }
body { font: 10pt/1.35 sans-serif; color: #111; background: white; margin: 0; padding: 1em; print-color-adjust: exact }
h1 { font-size: 15pt; margin: 0 0 .4em } h2 { font-size: 10pt; margin: 1em 0 .2em }
h1, p, td, figcaption { overflow-wrap: anywhere } p { margin: .4em 0 }
img { max-width: 100%; max-height: 110mm }
table { border-collapse: collapse; width: 100%; margin: .6em 0 }
th, td { border-bottom: 1px solid #bbb; padding: .25em .5em; text-align: right }
th:first-child, td:first-child { text-align: left }
figure { margin: 0; padding: 4px; border: 2px solid #ddd; break-inside: avoid }
.report { max-width: 182mm }
.sheet { display: grid; grid-template-columns: repeat(auto-fill, minmax(380px, 1fr)); gap: 8px }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(900px, 100%), 1fr)) }
.layers { display: grid; justify-content: start } .layers img { grid-area: 1 / 1 }
#overlay, #overlay + label { position: fixed; top: 1.2em; right: 6em; z-index: 1 }
#overlay + label { right: 1em; width: 5em; background: white }
#overlay:not(:checked) ~ .sheet img + img { visibility: hidden }
.flagged { border: 2px solid #b3261e; background: #fdf0ee; padding: 4px }
.small { font-size: 8pt } .footer { margin-top: 1.2em; border-top: 1px solid #bbb; padding-top: .4em }
"""


@dataclass(frozen=True)
class Tile:
    """One case of a contact sheet. A failed case has no `png`. The reader can hide the `overlay` PNG."""

    caption: str
    png: bytes | None = None
    lines: Sequence[str] = ()
    flagged: bool = False
    overlay: bytes | None = None


def contact_sheet(tiles: Iterable[Tile], title: str = "", names: Sequence[str] = (), plot: str = "") -> str:
    """Return an HTML page of captioned pictures, with the flagged ones first and otherwise in the given order.

    `names` are the classes in the order of their colours. `plot` is an SVG that is shown above the pictures.
    """
    sorted_tiles = sorted(tiles, key=lambda tile: not tile.flagged)
    figures = "\n".join(
        ('<figure class="flagged">' if tile.flagged else "<figure>")
        + '<div class="layers">'
        + "".join(render_image_tag(png, tile.caption) for png in (tile.png, tile.overlay) if png)
        + "</div>"
        + f"<figcaption><b>{'Check: ' if tile.flagged else ''}{escape(tile.caption)}</b>"
        + "".join(f"<br>{escape(line)}" for line in tile.lines)
        + "</figcaption></figure>"
        for tile in sorted_tiles
    )
    legend = render_colour_legend((name, get_class_colour(index)) for index, name in enumerate(names))
    summary = (
        f"<p>Cases: {len(sorted_tiles)}. To check: {sum(tile.flagged for tile in sorted_tiles)}. &nbsp; {legend}</p>"
    )
    has_overlays = any(tile.overlay for tile in sorted_tiles)
    checkbox = (
        '<input type="checkbox" id="overlay" checked><label for="overlay">Overlay</label>' if has_overlays else ""
    )
    sheet = f'<div class="sheet{" wide" if has_overlays else ""}">{figures}</div>'
    return render_html_page(title or "SpAEM results", f"{summary}{plot}{checkbox}{sheet}", __version__)


def render_colour_legend(entries: Iterable[tuple[str, Sequence[int]]]) -> str:
    """Return HTML with a coloured square for each (name, RGB colour) in `entries`."""
    return " &nbsp; ".join(
        f'<span style="color: #{bytes(colour).hex()}">■</span> {escape(name)}' for name, colour in entries
    )


def render_image_tag(png: bytes, description: str, width: int = 0) -> str:
    """Return an `img` element that embeds `png`. `width` is in CSS pixels, or 0 for the natural width."""
    width_attribute = f' width="{width}"' if width else ""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{escape(description)}"{width_attribute} src="{source}">'


def render_html_page(title: str, body: str, version: str, body_class: str = "") -> str:
    """Return an ASCII HTML document with the HTML `body`, and a footer with the notice and `version`."""
    document = (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{escape(title)}</title>\n'
        f'<style>{_STYLE}</style></head>\n<body class="{body_class}"><h1>{escape(title)}</h1>\n{body}\n'
        f"<p class='small footer'>{NOTICE} Version {escape(version)}.</p></body></html>\n"
    )
    # ASCII is read correctly in any encoding, and character references can hold a file name that is not valid Unicode.
    return document.encode("ascii", "xmlcharrefreplace").decode()

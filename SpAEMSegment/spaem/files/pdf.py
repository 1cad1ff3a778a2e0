"""Conversion of SpAEM's own HTML report to PDF, without Qt or a browser.

It understands what the report uses: headings, paragraphs with bold or coloured text, tables and embedded images.
The text is set in PDF's standard fonts, so it is searchable and no font is embedded.
"""

import base64
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from html.parser import HTMLParser
from typing import override

_PAGE_WIDTH, _PAGE_HEIGHT, _MARGIN = 595, 842, 42  # A4, in points.
_TEXT_WIDTH = _PAGE_WIDTH - 2 * _MARGIN
_POINTS_PER_PIXEL = 0.75
_MAX_IMAGE_HEIGHT = 312
_LINE_SPACING = 1.3
_JPEG_QUALITY = 92
_BLACK, _WARNING_RED = (0, 0, 0), (179, 38, 30)
_FONTS = ("Helvetica", "Helvetica-Bold", "Symbol", "ZapfDingbats")
_SYMBOLS = {"α": (2, b"a"), "β": (2, b"b"), "≥": (2, b"\xb3"), "≤": (2, b"\xa3"), "■": (3, b"n")}
"""Characters outside Windows-1252, each with the index of a font that has it and its code there."""
_SUBSTITUTES = str.maketrans("−ŁłĐđı", "-LlDdi")


@dataclass(frozen=True)
class _Run:
    """Text in one style. `size` is in points, and `colour` is RGB from 0 to 255."""

    text: str = ""
    size: float = 10
    is_bold: bool = False
    colour: tuple[int, ...] = _BLACK


@dataclass
class _Layout:
    """The content streams of the pages so far, their JPEG images, and the height at which the next block starts."""

    pages: list[list[bytes]] = field(default_factory=lambda: [[]])
    images: list[tuple[int, int, bytes]] = field(default_factory=list)
    y: float = _PAGE_HEIGHT - _MARGIN

    def reserve_height(self, height: float) -> float:
        """Return the top of a new block, which starts a page if it does not fit on the current one."""
        if self.y - height < _MARGIN:
            self.pages.append([])
            self.y = _PAGE_HEIGHT - _MARGIN
        self.y -= height
        return self.y + height

    def add_paragraph(self, runs: list[_Run]) -> None:
        for line in _wrap_runs(runs, _TEXT_WIDTH):
            top = self.reserve_height(_LINE_SPACING * line[0].size)
            self.pages[-1].append(_encode_line(line, _MARGIN, top - line[0].size))
        self.y -= 4

    def add_table(self, rows: list[list[_Run]]) -> None:
        """The first column is aligned left, and the others, which share the remaining width equally, right."""
        column_count = max(map(len, rows))
        size = 9 if column_count <= 6 else 7
        first_width = min(max(_estimate_width(replace(row[0], size=size)) for row in rows) + 6, _TEXT_WIDTH / 3)
        other_width = (_TEXT_WIDTH - first_width) / max(column_count - 1, 1)
        for row in rows:
            cells = [
                list(_wrap_runs([replace(cell, size=size)], other_width - 3 if index else first_width))
                for index, cell in enumerate(row)
            ]
            top = self.reserve_height(_LINE_SPACING * size * max(map(len, cells)) + 2)
            for index, lines in enumerate(cells):
                right_edge = _MARGIN + first_width + index * other_width
                for line_index, line in enumerate(lines):
                    x = right_edge - sum(map(_estimate_width, line)) if index else _MARGIN
                    self.pages[-1].append(_encode_line(line, x, top - size * (1 + _LINE_SPACING * line_index) - 1))
            self.pages[-1].append(b"0.73 g %d %.2f %d 0.4 re f" % (_MARGIN, self.y, _TEXT_WIDTH))
        self.y -= 8

    def add_image(self, content: bytes, width_px: int) -> None:
        import PIL.Image

        image = PIL.Image.open(io.BytesIO(content)).convert("RGB")
        image.save(jpeg := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        width = min((width_px or image.width) * _POINTS_PER_PIXEL, _TEXT_WIDTH)
        height = min(width * image.height / image.width, _MAX_IMAGE_HEIGHT)
        bottom = self.reserve_height(height) - height
        placement = (height * image.width / image.height, height, _MARGIN, bottom, len(self.images))
        self.pages[-1].append(b"q %.2f 0 0 %.2f %d %.2f cm /I%d Do Q" % placement)
        self.images.append((image.width, image.height, jpeg.getvalue()))


class _ReportParser(HTMLParser):
    """Adds each block to `layout` at its end tag."""

    def __init__(self) -> None:
        super().__init__()
        self.layout = _Layout()
        self._styles: list[tuple[str, _Run]] = []  # The open text elements.
        self._runs: list[_Run] = []
        self._rows: list[list[_Run]] = []

    @override
    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        if tag == "img":
            content = base64.b64decode(attributes["src"].partition(",")[2])
            self.layout.add_image(content, int(attributes.get("width", 0)))
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("h1", "h2", "p", "th", "td", "b", "span"):
            style, classes = self._styles[-1][1] if self._styles else _Run(), attributes.get("class", "").split()
            colour = re.search(r"color: *#(\w{6})", attributes.get("style", ""))
            inherited_colour = _WARNING_RED if "flagged" in classes else style.colour
            style = _Run(
                size=15 if tag == "h1" else 8 if "small" in classes else style.size,
                is_bold=style.is_bold or tag in ("h1", "h2", "th", "b"),
                colour=tuple(bytes.fromhex(colour[1])) if colour else inherited_colour,
            )
            self._styles.append((tag, style))

    @override
    def handle_data(self, data: str) -> None:
        if self._styles:
            self._runs.append(replace(self._styles[-1][1], text=data))

    @override
    def handle_endtag(self, tag: str) -> None:
        if tag == "table":
            self.layout.add_table(self._rows)
            self._rows = []
        elif self._styles and self._styles[-1][0] == tag:
            style = self._styles.pop()[1]
            if tag in ("th", "td"):
                self._rows[-1].append(replace(style, text="".join(run.text for run in self._runs)))
                self._runs = []
            elif not self._styles:
                self.layout.add_paragraph(self._runs)
                self._runs = []


def convert_html_to_pdf(html: str) -> bytes:
    """Return `html`, a page from `spaem.pictures.report_page`, as a PDF file of A4 pages."""
    parser = _ReportParser()
    parser.feed(html)
    pages, images = parser.layout.pages, parser.layout.images
    fonts = b"".join(
        b"/F%d<</Type/Font/Subtype/Type1/BaseFont/%s%s>>"
        % (index, name.encode(), b"/Encoding/WinAnsiEncoding" if name.startswith("Helvetica") else b"")
        for index, name in enumerate(_FONTS)
    )
    # Objects are numbered from 1: the catalogue, the page tree, the images, and then each page with its content.
    page_numbers = range(3 + len(images), 3 + len(images) + 2 * len(pages), 2)
    image_names = b"".join(b"/I%d %d 0 R" % (index, 3 + index) for index in range(len(images)))
    page_references = b" ".join(b"%d 0 R" % number for number in page_numbers)
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%s]/MediaBox[0 0 %d %d]/Resources<</Font<<%s>>/XObject<<%s>>>>>>"
        % (len(pages), page_references, _PAGE_WIDTH, _PAGE_HEIGHT, fonts, image_names),
    ]
    for width, height, jpeg in images:
        entries = b"/Subtype/Image/Width %d/Height %d/ColorSpace/DeviceRGB/BitsPerComponent 8/Filter/DCTDecode"
        objects.append(_encode_stream(jpeg, entries % (width, height)))
    for number, operations in zip(page_numbers, pages, strict=True):
        objects += [
            b"<</Type/Page/Parent 2 0 R/Contents %d 0 R>>" % (number + 1),
            _encode_stream(b"\n".join(operations)),
        ]
    return _encode_file(objects)


def _estimate_width(run: _Run) -> float:
    """Return the width in points, from classes of Helvetica's widths. It is exact for numbers."""
    classes = ((" \xa0.,:;!/'iIjlft", 0.278), ("()-r²", 0.333), ("mwMW%", 0.86), ("L", 0.556))
    widths = (
        next((width for members, width in classes if character in members), 0.71 if character.isupper() else 0.556)
        for character in run.text
    )
    return sum(widths) * run.size * (1.05 if run.is_bold else 1)


def _wrap_runs(runs: list[_Run], max_width: float) -> Iterator[list[_Run]]:
    """Yield lines of words. A word that is longer than a line is split."""
    line: list[_Run] = []
    line_width = 0.0
    for run in runs:
        max_length = max(int(max_width / (0.6 * run.size)), 12)
        for text in re.findall(rf"[ \n]*[^ \n]{{1,{max_length}}}| +$", run.text):
            word = replace(run, text=re.sub(r"^[ \n]+", " ", text))
            if line and line_width + _estimate_width(word) > max_width:
                yield line
                line, line_width = [], 0.0
            line.append(word if line else replace(word, text=word.text.lstrip()))
            line_width += _estimate_width(line[-1])
    if line:
        yield line


def _encode_line(line: list[_Run], x: float, y: float) -> bytes:
    operations = [b"BT %.2f %.2f Td" % (x, y)]
    for run in line:
        operations.append(b"%.3f %.3f %.3f rg" % tuple(channel / 255 for channel in run.colour))
        for text in filter(None, re.split(f"([{''.join(_SYMBOLS)}])", run.text)):
            font_index, codes = _SYMBOLS.get(text) or (int(run.is_bold), b"".join(map(_encode_character, text)))
            operations.append(b"/F%d %g Tf <%s> Tj" % (font_index, run.size, codes.hex().encode()))
    return b" ".join([*operations, b"ET"])


def _encode_character(character: str) -> bytes:
    """Return its code in Windows-1252, or else that of its base letter, or else a question mark."""
    base = unicodedata.normalize("NFKD", character.translate(_SUBSTITUTES))[0]
    return character.encode("cp1252", "ignore") or base.encode("cp1252", "replace")


def _encode_stream(content: bytes, entries: bytes = b"") -> bytes:
    return b"<<%s/Length %d>>\nstream\n%s\nendstream" % (entries, len(content), content)


def _encode_file(objects: list[bytes]) -> bytes:
    content, offsets = bytearray(b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n"), []
    for number, body in enumerate(objects, 1):
        offsets.append(len(content))
        content += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    table = b"".join(b"%010d 00000 n \n" % offset for offset in offsets)
    trailer = b"trailer\n<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, len(content))
    return bytes(content) + b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1) + table + trailer

"""Printing of an HTML page to a one-page PDF file, with Qt."""

from pathlib import Path

import qt
from slicer.i18n import tr as _

from spaem.files.writing import write_atomically

_CSS_DPI = 96


def writePdf(path: Path, html: str, widthPx: int) -> None:
    """Lay out `html` at a width of `widthPx` CSS pixels on an A4 page, and scale it down if it is too long."""
    document = qt.QTextDocument()
    document.documentMargin = 0
    document.setHtml(html)
    document.textWidth = widthPx
    with write_atomically(path) as partialPath:
        writer, painter = qt.QPdfWriter(str(partialPath)), qt.QPainter()
        writer.setPageSize(qt.QPageSize(qt.QPageSize.A4))
        writer.setResolution(_CSS_DPI)
        if not painter.begin(writer):
            raise OSError(_("it cannot be opened for writing"))
        margin = (writer.width() - widthPx) / 2
        scale = min((writer.height() - 2 * margin) / document.size.height(), 1)
        painter.translate(margin, margin)
        painter.scale(scale, scale)
        document.drawContents(painter)
        painter.end()
        del writer  # Closes the file.
        if not partialPath.read_bytes().rstrip().endswith(b"%%EOF"):  # Qt does not report a failed write.
            raise OSError(_("the disk may be full"))

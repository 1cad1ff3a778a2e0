"""Qt helpers that both panels use: form loading, file dialogs, rich text and the message label."""

import html
import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import qt
import slicer
from slicer.i18n import tr as _

from spaem.core.errors import CancelledError, InputError
from SpAEMCommonLib import event_filters
from SpAEMCommonLib.slicer_types import Button, DisplayableNode, FormWidgets, Label, Layout, Node, Widget

WARNING_COLOUR = "#d9480f"
"""Legible on both the light and the dark theme."""
_LAST_DIRECTORY_SETTING = "SpAEM/Folder"


def loadPanel(path: str, layout: Layout) -> FormWidgets:
    """Add the Designer form at `path` to `layout`, give its node selectors the scene, and return its widgets."""
    form = slicer.util.loadUI(path)
    layout.addWidget(form)
    form.setMRMLScene(slicer.mrmlScene)
    for selector in slicer.util.findChildren(form, className="qMRMLNodeComboBox"):
        selector.setMRMLScene(slicer.mrmlScene)
    return slicer.util.childWidgetVariables(form)


def askOpenPath(title: str, nameFilter: str) -> Path | None:
    name = qt.QFileDialog.getOpenFileName(slicer.util.mainWindow(), title, "", nameFilter)
    return Path(name) if name else None


def askSavePath(title: str, suggestion: str, nameFilter: str) -> Path | None:
    name = qt.QFileDialog.getSaveFileName(slicer.util.mainWindow(), title, suggestion, nameFilter)
    return Path(name) if name else None


def askDirectory(title: str) -> Path | None:
    """Show a directory dialog that starts at the directory that was chosen last."""
    lastDirectory = qt.QSettings().value(_LAST_DIRECTORY_SETTING) or ""
    name = qt.QFileDialog.getExistingDirectory(slicer.util.mainWindow(), title, lastDirectory)
    if name:
        qt.QSettings().setValue(_LAST_DIRECTORY_SETTING, name)
    return Path(name) if name else None


def makeFileName(node: Node, suffix: str) -> str:
    """Return the name of `node` with `suffix`, without the characters that any platform forbids in a file name."""
    return re.sub(r'[<>:"/\\|?*]', "_", node.GetName()) + suffix


def focus3DView(node: DisplayableNode) -> None:
    """Move the camera of each 3D view, without rotating it, so that `node` fills the view."""
    bounds = [0.0] * 6
    node.GetRASBounds(bounds)
    lower, upper = bounds[::2], bounds[1::2]
    centre = [(start + stop) / 2 for start, stop in zip(lower, upper, strict=True)]
    for camera in slicer.util.getNodesByClass("vtkMRMLCameraNode"):
        distance = 0.6 * math.dist(lower, upper) / math.tan(math.radians(camera.GetViewAngle() / 2))
        direction = camera.GetCamera().GetDirectionOfProjection()
        with slicer.util.NodeModify(camera):
            camera.SetFocalPoint(centre)
            camera.SetPosition([start - distance * step for start, step in zip(centre, direction, strict=True)])
        camera.ResetClippingRange()


def formatWarningHtml(text: str) -> str:
    return f'<p style="color:{WARNING_COLOUR}"><b>{_escapeText(text)}</b></p>'


def formatTableHtml(rows: Sequence[Sequence[str]]) -> str:
    """Return rich text for a label. The first row holds the headings, and all columns but the first align right."""

    def formatRow(tag: str, cells: Sequence[str]) -> str:
        return "".join(
            f'<{tag} align="{"right" if columnIndex else "left"}">{html.escape(cell)}</{tag}>'
            for columnIndex, cell in enumerate(cells)
        )

    body = "".join(f"<tr>{formatRow('td' if rowIndex else 'th', row)}</tr>" for rowIndex, row in enumerate(rows))
    return f'<table width="100%" cellspacing="3">{body}</table>'


def setDisabledReason(widget: Widget, reason: str, toolTip: str) -> None:
    """Disable `widget` and show `reason` as its tooltip, or enable it with `toolTip` if `reason` is empty."""
    widget.enabled = not reason
    widget.toolTip = reason or toolTip


class MessageLabel:
    """Shows notes and errors in `label`, so that the panel needs no modal dialogs."""

    def __init__(self, label: Label) -> None:
        self._label = label
        self.show("")

    def show(self, text: str, error: bool = False) -> None:
        """Replace the message with the plain `text`, which is highlighted if it is an `error`."""
        self._label.text = text and (formatWarningHtml(text) if error else f"<p>{_escapeText(text)}</p>")
        self._label.visible = bool(text or self._label.baseSize.height())
        event_filters.fitLabelHeight(self._label)

    @contextmanager
    def reportErrors(self) -> Iterator[None]:
        """Show any exception of the block as the message. Only an unexpected one also goes to the error log."""
        try:
            yield
        except CancelledError:
            pass
        except (InputError, OSError) as error:
            self.show(str(error), error=True)
        except MemoryError:
            self.show(_("There is not enough memory. Close other data, or crop the scan."), error=True)
        except Exception as error:
            logging.exception("SpAEM failed")
            self.show(_("Unexpected error: {error}. The error log has details.").format(error=error), error=True)

    def connectClick(self, button: Button, action: Callable[[], object]) -> None:
        """On each click of `button`, clear the message and call `action` under `reportErrors`."""

        def onClicked() -> None:
            self.show("")
            with self.reportErrors():
                action()

        button.connect("clicked()", onClicked)


def _escapeText(text: str) -> str:
    return html.escape(text).replace("\n", "<br>")

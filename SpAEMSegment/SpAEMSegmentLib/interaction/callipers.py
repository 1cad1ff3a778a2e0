"""A pair's three diameters as Slicer lines. They follow the report, and the user can drag their ends."""

from collections.abc import Callable

import numpy as np
import slicer
from slicer.i18n import tr as _
from slicer.util import VTKObservationMixin

from spaem.core.image import Image
from spaem.measure import Report
from SpAEMCommonLib import nodes, visibility
from SpAEMCommonLib.slicer_types import MarkupsNode
from SpAEMSegmentLib.interaction import slice_views
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_keys import LINE_ROLES

_MIN_MOVE_PIXELS = 1e-3


class Callipers(VTKObservationMixin):
    """Calls `onMoved(name, endsRas)`, with `endsRas` of shape (2, 3), when the user moves a line.

    `onReleased` is called when the mouse releases it.
    """

    def __init__(self, onMoved: Callable[[str, np.ndarray], None], onReleased: Callable[[], None]) -> None:
        super().__init__()
        self._onMoved, self._onReleased = onMoved, onReleased
        self.draggedNode: MarkupsNode | None = None
        self._result: Result | None = None
        self._shownLines: dict[MarkupsNode, tuple[str, np.ndarray]] = {}  # The name and the (2, 3) end indices.

    def close(self) -> None:
        self.removeObservers()
        self._result, self._shownLines = None, {}

    def show(self, result: Result | None, report: Report | None, isLocked: bool) -> None:
        self.close()
        if not (result and report and (montage := result.montage)):
            return
        self._result, grid = result, result.getLabels()
        for name, role in LINE_ROLES.items():
            diameter, node = report.diameters.get(name), result.node.GetNodeReference(role)
            if not diameter:
                if node:
                    slicer.mrmlScene.RemoveNode(node)
                continue
            node, indices = node or _addLine(result, name), montage.ras_to_indices(diameter.picture, diameter.ends)
            # The line's own measurement would show a length that is withheld, or that has an unknown scale.
            lengthMm = getattr(report.total, f"{name}_mm")
            with slicer.util.NodeModify(node):
                if node is self.draggedNode:  # It stays under the mouse.
                    indices = grid.to_index(nodes.getDefinedPoints(node))
                elif not _hasEnds(node, grid, indices):
                    node.SetFixedNumberOfControlPoints(False)
                    slicer.util.updateMarkupsControlPointsFromArray(node, grid.to_ras(indices), world=True)
                node.SetNthControlPointLabel(0, _getCaption(name) + ("" if lengthMm is None else f" {lengthMm:.1f} mm"))
                node.SetNthControlPointLabel(1, "")
                node.SetLocked(isLocked)
                node.SetFixedNumberOfControlPoints(True)
            visibility.setVisible(node, result.visible)
            self._shownLines[node] = name, indices
            self.addObserver(node, node.PointModifiedEvent, self._onPointModified)
            self.addObserver(node, node.PointStartInteractionEvent, self._onDragStarted)
            self.addObserver(node, node.PointEndInteractionEvent, self._onDragEnded)

    def _onDragStarted(self, node: MarkupsNode, *_event: object) -> None:
        self.draggedNode = node

    def _onDragEnded(self, *_event: object) -> None:
        self.draggedNode = None
        self._onReleased()

    def _onPointModified(self, node: MarkupsNode, *_event: object) -> None:
        if self._result and node in self._shownLines and len(endsRas := nodes.getDefinedPoints(node)) == 2:
            (name, indices), grid = self._shownLines[node], self._result.getLabels()
            if not _hasEnds(node, grid, indices):
                self._shownLines[node] = name, grid.to_index(endsRas)
                self._onMoved(name, endsRas)


def _hasEnds(node: MarkupsNode, grid: Image, indices: np.ndarray) -> bool:
    current = grid.to_index(nodes.getDefinedPoints(node))
    return current.shape == indices.shape and np.abs(current - indices)[:, 1:].max() < _MIN_MOVE_PIXELS


def _getCaption(name: str) -> str:
    return {"width": _("Width"), "height": _("Height"), "length": _("Length")}[name]


def _addLine(result: Result, name: str) -> MarkupsNode:
    node = nodes.addNode("vtkMRMLMarkupsLineNode", _getCaption(name))
    node.CreateDefaultDisplayNodes()
    node.GetMeasurement("length").SetEnabled(False)
    node.SetAndObserveTransformNodeID(result.node.GetTransformNodeID())
    node.SetNodeReferenceID(visibility.SCAN_ROLE, result.volume.GetID() if result.volume else None)
    display = node.GetDisplayNode()
    with slicer.util.NodeModify(display):
        display.SetSelectedColor(*slice_views.ANNOTATION_COLOR)
        display.SetGlyphType(display.Cross2D)
        display.SetGlyphScale(2.2)
        display.SetLineThickness(0.2)
        display.SetPropertiesLabelVisibility(False)  # Those of the height and the length would overlap.
        display.SetPointLabelsVisibility(True)
        display.SetTextScale(2.6)
    result.node.SetNodeReferenceID(LINE_ROLES[name], node.GetID())
    nodes.moveToSameParent(node, result.node)
    return node

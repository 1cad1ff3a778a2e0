"""The labels of the visible slices alone, drawn instead of a result while a slider moves.

They are actors in the views and not part of the scene, so nothing can edit, save, export or measure them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import slicer
import vtk
from slicer.util import VTKObservationMixin
from vtk.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray

from spaem.core.image import Image, Region
from spaem.editing.plane_section import PlaneSection, find_boundary_edges
from SpAEMCommonLib.slicer_types import SliceNode, VtkObject, Widget
from SpAEMSegmentLib.interaction import slice_views
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_keys import HIDDEN_FOR_PREVIEW_ATTRIBUTE

_MAX_VOXEL_COUNT = 2_000_000  # A steeply oblique view crosses so many slices that they would freeze the window.


@dataclass(frozen=True)
class _SegmentStyle:
    labelValue: int
    color: tuple[float, ...]
    fillOpacity: float
    lineOpacity: float
    lineWidthPx: int


class SlicePreview(VTKObservationMixin):
    """`result` is the result that the preview currently replaces, if any."""

    def __init__(self) -> None:
        super().__init__()
        self.result: Result | None = None
        self._layers: dict[SliceNode, _Layer] = {}

    def show(self, result: Result, getRegionLabels: Callable[[Region], Image | None]) -> bool:
        """Draw the preview and return True, or return False if it cannot be drawn quickly."""
        display, grid = result.node.GetDisplayNode(), result.getSnapshot().labels
        if not (result.visible and (result is self.result or display.GetVisibility2D())):
            return False
        widgets = [
            widget
            for widget in slice_views.getSliceWidgets()
            if widget.visible and display.IsDisplayableInView(widget.mrmlSliceNode().GetID())
        ]
        planes = [slice_views.getPlane(widget.mrmlSliceNode()) for widget in widgets]
        sections = [PlaneSection.from_plane(grid, plane[:, 2], plane[:, 3]) for plane in planes]
        if not widgets or sum(grid.array[section.region].size for section in sections) > _MAX_VOXEL_COUNT:
            return False
        blocks = list(filter(None, (getRegionLabels(section.region) for section in sections)))
        if len(blocks) < len(sections):
            return False
        styles = [_getStyle(result, segmentId, value) for segmentId, value in result.classSegments.valuesById.items()]
        with slicer.util.RenderBlocker():
            self._hideResult(result)
            for widget, section, block in zip(widgets, sections, blocks, strict=True):
                xyToRas = slice_views.getXyToRas(widget.mrmlSliceNode())
                self._getLayer(widget).draw(section.extract_pixels(block.array), section.to_ras, xyToRas, styles)
        return True

    def end(self) -> None:
        """Show the result itself again."""
        result, self.result = self.result, None
        self.removeObservers()
        if result:
            with slicer.util.RenderBlocker():
                for layer in self._layers.values():
                    layer.hide()
                restoreVisibility(result)

    def close(self) -> None:
        self.end()
        while self._layers:
            self._layers.popitem()[1].remove()

    def _hideResult(self, result: Result) -> None:
        if result is not self.result:
            self.end()
            self.result = result
            with slicer.util.NodeModify(display := result.node.GetDisplayNode()):
                display.SetAttribute(HIDDEN_FOR_PREVIEW_ATTRIBUTE, "true")
                display.SetVisibility2D(False)

    def _getLayer(self, widget: Widget) -> "_Layer":
        sliceNode = widget.mrmlSliceNode()
        if sliceNode not in self._layers:
            self._layers[sliceNode] = _Layer(widget.sliceView())
        if not self.hasObserver(sliceNode, "ModifiedEvent", self._onViewModified):
            self.addObserver(sliceNode, "ModifiedEvent", self._onViewModified)
        return self._layers[sliceNode]

    def _onViewModified(self, sliceNode: SliceNode, _event: str) -> None:
        if not np.array_equal(slice_views.getXyToRas(sliceNode), self._layers[sliceNode].xyToRas):
            self.end()


def restoreVisibility(result: Result) -> None:
    """Undo the preview's hiding of `result`. A scene can be saved during a preview: Slicer does not announce a save."""
    if (display := result.node.GetDisplayNode()) and display.GetAttribute(HIDDEN_FOR_PREVIEW_ATTRIBUTE):
        with slicer.util.NodeModify(display):
            display.RemoveAttribute(HIDDEN_FOR_PREVIEW_ATTRIBUTE)
            display.SetVisibility2D(True)


def _getStyle(result: Result, segmentId: str, labelValue: int) -> _SegmentStyle:
    display = result.node.GetDisplayNode()
    opacity = display.GetOpacity() * display.GetSegmentVisibility(segmentId)
    fill = display.GetVisibility2DFill() * display.GetOpacity2DFill() * display.GetSegmentOpacity2DFill(segmentId)
    line = (
        display.GetVisibility2DOutline() * display.GetOpacity2DOutline() * display.GetSegmentOpacity2DOutline(segmentId)
    )
    color = result.node.GetSegmentation().GetSegment(segmentId).GetColor()
    return _SegmentStyle(labelValue, color, opacity * fill, opacity * line, display.GetSliceIntersectionThickness())


class _Layer:
    """The actors of one view: the fill as a texture, and each outline as thin rectangles."""

    def __init__(self, sliceView: Widget) -> None:
        self._sliceView, self._renderer = sliceView, slice_views.getRenderer(sliceView)
        self._fillActor, self._fillImage = self._addActor(vtk.vtkTexturedActor2D()), vtk.vtkImageData()
        self._fillActor.SetTexture(vtk.vtkTexture())
        self._fillActor.GetTexture().SetInputData(self._fillImage)
        self._lineActors: dict[int, VtkObject] = {}
        self.xyToRas = np.eye(4)

    def draw(
        self, labels: np.ndarray, indexToRas: np.ndarray, xyToRas: np.ndarray, styles: list[_SegmentStyle]
    ) -> None:
        """`labels` is 2D, and `indexToRas` (4, 3) maps its homogeneous indices to RAS."""
        self.hide()
        self.xyToRas, indexToXy = xyToRas, np.linalg.solve(xyToRas, indexToRas)[:2]

        def toPixels(indices: np.ndarray) -> np.ndarray:
            return indices @ indexToXy[:, :2].T + indexToXy[:, 2] + 0.5  # From a pixel's corner to its centre.

        if any(style.fillOpacity for style in styles):
            self._drawFill(labels, toPixels, styles)
        directions = indexToXy[:, :2] / np.linalg.norm(indexToXy[:, :2], axis=0)
        for style in (style for style in styles if style.lineOpacity):
            starts, stops, inwardNormals = find_boundary_edges(labels == style.labelValue)
            starts, stops, offsets = toPixels(starts), toPixels(stops), inwardNormals @ directions.T * style.lineWidthPx
            if style.labelValue not in self._lineActors:
                self._lineActors[style.labelValue] = self._addActor(vtk.vtkActor2D())
            actor = self._lineActors[style.labelValue]
            actor.GetProperty().SetColor(*style.color)
            actor.GetProperty().SetOpacity(style.lineOpacity)
            _setRectangles(actor, np.stack([starts, stops, stops + offsets, starts + offsets], axis=1))

    def hide(self) -> None:
        for actor in (self._fillActor, *self._lineActors.values()):
            actor.VisibilityOff()
        self._sliceView.scheduleRender()

    def remove(self) -> None:
        for actor in (self._fillActor, *self._lineActors.values()):
            self._renderer.RemoveViewProp(actor)

    def _drawFill(
        self, labels: np.ndarray, toPixels: Callable[[np.ndarray], np.ndarray], styles: list[_SegmentStyle]
    ) -> None:
        palette = np.zeros((max(style.labelValue for style in styles) + 1, 4), np.uint8)
        for style in styles:
            palette[style.labelValue] = np.rint(255 * np.array([*style.color, style.fillOpacity]))
        rgba = palette.view(np.uint32).take(labels.ravel(), mode="clip").view(np.uint8).reshape(-1, 4)
        self._fillImage.SetDimensions(*labels.shape[::-1], 1)
        self._fillImage.GetPointData().SetScalars(numpy_to_vtk(rgba, deep=True))
        corners = np.array([[0, 0], [0, 1], [1, 1], [1, 0]], np.float32)
        polyData = _setRectangles(self._fillActor, toPixels(corners * labels.shape - 0.5)[None])
        polyData.GetPointData().SetTCoords(numpy_to_vtk(corners[:, ::-1].copy(), deep=True))

    def _addActor(self, actor: VtkObject) -> VtkObject:
        actor.SetMapper(vtk.vtkPolyDataMapper2D())
        self._renderer.AddViewProp(actor)
        return actor


def _setRectangles(actor: VtkObject, corners: np.ndarray) -> VtkObject:
    """Show the rectangles `corners` (n, 4, 2), in pixels, and return their vtkPolyData."""
    polyData, points, cells = vtk.vtkPolyData(), vtk.vtkPoints(), vtk.vtkCellArray()
    positions = np.zeros((4 * len(corners), 3), np.float32)
    positions[:, :2] = corners.reshape(-1, 2)
    points.SetData(numpy_to_vtk(positions, deep=True))
    cells.SetData(4, numpy_to_vtkIdTypeArray(np.arange(len(positions), dtype=np.int64), deep=True))
    polyData.SetPoints(points)
    polyData.SetPolys(cells)
    actor.GetMapper().SetInputData(polyData)
    actor.SetVisibility(len(corners) > 0)
    return polyData

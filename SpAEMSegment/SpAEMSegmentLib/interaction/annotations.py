"""The three diameters and the names of the gland's ends, drawn over the slice views. They are not part of the scene."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import vtk
from slicer.i18n import tr as _
from slicer.util import VTKObservationMixin

from spaem.core.image import find_bounding_region
from spaem.measure import Report
from spaem.measure.extent import compute_extent_along_axes, get_organ_axes
from SpAEMCommonLib.slicer_types import SliceNode, VtkObject, Widget
from SpAEMSegmentLib.interaction import slice_views
from SpAEMSegmentLib.logic.result import Result

_TICK_PIXELS, _GAP_PIXELS, _FONT_SIZE = 6, 10, 14
_MAX_IN_PLANE_COSINE = 0.35  # Between an axis and the view's normal: the axis is within 20° of the view's plane.


@dataclass(frozen=True)
class _Text:
    """`text` is drawn beside `pixel` (2,), in the unit `direction` (2,)."""

    text: str
    pixel: np.ndarray
    direction: np.ndarray


@dataclass(frozen=True)
class _Drawing:
    """Each line is (2, 2), in pixels."""

    lines: list[np.ndarray] = field(default_factory=list)
    texts: list[_Text] = field(default_factory=list)


@dataclass(frozen=True)
class GlandAnnotation:
    """In RAS millimetres. The columns of `axes`, and the other sequences, are in the order length, height, width.

    Each of `diameters` has its (2, 3) ends and its length, or is None if that is withheld.
    """

    center: np.ndarray
    axes: np.ndarray
    halfExtents: np.ndarray
    diameters: list[tuple[np.ndarray, float] | None]
    voxelSteps: np.ndarray
    is2d: bool

    @classmethod
    def fromResult(cls, result: Result, report: Report) -> Self | None:
        labels = result.getLabels()
        if not labels.array.any():
            return None
        block, axes = labels.cropped(find_bounding_region(labels.array)), get_organ_axes(labels, result.axes)
        starts, stops = compute_extent_along_axes(block.with_array(block.array != 0), axes)
        lengths = {"length": report.total.length_mm, "height": report.total.height_mm, "width": report.total.width_mm}
        diameters = [
            (np.array(report.diameters[name].ends), mm) if mm and report.diameters else None
            for name, mm in lengths.items()
        ]
        center, voxelSteps = (
            np.linalg.solve(axes.T, (starts + stops) / 2),
            labels.spacing @ np.abs(labels.directions.T @ axes),
        )
        return cls(center, axes, (stops - starts) / 2, diameters, voxelSteps, labels.is_2d)

    def createDrawing(self, sliceNode: SliceNode) -> _Drawing:
        plane, drawing = slice_views.getPlane(sliceNode), _Drawing()
        offsetMm, cosines = (plane[:, 3] - self.center) @ plane[:, 2], plane[:, 2] @ self.axes
        if abs(offsetMm) > np.abs(cosines) @ self.halfExtents:
            return drawing
        for axis in np.flatnonzero(np.abs(cosines) <= _MAX_IN_PLANE_COSINE):
            self._drawAxis(drawing, int(axis), sliceNode, max(np.abs(cosines) @ self.voxelSteps * 0.51, 1))
        if abs(cosines[0]) > _MAX_IN_PLANE_COSINE and not self.is2d:
            thirdIndex = int(np.clip((offsetMm / cosines[0] / self.halfExtents[0] + 1) * 1.5, 0, 2))
            name, corner = (
                (_("Apex"), _("Mid-gland"), _("Base"))[thirdIndex],
                np.array([sliceNode.GetDimensions()[0], 0]),
            )
            drawing.texts.append(_Text(name, corner, np.array([-1, 1])))
        return drawing

    def _drawAxis(self, drawing: _Drawing, axis: int, sliceNode: SliceNode, toleranceMm: float) -> None:
        """Add the names of the ends and, if it is within `toleranceMm` of the view's plane, the diameter."""
        plane, rasToXy = slice_views.getPlane(sliceNode), np.linalg.inv(slice_views.getXyToRas(sliceNode))[:2]
        extentRas = self.center + np.outer((-1, 1), self.axes[:, axis]) * self.halfExtents[axis]
        endsRas, lengthMm = self.diameters[axis] or (extentRas, None)
        ends = np.array([rasToXy @ [*point, 1] for point in endsRas])
        direction = (ends[1] - ends[0]) / max(float(np.linalg.norm(ends[1] - ends[0])), 1e-9)
        captions = [_("Apex"), _("Base")] if axis == 0 and not self.is2d else ["", ""]
        if lengthMm and abs((plane[:, 3] - endsRas.mean(axis=0)) @ plane[:, 2]) <= toleranceMm:
            tick, endIndex = np.array([-direction[1], direction[0]]) * _TICK_PIXELS, int(direction.sum() > 0)
            drawing.lines.extend([ends, *(np.array([end - tick, end + tick]) for end in ends)])
            captions[endIndex] = f"{captions[endIndex]}  {(_('L'), _('H'), _('W'))[axis]} {lengthMm:.1f}".strip()
        drawing.texts.extend(
            _Text(caption, end, sign * direction)
            for caption, end, sign in zip(captions, ends, (-1, 1), strict=True)
            if caption
        )


@dataclass(frozen=True)
class PairAnnotation:
    """The name of each still's view, with the RAS point above that still. A pair's diameters are lines in the scene."""

    captions: list[tuple[str, np.ndarray]]

    @classmethod
    def fromResult(cls, result: Result, viewNames: list[str]) -> Self:
        montage, grid = result.montage, result.getLabels()
        assert montage
        return cls([(name, grid.to_ras(montage.get_top_centre(side))) for side, name in enumerate(viewNames)])

    def createDrawing(self, sliceNode: SliceNode) -> _Drawing:
        rasToXy = np.linalg.inv(slice_views.getXyToRas(sliceNode))[:2]
        return _Drawing([], [_Text(text, rasToXy @ [*point, 1], np.array([0, 1])) for text, point in self.captions])


class Annotations(VTKObservationMixin):
    def __init__(self) -> None:
        super().__init__()
        self._annotation: GlandAnnotation | PairAnnotation | None = None
        self._layers: dict[SliceNode, _Layer] = {}

    def show(self, annotation: GlandAnnotation | PairAnnotation | None) -> None:
        widgets = slice_views.getSliceWidgets() if annotation else []
        newWidgets = [widget for widget in widgets if widget.mrmlSliceNode() not in self._layers]
        for widget in newWidgets:
            self._layers[widget.mrmlSliceNode()] = _Layer(widget.sliceView())
            self.addObserver(widget.mrmlSliceNode(), "ModifiedEvent", self._drawView)
        if newWidgets or annotation is not self._annotation:
            self._annotation = annotation
            for sliceNode in self._layers:
                self._drawView(sliceNode)

    def getTexts(self, sliceNode: SliceNode) -> list[str]:
        return self._layers[sliceNode].texts if sliceNode in self._layers else []

    def close(self) -> None:
        self.removeObservers()
        while self._layers:
            self._layers.popitem()[1].remove()

    def _drawView(self, sliceNode: SliceNode, _event: str = "") -> None:
        self._layers[sliceNode].draw(self._annotation.createDrawing(sliceNode) if self._annotation else _Drawing())


class _Layer:
    """The actors of one view."""

    def __init__(self, sliceView: Widget) -> None:
        self._sliceView, self._renderer = sliceView, slice_views.getRenderer(sliceView)
        self._lines, self._lineActor, mapper = vtk.vtkPolyData(), vtk.vtkActor2D(), vtk.vtkPolyDataMapper2D()
        self._textActors: list[VtkObject] = []
        self.texts: list[str] = []
        mapper.SetInputData(self._lines)
        self._lineActor.SetMapper(mapper)
        self._lineActor.GetProperty().SetColor(*slice_views.ANNOTATION_COLOR)
        self._lineActor.GetProperty().SetOpacity(0.7)
        self._renderer.AddViewProp(self._lineActor)

    def draw(self, drawing: _Drawing) -> None:
        if not (drawing.texts or self.texts):
            return
        points, cells = vtk.vtkPoints(), vtk.vtkCellArray()
        for line in drawing.lines:
            cells.InsertNextCell(2, [points.InsertNextPoint(*end, 0) for end in line])
        self._lines.SetPoints(points)
        self._lines.SetLines(cells)
        while len(self._textActors) < len(drawing.texts):
            self._textActors.append(self._addTextActor())
        for index, actor in enumerate(self._textActors):
            actor.SetVisibility(index < len(drawing.texts))
        for actor, text in zip(self._textActors, drawing.texts, strict=False):
            actor.SetInput(text.text)
            actor.SetPosition(*(text.pixel + _GAP_PIXELS * text.direction))
            # VTK's justifications are 0 for left or bottom, 1 for centred, and 2 for right or top.
            actor.GetTextProperty().SetJustification(1 - round(float(text.direction[0])))
            actor.GetTextProperty().SetVerticalJustification(1 - round(float(text.direction[1])))
        self.texts = [text.text for text in drawing.texts]
        self._sliceView.scheduleRender()

    def remove(self) -> None:
        for actor in (self._lineActor, *self._textActors):
            self._renderer.RemoveViewProp(actor)

    def _addTextActor(self) -> VtkObject:
        actor = vtk.vtkTextActor()
        actor.GetTextProperty().SetColor(*slice_views.ANNOTATION_COLOR)
        actor.GetTextProperty().SetFontSize(_FONT_SIZE)
        actor.GetTextProperty().ShadowOn()
        self._renderer.AddViewProp(actor)
        return actor

"""Dragging the outline in a slice view."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import slicer

from spaem.editing.edits import is_near_edge
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import SliceNode, VtkObject
from SpAEMSegmentLib.interaction import slice_views
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic

_PICK_TOLERANCE_PIXELS = 7
_MIN_DRAG_PIXELS = 3  # A click that slips is not an edit.
_PRESS, _MOVE, _RELEASE = "LeftButtonPressEvent", "MouseMoveEvent", "LeftButtonReleaseEvent"
_OBSERVER_PRIORITY = 2.0  # Above Slicer's own interactor observers.


@dataclass
class _DragState:
    """`pressedPixel` is homogeneous (4,). `dragTo` takes a RAS point, and is None until the mouse has moved enough."""

    result: Result
    startRas: np.ndarray
    pressedPixel: np.ndarray
    dragTo: Callable[[np.ndarray], None] | None = None


class ContourDragInteractor:
    """`beginEdit` is called before the first change of each drag, and may refuse it with an `InputError`."""

    def __init__(self, context: PanelContext, logic: SpAEMSegmentLogic, beginEdit: Callable[[], Result]) -> None:
        self._context, self._logic, self._beginEdit = context, logic, beginEdit
        self._observerTags: dict[VtkObject, dict[str, int]] = {}
        self._dragState: _DragState | None = None

    def observeViews(self) -> None:
        for widget in slice_views.getSliceWidgets():
            if (interactor := widget.sliceView().interactor()) not in self._observerTags:
                callback = partial(self._onEvent, widget.mrmlSliceNode())
                self._observerTags[interactor] = {
                    event: interactor.AddObserver(event, callback, _OBSERVER_PRIORITY)
                    for event in (_PRESS, _MOVE, _RELEASE)
                }

    def close(self) -> None:
        for interactor, tags in self._observerTags.items():
            for tag in tags.values():
                interactor.RemoveObserver(tag)
        self._observerTags, self._dragState = {}, None

    def _onEvent(self, sliceNode: SliceNode, interactor: VtkObject, event: str) -> None:
        if not (self._dragState or event == _PRESS):
            return
        pixel = np.array([*interactor.GetEventPosition(), 0, 1], float)
        with self._context.message.reportErrors():
            if event == _PRESS:
                hasModifier = interactor.GetShiftKey() or interactor.GetControlKey() or interactor.GetAltKey()
                self._dragState = None if hasModifier else self._pickOutline(sliceNode, pixel)
            elif self._dragState:
                self._onMove(self._dragState, sliceNode, pixel)
        if self._dragState:
            interactor.GetCommand(self._observerTags[interactor][event]).AbortFlagOn()
        if event == _RELEASE:
            self._dragState = None

    def _pickOutline(self, sliceNode: SliceNode, pixel: np.ndarray) -> _DragState | None:
        parameters, result = self._logic.parameters, self._logic.result
        if not (self._context.isEntered() and result and parameters.isProstate and result.visible):
            return None
        interaction = slicer.app.applicationLogic().GetInteractionNode()
        displays = filter(None, (node.GetDisplayNode() for node in (*parameters.markupsNodes, *result.lines)))
        isOverMarkup = any(display.GetActiveComponentType() != display.ComponentNone for display in displays)
        if isOverMarkup or interaction.GetCurrentInteractionMode() != interaction.ViewTransform:
            return None
        xyToRas = slice_views.getXyToRas(sliceNode)
        startRas, toleranceMm = (xyToRas @ pixel)[:3], _PICK_TOLERANCE_PIXELS * float(np.linalg.norm(xyToRas[:3, 0]))
        isPicked = is_near_edge(result.getLabels(), startRas, slice_views.getPlane(sliceNode)[:, :2], toleranceMm)
        return _DragState(result, startRas, pixel) if isPicked else None

    def _onMove(self, drag: _DragState, sliceNode: SliceNode, pixel: np.ndarray) -> None:
        if drag.result is not self._logic.result:
            self._dragState = None
            return
        if not drag.dragTo and np.linalg.norm(pixel - drag.pressedPixel) >= _MIN_DRAG_PIXELS:
            drag.dragTo = self._beginEdit().startDrag(drag.startRas)
        if drag.dragTo:
            drag.dragTo((slice_views.getXyToRas(sliceNode) @ pixel)[:3])

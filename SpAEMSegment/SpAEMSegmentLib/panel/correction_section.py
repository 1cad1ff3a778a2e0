"""The corrections: dragging, edge points, the apex and base, the box, Segment Editor, and undo."""

from functools import partial

import slicer
from slicer.i18n import tr as _

from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import MarkupsNode
from SpAEMSegmentLib.interaction import segment_editor, slice_views
from SpAEMSegmentLib.interaction.contour_drag import ContourDragInteractor
from SpAEMSegmentLib.logic import markups
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section


class CorrectionSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self._contourDrag = ContourDragInteractor(context, self.logic, controller.beginEdit)
        self._placeableNodes: list[MarkupsNode | None] = []
        undo, redo = partial(controller.moveInHistory, -1), partial(controller.moveInHistory, 1)
        self.connectButtons(
            {
                ui.pointsButton: self._onAddPoints,
                ui.pointsClearButton: self._onClearPoints,
                ui.boxButton: self._onDrawBox,
                ui.boxRemoveButton: lambda: markups.removeBoxes(self.parameters),
                ui.apexHereButton: partial(self._onSetEnd, "apex"),
                ui.baseHereButton: partial(self._onSetEnd, "base"),
                ui.swapButton: self._onSwapEnds,
                ui.editButton: self._onEdit,
                ui.undoButton: undo,
                ui.redoButton: redo,
            }
        )
        for keys, action in (("Ctrl+Z", undo), ("Ctrl+Y", redo), ("Ctrl+Shift+Z", redo)):
            self.addShortcut(keys, action)

    def close(self) -> None:
        super().close()
        self._contourDrag.close()

    def refresh(self, changes: Change, state: State) -> None:
        ui, parameters, report, history = self.ui, self.parameters, self.logic.report, self.controller.history
        readOnlyReason, isApproved = self.getReadOnlyReason(state), state is State.APPROVED
        self._updateMarkups(isApproved)
        promptReason = _("Choose a scan first") if state is State.NO_SCAN else self.logic.lockReason
        hasPoints = parameters.points and parameters.points.GetNumberOfControlPoints()
        frameReason = _("A single frame has no apex or base") if report and report.is_2d else ""
        self.setDisabledReason(promptReason, ui.boxButton, ui.pointsButton)
        self.setDisabledReason(promptReason or ("" if parameters.boxes else _("There is no box")), ui.boxRemoveButton)
        self.setDisabledReason(promptReason or ("" if hasPoints else _("There are no points")), ui.pointsClearButton)
        self.setDisabledReason(readOnlyReason or frameReason, ui.apexHereButton, ui.baseHereButton, ui.swapButton)
        self.setDisabledReason(readOnlyReason, ui.editButton)
        self.setDisabledReason(readOnlyReason or ("" if history.canMove(-1) else _("Nothing to undo")), ui.undoButton)
        self.setDisabledReason(readOnlyReason or ("" if history.canMove(1) else _("Nothing to redo")), ui.redoButton)
        ui.dragHintLabel.enabled = not readOnlyReason
        ui.boxButton.checked = markups.isPlacing(parameters.box)
        ui.pointsButton.checked = markups.isPlacing(parameters.points)
        if self.context.isEntered() and self.logic.result and parameters.isProstate:
            self._contourDrag.observeViews()

    def _updateMarkups(self, isApproved: bool) -> None:
        """Lock the markups of an approved result, and stop placing those of a scan that is no longer selected."""
        parameters = self.parameters
        isPlaceable = parameters.isProstate and not isApproved
        placeable = [parameters.box, parameters.points, parameters.urethraPoints] if isPlaceable else []
        markups.stopPlacing(*(node for node in self._placeableNodes if node not in placeable))
        self._placeableNodes = placeable
        for node in parameters.markupsNodes:
            if bool(node.GetLocked()) != isApproved:
                node.SetLocked(isApproved)

    def _onAddPoints(self) -> None:
        markups.togglePlacing(self.parameters.points or markups.addPoints(self.parameters))
        self.context.scheduleRefresh()

    def _onClearPoints(self) -> None:
        if points := self.parameters.points:
            points.RemoveAllControlPoints()

    def _onDrawBox(self) -> None:
        if markups.isPlacing(box := self.parameters.box):
            markups.stopPlacing(box)
            slicer.mrmlScene.RemoveNode(box)
        else:
            markups.startDrawingBox(self.parameters)
            self.context.message.show(_("Click two opposite corners around the gland, where it is widest."))

    def _onSetEnd(self, end: str) -> None:
        axes = self.logic.requireResult().axes
        assert axes is not None
        self.logic.setEnd(end, slice_views.getPlane(slice_views.findSliceNodeByNormal(axes[:, 0]))[:, 3])
        self.controller.updateResult()

    def _onSwapEnds(self) -> None:
        self.parameters.update(swap_apex_base=not self.parameters.settings.to_dict()["swap_apex_base"])
        self.controller.updateResult()

    def _onEdit(self) -> None:
        self.controller.flushPendingUpdates()
        segment_editor.openSegmentEditor(self.logic.requireResult().node, self.parameters.requireVolume())

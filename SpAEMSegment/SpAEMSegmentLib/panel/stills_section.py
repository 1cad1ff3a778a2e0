"""The controls for stills: the second still, the views, and a pair's diameters and layout."""

from collections.abc import Callable

import numpy as np
import qt
import slicer
from slicer.i18n import tr as _

from spaem.measure.pair import VIEWS
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMSegmentLib.interaction import slice_views
from SpAEMSegmentLib.interaction.callipers import Callipers
from SpAEMSegmentLib.logic import still_pairs
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section

_VIEWS_BY_ROW = (None, *VIEWS)
_CALLIPER_CHANGES = Change.RESULT | Change.REPORT | Change.APPROVAL | Change.VISIBILITY


def getViewName(view: str) -> str:
    return {"transverse": _("Transverse"), "sagittal": _("Sagittal")}[view]


class StillsSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        self.callipers = Callipers(self._onDiameterMoved, self._onDiameterReleased)
        self._moveDiameter: Callable[[np.ndarray], None] | None = None
        self._previousLayout: int | None = None
        context.connectEdit(self.ui.viewComboBox, "currentIndexChanged(int)", self._onViewChosen)

    def close(self) -> None:
        self.callipers.close()
        self._previousLayout = None

    def refresh(self, changes: Change, state: State) -> None:
        ui, parameters, result, isPair = self.ui, self.parameters, self.logic.result, bool(self.parameters.pair)
        isStill = parameters.isProstate and still_pairs.isStill(parameters.volume)
        ui.secondStillLabel.visible = ui.secondStillSelector.visible = isStill
        ui.viewLabel.visible = ui.viewComboBox.visible = isPair or bool(isStill and result)
        for widget in (ui.thirdsCheckBox, ui.swapButton, ui.galleryButton, ui.apexHereButton, ui.baseHereButton):
            widget.visible = parameters.isProstate and not isPair
        ui.planningSection.visible = ui.fusionSection.visible = parameters.isProstate and not isPair
        ui.show3DButton.visible = not isPair
        if isPair or isStill:
            self._showViews()
        if changes & _CALLIPER_CHANGES:
            self.callipers.show(result if isPair else None, self.logic.report, state is State.APPROVED)
        if self.context.isEntered():
            self._setPairLayout(isPair and self.controller.isScanInView())

    def _showViews(self) -> None:
        box, result, userView = self.ui.viewComboBox, self.logic.result, self.parameters.storedSettings.get("view")
        orders = [VIEWS, VIEWS[::-1]] if self.parameters.pair else [VIEWS[:1], VIEWS[1:]]
        automaticText = _("As recognised")
        if result and result.views and not userView:
            template = _("{views} (recognised)") if result.canRecognizeViews else _("{views} (assumed)")
            automaticText = template.format(views=_formatViews(result.views))
        for row, text in enumerate((automaticText, *map(_formatViews, orders))):
            box.setItemText(row, text)
        box.currentIndex = _VIEWS_BY_ROW.index(userView)
        self.setDisabledReason(self.logic.lockReason, box)

    def _onViewChosen(self, row: int) -> None:
        self.parameters.update(view=_VIEWS_BY_ROW[row])
        self.controller.updateResult()

    def _onDiameterMoved(self, name: str, endsRas: np.ndarray) -> None:
        with self.context.message.reportErrors():
            moveDiameter = self._moveDiameter or self.controller.beginEdit().startDiameterDrag(name)
            self._moveDiameter = moveDiameter if self.callipers.draggedNode else None
            moveDiameter(endsRas)
            self.logic.measure()  # Two stills are measured within one frame.
        self.controller.notify(Change.REPORT)

    def _onDiameterReleased(self) -> None:
        self._moveDiameter = None
        self.controller.notify(Change.REPORT)

    def _setPairLayout(self, isPair: bool) -> None:
        """Give a pair one wide view, and the next scan the previous layout."""
        manager, wideLayout = slicer.app.layoutManager(), slicer.vtkMRMLLayoutNode.SlicerLayoutOneUpRedSliceView
        if isPair == (self._previousLayout is not None):
            return
        if isPair:
            self._previousLayout = manager.layout
            manager.sliceWidget("Red").mrmlSliceNode().SetOrientationToAxial()
            manager.setLayout(wideLayout)
        else:
            previousLayout, self._previousLayout = self._previousLayout, None
            if manager.layout == wideLayout:
                manager.setLayout(previousLayout)
        qt.QTimer.singleShot(0, lambda: _fitViews(keepSlices=not isPair))  # Only then do the views have their sizes.


def _formatViews(views: tuple[str, ...]) -> str:
    return ", ".join(map(getViewName, views)).capitalize()


def _fitViews(keepSlices: bool) -> None:
    for widget in slice_views.getSliceWidgets():
        if keepSlices:
            slice_views.fitToBackground(widget.mrmlSliceNode())
        else:
            widget.sliceLogic().FitSliceToBackground()

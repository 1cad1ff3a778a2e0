"""The structures that a plan needs beside the gland: urethra, rectum, lesions and a target volume."""

from dataclasses import replace
from functools import partial

from slicer.i18n import tr as _

from spaem.editing.structures import Margins
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMSegmentLib.interaction import segment_editor
from SpAEMSegmentLib.logic import markups
from SpAEMSegmentLib.logic.scene_keys import TARGET_SEGMENT_ID
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section


class PlanningSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self._marginBoxes = {direction: getattr(ui, f"{direction}MarginSpinBox") for direction in Margins().to_dict()}
        for direction, box in self._marginBoxes.items():
            context.connectEdit(box, "valueChanged(double)", partial(self._onMarginChanged, direction))
        context.connectEdit(ui.urethraDiameterSpinBox, "valueChanged(double)", self._onDiameterChanged)
        self.connectButtons(
            {
                ui.urethraButton: self._onAddUrethra,
                ui.rectumButton: partial(self._onDrawStructure, "Rectum"),
                ui.lesionButton: partial(self._onDrawStructure, "Lesion"),
                ui.targetButton: self._onToggleTarget,
            }
        )

    def refresh(self, changes: Change, state: State) -> None:
        ui, parameters, result = self.ui, self.parameters, self.logic.result
        reason = self.getReadOnlyReason(state)
        self.setDisabledReason(reason, ui.rectumButton, ui.lesionButton)
        reason = reason or ("" if result and result.hasParallelSlices else _("This needs a scan with parallel slices"))
        self.setDisabledReason(reason, ui.urethraButton, ui.urethraDiameterSpinBox, ui.targetButton)
        self.setDisabledReason(reason, *self._marginBoxes.values())
        ui.urethraButton.checked = markups.isPlacing(parameters.urethraPoints)
        ui.targetButton.checked = bool(result and TARGET_SEGMENT_ID in result.otherStructures.segmentIds)
        if changes & (Change.SCAN | Change.STRUCTURE_INPUTS):
            ui.urethraDiameterSpinBox.value = parameters.urethraDiameter
            for direction, marginMm in parameters.margins.to_dict().items():
                self._marginBoxes[direction].value = marginMm

    def _onMarginChanged(self, direction: str, marginMm: float) -> None:
        self.parameters.margins = replace(self.parameters.margins, **{direction: marginMm})

    def _onDiameterChanged(self, diameterMm: float) -> None:
        self.parameters.urethraDiameter = diameterMm

    def _onAddUrethra(self) -> None:
        if markups.togglePlacing(self.logic.addUrethra()):
            self.context.message.show(_("Click the urethra on a few slices, including the apex and the base."))
        self.context.scheduleRefresh()

    def _onDrawStructure(self, name: str) -> None:
        self.controller.flushPendingUpdates()
        segmentId, node = self.logic.addStructure(name), self.logic.requireResult().node
        segment_editor.openSegmentEditor(node, self.parameters.requireVolume(), segmentId, "Draw")

    def _onToggleTarget(self) -> None:
        self.context.scheduleRefresh()
        if self.ui.targetButton.checked:
            self.logic.addTargetVolume()
        else:
            self.logic.removeTargetVolume()

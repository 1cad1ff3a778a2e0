"""The controls for a scale that the scan's files lack: the step between frames, and the whole spacing."""

import slicer
from slicer.i18n import tr as _

from spaem.core.errors import FlagCode, InputError
from spaem.measure import Report
from SpAEMCommonLib import calibration, volume_loading
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import VolumeNode
from SpAEMSegmentLib.interaction import slice_views
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section

_SIDES_BY_ROW = ((0, 1), (0,), (1,))


def needsSpacing(report: Report | None, volume: VolumeNode | None) -> bool:
    """Return True if the user must type the pixel spacing. A missing step alone has its own control."""
    isUncalibrated = report and any(flag.code == FlagCode.UNCALIBRATED for flag in report.flags)
    return bool(isUncalibrated and volume and calibration.getUserStep(volume) != 0)


class SpacingSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self._spacingBoxes = (ui.spacingISpinBox, ui.spacingJSpinBox, ui.spacingKSpinBox)
        self._stepVolume: VolumeNode | None = None
        self._isAskingForSpacing = False
        self.connectButtons({ui.spacingButton: self._onUseSpacing, ui.oneFrameButton: self._onOneFrame})
        ui.sideComboBox.connect("currentIndexChanged(int)", lambda _row: self._showSpacing())

    def refresh(self, changes: Change, state: State) -> None:
        ui, volume, pair = self.ui, self.parameters.volume, self.parameters.pair
        step = calibration.getUserStep(volume) if volume else None
        ui.stepWidget.visible, ui.oneFrameButton.visible = step is not None, step == 0
        ui.spacingKSpinBox.visible, ui.sideComboBox.visible = not pair, bool(pair)
        if changes & (Change.SCAN | Change.INPUTS):  # One patient's step is never offered for the next.
            self._stepVolume, ui.stepSpinBox.value = volume, step or 0
            self._showSpacing()
        wasAsking, self._isAskingForSpacing = self._isAskingForSpacing, needsSpacing(self.logic.report, volume)
        if self._isAskingForSpacing and not wasAsking:
            ui.advancedSection.collapsed = False
        reason = _("Choose a scan first") if state is State.NO_SCAN else self.logic.lockReason
        self.setDisabledReason(reason, ui.spacingButton, ui.stepSpinBox)

    def applyStep(self) -> None:
        """Give the scan the step that has been typed for it, if any."""
        volume, step = self.parameters.volume, self.ui.stepSpinBox.value
        if volume is self._stepVolume and volume and step and calibration.getUserStep(volume) not in (None, step):
            self.logic.stateStep(step)
            slicer.util.setSliceViewerLayers(background=volume, fit=True)

    def _showSpacing(self) -> None:
        volume = self.parameters.volume
        spacing = volume.GetSpacing() if volume else (1.0, 1.0, 1.0)
        if pair := self.parameters.pair:
            side = _SIDES_BY_ROW[self.ui.sideComboBox.currentIndex][0]
            spacing = tuple(pair.montage.tiles[side].grid.spacing[::-1].tolist())
        for box, value in zip(self._spacingBoxes, spacing, strict=True):
            box.value = value

    def _onUseSpacing(self) -> None:
        volume = self.parameters.requireVolume()
        if not volume.GetImageData():
            raise InputError(_("The scan is empty"))
        sides = _SIDES_BY_ROW[self.ui.sideComboBox.currentIndex]
        self.logic.stateSpacing([box.value for box in self._spacingBoxes], sides)
        slicer.util.setSliceViewerLayers(background=volume, fit=True)
        self.controller.updateResult()

    def _onOneFrame(self) -> None:
        pointInView = slice_views.getPlane(slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLSliceNode"))[:, 3]
        frame = volume_loading.extractFrame(self.parameters.requireVolume(), pointInView)
        self.logic.selectScan(frame, self.parameters.method)
        slicer.util.setSliceViewerLayers(background=frame, fit=True)
        self.controller.segment()

"""The tools for looking at a result: the slice gallery, the overlays, hiding, 3D, and the diameters in the views."""

import slicer
from slicer.i18n import tr as _

from SpAEMCommonLib import visibility, widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMSegmentLib import outputs
from SpAEMSegmentLib.interaction import navigation
from SpAEMSegmentLib.interaction.annotations import Annotations, GlandAnnotation, PairAnnotation
from SpAEMSegmentLib.logic import surfaces
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section
from SpAEMSegmentLib.panel.slice_gallery import SliceGallery
from SpAEMSegmentLib.panel.stills_section import getViewName


class ViewSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self.gallery, self.annotations = SliceGallery(context, controller), Annotations()
        self._annotation: GlandAnnotation | PairAnnotation | None = None
        self.connectButtons(
            {
                ui.galleryButton: context.scheduleRefresh,
                ui.uncertaintyButton: self._onToggleUncertainty,
                ui.hideButton: self._onToggleHidden,
                ui.show3DButton: self._onToggle3D,
            }
        )
        context.connectEdit(ui.overlayComboBox, "currentIndexChanged(int)", self._onOverlayChosen)
        self.addShortcut("H", self._onToggleHidden)

    def close(self) -> None:
        super().close()
        self.gallery.close()
        self.annotations.close()

    def refresh(self, changes: Change, state: State) -> None:
        ui, parameters, result, isEntered = self.ui, self.parameters, self.logic.result, self.context.isEntered()
        reason = self.getNoResultReason()
        self.setDisabledReason(reason, ui.uncertaintyButton, ui.overlayComboBox, ui.hideButton, ui.show3DButton)
        self.setDisabledReason("" if ui.galleryButton.checked else reason, ui.galleryButton)
        ui.hideButton.checked = bool(result and not result.visible)
        ui.show3DButton.checked = bool(result and (result.classSegments.hasSurface or result.model))
        ui.uncertaintyButton.checked = parameters.overlay == "uncertainty"
        ui.overlayComboBox.currentIndex = outputs.OVERLAYS.index(parameters.overlay)
        hasSlices = parameters.isProstate and not parameters.pair
        self.gallery.refresh(changes, isEntered and hasSlices and ui.galleryButton.checked)
        if changes & (Change.RESULT | Change.REPORT):
            self._annotation = self._createAnnotation()
        self.annotations.show(self._annotation if isEntered and result and result.visible else None)

    def _createAnnotation(self) -> GlandAnnotation | PairAnnotation | None:
        result, report = self.logic.result, self.logic.report
        if not (result and report and self.parameters.isProstate):
            return None
        if result.montage:
            return PairAnnotation.fromResult(result, list(map(getViewName, report.views)))
        return GlandAnnotation.fromResult(result, report)

    def _onOverlayChosen(self, row: int) -> None:
        self.parameters.overlay = outputs.OVERLAYS[row]

    def _onToggleUncertainty(self) -> None:
        result, isShown = self.logic.requireResult(), self.parameters.overlay != "uncertainty"
        self.parameters.overlay = "uncertainty" if isShown else ""
        if isShown and (index := result.record.leastCertainIndex):
            navigation.jumpToPoint(result.getLabels().to_ras(index))
            self.context.message.show(_("The views show where the edge is least certain. A point there helps most."))

    def _onToggleHidden(self) -> None:
        result = self.logic.requireResult()
        result.setVisible(not result.visible)
        if not self.controller.isScanInView():
            visibility.showOnlyResultsOf(visibility.getBackgroundVolume())
        self.controller.notify(Change.VISIBILITY)

    def _onToggle3D(self) -> None:
        result = self.logic.requireResult()
        if result.classSegments.hasSurface or result.model:
            result.classSegments.setSurfaceShown(False)
            if result.model:
                slicer.mrmlScene.RemoveNode(result.model)
        else:
            self.ui.galleryButton.checked = False  # Its layout has no 3D view.
            self.context.runner.submit(lambda: surfaces.createModelTask(result).then(widgets.focus3DView))
        self.context.scheduleRefresh()

"""The panel: it owns the controller and the sections, and keeps the selected scan in step with the slice views."""

import slicer
from slicer.i18n import tr as _

from SpAEMCommonLib import priors, tables, visibility
from SpAEMCommonLib.base_panel import BasePanel
from SpAEMCommonLib.slicer_types import Layout, Node, VolumeNode
from SpAEMSegmentLib.logic.parameters import Parameters
from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic
from SpAEMSegmentLib.panel.batch_section import BatchSection
from SpAEMSegmentLib.panel.brain_section import BrainSection
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController
from SpAEMSegmentLib.panel.correction_section import CorrectionSection
from SpAEMSegmentLib.panel.export_section import ExportSection
from SpAEMSegmentLib.panel.fusion_section import FusionSection
from SpAEMSegmentLib.panel.input_section import InputSection
from SpAEMSegmentLib.panel.modality_section import ModalitySection
from SpAEMSegmentLib.panel.planning_section import PlanningSection
from SpAEMSegmentLib.panel.result_section import ResultSection
from SpAEMSegmentLib.panel.section import Section
from SpAEMSegmentLib.panel.sign_off_section import SignOffSection
from SpAEMSegmentLib.panel.slider_section import SliderSection
from SpAEMSegmentLib.panel.spacing_section import SpacingSection
from SpAEMSegmentLib.panel.stills_section import StillsSection
from SpAEMSegmentLib.panel.view_section import ViewSection
from SpAEMSegmentLib.panel.worklist_section import WorklistSection


class SegmentPanel(BasePanel[Parameters]):
    def __init__(self, logic: SpAEMSegmentLogic, uiPath: str, layout: Layout) -> None:
        super().__init__(logic.parameters, uiPath, layout)
        self.logic, context = logic, self.context
        self._backgroundVolume: VolumeNode | None = None
        self.controller = controller = SegmentController(logic, context)
        self.inputs = InputSection(context, controller, self._showScan)
        self.spacing, self.views = SpacingSection(context, controller), ViewSection(context, controller)
        self.worklist = WorklistSection(context, controller)
        self.batch = BatchSection(context, controller, self.worklist.getBatchSettings)
        self._sections: tuple[Section, ...] = (
            self.inputs,  # First, because it shows the widgets of the method, some of which later sections hide.
            self.spacing,
            ModalitySection(context, controller),
            self.worklist,
            StillsSection(context, controller),
            ResultSection(context, controller),
            SliderSection(context, controller),
            self.views,
            CorrectionSection(context, controller),
            PlanningSection(context, controller),
            SignOffSection(context, controller, self.worklist.save),
            ExportSection(context, controller),
            BrainSection(context, controller),
            FusionSection(context, controller),
            self.batch,
        )
        self.message.connectClick(self.ui.segmentButton, self._onSegment)
        scene = slicer.mrmlScene
        self.addObserver(scene, scene.StartCloseEvent, self._onSceneClosing)
        self.addObserver(scene, scene.EndImportEvent, self._onSceneImported, priority=-1000)
        self.refresh()
        # Without a minimum, Slicer would narrow the panel when buttons are hidden, and move the views under the mouse.
        self.ui.resultLabel.minimumWidth = self.ui.adjustSection.minimumSizeHint.width()

    @property
    def isBusy(self) -> bool:
        return super().isBusy or self.controller.isBusy or self.batch.runner.isBusy

    def enter(self) -> None:
        selector = self.ui.volumeSelector
        self._selectFirstScan(self.getBackgroundVolume(), *map(selector.nodeFromIndex, range(selector.nodeCount())))
        super().enter()

    def exit(self) -> None:
        super().exit()
        self.refresh()

    def close(self) -> None:
        self.controller.flushPendingUpdates()
        super().close()
        for section in self._sections:
            section.close()
        self.controller.reset()
        self.logic.reset()

    def usePrior(self, node: Node) -> None:
        self.inputs.usePrior(node)
        self.refresh()

    def updateWidgets(self) -> None:
        if self.isEntered:
            self._selectFirstScan(self.getBackgroundVolume())
        hasBackgroundChanged = self._selectScanInViews()
        self.parameters.removeOrphanedScanNodes()
        if self.isEntered:
            self.inputs.loadSitePrior()
        changes = self.controller.processChanges()
        if (background := self._backgroundVolume) and (hasBackgroundChanged or changes & Change.SELECTION):
            visibility.showOnlyResultsOf(self.parameters.volume if self.controller.isScanInView() else background)
        state = self.controller.state
        for section in self._sections:
            section.refresh(changes, state)

    def getBackgroundVolume(self) -> VolumeNode | None:
        """Return the volume that the first slice view shows, and observe that view."""
        composite = visibility.getFirstSliceComposite()
        if composite and not self.hasObserver(composite, "ModifiedEvent", self.scheduleRefresh):
            self.addObserver(composite, "ModifiedEvent", self.scheduleRefresh)
        return visibility.getBackgroundVolume()

    def _selectScanInViews(self) -> bool:
        """Select a scan that has just been loaded or shown. Return True if the views' background has changed."""
        background, parameters = self.getBackgroundVolume(), self.parameters
        if background is self._backgroundVolume:
            return False
        self._backgroundVolume = background
        if background and not (
            self.controller.isScanInView() or _showsPrior(background) or background is parameters.prior
        ):
            text = _("The work on the previous scan was stopped, because the views now show another.")
            self.message.show(text if self.ui.cancelButton.enabled else "", error=True)
            self.runner.cancel()
            self.logic.selectScan(background.GetNodeReference(visibility.SCAN_ROLE) or background, parameters.method)
        return True

    def _selectFirstScan(self, *candidates: VolumeNode | None) -> None:
        """Select the first of `candidates` that is a scan, unless a scan is selected."""
        if not self.parameters.volume:
            self.parameters.volume = next((volume for volume in candidates if volume and not _showsPrior(volume)), None)

    def _showScan(self) -> None:
        volume = self.parameters.volume
        display = volume and volume.GetImageData() and volume.GetDisplayNode()
        # A volume that is still being loaded has no colour node yet, and cannot be shown.
        if display and display.GetColorNode() and self.getBackgroundVolume() is not volume:
            slicer.util.setSliceViewerLayers(background=volume, fit=True)

    def _onSegment(self) -> None:
        self.spacing.applyStep()
        self.refresh()  # The views may show a scan that has not been selected yet.
        self._showScan()
        if result := self.logic.result:
            result.setVisible(True)
        self.controller.segment()

    def _onSceneClosing(self, *_event: object) -> None:
        self.controller.reset()
        self.logic.reset()
        self.worklist.close()
        self._backgroundVolume = None
        self.message.show("")

    def _onSceneImported(self, *_event: object) -> None:
        tables.restorePlots()
        self._backgroundVolume = None
        self.controller.reset()


def _showsPrior(volume: VolumeNode) -> bool:
    """Return True for a probability volume, which SpAEM Prior leaves in the views."""
    return bool(volume.GetNodeReference(priors.PRIOR_ATTRIBUTE))

"""A patient's MRI and ultrasound outlines together."""

from functools import partial

import slicer
from slicer.i18n import tr as _

from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import Node, VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic import fusion
from SpAEMSegmentLib.logic.scene_keys import RESULT_ATTRIBUTE
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.input_section import NODE_CHANGED_SIGNAL
from SpAEMSegmentLib.panel.section import Section


class FusionSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self._shownScanCopy: Node | None = None
        ui.fusionSelector.addAttribute("vtkMRMLSegmentationNode", RESULT_ATTRIBUTE)
        context.connectEdit(ui.fusionSelector, NODE_CHANGED_SIGNAL, partial(fusion.selectOtherResult, self.parameters))
        self.connectButtons(
            {
                ui.fusionShowButton: self._onToggleShown,
                ui.fusionRegisterButton: lambda: context.runner.submit(self._createRegistrationTask),
            }
        )

    def refresh(self, changes: Change, state: State) -> None:
        ui, otherResult, scanCopy = self.ui, self.parameters.fusionResult, fusion.getFusionNode(self.parameters, "scan")
        ui.fusionSelector.setCurrentNode(otherResult)
        reason = self.getNoResultReason() or ("" if otherResult else _("Choose the other scan's outline first"))
        self.setDisabledReason("" if scanCopy else reason, ui.fusionShowButton)
        self.setDisabledReason(reason, ui.fusionRegisterButton)
        ui.fusionShowButton.checked = bool(scanCopy)
        if Change.SCAN in changes and (scanCopy or self._shownScanCopy):  # It must not lie over another patient's scan.
            slicer.util.setSliceViewerLayers(foreground=scanCopy)
        self._shownScanCopy = scanCopy

    def _onToggleShown(self) -> None:
        self.context.scheduleRefresh()
        if fusion.getFusionNode(self.parameters, "scan"):
            fusion.hideOther(self.parameters)
        else:
            self._showTogether()

    def _showTogether(self) -> None:
        self.parameters.overlay = ""
        isAligned = fusion.getFusionNode(self.parameters, "transform")
        fusion.showTogether(self.parameters, self.logic.requireResult())
        if not isAligned:
            self.context.message.show(
                _("The glands are aligned by their centres and axes only. Use Register to refine this.")
            )

    def _createRegistrationTask(self) -> Task:
        return fusion.createDistanceMapsTask(self.parameters, self.logic.requireResult()).then(self._openRegistration)

    def _openRegistration(self, inputs: tuple[VolumeNode, VolumeNode, Node]) -> None:
        fixed, moving, transform = inputs
        self._showTogether()
        if not (module := getattr(slicer.modules, "brainsfit", None)):
            text = _(
                "General Registration is not installed. Register {moving} to {fixed}, with the output {transform}."
            )
            names = {"moving": moving.GetName(), "fixed": fixed.GetName(), "transform": transform.GetName()}
            self.context.message.show(text.format(**names))
            return
        options: dict[str, object] = {
            "fixedVolume": fixed,
            "movingVolume": moving,
            "initialTransform": transform,
            "linearTransform": transform,
        }
        options |= {"useRigid": True, "costMetric": "MSE", "samplingPercentage": 0.05}
        node = slicer.cli.createNode(module, options)
        slicer.util.selectModule(module.name)
        module.widgetRepresentation().setCurrentCommandLineModuleNode(node)

"""The tools for a brain result: its mask, its maps and its structures."""

from slicer.i18n import tr as _

from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import Node, SegmentationNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib import outputs
from SpAEMSegmentLib.interaction import segment_editor
from SpAEMSegmentLib.outputs.derived_volumes import createMapStepsTask
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section


class BrainSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        self.connectButtons(
            {
                self.ui.maskButton: self._onEditMask,
                self.ui.mapsButton: lambda: context.runner.submit(self._createMapsTask),
                self.ui.structuresButton: lambda: context.runner.submit(self._createStructuresTask),
            }
        )

    def refresh(self, changes: Change, state: State) -> None:
        ui = self.ui
        self.setDisabledReason(self.getNoResultReason(), ui.maskButton, ui.mapsButton, ui.structuresButton)

    def _onEditMask(self) -> None:
        mask = self.parameters.mask
        if mask and mask.IsA("vtkMRMLSegmentationNode"):
            self._editMask(mask)
        else:
            self.context.runner.submit(self._createMaskTask)

    def _editMask(self, mask: SegmentationNode) -> None:
        self.controller.flushPendingUpdates()
        segment_editor.openSegmentEditor(mask, self.parameters.requireVolume())

    def _createMaskTask(self) -> Task:
        return outputs.maskTask(self.logic).then(self._editMask)

    def _createStructuresTask(self) -> Task:
        return outputs.structuresTask(self.logic).then(self._confirmAdded)

    def _createMapsTask(self) -> Task:
        return createMapStepsTask(self.logic).then(lambda steps: self._runMapSteps(steps, []))

    def _runMapSteps(self, steps: list[Task], added: list[Node]) -> None:
        if steps:
            self.context.runner.submit(lambda: steps[0].then(lambda node: self._runMapSteps(steps[1:], [*added, node])))
        else:
            self._confirmAdded(*added)

    def _confirmAdded(self, *added: Node) -> None:
        self.context.message.show(_("Added {names}.").format(names=", ".join(node.GetName() for node in added)))

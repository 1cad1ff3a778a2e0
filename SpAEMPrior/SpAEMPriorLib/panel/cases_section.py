"""The panel's Cases section."""

from collections.abc import Sequence

import ctk
import qt
import slicer
from slicer.i18n import tr as _

from SpAEMCommonLib import widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import Node
from SpAEMPriorLib.logic.case_checks import CaseStatus
from SpAEMPriorLib.logic.case_entries import CaseEntry, getSourceVolume, showOnlyOutline
from SpAEMPriorLib.panel.case_queue import CaseQueue
from SpAEMPriorLib.panel.table_presenter import TablePresenter, TableRow


class CasesSection:
    def __init__(self, context: PanelContext, queue: CaseQueue) -> None:
        self.context, self.ui, self._queue = context, context.ui, queue
        self.logic, self.parameters = queue.logic, queue.logic.parameters
        ui = context.ui
        self._table = TablePresenter(ui.caseTable)
        actions = {
            ui.addFolderButton: self._onAddFolder,
            ui.addSceneButton: self._onAddScene,
            ui.addPairButton: self._onAddPair,
            ui.showCaseButton: self._onShow,
            ui.removeButton: self._onRemove,
            ui.clearButton: lambda: self.logic.remove(range(ui.caseTable.rowCount)),
        }
        self._toolTips = {button: button.toolTip for button in actions}
        for button, action in actions.items():
            context.message.connectClick(button, action)
        for edit in (ui.labelsPath, ui.imagesPath):
            edit.filters = ctk.ctkPathLineEdit.Dirs
            edit.connect("currentPathChanged(QString)", context.scheduleRefresh)
        context.connectEdit(ui.labelsSelector, "currentNodeChanged(vtkMRMLNode*)", self._onOutlineSelected)
        context.connectEdit(ui.caseTable, "cellChanged(int,int)", self._onCaseChecked)
        ui.caseTable.connect("itemSelectionChanged()", context.scheduleRefresh)

    def refresh(self, statuses: Sequence[CaseStatus]) -> None:
        ui = self.ui
        self._table.setRows([_createTableRow(status) for status in statuses])
        selectedRows = self._table.getSelectedRows()
        reasons = {
            ui.addFolderButton: "" if ui.labelsPath.currentPath else _("Choose the folder of outlines"),
            ui.addPairButton: "" if ui.labelsSelector.currentNode() else _("Choose an outline"),
            ui.showCaseButton: "" if len(selectedRows) == 1 else _("Select one case in the list"),
            ui.removeButton: "" if selectedRows else _("Select cases in the list"),
            ui.clearButton: "" if statuses else _("The list is empty"),
        }
        for button, reason in reasons.items():
            widgets.setDisabledReason(button, reason, self._toolTips[button])
        usedCountText = _("{used} of {all} will be used").format(
            used=sum(status.isUsed for status in statuses), all=len(statuses)
        )
        hasUnreadCases = any(status.isUsed and not status.summary for status in statuses)
        ui.countLabel.text = (
            _("{all} listed").format(all=len(statuses)) if hasUnreadCases or not statuses else usedCountText
        )

    def _onAddFolder(self) -> None:
        task = self.logic.createAddDirectoryTask(self.ui.labelsPath.currentPath, self.ui.imagesPath.currentPath)
        self.context.runner.submit(lambda: task.then(self._queue.scheduleCheck))

    def _onAddScene(self) -> None:
        self.logic.addScene()
        self._queue.scheduleCheck()

    def _onOutlineSelected(self, node: Node | None) -> None:
        """Select the outline's own scan, so that the previous case's scan is not paired with it by accident."""
        self.ui.imageSelector.setCurrentNode(node and getSourceVolume(node))

    def _onAddPair(self) -> None:
        self.logic.addCase(self.ui.labelsSelector.currentNode(), self.ui.imageSelector.currentNode())
        self._queue.scheduleCheck()

    def _onCaseChecked(self, row: int) -> None:
        self.logic.tick(row, self.ui.caseTable.item(row, 0).checkState() == qt.Qt.Checked)

    def _onRemove(self) -> None:
        self.logic.remove(self._table.getSelectedRows())
        self.ui.caseTable.clearSelection()

    def _onShow(self) -> None:
        self.showCase(self.parameters.entries[self._table.getSelectedRows()[0]])

    def showCase(self, entry: CaseEntry) -> None:
        if entry.isOnDisk:
            self.context.runner.submit(
                lambda: self.logic.createOpenTask(entry).then(self._showSceneCase).then(self._queue.scheduleCheck)
            )
        else:
            self._showSceneCase(entry)

    def _showSceneCase(self, entry: CaseEntry) -> None:
        showOnlyOutline(self.parameters.entries, entry.labels)
        labelmap = entry.labels if entry.labels.IsA("vtkMRMLLabelMapVolumeNode") else None
        mask = entry.labels if entry.labels.IsA("vtkMRMLVolumeNode") and not labelmap else None
        slicer.util.setSliceViewerLayers(
            background=entry.image, foreground=mask, foregroundOpacity=0.4, label=labelmap, labelOpacity=0.4, fit=True
        )
        if self.logic.showHeldOut(entry):
            self.context.message.show(_("Magenta is the result of a prior that had not seen this case."))
        elif self.parameters.scores and self.parameters.scores.priorTable:
            self.context.message.show(_("Press Validate to see this case's held-out result too."))


def _createTableRow(status: CaseStatus) -> TableRow:
    entry = status.entry
    scan = entry.image and (entry.image.name if entry.isOnDisk else entry.image.GetName())
    if status.problem:
        text = _("Cannot be used: {reason}").format(reason=status.problem)
    elif status.summary:
        names = [
            _("Label {value}").format(value=name) if name.isdecimal() else name for name in status.summary.structures
        ]
        text = "; ".join([", ".join(names), *status.notes])
    else:
        text = _("Not read yet")
    sources = map(str, filter(None, entry.key)) if entry.isOnDisk else (node.GetName() for node in entry.nodes)
    warning = entry.isChecked and bool(status.problem or status.notes)
    return TableRow((entry.name, scan or _("none"), text), warning, entry.isChecked, "\n".join([*sources, text]))

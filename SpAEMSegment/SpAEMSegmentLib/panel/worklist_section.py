"""Stepping through a batch's cases. Corrections and approvals are saved to the batch's directory."""

from pathlib import Path

import slicer
from slicer.i18n import tr as _

from spaem.batch.worklist import OpenedCase, Worklist, WorklistCase
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic import worklist_cases
from SpAEMSegmentLib.logic.worklist_cases import CaseLink
from SpAEMSegmentLib.outputs.batch import updateBatchTable
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section


class WorklistSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self._captions: list[str] = []
        self.close()
        self.connectButtons(
            {
                ui.worklistButton: self._onStart,
                ui.previousButton: lambda: self._goToCase(self._caseIndex - 1),
                ui.nextButton: lambda: self._goToCase(self._caseIndex + 1),
            }
        )
        context.connectEdit(ui.caseComboBox, "currentIndexChanged(int)", self._goToCase)
        ui.batchOutputPath.connect("currentPathChanged(QString)", context.scheduleRefresh)

    def close(self) -> None:
        self._worklist: Worklist | None = None
        self._openedCase: OpenedCase | None = None
        self._caseIndex = -1

    def refresh(self, changes: Change, state: State) -> None:
        ui = self.ui
        if Change.SCAN in changes:
            with self.context.message.reportErrors():
                self._followSelection()
        cases, selectedCase = self._worklist.cases if self._worklist else [], self._getSelectedCase()
        isApproved = state is State.APPROVED
        if selectedCase and Change.REPORT in changes and isApproved != (selectedCase.state == "approved"):
            self.save()  # An approval that has become void must not stay in the batch's table.
        reason = "" if ui.batchOutputPath.currentPath else _("Choose the directory of a batch's results")
        self.setDisabledReason(reason, ui.worklistButton)
        captions = [
            f"{number}/{len(cases)}  {case.job.name}: {_describeState(case, case is selectedCase, isApproved)}"
            for number, case in enumerate(cases, 1)
        ]
        if captions != self._captions:
            self._captions = captions
            ui.caseComboBox.clear()
            ui.caseComboBox.addItems(captions)
        # A case's name and state are never shown above another scan's measurements.
        isCaseShown = selectedCase or (state is State.NO_SCAN and self._worklist)
        ui.caseComboBox.currentIndex = self._caseIndex if isCaseShown else -1
        ui.worklistWidget.visible = bool(cases)
        ui.previousButton.enabled, ui.nextButton.enabled = self._caseIndex > 0, self._caseIndex < len(cases) - 1

    def getBatchSettings(self) -> dict[str, object]:
        """Return the batch's values of the settings that a reader changes per case. Others would redo all cases."""
        case = self._getSelectedCase()
        if not (case and (record := case.output_paths.read_record()) and record.fit):
            return {}
        names = (*self.parameters.methodEntry.live_settings, "swap_apex_base", "view")
        return {name: value for name, value in record.fit["settings"].items() if name in names}

    def save(self) -> None:
        """Save the selected scan's result, if it is a case's and has changed."""
        if link := worklist_cases.getSelectedLink(self.parameters):
            self._readWorklist(link)
            self.context.runner.submit(self._createSaveTask)

    def _getSelectedCase(self) -> WorklistCase | None:
        link = worklist_cases.getSelectedLink(self.parameters)
        if not (link and self._worklist and link.directory == self._worklist.directory):
            return None
        return next((case for case in self._worklist.cases if case.job.name == link.caseName), None)

    def _followSelection(self) -> None:
        """Show the worklist of the selected case or, in a scene that has just been opened, of the last one."""
        link, lastVolume = worklist_cases.getSelectedLink(self.parameters), self.parameters.worklistVolume
        if link:
            self.parameters.worklistVolume = self.parameters.volume
        elif lastVolume and not self._worklist:
            link = worklist_cases.getCaseLinks().get(lastVolume)
        if link:
            worklist = self._readWorklist(link)
            self._caseIndex = worklist.cases.index(link.findCase(worklist))

    def _readWorklist(self, link: CaseLink) -> Worklist:
        if not self._worklist or self._worklist.directory != link.directory:
            self._worklist = Worklist.read(link.directory)
        return self._worklist

    def _onStart(self) -> None:
        directory = Path(self.ui.batchOutputPath.currentPath).resolve()
        Worklist.read(directory)  # A directory without a batch is refused before the current case is closed.
        self.ui.batchSection.collapsed = True
        self._goToCase(0, directory)

    def _goToCase(self, caseIndex: int, directory: Path | None = None) -> None:
        """Save and close the last case, then open one of this worklist or of the worklist in `directory`."""

        def createLeaveTask() -> Task | None:
            volume = self.parameters.worklistVolume
            if volume and (link := worklist_cases.getCaseLinks().get(volume)):
                self.logic.selectScan(volume, link.method)
                if saveTask := self._createSaveTask():  # Only a saved case is removed, so a full disk loses nothing.
                    return saveTask.then(lambda _none: self.context.runner.submit(createLeaveTask))
                worklist_cases.removeSelectedCase(self.logic)
            self.logic.selectScan(None, self.parameters.method)
            self._worklist = Worklist.read(directory) if directory else self._worklist
            self._caseIndex, self._openedCase, self.parameters.worklistVolume = caseIndex, None, None
            self.context.runner.submit(self._createOpenTask)  # Together with the removal, it would freeze the window.
            return None

        self.context.runner.submit(createLeaveTask)

    def _createSaveTask(self) -> Task | None:
        link = worklist_cases.getSelectedLink(self.parameters)
        if not (link and worklist_cases.hasUnsavedChanges(self.logic)):
            return None
        task = worklist_cases.createSaveTask(self.logic, self._readWorklist(link), self._openedCase)
        return task.then(lambda rows: updateBatchTable(self.parameters, rows))

    def _createOpenTask(self) -> Task | None:
        assert self._worklist
        worklist, case = self._worklist, self._worklist.cases[self._caseIndex]
        for volume, link in worklist_cases.getCaseLinks().items():
            if link.directory == worklist.directory and link.caseName == case.job.name:  # It stayed in the scene.
                self.logic.selectScan(volume, link.method)
                self._showCase(volume)
                return None

        def finish(opened: OpenedCase) -> None:
            worklist_cases.addCase(self.logic, worklist, opened)
            self._openedCase = opened
            self._showCase(self.parameters.requireVolume())

        return Task(lambda _progress: worklist.open_case(case), finish)

    def _showCase(self, volume: VolumeNode) -> None:
        slicer.util.setSliceViewerLayers(background=volume, label=None, fit=True)
        self.controller.showResultWhenMeasured()


def _describeState(case: WorklistCase, isSelected: bool, isApprovedInScene: bool) -> str:
    isStale = isSelected and case.state == "approved" and not isApprovedInScene
    return _("not approved as shown") if isStale else case.state

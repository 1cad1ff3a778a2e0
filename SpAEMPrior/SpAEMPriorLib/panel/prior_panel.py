"""The panel of SpAEMPrior, which is composed of three sections."""

import functools

import slicer

from spaem.prior import PriorSettings
from spaem.validation.settings import ValidationSettings
from SpAEMCommonLib import tables
from SpAEMCommonLib.base_panel import BasePanel
from SpAEMCommonLib.settings_form import SettingsForm
from SpAEMCommonLib.slicer_types import Layout
from SpAEMPriorLib.logic import probability_volumes
from SpAEMPriorLib.logic.prior_logic import SpAEMPriorLogic
from SpAEMPriorLib.panel.case_queue import CaseQueue
from SpAEMPriorLib.panel.cases_section import CasesSection
from SpAEMPriorLib.panel.prior_section import PriorSection
from SpAEMPriorLib.panel.validation_section import ValidationSection

_TEXT_PARAMETERS = ("name", "segments", "labelNames", "spacing")


class PriorPanel(BasePanel):
    def __init__(self, logic: SpAEMPriorLogic, uiPath: str, layout: Layout) -> None:
        super().__init__(logic.parameters, uiPath, layout)
        self.logic, self._queue = logic, CaseQueue(self.context, logic)
        ui, scene = self.ui, slicer.mrmlScene
        sectionArguments = self.context, self._queue
        casesSection = CasesSection(*sectionArguments)
        self._sections = (
            casesSection,
            PriorSection(*sectionArguments),
            ValidationSection(*sectionArguments, casesSection.showCase),
        )
        self.priorForm = SettingsForm(PriorSettings, ui.advancedSection.layout(), self.onSettingChanged)
        self.validationForm = SettingsForm(
            ValidationSettings, ui.advancedSection.layout(), self.onSettingChanged, ["folds"]
        )
        self._edits = {name: getattr(ui, f"{name}LineEdit") for name in _TEXT_PARAMETERS}
        for name, edit in self._edits.items():
            self.connectEdit(edit, "textChanged(QString)", functools.partial(setattr, self.parameters, name))
        for edit in (ui.segmentsLineEdit, ui.spacingLineEdit):
            edit.connect("editingFinished()", self._queue.scheduleCheck)
        for event in (scene.EndCloseEvent, scene.EndImportEvent):
            self.addObserver(scene, event, self._onSceneReplaced, priority=-1000)
        for compositeNode in slicer.util.getNodesByClass("vtkMRMLSliceCompositeNode"):
            self.addObserver(compositeNode, "ModifiedEvent", self._onViewLayersModified)

    def enter(self) -> None:
        self._queue.scheduleCheck()
        super().enter()

    def close(self) -> None:
        super().close()
        self.logic.reset()

    def updateWidgets(self) -> None:
        if not self.isEntered:
            return
        self._queue.runScheduledCheck()
        for name, edit in self._edits.items():
            # Setting the same text would move the cursor.
            if edit.text != getattr(self.parameters, name):
                edit.text = getattr(self.parameters, name)
        self.priorForm.setValues(self.parameters.settings)
        self.validationForm.setValues(self.parameters.validation)
        statuses = self.logic.getStatuses()
        for section in self._sections:
            section.refresh(statuses)

    def _onViewLayersModified(self, *_event: object) -> None:
        if not slicer.mrmlScene.IsBatchProcessing():
            probability_volumes.refreshLegends()

    def _onSceneReplaced(self, *_event: object) -> None:
        tables.restorePlots()
        self.logic.reset()
        self.message.show("")
        self._queue.scheduleCheck()

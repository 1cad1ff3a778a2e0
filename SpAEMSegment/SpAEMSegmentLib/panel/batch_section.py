"""The Batch section. It has a task runner of its own, so the rest of the panel stays usable."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import ctk
import qt
from slicer.i18n import tr as _

from spaem.tissue.settings import TissueSettings
from SpAEMCommonLib import widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.runner import TaskRunner
from SpAEMCommonLib.settings_form import SettingsForm
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib import outputs
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section

if TYPE_CHECKING:
    from spaem.batch.run import BatchResult

_TISSUE_OUTPUTS_BY_ROW = ((), ("structures", "fractions"), ("bids",))


class BatchSection(Section):
    def __init__(
        self, context: PanelContext, controller: SegmentController, getOverrides: Callable[[], dict[str, object]]
    ) -> None:
        """`getOverrides` returns settings that replace the panel's in a batch."""
        super().__init__(context, controller)
        ui, self._getOverrides = self.ui, getOverrides
        self._message = widgets.MessageLabel(ui.batchLabel)
        self._contactSheet: Path | None = None
        self.runner = TaskRunner(ui.batchProgressBar, ui.batchCancelButton, self._message, self._updateButtons)
        self.contrasts = TissueSettings().contrast
        otherOptions = set(TissueSettings.options()) - {"contrast"}
        self.form = SettingsForm(
            TissueSettings, ui.tissueBatchSettings.layout(), self._onContrastsChanged, otherOptions
        )
        self.form.widgets["contrast"].toolTip = _("The scans to use for each subject, identified by their file names")
        ui.batchButton.toolTip = _(
            "Segment every case with the panel's task, prior and settings. A stopped batch resumes"
        )
        for edit in (ui.batchInputPath, ui.batchOutputPath):
            edit.filters = ctk.ctkPathLineEdit.Dirs
            edit.connect("currentPathChanged(QString)", self._updateButtons)
        self._message.connectClick(ui.batchListButton, self._onChooseCaseList)
        self._message.connectClick(ui.batchButton, lambda: self.runner.submit(self._createBatchTask))
        self._message.connectClick(ui.batchSheetButton, self._onOpenContactSheet)

    def close(self) -> None:
        super().close()
        self.runner.close()

    def refresh(self, changes: Change, state: State) -> None:
        self._updateButtons()

    def _updateButtons(self) -> None:
        ui = self.ui
        reason = "" if ui.batchInputPath.currentPath and ui.batchOutputPath.currentPath else _("Choose both paths")
        self.setDisabledReason(_("The batch is running") if self.runner.isBusy else reason, ui.batchButton)
        self.setDisabledReason("" if self._contactSheet else _("Run a batch first"), ui.batchSheetButton)

    def _onContrastsChanged(self, _name: str, contrasts: tuple[str, ...]) -> None:
        self.contrasts = contrasts

    def _onChooseCaseList(self) -> None:
        if path := widgets.askOpenPath(_("Choose a list of cases"), _("Spreadsheets (*.csv *.tsv *.txt)")):
            self.ui.batchInputPath.currentPath = str(path)

    def _createBatchTask(self) -> Task:
        ui = self.ui
        source, outputDirectory = Path(ui.batchInputPath.currentPath), Path(ui.batchOutputPath.currentPath)
        row = 0 if self.parameters.isProstate else ui.tissueBatchOutputsComboBox.currentIndex
        options = self.contrasts, ui.batchDicomCheckBox.checked, _TISSUE_OUTPUTS_BY_ROW[row], self._getOverrides()
        return outputs.batchTask(self.logic, source, outputDirectory, *options).then(self._onBatchFinished)

    def _onBatchFinished(self, batch: "BatchResult") -> None:
        self._contactSheet = batch.sheet.resolve()  # A file URL cannot be relative.
        self._message.show(batch.to_text(), error=bool(batch.failed))

    def _onOpenContactSheet(self) -> None:
        qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(self._contactSheet)))

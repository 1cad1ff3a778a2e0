"""The exports: clipboard, report, labelmap, STL and DICOM."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ctk
import slicer
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.files.export import WITHHELD_MESSAGE
from spaem.files.tables import format_spreadsheet_cell
from spaem.measure import Report
from spaem.measure.dictation import format_dictation
from SpAEMCommonLib import source_files, widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import QtObject
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib import outputs
from SpAEMSegmentLib.logic.measuring import getReportRows
from SpAEMSegmentLib.outputs.dicom import WrittenDicom, createFilingTask, createSourceReader, dicomTask
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section


class ExportSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self.connectButtons(
            {
                ui.copyButton: partial(self._copy, _formatTable, _("The table is on the clipboard.")),
                ui.sentenceButton: partial(self._copy, format_dictation, _("The sentence is on the clipboard.")),
                ui.reportButton: self._onSaveReport,
                ui.labelmapButton: self._onSaveLabelmap,
                ui.surfaceButton: self._onSaveSurface,
                ui.fileButton: self._onSaveReportAndDicom,
                ui.dicomButton: self._onSaveDicom,
                ui.databaseButton: self._onAddToDatabase,
            }
        )

    def refresh(self, changes: Change, state: State) -> None:
        ui, result, report, reason = self.ui, self.logic.result, self.logic.report, self.getNoResultReason()
        self.setDisabledReason(reason, ui.copyButton, ui.sentenceButton, ui.reportButton, ui.labelmapButton)
        self.setDisabledReason(_("Two stills have no surface") if self.parameters.pair else reason, ui.surfaceButton)
        if report and any(flag.withholds for flag in report.flags):
            reason = WITHHELD_MESSAGE
        self.setDisabledReason(reason, ui.dicomButton, ui.databaseButton)
        if result and not (result.volume and source_files.isFromDicom(result.volume)):
            reason = _("The scan did not come from DICOM")
        self.setDisabledReason(reason, ui.fileButton)

    def _copy(self, formatReport: Callable[[Report], str], confirmation: str) -> None:
        def copy(report: Report) -> None:
            slicer.app.clipboard().setText(formatReport(report))
            self.context.message.show(confirmation)
            self.controller.notify(Change.REPORT)

        self.context.runner.submit(lambda: self.logic.createMeasureTask().then(copy), quiet=True)

    def _onSaveReport(self) -> None:
        createTask = partial(outputs.reportTask, self.logic, identified=not self.ui.anonymousCheckBox.checked)
        self._save(createTask, ".pdf", _("PDF (*.pdf);;Web page (*.html)"))

    def _onSaveLabelmap(self) -> None:
        nameFilter = _("Labelmap (*.nrrd *.nii.gz *.nii *.mha *.seg.nrrd)")
        self._save(partial(outputs.labelmapTask, self.logic), ".nrrd", nameFilter, self._describeOtherStructures())

    def _onSaveSurface(self) -> None:
        nameFilter = _("Surface (*.stl)")
        self._save(partial(outputs.surfaceTask, self.logic), ".stl", nameFilter, self._describeOtherStructures())

    def _describeOtherStructures(self) -> str:
        names = ", ".join(structure.name for structure in self.logic.requireResult().readOtherStructures())
        text = _("This format cannot hold overlapping structures, so it omits {names}. Export DICOM includes them.")
        return text.format(names=names) if names else ""

    def _save(self, createTask: Callable[[Path], Task], suffix: str, nameFilter: str, note: str = "") -> None:
        def confirm(savedPath: object) -> None:
            self._showOutcome(_("Saved {path}").format(path=savedPath), note)

        suggestion = widgets.makeFileName(self.logic.requireResult().node, suffix)
        if path := widgets.askSavePath(_("Save"), suggestion, nameFilter):
            self.context.runner.submit(lambda: createTask(path).then(confirm))

    def _askDicomDirectory(self, title: str) -> Path | None:
        createSourceReader(self.logic.requireResult())  # A scan without DICOM is refused before the dialog opens.
        return widgets.askDirectory(title)

    def _onSaveReportAndDicom(self) -> None:
        def confirm(saved: tuple[Path, WrittenDicom]) -> None:
            text = _("Saved {report} and {count} DICOM files.").format(report=saved[0], count=len(saved[1].paths))
            self._showOutcome(text, saved[1].note)

        if directory := self._askDicomDirectory(_("Save the report and DICOM in")):
            isIdentified = not self.ui.anonymousCheckBox.checked
            self.context.runner.submit(lambda: createFilingTask(self.logic, directory, isIdentified).then(confirm))

    def _onSaveDicom(self) -> None:
        def confirm(written: WrittenDicom) -> None:
            text = _("Saved {count} DICOM files in {directory}.").format(count=len(written.paths), directory=directory)
            self._showOutcome(text if written.paths else "", written.note)

        if directory := self._askDicomDirectory(_("Export DICOM to")):
            self.context.runner.submit(lambda: dicomTask(self.logic, directory).then(confirm))

    def _onAddToDatabase(self) -> None:
        database = getattr(slicer, "dicomDatabase", None)
        if not (database and database.isOpen):
            raise InputError(_("Slicer has no DICOM database yet: open its DICOM module once"))
        self.context.runner.submit(lambda: self._createDatabaseTask(database))

    def _createDatabaseTask(self, database: QtObject) -> Task:
        directory = tempfile.TemporaryDirectory()  # If the task is cancelled, it is removed with the task.

        def importFiles(written: WrittenDicom) -> None:
            with directory:
                indexer, imageCountBefore = ctk.ctkDICOMIndexer(), database.imagesCount()
                indexer.addListOfFiles(database, list(map(str, written.paths)), True)
                indexer.waitForImportFinished()
            if written.paths and database.imagesCount() == imageCountBefore:
                raise InputError(_("Slicer's DICOM database did not import the files. Its disk may be full."))
            text = _("Added {count} files to the study in Slicer's DICOM module, which can send them on.")
            self._showOutcome(text.format(count=len(written.paths)) if written.paths else "", written.note)

        return dicomTask(self.logic, Path(directory.name)).then(importFiles)

    def _showOutcome(self, confirmation: str, note: str) -> None:
        self.context.message.show(f"{confirmation}\n{note}".strip(), error=bool(note))


def _formatTable(report: Report) -> str:
    """Return tab-separated text in which no structure name is read as a spreadsheet formula."""
    headings, *rows = getReportRows(report)
    lines = [headings, *([format_spreadsheet_cell(" ".join(name.split())), *cells] for name, *cells in rows)]
    return "".join("\t".join(line) + "\n" for line in (*lines, *report.to_brain_table()))

"""The result's measurements and warnings, and its comparison with a reference."""

import html

from slicer.i18n import tr as _

from spaem.measure import Report
from spaem.measure.approval import format_approval_status
from SpAEMCommonLib import segments, tables, visibility, widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib import outputs
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State, isMouseButtonDown
from SpAEMSegmentLib.panel.report_html import formatReport
from SpAEMSegmentLib.panel.section import Section
from SpAEMSegmentLib.panel.spacing_section import needsSpacing


class ResultSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        self.connectButtons({self.ui.plotButton: lambda: context.runner.submit(self._createPlotTask)})

    def refresh(self, changes: Change, state: State) -> None:
        ui, report = self.ui, self.logic.report
        brainTable = report.to_brain_table() if report else []
        ui.structuresLabel.text = widgets.formatTableHtml(brainTable) if brainTable else _("No structures.")
        ui.comparisonLabel.text = self._formatComparison()
        reason = self.getNoResultReason() or ("" if self.parameters.reference else _("Choose a reference first"))
        self.setDisabledReason(_("Each still has its own α") if self.parameters.pair else reason, ui.plotButton)
        if not report:
            ui.resultLabel.text, ui.warningLabel.text = self._getPlaceholder(state), ""
        else:
            ui.resultLabel.text = formatReport(report, self.logic.reportIfApproved)
            # A warning that comes or goes would move the slider from under the mouse.
            if not (state is State.PREVIEWING and isMouseButtonDown()):
                ui.warningLabel.text = self._formatNotes(report)
        ui.warningLabel.visible = bool(ui.warningLabel.text)

    def _getPlaceholder(self, state: State) -> str:
        if state is State.NO_SCAN:
            return html.escape(_("Load a scan, or a phantom from File > Download Sample Data."))
        return html.escape(_("Press Segment.")) if state is State.READY else ""

    def _formatNotes(self, report: Report) -> str:
        result, scan, viewed = self.logic.requireResult(), self.parameters.volume, visibility.getBackgroundVolume()
        notes = [html.escape(_("Model: {name}.").format(name=name))] if (name := result.record.fit.prior_name) else []
        if result.isEdited():
            notes.append(html.escape(_("The measurements include your edits.")))
        if result.placedDiameters:
            notes.append(html.escape(_("They follow the lines that you placed.")))
        if report.approval and result.approval:
            notes.append(f"<b>{html.escape(format_approval_status(report.approval))}.</b>")
        warnings = []
        if self.logic.isOutdated and not self.controller.isBusy:
            warnings.append(_("The inputs or settings have changed since this result: press Segment."))
        if scan and viewed and not self.controller.isScanInView():
            text = _("These measurements are for {scan}, but the views show {viewed}.")
            warnings.append(text.format(scan=scan.GetName(), viewed=viewed.GetName()))
        warnings += [flag.message for flag in report.flags]
        if needsSpacing(report, scan):
            warnings.append(_("Type the spacing under Advanced, below."))
        if changed := result.describeChangesSinceApproval():
            warnings.append(
                _("The approval is void, because {changes} changed. Approve again.").format(changes=changed)
            )
        if note := result.describeOmittedStructures():
            warnings.append(note)
        return f"<div>{' '.join(notes)}</div>{''.join(map(widgets.formatWarningHtml, warnings))}"

    def _formatComparison(self) -> str:
        comparison, reference = self.controller.comparison, self.parameters.reference
        if not (comparison and reference and self.logic.result):
            return ""
        segmentIds = outputs.getReferenceSegments(self.logic) or ()
        names = ", ".join(segments.getSegmentNames(reference)[segmentId] for segmentId in segmentIds)
        caption = _("Compared with {names}.").format(names=names or reference.GetName())
        return f"{widgets.formatTableHtml(comparison.to_table())}<p>{html.escape(caption)}</p>"

    def _createPlotTask(self) -> Task:
        return outputs.dicePlotTask(self.logic).then(tables.showPlot)

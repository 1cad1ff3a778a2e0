"""The panel's Validate button and Validation section."""

import html
from collections.abc import Callable, Sequence

from slicer.i18n import tr as _

from spaem.core.errors import InputError
from SpAEMCommonLib import tables, widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMPriorLib.logic.case_checks import CaseStatus, formatNameList
from SpAEMPriorLib.logic.case_entries import CaseEntry
from SpAEMPriorLib.logic.validation_scores import ValidationScores
from SpAEMPriorLib.panel.case_queue import CaseQueue
from SpAEMPriorLib.panel.table_presenter import TablePresenter, TableRow

_DEFAULT_FOLD_COUNTS = (0, 10, 6, 3)


class ValidationSection:
    def __init__(self, context: PanelContext, queue: CaseQueue, showCase: Callable[[CaseEntry], None]) -> None:
        self._showCase = showCase
        self.context, self.ui, self._queue = context, context.ui, queue
        self.logic, self.parameters = queue.logic, queue.logic.parameters
        ui = context.ui
        self._table = TablePresenter(ui.scoreTable)
        self._foldCounts: list[int] = []
        actions = {
            ui.validateButton: self._onValidate,
            ui.plotButton: self._showAlphaPlot,
            ui.agreementButton: self._showAgreement,
            ui.showScoredButton: self._onShow,
            ui.scoresButton: self._onSave,
        }
        self._toolTips = {button: button.toolTip for button in actions}
        for button, action in actions.items():
            context.message.connectClick(button, action)
        context.connectEdit(ui.foldsComboBox, "currentIndexChanged(int)", self._onFoldsSelected)
        context.connectEdit(ui.baselinesCheckBox, "toggled(bool)", lambda on: setattr(self.parameters, "baselines", on))
        ui.scoreTable.connect("itemSelectionChanged()", context.scheduleRefresh)

    def refresh(self, statuses: Sequence[CaseStatus]) -> None:
        ui, scores, settings = self.ui, self.parameters.scores, self.parameters.validation
        hasTooFewCases = sum(status.entry.isChecked for status in statuses) < (1 if settings.starter else 2)
        missingReason = "" if scores else _("Press Validate first")
        busyReason = _("Wait, or press Cancel") if self.context.runner.isBusy else ""
        hasCurves, hasVolumes = bool(scores and scores.diceCurves), bool(scores and scores.referenceVolumesMl)
        reasons = {
            ui.validateButton: busyReason or (_("Add at least two outlined cases first") if hasTooFewCases else ""),
            ui.plotButton: missingReason or ("" if hasCurves else _("α matters only for cases that have scans")),
            ui.agreementButton: missingReason or ("" if hasVolumes else _("Volumes need cases that have scans")),
            ui.showScoredButton: missingReason
            or ("" if len(self._table.getSelectedRows()) == 1 else _("Select one case above")),
            ui.scoresButton: missingReason,
        }
        for button, reason in reasons.items():
            widgets.setDisabledReason(button, reason, self._toolTips[button])
        self._updateFoldsComboBox(settings.folds)
        ui.foldsComboBox.enabled = not settings.starter
        ui.baselinesCheckBox.checked = self.parameters.baselines
        ui.baselinesLabel.text = _formatMethodTable(scores) if scores and scores.priorTable else ""
        ui.scoreTable.visible = bool(scores)
        ui.scoresLabel.text = (
            _formatScores(scores, self.logic.areScoresOutdated(statuses)) if scores else _("Not validated yet.")
        )
        if scores:
            headings, *rows = scores.caseTable
            ui.scoreTable.columnCount = len(headings)
            ui.scoreTable.setHorizontalHeaderLabels([heading.replace(" ", "\n", 1) for heading in headings])
            self._table.setRows([TableRow(tuple(row), row[0] in scores.outlierNames) for row in rows])

    def _updateFoldsComboBox(self, folds: int) -> None:
        comboBox, foldCounts = self.ui.foldsComboBox, list(dict.fromkeys([*_DEFAULT_FOLD_COUNTS, folds]))
        if foldCounts != self._foldCounts:
            self._foldCounts = foldCounts
            comboBox.clear()
            comboBox.addItems(
                [_("{count} folds").format(count=count) if count else _("Leave one out") for count in foldCounts]
            )
        comboBox.currentIndex = foldCounts.index(folds)

    def _onFoldsSelected(self, row: int) -> None:
        self.parameters.update(folds=self._foldCounts[row])

    def _onValidate(self) -> None:
        self._queue.submit(
            self.logic.createLoaderForCheckedCases(),
            lambda loader: self.logic.createValidateTask(loader).then(self._onValidated),
        )

    def _onValidated(self, _validation: object) -> None:
        self.ui.casesSection.collapsed, self.ui.validationSection.collapsed = True, False  # Both would not fit.
        if self.context.isEntered():
            self._showAgreement()

    def _showAlphaPlot(self) -> None:
        if chart := self.logic.plot():
            tables.showPlot(chart)

    def _showAgreement(self) -> None:
        if chart := self.logic.getAgreementPlot():
            tables.showPlot(chart)

    def _onShow(self) -> None:
        name = self.ui.scoreTable.item(self._table.getSelectedRows()[0], 0).text()
        if not (entry := next((entry for entry in self.parameters.entries if entry.name == name), None)):
            raise InputError(_("{name} is no longer in the list of cases").format(name=name))
        self._showCase(entry)

    def _onSave(self) -> None:
        if path := widgets.askSavePath(_("Save the scores"), _("scores") + ".csv", _("Spreadsheet (*.csv)")):
            self.logic.saveScores(path)
            self.context.message.show(_("Saved {path}").format(path=path))


def _formatMethodTable(scores: ValidationScores) -> str:
    """Return the method table transposed, since one column per method fits a narrow panel better."""
    return widgets.formatTableHtml(list(zip(*scores.methodTable, strict=True)))


def _formatScores(scores: ValidationScores, isOutdated: bool) -> str:
    settings, conditions = scores.settings, [scores.scheme, _("no box")]
    if settings.labels_only and not settings.starter:
        conditions.append(_("priors from labels only"))
    if settings.points:
        conditions.append(_("{points} correction points").format(points=settings.points))
    if settings.extend:
        conditions.append(_("sweeps extended by up to {extend:g} mm").format(extend=settings.extend))
    table = widgets.formatTableHtml(scores.priorTable) if scores.priorTable else _formatMethodTable(scores)
    verdict = f"<p><b>{html.escape(scores.verdict)}</b></p>" if scores.verdict else ""
    warnings = [_("The cases or settings have changed since: press Validate.")] if isOutdated else []
    notes = [] if scores.diceCurves else [_("Without scans, only the atlas can be scored.")]
    if scores.excludedNames:
        warnings.append(_("Not scored: {names}.").format(names=formatNameList(scores.excludedNames)))
    if scores.outlierNames:
        warnings.append(_("Outlying cases, worst first: {names}.").format(names=", ".join(scores.outlierNames)))
    else:
        notes.append(_("No case is an outlier."))
    return (
        f"{verdict}<p>{html.escape(', '.join(conditions))}</p>{table}"
        + "".join(map(widgets.formatWarningHtml, warnings))
        + f"<p>{html.escape(' '.join([*notes, _('Dice of each case:')]))}</p>"
    )

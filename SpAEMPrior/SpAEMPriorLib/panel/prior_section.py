"""The panel's Build button and Prior section."""

import html
from collections.abc import Sequence

import slicer
from slicer.i18n import tr as _

from spaem.prior import Prior
from SpAEMCommonLib import priors, widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import Node
from SpAEMPriorLib.logic import probability_volumes
from SpAEMPriorLib.logic.case_checks import CaseStatus, formatNameList
from SpAEMPriorLib.logic.case_entries import showOnlyOutline
from SpAEMPriorLib.panel.case_queue import CaseQueue


class PriorSection:
    def __init__(self, context: PanelContext, queue: CaseQueue) -> None:
        self.context, self.ui, self._queue = context, context.ui, queue
        self.logic, self.parameters = queue.logic, queue.logic.parameters
        ui = context.ui
        self._classes: dict[int, str] = {}
        actions = {
            ui.buildButton: self._onBuild,
            ui.viewButton: self._showProbabilityVolume,
            ui.useButton: self._onUse,
            ui.saveButton: self._onSave,
            ui.loadButton: self._onLoad,
        }
        self._toolTips = {button: button.toolTip for button in actions}
        for button, action in actions.items():
            context.message.connectClick(button, action)
        priors.addPriorFilter(ui.priorSelector)
        context.connectEdit(ui.priorSelector, "currentNodeChanged(vtkMRMLNode*)", self._onPriorSelected)
        context.connectEdit(
            ui.classComboBox, "currentIndexChanged(int)", lambda _createTableRow: self._showProbabilityVolume()
        )

    def refresh(self, statuses: Sequence[CaseStatus]) -> None:
        ui, node = self.ui, self.parameters.prior
        missingReason = "" if any(status.entry.isChecked for status in statuses) else _("Add some outlined cases first")
        busyReason = _("Wait, or press Cancel") if self.context.runner.isBusy else ""
        widgets.setDisabledReason(ui.buildButton, busyReason or missingReason, self._toolTips[ui.buildButton])
        for button in (ui.viewButton, ui.useButton, ui.saveButton):
            widgets.setDisabledReason(button, "" if node else _("Build or load a prior first"), self._toolTips[button])
        ui.priorSelector.setCurrentNode(node)
        prior = self.logic.prior
        self._updateClassComboBox()
        ui.summaryLabel.text = f"<p>{html.escape(_describePrior(prior))}</p>" if prior else ""
        ui.summaryLabel.visible = bool(prior)

    def _updateClassComboBox(self) -> None:
        comboBox, prior = self.ui.classComboBox, self.logic.prior
        classes = prior.classes if prior else {}
        if classes != self._classes:
            self._classes, wasBlocked = classes, comboBox.blockSignals(True)
            comboBox.clear()
            comboBox.addItems(list(classes.values()))
            comboBox.blockSignals(wasBlocked)
        comboBox.visible = len(classes) > 1

    def _onBuild(self) -> None:
        self._queue.submit(
            self.logic.createLoaderForCheckedCases(),
            lambda loader: self.logic.createBuildTask(loader).then(self._onBuilt),
        )

    def _onBuilt(self, node: Node) -> None:
        self._onPriorAdded(node)
        if names := [
            status.entry.name for status in self.logic.getStatuses() if status.entry.isChecked and status.problem
        ]:
            self.context.message.show(_("Built without {names}.").format(names=formatNameList(names)), error=True)

    def _onPriorAdded(self, _node: Node) -> None:
        # If the user has switched to another module in the meantime, their views are left unchanged.
        if self.context.isEntered():
            self._updateClassComboBox()
            self._showProbabilityVolume()

    def _showProbabilityVolume(self) -> None:
        volumes = self.logic.volumes()
        showOnlyOutline(self.parameters.entries, None)
        probability_volumes.showVolume(volumes[list(self._classes)[self.ui.classComboBox.currentIndex]])

    def _onPriorSelected(self, node: Node) -> None:
        self.parameters.prior = node

    def _onUse(self) -> None:
        if self.parameters.draft is self.parameters.prior:
            self.parameters.draft = None
        slicer.util.getModuleWidget("SpAEMSegment").usePrior(self.parameters.prior)

    def _onSave(self) -> None:
        name = widgets.makeFileName(self.parameters.prior, ".npz")
        if path := widgets.askSavePath(_("Save the prior"), name, _("SpAEM prior (*.npz)")):
            self.logic.save(path)
            self.context.message.show(_("Saved {path}").format(path=path))

    def _onLoad(self) -> None:
        if path := widgets.askOpenPath(_("Load a prior"), _("SpAEM prior (*.npz)")):
            self.context.runner.submit(lambda: self.logic.createLoadTask(path).then(self._onPriorAdded))


def _describePrior(prior: Prior) -> str:
    sentences = [_("{classes}. Cases: {count}.").format(classes=", ".join(prior.classes.values()), count=prior.cases)]
    if prior.learned:
        sentences.append(_("It has learned the edge from their scans."))
    elif prior.alpha is None:
        sentences.append(_("It holds their position and shape, and has learned nothing from scans."))
    else:
        sentences.append(_("It holds their position and shape, and no model of the edge."))
    if prior.alpha is not None:
        sentences.append(_("Default α: {alpha:.2g}.").format(alpha=prior.alpha))
    return " ".join(sentences)

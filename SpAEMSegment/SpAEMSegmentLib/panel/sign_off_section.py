"""The PSA, the reader, and the approval."""

import getpass
import re
from collections.abc import Callable

import qt
import slicer
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.files.tables import format_psa_limit_note, is_psa_limit
from spaem.measure.approval import get_approval_blocker
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section

_READER_SETTING = "SpAEM/Reader"
_PSA_PATTERN = re.compile(r"\d*\.\d+|\d+\.?|\d+,\d{0,2}", re.ASCII)  # A decimal comma is valid, but 1,200 is ambiguous.


class SignOffSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController, onApprovalSet: Callable[[], None]) -> None:
        """`onApprovalSet` is called when the user has approved or reopened a result."""
        super().__init__(context, controller)
        ui, self._onApprovalSet = self.ui, onApprovalSet
        self.connectButtons({ui.approveButton: self._onApproveOrReopen})
        context.connectEdit(ui.psaLineEdit, "textChanged(QString)", self._onPsaEdited)
        ui.readerLineEdit.text = qt.QSettings().value(_READER_SETTING) or _getUserName()
        ui.readerLineEdit.connect("textEdited(QString)", lambda text: qt.QSettings().setValue(_READER_SETTING, text))

    def refresh(self, changes: Change, state: State) -> None:
        ui, report, psa = self.ui, self.logic.report, self.parameters.psa
        if Change.SCAN in changes or _parsePsa(ui.psaLineEdit.text) != psa:
            ui.psaLineEdit.text = "" if psa is None else f"{psa:.12g}"
        reason = self.getNoResultReason()
        if not reason and state is not State.APPROVED:
            reason = get_approval_blocker(report.flags) if report else _("The measurements are not ready")
        self.setDisabledReason(reason, ui.approveButton)
        ui.approveButton.text = _("Reopen") if state is State.APPROVED else _("Approve")

    def _onPsaEdited(self, text: str) -> None:
        self.parameters.psa = _parsePsa(text)
        if is_psa_limit(text):
            self.context.message.show(format_psa_limit_note(text))
        elif text.strip() and self.parameters.psa is None:
            raise InputError(_("Type the PSA as a plain number of ng/mL, such as 6.5"))

    def _onApproveOrReopen(self) -> None:
        state = self.controller.state
        if state is State.PREVIEWING:
            raise InputError(_("The measurements are still following the slider. Approve when they are ready."))
        if state is State.APPROVED:
            self.logic.reopen()
        else:
            self.context.runner.cancel()  # The reader approves what is shown, not a fit that is still running.
            self.logic.approve(self.ui.readerLineEdit.text)
        self.controller.history.recordStep()
        self._onApprovalSet()


def _parsePsa(text: str) -> float | None:
    return float(text.replace(",", ".")) if _PSA_PATTERN.fullmatch(text.strip()) else None


def _getUserName() -> str:
    return slicer.app.applicationLogic().GetUserInformation().GetName() or getpass.getuser()

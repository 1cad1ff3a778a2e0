"""The base class of the panel's sections."""

from collections.abc import Callable, Mapping

import qt
from slicer.i18n import tr as _

from SpAEMCommonLib import widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import Button, QtObject, Widget
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State


class Section:
    """A group of widgets: it shows the parameters and the result, and forwards the user's actions."""

    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        self.context, self.ui, self.controller = context, context.ui, controller
        self.logic, self.parameters = controller.logic, controller.parameters
        self._toolTips: dict[Widget, str] = {}
        self.shortcuts: dict[str, QtObject] = {}

    def refresh(self, changes: Change, state: State) -> None:
        """Update the widgets. `changes` are those since the last call."""
        raise NotImplementedError

    def close(self) -> None:
        """Release observers and anything drawn in the views."""
        for shortcut in self.shortcuts.values():
            shortcut.enabled = False

    def connectButtons(self, actions: Mapping[Button, Callable[[], object]]) -> None:
        for button, action in actions.items():
            self.context.message.connectClick(button, action)

    def addShortcut(self, keys: str, action: Callable[[], object]) -> None:
        """Run `action` on the result when `keys` are pressed, while this module is shown."""

        def onActivated() -> None:
            if self.context.isEntered() and self.logic.result:
                self.context.message.show("")
                with self.context.message.reportErrors():
                    action()

        self.shortcuts[keys] = qt.QShortcut(qt.QKeySequence(keys), self.ui.segmentButton)
        self.shortcuts[keys].connect("activated()", onActivated)

    def setDisabledReason(self, reason: str, *targets: Widget) -> None:
        """Disable `targets` with `reason` as their tooltip or, if it is empty, enable them with the form's tooltip."""
        for widget in targets:
            widgets.setDisabledReason(widget, reason, self._toolTips.setdefault(widget, widget.toolTip))

    def getNoResultReason(self) -> str:
        return "" if self.logic.result else _("Press Segment first")

    def getReadOnlyReason(self, state: State) -> str:
        """Return why the result cannot be changed in `state`, or an empty string."""
        return self.logic.lockReason if state is State.APPROVED else self.getNoResultReason()

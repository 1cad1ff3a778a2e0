"""Qt event filters that change how the panels' widgets respond to the mouse wheel and to resizing."""

from collections.abc import Callable

import qt
import slicer

from SpAEMCommonLib.slicer_types import QtEvent, QtObject, Widget

_WHEEL_SENSITIVE_CLASSES = ("QSlider", "QAbstractSpinBox", "QComboBox")


class EventFilter(qt.QObject):
    """Calls `handler(widget, event)` for each event of `eventType`, and consumes the event if the result is true."""

    def __init__(self, owner: QtObject, eventType: int, handler: Callable[[Widget, QtEvent], object]) -> None:
        super().__init__(owner)
        self._eventType, self._handler = eventType, handler

    def eventFilter(self, widget: Widget, event: QtEvent) -> bool:
        return event.type() == self._eventType and bool(self._handler(widget, event))


def installWheelFilter(form: Widget) -> EventFilter:
    """Make the wheel scroll the panel instead of changing the value of a widget of `form` under the pointer."""

    def propagateToParent(_widget: Widget, event: QtEvent) -> bool:
        event.ignore()
        return True

    wheelFilter = EventFilter(form, qt.QEvent.Wheel, propagateToParent)
    for widget in slicer.util.findChildren(form):
        if any(map(widget.inherits, _WHEEL_SENSITIVE_CLASSES)):
            widget.installEventFilter(wheelFilter)
            widget.setFocusPolicy(qt.Qt.StrongFocus)  # With WheelFocus, the wheel would take the keyboard focus.
    return wheelFilter


def fitLabelHeight(label: Widget) -> None:
    """Set the minimum height of a word-wrapped `label`, because a collapsible section ignores `heightForWidth`.

    The label keeps at least its `baseSize`, so that the widgets below it do not move when its text changes.
    """
    label.minimumHeight = 0  # heightForWidth never returns less than minimumHeight.
    label.minimumHeight = max(label.heightForWidth(label.width) if label.text else 0, label.baseSize.height())

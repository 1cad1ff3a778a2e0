"""The base class of both panels. It observes a parameter node, and separates the user's edits from the scene's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import qt
import slicer
from slicer.util import VTKObservationMixin

from SpAEMCommonLib import event_filters, widgets
from SpAEMCommonLib.runner import TaskRunner
from SpAEMCommonLib.slicer_types import FormWidgets, Layout, ParameterNode, QtEvent, Widget
from SpAEMCommonLib.stored_values import ParameterOwner

type EditAction = Callable[[Any], object]
"""Receives the argument of a widget's signal, whose type depends on the signal."""


class PanelParameters(ParameterOwner, Protocol):
    def update(self, **changes: Any) -> None:
        """Change settings by name."""


@dataclass(frozen=True)
class PanelContext:
    """The parts of a panel that its sections may use. The callables are those of `BasePanel`."""

    ui: FormWidgets
    message: widgets.MessageLabel
    runner: TaskRunner
    connectEdit: Callable[[Widget, str, EditAction], None]
    scheduleRefresh: Callable[..., None]
    isEntered: Callable[[], bool]


class BasePanel[P: PanelParameters](VTKObservationMixin):
    """Loads the form at `uiPath` into `layout`. Subclasses implement `updateWidgets`.

    The form must have a `messageLabel`, a `progressBar` and a `cancelButton`.
    """

    def __init__(self, parameters: P, uiPath: str, layout: Layout) -> None:
        super().__init__()
        self.parameters = parameters
        self.ui = ui = widgets.loadPanel(uiPath, layout)
        self.isEntered = self._isRefreshing = False
        self._sceneChangeDepth = 0
        self._observedNode: ParameterNode | None = None
        self._refreshTimer = qt.QTimer()
        self._refreshTimer.setSingleShot(True)
        self._refreshTimer.connect("timeout()", self.refresh)
        self.message = widgets.MessageLabel(ui.messageLabel)
        self.runner = TaskRunner(ui.progressBar, ui.cancelButton, self.message, self.scheduleRefresh)
        self.context = PanelContext(
            ui, self.message, self.runner, self.connectEdit, self.scheduleRefresh, lambda: self.isEntered
        )
        self._wrappedLabels = [widget for widget in vars(ui).values() if widget.inherits("QLabel") and widget.wordWrap]
        self._resizeFilter = event_filters.EventFilter(ui.messageLabel, qt.QEvent.Resize, self._onLabelResized)
        for label in self._wrappedLabels:
            label.installEventFilter(self._resizeFilter)
        self._wheelFilter: event_filters.EventFilter | None = None
        scene = slicer.mrmlScene
        # These enclose all other observers: when nodes are added or removed, selectors change without user input.
        for startEvent, endEvent in (
            (scene.NodeAboutToBeRemovedEvent, scene.NodeRemovedEvent),
            (scene.StartBatchProcessEvent, scene.EndBatchProcessEvent),
        ):
            self.addObserver(scene, startEvent, self._onSceneChanging, priority=1000)
            self.addObserver(scene, endEvent, self._onSceneChanged, priority=-1000)

    @property
    def isBusy(self) -> bool:
        """Whether a task or a refresh is running or pending."""
        return self._refreshTimer.active or self.runner.isBusy

    def enter(self) -> None:
        self.isEntered = True
        self._wheelFilter = self._wheelFilter or event_filters.installWheelFilter(self.ui.messageLabel.parent())
        self.refresh()

    def exit(self) -> None:
        self.isEntered = False

    def close(self) -> None:
        self.isEntered = False
        self.runner.close()
        self.removeObservers()
        self._refreshTimer.stop()
        # The widgets outlive a reload of the module and still emit signals, which must be ignored.
        self._isRefreshing = True

    def connectEdit(self, widget: Widget, signal: str, action: EditAction) -> None:
        """Call `action` with the argument of `signal` when the user changes `widget`, but not when the scene does."""
        lastValue: object = None

        def onEdited(value: object) -> None:
            nonlocal lastValue
            lastValue = value
            if self.isEntered and not (self._isRefreshing or self._sceneChangeDepth):
                self.message.show("")
                with self.message.reportErrors():
                    action(value)
            self.scheduleRefresh()

        widget.connect(signal, onEdited)
        # A selector does not emit currentNodeChanged between two nodes that have the same name, such as "1: US".
        if signal.startswith("currentNodeChanged"):
            widget.connect("nodeActivated(vtkMRMLNode*)", lambda node: None if node is lastValue else onEdited(node))

    def onSettingChanged(self, name: str, value: object) -> None:
        with self.message.reportErrors():
            self.parameters.update(**{name: value})

    def scheduleRefresh(self, *_event: object) -> None:
        """Refresh from the event loop. While the runner delays its tasks for a moving slider, this waits too."""
        if not self._isRefreshing and (self.runner.remainingDelayMs or not self._refreshTimer.active):
            self._refreshTimer.start(self.runner.remainingDelayMs)

    def refresh(self) -> None:
        """Observe the module's current parameter node, and update the widgets from it."""
        self._refreshTimer.stop()
        if self._isRefreshing or slicer.mrmlScene.IsBatchProcessing():
            return
        self._isRefreshing = True
        if (node := self.parameters.requireNode(True)) is not self._observedNode:
            self._observedNode = node
            self.addObserver(node, "ModifiedEvent", self.scheduleRefresh)
        with self.message.reportErrors(), slicer.util.RenderBlocker():
            self.updateWidgets()
        for label in self._wrappedLabels:
            event_filters.fitLabelHeight(label)
        self._isRefreshing = False

    def updateWidgets(self) -> None:
        raise NotImplementedError

    def _onLabelResized(self, label: Widget, event: QtEvent) -> None:
        if event.size().width() != event.oldSize().width():
            event_filters.fitLabelHeight(label)

    def _onSceneChanging(self, *_event: object) -> None:
        self._sceneChangeDepth += 1

    def _onSceneChanged(self, *_event: object) -> None:
        self._sceneChangeDepth = max(self._sceneChangeDepth - 1, 0)
        self.scheduleRefresh()

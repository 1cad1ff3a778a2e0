"""Keeps the result, and everything derived from it, up to date while the user drags, draws and edits.

MRML events arrive as `Change` values. `processChanges` runs once per refresh of the panel: it starts the tasks that the
changes call for, and hands the changes on to the sections.
"""

from collections.abc import Callable
from enum import Enum, Flag, auto

import qt
import slicer
from slicer.i18n import tr as _

from spaem.core.errors import FlagCode, InputError
from spaem.core.image import Image
from spaem.measure import Comparison, Report
from spaem.pipeline import OUTLINE, TISSUE
from SpAEMCommonLib import calibration, visibility
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import Node, QtObject
from SpAEMCommonLib.task import Task
from SpAEMCommonLib.volume_loading import LoadedScan
from SpAEMSegmentLib import outputs
from SpAEMSegmentLib.interaction import navigation
from SpAEMSegmentLib.interaction.slice_preview import SlicePreview, restoreVisibility
from SpAEMSegmentLib.logic import markups, surfaces
from SpAEMSegmentLib.logic.node_removal import removeNode
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_keys import PLOT_ROLE
from SpAEMSegmentLib.logic.segment_logic import FRAME_SECONDS, SpAEMSegmentLogic
from SpAEMSegmentLib.logic.undo_history import UndoHistory
from SpAEMSegmentLib.panel.changes import Change, ChangeObserver

_SLIDER_DEBOUNCE_SECONDS = 0.1  # For which a slider must be still before the whole scan is labelled.
_MEASURE_INTERVAL_MS = 100
_IDLE_DELAY_MS = 150
_HEAD_FLAG = FlagCode.WRONG_MODALITY.create_flag(withholds=True, description="a head")


class State(Enum):
    NO_SCAN = auto()
    READY = auto()
    """The scan has no result."""
    SEGMENTING = auto()
    """Segment was pressed, and the scan's first result is being computed."""
    PREVIEWING = auto()
    """A slider is moving. The views show a preview, and the scene still has the previous labels."""
    REVIEWING = auto()
    APPROVED = auto()
    """The result is locked until it is reopened."""


class _Output(Flag):
    """What is derived from the result, and is recomputed once the user is idle."""

    NONE = 0
    MODEL = auto()
    OVERLAY = auto()
    COMPARISON = auto()
    PLOT = auto()


_INVALIDATED_BY = {
    _Output.MODEL: Change.RESULT | Change.SEGMENTS,
    _Output.OVERLAY: Change.OVERLAY | Change.FIT,
    _Output.COMPARISON: Change.RESULT | Change.SEGMENTS | Change.REFERENCE | Change.INPUTS,
    _Output.PLOT: Change.FIT | Change.REFERENCE,
}
_AFFECTS_REPORT = ~(Change.REPORT | Change.REFERENCE | Change.OVERLAY)


def isMouseButtonDown() -> bool:
    return qt.QApplication.mouseButtons() != qt.Qt.NoButton


class SegmentController:
    """Owns the panel's `State`, and schedules the logic's tasks in response to user actions and scene changes.

    The labels are updated at once, the report several times a second, and other outputs when the user is idle.
    """

    def __init__(self, logic: SpAEMSegmentLogic, context: PanelContext) -> None:
        self.logic, self.parameters = logic, logic.parameters
        self.history, self.slicePreview = UndoHistory(logic), SlicePreview()
        self._runner, self._message, self._scheduleRefresh = context.runner, context.message, context.scheduleRefresh
        self._observer = ChangeObserver(self.parameters, self.notify)
        self._measureTimer = _createTimer(_MEASURE_INTERVAL_MS, self._submitMeasurement)
        self._idleTimer = _createTimer(_IDLE_DELAY_MS, self._onIdle)
        self.reset()

    def reset(self) -> None:
        """Forget the scene, which has been closed or imported."""
        self._observer.close()
        self._measureTimer.stop()
        self._idleTimer.stop()
        self.history.clear()
        self.slicePreview.close()
        self.comparison: Comparison | None = None
        self._pendingChanges, self._staleOutputs = Change.SELECTION, _Output.NONE
        self._cancellationCount = self._runner.cancellationCount
        self._requestedVolume: Node | None = None
        self._detectedHead: Node | None = None
        self._selectedResult: Result | None = None
        self._resultToShow: Result | None = None
        self._nodesAwaitingSlider: set[Node] = set()
        self._promptGeometry: markups.PromptGeometry | None = None

    @property
    def state(self) -> State:
        if not self.parameters.volume:
            return State.NO_SCAN
        if not (result := self.logic.result):
            isSegmenting = self._requestedVolume is self.parameters.volume and self._runner.isBusy
            return State.SEGMENTING if isSegmenting else State.READY
        if self.slicePreview.result:
            return State.PREVIEWING
        return State.APPROVED if result.approval else State.REVIEWING

    @property
    def isBusy(self) -> bool:
        return self._runner.isBusy or self._measureTimer.active or self._idleTimer.active

    def isScanInView(self) -> bool:
        """Return True if the views show the selected scan, one of its other channels, or a volume derived from it."""
        viewed, parameters = visibility.getBackgroundVolume(), self.parameters
        related = (*parameters.channels, parameters.mask, parameters.lesions, parameters.overlayVolume)
        return not viewed or viewed in related or viewed.GetNodeReference(visibility.SCAN_ROLE) in parameters.channels

    # Actions

    def segment(self) -> None:
        self._requestedVolume = self.parameters.volume
        self._runner.submit(self._createLoadOrSegmentTask)

    def showResultWhenMeasured(self) -> None:
        self._resultToShow = self.logic.result
        self._submitMeasurement()

    def previewSlider(self) -> None:
        """After α or β has changed, redraw the visible slices now and the result itself when the slider rests."""
        if self.state in (State.REVIEWING, State.PREVIEWING):
            result, getRegionLabels = self.logic.requireResult(), self.logic.createRegionLabeler()
            self._nodesAwaitingSlider.add(result.node)
            if getRegionLabels and self.slicePreview.show(result, getRegionLabels):
                self._runner.delayTasks(_SLIDER_DEBOUNCE_SECONDS)
                self._runner.submit(self._createSegmentTask, quiet=True)
                return
        self.updateResult()

    def updateResult(self) -> None:
        """Apply the current parameters to the result, unless there is none or it is approved."""
        self.slicePreview.end()
        if self.state not in (State.SEGMENTING, State.REVIEWING):
            return
        if self.logic.estimatePreviewSeconds() < FRAME_SECONDS and not self._runner.isBusy:
            self._createSegmentTask().run()  # On the main thread, so that it is drawn in this frame.
        else:
            self._runner.submit(self._createSegmentTask, quiet=True)

    def beginEdit(self) -> Result:
        """Start a drag of the outline or of a diameter, and return the result to edit."""
        result = self.logic.requireUnlockedResult()
        if not result.isWritable:
            raise InputError(_("This outline has edits that SpAEM cannot track. Continue in Segment Editor."))
        self.slicePreview.end()
        self.history.recordStep()
        return result

    def moveInHistory(self, direction: int) -> None:
        """Undo for a `direction` of -1, and redo for 1."""
        self._runner.cancel()
        self.slicePreview.end()
        markups.stopPlacing(self.parameters.box, self.parameters.points)
        self.history.move(direction)
        self._promptGeometry = markups.getLocalGeometry(self.parameters)

    def flushPendingUpdates(self) -> None:
        self.slicePreview.end()
        if result := self.logic.result:
            result.flushPendingUpdates()

    # Changes

    def notify(self, change: Change) -> None:
        self._pendingChanges |= change
        self._scheduleRefresh()

    def processChanges(self) -> Change:
        """Start the work that the changes since the last call require, and return those changes."""
        if self._runner.cancellationCount != self._cancellationCount:
            self._cancellationCount = self._runner.cancellationCount
            self._pendingChanges |= Change.CANCELLATION
        # The preview outlasts a pause in a drag, because switching between it and the result is slow.
        previewed = self.slicePreview.result
        isSliderActive = self._runner.isBusy or isMouseButtonDown()
        if previewed and not (isSliderActive and previewed is self.logic.result and previewed.visible):
            self.slicePreview.end()
        changes = Change.NONE
        while True:  # A handler can cause further changes.
            self._observer.updateObservations()
            newChanges, self._pendingChanges = self._pendingChanges, Change.NONE
            if not newChanges:
                return changes
            changes |= newChanges
            self._handleChanges(newChanges)

    def _handleChanges(self, changes: Change) -> None:
        parameters = self.parameters
        if Change.RESULT in changes:
            self._onResultSelected()
        if Change.SCAN in changes:
            self._onScanSelected()
        elif Change.PROMPTS in changes:
            self._onPromptsModified()
        if self.logic.dropStaleFit() or not self.logic.result:
            parameters.overlay = ""
        if parameters.overlayVolume and not parameters.overlay:
            removeNode(parameters.overlayVolume)
        for output, causes in _INVALIDATED_BY.items():
            if changes & causes:
                self._staleOutputs |= output
        if _Output.COMPARISON in self._staleOutputs:
            self.comparison = None
        if self.logic.result:
            if changes & _AFFECTS_REPORT and not (self._measureTimer.active or self.logic.isReportCurrent):
                self._measureTimer.start()
            if self._staleOutputs:
                self._idleTimer.start()

    def _onResultSelected(self) -> None:
        previous, self._selectedResult = self._selectedResult, self.logic.result
        if previous and previous is not self._selectedResult and previous.node.GetScene():
            previous.flushPendingUpdates()
        if self._selectedResult and not self.slicePreview.result:
            restoreVisibility(self._selectedResult)

    def _onScanSelected(self) -> None:
        if self._detectedHead and self.parameters.volume is not self._detectedHead:
            self._detectedHead = None
            if not self.parameters.result:  # The user had chosen the prostate task, which detects the next head too.
                self.logic.selectScan(self.parameters.volume, OUTLINE)
        if self._requestedVolume is not self.parameters.volume:  # Loading a scan selects it and requests its fit.
            self._requestedVolume = None
        self._promptGeometry = markups.getLocalGeometry(self.parameters)
        self.parameters.overlay = ""
        if self.parameters.result in self._nodesAwaitingSlider:  # Selecting another scan had cancelled the update.
            self.updateResult()

    def _onPromptsModified(self) -> None:
        markups.initializeBoxDepth(self.parameters.box, self._getOutline)
        markups.removeSupersededBoxes(self.parameters)
        # Slicer raises the same events for a point that follows the mouse, and for a change of transform.
        geometry = markups.getLocalGeometry(self.parameters)
        if geometry != self._promptGeometry and self.parameters.isProstate:
            self._promptGeometry = geometry
            self._message.show("")  # It may still ask for the box.
            self.updateResult()

    def _getOutline(self) -> tuple[Image, bool] | None:
        result = self.logic.result
        return (result.getLabels(), not any(flag.withholds for flag in result.flags)) if result else None

    def _onIdle(self) -> None:
        if self._runner.isBusy or isMouseButtonDown():
            self._idleTimer.start()
        elif self.logic.result:
            with self._message.reportErrors():
                self.flushPendingUpdates()
                self.history.recordStep()
                for createTask in (
                    self._createModelTask,
                    self._createOverlayTask,
                    self._createComparisonTask,
                    self._createPlotTask,
                ):
                    self._runner.submit(createTask, quiet=True)
        self._scheduleRefresh()

    # Tasks

    def _createLoadOrSegmentTask(self) -> Task | None:
        """Load each scan from its files first, and ask for a step that the files lack."""
        if task := self.logic.createNextLoadTask():
            return task.then(self._onScanLoaded)
        if self.parameters.volume and calibration.getUserStep(self.parameters.volume) == 0:
            text = _("The files give no step between the frames. For parallel slices, type it and press Segment.")
            self._message.show(text, error=True)
            return None
        return self._createSegmentTask()

    def _onScanLoaded(self, loaded: LoadedScan) -> None:
        if loaded.volume is self.parameters.volume:
            if loaded.oldToNewMatrix is not None or visibility.getBackgroundVolume() is not loaded.volume:
                slicer.util.setSliceViewerLayers(background=loaded.volume, fit=True)
            if loaded.frameIndex is not None:
                navigation.jumpToFrame(loaded.volume, loaded.frameIndex)
        if loaded.note:
            self._message.show(loaded.note)
        if self.state is not State.APPROVED:
            self.segment()

    def _createSegmentTask(self) -> Task:
        previous, previousFit = self.logic.result, self.logic.cachedFit

        def onFinished(result: Result) -> None:
            if not previous and _HEAD_FLAG in result.record.fit.flags:
                self._switchToBrainTissues(result)
                return
            if previous:
                self._nodesAwaitingSlider.discard(previous.node)
            if previous and previous is not result:
                text = _("The previous result is kept, hidden, as {name}.")
                self._message.show(text.format(name=previous.node.GetName()))
            if not previous and self.parameters.isProstate and not self.parameters.promptNodes:
                self._resultToShow = result
            self.notify(Change.SEGMENTS | (Change.NONE if self.logic.cachedFit is previousFit else Change.FIT))
            if not self.logic.report:
                self._submitMeasurement()

        return self.logic.createSegmentTask().then(onFinished)

    def _switchToBrainTissues(self, prostateResult: Result) -> None:
        volume = self._detectedHead = self.parameters.requireVolume()
        slicer.mrmlScene.RemoveNode(prostateResult.node)
        self.logic.selectScan(volume, TISSUE)
        self._message.show(_("This scan is a head, so the task is now Brain tissues."))
        if not self.logic.result:
            self.segment()

    def _submitMeasurement(self) -> None:
        self._runner.submit(self._createMeasureTask, quiet=True)

    def _createMeasureTask(self) -> Task | None:
        if not (result := self.logic.result) or (self.logic.isReportCurrent and not self._resultToShow):
            return None

        def onMeasured(report: Report) -> None:
            resultToShow, self._resultToShow = self._resultToShow, None
            if resultToShow is result:
                navigation.showResult(result, report)
            self.notify(Change.REPORT)

        return self.logic.createMeasureTask().then(onMeasured)

    def _takeStaleOutput(self, output: _Output) -> bool:
        """Return True if `output` must be recomputed, and mark it as up to date."""
        isStale = output in self._staleOutputs
        self._staleOutputs &= ~output
        return isStale and self.logic.result is not None

    def _createModelTask(self) -> Task | None:
        isStale, result = self._takeStaleOutput(_Output.MODEL), self.logic.result
        return surfaces.createModelTask(result) if isStale and result and result.model else None

    def _createOverlayTask(self) -> Task | None:
        isStale = self._takeStaleOutput(_Output.OVERLAY)
        return outputs.overlayTask(self.logic) if isStale and self.parameters.overlay else None

    def _createComparisonTask(self) -> Task | None:
        def onCompared(comparison: Comparison) -> None:
            self.comparison = None if _Output.COMPARISON in self._staleOutputs else comparison

        isStale = self._takeStaleOutput(_Output.COMPARISON)
        return outputs.comparisonTask(self.logic).then(onCompared) if isStale and self.parameters.reference else None

    def _createPlotTask(self) -> Task | None:
        parameters, isStale = self.parameters, self._takeStaleOutput(_Output.PLOT)
        canPlot = self.logic.cachedFit and parameters.reference and parameters.isProstate and not parameters.pair
        hasPlot = isStale and canPlot and parameters.requireNode(shared=False).GetNodeReference(PLOT_ROLE)
        return outputs.dicePlotTask(self.logic) if hasPlot else None


def _createTimer(intervalMs: int, slot: Callable[[], None]) -> QtObject:
    timer = qt.QTimer()
    timer.setSingleShot(True)
    timer.interval = intervalMs
    timer.connect("timeout()", slot)
    return timer

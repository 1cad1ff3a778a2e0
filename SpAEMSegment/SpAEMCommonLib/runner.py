"""Execution of tasks on a background thread, with a progress bar and a Cancel button."""

import math
import threading
import time
from collections.abc import Callable
from typing import override

import qt
import slicer
import vtk
from slicer.i18n import tr as _
from slicer.util import VTKObservationMixin

from spaem.core.errors import CancelledError
from SpAEMCommonLib.slicer_types import Button, Node, ValueWidget
from SpAEMCommonLib.task import Task
from SpAEMCommonLib.widgets import MessageLabel

# Painting the progress bar holds the GIL, so it is done seldom. A preview finishes before the first update.
_PROGRESS_INTERVAL_SECONDS = 0.25
_JOIN_TIMEOUT_SECONDS = 0.01

type TaskFactory = Callable[[], Task | None]


class _TaskThread(threading.Thread):
    def __init__(self, task: Task, isQuiet: bool) -> None:
        super().__init__(name="SpAEM", daemon=True)
        self.task, self.isQuiet, self.lastProgressTime = task, isQuiet, time.monotonic()
        self.fraction, self.stageName, self.isCancelled = 0.0, "", False
        self.result: object = None
        self.error: Exception | None = None

    @override
    def run(self) -> None:
        try:
            self.result = self.task.work(self._reportProgress)
        except Exception as error:
            self.error = error

    def _reportProgress(self, fraction: float, stageName: str) -> None:
        if self.isCancelled:
            raise CancelledError
        self.fraction, self.stageName = fraction, stageName


class TaskRunner(VTKObservationMixin):
    """Runs one task at a time, and calls `onStateChanged` whenever one is queued, starts, ends or is cancelled."""

    def __init__(
        self, progressBar: ValueWidget, cancelButton: Button, message: MessageLabel, onStateChanged: Callable[[], None]
    ) -> None:
        super().__init__()
        self._progressBar, self._cancelButton = progressBar, cancelButton
        self._message, self._onStateChanged = message, onStateChanged
        self._queue: dict[TaskFactory, bool] = {}  # Each value says whether the task is quiet.
        self.cancellationCount = 0
        self._delayDeadline = 0.0
        self._thread: _TaskThread | None = None
        self._cancelledThreads: list[_TaskThread] = []
        self._pollTimer = qt.QTimer()
        self._pollTimer.connect("timeout()", self._pollThreads)
        for widget in (progressBar, cancelButton):
            policy = widget.sizePolicy
            policy.setRetainSizeWhenHidden(True)
            widget.sizePolicy = policy
        cancelButton.connect("clicked()", self.cancel)
        self.addObserver(slicer.mrmlScene, slicer.mrmlScene.StartCloseEvent, self.cancel)
        self.addObserver(slicer.mrmlScene, slicer.mrmlScene.NodeAboutToBeRemovedEvent, self._onNodeRemoved)
        self._updateProgress()

    @property
    def isBusy(self) -> bool:
        """Whether a task is running or queued."""
        return bool(self._thread or self._queue)

    @property
    def hasActiveThreads(self) -> bool:
        """Whether the runner is busy, or a cancelled thread has yet to stop."""
        return self.isBusy or bool(self._cancelledThreads)

    @property
    def remainingDelayMs(self) -> int:
        """The time that is left of the last `delayTasks`."""
        return max(math.ceil(1000 * (self._delayDeadline - time.monotonic())), 0)

    def submit(self, createTask: TaskFactory, quiet: bool = False) -> None:
        """Queue `createTask`, which is called when the runner is free. A factory that is already queued runs once.

        A `quiet` task shows its progress and enables Cancel only if it is slow.
        """
        self._queue[createTask] = quiet
        self._pollTimer.start(0)
        self._updateProgress()
        self._onStateChanged()

    def delayTasks(self, seconds: float) -> None:
        """Start no task for `seconds`, because a running one competes with the main thread for the GIL."""
        self._delayDeadline = time.monotonic() + seconds

    def cancel(self, *_event: object) -> None:
        """Clear the queue and return at once. The thread stops at its next progress report, without a result."""
        self.cancellationCount += 1
        self._queue.clear()
        if self._thread:
            self._thread.isCancelled = True
            self._cancelledThreads.append(self._thread)
            self._thread = None
        self._updateProgress()
        self._onStateChanged()

    def close(self) -> None:
        """Cancel all tasks, and wait for their threads."""
        self.cancel()
        self.removeObservers()
        self._pollTimer.stop()
        while self._cancelledThreads:
            self._cancelledThreads.pop().join()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _onNodeRemoved(self, _scene: object, _event: str, node: Node) -> None:
        if self._thread and node in self._thread.task.inputs:
            self.cancel()
            self._message.show(_("Stopped, because {name} was deleted.").format(name=node.GetName()))

    def _pollThreads(self) -> None:
        self._pollTimer.interval = 0 if self._thread or self._cancelledThreads else self.remainingDelayMs
        if not self._thread and self._queue and not self.remainingDelayMs:
            self._startNextTask()
        # Slicer's event loop holds the GIL, so a worker runs only while the main thread waits for it.
        for thread in [self._thread] if self._thread else self._cancelledThreads[:1]:
            thread.join(_JOIN_TIMEOUT_SECONDS)
        self._cancelledThreads = [thread for thread in self._cancelledThreads if thread.is_alive()]
        if self._thread and not self._thread.is_alive():
            thread, self._thread = self._thread, None
            self._finishTask(thread)
        self._updateProgress()
        if not self.hasActiveThreads:
            self._pollTimer.stop()

    def _startNextTask(self) -> None:
        createTask = next(iter(self._queue))
        isQuiet = self._queue.pop(createTask)
        with self._message.reportErrors():
            if task := createTask():
                self._thread = _TaskThread(task, isQuiet)
                self._thread.start()
        self._onStateChanged()

    def _finishTask(self, thread: _TaskThread) -> None:
        with self._message.reportErrors(), slicer.util.RenderBlocker():
            if thread.error:
                raise thread.error
            thread.task.finish(thread.result)
        self._onStateChanged()

    def _updateProgress(self) -> None:
        thread = self._thread
        if not thread:
            self._progressBar.value, self._progressBar.format = 0, ""
        elif time.monotonic() - thread.lastProgressTime > _PROGRESS_INTERVAL_SECONDS:
            self._progressBar.value, self._progressBar.format = round(100 * thread.fraction), thread.stageName
            thread.isQuiet, thread.lastProgressTime = False, time.monotonic()
        self._cancelButton.enabled = bool(thread and not thread.isQuiet) or not all(self._queue.values())
        self._progressBar.visible = self._cancelButton.visible = self._cancelButton.enabled

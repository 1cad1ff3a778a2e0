"""Long work in two parts, so that a panel can run it in the background and a script can run it synchronously."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from spaem.core.execution import ProgressCallback, ignore_progress
from SpAEMCommonLib.slicer_types import Node


@dataclass(frozen=True)
class Task[T]:
    """`work` may run on another thread, so it uses only copied data: no MRML, Qt, `print` or `logging`.

    `finish` receives the result of `work` on the main thread, is the only part that changes the scene, and returns the
    task's result. Deleting a node of `inputs` cancels the task.
    """

    work: Callable[[ProgressCallback], Any]
    finish: Callable[[Any], T]
    inputs: Sequence[Node | None] = ()

    def then[U](self, continuation: Callable[[T], U]) -> "Task[U]":
        """Return the same task, with `continuation` applied to its result on the main thread."""
        return Task(self.work, lambda result: continuation(self.finish(result)), self.inputs)

    def run(self, progress: ProgressCallback = ignore_progress) -> T:
        return self.finish(self.work(progress))

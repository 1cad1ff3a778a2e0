"""Scheduling of background tasks on the listed cases."""

from collections.abc import Callable

from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.task import Task
from SpAEMPriorLib.logic.case_loader import CaseLoader
from SpAEMPriorLib.logic.prior_logic import SpAEMPriorLogic


class CaseQueue:
    def __init__(self, context: PanelContext, logic: SpAEMPriorLogic) -> None:
        self._context, self.logic, self._isCheckScheduled = context, logic, False

    def submit(self, loader: CaseLoader, createTask: Callable[[CaseLoader], Task]) -> None:
        """Copy the loader's cases from the scene, one per event loop iteration, and then run `createTask(loader)`."""

        def prepare() -> Task | None:
            if not loader.copyNextCase():
                return createTask(loader)
            self._context.runner.submit(prepare)
            return None

        self._context.runner.submit(prepare)

    def scheduleCheck(self, *_result: object) -> None:
        """Read the cases that are new or have changed, as soon as no other task is running."""
        self._isCheckScheduled = True
        self._context.scheduleRefresh()

    def runScheduledCheck(self) -> None:
        if self._isCheckScheduled and not self._context.runner.isBusy:
            self._isCheckScheduled = False
            with self._context.message.reportErrors():
                if (loader := self.logic.createLoaderForUnreadCases()).entries:
                    self.submit(loader, self.logic.createCheckTask)

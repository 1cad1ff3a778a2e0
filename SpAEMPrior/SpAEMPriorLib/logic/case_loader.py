"""Loading of cases. Nodes are copied on the main thread, and the cases are then read and checked on any thread."""

import itertools
from collections.abc import Callable, Sequence

from slicer.i18n import tr as _

from spaem.core.errors import InputError, SegmentChoiceError
from spaem.core.execution import ProgressCallback, parallel_map
from SpAEMPriorLib.logic.case_checks import CaseSummary
from SpAEMPriorLib.logic.case_entries import CaseEntry, LoadedCase


class CaseLoader:
    """One pass over `entries`. The panel calls `copyNextCase` between events, so that a long list does not block it."""

    def __init__(self, entries: Sequence[CaseEntry], segments: Sequence[str], spacing: Sequence[float] | None) -> None:
        self.entries, self.changeKeys = list(entries), list[tuple]()
        self.nodes = [node for entry in entries for node in entry.nodes]
        self._options, self._step = (segments, spacing), _("Reading the cases")
        self._segmentChoiceMessage = _("{cause} under Segments")
        self._readers: list[Callable[[], LoadedCase] | str] = []

    def copyNextCase(self) -> bool:
        """Prepare the entries up to and including the next one in the scene. Return whether any entry remains."""
        for entry in self.entries[len(self._readers) :]:
            if deletedNames := [node.GetName() for node in entry.nodes if not node.GetScene()]:
                raise InputError(_("Stopped, because {name} was deleted.").format(name=deletedNames[0]))
            self.changeKeys.append((entry.getChangeKey(), self._options))
            try:
                self._readers.append(entry.createReader(*self._options))
            except InputError as error:
                self._readers.append(str(error))
            if entry.nodes:
                break
        return len(self._readers) < len(self.entries)

    def copyAllCases(self) -> None:
        while self.copyNextCase():
            pass

    def readCases(self, progress: ProgressCallback, keepVoxels: bool) -> list[tuple[CaseSummary, LoadedCase | None]]:
        """Return each case's summary and, if `keepVoxels` is true and it could be read, the case itself."""
        counter = itertools.count()

        def readCase(row: int) -> tuple[CaseSummary, LoadedCase | None]:
            progress(next(counter) / len(self.entries), self._step)
            reader, self._readers[row] = self._readers[row], ""
            try:
                result = reader if isinstance(reader, str) else reader()
            except SegmentChoiceError as error:
                result = self._segmentChoiceMessage.format(cause=error.cause)
            except InputError as error:
                result = str(error)
            return CaseSummary.fromCase(result), result if keepVoxels and not isinstance(result, str) else None

        return parallel_map(readCase, range(len(self.entries)))

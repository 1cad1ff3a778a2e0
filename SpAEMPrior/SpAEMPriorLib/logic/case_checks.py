"""Checks of the listed cases: which of them can be used, and which differ from the others."""

import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from slicer.i18n import tr as _

from spaem.core.image import get_label_values
from spaem.files.names import split_words
from spaem.prior.cases import compute_case_digests, find_duplicates
from SpAEMPriorLib.logic.case_entries import CaseEntry, LoadedCase

# Prostate volumes lie within this factor of the median. Reading 0.2 mm pixels as 1 mm gives a factor of 25.
_MAX_SIZE_RATIO = 6


@dataclass(frozen=True)
class CaseSummary:
    """What is cached of a case after reading it. `digests` identify its labels and, if it has one, its scan."""

    problem: str = ""
    structures: tuple[str, ...] = ()
    sizeMm3: float = 0
    is2D: bool = False
    digests: tuple[tuple, ...] = ()

    @classmethod
    def fromCase(cls, loadedCase: LoadedCase | str) -> "CaseSummary":
        """Summarize a loaded case, or the message of the error that reading it raised."""
        if isinstance(loadedCase, str):
            return cls(loadedCase)
        case, names = loadedCase
        structures = tuple(names.get(int(value), str(value)) for value in get_label_values(case.labels))
        sizeMm3 = np.count_nonzero(case.labels.array) * case.labels.voxel_mm3
        return cls("", structures, sizeMm3, case.labels.is_2d, compute_case_digests(case))


@dataclass(frozen=True)
class CaseStatus:
    """A case with a `problem` is excluded, and one with only `notes` is used. `summary` is None until it is read."""

    entry: CaseEntry
    summary: CaseSummary | None
    problem: str = ""
    notes: tuple[str, ...] = ()

    @property
    def isUsed(self) -> bool:
        return self.entry.isChecked and not self.problem


def findUsableRows(summaries: Sequence[CaseSummary]) -> list[int]:
    """Return the indices of the `summaries` that have no problem or conflict. This is safe on any thread."""
    validSummaries = {row: summary for row, summary in enumerate(summaries) if not summary.problem}
    return sorted(validSummaries.keys() - _findConflicts(validSummaries).keys())


def computeStatuses(entries: Sequence[CaseEntry], summaries: Sequence[CaseSummary | None]) -> list[CaseStatus]:
    """Return each entry's status: its own problem or, failing that, its differences from the other checked cases."""
    problems = [
        entry.problem or (summary.problem if summary else "") for entry, summary in zip(entries, summaries, strict=True)
    ]
    validSummaries = {
        row: summary
        for row, summary in enumerate(summaries)
        if summary and entries[row].isChecked and not problems[row]
    }
    conflictMessages = {
        "frame": _("a single frame among volumes"),
        "volume": _("a volume among single frames"),
        "copy": _("a copy of {name}"),
        "same scan": _("{name} outlines the same scan: untick one"),
    }
    for row, (conflict, otherRow) in _findConflicts(validSummaries).items():
        problems[row] = conflictMessages[conflict].format(name=entries[otherRow].name)
        del validSummaries[row]
    notes = _createNotes(validSummaries)
    return [
        CaseStatus(entry, summaries[row], _removeSourcePrefix(problems[row], entry), tuple(notes[row]))
        for row, entry in enumerate(entries)
    ]


def formatNameList(names: Sequence[str]) -> str:
    """Return the first five `names`, followed by the number of the remaining ones."""
    firstNames = ", ".join(names[:5])
    return (
        firstNames if len(names) <= 5 else _("{names} and {count} more").format(names=firstNames, count=len(names) - 5)
    )


def _findConflicts(summaries: dict[int, CaseSummary]) -> dict[int, tuple[str, int]]:
    """Return, for the row of each conflicting case, the type of conflict and the row of the other case."""
    isCohort2D = 2 * sum(case.is2D for case in summaries.values()) > len(summaries)
    conflicts = {
        row: ("frame" if case.is2D else "volume", row) for row, case in summaries.items() if case.is2D != isCohort2D
    }
    duplicates = find_duplicates({row: case.digests for row, case in summaries.items()})
    return conflicts | {
        row: ("copy" if isCopy else "same scan", otherRow) for row, (otherRow, isCopy) in duplicates.items()
    }


def _createNotes(summaries: dict[int, CaseSummary]) -> dict[int, list[str]]:
    notes: dict[int, list[str]] = defaultdict(list)
    if not summaries:
        return notes
    nameCounts = Counter(name for case in summaries.values() for name in case.structures)
    commonName = next((name for name, _count in nameCounts.most_common() if not name.isdecimal()), "")
    isSingleStructure = all(len(case.structures) == 1 for case in summaries.values())
    hasScans = any(len(case.digests) > 1 for case in summaries.values())
    medianSize = statistics.median(case.sizeMm3 for case in summaries.values())
    for row, case in summaries.items():
        caseNames, isNumbered = set(map(split_words, case.structures)), case.structures[0].isdecimal()
        missingNames = {
            split_words(name): name
            for name in nameCounts
            if name.isdecimal() == isNumbered and split_words(name) not in caseNames
        }
        if isSingleStructure and not isNumbered and split_words(commonName) not in caseNames:
            notes[row].append(_("taken as {name}").format(name=commonName))
        elif missingNames and not isSingleStructure:
            notes[row].append(_("lacks {names}").format(names=", ".join(missingNames.values())))
        if hasScans and len(case.digests) == 1:
            notes[row].append(_("no scan, so only its shape is learned"))
        if not 1 / _MAX_SIZE_RATIO < case.sizeMm3 / medianSize < _MAX_SIZE_RATIO:
            ratio = (
                f"{case.sizeMm3 / medianSize:.2g}" if case.sizeMm3 < medianSize else f"{case.sizeMm3 / medianSize:.0f}"
            )
            notes[row].append(_("{ratio} times the usual size: check its spacing").format(ratio=ratio))
    return notes


def _removeSourcePrefix(problem: str, entry: CaseEntry) -> str:
    """Return `problem` without the leading path or node name, because the list shows it beside the case's name."""
    if not problem:
        return ""
    problem = problem.removeprefix(f"{entry.labels if entry.isOnDisk else entry.labels.GetName()}: ")
    if entry.isOnDisk and entry.image:
        problem = problem.removeprefix(f"{entry.image.parent}{os.sep}")
    return problem

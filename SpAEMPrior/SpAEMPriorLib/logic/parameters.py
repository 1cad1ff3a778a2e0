"""The case list and the settings, stored in the module's parameter node."""

import csv
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import slicer
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.prior import PriorSettings
from spaem.validation.settings import ValidationSettings
from SpAEMCommonLib.slicer_types import ParameterNode
from SpAEMCommonLib.stored_values import StoredReference, StoredValue, findModuleNode
from SpAEMPriorLib.logic.case_entries import CaseEntry
from SpAEMPriorLib.logic.validation_scores import ValidationScores

_SOURCE_ROLES = ("labels", "image")
_IN_SCENE = True  # Stored instead of a path when the source is a node reference.


class PriorParameters:
    """Every change invokes a modified event on `node`."""

    prior = StoredReference("Prior", shared=True)
    draft = StoredReference("Draft", shared=True)
    """The most recently built prior, until it is used. A new build may replace only this one."""
    name = StoredValue("Name", "", shared=True)
    segments = StoredValue("Segments", "", shared=True)
    """The comma-separated segment names or label values to use, or "" for all."""
    labelNames = StoredValue("LabelNames", "", shared=True)
    """Names by label value, such as `1=Prostate, 2=Urethra`."""
    spacing = StoredValue("Spacing", "", shared=True)
    """The spacing in mm along i, j and k, for files that have none."""
    baselines = StoredValue("Baselines", False, shared=True)
    """Whether validation also scores the published method and plain EM."""
    heldOut = StoredReference("HeldOut", shared=True)
    _scoreRecord = StoredValue("Scores", None, shared=True)
    _caseRecords = StoredValue("Cases", [], shared=True)
    _settingValues = StoredValue("Settings", {}, shared=True)

    def __init__(self, getModuleNode: Callable[[], ParameterNode]) -> None:
        self._getModuleNode = getModuleNode

    @property
    def node(self) -> ParameterNode:
        return self._getModuleNode()

    def findNode(self, shared: bool) -> ParameterNode | None:
        return findModuleNode("SpAEMPrior")

    def requireNode(self, shared: bool) -> ParameterNode:
        return self.node

    @property
    def entries(self) -> list[CaseEntry]:
        """The cases, with unique names. An entry disappears when its outline is deleted from the scene."""
        node, entriesByName = self.findNode(True), dict[str, CaseEntry]()
        if not node:
            return []
        for row, record in enumerate(self._caseRecords):
            labels, image = (
                node.GetNodeReference(f"{role}{row}")
                if record[role] is _IN_SCENE
                else record[role] and Path(record[role])
                for role in _SOURCE_ROLES
            )
            if not labels:
                continue
            baseName = record["name"] if isinstance(labels, Path) else labels.GetName()
            candidateNames = itertools.chain([baseName], (f"{baseName} ({suffix})" for suffix in itertools.count(2)))
            name = next(name for name in candidateNames if name not in entriesByName)
            problem = _("its scan was deleted from the scene") if record["image"] and not image else record["problem"]
            entriesByName[name] = CaseEntry(name, labels, image, problem, record["ticked"])
        return list(entriesByName.values())

    @entries.setter
    def entries(self, entries: Sequence[CaseEntry]) -> None:
        node, rows = self.node, []
        with slicer.util.NodeModify(node):
            for part, row in itertools.product(_SOURCE_ROLES, range(len(entries), len(self._caseRecords))):
                node.RemoveNodeReferenceIDs(f"{part}{row}")
            for row, entry in enumerate(entries):
                rows.append({"name": entry.name, "problem": entry.problem, "ticked": entry.isChecked})
                for part, source in zip(_SOURCE_ROLES, (entry.labels, entry.image), strict=True):
                    rows[-1][part] = source and (str(source) if entry.isOnDisk else _IN_SCENE)
                    node.SetNodeReferenceID(f"{part}{row}", source.GetID() if source and not entry.isOnDisk else None)
            self._caseRecords = rows

    @property
    def scores(self) -> ValidationScores | None:
        return ValidationScores.fromRecord(record) if (record := self._scoreRecord) else None

    @scores.setter
    def scores(self, scores: ValidationScores) -> None:
        self._scoreRecord = scores.toRecord()

    @property
    def settings(self) -> PriorSettings:
        return PriorSettings.from_dict(self._settingValues)

    @property
    def validation(self) -> ValidationSettings:
        """The validation settings. `labels_only` applies to building too, so that both use the same prior."""
        return ValidationSettings.from_dict(self._settingValues)

    def update(self, **changes: object) -> None:
        """Change fields of `PriorSettings` or `ValidationSettings`, by name."""
        values = self._settingValues | changes
        validatedValues = PriorSettings.from_dict(values).to_dict() | ValidationSettings.from_dict(values).to_dict()
        self._settingValues = self._settingValues | {name: validatedValues[name] for name in changes}

    def parseReadOptions(self) -> tuple[list[str], list[float] | None]:
        """Return the segment names and the spacing in mm with which cases are read, or raise `InputError`."""
        steps = [step for step in re.split(r"[\s;x×]+|,\s", self.spacing) if step]
        steps = steps[0].split(",") if len(steps) == 1 else [step.replace(",", ".") for step in steps]
        if len(steps) not in (0, 2, 3) or not all(re.fullmatch(r"\d*\.?\d+", step) and float(step) for step in steps):
            raise InputError(_("Type the spacing as two or three millimetre values, such as 0.2 0.2 2"))
        return _splitList(self.segments), [float(step) for step in steps] or None

    def parseLabelNames(self) -> dict[int, str]:
        """Return the typed names by label value, or raise `InputError`."""
        matches = [re.fullmatch(r"(\d+)\s*=\s*(.+)", item) for item in _splitList(self.labelNames)]
        if not all(matches):
            raise InputError(_("Type each label's value and name, such as 1=Prostate, 2=Urethra"))
        return {int(match[1]): match[2] for match in matches if match}


def _splitList(text: str) -> list[str]:
    return [
        item.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for item in row if item.strip()
    ]

"""Undo and redo. A step stores the labels with their parameters, so it is restored exactly, without a fit."""

from dataclasses import dataclass

import numpy as np
import slicer

from spaem.core.image import Region, find_bounding_region
from SpAEMSegmentLib.logic import markups
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_keys import EDITS_ATTRIBUTE
from SpAEMSegmentLib.logic.scene_records import Checksums, JsonObject, ResultRecord
from SpAEMSegmentLib.logic.segment_logic import ResultSource, SpAEMSegmentLogic

_MAX_STEP_COUNT = 40
_MAX_BYTES = 200e6


@dataclass(frozen=True)
class _State:
    """What makes two steps different."""

    checksums: Checksums
    settings: JsonObject
    ends: list[int | None]
    priorId: str
    placedDiameters: JsonObject
    prompts: markups.PromptState


@dataclass(frozen=True, eq=False)
class _Step:
    """`block` has the labels within `region`, outside which they are zero."""

    state: _State
    record: ResultRecord
    edits: str | None
    region: Region
    block: np.ndarray
    source: ResultSource | None


class UndoHistory:
    """The history of the selected result, for as long as it stays selected and its scan keeps its spacing."""

    def __init__(self, logic: SpAEMSegmentLogic) -> None:
        self._logic = logic
        self.clear()

    def clear(self) -> None:
        self._resultKey: tuple[object, ...] = ()
        self._steps: list[_Step] = []
        self._index = -1

    def canMove(self, direction: int) -> bool:
        """Return True if there is a step to undo, for a `direction` of -1, or to redo, for 1."""
        result = self._logic.result
        isSameResult = result and self._resultKey == _getResultKey(result)
        return bool(isSameResult) and 0 <= self._index + direction < len(self._steps)

    def recordStep(self) -> None:
        """Add the current state as a step, unless it is the current step."""
        result = self._logic.result
        if not (result and result.isWritable):
            self.clear()
            return
        if self._resultKey != _getResultKey(result):
            self.clear()
            self._resultKey = _getResultKey(result)
        state = self._captureState(result)
        if self._steps and self._steps[self._index].state == state:
            return
        result.flushPendingUpdates()
        array = result.getLabels().array
        region = find_bounding_region(array) if array.any() else np.s_[:0, :0, :0]
        edits = result.node.GetAttribute(EDITS_ATTRIBUTE)
        step = _Step(state, result.record, edits, region, array[region].copy(), self._logic.resultSource)
        maxCount = int(np.clip(_MAX_BYTES // max(step.block.nbytes, 1), 2, _MAX_STEP_COUNT))
        self._steps = [*self._steps[: self._index + 1], step][-maxCount:]
        self._index = len(self._steps) - 1

    def move(self, direction: int) -> None:
        result, parameters = self._logic.requireUnlockedResult(), self._logic.parameters
        self.recordStep()
        if not self.canMove(direction):
            return
        self._index += direction
        step, grid = self._steps[self._index], result.getSnapshot().labels
        array = np.zeros(grid.shape, step.block.dtype)
        array[step.region] = step.block
        with parameters.batchChanges():
            parameters.restoreSettings(step.state.settings)
            parameters.ends, parameters.prior = step.state.ends, slicer.mrmlScene.GetNodeByID(step.state.priorId)
            markups.restoreState(parameters, step.state.prompts)
        result.restore(grid.with_array(array), step.record, step.edits)
        self._logic.resultSource = step.source

    def _captureState(self, result: Result) -> _State:
        parameters = self._logic.parameters
        return _State(
            result.getSnapshot().checksums,
            parameters.settings.to_dict(),
            parameters.ends,
            parameters.prior.GetID() if parameters.prior else "",
            result.placedDiameters,
            markups.captureState(parameters),
        )


def _getResultKey(result: Result) -> tuple[object, ...]:
    return result.node.GetID(), result.volume and result.volume.GetSpacing()

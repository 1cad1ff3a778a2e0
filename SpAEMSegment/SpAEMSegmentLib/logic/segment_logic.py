"""SpAEM Segment without its panel.

logic = SpAEMSegmentLogic()
logic.parameters.volume = getNode("scan")
logic.segment()
print(logic.report.to_text())
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleLogic

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress
from spaem.core.image import Image, Region
from spaem.core.settings import Settings
from spaem.editing import Ends, LabelCorrector
from spaem.measure import Report
from spaem.measure.approval import Approval
from spaem.pipeline import FitRecord
from SpAEMCommonLib.slicer_types import MarkupsNode, SegmentationNode, VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic import markups
from SpAEMSegmentLib.logic.correcting import CorrectedLabels, applyPaint, changesFit, correctLabels, updateCorrections
from SpAEMSegmentLib.logic.fitting import (
    CachedFit,
    FitRequest,
    SliderValues,
    getInputNodes,
    getSliderValues,
    prepareFit,
)
from SpAEMSegmentLib.logic.label_snapshot import LabelSnapshot
from SpAEMSegmentLib.logic.measuring import Measurement, getMeasurementKey, prepareMeasurement, storeMeasurement
from SpAEMSegmentLib.logic.parameters import Parameters
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.result_writing import createRecord, storeLabels, storeScanMetadata
from SpAEMSegmentLib.logic.scan_loading import ScanLoader
from SpAEMSegmentLib.logic.scene_keys import TARGET_SEGMENT_ID, URETHRA_SEGMENT_ID
from SpAEMSegmentLib.logic.scene_records import decodeEnds, encodeEnds

FRAME_SECONDS = 0.025
"""Work that takes less than this runs on the main thread, so that it is drawn in the same frame."""
_MAX_BLOCKING_SECONDS = 0.06  # A preview with corrections needs the whole volume. If slower, it runs in the background.


@dataclass(frozen=True)
class ResultSource:
    """The request and the slider values that gave a result its labels."""

    request: FitRequest
    sliderValues: SliderValues


@dataclass(frozen=True)
class _Labelling:
    """`corrected` is `fitLabels` with the corrections of `correctedSnapshot`, if there is one."""

    fitLabels: Image
    record: FitRecord
    correctedSnapshot: LabelSnapshot | None
    corrected: CorrectedLabels


@dataclass
class _ResultState:
    """What is known about the selected result besides what the scene stores."""

    result: Result
    source: ResultSource | None = None
    measurement: Measurement | None = None
    measurementKey: tuple[object, ...] = ()


class SpAEMSegmentLogic(ScriptedLoadableModuleLogic):
    def __init__(self) -> None:
        super().__init__()
        self.parameters = Parameters(self.moduleName, self.getParameterNode)
        self.reset()

    def reset(self) -> None:
        """Release everything that is cached outside the scene."""
        self.cachedFit: CachedFit | None = None
        self._cachedState: _ResultState | None = None
        self._labelSeconds = math.inf
        self._scanLoader = ScanLoader(self.parameters, self.selectScan)

    # The selection

    @property
    def result(self) -> Result | None:
        """The result of the selected scan and method."""
        return state.result if (state := self._getState()) else None

    @property
    def report(self) -> Report | None:
        """The result's last measurement."""
        return state.measurement.report if (state := self._getState()) and state.measurement else None

    @property
    def reportIfApproved(self) -> Report | None:
        """The measurements that an approval would release, if `report` withholds them."""
        return state.measurement.reportIfApproved if (state := self._getState()) and state.measurement else None

    @property
    def isReportCurrent(self) -> bool:
        state = self._getState()
        return bool(state and state.measurementKey == getMeasurementKey(state.result, self.parameters))

    @property
    def resultSource(self) -> ResultSource | None:
        """None if the result was made in an earlier session."""
        return state.source if (state := self._getState()) else None

    @resultSource.setter
    def resultSource(self, source: ResultSource | None) -> None:
        if state := self._getState():
            state.source = source

    @property
    def isOutdated(self) -> bool:
        """True if the parameters have changed since they made the result."""
        if not (self.result and self.resultSource):
            return False
        sliderValues = getSliderValues(self.parameters.settings, self.parameters.methodEntry, self.result.record.fit)
        return self.resultSource != ResultSource(FitRequest.fromParameters(self.parameters), sliderValues)

    @property
    def lockReason(self) -> str:
        """Why the result may not be changed, or an empty string."""
        return _("The result is approved. Press Reopen to change it.") if self.result and self.result.approval else ""

    def requireResult(self) -> Result:
        if not (result := self.result):
            raise InputError(_("There is no result yet: press Segment"))
        return result

    def requireUnlockedResult(self) -> Result:
        self._checkUnlocked()
        return self.requireResult()

    def selectScan(self, volume: VolumeNode | None, method: str) -> None:
        """Select a scan and a method, and show their result and markups instead of the previous selection's."""
        if volume is self.parameters.volume and method == self.parameters.method:
            return
        with self.parameters.batchChanges():
            self._setSelectionVisible(False)
            self.parameters.volume, self.parameters.method = volume, method
            self._setSelectionVisible(True)

    def selectResult(self, node: SegmentationNode) -> None:
        """Return to an earlier result, with its scan and the settings that made it."""
        result = Result(node)
        if not result.volume:
            raise InputError(_("{name}: its scan is no longer in the scene").format(name=node.GetName()))
        with self.parameters.batchChanges():
            self.selectScan(result.volume, result.record.fit.method)
            self._setSelectionVisible(False)
            self.parameters.result, self.parameters.ends = node, result.record.ends
            self.parameters.restoreSettings(dict(result.record.fit.settings))
            self._setSelectionVisible(True)

    # Commands

    def segment(self, progress: ProgressCallback = ignore_progress) -> SegmentationNode:
        """Bring the result and its report up to date with the parameters, and return its segmentation node."""
        while task := self.createNextLoadTask():
            task.run(progress)
        result = self.createSegmentTask().run(progress)
        result.flushPendingUpdates()
        self.measure()
        return result.node

    def measure(self) -> Report:
        """Measure the result as it now stands, edits included."""
        return self.createMeasureTask().run()

    def approve(self, reader: str) -> None:
        """Sign the result as it now stands. This locks it, and releases measurements that a flag withheld."""
        report = self.report if self.report and self.isReportCurrent else self.measure()
        self.requireResult().setApproval(Approval.create_now(reader, report.flags))

    def reopen(self) -> None:
        self.requireResult().setApproval(None)

    def setEnd(self, end: str, point: np.ndarray) -> None:
        """Make the slice through `point`, in world space, the last of the "apex" or the "base" from the next run on."""
        result = self.requireUnlockedResult()
        if (axes := result.axes) is None:
            raise InputError(_("Only an organ's outline has an apex and a base"))
        self.parameters.ends = encodeEnds(self._getEnds().with_end(result.getLabels(), axes, end, point))

    def placeDiameter(self, name: str, ends: np.ndarray) -> None:
        """Stretch a pair's outline so that its "width", "height" or "length" has the `ends` (2, 3), in world space."""
        self.requireUnlockedResult().startDiameterDrag(name)(ends)

    def stateSpacing(self, spacing: Sequence[float], sides: Sequence[int] = (0, 1)) -> None:
        """Set the spacing along i, j and k, in millimetres, of the scan or of these `sides` of a pair."""
        self._scanLoader.setSpacing(spacing, sides)

    def stateStep(self, step: float) -> None:
        """Set the step between the slices, in millimetres, of a sweep whose pixels are calibrated."""
        self.cachedFit = None
        self._scanLoader.setStep(step)

    def addStructure(self, name: str) -> str:
        """Add an empty structure, such as "Rectum" or "Lesion", to the result, and return its segment ID."""
        result = self.requireUnlockedResult()
        return result.otherStructures.add(name, result.getLabels())

    def addUrethra(self) -> MarkupsNode:
        """Return the point list that the result's urethra follows, after adding both if necessary."""
        self._addGeneratedStructure("Urethra", URETHRA_SEGMENT_ID)
        return self.parameters.urethraPoints or markups.addUrethraPoints(self.parameters)

    def addTargetVolume(self) -> None:
        """Add a structure that is the gland expanded by `parameters.margins`, and that follows both."""
        self._addGeneratedStructure("Target volume", TARGET_SEGMENT_ID)

    def removeTargetVolume(self) -> None:
        """Remove the target volume, unless the user has edited it."""
        result = self.requireUnlockedResult()
        for structure in result.otherStructures.read(result.getLabels()):
            if structure.segmentId == TARGET_SEGMENT_ID:
                if not structure.isGenerated:
                    raise InputError(_("The target volume has been edited. Delete it in Segment Editor."))
                result.otherStructures.remove(TARGET_SEGMENT_ID)

    # Tasks

    def createNextLoadTask(self) -> Task | None:
        """Return the next step of loading the selected scans, or None. Its result is a `LoadedScan`."""
        return self._scanLoader.createNextTask()

    def createFitTask[WorkT, ResultT](
        self, work: Callable[[CachedFit, ProgressCallback], WorkT], finish: Callable[[CachedFit, WorkT], ResultT]
    ) -> Task[ResultT]:
        """Return a task that needs the fit, which it computes first unless the cached fit is still valid."""
        computeFit = prepareFit(self.parameters, self.cachedFit)

        def fitAndWork(progress: ProgressCallback) -> tuple[CachedFit, WorkT]:
            cachedFit = computeFit(progress)
            return cachedFit, work(cachedFit, progress)

        def checkAndFinish(outcome: tuple[CachedFit, WorkT]) -> ResultT:
            if not outcome[0].request.hasSameInputs(FitRequest.fromParameters(self.parameters)):
                raise InputError(_("The inputs changed during the run. Press Segment again."))
            self.cachedFit = outcome[0]
            return finish(*outcome)

        return Task(fitAndWork, checkAndFinish, getInputNodes(self.parameters))

    def createSegmentTask(self) -> Task[Result]:
        """Return a task that labels the scan at the current settings. Its result is the `Result`."""
        self._checkUnlocked()
        settings, method, ends = self.parameters.settings, self.parameters.methodEntry, self._getEnds()
        isProstate, previous = self.parameters.isProstate, self.result
        snapshot = previous.getSnapshot() if previous and previous.isWritable else None
        previousClasses = previous.record.fit.classes if previous else {}

        def correct(labels: Image, request: FitRequest, earlier: LabelSnapshot | None) -> CorrectedLabels:
            return correctLabels(labels, earlier or LabelSnapshot(labels, (), isProstate), request.points, ends)

        def work(cachedFit: CachedFit, progress: ProgressCallback) -> _Labelling:
            startTime, request = time.perf_counter(), cachedFit.request
            sliders = {name: getattr(settings, name) for name in method.live_settings}
            fit = method.revise_fit(cachedFit.fit, sliders, None)
            labels = method.get_labels(fit, settings)
            earlier = (
                snapshot if snapshot and fit.classes == previousClasses and labels.same_grid(snapshot.labels) else None
            )
            corrected = correct(labels, request, earlier)
            # A tissue fit caches the labels of its defaults, so their time does not predict the next call's.
            self._labelSeconds = (
                math.inf if not isProstate and fit is cachedFit.fit else time.perf_counter() - startTime
            )
            hasPrompts = bool(request.boxes or request.points) or ends.is_set
            record = method.create_record(fit, labels, [*cachedFit.getPromptFlags(), *fit.flags], hasPrompts)
            return _Labelling(labels, replace(record, details=cachedFit.fit.details), earlier, corrected)

        def finish(cachedFit: CachedFit, labelling: _Labelling) -> Result:
            result, corrected = self.result, labelling.corrected
            canUpdate = result and result.canUpdateInPlace(labelling.fitLabels, labelling.record.classes)
            current = result.getSnapshot() if result and canUpdate else None
            if current is not labelling.correctedSnapshot:  # The user has edited the result during the run.
                corrected = correct(labelling.fitLabels, cachedFit.request, current)
            return self._storeLabels(cachedFit, settings, corrected, labelling.record)

        return self.createFitTask(work, finish)

    def prepareMeasurement(self) -> Callable[[], Measurement]:
        """Copy the result from the scene, and return a function that measures it on any thread."""
        cachedFit, source = self.cachedFit, self.resultSource
        fit = cachedFit.fit if cachedFit and source and source.request == cachedFit.request else None
        return prepareMeasurement(self.requireResult(), self.parameters, fit)

    def createMeasureTask(self) -> Task[Report]:
        """Return a task that measures the result and updates its generated structures. Its result is the `Report`."""
        result, measureResult = self.requireResult(), self.prepareMeasurement()
        key = getMeasurementKey(result, self.parameters)

        def finish(measurement: Measurement) -> Report:
            if (state := self._getState()) and state.result is result:
                state.measurement, state.measurementKey = measurement, key
                if self.isReportCurrent:  # Otherwise the user may have edited a structure meanwhile.
                    result.otherStructures.write([one for one in measurement.structures if one.isRegenerated])
                    state.measurementKey = getMeasurementKey(result, self.parameters)
                storeMeasurement(result, measurement)
            return measurement.report

        return Task(lambda _progress: measureResult(), finish)

    # The preview

    def dropStaleFit(self) -> bool:
        """Release the cached fit if its inputs have changed, and return True if they have."""
        if not self.cachedFit or self.cachedFit.request.hasSameInputs(FitRequest.fromParameters(self.parameters)):
            return False
        self.cachedFit = None
        return True

    def estimatePreviewSeconds(self) -> float:
        """Return the expected duration of `createSegmentTask`'s work: infinity if it needs a new fit."""
        return self._labelSeconds if self._getCurrentFit() else math.inf

    def createRegionLabeler(self) -> Callable[[Region], Image | None] | None:
        """Return a function that gives a region of `createSegmentTask`'s labels, or None if they need a new fit."""
        result, cachedFit, method = self.result, self._getCurrentFit(), self.parameters.methodEntry
        if not (result and cachedFit and result.isWritable):
            return None
        settings, snapshot, ends = self.parameters.settings, result.getSnapshot(), self._getEnds()
        if not snapshot.labels.same_grid(cachedFit.image):
            return None
        corrections = updateCorrections(snapshot, cachedFit.request.points, ends)
        if snapshot.hasSurface and changesFit(corrections):
            if self._labelSeconds > _MAX_BLOCKING_SECONDS:
                return None
            return partial(LabelCorrector(method.get_labels(cachedFit.fit, settings)).apply, corrections)

        def getRegionLabels(region: Region) -> Image | None:
            labels = method.get_labels_in(cachedFit.fit, region, settings)
            return applyPaint(labels, region, corrections, snapshot.labels.shape) if labels else None

        return getRegionLabels

    def _getState(self) -> _ResultState | None:
        node = self.parameters.result
        if node is not (self._cachedState and self._cachedState.result.node):
            self._cachedState = _ResultState(Result(node)) if node else None
        return self._cachedState

    def _getCurrentFit(self) -> CachedFit | None:
        cachedFit = self.cachedFit
        return cachedFit if cachedFit and cachedFit.request == FitRequest.fromParameters(self.parameters) else None

    def _getEnds(self) -> Ends:
        return decodeEnds(self.parameters.ends) if self.parameters.isProstate else Ends()

    def _checkUnlocked(self) -> None:
        if reason := self.lockReason:
            raise InputError(reason)

    def _addGeneratedStructure(self, name: str, segmentId: str) -> None:
        result = self.requireUnlockedResult()
        if result.axes is None or not result.hasParallelSlices:
            raise InputError(_("{name}: this needs a prostate scan with parallel slices").format(name=name))
        if segmentId not in result.otherStructures.segmentIds:
            result.otherStructures.add(name, result.getLabels(), segmentId)

    def _setSelectionVisible(self, isVisible: bool) -> None:
        if result := self.result:
            if not isVisible:
                result.flushPendingUpdates()
            result.setVisible(isVisible)
        for node in self.parameters.markupsNodes:
            node.SetDisplayVisibility(isVisible and self.parameters.isProstate)

    def _storeLabels(
        self, cachedFit: CachedFit, settings: Settings, corrected: CorrectedLabels, fit: FitRecord
    ) -> Result:
        self._checkUnlocked()
        sliderValues = getSliderValues(settings, cachedFit.request.method, fit)
        record = createRecord(self.parameters, cachedFit, settings, sliderValues, corrected, fit)
        if (result := storeLabels(self.parameters, self.result, corrected, record)) is not self.result:
            with self.parameters.batchChanges():
                self.parameters.result, self.parameters.isPriorChosen = result.node, True
            self._cachedState = _ResultState(result)
        storeScanMetadata(self.parameters, cachedFit.image)
        self.resultSource = ResultSource(cachedFit.request, sliderValues)
        return self.requireResult()

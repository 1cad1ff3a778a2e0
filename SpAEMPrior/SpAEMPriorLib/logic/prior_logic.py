"""The logic of SpAEMPrior, which also works without the panel, as docs/prior-panel.md shows."""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import slicer
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleLogic

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress, scale_progress
from spaem.files import check_output, find_cases, match_labels, read_prior, write_bytes, write_table
from spaem.measure.formatting import format_duration
from spaem.prior import Case, Prior, build_prior
from SpAEMCommonLib import nodes, priors, segments
from SpAEMCommonLib.slicer_types import ChartNode, Node, SegmentationNode, VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMPriorLib.logic import case_checks, probability_volumes, validation_scores
from SpAEMPriorLib.logic.case_checks import CaseStatus, CaseSummary
from SpAEMPriorLib.logic.case_entries import CaseEntry, findSceneEntries
from SpAEMPriorLib.logic.case_loader import CaseLoader
from SpAEMPriorLib.logic.parameters import PriorParameters
from SpAEMPriorLib.logic.validation_scores import ValidationScores

if TYPE_CHECKING:
    from spaem.outline import OutlineFit
    from spaem.validation import Validation
    from spaem.validation.comparison import PriorComparison

_READING_PROGRESS_FRACTION = 0.1
_HELD_OUT_COLOUR = (1.0, 0.3, 1.0)
_BUILT_AS_ATTRIBUTE = "SpAEM.BuiltAs"


class SpAEMPriorLogic(ScriptedLoadableModuleLogic):
    def __init__(self) -> None:
        super().__init__()
        self.parameters = PriorParameters(self.getParameterNode)
        self.reset()

    def reset(self) -> None:
        """Clear the caches that are held outside the scene."""
        self._summaries: dict[tuple, tuple[tuple, CaseSummary]] = {}
        self._comparisons: dict[tuple, PriorComparison] = {}
        self._cachedPrior: tuple[tuple | None, Prior | None] = None, None

    def addFolder(self, labels: Path | str, images: Path | str | None = None) -> None:
        """List the outlines in the directory `labels`, each with the scan of the same name in `images`."""
        self.createAddDirectoryTask(labels, images).run()

    def addScene(self) -> None:
        """List the scene's outlines. An outline that is already listed with a scan keeps that scan."""
        sceneEntries, listedEntries = findSceneEntries(), self.parameters.entries
        if not sceneEntries:
            raise InputError(_("The scene has no segmentation or labelmap"))
        pairedOutlines = {entry.labels for entry in listedEntries if entry.image}
        self._addEntries([entry for entry in sceneEntries if entry.labels not in pairedOutlines])

    def addCase(self, outline: Node, scan: VolumeNode | None = None) -> None:
        """List a segmentation, labelmap or mask node with its scan, or replace the scan of a listed one."""
        if outline is scan:
            raise InputError(_("The outline and the scan must be different nodes"))
        self._addEntries([CaseEntry(outline.GetName(), outline, scan)])

    def tick(self, row: int, ticked: bool) -> None:
        """Include or exclude the case in `row`."""
        entries = self.parameters.entries
        entries[row] = replace(entries[row], isChecked=ticked)
        self.parameters.entries = entries

    def remove(self, rows: Sequence[int]) -> None:
        """Remove the cases in `rows` from the list. Their nodes and files are not changed."""
        self.parameters.entries = [entry for row, entry in enumerate(self.parameters.entries) if row not in rows]

    def getStatuses(self) -> list[CaseStatus]:
        """Return each case's status as of the last time that it was read."""
        entries = self.parameters.entries
        return case_checks.computeStatuses(
            entries, [self._summaries.get(entry.key, (None, None))[1] for entry in entries]
        )

    def check(self, progress: ProgressCallback = ignore_progress) -> list[CaseStatus]:
        """Read the cases that are new or have changed, and return the status of every case."""
        self.createCheckTask(self.createLoaderForUnreadCases()).run(progress)
        return self.getStatuses()

    def build(self, progress: ProgressCallback = ignore_progress) -> Node:
        """Build a prior from the checked cases that can be used, and return its node."""
        return self.createBuildTask(self.createLoaderForCheckedCases()).run(progress)

    def validate(self, progress: ProgressCallback = ignore_progress) -> "Validation":
        """Cross-validate the checked cases that can be used, and store the scores in the scene."""
        return self.createValidateTask(self.createLoaderForCheckedCases()).run(progress)

    def load(self, path: Path | str) -> Node:
        """Add the prior in the .npz file `path` to the scene, select it and return its node."""
        return self.createLoadTask(Path(path)).run()

    def save(self, path: Path | str) -> None:
        """Write the selected prior to the .npz file `path`."""
        data = self.parameters.prior and priors.getPriorBytes(self.parameters.prior)
        if not data:
            raise InputError(_("Build or load a prior first"))
        write_bytes(check_output(path, suffixes=[".npz"]), data)

    def saveScores(self, path: Path | str) -> None:
        """Write the last validation's scores to the .csv file `path`."""
        if not self.parameters.scores:
            raise InputError(_("Press Validate first"))
        write_table(check_output(path, suffixes=[".csv"]), self.parameters.scores.csvRows)

    @property
    def prior(self) -> Prior | None:
        """The selected prior, or None."""
        node = self.parameters.prior
        if nodes.getChangeKey(node) != self._cachedPrior[0]:
            self._cachedPrior = nodes.getChangeKey(node), priors.createPriorReader(node)()
        return self._cachedPrior[1]

    def volumes(self) -> dict[int, VolumeNode]:
        """Return the selected prior's probability volumes by label value, adding any that the scene lacks."""
        if not self.prior:
            raise InputError(_("Build or load a prior first"))
        probability_volumes.addVolumes(self.parameters.prior, self.prior)
        return probability_volumes.findVolumes(self.parameters.prior)

    def plot(self) -> ChartNode | None:
        """Return the last validation's chart of Dice against α, or None if its cases had no scans."""
        scores = self.parameters.scores
        return validation_scores.updateScoreNodes(self.parameters.node, scores) if scores else None

    def getAgreementPlot(self) -> ChartNode | None:
        """Return the last validation's chart of each prior's volumes against the reference volumes, or None."""
        self.plot()
        return self.parameters.node.GetNodeReference(validation_scores.AGREEMENT_PLOT_ROLE)

    def showHeldOut(self, entry: CaseEntry) -> SegmentationNode | None:
        """Show the held-out result of `entry` from the last validation, replacing the one shown before.

        Return its segmentation node, or None if the result is no longer cached.
        """
        if self.parameters.heldOut:
            slicer.mrmlScene.RemoveNode(self.parameters.heldOut)
        if comparison := self._comparisons.get(entry.key):
            name, organMask = _("{name} held-out result").format(name=entry.name), comparison.labels.array != 0
            node = segments.addSegmentation(
                comparison.labels.with_array(organMask.view("u1")), {1: name}, name, entry.image
            )
            node.SetHideFromEditors(True)  # Otherwise it could be listed as a case.
            node.GetSegmentation().GetNthSegment(0).SetColor(*_HELD_OUT_COLOUR)
            node.GetDisplayNode().SetOpacity2DFill(0)
            node.GetDisplayNode().SetSliceIntersectionThickness(2)
            self.parameters.heldOut = node
        return self.parameters.heldOut

    def areScoresOutdated(self, statuses: Sequence[CaseStatus]) -> bool:
        """Return whether the cases or settings are known to have changed since the last validation."""
        areAllRead = all(status.summary for status in statuses if status.isUsed)
        scores, settings = self.parameters.scores, (self.parameters.settings, self.parameters.validation)
        return bool(scores and areAllRead and scores.signature != _computeSignature(statuses, settings))

    def createLoaderForUnreadCases(self) -> CaseLoader:
        entries, options = self.parameters.entries, self.parameters.parseReadOptions()
        self._summaries = {
            entry.key: cached
            for entry in entries
            if (cached := self._summaries.get(entry.key)) and cached[0] == (entry.getChangeKey(), options)
        }
        return CaseLoader([entry for entry in entries if not (entry.problem or entry.key in self._summaries)], *options)

    def createLoaderForCheckedCases(self) -> CaseLoader:
        entries = [entry for entry in self.parameters.entries if entry.isChecked]
        if not entries:
            raise InputError(_("Add some outlined cases first"))
        return CaseLoader(entries, *self.parameters.parseReadOptions())

    def createAddDirectoryTask(self, labels: Path | str, images: Path | str | None) -> Task:
        directories = Path(labels).absolute(), Path(images).absolute() if images else None
        return Task(
            lambda _progress: find_cases(*directories),
            lambda caseFiles: self._addEntries(
                [CaseEntry(case.name, case.labels, case.image, case.problem) for case in caseFiles]
            ),
        )

    def createCheckTask(self, loader: CaseLoader) -> Task:
        loader.copyAllCases()
        return Task(
            lambda progress: [summary for summary, _read in loader.readCases(progress, keepVoxels=False)],
            lambda summaries: self._cacheSummaries(loader, summaries),
            loader.nodes,
        )

    def createBuildTask(self, loader: CaseLoader) -> Task:
        settings, labelsOnly = self.parameters.settings, self.parameters.validation.labels_only
        typedNames, name = self.parameters.parseLabelNames(), self.parameters.name.strip() or _("Site prior")

        def work(cases: list[Case], names: dict[int, str], progress: ProgressCallback) -> tuple[Prior, bytes]:
            cases = [replace(case, image=None) for case in cases] if labelsOnly else cases
            prior = build_prior(cases, settings, names | typedNames, progress)
            return prior, prior.to_bytes()

        def finish(result: tuple[Prior, bytes], _statuses: list[CaseStatus]) -> Node:
            draft = self.parameters.draft
            if (
                draft
                and draft.GetAttribute(_BUILT_AS_ATTRIBUTE) == f"{name}|{draft.GetName()}"
                and not probability_volumes.isInUse(draft)
            ):
                probability_volumes.removePrior(draft)
            node = self.parameters.draft = self._addPrior(*result, name)
            # Changing the name, in the panel or on the node, protects this prior from being replaced.
            node.SetAttribute(_BUILT_AS_ATTRIBUTE, f"{name}|{node.GetName()}")
            return node

        return self._createCohortTask(loader, work, finish)

    def createValidateTask(self, loader: CaseLoader) -> Task:
        settings = priorSettings, validationSettings = self.parameters.settings, self.parameters.validation
        remainingTimeTemplate, baselines = _("{step}, about {time} left"), self.parameters.baselines
        comparisons: dict[str, PriorComparison] = {}

        def work(cases: list[Case], _names: dict[int, str], progress: ProgressCallback) -> "Validation":
            from spaem.validation import comparison, validate

            def onFit(case: Case, fit: "OutlineFit") -> None:
                comparisons[case.name] = comparison.PriorComparison.from_fit(
                    case, fit, validationSettings.starter, validationSettings.points
                )

            casesWithScans = [case for case in cases if case.image] or cases
            return validate(
                casesWithScans,
                priorSettings,
                validation=validationSettings,
                progress=_addRemainingTime(progress, remainingTimeTemplate),
                baselines=baselines,
                on_fit=onFit,
            )

        def finish(validation: "Validation", statuses: list[CaseStatus]) -> "Validation":
            scoredNames = {case.name for cases in validation.scores.values() for case in cases}
            excludedNames = [status.entry.name for status in statuses if status.entry.name not in scoredNames]
            orderedComparisons = [comparisons[case.name] for case in validation.scores.get("spaem", ())]
            self._comparisons = {
                status.entry.key: comparisons[status.entry.name]
                for status in statuses
                if status.entry.name in comparisons
            }
            signature = _computeSignature(statuses, settings)
            self.parameters.scores = ValidationScores.fromValidation(
                validation, orderedComparisons, excludedNames, signature
            )
            self.plot()
            return validation

        return self._createCohortTask(loader, work, finish)

    def createLoadTask(self, path: Path) -> Task:
        if path.suffix.lower() != ".npz":
            raise InputError(_("{path}: a prior's file ends in .npz").format(path=path))
        return Task(
            lambda _progress: (read_prior(path), path.read_bytes()),
            lambda loaded: self._addPrior(loaded[0], loaded[1], path.stem),
        )

    def createOpenTask(self, entry: CaseEntry) -> Task:
        """Return a task that loads a case's files into the scene, and replaces its entry by one for the new nodes."""
        readCase = entry.createReader(*self.parameters.parseReadOptions())

        def finish(loadedCase: tuple[Case, dict[int, str]]) -> CaseEntry:
            case, names = loadedCase
            image = nodes.addVolume(case.image, _("{name} scan").format(name=entry.name)) if case.image else None
            labels: Any
            if names:
                labels = segments.addSegmentation(case.labels, names, entry.name, image)
            else:
                labels = nodes.addVolume(case.labels, entry.name, "vtkMRMLLabelMapVolumeNode")
            sceneEntry = replace(entry, labels=labels, image=image)
            if entry.key in self._comparisons:
                self._comparisons[sceneEntry.key] = self._comparisons.pop(entry.key)
            self.parameters.entries = [
                sceneEntry if listedEntry.key == entry.key else listedEntry for listedEntry in self.parameters.entries
            ]
            return sceneEntry

        return Task(lambda _progress: readCase(), finish)

    def _createCohortTask(
        self, loader: CaseLoader, work: Callable[..., Any], finish: Callable[[Any, list[CaseStatus]], Any]
    ) -> Task:
        """Return a task that reads the cases and calls `work(usable cases, label names, progress)`, then `finish`."""
        loader.copyAllCases()

        def readAndWork(progress: ProgressCallback) -> tuple[list[CaseSummary], Any]:
            results = loader.readCases(scale_progress(progress, 0, _READING_PROGRESS_FRACTION), keepVoxels=True)
            summaries = [summary for summary, _read in results]
            usableCases = [results[row][1] for row in case_checks.findUsableRows(summaries)]
            if not usableCases:
                return summaries, None
            casesAndNames = match_labels(*zip(*filter(None, usableCases), strict=True))
            return summaries, work(*casesAndNames, scale_progress(progress, _READING_PROGRESS_FRACTION, 1))

        def cacheAndFinish(result: tuple[list[CaseSummary], Any]) -> Any:
            self._cacheSummaries(loader, result[0])
            statuses = case_checks.computeStatuses(loader.entries, result[0])
            if result[1] is None:
                raise InputError(f"{statuses[0].entry.name}: {statuses[0].problem}")
            return finish(result[1], statuses)

        return Task(readAndWork, cacheAndFinish, loader.nodes)

    def _addEntries(self, entries: Sequence[CaseEntry]) -> None:
        entriesByOutline = {entry.labels: entry for entry in self.parameters.entries}
        for entry in entries:
            entriesByOutline[entry.labels] = replace(
                entry, isChecked=entriesByOutline.get(entry.labels, entry).isChecked
            )
        self.parameters.entries = list(entriesByOutline.values())

    def _cacheSummaries(self, loader: CaseLoader, summaries: Sequence[CaseSummary]) -> None:
        for entry, changeKey, summary in zip(loader.entries, loader.changeKeys, summaries, strict=True):
            if not entry.problem:
                self._summaries[entry.key] = changeKey, summary

    def _addPrior(self, prior: Prior, data: bytes, name: str) -> Node:
        node = self.parameters.prior = priors.addPriorBytes(data, name)
        self._cachedPrior = nodes.getChangeKey(node), prior
        self.volumes()
        return node


def _addRemainingTime(progress: ProgressCallback, template: str) -> ProgressCallback:
    """Return a callback that adds the estimated remaining time to each step's name, after the first five seconds."""
    startTime = time.monotonic()

    def reportProgress(fraction: float, step: str) -> None:
        elapsedSeconds = time.monotonic() - startTime
        hasEstimate = elapsedSeconds > 5 and fraction > 0.02
        progress(
            fraction,
            template.format(step=step, time=format_duration(elapsedSeconds * (1 - fraction) / fraction))
            if hasEstimate
            else step,
        )

    return reportProgress


def _computeSignature(statuses: Sequence[CaseStatus], settings: tuple) -> int:
    """Return a checksum of the used cases and `settings`."""
    cases = [
        (status.summary.structures, status.summary.digests) for status in statuses if status.isUsed and status.summary
    ]
    return zlib.crc32(repr([cases, settings]).encode())

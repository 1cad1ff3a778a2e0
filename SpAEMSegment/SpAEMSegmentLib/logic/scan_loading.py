"""Prepares the selected scans for a fit: reads their files, joins stills into a pair, and sets the spacing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np
import slicer

from spaem.outline import OutlineSettings
from spaem.pipeline import OUTLINE
from SpAEMCommonLib import calibration, nodes, volume_loading
from SpAEMCommonLib.slicer_types import VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMCommonLib.volume_loading import LoadedScan
from SpAEMSegmentLib.logic import still_pairs
from SpAEMSegmentLib.logic.parameters import Parameters


class ScanLoader:
    def __init__(self, parameters: Parameters, selectScan: Callable[[VolumeNode, str], None]) -> None:
        self._parameters, self._selectScan = parameters, selectScan
        self._singleViewKey: tuple | None = None  # The change key of a still that is known not to be a split screen.

    def createNextTask(self) -> Task | None:
        """Return the next step, whose result is a `LoadedScan`, or None if the scans are ready."""
        parameters, volume = self._parameters, self._parameters.volume
        if not volume:
            return None
        isStill = parameters.isProstate and still_pairs.isStill(volume)
        if isStill and parameters.secondStill:
            return still_pairs.createPairTask(volume, parameters.secondStill).then(self._selectPair)
        for parameterName in ("volume", "secondVolume", "thirdVolume"):
            channel = getattr(parameters, parameterName)
            if channel in parameters.channels and (task := volume_loading.createLoadTask(channel)):
                return task.then(partial(self._selectLoadedScan, parameterName))
        # A still that has a result, prompts or a stated view is one that the user means to segment as it is.
        isInUse = parameters.result or parameters.promptNodes or parameters.storedSettings.get("view")
        if isStill and not isInUse and self._singleViewKey != nodes.getChangeKey(volume):
            return still_pairs.createSplitScreenTask(
                volume, parameters.prior, cast(OutlineSettings, parameters.settings)
            ).then(self._selectPair)
        return None

    def setSpacing(self, spacing: Sequence[float], sides: Sequence[int]) -> None:
        volume = self._parameters.requireVolume()
        if not still_pairs.getPair(volume):
            self._transformMarkupsAndResult(calibration.setUserSpacing(volume, spacing))
        elif (oldToNew := still_pairs.setSpacing(volume, spacing, sides)) is not None:
            self._transformMarkupsAndResult(oldToNew)
        else:  # No single matrix moves both stills.
            for node in self._parameters.markupsNodes:
                slicer.mrmlScene.RemoveNode(node)

    def setStep(self, stepMm: float) -> None:
        volume = self._parameters.requireVolume()
        spacing = (*volume.GetSpacing()[:2], stepMm)
        self._transformMarkupsAndResult(calibration.setUserSpacing(volume, spacing, stepAlone=True))

    def _selectLoadedScan(self, parameterName: str, loaded: LoadedScan) -> LoadedScan:
        if parameterName != "volume":
            setattr(self._parameters, parameterName, loaded.volume)
        elif loaded.oldToNewMatrix is None:
            self._selectScan(loaded.volume, self._parameters.method)
        else:  # The box, the PSA and the settings belong to this scan, whichever volume now holds it.
            self._transformMarkupsAndResult(loaded.oldToNewMatrix)
            self._parameters.replaceVolume(loaded.volume)
        return loaded

    def _selectPair(self, pairVolume: VolumeNode | None) -> LoadedScan:
        parameters, psa = self._parameters, self._parameters.psa
        if not pairVolume:
            self._singleViewKey = nodes.getChangeKey(parameters.volume)
            return LoadedScan(parameters.requireVolume())
        parameters.secondStill = None  # If the first still is selected again, it is a single still again.
        self._selectScan(pairVolume, OUTLINE)
        if psa is not None:
            parameters.psa = psa
        return LoadedScan(pairVolume)

    def _transformMarkupsAndResult(self, oldToNew: np.ndarray) -> None:
        """`oldToNew` (4, 4) is in the coordinates of the volume, below its transforms."""
        volumeToWorld = nodes.getWorldMatrix(self._parameters.requireVolume())
        for node in filter(None, (*self._parameters.markupsNodes, self._parameters.result)):
            if volumeToWorld is not None and (nodeToWorld := nodes.getWorldMatrix(node)) is not None:
                nodeToVolume = np.linalg.solve(volumeToWorld, nodeToWorld)
                matrix = np.linalg.solve(nodeToVolume, oldToNew @ nodeToVolume)
                node.ApplyTransformMatrix(slicer.util.vtkMatrixFromArray(matrix))

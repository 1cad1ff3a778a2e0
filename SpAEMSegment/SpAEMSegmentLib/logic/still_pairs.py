"""Two stills as one volume that shows them side by side. `PAIR_ATTRIBUTE` holds what is needed to separate them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import slicer
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.files import dicom
from spaem.files.stills import extract_frame, parse_view_name
from spaem.outline import OutlineSettings
from spaem.pipeline.montage import PairMethod
from spaem.pipeline.pair import StillPair, check_same_patient
from spaem.pipeline.split_screen import find_screen_panes
from SpAEMCommonLib import calibration, dicom_metadata, nodes, priors, source_files, volume_loading
from SpAEMCommonLib.slicer_types import Node, VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic.scene_keys import PAIR_ATTRIBUTE
from SpAEMSegmentLib.logic.scene_records import JsonObject


@dataclass(frozen=True)
class _StillSource:
    """Where a still is stored in DICOM."""

    instanceUid: str
    frame: int | None
    paneIndex: int
    paneCount: int
    files: list[str]

    @classmethod
    def fromImage(cls, image: Image) -> Self | None:
        if not isinstance(source := image.source, dicom.DicomSource):
            return None
        first = source.slices[0]
        return cls(first.uid, first.frame, source.pane_index, source.pane_count, list(map(str, source.files)))

    @classmethod
    def fromDict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["uid"], stored["frame"], stored["pane"], stored["panes"], stored["files"])

    def toDict(self) -> JsonObject:
        return {
            "uid": self.instanceUid,
            "frame": self.frame,
            "pane": self.paneIndex,
            "panes": self.paneCount,
            "files": self.files,
        }


def getPair(volume: VolumeNode | None) -> PairMethod | None:
    """Return the method of `volume`, if it is a pair."""
    text = volume.GetAttribute(PAIR_ATTRIBUTE) if volume else None
    return _parseMethod(text) if text else None


def isStill(volume: VolumeNode | None) -> bool:
    return bool(volume and volume.GetImageData() and 1 in volume.GetImageData().GetDimensions() and not getPair(volume))


def getStills(volume: VolumeNode) -> list[Image]:
    """Return the two stills of a pair's `volume`, each on its own grid."""
    return list(_requirePair(volume).split_pair(_getFrame(volume)).images)


def createPairTask(first: VolumeNode, second: VolumeNode) -> Task[VolumeNode]:
    """Return a task whose result is the pair's volume. One split screen given twice stands for its two panes."""
    for volume in (first, second):
        if not isStill(volume):
            text = _("{name}: is not one still. For a cine loop, select it, and press Segment and Only this frame.")
            raise InputError(text.format(name=volume.GetName()))
    firstView, secondView = (parse_view_name(volume.GetName())[0] for volume in (first, second))
    volumes = (second, first) if firstView == "sagittal" or secondView == "transverse" else (first, second)
    studies, readers = list(map(dicom_metadata.getStudyAttributes, volumes)), list(map(_createStillReader, volumes))
    check_same_patient(studies, _("{first} and {second}").format(first=first.GetName(), second=second.GetName()))

    def work(progress: ProgressCallback) -> StillPair:
        progress(0, "Reading")
        still, panes = readers[0]()
        if first is second and panes:
            return StillPair(panes)
        return StillPair.from_stills([still, readers[1]()[0]], firstView != secondView, studies)

    return Task(work, lambda pair: _findOrAddPair(pair, volumes), volumes)


def createSplitScreenTask(volume: VolumeNode, prior: Node | None, settings: OutlineSettings) -> Task[VolumeNode | None]:
    """Return a task whose result is the pair of a still's two panes if they are the two views, and otherwise None."""
    readStill, readPrior = _createStillReader(volume), priors.createPriorReader(prior)

    def work(progress: ProgressCallback) -> StillPair | None:
        pair = StillPair(readStill()[1])
        return pair if pair.images and pair.fit_if_two_views(readPrior(), settings, progress=progress) else None

    return Task(work, lambda pair: _findOrAddPair(pair, (volume,)) if pair else None, [volume])


def addPair(pair: StillPair, name: str) -> VolumeNode:
    volume, sources = nodes.addNode("vtkMRMLScalarVolumeNode", name), list(map(_StillSource.fromImage, pair.images))
    _writePair(volume, pair, sources)
    source_files.storeSourceRecord(volume, source_files.SourceRecord())  # So that it is not loaded from files again.
    if source := next(filter(None, sources), None):  # These files identify the patient.
        volume.SetAttribute(source_files.INSTANCE_UIDS_ATTRIBUTE, source.instanceUid)
        source_files.storeSourceRecord(volume, source_files.SourceRecord(tuple(source.files)))
    return volume


def setSpacing(volume: VolumeNode, spacing: Sequence[float], sides: Sequence[int]) -> np.ndarray | None:
    """Set the spacing of the stills on `sides`. Return the (4, 4) matrix from old to new positions, if there is one."""
    oldIjkToRas, oldShape = nodes.getIjkToRas(volume), _getFrame(volume).shape
    _writePair(volume, _requirePair(volume).with_spacing(_getFrame(volume), spacing, sides), _readSources(volume))
    return nodes.getIjkToRas(volume) @ np.linalg.inv(oldIjkToRas) if _getFrame(volume).shape == oldShape else None


def createSourceReader(volume: VolumeNode) -> Callable[[], list[Image]]:
    """Return a function, for any thread, that gives both stills with their DICOM sources."""
    stills, sources, name = getStills(volume), list(filter(None, _readSources(volume))), volume.GetName()
    if len(sources) < len(stills):
        text = _("{name}: its stills did not both come from DICOM, so there is no study to file a result in")
        raise InputError(text.format(name=name))
    pathsByStill = [source_files.findDicomFiles([source.instanceUid], source.files) for source in sources]

    def attachSource(still: Image, source: _StillSource, paths: list[Path]) -> Image:
        series = dicom.read_series(Path(name), paths)
        image = series.get_image(source.paneIndex if source.paneCount == len(series.panes) else None)
        references = [(reference.uid, reference.frame) for reference in volume_loading.getDicomSource(image).slices]
        if (source.instanceUid, source.frame) not in references:
            raise InputError(_("{name}: its files now hold other images. Load them again").format(name=name))
        frame = extract_frame(image, references.index((source.instanceUid, source.frame)))
        frameSource = volume_loading.getDicomSource(frame)
        return replace(still, source=replace(frameSource, pane_index=source.paneIndex, pane_count=source.paneCount))

    return lambda: list(map(attachSource, stills, sources, pathsByStill))


@lru_cache(maxsize=8)
def _parseMethod(text: str) -> PairMethod:
    return PairMethod.from_dict(json.loads(text))


def _requirePair(volume: VolumeNode) -> PairMethod:
    method = getPair(volume)
    assert method
    return method


def _getFrame(volume: VolumeNode) -> np.ndarray:
    return nodes.getVoxelArray(volume.GetImageData())[..., 0]


def _readSources(volume: VolumeNode) -> list[_StillSource | None]:
    stored = json.loads(volume.GetAttribute(PAIR_ATTRIBUTE) or "")["sources"]
    return [_StillSource.fromDict(source) if source else None for source in stored]


def _writePair(volume: VolumeNode, pair: StillPair, sources: list[_StillSource | None]) -> None:
    method, storedSources = PairMethod.from_pair(pair), [source.toDict() if source else None for source in sources]
    with slicer.util.NodeModify(volume):
        volume.SetAttribute(PAIR_ATTRIBUTE, json.dumps(method.to_dict() | {"sources": storedSources}))
        nodes.updateVolume(volume, method.montage.join([image.array for image in pair.images]))
        calibration.storeSpacingProblem(volume, "")  # Each still has its own calibration.


def _findOrAddPair(pair: StillPair, inputVolumes: Sequence[VolumeNode]) -> VolumeNode:
    """The same two stills give the same volume again, and with it their result."""
    montage, sources = PairMethod.from_pair(pair).montage, list(map(_StillSource.fromImage, pair.images))
    for volume in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode"):
        if (method := getPair(volume)) and method.montage == montage and _readSources(volume) == sources:
            stills = zip(getStills(volume), pair.images, strict=True)
            if all(np.array_equal(stored.array, new.array) for stored, new in stills):
                return volume
    names = [volume.GetName() for volume in dict.fromkeys(inputVolumes)]
    volume = addPair(pair, " + ".join(names) if len(names) > 1 else _("{name}, both views").format(name=names[0]))
    nodes.moveToSameParent(volume, inputVolumes[0])
    return volume


def _createStillReader(volume: VolumeNode) -> Callable[[], tuple[Image, list[Image]]]:
    """Return a function that gives the still, from its files if it has any, and its frame's two panes or []."""
    readScan, readFrame = calibration.createScanReader(volume), volume_loading.createFrameReader(volume)
    userSpacing = volume.GetSpacing() if calibration.isSpacingUserSpecified(volume) else None

    def readStill() -> tuple[Image, list[Image]]:
        panes, paneIndex = readFrame() or ([readScan()], 0)
        panes = [pane.with_spacing(userSpacing) if userSpacing else pane for pane in panes]
        return panes[paneIndex], find_screen_panes(panes[paneIndex], panes.__getitem__)

    return readStill

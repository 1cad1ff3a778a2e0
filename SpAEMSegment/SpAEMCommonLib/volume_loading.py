"""Conversion of what Slicer loaded into the scan that the command line would read from the same files.

Slicer's DICOM plugins lose the step of an ultrasound sweep, or load it as a sequence of frames, or as one sequence for
each file. A volume that has the right voxels gets the right geometry. In all other cases a new volume is added.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import slicer
from slicer.i18n import tr as _

from spaem.core.calibration import NO_STEP_MESSAGE
from spaem.core.errors import Flag, InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.files import dicom
from spaem.files.images import get_split_screen_flags
from spaem.files.stills import extract_frame
from SpAEMCommonLib import calibration, frame_matching, nodes, source_files
from SpAEMCommonLib.slicer_types import SequenceNode, VolumeNode
from SpAEMCommonLib.source_files import SourceRecord
from SpAEMCommonLib.task import Task

_REPLACEMENT_ROLE = "SpAEM.WholeScan"
_MIN_SWEEP_SLICES = 5  # Fewer stills than this, without positions, are the separate views of an exam.


@dataclass(frozen=True)
class LoadedScan:
    """`volume` is the node to use in place of the one that Slicer loaded, and `note` is a message for the user."""

    volume: VolumeNode
    oldToNewMatrix: np.ndarray | None = None
    """(4, 4), from the local coordinates of the loaded volume to those of `volume`; None if they are the same."""
    note: str = ""
    frameIndex: int | None = None
    """The slice of `volume` that the loaded volume displayed, if it displayed only one."""


@dataclass(frozen=True)
class _SeriesPanes:
    """One image for each pane of a series, and the index of the one to measure."""

    images: list[Image]
    sweptIndex: int
    note: str


def createLoadTask(volume: VolumeNode) -> Task[LoadedScan] | None:
    """Return the task that checks `volume` against its files, or None if it can be used as it is."""
    if not volume.GetImageData():
        return None
    if replacement := volume.GetNodeReference(_REPLACEMENT_ROLE):
        return Task(lambda _progress: None, lambda _result: LoadedScan(replacement), [volume, replacement])
    if source_files.getSourceRecord(volume) or calibration.isSpacingUserSpecified(volume):
        return None
    selection = source_files.findSequence(volume) if volume.GetImageData().GetDimensions()[2] == 1 else None
    seriesVolumes = source_files.findSeriesStills(volume) if selection else [volume]
    try:
        files = list(dict.fromkeys(path for node in seriesVolumes for path in source_files.getDicomFiles(node)))
        problem = NO_STEP_MESSAGE
    except InputError as error:
        files, problem = [], str(error)
    if files:
        return _createFileTask(volume, seriesVolumes, files, selection[1] if selection else None)
    if selection and selection[0].GetNumberOfDataNodes() > 1:
        return _createSequenceTask(volume, *selection, problem)
    return None


def extractFrame(volume: VolumeNode, pointRas: np.ndarray) -> VolumeNode:
    """Add a volume with the frame of a cine loop that is nearest to `pointRas` (3,), in world coordinates."""
    cineLoop = calibration.createScanReader(volume)()
    index = int(np.clip(np.rint(cineLoop.to_index(pointRas)[0]), 0, cineLoop.shape[0] - 1))
    local = nodes.copyLocalImage(volume)
    frame = extract_frame(replace(cineLoop, array=local.array, affine=local.affine), index)
    frameVolume = _addBeside(volume, frame, _("{name}, frame {n}").format(name=cineLoop.name, n=index + 1))
    record = source_files.getSourceRecord(volume) or SourceRecord()
    source_files.storeSourceRecord(frameVolume, replace(record, frameIndex=index))
    return frameVolume


def addScan(image: Image, name: str) -> VolumeNode:
    """Add a volume for `image`, which SpAEM's own reader has read, with its calibration and its source."""
    volume = _addCalibratedVolume(image, name)
    source_files.storeNiftiForms(volume, image.source)
    if isinstance(image.source, dicom.DicomSource):
        _storeSource(volume, image, (), hasInstanceUids=False)
    return volume


def getReadFlags(volume: VolumeNode) -> list[Flag]:
    """Return the flags that reading the volume's files raised."""
    return list((source_files.getSourceRecord(volume) or SourceRecord()).flags)


def createSourceReader(volume: VolumeNode) -> Callable[[], Image]:
    """Return a thread-safe function that reads the DICOM scan whose voxels `volume` has.

    The scan has the position that its files state, and the volume's spacing. Both functions may raise `InputError`.
    """
    name, spacing = volume.GetName(), volume.GetSpacing()
    record = source_files.getSourceRecord(volume) or SourceRecord()
    try:
        files = source_files.getDicomFiles(volume)
    except InputError as error:
        text = _("{name}: import its DICOM files into Slicer's DICOM database first")
        raise InputError(text.format(name=name)) from error
    if not files:
        text = _("{name}: did not come from DICOM, so there is no patient and study to file a result in")
        raise InputError(text.format(name=name))
    loaded = nodes.copyLocalImage(volume)

    def readSource() -> Image:
        image = dicom.read_series(Path(name), files).get_image(record.paneIndex)
        if not (record.slicesChecksum == _computeChecksum(image) or np.array_equal(image.array, loaded.array)):
            text = _("{name}: is no longer the series as it is stored. Load the whole series again, and segment that")
            raise InputError(text.format(name=name))
        return replace(extract_frame(image, record.frameIndex).with_spacing(spacing), uncalibrated="")

    return readSource


def createFrameReader(volume: VolumeNode) -> Callable[[], tuple[list[Image], int] | None]:
    """Return a thread-safe function that reads the DICOM frame that the still `volume` displays.

    It returns an image for each pane of that frame and the index of the volume's own, or None if it finds no frame.
    """
    loaded, record = nodes.copyLocalImage(volume), source_files.getSourceRecord(volume) or SourceRecord()
    selection = source_files.findSequence(volume)
    preferredIndex = record.frameIndex if record.frameIndex is not None else selection[1] if selection else 0
    try:
        files = source_files.getDicomFiles(volume)
    except InputError:
        files = []

    def readFrame() -> tuple[list[Image], int] | None:
        try:
            series = dicom.read_series(Path(loaded.name), files) if files else None
        except InputError:
            return None
        if not series or series.screen_frames.shape[1:] != loaded.shape[1:]:
            return None
        paneIndex = series.swept_pane_index if record.paneIndex is None else record.paneIndex
        isPaneAlone = record.paneIndex is not None and paneIndex < len(series.panes)
        frames = series.get_image(paneIndex).array if isPaneAlone else series.screen_frames
        if (frameIndex := frame_matching.findFrame(frames, loaded.array, preferredIndex)) is None:
            return None
        return [extract_frame(series.get_image(index), frameIndex) for index in range(len(series.panes))], paneIndex

    return readFrame


def getDicomSource(image: Image) -> dicom.DicomSource:
    assert isinstance(image.source, dicom.DicomSource)
    return image.source


def _createFileTask(
    volume: VolumeNode, seriesVolumes: list[VolumeNode], files: list[Path], frameIndex: int | None
) -> Task[LoadedScan]:
    """`files` are those of all `seriesVolumes`. `frameIndex` is the selected frame if `volume` shows a sequence."""
    name, loaded, volumeFiles = volume.GetName(), nodes.copyLocalImage(volume), source_files.getDicomFiles(volume)

    def readPanes(progress: ProgressCallback) -> _SeriesPanes | None:
        """Return None if the volume has been cropped or filtered, or if only Slicer can read its files."""
        progress(0, "Reading")
        try:
            series, note = _readSweepOrStill(name, files, volumeFiles)
        except InputError:
            if frameIndex is not None:
                raise
            return None
        stored = series.screen_frames
        if frameIndex is None and not (
            loaded.shape == stored.shape and frame_matching.containsAllFrames(stored, loaded.array)
        ):
            return None
        return _SeriesPanes(
            [series.get_image(index) for index in range(len(series.panes))], series.swept_pane_index, note
        )

    def updateScene(panes: _SeriesPanes | None) -> LoadedScan:
        if not panes:  # Without a stored calibration, each fit checks the spacing against the files.
            source_files.storeSourceRecord(volume, SourceRecord(tuple(map(str, files))))
            return LoadedScan(volume)
        image = panes.images[panes.sweptIndex]
        if frameIndex is None and len(panes.images) == 1 and np.array_equal(image.array, loaded.array):
            return _correctGeometry(volume, loaded, image)
        isSweep = image.shape[0] > 1
        template = _("{name} sweep") if isSweep and frameIndex is not None else _("{name} calibrated")
        title = template.format(name=name.rpartition(" [")[0] if len(seriesVolumes) > 1 and isSweep else name).strip()
        replacement = _addPaneVolumes(volume, panes, title)
        for node in seriesVolumes if isSweep else [volume]:
            node.SetNodeReferenceID(_REPLACEMENT_ROLE, replacement.GetID())
        sliceFiles = getDicomSource(image).files
        isOneOfSeveralFiles = frameIndex is not None and len(sliceFiles) > 1 and len(volumeFiles) == 1
        sliceIndex = sliceFiles.index(volumeFiles[0]) if isOneOfSeveralFiles else frameIndex
        return LoadedScan(replacement, _computeOldToNew(loaded, image, sliceIndex or 0), panes.note, sliceIndex)

    return Task(readPanes, updateScene, seriesVolumes)


def _readSweepOrStill(name: str, files: list[Path], volumeFiles: list[Path]) -> tuple[dicom.Series, str]:
    """Read `files` as a sweep. If they are not one, read only `volumeFiles`, and return a note with the reason."""
    if files == volumeFiles:
        return dicom.read_series(Path(name), files), ""
    try:
        series = dicom.read_series(Path(name), files)
        if series.stack.has_step or len(files) >= _MIN_SWEEP_SLICES:
            return series, ""
        reason = f"{name}: its series has only {len(files)} stills"
    except InputError as error:
        reason = str(error)
    return dicom.read_series(Path(name), volumeFiles), f"Only this frame is measured. {reason}."


def _createSequenceTask(volume: VolumeNode, sequence: SequenceNode, frameIndex: int, problem: str) -> Task[LoadedScan]:
    """Stack the frames of a sequence that has no files to read. `problem` is why its spacing is unknown."""
    loaded = nodes.copyLocalImage(volume)
    frameNodes = map(sequence.GetNthDataNode, range(sequence.GetNumberOfDataNodes()))
    frames = [nodes.copyLocalImage(node).array for node in frameNodes]
    if any(frame.shape != loaded.shape for frame in frames):
        raise InputError(_("{name}: its frames differ in size").format(name=loaded.name))
    if problem == NO_STEP_MESSAGE and np.allclose(loaded.spacing[1:], 1):
        problem = _("its sequence states no spacing")

    def updateScene(array: np.ndarray) -> LoadedScan:
        image = replace(loaded, array=array, uncalibrated=problem)
        replacement = _addBeside(volume, image, _("{name} sweep").format(name=loaded.name))
        source_files.storeSourceRecord(replacement, SourceRecord())
        volume.SetNodeReferenceID(_REPLACEMENT_ROLE, replacement.GetID())
        return LoadedScan(replacement, _computeOldToNew(loaded, image, frameIndex), frameIndex=frameIndex)

    return Task(lambda _progress: np.concatenate(frames), updateScene, [volume])


def _correctGeometry(volume: VolumeNode, loaded: Image, image: Image) -> LoadedScan:
    """Give `volume` the geometry of `image`, unless it has that spacing: the user may have registered it."""
    oldToNew = None
    if not np.allclose(loaded.spacing, image.spacing, rtol=1e-4):
        volume.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(image.ijk_to_ras))
        oldToNew = _computeOldToNew(loaded, image, 0)
    calibration.storeCalibration(volume, image)
    _storeSource(volume, image, (), bool(source_files.getInstanceUids(volume)))
    return LoadedScan(volume, oldToNew)


def _addPaneVolumes(sibling: VolumeNode, panes: _SeriesPanes, title: str) -> VolumeNode:
    """Add a volume for each pane, and return that of the swept one."""
    volumes, hasInstanceUids = [], bool(source_files.getInstanceUids(sibling))
    for index, image in enumerate(panes.images):
        suffix = _(", pane {n}").format(n=index + 1) if len(panes.images) > 1 else ""
        volumes.append(_addBeside(sibling, image, title + suffix))
        flags = get_split_screen_flags(image) if index == panes.sweptIndex else ()
        _storeSource(volumes[-1], image, flags, hasInstanceUids)
    return volumes[panes.sweptIndex]


def _addCalibratedVolume(image: Image, name: str) -> VolumeNode:
    volume = nodes.addVolume(image.with_array(np.ascontiguousarray(image.array)), name)
    calibration.storeCalibration(volume, image)
    return volume


def _addBeside(sibling: VolumeNode, image: Image, name: str) -> VolumeNode:
    """Add a volume for `image` under the transform and in the study of `sibling`."""
    volume = _addCalibratedVolume(image, name)
    volume.SetAndObserveTransformNodeID(sibling.GetTransformNodeID())
    nodes.moveToSameParent(volume, sibling)
    return volume


def _storeSource(volume: VolumeNode, image: Image, flags: tuple[Flag, ...], hasInstanceUids: bool) -> None:
    """With `hasInstanceUids`, the files are in Slicer's database, and the volume lists their UIDs in slice order."""
    source = getDicomSource(image)
    if hasInstanceUids:
        uids = dict.fromkeys(reference.uid for reference in source.slices)
        volume.SetAttribute(source_files.INSTANCE_UIDS_ATTRIBUTE, " ".join(uids))
    record = SourceRecord(tuple(map(str, source.files)), flags, source.pane_index, _computeChecksum(image))
    source_files.storeSourceRecord(volume, record)


def _computeChecksum(image: Image) -> int:
    """Return a value that shows whether the files at a recorded path are still the same scan. Scenes store it."""
    return zlib.crc32(f"({getDicomSource(image).slice_key}, {image.shape})".encode())


def _computeOldToNew(old: Image, new: Image, sliceOffset: int) -> np.ndarray:
    """Return the (4, 4) matrix that takes each voxel of `old` to that of `new` which is `sliceOffset` slices later."""
    shift = np.eye(4)
    shift[0, 3] = sliceOffset
    return new.affine @ shift @ np.linalg.inv(old.affine)

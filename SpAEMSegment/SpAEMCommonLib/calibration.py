"""The calibration of a volume node. Slicer invents a spacing for a file that states none, and does not record that.

Saving a scene then writes the invented spacing into a well-formed file, so the calibration is stored on the node.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from slicer.i18n import tr as _

from spaem.core.calibration import Calibration, lacks_only_step
from spaem.core.errors import Flag, InputError
from spaem.core.image import CoordinateSystem, Image, SpacingSource
from spaem.files import find_loaded_calibration
from spaem.files.spacing import apply_measurement_spacing, apply_spacing
from SpAEMCommonLib import nodes, source_files
from SpAEMCommonLib.slicer_types import VolumeNode

_ATTRIBUTE = "SpAEM.Calibration"
_HEADER_SOURCES = (SpacingSource.HEADER,) * 3


@dataclass(frozen=True)
class _CalibrationRecord:
    """The calibration of a volume while it has `spacing` (i, j, k, in mm). `original` is what the user replaced."""

    spacing: tuple[float, ...]
    calibration: Calibration
    original: "_CalibrationRecord | None" = None

    @property
    def userAxes(self) -> list[bool]:
        """Whether the user specified the spacing along k, j and i."""
        return [source is SpacingSource.USER for source in self.calibration.sources]

    def toDict(self) -> dict[str, Any]:
        """Return the form that scenes store. Release 0.2 has only the first four keys."""
        return {
            "spacing": self.spacing,
            "problem": self.calibration.problem,
            "vouched": all(self.userAxes),
            "stepped": self.userAxes[0] and not all(self.userAxes),
            "sources": self.calibration.sources,
            "coordinate_system": self.calibration.coordinate_system,
            "series_type": self.calibration.series_type,
            "original": self.original.toDict() if self.original else None,
        }

    @classmethod
    def fromDict(cls, stored: dict[str, Any]) -> Self:
        pixelSource = SpacingSource.USER if stored["vouched"] else SpacingSource.HEADER
        stepSource = SpacingSource.USER if stored.get("stepped") else pixelSource
        calibration = Calibration(
            stored["problem"],
            tuple(map(SpacingSource, stored.get("sources", (stepSource, pixelSource, pixelSource)))),
            CoordinateSystem(stored.get("coordinate_system", CoordinateSystem.PATIENT)),
            stored.get("series_type", ""),
        )
        original = cls.fromDict(stored["original"]) if stored.get("original") else None
        return cls(tuple(stored["spacing"]), calibration, original)


def createScanReader(volume: VolumeNode) -> Callable[[], Image]:
    """Copy `volume` now, and return a thread-safe function that returns it with its calibration."""
    image, readCalibration = nodes.imageFromVolume(volume), _createCalibrationReader(volume)
    return lambda: _applyCalibration(image, readCalibration())


def getCalibration(volume: VolumeNode) -> Calibration | None:
    """Return the stored calibration, or None if there is none for the volume's current spacing."""
    record = _getRecord(volume)
    return record.calibration if record else None


def isSpacingUserSpecified(volume: VolumeNode) -> bool:
    """Return whether the user has specified the current spacing along all three axes."""
    record = _getRecord(volume)
    return bool(record and all(record.userAxes))


def getUserStep(volume: VolumeNode) -> float | None:
    """For a volume whose files lack only the step, return the user's step in mm, or 0 if none. Otherwise None."""
    record = _getRecord(volume)
    if record and lacks_only_step(record.calibration.problem):
        return 0
    return volume.GetSpacing()[2] if record and record.userAxes[0] and not all(record.userAxes) else None


def getSpacingFlags(volume: VolumeNode, isUltrasound: bool) -> tuple[Flag, ...]:
    """Return the flag that a command raises when the user's spacing replaces a usable one of the file."""
    record = _getRecord(volume)
    if not (record and record.original):
        return ()
    return apply_measurement_spacing(_createGrid(volume, record.original), record.spacing, isUltrasound)[1]


def storeCalibration(volume: VolumeNode, image: Image) -> None:
    """Store the calibration of `image`, which has the voxels and the spacing of `volume`."""
    previous = _getRecord(volume)
    _storeRecord(volume, _getImageCalibration(image), previous.original if previous else None)


def storeSpacingProblem(volume: VolumeNode, problem: str) -> None:
    """Store why the spacing cannot be measured with, or "" if it can, for a volume that has no files of its own."""
    _storeRecord(volume, Calibration(problem, _HEADER_SOURCES), None)


def setUserSpacing(volume: VolumeNode, spacing: Sequence[float], stepAlone: bool = False) -> np.ndarray:
    """Rescale the volume itself to `spacing` (i, j, k, in mm), so that views and exports agree with the measurements.

    With `stepAlone`, only the step is the user's. Returns the (4, 4) matrix from old to new local coordinates.
    """
    oldIjkToRas = nodes.getIjkToRas(volume)
    current = _getRecord(volume) or _CalibrationRecord(volume.GetSpacing(), _createCalibrationReader(volume)())
    respaced = apply_spacing(_createGrid(volume, current), spacing[2:] if stepAlone else spacing)
    volume.SetSpacing(*respaced.spacing[::-1])
    _storeRecord(volume, _getImageCalibration(respaced), current.original or current)
    return nodes.getIjkToRas(volume) @ np.linalg.inv(oldIjkToRas)


def _createCalibrationReader(volume: VolumeNode) -> Callable[[], Calibration]:
    """Return a thread-safe function that returns the stored calibration, or else checks the volume's files."""
    if record := _getRecord(volume):
        return lambda: record.calibration
    try:
        files = source_files.getDicomFiles(volume) or list(map(Path, source_files.getStorageFiles(volume)))
        if not (files or volume.IsA("vtkMRMLLabelMapVolumeNode")) and source_files.isInUltrasoundStudy(volume):
            raise InputError(_("it was made from DICOM ultrasound, whose scale Slicer often loses"))
    except InputError as error:
        unverified = Calibration(str(error), _HEADER_SOURCES)
        return lambda: unverified
    spacing = volume.GetSpacing()
    return lambda: find_loaded_calibration(files, spacing)


def _applyCalibration(image: Image, calibration: Calibration) -> Image:
    return replace(
        image,
        uncalibrated=calibration.problem,
        spacing_sources=calibration.sources,
        coordinate_system=calibration.coordinate_system,
        series_type=calibration.series_type,
    )


def _getImageCalibration(image: Image) -> Calibration:
    return Calibration(image.uncalibrated, image.spacing_sources, image.coordinate_system, image.series_type)


def _createGrid(volume: VolumeNode, record: _CalibrationRecord) -> Image:
    """Return the grid of `volume` at the spacing and with the calibration of `record`. It allocates no voxels."""
    imageData = volume.GetImageData()
    ijkToRas = nodes.getIjkToRas(volume) * [*np.divide(record.spacing, volume.GetSpacing()), 1]
    voxels = np.broadcast_to(False, imageData.GetDimensions()[::-1] if imageData else (1, 1, 1))
    return _applyCalibration(Image.from_ijk(voxels, ijkToRas, volume.GetName()), record.calibration)


def _getRecord(volume: VolumeNode) -> _CalibrationRecord | None:
    stored = json.loads(volume.GetAttribute(_ATTRIBUTE) or "null")
    isCurrent = stored and np.allclose(stored["spacing"], volume.GetSpacing(), rtol=1e-5)
    return _CalibrationRecord.fromDict(stored) if isCurrent else None


def _storeRecord(volume: VolumeNode, calibration: Calibration, original: _CalibrationRecord | None) -> None:
    volume.SetAttribute(_ATTRIBUTE, json.dumps(_CalibrationRecord(volume.GetSpacing(), calibration, original).toDict()))

"""Tasks that make something from a result: files, other volumes, a comparison, or a batch. Call `run()` on one."""

from SpAEMSegmentLib.outputs.batch import batchTask
from SpAEMSegmentLib.outputs.comparison import comparisonTask, dicePlotTask, getReferenceSegments
from SpAEMSegmentLib.outputs.derived_volumes import (
    OVERLAYS,
    mapsTask,
    maskTask,
    overlayTask,
    reconstructionTask,
    structuresTask,
)
from SpAEMSegmentLib.outputs.dicom import dicomTask
from SpAEMSegmentLib.outputs.files import labelmapTask, reportTask, surfaceTask

__all__ = [
    "OVERLAYS",
    "batchTask",
    "comparisonTask",
    "dicePlotTask",
    "dicomTask",
    "getReferenceSegments",
    "labelmapTask",
    "mapsTask",
    "maskTask",
    "overlayTask",
    "reconstructionTask",
    "reportTask",
    "structuresTask",
    "surfaceTask",
]

"""A DICOM plugin for ultrasound slices that state their positions, as planning exports and SpAEM's own copies do.

Slicer would load each as a sequence of its own, over which no segmentation of the series can be shown.
"""

import importlib
from typing import Any

import slicer
from slicer.i18n import tr as _

from SpAEMCommonLib.slicer_types import WrappedObject

_ULTRASOUND_IMAGE_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.6.1"
_SOP_CLASS_TAG, _POSITION_TAG = "0008,0016", "0020,0032"
_CONFIDENCE = 0.75  # Just above the 0.7 of Slicer's plugin for image sequences.


def registerPlugin() -> None:
    if "DICOMScalarVolumePlugin" in getattr(slicer.modules, "dicomPlugins", ()):
        slicer.modules.dicomPlugins["SpAEMUltrasoundPlugin"] = _createPluginClass()


def _createPluginClass() -> type:
    base: Any = importlib.import_module("DICOMScalarVolumePlugin").DICOMScalarVolumePluginClass

    class SpAEMUltrasoundPlugin(base):
        def __init__(self) -> None:
            super().__init__()
            self.loadType = _("Ultrasound volume")

        def examineFiles(self, files: list[str]) -> list[WrappedObject]:
            readTag = slicer.dicomDatabase.fileValue
            if len(files) < 2 or any(readTag(file, _SOP_CLASS_TAG) != _ULTRASOUND_IMAGE_SOP_CLASS for file in files):
                return []
            if len({readTag(file, _POSITION_TAG) for file in files} - {""}) < len(files):
                return []
            volumes = [
                loadable
                for loadable in super().examineFiles(files)
                if len(loadable.files) == len(files) and not loadable.warning
            ]
            for loadable in volumes:
                # The browser selects by confidence. Its list of referenced series does not, and already has this one.
                loadable.confidence, loadable.selected = _CONFIDENCE, False
            return volumes[:1]

        def examineForExport(self, item: int) -> list[WrappedObject]:
            return []

    return SpAEMUltrasoundPlugin

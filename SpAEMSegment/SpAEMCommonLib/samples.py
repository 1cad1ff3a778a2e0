"""Phantoms as sample data. They are computed, so nothing is downloaded.

Slicer imports this module at start-up, so the functions import `spaem` only when they are called.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import slicer

from SpAEMCommonLib.slicer_types import SegmentationNode, VolumeNode

if TYPE_CHECKING:
    from spaem.core.image import Image


def addUltrasound(
    seed: int = 0, spacing: tuple[float, float, float] | None = None, name: str = "UltrasoundPhantom"
) -> tuple[VolumeNode, SegmentationNode]:
    """Add a simulated prostate sweep, with `spacing` in millimetres, and its true outline as a hidden segmentation."""
    from spaem.phantoms.ultrasound import ultrasound_phantom

    image, labels = ultrasound_phantom(seed, spacing=spacing, typical=True)
    return addPhantom(image, labels, {1: "Prostate"}, name)


def registerSample(thumbnail: Path, addToScene: Callable[[], object]) -> None:
    """List a sample in the Sample Data module, named after the stem of `thumbnail`. Choosing it calls `addToScene`."""
    import SampleData

    SampleData.SampleDataLogic.registerCustomSampleDataSource(
        category="SpAEM",
        sampleName=thumbnail.stem,
        uris=[],
        fileNames=[],
        nodeNames=[],
        customDownloader=lambda _source: addToScene(),
        thumbnailFileName=str(thumbnail),
    )


def addPhantom(
    image: "Image", labels: "Image", names: Mapping[int, str], name: str
) -> tuple[VolumeNode, SegmentationNode]:
    """Add and display `image`, with a hidden segmentation of `labels` whose segments have `names`."""
    from SpAEMCommonLib import nodes, segments

    volume = nodes.addVolume(image, name)
    truth = segments.addSegmentation(labels, names, f"{volume.GetName()} truth", volume)
    truth.SetDisplayVisibility(False)
    slicer.util.setSliceViewerLayers(background=volume, fit=True)
    return volume, truth

"""SpAEM Segment's sample data."""

from pathlib import Path
from typing import Any

import slicer

from SpAEMCommonLib.samples import addPhantom, addUltrasound, registerSample
from SpAEMCommonLib.slicer_types import SegmentationNode, VolumeNode

_ICONS = Path(__file__).parents[1] / "Resources" / "Icons"


def addBrain(seed: int = 0, **options: Any) -> tuple[VolumeNode, SegmentationNode]:
    """Add a simulated T1 scan and its hidden true tissues. `options` are those of `brain_phantom`."""
    from spaem.phantoms.brain import brain_phantom
    from spaem.tissue.settings import TISSUES

    channels, labels = brain_phantom(seed, **options)
    return addPhantom(channels[0], labels, TISSUES, "BrainPhantom")


def addMri(seed: int = 0) -> tuple[VolumeNode, SegmentationNode]:
    """Add a simulated axial T2 scan of the pelvis and its hidden true zones."""
    from spaem.phantoms.pelvis import create_pelvis_phantom

    return addPhantom(*create_pelvis_phantom(seed), {1: "Peripheral zone", 2: "Transition zone"}, "MRIPhantom")


def addMicroUltrasound(seed: int = 0) -> tuple[VolumeNode, SegmentationNode]:
    """Add a simulated rotational sweep (frames 2° apart, probe radius 10 mm) and its hidden true outline."""
    from spaem.phantoms.micro_ultrasound import create_micro_ultrasound_phantom

    return addPhantom(*create_micro_ultrasound_phantom(seed), {1: "Prostate"}, "MicroUltrasoundPhantom")


def addStills(seed: int = 3) -> list[VolumeNode]:
    """Add a simulated transverse and sagittal still of one gland, at different scales."""
    from spaem.phantoms.stills import extract_still
    from spaem.phantoms.ultrasound import ultrasound_phantom
    from SpAEMCommonLib import nodes

    volumes = []
    for view, spacing in (("transverse", (0.25, 0.25, 4)), ("sagittal", (4, 0.3, 0.45))):
        still = extract_still(*ultrasound_phantom(seed, spacing=spacing, typical=True, end_fire=True), view)[0]
        volumes.append(nodes.addVolume(still, f"{view.capitalize()}Still"))
    slicer.util.setSliceViewerLayers(background=volumes[0], fit=True)
    return volumes


def registerSamples() -> None:
    for name, add in (
        ("UltrasoundPhantom", addUltrasound),
        ("MRIPhantom", addMri),
        ("MicroUltrasoundPhantom", addMicroUltrasound),
        ("TwoStills", addStills),
        ("BrainPhantom", addBrain),
    ):
        registerSample(_ICONS / f"{name}.png", add)

"""Nodes that are derived from a fit: a prostate's overlays, and a brain's mask, maps and structures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
import slicer
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from SpAEMCommonLib import nodes, segments, visibility
from SpAEMCommonLib.slicer_types import SegmentationNode, VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic.fitting import CachedFit
from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic

if TYPE_CHECKING:
    from spaem.tissue import TissueFit

OVERLAYS = ("", "prior", "posterior", "uncertainty")
_OVERLAY_OPACITY = 0.4


class _ProstateFit(Protocol):
    def placed_prior(self) -> Image: ...
    def posterior(self) -> Image: ...
    def uncertainty(self) -> Image: ...


@dataclass(frozen=True)
class _Map:
    name: str
    image: Image
    isProbability: bool


def overlayTask(logic: SpAEMSegmentLogic) -> Task[VolumeNode | None]:
    """Show the prior, the posterior or the uncertainty over the scan, as `parameters.overlay` selects."""
    parameters, overlay = logic.parameters, logic.parameters.overlay
    names = {"prior": _("SpAEM placed prior"), "posterior": _("SpAEM posterior"), "uncertainty": _("SpAEM uncertainty")}

    def work(cachedFit: CachedFit, _progress: ProgressCallback) -> Image:
        fit = cast(_ProstateFit, cachedFit.fit)
        return {"prior": fit.placed_prior, "posterior": fit.posterior, "uncertainty": fit.uncertainty}[overlay]()

    def finish(_cachedFit: CachedFit, image: Image) -> VolumeNode | None:
        if parameters.overlay != overlay:
            return None
        volume = parameters.overlayVolume = parameters.overlayVolume or nodes.addNode("vtkMRMLScalarVolumeNode", "")
        nodes.showProbability(volume, image).SetName(names[overlay])
        slicer.util.setSliceViewerLayers(foreground=volume, foregroundOpacity=_OVERLAY_OPACITY)
        return volume

    return logic.createFitTask(work, finish)


def reconstructionTask(logic: SpAEMSegmentLogic) -> Task[tuple[VolumeNode, SegmentationNode]]:
    """Add a rotational sweep and its outline, with the user's edits, resampled to a Cartesian grid."""
    result, volume = logic.requireResult(), logic.parameters.requireVolume()
    if not (sweep := result.sweep):
        raise InputError(_("This result is not of a rotational sweep with a known angular step and probe radius"))
    frames, labels, classes = nodes.imageFromVolume(volume), result.getLabels(), result.classes

    def finish(reconstructed: tuple[Image, Image]) -> tuple[VolumeNode, SegmentationNode]:
        scan = nodes.addVolume(reconstructed[0], _("{name} reconstructed").format(name=volume.GetName()))
        nodes.moveToSameParent(scan, volume)
        outline = segments.addSegmentation(
            reconstructed[1], classes, _("{name} outline").format(name=scan.GetName()), scan
        )
        visibility.showOnlyResultsOf(volume)
        return scan, outline

    return Task(lambda _progress: (sweep.reconstruct_image(frames), sweep.reconstruct_labels(labels)), finish, [volume])


def maskTask(logic: SpAEMSegmentLogic) -> Task[SegmentationNode]:
    """Add the brain mask as a segmentation that can be edited, and select it as the mask of the next run."""
    volume = logic.parameters.requireVolume()

    def finish(_cachedFit: CachedFit, mask: Image) -> SegmentationNode:
        node = segments.addSegmentation(
            mask, {1: "Brain"}, _("{name} brain mask").format(name=volume.GetName()), volume
        )
        logic.parameters.mask = node
        return node

    return logic.createFitTask(lambda cachedFit, _progress: cast("TissueFit", cachedFit.fit).mask, finish)


def mapsTask(logic: SpAEMSegmentLogic) -> Task[list[VolumeNode]]:
    """Add each tissue's probability and fraction, and each scan's bias field and corrected image, as volumes."""
    return createMapStepsTask(logic).then(lambda steps: [step.run() for step in steps])


def createMapStepsTask(logic: SpAEMSegmentLogic) -> Task[list[Task[VolumeNode]]]:
    """Its result has one task for each volume of `mapsTask`, because adding them at once would freeze the window."""
    result, volume, reviseFit = logic.requireResult(), logic.parameters.requireVolume(), _prepareRevisedFit(logic)
    scanNames = [channel.GetName() for channel in logic.parameters.channels]
    tissueTemplates = _("{scan} {tissue} probability"), _("{scan} {tissue} fraction")
    channelTemplates = _("{scan} bias field"), _("{scan} corrected")

    def work(cachedFit: CachedFit, progress: ProgressCallback) -> list[_Map]:
        fit, maps = reviseFit(cachedFit), list[_Map]()
        for template, getImages in zip(tissueTemplates, (fit.posteriors, fit.fractions), strict=True):
            progress(0.95, "Making the maps")
            for value, image in getImages().items():
                maps.append(_createMap(template.format(scan=scanNames[0], tissue=fit.classes[value]), image, True))
        for template, getChannels in zip(channelTemplates, (fit.bias, fit.corrected), strict=True):
            progress(0.95, "Making the maps")
            for scanName, image in zip(scanNames, getChannels(), strict=True):
                maps.append(_createMap(template.format(scan=scanName), image, False))
        return maps

    def addVolume(tissueMap: _Map, _none: None) -> VolumeNode:
        node = nodes.addNode("vtkMRMLScalarVolumeNode", tissueMap.name)
        node.SetNodeReferenceID(visibility.SCAN_ROLE, volume.GetID())
        if tissueMap.isProbability:
            nodes.showProbability(node, tissueMap.image)
        else:
            nodes.updateVolume(node, tissueMap.image)
        nodes.moveToSameParent(node, result.node)
        return node

    def finish(_cachedFit: CachedFit, maps: list[_Map]) -> list[Task[VolumeNode]]:
        return [
            Task(lambda _progress: None, partial(addVolume, tissueMap), [result.node, volume]) for tissueMap in maps
        ]

    return logic.createFitTask(work, finish)


def structuresTask(logic: SpAEMSegmentLogic) -> Task[SegmentationNode]:
    """Add the brain's structures, with the result's edits, as a segmentation that is shown instead of the result."""
    from spaem.networks.head.structures import STRUCTURE_NAMES_BY_LABEL

    result, volume, reviseFit = logic.requireResult(), logic.parameters.requireVolume(), _prepareRevisedFit(logic)

    def finish(_cachedFit: CachedFit, structures: Image) -> SegmentationNode:
        result.setVisible(False)
        name = _("{name} structures").format(name=volume.GetName())
        return segments.addSegmentation(structures, STRUCTURE_NAMES_BY_LABEL, name, volume)

    return logic.createFitTask(lambda cachedFit, _progress: reviseFit(cachedFit).structures(), finish)


def _createMap(name: str, image: Image, isProbability: bool) -> _Map:
    return _Map(name, image.with_array(np.ascontiguousarray(image.array)), isProbability)


def _prepareRevisedFit(logic: SpAEMSegmentLogic) -> Callable[[CachedFit], "TissueFit"]:
    """Return a function, for any thread, that gives a fit the current slider values and the result's edits."""
    result, settings = logic.requireResult(), logic.parameters.settings.to_dict()
    editedLabels = result.getLabels() if result.isEdited() else None
    return lambda cachedFit: cachedFit.request.method.revise_fit(cachedFit.fit, settings, editedLabels)

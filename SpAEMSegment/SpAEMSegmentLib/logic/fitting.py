"""From the parameters to a fit, repeating only the steps whose inputs have changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.errors import Flag, FlagCode, PriorModalityError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.core.settings import Settings
from spaem.model import Box
from spaem.pipeline import Fit, FitRecord, Inputs, Method
from SpAEMCommonLib import calibration, nodes, priors, segments
from SpAEMCommonLib.slicer_types import DisplayableNode, Node
from SpAEMSegmentLib.logic import markups
from SpAEMSegmentLib.logic.parameters import Parameters

type SliderValues = dict[str, float]


@dataclass(frozen=True)
class FitRequest:
    """Everything that a fit depends on, as a cache key.

    `settings` has None for each slider. `boxes` has the centre and half edges of each box, the newest last, and
    `points` the edge points, all in world space.
    """

    method: Method
    inputKeys: tuple[object, ...]
    settings: Settings
    boxes: tuple[tuple[list[float], list[list[float]]], ...] = ()
    points: tuple[list[float], ...] = ()
    hasPlaceholderDepth: bool = False

    @classmethod
    def fromParameters(cls, parameters: Parameters) -> Self:
        method, volume = parameters.methodEntry, parameters.volume
        inputKeys = (
            *map(nodes.getChangeKey, getInputNodes(parameters)),
            *map(bool, _getMaskNodes(parameters)),
            volume and calibration.isSpacingUserSpecified(volume),
        )
        settings = replace(parameters.settings, **dict.fromkeys(method.live_settings))
        if not parameters.isProstate:
            return cls(method, inputKeys, settings)
        roiAxes = filter(None, map(nodes.getRoiAxes, parameters.boxes))
        boxes = tuple((center.tolist(), halfEdges.tolist()) for center, halfEdges in roiAxes)
        points = tuple(nodes.getDefinedPoints(parameters.points).tolist())
        return cls(method, inputKeys, settings, boxes, points, markups.hasPlaceholderDepth(parameters.box))

    def hasSameInputs(self, other: Self) -> bool:
        """Return True if the requests differ at most in their prompts, which the panel applies without Segment."""
        return (self.method, self.inputKeys, self.settings) == (other.method, other.inputKeys, other.settings)


@dataclass(frozen=True)
class CachedFit:
    """`image` is the first channel."""

    request: FitRequest
    image: Image
    fitWithoutPoints: Fit
    fit: Fit

    def getPromptFlags(self) -> list[Flag]:
        lacksDepth = self.request.hasPlaceholderDepth and not self.image.is_2d
        return [FlagCode.BOX_DEPTH.create_flag(withholds=True)] if lacksDepth else []


def getInputNodes(parameters: Parameters) -> list[Node]:
    return list(filter(None, (*parameters.channels, parameters.prior, *_getMaskNodes(parameters))))


def prepareFit(parameters: Parameters, cached: CachedFit | None) -> Callable[[ProgressCallback], CachedFit]:
    """Copy from the scene whatever `cached` does not cover, and return a function that may run on any thread."""
    parameters.requireVolume()
    request = FitRequest.fromParameters(parameters)
    if cached and cached.request == request:
        return lambda _progress: cached
    if cached and replace(cached.request, points=request.points) == request:
        return lambda _progress: _applyPoints(request, cached.image, cached.fitWithoutPoints)
    scanReaders = [calibration.createScanReader(volume) for volume in parameters.channels]
    readPrior = priors.createPriorReader(parameters.prior)
    mask, lesions = (segments.labelsFromNode(node) if node else None for node in _getMaskNodes(parameters))

    def computeFit(progress: ProgressCallback) -> CachedFit:
        progress(0, "Reading")
        boxes = [Box(np.array(center), np.array(halfEdges)) for center, halfEdges in request.boxes]
        images = [readScan() for readScan in scanReaders]
        inputs = Inputs(images, readPrior(), mask, boxes[-1] if boxes else None, lesions, boxes[:-1])
        try:
            fit = request.method.fit(inputs, request.settings, progress)
        except PriorModalityError:  # A site's prior stays selected while the user moves between modalities.
            fit = request.method.fit(replace(inputs, prior=None), request.settings, progress)
        return _applyPoints(request, images[0], fit)

    return computeFit


def getSliderValues(settings: Settings, method: Method, record: FitRecord | None) -> SliderValues:
    """Return the value in effect for each of the method's live settings.

    A setting that is None has the default that `record` stores, except that α at the apex and the base follows α.
    """
    defaults = {method.live_settings[0]: record.default, **record.defaults} if record else {}
    values: SliderValues = {}
    for name in method.live_settings:
        default = values["alpha"] if name in ("alpha_apex", "alpha_base") else defaults.get(name, 0.0)
        values[name] = default if (value := getattr(settings, name)) is None else value
    return values


def _getMaskNodes(parameters: Parameters) -> tuple[DisplayableNode | None, DisplayableNode | None]:
    return (None, None) if parameters.isProstate else (parameters.mask, parameters.lesions)


def _applyPoints(request: FitRequest, image: Image, fit: Fit) -> CachedFit:
    return CachedFit(request, image, fit, request.method.apply_points(fit, request.points))

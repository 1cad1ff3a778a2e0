"""ξ for a T2 MRI: the locator proposes positions, and the zone network outlines the gland at the most probable."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.measure.agreement import compute_dice
from spaem.measure.structure import PERIPHERAL_ZONE, TRANSITION_ZONE
from spaem.networks import prostate_mri
from spaem.outline.calibration import Calibration, read_calibration
from spaem.outline.network_source import NetworkSource, find_candidates
from spaem.outline.spatial_prior import Prompts, SurfacePrior
from spaem.preprocessing.mri import MriScan
from spaem.preprocessing.scan import Scan

MODEL_NAME = "the built-in T2 MRI model"
ZONE_CLASSES = {1: PERIPHERAL_ZONE, 2: TRANSITION_ZONE}
_MEAN_HALF_WIDTHS_MM = (22.0, 21.0, 26.0)
_MAX_CANDIDATES = 3


@dataclass(frozen=True, eq=False)
class ZonePrediction:
    """The two zones' `probabilities`, and the Dice between their union and the locator's outline."""

    probabilities: list[Image]
    agreement: float

    @cached_property
    def score(self) -> float:
        """The Dice that the zone network expects of the gland, times `agreement`."""
        gland = self.probabilities[0].array + self.probabilities[1].array
        return float(np.square(gland).sum() / gland.sum()) * self.agreement


def predict_zones(scan: Scan, box: BoundingBox | None = None) -> ZonePrediction:
    """Return the prediction at the locator's best candidate, which must be centred in `box` if there is one."""
    location = prostate_mri.locate_gland(scan.coarse, box.centre if box else scan.coarse.centre)

    def predict_at(position: BoundingBox) -> ZonePrediction:
        zones = prostate_mri.predict_zones(scan.coarse, position)
        is_gland = zones[0].array + zones[1].array > 0.5
        return ZonePrediction(
            zones, compute_dice(is_gland, resample(location, zones[0]) > 0.5) if is_gland.any() else 0
        )

    positions = [candidate.box for candidate in find_candidates(location, box)[:_MAX_CANDIDATES]]
    return max(map(predict_at, positions or ([box] if box else [])), key=lambda prediction: prediction.score)


class CachedMriScan(MriScan):
    """Keeps the result of `predict_zones`, which both the modality detection and the source need."""

    @cached_property
    def prediction(self) -> ZonePrediction:
        return predict_zones(self)


@dataclass(frozen=True, eq=False)
class MriSource:
    """The built-in MRI model, optionally adapted to a site.

    A site's `classes` are one name for the whole gland, or two in the order of `ZONE_CLASSES`. Its readers draw
    `boundary_offset_mm` outside the network's boundary.
    """

    name: str = MODEL_NAME
    classes: dict[int, str] = field(default_factory=ZONE_CLASSES.copy)
    calibration: Calibration = field(default_factory=lambda: read_calibration(prostate_mri.MODEL_PATH))
    boundary_offset_mm: float = 0.0
    uses_points: bool = False

    def estimate(self, scan: Scan, prompts: Prompts, progress: ProgressCallback) -> SurfacePrior:
        progress(0, "Finding the gland")
        prediction = (
            scan.prediction if isinstance(scan, CachedMriScan) and not prompts.box else predict_zones(scan, prompts.box)
        )
        images = prediction.probabilities
        if len(self.classes) == 1:
            images = [images[0].with_array(images[0].array + images[1].array)]
        source = NetworkSource(
            self.name, self.classes, lambda *_: images, self.calibration, False, _MEAN_HALF_WIDTHS_MM
        )
        prior = source.estimate(scan, prompts, progress)
        distance = prior.distance.with_array(prior.distance.array + np.float32(self.boundary_offset_mm))
        # A confident outline at a position that the other network rejects is no gland, so the two measures multiply.
        evidence = replace(prior.evidence, certainty=prior.evidence.certainty * prediction.agreement)
        return replace(prior, distance=distance, evidence=evidence)

"""Fitting the active shape model to a scan: locating the organ, and then its boundary."""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.execution import ProgressCallback, ignore_progress, parallel_map, split_range
from spaem.core.image import find_bounding_region
from spaem.preprocessing.scan import Scan
from spaem.shape.detector import FINE, LOCATE, WIDE, BoundaryDetector, Detection, Stage, Surfaces, UserConstraints
from spaem.shape.model import ShapeModel
from spaem.shape.rays import Rays, get_rays
from spaem.shape.sampler import RaySampler

_BEAM_WIDTH = 16  # The number of start boxes that the search follows.
_LOCATE_ITERATIONS = 4
_MIN_RIVAL_DISTANCE = 1.6  # In half-widths, within a frame.
_MIN_RIVAL_DICE = 0.65
_START_SPACING = 0.6  # In mean half-widths.


@dataclass(frozen=True, eq=False)
class ActiveShapeModelFitter:
    """One shape model applied to one scan. Radii are in the half-widths of their boxes, which are in local mm."""

    model: ShapeModel
    detector: BoundaryDetector
    sampler: RaySampler
    is_2d: bool

    @classmethod
    def from_scan(cls, model: ShapeModel, scan: Scan) -> Self:
        assert model.detector
        sampler = model.detector.create_sampler(scan.coarse, model.sampling_mm)
        return cls(model, model.detector, sampler, scan.coarse.is_2d)

    @property
    def rays(self) -> Rays:
        return get_rays(self.is_2d)

    @property
    def mean_radii(self) -> np.ndarray:
        return self.model.resample_to_rays(self.rays)[0]

    def create_surfaces(
        self, stage: Stage, boxes: BoundingBox, radii: np.ndarray | None, constraints: UserConstraints
    ) -> Surfaces:
        """Return the surfaces with (boxes, rays) `radii`, or with the mean shape in each box."""
        rays = get_rays(self.is_2d, stage.equator_ray_count)
        mean = self.model.resample_to_rays(rays)[0]
        radii = np.tile(mean, (len(boxes), 1)) if radii is None else radii
        return Surfaces(rays, boxes, radii, mean, self.model.mean_box, constraints, self.model.is_sagittal)

    def run_iteration(
        self, stage: Stage, boxes: BoundingBox, radii: np.ndarray | None, constraints: UserConstraints
    ) -> tuple[np.ndarray, Detection]:
        """Detect the boundary near the surfaces. Return the (boxes, rays) radii fitted to it, and the detection."""
        surfaces = self.create_surfaces(stage, boxes, radii, constraints)
        detection = self.detector.detect(stage, self.sampler, surfaces)
        return self.model.update_radii(stage, surfaces.rays, surfaces.radii, detection.logits), detection

    def fit_boundary(
        self, box: BoundingBox, constraints: UserConstraints, pass_count: int = 3
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rays,) radii that the mean shape in `box` converges to, and their standard deviations."""
        radii = None
        for stage in (WIDE, *[FINE] * pass_count):
            radii, detection = self.run_iteration(stage, box[None], radii, constraints)
        assert radii is not None
        return radii[0], np.sqrt(stage.compute_offset_moments(detection.logits[0])[1])

    def refine_boxes(self, boxes: BoundingBox) -> tuple[BoundingBox, np.ndarray]:
        """Return boxes that fit the organ better, and `predict_dice` of the given ones."""
        rays, mean_size = get_rays(self.is_2d, LOCATE.equator_ray_count), self.model.mean_box.half_widths
        radii, detection = self.run_iteration(LOCATE, boxes, None, UserConstraints())
        refined = rays.fit_box(boxes, radii, self.model.resample_to_rays(rays)[0])
        return BoundingBox(refined.centre, refined.half_widths.clip(mean_size / 3, mean_size * 3)), detection.dice

    def predict_dice(self, boxes: BoundingBox) -> np.ndarray:
        """Return the Dice that the detector expects of the mean shape in each box: near zero where it sees no organ."""
        surfaces = self.create_surfaces(LOCATE, boxes, None, UserConstraints())
        return self.detector.detect(LOCATE, self.sampler, surfaces).dice

    def locate_organ(
        self, starts: BoundingBox, progress: ProgressCallback = ignore_progress
    ) -> tuple[BoundingBox, bool]:
        """Return the organ's box, searched from the best of `starts`, and whether a second organ was found too."""

        def score_starts(part: slice) -> np.ndarray:
            progress(0.5 * part.start / len(starts), "Finding the gland")
            return self.select_member(0).predict_dice(starts[part])

        ranking = np.argsort(-np.concatenate(parallel_map(score_starts, split_range(len(starts), 12))), kind="stable")
        starts = starts[ranking]
        boxes, scores = self._converge_boxes(starts[:_BEAM_WIDTH], progress)
        # Averaging the nearly equal results on one organ steadies the ends of a gland without clear edges.
        is_same_organ = np.linalg.norm(boxes[scores.argmax()].to_normalized(boxes.centre), axis=1) < 1
        weights = np.exp(10 * (scores - scores.max())) * is_same_organ
        box = BoundingBox(*(np.average(part, axis=0, weights=weights) for part in (boxes.centre, boxes.half_widths)))
        distant = starts[_is_distant(box, starts)]
        return box, len(distant) > 0 and self.has_rival(box, distant[:3])

    def has_rival(self, box: BoundingBox, starts: BoundingBox) -> bool:
        """Return whether a search from any of `starts` converges on an organ other than that in `box`."""
        boxes, scores = self._converge_boxes(starts, ignore_progress)
        return bool((scores[_is_distant(box, boxes)] > _MIN_RIVAL_DICE).any())

    def select_member(self, fold: int) -> "ActiveShapeModelFitter":
        return replace(self, detector=self.detector.select_member(fold))

    def _converge_boxes(self, boxes: BoundingBox, progress: ProgressCallback) -> tuple[BoundingBox, np.ndarray]:
        for _ in range(_LOCATE_ITERATIONS):
            progress(0.7, "Finding the gland")
            boxes, scores = self.refine_boxes(boxes)
        return boxes, scores


def _is_distant(box: BoundingBox, others: BoundingBox) -> np.ndarray:
    return np.linalg.norm(box.to_normalized(others.centre)[:, 1:], axis=1) > _MIN_RIVAL_DISTANCE


def create_start_boxes(model: ShapeModel, scan: Scan) -> BoundingBox:
    """Return boxes of the mean size: in ultrasound throughout the fan's midline, otherwise near the mean position."""
    mean_box, coarse = model.mean_box, scan.coarse
    steps = _START_SPACING * mean_box.half_widths
    coordinates = [centre + step * np.arange(-1, 2) for centre, step in zip(mean_box.centre, steps, strict=True)]
    if scan.is_ultrasound:
        low, high = coarse.cropped(find_bounding_region(scan.fan)).corners[[0, -1]]
        cumulative = coarse.array.sum(axis=(0, 1)).cumsum()
        coordinates[2] += coarse.to_ras([0, 0, np.searchsorted(cumulative, cumulative[-1] / 2)])[2] - mean_box.centre[2]
        for axis in (0, 1):
            count = int(np.clip((high - low)[axis] // steps[axis], 1, _BEAM_WIDTH))
            coordinates[axis] = np.linspace(low[axis], high[axis], count + 2)[1:-1]
    if coarse.is_2d:
        coordinates[0] = np.zeros(1)
    centres = np.array(list(itertools.product(*coordinates)))
    return BoundingBox(centres, np.tile(mean_box.half_widths, (len(centres), 1)))

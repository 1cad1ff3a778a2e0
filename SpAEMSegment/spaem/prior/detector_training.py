"""Training the boundary detector's stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.execution import ProgressCallback, parallel_map, scale_progress, split_range
from spaem.core.image import Image
from spaem.preprocessing.orientation import compute_mask_bounding_box
from spaem.prior import augmentation
from spaem.prior.augmentation import AugmentedSampler, TrainingCase
from spaem.prior.optimizer import Samples, initialize_network, train_network
from spaem.shape.detector import FINE, LOCATE, OFFSET_COUNT, STAGES, WIDE, BoundaryDetector, Stage, UserConstraints
from spaem.shape.fitter import ActiveShapeModelFitter
from spaem.shape.model import MIN_RADIUS, ShapeModel
from spaem.shape.network import Network
from spaem.shape.perceptrons import (
    INPUT_COUNT,
    OUTPUT_COUNT,
    BiasCorrectedPerceptrons,
    BiplanePerceptrons,
    GammaNormalizedPerceptrons,
    Perceptrons,
    compute_inputs,
)
from spaem.shape.rays import Rays, get_rays
from spaem.shape.sampler import RaySampler

_SAMPLES_PER_CASE, _MAX_SAMPLE_COUNT = 60, 1500
# Factors on that count: where the gland network finds the organ, and outside ultrasound.
_NETWORK_SAMPLE_FACTOR, _OTHER_SAMPLE_FACTOR = 0.65, 1.8
_SEQUENTIAL_ROUNDS = tuple([stage] for stage in STAGES)
_ULTRASOUND_RATE, _OTHER_RATE = 0.0025, 0.004
# Fractions of the first stage's samples without an organ, and of the later stages' in a user's box.
_NEGATIVE_FRACTION, _BOXED_FRACTION = 0.2, 0.5
_HARD_NEGATIVE_FRACTION = 0.6  # Of the negatives, if there are any hard ones.
_SEARCHED_FRACTION = 0.4  # First-stage samples that start at a search's result; twice as many negatives.
_EDGE_OVERSHOOT = 0.08  # In half-widths: how far a surface should cross the edge of a scan that truncates the organ.
_MAX_ASYMMETRY = 0.04  # The mean difference between the radii of a symmetric organ and of its mirror image.


@dataclass(frozen=True, eq=False)
class Schedule:
    """`epochs` over `sample_count` augmented cases per stage, starting from the networks of `start` or random ones.

    The stages within each of the `rounds` are trained in parallel, and use the results of earlier rounds. `empty_scans`
    contain no organ. `hard_negatives` are more such scans, each with the box that the search of `start` wrongly finds.
    """

    sample_count: int
    learning_rate: float
    start: Perceptrons
    epochs: int = 2
    seed: int = 0
    rounds: Sequence[Sequence[Stage]] = _SEQUENTIAL_ROUNDS
    empty_scans: Sequence[RaySampler] = ()
    hard_negatives: Sequence[tuple[RaySampler, BoundingBox]] = ()

    @classmethod
    def for_cases(cls, count: int, starter: BoundaryDetector | None, is_ultrasound: bool, uses_network: bool) -> Self:
        """Return the schedule that fine-tunes the `starter` detector, which takes longer outside ultrasound.

        `uses_network` is True if the gland network finds these cases' organs.
        """
        sample_count = min(_SAMPLES_PER_CASE * count, _MAX_SAMPLE_COUNT)
        networks = starter.networks if isinstance(starter, Perceptrons) else ()
        if uses_network:
            # The network then replaces the first stage, and the others start near their optimum.
            return cls(
                int(sample_count * _NETWORK_SAMPLE_FACTOR),
                _ULTRASOUND_RATE,
                BiplanePerceptrons(networks),
                rounds=[[WIDE, FINE]],
            )
        if is_ultrasound:
            return cls(sample_count, _ULTRASOUND_RATE, GammaNormalizedPerceptrons(networks))
        # The first stage is trained again, on its own false positives.
        return cls(
            int(sample_count * _OTHER_SAMPLE_FACTOR),
            _OTHER_RATE,
            BiasCorrectedPerceptrons(networks),
            epochs=3,
            rounds=(*_SEQUENTIAL_ROUNDS, [LOCATE]),
        )


def create_training_case(
    model: ShapeModel, sampler: RaySampler, labels: Image, fold: int, is_sweep: bool, margin_mm: float
) -> TrainingCase:
    """`labels` are in local coordinates. `margin_mm` of reflected slices simulate a longer sweep."""
    rays = get_rays(model.is_2d)
    mirrored = rays.interpolate(model.mean, rays.directions * np.array([1, 1, -1], np.float32))
    is_symmetric = is_sweep or bool(np.abs(mirrored - model.mean).mean() < _MAX_ASYMMETRY)
    organ = labels.with_array(labels.array != 0)
    return TrainingCase(
        AugmentedSampler.from_sampler(sampler, organ, margin_mm),
        compute_mask_bounding_box(labels),
        fold,
        is_sweep,
        is_symmetric,
    )


def train_detector(
    model: ShapeModel, cases: Sequence[TrainingCase], schedule: Schedule, progress: ProgressCallback
) -> Perceptrons:
    """Train one network for each stage and fold."""
    detector = replace(schedule.start, networks=list(schedule.start.networks) or [[] for _ in STAGES])
    for position, stages in enumerate(schedule.rounds):
        round_schedule = replace(schedule, seed=schedule.seed + position // len(STAGES))
        report = scale_progress(progress, position / len(schedule.rounds), (position + 1) / len(schedule.rounds))
        trainers = [_StageTrainer(model, detector, stage, cases, round_schedule) for stage in stages]
        trained = dict(zip(stages, parallel_map(partial(_StageTrainer.train, progress=report), trainers), strict=True))
        detector = replace(
            detector, networks=[trained.get(*item) for item in zip(STAGES, detector.networks, strict=True)]
        )
    return detector


@dataclass(frozen=True, eq=False)
class _StageTrainer:
    """`detector` has the trained networks of the earlier stages, and the initial ones of the rest."""

    model: ShapeModel
    detector: Perceptrons
    stage: Stage
    cases: Sequence[TrainingCase]
    schedule: Schedule

    def train(self, progress: ProgressCallback) -> list[Network]:
        schedule, position = self.schedule, STAGES.index(self.stage)
        # Single frames are learned too, so that a prior from sweeps also outlines those. They have a tenth of the rays.
        counts = {(self, self.model.is_2d): schedule.sample_count * (3 if self.stage is LOCATE else 1)}
        counts.setdefault((self, True), schedule.sample_count // 2)
        if self.detector.supports_sagittal and not self.model.is_2d:
            counts[replace(self, model=self.model.sagittal), True] = schedule.sample_count // 2
        sets = [
            trainer._generate_samples(
                get_rays(is_2d, self.stage.equator_ray_count), count, scale_progress(progress, 0, 0.3)
            )
            for (trainer, is_2d), count in counts.items()
        ]
        folds = np.array([case.fold for case in self.cases])

        def train_member(fold: int) -> Network:
            random, initial = np.random.default_rng([schedule.seed, position, fold]), self.detector.networks[position]
            start = initial[fold] if initial else initialize_network(INPUT_COUNT, OUTPUT_COUNT, random)
            training_sets = [(item, np.flatnonzero(np.resize(folds, len(item.dice)) != fold)) for item in sets]
            member_progress = scale_progress(
                scale_progress(progress, 0.3, 1), fold / (folds.max() + 1), (fold + 1) / (folds.max() + 1)
            )
            network = train_network(
                start, training_sets, schedule.epochs, schedule.learning_rate, random, member_progress
            )
            # Rounded as the file stores it, so that a saved prior gives the same outline.
            return [layer.astype(np.float16).astype(np.float32) for layer in network]

        return parallel_map(train_member, range(folds.max() + 1))

    def _generate_samples(self, rays: Rays, count: int, progress: ProgressCallback) -> Samples:
        batch = Samples(
            rays,
            np.empty((count, len(rays), INPUT_COUNT), np.float32),
            np.zeros((count, len(rays), OFFSET_COUNT), np.float32),
            np.zeros(count, np.float32),
        )
        for part in split_range(count, 20):
            progress(part.start / count, "Learning the boundary")
            random = np.random.default_rng(
                [self.schedule.seed, STAGES.index(self.stage), len(rays) + self.model.is_sagittal, part.start]
            )
            for index in range(part.start, part.stop):
                self._fill_sample(batch, index, random)
        return batch

    def _fill_sample(self, batch: Samples, index: int, random: np.random.Generator) -> None:
        stage, rays, case = self.stage, batch.rays, self.cases[index % len(self.cases)]
        is_negative = stage is LOCATE and random.random() < _NEGATIVE_FRACTION
        constraints = UserConstraints(has_box=stage is not LOCATE and random.random() < _BOXED_FRACTION)
        sampler, box = self._sample_scan_and_box(case, rays, is_negative, constraints.has_box, random)
        # A member that never saw this case has the errors that it will have on a new one.
        fitter = ActiveShapeModelFitter(self.model, self.detector.select_member(case.fold), sampler, rays.is_2d)
        boxes, radii = self._sample_start(fitter, box, is_negative, constraints, random)
        truth = sampler.measure_organ_radii(boxes, rays) * (not is_negative)
        batch.inputs[index] = compute_inputs(stage, sampler, fitter.create_surfaces(stage, boxes, radii, constraints))
        batch.dice[index] = rays.compute_dice(radii, truth)[0]
        if truth.min() > 0.02:
            truth += _EDGE_OVERSHOOT * sampler.is_outside_scan(boxes, rays, truth + 0.75 * _EDGE_OVERSHOOT)
            offsets = (truth - radii).clip(-stage.search_range, stage.search_range)[..., None] - stage.offsets
            batch.targets[index] = np.maximum(1 - np.abs(offsets) / (stage.offsets[1] - stage.offsets[0]), 0)

    def _sample_scan_and_box(
        self, case: TrainingCase, rays: Rays, is_negative: bool, has_box: bool, random: np.random.Generator
    ) -> tuple[AugmentedSampler, BoundingBox]:
        sampler, tight, fitted = augmentation.augment_case(case, rays, self.model, random)
        mean_box, hard_negatives = self.model.mean_box, self.schedule.hard_negatives
        box = (
            augmentation.sample_user_box(tight, random)
            if has_box
            else augmentation.sample_search_box(fitted, mean_box, self.stage, random)
        )
        if rays.is_2d:
            box.centre[0] = tight.centre[0]
        if is_negative and hard_negatives and random.random() < _HARD_NEGATIVE_FRACTION:
            negative, false_box = hard_negatives[int(random.integers(len(hard_negatives)))]
            return AugmentedSampler(negative.grid, clutter=sampler.clutter), augmentation.sample_search_box(
                false_box, false_box, WIDE, random
            )
        return (
            augmentation.sample_negative(sampler, box, self.schedule.empty_scans, random)
            if is_negative
            else (sampler, box)
        )

    def _sample_start(
        self,
        fitter: ActiveShapeModelFitter,
        box: BoundingBox,
        is_negative: bool,
        constraints: UserConstraints,
        random: np.random.Generator,
    ) -> tuple[BoundingBox, np.ndarray]:
        """Return a box and (1, rays) radii from which the stage might have to start."""
        mean, modes = self.model.resample_to_rays(get_rays(fitter.is_2d, self.stage.equator_ray_count))
        boxes, radii = box[None], mean[None]
        if (
            self.stage is LOCATE
            and self.detector.networks[0]
            and random.random() < _SEARCHED_FRACTION * (1 + is_negative)
        ):
            # The search converges on the networks' false positives, so they must be trained on those.
            for _ in range(2):
                boxes = fitter.refine_boxes(boxes)[0]
        if self.stage is FINE:
            perturbation = random.uniform(0, 0.25) * random.standard_normal(len(modes), np.float32) @ modes
            radii = np.maximum(fitter.run_iteration(WIDE, boxes, None, constraints)[0] + perturbation, MIN_RADIUS)
        return boxes, radii

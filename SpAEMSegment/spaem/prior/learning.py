"""What a prior learns from images: the boundary's appearance, and the settings that cross-validation selects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from spaem.core.execution import ProgressCallback, parallel_map, scale_progress
from spaem.core.resample import resample
from spaem.measure.agreement import compute_dice
from spaem.model.prior import Prior, starter_prior
from spaem.model.settings import PriorSettings, Tuning
from spaem.outline.settings import OutlineSettings
from spaem.outline.view import ViewDetection
from spaem.preprocessing.orientation import compute_orientation
from spaem.preprocessing.scan import Scan
from spaem.prior.adaptation import adapt_built_in_model
from spaem.prior.augmentation import MAX_SWEEP_MARGIN_MM, TrainingCase, create_noise_scans
from spaem.prior.cases import Case
from spaem.prior.detector_training import Schedule, create_training_case, train_detector
from spaem.prior.label_prior import build_label_prior
from spaem.prior.tuning import FOLD_COUNT, HeldOutCase, tune_prior

_ENSEMBLE_ERROR = 0.85  # Each member is trained on two thirds of the cases, and the ensemble on all.
_NETWORK_WEIGHT = 0.25  # The network is trained on phantoms, and the detector on this site's patients.
_MIN_NETWORK_DICE = 0.7  # The network's median Dice on cases whose organ is a prostate.


def learn_prior(
    cases: Sequence[Case],
    values: Sequence[int],
    settings: PriorSettings,
    names: Mapping[int, str] | None,
    progress: ProgressCallback,
) -> Prior:
    """Build the prior of cases of which at least one has an image."""
    if adapted := adapt_built_in_model(cases, values, settings, names, progress):
        return adapted
    is_ultrasound = settings.modality in ("ultrasound", "micro-ultrasound")
    images = [case.image for case in cases if case.image is not None]
    if settings.modality is None:
        progress(0, "Reading the images")
        votes = [Scan.from_image(image).is_ultrasound for image in images[:: max(1, len(images) // 5)]]
        is_ultrasound = 2 * sum(votes) >= len(votes)
    settings = replace(settings, modality="ultrasound" if is_ultrasound else "other")

    def preprocess_case(index: int) -> Scan:
        progress(0.03 * index / len(cases), "Reading the images")
        image = cases[index].image
        assert image
        return Scan.from_image(image, is_ultrasound)

    image_indices = [index for index, case in enumerate(cases) if case.image is not None]
    scans = dict(zip(image_indices, parallel_map(preprocess_case, image_indices), strict=True))
    network_scans = _orient_by_network(cases, scans, scale_progress(progress, 0.03, 0.06)) if is_ultrasound else {}
    scans |= network_scans
    orientations = [
        scans[index].orientation if index in scans else compute_orientation(case.labels)
        for index, case in enumerate(cases)
    ]
    prior, class_indices = build_label_prior(
        cases, orientations, values, settings, names, scale_progress(progress, 0.06, 0.1)
    )
    prior = replace(prior, oriented=is_ultrasound)
    if len(scans) < 2:
        return prior
    held_out = [
        HeldOutCase(scan.drop_source(), class_indices[index], rank % FOLD_COUNT)
        for rank, (index, scan) in enumerate(scans.items())
    ]
    if model := prior.shape:
        starter = starter_prior().shape
        if network_scans:
            prior = replace(prior, tuning=Tuning(network_weight=_NETWORK_WEIGHT))
        schedule = Schedule.for_cases(
            len(held_out), starter.detector if starter else None, is_ultrasound, bool(network_scans)
        )
        start = schedule.start

        def prepare_case(case: HeldOutCase) -> TrainingCase:
            progress(0.1, "Learning the boundary")
            sampler = start.create_sampler(case.scan.coarse, model.sampling_mm)
            return create_training_case(
                model, sampler, case.class_indices, case.fold, is_ultrasound, MAX_SWEEP_MARGIN_MM * is_ultrasound
            )

        noise = [] if network_scans else create_noise_scans([case.scan.coarse for case in held_out[:12]])
        schedule = replace(schedule, empty_scans=[start.create_sampler(scan, model.sampling_mm) for scan in noise])
        detector = train_detector(
            model, parallel_map(prepare_case, held_out), schedule, scale_progress(progress, 0.1, 0.8)
        )
        prior = replace(prior, shape=replace(model, detector=detector))
    return tune_prior(prior, held_out, scale_progress(progress, 0.8, 1), _ENSEMBLE_ERROR)


def _orient_by_network(cases: Sequence[Case], scans: Mapping[int, Scan], progress: ProgressCallback) -> dict[int, Scan]:
    """Return the scans, oriented as they will be in use, if the gland network finds their organs; else none."""

    def score_case(index: int) -> tuple[Scan, float]:
        progress(index / len(cases), "Reading the images")
        detection = ViewDetection.from_scan(scans[index], OutlineSettings(), not scans[index].coarse.is_2d)
        assert detection.prediction
        logits, labels = detection.prediction.logits, detection.scan.orientation.image_to_local(cases[index].labels)
        return detection.scan, compute_dice(logits.array > 0, resample(labels, logits, nearest=True))

    oriented, scores = zip(*parallel_map(score_case, scans), strict=True)
    return dict(zip(scans, oriented, strict=True)) if np.median(scores) > _MIN_NETWORK_DICE else {}

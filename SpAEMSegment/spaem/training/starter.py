"""Builds the starter prior from phantoms: `python -m spaem.training starter`. Train `confidence` next."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from spaem.core.blas import single_threaded_blas
from spaem.core.bounding_box import BoundingBox
from spaem.core.execution import ignore_progress, parallel_map
from spaem.core.image import find_bounding_region
from spaem.model import Prior, PriorSettings
from spaem.model.prior import STARTER_PATH
from spaem.model.settings import DEFAULT_ALPHA, Tuning
from spaem.outline.spatial_prior import get_region_between
from spaem.phantoms.brain import brain_phantom
from spaem.preprocessing.scan import Scan
from spaem.prior.augmentation import MAX_SWEEP_MARGIN_MM, TrainingCase, create_noise_scans
from spaem.prior.cases import Case
from spaem.prior.detector_training import Schedule, create_training_case, train_detector
from spaem.prior.label_prior import build_label_prior
from spaem.prior.phantoms import TrainingPhantom, make_glandless_scan, make_training_phantom
from spaem.prior.tuning import FOLD_COUNT
from spaem.shape.detector import LOCATE
from spaem.shape.fitter import ActiveShapeModelFitter, create_start_boxes
from spaem.shape.model import ShapeModel
from spaem.shape.perceptrons import BiplanePerceptrons, Perceptrons
from spaem.shape.sampler import RaySampler

_NETWORK_WEIGHT = 0.4  # Not tuned on phantoms, which the network fits better than it does patients.
_REFLECTION_INTERVAL = 4  # These are cut at the gland's ends and extended by reflection, so that the ends have no edge.
_TRIMMED_FRACTION, _MAX_TRIM = 0.3, 0.15  # Outlines that omit the tips, and the largest fraction of the length.


def _simulate_outline(phantom: TrainingPhantom, index: int) -> Case:
    """Return the gland as a reader might outline it, for the atlases and the shape model."""
    random = np.random.default_rng([index, 1])
    gland = find_bounding_region(phantom.labels.array)[0]
    tips = (
        random.uniform(0, _MAX_TRIM, 2) * (gland.stop - gland.start) * (random.random() < _TRIMMED_FRACTION)
    ).astype(int)
    return Case("phantom", phantom.labels.cropped(np.s_[gland.start + tips[0] : gland.stop - tips[1], :, :]))


def _create_phantom_case(
    model: ShapeModel, detector: Perceptrons, phantom: TrainingPhantom, index: int
) -> TrainingCase:
    scan, labels, margin_mm = phantom.scan.coarse, phantom.labels, 0.0
    if index % _REFLECTION_INTERVAL == 0:
        labels, margin_mm = _simulate_outline(phantom, index).labels, MAX_SWEEP_MARGIN_MM
        scan = scan.cropped(
            (get_region_between(scan, *labels.to_ras([[0, 0, 0], np.array(labels.shape) - 1]))[0], *np.s_[:, :])
        )
    return create_training_case(
        model, detector.create_sampler(scan, model.sampling_mm), labels, index % FOLD_COUNT, True, margin_mm
    )


def _find_hard_negative(model: ShapeModel, scan: Scan) -> tuple[RaySampler, BoundingBox]:
    """Return the scan's sampler and the box of the structure that the search mistakes for a gland."""
    fitter = ActiveShapeModelFitter.from_scan(model, scan)
    return fitter.sampler, fitter.locate_organ(create_start_boxes(model, scan))[0]


@single_threaded_blas()
def build_starter_prior(
    phantom_count: int = 640, sample_count: int = 5400, rates: tuple[float, ...] = (0.004, 0.003, 0.002)
) -> Prior:
    """Train one round at each of the learning `rates`, so that each learns from the previous one's search errors."""
    phantoms = parallel_map(make_training_phantom, range(phantom_count))
    patients = [(index, phantom) for index, phantom in enumerate(phantoms) if phantom.is_patient]
    outlines = [_simulate_outline(phantom, index) for index, phantom in patients]
    orientations = [phantom.scan.orientation for _, phantom in patients]
    prior = build_label_prior(outlines, orientations, [1], PriorSettings(modality="ultrasound"), None, ignore_progress)[
        0
    ]
    model = prior.shape
    assert model
    detector: Perceptrons = BiplanePerceptrons(())
    cases = [_create_phantom_case(model, detector, phantom, index) for index, phantom in enumerate(phantoms)]
    glandless = parallel_map(make_glandless_scan, range(phantom_count // 3))
    heads = [brain_phantom(seed, [("t1", "t2")[seed % 2]], spacing=1.5)[0][0] for seed in range(phantom_count // 80)]
    negatives = [
        scan.coarse
        for scan in (*glandless[: phantom_count // 16], *(Scan.from_image(head, True, "posterior") for head in heads))
    ]
    negatives += create_noise_scans([phantom.scan.coarse for phantom in phantoms[:12]])
    schedule = Schedule(
        sample_count,
        rates[0],
        detector,
        epochs=3,
        empty_scans=[detector.create_sampler(scan, model.sampling_mm) for scan in negatives],
    )
    for seed, rate in enumerate(rates, start=1):
        detector = train_detector(model, cases, replace(schedule, learning_rate=rate, seed=seed), ignore_progress)
        schedule = replace(schedule, start=detector)
    trained_model = replace(model, detector=detector)
    hard_negatives = parallel_map(lambda scan: _find_hard_negative(trained_model, scan), glandless)
    final_schedule = replace(schedule, learning_rate=0.75 * rates[-1], rounds=[[LOCATE]], hard_negatives=hard_negatives)
    prior = replace(
        prior,
        oriented=True,
        shape=replace(model, detector=train_detector(model, cases, final_schedule, ignore_progress)),
    )
    return replace(prior, tuning=Tuning(DEFAULT_ALPHA, DEFAULT_ALPHA, network_weight=_NETWORK_WEIGHT))


def train_starter_prior(data_directory: Path, step_count: int | None, duration_s: float | None) -> None:
    """Replace the shipped starter prior. It needs no data, and its schedule is fixed."""
    STARTER_PATH.write_bytes(build_starter_prior().to_bytes())

"""Training the boundary detector, and calibrating the range."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from spaem.core.bounding_box import BoundingBox
from spaem.core.execution import ignore_progress
from spaem.core.image import Image
from spaem.measure import compute_dice
from spaem.outline import segment
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.preprocessing.scan import Scan
from spaem.prior import Case, build_prior, starter_prior
from spaem.prior.detector_training import Schedule, create_training_case, train_detector
from spaem.prior.optimizer import compute_gradients, initialize_network
from spaem.prior.tuning import estimate_range_scale
from spaem.shape.detector import UserConstraints
from spaem.shape.fitter import ActiveShapeModelFitter
from spaem.shape.masks import measure_radii
from spaem.shape.network import forward
from spaem.shape.perceptrons import GammaNormalizedPerceptrons
from spaem.shape.rays import get_rays


def create_lobed_disc(seed):
    """Return a frame with a bright, lobed disc, and its labels."""
    random = np.random.default_rng(seed)
    position = np.add.outer(np.arange(80) - 39.5, 1j * (np.arange(80) - 39.5))[None]
    radius = 17 + sum(1.6 * np.cos(n * np.angle(position) + random.uniform(0, 7)) for n in (2, 3, 4))
    labels = Image(np.uint8(np.abs(position) < radius), np.eye(4))
    return labels.with_array(1 + labels.array + random.normal(0, 0.2, position.shape)), labels


def test_training_from_random_weights_learns_the_boundary():
    model = build_prior([Case(str(seed), create_lobed_disc(seed)[1]) for seed in range(8)]).shape

    def create_local_case(seed):
        image, labels = create_lobed_disc(seed)
        scan = Scan.from_image(image, ultrasound=False)
        return scan.coarse, scan.orientation.image_to_local(labels).to_canonical(np.eye(3))

    def measure_error_mm(detector):
        scan, labels = create_local_case(99)
        fitter = ActiveShapeModelFitter(model, detector, detector.create_sampler(scan, model.sampling_mm), is_2d=True)
        box = BoundingBox(np.array([0, 2.0, -2]), np.full(3, 21.0))
        return (
            21 * np.abs(fitter.fit_boundary(box, UserConstraints())[0] - measure_radii(labels, box, fitter.rays)).mean()
        )

    blank = GammaNormalizedPerceptrons(())
    scans = [
        (blank.create_sampler(scan, model.sampling_mm), labels) for scan, labels in map(create_local_case, range(8))
    ]
    cases = [
        create_training_case(model, *pair, index % 2, is_sweep=False, margin_mm=0) for index, pair in enumerate(scans)
    ]
    schedule = Schedule(
        400,
        0.004,
        blank,
        epochs=24,
        empty_scans=[blank.create_sampler(create_local_case(0)[0].with_array(np.ones((1, 80, 80))), 1)],
    )
    untrained = train_detector(
        model, cases, replace(schedule, sample_count=8, learning_rate=0, epochs=1), ignore_progress
    )
    assert measure_error_mm(untrained) > 2
    assert measure_error_mm(train_detector(model, cases, schedule, ignore_progress)) < 1


def test_site_prior_learns_a_systematically_offset_boundary():
    """These readers outline 3 mm outside the capsule, which the starter prior follows."""

    def create_case(seed):
        image, labels = ultrasound_phantom(seed, spacing=1.5, typical=True)
        return Case(str(seed), labels.with_array(ndimage.distance_transform_edt(labels.array == 0, 1.5) <= 3), image)

    unseen, prior = create_case(9), build_prior([create_case(seed) for seed in range(4)])
    untrained = replace(prior, shape=replace(prior.shape, detector=starter_prior().shape.detector))
    before, after = (
        compute_dice(segment(unseen.image, item).labels().array, unseen.labels.array) for item in (untrained, prior)
    )
    assert before < 0.87 < 0.9 < after


@pytest.mark.parametrize(("count", "std"), [(8, 1), (25, 0.6), (25, 2)])
def test_calibrated_range_covers_90_percent_of_new_errors(count, std):
    errors = np.random.default_rng(0).normal(0, std, (2000, count + 1))
    assert np.mean([abs(row[0]) < estimate_range_scale(row[1:]) for row in errors]) == pytest.approx(0.9, abs=0.05)


def test_gradients_equal_finite_differences():
    random, rays = np.random.default_rng(0), get_rays(equator_count=12)
    layers = [layer.astype(float) for layer in initialize_network(5, 3, random)]
    inputs, error = random.normal(size=(2, len(rays), 5)), random.normal(size=(2, len(rays), 3))
    tape = []
    forward(layers, inputs, rays, tape)
    for index, gradient in enumerate(compute_gradients(layers, tape, error, rays)):
        step = 1e-7 * random.normal(size=gradient.shape)
        perturbed = (
            [layer + sign * step if n == index else layer for n, layer in enumerate(layers)] for sign in (1, -1)
        )
        upper_loss, lower_loss = ((forward(item, inputs, rays) * error).sum() for item in perturbed)
        assert (gradient * step).sum() == pytest.approx((upper_loss - lower_loss) / 2, rel=1e-3)

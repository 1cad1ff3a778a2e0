"""The stages after the source of ξ, driven by a synthetic network whose output is known exactly."""

import numpy as np
import pytest
from scipy import ndimage, special, stats

from spaem.core.distance import compute_signed_distance
from spaem.core.image import Image
from spaem.em.local_means import fit_local_means
from spaem.measure import compute_dice
from spaem.outline import OutlineSettings, segment
from spaem.outline.calibration import Feature
from spaem.outline.network_source import NetworkSource
from spaem.prior import Box
from spaem.training.calibration import CalibrationSample, fit_calibration

SETTINGS = OutlineSettings(modality="other")
CLASSES = {1: "Peripheral zone", 2: "Transition zone"}


def create_grid(shape, spacing):
    """Return an empty image centred on the origin, and its voxels' (z, y, x, 3) coordinates."""
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -np.multiply(spacing, np.subtract(shape, 1)) / 2
    grid = Image(np.zeros(shape, np.float32), affine)
    return grid, grid.to_ras(np.moveaxis(np.indices(shape), 0, -1))


def create_scan(radius=20):
    """Return a noisy, shaded axial scan of a ball with a darker core, and its labels."""
    grid, points = create_grid((24, 120, 120), (3, 0.75, 0.75))
    radii = np.linalg.norm(points, axis=-1)
    labels = (radii < radius).astype(np.uint8) + (radii < 12)
    array = np.array([1, 2, 1.4])[labels] * np.exp(points[..., 2] / 60)
    array += np.random.default_rng(0).normal(0, 0.2, array.shape)
    return Image(array, np.array([[0, 0, -1, 0], [0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]) @ grid.affine), labels


def create_source(balls):
    """Return a source whose gland is the union of `balls`, each (local centre, radius), with a core of radius 12."""

    def predict(scan, prompts):
        grid, points = create_grid((24, 72, 72), (3, 1.25, 1.25))
        depth = np.max([radius - np.linalg.norm(points - centre, axis=-1) for centre, radius in balls], axis=0)
        gland, core = special.expit(1.5 * depth), special.expit(1.5 * (12 - np.linalg.norm(points, axis=-1)))
        return [grid.with_array(gland * (1 - core)), grid.with_array(gland * core)]

    return NetworkSource("synthetic", CLASSES, predict)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 1, 1)])
def test_signed_distance_of_a_ball_matches_its_equation_and_volume(spacing):
    grid, points = create_grid((60 // spacing[0], 60, 60), spacing)
    expected = 17.3 - np.linalg.norm(points, axis=-1)
    distance = compute_signed_distance(grid.with_array(np.clip(0.5 + expected, 0, 1)), 1).array
    assert np.abs(distance - expected)[np.abs(expected) < 8].mean() < 0.25 * spacing[0]
    assert np.count_nonzero(distance > 0) == pytest.approx(np.count_nonzero(expected > 0), rel=0.01)


def test_local_means_with_an_unbounded_window_equal_em_with_a_shared_variance():
    random = np.random.default_rng(0)
    prior = random.dirichlet([1, 1], (4, 20, 20)).transpose(3, 0, 1, 2)
    values = random.normal(10 + 3 * (random.random(prior[0].shape) < prior[1]))
    fit = fit_local_means(Image(np.float32(values), np.eye(4)), np.float32(np.log(prior)), values > 0, 1e4)
    posterior = prior
    for _ in fit.mixture.history:
        weights = posterior + 0.01
        means = np.array([np.average(values, weights=each) for each in weights])[:, None, None, None]
        densities = stats.norm.pdf(values, means, np.sqrt((posterior * (values - means) ** 2).sum(axis=0).mean()))
        posterior = prior * densities / (prior * densities).sum(axis=0)
    np.testing.assert_allclose(np.diff(fit.log_likelihood, axis=0), np.diff(np.log(densities), axis=0), atol=0.02)


def test_alpha_one_is_the_network_and_lower_alpha_follows_the_edges():
    image, truth = create_scan(radius=20)
    fit = segment(image, create_source([(0, 21.5)]), SETTINGS)
    assert (fit.classes, fit.flags, fit.details["apex_from"]) == (CLASSES, (), "header")
    assert compute_dice(fit.labels(1).array > 0, create_scan(radius=21.5)[1] > 0) > 0.99
    errors = [np.count_nonzero(fit.labels(alpha).array != truth) for alpha in (1, 0.8, 0.5, 0.2)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < errors[0] / 2
    assert min(compute_dice(fit.labels(0.2).array == value, truth == value) for value in CLASSES) > 0.93


def test_lobe_that_no_ray_from_the_centre_reaches_is_kept():
    lobe = [((18, 0, 8), 6), ((24, 0, 2), 5), ((27, 0, -5), 4)]
    labels = segment(create_scan()[0], create_source([(0, 20), *lobe]), SETTINGS).labels(1)
    line = [labels.array[tuple(np.rint(labels.to_index([x * 7 / 28, 0, x])).astype(int))] for x in (15, 22, 28)]
    assert np.not_equal(line, 0).tolist() == [True, False, True]
    assert ndimage.label(labels.array)[1] == 1


def test_second_component_is_flagged_and_a_box_selects_either():
    image, source = create_scan()[0], create_source([((0, 0, 20), 14), ((0, 0, -20), 13)])
    assert {flag.code: flag.withholds for flag in segment(image, source, SETTINGS).flags} == {"panes": True}
    for side in (-20, 20):
        fit = segment(image, source, SETTINGS, Box([side, 0, 0], 14 * np.eye(3)))
        assert not fit.flags
        assert Box.around(fit.labels()).centre == pytest.approx([side, 0, 0], abs=1.5)


def test_box_in_which_the_network_finds_nothing_gives_an_unsupported_outline():
    fit = segment(create_scan()[0], create_source([(0, 20)]), SETTINGS, Box([32, 32, 0], 10 * np.eye(3)))
    assert {flag.code: flag.withholds for flag in fit.flags} == {"unsupported": True}
    assert Box.around(fit.labels()).centre == pytest.approx([32, 32, 0], abs=1.5)


@pytest.mark.parametrize("radius", [15, 27, 34])
def test_multiclass_outline_passes_through_a_point_at_every_alpha(radius):
    fit = segment(create_scan()[0], create_source([(0, 20)]), SETTINGS).with_points([[radius, 0, 1.5]])
    for alpha in (0, 0.5, 1):
        labels = fit.labels(alpha)
        indices = np.rint(labels.to_index([[radius + offset, 0, 1.5] for offset in (-1, 1)])).astype(int)
        assert labels.array[tuple(indices.T)].tolist() == [1, 0]
        assert ndimage.label(labels.array)[1] == 1


def test_calibration_recovers_a_known_logistic_model_and_error_scale():
    random = np.random.default_rng(0)
    samples = [
        CalibrationSample(
            dict.fromkeys(Feature, 0) | {Feature.CERTAINTY: certainty},
            0.9 if random.random() < special.expit(10 * certainty - 6) else 0.2,
            random.normal(0, 2),
        )
        for certainty in random.random(3000)
    ]
    calibration = fit_calibration(samples)
    assert (calibration.confidence.intercept, calibration.confidence.weights[Feature.CERTAINTY]) == pytest.approx(
        (-6, 10), rel=0.1
    )
    assert calibration.range_scale == pytest.approx(2 * 1.645, rel=0.1)

"""Rays and the Gaussian model of radii."""

import numpy as np
import pytest

from spaem.core.bounding_box import BoundingBox
from spaem.core.image import Image
from spaem.preprocessing.orientation import centre_on_origin
from spaem.prior.augmentation import AugmentedSampler
from spaem.shape.detector import WIDE
from spaem.shape.masks import fit_shape_model, measure_radii
from spaem.shape.model import ShapeModel
from spaem.shape.rays import get_rays
from spaem.shape.sampler import RaySampler

UNIT = BoundingBox(np.zeros(3), np.ones(3))


def compute_ellipsoid_radii(rays, centre, half_widths):
    directions, start = rays.directions / half_widths, -np.asarray(centre) / half_widths
    a, b, c = (directions**2).sum(axis=1), directions @ start, start @ start - 1
    return (np.sqrt(b * b - a * c) - b) / a


def create_ellipsoid_mask(centre, half_widths):
    grid = centre_on_origin(Image(np.zeros((60, 60, 60)), np.eye(4)), np.full(3, 60.0))
    points = grid.to_ras(np.moveaxis(np.indices(grid.shape), 0, -1))
    return grid.with_array((((points - centre) / half_widths) ** 2).sum(axis=-1) < 1)


def test_ellipsoid_volume_and_box_are_recovered_from_its_radii():
    centre, half_widths = np.array([0.1, -0.2, 0.15]), np.array([0.8, 1.0, 1.3])
    radii = compute_ellipsoid_radii(get_rays(), centre, half_widths)
    assert get_rays().compute_volume(radii) == pytest.approx(half_widths.prod(), rel=0.01)
    fitted = get_rays().fit_box(UNIT, radii, np.ones(len(radii)))
    np.testing.assert_allclose([fitted.centre, fitted.half_widths], [centre, half_widths], atol=0.01)
    coarse_rays = get_rays(equator_count=20)
    expected = compute_ellipsoid_radii(coarse_rays, centre, half_widths)
    np.testing.assert_allclose(get_rays().interpolate(radii, coarse_rays.directions), expected, atol=0.01)


def test_radii_of_a_mask_are_those_of_its_ellipsoid():
    centre, half_widths = np.array([2, -3, 1]), np.array([16, 20, 24])
    mask, expected = (
        create_ellipsoid_mask(centre, half_widths),
        compute_ellipsoid_radii(get_rays(), centre / 20, half_widths / 20),
    )
    np.testing.assert_allclose(measure_radii(mask, UNIT.scale_by(20), get_rays()), expected, atol=0.05)
    sampler = AugmentedSampler.from_sampler(RaySampler.from_image(mask.with_array(np.float32(mask.array)), 1), mask, 0)
    np.testing.assert_allclose(sampler.measure_organ_radii(UNIT.scale_by(20)[None], get_rays())[0], expected, atol=0.06)


def test_two_components_have_no_shape_model():
    mask = create_ellipsoid_mask([0, 0, 15], 8)
    assert fit_shape_model([mask], BoundingBox(*np.array([[[0, 0, 15]], [[8, 8, 8]]])))
    assert not fit_shape_model(
        [mask.with_array(mask.array | mask.array[..., ::-1])], BoundingBox(*np.array([[[0, 0, 0]], [[8, 8, 23]]]))
    )


def test_update_is_the_gaussian_posterior_mean():
    random, rays = np.random.default_rng(0), get_rays(is_2d=True)
    shape = ShapeModel.from_radii(random.normal(1, 0.05, (6, len(rays))), BoundingBox.stack([UNIT] * 6), is_2d=True)
    radii, logits = np.float32(random.normal(1, 0.05, len(rays))), np.float32(random.normal(0, 2, (len(rays), 17)))
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    shift = probabilities @ WIDE.offsets
    noise = np.diag((probabilities * (WIDE.offsets - shift[:, None]) ** 2).sum(axis=1) + 1e-3)
    mean, modes = shape.resample_to_rays(rays)
    expected = mean + modes.T @ modes @ np.linalg.solve(modes.T @ modes + noise, radii + shift - mean)
    np.testing.assert_allclose(shape.update_radii(WIDE, rays, radii[None], logits[None])[0], expected, atol=1e-4)

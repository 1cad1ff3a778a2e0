"""Geometry, resampling, filters and settings."""

import itertools

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from spaem.core.errors import InputError
from spaem.core.filters import downsample_image, gaussian_blur
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.outline import OutlineSettings
from spaem.preprocessing.orientation import SIDES, compute_orientation


def make_random_image(seed, oblique=False):
    random = np.random.default_rng(seed)
    rotation = Rotation.random(random_state=seed).as_matrix() if oblique else np.eye(3)[random.permutation(3)]
    affine = np.eye(4)
    affine[:3, :3] = rotation * random.uniform(0.5, 2, 3) * random.choice([-1, 1], 3)
    shape = random.integers(6, 12, 3)
    affine[:3, 3] = random.normal(0, 1, 3) - affine[:3, :3] @ shape / 2
    return Image(random.random(shape, np.float32), affine)


def get_voxel_positions(image):
    return image.to_ras(np.moveaxis(np.indices(image.shape), 0, -1))


@pytest.mark.parametrize(("seed", "oblique"), list(itertools.product(range(4), [False, True])))
def test_resampling_equals_scipy_in_physical_space(seed, oblique):
    source, grid = make_random_image(seed), make_random_image(seed + 50, oblique)
    indices = np.moveaxis(source.to_index(get_voxel_positions(grid)), -1, 0)
    covered = np.all((indices > -0.5) & (np.array(source.shape) - 0.5 > indices.T).T, axis=0)
    for order in (0, 1):
        expected = np.where(covered, ndimage.map_coordinates(source.array, indices, order=order, mode="nearest"), -1)
        np.testing.assert_allclose(resample(source, grid, nearest=not order, outside=-1), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_canonical_view_keeps_every_voxel_position(seed):
    image = make_random_image(seed, oblique=True)
    view = image.to_canonical()
    np.testing.assert_array_equal(resample(view, image, nearest=True), image.array)
    np.testing.assert_array_equal(image.from_canonical(view.array).array, image.array)


@pytest.mark.parametrize("side", SIDES)
def test_local_coordinates_are_rigid_and_point_at_the_probe(side):
    image = make_random_image(1)
    scan = compute_orientation(image, side)
    np.testing.assert_array_equal(resample(scan.image_to_ras(scan.grid), image, nearest=True), image.array)
    np.testing.assert_allclose(scan.to_local[:3, :3] @ scan.to_local[:3, :3].T, np.eye(3), atol=1e-9)
    np.testing.assert_allclose(scan.points_to_local(image.centre), 0, atol=1e-9)
    signed_axis = {"right": 1, "left": -1, "anterior": 2, "posterior": -2, "superior": 3, "inferior": -3}[side]
    np.testing.assert_allclose(scan.axes[:, 1], np.sign(signed_axis) * np.eye(3)[abs(signed_axis) - 1], atol=1e-9)


def test_blur_equals_a_normalised_gaussian_filter():
    array, sigmas = make_random_image(0).array, (1, 2, 0.5)
    total, weight = (
        ndimage.gaussian_filter(values, sigmas, mode="constant") for values in (array, np.ones_like(array))
    )
    np.testing.assert_allclose(gaussian_blur(array, sigmas), total / weight, atol=1e-4)


def test_downsampling_takes_block_means_and_keeps_the_extent():
    image = Image(np.random.default_rng(0).random((4, 6, 9)), np.diag([2, 1, 2 / 3, 1]))
    small = downsample_image(image, 2)
    np.testing.assert_allclose(small.array, image.array.reshape(4, 3, 2, 3, 3).mean(axis=(2, 4)), atol=1e-6)
    np.testing.assert_allclose(small.corners, image.corners, atol=1e-9)


def test_colour_that_is_grey_keeps_its_values():
    grey = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    np.testing.assert_array_equal(Image.from_ijk(np.stack([grey] * 4, axis=-1), np.eye(4)).array, grey)


@pytest.mark.parametrize(
    "values",
    [
        {"alpha": 1.5},
        {"alpha": float("nan")},
        {"preset": "fast"},
        {"features": ()},
        {"features": ("mean",), "likelihood": "rayleigh"},
        {"swap_apex_base": "no"},
    ],
)
def test_invalid_settings_are_rejected(values):
    with pytest.raises(InputError):
        OutlineSettings(**values)


def test_settings_round_trip_through_a_dictionary():
    settings = OutlineSettings(alpha=0.3, features=["range", "mean"], probe="left")
    assert OutlineSettings.from_dict(settings.to_dict()) == settings

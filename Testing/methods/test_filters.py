"""The filters that replace SciPy's, compared with SciPy's."""

import numpy as np
import pytest
from scipy import ndimage, special

from spaem.core import filters, median, resample, sampling
from spaem.core.activation import sigmoid
from spaem.core.image import Image
from spaem.core.morphology import dilate_in_frames, label_connected_components
from spaem.core.resample import interpolate


@pytest.mark.parametrize("size", [(3, 3), (3, 13), (5, 7), (7, 5), (9, 9), (11, 3), (13, 13)])
@pytest.mark.parametrize("shape", [(13, 13), (41, 30), (28, 37)])
def test_the_median_is_exact(size, shape, monkeypatch):
    monkeypatch.setattr(median, "_TILES_PER_CALL", 100)
    array = np.random.default_rng(0).normal(0, 30, shape).round().astype(np.float32)
    expected = ndimage.median_filter(array, size, origin=[-(side // 2) for side in size])
    valid_region = tuple(slice(length - side + 1) for length, side in zip(shape, size, strict=True))
    np.testing.assert_array_equal(median.median_filter(array, size)[valid_region], expected[valid_region])


@pytest.mark.parametrize("slice_axis", [None, 0, 1, 2])
@pytest.mark.parametrize("density", [0, 0.3, 0.6, 1])
@pytest.mark.parametrize("shape", [(9, 20, 17), (1, 30, 30), (12, 12, 1)])
def test_connected_components_match_scipy(shape, density, slice_axis):
    mask, structure = np.random.default_rng(0).random(shape) < density, None
    if slice_axis is not None:
        structure = np.zeros((3, 3, 3), bool)
        np.moveaxis(structure, slice_axis, 0)[1] = True
        np.testing.assert_array_equal(dilate_in_frames(mask, slice_axis), ndimage.binary_dilation(mask, structure))
    expected, (actual, sizes) = ndimage.label(mask, structure)[0], label_connected_components(mask, slice_axis)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(sizes, np.bincount(expected[mask], minlength=1))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("shape", [(5, 6, 7), (1, 6, 7), (6, 7)])
def test_interpolation_matches_scipy(shape, order):
    random = np.random.default_rng(0)
    stack, indices = random.random((2, *shape), np.float32), random.uniform(-2, 9, (len(shape), 30, 4))
    expected = [ndimage.map_coordinates(array, indices, order=order, mode="nearest") for array in stack]
    np.testing.assert_allclose(interpolate(stack, indices, nearest=order == 0), expected, atol=1e-6)


@pytest.mark.parametrize("factors", [(2, 3, 2), (0.5, 2, 2), (1, 0.5, 0.5)])
def test_resampling_by_slabs_matches_scipy_zoom(factors, monkeypatch):
    monkeypatch.setattr(resample, "_MIN_VOXELS_FOR_SLABS", 1)
    monkeypatch.setattr(sampling, "_SLAB_VOXELS", 100)
    array = np.random.default_rng(0).random((8, 12, 10), np.float32)[::-1]
    expected = ndimage.zoom(array, factors, order=1, mode="nearest", grid_mode=True)
    affine = np.diag([*np.divide(1, factors), 1])
    affine[:3, 3] = (affine.diagonal()[:3] - 1) / 2
    np.testing.assert_allclose(resample.resample(Image(array, np.eye(4)), Image(expected, affine)), expected, atol=1e-5)


def test_downsampling_by_slabs_gives_block_means(monkeypatch):
    monkeypatch.setattr(filters, "_SLAB_VOXELS", 400)
    array = np.random.default_rng(0).integers(0, 255, (8, 12, 10), np.uint8)
    actual = filters.downsample_image(Image(array, np.eye(4)), 2).array
    np.testing.assert_allclose(actual, array.reshape(4, 2, 6, 2, 5, 2).mean(axis=(1, 3, 5)), rtol=1e-6)


def test_sigmoid_matches_scipy_and_keeps_float32():
    logits = np.array([-1e30, -20, -1, 0, 0.5, 20, np.inf], np.float32)
    assert sigmoid(logits).dtype == np.float32
    np.testing.assert_allclose(sigmoid(logits), special.expit(logits), atol=1e-7)

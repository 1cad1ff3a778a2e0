"""The urethra's tube and the target volume's margins, against exact geometry."""

import numpy as np
import pytest

from spaem.core.errors import InputError
from spaem.core.image import AXIAL, Image
from spaem.editing.structures import Margins, expand_by_margins, rasterize_tube


def make_grid():
    """Return an axial grid of 60 mm along each axis, and the RAS position of each voxel relative to its centre."""
    grid = Image.from_ijk(np.zeros((60, 120, 120), bool), np.diag([-0.5, -0.5, 1, 1]))
    return grid, grid.to_ras(np.moveaxis(np.indices(grid.shape), 0, -1)) - grid.centre


def make_sphere(radius_mm):
    grid, positions = make_grid()
    return grid.with_array(np.linalg.norm(positions, axis=-1) <= radius_mm)


def get_bounds(mask):
    points = mask.to_ras(np.argwhere(mask.array))
    return np.array([points.min(axis=0), points.max(axis=0)])


def test_each_margin_extends_only_its_own_direction_in_any_voxel_order():
    sphere = make_sphere(15)
    margins = Margins(apex=2, base=5, anterior=4, posterior=0, right=1, left=3)
    permuted = Image(sphere.array.transpose(2, 0, 1), sphere.affine[:, [2, 0, 1, 3]]).cropped(np.s_[::-1, :, ::-1])
    for mask in (sphere, permuted):
        target = expand_by_margins(mask, AXIAL, margins)
        assert target.array[mask.array].all()
        np.testing.assert_allclose(get_bounds(target) - get_bounds(mask), [[-3, 0, -2], [1, 4, 5]], atol=1e-6)


@pytest.mark.parametrize("margin_mm", [0, 3, 5, 10])
def test_uniform_margin_of_a_sphere_is_within_half_a_pixel_of_the_exact_radius(margin_mm):
    target = expand_by_margins(make_sphere(15), AXIAL, Margins(*[margin_mm] * 6))
    radius_mm = np.cbrt(np.count_nonzero(target.array) * target.voxel_mm3 * 3 / (4 * np.pi))
    assert radius_mm == pytest.approx(15 + margin_mm, abs=0.25)


@pytest.mark.parametrize("margin_mm", [-1, 21, float("nan")])
def test_margin_out_of_range_is_rejected(margin_mm):
    with pytest.raises(InputError, match="posterior margin"):
        Margins(posterior=margin_mm)


def test_straight_tube_is_a_cylinder_that_ends_on_the_slices_of_its_points():
    grid, _ = make_grid()
    tube = rasterize_tube(grid, grid.to_ras([[40, 60.3, 60.1], [10, 60.3, 60.1]]), 6)
    assert np.flatnonzero(tube.array.any(axis=(1, 2))).tolist() == list(range(10, 41))
    assert np.count_nonzero(tube.array) * tube.voxel_mm3 == pytest.approx(np.pi * 9 * 31, rel=0.03)


def test_curved_tube_follows_an_arc_whatever_the_order_of_its_points():
    grid, positions = make_grid()
    angles = np.radians([0, 40, -40, 20, -20])
    points = grid.centre + np.column_stack([0 * angles, 30 * np.cos(angles) - 25, 30 * np.sin(angles)])
    tube = rasterize_tube(grid, points, 6)
    distances = np.hypot(positions[..., 0], np.hypot(positions[..., 1] + 25, positions[..., 2]) - 30)
    is_between_ends = (np.abs(positions[..., 2]) < 17) & (positions[..., 1] > -15)
    assert tube.array[is_between_ends & (distances < 2.6)].all()
    assert not tube.array[is_between_ends & (distances > 3.4)].any()
    np.testing.assert_array_equal(rasterize_tube(grid, points[::-1], 6).array, tube.array)


@pytest.mark.parametrize("points", [[], [[1, 2, 3]] * 2, [[500, 0, 0], [500, 0, 30]]])
def test_tube_without_two_distinct_points_in_the_grid_is_empty(points):
    assert not rasterize_tube(make_grid()[0], points, 6).array.any()

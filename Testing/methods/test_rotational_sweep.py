"""Rotational sweeps of solids whose volumes and diameters are known exactly."""

import numpy as np
import pytest

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.core.rotational_sweep import RotationalSweep
from spaem.measure import measure

PIXEL_MM, ROW_COUNT, COLUMN_COUNT = 0.4, 110, 120


def sweep_ellipsoid(angles_degrees, radius_mm, half_widths_mm):
    """Return frames, with the probe under the last row, of an ellipsoid that lies 3 mm from the probe at angle 0."""
    length, height, width = half_widths_mm
    angles, rows, columns = np.ix_(np.radians(angles_degrees), np.arange(ROW_COUNT), np.arange(COLUMN_COUNT))
    radii = radius_mm + (ROW_COUNT - 0.5 - rows) * PIXEL_MM
    offsets = (columns - 59.5) * PIXEL_MM, radii * np.cos(angles) - radius_mm - 3 - height, radii * np.sin(angles)
    inside = (offsets[0] / length) ** 2 + (offsets[1] / height) ** 2 + (offsets[2] / width) ** 2 < 1
    affine = np.diag([-1.0, -PIXEL_MM, -PIXEL_MM, 1])
    return Image(inside.astype(np.uint8), affine), RotationalSweep(
        tuple(angles_degrees), radius_mm, 0, 1, -1, ROW_COUNT - 0.5
    )


@pytest.mark.parametrize("seed", range(4))
def test_volume_and_diameters_match_the_ellipsoid_at_uneven_angles(seed):
    random = np.random.default_rng(seed)
    half_widths = random.uniform([15, 12, 16], [22, 18, 24])
    angles = np.cumsum(random.uniform(1, 4, 64))
    angles = (angles - angles.mean())[:: random.choice([-1, 1])]
    radius_mm = random.uniform(7, 14)
    labels, sweep = sweep_ellipsoid(angles, radius_mm, half_widths)
    total = measure(labels, {1: "Prostate"}, details={"rotation": sweep.to_dict()}).total
    assert total.volume_ml == pytest.approx(4 / 3 * np.pi * half_widths.prod() / 1000, rel=0.015)
    assert (total.length_mm, total.height_mm) == pytest.approx(tuple(2 * half_widths[:2]), abs=2 * PIXEL_MM)
    # The frames resolve the width only to the arc between two of them, at the ellipsoid's side.
    arc_mm = np.radians(np.abs(np.diff(angles)).max()) * np.hypot(radius_mm + 3 + half_widths[1], half_widths[2])
    assert total.width_mm == pytest.approx(2 * half_widths[2], abs=arc_mm)
    assert not total.truncated


def test_frames_in_another_voxel_order_give_the_same_volume():
    labels, sweep = sweep_ellipsoid(np.arange(-60, 61, 3.0), 10, (18, 14, 20))
    transposed = Image(labels.array[:, ::-1].transpose(1, 2, 0), np.diag([PIXEL_MM, PIXEL_MM, 7, 1]))
    other = RotationalSweep(sweep.angles_degrees, 10, frame_axis=2, depth_axis=0, depth_step=1, surface_index=-0.5)
    expected = np.count_nonzero(sweep.reconstruct_labels(labels).array)
    assert np.count_nonzero(other.reconstruct_labels(transposed).array) == pytest.approx(expected, rel=0.002)


def test_points_on_the_frames_map_into_the_reconstructed_solid():
    labels, sweep = sweep_ellipsoid(np.arange(-60, 61, 3.0), 10, (18, 14, 20))
    solid = sweep.reconstruct_labels(labels)
    indices = np.random.default_rng(0).integers(2, np.array(labels.shape) - 2, (2000, 3))
    mapped = np.rint(solid.to_index(sweep.to_reconstructed_points(labels, labels.to_ras(indices)))).astype(int)
    assert np.mean(solid.array[*mapped.T] == labels.array[*indices.T]) > 0.985


def test_a_sweep_that_ends_inside_the_gland_is_truncated():
    labels, sweep = sweep_ellipsoid(np.arange(-60, 16, 3.0), 10, (18, 14, 20))
    report = measure(labels, {1: "Prostate"}, details={"rotation": sweep.to_dict()})
    assert report.total.truncated
    assert [flag.code for flag in report.flags] == ["truncated"]


@pytest.mark.parametrize(("angles", "message"), [((0, 0, 0), "span 0"), ((0, 3, 40), "37 degrees apart")])
def test_unusable_angles_are_refused(angles, message):
    with pytest.raises(InputError, match=message):
        RotationalSweep(angles, 10, 0, 1, -1, 0)

"""Label warps, plane sections, montages and the redaction of burned-in text."""

import itertools
import json
import math

import numpy as np
import pytest

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.editing.edits import drag_labels
from spaem.editing.ends import Ends
from spaem.editing.montage import Montage
from spaem.editing.plane_section import PlaneSection, find_boundary_edges
from spaem.editing.surface_field import compute_smooth_field
from spaem.files.names import infer_contrast_from_name, infer_contrast_from_timing
from spaem.pictures.redaction import redact_burned_in_text


def create_ball(radius, spacing=(2, 0.5, 0.5)):
    shape = np.round(64 / np.array(spacing)).astype(int)
    offsets = np.moveaxis(np.indices(shape), 0, -1) * spacing - 32
    return Image((np.linalg.norm(offsets, axis=-1) < radius).astype(np.uint8), np.diag([*spacing, 1]))


@pytest.mark.parametrize("distance", [-8, -2, 3, 9])
def test_drag_warp_moves_the_boundary_to_its_end_and_leaves_the_far_side(distance):
    before = create_ball(20)
    after = drag_labels(before, [32.6, 32, 52], [32.6, 32, 52 + distance])
    assert np.flatnonzero(after.array[16, 64])[-1] * 0.5 == pytest.approx(52 + distance, abs=0.6)
    np.testing.assert_array_equal(after.array[:, :, :44], before.array[:, :, :44])


def test_end_nearer_the_opposite_end_is_rejected():
    with pytest.raises(InputError, match="nearer the apex"):
        Ends().with_end(create_ball(19), np.eye(3), "base", np.array([20, 0, 0]))


def test_smooth_field_reconstructs_a_ball_from_thick_slices():
    field = compute_smooth_field(create_ball(20.3, (3, 0.5, 0.5)))
    expected_count = round(4 / 3 * np.pi * 20.3**3 / field.voxel_mm3)
    inside = field.array > np.sort(field.array, axis=None)[-expected_count]
    radii = np.linalg.norm(field.to_ras(np.argwhere(np.ones(field.shape))) - 32, axis=1).reshape(field.shape)
    assert (radii[inside].max(), radii[~inside].min()) == pytest.approx((20.3, 20.3), abs=0.5)


@pytest.mark.parametrize("frames", [1, 6])
@pytest.mark.parametrize("background", [0, 70])
def test_a_banner_and_its_clock_are_blacked_out_and_the_echoes_are_not(frames, background):
    random = np.random.default_rng(0)
    screen = np.zeros((frames, 320, 400), np.uint8)
    screen[:, :40] = background
    screen[:, 12:24, 20:250] = np.where(random.random((12, 230)) < 0.4, 255, background)
    screen[:, 12:24, 300:360] = np.where(random.random((frames, 12, 60)) < 0.4, 255, background)
    screen[:, 44:300, 50:350] = random.integers(20, 200, (frames, 256, 300))
    redacted = redact_burned_in_text(Image(screen, np.eye(4))).array
    assert not redacted[:, :36].any()
    np.testing.assert_array_equal(redacted[:, 44:], screen[:, 44:])


def test_contrast_is_inferred_from_names_and_timings():
    names = ("5: Ax T2 FLAIR", "sub-01_T1w", "t1_mprage(sag)", "PD+TSE", "update12")
    assert list(map(infer_contrast_from_name, names)) == ["flair", "t1", "t1", "pd", ""]
    times = ((2300, 3, 900), (500, 12, 0), (5000, 100, 0), (9000, 120, 2500), (3000, 12, 0), (0, 0, 0))
    assert [infer_contrast_from_timing(*item) for item in times] == ["t1", "t1", "t2", "flair", "pd", ""]


@pytest.mark.parametrize("tilt", [0, 0.05, 0.8])
def test_plane_section_returns_the_intersected_voxels(tilt):
    random = np.random.default_rng(0)
    image = Image(random.integers(1, 99, (9, 14, 11)), np.diag([2, -1, 0.7, 1])[[1, 2, 0, 3]])
    for axis, shift in itertools.product(range(3), (0.3, 2.9, 60)):
        normal = np.eye(3)[axis] + tilt * random.normal(size=3)
        point = image.centre + shift * normal
        section = PlaneSection.from_plane(image, normal, point)
        pixels = section.extract_pixels(image.array[section.region])
        coordinates = (
            np.column_stack([*np.indices(pixels.shape).reshape(2, -1), np.ones(pixels.size)]) @ section.to_ras[:3].T
        )
        np.testing.assert_allclose((coordinates - point) @ normal, 0, atol=1e-9)
        nearest = np.rint(image.to_index(coordinates)).astype(int).clip(-1, image.shape) + 1
        np.testing.assert_array_equal(pixels.ravel(), np.pad(image.array, 1)[tuple(nearest.T)])


def test_edges_enclose_a_mask():
    mask = np.random.default_rng(0).random((7, 9)) > 0.5
    start, stop, inwards = find_boundary_edges(mask)
    middles = (start + stop) / 2
    assert -(middles * inwards).sum() / 2 == mask.sum()  # The divergence theorem.
    assert mask[tuple((middles + inwards / 2).astype(int).T)].all()


@pytest.mark.parametrize("seed", range(12))
def test_montage_round_trip_preserves_images_and_distances(seed):
    random, images = np.random.default_rng(seed), []
    for _ in range(2):
        array = np.pad(random.integers(1, 255, (1, *random.integers(9, 40, 2))), ((0, 0), (3, 1), (0, 5)))
        order, affine = random.permutation(3), np.eye(4)
        affine[:3, :3] = np.diag(random.uniform(0.2, 0.7, 3) * random.choice([-1, 1], 3))
        images.append(Image(array.transpose(order), affine))
    montage = Montage.from_list(json.loads(json.dumps(Montage.from_images(images).to_list())))
    frame = montage.join([image.array for image in images])
    for side, (image, restored) in enumerate(zip(images, montage.split(frame.array, is_labelmap=False), strict=True)):
        np.testing.assert_array_equal(restored.array, image.array)
        voxels = random.permutation(np.argwhere(image.array))[:2]
        coordinates = montage.ras_to_indices(side, points := image.to_ras(voxels))
        assert frame.array[tuple(np.rint(coordinates).astype(int).T)].tolist() == image.array[tuple(voxels.T)].tolist()
        assert math.dist(*frame.to_ras(coordinates)) == pytest.approx(math.dist(*points))
        assert [montage.get_side(place) for place in coordinates] == [side] * 2
        np.testing.assert_allclose(montage.indices_to_ras(side, coordinates), points, atol=1e-6)

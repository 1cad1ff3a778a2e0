"""Drags, points, ends and paint as constraints on one smooth surface."""

import json

import numpy as np
import pytest
from scipy import ndimage

from spaem.core.image import Image
from spaem.editing import Corrections, Ends, LabelCorrector
from spaem.editing.ends import find_labelled_slices

SPACING = np.array([2, 0.5, 0.5])
CENTRE = np.array([32.0, 36, 36])
POINTS = np.moveaxis(np.indices((33, 144, 144)), 0, -1) * SPACING - CENTRE


def create_ellipsoid(half_widths=(19, 18, 22), core=0):
    """Return labels 1, with 2 where the normalised radius is under `core`."""
    radii = np.linalg.norm(POINTS / half_widths, axis=-1)
    return Image((radii < 1).astype(np.uint8) + (radii < core), np.diag([*SPACING, 1]))


def get_label(labels, point):
    return labels.array[tuple(np.rint(labels.to_index(point)).astype(int))]


def find_boundary(labels, slice_index, angle):
    """Return the outermost boundary point on a ray from the slice's centre, and the ray's direction."""
    direction = np.array([0, np.cos(angle), np.sin(angle)])
    ray = np.array([slice_index * SPACING[0], *CENTRE[1:]]) + np.arange(0, 35, 0.1)[:, None] * direction
    return ray[np.flatnonzero([get_label(labels, point) for point in ray])[-1]], direction


def measure_boundary_distance(labels, point):
    """Return the distance in millimetres from `point` to the contour of its slice."""
    mask = labels.array[round(point[0] / SPACING[0])] != 0
    return np.linalg.norm(np.argwhere(mask ^ ndimage.binary_erosion(mask)) * SPACING[1:] - point[1:], axis=1).min()


def measure_roughness(labels):
    """Return how far, in millimetres, a 2 mm blur moves the contour of any middle slice. A square corner gives 1.5."""
    distances = []
    for mask in labels.array[11:22] != 0:
        smooth = ndimage.gaussian_filter(mask * 1.0, 2 / SPACING[1]) > 0.5
        depth = ndimage.distance_transform_edt(smooth) + ndimage.distance_transform_edt(~smooth)
        distances.append(depth[smooth != mask].max(initial=0) * SPACING[1])
    return max(distances)


def test_roughness_detects_a_square_notch():
    labels = create_ellipsoid()
    assert measure_roughness(labels) <= 0.75
    labels.array[16, 64:80, 110:] = 0
    assert measure_roughness(labels) > 1.2


@pytest.mark.parametrize("seed", range(5))
def test_random_sequence_gives_a_smooth_outline_that_honours_each_correction(seed):
    random = np.random.default_rng(seed)
    corrector, corrections = LabelCorrector(create_ellipsoid()), Corrections()
    labels, points, targets, painted = corrector.apply(corrections), [], [], []
    angles = iter(random.permutation(7) * 2 * np.pi / 7)
    for action in random.permutation(
        ["drag", "drag", "drag", "point", "point", "paint", "end", "end", "alpha", "alpha"]
    ):
        if action == "alpha":
            corrector = LabelCorrector(create_ellipsoid(np.add((19, 18, 22), random.uniform(-2.5, 2.5, 3))))
        elif action == "end":
            first, last = (7 + random.integers(-3, 3), 25 + random.integers(-2, 4))
            corrections = corrections.with_ends(Ends(0, int(first), int(last)))
        else:
            start, direction = find_boundary(labels, random.integers(13, 20), next(angles))
            end = start + direction * random.uniform(1, 4) * random.choice([-1, 1])
            if action == "drag":
                corrections = corrections.with_drag(labels, start, end)
            elif action == "point":
                points.append(end)
                corrections = corrections.with_points(labels, points)
            else:
                brush = np.linalg.norm(POINTS + CENTRE - (start - 9 * direction), axis=-1) < 11
                brush[:10] = brush[23:] = False
                corrections = corrections.with_paint(labels, labels.with_array(labels.array | brush))
                painted.append(start + direction)
            targets += [] if action == "paint" else [end]
        labels = corrector.apply(corrections)
        assert measure_roughness(labels) < 1.2, action
        assert ndimage.label(labels.array)[1] == ndimage.label(labels.array == 0)[1] == 1, action
        assert max((measure_boundary_distance(labels, target) for target in targets), default=0) < 1, action
        assert all(get_label(labels, point) for point in painted), action
        if corrections.ends.is_set:
            assert find_labelled_slices(labels, 0)[[0, -1]].tolist() == [corrections.ends.first, corrections.ends.last]
    assert Corrections.from_dict(json.loads(json.dumps(corrections.to_dict()))) == corrections
    for region in (np.s_[16:17, :, :], np.s_[:, 60:61, :], np.s_[3:20, 20:90, 100:101]):
        np.testing.assert_array_equal(corrector.apply(corrections, region).array, labels.array[region])


@pytest.mark.parametrize("distance", [-8, -2, 3, 11])
def test_drag_moves_the_boundary_to_its_end_and_leaves_the_far_side(distance):
    base = create_ellipsoid(core=0.4)
    start, direction = find_boundary(base, 16, np.pi / 2)
    end = start + distance * direction
    labels = LabelCorrector(base).apply(Corrections().with_drag(base, start, end))
    assert (get_label(labels, end - direction), get_label(labels, end + direction)) == (1, 0)
    np.testing.assert_array_equal(labels.array[..., :50], base.array[..., :50])


def test_newer_drag_supersedes_an_older_drag_and_point():
    corrector = LabelCorrector(base := create_ellipsoid())
    start, direction = find_boundary(base, 16, 0)
    corrections = Corrections().with_points(base, [start + 3 * direction])
    for offset in (-3, 5):
        labels = corrector.apply(corrections)
        corrections = corrections.with_drag(labels, find_boundary(labels, 16, 0)[0], start + offset * direction)
        corrections = corrections.with_points(labels, [start + 3 * direction])
        assert find_boundary(corrector.apply(corrections), 16, 0)[0] == pytest.approx(
            start + offset * direction, abs=0.8
        )


def test_drag_of_an_inner_boundary_leaves_the_outer_one():
    base = create_ellipsoid(core=0.4)
    start = CENTRE + np.array([0, 0, 8.8])
    labels = LabelCorrector(base).apply(Corrections().with_drag(base, start, start + np.array([0, 0, 2])))
    assert get_label(labels, start + np.array([0, 0, 1.2])) == 2
    np.testing.assert_array_equal(labels.array != 0, base.array != 0)


@pytest.mark.parametrize(("first", "last"), [(4, 28), (10, 20), (4, 20), (None, 32)])
def test_ends_are_the_first_and_last_labelled_slices(first, last):
    base = create_ellipsoid()
    labels = LabelCorrector(base).apply(Corrections(ends=Ends(0, first, last)))
    assert find_labelled_slices(labels, 0).tolist() == list(range(first or 7, last + 1))
    np.testing.assert_array_equal(labels.array[14:18], base.array[14:18])


def test_extending_an_end_by_one_slice_changes_only_the_last_three():
    base = create_ellipsoid()
    labels = LabelCorrector(base).apply(Corrections(ends=Ends(0, None, 26)))
    assert set(np.flatnonzero((labels.array != base.array).any(axis=(1, 2)))) <= {24, 25, 26}
    assert labels.array[26].any()


def test_painted_voxels_are_exact_under_any_base_and_alone_without_a_surface():
    base = create_ellipsoid()
    painted = base.with_array(base.array.copy())
    painted.array[10:22, 70:76, 70:76] = 0
    painted.array[16, 68:76, 112:122] = 1
    changed, corrections = painted.array != base.array, Corrections().with_paint(base, painted)
    assert np.count_nonzero(LabelCorrector(base).apply(corrections).array != painted.array) < 0.002 * base.array.sum()
    smaller = create_ellipsoid((17, 16, 19))
    labels = LabelCorrector(smaller).apply(corrections).array
    np.testing.assert_array_equal(labels[changed], painted.array[changed])
    assert ndimage.label(labels)[1] == 1
    expected = np.where(changed, painted.array, smaller.array)
    exact = Corrections().with_paint(base, painted, has_surface=False)
    np.testing.assert_array_equal(LabelCorrector(smaller, has_surface=False).apply(exact).array, expected)


def test_corrections_work_on_a_still_with_two_glands():
    plane = create_ellipsoid().array[16]
    base = Image(np.hstack([plane, plane])[None], np.diag([1, 0.5, 0.5, 1]))
    labels = LabelCorrector(base).apply(Corrections().with_drag(base, [0, 54, 36], [0, 58, 36]))
    assert (get_label(labels, [0, 57, 36]), get_label(labels, [0, 59, 36])) == (1, 0)
    np.testing.assert_array_equal(labels.array[..., 170:], base.array[..., 170:])

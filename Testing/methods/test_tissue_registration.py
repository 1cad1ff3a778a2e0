"""Rigid registration of the channels of a tissue fit."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from spaem.measure import compute_dice
from spaem.phantoms.brain import brain_phantom
from spaem.tissue import TissueSettings, segment_tissue


@pytest.fixture(scope="module")
def head():
    return brain_phantom(1, ("t1", "t2", "pd"), spacing=2)


@pytest.fixture(scope="module")
def aligned_fit(head):
    return segment_tissue(head[0][:2], mask=head[1])


def make_rigid_matrix(seed):
    """15 mm and 10° about the origin, in random directions."""
    shift, axis = (part / np.linalg.norm(part) for part in np.random.default_rng(seed).normal(size=(2, 3)))
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([Rotation.from_rotvec(np.radians(10) * axis).as_matrix(), 15 * shift])
    return matrix


def transform_image(image, matrix):
    return replace(image, affine=matrix @ image.affine)


def test_aligned_channel_is_not_resampled(head, aligned_fit):
    assert aligned_fit.details["channels"][1]["moved_mm"] < 0.3
    np.testing.assert_allclose(
        aligned_fit.corrected()[1].array * aligned_fit.bias()[1].array, head[0][1].array, atol=15
    )


@pytest.mark.parametrize(("seed", "channel"), [(0, 1), (1, 1), (2, 2)])
def test_moved_channel_is_registered_and_its_motion_reported(head, aligned_fit, seed, channel):
    channels, truth = head
    matrix = make_rigid_matrix(seed)
    result = segment_tissue([channels[0], transform_image(channels[channel], matrix)], mask=truth)
    centre, parameters = truth.to_ras(np.argwhere(truth.array).mean(axis=0)), result.details["channels"][1]
    assert parameters["moved_mm"] == pytest.approx(np.linalg.norm(matrix[:3] @ [*centre, 1] - centre), abs=0.4)
    assert (parameters["turned_degrees"], result.flags) == (pytest.approx(10, abs=0.3), ())
    restored = (result.corrected()[1].array * result.bias()[1].array)[truth.array > 0]
    assert np.corrcoef(restored, channels[channel].array[truth.array > 0])[0, 1] > 0.98


def test_lesion_mask_is_transformed_with_its_channel(head):
    (t1, t2, _), truth = head
    lesions = np.zeros(truth.shape, bool)
    lesions[56:61, 44:54, 28:33] = True
    result = segment_tissue(
        [t1, transform_image(t2, make_rigid_matrix(0))],
        mask=truth,
        lesions=transform_image(t2.with_array(lesions), make_rigid_matrix(0)),
    )
    assert (result.fractions()[3].array[lesions] == 1).mean() > 0.98
    assert (result.posteriors()[2].array[lesions] == 0).mean() > 0.9


def test_labels_are_on_the_first_channel_when_it_is_not_the_reference(head, aligned_fit):
    (t1, t2, _), _ = head
    first = transform_image(t2, make_rigid_matrix(3))
    labels = segment_tissue([first, t1], TissueSettings(contrast=("t2", "t1"))).labels()
    assert labels.same_grid(first)
    assert compute_dice(labels.array == 3, aligned_fit.labels().array == 3) > 0.95


def test_unregistrable_channel_is_excluded_and_flagged(head):
    (t1, t2, _), truth = head
    other = t2.with_array(t2.array[::-1, ::-1])
    result = segment_tissue([t1, other], mask=truth)
    assert [(flag.code, flag.message[:9]) for flag in result.flags] == [("registration", "Channel 2")]
    np.testing.assert_array_equal(result.labels().array, segment_tissue([t1], mask=truth).labels().array)

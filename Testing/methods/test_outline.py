"""The prostate pipeline, from a scan to labels."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from spaem.core.bounding_box import BoundingBox
from spaem.core.errors import InputError
from spaem.core.image import Image, SpacingSource
from spaem.core.resample import resample
from spaem.measure import compute_dice, measure
from spaem.outline import OutlineSettings, segment
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.preprocessing.scan import Scan
from spaem.prior import Box, Case, Prior, PriorSettings, build_prior, starter_prior
from spaem.shape.fitter import ActiveShapeModelFitter
from spaem.validation import ValidationSettings, validate
from spaem.validation.simulation import simulate_corrections

SPACING = (0.7, 0.7, 1.5)


@pytest.fixture(scope="module")
def phantom():
    return ultrasound_phantom(11, spacing=SPACING, typical=True)


@pytest.fixture(scope="module")
def fit(phantom):
    return segment(phantom[0])


@pytest.fixture(scope="module")
def atlas():
    return build_prior([Case("", ultrasound_phantom(seed, spacing=2, typical=True)[1]) for seed in range(6)])


def get_flag_codes(fit):
    return {flag.code: flag.withholds for flag in fit.flags}


def create_two_class_case(seed, shape=(16, 30, 30), noise=0.15):
    """Return a non-ultrasound image and its labels: two bright halves of a ball, labelled 3 and 300."""
    random = np.random.default_rng(seed)
    offsets = np.indices(shape).T - (np.array(shape) - 1) / 2 - random.normal(0, 1, 3) * (np.array(shape) > 1)
    ball = random.uniform(8, 11) > np.linalg.norm(offsets * [2, 1, 1], axis=-1).T
    labels = Image(ball * np.where(offsets[..., 2].T < 0, 3, 300), np.diag([2.0, 1, 1, 1]))
    return labels.with_array(ball + (labels.array == 300) + random.normal(0, noise, shape)), labels


def test_starter_prior_segments_unseen_phantom(phantom, fit):
    assert compute_dice(fit.labels().array, phantom[1].array) > 0.9
    assert (fit.classes, fit.flags, fit.details["stopped"]) == ({1: "Prostate"}, (), "converged")


def test_outline_is_one_solid_component_at_every_alpha_and_equals_the_prior_at_alpha_one(phantom, fit):
    masks = [fit.labels(alpha).array for alpha in np.linspace(0, 1, 11)]
    for mask in masks:
        assert ndimage.label(mask)[1] == ndimage.label(mask == 0)[1] == 1
    steps = [np.count_nonzero(a != b) for a, b in itertools.pairwise(masks)]
    assert 0 < max(steps) < 0.02 * masks[-1].sum()
    assert compute_dice(masks[0], masks[-1]) < 0.99
    assert compute_dice(masks[-1], resample(fit.placed_prior(), phantom[0]) > 0.5) > 0.985
    assert compute_dice(fit.labels().array, resample(fit.posterior(), phantom[0]) > 0.5) > 0.999


def test_apex_alpha_changes_only_the_apical_half_unless_ends_are_swapped(phantom, fit):
    slices = np.flatnonzero(fit.labels().array.any(axis=(1, 2)))
    swapped = segment(phantom[0], settings=OutlineSettings(swap_apex_base=True))
    for item, side in ((fit, -1), (swapped, 1)):
        changed = np.flatnonzero((item.labels(0, apex=1).array != item.labels(0).array).any(axis=(1, 2)))
        assert len(changed)
        assert (side * (changed - slices.mean()) > -3).all()


@pytest.mark.parametrize("seed", range(3))
def test_labels_are_invariant_to_voxel_order_intensity_scale_and_thread_count(phantom, fit, seed, monkeypatch):
    random = np.random.default_rng(seed)
    reordered = phantom[0].to_canonical(np.eye(3)[random.permutation(3)] * random.choice([-1, 1], 3))
    monkeypatch.setenv("SPAEM_THREADS", str(seed + 1))
    reordered_labels = segment(reordered.with_array(np.ascontiguousarray(reordered.array))).labels()
    np.testing.assert_array_equal(resample(reordered_labels, phantom[0], nearest=True), fit.labels().array)
    scaled = segment(
        reordered.with_array(reordered.array * 10.0 ** random.integers(-4, 4) - random.uniform(0, 50))
    ).labels()
    assert compute_dice(scaled.array, reordered_labels.array) > 0.995


def test_vertically_flipped_header_gives_the_same_outline(phantom, fit):
    flipped = segment(phantom[0].with_array(phantom[0].array[:, ::-1]))
    assert flipped.details["probe"] == "anterior"
    assert compute_dice(flipped.labels().array[:, ::-1], fit.labels().array) > 0.995


@pytest.mark.parametrize("padding", [np.nan, -1000])
def test_labels_are_invariant_to_padding_outside_the_fan(phantom, fit, padding):
    padded = phantom[0].with_array(np.where(phantom[0].array > 0, phantom[0].array, np.float32(padding)))
    assert compute_dice(segment(padded).labels().array, fit.labels().array) > 0.98


def test_the_surface_passes_through_points_at_every_alpha_and_moves_only_nearby(phantom, fit):
    before = fit.labels()
    centre = before.to_ras(np.argwhere(before.array).mean(axis=0))
    point = centre + np.array([Box.around(before).half_edges[0, 2] * 1.15, 0, 0])
    corrected = fit.with_points([point])
    for alpha in (0, 0.5, 1):
        labels = corrected.labels(alpha)
        outwards = (point - centre) / np.linalg.norm(point - centre)
        inner, outer = (tuple(np.rint(labels.to_index(point + step * outwards)).astype(int)) for step in (-1, 1))
        assert (labels.array[inner], labels.array[outer]) == (1, 0)
    opposite_side = np.s_[..., : int(before.to_index(centre)[2])]
    assert compute_dice(corrected.labels().array[opposite_side], before.array[opposite_side]) > 0.98
    with pytest.raises(InputError, match="far from the outline"):
        fit.with_points([centre + 500])


def test_points_at_the_largest_errors_raise_dice(phantom):
    image, truth = phantom
    fit = segment(image, settings=OutlineSettings(alpha=1), box=Box.around(truth))
    before, after = (
        compute_dice(item.labels().array, truth.array) for item in (fit, simulate_corrections(fit, truth.array, 4))
    )
    assert after > before + 0.01


@pytest.mark.parametrize("variant", ["no gland", "head", "noise"])
def test_volume_is_withheld_without_a_gland(phantom, variant):
    image = {
        "no gland": lambda: ultrasound_phantom(11, spacing=SPACING, typical=True, gland=False)[0],
        "head": lambda: brain_phantom(0, spacing=2)[0][0],
        "noise": lambda: phantom[0].with_array(np.random.default_rng(0).rayleigh(1, phantom[0].shape)),
    }[variant]()
    fit = segment(image)
    assert get_flag_codes(fit)["wrong-modality" if variant == "head" else "unsupported"]
    assert measure(fit.labels(), fit.classes, fit.flags).total.volume_ml is None


def test_sweep_ending_inside_the_gland_is_flagged_truncated(phantom):
    image, truth = phantom
    stop = int(np.quantile(np.nonzero(truth.array)[0], 0.7))
    fit = segment(image.cropped(np.s_[:stop, :, :]))
    assert "truncated" in get_flag_codes(fit)
    assert compute_dice(fit.labels().array, truth.array[:stop]) > 0.85


def test_lost_calibration_gives_an_outline_but_no_volume():
    image, truth = ultrasound_phantom(11, spacing=(0.25, 0.25, 2), typical=True)
    uncalibrated = image.with_spacing([1, 1, 1]).with_spacing_source(SpacingSource.HEADER)
    fit = segment(uncalibrated)
    assert get_flag_codes(fit)["uncalibrated"]
    assert compute_dice(fit.labels().array, truth.array) > 0.8
    assert "uncalibrated" not in get_flag_codes(segment(uncalibrated.with_spacing([0.25, 0.25, 2])))


def test_one_frame_gives_an_area(phantom):
    middle = int(np.nonzero(phantom[1].array)[0].mean())
    image, truth = (item.cropped(np.s_[middle : middle + 1, :, :]) for item in phantom)
    for box in (None, Box.around(truth)):
        fit = segment(image, box=box)
        total = measure(fit.labels(), fit.classes, fit.flags).total
        assert compute_dice(fit.labels().array, truth.array) > 0.88
        assert total.volume_ml is None
        assert total.area_mm2 == pytest.approx(truth.array.sum() * 0.49, rel=0.15)


def test_labels_only_prior_scores_higher_than_its_atlas(phantom, atlas):
    image, truth = phantom
    for box in (None, Box.around(truth)):
        atlas_dice = compute_dice(atlas.resample_atlas(image, box)[1] > 0.5, truth.array)
        assert compute_dice(segment(image, atlas, box=box).labels().array, truth.array) > atlas_dice


def test_the_paper_preset_has_its_alpha_and_is_the_atlas_at_one(phantom, atlas):
    image = phantom[0]
    paper = segment(image, atlas, OutlineSettings(preset="paper"))
    assert (paper.alpha, len(paper.details["features"]), get_flag_codes(paper)) == (7 / 8, 7, {"voxelwise": False})
    assert compute_dice(paper.labels(1).array, atlas.resample_atlas(image).argmax(axis=0)) > 0.999
    assert not paper.labels(0).array[~paper.get_fan_mask().array].any()
    with pytest.raises(InputError, match="shape model"):
        paper.with_points([image.centre])


@pytest.mark.parametrize("shape", [(16, 30, 30), (1, 30, 30)])
def test_several_classes_keep_their_values_in_any_modality(shape):
    prior = build_prior(
        [Case("", create_two_class_case(seed, shape)[1]) for seed in range(8)], PriorSettings(smoothing=2)
    )
    image, truth = create_two_class_case(20, shape)
    fit = segment(image, prior)
    assert (fit.alpha, fit.details["modality"], fit.details["features"]) == (0.5, "other", ["intensity"])
    for value in (3, 300):
        assert compute_dice(fit.labels().array == value, truth.array == value) > 0.9


def test_markov_prior_reduces_isolated_errors():
    prior = build_prior([Case("", create_two_class_case(seed)[1]) for seed in range(8)], PriorSettings(smoothing=3))
    image, truth = create_two_class_case(20, noise=0.6)
    plain, smoothed = (segment(image, prior, OutlineSettings(markov=weight)).labels(0.3).array for weight in (0, 1))
    assert np.count_nonzero(smoothed != truth.array) < 0.7 * np.count_nonzero(plain != truth.array)


def test_invalid_input_raises_with_its_cause(phantom, atlas):
    image = phantom[0]
    distant_prior = Prior.from_volume(
        Image(np.float32(phantom[1].array), image.affine + np.outer([900, 0, 0, 0], [0, 0, 0, 1]))
    )
    for call, cause in [
        (lambda: segment(image.with_array(image.array * 0)), "blank"),
        (lambda: segment(image, distant_prior), "does not overlap"),
        (lambda: segment(image, distant_prior, OutlineSettings(preset="paper")), "does not overlap"),
        (lambda: segment(image, box=Box.from_corners([500, 0, 0], [540, 30, 30])), "outside"),
        (lambda: segment(image, box=Box.from_corners(image.centre, image.centre + np.array([30, 30, 0]))), "thinner"),
        (
            lambda: segment(
                create_two_class_case(0)[0], build_prior([Case("", create_two_class_case(0, (1, 30, 30))[1])])
            ),
            "single frames",
        ),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_validation_scores_each_case_with_a_prior_of_the_others():
    cases = [Case(f"case{seed}", *create_two_class_case(seed)[::-1]) for seed in range(4)]
    result = validate(cases, validation=ValidationSettings(folds=0, labels_only=True))
    assert result.methods == ("spaem", "atlas", "paper", "em")
    for index, case in enumerate(cases):
        held_out_prior = build_prior([replace(item, image=None) for item in cases if item is not case])
        labels = segment(case.image, held_out_prior).labels().array
        expected = np.mean([compute_dice(labels == value, case.labels.array == value) for value in (3, 300)])
        assert result.scores["spaem"][index].dice == pytest.approx(expected)
    assert result.summary()["spaem"]["dice"] > result.summary()["atlas"]["dice"]
    assert "leave-one-out" in result.to_text()


@pytest.mark.parametrize("variant", ["black ends", "title frame", "banner", "window"])
def test_labels_are_invariant_to_recorder_padding(phantom, variant):
    stop = int(np.quantile(np.nonzero(phantom[1].array)[0], 0.9))
    image = phantom[0].cropped(np.s_[:stop, :, :])
    widths, value = {
        "black ends": ([(3, 12), (0, 0), (0, 0)], 0),
        "title frame": ([(1, 0), (0, 0), (0, 0)], 255),
        "banner": ([(0, 0), (25, 0), (0, 0)], 80),
        "window": ([(0, 0), (9, 9), (9, 9)], 255),
    }[variant]
    affine = image.affine.copy()
    affine[:3, 3] = image.to_ras([-before for before, _ in widths])
    clean, padded = segment(image), segment(Image(np.pad(image.array, widths, constant_values=value), affine))
    assert get_flag_codes(padded) == get_flag_codes(clean)
    assert compute_dice(padded.labels().array, np.pad(clean.labels().array, widths)) > 0.995


def test_dropped_frames_are_interpolated_and_flagged(phantom, fit):
    middle = int(np.nonzero(phantom[1].array)[0].mean())
    array = phantom[0].array.copy()
    array[middle : middle + 6] = 0
    interpolated_fit = segment(phantom[0].with_array(array))
    assert get_flag_codes(interpolated_fit) == {"dropped-frames": False}
    assert compute_dice(interpolated_fit.labels().array, fit.labels().array) > 0.97


@pytest.mark.parametrize("preset", ["default", "paper", "em"])
def test_uniform_prior_selects_the_brighter_class_and_is_flagged(preset):
    truth = Image(np.indices((4, 30, 30))[2] >= 17, np.eye(4))
    image = truth.with_array(np.random.default_rng(0).normal(truth.array, 0.15))
    fit = segment(image, Prior.from_volume(truth.with_array(np.full(truth.shape, 0.5))), OutlineSettings(preset=preset))
    assert get_flag_codes(fit) == {"uniform": False}
    assert compute_dice(fit.labels().array, truth.array) > 0.99


def test_a_stray_voxel_in_the_training_masks_does_not_change_the_shape(atlas):
    masks = [ultrasound_phantom(seed, spacing=2, typical=True)[1] for seed in range(6)]
    for mask in masks:
        mask.array[0, 0, 0] = 1
    noisy_prior = build_prior([Case("", mask) for mask in masks])
    np.testing.assert_allclose(noisy_prior.shape.mean_box.corners, atlas.shape.mean_box.corners, atol=1e-6)
    np.testing.assert_allclose(noisy_prior.shape.mean, atlas.shape.mean, atol=0.03)


def test_point_simulation_stops_when_the_outline_is_far_from_the_truth(phantom):
    image, truth = phantom
    corner = image.to_ras([3, 10, 10])
    misplaced_fit = segment(image, box=Box.from_corners(corner - 4, corner + 4))
    assert simulate_corrections(misplaced_fit, truth.array, 2) is misplaced_fit


def test_oversized_box_only_initializes_the_search(phantom):
    image, truth = phantom
    tight = Box.around(truth)
    assert not segment(image, box=tight).flags
    loose = segment(image, box=Box(tight.centre, 1.7 * tight.half_edges))
    assert get_flag_codes(loose) == {"loose-box": False}
    assert loose.labels().array.mean() == pytest.approx(truth.array.mean(), rel=0.08)


def test_labels_alone_give_no_volume_in_another_field_of_view_without_a_box():
    prior = build_prior([Case("", create_two_class_case(seed)[1]) for seed in range(4)])
    image, truth = create_two_class_case(20, (40, 70, 70))
    assert get_flag_codes(segment(image, prior)) == {"unsupported": True}
    assert (
        get_flag_codes(segment(image, prior, box=Box.around(truth)))
        == get_flag_codes(segment(create_two_class_case(20)[0], prior))
        == {}
    )


def test_a_box_of_a_third_of_the_depth_gives_no_volume(phantom):
    box = Box.around(phantom[1])
    assert get_flag_codes(segment(phantom[0], box=Box(box.centre, box.half_edges * [1 / 3, 1, 1])))["unsupported"]


def test_only_six_distinct_points_release_an_unsupported_volume(phantom):
    noise = phantom[0].with_array(np.random.default_rng(0).rayleigh(1, phantom[0].shape))
    fit = segment(noise, box=Box(noise.centre, 18 * np.eye(3)))
    surrounding_points = noise.centre + 18 * np.concatenate([np.eye(3), -np.eye(3)])
    assert [
        get_flag_codes(fit.with_points(points))["unsupported"]
        for points in (surrounding_points[[0] * 6], surrounding_points)
    ] == [True, False]


def test_validation_refuses_a_scan_that_is_listed_twice():
    cases = [Case(name, *create_two_class_case(seed)[::-1]) for name, seed in (("a", 0), ("b", 1), ("c", 0))]
    with pytest.raises(InputError, match="c: a copy of a"):
        validate(cases)


def test_multiclass_gland_is_divided_according_to_the_atlas(phantom):
    def split_into_zones(labels):
        is_posterior = np.arange(labels.shape[1])[:, None] > np.nonzero(labels.array)[1].mean()
        return labels.with_array(labels.array * (1 + is_posterior).astype(np.uint8))

    prior = build_prior(
        [Case("", split_into_zones(ultrasound_phantom(seed, spacing=2, typical=True)[1])) for seed in range(4)]
    )
    labels, truth = segment(phantom[0], prior).labels().array, split_into_zones(phantom[1]).array
    assert min(compute_dice(labels == value, truth == value) for value in (1, 2)) > 0.88


def test_the_search_moves_a_misplaced_box_onto_the_gland(phantom):
    scan, model = Scan.from_image(phantom[0]), starter_prior().shape
    expected = Box.around(phantom[1]).to_local_box(scan.orientation)
    located = ActiveShapeModelFitter.from_scan(model, scan).locate_organ(
        BoundingBox(expected.to_millimetres(0.4), 0.75 * expected.half_widths)[None]
    )[0]
    assert np.abs(expected.to_normalized(located.centre)).max() < 0.15
    np.testing.assert_allclose(located.half_widths, expected.half_widths, rtol=0.15)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_labels_in_region_equal_the_cropped_labels(phantom, atlas, preset):
    image = Image(phantom[0].array.transpose(1, 2, 0), phantom[0].affine[:, [1, 2, 0, 3]]).cropped(np.s_[:, ::-1, ::-1])
    fit, random = segment(image, atlas, OutlineSettings(preset=preset)), np.random.default_rng(0)
    full_labels, nonempty_count = fit.labels(0.9, 0.1, 0.6), 0
    for _ in range(30):
        region = tuple(slice(*np.sort(random.choice(size + 1, 2, replace=False))) for size in full_labels.shape)
        region_labels = fit.labels_in(region, 0.9, 0.1, 0.6)
        assert region_labels.same_grid(full_labels.cropped(region))
        np.testing.assert_array_equal(region_labels.array, full_labels.array[region])
        nonempty_count += region_labels.array.any()
    assert 5 < nonempty_count < 30

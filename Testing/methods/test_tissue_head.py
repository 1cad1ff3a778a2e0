"""The default fit on whole heads: the mask, the anatomical prior, structures, fractions, lesions and flags."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from spaem.core.errors import InputError
from spaem.core.filters import downsample_image
from spaem.core.image import Image
from spaem.measure import compute_dice, measure
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.tissue import TissueSettings, segment_tissue


@pytest.fixture(scope="module")
def head():
    (image,), truth = brain_phantom(5, spacing=2)
    return image, truth


@pytest.fixture(scope="module")
def fit(head):
    return segment_tissue(head[:1])


def measure_fit(fit):
    return measure(fit.labels(), fit.classes, fit.flags, tissue=True, details=fit.details)


def get_volumes(fit):
    return [part.volume_ml for part in measure_fit(fit).structures]


def get_flag_codes(fit):
    return [flag.code for flag in fit.flags]


def fill_region(image, region, value=0):
    array = image.array.copy()
    array[region] = value
    return image.with_array(array)


def make_sphere(image, centre, radius):
    """`centre` is in RAS."""
    return np.linalg.norm(image.to_ras(np.moveaxis(np.indices(image.shape), 0, -1)) - centre, axis=-1) < radius


@pytest.mark.parametrize(
    ("contrast", "options"),
    [
        ("t1", {"spacing": 1.2}),
        ("t1", {"spacing": (4, 1, 1), "bias": 0.7}),
        ("t2", {"spacing": 2}),
        ("flair", {"spacing": 2}),
    ],
    ids=str,
)
def test_healthy_head_of_any_contrast_is_extracted_without_flags(contrast, options):
    channels, truth = brain_phantom(6, (contrast,), **options)
    result = segment_tissue(channels, TissueSettings(contrast=(contrast,)))
    assert (result.details["mask"], result.details["prior"], result.flags) == ("extracted", "anatomy", ())
    assert compute_dice(result.mask.array, truth.array) > 0.94
    assert min(compute_dice(result.labels().array == value, truth.array == value) for value in (2, 3)) > 0.75


def test_default_alpha_rises_with_voxel_size_and_preview_equals_refit(head, fit):
    assert fit.alpha > 2 * segment_tissue(brain_phantom(5, spacing=1.2)[0]).alpha
    for alpha in (0, 0.3, 1):
        preview = fit.labels(alpha=alpha).array
        assert (preview != fit.labels().array).any()
        np.testing.assert_array_equal(segment_tissue(head[:1], TissueSettings(alpha=alpha)).labels().array, preview)


def test_bright_thalamus_is_grey_and_dark_lesion_is_white(head):
    image, truth = head
    thalamus = make_sphere(image, (11, -2, 5), 7) & (truth.array == 2)
    lesion = make_sphere(image, (-26, 5, 28), 6) & (truth.array == 3)
    array = np.where(thalamus, 1.18 * image.array, np.where(lesion, 0.68 * image.array, image.array))
    result = segment_tissue([image.with_array(array)])
    for part, value in ((thalamus, 2), (lesion, 3)):
        assert part.sum() > 50
        assert (
            np.mean(result.labels().array[part] == value) > 0.7 > np.mean(result.labels(alpha=0).array[part] == value)
        )


def test_structures_partition_the_tissues_on_the_correct_sides(fit):
    structures, labels, regions = fit.structures(), fit.labels().array, measure_fit(fit).regions
    for tissue, label_values in ((1, [4, 43, 14, 15, 24]), (3, [2, 41, 7, 46, 28, 60, 16])):
        np.testing.assert_array_equal(np.isin(structures.array, label_values), labels == tissue)
    for left, right in ((3, 42), (2, 41), (4, 43), (10, 49), (8, 47)):
        x = [structures.to_ras(np.argwhere(structures.array == label_value))[:, 0] for label_value in (left, right)]
        assert np.quantile(x[0], 0.9) < 2 > -np.quantile(x[1], 0.1), left
    thalamus = next(region for region in regions if region.name == "Thalamus")
    assert thalamus.left_ml == pytest.approx(np.count_nonzero(structures.array == 10) * 0.008)
    assert thalamus.volume_ml == pytest.approx(2 * 4 / 3 * np.pi * 9 * 16 * 10 * 0.96**3 / 1000, rel=0.5)
    assert measure_fit(fit).intracranial_ml == pytest.approx(np.count_nonzero(labels) * 0.008)
    assert measure_fit(fit).brain_ml == pytest.approx(np.count_nonzero(labels > 1) * 0.008)


def test_fractions_sum_to_one_and_have_lower_error_than_labels():
    (image,), truth = brain_phantom(5, spacing=1)
    true_fractions = np.array(
        [downsample_image(truth.with_array(truth.array == value), 2).array for value in (1, 2, 3)]
    )
    small = downsample_image(image, 2)
    inside = true_fractions.sum(axis=0) > 0.99
    result = segment_tissue([small], TissueSettings(alpha=0.13), small.with_array(true_fractions.sum(axis=0) > 0.5))
    actual = np.array([part.array for part in result.fractions().values()])
    np.testing.assert_allclose(actual.sum(axis=0), result.mask.array, atol=1e-5)
    hard_labels = result.labels().array == np.reshape([1, 2, 3], (3, 1, 1, 1))
    errors = [np.sqrt(np.square(maps - true_fractions)[:, inside].mean()) for maps in (actual, hard_labels)]
    assert errors[0] < 0.65 * errors[1]
    assert [part.fractional_ml for part in measure_fit(result).structures] == pytest.approx(
        actual.sum(axis=(1, 2, 3)) * 0.008, 1e-4
    )


def test_edited_voxels_are_pure_and_update_all_measurements(fit):
    region = np.s_[50:60, 30:70, 10:40]
    edited = fill_region(fit.labels(), region, 3)
    revised = fit.revised(edited=edited)
    is_edited = edited.array != fit.labels().array
    np.testing.assert_array_equal(revised.labels().array, edited.array)
    np.testing.assert_array_equal(revised.fractions()[3].array, np.where(is_edited, 1, fit.fractions()[3].array))
    assert measure_fit(revised).regions[1].right_ml > measure_fit(fit).regions[1].right_ml + 10
    stale = measure(edited, fit.classes, tissue=True, details=fit.details)
    assert (stale.regions, stale.structures[2].fractional_ml) == ((), None)


def test_lesion_mask_is_white_matter_and_excluded_from_the_fit(head):
    image, truth = head
    lesions = truth.with_array(make_sphere(image, (-26, 5, 28), 9) & (truth.array == 3))
    dark, bright = (
        segment_tissue([fill_region(image, lesions.array, value)], TissueSettings(alpha=0), truth, lesions=lesions)
        for value in (300, 1400)
    )
    assert (dark.labels().array[lesions.array] == 3).all()
    assert (dark.fractions()[3].array[lesions.array] == 1).all()
    np.testing.assert_array_equal(dark.labels().array, bright.labels().array)
    assert measure_fit(dark).lesion_ml == pytest.approx(lesions.array.sum() * 0.008)
    assert measure_fit(segment_tissue([image], lesions=fill_region(lesions, np.s_[:]))).lesion_ml == 0
    with pytest.raises(InputError, match="covers most of the brain"):
        segment_tissue([image], lesions=truth)


def test_misplaced_lesion_mask_is_flagged(head):
    image, truth = head
    in_air = segment_tissue([image], lesions=fill_region(truth.with_array(0 * truth.array), np.s_[-9:, :9, :9], 1))
    assert (get_flag_codes(in_air), get_volumes(in_air)[2]) == (["lesions"], None)
    in_grey = segment_tissue(
        [image], lesions=truth.with_array(make_sphere(image, (22, -42, -38), 14) & (truth.array == 2))
    )
    assert get_flag_codes(in_grey) == ["lesions"]


def test_revising_alpha_to_zero_equals_a_fit_at_zero():
    channels, _ = brain_phantom(1, ("t2",), spacing=2.5, whole_head=False, noise=0.02)
    with_prior, without_prior = (
        segment_tissue(channels, TissueSettings(contrast=("t2",), alpha=alpha)) for alpha in (None, 0)
    )
    assert with_prior.revised(alpha=0).flags == without_prior.flags != with_prior.flags
    assert with_prior.revised(alpha=0).details == without_prior.details
    assert (with_prior.has_structures, without_prior.has_structures) == (True, False)


@pytest.mark.parametrize(("degrees", "plane"), [(40, (1, 2)), (40, (0, 1)), (-40, (0, 1))])
def test_rotated_head_keeps_its_thalamus_volumes(head, fit, degrees, plane):
    result = segment_tissue([head[0].with_array(ndimage.rotate(head[0].array, degrees, plane, order=1))])
    assert result.flags == ()
    thalamus, upright = (measure_fit(candidate).regions[3] for candidate in (result, fit))
    assert (thalamus.left_ml, thalamus.right_ml) == pytest.approx((upright.left_ml, upright.right_ml), rel=0.3)
    assert thalamus.left_ml == pytest.approx(thalamus.right_ml, rel=0.2)


@pytest.mark.parametrize(("degrees", "plane"), [(-40, (0, 1)), (28, (1, 2)), (-50, (1, 2)), (40, (0, 2))])
def test_rotated_head_is_reoriented_for_the_network(head, fit, degrees, plane):
    actual = segment_tissue([head[0].with_array(ndimage.rotate(head[0].array, degrees, plane, order=1))]).structures()
    upright = ndimage.rotate(fit.structures().array, degrees, plane, order=0)
    assert (
        np.mean([compute_dice(actual.array == label_value, upright == label_value) for label_value in (10, 49)]) > 0.825
    )


def test_small_rotated_head_is_reoriented(head):
    small = Image(head[0].array, head[0].affine * [0.8, 0.97, 0.97, 1])
    upright = segment_tissue([small]).structures().array
    assert np.ptp(np.nonzero(upright)[0]) * small.spacing[0] < 120
    actual = segment_tissue([small.with_array(ndimage.rotate(small.array, 45, (1, 2), order=1))]).structures().array
    upright = ndimage.rotate(upright, 45, (1, 2), order=0)
    assert np.mean([compute_dice(actual == label_value, upright == label_value) for label_value in (10, 49)]) > 0.8


def test_intensity_offset_inside_zero_padding_keeps_the_mask(head, fit):
    result = segment_tissue([head[0].with_array(np.pad(head[0].array + 700, 16))])
    assert np.count_nonzero(result.mask.array) == pytest.approx(np.count_nonzero(fit.mask.array), rel=0.02)


def test_defacing_and_long_neck_keep_the_volumes(head, fit):
    image, truth = head
    superior, posterior, _ = np.indices(image.shape)
    face = superior + posterior < (superior + posterior)[truth.array > 0].min() - 5
    assert (image.array[face] > 400).sum() > 2000
    longer = np.concatenate([image.array[:1].repeat(40, axis=0), image.array])
    for scan in (fill_region(image, face), image.with_array(longer)):
        result = segment_tissue([scan], TissueSettings(alpha=0.13))
        assert (get_volumes(result)[1:], result.flags) == (
            pytest.approx(get_volumes(fit.revised(alpha=0.13))[1:], rel=0.015),
            (),
        )


def test_extracted_mask_as_input_reproduces_the_labels(head, fit):
    np.testing.assert_array_equal(segment_tissue(head[:1], mask=fit.mask).labels().array, fit.labels().array)
    half = fill_region(fit.mask, np.s_[:, :, :30])
    result = segment_tissue(head[:1], mask=half)
    np.testing.assert_array_equal(result.labels().array > 0, half.array > 0)
    assert get_flag_codes(result) == ["truncated"]


@pytest.mark.parametrize(("offset", "background"), [(0, 0), (-800.5, 0), (0, -1024), (0, np.nan)])
def test_stripped_scan_excludes_markers_and_has_no_intracranial_volume(head, offset, background):
    image, truth = head
    array = np.where(truth.array > 0, image.array + offset, background)
    array[2:7, 2:7, 2:7] = 900
    result = segment_tissue([image.with_array(array)])
    assert (result.details["stripped"], result.flags, measure_fit(result).intracranial_ml) == (True, (), None)
    assert not result.mask.array[truth.array == 0].any()
    assert compute_dice(result.mask.array, truth.array) > 0.94


@pytest.mark.parametrize(
    "region", [np.s_[48:54], np.s_[68:], np.s_[:, :, :20], np.s_[:, 80:], np.s_[45:60, 45:65, 50:66]], ids=str
)
def test_zero_filled_brain_region_is_flagged_as_truncated(head, region):
    result = segment_tissue([fill_region(head[0], region)])
    assert "truncated" in get_flag_codes(result)
    assert (measure_fit(result).total.truncated, measure_fit(result).intracranial_ml) == (True, None)


@pytest.mark.parametrize("region", [np.s_[:70, :, :], np.s_[24:, :, :], np.s_[:, 18:, :], np.s_[45:55, :, :]], ids=str)
def test_cropped_brain_is_flagged_as_truncated(head, region):
    assert get_flag_codes(segment_tissue([head[0].cropped(region)])) == ["truncated"]


def test_single_frame_is_extracted_and_reports_only_areas(head):
    image, truth = (part.cropped(np.s_[55:56, :, :]) for part in head)
    result = segment_tissue([image])
    assert compute_dice(result.mask.array, truth.array) > 0.93
    assert (result.details["alpha"], result.has_structures, measure_fit(result).brain_ml) == (None, False, None)
    assert (measure_fit(result).total.area_mm2 > 10_000, get_flag_codes(result)) == (True, ["mask-uncertain"])
    with pytest.raises(InputError, match="structures need"):
        result.structures()


def make_faulty_inputs(image, truth):
    rng = np.random.default_rng(0)

    def render_tissues(*levels):
        return image.with_array(
            np.where(truth.array, np.take([0, *levels], truth.array) + rng.normal(0, 25, image.shape), image.array)
        )

    return {
        "a tiny brain": ("implausible", replace(image, affine=image.affine * [0.7, 0.7, 0.7, 1]), None),
        "a newborn": ("contrast", render_tissues(230, 900, 700), None),
        "eight months": ("contrast", render_tissues(230, 850, 850), None),
        "a soft mask": ("mask", image, truth.with_array(ndimage.gaussian_filter((truth.array > 0) * 1.0, 1))),
        "ultrasound": ("not-a-head", ultrasound_phantom(0, spacing=(1, 1, 2))[0], None),
        "blobs": ("not-a-head", image.with_array(ndimage.gaussian_filter(rng.random(image.shape), 3)), None),
    }


@pytest.mark.parametrize("fault", ["a tiny brain", "a newborn", "eight months", "a soft mask", "ultrasound", "blobs"])
def test_faulty_input_withholds_sizes(head, fault):
    code, image, mask = make_faulty_inputs(*head)[fault]
    result = segment_tissue([image], mask=mask)
    assert code in [flag.code for flag in result.flags if flag.withholds]
    report = measure_fit(result)
    assert {
        report.brain_ml,
        report.intracranial_ml,
        *get_volumes(result),
        *(part.left_ml for part in report.regions),
    } == {None}
    assert "sizes" not in report.details


@pytest.mark.parametrize("flip", [np.s_[::-1], np.s_[:, ::-1]], ids=["upside down", "back to front"])
def test_flipped_head_is_flagged_and_has_no_structures(head, flip):
    result = segment_tissue([head[0].with_array(head[0].array[flip])])
    assert {"orientation", "anatomy", "not-a-head"} & set(get_flag_codes(result))
    assert not measure_fit(result).regions

"""The adaptive Bayesian fit on the head phantom, whose truth is known: by intensity alone, and under a site's prior."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from spaem.core.blas import _find_openblas_libraries
from spaem.core.errors import CancelledError, InputError
from spaem.core.image import Image
from spaem.measure import compute_dice, measure
from spaem.phantoms.brain import brain_phantom
from spaem.prior import Case, build_prior
from spaem.tissue import TissueSettings, segment_tissue

CONTRASTS = ("t1", "t2", "pd")


def segment_by_intensity(channels, settings=None, mask=None, **options):
    return segment_tissue(channels, replace(settings or TissueSettings(), alpha=0), mask, **options)


@pytest.fixture(scope="module")
def head():
    return brain_phantom(1, CONTRASTS, spacing=2.5)


@pytest.fixture(scope="module")
def fit(head):
    return segment_by_intensity(head[0][:1], mask=head[1])


def compute_tissue_dice(labels, truth):
    return np.array([compute_dice(labels.array == value, truth.array == value) for value in (1, 2, 3)])


def get_flag_codes(fit):
    return [flag.code for flag in fit.flags]


def transform_image(image, shift=(0, 0, 0), degrees=0):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.array([[cos, -sin, 0, shift[0]], [sin, cos, 0, shift[1]], [0, 0, 1, shift[2]], [0, 0, 0, 1]])
    return replace(image, affine=matrix @ image.affine)


def test_tissues_are_segmented_and_named(fit, head):
    assert fit.classes == {1: "CSF", 2: "Grey matter", 3: "White matter"}
    assert compute_tissue_dice(fit.labels(), head[1]).min() > 0.955
    assert not fit.flags
    assert json.loads(json.dumps(fit.details))["stop_reason"] == "converged"


@pytest.mark.parametrize(
    "settings", [TissueSettings(), TissueSettings(model="gain"), TissueSettings(preset="paper")], ids=str
)
def test_strong_bias_and_noise_are_corrected(settings):
    channels, truth = brain_phantom(2, spacing=2, bias=0.8, noise=0.09)
    assert compute_tissue_dice(segment_by_intensity(channels, settings, truth).labels(), truth).min() > 0.9


def test_default_beta_rises_with_noise_and_improves_dice(fit):
    channels, truth = brain_phantom(1, spacing=2.5, noise=0.09)
    noisy = segment_by_intensity(channels, mask=truth)
    assert noisy.beta > 1.5 * fit.beta
    assert (compute_tissue_dice(noisy.labels(), truth) > compute_tissue_dice(noisy.labels(0), truth))[1:].all()


def test_labels_at_beta_zero_are_thresholds_of_the_corrected_image(head):
    gain = segment_by_intensity(head[0][:1], TissueSettings(model="gain", beta=0), head[1])
    labels, corrected = gain.labels().array, gain.corrected()[0].array
    for value in (1, 2):
        assert corrected[labels == value].max() < corrected[labels == value + 1].min() + 0.01


def test_preview_equals_refit_regardless_of_earlier_previews(fit, head):
    default, preview = fit.labels().array.copy(), fit.labels(0.6).array
    fit.labels(2)
    assert (preview != default).any()
    np.testing.assert_array_equal(fit.labels(0.6).array, preview)
    np.testing.assert_array_equal(fit.labels(fit.beta).array, default)
    refit = segment_by_intensity(head[0][:1], TissueSettings(beta=0.6), head[1])
    np.testing.assert_array_equal(refit.labels().array, preview)
    np.testing.assert_array_equal(refit.labels(fit.beta).array, default)


def test_posteriors_sum_to_one_in_the_brain_and_peak_at_the_label(fit, head):
    posteriors, inside = np.array([image.array for image in fit.posteriors().values()]), head[1].array > 0
    np.testing.assert_allclose(posteriors.sum(axis=0), inside, atol=1e-5)
    np.testing.assert_array_equal(posteriors.argmax(axis=0)[inside] + 1, fit.labels().array[inside])


def test_known_bias_field_is_recovered():
    (unbiased,), truth = brain_phantom(1, spacing=2.5, bias=0)
    z, y, x = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in unbiased.shape)]
    gain, inside = 1 + 0.2 * z - 0.15 * np.sin(2 * y) + 0.2 * x**2, truth.array > 0
    biased = unbiased.with_array(unbiased.array * gain)
    result = segment_by_intensity([biased], mask=truth)
    assert np.quantile(np.abs(result.bias()[0].array[inside] * gain[inside].mean() / gain[inside] - 1), 0.95) < 0.05
    white = truth.array == 3
    assert (
        result.corrected()[0].array[white].std() < 1.1 * unbiased.array[white].std() < biased.array[white].std() / 1.5
    )


def test_adaptive_model_fits_per_class_shading():
    (image,), truth = brain_phantom(1, spacing=2.5, bias=0)
    shading = np.linspace(-260, 260, image.shape[1])[:, None] * (truth.array == 2)
    adaptive, gain = (
        segment_by_intensity([image.with_array(image.array + shading)], TissueSettings(model=model), truth).details[
            "channels"
        ][0]
        for model in ("adaptive", "gain")
    )
    assert adaptive["deviation"] < 0.97 * gain["deviation"]


def test_three_channels_improve_dice_in_any_order():
    channels, truth = brain_phantom(3, CONTRASTS, spacing=2.5, noise=0.08)
    single_channel, three_channels = (segment_by_intensity(channels[:count], mask=truth) for count in (1, 3))
    assert (
        compute_tissue_dice(three_channels.labels(), truth) > compute_tissue_dice(single_channel.labels(), truth)
    ).all()
    reversed_fit = segment_by_intensity(channels[::-1], TissueSettings(contrast=CONTRASTS[::-1]), truth)
    assert compute_dice(reversed_fit.labels().array == 2, three_channels.labels().array == 2) > 0.9999
    assert len(three_channels.bias()) == len(three_channels.corrected()) == 3


@pytest.mark.parametrize("means", [([10, 10, 30], [10, 30, 30]), ([10, 30, 30], [10, 10, 30])])
def test_channels_jointly_separate_classes(means):
    labels, rng = np.digitize(np.arange(30**3).reshape(30, 30, 30), [5000, 11000]), np.random.default_rng(0)
    channels = [Image(np.take(row, labels) + rng.normal(50, 2, labels.shape), np.eye(4)) for row in means]
    actual = segment_by_intensity(channels, mask=Image(labels + 1, np.eye(4))).labels().array
    assert len(np.unique(actual)) == len(np.unique(3 * actual + labels)) == 3


@pytest.mark.parametrize("contrast", ["t2", "pd", "flair"])
def test_grey_matter_is_label_two_in_every_contrast_and_wrong_contrast_is_flagged(contrast):
    channels, truth = brain_phantom(1, (contrast,), spacing=(1, 1, 1), whole_head=False, noise=0.02)
    frame, truth = (part.cropped(np.s_[100:101, :, :]) for part in (channels[0], truth))
    correct_fit = segment_by_intensity([frame], TissueSettings(contrast=(contrast,)), truth)
    assert compute_tissue_dice(correct_fit.labels(), truth).min() > 0.75
    assert "contrast" not in get_flag_codes(correct_fit)
    wrong_fit = segment_by_intensity([frame], mask=truth)
    assert "contrast" in get_flag_codes(wrong_fit)
    assert measure(wrong_fit.labels(), wrong_fit.classes, wrong_fit.flags, tissue=True).structures[1].area_mm2 is None


def test_inseparable_t2_withholds_sizes():
    channels, truth = brain_phantom(1, ("t2",), spacing=2.5, whole_head=False, noise=0.02)
    result = segment_by_intensity(channels, TissueSettings(contrast=("t2",)))
    assert compute_tissue_dice(result.labels(), truth).min() > 0.75 or any(flag.withholds for flag in result.flags)


@pytest.mark.parametrize(("gain", "min_ratio"), [(0.3, 0.75), (0.6, 0.7)])
def test_heterogeneous_class_does_not_shrink_in_large_voxels(gain, min_ratio):
    (image,), truth = brain_phantom(1, spacing=2, noise=0.02)
    depth = ndimage.gaussian_filter((truth.array == 3).astype(float), 2)
    heterogeneous = image.with_array(ndimage.gaussian_filter(image.array * (1 + gain * depth**3), 0.6))
    actual = segment_by_intensity([heterogeneous], mask=truth).labels().array
    assert np.count_nonzero(actual == 3) > min_ratio * np.count_nonzero(truth.array == 3)


def test_wrong_contrast_flag_names_the_channel_number(head):
    (flag,) = segment_by_intensity(head[0][:2], TissueSettings(contrast=("t1", "t1")), head[1]).flags
    assert flag.code == "contrast"
    assert flag.message.startswith("Channel 2")


@pytest.mark.parametrize("classes", [2, 4, 6])
def test_other_class_counts_are_ordered_by_intensity(head, classes):
    result = segment_by_intensity(head[0][1:2], TissueSettings(classes=classes, contrast=("t2",)), head[1])
    assert result.classes == {value: f"Class {value}" for value in range(1, classes + 1)}
    labels, corrected = result.labels().array, result.corrected()[0].array
    assert (np.diff([corrected[labels == value].mean() for value in result.classes]) > 0).all()


def test_thick_slices_and_single_frames_are_segmented():
    channels, truth = brain_phantom(1, spacing=(6, 1.5, 1.5), noise=0.05)
    assert compute_tissue_dice(segment_by_intensity(channels, mask=truth).labels(), truth).min() > 0.95
    for frame in (np.s_[16:17, :, :], np.s_[:, 70:71, :]):
        result = segment_by_intensity([channels[0].cropped(frame)], mask=truth.cropped(frame))
        assert compute_tissue_dice(result.labels(), truth.cropped(frame)).min() > 0.93
        total = measure(result.labels(), result.classes, result.flags, tissue=True).total
        assert total.volume_ml is None
        assert total.area_mm2 > 5000


def test_result_is_independent_of_thread_count(monkeypatch):
    channels, _ = brain_phantom(1, CONTRASTS[:2], spacing=2, noise=0.07)
    results = []
    for threads in "13":
        monkeypatch.setenv("SPAEM_THREADS", threads)
        results.append(segment_tissue(channels))
    assert results[0].details == results[1].details
    np.testing.assert_array_equal(*(result.labels().array for result in results))


@pytest.mark.skipif(not _find_openblas_libraries(), reason="NumPy uses another BLAS")
def test_blas_thread_count_is_one_during_a_fit_and_restored(head):
    threads, set_threads = (
        getattr(_find_openblas_libraries()[0], f"scipy_openblas_{verb}_num_threads64_") for verb in ("get", "set")
    )
    before, during = threads(), set()
    set_threads(2)
    try:
        segment_by_intensity(head[0][:1], mask=head[1], progress=lambda fraction, step: during.add(threads()))
        assert (during, threads()) == ({1}, 2)
    finally:
        set_threads(before)


@pytest.mark.parametrize(("order", "flip"), [((2, 0, 1), 0), ((1, 0, 2), 2), ((0, 1, 2), 1)])
def test_result_is_independent_of_voxel_order(head, fit, order, flip):
    def permute_axes(image):
        image = image.cropped(tuple(slice(None, None, -1 if axis == flip else 1) for axis in range(3)))
        return Image(image.array.transpose(order).copy(), image.affine[:, [*order, 3]])

    image = head[0][0]
    for mask, expected in ((head[1], fit), (None, segment_by_intensity([image]))):
        labels = segment_by_intensity([permute_axes(image)], mask=mask).labels()
        assert labels.same_grid(permute_axes(image))
        np.testing.assert_array_equal(labels.array, permute_axes(expected.labels()).array)


@pytest.mark.parametrize(("scale", "offset"), [(1, -700), (1, 3000), (1e-12, 0), (1e50, -1e54)])
def test_negative_or_rescaled_intensities_give_the_same_labels(head, fit, scale, offset):
    image = head[0][0].with_array(head[0][0].array * float(scale) + offset)
    assert compute_tissue_dice(segment_by_intensity([image], mask=head[1]).labels(), fit.labels()).min() > 0.9995


def test_origins_that_differ_by_rounding_are_the_same_grid(head, fit):
    labels = segment_by_intensity(head[0][:1], mask=transform_image(head[1], (2e-7, 0, -2e-7))).labels()
    np.testing.assert_array_equal(labels.array, fit.labels().array)


def test_a_mask_and_a_channel_on_other_grids_are_resampled(head):
    (t2,), mask = brain_phantom(1, ("t2",), spacing=(2, 1.5, 1.7))
    result = segment_by_intensity([head[0][0], t2], mask=mask)
    assert not result.flags
    assert result.labels().same_grid(head[1])
    assert compute_tissue_dice(result.labels(), head[1]).min() > 0.88


def test_partial_channel_loses_no_volume(head):
    result = segment_by_intensity([head[0][0], head[0][1].cropped(np.s_[20:45, :, :])], mask=head[1])
    assert len(result.details["channels"]) == 2
    np.testing.assert_array_equal(result.labels().array > 0, head[1].array > 0)
    assert compute_tissue_dice(result.labels(), head[1]).min() > 0.955


def test_nan_voxels_are_excluded_and_counted(head):
    is_nan = np.random.default_rng(0).random(head[1].shape) < 0.01
    image, nan_in_mask = head[0][0].with_array(np.where(is_nan, np.nan, head[0][0].array)), is_nan & (head[1].array > 0)
    for channels in ([image], [head[0][0], image.with_array(np.where(is_nan, np.inf, head[0][1].array))]):
        result = segment_by_intensity(channels, mask=head[1])
        assert result.details["nan_voxels"] == nan_in_mask.sum()
        assert get_flag_codes(result) == ["nan"]
        assert not result.labels().array[nan_in_mask].any()
        assert compute_tissue_dice(result.labels(), head[1]).min() > 0.95
    assert segment_by_intensity([image]).details["nan_voxels"] == pytest.approx(nan_in_mask.sum(), rel=0.15)


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 2, 2), (5, 1, 9), (6, 6, 6)])
def test_tiny_noiseless_organ_is_classified(shape):
    labels = Image((np.arange(np.prod(shape)) * 3 // np.prod(shape) + 1).reshape(shape), np.eye(4))
    result = segment_by_intensity([labels.with_array(labels.array * 50)], mask=labels)
    np.testing.assert_array_equal(result.labels().array, labels.array)
    assert all(np.isfinite(image.array).all() for image in (*result.posteriors().values(), *result.corrected()))


def test_skewed_histogram_is_flagged():
    image = Image(np.random.default_rng(0).lognormal(0, 2, (20, 20, 20)), np.eye(4))
    result = segment_by_intensity([image], mask=image)
    assert result.labels().array.all()
    assert "implausible" in get_flag_codes(result)


def test_bright_outliers_do_not_form_a_class(head):
    spikes = np.random.default_rng(0).random(head[1].shape) < 0.002
    image = head[0][0].with_array(np.where(spikes, 30000, head[0][0].array))
    assert compute_tissue_dice(segment_by_intensity([image], mask=head[1]).labels(), head[1]).min() > 0.95


@pytest.mark.parametrize("scale", [0.001, 10])
def test_impossible_spacing_withholds_sizes(head, scale):
    image, mask = (replace(part, affine=part.affine * [scale, scale, scale, 1]) for part in (head[0][0], head[1]))
    assert any(flag.withholds for flag in segment_by_intensity([image], mask=mask).flags)


def test_iteration_limit_is_reported():
    channels, truth = brain_phantom(1, spacing=2.5, bias=0.8, noise=0.09)
    result = segment_by_intensity(channels, TissueSettings(iterations=1), truth)
    assert result.details["stop_reason"] == "iteration limit"
    assert result.details["iterations"] == 4
    assert "unconverged" in get_flag_codes(result)


def test_invalid_input_error_names_the_cause(head):
    (t1, t2, _), truth = head
    cases = {
        "mask is empty": ([t1], truth.with_array(0 * truth.array)),
        "mask does not overlap": ([t1], transform_image(truth, (500, 0, 0))),
        "T2 phantom: does not overlap": ([t1, transform_image(t2, (500, 0, 0))], truth),
        "constant inside the mask": ([t1.with_array(np.where(truth.array, 7, t1.array))], truth),
        "the image is constant": ([t1.with_array(0 * t1.array)], None),
        "2 distinct values": ([t1.with_array(t1.array > 800)], truth),
        "is a number": ([t1.with_array(t1.array * np.nan)], truth),
        "at least one image": ([], truth),
    }
    for message, (channels, mask) in cases.items():
        with pytest.raises(InputError, match=message):
            segment_by_intensity(channels, mask=mask)
    with pytest.raises(InputError, match="more than there are images"):
        segment_by_intensity([t1], TissueSettings(contrast=CONTRASTS))


def test_progress_is_monotonic_and_cancellable(head):
    fractions = []
    segment_tissue(head[0][:1], progress=lambda fraction, step: fractions.append(fraction))
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)
    for limit in (0, 0.2, 0.5):

        def cancel_at_limit(fraction, step, limit=limit):
            if fraction > limit:
                raise CancelledError

        with pytest.raises(CancelledError):
            segment_tissue(head[0][:1], progress=cancel_at_limit)


def make_site_labels(truth, values=(1, 2, 3)):
    """Return `truth` under a protocol that labels all CSF outside the ventricles as grey matter."""
    z, y, x = (
        np.abs(along - along.mean()) * step for along, step in zip(np.indices(truth.shape), truth.spacing, strict=True)
    )
    outer = (z > 28) | (y > 42) | (x > 28) | (np.indices(truth.shape)[0] < truth.shape[0] / 2)
    return truth.with_array(np.array([0, *values], np.uint8)[np.where((truth.array == 1) & outer, 2, truth.array)])


@pytest.mark.parametrize("values", [(1, 2, 3), (30, 10, 20)])
def test_site_prior_reproduces_the_site_protocol(head, fit, values):
    cases = [Case(str(seed), make_site_labels(brain_phantom(seed, (), spacing=3)[1], values)) for seed in range(2, 7)]
    prior, truth = build_prior(cases), make_site_labels(head[1])
    # The prior is registered by the mask, at any position of the head.
    image, mask = transform_image(head[0][0], (40, -25, 60)), transform_image(truth, (40, -25, 60))
    with_prior, ignored = (segment_tissue([image], TissueSettings(alpha=alpha), mask, prior) for alpha in (0.5, 0))
    np.testing.assert_array_equal(ignored.labels().array, fit.labels().array)
    assert (compute_tissue_dice(with_prior.labels(), truth) > [0.85, 0.93, 0.9]).all()
    assert (compute_tissue_dice(fit.labels(), truth)[:2] < [0.3, 0.85]).all()
    assert not with_prior.flags


def test_labels_at_alpha_one_depend_only_on_the_atlas(head):
    prior, settings = (
        build_prior([Case(str(seed), brain_phantom(seed, (), spacing=3)[1]) for seed in (2, 3)]),
        TissueSettings(alpha=1),
    )
    noisier = brain_phantom(1, spacing=2.5, noise=0.08, bias=0.6)[0]
    a, b = (segment_tissue(channels, settings, head[1], prior).labels() for channels in (head[0][:1], noisier))
    assert compute_tissue_dice(a, b).min() > 0.995
    assert compute_tissue_dice(a, head[1])[1] < 0.8


def test_unsuitable_site_prior_is_refused_or_flagged(head):
    channels, truth = head
    with pytest.raises(InputError, match="needs 3 classes"):
        segment_tissue(channels[:1], mask=truth, prior=build_prior([Case("mask", truth.with_array(truth.array > 0))]))
    stripes = truth.with_array((truth.array > 0) * (np.indices(truth.shape)[1] // 9 % 3 + 1))
    assert "prior" in get_flag_codes(
        segment_tissue(channels[:1], mask=truth, prior=build_prior([Case("stripes", stripes)]))
    )


def test_phantom_is_deterministic_and_independent_of_spacing():
    (first,), coarse = brain_phantom(4, spacing=4)
    np.testing.assert_array_equal(brain_phantom(4, spacing=4)[0][0].array, first.array)
    fine = brain_phantom(4, (), spacing=(4, 4, 4 / 3))[1]
    assert np.mean(fine.array[:, :, 1::3] == coarse.array) > 0.999
    assert all(
        (a.array != b.array).any()
        for a, b in itertools.pairwise(brain_phantom(seed, (), spacing=4)[1] for seed in range(3))
    )


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_slice_preview_matches_the_full_labels(order):
    (image,), _ = brain_phantom(1, spacing=3, whole_head=False, noise=0.07)
    permuted = Image(image.array.transpose(order), image.affine[:, [*order, 3]]).cropped(np.s_[::-1, :, :])
    fit = segment_tissue([permuted])
    for beta, alpha in ((None, None), (0, None), (0.25, None), (None, 0.8)):
        whole, differing, changed = fit.labels(beta, alpha), 0, 0
        for axis, fraction in itertools.product(range(3), (0, 0.3, 0.5, 0.52)):
            index = int(fraction * whole.shape[axis])
            region = tuple(slice(index, index + 1) if n == axis else slice(None) for n in range(3))
            part = fit.labels_in(region, beta, alpha)
            assert part.same_grid(whole.cropped(region))
            differing += np.count_nonzero(part.array != whole.array[region])
            changed += np.count_nonzero(fit.labels().array[region] != whole.array[region])
        assert differing <= (0.05 * changed if beta != 0 else 0)
    assert fit.labels_in(region, None, 0) is None

"""The reliability of the volume: corrupted scans, test objects, boxes and the range."""

from dataclasses import replace

import numpy as np
import pytest

from alterations import HARMFUL, HARMLESS
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.measure import compute_dice, measure
from spaem.outline import segment
from spaem.outline.assessment import MIN_CONFIDENCE, assess_outline
from spaem.outline.test_object import find_object_in_echo_free_gel
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.preprocessing.scan import Scan
from spaem.prior import Box, starter_prior
from spaem.shape.rays import get_rays
from spaem.validation.simulation import simulate_corrections

SPACING = (0.8, 0.8, 2)


@pytest.fixture(scope="module")
def phantom():
    return ultrasound_phantom(11, spacing=SPACING, typical=True)


@pytest.fixture(scope="module")
def fit(phantom):
    """The baseline. Its volume must be reported and correct, or comparisons with it would prove nothing."""
    result = segment(phantom[0])
    assert measure_gland(result).volume_ml == pytest.approx(compute_volume_ml(phantom[1]), rel=0.1)
    return result


def measure_gland(fit, psa=None):
    return measure(fit.labels(), fit.classes, fit.flags, axes=fit.axes, psa=psa, details=fit.details).total


def get_flag_codes(fit):
    return {flag.code: flag.withholds for flag in fit.flags}


def compute_volume_ml(labels):
    return np.count_nonzero(labels.array) * labels.voxel_mm3 / 1000


def get_range_width(fit):
    low, high = fit.assessment.range_factors
    return high - low


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_alteration_changes_the_volume_by_under_5_percent(phantom, fit, name):
    altered = segment(HARMLESS[name](*phantom, np.random.default_rng(0)))
    assert not altered.flags
    assert measure_gland(altered).volume_ml is not None
    assert measure_gland(altered).volume_ml == pytest.approx(measure_gland(fit).volume_ml, rel=0.05)


def test_corrupted_sweep_volume_is_within_12_percent_or_withheld_and_not_all_are_withheld(phantom, fit):
    reported_count = 0
    for name, corrupt in HARMFUL.items():
        corrupted = segment(corrupt(*phantom, np.random.default_rng(0)))
        if name in ("contact lost to the end", "contact lost in noise"):
            assert "truncated" in get_flag_codes(corrupted), name
        elif (volume_ml := measure_gland(corrupted).volume_ml) is not None:
            assert volume_ml == pytest.approx(measure_gland(fit).volume_ml, rel=0.12), name
            reported_count += 1
    assert reported_count >= 3


def test_pause_outside_the_gland_is_not_flagged(phantom, fit):
    image = phantom[0]
    paused = segment(image.with_array(np.pad(image.array, [(0, 8), (0, 0), (0, 0)], "edge")))
    assert not paused.flags
    assert measure_gland(paused).volume_ml is not None
    assert measure_gland(paused).volume_ml == pytest.approx(measure_gland(fit).volume_ml, rel=0.03)


def test_a_box_chooses_between_two_live_panes(phantom):
    split_screen = HARMFUL["live pane"](*phantom, None)
    assert get_flag_codes(segment(split_screen))["panes"]
    assert measure_gland(segment(split_screen, box=Box.around(phantom[1]))).volume_ml == pytest.approx(
        compute_volume_ml(phantom[1]), rel=0.1
    )


@pytest.mark.parametrize("contrast", [12, 6, -6, -10, 25])
def test_test_object_volume_is_within_5_percent(contrast):
    image, truth = ultrasound_phantom(contrast + 20, spacing=SPACING, typical=True, contrast=contrast)
    fit = segment(image)
    low, high = measure_gland(fit).volume_range_ml
    assert (fit.is_test_object, fit.details["feature_weight"], fit.flags) == (True, 1, ())
    assert fit.alpha < 0.5
    assert measure_gland(fit).volume_ml == pytest.approx(compute_volume_ml(truth), rel=0.05)
    assert low < compute_volume_ml(truth) < high < 1.25 * low
    assert compute_dice(fit.labels().array, truth.array) > 0.965


def test_uncompressed_speckle_object_volume_is_within_3_percent(phantom):
    image, truth = phantom
    amplitudes = np.random.default_rng(0).rayleigh(1 + 3 * truth.array) * (image.array > 0)
    fit = segment(image.with_array(amplitudes))
    assert measure_gland(fit).volume_ml == pytest.approx(compute_volume_ml(truth), rel=0.03)
    assert fit.is_test_object


def test_small_dark_object_at_the_bladder_position_is_found():
    image, truth = ultrasound_phantom(2, contrast=-6)
    assert measure_gland(segment(image)).volume_ml == pytest.approx(compute_volume_ml(truth), rel=0.05)


def test_oblique_bright_object_in_echo_free_gel_is_found():
    rows, columns = np.mgrid[-40:40:0.4, -50:50:0.4]
    along, across = 0.8 * rows + 0.6 * (columns - 12), 0.8 * (columns - 12) - 0.6 * rows
    inside = (along / 28) ** 2 + (across / 19) ** 2 < 1
    echoes = inside * (np.abs(across) > 2.5) * np.random.default_rng(0).rayleigh(np.where(across > 0, 60, 35))
    frame = Image(echoes[None], np.array([[0, 0, -0.4, 0], [0, -0.4, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]))
    fit = segment(frame.with_array(frame.array + (np.abs(np.hypot(rows - 30, columns) - 66) < 1.5) * 80))
    assert compute_dice(fit.labels().array[0], inside) > 0.92


@pytest.mark.parametrize("frame", [False, True])
def test_whole_fan_on_black_is_not_a_test_object(frame):
    """A 3D probe's picture is a cone in the dark. Without a gland in it, nothing else stands out."""
    image = ultrasound_phantom(11, spacing=(1, 1, 2), typical=True, gland=False)[0]
    z, _, x = np.ix_(*(np.linspace(-1, 1, size) for size in image.shape))
    cone = image.with_array(np.pad(image.array * (z * z + x * x < 1), 12))
    middle = cone.shape[0] // 2
    scan = Scan.from_image(cone.cropped(np.s_[middle : middle + 1, :, :]) if frame else cone, True)
    assert find_object_in_echo_free_gel(scan, get_rays(frame)) is None


def test_separated_classes_give_confidence_only_if_the_detector_accepts_the_shape(fit):
    """A bladder separates from its wall as well as two gels do."""
    glandless = segment(ultrasound_phantom(11, spacing=SPACING, typical=True, gland=False)[0])
    confidences = []
    for prior in (glandless.spatial_prior, fit.spatial_prior):
        separated = replace(prior, is_test_object=True, evidence=replace(prior.evidence, certainty=0, agreement=0))
        confidences.append(assess_outline(separated, None, fit.settings).confidence)
    assert confidences[0] < MIN_CONFIDENCE < confidences[1]


def test_patient_is_not_a_test_object_and_needs_no_voxel_features(phantom, monkeypatch):
    monkeypatch.delattr("spaem.outline.likelihood.fit_classes")
    fit = segment(phantom[0])
    assert (fit.is_test_object, fit.details["feature_weight"], fit.details["voxel_em"]) == (False, 0, False)


@pytest.mark.parametrize("factor", [0.8, 1.15])
def test_scaled_box_changes_the_volume_by_under_10_percent(phantom, factor):
    box = Box.around(phantom[1])
    exact_fit, scaled_fit = (segment(phantom[0], box=Box(box.centre, item * box.half_edges)) for item in (1, factor))
    assert measure_gland(exact_fit).volume_ml == pytest.approx(compute_volume_ml(phantom[1]), rel=0.1)
    assert measure_gland(scaled_fit).volume_ml == pytest.approx(measure_gland(exact_fit).volume_ml, rel=0.1)


def test_range_covers_most_true_volumes_of_unseen_phantoms():
    covered = []
    for seed in range(100, 120):
        image, truth = ultrasound_phantom(seed, spacing=(1, 1, 2))
        if volumes := measure_gland(segment(image)).volume_range_ml:
            covered.append(volumes[0] < compute_volume_ml(truth) < volumes[1])
    assert len(covered) >= 14
    assert np.mean(covered) >= 0.8


def test_range_propagates_to_psa_density_and_narrows_with_points(phantom, fit):
    total = measure_gland(fit, psa=6)
    low, high = total.volume_range_ml
    assert 0.75 * total.volume_ml < low < total.volume_ml < high < 1.3 * total.volume_ml
    assert total.psa_density_range == pytest.approx((6 / high, 6 / low))
    assert (
        get_range_width(fit)
        > get_range_width(simulate_corrections(fit, phantom[1].array, 2))
        > get_range_width(simulate_corrections(fit, phantom[1].array, 6))
    )


def test_a_range_too_wide_to_use_withholds_the_volume(phantom):
    starter = starter_prior()
    fit = segment(phantom[0], replace(starter, tuning=replace(starter.tuning, range_scale=12)))
    assert get_flag_codes(fit) == {"uncertain": True}
    assert (measure_gland(fit).volume_ml, measure_gland(fit).volume_range_ml) == (None, None)


def test_uncertainty_is_highest_where_the_image_is_occluded(phantom):
    image, truth = phantom
    inside = truth.to_ras(np.argwhere(truth.array))
    tip = inside[inside[:, 0].argmax()]
    hidden = np.linalg.norm(image.to_ras(np.moveaxis(np.indices(image.shape), 0, -1)) - tip, axis=-1) < 16
    fit = segment(image.with_array(np.where(hidden, np.uint8(np.median(image.array[hidden])), image.array)))
    assert np.linalg.norm(fit.details["least_sure"] - tip) < 18
    uncertainty = resample(fit.uncertainty(), image)
    assert uncertainty[hidden].max() > 1.3 * np.median(uncertainty[uncertainty > 0])
    assert not uncertainty[tuple(np.rint(image.to_index(inside.mean(axis=0))).astype(int))]


@pytest.mark.parametrize("direction", [1, -1])
def test_base_direction_is_found_from_the_anatomy(phantom, direction):
    fit = segment(phantom[0].with_array(phantom[0].array[::direction]))
    assert (fit.details["apex_from"], round(fit.axes[2, 0])) == ("anatomy", direction)


def test_sweep_trimmed_to_the_gland_is_not_truncated(phantom):
    frames = np.flatnonzero(phantom[1].array.any(axis=(1, 2)))
    fit = segment(phantom[0].cropped(np.s_[frames[1] : frames[-1], :, :]))
    assert measure(fit.labels(), fit.classes, fit.flags, axes=fit.axes).flags == ()

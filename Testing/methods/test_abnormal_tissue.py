"""Tumours, cavities and signal voids are detected, and kept out of the tissues and structures."""

import numpy as np
import pytest
from scipy import special

from spaem.measure import compute_dice, measure
from spaem.phantoms.brain import brain_phantom
from spaem.tissue import TissueSettings, segment_tissue

CENTRE_RAS = (-28, 0, 30)


@pytest.fixture(scope="module")
def head():
    (image,), truth = brain_phantom(2, spacing=3)
    return image, truth


@pytest.fixture(scope="module")
def healthy_report(head):
    return measure_fit(segment_tissue(head[:1]))


def measure_fit(fit):
    return measure(fit.labels(), fit.classes, fit.flags, tissue=True, details=fit.details)


def get_flag_codes(result):
    return [flag.code for flag in result.flags]


def compute_distances_mm(image, centre_ras):
    return np.linalg.norm(image.to_ras(np.moveaxis(np.indices(image.shape), 0, -1)) - centre_ras, axis=-1)


def insert_sphere(head, radius_mm, intensity):
    """Return the image with a noisy sphere of `intensity` in one hemisphere, and the sphere's mask."""
    image, truth = head
    mask = (compute_distances_mm(image, CENTRE_RAS) < radius_mm) & (truth.array > 0)
    values = np.random.default_rng(0).normal(intensity, 30, image.shape)
    return image.with_array(np.where(mask, values, image.array)), mask


def test_healthy_head_has_three_classes_and_no_abnormal_volume(healthy_report):
    assert (len(healthy_report.structures), healthy_report.abnormal_ml, healthy_report.flags) == (3, 0, ())


@pytest.mark.parametrize("intensity", [230, 600], ids=["cavity", "tumour"])
def test_abnormality_is_flagged_measured_and_excluded(head, healthy_report, intensity):
    image, mask = insert_sphere(head, 22, intensity)
    fit = segment_tissue([image])
    report, is_abnormal = measure_fit(fit), fit.labels().array == 4
    assert (get_flag_codes(report), fit.classes[4]) == (["abnormal"], "Abnormal tissue")
    assert compute_dice(is_abnormal, mask) > 0.7
    assert report.abnormal_ml == pytest.approx(np.count_nonzero(is_abnormal) * 0.027)
    assert not fit.structures().array[is_abnormal].any()
    assert np.isin(fit.structures().array[mask], [3, 4, 42, 43]).mean() < 0.25
    assert report.intracranial_ml == pytest.approx(healthy_report.intracranial_ml, rel=0.02)
    for maps in (fit.fractions(), fit.posteriors()):
        np.testing.assert_array_equal(maps[4].array, is_abnormal)
        np.testing.assert_allclose(sum(image.array for image in maps.values()), fit.mask.array, atol=1e-5)
    relabelled = fit.revised(edited=fit.labels().with_array(np.where(is_abnormal, 3, fit.labels().array)))
    assert measure_fit(relabelled).abnormal_ml == 0


def test_signal_void_is_flagged_and_withholds_the_intracranial_volume(head):
    image = head[0]
    gain = special.expit((compute_distances_mm(image, (-70, 0, 15)) - 42) / 3)
    noise = np.random.default_rng(0).rayleigh(30, image.shape)
    report = measure_fit(segment_tissue([image.with_array(gain * image.array + (1 - gain) * noise)]))
    assert "abnormal" in get_flag_codes(report)
    assert report.intracranial_ml is None


@pytest.mark.parametrize(("lesion_class", "label_value"), [("white", 3), ("abnormal", 4)])
def test_lesion_mask_replaces_the_detected_outline_and_has_the_selected_class(head, lesion_class, label_value):
    image, mask = insert_sphere(head, 22, 600)
    fit = segment_tissue([image], TissueSettings(lesion_class=lesion_class), lesions=image.with_array(mask))
    report, labels = measure_fit(fit), fit.labels().array
    assert (labels[mask] == label_value).all()
    assert not (labels[~mask] == 4).any()
    assert report.lesion_ml == pytest.approx(mask.sum() * 0.027)
    assert report.abnormal_ml == (report.lesion_ml if label_value == 4 else 0)
    assert "abnormal" not in get_flag_codes(report)

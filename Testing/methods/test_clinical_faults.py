"""Conventional ultrasound as clinics record it: overlays, incomplete and uneven sweeps, lobes and other organs."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from overlays import OVERLAYS, add_overlays, render_on_screen
from spaem.measure import Still, measure, measure_pair
from spaem.measure.pair import VIEWS
from spaem.outline import segment, segment_pair
from spaem.outline.joint_height import reconcile_heights
from spaem.phantoms.stills import extract_still
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.phantoms.ultrasound.gel import GelInclusion
from spaem.phantoms.ultrasound.organs import Bladder, Kidney
from spaem.phantoms.ultrasound.sampling import PhantomSamplers
from spaem.phantoms.ultrasound.simulation import draw_probe, simulate_sweep
from spaem.preprocessing.graphics import clean_screen


@cache
def get_phantom():
    return ultrasound_phantom(1, spacing=(0.9, 0.9, 1.8), typical=True)


@cache
def get_stills():
    return [render_on_screen(*extract_still(*get_phantom(), view), pixel_mm=0.3) for view in VIEWS]


@cache
def get_clean_pair_volume():
    return measure_stills([image for image, _ in get_stills()]).total.volume_ml


def measure_sweep(image):
    fit = segment(image)
    return measure(fit.labels(), fit.classes, fit.flags, axes=fit.axes, details=fit.details)


def measure_stills(images):
    fits = segment_pair(images)
    return measure_pair([Still(fit.labels(), fit.axes, fit.flags, fit.details) for fit in fits], fits[0].classes)


def get_flag_codes(report):
    return [flag.code for flag in report.flags]


def get_gland_range(axis):
    return np.flatnonzero(get_phantom()[1].array.any(axis=tuple({0, 1, 2} - {axis})))[[0, -1]]


@pytest.mark.parametrize("names", [*([name] for name in OVERLAYS), ["calipers", "label", "banner"]], ids=" ".join)
def test_overlay_changes_pair_volume_by_under_5_percent(names):
    random, jpeg_quality = np.random.default_rng(0), 85 if len(names) > 1 else None
    report = measure_stills([add_overlays(*still, names, random, jpeg_quality) for still in get_stills()])
    assert report.flags == ()
    assert report.total.volume_ml == pytest.approx(get_clean_pair_volume(), rel=0.05)


def test_graphics_removal_restores_the_echoes_and_keeps_the_probe_cover():
    image, labels = get_stills()[0]
    annotated = add_overlays(image, labels, ["trace", "needle"], np.random.default_rng(0))
    before, after = (
        np.abs(each.array - image.array.astype(float)).sum() for each in (annotated, clean_screen(annotated, 0)[0])
    )
    assert after < 0.25 * before
    assert np.mean(clean_screen(image, 0)[0].array != image.array) < 0.001


def test_whole_sweep_has_no_flag_and_no_lobe():
    report = measure_sweep(get_phantom()[0])
    assert (report.flags, report.total.truncated, report.details["protrusion_mm"]) == ((), False, None)


@pytest.mark.parametrize("limit", ["depth", "sector"])
def test_gland_cut_by_the_fan_is_truncated(limit):
    image = get_phantom()[0]
    (top, bottom), (left, right) = get_gland_range(1), get_gland_range(2)
    rows, columns = np.indices(image.shape[1:])
    is_scanned = rows > top + (bottom - top) / 4
    if limit == "sector":
        is_scanned = np.abs(columns - (left + right) / 2) < 0.5 * (bottom + 14 - rows)
    report = measure_sweep(image.with_array(image.array * is_scanned))
    assert "truncated" in get_flag_codes(report)
    assert report.total.truncated


def test_half_a_sweep_has_no_volume():
    report = measure_sweep(get_phantom()[0].cropped(np.s_[: get_gland_range(0).sum() // 2 + 1, :, :]))
    assert (report.total.volume_ml, report.total.truncated) == (None, True)
    assert any(flag.code == "truncated" and flag.withholds for flag in report.flags)


def test_truncated_field_agrees_with_the_flag_after_lost_contact():
    image, (first, last) = get_phantom()[0], get_gland_range(0)
    array = image.array.copy()
    array[first + 3 * (last - first) // 4 :] //= 12
    report = measure_sweep(image.with_array(array))
    assert "truncated" in get_flag_codes(report)
    assert report.total.truncated


@pytest.mark.parametrize("motion", ["slows", "slips back"])
def test_uneven_sweep_has_no_volume(motion):
    image, middle = get_phantom()[0], get_gland_range(0).sum() // 2
    later = np.arange(middle, image.shape[0] - 1, 0.5)
    if motion == "slips back":
        later = np.r_[middle - 0.9 * np.arange(4), np.arange(middle - 2.3, image.shape[0] - 1)]
    positions = np.r_[np.arange(middle), later]
    weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(image.shape[0])), 0)
    report = measure_sweep(image.with_array(np.tensordot(weights, image.array, 1).astype(np.uint8)))
    assert (get_flag_codes(report), report.total.volume_ml) == (["uneven-sweep"], None)


def test_median_lobe_is_outlined_and_its_protrusion_is_reported():
    image, labels = get_phantom()
    base, (_, centre_y, centre_x) = (
        get_gland_range(0)[1] * image.spacing[0],
        np.array(ndimage.center_of_mass(labels.array)) * image.spacing,
    )
    image = image.with_array(np.pad(image.array, ((0, 14), (0, 0), (0, 0)), "reflect"))
    z, y, x = (indices * step for indices, step in zip(np.indices(image.shape), image.spacing, strict=True))
    is_gland = np.pad(labels.array, ((0, 14), (0, 0), (0, 0))) > 0
    is_urine = np.sqrt((z - base - 22) ** 2 + (y - centre_y + 6) ** 2 + (x - centre_x) ** 2) < 25
    radius_mm = 11
    is_lobe = (np.sqrt((z - base - 6) ** 2 + (y - centre_y + 3) ** 2 + (x - centre_x) ** 2) < radius_mm) & ~is_gland
    without_lobe = np.where(is_urine & ~ndimage.binary_dilation(is_gland), np.minimum(image.array, 4), image.array)
    with_lobe = np.where(is_lobe, np.roll(image.array, 13, axis=0), without_lobe)
    before, after = (measure_sweep(image.with_array(array)) for array in (without_lobe, with_lobe))
    lobe_ml = np.count_nonzero(is_lobe) * image.voxel_mm3 / 1000
    assert after.total.volume_ml - before.total.volume_ml == pytest.approx(lobe_ml, rel=0.4)
    assert after.details["protrusion_mm"] == pytest.approx(6 + radius_mm, abs=5)
    assert f"protrusion into the bladder: {after.protrusion_mm:.0f} mm" in after.to_text()


def test_transverse_view_corrects_a_sagittal_outline_that_runs_up_a_shadow():
    transverse, sagittal = (segment(image).spatial_prior for image, _ in get_stills())
    rows = np.arange(sagittal.distance.shape[1])[:, None] < sagittal.distance.shape[1] / 2
    shadowed = replace(
        sagittal,
        distance=replace(sagittal.distance, affine=np.diag([1, 1.3, 1, 1]) @ sagittal.distance.affine),
        boundary_std=np.where(rows, np.float32(7), sagittal.boundary_std),
    )
    heights = [2 * prior.box.half_widths[1] for prior in (transverse, sagittal, shadowed)]
    corrected = [2 * prior.box.half_widths[1] for prior in reconcile_heights([transverse, shadowed])]
    assert corrected[0] == pytest.approx(heights[0], rel=0.05)
    assert abs(corrected[1] - heights[1]) < 0.5 * (heights[2] - heights[1])


def test_wrong_scale_is_flagged_and_not_reconciled():
    transverse, sagittal = (image for image, _ in get_stills())
    report = measure_stills([transverse, sagittal.with_spacing([0.3 * 1.55] * 2)])
    assert "heights" in get_flag_codes(report) or report.total.volume_ml is None


@pytest.mark.parametrize("organ_type", [Bladder, Kidney])
def test_another_organ_gets_no_size(organ_type):
    samplers = PhantomSamplers.from_seed(0, is_typical=True)
    shape = GelInclusion(samplers.anatomy, draw_probe(samplers.anatomy, True))
    sweep = simulate_sweep(samplers, shape, organ_type, np.full(3, 1.1))
    labels = sweep.image.with_array(sweep.organ_mask)
    for image in (sweep.image, *(extract_still(sweep.image, labels, view)[0] for view in VIEWS)):
        report = measure_sweep(image)
        assert (report.total.volume_ml, report.total.area_mm2) == (None, None)
        assert organ_type.__name__.lower() in report.flags[0].message

"""The built-in models for T2 MRI and micro-ultrasound, and the detection of the modality, on phantoms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.measure import compute_dice, measure
from spaem.model import Box, Prior, starter_prior
from spaem.outline import OutlineSettings, segment
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.micro_ultrasound import (
    ANGULAR_STEP_DEGREES,
    GLAND_HALF_WIDTHS_MM,
    PROBE_RADIUS_MM,
    create_micro_ultrasound_phantom,
)
from spaem.phantoms.pelvis import create_pelvis_phantom
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.prior import Case, build_prior

ROTATION = OutlineSettings(angular_step=ANGULAR_STEP_DEGREES, probe_radius=PROBE_RADIUS_MM)
MICRO_VOLUME_ML = 4 / 3 * np.pi * np.prod(GLAND_HALF_WIDTHS_MM) / 1000


def measure_fit(fit, psa=None):
    return measure(fit.labels(), fit.classes, fit.flags, axes=fit.axes, psa=psa, details=fit.details)


def get_withholding_messages(fit):
    return {flag.code: flag.message for flag in fit.flags if flag.withholds}


@pytest.fixture(scope="module")
def pelvis():
    return create_pelvis_phantom(spacing=(3, 1, 1))


@pytest.fixture(scope="module")
def mri_fit(pelvis):
    return segment(pelvis[0])


@pytest.fixture(scope="module")
def micro():
    return create_micro_ultrasound_phantom(pixel_mm=0.36)


def test_mri_is_detected_and_divided_into_zones(pelvis, mri_fit):
    labels, truth = mri_fit.labels().array, pelvis[1].array
    assert (mri_fit.modality, mri_fit.classes) == ("mri", {1: "Peripheral zone", 2: "Transition zone"})
    assert compute_dice(labels > 0, truth > 0) > 0.85
    assert min(compute_dice(labels == value, truth == value) for value in (1, 2)) > 0.7
    assert not mri_fit.flags


def test_mri_report_has_both_densities_and_takes_the_base_from_the_header(pelvis, mri_fit):
    report = measure_fit(mri_fit, psa=6)
    peripheral, transition = report.structures
    assert report.total.name == "Prostate"
    assert report.total.volume_ml == pytest.approx(peripheral.volume_ml + transition.volume_ml)
    assert (report.total.psa_density, transition.psa_density) == (6 / report.total.volume_ml, 6 / transition.volume_ml)
    assert peripheral.psa_density is None
    boxed = segment(pelvis[0], box=Box.around(pelvis[1]))
    assert [fit.axes[:, 0].tolist() for fit in (mri_fit, boxed)] == [[0, 0, 1]] * 2


def test_mri_result_does_not_depend_on_voxel_order_or_intensity_scale(pelvis, mri_fit):
    axes = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
    reordered = pelvis[0].to_canonical(axes)
    labels = segment(reordered.with_array(reordered.array * np.float32(37))).labels()
    assert np.mean(labels.array != mri_fit.labels().to_canonical(axes).array) < 1e-4


def test_mri_alpha_of_one_is_the_prior_and_lower_values_move_the_outline(mri_fit):
    prior_only, default, low = (mri_fit.labels(alpha).array for alpha in (1, None, 0.2))
    assert 0 < np.count_nonzero(default != prior_only) < np.count_nonzero(low != prior_only)


def test_mri_without_a_gland_gets_no_volume(pelvis):
    array = pelvis[0].array
    glandless = pelvis[0].with_array(np.concatenate([array[..., :50], array[..., 110:]], axis=2))
    assert measure_fit(segment(glandless)).total.volume_ml is None


def to_coronal(image):
    return replace(image, affine=np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]]) @ image.affine)


OTHER_SCANS = {
    "a coronal series": to_coronal,
    "CT": lambda image: image.with_array(np.where(image.array < 60, 700, 60 - image.array // 4).astype(np.int16)),
    "diffusion MRI": lambda image: replace(image, series_type="diffusion MRI"),
    "a diffusion or survey series": lambda image: image.cropped(np.s_[:, ::2, ::2]),
    "a head": lambda image: brain_phantom(0, ["t1"], spacing=2)[0][0],
}


@pytest.mark.parametrize("description", OTHER_SCANS)
def test_another_kind_of_scan_is_named_and_gets_no_volume(pelvis, description):
    fit = segment(OTHER_SCANS[description](pelvis[0]))
    assert f"seems to be {description}" in get_withholding_messages(fit)["wrong-modality"]
    assert measure_fit(fit).total.volume_ml is None


def test_a_stated_modality_overrules_the_detection(pelvis):
    fit = segment(replace(pelvis[0], series_type="diffusion MRI"), settings=OutlineSettings(modality="mri"))
    assert measure_fit(fit).total.volume_ml > 0


def test_an_ultrasound_prior_is_refused_on_mri(pelvis):
    with pytest.raises(InputError, match="this is T2 MRI, but the prior was built for conventional ultrasound"):
        segment(pelvis[0], starter_prior())


def test_mri_site_prior_learns_a_wider_boundary_and_names_the_gland():
    def create_case(seed):
        image, labels = create_pelvis_phantom(seed, (3, 1.25, 1.25), (66, 120, 120))
        is_inside = ndimage.distance_transform_edt(labels.array == 0, labels.spacing) <= 3
        return Case(str(seed), labels.with_array(is_inside.astype(np.uint8)), image)

    cases = [create_case(seed) for seed in range(5)]
    prior = Prior.from_bytes(build_prior(cases[:3]).to_bytes())
    assert (prior.settings.modality, prior.classes) == ("mri", {1: "Prostate"})
    built_in, adapted = (
        np.mean(
            [compute_dice(segment(case.image, each).labels().array > 0, case.labels.array > 0) for case in cases[3:]]
        )
        for each in (None, prior)
    )
    assert adapted > built_in + 0.03


def test_micro_ultrasound_stack_gets_an_outline_but_no_volume_without_its_rotation(micro):
    fit = segment(micro[0])
    assert fit.modality == "micro-ultrasound"
    assert compute_dice(fit.labels().array > 0, micro[1].array > 0) > 0.9
    assert "angular step" in get_withholding_messages(fit)["rotation-unknown"]
    assert measure_fit(fit).total.volume_ml is None


@pytest.mark.parametrize("row_step", [1, -1])
def test_rotational_sweep_gives_the_true_volume_from_a_file_with_no_orientation_or_step(micro, row_step):
    frames = Image.from_ijk(micro[0].array[:, ::row_step], np.diag([-0.36, -0.36, 1, 1]))
    fit = segment(frames, settings=ROTATION)
    report, solid = measure_fit(fit), fit.reconstruct_labels()
    assert report.total.volume_ml == pytest.approx(MICRO_VOLUME_ML, rel=0.1)
    assert report.total.volume_ml == pytest.approx(np.count_nonzero(solid.array) * solid.voxel_mm3 / 1000)
    assert fit.reconstruct_scan().same_grid(solid)
    # Without the fit's details, the frames' voxels are never counted.
    assert measure(fit.labels(), fit.classes).total.volume_ml is None


def test_a_wrong_number_of_angles_is_refused(micro):
    with pytest.raises(InputError, match="3 angles were given for 45 frames"):
        segment(micro[0], settings=OutlineSettings(angles=(0, 2, 4), probe_radius=10))


def test_micro_ultrasound_still_gets_an_area_and_a_length(micro):
    image, truth = (each.cropped(np.s_[22:23, :, :]) for each in micro)
    fit = segment(image)
    total = measure_fit(fit).total
    assert fit.modality == "micro-ultrasound"
    assert compute_dice(fit.labels().array > 0, truth.array > 0) > 0.93
    assert total.length_mm == pytest.approx(2 * GLAND_HALF_WIDTHS_MM[0], abs=2.5)
    assert total.volume_ml is None


def test_conventional_rotational_sweep_gives_the_volume_of_its_cartesian_scan():
    """The frames are cut from a stepper phantom, about the axis of its probe."""
    image = ultrasound_phantom(3, spacing=0.8, typical=True, end_fire=False)[0].to_canonical()
    centre_column = image.shape[2] // 2
    surface_row = np.flatnonzero(image.array[:, :, centre_column].any(axis=0))[-1]
    angles, radii = np.radians(np.arange(-66, 67, 2.0))[:, None, None], 10 + 0.8 * np.arange(70)[::-1, None]
    rows = surface_row + (10 - radii * np.cos(angles)) / image.spacing[1]
    columns = (image.shape[2] - 1) / 2 + radii * np.sin(angles) / image.spacing[2]
    slices = np.arange(0, image.shape[0] - 1, 0.8 / image.spacing[0])
    frames = ndimage.map_coordinates(image.array, np.broadcast_arrays(slices, rows, columns), order=1)
    settings = OutlineSettings(modality="ultrasound", angular_step=2, probe_radius=10)
    total = measure_fit(segment(Image.from_ijk(frames, np.diag([-0.8, -0.8, 1, 1])), settings=settings)).total
    assert total.volume_ml == pytest.approx(measure_fit(segment(image)).total.volume_ml, rel=0.08)

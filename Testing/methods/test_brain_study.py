"""What a study depends on: structure volumes, the header's coordinate system, MP2RAGE input, and ages in review."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage, special

from spaem.batch.review import add_outlier_scores
from spaem.core.image import CoordinateSystem, Image
from spaem.measure import compute_dice, measure
from spaem.networks.head import Anatomy
from spaem.networks.head.structures import STRUCTURE_INDEX
from spaem.phantoms.brain import brain_phantom
from spaem.tissue import TissueSettings, segment_tissue
from spaem.tissue.nuclei import label_nuclei


@pytest.fixture(scope="module")
def head():
    (image,), truth = brain_phantom(1, spacing=3)
    return image, truth


@pytest.fixture(scope="module")
def fit(head):
    return segment_tissue(head[:1])


def measure_fit(fit):
    return measure(fit.labels(), fit.classes, fit.flags, tissue=True, details=fit.details)


def get_regions(report):
    return {region.name: region for region in report.regions}


def test_regions_cover_all_structures_but_sulcal_csf_and_have_unique_names(fit):
    report, structures = measure_fit(fit), fit.structures().array
    regions = get_regions(report)
    total_ml = sum(region.volume_ml for name, region in regions.items() if name != "Cerebellum")
    assert total_ml == pytest.approx(np.count_nonzero(~np.isin(structures, [0, 24])) * 0.027)
    assert regions["Cerebral white matter"].left_ml == pytest.approx(np.count_nonzero(structures == 2) * 0.027)
    assert not regions.keys() & {structure.name for structure in report.structures}


def test_stored_white_matter_region_gets_its_current_name(fit):
    sizes = fit.details["sizes"] | {"regions": {"White matter": [100, 200]}}
    (region,) = measure(fit.labels(), fit.classes, tissue=True, details={"sizes": sizes}).regions
    assert (region.name, region.right_ml) == ("Cerebral white matter", pytest.approx(5.4))


def test_template_space_is_flagged(head, fit):
    result = segment_tissue([replace(head[0], coordinate_system=CoordinateSystem.TEMPLATE)])
    assert (fit.flags, [flag.code for flag in result.flags]) == ((), ["template-space"])


def test_unknown_orientation_gives_totals_without_sides(head, fit):
    report = measure_fit(segment_tissue([replace(head[0], coordinate_system=CoordinateSystem.UNKNOWN)]))
    assert [flag.code for flag in report.flags] == ["unknown-sides"]
    assert {(region.left_ml, region.right_ml) for region in report.regions} == {(None, None)}
    assert [region.volume_ml for region in report.regions] == [region.volume_ml for region in measure_fit(fit).regions]


def test_quality_has_the_observed_contrast_and_slice_thickness():
    channels, _ = brain_phantom(1, ("t2",), spacing=(5, 2.5, 2.5))
    quality = segment_tissue(channels, TissueSettings(contrast=("flair",))).details["quality"]
    assert (quality["contrast"], quality["slice_thickness_mm"]) == ("t2", 5)


@pytest.mark.parametrize("slice_thickness_mm", [1, 5])
def test_nucleus_has_its_true_volume_and_no_grey_matter_around_it(slice_thickness_mm):
    grid = Image(np.zeros((30, 30, 30)), np.diag([2, 2, 2, 1]))
    radii = np.linalg.norm(grid.to_ras(np.moveaxis(np.indices(grid.shape), 0, -1)) - grid.centre, axis=-1)
    probabilities = np.zeros((len(STRUCTURE_INDEX), *grid.shape), np.float32)
    probabilities[STRUCTURE_INDEX["Hippocampus"]] = hippocampus = special.expit(12 - radii)
    probabilities[STRUCTURE_INDEX["White matter"]] = 1 - hippocampus
    target = Image(np.zeros((60 // slice_thickness_mm, 60, 60)), np.diag([slice_thickness_mm, 1, 1, 1]))
    nuclei = label_nuclei(Anatomy(grid, probabilities, radii < 0, radii < 0), target)
    is_nucleus = nuclei.structures == STRUCTURE_INDEX["Hippocampus"]
    assert is_nucleus.sum() * target.voxel_mm3 == pytest.approx(4 / 3 * np.pi * 12**3, rel=0.05)
    assert not nuclei.excluded_tissues[:, is_nucleus].any()
    is_within_2_mm = ndimage.distance_transform_edt(~is_nucleus, target.spacing) <= 2
    assert nuclei.excluded_tissues[1, is_within_2_mm & ~is_nucleus].mean() > 0.8


def simulate_mp2rage(image, seed=0):
    """Return the 12-bit uniform image of two noisy inversions, the first of which has the T1 contrast of `image`."""
    ratio = np.interp(image.array, (230, 690, 1000, 1300), (-0.75, -0.05, 0.33, 0.45))
    second = np.interp(image.array, (0, 110, 230, 690), (0, 0.03, 0.6, 1))
    real, imaginary = np.random.default_rng(seed).normal(0, 0.02, (2, 2, *image.shape))
    first, second = np.array([ratio * second, second]) + real + 1j * imaginary
    uniform = (first.conj() * second).real / (np.abs(first) ** 2 + np.abs(second) ** 2)
    return image.with_array(np.rint((uniform + 0.5) * 4095).astype(np.uint16))


@pytest.mark.parametrize("has_mask", [False, True])
def test_mp2rage_with_a_bright_noise_background_is_segmented(has_mask):
    (image,), truth = brain_phantom(1, spacing=2, bias=0, noise=0)
    uniform = simulate_mp2rage(image)
    assert uniform.array[image.array == 0].mean() > 1500
    result = segment_tissue([uniform], mask=truth if has_mask else None)
    assert (result.flags, result.has_structures) == ((), True)
    assert compute_dice(result.mask.array, truth.array) > 0.93
    assert min(compute_dice(result.labels().array == value, truth.array == value) for value in (2, 3)) > 0.8


def make_cohort(ages):
    """Return rows whose CSF fraction doubles from 20 to 80 years."""
    rng = np.random.default_rng(0)
    fractions = (0.11 + 0.2 * (np.array(ages) / 100) ** 2) * rng.normal(1, 0.05, len(ages))
    return [
        {"status": "ok", "contrast_to_noise": 4.0, "csf_fraction": fraction, "age": age}
        for age, fraction in zip(ages, fractions, strict=True)
    ]


def find_outlier_indices(rows):
    return [index for index, row in enumerate(add_outlier_scores(rows)) if row["stands_out"]]


def test_review_allows_for_age():
    cohort = make_cohort([*range(20, 40), 72, 80, 85, 90])
    assert find_outlier_indices([row | {"age": None} for row in cohort]) == [20, 21, 22, 23]
    assert find_outlier_indices(cohort) == []
    cohort[3]["csf_fraction"], cohort[5]["age"] = cohort[21]["csf_fraction"], None
    assert find_outlier_indices(cohort) == [3]

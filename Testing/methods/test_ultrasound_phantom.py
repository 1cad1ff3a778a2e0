import numpy as np
import pytest
from scipy import ndimage

from spaem.core.errors import InputError
from spaem.core.image import AXIAL, find_bounding_region
from spaem.measure import compare, measure
from spaem.phantoms.ultrasound import ultrasound_phantom


@pytest.fixture(scope="module")
def cohort():
    return [ultrasound_phantom(seed, spacing=(1.5, 1.5, 2)) for seed in range(30)]


def test_a_seed_always_gives_the_same_scan():
    first, again, other = (ultrasound_phantom(seed, spacing=2)[0].array for seed in (1, 1, 2))
    assert first.dtype == np.uint8
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_each_gland_is_one_solid_piece_inside_the_fan(cohort):
    for image, labels in cohort:
        assert labels.same_grid(image)
        assert image.directions == pytest.approx(AXIAL)
        assert ndimage.label(labels.array)[1] == ndimage.label(labels.array == 0)[1] == 1
        assert not measure(labels, {1: "Prostate"}).flags
        assert (image.array[labels.array == 1] > 0).mean() > 0.9


def test_the_probe_is_a_black_notch_behind_the_gland(cohort):
    for image, labels in cohort:
        probe = np.minimum(np.rint(image.to_index([0, 0, 0])).astype(int), np.subtract(image.shape, 1))
        assert image.array[tuple(probe)] == 0
        assert labels.to_ras(np.argwhere(labels.array).mean(axis=0))[1] > 15


def test_glands_and_sweeps_vary_widely(cohort):
    volumes = [labels.array.sum() * labels.voxel_mm3 / 1000 for _, labels in cohort]
    assert 10 < min(volumes) < 22
    assert 90 < max(volumes) < 160
    ends = [(find_bounding_region(labels.array)[0], labels.shape[0]) for _, labels in cohort]
    off_centre = [2 * (part.start - (slices - part.stop)) for part, slices in ends]
    assert min(off_centre) < -8
    assert max(off_centre) > 8


def test_spacing_changes_the_grid_and_not_the_anatomy():
    (coarse, coarse_labels), (fine, fine_labels) = (
        ultrasound_phantom(3, spacing=spacing, typical=True) for spacing in (1, (0.3, 0.4, 2))
    )
    assert fine.spacing == pytest.approx([2, 0.4, 0.3], rel=1e-4)
    agreement = compare(coarse_labels, fine_labels)
    assert agreement.dice > 0.96
    assert abs(agreement.volume_error) < 0.01
    assert coarse.array[coarse_labels.array > 0].mean() == pytest.approx(fine.array[fine_labels.array > 0].mean(), 0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_typical_gland_is_darker_than_its_capsule_and_leaves_no_trace_when_absent(seed):
    image, labels = ultrasound_phantom(seed, spacing=1, typical=True)
    without, empty = ultrasound_phantom(seed, spacing=1, typical=True, gland=False)
    mask = labels.array > 0
    inner, outer = (
        mask & ~ndimage.binary_erosion(mask, iterations=2),
        ndimage.binary_dilation(mask, iterations=2) & ~mask,
    )
    assert image.array[outer].mean() > 1.2 * image.array[inner].mean()
    assert without.array[outer].mean() == pytest.approx(without.array[inner].mean(), rel=0.08)
    assert not empty.array.any()


@pytest.mark.parametrize("spacing", [0, -1, (1, 1), np.nan, 50])
def test_an_impossible_spacing_is_refused(spacing):
    with pytest.raises(InputError, match="spacing"):
        ultrasound_phantom(spacing=spacing)

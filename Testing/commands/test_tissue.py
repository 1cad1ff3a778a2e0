"""`spaem tissue` on files as users save them."""

import numpy as np
import pytest

from commands.support import compute_dice, get_flag_codes, randomize_storage, read_voxels, save_image, save_series
from spaem.core.image import Image
from spaem.files import read_image
from spaem.phantoms.brain import brain_phantom
from spaem.tissue import segment_tissue


@pytest.fixture(scope="module")
def reference_labels(brain):
    return segment_tissue(brain[:1], mask=brain[2]).labels().array


@pytest.fixture
def input_paths(tmp_path, brain):
    return [
        save_image(tmp_path / f"{name}.nrrd", image) for name, image in zip(("t1", "t2", "mask"), brain, strict=True)
    ]


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.nrrd"


def compute_min_dice(a, b):
    return min(compute_dice(a == value, b == value) for value in (1, 2, 3))


def test_the_report_describes_the_files_that_are_written(
    spaem, tmp_path, brain, reference_labels, input_paths, output_path
):
    extras = [
        part
        for name in ("save-mask", "posteriors", "bias", "corrected")
        for part in (f"--{name}", tmp_path / f"{name}.mha")
    ]
    report = spaem("tissue", input_paths[0], "--mask", input_paths[2], "-o", output_path, *extras)
    assert np.array_equal(read_voxels(output_path), reference_labels)
    assert [part["volume_ml"] for part in report["structures"]] == pytest.approx(
        np.bincount(reference_labels.ravel())[1:] * 0.027
    )
    inside = read_voxels(tmp_path / "save-mask.mha") != 0
    assert np.array_equal(inside, brain[2].array != 0)
    posteriors = [read_voxels(tmp_path / f"posteriors_{name}.mha") for name in ("csf", "grey_matter", "white_matter")]
    assert np.mean((np.argmax(posteriors, axis=0) + 1 == reference_labels)[inside]) > 0.99
    product = read_voxels(tmp_path / "bias.mha") * read_voxels(tmp_path / "corrected.mha")
    assert np.allclose(product[inside], brain[0].array[inside], atol=0.02 * brain[0].array.max())


@pytest.mark.parametrize("seed", range(8))
def test_geometry_voxel_type_and_intensity_scale_change_nothing(
    spaem, tmp_path, brain, reference_labels, output_path, seed
):
    image, suffix, restore_axes = randomize_storage(brain[0], seed)
    mask = randomize_storage(brain[2], seed)[0]
    spaem(
        "tissue",
        save_image(tmp_path / f"a{suffix}", image),
        "--mask",
        save_image(tmp_path / "m.nii.gz", mask),
        "-o",
        output_path,
    )
    assert compute_min_dice(restore_axes(read_voxels(output_path)), reference_labels) >= 0.99


def test_negative_intensities_in_a_dicom_series(spaem, tmp_path, brain, reference_labels, input_paths, output_path):
    stored = brain[0].with_array((brain[0].array * (3000 / brain[0].array.max())).round().astype(np.int16))
    directory = save_series(tmp_path / "series", stored, RescaleSlope=1, RescaleIntercept=-2000)
    spaem("tissue", directory, "--mask", input_paths[2], "-o", output_path)
    assert (
        compute_min_dice(
            read_image(output_path).to_canonical().array, brain[0].with_array(reference_labels).to_canonical().array
        )
        >= 0.99
    )


def test_labels_are_fixed_by_tissue_and_a_wrong_contrast_is_flagged(spaem, brain, input_paths, output_path):
    spaem("tissue", input_paths[1], "--contrast", "T2", "--mask", input_paths[2], "-o", output_path)
    assert compute_min_dice(read_voxels(output_path), brain[2].array) > 0.7
    report = spaem("tissue", input_paths[1], "--mask", input_paths[2], "-o", output_path)
    assert "contrast" in get_flag_codes(report)
    assert compute_min_dice(read_voxels(output_path), brain[2].array) > 0.7


def test_a_mask_and_a_channel_on_other_grids(spaem, tmp_path, brain, input_paths, output_path):
    spaem("tissue", *input_paths[:2], "--contrast", "t1", "t2", "--mask", input_paths[2], "-o", output_path)
    expected = read_voxels(output_path)
    flipped = brain[1].cropped((slice(1, None), slice(None, None, -1), slice(None)))
    offset_mask = Image(brain[2].array, brain[2].affine + np.outer([1, 1, 1, 0], [0, 0, 0, 2e-7]))
    t2, mask = save_image(tmp_path / "b.nrrd", flipped), save_image(tmp_path / "m.nrrd", offset_mask)
    spaem("tissue", input_paths[0], t2, "--contrast", "t1", "t2", "--mask", mask, "-o", output_path)
    assert compute_min_dice(read_voxels(output_path), expected) >= 0.99
    distant_mask = save_image(
        tmp_path / "far.nrrd", Image(brain[2].array, brain[2].affine + np.outer([1, 0, 0, 0], [0, 0, 0, 900]))
    )
    assert str(distant_mask) in spaem.refuses("tissue", input_paths[0], "--mask", distant_mask, "-o", output_path)


def test_a_stated_spacing_moves_the_mask_with_the_image(spaem, tmp_path, brain, reference_labels, output_path):
    unit_affine = brain[0].affine * [1 / 3, 1 / 3, 1 / 3, 1]
    t1, mask = (save_image(tmp_path / f"{index}.nrrd", Image(brain[index].array, unit_affine)) for index in (0, 2))
    report = spaem("tissue", t1, "--mask", mask, "--spacing", 3, 3, 3, "-o", output_path)
    assert compute_min_dice(read_voxels(output_path), reference_labels) >= 0.99
    assert report["total"]["volume_ml"] == pytest.approx(np.count_nonzero(reference_labels) * 0.027)


def test_nan_in_nifti_is_left_out(spaem, tmp_path, brain, input_paths, output_path):
    holes = (np.random.default_rng(0).random(brain[0].shape) < 0.01) & (brain[2].array != 0)
    path = save_image(tmp_path / "a.nii.gz", brain[0], np.where(holes, np.nan, brain[0].array))
    report = spaem("tissue", path, "--mask", input_paths[2], "-o", output_path)
    assert not read_voxels(output_path)[holes].any()
    assert holes.sum() in report["details"].values()


def test_an_early_stop_is_reported(spaem, tmp_path, output_path):
    (biased,), _ = brain_phantom(1, spacing=3, whole_head=False, bias=0.8)
    path = save_image(tmp_path / "biased.nrrd", biased)
    converged, early = (
        spaem("tissue", path, "-o", output_path),
        spaem("tissue", path, "--iterations", 1, "-o", output_path),
    )
    assert early["details"]["iterations"] < converged["details"]["iterations"]
    assert (converged["details"]["stop_reason"], early["details"]["stop_reason"]) == ("converged", "iteration limit")
    assert "unconverged" in get_flag_codes(early)


def test_an_empty_mask_and_a_constant_image_are_named(spaem, tmp_path, brain, input_paths, output_path):
    blank = save_image(tmp_path / "blank.nrrd", brain[2], 0 * brain[2].array)
    assert str(blank) in spaem.refuses("tissue", input_paths[0], "--mask", blank, "-o", output_path)
    assert str(blank) in spaem.refuses("tissue", blank, "--mask", input_paths[2], "-o", output_path)
    assert not output_path.exists()

"""Labelmaps and segmentations, read, written and paired with their images."""

import numpy as np
import pytest
import SimpleITK

from commands.support import get_ijk_to_lps, read_voxels, save_image, save_segmentation, save_series
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files import find_cases, match_labels, read_case, read_labels, read_mask, write_labels
from spaem.files.writing import write_atomically


@pytest.fixture
def organ_masks(noise):
    """A gland, a lesion that overlaps it, and a bladder apart from both."""
    masks = np.zeros((3, *noise.shape), bool)
    masks[0, 1:5, 5:20, 5:25] = masks[1, 2:4, 15:24, 10:15] = masks[2, 1:5, 5:20, 30:38] = True
    return masks


@pytest.mark.parametrize(("inside", "outside", "value"), [(255, 0, 255), (1.0, 0, 1), (0.9999, np.nan, 1), (0.4, 0, 1)])
def test_masks_stored_in_other_ways(tmp_path, noise, organ_masks, inside, outside, value):
    path = save_image(tmp_path / "mask.nrrd", noise, np.where(organ_masks[0], inside, outside))
    assert np.array_equal(read_labels(path)[0].array, organ_masks[0] * value)
    assert np.array_equal(read_mask(path).array, organ_masks[0])


def test_mask_painted_in_one_colour(tmp_path, noise, organ_masks):
    painted = (organ_masks[0, 2:3, ..., None] * [255, 0, 0]).astype(np.uint8)
    assert np.array_equal(
        read_labels(save_image(tmp_path / "a.png", noise, painted))[0].array != 0, organ_masks[0, 2:3]
    )
    painted[organ_masks[2, 2:3]] = [0, 255, 0]
    with pytest.raises(InputError, match="several colours"):
        read_labels(save_image(tmp_path / "a.png", noise, painted))


@pytest.mark.parametrize("scale", [1 / 255, -1.0])
def test_image_is_not_taken_for_labels(tmp_path, noise, scale):
    with pytest.raises(InputError, match="not a labelmap"):
        read_labels(save_image(tmp_path / "a.nrrd", noise, noise.array * scale))


def test_layers_that_do_not_overlap_get_distinct_values(tmp_path, noise, organ_masks):
    path = save_segmentation(
        tmp_path / "a.seg.nrrd", noise, [("Gland", 0, 1, organ_masks[0]), ("Bladder", 1, 1, organ_masks[2])]
    )
    labels, names = read_labels(path)
    assert names == {1: "Gland", 2: "Bladder"}
    assert np.array_equal(labels.array, organ_masks[0] + 2 * organ_masks[2])


def test_overlapping_layers_never_take_voxels_from_the_gland_by_default(tmp_path, noise, organ_masks):
    def save_with_name(name):
        return save_segmentation(
            tmp_path / "a.seg.nrrd", noise, [("Lesion", 0, 1, organ_masks[1]), (name, 1, 1, organ_masks[0])]
        )

    assert np.array_equal(read_labels(save_with_name("Prostate"))[0].array, organ_masks[0])
    assert np.array_equal(read_labels(save_with_name("Gland"), ["gland"])[0].array, organ_masks[0])
    assert np.array_equal(read_mask(save_with_name("Gland")).array, organ_masks[0] | organ_masks[1])
    with pytest.raises(InputError, match="overlap; choose among 'Lesion', 'Gland'"):
        read_labels(save_with_name("Gland"))
    with pytest.raises(InputError, match="no segment 'Liver'"):
        read_labels(save_with_name("Gland"), ["Liver"])


@pytest.mark.parametrize("suffix", [".seg.nrrd", ".nrrd", ".nii.gz", ".mha"])
def test_written_labels_keep_their_values_and_the_whole_grid(tmp_path, noise, organ_masks, suffix):
    array = 7 * organ_masks[0] + 300 * organ_masks[2]
    write_labels(tmp_path / f"a{suffix}", noise.with_array(array), {7: "Gland", 300: "Bladder"})
    volume = SimpleITK.ReadImage(tmp_path / f"a{suffix}")
    assert np.array_equal(read_voxels(tmp_path / f"a{suffix}"), array)
    assert np.allclose(
        volume.TransformIndexToPhysicalPoint((39, 20, 5)), (get_ijk_to_lps(noise) @ [39, 20, 5, 1])[:3], atol=1e-4
    )


def test_segments_carry_names_colours_and_terminology(tmp_path, noise):
    classes = {1: "CSF", 2: "Grey matter", 3: "White matter", 4: "Prostate", 5: "Zone périphérique | =1\nb"}
    write_labels(tmp_path / "a.seg.nrrd", noise.with_array(noise.array % 6), classes, {"note": "a|b"})
    field = SimpleITK.ReadImage(tmp_path / "a.seg.nrrd").GetMetaData
    for index, code in enumerate([280371009, 389081007, 389080008, 41216001]):
        assert f"~SCT^123037004^Anatomical Structure~SCT^{code}^" in field(f"Segment{index}_Tags")
    assert field("Segment4_Tags").count("|") == 4
    assert len({field(f"Segment{index}_Color") for index in range(5)}) == 5
    assert read_labels(tmp_path / "a.seg.nrrd")[1] == classes


def test_sheared_grid_is_refused_for_nifti(tmp_path, noise):
    sheared = Image(noise.array, noise.affine @ [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    with pytest.raises(InputError, match="sheared"):
        write_labels(tmp_path / "a.nii.gz", sheared, {1: "a"})
    write_labels(tmp_path / "a.nrrd", sheared, {1: "a"})
    assert read_labels(tmp_path / "a.nrrd")[0].same_grid(sheared)


def test_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def write_to_full_disk():
        with write_atomically(tmp_path / "a.csv") as partial:
            partial.write_text("half")
            raise OSError(28, "No space left on device")

    (tmp_path / "a.csv").write_text("old")
    with pytest.raises(InputError, match=r"a\.csv: cannot be written: No space"):
        write_to_full_disk()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def create_files(directory, *names):
    directory.mkdir(exist_ok=True)
    for name in names:
        (directory / name).write_text("x")
    return directory


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("case1.nii.gz", "case1_seg.nii.gz"),
        ("case1.nrrd", "case1.seg.nrrd"),
        ("Case1.MHA", "case1-label.nrrd"),
        ("case1_0000.nii.gz", "case1.nii.gz"),
        ("case1_img.nrrd", "mask_case1.nrrd"),
        ("Case1.mhd", "Case1_segmentation.mhd"),
        ("Ren\u00e9 1.nrrd", "Rene\u0301 1.nrrd"),
    ],
)
def test_usual_pairings(tmp_path, image, labels):
    create_files(tmp_path / "images", image, "case10.nrrd", "case11.nrrd", ".DS_Store", "._case1.nrrd", "Case1.raw")
    create_files(tmp_path / "labels", labels, ".DS_Store", "README.txt")
    (case,) = find_cases(tmp_path / "labels", tmp_path / "images")
    assert (case.image.name, case.labels.name, case.problem) == (image, labels, "")


def test_images_and_labels_in_one_directory(tmp_path):
    create_files(tmp_path, "case10.nii.gz", "case10_seg.nii.gz", "case2.nii.gz", "case2_seg.nii.gz", "case3.nii.gz")
    for images in (None, tmp_path):
        assert [case.image.name for case in find_cases(tmp_path, images)] == ["case2.nii.gz", "case10.nii.gz"]


def test_each_unusable_case_has_its_reason(tmp_path):
    create_files(tmp_path / "images", "a.nrrd", "a.mha", "c.nrrd")
    create_files(tmp_path / "labels", "a.nrrd", "b.nrrd", "c.nrrd", "c_seg.mha")
    problems = [case.problem for case in find_cases(tmp_path / "labels", tmp_path / "images")]
    for problem, cause in zip(problems, ["both match", "no image", "also for c", "also for c"], strict=True):
        assert cause in problem


def test_series_directory_pairs_by_its_name(tmp_path, noise, organ_masks):
    save_series(tmp_path / "images" / "a", noise)
    save_image(tmp_path / "labels" / "a.nrrd", noise, organ_masks[0].view(np.uint8))
    case, _ = read_case(*find_cases(tmp_path / "labels", tmp_path / "images"))
    assert case.image.same_grid(case.labels)


def test_images_train_only_at_a_stated_spacing(tmp_path, noise, organ_masks):
    save_image(tmp_path / "a.jpg", noise)
    save_image(tmp_path / "a_mask.png", noise, organ_masks[0, 2:3].view(np.uint8) * 255)
    with pytest.raises(InputError, match="state the spacing"):
        read_case(*find_cases(tmp_path))
    case, _ = read_case(*find_cases(tmp_path), spacing=[0.2, 0.2])
    assert case.image.same_grid(case.labels)
    assert case.labels.spacing[2] == 0.2


def test_segments_are_matched_by_name_whatever_their_values(tmp_path, noise, organ_masks):
    for name, gland, bladder in (("a", 1, 2), ("b", 1, 2), ("c", 2, 1)):
        segments = [
            ("Gland" if gland == 1 else "gland", 0, gland, organ_masks[0]),
            ("Bladder", 0, bladder, organ_masks[2]),
        ]
        save_segmentation(tmp_path / f"{name}.seg.nrrd", noise, segments)
    cases, names = match_labels(*zip(*map(read_case, find_cases(tmp_path)), strict=True))
    assert names == {1: "Gland", 2: "Bladder"}
    assert all(np.array_equal(case.labels.array, organ_masks[0] + 2 * organ_masks[2]) for case in cases)


def test_compare_matches_segments_by_name(spaem, tmp_path, noise, organ_masks):
    result = save_segmentation(
        tmp_path / "a.seg.nrrd", noise, [("A", 0, 1, organ_masks[0]), ("B", 0, 2, organ_masks[2])]
    )
    reference = save_segmentation(
        tmp_path / "b.seg.nrrd", noise, [("B", 0, 1, organ_masks[2]), ("A", 0, 2, organ_masks[0])]
    )
    assert [label["dice"] for label in spaem("compare", result, reference)["labels"].values()] == [1, 1]
    gland = save_image(tmp_path / "c.mha", noise, organ_masks[0] * 255.0)
    assert spaem("compare", gland, reference, "--segment", "A")["dice"] == 1
    expected = 2 * organ_masks[0].sum() / (2 * organ_masks[0].sum() + organ_masks[2].sum())
    assert spaem("compare", gland, reference)["dice"] == pytest.approx(expected)

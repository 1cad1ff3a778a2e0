"""`spaem prior` and `spaem validate`, from folders of outlined cases."""

import csv
import json

import numpy as np
import pytest

from commands.support import compute_dice, read_voxels, save_image, save_segmentation
from spaem.core.image import Image
from spaem.files import read_image

RADII = (10, 11, 12, 13)


@pytest.fixture
def directory(tmp_path):
    """Bright balls in two halves, labelled 3 and 7."""
    offsets = 2.0 * (np.indices((20, 20, 20)) - 9.5)
    for radius in RADII:
        labels = (np.linalg.norm(offsets, axis=0) < radius) * np.where(offsets[1] < 0, 3, 7).astype(np.uint8)
        image = 20.0 * labels + np.random.default_rng(radius).normal(50, 4, labels.shape)
        grid = Image.from_ijk(labels, np.diag([-2, -2, 2, 1]))
        save_image(tmp_path / "labels" / f"ball {radius}_seg.nii.gz", grid)
        save_image(tmp_path / "images" / f"ball {radius}.nrrd", grid, image)
    return tmp_path


def test_prior_keeps_its_label_values_and_exports_its_probabilities(spaem, directory):
    options = ["--name", "3=Front", "--name", "7=Back", "--volumes", directory / "p.nrrd"]
    summary = spaem("prior", directory / "labels", "-o", directory / "p.npz", *options)
    assert (summary["cases"], summary["classes"]) == (4, {"3": "Front", "7": "Back"})
    front = read_image(directory / "p_front.nrrd")
    mean = np.mean([np.count_nonzero(read_voxels(path) == 3) * 8 for path in (directory / "labels").iterdir()])
    assert front.array.sum() * front.voxel_mm3 == pytest.approx(mean, rel=0.05)
    report = spaem(
        "segment", directory / "images" / "ball 12.nrrd", "--prior", directory / "p.npz", "-o", directory / "a.mha"
    )
    assert [part["name"] for part in report["structures"]] == ["Front", "Back"]
    truth = read_voxels(directory / "labels" / "ball 12_seg.nii.gz")
    assert min(compute_dice(read_voxels(directory / "a.mha") == value, truth == value) for value in (3, 7)) > 0.9


def test_masks_in_different_forms_give_the_same_prior(spaem, directory):
    for number, path in enumerate(sorted((directory / "labels").iterdir())):
        grid = read_image(path)
        mask = grid.array != 0
        save_image(directory / "clean" / f"{number}.nrrd", grid, mask.view(np.uint8))
        if number == 0:
            save_segmentation(
                directory / "mixed" / "0.seg.nrrd", grid, [("x", 0, 1, ~mask | mask), ("prostate", 1, 1, mask)]
            )
        else:
            save_image(directory / "mixed" / f"{number}.mha", grid, mask * [1.0, 255, 1][number - 1])
    for name in ("clean", "mixed"):
        spaem("prior", directory / name, "-o", directory / f"{name}.npz", "--volumes", directory / f"{name}.nrrd")
    assert np.array_equal(read_voxels(directory / "clean.nrrd"), read_voxels(directory / "mixed.nrrd"))


def test_unusable_case_stops_the_build_unless_it_may_be_left_out(spaem, directory):
    (directory / "labels" / "ball 11_seg.nii.gz").write_text("broken")
    assert "ball 11_seg.nii.gz" in spaem.refuses("prior", directory / "labels", "-o", directory / "p.npz")
    assert not (directory / "p.npz").exists()
    status, stdout, stderr = spaem.run("prior", directory / "labels", "-o", directory / "p.npz", "--skip-unusable")
    assert (status, stdout.splitlines()[0]) == (0, "Cases: 3")
    assert "ball 11_seg.nii.gz" in stderr


def test_corrupt_prior_and_one_from_a_newer_version(spaem, directory):
    spaem("prior", directory / "labels", "-o", directory / "p.npz")
    content = (directory / "p.npz").read_bytes()
    (directory / "cut.npz").write_bytes(content[: len(content) // 2])
    with np.load(directory / "p.npz") as arrays:
        header = json.loads(arrays["header"].item()) | {"format": 99}
        np.savez(directory / "newer.npz", **dict(arrays) | {"header": json.dumps(header)})
    for name, cause in (("cut.npz", "damaged"), ("newer.npz", "newer SpAEM")):
        message = spaem.refuses(
            "segment", directory / "images" / "ball 12.nrrd", "--prior", directory / name, "-o", directory / "a.mha"
        )
        assert name in message
        assert cause in message


def test_validation_scores_each_case_with_its_own_box(spaem, directory):
    def atlas_scores(*options):
        spaem(
            "validate",
            directory / "labels",
            "--images",
            directory / "images",
            "--labels-only",
            "-o",
            directory / "s.csv",
            *options,
        )
        rows = csv.DictReader((directory / "s.csv").read_text().splitlines())
        return {row["case"]: float(row["dice"]) for row in rows if row["method"] == "atlas"}

    lines = [
        f"ball {radius}.nrrd;{-19 - radius};{-19 - radius};{19 - radius};{radius - 19};{radius - 19};{19 + radius}"
        for radius in RADII
    ]
    (directory / "boxes.csv").write_text("\n".join(["Case;R0;A0;S0;R1;A1;S1", *lines[::-1]]))
    unaided, boxed = atlas_scores(), atlas_scores("--boxes", directory / "boxes.csv")
    assert list(boxed) == [f"ball {radius}" for radius in RADII]
    assert min(boxed.values()) > min(unaided.values()) + 0.05
    (directory / "boxes.csv").write_text("\n".join(["Case;R0;A0;S0;R1;A1;S1", *lines[1:]]))
    options = ["--images", directory / "images", "--boxes", directory / "boxes.csv"]
    assert "no box for ball 10" in spaem.refuses("validate", directory / "labels", *options)
    assert "--images" in spaem.refuses("validate", directory / "labels")

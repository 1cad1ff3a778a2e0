import csv

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from commands.exports import STUDY, list_dciodvfy_errors
from commands.support import compute_dice, get_flag_codes, make_ultrasound_region, read_voxels, save_dicom, save_image
from spaem.batch import find_jobs
from spaem.core.image import AXIAL, Image
from spaem.files import read_image, write_labels
from spaem.files.stills import parse_view_name
from spaem.measure.pair import VIEWS
from spaem.phantoms.ultrasound import ultrasound_phantom
from stills import extract_still


class Exam:
    """One gland in two stills of different scales."""

    def __init__(self):
        phantoms = [
            ultrasound_phantom(3, spacing=steps, typical=True, end_fire=True)
            for steps in ((0.5, 0.5, 2), (2, 0.6, 0.6))
        ]
        self.images, self.truths = zip(
            *(extract_still(*one, view) for one, view in zip(phantoms, VIEWS, strict=True)), strict=True
        )
        self.volume = np.count_nonzero(phantoms[0][1].array) * phantoms[0][1].voxel_mm3 / 1000

    def files(self, directory, names=("t.nrrd", "s.nrrd")):
        return [save_image(directory / name, image) for name, image in zip(names, self.images, strict=True)]

    def dicom(self, path, number, frames=None, **fields):
        image = self.images[number]
        frames, scale = image.array if frames is None else frames, make_ultrasound_region(*image.spacing[1:])
        return save_dicom(path, frames, SequenceOfUltrasoundRegions=[scale], **STUDY | fields)

    def screen(self, path, order=(0, 1)):
        images = [self.images[number] for number in order]
        frame = np.zeros((1, max(one.shape[1] for one in images), sum(one.shape[2] + 10 for one in images)), np.uint8)
        regions, left = [], 0
        for image in images:
            _, rows, columns = image.shape
            frame[:, :rows, left : left + columns] = image.array
            corners = {"MinX0": left, "MinY0": 0, "MaxX1": left + columns - 1, "MaxY1": rows - 1}
            regions.append(
                make_ultrasound_region(*image.spacing[1:], **{f"RegionLocation{k}": at for k, at in corners.items()})
            )
            left += columns + 10
        return save_dicom(path, frame, SequenceOfUltrasoundRegions=regions, **STUDY)


@pytest.fixture(scope="module")
def exam():
    return Exam()


@pytest.fixture(scope="module")
def side_fire():
    phantoms = [ultrasound_phantom(3, spacing=steps, typical=True) for steps in ((0.45, 0.45, 3), (3, 0.45, 0.45))]
    return [extract_still(*one, view)[0].array[0].astype(np.uint8) for one, view in zip(phantoms, VIEWS, strict=True)]


def test_two_stills_give_a_volume_and_labels_on_each_grid(spaem, exam, tmp_path):
    first, second = exam.files(tmp_path)
    page = tmp_path / "report.html"
    report = spaem("segment", first, "--sagittal", second, "--psa", 6, "-o", tmp_path / "o.nii.gz", "--report", page)
    total = report["total"]
    assert (report["flags"], report["views"]) == ([], list(VIEWS))
    assert total["volume_ml"] == pytest.approx(exam.volume, rel=0.2)
    assert total["volume_range_ml"][0] < exam.volume < total["volume_range_ml"][1]
    assert total["psa_density"] == pytest.approx(6 / total["volume_ml"])
    for name, truth in zip(("o.nii.gz", "o_sagittal.nii.gz"), exam.truths, strict=True):
        assert compute_dice(read_voxels(tmp_path / name), truth.array) > 0.85
        assert read_image(tmp_path / name).same_grid(truth)
    assert f"{total['volume_ml']:.1f}" in page.read_text()

    swapped = spaem("segment", second, "--sagittal", first, "-o", tmp_path / "r.nrrd")
    assert swapped["total"]["volume_ml"] == pytest.approx(total["volume_ml"])
    assert "--view transverse" in swapped["notes"][0]
    assert np.array_equal(read_voxels(tmp_path / "r_transverse.nrrd"), read_voxels(tmp_path / "o.nii.gz"))


def test_each_picture_has_its_own_points_and_spacing(spaem, exam, tmp_path):
    first, second = exam.files(tmp_path)
    uncalibrated_paths = exam.files(tmp_path, ("t.png", "s.png"))
    output = ("-o", tmp_path / "o.nrrd")
    baseline = spaem("segment", first, "--sagittal", second, *output)
    ends = np.array(baseline["diameters"]["length"]["ends"])
    corrected = spaem(
        "segment", first, "--sagittal", second, "--sagittal-point", *(1.1 * ends[1] - 0.1 * ends[0]), *output
    )
    assert corrected["total"]["length_mm"] > 1.05 * baseline["total"]["length_mm"]
    assert corrected["total"]["width_mm"] == baseline["total"]["width_mm"]

    uncalibrated_report = spaem("segment", first, "--sagittal", uncalibrated_paths[1], "--view", "transverse", *output)
    assert ("uncalibrated" in get_flag_codes(uncalibrated_report), uncalibrated_report["total"]["volume_ml"]) == (
        True,
        None,
    )
    assert any(flag["message"].startswith("Sagittal picture: No sizes") for flag in uncalibrated_report["flags"])
    for arguments in (
        (first, "--sagittal", uncalibrated_paths[1], "--spacing", 0.6, 0.6),
        (uncalibrated_paths[0], "--sagittal", second, "--spacing", 0.5, 0.5),
        (
            uncalibrated_paths[0],
            "--sagittal",
            uncalibrated_paths[1],
            "--spacing",
            0.5,
            0.5,
            "--sagittal-spacing",
            0.6,
            0.6,
        ),
    ):
        stated = spaem("segment", *arguments, *output)
        assert (stated["flags"], stated["total"]["volume_ml"]) == (
            [],
            pytest.approx(baseline["total"]["volume_ml"], rel=0.01),
        )


def test_invalid_pair_reports_its_cause_and_no_volume(spaem, exam, sweep, tmp_path):
    first, output = exam.files(tmp_path)[0], ("-o", tmp_path / "o.nrrd")
    mirrored = save_image(tmp_path / "m.nrrd", exam.images[0], exam.images[0].array[..., ::-1])
    for other, code in ((first, "same-picture"), (mirrored, "same-view")):
        report = spaem("segment", first, "--sagittal", other, *output)
        assert (report["flags"][0]["code"], report["total"]["volume_ml"]) == (code, None)
    output = ("-o", tmp_path / "never.nrrd")
    whole = save_image(tmp_path / "sweep.nrrd", sweep[0])
    assert "sweep.nrrd: is a 3D image" in spaem.refuses("segment", first, "--sagittal", whole, *output)
    first_patient, second_patient = exam.dicom(tmp_path / "A", 0), exam.dicom(tmp_path / "B", 1, PatientID="P8")
    assert "different patients: their IDs differ" in spaem.refuses(
        "segment", first_patient, "--sagittal", second_patient, *output
    )
    assert not list(tmp_path.glob("never*"))


def test_a_split_screen_and_a_frame_of_a_cine_loop_are_pairs_too(spaem, exam, tmp_path):
    output, first = ("-o", tmp_path / "o.nrrd"), exam.dicom(tmp_path / "A", 0)
    expected = spaem("segment", first, "--sagittal", exam.dicom(tmp_path / "B", 1), *output)["total"]["volume_ml"]
    still = exam.images[1].array
    cine_loop = exam.dicom(tmp_path / "film", 1, np.concatenate([still[:, ::-1], still, still * 0]))
    screen, swapped = exam.screen(tmp_path / "screen"), exam.screen(tmp_path / "swapped", (1, 0))
    for arguments in (
        [screen],
        [swapped],
        [screen, "--sagittal", screen],
        [first, "--sagittal", cine_loop, "--sagittal-frame", 2],
    ):
        report = spaem("segment", *arguments, *output)
        assert (report["flags"], report["total"]["volume_ml"]) == ([], pytest.approx(expected, rel=0.05))
    assert "has no frame 4" in spaem.refuses("segment", first, "--sagittal", cine_loop, "--sagittal-frame", 4, *output)
    assert spaem("segment", screen, "--pane", 1, *output)["total"]["volume_ml"] is None
    twice = spaem("segment", exam.screen(tmp_path / "twice", (0, 0)), *output)
    assert (get_flag_codes(twice), twice["is_2d"]) == ({"split-screen"}, True)


def test_a_blank_second_pane_leaves_the_first_its_area(spaem, exam, tmp_path):
    screen = pydicom.dcmread(path := exam.screen(tmp_path / "screen"))
    screen.PixelData = (screen.pixel_array * (np.arange(screen.Columns) < exam.images[0].shape[2])).tobytes()
    screen.save_as(path)
    assert spaem("segment", path, "-o", tmp_path / "o.nrrd")["total"]["area_mm2"] > 800


def test_stills_that_lie_in_their_true_planes_give_the_same_volume(spaem, exam, tmp_path):
    first, second = exam.files(tmp_path)
    expected = spaem("segment", first, "--sagittal", second, "-o", tmp_path / "o.nrrd")["total"]["volume_ml"]
    still = exam.images[1]
    affine = still.affine.copy()
    affine[:3, :3] = AXIAL * still.spacing[::-1]
    save_image(second, Image(still.array.transpose(2, 1, 0), affine))
    report = spaem("segment", first, "--sagittal", second, "-o", tmp_path / "o.nrrd", "--report", tmp_path / "r.html")
    assert report["total"]["volume_ml"] == pytest.approx(expected, rel=0.03)
    assert read_voxels(tmp_path / "o_sagittal.nrrd").shape == still.shape[::-1]


def test_a_screenshot_of_two_fans_is_a_pair(spaem, exam, tmp_path):
    phantom = ultrasound_phantom(3, spacing=0.7, typical=True, end_fire=True)
    first, second = (extract_still(*phantom, view)[0] for view in VIEWS)
    frame = np.concatenate([first.array, np.zeros_like(first.array[..., :8]), second.array], axis=2)
    path = save_image(tmp_path / "screen.png", first, frame)
    arguments = (path, "--spacing", 0.7, 0.7, "-o", tmp_path / "o.nrrd")
    assert spaem("segment", *arguments)["total"]["volume_ml"] == pytest.approx(exam.volume, rel=0.2)
    assert not read_voxels(tmp_path / "o_sagittal.nrrd")[..., : first.shape[2]].any()


@pytest.mark.parametrize("swapped", [1, -1])
def test_a_banner_a_grey_bar_and_a_menu_change_no_measurement_of_a_side_fire_pair(spaem, side_fire, tmp_path, swapped):
    def total(pictures, suffix):
        paths = [tmp_path / f"{n}.{suffix}" for n in range(len(pictures))]
        for path, picture in zip(paths, pictures, strict=True):
            sitk.WriteImage(sitk.GetImageFromArray(picture), path)
        second = ("--sagittal", paths[1]) if paths[1:] else ()
        report = spaem("segment", paths[0], *second, "--spacing", 0.45, 0.45, "-o", tmp_path / "o.nrrd")
        assert report["flags"] == []
        return [report["total"][key] for key in ("volume_ml", "width_mm", "height_mm", "length_mm")]

    def screen(picture, menu):
        frame = np.pad(picture, ((50, 30), (60, 70)))
        frame[:24], frame[6:16, 6:150:3], frame[50:150, 8:18] = 70, 255, np.linspace(255, 0, 100)[:, None]
        frame[40:140, -40:] = menu
        return frame

    expected = pytest.approx(total(side_fire, "png"), rel=0.06)
    pictures = [one[::swapped, ::swapped] for one in side_fire]
    assert total([screen(one, 0) for one in pictures], "jpg") == expected
    assert total([screen(one, 90) for one in pictures], "png") == expected
    rows = max(map(len, pictures))
    both = np.hstack([np.pad(one, ((0, rows - len(one)), (0, 20))) for one in pictures[::-1]])
    assert total([screen(both, 0)], "png") == expected


@pytest.mark.parametrize("study", ["2.25.77", "2.25.99"])
def test_one_sr_has_the_measurements_and_each_diameter_on_its_own_picture(spaem, exam, tmp_path, study):
    first, second = exam.dicom(tmp_path / "A", 0), exam.dicom(tmp_path / "B", 1, StudyInstanceUID=study)
    total = spaem("segment", first, "--sagittal", second, "-o", tmp_path / "o.nrrd", "--dicom", tmp_path / "out")[
        "total"
    ]
    (path,) = (tmp_path / "out").glob("sr-*")
    (group,) = highdicom.sr.srread(path).content.get_image_measurement_groups()
    found = {one.name.meaning: one for one in group.get_measurements()}
    assert found["Volume"].value == pytest.approx(total["volume_ml"], rel=1e-4)
    copies = {one.SOPInstanceUID: one for one in map(pydicom.dcmread, (tmp_path / "out").glob("series-*/*"))}
    for name, original in (("Width", first), ("Height", second), ("Length", second)):
        (line,) = found[name].referenced_coordinates
        picture = copies[line.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID]
        assert picture.SourceImageSequence[0].ReferencedSOPInstanceUID == pydicom.dcmread(original).SOPInstanceUID
        length = np.linalg.norm(np.diff(line.value, axis=0)) * picture.PixelSpacing[0]
        assert length == pytest.approx(total[f"{name.lower()}_mm"], rel=1e-3)
    assert len(list((tmp_path / "out").glob("seg-*"))) == 2
    assert all("ROIVolume" not in pydicom.dcmread(one).StructureSetROISequence[0] for one in path.parent.glob("rt*"))
    assert list_dciodvfy_errors(path) == []


@pytest.mark.parametrize(
    ("name", "view", "rest"),
    [("p1_TRANS", "transverse", "p1"), ("p1sag", "sagittal", "p1"), ("Sag 7", "sagittal", "7"),
     ("SmithAxial", "transverse", "Smith"), ("Long-trv-2", "transverse", "Long-2"), ("Maxwell", "", "Maxwell")],
)  # fmt: skip
def test_a_name_states_a_view(name, view, rest):
    assert parse_view_name(name) == (view, rest)


def test_a_batch_finds_pairs_by_name_and_leaves_sweeps_apart(exam, sweep, tmp_path):
    root = tmp_path / "in"
    exam.files(root, ("a_trans.nrrd", "a_sag.nrrd"))
    exam.files(root, ("transverse/b.png", "sagittal/b.png"))
    for number, name in enumerate(("c/TRV.dcm", "c/LONG.dcm")):
        exam.dicom(root / name, number, SeriesInstanceUID="2.25.5")
    for name in ("d_ax.nrrd", "d_sag.nrrd"):
        save_image(root / name, sweep[0])
    save_image(root / "e_trans.nrrd", exam.images[0])
    jobs = find_jobs("segment", root, tmp_path / "out")
    assert {job.name: [path.relative_to(root).as_posix() for path in job.get_input_paths()] for job in jobs} == {
        "a": ["a_trans.nrrd", "a_sag.nrrd"], "b": ["transverse/b.png", "sagittal/b.png"],
        "c": ["c/TRV.dcm", "c/LONG.dcm"],
        "d_ax": ["d_ax.nrrd"], "d_sag": ["d_sag.nrrd"], "e_trans": ["e_trans.nrrd"],
    }  # fmt: skip


def test_a_batch_measures_listed_pairs_resumes_and_keeps_an_edit_of_the_second(spaem, exam, tmp_path):
    first, second = exam.files(tmp_path, ("t.nrrd", "s.png"))
    table, out = tmp_path / "cases.csv", tmp_path / "out"
    headings = "Case,Transverse,Sagittal,PSA,Sagittal spacing i,Sagittal spacing j"
    table.write_text(f"{headings}\nP,t.nrrd,s.png,6,0.6,0.6\nP_sagittal,t.nrrd,,,,\n")
    batch = ("batch", "segment", table, "-o", out, "-j", 1, "--view", "transverse")
    alone = spaem(
        "segment", first, "--sagittal", second, "--spacing", 0.6, 0.6, "--view", "transverse", "-o", tmp_path / "o.nrrd"
    )
    row, clash = spaem(*batch, status=1)["rows"]
    assert (row["volume_ml"], row["psa_ng_ml"]) == (pytest.approx(alone["total"]["volume_ml"]), 6)
    assert "same name" in clash["error"]
    assert next(csv.DictReader((out / "results.csv").read_text().splitlines()))["volume_low_ml"]
    assert spaem(*batch, status=1)["reused"] == 1

    path = out / row["second_segmentation"]
    labels = read_image(path)
    shorter = labels.array * (np.arange(labels.shape[2]) > np.nonzero(labels.array)[2].min() + 8)
    write_labels(path, labels.with_array(shorter.astype(np.uint8)), {1: "Prostate"})
    edited = spaem(*batch, status=1)["rows"][0]
    assert "edited" in edited["flags"]
    assert edited["length_mm"] < row["length_mm"] - 3
    assert edited["volume_ml"] < row["volume_ml"]
    assert np.array_equal(read_voxels(path), shorter)
    spaem(*batch, "--alpha", 0.7, status=1)
    assert np.array_equal(read_voxels(out / "P_sagittal.kept-1.seg.nrrd"), shorter)

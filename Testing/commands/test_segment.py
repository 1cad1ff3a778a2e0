"""`spaem segment` on the scans that people have, and in the situations in which other tools failed them."""

import json

import numpy as np
import pytest

from commands.support import (
    compute_dice,
    get_flag_codes,
    make_ultrasound_region,
    randomize_storage,
    read_voxels,
    run_subprocess,
    save_dicom,
    save_image,
)
from spaem.core.image import Image, find_bounding_region
from spaem.files import read_image
from spaem.outline import segment


@pytest.fixture(scope="module")
def baseline_labels(sweep):
    return segment(sweep[0]).labels().array


@pytest.fixture
def scan_path(tmp_path, sweep):
    return save_image(tmp_path / "scan.nrrd", sweep[0])


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.nrrd"


def get_box_corners(labels):
    corner_points = labels.cropped(find_bounding_region(labels.array)).corners
    return [*corner_points.min(axis=0), *corner_points.max(axis=0)]


def test_report_describes_the_file_that_is_written(spaem, sweep, baseline_labels, scan_path, output_path):
    report = spaem("segment", scan_path, "--psa", 6, "-o", output_path)
    assert np.array_equal(read_voxels(output_path), baseline_labels)
    assert compute_dice(baseline_labels, sweep[1].array) > 0.8
    volume = np.count_nonzero(baseline_labels) * 0.7 * 0.7 * 2 / 1000
    assert report["total"]["volume_ml"] == pytest.approx(volume, rel=1e-4)
    assert report["total"]["psa_density"] == pytest.approx(6 / volume, rel=1e-4)
    assert not report["flags"]
    assert report["details"]["iterations"] >= 1


@pytest.mark.parametrize("seed", range(6))
def test_geometry_voxel_type_and_intensity_scale_change_nothing(spaem, tmp_path, sweep, baseline_labels, seed):
    image, suffix, restore_order = randomize_storage(sweep[0], seed)
    output_path = tmp_path / f"out{suffix}"
    spaem("segment", save_image(tmp_path / f"scan{suffix}", image), "-o", output_path)
    assert read_image(output_path).same_grid(image)
    assert compute_dice(restore_order(read_voxels(output_path)), baseline_labels) >= 0.99


def test_negative_intensities(spaem, tmp_path, sweep, baseline_labels, output_path):
    spaem(
        "segment", save_image(tmp_path / "a.nrrd", sweep[0], sweep[0].array.astype(np.int16) - 128), "-o", output_path
    )
    assert compute_dice(read_voxels(output_path), baseline_labels) >= 0.99


def test_text_burned_in_outside_the_fan(spaem, tmp_path, sweep, baseline_labels, output_path):
    screen = np.pad(sweep[0].array, [(0, 0), (16, 16), (24, 24)])
    letters = 255 * (np.random.default_rng(0).random((7, 80)) < 0.5)
    screen[:, 3:10, 5:85] = letters
    screen[:, 20:100, 4:11] = letters.T
    spaem("segment", save_image(tmp_path / "a.nrrd", sweep[0], screen), "-o", output_path)
    assert compute_dice(read_voxels(output_path)[:, 16:-16, 24:-24], baseline_labels) >= 0.99


def test_colour_frames_in_ultrasound_dicom(spaem, tmp_path, sweep, baseline_labels, output_path):
    frames = np.stack([sweep[0].array] * 3, axis=-1)
    path = save_dicom(
        tmp_path / "US1", frames, SequenceOfUltrasoundRegions=[make_ultrasound_region(0.7, 0.7)], SpacingBetweenSlices=2
    )
    assert spaem("segment", path, "-o", output_path)["total"]["volume_ml"] == pytest.approx(
        baseline_labels.sum() * 0.98e-3, rel=0.02
    )
    assert compute_dice(read_voxels(output_path), baseline_labels) >= 0.99


@pytest.mark.parametrize("form", ["film", "millimetre voxels"])
def test_no_millilitres_from_a_lost_calibration_until_it_is_stated(
    spaem, tmp_path, sweep, baseline_labels, output_path, form
):
    fine = sweep[0].array.repeat(3, axis=1).repeat(3, axis=2)
    if form == "film":
        path = save_dicom(
            tmp_path / "a.dcm",
            fine,
            SequenceOfUltrasoundRegions=[make_ultrasound_region(0.7 / 3, 0.7 / 3)],
            FrameTime=33,
        )
    else:
        path = save_image(tmp_path / "a.nrrd", Image.from_ijk(fine, np.diag([-1, -1, 1, 1])))
    report = spaem("segment", path, "-o", output_path)
    assert (report["total"]["volume_ml"], report["total"]["ellipsoid_ml"]) == (None, None)
    assert "uncalibrated" in get_flag_codes(report)
    assert read_voxels(output_path).shape == fine.shape
    calibrated_report = spaem("segment", path, "--spacing", 0.7 / 3, 0.7 / 3, 2, "-o", output_path)
    assert calibrated_report["total"]["volume_ml"] == pytest.approx(baseline_labels.sum() * 0.98e-3, rel=0.1)


def test_step_alone_completes_a_calibration_and_never_invents_one(
    spaem, tmp_path, sweep, baseline_labels, scan_path, output_path
):
    cine_loop = save_dicom(
        tmp_path / "a.dcm", sweep[0].array, SequenceOfUltrasoundRegions=[make_ultrasound_region(0.7, 0.7)]
    )
    report = spaem("segment", cine_loop, "--step", 2, "-o", output_path)
    assert report["total"]["volume_ml"] == pytest.approx(baseline_labels.sum() * 0.98e-3, rel=0.02)
    uncalibrated_path = save_dicom(tmp_path / "b.dcm", sweep[0].array)
    assert spaem("segment", uncalibrated_path, "--step", 2, "-o", output_path)["total"]["volume_ml"] is None
    assert "width and height" in spaem.refuses("segment", uncalibrated_path, "--spacing", 0.7, "-o", output_path)
    assert "respaced" in get_flag_codes(spaem("segment", scan_path, "--spacing", 0.6, 0.6, 2, "-o", output_path))


def test_one_frame_has_an_area_and_never_a_volume(spaem, tmp_path, sweep, output_path):
    middle = int(sweep[1].array.sum(axis=(1, 2)).argmax())
    path = save_image(tmp_path / "frame.png", sweep[0], sweep[0].array[middle : middle + 1])
    assert spaem("segment", path, "-o", output_path)["total"]["area_mm2"] is None
    total = spaem("segment", path, "--spacing", 0.7, 0.7, "--psa", 4, "-o", output_path)["total"]
    assert total["area_mm2"] == pytest.approx(np.count_nonzero(read_voxels(output_path)) * 0.49)
    assert (total["volume_ml"], total["ellipsoid_ml"], total["psa_density"]) == (None, None, None)
    assert compute_dice(read_voxels(output_path)[0], sweep[1].array[middle]) > 0.75


def test_gland_cut_off_by_the_edge_has_a_volume_and_a_flag(spaem, tmp_path, sweep, output_path):
    length = find_bounding_region(sweep[1].array)[0]
    retained_region = (slice(0, length.start + (length.stop - length.start) * 7 // 8), slice(None), slice(None))
    report = spaem(
        "segment",
        save_image(tmp_path / "a.nrrd", sweep[0].cropped(retained_region)),
        "--box",
        *get_box_corners(sweep[1]),
        "-o",
        output_path,
    )
    assert "truncated" in get_flag_codes(report)
    assert report["total"]["volume_ml"] == pytest.approx(sweep[1].array[retained_region].sum() * 0.98e-3, rel=0.25)


def test_same_bytes_whatever_the_thread_count(tmp_path, scan_path):
    for threads in "13":
        env = {"SPAEM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        completed = run_subprocess("segment", scan_path, "-o", tmp_path / f"{threads}.seg.nrrd", "--json", env=env)
        assert json.loads(completed.stdout)["total"]["volume_ml"]
    assert (tmp_path / "1.seg.nrrd").read_bytes() == (tmp_path / "3.seg.nrrd").read_bytes()


def test_point_moves_the_outline_to_it(spaem, tmp_path, sweep, baseline_labels, scan_path, output_path):
    centre = np.argwhere(baseline_labels).mean(axis=0).round().astype(int)
    edge = np.flatnonzero(baseline_labels[centre[0], centre[1]])[-1]
    point = sweep[0].to_ras([centre[0], centre[1], edge + 6.5])
    (tmp_path / "points.csv").write_text("r,a,s\n" + ",".join(map(str, point)))
    for option in (["--point", *point], ["--points", tmp_path / "points.csv"]):
        spaem("segment", scan_path, *option, "-o", output_path)
        assert np.flatnonzero(read_voxels(output_path)[centre[0], centre[1]])[-1] == pytest.approx(edge + 6, abs=1)


def test_options_reach_the_method_and_the_optional_outputs_are_written(spaem, tmp_path, sweep, scan_path, output_path):
    names = {"--posterior": "p.nii.gz", "--placed-prior": "xi.mha", "--report": "r.html"}
    extras = [part for option, name in names.items() for part in (option, tmp_path / name)]
    report = spaem(
        "segment",
        scan_path,
        "--preset",
        "paper",
        "--alpha",
        1,
        "--box",
        *get_box_corners(sweep[1]),
        "-o",
        output_path,
        *extras,
    )
    assert (report["settings"]["preset"], report["settings"]["alpha"]) == ("paper", 1)
    assert (read_image(tmp_path / "xi.mha").array > 0.5).sum() * read_image(tmp_path / "xi.mha").voxel_mm3 / 1000 == (
        pytest.approx(report["total"]["volume_ml"], rel=0.1)
    )
    assert 0.5 < read_voxels(tmp_path / "p.nii.gz").max() <= 1
    assert f"{report['total']['volume_ml']:.1f}" in (tmp_path / "r.html").read_text()


def test_any_probability_volume_is_a_prior(spaem, tmp_path, sweep, scan_path, output_path):
    prior = save_image(tmp_path / "prior.nii.gz", sweep[1], sweep[1].array * np.float32(0.9))
    spaem("segment", scan_path, "--prior", prior, "--alpha", 1, "-o", output_path)
    assert compute_dice(read_voxels(output_path), sweep[1].array) > 0.9


def test_bad_input_gets_one_line_that_names_it_and_no_output(spaem, tmp_path, sweep, scan_path):
    image, gland = sweep
    distant_prior = Image(gland.array.astype(np.float32), gland.affine + np.outer([1, 0, 0, 0], [0, 0, 0, 900]))
    (tmp_path / "damaged.npz").write_bytes(b"PK\3\4 and no more")
    (tmp_path / "notes.txt").write_text("a scan")
    output_path = tmp_path / "out" / "a.nrrd"
    for path in (
        tmp_path / "missing.nrrd",
        tmp_path / "notes.txt",
        save_image(tmp_path / "blank.nrrd", image, 0 * image.array),
    ):
        assert str(path) in spaem.refuses("segment", path, "-o", output_path)
    for path in (
        tmp_path / "damaged.npz",
        tmp_path / "missing.npz",
        scan_path,
        save_image(tmp_path / "far.nrrd", distant_prior),
    ):
        assert str(path) in spaem.refuses("segment", scan_path, "--prior", path, "-o", output_path)
    for options, cause in (
        (["--alpha", 2], "from 0 to 1"),
        (["--alpha", "high"], "--alpha"),
        (["--psa", -1], "PSA"),
        (["--spacing", 0, 0, 0], "spacing"),
        (["--box", 900, 900, 900, 950, 950, 950], "box"),
        (["--posterior", output_path], "two outputs"),
        (["--posterior", scan_path / "p.nrrd"], "cannot be written"),
    ):
        assert cause in spaem.refuses("segment", scan_path, *options, "-o", output_path)
    assert ".seg.nrrd" in spaem.refuses("segment", scan_path, "-o", output_path.with_suffix(".stl"))
    assert not list(output_path.parent.glob("*"))


def test_input_is_never_overwritten(spaem, tmp_path, scan_path, output_path):
    before = scan_path.read_bytes()
    (tmp_path / "link.nrrd").hardlink_to(scan_path)
    for options in (["-o", scan_path], ["-o", tmp_path / "link.nrrd"], ["-o", output_path, "--posterior", scan_path]):
        assert "is an input" in spaem.refuses("segment", scan_path, *options)
    assert scan_path.read_bytes() == before


def test_range_reaches_the_json_the_report_and_a_batch(spaem, tmp_path, sweep, output_path):
    path, page = save_image(tmp_path / "scans" / "a.nrrd", sweep[0]), tmp_path / "report.html"
    total = spaem("segment", path, "--psa", 6, "--report", page, "-o", output_path)["total"]
    low, high = total["volume_range_ml"]
    assert low < total["volume_ml"] < high
    assert total["psa_density_range"] == pytest.approx([6 / high, 6 / low])
    assert f"{low:.1f} to {high:.1f}" in page.read_text("utf-8")
    (row,) = spaem("batch", "segment", path.parent, "-o", tmp_path / "batch")["rows"]
    assert [row["volume_low_ml"], row["volume_high_ml"]] == pytest.approx([low, high])

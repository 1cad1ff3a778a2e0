"""Sizes are reported only from a spacing whose source can be trusted."""

import logging
import warnings

import numpy as np
import pydicom
import pytest
import SimpleITK
from scipy import ndimage

from commands.support import get_flag_codes, make_ultrasound_region, save_dicom, save_image, save_series
from spaem.core.calibration import find_spacing_problem, get_working_scale, lacks_only_step
from spaem.core.image import Image, SpacingSource
from spaem.files import find_loaded_calibration, read_image
from spaem.files.spacing import apply_measurement_spacing

SECONDARY_CAPTURE = pydicom.uid.SecondaryCaptureImageStorage


def make_image(spacing_ijk, origin=(0, 0, 0), shape=(36, 100, 120)):
    ijk_to_ras = np.diag([*spacing_ijk, 1.0])
    ijk_to_ras[:3, 3] = origin
    return Image.from_ijk(np.zeros(shape, np.uint8), ijk_to_ras)


def make_region(spacing, left, top, width, height, **fields):
    corners = {"MinX0": left, "MinY0": top, "MaxX1": left + width - 1, "MaxY1": top + height - 1}
    locations = {f"RegionLocation{name}": value for name, value in corners.items()}
    return make_ultrasound_region(spacing, spacing, **locations, **fields)


@pytest.mark.parametrize(
    ("spacing", "origin", "ultrasound_cause", "other_cause", "is_step_only"),
    [
        ((0.7, 0.7, 2), (0, 0, 0), "", "", False),
        ((0.7, 0.7, 1), (3.2, 1.7, -32.66), "", "", False),
        ((1, 0.43, 2), (-63.5, -27.305, -13), "", "", False),
        ((0.7, 0.7, 1), (0, 0, 0), "by default", "", True),
        ((0.7, 0.7, 1), (-41.65, -34.65, -17.5), "by default", "", True),
        ((1, 1, 1), (3.2, 1.7, -32.66), "exactly 1 mm", "", False),
        ((1, 1, 2), (0, 0, 0), "exactly 1 mm", "", False),
        ((0.264583, 0.264583, 2), (0, 0, 0), "96 dpi", "", False),
        ((1000 / 2835, 1000 / 2835, 2), (0, 0, 0), "72 dpi", "", False),
        ((0.7, 0.7, 2000), (0, 0, 0), "is possible", "is possible", True),
        ((0.7, 0.7, 33), (0, 0, 0), "is possible", "is possible", True),
        ((0.7, 0.7, 0.002), (0, 0, 0), "is possible", "is possible", True),
        ((0.7, 0.7, 0.2), (0, 0, 0), "is possible", "", True),
        ((700, 700, 2000), (0, 0, 0), "not possible", "not possible", False),
        ((0.0007, 0.0007, 0.002), (0, 0, 0), "not possible", "not possible", False),
    ],
)
def test_header_spacing_is_judged_alike_in_any_axis_order(spacing, origin, ultrasound_cause, other_cause, is_step_only):
    image = make_image(spacing, origin)
    for axes in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        permuted = Image(image.array.transpose(axes), image.affine[:, [*axes, 3]])
        for is_ultrasound, cause in ((True, ultrasound_cause), (False, other_cause)):
            problem = find_spacing_problem(permuted, is_ultrasound)
            assert (cause in problem, bool(problem)) == (True, bool(cause))
            assert lacks_only_step(problem) == (is_step_only and bool(cause))
        assert (permuted.spacing * permuted.shape * get_working_scale(permuted, True)).max() < 150


@pytest.mark.parametrize("source", [SpacingSource.POSITIONS, SpacingSource.SLICE_SPACING, SpacingSource.USER])
def test_one_millimetre_is_trusted_from_a_source_that_has_no_default(source):
    assert not find_spacing_problem(make_image((0.7, 0.7, 1)).with_spacing_source(source), is_ultrasound=True)
    assert find_spacing_problem(make_image((0.7, 0.7, 2000)).with_spacing_source(source), is_ultrasound=True)


@pytest.mark.parametrize(
    ("file_spacing", "user_spacing", "is_ultrasound", "replaced"),
    [
        ((0.7, 0.7, 1.5), [2], True, "step of 1.5 mm"),
        ((0.7, 0.7, 1.5), [0.7, 0.7, 2], True, "step of 1.5 mm"),
        ((0.7, 0.7, 1.5), [0.6, 0.6, 2], True, "pixels of 0.7 by 0.7 mm and step of 1.5 mm"),
        ((0.7, 0.7, 1.5), [0.6, 0.6], True, "pixels of 0.7 by 0.7 mm"),
        ((1, 1, 1), [2], False, "step of 1 mm"),
        ((0.7, 0.7, 1.5), [1.5], True, ""),
        ((0.7, 0.7, 1), [2], True, ""),
        ((0.7, 0.7, 2000), [2], True, ""),
        ((1, 1, 1), [0.7, 0.7, 2], True, ""),
    ],
)
def test_replacing_a_usable_value_is_flagged(file_spacing, user_spacing, is_ultrasound, replaced):
    image, flags = apply_measurement_spacing(make_image(file_spacing), user_spacing, is_ultrasound)
    expected_messages = [f"The stated spacing replaces the file's own {replaced}."] if replaced else []
    assert [flag.message for flag in flags] == expected_messages
    assert not find_spacing_problem(image, is_ultrasound)


def test_step_alone_does_not_calibrate_default_pixels():
    image, _ = apply_measurement_spacing(make_image((1, 1, 1), (3.2, 1.7, 0.1)), [2])
    assert "exactly 1 mm" in find_spacing_problem(image, is_ultrasound=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"PixelSpacing": [0.32, 0.32]}, "0.4 by 0.4 mm, but 0.32 by 0.32 mm in Pixel Spacing"),
        ({"PixelSpacing": [0.4, 0.42]}, "two pixel sizes"),
        ({"PixelSpacing": [0.401, 0.401]}, ""),
        ({"PixelSpacing": [1, 1]}, ""),
    ],
)
def test_region_and_pixel_spacing_must_agree(tmp_path, noise, fields, cause):
    regions = [make_ultrasound_region(0.4, 0.4)]
    path = save_dicom(tmp_path / "a.dcm", noise.array, SequenceOfUltrasoundRegions=regions, **fields)
    problem = read_image(path, [2]).uncalibrated
    assert (cause in problem, bool(problem)) == (True, bool(cause))
    assert not read_image(path, [0.4, 0.4, 2]).uncalibrated


@pytest.mark.parametrize(("modality", "has_problem"), [("US", True), ("MR", False)])
def test_ultrasound_positions_must_agree_with_slice_spacing(tmp_path, noise, modality, has_problem):
    directory = save_series(tmp_path, noise, Modality=modality, SpacingBetweenSlices=3)
    assert read_image(directory).uncalibrated.endswith("2 mm, but 3 mm in Spacing Between Slices") == has_problem
    assert not read_image(directory, [2]).uncalibrated


@pytest.mark.parametrize(
    ("sop_class", "fields", "cause"),
    [
        (SECONDARY_CAPTURE, {"PixelSpacing": [0.31, 0.31]}, "screen capture"),
        (SECONDARY_CAPTURE, {"PixelSpacing": [0.31, 0.31], "PixelSpacingCalibrationType": "FIDUCIAL"}, ""),
        (SECONDARY_CAPTURE, {"SequenceOfUltrasoundRegions": [make_ultrasound_region(0.3, 0.3)]}, ""),
        (pydicom.uid.UltrasoundImageStorage, {"PixelSpacing": [0.352778, 0.352778]}, "72 dpi"),
        (pydicom.uid.UltrasoundImageStorage, {"PixelSpacing": [0.31, 0.31]}, ""),
    ],
)
def test_display_resolution_is_not_a_calibration(tmp_path, noise, sop_class, fields, cause):
    path = save_dicom(tmp_path / "a.dcm", noise.array[:1], sop_class, **fields)
    image = read_image(path)
    for problem in (image.uncalibrated, find_loaded_calibration([path], image.spacing[::-1]).problem):
        assert (cause in problem, bool(problem)) == (True, bool(cause))


@pytest.mark.parametrize(("step", "suffix"), [(1, ".nii.gz"), (2000, ".nrrd")])
def test_converted_sweep_needs_its_step(spaem, tmp_path, sweep, step, suffix):
    converted = SimpleITK.GetImageFromArray(sweep[0].array)
    converted.SetSpacing([0.7, 0.7, step])
    SimpleITK.WriteImage(converted, path := tmp_path / f"scan{suffix}")
    report = spaem("segment", path, "-o", tmp_path / "out.nrrd")
    assert (report["total"]["volume_ml"], "uncalibrated" in get_flag_codes(report)) == (None, True)
    assert SimpleITK.ReadImage(tmp_path / "out.nrrd").GetSpacing() == pytest.approx([0.7, 0.7, step])
    report = spaem("segment", path, "--step", 2, "-o", tmp_path / "out.nrrd")
    true_volume = np.count_nonzero(sweep[1].array) * sweep[1].voxel_mm3 / 1000
    assert (report["flags"], report["total"]["volume_ml"]) == ([], pytest.approx(true_volume, rel=0.2))


def test_spacing_typed_in_another_program_is_the_users(tmp_path, noise):
    path = save_image(tmp_path / "a.png", noise)
    assert find_loaded_calibration([path], [1, 1, 1]).problem
    calibration = find_loaded_calibration([path], [0.2, 0.2, 1])
    assert (calibration.problem, set(calibration.sources)) == ("", {SpacingSource.USER})


@pytest.mark.parametrize("zoom", [1, 1.1, 1.3, 2])
@pytest.mark.parametrize(("margin", "screen_level"), [(0, 0), (0, 90), (25, 0)])
@pytest.mark.parametrize("edge_gain", [1, 0.06])
def test_frame_enlarged_after_calibration_is_uncalibrated(tmp_path, sweep, zoom, margin, screen_level, edge_gain):
    echoes = sweep[0].array[::6]
    rows, columns = np.indices(echoes.shape[1:]) / np.reshape(echoes.shape[1:], (2, 1, 1))
    gain = np.interp(np.maximum(abs(rows - 0.5), abs(columns - 0.5)), [0.2, 0.35], [1, edge_gain])
    pane = np.pad(np.rint(echoes * gain).astype(np.uint8), [(0, 0), (margin, margin), (margin, margin)])
    screen = np.pad(pane, [(0, 0), (8, 20), (10, 30)], constant_values=screen_level)
    regions = [make_region(0.7, 10, 8, pane.shape[2], pane.shape[1])]
    frames = ndimage.zoom(screen, (1, zoom, zoom), order=1)
    path = save_dicom(tmp_path / "a.dcm", frames, SequenceOfUltrasoundRegions=regions, SpacingBetweenSlices=6)
    assert ("not where their region is" in read_image(path).uncalibrated) == (zoom > 1)


@pytest.mark.parametrize("is_enlarged", [False, True])
def test_enlarged_frame_is_distinguished_from_padded_frame(tmp_path, sweep, is_enlarged):
    pane = np.pad(sweep[0].array[::3], [(0, 0), (20, 20), (25, 25)])
    frames = ndimage.zoom(pane, (1, 1.1, 1.1), order=1)
    if not is_enlarged:
        frames = np.pad(pane, [(0, new - old) for new, old in zip(frames.shape, pane.shape, strict=True)])
    regions = [make_region(0.7, 0, 0, pane.shape[2], pane.shape[1])]
    path = save_dicom(tmp_path / "a.dcm", frames, SequenceOfUltrasoundRegions=regions, SpacingBetweenSlices=6)
    assert bool(read_image(path).uncalibrated) == is_enlarged


def test_reading_nonconforming_dicom_is_silent_and_leaves_pydicom_as_it_was(tmp_path, noise, caplog):
    path = save_dicom(tmp_path / "a.dcm", noise.array, StudyInstanceUID="1.2.34")
    path.write_bytes(path.read_bytes().replace(b"1.2.34", b"1.2.04"))
    logger = logging.getLogger("pydicom")
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        initial_state = (list(warnings.filters), logger.level, list(logger.filters))
        assert read_image(path).source.study["StudyInstanceUID"] == "1.2.04"
        assert (list(warnings.filters), logger.level, list(logger.filters)) == initial_state
        assert (caught_warnings, caplog.records) == ([], [])
        assert pydicom.dcmread(path).StudyInstanceUID
        assert "Invalid value" in str(caught_warnings[0].message)

"""A transverse and a sagittal still in the panel, compared with the command line's result for the same files."""

import functools

import numpy as np
import pydicom
import pytest
import slicer

from panels import dicom_driver
from panels.segment_driver import drag_mouse, load_volume, save_and_reopen
from spaem import files
from spaem.core.image import SpacingSource
from spaem.outline import OutlineSettings
from spaem.phantoms.stills import extract_still
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.pipeline import OUTLINE, Job, get_method, run_job
from SpAEMCommonLib import calibration, nodes
from SpAEMSegmentLib.logic import markups

pytestmark = pytest.mark.usefixtures("database")
PIXELS = 0.4, 0.55


@functools.cache
def make_stills():
    """The transverse and the sagittal picture, at different scales."""
    generated = (
        ultrasound_phantom(3, typical=True, end_fire=True, spacing=size) for size in ((0.4, 0.4, 3), (3, 0.55, 0.55))
    )
    images = (extract_still(*item, view)[0] for item, view in zip(generated, ("transverse", "sagittal"), strict=True))
    return [item.with_array(item.array.astype(np.uint8)).with_spacing_source(SpacingSource.HEADER) for item in images]


def write_stills(directory, names=("a.nrrd", "b.nrrd"), images=None):
    for name, image in zip(names, images or make_stills(), strict=True):
        files.write_image(directory / name, image)
    return [directory / name for name in names]


def segment_pair(driver, first, second):
    driver.select_scan(first)
    driver.select_node("secondStill", second)
    driver.click("segment")


def run_command_line(first, second=None):
    """The command's labels and report."""
    job = Job("case", (first,), second=second and Job("case", (second,)))
    outcome = run_job(get_method(OUTLINE), job, OutlineSettings(), None)
    labels = [item.fit.labels() for item in outcome.views]
    return labels, outcome.create_report(labels)


def split_labels(driver):
    return [item.array for item in driver.logic.result.montage.split(driver.labels.array)]


def get_line(driver, name):
    return driver.parameters.result.GetNodeReference(f"SpAEM.Line.{name}")


def stretch_diameter(driver, name, factor):
    start, stop = nodes.getDefinedPoints(get_line(driver, name))
    get_line(driver, name).SetNthControlPointPositionWorld(1, start + factor * (stop - start))


def make_split_screen():
    """The frame, and its DICOM fields."""
    arrays = [item.array for item in make_stills()]
    rows = max(array.shape[1] for array in arrays)
    frame = np.concatenate([np.pad(item, ((0, 0), (0, rows - item.shape[1]), (0, 8))) for item in arrays], axis=2)
    lefts = 0, arrays[0].shape[2] + 8
    regions = [
        dicom_driver.make_region(pixel, left, 0, *array.shape[:0:-1])
        for pixel, left, array in zip(PIXELS, lefts, arrays, strict=True)
    ]
    return frame, {"SequenceOfUltrasoundRegions": regions}


def write_dicom_still(directory, side, frames=None, **fields):
    array = make_stills()[side].array if frames is None else frames
    region = dicom_driver.make_region(PIXELS[side], 0, 0, *array.shape[:0:-1])
    return dicom_driver.write_series(
        directory, array, stills=frames is None, SequenceOfUltrasoundRegions=[region], **fields
    )


@pytest.fixture
def clear_loader_log(logged_warnings, caplog):
    """Drops what Slicer's loader has said of DICOM files."""
    return lambda: (slicer.app.processEvents(), logged_warnings.clear(), caplog.clear())


@pytest.fixture
def pair_driver(driver, tmp_path):
    segment_pair(driver, *map(load_volume, write_stills(tmp_path)))
    assert driver.logic.report.total.volume_ml, driver.message + driver.result_text
    return driver


def test_two_stills_give_the_command_line_measurements_and_labelmaps(pair_driver, set_dialog_path, tmp_path):
    labels, report = run_command_line(tmp_path / "a.nrrd", tmp_path / "b.nrrd")
    assert pair_driver.logic.report.to_table() == report.to_table()
    assert pair_driver.panel.views.annotations.getTexts(slicer.util.getNode("vtkMRMLSliceNodeRed")) == [
        "Transverse",
        "Sagittal",
    ]
    for name, diameter in report.diameters.items():
        assert get_line(pair_driver, name).GetLineLengthWorld() == pytest.approx(diameter.length_mm)
        assert (
            get_line(pair_driver, name).GetNthControlPointLabel(0) == f"{name.capitalize()} {diameter.length_mm:.1f} mm"
        )
    set_dialog_path(tmp_path / "out.nrrd")
    pair_driver.click("labelmap")
    for name, expected in zip(("out.nrrd", "out_sagittal.nrrd"), labels, strict=True):
        assert files.read_image(tmp_path / name).same_grid(expected)
        np.testing.assert_array_equal(files.read_image(tmp_path / name).array, expected.array)
    node = pair_driver.parameters.result
    segment_pair(pair_driver, *map(slicer.util.getNode, "ab"))
    assert pair_driver.parameters.result is node


def test_views_are_recognised_in_either_order_and_can_be_overruled(driver, tmp_path):
    paths = write_stills(tmp_path)
    segment_pair(driver, *map(load_volume, paths[::-1]))
    assert (driver.ui.viewComboBox.currentText, driver.ui.alphaLabel.text) == (
        "Sagittal, transverse (recognised)",
        "Sagittal (α):",
    )
    assert driver.logic.report.to_table() == run_command_line(*paths)[1].to_table()
    stretch_diameter(driver, "width", 1.2)
    driver.ui.viewComboBox.currentIndex = 1
    driver.wait_until_idle()
    assert (driver.logic.report.views, driver.logic.report.details["dragged"]) == (("transverse", "sagittal"), [])


def test_one_view_twice_gives_no_volume_and_cannot_be_approved(driver, tmp_path):
    segment_pair(driver, *map(load_volume, write_stills(tmp_path, images=[make_stills()[0]] * 2)))
    assert ("same picture" in driver.result_text, driver.table_row["Volume (mL)"]) == (True, "-")
    assert (driver.ui.approveButton.enabled, get_line(driver, "width").GetNthControlPointLabel(0)) == (False, "Width")


def test_unknown_scale_is_named_and_can_be_stated_for_that_still(driver, tmp_path):
    paths = write_stills(tmp_path)
    unknown = nodes.addVolume(make_stills()[1].with_spacing((1, 1, 1)), "png")
    calibration.storeSpacingProblem(unknown, "its file states no spacing")
    segment_pair(driver, load_volume(paths[0]), unknown)
    assert (driver.table_row["Volume (mL)"], driver.ui.approveButton.enabled) == ("-", False)
    assert "Sagittal picture" in driver.result_text
    assert "Transverse picture" not in driver.result_text
    driver.ui.sideComboBox.currentIndex = 2
    driver.wait_until_idle()
    driver.ui.spacingISpinBox.value = driver.ui.spacingJSpinBox.value = PIXELS[1]
    driver.click("spacing")
    driver.ui.sideComboBox.currentIndex, driver.ui.advancedSection.collapsed = 0, True
    assert driver.logic.report.total.volume_ml == pytest.approx(run_command_line(*paths)[1].total.volume_ml, rel=1e-3)


def test_dragged_diameter_moves_the_outline_survives_alpha_and_is_locked_by_approval(pair_driver, tmp_path):
    before, sagittal_area = pair_driver.logic.report.total, split_labels(pair_driver)[1].sum()
    stretch_diameter(pair_driver, "length", 1.2)
    after = pair_driver.logic.report.total
    assert after.length_mm == pytest.approx(1.2 * before.length_mm, abs=PIXELS[1])
    assert after.volume_ml == pytest.approx(1.2 * before.volume_ml, rel=0.02)
    assert split_labels(pair_driver)[1].sum() == pytest.approx(1.2 * sagittal_area, rel=0.02)
    pair_driver.set_slider("secondAlpha", 1)
    assert pair_driver.logic.report.total.length_mm == pytest.approx(after.length_mm, abs=PIXELS[1])
    pair_driver.click("approve")
    table = pair_driver.table_row
    assert get_line(pair_driver, "width").GetLocked()
    stretch_diameter(pair_driver, "width", 1.5)
    pair_driver.wait_until_idle()
    save_and_reopen(tmp_path)
    pair_driver.wait_until_idle()
    assert (pair_driver.table_row, table["Approval"][:8]) == (table, "Approved")
    assert get_line(pair_driver, "width").GetLineLengthWorld() == pytest.approx(pair_driver.logic.report.total.width_mm)
    pair_driver.click("approve")
    assert not get_line(pair_driver, "width").GetLocked()


def test_each_correction_acts_on_its_own_still_and_is_undone(pair_driver):
    driver, parameters = pair_driver, pair_driver.parameters
    width, length = (nodes.getDefinedPoints(get_line(driver, name)) for name in ("width", "length"))

    def draw_box(ends, scale):
        markups.startDrawingBox(parameters)
        markups.stopPlacing(parameters.box)
        added = parameters.box or markups.addBox(parameters)  # The application discards one that was never drawn.
        added.RemoveAllControlPoints()
        added.SetCenter(ends.mean(axis=0))
        added.SetSize(scale * np.ptp(ends[:, 0]), 0.6 * scale * np.ptp(ends[:, 0]), 5)

    def drag_outline():
        rows, columns = np.nonzero(driver.labels.array[0, :, driver.logic.result.montage.divider_column :])
        row, column = (
            rows[len(rows) // 5],
            driver.logic.result.montage.divider_column + columns[rows == rows[len(rows) // 5]].max(),
        )
        drag_mouse(driver, *driver.labels.to_ras([[0, row, column], [0, row, column + 8]]))

    def capture_state():
        driver.wait_until_idle()
        return [half.tobytes() for half in split_labels(driver)], driver.result_text, len(parameters.boxes)

    def measure_breadths():
        return [np.ptp(np.nonzero(half)[-1]) for half in split_labels(driver)]

    states = [capture_state()]
    # None: a box refits the pair jointly, so the other still may change in height, but not in breadth.
    for step, changed in (
        (lambda: driver.set_slider("alpha", 1), [True, False]),
        (lambda: driver.set_slider("secondAlpha", 1), [False, True]),
        (
            lambda: markups.addPoints(parameters).AddControlPoint(
                length[1] + [0, 5, 0] + 0.1 * np.diff(length, axis=0)[0]
            ),
            [False, True],
        ),
        (lambda: draw_box(width, 0.9), [True, None]),
        (lambda: draw_box(length, 0.9), [None, True]),
        (lambda: draw_box(width, 1.15), [True, None]),
        (drag_outline, [False, True]),
        (lambda: stretch_diameter(driver, "width", 1.1), [True, False]),
    ):
        breadths = measure_breadths()
        step()
        states.append(capture_state())
        for side, is_changed in enumerate(changed):
            if is_changed is None:
                assert abs(measure_breadths()[side] - breadths[side]) <= 2, len(states)
            else:
                assert (states[-1][0][side] != states[-2][0][side]) == is_changed, len(states)
    assert (states[-1][2], len(slicer.util.getNodesByClass("vtkMRMLMarkupsROINode"))) == (2, 2)
    for expected in states[-2::-1]:
        driver.click("undo")
        assert capture_state() == expected
    for expected in states[1:]:
        driver.click("redo")
        assert capture_state() == expected


@pytest.mark.parametrize("plugin", [dicom_driver.SEQUENCE_PLUGIN, dicom_driver.VOLUME_PLUGIN])
def test_split_screen_is_detected_as_a_pair_and_exported(driver, plugin, clear_loader_log, set_dialog_path, tmp_path):
    frame, fields = make_split_screen()
    (path,) = dicom_driver.write_series(tmp_path / "in", frame, stills=True, **fields)
    volume = dicom_driver.load_series([path], plugin)[0]
    clear_loader_log()
    driver.segment(volume)
    assert driver.logic.report.to_table() == run_command_line(path)[1].to_table()
    assert "Phantom, One" in driver.ui.patientNameLabel.text
    stretch_diameter(driver, "width", 1.1)
    driver.click("approve")
    set_dialog_path(tmp_path / "out")
    driver.click("file")
    assert [
        len(list(tmp_path.glob(f"out/{series_type}-*"))) for series_type in ("report", "rtstruct", "seg", "sr")
    ] == [1, 2, 2, 1]
    report, total = pydicom.dcmread(next(tmp_path.glob("out/sr*"))), driver.logic.report.total
    numbers = [float(element.value) for element in report.iterall() if element.keyword == "NumericValue"]
    assert report.VerificationFlag == "VERIFIED"
    assert all(np.isclose(numbers, size, atol=0.06).any() for size in (total.volume_ml, total.width_mm))


def test_frame_that_a_cine_loop_shows_is_the_one_paired_and_referred_to(
    driver, clear_loader_log, set_dialog_path, tmp_path
):
    sagittal = make_stills()[1].array
    frames = np.concatenate([np.roll(sagittal, 9, axis=1), sagittal[:, :, ::-1], sagittal])
    paths = [
        *write_dicom_still(tmp_path / "a", 0),
        *write_dicom_still(tmp_path / "b", 1, frames),
        *write_dicom_still(tmp_path / "c", 1),
    ]
    still, cine_loop = (dicom_driver.load_series([path], dicom_driver.SEQUENCE_PLUGIN)[0] for path in paths[:2])
    slicer.util.getNodesByClass("vtkMRMLSequenceBrowserNode")[-1].SetSelectedItemNumber(2)
    clear_loader_log()
    segment_pair(driver, still, cine_loop)
    assert driver.logic.report.to_table() == run_command_line(paths[0], paths[2])[1].to_table()
    set_dialog_path(tmp_path / "out")
    driver.click("dicom")
    copies = [pydicom.dcmread(path) for path in tmp_path.glob("out/series*/*.dcm")]
    assert {item.value for copy in copies for item in copy.iterall() if item.keyword == "ReferencedFrameNumber"} == {3}


def test_two_patients_are_refused(driver, clear_loader_log, tmp_path):
    paths = [write_dicom_still(tmp_path / str(side), side, PatientID=f"P{side}") for side in (0, 1)]
    volumes = [dicom_driver.load_series(item, dicom_driver.VOLUME_PLUGIN)[0] for item in paths]
    clear_loader_log()
    segment_pair(driver, *volumes)
    assert ("different patients" in driver.message, driver.parameters.result) == (True, None)


def test_batch_pair_is_reviewed_saved_and_kept(driver, run_batch, tmp_path):
    for name in "ab":
        write_stills(tmp_path / "in", (f"{name}_trans.nrrd", f"{name}_sag.nrrd"))
    table = run_batch()
    name = driver.parameters.volume.GetName()
    assert driver.logic.report.total.volume_ml == pytest.approx(float(table()[name]["volume_ml"]), rel=1e-4)
    first = split_labels(driver)
    driver.set_slider("secondAlpha", 1)
    stretch_diameter(driver, "width", 1.1)
    driver.click("approve")
    row, report, edited = table()[name], driver.logic.report, split_labels(driver)
    assert (row["status"], float(row["volume_ml"])) == ("approved", pytest.approx(report.total.volume_ml, rel=1e-4))
    assert edited[0].sum() == pytest.approx(1.1 * first[0].sum(), rel=0.02)
    np.testing.assert_array_equal(files.read_labels(tmp_path / "out" / row["second_segmentation"])[0].array, edited[1])
    driver.click("next")
    assert len(slicer.util.getNodesByClass("vtkMRMLMarkupsLineNode")) == 3
    driver.ui.batchDicomCheckBox.checked = True  # So the case is run again.
    driver.click("batch")
    assert {key: table()[name][key] for key in row if key != "note"} == {key: row[key] for key in row if key != "note"}
    driver.click("previous")
    assert (driver.logic.report.to_table(), driver.ui.approveButton.text) == (report.to_table(), "Reopen")

"""Sweeps from each of Slicer's DICOM plugins give the command line's result, and are exported to their study."""

import functools
import logging

import numpy as np
import pydicom
import pytest
import slicer
import vtk

from panels import dicom_driver
from panels.dicom_driver import IN_APPLICATION, SEQUENCE_PLUGIN, VOLUME_PLUGIN, make_region
from panels.segment_driver import (
    apply_transform,
    fit_box_to_points,
    load_volume,
    make_block_mask,
    make_sweep,
    paint_segment,
    save_and_reopen,
)
from spaem import files
from spaem.core.image import Image
from spaem.outline import segment
from SpAEMCommonLib import nodes, segments
from SpAEMSegmentLib.logic import markups

pytestmark = pytest.mark.usefixtures("database")
FRAMES = make_sweep()[0].array.astype(np.uint8)
REGION = {"SequenceOfUltrasoundRegions": [make_region(0.7, 0, 0, *FRAMES.shape[:0:-1])]}
POSITIONED = {
    "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
    "PixelSpacing": [0.7, 0.7],
    "FrameOfReferenceUID": "2.25.3",
}
SERIES = {
    "regions": REGION | {"SpacingBetweenSlices": 2},
    "pixel spacing": {"PixelSpacing": [0.7, 0.7], "SpacingBetweenSlices": 2},
    "film": {"PixelSpacing": [0.7, 0.7]},
    "stills": REGION | {"stills": True},
    "placed stills": REGION
    | POSITIONED
    | {"stills": True, "get_frame_fields": lambda k: {"ImagePositionPatient": [5, -8, 2 * k]}},
}


@functools.cache
def compute_expected_labels():
    """The command's labels."""
    return segment(Image.from_ijk(FRAMES, np.diag([-0.7, -0.7, 2, 1]))).labels()


@pytest.fixture
def load_dicom(tmp_path, logged_warnings, caplog):
    """Loads a series through a plugin. What Slicer's loader logs about the files is not the panel's doing."""

    def load_series(series_type, plugin, frames=FRAMES, **fields):
        logging.disable(logging.ERROR)
        try:
            return dicom_driver.load_series(
                dicom_driver.write_series(tmp_path / series_type, frames, **SERIES[series_type] | fields), plugin
            )
        finally:
            logging.disable(logging.NOTSET)
            slicer.app.processEvents()
            logged_warnings.clear()

    return load_series


def assert_result_matches_command_line(driver):
    volume, labels = driver.parameters.volume, driver.labels
    assert np.array_equal(labels.array, compute_expected_labels().array)
    assert driver.table_row["Volume (mL)"] == f"{compute_expected_labels().array.sum() * 0.98e-3:.1f}"
    assert driver.panel.getBackgroundVolume() is volume
    assert labels.same_grid(nodes.imageFromVolume(volume))
    assert np.array_equal(slicer.util.arrayFromVolume(volume), FRAMES)


@pytest.mark.parametrize("plugin", [SEQUENCE_PLUGIN, VOLUME_PLUGIN])
@pytest.mark.parametrize("series_type", SERIES)
def test_each_series_type_and_plugin_gives_the_command_line_result(driver, load_dicom, series_type, plugin):
    volumes = load_dicom(series_type, plugin)
    driver.select_scan(volumes[len(volumes) // 2])
    driver.ui.psaLineEdit.text = "6"
    driver.click("segment")
    asks = series_type in ("film", "stills")
    assert (driver.ui.stepWidget.isHidden(), bool(driver.parameters.result)) == (not asks, not asks)
    if asks:
        assert "no step" in driver.message
        assert driver.ui.advancedSection.collapsed
        driver.ui.stepSpinBox.value = 2
        driver.click("segment")
    assert_result_matches_command_line(driver)
    assert driver.parameters.psa == 6


def test_mistyped_step_can_be_corrected_and_is_not_offered_for_the_next_scan(driver, load_dicom):
    driver.select_scan(*load_dicom("film", VOLUME_PLUGIN))
    driver.click("segment")
    for step in (1, 2):
        driver.ui.stepSpinBox.value = step
        driver.segment()
        assert driver.table_row["Volume (mL)"] != "-" or step == 1
    assert_result_matches_command_line(driver)
    driver.select_scan(load_dicom("stills", SEQUENCE_PLUGIN)[0])
    driver.click("segment")
    assert (driver.ui.stepSpinBox.value, driver.parameters.result) == (0, None)


def test_one_frame_of_a_cine_loop_gives_an_area(driver, load_dicom, set_dialog_path, tmp_path):
    (frame,) = load_dicom("film", SEQUENCE_PLUGIN)
    middle = int(make_sweep()[1].array.sum(axis=(1, 2)).argmax())
    slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLSequenceBrowserNode").SetSelectedItemNumber(middle)
    driver.select_scan(frame)
    driver.click("segment")
    driver.click("oneFrame")
    assert np.array_equal(slicer.util.arrayFromVolume(driver.parameters.volume)[0], FRAMES[middle])
    assert driver.table_row["Area (mm²)"] == f"{np.count_nonzero(driver.labels.array) * 0.49:.0f}"
    set_dialog_path(tmp_path / "out")
    driver.click("dicom")
    (copy,) = tmp_path.glob("out/series*/*")
    assert pydicom.dcmread(copy).SourceImageSequence[0].ReferencedFrameNumber == middle + 1


def test_few_stills_are_separate_views_and_the_panel_says_so(driver, load_dicom):
    driver.segment(load_dicom("stills", SEQUENCE_PLUGIN, FRAMES[17:19])[0])
    assert "Only this frame is measured" in driver.message
    assert float(driver.table_row["Area (mm²)"]) > 0


def test_box_drawn_before_the_step_is_corrected_stays_on_the_gland(driver, load_dicom):
    volume = driver.select_scan(*load_dicom("regions", VOLUME_PLUGIN))
    inside = np.argwhere(make_sweep()[1].array)
    fit_box_to_points(box := markups.addBox(driver.parameters), nodes.imageFromVolume(volume).to_ras(inside))
    driver.segment()
    assert driver.parameters.volume is volume
    np.testing.assert_allclose(box.GetSize(), np.ptp(inside, axis=0)[::-1] * [0.7, 0.7, 2], atol=1e-3)


def test_split_screen_gets_a_volume_for_each_pane(driver, load_dicom):
    _, rows, columns = FRAMES.shape
    regions = [make_region(0.4, 0, 0, columns, rows), make_region(0.7, columns, 0, columns, rows)]
    frames = np.concatenate([np.broadcast_to(FRAMES[9], FRAMES.shape), FRAMES], axis=2)
    driver.segment(*load_dicom("regions", SEQUENCE_PLUGIN, frames, SequenceOfUltrasoundRegions=regions))
    assert float(driver.table_row["Volume (mL)"]) == pytest.approx(
        compute_expected_labels().array.sum() * 0.98e-3, rel=0.03
    )
    assert "number 2" in driver.result_text
    assert slicer.util.getNode("*pane 1").GetSpacing() == pytest.approx((0.4, 0.4, 2))


def test_file_loaded_without_the_dicom_module_gives_the_command_line_result(driver, tmp_path, logged_warnings):
    volume = load_volume(*dicom_driver.write_series(tmp_path, FRAMES, **SERIES["regions"]))
    logged_warnings.clear()
    driver.segment(volume)
    assert_result_matches_command_line(driver)


@pytest.mark.parametrize("plugin", [SEQUENCE_PLUGIN, VOLUME_PLUGIN])
@pytest.mark.parametrize("segmented", [False, True])
def test_reopened_scene_is_segmented_and_exported(driver, load_dicom, tmp_path, plugin, segmented, set_dialog_path):
    driver.select_scan(*load_dicom("regions", plugin))
    if segmented:
        driver.segment()
    save_and_reopen(tmp_path)
    driver.segment()
    assert_result_matches_command_line(driver)
    set_dialog_path(tmp_path / "out")
    driver.click("dicom")
    assert len(list(tmp_path.glob("out/*.dcm"))) == 4


@pytest.mark.parametrize("plugin", [SEQUENCE_PLUGIN, VOLUME_PLUGIN])
def test_scan_whose_files_are_gone_has_no_sizes_and_no_export(driver, load_dicom, tmp_path, plugin):
    (volume,) = load_dicom("regions", plugin)
    next((tmp_path / "regions").iterdir()).unlink()
    driver.segment(volume)
    driver.ui.advancedSection.collapsed = True
    assert (driver.table_row["Volume (mL)"], "state the spacing" in driver.result_text) == ("-", True)
    assert (driver.ui.dicomButton.enabled, driver.ui.databaseButton.enabled) == (False, False)


def test_volume_cropped_from_a_sweep_has_no_sizes(driver, load_dicom):
    (volume,) = load_dicom("regions", VOLUME_PLUGIN)
    cropped = nodes.addVolume(nodes.imageFromVolume(volume).cropped(np.s_[1:, :, :]), "cropped")
    nodes.moveToSameParent(cropped, volume)
    driver.segment(cropped)
    driver.ui.advancedSection.collapsed = True
    assert driver.table_row["Volume (mL)"] == "-"


def test_sequence_from_any_other_source_is_a_sweep_too(driver):
    driver.select_scan(dicom_driver.add_sequence(Image.from_ijk(FRAMES, np.diag([-0.7, -0.7, 1, 1])), "film"))
    driver.click("segment")
    driver.ui.stepSpinBox.value = 2
    driver.segment()
    assert_result_matches_command_line(driver)
    driver.click("dicom")
    assert "did not come from DICOM" in driver.message


def get_algorithm_type(node):
    tag = vtk.reference("")
    node.GetSegmentation().GetNthSegment(0).GetTag("DICOM.SegmentAlgorithmType", tag)
    return str(tag)


@pytest.mark.parametrize("series_type", ["regions", "placed stills"])
def test_export_has_the_manual_edits_on_the_scans_own_slices(
    driver, load_dicom, set_dialog_path, tmp_path, series_type
):
    node = driver.segment(load_dicom(series_type, SEQUENCE_PLUGIN)[0])
    volume = driver.parameters.volume
    assert get_algorithm_type(node) == "AUTOMATIC"
    paint_segment(node, segments.makeSegmentId(1), make_block_mask(compute_expected_labels()), volume)
    apply_transform(np.eye(4) + np.outer([30, -9, 4, 0], [0, 0, 0, 1]), volume, node)
    driver.wait_until_idle()
    assert get_algorithm_type(node) == "SEMIAUTOMATIC"
    set_dialog_path(tmp_path / "out")
    driver.click("dicom")
    scan = files.read_image(tmp_path / series_type)
    for name in ("seg", "rtstruct"):
        labels, _ = files.read_labels(next(tmp_path.glob(f"out/{name}-*")), scan=scan)
        assert np.array_equal(
            labels.array != 0, (compute_expected_labels().array != 0) | make_block_mask(compute_expected_labels())
        )

    before = slicer.dicomDatabase.imagesCount()
    driver.click("database")
    assert slicer.dicomDatabase.imagesCount() - before == len(list(tmp_path.glob("out/**/*.dcm")))
    assert not any("Phantom" in (volume.GetAttribute(name) or "") for name in volume.GetAttributeNames())


@pytest.mark.skipif(not IN_APPLICATION, reason="needs Slicer's own DICOM plugins")
def test_slicer_loads_the_exported_segmentation_over_the_same_scan(driver, load_dicom, logged_warnings):
    from DICOMLib import DICOMUtils

    driver.segment(*load_dicom("regions", SEQUENCE_PLUGIN))
    database = slicer.dicomDatabase
    study = database.studyForSeries(
        database.seriesForFile(database.fileForInstance(driver.parameters.volume.GetAttribute("DICOM.instanceUIDs")))
    )
    driver.click("database")
    slicer.mrmlScene.Clear()
    numbered = {
        database.fileValue(database.filesForSeries(uid)[0], "0020,0011"): uid for uid in database.seriesForStudy(study)
    }
    DICOMUtils.loadSeriesByUID([numbered["901"], numbered["903"]])
    (scan,), (outline,) = map(slicer.util.getNodesByClass, ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode"))
    labels = segments.labelsFromNode(outline)
    assert np.array_equal(slicer.util.arrayFromVolume(scan), FRAMES)
    assert labels.same_grid(nodes.imageFromVolume(scan))
    assert np.array_equal(labels.array, compute_expected_labels().array)

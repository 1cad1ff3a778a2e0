"""An approval covers everything that it signs, and a reader sees everything that it releases."""

import shutil

import numpy as np
import pytest
import slicer

from panels.segment_driver import make_block_mask, make_sweep, paint_segment, save_and_reopen
from releases.stored import STORED_DIRECTORY
from spaem import files


def change_psa(driver):
    driver.ui.psaLineEdit.text = "84"


def rename_gland(driver):
    driver.parameters.result.GetSegmentation().GetSegment("SpAEM_1").SetName("Bladder")


def add_lesion(driver):
    node = driver.parameters.result
    segment_id = node.GetSegmentation().AddEmptySegment("lesion", "Lesion")
    paint_segment(node, segment_id, make_block_mask(driver.labels), driver.parameters.volume)


def change_scan(driver):
    slicer.util.arrayFromVolume(driver.parameters.volume)[0, 0, 0] += 1
    slicer.util.arrayFromVolumeModified(driver.parameters.volume)


def test_each_change_of_a_signed_input_voids_the_approval(driver):
    driver.segment(make_sweep()[0])
    driver.ui.psaLineEdit.text, driver.ui.readerLineEdit.text = "8.4", "A. Reader"
    for change, description in (
        (change_psa, "the PSA"),
        (rename_gland, "name"),
        (add_lesion, "another structure"),
        (change_scan, "the scan"),
    ):
        driver.click("approve")
        assert driver.table_row["Approval"].startswith("Approved by A. Reader")
        change(driver)
        driver.wait_until_idle()
        assert (driver.table_row["Approval"], driver.logic.report.approval) == ("Not approved", None)
        assert driver.logic.result.provenance["approval"] is None
        assert f"{description} changed" in driver.result_text


def test_psa_change_voids_an_approval_from_release_0_2_0(driver, tmp_path):
    assert slicer.mrmlScene.ReadFromMRB(str(shutil.copy(STORED_DIRECTORY / "scene.mrb", tmp_path)), False)
    driver.wait_until_idle()
    add_lesion(driver)
    driver.wait_until_idle()
    assert driver.logic.report.approval
    assert (driver.logic.report.other_structures, "omit Lesion" in driver.result_text) == ((), True)
    change_psa(driver)
    assert driver.logic.measure().approval is None


def test_reading_the_logic_never_changes_the_scene(driver):
    driver.segment(make_sweep()[0])
    add_lesion(driver)
    driver.click("approve")
    logic = type(driver.logic)()

    def get_modified_times():
        return {node.GetID(): node.GetMTime() for node in slicer.util.getNodesByClass("vtkMRMLNode")}

    modified_times = get_modified_times()
    for owner in (logic, logic.parameters, logic.result):
        for name, member in vars(type(owner)).items():
            if hasattr(member, "__get__") and not callable(member) and not name.startswith("_"):
                getattr(owner, name)
    assert logic.result.approval
    assert get_modified_times() == modified_times


@pytest.mark.parametrize("slice_order", [1, -1])
def test_worklist_survives_a_reopened_scene_and_follows_the_approval(driver, run_batch, tmp_path, slice_order):
    image = make_sweep()[0].cropped(np.s_[::slice_order, :, :])
    files.write_image(tmp_path / "in" / "case01.nrrd", image)
    read_results = run_batch()
    save_and_reopen(tmp_path)
    driver.wait_until_idle()
    assert driver.ui.caseComboBox.currentText == "1/1  case01: ok"
    expected = files.read_labels(tmp_path / "out" / "case01.seg.nrrd")[0].array
    driver.click("target")
    driver.click("approve")
    assert (read_results()["case01"]["status"], driver.ui.caseComboBox.currentText) == (
        "approved",
        "1/1  case01: approved",
    )
    np.testing.assert_array_equal(files.read_labels(tmp_path / "out" / "case01.seg.nrrd")[0].array, expected)

    report = driver.logic.report
    driver.click("worklist")  # The case is closed, and opened again from the batch's directory.
    assert (driver.logic.report.approval, driver.logic.report.other_structures) == (
        report.approval,
        report.other_structures,
    )

    case_volume = driver.parameters.volume
    driver.select_scan(make_sweep(1)[0])
    assert driver.ui.caseComboBox.currentText == ""
    driver.select_scan(case_volume)
    change_psa(driver)
    driver.wait_until_idle()
    assert (read_results()["case01"]["status"], driver.ui.caseComboBox.currentText) == ("ok", "1/1  case01: ok")

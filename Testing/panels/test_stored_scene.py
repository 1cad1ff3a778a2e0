"""The scene and the batch directories that release 0.2.0 wrote open whole in the panels."""

import csv
import json
import shutil

import numpy as np
import pytest
import slicer

from panels.prior_driver import PriorPanelDriver
from releases.stored import STORED_DIRECTORY, extract_study
from spaem.files import read_labels

EXPECTED_REPORTS = json.loads((STORED_DIRECTORY / "scene.json").read_bytes())


def assert_report_matches(report, expected):
    actual = json.loads(json.dumps(report.to_dict()))
    for key in ("approval", "psa", "views", "version"):
        assert actual[key] == expected[key], key
    assert actual["intracranial_ml"] == pytest.approx(expected["intracranial_ml"])
    for key in ("structures", "regions"):
        for actual_entry, expected_entry in zip(actual[key], expected[key], strict=True):
            for name, value in expected_entry.items():
                if (key, value) == ("regions", "White matter"):  # Its name in version 0.2.0.
                    value = "Cerebral white matter"
                expected_value = pytest.approx(value, rel=1e-3) if isinstance(value, float | list) else value
                assert actual_entry[name] == expected_value, (expected_entry["name"], name)


def test_scene_opens_with_its_edits_approvals_and_measurements(driver, tmp_path):
    assert slicer.mrmlScene.ReadFromMRB(str(shutil.copy(STORED_DIRECTORY / "scene.mrb", tmp_path)), False)
    driver.wait_until_idle()
    assert driver.parameters.volume.GetName() == "approved"
    assert_report_matches(driver.logic.measure(), EXPECTED_REPORTS["approved"])
    assert driver.logic.measure().to_dict()["details"]["edited_by_hand"]
    assert (driver.ui.alphaSlider.value, driver.ui.approveButton.text) == (pytest.approx(0.35), "Reopen")

    driver.select_scan(slicer.util.getNode("pair_transverse + pair_sagittal"))
    assert_report_matches(driver.logic.measure(), EXPECTED_REPORTS["pair_transverse"])

    driver.select_scan(slicer.util.getNode("head_t1"), tissues=True)
    assert_report_matches(driver.logic.measure(), EXPECTED_REPORTS["head_t1"])
    assert driver.ui.betaSlider.value == pytest.approx(0.4)

    prior_panel = PriorPanelDriver()
    assert (len(prior_panel.cases), prior_panel.logic.prior.cases) == (3, 3)
    assert "0.723" in prior_panel.ui.scoresLabel.text


@pytest.mark.parametrize(("scans", "batch", "method_index"), [("scans", "outlines", 0), ("heads", "volumes", 1)])
def test_batch_opens_as_a_worklist_with_its_edits_and_approval(driver, tmp_path, scans, batch, method_index):
    batch_directory, ui = extract_study(tmp_path) / batch, driver.ui
    lines = (batch_directory / "results.csv").read_text("utf-8-sig").splitlines()
    rows = {round(float(row["volume_ml"]), 1): row for row in csv.DictReader(lines)}
    ui.methodComboBox.currentIndex = method_index
    ui.batchInputPath.currentPath, ui.batchOutputPath.currentPath = str(tmp_path / scans), str(batch_directory)
    try:
        driver.click("worklist")
        while True:
            report = driver.logic.measure()
            row = rows.pop(round(report.total.volume_ml, 1))
            assert (report.approval.by if report.approval else "") == row.get("approved_by", "")
            if not report.views:
                labels, _ = read_labels(batch_directory / row["segmentation"])
                assert report.total.voxels == np.count_nonzero(labels.array)
            if not rows:
                break
            driver.click("next")
    finally:
        ui.batchInputPath.currentPath = ui.batchOutputPath.currentPath = ""

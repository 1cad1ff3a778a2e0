"""A batch's cases, one after the other: heads, and sweeps from DICOM."""

import numpy as np
import pydicom
import pytest
import slicer

from panels import dicom_driver
from panels.segment_driver import load_volume, make_block_mask, make_head, make_sweep, paint_segment
from spaem import files

pytestmark = pytest.mark.usefixtures("database")


def write_in_template_space(path, image):
    """With qform code 0 and sform code 4."""
    files.write_image(path, image)
    content = bytearray(path.read_bytes())
    content[252:256] = np.array([0, 4], "<i2").tobytes()
    path.write_bytes(content)


def test_worklist_of_heads_with_two_channels(driver, run_batch, tmp_path):
    channels, _ = make_head(("t1", "t2"))
    for name, part in (("a", np.s_[:, :, :]), ("b", np.s_[:, :, ::-1])):
        for contrast, image in zip(("t1", "t2"), channels, strict=True):
            write_in_template_space(tmp_path / "in" / f"{name}_{contrast}.nii", image.cropped(part))
    driver.ui.methodComboBox.currentIndex, driver.ui.tissueBatchOutputsComboBox.currentIndex = 1, 1
    driver.panel.batch.contrasts = ("t1", "t2")
    table = run_batch()
    name, first = driver.parameters.volume.GetName(), driver.labels.array
    assert (driver.parameters.contrasts[:2], len(driver.parameters.channels)) == (["t1", "t2"], 2)
    assert not driver.logic.result.isEdited()
    before = table()[name]
    driver.set_slider("beta", 0.6)
    assert 0 < np.count_nonzero(driver.labels.array != first) < 0.1 * np.count_nonzero(first)
    paint_segment(
        driver.parameters.result,
        "SpAEM_3",
        make_block_mask(driver.labels) & (driver.labels.array == 0),
        driver.parameters.volume,
    )
    driver.click("approve")
    edited, row, report = driver.labels.array, table()[name], driver.logic.report
    assert (row["status"], row["approved_by"]) == ("approved", "A. Reader")
    assert float(row["white_matter_volume_ml"]) == pytest.approx(np.count_nonzero(edited == 3) * 0.027, rel=1e-4)
    assert [key for key in before if before[key] and not row[key]] == []
    driver.click("next")
    assert len(slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")) == 2
    driver.click("previous")
    np.testing.assert_array_equal(driver.labels.array, edited)
    assert (driver.logic.report.to_table(), driver.logic.report.to_brain_table()) == (
        report.to_table(),
        report.to_brain_table(),
    )
    assert (driver.ui.approveButton.text, driver.ui.betaSlider.value) == ("Reopen", pytest.approx(0.6))
    driver.click("batch")
    assert table()[name] == row
    structures = files.read_image(next(tmp_path.glob(f"out/structures/{name}*")))
    np.testing.assert_array_equal(structures.array != 0, edited != 0)


def test_worklist_from_dicom_names_each_patient_and_updates_the_export(driver, run_batch, set_dialog_path, tmp_path):
    for seed in (0, 1):
        fields = {"PixelSpacing": [0.7, 0.7], "SpacingBetweenSlices": 2, "PatientID": f"P{seed}"}
        dicom_driver.write_series(tmp_path / "in" / f"p{seed}", make_sweep(seed)[0].array.astype(np.uint8), **fields)
    driver.ui.batchDicomCheckBox.checked = True
    table, seen = run_batch(), []
    for step in ("next", "previous"):
        seen.append(driver.ui.patientNameLabel.text.split(" · ")[1])
        paint_segment(driver.parameters.result, "SpAEM_1", make_block_mask(driver.labels), driver.parameters.volume)
        driver.click("approve")
        set_dialog_path(tmp_path / seen[-1])
        driver.click("file")
        assert pydicom.dcmread(next(tmp_path.glob(f"{seen[-1]}/rtstruct*"))).PatientID == seen[-1]
        driver.click(step)
    assert sorted(seen) == ["P0", "P1"]
    assert [row["status"] for row in table().values()] == ["approved"] * 2
    exports = [pydicom.dcmread(path) for path in tmp_path.glob("out/**/rtstruct*")]
    assert sorted((item.PatientID, item.ApprovalStatus) for item in exports) == [("P0", "APPROVED"), ("P1", "APPROVED")]


@pytest.mark.parametrize("order", [1, -1])
def test_nifti_labelmap_has_its_scans_forms_and_order(driver, order, set_dialog_path, tmp_path):
    scan = tmp_path / "scan.nii"
    write_in_template_space(scan, make_sweep()[0].cropped(np.s_[::order, :, :]))
    driver.segment(load_volume(scan))
    header = scan.read_bytes()[252:328]
    scan.unlink()
    path = set_dialog_path(tmp_path / "labels.nii")
    driver.click("labelmap")
    assert path.read_bytes()[252:328] == header
    np.testing.assert_array_equal(files.read_image(path).to_canonical().array, driver.labels.to_canonical().array)

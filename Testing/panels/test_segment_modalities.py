"""One task covers every prostate scan: the panel names the model, lets the user overrule it, and recognises a head."""

import numpy as np
import pytest
import slicer

from panels.segment_driver import make_sweep
from spaem.model import starter_prior
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.micro_ultrasound import ANGULAR_STEP_DEGREES, PROBE_RADIUS_MM, create_micro_ultrasound_phantom
from spaem.phantoms.pelvis import create_pelvis_phantom
from SpAEMCommonLib import priors, segments


def test_mri_has_zones_and_its_detected_type_can_be_overruled(driver):
    driver.select_node("prior", priors.addPrior(starter_prior(), "Ultrasound site"))
    driver.segment(create_pelvis_phantom()[0])
    assert "built-in T2 MRI model" in driver.result_text
    driver.ui.psaLineEdit.text = "6"
    driver.click("target")
    transition_ml = np.count_nonzero(driver.labels.array == 2) * driver.labels.voxel_mm3 / 1000
    assert (driver.ui.modalityComboBox.currentText, "Model: " in driver.result_text) == ("T2 MRI (detected)", True)
    assert f"{6 / transition_ml:.3f}" in driver.result_text
    driver.ui.modalityComboBox.currentText = "Conventional ultrasound"
    driver.wait_until_idle()
    assert driver.logic.result.record.fit.modality == "ultrasound"


def test_head_switches_the_task_for_that_scan_only(driver):
    driver.segment(brain_phantom(1, spacing=3)[0][0])
    assert (driver.parameters.method, "is a head" in driver.message) == ("tissue", True)
    assert slicer.util.getNodesByClass("vtkMRMLSegmentationNode") == [driver.parameters.result]
    driver.select_node("volume", slicer.util.addVolumeFromArray(make_sweep()[0].array))
    assert driver.parameters.method == "outline"


def test_rotational_sweep_is_measured_and_exported_on_its_reconstruction(driver, set_dialog_path, tmp_path):
    driver.segment(create_micro_ultrasound_phantom()[0])
    assert (driver.ui.approveButton.enabled, driver.ui.targetButton.enabled) == (False, False)
    driver.ui.angularStepSpinBox.value, driver.ui.probeRadiusSpinBox.value = ANGULAR_STEP_DEGREES, PROBE_RADIUS_MM
    driver.click("reconstruct")
    volume_ml = driver.logic.report.total.volume_ml
    labels = segments.labelsFromNode(slicer.util.getNode("scan reconstructed outline"))
    assert np.count_nonzero(labels.array) * labels.voxel_mm3 / 1000 == pytest.approx(volume_ml, rel=0.01)
    path = set_dialog_path(tmp_path / "gland.stl")
    driver.click("surface")
    corners = np.fromfile(path, "<3f4,(3,3)<f4,<u2", offset=84)["f1"].astype(float)
    assert np.linalg.det(corners).sum() / 6000 == pytest.approx(volume_ml, rel=0.01)

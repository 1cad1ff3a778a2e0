"""Other structures overlap the gland without changing it and reach every report. Two outlines are shown together."""

import numpy as np
import pydicom
import pytest
import slicer

from panels import dicom_driver
from panels.segment_driver import export_segment, make_block_mask, make_head, make_sweep, save_and_reopen
from spaem import files
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.measure import compute_dice
from SpAEMCommonLib import nodes, segments
from SpAEMSegmentLib.logic import fusion, markups

pytestmark = pytest.mark.usefixtures("database")
VOXEL_ML = 0.7 * 0.7 * 2 / 1000


def get_editor_node():
    return slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")


def paint_in_editor(mask):
    """Paint the selected segment through Segment Editor's own logic, which applies the overwrite mode."""
    editor = get_editor_node()
    node, logic = editor.GetSegmentationNode(), slicer.vtkSlicerSegmentEditorLogic()
    layer = segments.createLabelmapLayer(
        nodes.imageFromVolume(editor.GetSourceVolumeNode()).with_array(mask), np.eye(4)
    )
    nodes.getVoxelArray(layer)[..., 0] = mask
    logic.SetMRMLScene(slicer.mrmlScene)
    logic.SetSegmentEditorNode(editor)
    logic.ModifySegmentByLabelmap(node, editor.GetSelectedSegmentID(), layer, logic.ModificationModeAdd, False, False)
    logic.SetSegmentEditorNode(None)
    logic.SetMRMLScene(None)


def return_to_panel(driver):
    slicer.util.selectModule("SpAEMSegment")
    driver.wait_until_idle()


def make_central_block(labels):
    return make_block_mask(labels, np.argwhere(labels.array).mean(axis=0).astype(int))


def get_structure_volumes(driver):
    return {structure.name: structure.volume_ml for structure in driver.logic.report.other_structures}


def load_dicom_sweep(directory, **fields):
    fields |= {"PixelSpacing": [0.7, 0.7], "SpacingBetweenSlices": 2}
    paths = dicom_driver.write_series(directory, make_sweep()[0].array.astype(np.uint8), **fields)
    return dicom_driver.load_series(paths, dicom_driver.VOLUME_PLUGIN)[0]


def test_segment_added_in_segment_editor_is_not_cut_out_of_the_gland(driver):
    node = driver.segment(make_sweep()[0])
    gland, block = driver.labels.array, make_central_block(driver.labels)
    driver.click("edit")
    editor = get_editor_node()
    assert editor.GetOverwriteMode() == editor.OverwriteAllSegments
    editor.SetSelectedSegmentID(node.GetSegmentation().AddEmptySegment("", "Calcification"))
    paint_in_editor(block)
    return_to_panel(driver)
    np.testing.assert_array_equal(driver.labels.array, gland)
    assert not driver.logic.result.isEdited()
    assert get_structure_volumes(driver) == {"Calcification": pytest.approx(block.sum() * VOXEL_ML, rel=1e-4)}
    assert "Calcification (mL)" in driver.result_text
    editor.SetAndObserveSegmentationNode(None)
    assert editor.GetOverwriteMode() == editor.OverwriteAllSegments


def test_painting_one_class_still_replaces_another_when_there_are_other_structures(driver):
    node = driver.segment(make_head()[0][0], tissues=True)
    driver.logic.addStructure("Lesion")
    before, block = driver.labels.array, make_central_block(driver.labels)
    driver.click("edit")
    paint_in_editor(block)
    return_to_panel(driver)
    for value in (1, 2, 3):
        actual = export_segment(node, f"SpAEM_{value}", driver.parameters.volume)
        np.testing.assert_array_equal(actual, np.where(block, 1, before) == value)
    driver.set_slider("beta", 0.8)
    assert driver.parameters.result is node
    assert (driver.labels.array[block & (before != 1)] == 1).all()


def test_urethra_lesion_and_target_follow_their_inputs_and_reach_every_export(
    driver, set_dialog_path, tmp_path, logged_warnings, caplog
):
    node = driver.segment(load_dicom_sweep(tmp_path / "in"))
    logged_warnings.clear()
    caplog.clear()
    volume, block = driver.parameters.volume, make_central_block(driver.labels)
    driver.click("lesion")
    paint_in_editor(block)
    return_to_panel(driver)
    driver.click("urethra")
    assert markups.isPlacing(driver.parameters.urethraPoints)
    center = np.argwhere(driver.labels.array).mean(axis=0)
    for slice_index in (12, 26, 19):
        driver.parameters.urethraPoints.AddControlPointWorld(driver.labels.to_ras([slice_index, *center[1:]]))
    driver.click("urethra")
    driver.click("target")
    driver.ui.baseMarginSpinBox.value, driver.ui.urethraDiameterSpinBox.value = 6, 8
    driver.set_slider("alpha", 0.1)
    driver.ui.readerLineEdit.text = "A. Reader"
    driver.click("approve")
    save_and_reopen(tmp_path)
    driver.wait_until_idle()
    node, volume, gland = driver.parameters.result, driver.parameters.volume, driver.labels.array != 0
    np.testing.assert_array_equal(gland, driver.logic.result.getLabels().array != 0)
    target = export_segment(node, "SpAEM.Target", volume)
    assert target[gland].all()
    extents = [np.array([np.argwhere(mask).min(axis=0), np.argwhere(mask).max(axis=0)]) for mask in (gland, target)]
    assert (extents[1] - extents[0]).tolist() == [[-2, -4, -4], [3, 0, 4]]
    expected = {
        "Lesion": block.sum() * VOXEL_ML,
        "Urethra": np.pi * 16 * 30 / 1000,
        "Target volume": target.sum() * VOXEL_ML,
    }
    assert get_structure_volumes(driver) == pytest.approx(expected, rel=0.05)
    assert driver.logic.report.approval

    set_dialog_path(tmp_path / "report.html")
    driver.click("report")
    assert all(name in (tmp_path / "report.html").read_text() for name in expected)
    set_dialog_path(tmp_path / "out")
    driver.click("dicom")
    structure_set, segmentation = (
        pydicom.dcmread(next(tmp_path.glob(f"out/{series_type}-*"))) for series_type in ("rtstruct", "seg")
    )
    assert [roi.ROIName for roi in structure_set.StructureSetROISequence] == ["Prostate", *expected]
    codes = {
        item.SegmentLabel: item.SegmentedPropertyTypeCodeSequence[0].CodeValue for item in segmentation.SegmentSequence
    }
    assert (codes["Prostate"], codes["Urethra"]) == ("41216001", "13648007")
    scan = files.read_image(tmp_path / "in")
    for name, mask in (("Prostate", gland), ("Lesion", block), ("Target volume", target)):
        for series_type in ("rtstruct", "seg"):
            labels = files.read_labels(next(tmp_path.glob(f"out/{series_type}-*")), segments=[name], scan=scan)[0]
            assert compute_dice(labels.array != 0, mask) > 0.98


def test_edited_target_volume_is_neither_regenerated_nor_removed_and_reaches_a_new_result(driver):
    node = driver.segment(make_sweep()[0])
    driver.click("target")
    driver.click("edit")
    get_editor_node().SetSelectedSegmentID("SpAEM.Target")
    paint_in_editor(make_block_mask(driver.labels))
    return_to_panel(driver)
    edited = export_segment(node, "SpAEM.Target", driver.parameters.volume)
    driver.ui.apexMarginSpinBox.value = 9
    driver.click("target")
    assert "has been edited" in driver.message
    node.GetSegmentation().RemoveSegment("SpAEM_1")  # An edit that cannot be tracked, so the next result is a new node.
    assert driver.segment() is not node
    np.testing.assert_array_equal(
        export_segment(driver.parameters.result, "SpAEM.Target", driver.parameters.volume), edited
    )


def test_two_outlines_are_aligned_without_moving_either_scan(driver):
    image = make_sweep()[0]
    angle = np.radians(15)
    motion = np.array(
        [[np.cos(angle), -np.sin(angle), 0, 40], [np.sin(angle), np.cos(angle), 0, -25], [0, 0, 1, 60], [0, 0, 0, 1]]
    )
    other_node, other_volume = driver.segment(Image(image.array, motion @ image.affine)), driver.parameters.volume
    driver.segment(image)
    fusion_volume = driver.parameters.volume
    driver.select_node("fusion", other_node)
    driver.click("fusionShow")
    outline_copy, scan_copy = (fusion.getFusionNode(driver.parameters, name) for name in ("outline", "scan"))
    assert (
        compute_dice(resample(segments.labelsFromNode(outline_copy), driver.labels, nearest=True), driver.labels.array)
        > 0.98
    )
    view = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLSliceCompositeNode")
    assert (outline_copy.GetDisplayVisibility(), view.GetForegroundVolumeID()) == (True, scan_copy.GetID())
    assert (other_volume.GetParentTransformNode(), other_node.GetParentTransformNode()) == (None, None)

    driver.click("fusionRegister")
    return_to_panel(driver)
    fixed, moving, transform = (
        fusion.getFusionNode(driver.parameters, name) for name in ("fixed", "moving", "transform")
    )
    fixed, moving = nodes.imageFromVolume(fixed), nodes.imageFromVolume(moving)
    moved = Image(moving.array, slicer.util.arrayFromTransformMatrix(transform) @ moving.affine)
    assert np.abs(resample(moved, fixed) - fixed.array).mean() < 0.5
    assert np.count_nonzero(fixed.array > 20) / 1000 == pytest.approx(driver.logic.report.total.volume_ml, rel=0.03)

    outline_copy = fusion.getFusionNode(driver.parameters, "outline")
    driver.select_scan(make_sweep(1)[0])
    assert (outline_copy.GetDisplayVisibility(), view.GetForegroundVolumeID()) == (False, None)
    driver.select_scan(fusion_volume)
    driver.click("fusionShow")
    assert view.GetForegroundVolumeID() is None


def test_outlines_of_different_patients_are_not_shown_together(driver, tmp_path, logged_warnings, caplog):
    other_node = driver.segment(load_dicom_sweep(tmp_path / "a", PatientID="P1"))
    driver.segment(load_dicom_sweep(tmp_path / "b", PatientID="P2"))
    logged_warnings.clear()
    caplog.clear()
    driver.select_node("fusion", other_node)
    driver.click("fusionShow")
    assert ("different patients" in driver.message, driver.ui.fusionShowButton.checked) == (True, False)

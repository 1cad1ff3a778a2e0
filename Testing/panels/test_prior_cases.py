"""Adding cases to SpAEMPrior's list, and the problems that it reports."""

from pathlib import Path

import numpy as np
import pytest
import slicer

from panels.prior_driver import PriorPanelDriver, add_outline, make_ball, make_scan, split_labels, write_cases
from panels.segment_driver import apply_transform, load_volume, paint_segment
from spaem.core.image import Image
from spaem.files import write_bytes, write_image, write_labels
from spaem.pictures import png_bytes
from SpAEMCommonLib import nodes, segments, selftest


@pytest.fixture
def driver(logged_warnings):
    return PriorPanelDriver()


def write_png(path, radius):
    write_bytes(path, png_bytes(np.repeat(make_ball(radius, value=255).array[5, :, :, None], 3, axis=2)))
    return path


def test_disabled_buttons_give_the_reason_in_their_tooltips(driver):
    for name, word in (("build", "cases"), ("validate", "two"), ("use", "Build"), ("save", "Build"), ("plot", "Valid")):
        button = getattr(driver.ui, f"{name}Button")
        assert not button.enabled
        assert word in button.toolTip
    driver.click("addScene")
    assert "no segmentation" in driver.message


def test_directory_is_paired_by_name_and_each_invalid_case_has_a_reason(driver, tmp_path):
    labels, scans = write_cases(tmp_path, (5, 6, 7, 8, 9, 10), scans=True)
    (scans / "case1.nrrd").unlink()
    (labels / "case2.nii.gz").write_bytes(b"half a file")
    write_labels(labels / "case3.nii.gz", make_ball(0), {})
    write_image(scans / "case4.nrrd", make_ball(0))
    driver.add_directory(labels, scans)
    assert driver.scans["case5"] == "case5.nrrd"
    assert driver.cases["case0"] == driver.cases["case5"] == "Label 1"
    for name, reason in (("case1", "no image"), ("case2", ""), ("case3", "empty"), ("case4", "blank")):
        assert driver.cases[name].startswith("Cannot be used")
        assert reason in driver.cases[name]
    assert driver.ui.countLabel.text == "2 of 6 will be used"
    driver.panel.validationForm.widgets["labels_only"].checked = True
    assert driver.build().cases == 2
    assert "without case1, case2, case3, case4" in driver.message

    write_cases(tmp_path, (5, 6, 7, 8, 9, 10), scans=True)
    driver.click("addFolder")
    assert list(driver.cases.values()) == ["Label 1"] * 6


def test_file_deleted_after_listing_is_reported(driver, tmp_path):
    driver.add_directory(*write_cases(tmp_path))
    (tmp_path / "labels" / "case1.nii.gz").unlink()
    assert driver.build().cases == 2
    assert "case1" in driver.message
    assert "Cannot be used" in driver.cases["case1"]


def test_directory_without_outlines_is_rejected(driver, tmp_path):
    driver.add_directory(tmp_path)
    assert "no labelmaps" in driver.message
    assert not driver.cases


def test_outlines_in_the_scene_find_their_scans(driver):
    add_outline(make_ball(7), "drawn", scan=make_scan(make_ball(7)))
    for name, radius, node_class in (("p/1", 8, "vtkMRMLLabelMapVolumeNode"), ("p2", 9, "vtkMRMLScalarVolumeNode")):
        nodes.addVolume(make_scan(make_ball(radius)), name)
        nodes.addVolume(make_ball(radius), f"{name}_mask", node_class)
    add_outline(make_ball(6), "alone")
    twin = add_outline(make_ball(10), "twin_seg")
    twins = [nodes.addVolume(make_scan(make_ball(10), seed), name) for seed, name in enumerate(("twin_t1", "twin_t2"))]
    driver.click("addScene")
    expected = {"drawn": "drawn image", "p/1_mask": "p/1", "p2_mask": "p2", "alone": "none", "twin_seg": "none"}
    assert driver.scans == expected
    assert "no scan" in driver.cases["alone"]
    assert "twin_t1, twin_t2" in driver.cases["twin_seg"]

    driver.select_node("labels", twin)
    driver.select_node("image", twins[1])
    driver.click("addPair")
    driver.click("addScene")
    assert driver.scans == expected | {"twin_seg": "twin_t2"}
    assert driver.cases["twin_seg"] == "Prostate"
    driver.select_node("labels", slicer.util.getNode("alone"))
    assert driver.ui.imageSelector.currentNode() is None


def test_loaded_outlines_are_paired_by_file_name_before_node_name(driver, tmp_path):
    pairs = {"labels/case1": "images/case1", "labels/case1_1": "images/case1_1", "b/seg": "b/image", "a/seg": "a/image"}
    logic = slicer.modules.volumes.logic()
    for radius, (labels, scan) in enumerate(pairs.items(), start=6):
        write_image(tmp_path / f"{scan}.nrrd", make_scan(make_ball(radius)))
        write_image(tmp_path / f"{labels}.nrrd", make_ball(radius))
    for names, is_labelmap in ((pairs.values(), 0), (reversed(pairs), 1)):
        for name in names:
            logic.AddArchetypeVolume(str(tmp_path / f"{name}.nrrd"), name.split("/")[1], is_labelmap)
    driver.click("addScene")
    files = [[Path(node.GetStorageNode().GetFileName()) for node in entry.nodes] for entry in driver.parameters.entries]
    assert files == [[tmp_path / f"{name}.nrrd" for name in pair] for pair in reversed(pairs.items())]


def test_segments_are_matched_by_name_whatever_their_values(driver):
    add_outline(split_labels(make_ball(8), (1, 2)), "first", {1: "Left", 2: "Right"})
    add_outline(split_labels(make_ball(9), (2, 1)), "second", {1: "right", 2: "LEFT"})
    driver.click("addScene")
    assert driver.build().classes == {1: "Left", 2: "Right"}
    left, right = (slicer.util.arrayFromVolume(volume) for volume in driver.logic.volumes().values())
    assert left.max() == right.max() == 1
    assert not (left * right).any()

    add_outline(split_labels(make_ball(7), (1, 0)), "third", {1: "Left"})
    driver.click("addScene")
    assert "lacks" in driver.cases["third"]


def test_overlapping_segments_require_a_selection(driver):
    for radius in (8, 9):
        node = add_outline(make_ball(radius), f"case{radius}", {1: "Gland"})
        lesion = add_outline(make_ball(3, value=2), "lesion", {2: "Lesion, left"})
        node.GetSegmentation().CopySegmentFromSegmentation(lesion.GetSegmentation(), segments.makeSegmentId(2))
        slicer.mrmlScene.RemoveNode(lesion)
    driver.click("addScene")
    assert "overlap" in driver.cases["case8"]
    assert driver.cases["case8"].endswith("under Segments")
    driver.click("build")
    assert "overlap" in driver.message
    assert not driver.parameters.prior
    driver.type_text("segments", 'gland, "Lesion, left"')
    assert list(driver.build().classes.values()) == ["Gland", "Lesion, left"]
    driver.type_text("segments", "Bladder")
    assert "no segment 'Bladder'" in driver.cases["case9"]


def test_atypical_cases_get_a_note(driver):
    driver.add_balls()
    add_outline(make_ball(10), "other", {1: "Bladder"})
    add_outline(Image(make_ball().array, make_ball().affine * [1, 5, 5, 1]), "unscaled")
    nodes.addVolume(make_ball().cropped(np.s_[5:6, :, :]), "frame", "vtkMRMLLabelMapVolumeNode")
    driver.click("addScene")
    assert driver.cases["other"] == "Bladder; taken as Prostate"
    assert "check its spacing" in driver.cases["unscaled"]
    assert "single frame" in driver.cases["frame"]
    assert driver.build().cases == 5


def test_one_scan_is_never_used_twice(driver, tmp_path):
    driver.add_directory(*write_cases(tmp_path, scans=True))
    volume = nodes.addVolume(make_scan(make_ball(7), 0), "again")
    segments.addSegmentation(make_ball(6), {1: "Prostate"}, "redrawn", volume)
    add_outline(make_ball(8), "copied", scan=make_scan(make_ball(8), 1))
    driver.click("addScene")
    assert "redrawn outlines the same scan" in driver.cases["case0"]
    assert "copy of case1" in driver.cases["copied"]
    assert driver.ui.countLabel.text == "2 of 5 will be used"
    driver.set_checked("redrawn", False)
    assert driver.cases["case0"] == "Label 1"
    assert driver.ui.countLabel.text == "3 of 5 will be used"


def test_typed_spacing_applies_only_to_files_without_one(driver, tmp_path):
    write_png(tmp_path / "a.png", 8)
    write_labels(tmp_path / "b.nrrd", make_ball(9).cropped(np.s_[5:6, :, :]).with_spacing([0.8, 0.8]), {1: ""})
    driver.add_directory(tmp_path)
    assert "state the spacing" in driver.cases["a"]
    driver.type_text("spacing", "fine")
    assert "two or three" in driver.message
    for text in ("0,5 0,5", "0.5,0.5", "0.5 x 0.5"):
        driver.type_text("spacing", text)
        sizes = [status.summary.sizeMm3 for status in driver.logic.getStatuses()]
        assert sizes == pytest.approx([make_ball(8).array[5].sum() / 4, make_ball(9).array[5].sum() * 0.8 * 0.8 * 2])


def test_mask_with_slicers_default_spacing_is_rejected(driver, tmp_path):
    path = tmp_path / "a_mask.nrrd"
    path.write_bytes(
        b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 30 30 12\nencoding: raw\n\n" + make_ball().array.tobytes()
    )
    load_volume(path)
    driver.click("addScene")
    assert "state the spacing" in driver.cases["a_mask"]


def test_transformed_outlines_are_used_in_world_coordinates(driver):
    first, _ = driver.add_balls(7, 8)
    apply_transform(np.diag([1.5, 1, 1, 1]), first)
    atlas = driver.build().volumes()[1]
    expected = (1.5 * make_ball(7).array.sum() + make_ball(8).array.sum()) * make_ball().voxel_mm3 / 2
    assert atlas.array.sum() * atlas.voxel_mm3 == pytest.approx(expected, rel=0.02)


def test_the_list_follows_edits_renaming_and_deletion(driver):
    first, second, third = (
        add_outline(make_ball(size), f"n{size}", scan=make_scan(make_ball(size))) for size in (0, 8, 9)
    )
    driver.click("addScene")
    assert "empty" in driver.cases["n0"]
    selftest.openPanel()
    paint_segment(first, segments.makeSegmentId(1), make_ball(7).array, slicer.util.getNode("n0 image"))
    first.SetName("n9")
    slicer.mrmlScene.RemoveNode(second)
    slicer.mrmlScene.RemoveNode(slicer.util.getNode("n9 image"))
    driver = PriorPanelDriver()
    assert driver.cases == {"n9": "Prostate", "n9 (2)": "Cannot be used: its scan was deleted from the scene"}
    driver.select_case("n9")
    driver.click("remove")
    assert [entry.labels for entry in driver.parameters.entries] == [third]
    assert "deleted" in driver.cases["n9"]
    driver.click("clear")
    assert not driver.cases
    assert first.GetScene()


def test_case_from_a_directory_can_be_shown_and_edited(driver, tmp_path):
    labels, scans = write_cases(tmp_path, scans=True)
    (labels / "case1.nii.gz").unlink()
    write_labels(labels / "case1.seg.nrrd", make_ball(8), {1: "Prostate"})
    driver.add_directory(labels, scans)
    before = [status.summary for status in driver.logic.getStatuses()]
    view = slicer.app.layoutManager().sliceWidget("Red").sliceLogic().GetSliceCompositeNode()
    for row in (0, 1):
        driver.select_case(f"case{row}")
        driver.click("showCase")
        entry = driver.parameters.entries[row]
        assert view.GetBackgroundVolumeID() == entry.image.GetID()
        assert view.GetLabelVolumeID() == (None if row else entry.labels.GetID())
    assert [status.summary for status in driver.logic.getStatuses()] == before
    assert 50 < entry.image.GetDisplayNode().GetWindowLevelMin() < 100
    paint_segment(entry.labels, segments.makeSegmentId(1), make_ball(10).array, entry.image)
    assert driver.logic.check()[1].summary.sizeMm3 == make_ball(10).array.sum() * make_ball().voxel_mm3

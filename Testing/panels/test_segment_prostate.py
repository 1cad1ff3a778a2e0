"""Segmenting and measuring a prostate sweep in the panel."""

import json
import sys

import numpy as np
import pytest
import slicer
import vtk

from panels.segment_driver import (
    apply_transform,
    capture_red_view,
    export_segment,
    fit_box_to_points,
    get_node_ids,
    make_sweep,
    save_and_reopen,
)
from spaem import __version__, cli, files
from spaem.measure import compute_dice
from spaem.outline import segment
from spaem.prior import Box, Case, build_prior
from SpAEMCommonLib import nodes, priors, segments
from SpAEMCommonLib.waiting import waitUntil
from SpAEMSegmentLib.logic import markups

RIGID_TRANSFORM = np.array([[0.96, -0.28, 0, 15], [0.28, 0.96, 0, -7], [0, 0, 1, 30], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def site_prior():
    return build_prior([Case(str(seed), make_sweep(seed)[1]) for seed in range(3)], names={1: "Prostate"})


def draw_box(driver, truth, depth=True):
    """Around the gland in the red view, where Slicer makes up a depth, and then from apex to base."""
    driver.click("box")
    assert markups.isPlacing(driver.parameters.box)
    inside = truth.to_ras(np.argwhere(truth.array))
    markups.stopPlacing(driver.parameters.box)
    fit_box_to_points(driver.parameters.box, inside)
    slicer.util.getNode("vtkMRMLSliceNodeRed").JumpSliceByOffsetting(*driver.parameters.box.GetCenter())
    driver.parameters.box.SetSize(*np.ptp(inside, axis=0)[[0, 1, 1]])
    driver.wait_until_idle()
    if depth:
        fit_box_to_points(driver.parameters.box, inside)
        driver.wait_until_idle()
    return Box.from_corners(inside.min(axis=0), inside.max(axis=0))


def compute_surface_volume(surface):
    mass = vtk.vtkMassProperties()
    mass.SetInputData(surface)
    return mass.GetVolume() / 1000


def test_self_test_passes(driver):
    sys.modules["SpAEMSegment"].SpAEMSegmentTest().runTest()


def test_segment_is_disabled_with_a_reason_until_there_is_a_scan(driver):
    assert not driver.ui.segmentButton.enabled
    assert "scan" in driver.ui.segmentButton.toolTip
    nodes.addVolume(make_sweep()[0], "scan")
    driver.wait_until_idle()
    assert driver.ui.segmentButton.enabled
    assert driver.ui.advancedSection.collapsed


def test_one_click_gives_the_outline_its_volume_and_the_psa_density(driver):
    image, truth = make_sweep()
    node = driver.segment(image)
    mask = export_segment(node, "SpAEM_1", driver.parameters.volume)
    volume_ml = mask.sum() * 0.7 * 0.7 * 2 / 1000
    assert compute_dice(mask, truth.array) > 0.8
    assert driver.table_row["Volume (mL)"] == f"{volume_ml:.1f}"
    driver.ui.psaLineEdit.text = "6,5"
    driver.wait_until_idle()
    assert f"{6.5 / volume_ml:.3f}" in driver.result_text
    driver.click("copy")
    assert f"Prostate\t{volume_ml:.1f}\t" in slicer.app.clipboard().text()
    driver.ui.psaLineEdit.text = "1,200"
    driver.wait_until_idle()
    assert "PSA density" not in driver.result_text
    assert "plain number" in driver.message


def test_command_line_the_logic_and_the_panel_give_identical_labels(driver, tmp_path):
    files.write_image(tmp_path / "scan.nrrd", make_sweep()[0])
    assert cli.main(["segment", str(tmp_path / "scan.nrrd"), "--alpha", "0.3", "-o", str(tmp_path / "out.nrrd")]) == 0
    expected = files.read_labels(tmp_path / "out.nrrd")[0].array
    driver.segment(slicer.modules.volumes.logic().AddArchetypeVolume(str(tmp_path / "scan.nrrd"), "scan"))
    driver.set_slider("alpha", 0.3)
    np.testing.assert_array_equal(driver.labels.array, expected)
    logic = sys.modules["SpAEMSegment"].SpAEMSegmentLogic()
    logic.parameters.result = None
    np.testing.assert_array_equal(segments.labelsFromNode(logic.segment()).array, expected)
    assert logic.report.total.voxels == np.count_nonzero(expected)


def test_alpha_redraws_the_slice_at_once_and_the_surface_on_release(driver):
    image, truth = make_sweep()
    driver.segment(image)
    driver.click("show3D")
    slicer.app.layoutManager().sliceWidget("Red").mrmlSliceNode().JumpSlice(*Box.around(truth).centre)
    driver.set_slider("alpha", 0)
    before, initial_fit, count = capture_red_view(), driver.logic.cachedFit, slicer.mrmlScene.GetNumberOfNodes()
    surface = driver.logic.result.model.GetPolyData()
    driver.ui.alphaSlider.value = 1
    waitUntil(lambda: not driver.panel.runner.isBusy)
    assert np.count_nonzero(capture_red_view() != before) > 100
    driver.wait_until_idle()
    np.testing.assert_array_equal(driver.labels.array, initial_fit.fit.labels(1).array)
    assert driver.logic.cachedFit is initial_fit
    assert slicer.mrmlScene.GetNumberOfNodes() == count
    rebuilt = compute_surface_volume(driver.logic.result.model.GetPolyData())
    assert rebuilt != compute_surface_volume(surface)
    assert rebuilt == pytest.approx(float(driver.table_row["Volume (mL)"]), rel=0.03)


def test_apex_and_base_have_their_own_alpha(driver):
    driver.segment(make_sweep()[0])
    driver.ui.thirdsCheckBox.click()
    driver.wait_until_idle()
    assert "press Segment" not in driver.result_text
    for name, value in (("apex", 1), ("alpha", 0.5), ("base", 0)):
        driver.set_slider(name, value)
    np.testing.assert_array_equal(driver.labels.array, driver.logic.cachedFit.fit.labels(0.5, 1, 0).array)
    driver.click("reset")
    assert not driver.ui.thirdsCheckBox.checked
    np.testing.assert_array_equal(driver.labels.array, segment(make_sweep()[0]).labels().array)


def test_outline_follows_the_box_and_the_points(driver):
    image, truth = make_sweep()
    driver.segment(image)
    free = driver.labels.array
    boxed = segment(image, box=draw_box(driver, truth))
    assert compute_dice(driver.labels.array, boxed.labels().array) > 0.999
    driver.click("points")
    points, inside = driver.parameters.points, truth.to_ras(np.argwhere(truth.array))
    assert markups.isPlacing(points)
    edge = inside[inside[:, 0].argmax()]
    points.AddControlPointWorld(edge)
    for point in (edge + np.array([3, 0, 0]), edge - np.array([4, 0, 0])):
        points.SetNthControlPointPositionWorld(0, point)
        driver.wait_until_idle()
        assert compute_dice(driver.labels.array, boxed.with_points(point[None]).labels().array) > 0.999
    driver.click("pointsClear")
    driver.click("boxRemove")
    np.testing.assert_array_equal(driver.labels.array, free)


def test_box_starts_with_the_outlines_depth(driver):
    image, truth = make_sweep()
    driver.segment(image)
    before = driver.logic.report.total
    draw_box(driver, truth, depth=False)
    assert driver.parameters.box.GetSize()[2] == pytest.approx(before.length_mm)
    assert driver.logic.report.total.volume_ml == pytest.approx(before.volume_ml, rel=0.15)


def test_box_drawn_without_an_outline_gives_no_volume_until_its_depth_has_been_set(driver):
    image, truth = make_sweep()
    driver.select_scan(image)
    draw_box(driver, truth, depth=False)
    driver.segment()
    size, centre = np.array(driver.parameters.box.GetSize()), np.array(driver.parameters.box.GetCenter())
    # Its height, the whole box, one end, and both ends.
    for deeper, shift, withheld in ((0, 0, True), (0, 2, True), (4, 2, True), (4, 0, False)):
        driver.parameters.box.SetSize(size + np.array([0, 1, deeper]))
        driver.parameters.box.SetCenter(centre + np.array([0, 0, shift]))
        driver.wait_until_idle()
        assert (driver.table_row["Volume (mL)"] == "-", "depth" in driver.result_text) == (withheld, withheld)


def test_scan_and_its_markups_under_transforms_are_handled_in_world_space(driver):
    image, truth = make_sweep()
    volume = driver.select_scan(image)
    box = draw_box(driver, truth)
    apply_transform(RIGID_TRANSFORM, volume, driver.parameters.box)
    node = driver.segment()
    moved = type(image)(image.array, RIGID_TRANSFORM @ image.affine)
    expected = segment(
        moved, box=Box(RIGID_TRANSFORM[:3] @ [*box.centre, 1], RIGID_TRANSFORM[:3, :3] @ box.half_edges)
    ).labels()
    assert driver.labels.same_grid(expected)
    assert compute_dice(driver.labels.array, expected.array) > 0.999
    assert compute_dice(export_segment(node, "SpAEM_1", volume), truth.array) > 0.85


def test_overlays_show_probabilities_and_are_removed_when_turned_off(driver):
    driver.segment(make_sweep()[0])
    before = get_node_ids()
    view = slicer.app.layoutManager().sliceWidget("Red").sliceLogic().GetSliceCompositeNode()
    for row, expected in ((1, driver.logic.cachedFit.fit.placed_prior()), (2, driver.logic.cachedFit.fit.posterior())):
        driver.ui.overlayComboBox.currentIndex = row
        driver.wait_until_idle()
        shown = nodes.imageFromVolume(slicer.mrmlScene.GetNodeByID(view.GetForegroundVolumeID()))
        assert shown.same_grid(expected)
        np.testing.assert_array_equal(shown.array, expected.array)
    driver.ui.overlayComboBox.currentIndex = 0
    driver.wait_until_idle()
    assert get_node_ids() == before


def test_reference_gives_dice_and_its_plot_and_other_segments_do_not_count(driver, tmp_path):
    image, truth = make_sweep()
    driver.segment(image)
    both = truth.array.copy()
    both[:3, :20] = 2
    driver.select_node(
        "reference", segments.addSegmentation(truth.with_array(both), {2: "Bladder", 1: "prostate"}, "truth")
    )
    for alpha in (0.5, 1):
        driver.set_slider("alpha", alpha)
        assert f"{compute_dice(driver.labels.array, truth.array):.3f}" in driver.ui.comparisonLabel.text
    assert "Dice, apex" in driver.ui.comparisonLabel.text
    driver.click("plot")
    save_and_reopen(tmp_path)
    driver.wait_until_idle()
    table = (
        driver.parameters.findNode(shared=False).GetNodeReference("SpAEM.DicePlot").GetPlotSeriesNode().GetTableNode()
    )
    assert slicer.util.arrayFromTableColumn(table, "Dice")[-1] == pytest.approx(
        compute_dice(driver.labels.array, truth.array)
    )


def test_segments_carry_terminology_provenance_their_source_and_its_study(driver):
    volume, hierarchy = driver.select_scan(make_sweep()[0]), slicer.mrmlScene.GetSubjectHierarchyNode()
    study = hierarchy.CreateStudyItem(hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), "patient"), "study")
    hierarchy.SetItemParent(hierarchy.CreateItem(study, volume), study)
    node = driver.segment()
    driver.set_slider("alpha", 0.25)
    tags = {name: vtk.reference("") for name in ("TerminologyEntry", "SpAEM")}
    assert all(node.GetSegmentation().GetSegment("SpAEM_1").GetTag(*tag) for tag in tags.items())
    assert "SCT^41216001^Prostate" in tags["TerminologyEntry"].get()
    generated = json.loads(tags["SpAEM"].get())
    assert (generated["version"], generated["settings"]["alpha"]) == (__version__, 0.25)
    assert node.GetNodeReference(node.GetReferenceImageGeometryReferenceRole()) is volume
    assert hierarchy.GetItemParent(hierarchy.GetItemByDataNode(node)) == study


def test_exports_lie_where_the_scan_does(driver, set_dialog_path, tmp_path):
    volume = driver.select_scan(make_sweep()[0])
    apply_transform(RIGID_TRANSFORM, volume)
    driver.segment()
    for button, name in (("labelmap", "out.nii.gz"), ("surface", "out.stl"), ("report", "out.html")):
        set_dialog_path(tmp_path / name)
        driver.click(button)
        assert "Saved" in driver.message
    labels = files.read_labels(tmp_path / "out.nii.gz")[0]
    assert labels.same_grid(nodes.imageFromVolume(volume))
    np.testing.assert_array_equal(labels.array, driver.labels.array)
    stl_reader = vtk.vtkSTLReader()
    stl_reader.SetFileName(str(tmp_path / "out.stl"))
    stl_reader.Update()
    inside = labels.to_ras(np.argwhere(labels.array)) * [-1, -1, 1]
    np.testing.assert_allclose(
        stl_reader.GetOutput().GetCenter(), (inside.min(axis=0) + inside.max(axis=0)) / 2, atol=1
    )
    assert compute_surface_volume(stl_reader.GetOutput()) == pytest.approx(
        driver.logic.report.total.volume_ml, rel=0.03
    )
    assert not driver.ui.show3DButton.checked
    page = (tmp_path / "out.html").read_text()
    assert driver.table_row["Volume (mL)"] in page
    assert "data:image/png" in page


def test_edit_button_opens_the_result_in_segment_editor(driver):
    node = driver.segment(make_sweep()[0])
    driver.click("edit")
    editor = slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")
    assert slicer.util.moduleSelector().selectedModule == "SegmentEditor"
    assert (editor.GetSegmentationNode(), editor.GetSourceVolumeNode()) == (node, driver.parameters.volume)


def test_saved_scene_reopens_with_its_settings_prior_and_result_and_the_slider_works(driver, site_prior, tmp_path):
    image, truth = make_sweep()
    driver.select_scan(image)
    driver.select_node("prior", priors.addPrior(site_prior, "Our site"))
    draw_box(driver, truth)
    driver.panel.inputs.forms["outline"].widgets["window"].value = 2.5
    driver.ui.psaLineEdit.text = "4"
    driver.segment()
    driver.set_slider("alpha", 0.9)
    saved, result_text, at_half = driver.labels.array, driver.result_text, driver.logic.cachedFit.fit.labels(0.5).array
    save_and_reopen(tmp_path)
    driver.wait_until_idle()
    assert driver.ui.priorSelector.currentNode().GetName().startswith("Our site")
    assert (driver.ui.alphaSlider.value, driver.parameters.settings.window, driver.result_text) == (
        0.9,
        2.5,
        result_text,
    )
    np.testing.assert_array_equal(driver.labels.array, saved)
    node = driver.parameters.result
    driver.set_slider("alpha", 0.5)
    assert driver.parameters.result is node
    assert compute_dice(driver.labels.array, at_half) > 0.999


def test_sites_prior_is_remembered_until_the_starter_is_chosen_again(driver, site_prior, set_dialog_path, tmp_path):
    files.write_prior(set_dialog_path(tmp_path / "ours.npz"), site_prior)
    driver.click("loadPrior")
    (tmp_path / "ours.npz").unlink()
    slicer.mrmlScene.Clear()
    driver.segment(make_sweep()[0])
    assert driver.ui.priorSelector.currentNode().GetName() == "ours"
    np.testing.assert_array_equal(driver.labels.array, segment(make_sweep()[0], site_prior).labels().array)
    driver.select_node("prior", None)
    slicer.mrmlScene.Clear()
    driver.wait_until_idle()
    assert driver.ui.priorSelector.currentNode() is None


def test_any_probability_volume_is_a_prior_and_anything_else_is_refused(driver):
    image, truth = make_sweep()
    volume = driver.select_scan(image)
    driver.select_node("prior", volume)
    before = get_node_ids()
    driver.click("segment")
    assert "probabilit" in driver.message
    assert get_node_ids() == before
    soft = truth.with_array((0.05 + 0.9 * truth.array).astype(np.float32))
    slicer.util.getModuleWidget("SpAEMSegment").usePrior(nodes.addVolume(soft, "atlas"))
    driver.segment()
    driver.set_slider("alpha", 1)
    assert compute_dice(driver.labels.array, truth.array) > 0.95


def test_sample_data_offers_the_phantoms(driver):
    sources = {source.sampleName: source for source in slicer.modules.sampleDataSources["SpAEM"]}
    assert set(sources) >= {"UltrasoundPhantom", "BrainPhantom"}
    sources["UltrasoundPhantom"].customDownloader(sources["UltrasoundPhantom"])
    driver.wait_until_idle()
    assert driver.ui.volumeSelector.currentNode().GetName() == "UltrasoundPhantom"


def test_range_is_beside_the_volume_and_the_density(driver):
    driver.segment(make_sweep()[0])
    driver.ui.psaLineEdit.text = "6"
    driver.wait_until_idle()
    low, high = driver.logic.report.total.volume_range_ml
    assert driver.table_row["90% range (mL)"] == f"{low:.1f} to {high:.1f}"
    assert f"{6 / high:.3f} to {6 / low:.3f}" in driver.result_text


def test_uncertainty_button_jumps_to_the_least_certain_point_and_toggles_the_overlay(driver):
    driver.segment(make_sweep()[0])
    driver.click("uncertainty")
    position = np.array(driver.logic.report.details["least_sure"])
    for view in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
        plane = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())[:3]
        assert (position - plane[:, 3]) @ plane[:, 2] == pytest.approx(0, abs=0.05)
    uncertainty = nodes.imageFromVolume(driver.parameters.overlayVolume)
    assert uncertainty.array[tuple(np.rint(uncertainty.to_index(position)).astype(int))] > 0.8 * uncertainty.array.max()
    driver.click("uncertainty")
    assert (driver.parameters.overlayVolume, driver.ui.uncertaintyButton.checked) == (None, False)


def test_views_zoom_to_the_gland(driver):
    image, truth = make_sweep()
    driver.segment(image)
    view = slicer.util.getNode("vtkMRMLSliceNodeRed")
    points = truth.to_ras(np.argwhere(truth.array))
    pixels = (
        np.c_[points, np.ones(len(points))] @ np.linalg.inv(slicer.util.arrayFromVTKMatrix(view.GetXYToRAS()))[:2].T
    )
    fractions = pixels / view.GetDimensions()[:2]
    assert 0 < fractions.min() < fractions.max() < 1
    assert np.ptp(fractions, axis=0).max() > 0.45


def test_em_settings_are_enabled_only_where_they_have_an_effect(driver):
    form = driver.panel.inputs.forms["outline"].widgets
    driver.segment(make_sweep()[0])
    assert not form["window"].enabled
    driver.parameters.update(preset="paper")
    driver.wait_until_idle()
    assert form["window"].enabled

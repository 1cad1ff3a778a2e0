"""No edit is lost, and no parameter of one scan is applied to another."""

import gc
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
import slicer
import vtk

from panels.segment_driver import (
    PanelDriver,
    export_segment,
    get_node_ids,
    make_block_mask,
    make_head,
    make_sweep,
    paint_segment,
    save_and_reopen,
)
from spaem.core.image import Image
from spaem.pipeline import outline
from SpAEMCommonLib import nodes
from SpAEMCommonLib.task import Task
from SpAEMCommonLib.waiting import waitUntil
from SpAEMSegmentLib.logic import markups


@pytest.fixture
def release_fit(monkeypatch):
    """An event that blocks each fit until it is set."""
    release, real = threading.Event(), outline.segment

    def segment_when_released(*arguments):
        while not release.is_set():
            arguments[-1](0.5, "Held")
            time.sleep(0.005)
        return real(*arguments)

    monkeypatch.setattr(outline, "segment", segment_when_released)
    return release


def start_segmenting(driver):
    driver.ui.segmentButton.click()
    waitUntil(lambda: driver.ui.progressBar.format == "Held")


@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize("again", ["segment", "slider"])
def test_manual_edit_is_measured_and_carried_into_the_next_result(driver, again, reopened, tmp_path):
    image = make_sweep()[0]
    node = driver.segment(image)
    edited = (driver.labels.array > 0) | make_block_mask(image)
    paint_segment(node, "SpAEM_1", make_block_mask(image), driver.parameters.volume)
    driver.wait_until_idle()
    if reopened:
        save_and_reopen(tmp_path)
    driver.wait_until_idle()
    node = driver.parameters.result
    assert driver.logic.report.total.voxels == edited.sum()
    driver.segment() if again == "segment" else driver.set_slider("alpha", 0.81)
    assert driver.parameters.result is node
    assert "your edits" in driver.result_text
    now = export_segment(node, "SpAEM_1", driver.parameters.volume)
    assert now[make_block_mask(image)].all()
    assert (driver.logic.report.total.voxels, (now == edited).all()) == (now.sum(), again == "segment")


def test_edit_made_while_another_scan_is_selected_is_kept_as_a_separate_result(driver):
    node, volume = driver.segment(make_sweep()[0]), driver.parameters.volume
    driver.select_scan(make_sweep(1)[0])
    paint_segment(node, "SpAEM_1", make_block_mask(make_sweep()[0]), volume)
    driver.select_scan(volume)
    edited = driver.labels.array > 0
    driver.set_slider("alpha", 0.11)
    assert (driver.parameters.result is not node, node.GetName() in driver.message) == (True, True)
    np.testing.assert_array_equal(export_segment(node, "SpAEM_1", volume), edited)
    driver.select_node("result", node)
    assert driver.logic.report.total.voxels == edited.sum()


def test_edit_made_during_the_run_is_kept(driver, release_fit):
    release_fit.set()
    node = driver.segment(make_sweep()[0])
    release_fit.clear()
    driver.panel.inputs.forms["outline"].widgets["window"].value = 3
    start_segmenting(driver)
    paint_segment(node, "SpAEM_1", make_block_mask(make_sweep()[0]), driver.parameters.volume)
    release_fit.set()
    driver.wait_until_idle()
    assert driver.labels.array[make_block_mask(make_sweep()[0])].all()


def test_edit_hidden_under_another_tissue_is_kept(driver):
    node = driver.segment(make_head()[0][0], tissues=True)
    white = driver.labels.array == 3
    node.GetSegmentation().SeparateSegmentLabelmap("SpAEM_1")
    paint_segment(node, "SpAEM_1", white, driver.parameters.volume)
    driver.set_slider("beta", 0.8)
    assert driver.parameters.result is not node
    assert export_segment(node, "SpAEM_1", driver.parameters.volume)[white].all()


@pytest.mark.parametrize("shared", [False, True])
def test_other_segments_and_the_users_names_are_never_touched(driver, shared):
    image = make_sweep()[0]
    node = driver.segment(image)
    segmentation = node.GetSegmentation()
    paint_segment(
        node, segmentation.AddEmptySegment("lesion", "Lesion"), make_block_mask(image), driver.parameters.volume
    )
    if not shared:
        segmentation.SeparateSegmentLabelmap("lesion")
    assert segmentation.GetNumberOfLayers() == 2 - shared
    segmentation.GetSegment("SpAEM_1").SetName("=Gland")
    node.SetName("Mine")
    for alpha in (1, 0.2):
        driver.set_slider("alpha", alpha)
    assert driver.parameters.result is node
    np.testing.assert_array_equal(export_segment(node, "lesion", driver.parameters.volume), make_block_mask(image))
    expected = driver.logic.cachedFit.fit.labels(0.2).array > 0
    np.testing.assert_array_equal(export_segment(node, "SpAEM_1", driver.parameters.volume), expected)
    assert (node.GetName(), driver.table_row["Structure"]) == ("Mine", "=Gland")
    driver.click("copy")
    assert "\n'=Gland\t" in slicer.app.clipboard().text()


def test_cancel_leaves_the_scene_as_it_was(driver, release_fit):
    driver.select_scan(make_sweep()[0])
    before = get_node_ids()
    start_segmenting(driver)
    driver.ui.cancelButton.click()
    assert not driver.panel.runner.isBusy
    release_fit.set()
    waitUntil(lambda: not driver.panel.runner.hasActiveThreads)
    driver.wait_until_idle()
    assert get_node_ids() == before
    assert driver.segment()


@pytest.mark.parametrize("how", ["delete", "close"])
def test_losing_the_scan_mid_run_leaves_no_stray_nodes(driver, release_fit, how):
    before = get_node_ids()
    volume = driver.select_scan(make_sweep()[0])
    driver.ui.psaLineEdit.text = "5"
    start_segmenting(driver)
    slicer.mrmlScene.RemoveNode(volume) if how == "delete" else slicer.mrmlScene.Clear()
    release_fit.set()
    driver.wait_until_idle()
    assert get_node_ids() == before
    assert not driver.ui.segmentButton.enabled


def test_scan_that_changes_mid_run_gets_no_result(driver, release_fit):
    volume = driver.select_scan(make_sweep()[0])
    start_segmenting(driver)
    slicer.util.updateVolumeFromArray(volume, make_sweep()[0].array[::-1])
    release_fit.set()
    driver.wait_until_idle()
    assert driver.parameters.result is None
    assert "changed during the run" in driver.message


def test_fit_is_dropped_when_the_scan_changes(driver):
    image = make_sweep()[0]
    driver.segment(image)
    driver.ui.overlayComboBox.currentIndex = 2
    driver.wait_until_idle()
    before = driver.labels.array
    slicer.util.updateVolumeFromArray(driver.parameters.volume, image.array[:, :, ::-1])
    driver.wait_until_idle()
    assert (driver.logic.cachedFit, driver.parameters.overlayVolume) == (None, None)
    assert "press Segment" in driver.result_text
    driver.set_slider("alpha", 0.4)
    assert "press Segment" not in driver.result_text
    assert (driver.labels.array != before).any()
    np.testing.assert_array_equal(driver.labels.array, driver.logic.cachedFit.fit.labels(0.4).array)


def test_one_scans_box_psa_and_settings_never_reach_the_next(driver):
    node = driver.segment(make_sweep()[0])
    first = driver.parameters.volume
    driver.ui.psaLineEdit.text = "8"
    driver.set_slider("alpha", 0.2)
    driver.click("points")
    points, result_text = driver.parameters.points, driver.result_text
    driver.select_scan(make_sweep(1)[0])
    assert (driver.ui.psaLineEdit.text, driver.parameters.points, driver.parameters.settings.alpha) == ("", None, None)
    assert not markups.isPlacing(points)
    assert not node.GetDisplayVisibility()
    assert "mL" not in driver.result_text
    assert driver.segment() is not node
    driver.select_node("volume", first)
    assert (driver.result_text, driver.ui.alphaSlider.value, driver.parameters.points) == (result_text, 0.2, points)


def test_deleting_an_input_never_selects_its_neighbour(driver):
    (image,), truth = make_head()
    driver.select_scan(image, tissues=True)
    masks = [nodes.addVolume(truth, "mask", "vtkMRMLLabelMapVolumeNode") for _ in range(3)]
    driver.select_node("mask", masks[1])
    slicer.mrmlScene.RemoveNode(masks[1])
    driver.wait_until_idle()
    assert (driver.parameters.mask, driver.ui.maskSelector.currentNode()) == (None, None)


def test_selector_that_moves_as_a_scene_finishes_loading_changes_nothing(driver):
    (image,), truth = make_head()
    driver.select_scan(image, tissues=True)
    mask, spare = (nodes.addVolume(truth, "mask", "vtkMRMLLabelMapVolumeNode") for _ in range(2))
    driver.select_node("mask", mask)

    def remove_node_and_reset_selector(*_):
        slicer.mrmlScene.RemoveNode(spare)
        driver.ui.maskSelector.setCurrentNode(None)

    tag = slicer.mrmlScene.AddObserver(slicer.mrmlScene.EndBatchProcessEvent, remove_node_and_reset_selector)
    slicer.mrmlScene.StartState(slicer.mrmlScene.BatchProcessState)
    slicer.mrmlScene.EndState(slicer.mrmlScene.BatchProcessState)
    slicer.mrmlScene.RemoveObserver(tag)
    driver.wait_until_idle()
    assert (driver.parameters.mask, driver.ui.maskSelector.currentNode()) == (mask, mask)


def test_measurements_say_so_when_the_views_show_another_scan(driver):
    driver.segment(make_sweep()[0])
    assert "the views show" not in driver.result_text
    scan = driver.parameters.volume
    slicer.util.setSliceViewerLayers(background=nodes.addVolume(make_sweep(1)[0], "next patient"))
    driver.wait_until_idle()
    driver.logic.selectScan(scan, "outline")
    driver.wait_until_idle()
    assert "the views show next patient" in driver.result_text


def test_cancel_never_leaves_old_measurements_beside_a_new_outline(driver):
    node = driver.segment(make_sweep()[0])
    paint_segment(node, "SpAEM_1", make_block_mask(make_sweep()[0]), driver.parameters.volume)

    def work(progress):
        while True:
            progress(0, "Held")
            time.sleep(0.005)

    driver.panel.runner.submit(lambda: Task(work, print))
    waitUntil(lambda: driver.ui.progressBar.format == "Held")
    driver.ui.cancelButton.click()
    driver.wait_until_idle()
    assert driver.logic.report.total.voxels == np.count_nonzero(driver.labels.array)


def test_deleted_result_is_recreated(driver):
    slicer.mrmlScene.RemoveNode(driver.segment(make_sweep()[0]))
    driver.wait_until_idle()
    assert "mL" not in driver.result_text
    assert not driver.ui.alphaSlider.enabled
    assert driver.segment()


def test_blank_or_empty_scan_gets_one_line_and_no_output(driver):
    empty = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", "scan")
    for scan in (empty, Image(np.zeros((20, 40, 40), np.uint8), np.eye(4))):
        volume = driver.select_scan(scan)
        before = get_node_ids()
        driver.click("segment")
        assert f"{volume.GetName()}: " in driver.message
        assert get_node_ids() == before


def test_scene_from_a_newer_version_is_not_misread(driver):
    driver.select_scan(make_sweep()[0])
    driver.parameters.requireNode(shared=True).SetParameter("Format", "99")
    driver.wait_until_idle()
    assert "newer" in driver.message


def test_reload_keeps_the_result_and_the_slider(driver):
    node = driver.segment(make_sweep()[0])
    slicer.util.reloadScriptedModule("SpAEMSegment")
    again = PanelDriver()
    assert again.panel is not driver.panel
    assert again.result_text == driver.result_text
    again.set_slider("alpha", 0.15)
    assert again.parameters.result is node
    np.testing.assert_array_equal(again.labels.array, again.logic.cachedFit.fit.labels(0.15).array)


def test_fifty_runs_leak_no_nodes_or_memory(driver):
    image = make_head()[0][0].cropped(np.s_[::2, :, :])
    driver.segment(image, tissues=True)

    def measure_usage(runs):
        for _ in range(runs):
            driver.parameters.volume.GetImageData().Modified()
            driver.ui.segmentButton.click()
            waitUntil(lambda: not driver.panel.runner.isBusy)
        driver.wait_until_idle()
        gc.collect()
        wrapped = sum(isinstance(thing, vtk.vtkObject) for thing in gc.get_objects())
        return get_node_ids(), wrapped, threading.active_count(), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        *before, bytes_before = measure_usage(2)
        *after, bytes_after = measure_usage(50)
    finally:
        tracemalloc.stop()
    assert after == before
    # Keeping even one labelmap a run would take 25 times this.
    assert bytes_after - bytes_before < 2 * image.array.size


def test_loading_the_modules_imports_none_of_the_methods():
    if "host.application" not in sys.modules:
        pytest.skip("needs a Python process of its own")
    script = "import sys, host; host.start(); print([name for name in sys.modules if name.startswith('spaem')])"
    directory = sys.modules["host"].ROOT / "Testing"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=directory, text=True).strip() == "[]"

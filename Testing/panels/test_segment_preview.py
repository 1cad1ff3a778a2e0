"""While a slider moves, the views show a preview that is not part of the scene."""

import json

import numpy as np
import pytest
import slicer

from panels.segment_driver import (
    capture_red_view,
    make_block_mask,
    make_head,
    make_sweep,
    paint_segment,
    save_and_reopen,
)
from spaem import files
from SpAEMCommonLib import nodes
from SpAEMSegmentLib.panel import controller

CASES = {"prostate": (lambda: make_sweep()[0], "alpha", 1), "brain": (lambda: make_head()[0][0], "beta", 1.5)}


@pytest.fixture(params=CASES)
def move_slider(request, driver, monkeypatch):
    """A function that moves the slider. The result is updated only by `release_slider`."""
    scan, name, value = CASES[request.param]
    monkeypatch.setattr(controller, "_SLIDER_DEBOUNCE_SECONDS", 600)
    slicer.util.mainWindow().resize(1920, 1080)
    driver.segment(scan(), tissues=name == "beta")
    slicer.util.setSliceViewerLayers(background=driver.parameters.volume, fit=True)
    driver.wait_until_idle()
    yield lambda: getattr(driver.ui, f"{name}Slider").setValue(value)
    release_slider(driver)


def release_slider(driver):
    driver.panel.runner.delayTasks(0)
    driver.panel.runner.submit(lambda: None)
    driver.panel.refresh()
    driver.wait_until_idle()


def test_preview_looks_like_the_result_that_follows_and_keeps_manual_edits(driver, move_slider):
    node, volume = driver.parameters.result, driver.parameters.volume
    middle = np.array(driver.labels.shape) // 2
    painted = make_block_mask(driver.labels, (middle[0] - 2, 2, middle[2])) & (driver.labels.array == 0)
    paint_segment(node, "SpAEM_1", painted, volume)
    driver.wait_until_idle()
    driver.panel.views.annotations.show(None)
    before = capture_red_view()
    move_slider()
    during = capture_red_view()
    added = painted & (driver.logic.cachedFit.fit.labels().array != 1) & (driver.labels.array == 1)
    assert set(driver.logic.createRegionLabeler()(np.s_[:, :, :]).array[added]) == {1}
    release_slider(driver)
    driver.panel.views.annotations.show(None)
    after = capture_red_view()
    stale, wrong = (np.count_nonzero(np.abs(item - after).max(axis=1) > 20) for item in (before, during))
    assert stale > 200
    assert wrong < 0.5 * stale  # Slicer rounds a line's corners otherwise.
    assert (driver.panel.controller.slicePreview.result, node.GetDisplayNode().GetVisibility2D()) == (None, True)


def test_preview_is_never_edited_measured_approved_or_saved(driver, move_slider, tmp_path):
    before, change_key = driver.labels.array, nodes.getChangeKey(driver.parameters.result)
    move_slider()
    assert driver.panel.controller.slicePreview.result
    assert (nodes.getChangeKey(driver.parameters.result), driver.logic.result.isEdited()) == (change_key, False)
    assert driver.logic.measure().total.voxels == np.count_nonzero(before)
    driver.ui.approveButton.click()
    assert not driver.logic.result.approval
    save_and_reopen(tmp_path)
    release_slider(driver)
    np.testing.assert_array_equal(driver.labels.array, before)
    assert (driver.logic.result.isEdited(), driver.parameters.result.GetDisplayNode().GetVisibility2D()) == (
        False,
        True,
    )


def test_export_that_is_requested_during_a_preview_waits_for_the_whole_result(
    driver, move_slider, set_dialog_path, tmp_path
):
    before, path = driver.labels.array, set_dialog_path(tmp_path / "labels.nrrd")
    move_slider()
    driver.ui.labelmapButton.click()
    release_slider(driver)
    assert (driver.labels.array != before).any()
    np.testing.assert_array_equal(files.read_image(path).array, driver.labels.array)


def test_slider_update_cancelled_by_another_scan_resumes_on_return(driver, move_slider):
    before, volume = driver.labels.array, driver.parameters.volume
    move_slider()
    driver.ui.volumeSelector.setCurrentNode(nodes.addVolume(make_sweep(1)[0], "next"))
    release_slider(driver)
    assert driver.logic.result is None
    driver.ui.volumeSelector.setCurrentNode(volume)
    release_slider(driver)
    assert (driver.labels.array != before).any()
    assert driver.logic.result.record.fit.settings == json.loads(json.dumps(driver.parameters.settings.to_dict()))

"""Building, storing, validating and using a prior through SpAEMPrior's panel."""

import csv
import gc
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import slicer

import SpAEMPrior
from panels.prior_driver import (
    PriorPanelDriver,
    add_outline,
    make_ball,
    make_scan,
    read_cells,
    split_labels,
    write_cases,
)
from panels.segment_driver import PanelDriver, capture_red_view, get_node_ids, make_sweep, save_and_reopen
from spaem.cli import main
from spaem.core.resample import resample
from spaem.files import read_prior
from spaem.measure import compute_dice
from spaem.outline import segment
from SpAEMCommonLib import nodes, priors, segments
from SpAEMCommonLib.waiting import waitUntil
from SpAEMPriorLib.logic import prior_logic
from SpAEMSegmentLib.panel import site_prior


@pytest.fixture
def driver(logged_warnings):
    yield PriorPanelDriver()
    for method in ("outline", "tissue"):
        site_prior.saveSitePrior(method, None)


@pytest.fixture
def blocking_build(monkeypatch):
    """Make building run until it is cancelled. The returned event is set when it starts."""
    started = threading.Event()

    def build(cases, settings, names, progress):
        started.set()
        while True:
            progress(0.5, "Averaging the cases")
            time.sleep(0.005)

    monkeypatch.setattr(prior_logic, "build_prior", build)
    return started


def find_prior_nodes():
    return [
        node
        for node in slicer.util.getNodesByClass("vtkMRMLScriptedModuleNode")
        if node.GetAttribute(priors.PRIOR_ATTRIBUTE)
    ]


def read_chart_series(chart):
    series = [chart.GetNthPlotSeriesNode(number) for number in range(chart.GetNumberOfPlotSeriesNodes())]
    return {
        line.GetName(): slicer.util.arrayFromTableColumn(line.GetTableNode(), line.GetYColumnName()).tolist()
        for line in series
    }


@pytest.mark.usefixtures("short_training")
def test_self_test_passes_without_changing_the_site_prior():
    SpAEMPrior.SpAEMPriorTest().runTest()
    assert site_prior.loadSitePrior("outline") is None


def test_probability_volume_is_the_mean_of_the_outlines_and_is_shown_in_colour(driver):
    driver.add_balls(6, 7, 8, 9)
    driver.set_checked("ball6", False)
    assert driver.build().classes == {1: "Prostate"}
    volume = driver.logic.volumes()[1]
    probabilities = resample(nodes.imageFromVolume(volume), make_ball())
    np.testing.assert_allclose(
        probabilities, np.mean([make_ball(radius).array for radius in (7, 8, 9)], axis=0), atol=1e-4
    )
    red, green, blue = capture_red_view().T[:3]
    assert ((red > 200) & (green > 200) & (blue < 80)).mean() > 0.1
    assert "Cases: 3" in driver.ui.summaryLabel.text


def test_legend_is_updated_when_a_scan_replaces_the_atlas(driver):
    driver.add_balls()
    driver.build()
    (legend,) = slicer.util.getNodesByClass("vtkMRMLColorLegendDisplayNode")
    scan, modified_time = nodes.addVolume(make_ball(), "scan"), legend.GetMTime()
    slicer.util.setSliceViewerLayers(background=scan)
    assert legend.GetMTime() > modified_time


def test_each_class_can_be_viewed_even_after_its_volume_is_deleted(driver):
    for radius in (8, 9):
        nodes.addVolume(split_labels(make_ball(radius), (4, 6)), f"map{radius}", "vtkMRMLLabelMapVolumeNode")
    driver.click("addScene")
    driver.type_text("labelNames", "six")
    driver.click("build")
    assert "1=Prostate" in driver.message
    driver.type_text("labelNames", "6 = Right")
    assert driver.build().classes == {4: "Label 4", 6: "Right"}
    slicer.mrmlScene.RemoveNode(driver.logic.volumes()[6])
    driver.ui.classComboBox.currentIndex = 1
    view = slicer.app.layoutManager().sliceWidget("Red").sliceLogic().GetSliceCompositeNode()
    assert slicer.mrmlScene.GetNodeByID(view.GetBackgroundVolumeID()).GetName() == "Site prior - Right (atlas only)"


def test_the_panel_saves_the_prior_that_the_command_line_builds(driver, set_dialog_path, tmp_path):
    labels, _ = write_cases(tmp_path)
    assert main(["prior", str(labels), "--smoothing", "1.5", "--quiet", "-o", str(tmp_path / "command.npz")]) == 0
    driver.add_directory(labels)
    driver.panel.priorForm.widgets["smoothing"].value = 1.5
    driver.build()
    saved = set_dialog_path(tmp_path / "panel.npz")
    driver.click("save")
    assert saved.read_bytes() == (tmp_path / "command.npz").read_bytes()

    slicer.mrmlScene.Clear()
    driver.click("load")
    assert driver.ui.priorSelector.currentNode().GetName() == "panel"
    assert driver.logic.prior.settings.smoothing == 1.5


def test_a_bad_file_or_name_is_refused_and_changes_nothing(driver, set_dialog_path, tmp_path):
    driver.add_balls()
    driver.build()
    before, node = get_node_ids(), driver.parameters.prior
    set_dialog_path(tmp_path / "broken.npz").write_bytes(priors.getPriorBytes(node)[:500])
    driver.click("load")
    assert "damaged" in driver.message
    scan = set_dialog_path(tmp_path / "scan.nrrd")
    scan.write_text("a scan")
    for button in ("save", "load"):
        driver.click(button)
        assert ".npz" in driver.message
    assert (get_node_ids(), driver.parameters.prior, scan.read_text()) == (before, node, "a scan")


def test_a_build_replaces_only_an_unused_prior_of_the_same_name(driver, tmp_path):
    driver.add_balls()

    def build_and_list_names():
        driver.build()
        return [node.GetName() for node in find_prior_nodes()]

    assert build_and_list_names() == build_and_list_names() == ["Site prior"]
    driver.parameters.prior.SetName("kept")
    assert build_and_list_names() == ["kept", "Site prior"]
    driver.type_text("name", "Second")
    assert build_and_list_names() == ["kept", "Site prior", "Second"]
    PanelDriver().select_node("prior", driver.logic.volumes()[1])
    driver = PriorPanelDriver()
    assert build_and_list_names() == build_and_list_names() == ["kept", "Site prior", "Second", "Second 2"]


def test_use_button_selects_the_prior_in_spaem_segment_and_saves_it_as_the_default(driver):
    driver.add_balls()
    driver.build()
    data = priors.getPriorBytes(driver.parameters.prior)
    driver.click("use")
    assert slicer.util.selectedModule() == "SpAEMSegment"
    segment_driver = PanelDriver()
    assert segment_driver.ui.priorSelector.currentNode() is driver.parameters.prior
    assert segment_driver.parameters.volume is None, "the probability volume was taken for a scan"
    scan = nodes.addVolume(make_scan(make_ball()), "next patient")
    slicer.util.setSliceViewerLayers(background=scan)
    segment_driver.wait_until_idle()
    assert segment_driver.parameters.volume is scan
    slicer.mrmlScene.Clear()
    segment_driver.wait_until_idle()
    assert priors.getPriorBytes(segment_driver.parameters.prior) == data
    segment_driver.segment(make_scan(make_ball(8.5)))
    assert (segment_driver.labels.array == make_ball(8.5).array).mean() > 0.98


def test_tissue_prior_is_not_saved_as_the_outline_default(driver):
    for radius in (9, 10):
        layers = make_ball(radius).with_array(sum(make_ball(radius - depth).array for depth in (0, 2, 5)))
        add_outline(layers, f"brain{radius}", {1: "CSF", 2: "Gray matter", 3: "White matter"})
    driver.click("addScene")
    driver.build()
    driver.click("use")
    assert PanelDriver().parameters.method == "tissue"
    assert site_prior.loadSitePrior("outline") is None


@pytest.mark.parametrize("stop", ["cancel", "delete", "close"])
def test_cancelled_build_leaves_the_scene_unchanged(driver, blocking_build, stop):
    first, *_ = driver.add_balls()
    before = get_node_ids()
    driver.ui.buildButton.click()
    waitUntil(lambda: blocking_build.is_set() and driver.ui.progressBar.value > 0)
    assert not driver.ui.buildButton.enabled
    {"cancel": driver.ui.cancelButton.click, "delete": lambda: slicer.mrmlScene.RemoveNode(first)}.get(
        stop, slicer.mrmlScene.Clear
    )()
    waitUntil(lambda: not (driver.panel.isBusy or driver.panel.runner.hasActiveThreads))
    assert set(get_node_ids()) <= set(before)
    assert not driver.parameters.prior
    assert len(driver.cases) == {"cancel": 3, "delete": 2, "close": 0}[stop]
    assert ("ball7 was deleted" in driver.message) == (stop == "delete")


def test_leave_one_out_scores_the_atlas_and_names_the_outlier(driver, set_dialog_path, tmp_path):
    masks = {f"ball{radius}": make_ball(radius) for radius in (7.6, 7.8, 8, 8.2, 8.4)} | {
        "<b>=odd": make_ball(8, shift=6)
    }
    for name, mask in masks.items():
        add_outline(mask, name)
    driver.click("addScene")
    driver.click("validate")
    for name, score, *_ in read_cells(driver.ui.scoreTable):
        vote = np.mean([mask.array for other, mask in masks.items() if other != name], axis=0) > 0.5
        truth = masks[name].array > 0
        assert float(score) == pytest.approx(2 * (vote & truth).sum() / (vote.sum() + truth.sum()), abs=6e-4)
    text = driver.ui.scoresLabel.text
    assert "6 cases, leave-one-out" in text
    assert "worst first: &lt;b&gt;=odd" in text
    assert slicer.util.getNode("Validation scores").GetNumberOfRows() == driver.ui.scoreTable.rowCount == 6
    assert not driver.ui.plotButton.enabled
    path = set_dialog_path(tmp_path / "scores.csv")
    driver.click("scores")
    *_, last = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
    assert float(last["dice"]) == pytest.approx(float(score), abs=6e-4)

    assert "changed" not in text
    driver.set_checked("<b>=odd", False)
    assert "changed" in driver.ui.scoresLabel.text
    driver.ui.foldsComboBox.currentIndex = 3
    driver.click("validate")
    assert "5 cases, 3 folds" in driver.ui.scoresLabel.text
    assert "changed" not in driver.ui.scoresLabel.text


def test_validation_compares_with_the_starter_prior_and_shows_a_held_out_result(driver):
    cases = [make_sweep(seed) for seed in range(2)]
    for number, (image, truth) in enumerate(cases):
        add_outline(truth, f"case{number}", scan=image)
    driver.click("addScene")
    driver.panel.validationForm.widgets["labels_only"].checked = driver.ui.baselinesCheckBox.checked = True
    driver.click("validate")
    assert not driver.ui.progressBar.isVisibleTo(driver.ui.progressBar.parent())
    assert all(text in driver.ui.scoresLabel.text for text in ("the starter: Dice", "surface distance (mm)"))
    assert ("Plain EM" in driver.ui.scoresLabel.text, "Plain EM" in driver.ui.baselinesLabel.text) == (False, True)
    (image, truth), (_, site_dice, starter, *_) = cases[1], read_cells(driver.ui.scoreTable)[1]
    starter_labels = segment(image).labels()
    assert float(starter) == pytest.approx(compute_dice(starter_labels.array, truth.array), abs=6e-4)
    volumes = read_chart_series(slicer.util.getNode("Volume agreement"))["Starter prior"]
    assert pytest.approx(np.count_nonzero(starter_labels.array) * 0.98 / 1000, rel=1e-4) in volumes
    driver.ui.scoreTable.selectRow(1)
    driver.click("showScored")
    shown = [node for node in slicer.util.getNodesByClass("vtkMRMLSegmentationNode") if node.GetDisplayVisibility()]
    assert [node.GetName() for node in shown] == ["case1", "case1 held-out result"]
    held_out = resample(segments.labelsFromNode(shown[1]), truth, nearest=True)
    assert float(site_dice) == pytest.approx(compute_dice(held_out, truth.array), abs=6e-4)


@pytest.mark.usefixtures("short_training")
def test_the_plot_has_dice_against_alpha_beside_the_atlas_and_survives_a_saved_scene(driver, tmp_path):
    driver.add_directory(*write_cases(tmp_path, (6, 8), scans=True))
    add_outline(make_ball(9), 'a "9"; é', scan=make_scan(make_ball(9)))
    add_outline(make_ball(7), "unscanned")
    driver.click("addScene")
    driver.panel.validationForm.widgets["labels_only"].checked = True
    driver.click("validate")
    assert "Not scored: unscanned" in driver.ui.scoresLabel.text
    curves = read_chart_series(slicer.util.getNode("Validation"))
    atlas = np.mean([row["dice"] for row in driver.parameters.scores.csvRows if row["method"] == "atlas"])
    assert (set(curves), slicer.util.getNode("Validation").GetYAxisRange()) == ({"SpAEM", "Atlas alone"}, (0, 1))
    assert curves["Atlas alone"] == pytest.approx([atlas] * 11, abs=6e-4)
    assert max(curves["SpAEM"]) > atlas + 0.05

    driver.panel.validationForm.widgets["labels_only"].checked = False
    driver.set_checked("unscanned", False)
    assert driver.build().alpha is not None
    shown = (
        driver.cases,
        driver.scans,
        driver.ui.summaryLabel.text,
        driver.ui.scoresLabel.text,
        read_cells(driver.ui.scoreTable),
    )
    data = priors.getPriorBytes(driver.parameters.prior)
    save_and_reopen(tmp_path)
    driver.wait_until_idle()
    assert (
        driver.cases,
        driver.scans,
        driver.ui.summaryLabel.text,
        driver.ui.scoresLabel.text,
        read_cells(driver.ui.scoreTable),
    ) == shown
    assert priors.getPriorBytes(driver.parameters.prior) == priors.getPriorBytes(driver.logic.volumes()[1]) == data
    assert len(read_chart_series(driver.parameters.node.GetNodeReference("SpAEM.Plot"))) == len(curves)
    driver.panel.validationForm.widgets["labels_only"].checked = True
    driver.set_checked("unscanned", True)
    assert "changed" not in driver.ui.scoresLabel.text


def test_the_scene_file_alone_holds_the_prior_and_counts_as_unsaved_until_then(driver, tmp_path):
    driver.add_directory(*write_cases(tmp_path))
    path = str(tmp_path / "scene.mrml")
    assert slicer.mrmlScene.Commit(path)
    driver.build()
    assert slicer.mrmlScene.GetModifiedSinceRead()
    data = priors.getPriorBytes(driver.parameters.prior)
    # Slicer logs an error for any displayed volume that a scene was saved without.
    slicer.util.setSliceViewerLayers(background=None)
    assert slicer.mrmlScene.Commit(path)
    slicer.mrmlScene.Clear()
    slicer.mrmlScene.SetURL(path)
    slicer.mrmlScene.Import()
    driver.click("view")
    assert priors.getPriorBytes(driver.parameters.prior) == data
    assert slicer.util.arrayFromVolume(driver.logic.volumes()[1]).max() == 1


def test_reload_keeps_the_list_and_the_prior(driver):
    driver.add_balls()
    driver.build()
    slicer.util.reloadScriptedModule("SpAEMPrior")
    reloaded = PriorPanelDriver()
    assert reloaded.panel is not driver.panel
    assert (reloaded.cases, reloaded.ui.summaryLabel.text) == (driver.cases, driver.ui.summaryLabel.text)
    reloaded.set_checked("ball7", False)
    assert reloaded.build().cases == 2


def test_the_logic_needs_no_panel(tmp_path):
    logic = SpAEMPrior.SpAEMPriorLogic()
    logic.addFolder(write_cases(tmp_path)[0])
    logic.addCase(add_outline(make_ball(10), "fourth"))
    logic.build()
    logic.save(tmp_path / "site.npz")
    assert read_prior(tmp_path / "site.npz").cases == 4
    assert logic.validate().scheme == "4 cases, leave-one-out"


def test_the_sample_is_a_set_of_usable_cases(driver):
    source = next(each for each in slicer.modules.sampleDataSources["SpAEM"] if each.sampleName == "OutlinedPhantoms")
    assert Path(source.thumbnailFileName).is_file()
    source.customDownloader(source)
    driver.click("addScene")
    assert list(driver.cases.values()) == ["Prostate"] * 5


def test_fifty_builds_leak_no_nodes_threads_or_memory(driver):
    driver.add_balls(7, 8)

    def measure_usage(build_count):
        for _ in range(build_count):
            driver.click("build")
        driver.click("validate")
        gc.collect()
        return len(get_node_ids()), threading.active_count(), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        *before, bytes_before = measure_usage(2)
        *after, bytes_after = measure_usage(50)
    finally:
        tracemalloc.stop()
    assert after == before
    # Leaking one atlas per build would take ten times this.
    assert bytes_after - bytes_before < 5 * driver.logic.prior.organ_atlas.probabilities.nbytes

"""Reviewing an outline: selecting the right scan, correcting, undoing and approving."""

import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
import qt
import slicer
from scipy import ndimage

from panels import dicom_driver
from panels.prior_driver import PriorPanelDriver, add_outline, make_ball, make_scan
from panels.segment_driver import (
    drag_mouse,
    get_red_widget,
    make_block_mask,
    make_head,
    make_sweep,
    paint_segment,
    save_and_reopen,
)
from spaem import files
from spaem.core.errors import Flag
from spaem.pipeline import outline as outline_job
from spaem.prior import Case, build_prior
from SpAEMCommonLib import nodes, priors, segments
from SpAEMSegmentLib.logic import markups

pytestmark = pytest.mark.usefixtures("database")
TAGS = {"PixelSpacing": [0.7, 0.7], "SpacingBetweenSlices": 2}


def show_volume(volume, driver):
    slicer.util.setSliceViewerLayers(background=volume, fit=True)
    driver.wait_until_idle()
    return volume


def is_visible(node):
    return bool(node.GetDisplayVisibility() and node.GetDisplayNode().GetSegmentVisibility("SpAEM_1"))


def get_labelled_slices(driver):
    return np.flatnonzero(driver.labels.array.any(axis=(1, 2)))


def go_to_slice(driver, k):
    get_red_widget().mrmlSliceNode().JumpSliceByOffsetting(*driver.labels.to_ras([k, 0, 0]))


def drag_outline_outwards(driver, voxels=6):
    """The last voxel of the middle slice's middle row. Returns the index of one that this brings inside."""
    k = int(get_labelled_slices(driver).mean())
    j = int(np.flatnonzero(driver.labels.array[k].any(axis=1)).mean())
    i = np.flatnonzero(driver.labels.array[k, j])[-1]
    go_to_slice(driver, k)
    drag_mouse(driver, *driver.labels.to_ras([[k, j, i], [k, j, i + voxels]]))
    return k, j, i + voxels - 1


def load_dicom_sweep(directory, seed=0, **fields):
    series = dicom_driver.write_series(directory, make_sweep(seed)[0].array.astype(np.uint8), **TAGS | fields)
    return dicom_driver.load_series(series, dicom_driver.VOLUME_PLUGIN)[0]


@pytest.fixture
def withheld_fit(monkeypatch):
    """Give every fit a flag that withholds its sizes."""
    real, flag = outline_job.segment, Flag("unsupported", "The image does not support this outline.", True)
    monkeypatch.setattr(outline_job, "segment", lambda *given: replace(real(*given), extra_flags=(flag,)))


def test_segment_runs_the_scan_that_was_just_loaded_and_only_its_outline_shows(
    driver, tmp_path, logged_warnings, caplog
):
    first = show_volume(load_dicom_sweep(tmp_path / "a"), driver)
    node = driver.segment()
    assert "Phantom, One · P1 · 2024-01-31" in driver.ui.patientNameLabel.text
    slicer.util.selectModule("SegmentEditor")
    second = show_volume(load_dicom_sweep(tmp_path / "b", 1, PatientName="Phantom^Two", PatientID="P2"), driver)
    assert not is_visible(node)
    slicer.util.selectModule("SpAEMSegment")
    driver.wait_until_idle()
    assert ("Two" in driver.ui.patientNameLabel.text, "mL" in driver.result_text) == (True, False)
    other = driver.segment()
    assert (driver.logic.result.volume, is_visible(node), is_visible(other)) == (second, False, True)
    show_volume(first, driver)
    assert (driver.parameters.result, is_visible(node), is_visible(other)) == (node, True, False)
    logged_warnings.clear()  # What Slicer's loader says of these files.
    caplog.clear()


def test_scan_can_be_chosen_over_another_of_the_same_name(driver):
    first, second = driver.select_scan(make_sweep()[0]), driver.select_scan(make_sweep(1)[0])
    second.SetName(first.GetName())
    driver.select_node("volume", first)
    assert (driver.parameters.volume, driver.panel.getBackgroundVolume()) == (first, first)


def test_show_in_spaem_prior_puts_no_case_under_another_patients_result(driver):
    node = driver.segment(make_sweep()[0])
    case, prior_driver = add_outline(make_ball(), "case", scan=make_scan(make_ball())), PriorPanelDriver()
    prior_driver.logic.addCase(case, slicer.util.getNode("case image"))
    prior_driver.wait_until_idle()
    prior_driver.select_case("case")
    prior_driver.click("showCase")
    assert (is_visible(node), is_visible(case)) == (False, True)


def test_wheel_changes_no_value_and_scrolls_the_panel(driver):
    driver.segment(make_sweep()[0])
    before, position = driver.ui.alphaSlider.value, qt.QPointF(5, 5)
    for owner in (driver.ui.alphaSlider, driver.ui.methodComboBox):
        for widget in slicer.util.findChildren(owner):
            if widget.inherits("QWidget"):
                notch = qt.QPoint(), qt.QPoint(0, -120), qt.Qt.NoButton, qt.Qt.NoModifier, qt.Qt.NoScrollPhase, False
                qt.QApplication.sendEvent(widget, event := qt.QWheelEvent(position, position, *notch))
                assert not (widget.inherits("QSlider") and widget.isVisibleTo(owner) and event.isAccepted())
    driver.wait_until_idle()
    assert (driver.ui.alphaSlider.value, driver.parameters.method) == (before, "outline")


def test_message_moves_no_button_and_is_shown_whole(driver):
    driver.segment(make_sweep()[0])
    form = driver.ui.messageLabel.parent()
    named = [item for name, item in vars(driver.ui).items() if name.endswith("Button") and item.isVisibleTo(form)]

    def get_positions():
        form.resize(460, 900) if not form.visible else slicer.util.mainWindow().resize(1920, 1080)
        slicer.app.processEvents()
        form.layout().activate()
        return [(point.x(), point.y()) for point in (button.mapTo(form, qt.QPoint()) for button in named)]

    get_positions()
    before = get_positions()
    driver.panel.message.show("A warning that goes on and on. " * 12, error=True)
    driver.wait_until_idle()
    label = driver.ui.messageLabel
    assert len(before) > 15
    assert get_positions() == before
    assert label.height >= label.heightForWidth(label.width) > 2 * label.fontMetrics().height()


@pytest.mark.parametrize("reopened", [False, True])
def test_drag_moves_the_outline_and_survives_alpha_and_a_new_fit(driver, reopened, tmp_path):
    driver.segment(make_sweep()[0])
    show_volume(driver.parameters.volume, driver)
    fitted_labels = driver.labels.array
    inside = drag_outline_outwards(driver)
    assert (fitted_labels[inside], driver.labels.array[inside]) == (0, 1)
    assert np.abs((np.argwhere(driver.labels.array != fitted_labels) - inside) * driver.labels.spacing).max() < 20
    assert driver.logic.report.total.voxels == np.count_nonzero(driver.labels.array)
    if reopened:
        save_and_reopen(tmp_path)
        driver.wait_until_idle()
    node, edited = driver.parameters.result, driver.labels.array
    driver.set_slider("alpha", 1)
    driver.panel.inputs.forms["outline"].widgets["window"].value = 3
    assert driver.segment() is node
    edge_indices = [np.flatnonzero(labels[inside[:2]])[-1] for labels in (driver.labels.array, edited)]
    assert edge_indices[0] == pytest.approx(edge_indices[1], abs=1)
    far = np.s_[:, :, : inside[2] - 30]
    np.testing.assert_array_equal(driver.labels.array[far], driver.logic.cachedFit.fit.labels(1).array[far])
    assert (driver.labels.array != edited).any()


def test_drag_away_from_the_outline_or_of_a_hidden_one_changes_nothing(driver):
    driver.segment(make_sweep()[0])
    show_volume(driver.parameters.volume, driver)
    before = driver.labels.array
    middle = driver.labels.to_ras(np.argwhere(before).mean(axis=0))
    get_red_widget().mrmlSliceNode().JumpSliceByOffsetting(*middle)
    drag_mouse(driver, middle, middle + np.array([9, 0, 0]))
    driver.click("hide")
    assert not is_visible(driver.parameters.result)
    drag_outline_outwards(driver)
    np.testing.assert_array_equal(driver.labels.array, before)


def test_every_step_is_undone_and_redone_exactly(driver):
    image, truth = make_sweep()
    node = driver.segment(image)
    show_volume(driver.parameters.volume, driver)
    inside, parameters = truth.to_ras(np.argwhere(truth.array)), driver.parameters

    def add_box():
        added = markups.addBox(parameters)
        added.SetCenter(inside.mean(axis=0))
        added.SetSize(np.ptp(inside, axis=0) + 2)

    def refit():
        driver.panel.inputs.forms["outline"].widgets["window"].value = 3
        driver.segment()

    def set_apex():
        go_to_slice(driver, get_labelled_slices(driver)[2])
        driver.click("apexHere")

    def capture_state():
        driver.wait_until_idle()
        inputs = markups.getLocalGeometry(parameters), parameters.settings, parameters.ends
        return driver.labels.array.tobytes(), driver.result_text, inputs

    states = [capture_state()]
    for step in (
        add_box,
        lambda: markups.addPoints(parameters).AddControlPoint(inside[inside[:, 1].argmax()] + [0, 3, 0]),
        lambda: driver.set_slider("alpha", 0.9),
        lambda: drag_outline_outwards(driver),
        lambda: paint_segment(node, "SpAEM_1", make_block_mask(image), parameters.volume),
        refit,
        set_apex,
    ):
        step()
        states.append(capture_state())
    for expected in states[-2::-1]:
        driver.click("undo")
        assert capture_state() == expected
    assert not driver.ui.undoButton.enabled
    for expected in states[1:]:
        driver.click("redo")
        assert capture_state() == expected


def test_ends_go_to_the_slice_in_view_and_stay_there(driver):
    driver.segment(make_sweep()[0])
    low, high = get_labelled_slices(driver)[[0, -1]]
    for button, k in (("apexHere", low + 2), ("baseHere", high + 1)):
        go_to_slice(driver, k)
        driver.click(button)
    driver.set_slider("alpha", 1)
    assert get_labelled_slices(driver).tolist() == list(range(low + 2, high + 2))
    driver.click("apexHere")
    assert "nearer the base" in driver.message
    assert driver.panel.views.annotations.getTexts(get_red_widget().mrmlSliceNode()) == ["Base"]
    driver.click("swap")
    assert driver.panel.views.annotations.getTexts(get_red_widget().mrmlSliceNode()) == ["Apex"]
    driver.click("reset")
    assert get_labelled_slices(driver)[[0, -1]].tolist() == [low, high]


def test_outline_is_a_line_with_its_diameters_and_a_tile_goes_to_its_slice(driver):
    node = driver.segment(make_sweep()[0])
    whole, tiles = driver.logic.report.total, driver.panel.views.gallery.tiles
    assert node.GetDisplayNode().GetOpacity2DFill() == 0
    texts = driver.panel.views.annotations.getTexts(get_red_widget().mrmlSliceNode())
    assert f"W {whole.width_mm:.1f}" in texts
    middle = np.mean(driver.logic.report.diameters["height"].ends, axis=0)
    get_red_widget().mrmlSliceNode().SetOrientationToSagittal()
    get_red_widget().mrmlSliceNode().JumpSliceByOffsetting(*middle)
    texts = " ".join(driver.panel.views.annotations.getTexts(get_red_widget().mrmlSliceNode()))
    get_red_widget().mrmlSliceNode().SetOrientationToAxial()
    assert all(part in texts for part in (f"H {whole.height_mm:.1f}", f"L {whole.length_mm:.1f}", "Apex", "Base"))
    driver.click("gallery")
    captions = [tiles.item(row).text() for row in range(tiles.count)]
    assert set(get_labelled_slices(driver) + 1) < {int(caption.split()[0]) for caption in captions}
    tiles.currentRow = captions.index(f"{get_labelled_slices(driver)[0] + 1} Apex")
    position = slicer.util.arrayFromVTKMatrix(get_red_widget().mrmlSliceNode().GetSliceToRAS())[:3, 3]
    assert driver.labels.to_index(position)[0] == pytest.approx(get_labelled_slices(driver)[0])
    driver.click("gallery")


def test_approval_releases_withheld_values_locks_the_outline_and_is_in_every_export(
    driver, withheld_fit, set_dialog_path, tmp_path, logged_warnings, caplog
):
    node = driver.segment(load_dicom_sweep(tmp_path / "in"))
    logged_warnings.clear()
    caplog.clear()
    assert (driver.table_row["Volume (mL)"], driver.table_row["Approval"]) == ("-", "Not approved")
    assert f"{np.count_nonzero(driver.labels.array) * 0.98 / 1000:.1f} (withheld)" in driver.result_text
    driver.ui.readerLineEdit.text = "A. Reader"
    driver.click("approve")
    before, volume = driver.labels.array, f"{np.count_nonzero(driver.labels.array) * 0.98 / 1000:.1f}"
    assert driver.table_row["Volume (mL)"] == volume
    assert not any(item.enabled for item in (driver.ui.alphaSlider, driver.ui.segmentButton, driver.ui.editButton))
    drag_outline_outwards(driver)
    np.testing.assert_array_equal(driver.labels.array, before)
    driver.click("sentence")
    assert re.search(f"volume of {volume} mL.*despite.*not support.*by A. Reader", slicer.app.clipboard().text())
    set_dialog_path(tmp_path / "out")
    driver.click("file")
    contours = pydicom.dcmread(next(tmp_path.glob("out/rtstruct*")))
    assert (contours.ApprovalStatus, contours.ReviewerName) == ("APPROVED", "A. Reader")
    assert "not support" in contours.StructureSetDescription
    assert pydicom.dcmread(next(tmp_path.glob("out/sr*"))).VerificationFlag == "VERIFIED"
    assert len(re.findall(rb"/Type /Page\b", next(tmp_path.glob("out/*.pdf")).read_bytes())) == 1
    set_dialog_path(tmp_path / "labels.nrrd")
    driver.click("labelmap")
    assert b"Approved by A. Reader" in (tmp_path / "labels.nrrd").read_bytes()
    for anonymous in (False, True):
        driver.ui.anonymousCheckBox.checked = anonymous
        set_dialog_path(tmp_path / "page.html")
        driver.click("report")
        page = (tmp_path / "page.html").read_text()
        assert [word in page for word in ("Phantom, One", "A. Reader", "Approved")] == [not anonymous] * 2 + [True]
    assert re.search("Settings: ([^<]*)", page)[1] == "prior: the starter prior."
    driver.ui.anonymousCheckBox.checked = False
    save_and_reopen(tmp_path)
    driver.wait_until_idle()
    assert (driver.table_row["Volume (mL)"], driver.ui.approveButton.text) == (volume, "Reopen")
    node = driver.parameters.result
    paint_segment(node, "SpAEM_1", make_block_mask(make_sweep()[0]), driver.parameters.volume)
    driver.wait_until_idle()
    assert (driver.table_row["Volume (mL)"], "Approve again" in driver.result_text) == ("-", True)
    driver.click("approve")
    driver.click("approve")
    assert (driver.table_row["Approval"], driver.ui.alphaSlider.enabled) == ("Not approved", True)


def test_unknown_scale_cannot_be_approved(driver, tmp_path, logged_warnings, caplog):
    series = dicom_driver.write_series(tmp_path, make_sweep()[0].array.astype(np.uint8))
    driver.segment(dicom_driver.load_series(series, dicom_driver.VOLUME_PLUGIN)[0])
    assert not driver.ui.approveButton.enabled
    with pytest.raises(ValueError, match="cannot be approved"):
        driver.logic.approve("A. Reader")
    logged_warnings.clear()
    caplog.clear()


def test_stl_is_small_smooth_and_has_the_measured_volume(driver, set_dialog_path, tmp_path):
    driver.segment(make_sweep()[0])
    path = set_dialog_path(tmp_path / "gland.stl")
    driver.click("surface")
    corners = np.fromfile(path, "<3f4,(3,3)<f4,<u2", offset=84)["f1"].astype(float)
    assert path.stat().st_size < 2e6
    assert b"Not approved" in path.read_bytes()[:80]
    assert np.linalg.det(corners).sum() / 6000 == pytest.approx(driver.logic.report.total.volume_ml, rel=0.01)
    # A terrace is a flat face across the sweep. A sphere has 0.4% of its area within 5° of that.
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    areas = np.linalg.norm(normals, axis=1)
    assert areas[np.abs(normals[:, 2]) > np.cos(np.radians(5)) * areas].sum() < 0.015 * areas.sum()


def test_worklist_lists_flagged_cases_first_and_its_table_follows(driver, tmp_path):
    (image, _), out = make_sweep(), tmp_path / "out"
    files.write_image(tmp_path / "in" / "a.nrrd", image)
    files.write_image(tmp_path / "in" / "b.nrrd", image.cropped(np.s_[: image.shape[0] // 2 + 2, :, :]))
    driver.ui.batchInputPath.currentPath, driver.ui.batchOutputPath.currentPath = str(tmp_path / "in"), str(out)
    site_prior = priors.addPrior(build_prior([Case(str(seed), make_sweep(seed)[1]) for seed in range(3)]), "Ours")
    driver.parameters.prior = site_prior
    driver.click("batch")
    driver.parameters.prior = None
    driver.click("worklist")
    assert priors.getPriorBytes(driver.parameters.prior) == priors.getPriorBytes(site_prior)

    def read_results():
        return {row["case"]: row for row in csv.DictReader((out / "results.csv").read_text("utf-8-sig").splitlines())}

    assert (driver.parameters.volume.GetName(), read_results()["b"]["status"]) == ("b", "doubtful")
    driver.click("next")
    assert [node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")] == ["a"]
    inside = drag_outline_outwards(driver)
    driver.ui.readerLineEdit.text = "A. Reader"
    driver.click("approve")
    edited, row = driver.labels.array, read_results()["a"]
    assert (row["status"], row["approved_by"]) == ("approved", "A. Reader")
    assert float(row["volume_ml"]) == pytest.approx(np.count_nonzero(edited) * 0.98 / 1000, rel=1e-4)
    np.testing.assert_array_equal(files.read_labels(out / "a.seg.nrrd")[0].array, edited)
    driver.click("previous")
    driver.click("batch")
    assert read_results()["a"] == row
    driver.click("next")
    driver.click("approve")
    driver.set_slider("alpha", 1)
    assert (read_results()["a"]["status"], driver.labels.array[inside]) == ("ok", 1)
    driver.ui.batchInputPath.currentPath = driver.ui.batchOutputPath.currentPath = ""


def test_contrast_is_guessed_and_the_cortex_is_shown_in_3d(driver):
    (image,), _ = make_head(("t2",))
    node = driver.segment(nodes.addVolume(image, "4: AX T2 TSE"), tissues=True)
    assert (driver.ui.contrastComboBox.currentText, "contrast" in node.GetName()) == ("T2", False)
    driver.click("show3D")
    (cortex,) = [item for item in slicer.util.getNodesByClass("vtkMRMLModelNode") if "cortex" in item.GetName()]
    brain = driver.labels.to_ras(np.argwhere(driver.labels.array > 1))
    np.testing.assert_allclose(cortex.GetPolyData().GetBounds()[1::2], brain.max(axis=0), atol=6)
    driver.click("show3D")
    assert not cortex.GetScene()


def test_scene_of_format_1_opens_whole(driver, tmp_path):
    """The file was saved by version 0.1.0, and the figures are those that it showed. Never regenerate it."""
    stored = shutil.copy(Path(__file__).parent / "stored" / "scene-1.mrb", tmp_path)
    assert slicer.mrmlScene.ReadFromMRB(str(stored), False)
    driver.wait_until_idle()
    parameters, edited = driver.parameters, driver.parameters.result
    assert (parameters.volume.GetName(), parameters.prior.GetName(), parameters.psa) == ("sweep", "Site", 6.5)
    assert (driver.ui.alphaSlider.value, driver.logic.report.total.voxels) == pytest.approx((0.35, 21703))
    assert (driver.table_row["Volume (mL)"], driver.table_row["PSA density (ng/mL²)"]) == ("43.9", "0.148")
    assert "your edits" in driver.result_text
    assert (bool(nodes.getRoiAxes(parameters.box)), len(nodes.getDefinedPoints(parameters.points))) == (True, 1)
    driver.set_slider("alpha", 0.4)
    assert driver.logic.report.total.voxels == pytest.approx(21127, rel=0.15)
    assert np.count_nonzero(segments.labelsFromNode(edited).array) == 21703
    driver.select_scan(slicer.util.getNode("head"), tissues=True)
    assert [round(part.volume_ml, 1) for part in driver.logic.report.structures] == [268.8, 585.4, 629.7]
    assert driver.ui.betaSlider.value == pytest.approx(0.4)
    prior_driver = PriorPanelDriver()
    assert (len(prior_driver.cases), "0.843" in prior_driver.ui.scoresLabel.text) == (3, True)


def test_drags_slider_point_and_end_combine_into_one_smooth_outline(driver):
    driver.segment(make_sweep()[0])
    slice_index = int(get_labelled_slices(driver).mean())
    go_to_slice(driver, slice_index)
    drag_ends = []
    for direction in np.array([[1, 1], [1, -1]]) / np.sqrt(2):
        pixels = np.argwhere(driver.labels.array[slice_index])
        corner = pixels[(pixels @ direction).argmax()]
        drag_ends.append(corner + 5 * direction)
        drag_mouse(driver, *driver.labels.to_ras([[slice_index, *corner], [slice_index, *drag_ends[-1]]]))
    driver.set_slider("alpha", 0.2)
    anterior = pixels[pixels[:, 0] == pixels[:, 0].min()].mean(axis=0) - [3, 0]
    markups.addPoints(driver.parameters).AddControlPointWorld(driver.labels.to_ras([slice_index, *anterior]))
    driver.wait_until_idle()
    base_index = get_labelled_slices(driver)[-1] + 1
    go_to_slice(driver, base_index)
    driver.click("baseHere")
    assert get_labelled_slices(driver)[-1] == base_index
    section = driver.labels.array[slice_index] != 0
    boundary = np.argwhere(section & ~ndimage.binary_erosion(section))
    for target in (*drag_ends, anterior):
        assert np.linalg.norm(boundary - target, axis=1).min() < 1.5
    # A notch or a spur of 2 mm differs from the smoothed section by more than its outermost pixel.
    smoothed = ndimage.gaussian_filter(section.astype(float), 3) > 0.5
    assert not ndimage.binary_erosion(smoothed != section, np.ones((2, 2))).any()

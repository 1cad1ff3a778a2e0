"""Brain tissues in the panel, for one scan and for a batch."""

import csv

import numpy as np
import pytest
import slicer

from panels.segment_driver import get_node_ids, load_volume, make_block_mask, make_head, paint_segment, save_and_reopen
from spaem import cli, files
from spaem.core.filters import downsample_image
from spaem.core.image import Image
from spaem.prior import Case, build_prior
from spaem.tissue import TISSUES, TissueSettings, segment_tissue
from SpAEMCommonLib import nodes, priors, segments


def test_panel_and_command_line_give_identical_tissues_at_any_beta(driver, tmp_path):
    files.write_image(tmp_path / "t1.nrrd", make_head()[0][0])
    assert cli.main(["tissue", str(tmp_path / "t1.nrrd"), "--beta", "0.7", "-o", str(tmp_path / "out.nrrd")]) == 0
    driver.segment(load_volume(tmp_path / "t1.nrrd"), tissues=True)
    first, initial_fit = driver.labels.array, driver.logic.cachedFit
    assert driver.ui.betaSlider.value == pytest.approx(initial_fit.fit.beta, abs=0.005)
    driver.set_slider("beta", 0.7)
    assert driver.logic.cachedFit is initial_fit
    assert (driver.labels.array != first).any()
    np.testing.assert_array_equal(driver.labels.array, files.read_labels(tmp_path / "out.nrrd")[0].array)
    assert f"{np.count_nonzero(driver.labels.array == 2) * 27 / 1000:.1f}" in driver.result_text


def test_alpha_previews_and_the_structures_follow_it_an_edit_and_a_reopening(driver, tmp_path):
    image = make_head()[0][0]
    node = driver.segment(image, tissues=True)
    fit = driver.logic.cachedFit.fit
    assert driver.ui.alphaSlider.value == pytest.approx(fit.alpha, abs=0.005)
    before = driver.logic.report.regions
    driver.set_slider("alpha", 0.2)
    np.testing.assert_array_equal(
        driver.labels.array, segment_tissue([image], TissueSettings(alpha=0.2)).labels().array
    )
    moved = driver.logic.report.regions
    assert moved[0].name == "Cortex"
    assert moved != before
    paint_segment(
        node, "SpAEM_3", make_block_mask(image, np.argwhere(driver.labels.array == 2)[-200]), driver.parameters.volume
    )
    driver.wait_until_idle()
    assert driver.logic.report.regions[1].volume_ml > moved[1].volume_ml
    result_text = driver.result_text
    assert "Brain, without CSF" in result_text
    driver.click("structures")
    added = slicer.util.getNode("scan structures")
    left = np.count_nonzero(segments.labelsFromNode(added, {"SpAEM_2": 1}).array)
    assert left * 0.027 == pytest.approx(driver.logic.report.regions[1].left_ml)
    # The application logs an error of its own as it closes a scene whose segmentations have different segments.
    slicer.mrmlScene.RemoveNode(added)
    save_and_reopen(tmp_path)
    driver.wait_until_idle()
    assert driver.result_text == result_text


def test_lesion_mask_counts_as_white_matter_with_a_volume_of_its_own(driver):
    (image,), truth = make_head()
    lesion = make_block_mask(image, np.argwhere(truth.array == 2)[5000])
    driver.select_scan(image, tissues=True)
    driver.select_node(
        "lesions", segments.addSegmentation(image.with_array(lesion.astype(np.uint8)), {1: "Lesion"}, "lesions")
    )
    driver.segment()
    assert (driver.labels.array[lesion] == 3).all()
    assert driver.logic.report.lesion_ml == pytest.approx(lesion.sum() * 0.027)


def test_tissues_are_named_by_the_anatomy_and_a_wrong_contrast_is_flagged(driver):
    (image,), _ = make_head(("t2",))
    node = driver.segment(image, tissues=True)
    assert "contrast" in node.GetName()
    driver.ui.contrastComboBox.currentText = "T2"
    driver.wait_until_idle()
    assert "press Segment" in driver.result_text
    assert driver.segment() is node
    assert node.GetName() == "scan tissues"
    assert segments.getSegmentNames(node)["SpAEM_2"] == "Grey matter"
    csf, grey, white = (image.array[driver.labels.array == value].mean() for value in (1, 2, 3))
    assert csf > grey > white


def test_mask_and_a_channel_on_other_grids_are_resampled_unless_they_miss_the_scan(driver):
    (t1, pd), truth = make_head(("t1", "pd"))
    half = truth.with_array((truth.array > 0).astype(np.uint8)).cropped(np.s_[:, ::-1, : truth.shape[2] // 2])
    pd = Image(pd.array, pd.affine + np.eye(4, k=3) * 2e-7)
    driver.select_scan(t1, tissues=True)
    driver.select_node("thirdVolume", nodes.addVolume(downsample_image(pd, (6, 3, 3)), "pd"))
    driver.select_node("mask", segments.addSegmentation(half, {1: "Brain"}, "mask"))
    driver.segment()
    expected = segment_tissue(
        [t1, downsample_image(pd, (6, 3, 3))], TissueSettings(contrast=("t1", "pd")), half
    ).labels()
    np.testing.assert_array_equal(driver.labels.array, expected.array)
    far = nodes.addVolume(Image(half.array, half.affine + np.eye(4, k=3) * 900), "far", "vtkMRMLLabelMapVolumeNode")
    driver.select_node("mask", far)
    driver.click("segment")
    assert "far: the mask does not overlap" in driver.message
    assert "press Segment" in driver.result_text


def test_brain_mask_can_be_edited_and_used(driver):
    (image,), _ = make_head()
    driver.segment(image, tissues=True)
    brain = driver.labels.array > 0
    driver.click("mask")
    mask = driver.parameters.mask
    np.testing.assert_array_equal(segments.labelsFromNode(mask).array > 0, brain)
    more = make_block_mask(image, np.argwhere(brain).min(axis=0) + 2)
    paint_segment(mask, "SpAEM_1", more, driver.parameters.volume)
    slicer.util.selectModule("SpAEMSegment")
    driver.segment()
    np.testing.assert_array_equal(driver.labels.array > 0, brain | more)


def test_maps_add_the_probabilities_the_bias_field_and_the_corrected_scan(driver):
    driver.segment(make_head()[0][0], tissues=True)
    driver.click("maps")

    def array(name):
        return slicer.util.arrayFromVolume(slicer.util.getNode(f"scan {name}"))

    brain = driver.labels.array > 0
    total = sum(array(f"{name} probability") for name in ("CSF", "Grey matter", "White matter"))
    np.testing.assert_allclose(total, brain, atol=1e-4)
    white = driver.labels.array == 3
    assert array("corrected")[white].std() < make_head()[0][0].array[white].std()
    assert array("bias field")[brain].mean() == pytest.approx(1, abs=0.01)


def test_tissue_prior_from_spaem_prior_selects_the_method_and_is_used(driver):
    (image,), truth = make_head()
    prior = build_prior([Case("a", truth)], names=TISSUES)
    slicer.util.getModuleWidget("SpAEMSegment").usePrior(priors.addPrior(prior, "Our brains"))
    driver.select_node("volume", nodes.addVolume(image, "scan"))
    driver.segment()
    np.testing.assert_array_equal(driver.labels.array, segment_tissue([image], prior=prior).labels().array)
    driver.ui.methodComboBox.currentIndex = 0
    driver.wait_until_idle()
    assert driver.ui.priorSelector.currentNode() is None


def test_beta_works_in_reopened_scene_is_segmented_and_exported(driver, tmp_path):
    driver.segment(make_head()[0][0], tissues=True)
    expected, result_text = driver.logic.cachedFit.fit.labels(0.6).array, driver.result_text
    save_and_reopen(tmp_path)
    driver.wait_until_idle()
    node = driver.parameters.result
    assert driver.result_text == result_text
    driver.set_slider("beta", 0.6)
    assert driver.parameters.result is node
    np.testing.assert_array_equal(driver.labels.array, expected)


def test_batch_writes_a_row_per_case_and_continues_after_a_failure(driver, tmp_path):
    for name in ("a", "c"):
        files.write_image(tmp_path / "in" / f"{name}.nii.gz", make_head()[0][0])
    (tmp_path / "in" / "b.nii.gz").write_bytes(b"not a scan")
    driver.ui.methodComboBox.currentIndex = 1
    assert not driver.ui.batchButton.enabled
    driver.ui.batchInputPath.currentPath = str(tmp_path / "in")
    driver.ui.batchOutputPath.currentPath = str(tmp_path / "out")
    before = get_node_ids()
    driver.click("batch")
    driver.ui.batchInputPath.currentPath = ""
    with (tmp_path / "out" / "results.csv").open(encoding="utf-8-sig") as table:
        assert [row["status"] == "failed" for row in csv.DictReader(table)] == [False, True, False]
    assert "1 failed<br>" in driver.ui.batchLabel.text
    (added,) = set(get_node_ids()) - set(before)
    assert slicer.mrmlScene.GetNodeByID(added).GetNumberOfRows() == 3
    saved_labels = files.read_labels(tmp_path / "out" / "c.seg.nrrd")[0]
    np.testing.assert_array_equal(saved_labels.array, segment_tissue(make_head()[0]).labels().array)

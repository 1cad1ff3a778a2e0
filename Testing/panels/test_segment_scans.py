"""Scans in other voxel orders, in colour, truncated or uncalibrated, loaded by Slicer's own readers."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK
import slicer

from panels.segment_driver import fit_box_to_points, load_volume, make_sweep, save_and_reopen
from spaem import files
from spaem.core.image import Image
from spaem.measure import compare, compute_dice
from spaem.outline import segment
from SpAEMCommonLib import nodes
from SpAEMSegmentLib.logic import markups


def find_widest_slice(truth):
    return int(truth.array.sum(axis=(1, 2)).argmax())


def test_another_voxel_order_and_negative_intensities_give_the_same_outline(driver):
    image = make_sweep()[0]
    permuted = Image(image.array.transpose(2, 0, 1).astype(np.int16) - 1000, image.affine[:, [2, 0, 1, 3]])
    driver.segment(permuted.cropped(np.s_[::-1, :, ::-1]))
    assert compare(driver.labels, segment(image).labels()).dice > 0.99


@pytest.mark.parametrize("components", [3, 4])
def test_colour_is_taken_as_grey(driver, components, tmp_path):
    image = make_sweep()[0]
    colour = SimpleITK.GetImageFromArray(np.repeat(image.array[..., None], components, axis=3), isVector=True)
    colour.SetSpacing((0.7, 0.7, 2))
    SimpleITK.WriteImage(colour, str(tmp_path / "colour.nrrd"))
    volume = load_volume(tmp_path / "colour.nrrd")
    assert volume.IsA("vtkMRMLVectorVolumeNode")
    volume.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(image.ijk_to_ras))
    driver.segment(volume)
    np.testing.assert_array_equal(driver.labels.array, segment(image).labels().array)


def test_one_frame_gets_an_area_and_never_a_volume(driver, set_dialog_path, tmp_path):
    image, truth = make_sweep()
    driver.segment(image.cropped(np.s_[find_widest_slice(truth) : find_widest_slice(truth) + 1, :, :]))
    assert driver.table_row["Area (mm²)"] == f"{np.count_nonzero(driver.labels.array) * 0.49:.0f}"
    assert "mL" not in driver.result_text
    set_dialog_path(tmp_path / "frame.stl")
    driver.click("surface")
    assert "no surface" in driver.message


def test_gland_cut_off_by_the_edge_is_marked_wherever_its_volume_appears(driver, set_dialog_path, tmp_path):
    image, truth = make_sweep()
    first, last = np.flatnonzero(truth.array.any(axis=(1, 2)))[[0, -1]]
    node = driver.segment(image.cropped(np.s_[: first + (last + 1 - first) * 7 // 8, :, :]))
    assert float(driver.table_row["Volume (mL)"]) > 0
    set_dialog_path(tmp_path / "report.html")
    driver.click("report")
    driver.click("copy")
    positions = [driver.result_text, driver.table_row["Structure"], node.GetName(), slicer.app.clipboard().text()]
    assert all("truncated" in text for text in [*positions, (tmp_path / "report.html").read_text()])


def test_missing_calibration_gives_no_millilitres_until_the_spacing_is_typed(driver, set_dialog_path, tmp_path):
    image, truth = make_sweep()
    files.write_image(tmp_path / "lost.nrrd", image.with_spacing((3.5, 3.5, 2)))
    volume = driver.select_scan(load_volume(tmp_path / "lost.nrrd"))
    lost = nodes.imageFromVolume(volume)
    inside = np.argwhere(truth.array)
    box = markups.addBox(driver.parameters)
    fit_box_to_points(box, lost.to_ras(inside))
    node = driver.segment()
    assert driver.table_row["Volume (mL)"] == "-"
    assert not driver.ui.advancedSection.collapsed
    set_dialog_path(tmp_path / "gland.stl")
    driver.click("surface")
    assert not (tmp_path / "gland.stl").exists()
    driver.ui.spacingISpinBox.value = driver.ui.spacingJSpinBox.value = 0.7
    driver.click("spacing")
    driver.ui.advancedSection.collapsed = True
    assert driver.parameters.result is node
    np.testing.assert_allclose(box.GetSize(), np.ptp(truth.to_ras(inside), axis=0), atol=1e-3)
    assert compute_dice(driver.labels.array, truth.array) > 0.85
    assert float(driver.table_row["Volume (mL)"]) == pytest.approx(truth.array.sum() * truth.voxel_mm3 / 1000, rel=0.15)


def test_file_without_a_scale_has_none_even_after_the_scene_is_saved(driver, tmp_path):
    files.write_image(tmp_path / "film.nrrd", replace(make_sweep()[0], uncalibrated="its frames are a film"))
    driver.segment(load_volume(tmp_path / "film.nrrd"))
    save_and_reopen(tmp_path)
    driver.segment()
    driver.ui.advancedSection.collapsed = True
    assert driver.table_row["Volume (mL)"] == "-"
    assert "state the spacing" in driver.result_text


def test_spacing_changed_elsewhere_withdraws_the_old_measurements(driver):
    driver.segment(make_sweep()[0])
    driver.parameters.volume.SetSpacing(0.6, 0.6, 2)
    driver.wait_until_idle()
    driver.ui.advancedSection.collapsed = True
    assert driver.table_row["Volume (mL)"] == "-"


def test_export_never_replaces_the_scan(driver, set_dialog_path, tmp_path):
    files.write_image(set_dialog_path(tmp_path / "scan.nrrd"), make_sweep()[0])
    content = (tmp_path / "scan.nrrd").read_bytes()
    driver.segment(load_volume(tmp_path / "scan.nrrd"))
    driver.click("labelmap")
    assert "is an input" in driver.message
    assert (tmp_path / "scan.nrrd").read_bytes() == content

"""A sweep of sagittal frames whose files state no orientation, through the tools that know apex from base."""

import functools

import numpy as np
import pydicom
import pytest
import slicer

from panels import dicom_driver
from panels.segment_driver import make_sweep
from spaem.measure import measure
from spaem.phantoms.ultrasound import ultrasound_phantom
from SpAEMSegmentLib.interaction import slice_views

pytestmark = pytest.mark.usefixtures("database")
PIXEL, STEP = 0.6, 2
VIEWS = "Red", "Yellow", "Green"


@functools.cache
def make_phantom():
    return ultrasound_phantom(3, spacing=(STEP, PIXEL, PIXEL), typical=True)


@pytest.fixture
def sagittal_driver(driver, tmp_path, logged_warnings, caplog):
    """The apex is in the first columns of each frame."""
    frames = np.ascontiguousarray(make_phantom()[0].to_canonical().array.T).astype(np.uint8)
    paths = dicom_driver.write_series(tmp_path / "in", frames, PixelSpacing=[PIXEL, PIXEL], SpacingBetweenSlices=STEP)
    driver.segment(dicom_driver.load_series(paths, dicom_driver.VOLUME_PLUGIN)[0])
    logged_warnings.clear()
    caplog.clear()
    return driver


def get_labelled_columns(driver):
    return np.flatnonzero(driver.labels.array.any(axis=(0, 1)))


def test_its_diameters_and_exported_contours_are_the_glands(sagittal_driver, set_dialog_path, tmp_path):
    true, total = measure(make_phantom()[1], {1: "Prostate"}).total, sagittal_driver.logic.report.total
    for key in ("volume_ml", "width_mm", "height_mm", "length_mm"):
        assert getattr(total, key) == pytest.approx(getattr(true, key), rel=0.15)
    apex, base = sagittal_driver.labels.to_index(sagittal_driver.logic.report.diameters["length"].ends)
    assert (base - apex)[2] * PIXEL > 0.9 * total.length_mm
    set_dialog_path(tmp_path / "out")
    sagittal_driver.click("file")
    (outline,) = pydicom.dcmread(next(tmp_path.glob("out/rtstruct*"))).ROIContourSequence
    rings = [np.reshape(item.ContourData, (-1, 3)) for item in outline.ContourSequence]
    area = sum(np.linalg.norm(np.cross(ring, np.roll(ring, 1, axis=0)).sum(axis=0)) / 2 for ring in rings)
    assert area * STEP / 1000 == pytest.approx(total.volume_ml, rel=0.02)


def test_all_slices_and_apex_here_go_along_the_gland_and_follow_to_a_transverse_sweep(sagittal_driver):
    tiles, before = sagittal_driver.panel.views.gallery.tiles, get_labelled_columns(sagittal_driver)

    def get_large_view_plane():
        names = {getattr(slicer.vtkMRMLLayoutNode, f"SlicerLayoutOneUp{item}SliceView"): item for item in VIEWS}
        return slice_views.getPlane(slicer.util.getNode(f"vtkMRMLSliceNode{names[slicer.app.layoutManager().layout]}"))

    sagittal_driver.click("gallery")
    captions = [tiles.item(row).text() for row in range(tiles.count)]
    tiles.currentRow = captions.index(f"{before[0] + 1} Apex") + 4
    column = round(sagittal_driver.labels.to_index(get_large_view_plane()[:, 3])[2])
    sagittal_driver.click("apexHere")
    assert before[0] < column
    assert get_labelled_columns(sagittal_driver)[[0, -1]].tolist() == [column, before[-1]]
    sagittal_driver.segment(make_sweep()[0])
    assert abs(get_large_view_plane()[:, 2] @ sagittal_driver.logic.result.axes[:, 0]) == pytest.approx(1)
    sagittal_driver.click("gallery")

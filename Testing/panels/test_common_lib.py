"""SpAEMCommonLib: the MRML and Qt code that both modules use."""

import inspect
import threading

import numpy as np
import pydicom
import pytest
import qt
import slicer
import vtk

from panels import dicom_driver
from spaem.core.calibration import find_spacing_problem
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files import read_image, write_labels
from spaem.outline.settings import OutlineSettings
from SpAEMCommonLib import (
    calibration,
    dicom_metadata,
    nodes,
    segments,
    slicer_types,
    source_files,
    stored_values,
    tables,
    volume_loading,
)
from SpAEMCommonLib.runner import TaskRunner
from SpAEMCommonLib.settings_form import SettingsForm
from SpAEMCommonLib.task import Task
from SpAEMCommonLib.waiting import waitUntil
from SpAEMCommonLib.widgets import MessageLabel

RIGID_TRANSFORM = np.array([[0.6, -0.8, 0, 5], [0.8, 0.6, 0, -7], [0, 0, 1, 11], [0, 0, 0, 1]])


@pytest.fixture
def labels():
    array = np.zeros((10, 12, 14), np.uint8)
    array[2:6, 3:8, 4:9], array[6:9, 3:8, 4:6] = 2, 5
    return Image.from_ijk(array, [[-0.5, 0, 0, 3], [0, 0.7, 0, 4], [0, 0, 2, -9], [0, 0, 0, 1]])


def test_volumes_and_segments_are_read_in_world_coordinates(labels):
    volume = nodes.addVolume(labels, "scan")
    node = segments.addSegmentation(labels, {2: "a", 5: "b"}, "outline", volume)
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    slicer.util.updateTransformMatrixFromArray(transform, RIGID_TRANSFORM)
    for transformed in (volume, node):
        before = nodes.getChangeKey(transformed)
        transformed.SetAndObserveTransformNodeID(transform.GetID())
        image = segments.labelsFromNode(transformed)
        np.testing.assert_array_equal(image.array, labels.array)
        np.testing.assert_allclose(image.affine, RIGID_TRANSFORM @ labels.affine, atol=1e-9)
        assert nodes.getChangeKey(transformed) != before


def test_warped_volume_is_resampled_without_changing_the_scene(labels):
    volume = nodes.addVolume(labels, "scan", "vtkMRMLLabelMapVolumeNode")
    node = segments.addSegmentation(labels, {2: "a", 5: "b"}, "outline", volume)
    warp, source, target = vtk.vtkThinPlateSplineTransform(), vtk.vtkPoints(), vtk.vtkPoints()
    for corner in labels.corners:
        source.InsertNextPoint(corner)
        target.InsertNextPoint(corner + np.array([20, 0, 0]))
    warp.SetBasisToR()
    warp.SetSourceLandmarks(source)
    warp.SetTargetLandmarks(target)
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    transform.SetAndObserveTransformToParent(warp)
    count = slicer.mrmlScene.GetNumberOfNodes()
    for transformed in (volume, node):
        transformed.SetAndObserveTransformNodeID(transform.GetID())
        centres = [
            image.to_ras(np.argwhere(image.array)).mean(0) for image in (segments.labelsFromNode(transformed), labels)
        ]
        np.testing.assert_allclose(centres[0] - centres[1], [20, 0, 0], atol=0.5)
    assert slicer.mrmlScene.GetNumberOfNodes() == count


def test_cropped_segments_are_read_on_the_full_grid(labels):
    volume = nodes.addVolume(labels, "scan")
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    node.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    keys = {node.GetSegmentation().AddEmptySegment(name, name): value for name, value in (("a", 2), ("b", 5), ("c", 7))}
    for key in "ab":
        slicer.util.updateSegmentBinaryLabelmapFromArray((labels.array == keys[key]).astype(np.uint8), node, key)
    image = segments.labelsFromNode(node, keys)
    assert image.same_grid(labels)
    np.testing.assert_array_equal(image.array, labels.array)


def test_tables_and_plots_are_reused():
    owner = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScriptedModuleNode")
    counts = []
    for dice in (0.8, 0.9):
        table = tables.updateTable(owner, "Table", "Sizes", [["Name", "mL"], ["gland", dice]])
        chart = tables.updatePlot(owner, "Plot", "Dice", ("α", "Dice"), [0, 1], {"a": [0.5, dice], "b": [0.4, 0.4]})
        tables.showPlot(chart)
        counts.append(slicer.mrmlScene.GetNumberOfNodes())
    assert counts[0] == counts[1]
    assert (table.GetCellText(0, 0), table.GetCellText(0, 1)) == ("gland", "0.9")
    assert slicer.util.arrayFromTableColumn(chart.GetPlotSeriesNode().GetTableNode(), "a").tolist() == [0.5, 0.9]


def test_settings_form_reports_user_edits_but_not_set_values():
    parent, edits = qt.QWidget(), []
    form = SettingsForm(OutlineSettings, qt.QFormLayout(parent), lambda *edit: edits.append(edit))
    assert set(form.widgets) == set(OutlineSettings.options())
    form.setValues(OutlineSettings(alpha=0.25, probe="left", features=("mean",)))
    assert (form.widgets["alpha"].value, form.widgets["probe"].currentText, edits) == (0.25, "left", [])
    form.widgets["alpha"].value = -1
    form.widgets["probe"].currentIndex = 0
    form.widgets["swap_apex_base"].click()
    slicer.util.findChild(parent, "range").click()
    assert edits == [("alpha", None), ("probe", None), ("swap_apex_base", True), ("features", ("mean", "range"))]


def test_dicom_step_of_1_mm_is_trusted_and_replacing_it_is_flagged(tmp_path):
    frames, region = np.ones((40, 8, 8)), dicom_driver.make_region(0.5, 0, 0, 8, 8)
    (path,) = dicom_driver.write_series(tmp_path, frames, SequenceOfUltrasoundRegions=[region], SpacingBetweenSlices=1)
    volume = volume_loading.addScan(read_image(path), "scan")
    image = calibration.createScanReader(volume)()
    assert (find_spacing_problem(image, is_ultrasound=True), image.series_type) == ("", "ultrasound")
    for step in (2, 3):
        calibration.setUserSpacing(volume, (0.5, 0.5, step), stepAlone=True)
        calibration.storeCalibration(volume, calibration.createScanReader(volume)())
        (flag,) = calibration.getSpacingFlags(volume, isUltrasound=True)
        assert (flag.code, "step of 1 mm" in flag.message) == ("respaced", True)
    calibration.setUserSpacing(volume, (0.5, 0.5, 2000))
    image = calibration.createScanReader(volume)()
    assert ("possible" in image.uncalibrated, image.series_type) == (True, "ultrasound")


@pytest.mark.parametrize("is_sform_scanner", [False, True])
def test_segmentation_lies_on_a_nifti_whose_forms_differ_as_slicer_loads_it(labels, tmp_path, is_sform_scanner):
    nibabel = pytest.importorskip("nibabel", reason="desktop Slicer has no nibabel")
    nifti = nibabel.Nifti1Image(labels.array.T, None)
    nifti.set_qform(labels.ijk_to_ras, 1)
    nifti.set_sform(RIGID_TRANSFORM @ labels.ijk_to_ras, 1 if is_sform_scanner else 2)
    nibabel.save(nifti, path := tmp_path / "scan.nii.gz")
    write_labels(tmp_path / "a.seg.nrrd", read_image(path), {2: "a", 5: "b"})
    volume = slicer.modules.volumes.logic().AddArchetypeVolume(str(path), "scan", 4)
    segmentation = slicer.modules.segmentations.logic().LoadSegmentationFromFile(str(tmp_path / "a.seg.nrrd"))
    images = nodes.imageFromVolume(volume), segments.labelsFromNode(segmentation)
    np.testing.assert_allclose(*(image.to_ras(np.argwhere(image.array)).mean(axis=0) for image in images), atol=1e-3)


class Parameters:
    shared_value = stored_values.StoredValue("Shared", 3, shared=True)
    reference = stored_values.StoredReference("Reference", shared=True)

    def findNode(self, shared):
        return stored_values.findModuleNode("Example")

    def requireNode(self, shared):
        if not self.findNode(shared):
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag("Example")
            slicer.mrmlScene.AddNode(node)
        return self.findNode(shared)


def test_reading_parameters_and_metadata_does_not_change_the_scene(labels, tmp_path):
    path = tmp_path / "a.dcm"
    header = pydicom.Dataset()
    header.update({"SOPClassUID": pydicom.uid.MRImageStorage, "RepetitionTime": 4000, "EchoTime": 100})
    header.update({"Rows": 1, "Columns": 2, "BitsAllocated": 8, "PixelData": bytes(2)})
    header.save_as(path, implicit_vr=True)
    volume = nodes.addVolume(labels, "scan")
    volume.AddDefaultStorageNode(str(path))
    volume.GetStorageNode().SetFileName(str(path))
    state = slicer.mrmlScene.GetNumberOfNodes(), volume.GetMTime()
    assert (Parameters().shared_value, Parameters().reference) == (3, None)
    assert (dicom_metadata.getContrast(volume), source_files.getNiftiForms(volume)) == ("t2", None)
    assert (slicer.mrmlScene.GetNumberOfNodes(), volume.GetMTime()) == state
    dicom_metadata.storeContrast(volume)
    path.unlink()
    volume.GetImageData().Modified()
    assert dicom_metadata.getContrast(volume) == "t2"


def test_changed_value_invokes_an_event_with_its_name():
    parameters, names = Parameters(), []
    node = parameters.requireNode(True)
    observer = vtk.calldata_type(vtk.VTK_STRING)(lambda _node, _event, name: names.append(name))
    node.AddObserver(stored_values.VALUE_CHANGED_EVENT, observer)
    for value in (3, 4, 4):
        parameters.shared_value = value
    assert (names, parameters.shared_value) == (["shared_value"], 4)
    slicer.mrmlScene.RemoveNode(node)


def test_protocols_declare_only_methods_that_the_vtk_classes_have():
    checked_count = 0
    for _, protocol in inspect.getmembers(slicer_types, inspect.isclass):
        if (class_name := (protocol.__doc__ or "").rstrip(".")).startswith("vtk"):
            wrapped_class = getattr(slicer, class_name, None) or getattr(vtk, class_name)
            assert {name for name in dir(protocol) if name[0].isupper()} <= set(dir(wrapped_class)), class_name
            checked_count += 1
    assert checked_count > 10


class TestRunner:
    @pytest.fixture(autouse=True)
    def runner(self):
        self.form, self.results = qt.QWidget(), []
        self.bar, self.cancel, self.label = (
            widget_class(self.form) for widget_class in (qt.QProgressBar, qt.QPushButton, qt.QLabel)
        )
        self.runner = TaskRunner(self.bar, self.cancel, MessageLabel(self.label), lambda: None)
        yield
        self.runner.close()

    def test_task_submitted_twice_runs_once_on_a_worker_thread(self):
        def create_task():
            return Task(lambda progress: threading.current_thread(), self.results.append)

        self.runner.submit(create_task)
        self.runner.submit(create_task)
        waitUntil(lambda: not self.runner.isBusy)
        assert [thread is threading.main_thread() for thread in self.results] == [False]

    def test_input_error_is_shown_as_escaped_text(self):
        def work(progress):
            raise InputError("<b>scan: blank")

        self.runner.submit(lambda: Task(work, self.results.append))
        waitUntil(lambda: not self.runner.isBusy)
        assert "&lt;b&gt;scan: blank" in self.label.text
        assert not self.results

    @pytest.mark.parametrize("trigger", ["cancel", "delete", "close"])
    def test_cancelled_task_does_not_call_finish(self, trigger):
        def work(progress):
            while True:
                progress(0.5, "Fitting")

        node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScalarVolumeNode")
        self.runner.submit(lambda: Task(work, self.results.append, [node]))
        waitUntil(lambda: (self.bar.value, self.bar.format) == (50, "Fitting"))
        {"cancel": self.cancel.click, "delete": lambda: slicer.mrmlScene.RemoveNode(node)}.get(
            trigger, slicer.mrmlScene.Clear
        )()
        assert not self.runner.isBusy
        assert not self.cancel.enabled
        waitUntil(lambda: "SpAEM" not in [thread.name for thread in threading.enumerate()])
        assert not self.results

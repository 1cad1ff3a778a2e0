"""Drives SpAEM Segment through its widgets, and reads what it shows."""

import functools
import time

import numpy as np
import slicer
import vtk
from vtk.util.numpy_support import vtk_to_numpy

from spaem.core.image import Image
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.ultrasound import ultrasound_phantom
from SpAEMCommonLib import nodes, segments, selftest
from SpAEMCommonLib.waiting import waitUntil


@functools.cache
def make_sweep(seed=0):
    return ultrasound_phantom(seed, spacing=(0.7, 0.7, 2), typical=True)


@functools.cache
def make_head(contrasts=("t1",)):
    return brain_phantom(1, contrasts, spacing=3, whole_head=False, noise=0.05)


class PanelDriver:
    def __init__(self):
        self.panel = selftest.openPanel()
        self.ui, self.logic, self.parameters = self.panel.ui, self.panel.logic, self.panel.parameters
        self.wait_until_idle()

    def wait_until_idle(self):
        waitUntil(lambda: not self.panel.isBusy)

    def click(self, name):
        self.wait_until_idle()
        button = getattr(self.ui, f"{name}Button")
        assert button.enabled, button.toolTip
        button.click()
        self.wait_until_idle()

    def select_node(self, name, node):
        selector = getattr(self.ui, f"{name}Selector")
        selector.setCurrentNode(node)
        self.wait_until_idle()
        assert selector.currentNode() is node

    def set_slider(self, name, value):
        slider = getattr(self.ui, f"{name}Slider")
        assert slider.enabled
        slider.value = value
        self.wait_until_idle()

    def select_scan(self, scan, tissues=False):
        volume = nodes.addVolume(scan, "scan") if isinstance(scan, Image) else scan
        self.ui.methodComboBox.currentIndex = int(tissues)
        self.select_node("volume", volume)
        return volume

    def segment(self, scan=None, tissues=False):
        if scan is not None:
            self.select_scan(scan, tissues)
        self.click("segment")
        assert self.parameters.result, self.message
        return self.parameters.result

    @property
    def message(self):
        return self.ui.messageLabel.text

    @property
    def result_text(self):
        return self.ui.resultLabel.text + self.ui.warningLabel.text

    @property
    def table_row(self):
        """The first row of the result's table node, by heading."""
        node = self.parameters.result.GetNodeReference("SpAEM.Table")
        return {node.GetColumnName(column): node.GetCellText(0, column) for column in range(node.GetNumberOfColumns())}

    @property
    def labels(self):
        """The labels as read from the scene, bypassing the logic's cache."""
        return segments.labelsFromNode(self.parameters.result, self.logic.result.classSegments.valuesById)


def export_segment(node, key, volume):
    """Return a segment's mask as Slicer itself exports it."""
    layer, keys = slicer.vtkMRMLLabelMapVolumeNode(), vtk.vtkStringArray()
    keys.InsertNextValue(key)
    slicer.mrmlScene.AddNode(layer)
    logic = slicer.modules.segmentations.logic()
    assert logic.ExportSegmentsToLabelmapNode(
        node, keys, layer, volume, slicer.vtkSegmentation.EXTENT_REFERENCE_GEOMETRY
    )
    return slicer.util.arrayFromVolume(layer) != 0


def paint_segment(node, key, mask, volume):
    """Add `mask` to a segment by the call that Segment Editor's effects use."""
    layer = segments.createLabelmapLayer(nodes.imageFromVolume(volume).with_array(mask), nodes.getWorldMatrix(node))
    nodes.getVoxelArray(layer)[..., 0] = mask
    logic = slicer.vtkSlicerSegmentationsModuleLogic
    assert logic.SetBinaryLabelmapToSegment(layer, node, key, logic.MODE_MERGE_MASK)


def fit_box_to_points(box, points):
    box.SetCenter((points.min(axis=0) + points.max(axis=0)) / 2)
    box.SetSize(np.ptp(points, axis=0))


def make_block_mask(image, at=(3, 5, 5)):
    mask = np.zeros(image.shape, bool)
    mask[tuple(slice(start, start + size) for start, size in zip(at, (4, 12, 12), strict=True))] = True
    return mask


def apply_transform(matrix, *moved):
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    slicer.util.updateTransformMatrixFromArray(node, np.asarray(matrix, float))
    for item in moved:
        item.SetAndObserveTransformNodeID(node.GetID())
    return node


def load_volume(path):
    return slicer.modules.volumes.logic().AddArchetypeVolume(str(path), path.stem)


def get_node_ids():
    """Return the IDs of all nodes except the subject hierarchy, which Slicer replaces when a scene closes."""
    found = slicer.util.getNodesByClass("vtkMRMLNode")
    return sorted(node.GetID() for node in found if not node.IsA("vtkMRMLSubjectHierarchyNode"))


def save_and_reopen(directory):
    path = str(directory / "scene.mrb")
    assert slicer.mrmlScene.WriteToMRB(path)
    slicer.mrmlScene.Clear()
    slicer.app.processEvents()
    assert slicer.mrmlScene.ReadFromMRB(path, False)


def get_red_widget():
    return slicer.app.layoutManager().sliceWidget("Red")


def drag_mouse(driver, start, end):
    """Drag with the mouse in the red view, between two RAS points."""
    to_pixel = np.linalg.inv(slicer.util.arrayFromVTKMatrix(get_red_widget().mrmlSliceNode().GetXYToRAS()))
    mouse = get_red_widget().sliceView().interactor()
    for position, event in ((start, "LeftButtonPress"), (end, "MouseMove"), (end, "LeftButtonRelease")):
        mouse.SetEventPosition(*(round(part) for part in (to_pixel @ [*position, 1])[:2]))
        mouse.InvokeEvent(f"{event}Event")
    driver.wait_until_idle()


def capture_red_view():
    """Return the red view's pixels without forcing a render."""
    deadline = time.monotonic() + 0.05
    waitUntil(lambda: time.monotonic() > deadline)
    grab = vtk.vtkWindowToImageFilter()
    grab.SetInput(slicer.app.layoutManager().sliceWidget("Red").sliceView().renderWindow())
    grab.ShouldRerenderOff()
    grab.Update()
    return vtk_to_numpy(grab.GetOutput().GetPointData().GetScalars()).astype(int)

"""Synthetic cases for SpAEMPrior, and a driver that operates its real widgets."""

import numpy as np
import qt

from panels import segment_driver
from spaem.core.image import Image
from spaem.files import write_image, write_labels
from SpAEMCommonLib import nodes, segments, selftest


def make_ball(radius=8, shift=0, value=1):
    grid = np.indices((12, 30, 30)) * np.reshape([2, 1, 1], (3, 1, 1, 1))
    inside = np.linalg.norm(np.moveaxis(grid, 0, -1) - [11, 14.5, 14.5 + shift], axis=-1) < radius
    return Image.from_ijk(inside * np.uint8(value), np.diag([1, 1, 2, 1]))


def make_scan(labels, seed=0):
    noise = np.random.default_rng(seed).normal(100, 8, labels.shape)
    return labels.with_array((noise + 60 * (labels.array != 0)).astype(np.float32))


def split_labels(labels, values):
    return labels.with_array((labels.array * np.where(np.arange(30) < 15, *values)).astype(np.uint8))


def add_outline(labels, name, names=None, scan=None):
    """Add a segmentation to the scene and, if `scan` is given, the volume that it references."""
    volume = scan and nodes.addVolume(scan, f"{name} image")
    return segments.addSegmentation(labels, names or {1: "Prostate"}, name, volume)


def write_cases(directory, radii=(7, 8, 9), scans=False):
    for index, radius in enumerate(radii):
        write_labels(directory / "labels" / f"case{index}.nii.gz", make_ball(radius), {1: ""})
        if scans:
            write_image(directory / "scans" / f"case{index}.nrrd", make_scan(make_ball(radius), index))
    return directory / "labels", directory / "scans" if scans else ""


class PriorPanelDriver:
    wait_until_idle, click, select_node = (
        segment_driver.PanelDriver.wait_until_idle,
        segment_driver.PanelDriver.click,
        segment_driver.PanelDriver.select_node,
    )
    message = segment_driver.PanelDriver.message

    def __init__(self):
        self.panel = selftest.openPanel("SpAEMPrior")
        self.ui, self.logic, self.parameters = self.panel.ui, self.panel.logic, self.panel.parameters
        self.wait_until_idle()

    def add_directory(self, labels, scans=""):
        self.ui.labelsPath.currentPath, self.ui.imagesPath.currentPath = str(labels), str(scans)
        self.click("addFolder")

    def add_balls(self, *radii):
        added = [add_outline(make_ball(radius), f"ball{radius}") for radius in radii or (7, 8, 9)]
        self.click("addScene")
        return added

    def type_text(self, name, text):
        edit = getattr(self.ui, f"{name}LineEdit")
        edit.text = text
        qt.QApplication.sendEvent(edit, qt.QKeyEvent(qt.QEvent.KeyPress, qt.Qt.Key_Return, qt.Qt.NoModifier))
        self.wait_until_idle()

    def set_checked(self, name, is_checked):
        self.ui.caseTable.item(list(self.cases).index(name), 0).setCheckState(
            qt.Qt.Checked if is_checked else qt.Qt.Unchecked
        )
        self.wait_until_idle()

    def select_case(self, name):
        self.ui.caseTable.selectRow(list(self.cases).index(name))

    def build(self):
        self.click("build")
        assert self.logic.prior, self.message
        return self.logic.prior

    @property
    def cases(self):
        """The text of each case's last column, by case name."""
        return {name: text for name, _, text in read_cells(self.ui.caseTable)}

    @property
    def scans(self):
        return {name: scan for name, scan, _ in read_cells(self.ui.caseTable)}


def read_cells(table):
    return [[table.item(row, column).text() for column in range(table.columnCount)] for row in range(table.rowCount)]

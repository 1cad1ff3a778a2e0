"""Steps that both modules' self-tests take."""

# ruff: noqa: PT009 (Slicer runs self-tests with unittest)
import unittest
from typing import Any

import numpy as np
import slicer

from SpAEMCommonLib import segments
from SpAEMCommonLib.base_panel import BasePanel
from SpAEMCommonLib.slicer_types import ValueWidget
from SpAEMCommonLib.waiting import waitUntil


def openPanel(module: str = "SpAEMSegment") -> Any:
    """Enter `module` and return its panel, whose class this shared package may not import."""
    widget = slicer.util.getModuleWidget(module)
    if slicer.util.mainWindow():
        slicer.util.selectModule(module)
    else:
        widget.enter()
    return widget.panel


def assertSliderPreviews(test: unittest.TestCase, panel: Any, slider: ValueWidget, value: float) -> None:
    """Assert that setting `slider` to `value` changes the segments without a new fit, and a reset restores them."""

    def readLabels() -> np.ndarray:
        return segments.labelsFromNode(panel.parameters.result).array

    initialLabels, initialFit = readLabels(), panel.logic.cachedFit
    slider.value = value
    waitUntilIdle(panel)
    test.assertTrue((readLabels() != initialLabels).any(), "the slider changed nothing")
    test.assertIs(panel.logic.cachedFit, initialFit)
    panel.ui.resetButton.click()
    waitUntilIdle(panel)
    np.testing.assert_array_equal(readLabels(), initialLabels)


def waitUntilIdle(panel: BasePanel) -> None:
    waitUntil(lambda: not panel.isBusy)

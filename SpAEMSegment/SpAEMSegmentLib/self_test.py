"""The self-test: each kind of scan from a phantom to its measurements, through the real panel."""

# ruff: noqa: PT009 (Slicer runs self-tests with unittest)
import unittest
from typing import Any

import numpy as np

from spaem.measure import compare, compute_dice
from spaem.pipeline import OUTLINE, TISSUE
from SpAEMCommonLib import segments
from SpAEMCommonLib.selftest import assertSliderPreviews, openPanel, waitUntilIdle
from SpAEMCommonLib.slicer_types import VolumeNode
from SpAEMSegmentLib import samples
from SpAEMSegmentLib.logic import markups


def checkProstate(test: unittest.TestCase) -> None:
    volume, reference = samples.addUltrasound(spacing=(0.5, 0.5, 1.5))
    truth, panel = segments.labelsFromNode(reference), _segmentInPanel(volume, OUTLINE)
    ui, logic = panel.ui, panel.logic
    initialLabels = logic.result.getLabels()
    test.assertGreater(compare(initialLabels, truth).dice, 0.8)
    test.assertIn(f"{logic.report.total.volume_ml:.1f}", ui.resultLabel.text)

    assertSliderPreviews(test, panel, ui.alphaSlider, 1.0)

    ui.psaLineEdit.text = "6"
    ui.referenceSelector.setCurrentNode(reference)
    waitUntilIdle(panel)
    test.assertAlmostEqual(logic.report.total.psa_density, 6 / logic.report.total.volume_ml)
    test.assertIn(f"{compare(initialLabels, truth).dice:.3f}", ui.comparisonLabel.text)

    inside = truth.to_ras(np.argwhere(truth.array))
    box = markups.addBox(panel.parameters)
    box.SetCenter((inside.min(axis=0) + inside.max(axis=0)) / 2)
    box.SetSize(np.ptp(inside, axis=0))
    markups.addPoints(panel.parameters).AddControlPoint(inside[inside[:, 0].argmax()])
    ui.show3DButton.click()
    waitUntilIdle(panel)
    test.assertTrue(
        (logic.result.getLabels().array != initialLabels.array).any(), "the box and the point changed nothing"
    )
    test.assertGreater(compare(logic.result.getLabels(), truth).dice, 0.85)
    test.assertTrue(logic.result.model.GetPolyData().GetNumberOfCells())


def checkMri(test: unittest.TestCase) -> None:
    volume, reference = samples.addMri()
    panel = _segmentInPanel(volume, OUTLINE)
    labels, truth = panel.logic.result.getLabels(), segments.labelsFromNode(reference)
    test.assertEqual(panel.ui.modalityComboBox.currentText, "T2 MRI (detected)")
    test.assertGreater(compute_dice(labels.array != 0, truth.array != 0), 0.8)
    for zone in panel.logic.report.structures:
        test.assertIn(f"{zone.name} (mL)", panel.ui.resultLabel.text)
    assertSliderPreviews(test, panel, panel.ui.alphaSlider, 0.2)


def checkRotationalSweep(test: unittest.TestCase) -> None:
    from spaem.phantoms.micro_ultrasound import ANGULAR_STEP_DEGREES, GLAND_HALF_WIDTHS_MM, PROBE_RADIUS_MM

    panel = _segmentInPanel(samples.addMicroUltrasound()[0], OUTLINE)
    test.assertIsNone(panel.logic.report.total.volume_ml)
    test.assertIsNone(panel.logic.reportIfApproved)
    test.assertFalse(panel.ui.rotationWidget.isHidden())
    panel.ui.angularStepSpinBox.value, panel.ui.probeRadiusSpinBox.value = ANGULAR_STEP_DEGREES, PROBE_RADIUS_MM
    waitUntilIdle(panel)
    trueVolumeMl = 4 / 3 * np.pi * np.prod(GLAND_HALF_WIDTHS_MM) / 1000
    test.assertAlmostEqual(panel.logic.report.total.volume_ml, trueVolumeMl, delta=0.2 * trueVolumeMl)


def checkBrain(test: unittest.TestCase) -> None:
    volume, reference = samples.addBrain(spacing=2, noise=0.05)
    panel = _segmentInPanel(volume, TISSUE)
    scores = compare(panel.logic.result.getLabels(), segments.labelsFromNode(reference)).labels
    test.assertGreater(min(scores[2].dice, scores[3].dice), 0.85)
    test.assertEqual([part.name for part in panel.logic.report.structures], ["CSF", "Grey matter", "White matter"])
    test.assertEqual((panel.logic.report.flags, panel.logic.report.details["prior"]), ((), "anatomy"))
    test.assertIn("Thalamus", panel.ui.structuresLabel.text)
    assertSliderPreviews(test, panel, panel.ui.betaSlider, 0.9)
    assertSliderPreviews(test, panel, panel.ui.alphaSlider, 1.0)


def _segmentInPanel(volume: VolumeNode, method: str) -> Any:
    panel = openPanel()
    panel.logic.selectScan(volume, method)
    # Set here and not in the panel, which would forget the site's prior.
    panel.parameters.prior, panel.parameters.isPriorChosen = None, True
    waitUntilIdle(panel)
    panel.ui.segmentButton.click()
    waitUntilIdle(panel)
    if not panel.logic.report:
        raise AssertionError(f"no result: {panel.ui.messageLabel.text}")
    return panel

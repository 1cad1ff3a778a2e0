"""The self-test. It builds and validates a prior from phantoms, and segments another phantom with it, through the
panels.
"""

# ruff: noqa: PT009 (Slicer runs self-tests with unittest)
import tempfile
import unittest
from pathlib import Path

import slicer

from spaem.measure import compare
from spaem.pipeline import OUTLINE
from SpAEMCommonLib import priors, samples, segments, selftest
from SpAEMCommonLib.base_panel import BasePanel
from SpAEMCommonLib.slicer_types import Button, Node
from SpAEMCommonLib.waiting import waitUntil

_PHANTOM_SPACING_MM = (0.8, 0.8, 2)


def runWorkflow(test: unittest.TestCase) -> None:
    for seed in (1, 2, 3):
        samples.addUltrasound(seed, _PHANTOM_SPACING_MM)
    slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "unfinished")
    panel = selftest.openPanel("SpAEMPrior")
    ui, logic = panel.ui, panel.logic
    _clickAndWait(panel, ui.addSceneButton)
    test.assertEqual([status.isUsed for status in logic.getStatuses()], [True, True, True, False])
    test.assertIn("empty", ui.caseTable.item(3, 2).text())

    _clickAndWait(panel, ui.buildButton)
    test.assertTrue(logic.prior, ui.messageLabel.text)
    test.assertEqual((logic.prior.cases, logic.prior.classes, logic.prior.learned), (3, {1: "Prostate"}, True))
    probabilities = slicer.util.arrayFromVolume(logic.volumes()[1])
    test.assertEqual((probabilities.min(), probabilities.max()), (0, 1))
    priorBytes = priors.getPriorBytes(logic.parameters.prior)
    with tempfile.TemporaryDirectory() as directory:
        logic.save(Path(directory, "site.npz"))
        test.assertEqual(priors.getPriorBytes(logic.load(Path(directory, "site.npz"))), priorBytes)

    # Training the boundary detector again for each fold would take several times as long.
    panel.validationForm.widgets["labels_only"].checked = True
    _clickAndWait(panel, ui.validateButton)
    test.assertEqual(ui.scoreTable.rowCount, 3, ui.messageLabel.text)
    curves = logic.parameters.scores.diceCurves
    test.assertGreater(curves["Atlas alone"][0], 0.4)
    test.assertGreater(max(curves["SpAEM"]), min(curves["SpAEM"]))
    test.assertEqual(logic.plot().GetNumberOfPlotSeriesNodes(), len(curves))

    _segmentUnseenCase(test, logic.parameters.prior)


def _segmentUnseenCase(test: unittest.TestCase, prior: Node) -> None:
    volume, truth = samples.addUltrasound(0, _PHANTOM_SPACING_MM)
    panel = selftest.openPanel()
    panel.logic.selectScan(volume, OUTLINE)
    # The Use button would also save this prior as the site's default.
    panel.parameters.prior, panel.parameters.isPriorChosen = prior, True
    _clickAndWait(panel, panel.ui.segmentButton)
    test.assertGreater(compare(panel.logic.result.getLabels(), segments.labelsFromNode(truth)).dice, 0.75)
    selftest.assertSliderPreviews(test, panel, panel.ui.alphaSlider, 1.0)


def _clickAndWait(panel: BasePanel, button: Button) -> None:
    waitUntil(lambda: not panel.isBusy)
    button.click()
    waitUntil(lambda: not panel.isBusy)

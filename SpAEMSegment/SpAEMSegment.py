"""The file that Slicer loads at start-up. The module itself is imported only when it is first used."""

import slicer
from slicer.i18n import tr as _
from slicer.i18n import translate
from slicer.ScriptedLoadableModule import (
    ScriptedLoadableModule,
    ScriptedLoadableModuleTest,
    ScriptedLoadableModuleWidget,
)

from SpAEMCommonLib.slicer_types import Node, QtObject
from SpAEMSegmentLib import dicom_plugin, samples, segment_editor_guard


class SpAEMSegment(ScriptedLoadableModule):
    def __init__(self, parent: QtObject) -> None:
        super().__init__(parent)
        parent.title = _("SpAEM Segment")
        parent.categories = [translate("qSlicerAbstractCoreModule", "Segmentation")]
        parent.contributors = [_("The SpAEM contributors")]
        parent.helpText = _(
            "<p>Outlines the prostate in ultrasound or T2 MRI and measures its volume and PSA density, or divides "
            "a brain MRI into CSF, grey and white matter. Choose a scan and press <b>Segment</b>.</p>"
            "<p>The slider redraws the result as you move it. To correct an outline, drag it in a slice view, "
            "add points on its edge, or set its apex and base. Corrections are kept when you move the slider "
            "or segment again. <b>Approve</b> signs the result.</p>"
            "<p>To try it, load a phantom from the SpAEM section of Sample Data.</p>"
            "<p><b>Research software, not a medical device.</b> Check each outline before using its values.</p>"
        )
        parent.acknowledgementText = _(
            "The methods are spatially aware expectation maximization and adaptive Bayesian segmentation. "
            "The manual cites their sources."
        )
        slicer.app.connect("startupCompleted()", samples.registerSamples)
        slicer.app.connect("startupCompleted()", dicom_plugin.registerPlugin)
        slicer.app.connect("startupCompleted()", segment_editor_guard.installGuard)


class SpAEMSegmentWidget(ScriptedLoadableModuleWidget):
    def setup(self) -> None:
        from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic
        from SpAEMSegmentLib.panel.segment_panel import SegmentPanel

        super().setup()
        self.logic = SpAEMSegmentLogic()
        self.panel = SegmentPanel(self.logic, self.resourcePath("UI/SpAEMSegment.ui"), self.layout)
        self.ui = self.panel.ui
        if self.parent.isEntered:  # A reload does not enter the module again.
            self.enter()

    def enter(self) -> None:
        self.panel.enter()

    def exit(self) -> None:
        self.panel.exit()

    def cleanup(self) -> None:
        self.panel.close()

    def usePrior(self, node: Node) -> None:
        """Show this module with the prior that `node` holds, and remember it as the site's."""
        self.panel.usePrior(node)
        if slicer.util.mainWindow():
            slicer.util.selectModule(self.moduleName)


class SpAEMSegmentTest(ScriptedLoadableModuleTest):
    def setUp(self) -> None:
        slicer.mrmlScene.Clear()

    def runTest(self) -> None:
        for test in (self.test_prostate, self.test_mri, self.test_rotational_sweep, self.test_brain):
            self.setUp()
            test()

    def test_prostate(self) -> None:
        from SpAEMSegmentLib import self_test

        self_test.checkProstate(self)

    def test_mri(self) -> None:
        from SpAEMSegmentLib import self_test

        self_test.checkMri(self)

    def test_rotational_sweep(self) -> None:
        from SpAEMSegmentLib import self_test

        self_test.checkRotationalSweep(self)

    def test_brain(self) -> None:
        from SpAEMSegmentLib import self_test

        self_test.checkBrain(self)


def __getattr__(name: str) -> type:
    if name != "SpAEMSegmentLogic":
        raise AttributeError(name)
    from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic

    return SpAEMSegmentLogic

"""The entry file that Slicer loads at start-up. It imports the rest of the module on first use."""

from pathlib import Path
from typing import Any

import slicer
from slicer.i18n import tr as _
from slicer.i18n import translate
from slicer.ScriptedLoadableModule import (
    ScriptedLoadableModule,
    ScriptedLoadableModuleTest,
    ScriptedLoadableModuleWidget,
)


class SpAEMPrior(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        parent.title = _("SpAEM Prior")
        parent.categories = [translate("qSlicerAbstractCoreModule", "Segmentation")]
        parent.dependencies = ["SpAEMSegment"]
        parent.contributors = [_("The SpAEM contributors")]
        parent.helpText = _(
            "<p>Teaches SpAEM Segment your site's scanner and way of outlining. Add cases that are already outlined, "
            "from folders or from the scene, and press <b>Build</b>. <b>Validate</b> shows how well it works, by "
            "scoring each case with a prior built without it.</p>"
            "<p>A prior holds where the organ lies, how its shape varies and, if the cases have scans, what its edge "
            "looks like. It holds no scans or case names. It is kept in the scene file, and <b>Save</b> gives it a "
            "file of its own. The probability volume shows only where the organ lies.</p>"
            "<p>To try it, load OutlinedPhantoms from the SpAEM section of Sample Data.</p>"
            "<p><b>Research software, not a medical device.</b></p>"
        )
        parent.acknowledgementText = _(
            "The atlas is that of spatially aware expectation maximization. The manual cites its source."
        )
        slicer.app.connect("startupCompleted()", self._registerSample)

    def _registerSample(self) -> None:
        from SpAEMCommonLib import samples

        def addPhantoms() -> None:
            for seed in range(1, 6):
                samples.addUltrasound(seed, (0.5, 0.5, 1.5), f"Phantom{seed}")

        samples.registerSample(Path(self.resourcePath("Icons/OutlinedPhantoms.png")), addPhantoms)


class SpAEMPriorWidget(ScriptedLoadableModuleWidget):
    def setup(self) -> None:
        from SpAEMPriorLib.logic.prior_logic import SpAEMPriorLogic
        from SpAEMPriorLib.panel.prior_panel import PriorPanel

        super().setup()
        self.logic = SpAEMPriorLogic()
        self.panel = PriorPanel(self.logic, self.resourcePath("UI/SpAEMPrior.ui"), self.layout)
        self.ui = self.panel.ui
        if self.parent.isEntered:  # A reload does not enter the module again.
            self.enter()

    def enter(self) -> None:
        self.panel.enter()

    def exit(self) -> None:
        self.panel.exit()

    def cleanup(self) -> None:
        self.panel.close()


class SpAEMPriorTest(ScriptedLoadableModuleTest):
    def setUp(self) -> None:
        slicer.mrmlScene.Clear()

    def runTest(self) -> None:
        self.setUp()
        self.test_workflow()

    def test_workflow(self) -> None:
        from SpAEMPriorLib import selftest

        selftest.runWorkflow(self)


def __getattr__(name: str) -> Any:
    if name != "SpAEMPriorLogic":
        raise AttributeError(name)
    from SpAEMPriorLib.logic.prior_logic import SpAEMPriorLogic

    return SpAEMPriorLogic

"""The inputs: the scan and its patient, the task, the prior, the other selectors, and the advanced settings."""

from collections.abc import Callable
from functools import partial

from slicer.i18n import tr as _

from spaem.files import get_segment_style, read_prior
from spaem.outline.settings import EM_SETTINGS, OutlineSettings
from spaem.pipeline import OUTLINE, TISSUE, get_method
from spaem.tissue.settings import CONTRASTS, TISSUES, TissueSettings
from SpAEMCommonLib import dicom_metadata, priors, source_files, widgets
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.settings_form import SettingsForm
from SpAEMCommonLib.slicer_types import Node, SegmentationNode, VolumeNode
from SpAEMSegmentLib.logic.scene_keys import RESULT_ATTRIBUTE
from SpAEMSegmentLib.panel import site_prior
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section

NODE_CHANGED_SIGNAL = "currentNodeChanged(vtkMRMLNode*)"
_METHODS_BY_ROW = (OUTLINE, TISSUE)
_CHANNEL_PARAMETERS = ("volume", "secondVolume", "thirdVolume")
_SELECTOR_PARAMETERS = ("secondVolume", "thirdVolume", "mask", "lesions", "secondStill", "box", "points", "reference")
_WIDGET_PREFIXES_BY_METHOD = {
    OUTLINE: (
        *("apex", "base", "thirds", "box", "points", "overlay", "psa", "plot", "outline", "gallery", "swap"),
        *("uncertainty", "dragHint", "modality"),
    ),
    TISSUE: ("beta", "contrast", "secondVolume", "thirdVolume", "mask", "lesions", "maps", "structures", "tissue"),
}


class InputSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController, showScan: Callable[[], None]) -> None:
        """`showScan` shows the selected scan in the slice views."""
        super().__init__(context, controller)
        ui, connectEdit, self._showScan = self.ui, context.connectEdit, showScan
        outlineSkipped = (*get_method(OUTLINE).live_settings, "swap_apex_base", "modality", "angles")
        tissueSkipped = (*get_method(TISSUE).live_settings, "contrast")
        self.forms = {
            OUTLINE: SettingsForm(OutlineSettings, ui.outlineSettings.layout(), self._onSettingChanged, outlineSkipped),
            TISSUE: SettingsForm(TissueSettings, ui.tissueSettings.layout(), self._onSettingChanged, tissueSkipped),
        }
        self._contrastBoxes = (ui.contrastComboBox, ui.secondVolumeContrastComboBox, ui.thirdVolumeContrastComboBox)
        self._instanceUids: list[str] = []
        priors.addPriorFilter(ui.priorSelector)
        ui.resultSelector.addAttribute("vtkMRMLSegmentationNode", RESULT_ATTRIBUTE)
        connectEdit(ui.methodComboBox, "currentIndexChanged(int)", self._onMethodChosen)
        connectEdit(ui.volumeSelector, NODE_CHANGED_SIGNAL, lambda node: self._select(node, self.parameters.method))
        connectEdit(ui.priorSelector, NODE_CHANGED_SIGNAL, self._onPriorChosen)
        connectEdit(ui.resultSelector, NODE_CHANGED_SIGNAL, self._onResultChosen)
        for name in _SELECTOR_PARAMETERS:
            connectEdit(getattr(ui, f"{name}Selector"), NODE_CHANGED_SIGNAL, partial(self._onNodeChosen, name))
        for slotIndex, box in enumerate(self._contrastBoxes):
            box.addItems([contrast.upper() for contrast in CONTRASTS])
            connectEdit(box, "currentIndexChanged(int)", partial(self._onContrastChosen, slotIndex))
        self.connectButtons({ui.loadPriorButton: self._onLoadPrior})

    def refresh(self, changes: Change, state: State) -> None:
        ui, parameters = self.ui, self.parameters
        if Change.SCAN in changes:
            self._showWidgetsOfMethod()
        ui.methodComboBox.currentIndex = _METHODS_BY_ROW.index(parameters.method)
        for name in (*_SELECTOR_PARAMETERS, "volume", "prior", "result"):
            getattr(ui, f"{name}Selector").setCurrentNode(getattr(parameters, name))
        for box, contrast in zip(self._contrastBoxes, parameters.contrasts, strict=True):
            box.currentIndex = CONTRASTS.index(contrast)
        self.forms[parameters.method].setValues(parameters.settings)
        if parameters.isProstate:
            self._enableEmSettings()
        self._showPatient(changes)
        lockReason = "" if parameters.secondStill else self.logic.lockReason  # A pair gets a result of its own.
        reason = _("Load a scan, and choose it above") if state is State.NO_SCAN else lockReason
        self.setDisabledReason(reason, ui.segmentButton)

    def usePrior(self, node: Node) -> None:
        """Select a prior, and the method that it is for if it has the three tissues or one organ."""
        classes = priors.priorFromNode(node).classes
        # By terminology, because sites name and number the tissues differently.
        codes, tissueCodes = (
            {get_segment_style(name).terminology for name in names.values()} for names in (classes, TISSUES)
        )
        method = TISSUE if codes == tissueCodes else OUTLINE if len(classes) == 1 else self.parameters.method
        self.logic.selectScan(self.parameters.volume, method)
        self._onPriorChosen(node)

    def loadSitePrior(self) -> None:
        """Select the prior that the user chose in an earlier session, unless this scene has its own."""
        parameters = self.parameters
        if parameters.isPriorChosen or parameters.prior:
            return
        try:
            if node := site_prior.loadSitePrior(parameters.method):
                parameters.prior, parameters.isPriorChosen = node, True
        except OSError as error:
            site_prior.saveSitePrior(parameters.method, None)
            self.context.message.show(
                _("Your site's prior is gone, so choose it again: {error}").format(error=error), True
            )

    def _showWidgetsOfMethod(self) -> None:
        for name, widget in vars(self.ui).items():
            for method, prefixes in _WIDGET_PREFIXES_BY_METHOD.items():
                if name.startswith(prefixes) and not name.endswith("Layout"):
                    widget.visible = method == self.parameters.method
        self.ui.priorSelector.noneDisplay = _("Built in")

    def _showPatient(self, changes: Change) -> None:
        volume = self.parameters.volume
        # A DICOM loader files a volume under its patient only after showing it, and without an event on the volume.
        instanceUids = list(source_files.getInstanceUids(volume)[:1]) if volume else []
        if changes & (Change.SCAN | Change.INPUTS) or instanceUids != self._instanceUids:
            self._instanceUids, identity = instanceUids, dicom_metadata.getPatientIdentity(volume) if volume else {}
            text = " · ".join(identity[heading] for heading in ("Patient", "ID", "Date") if heading in identity)
            self.ui.patientNameLabel.text = text or (_("Not named in the scan") if volume else "")

    def _enableEmSettings(self) -> None:
        result, isDefaultPreset = (
            self.logic.result,
            self.parameters.storedSettings.get("preset", "default") == "default",
        )
        hasEffect = not isDefaultPreset or (result and result.record.fit.uses_voxel_features)
        reason = "" if hasEffect else _("This has an effect with the paper and em presets, and in a test object")
        self.forms[OUTLINE].setDisabledReason(EM_SETTINGS, reason)

    def _select(self, volume: VolumeNode | None, method: str) -> None:
        self.context.runner.cancel()
        self.logic.selectScan(volume, method)
        self._showScan()

    def _onMethodChosen(self, row: int) -> None:
        self._select(self.parameters.volume, _METHODS_BY_ROW[row])

    def _onSettingChanged(self, name: str, value: object) -> None:
        with self.context.message.reportErrors():
            self.parameters.update(**{name: value})

    def _onPriorChosen(self, node: Node | None) -> None:
        self.parameters.prior, self.parameters.isPriorChosen = node, True
        site_prior.saveSitePrior(self.parameters.method, node)

    def _onLoadPrior(self) -> None:
        if path := widgets.askOpenPath(_("Load a prior"), _("Priors (*.npz *.nrrd *.nii *.nii.gz *.mha)")):
            self.parameters.prior, self.parameters.isPriorChosen = priors.addPrior(read_prior(path), path.stem), True
            if path.suffix.lower() == ".npz":
                site_prior.saveSitePrior(self.parameters.method, self.parameters.prior)

    def _onResultChosen(self, node: SegmentationNode | None) -> None:
        self.context.runner.cancel()
        if node:
            self.logic.selectResult(node)
            self._showScan()
        else:
            self.parameters.result = None

    def _onNodeChosen(self, parameterName: str, node: Node | None) -> None:
        setattr(self.parameters, parameterName, node)
        if parameterName in _CHANNEL_PARAMETERS:
            self.parameters.setContrast(_CHANNEL_PARAMETERS.index(parameterName), "")

    def _onContrastChosen(self, slotIndex: int, row: int) -> None:
        self.parameters.setContrast(slotIndex, CONTRASTS[row])

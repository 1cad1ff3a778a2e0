"""The scan type, which selects the built-in model, and the geometry of a rotational sweep."""

from functools import partial

from slicer.i18n import tr as _

from spaem.core.errors import FlagCode
from spaem.core.modality import Modality
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import SegmentationNode, VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib import outputs
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section

_MODALITIES_BY_ROW = (None, *(modality.value for modality in Modality))


class ModalitySection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self._namesByModality = {
            Modality.ULTRASOUND.value: _("Conventional ultrasound"),
            Modality.MICRO_ULTRASOUND.value: _("Micro-ultrasound"),
            Modality.MRI.value: _("T2 MRI"),
            Modality.OTHER.value: _("Other (needs a site prior)"),
        }
        ui.modalityComboBox.addItems(["", *(self._namesByModality[modality.value] for modality in Modality)])
        context.connectEdit(ui.modalityComboBox, "currentIndexChanged(int)", self._onModalityChosen)
        self._rotationBoxes = {"angular_step": ui.angularStepSpinBox, "probe_radius": ui.probeRadiusSpinBox}
        for name, box in self._rotationBoxes.items():
            context.connectEdit(box, "valueChanged(double)", partial(self._onRotationChanged, name))
        self.connectButtons({ui.reconstructButton: lambda: context.runner.submit(self._createReconstructionTask)})

    def refresh(self, changes: Change, state: State) -> None:
        ui, parameters, result = self.ui, self.parameters, self.logic.result
        settings, record = parameters.storedSettings, result.record.fit if result else None
        flagCodes = {flag.code for flag in record.flags} if record else set()
        isDetected = record and not record.settings.get("modality") and FlagCode.WRONG_MODALITY not in flagCodes
        detectedName = self._namesByModality.get(record.modality or "") if record and isDetected else None
        automaticText = _("{name} (detected)").format(name=detectedName) if detectedName else _("Detect automatically")
        ui.modalityComboBox.setItemText(0, automaticText)
        ui.modalityComboBox.currentIndex = _MODALITIES_BY_ROW.index(settings.get("modality"))
        isRotational = FlagCode.ROTATION_UNKNOWN in flagCodes or any(map(settings.get, self._rotationBoxes))
        ui.rotationWidget.visible = parameters.isProstate and isRotational
        if changes & (Change.SCAN | Change.SETTINGS):
            for name, box in self._rotationBoxes.items():
                box.value = settings.get(name) or 0
        self.setDisabledReason(self.logic.lockReason, ui.modalityComboBox, *self._rotationBoxes.values())
        self.setDisabledReason("" if result and result.sweep else _("Type both values first"), ui.reconstructButton)

    def _onModalityChosen(self, row: int) -> None:
        self.parameters.update(modality=_MODALITIES_BY_ROW[row])
        self.controller.updateResult()

    def _onRotationChanged(self, name: str, value: float) -> None:
        self.parameters.update(**{name: value or None})
        if all(box.value for box in self._rotationBoxes.values()):
            self.controller.updateResult()

    def _createReconstructionTask(self) -> Task:
        def confirm(added: tuple[VolumeNode, SegmentationNode]) -> None:
            text = _("Added {scan} and {outline}. Choose that volume in a slice view to see them.")
            self.context.message.show(text.format(scan=added[0].GetName(), outline=added[1].GetName()))

        return outputs.reconstructionTask(self.logic).then(confirm)

"""The α and β sliders."""

from functools import partial

from slicer.i18n import tr as _

from SpAEMCommonLib.base_panel import PanelContext
from SpAEMSegmentLib.logic.fitting import getSliderValues
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController, State
from SpAEMSegmentLib.panel.section import Section
from SpAEMSegmentLib.panel.stills_section import getViewName


class SliderSection(Section):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__(context, controller)
        ui = self.ui
        self._slidersBySetting = {
            "alpha": ui.alphaSlider,
            "alpha_apex": ui.apexSlider,
            "alpha_base": ui.baseSlider,
            "second_alpha": ui.secondAlphaSlider,
            "beta": ui.betaSlider,
        }
        for name, slider in self._slidersBySetting.items():
            context.connectEdit(slider, "valueChanged(double)", partial(self._onSliderChanged, name))
        context.connectEdit(ui.thirdsCheckBox, "toggled(bool)", self._onThirdsToggled)
        self.connectButtons({ui.resetButton: self._onRestoreDefaults})

    def refresh(self, changes: Change, state: State) -> None:
        ui, parameters, result = self.ui, self.parameters, self.logic.result
        settings, readOnlyReason = parameters.settings, self.getReadOnlyReason(state)
        values = getSliderValues(settings, parameters.methodEntry, result.record.fit if result else None)
        for name, value in values.items():
            hasEffect = not result or result.record.fit.details.get(name, 0) is not None
            slider = self._slidersBySetting[name]
            self.setDisabledReason(readOnlyReason or ("" if hasEffect else _("This result has no prior")), slider)
            slider.value = value
        hasThirds = any(getattr(settings, name, None) is not None for name in ("alpha_apex", "alpha_base"))
        ui.thirdsCheckBox.checked = hasThirds
        for widget in (ui.apexLabel, ui.apexSlider, ui.baseLabel, ui.baseSlider):
            widget.visible = hasThirds
        ui.secondAlphaLabel.visible = ui.secondAlphaSlider.visible = bool(parameters.pair)
        if parameters.pair:
            names = list(map(getViewName, result.views)) if result else [_("Left"), _("Right")]
            ui.alphaLabel.text, ui.secondAlphaLabel.text = (f"{name} (α):" for name in names)
        else:
            ui.alphaLabel.text = _("Mid-gland (α):") if hasThirds else _("Prior weight (α):")
        self.setDisabledReason(readOnlyReason, ui.thirdsCheckBox)
        isDefault = all(getattr(settings, name) is None for name in values)
        isDefault &= not (parameters.isProstate and parameters.ends) and not (result and result.placedDiameters)
        reason = self.logic.lockReason or (_("The defaults are in use") if isDefault else "")
        self.setDisabledReason(reason, ui.resetButton)

    def _onSliderChanged(self, name: str, value: float) -> None:
        self.parameters.update(**{name: value})
        self.controller.previewSlider()

    def _onThirdsToggled(self, isSeparate: bool) -> None:
        settings, record = self.parameters.settings, self.logic.requireResult().record
        alpha = getSliderValues(settings, self.parameters.methodEntry, record.fit)["alpha"] if isSeparate else None
        self.parameters.update(alpha_apex=alpha, alpha_base=alpha)
        if not isSeparate:
            self.controller.updateResult()

    def _onRestoreDefaults(self) -> None:
        if self.parameters.isProstate:
            self.parameters.ends = []
        if (result := self.logic.result) and result.placedDiameters:
            result.setPlacedDiameters({})
        self.parameters.update(**dict.fromkeys(self.parameters.methodEntry.live_settings))
        self.controller.updateResult()

"""A form with one row for each option of a settings class, so that a new setting needs no panel code."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import qt
from slicer.i18n import tr as _
from slicer.i18n import translate

from spaem.core.settings import Option, Settings
from SpAEMCommonLib import widgets
from SpAEMCommonLib.slicer_types import Layout, Widget

_MAX_SPIN_BOX_VALUE = 10**6

type _EditCallback = Callable[[object], None]


@dataclass(frozen=True)
class _Editor:
    """`setValue` takes a value of the option's own type."""

    widget: Widget
    setValue: Callable[[Any], None]


class SettingsForm:
    """Adds a row to the QFormLayout `layout` for each option of `settingsClass` that is not in `skip`.

    It calls `onChanged(name, value)` when the user edits one. `widgets` maps each option's name to its widget.
    """

    def __init__(
        self,
        settingsClass: type[Settings],
        layout: Layout,
        onChanged: Callable[[str, Any], None],
        skip: Collection[str] = (),
    ) -> None:
        self._onChanged, self._isUpdating = onChanged, False
        self._options, defaults = settingsClass.options(), settingsClass()
        self._editors = {
            name: _createEditor(option, getattr(defaults, name) is None, partial(self._onEdited, name))
            for name, option in self._options.items()
            if name not in skip
        }
        self.widgets = {name: editor.widget for name, editor in self._editors.items()}
        for name, widget in self.widgets.items():
            widget.objectName, widget.toolTip = name, _translateText(self._options[name].help)
            layout.addRow(f"{_translateText(self._options[name].label)}:", widget)
        self.setValues(defaults)

    def setValues(self, settings: Settings) -> None:
        """Show `settings` without calling `onChanged`."""
        self._isUpdating = True
        for name, editor in self._editors.items():
            editor.setValue(getattr(settings, name))
        self._isUpdating = False

    def setDisabledReason(self, names: Collection[str], reason: str) -> None:
        """Disable the options in `names` and show `reason` as their tooltip, or enable them if it is empty."""
        for name in names:
            widgets.setDisabledReason(self.widgets[name], reason, _translateText(self._options[name].help))

    def _onEdited(self, name: str, value: object) -> None:
        if not self._isUpdating:
            self._onChanged(name, value)


def _translateText(text: str) -> str:
    return translate("SpAEM", text)


def _createEditor(option: Option, isOptional: bool, onEdited: _EditCallback) -> _Editor:
    """With `isOptional`, the editor also offers None, which it shows as "automatic"."""
    if option.value_type is bool:
        return _createCheckBox(onEdited)
    if option.is_multivalued:
        return _createCheckBoxGroup(option, isOptional, onEdited)
    return (_createComboBox if option.choices else _createSpinBox)(option, isOptional, onEdited)


def _createCheckBox(onEdited: _EditCallback) -> _Editor:
    checkBox = qt.QCheckBox()
    checkBox.connect("toggled(bool)", lambda checked: onEdited(checked))
    return _Editor(checkBox, lambda value: checkBox.setChecked(bool(value)))


def _createComboBox(option: Option, isOptional: bool, onEdited: _EditCallback) -> _Editor:
    values: list[str | None] = [None, *option.choices] if isOptional else [*option.choices]
    comboBox = qt.QComboBox()
    comboBox.addItems([_("automatic") if value is None else _translateText(value) for value in values])
    comboBox.connect("currentIndexChanged(int)", lambda index: onEdited(values[index]))
    return _Editor(comboBox, lambda value: comboBox.setCurrentIndex(values.index(value)))


def _createCheckBoxGroup(option: Option, isOptional: bool, onEdited: _EditCallback) -> _Editor:
    group = qt.QWidget()
    layout = qt.QGridLayout(group)
    layout.setContentsMargins(0, 0, 0, 0)
    checkBoxes = {choice: qt.QCheckBox(_translateText(choice)) for choice in option.choices}

    def onToggled() -> None:
        selected = tuple(choice for choice, checkBox in checkBoxes.items() if checkBox.checked)
        onEdited(None if isOptional and not selected else selected)

    def setValue(selected: tuple[str, ...] | None) -> None:
        for choice, checkBox in checkBoxes.items():
            checkBox.checked = choice in (selected or ())

    for index, (choice, checkBox) in enumerate(checkBoxes.items()):
        checkBox.objectName = choice
        checkBox.connect("toggled(bool)", onToggled)
        layout.addWidget(checkBox, *divmod(index, 2))
    return _Editor(group, setValue)


def _createSpinBox(option: Option, isOptional: bool, onEdited: _EditCallback) -> _Editor:
    isInteger = option.value_type is int
    spinBox = qt.QSpinBox() if isInteger else qt.QDoubleSpinBox()
    minimum = option.value_type(max(option.minimum, -_MAX_SPIN_BOX_VALUE))
    maximum = option.value_type(min(option.maximum, _MAX_SPIN_BOX_VALUE))
    step = 1 if isInteger or maximum - minimum > 20 else 0.1 if maximum - minimum > 2 else 0.01
    spinBox.setRange(minimum - step if isOptional else minimum, maximum)  # One step below the minimum means None.
    spinBox.singleStep = step
    spinBox.specialValueText = _("automatic") if isOptional else ""
    spinBox.suffix = f" {option.unit}".rstrip()
    spinBox.keyboardTracking = False
    signal = "valueChanged(int)" if isInteger else "valueChanged(double)"
    spinBox.connect(signal, lambda value: onEdited(None if value < minimum else value))
    return _Editor(spinBox, lambda value: spinBox.setValue(spinBox.minimum if value is None else value))

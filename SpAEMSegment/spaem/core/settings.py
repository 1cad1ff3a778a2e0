"""Settings that are declared once. Command options, panel widgets and the stored provenance all derive from them."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from spaem.core.errors import InputError


@dataclass(frozen=True)
class Option:
    """The presentation and validation of one setting. If `is_multivalued`, its value is a tuple of `value_type`."""

    value_type: type
    label: str
    help: str
    unit: str = ""
    minimum: float = -math.inf
    maximum: float = math.inf
    choices: tuple[str, ...] = ()
    is_multivalued: bool = False

    def validate_value(self, value: Any) -> Any:
        """Return `value` converted to this option's type, or raise an `InputError` that states the allowed values."""
        if not self.is_multivalued:
            return self._validate_scalar(value)
        return tuple(self._validate_scalar(item) for item in ([value] if isinstance(value, str) else value))

    def _validate_scalar(self, value: object) -> Any:
        try:
            converted = self.value_type(value)
        except (TypeError, ValueError, OverflowError):
            converted = None
        if converted is None or (self.value_type in (bool, int) and converted != value):
            raise InputError(f"{self.label} cannot be {value!r}")
        if self.choices and converted not in self.choices:
            raise InputError(f"{self.label} must be one of {', '.join(self.choices)}, not {value!r}")
        if self.value_type in (int, float) and not self.minimum <= converted <= self.maximum:
            raise InputError(f"{self.label} must be from {self.minimum:g} to {self.maximum:g}, not {converted:g}")
        return converted


def define_setting(
    default: object,
    value_type: type,
    label: str,
    help_text: str,
    *,
    unit: str = "",
    minimum: float = -math.inf,
    maximum: float = math.inf,
    choices: tuple[str, ...] = (),
    is_multivalued: bool = False,
) -> Any:
    """Return a field for a `Settings` class. If `default` is None, None is a valid value and means automatic."""
    option = Option(value_type, label, help_text, unit, minimum, maximum, choices, is_multivalued)
    return dataclasses.field(default=default, metadata={"option": option})


@dataclass(frozen=True)
class Settings:
    """The base of frozen dataclasses whose fields come from `define_setting`. Values are validated on construction.

    A field's name is a released format: it is the keyword argument, the command option and the stored key.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, field.metadata["option"].validate_value(value))

    @classmethod
    def options(cls) -> dict[str, Option]:
        """Return each setting's `Option` by field name."""
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Create settings from `values`. Unknown keys are ignored, and missing settings take their defaults."""
        return cls(**{name: values[name] for name in cls.options() if name in values})

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable value of each setting by name."""
        return {name: getattr(self, name) for name in self.options()}

"""What is stored with a result: the record from which it is measured again, and its provenance."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spaem import __version__
from spaem.core.errors import Flag
from spaem.core.image import Image
from spaem.measure.approval import Approval


@dataclass(frozen=True)
class FitRecord:
    """All that a scene or a worklist needs of a fit to measure its labels without it. `Method.create_record` makes it.

    `axes` are the organ's (3, 3) axes in terms of the grid's directions, so that they rotate with it. `defaults` are
    the fit's values of the live settings, of which `default` is the first. `spacing` is along i, j and k, in mm.
    """

    version: str
    method: str
    classes: dict[int, str]
    flags: tuple[Flag, ...]
    has_prompts: bool
    axes: list[list[float]] | None
    details: dict[str, Any]
    settings: dict[str, Any]
    default: float
    defaults: dict[str, float]
    spacing: list[float]
    uncalibrated: str

    def to_dict(self) -> dict[str, Any]:
        """Return the released form, which JSON can hold."""
        return {
            "version": self.version,
            "method": self.method,
            "classes": {str(value): name for value, name in self.classes.items()},
            "flags": [flag.to_dict() for flag in self.flags],
            "guided": self.has_prompts,
            "axes": self.axes,
            "details": self.details,
            "settings": self.settings,
            "default": self.default,
            "defaults": self.defaults,
            "spacing": self.spacing,
            "uncalibrated": self.uncalibrated,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read any release's form. Keys that the first release did not write take their defaults."""
        return cls(
            version=stored["version"],
            method=stored["method"],
            classes={int(value): name for value, name in stored["classes"].items()},
            flags=tuple(Flag.from_dict(flag) for flag in stored["flags"]),
            has_prompts=stored.get("guided", False),
            axes=stored.get("axes"),
            details=dict(stored["details"]),
            settings=dict(stored["settings"]),
            default=stored["default"],
            defaults=dict(stored.get("defaults", {})),
            spacing=list(stored.get("spacing", ())),
            uncalibrated=stored.get("uncalibrated", ""),
        )

    def get_axes(self, grid: Image) -> np.ndarray | None:
        """Return the organ's axes as (3, 3) columns in RAS, for labels on `grid`."""
        return None if self.axes is None else grid.directions @ np.array(self.axes)

    @property
    def least_certain_point(self) -> list[float] | None:
        """The RAS point at which a correction helps most, if the fit has one."""
        return self.details.get("least_sure")

    @property
    def uses_voxel_features(self) -> bool:
        """Whether the settings of the paper's EM, such as its features and window, affected the fit."""
        return bool(self.details.get("voxel_em", True))

    @property
    def prior_name(self) -> str | None:
        return self.details.get("prior")

    @property
    def modality(self) -> str | None:
        return self.details.get("modality")


def build_provenance(
    method: str,
    settings: Mapping[str, Any],
    details: Mapping[str, Any],
    flags: Iterable[Flag],
    version: str = __version__,
    approval: Approval | None = None,
) -> dict[str, Any]:
    """Return what each segment stores of how it was made, in a file as in a scene."""
    return {
        "version": version,
        "method": method,
        "settings": settings,
        "details": details,
        "flags": [flag.to_dict() for flag in flags],
        "approval": approval and {"by": approval.by, "at": approval.at},
    }

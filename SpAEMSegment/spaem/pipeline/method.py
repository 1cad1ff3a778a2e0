"""The interface through which every front end runs a method, and the registry of methods."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from spaem import __version__
from spaem.core.errors import Flag, InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image, Region
from spaem.core.settings import Settings
from spaem.measure import Report
from spaem.pipeline.record import FitRecord

if TYPE_CHECKING:
    from spaem.model import Box, Prior

OUTLINE, TISSUE = "outline", "tissue"
_COMMANDS = {OUTLINE: "segment", TISSUE: "tissue"}
"""The registry: each method's key, which is its module in this package and its name in a scene, and its command."""


class InputType(Enum):
    """An optional input of a case. A front end offers a widget or an option for each that a method accepts."""

    BOX = auto()
    POINTS = auto()
    PSA = auto()
    SECOND_VIEW = auto()
    CHANNELS = auto()
    MASK = auto()
    LESIONS = auto()


class Fit(Protocol):
    """The members that every method's result has."""

    @property
    def classes(self) -> dict[int, str]: ...
    @property
    def settings(self) -> Settings: ...
    @property
    def flags(self) -> tuple[Flag, ...]: ...
    @property
    def details(self) -> dict[str, Any]: ...
    @property
    def labels(self) -> Callable[..., Image]:
        """Takes the values of the method's `live_settings`, and returns the labelmap without a refit."""

    @property
    def labels_in(self) -> Callable[..., Image | None]:
        """Takes a region of the grid first, and returns that part of `labels`, or None if that would not be quick."""


@dataclass(frozen=True)
class Inputs:
    """The data of a fit. A method ignores the members that are not among its `input_types`."""

    images: Sequence[Image]
    prior: "Prior | None" = None
    mask: Image | None = None
    box: "Box | None" = None
    lesions: Image | None = None
    earlier_boxes: Sequence["Box"] = ()


@dataclass(frozen=True)
class OptionalOutput[FitT: Fit]:
    """`get_images` returns the output's images, keyed by the word that distinguishes each one's file name."""

    summary: str
    get_images: Callable[[FitT], Mapping[str, Image]]
    is_available: Callable[[FitT], bool] = lambda fit: True


class Method[SettingsT: Settings, FitT: Fit](ABC):
    key: str
    summary: str
    """What a batch does with each case."""
    settings: type[SettingsT]
    live_settings: tuple[str, ...]
    """The settings that need no refit, in the order of the arguments of `Fit.labels`. The fit holds their defaults."""
    default_prior: str
    input_types: frozenset[InputType]
    optional_outputs: Mapping[str, OptionalOutput[FitT]]
    """Keyed by the name of the command's option."""

    @property
    def command(self) -> str:
        return _COMMANDS[self.key]

    def preload_model(self) -> None:  # noqa: B027
        """Load the built-in model, if that is slow. This runs while the scan is being read."""

    @abstractmethod
    def fit(self, inputs: Inputs, settings: SettingsT, progress: ProgressCallback) -> FitT: ...

    @abstractmethod
    def measure(
        self,
        labels: Image,
        classes: Mapping[int, str],
        flags: Iterable[Flag],
        details: Mapping[str, Any],
        settings: Settings | Mapping[str, Any],
        axes: np.ndarray | None = None,
        psa: float | None = None,
    ) -> Report:
        """Measure `labels` with the stored parts of a fit. `axes` are (3, 3) columns in RAS, and `psa` is in ng/mL."""

    def measure_record(
        self, labels: Image, record: FitRecord, psa: float | None = None, flags: Iterable[Flag] = ()
    ) -> Report:
        """Measure a reopened or edited result exactly as a new one. `flags` are added to the record's."""
        all_flags, axes = (*record.flags, *flags), record.get_axes(labels)
        report = self.measure(labels, record.classes, all_flags, record.details, record.settings, axes, psa)
        return replace(report, version=record.version)  # The labels are those of the version that fitted them.

    def create_record(self, fit: FitT, image: Image, flags: Iterable[Flag], has_prompts: bool) -> FitRecord:
        """Return the record of a fit of `image`. `flags` replace the fit's, so that they can include the reader's."""
        defaults = {name: float(getattr(fit, name)) for name in self.live_settings if hasattr(fit, name)}
        axes = self.get_axes(fit)
        return FitRecord(
            version=__version__,
            method=self.key,
            classes=dict(fit.classes),
            flags=tuple(flags),
            has_prompts=has_prompts,
            axes=None if axes is None else np.linalg.solve(image.directions, axes).tolist(),
            details=dict(fit.details),
            settings=fit.settings.to_dict(),
            default=defaults[self.live_settings[0]],
            defaults=defaults,
            spacing=image.spacing[::-1].tolist(),
            uncalibrated=image.uncalibrated,
        )

    def get_labels(self, fit: FitT, settings: SettingsT) -> Image:
        """Return the labelmap at the live values of `settings`."""
        return fit.labels(*(getattr(settings, name) for name in self.live_settings))

    def get_labels_in(self, fit: FitT, region: Region, settings: SettingsT) -> Image | None:
        """Return `region` of `get_labels` for a preview, or None if that would not be quick."""
        return fit.labels_in(region, *(getattr(settings, name) for name in self.live_settings))

    def with_contrasts(self, settings: SettingsT, contrasts: Sequence[str]) -> SettingsT:
        """Return the settings for a case whose channels are known to have these contrasts."""
        return settings

    def apply_points(self, fit: FitT, points: Sequence[Sequence[float]]) -> FitT:
        """Return the fit whose boundary passes through the (n, 3) RAS `points`."""
        return fit

    def revise_fit(self, fit: FitT, live: Mapping[str, float | None], edited: Image | None) -> FitT:
        """Return the fit whose details and outputs follow other `live` settings, or manually `edited` labels."""
        return fit

    def get_axes(self, fit: FitT) -> np.ndarray | None:
        """Return the directions of an organ's diameters as (3, 3) columns in RAS, if it has any."""
        return None


def get_method(name: str) -> Method[Any, Any]:
    """Return the method with this key or command. Only its own code is imported."""
    for key, command in _COMMANDS.items():
        if name in (key, command):
            return importlib.import_module(f"spaem.pipeline.{key}").METHOD
    raise InputError(f"The method must be one of {', '.join(_COMMANDS.values())}, not {name!r}")


def list_methods() -> list[Method[Any, Any]]:
    return [get_method(key) for key in _COMMANDS]

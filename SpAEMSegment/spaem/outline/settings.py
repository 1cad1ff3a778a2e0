"""The settings of a SpAEM fit."""

from dataclasses import dataclass

from spaem.core.errors import InputError
from spaem.core.modality import Modality
from spaem.core.settings import Settings, define_setting
from spaem.preprocessing.orientation import SIDES

FEATURES = ("intensity", "mean", "median", "range", "deviation", "rayleigh", "nakagami")
EM_SETTINGS = ("features", "window", "attenuation", "likelihood", "markov")
"""Those that only EM over the voxels reads."""


@dataclass(frozen=True)
class OutlineSettings(Settings):
    preset: str = define_setting(
        "default", str, "Preset",
        "default uses all that the prior has learned; paper is the published method; em is plain EM, its baseline",
        choices=("default", "paper", "em"),
    )  # fmt: skip
    alpha: float | None = define_setting(
        None, float, "α",
        "Trust in the prior: 1 is the placed atlas alone and 0 the image alone. The prior holds the default",
        minimum=0, maximum=1,
    )  # fmt: skip
    alpha_apex: float | None = define_setting(
        None, float, "α at the apex", "α in the apical third", minimum=0, maximum=1
    )
    alpha_base: float | None = define_setting(
        None, float, "α at the base", "α in the basal third", minimum=0, maximum=1
    )
    swap_apex_base: bool = define_setting(
        False, bool, "Swap apex and base", "Swap the ends that were taken for apex and base"
    )
    view: str | None = define_setting(
        None, str, "View", "The plane of a still, or of a sweep's frames; recognised from the picture if not given",
        choices=("transverse", "sagittal"),
    )  # fmt: skip
    probe: str | None = define_setting(
        None, str, "Probe side", "The side of the scan on which the probe lies; found from the image if not given",
        choices=tuple(SIDES),
    )  # fmt: skip
    modality: str | None = define_setting(
        None, str, "Modality",
        "The kind of scan, which selects the built-in model; detected from the image if not given",
        choices=tuple(modality.value for modality in Modality),
    )  # fmt: skip
    angular_step: float | None = define_setting(
        None, float, "Angular step", "The angle between the frames of a rotational sweep",
        unit="degrees", minimum=0.01, maximum=15,
    )  # fmt: skip
    angles: tuple[float, ...] | None = define_setting(
        None, float, "Angles", "The angle of each frame of a rotational sweep, if the step varies",
        unit="degrees", minimum=-720, maximum=720, is_multivalued=True,
    )  # fmt: skip
    probe_radius: float | None = define_setting(
        None, float, "Probe radius", "The distance from a rotational sweep's axis to the probe's surface",
        unit="mm", minimum=1, maximum=40,
    )  # fmt: skip
    features: tuple[str, ...] | None = define_setting(
        None, str, "Features", "What EM is fitted to: by default all seven in ultrasound, and otherwise intensity",
        choices=FEATURES, is_multivalued=True,
    )  # fmt: skip
    window: float = define_setting(
        1.8, float, "Feature window", "Width of the neighbourhood of the texture features",
        unit="mm", minimum=0.1, maximum=10,
    )  # fmt: skip
    attenuation: float = define_setting(
        20.0, float, "Attenuation blur", "σ of the blur that ultrasound is divided by; 0 turns the correction off",
        unit="mm", minimum=0, maximum=100,
    )  # fmt: skip
    likelihood: str = define_setting(
        "gaussian", str, "Likelihood", "The distribution of intensity within a class",
        choices=("gaussian", "rayleigh", "nakagami"),
    )  # fmt: skip
    markov: float = define_setting(
        0.0, float, "Markov weight", "How strongly neighbouring voxels prefer the same class", minimum=0, maximum=10
    )

    @property
    def selected_features(self) -> tuple[str, ...]:
        """In the paper's order, so that intensity comes first."""
        chosen = self.features or (FEATURES if self.modality == "ultrasound" else ("intensity",))
        return tuple(name for name in FEATURES if name in chosen)

    @property
    def is_rotational(self) -> bool:
        """Whether any part of a rotational sweep's geometry is given."""
        return bool(self.angles or self.angular_step or self.probe_radius)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.angles and self.angular_step:
            raise InputError("Give either the angular step or each frame's angle, not both")
        if self.features == ():
            raise InputError("Features: choose at least one")
        if self.likelihood != "gaussian" and "intensity" not in self.selected_features:
            raise InputError(f"Likelihood: {self.likelihood} describes intensity, which is not among the features")

"""How a prior is built."""

from dataclasses import dataclass

from spaem.core.modality import Modality
from spaem.core.settings import Settings, define_setting

DEFAULT_ALPHA = 0.8
"""The α of equation 11 under a fitted surface, unless cross-validation finds a better one."""


@dataclass(frozen=True)
class PriorSettings(Settings):
    smoothing: float = define_setting(
        0.0, float, "Smoothing", "σ of a Gaussian blur of the atlas", unit="mm", minimum=0, maximum=20
    )
    align: str = define_setting(
        "centre", str, "Align by",
        "centre lays the images' centres on each other; world is for cases that are already registered",
        choices=("centre", "world"),
    )  # fmt: skip
    modality: str | None = define_setting(
        None, str, "Modality", "What kind of scan the cases are; found from the images if not given",
        choices=tuple(modality.value for modality in Modality),
    )  # fmt: skip


@dataclass(frozen=True)
class Tuning(Settings):
    """What cross-validation selected when the prior was built."""

    alpha: float | None = define_setting(None, float, "α", "The default α without a box", minimum=0, maximum=1)
    alpha_boxed: float | None = define_setting(
        None, float, "α in a box", "The default α with a box", minimum=0, maximum=1
    )
    network_weight: float = define_setting(
        0.0, float, "Network weight", "The weight of the gland network beside the rays", minimum=0, maximum=1
    )
    range_scale: float | None = define_setting(None, float, "Range", "The factor on a volume's deviation", minimum=0)
    range_scale_boxed: float | None = define_setting(None, float, "Range in a box", "The same with a box", minimum=0)
    boundary_offset: float = define_setting(
        0.0, float, "Boundary offset", "How far outside a built-in model's boundary the site's readers draw",
        unit="mm", minimum=-10, maximum=10,
    )  # fmt: skip
    zones_swapped: bool = define_setting(
        False, bool, "Zones swapped", "Whether the transition zone has the lower label value"
    )

    def get_alpha_and_range_scale(self, has_box: bool) -> tuple[float | None, float | None]:
        """Return the default α and the range's scale, each None if it was not measured."""
        return (self.alpha_boxed, self.range_scale_boxed) if has_box else (self.alpha, self.range_scale)

"""The settings of a tissue fit."""

from dataclasses import dataclass

from spaem.core.errors import InputError
from spaem.core.settings import Settings, define_setting

INTENSITY_RANKS = {"t1": (0, 1, 2), "t2": (2, 1, 0), "pd": (2, 1, 0), "flair": (0, 2, 1)}
"""The ranks of CSF, grey and white matter from dark to bright. The contrasts that separate them best come first."""
CONTRASTS = tuple(INTENSITY_RANKS)
TISSUES = {1: "CSF", 2: "Grey matter", 3: "White matter"}


@dataclass(frozen=True)
class TissueSettings(Settings):
    contrast: tuple[str, ...] = define_setting(
        ("t1",), str, "Contrast",
        "The weighting of each channel, in order. Later channels may be left unstated",
        choices=CONTRASTS, is_multivalued=True,
    )  # fmt: skip
    classes: int = define_setting(
        3, int, "Classes", "Three are named CSF, grey and white matter; any other number is ranked from dark to bright",
        minimum=2, maximum=32,
    )  # fmt: skip
    beta: float | None = define_setting(
        None, float, "β",
        "How strongly neighbours prefer the same class: 0 is intensity alone. By default it follows the measured noise",
        minimum=0, maximum=2,
    )  # fmt: skip
    alpha: float | None = define_setting(
        None, float, "α",
        "Trust in the anatomical prior, or the site's: 0 ignores it and 1 is the prior alone. "
        "By default it follows voxel size and noise",
        minimum=0, maximum=1,
    )  # fmt: skip
    preset: str = define_setting(
        "default", str, "Preset", "paper is the published energy, with no anatomical prior and no allowance for noise",
        choices=("default", "paper"),
    )  # fmt: skip
    model: str = define_setting(
        "adaptive", str, "Mean model",
        "adaptive gives each class its own smooth mean field; gain scales all classes by one shared field",
        choices=("adaptive", "gain"),
    )  # fmt: skip
    control_spacing: float = define_setting(
        50.0, float, "Control spacing", "The finest distance between the control points of the mean fields",
        unit="mm", minimum=25, maximum=500,
    )  # fmt: skip
    iterations: int = define_setting(
        60, int, "Iterations", "The most rounds of labelling and fitting on each control grid", minimum=1, maximum=1000
    )
    lesion_class: str = define_setting(
        "white", str, "Lesion class", "Whether a given lesion mask counts as white matter or as abnormal tissue",
        choices=("white", "abnormal"),
    )  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.contrast:
            raise InputError("Contrast: state that of the first channel")

    @property
    def has_tissue_classes(self) -> bool:
        """Whether the classes are CSF, grey matter and white matter."""
        return self.classes == len(TISSUES)

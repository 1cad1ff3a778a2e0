"""How a validation is run."""

from dataclasses import dataclass

from spaem.core.errors import InputError
from spaem.core.settings import Settings, define_setting


@dataclass(frozen=True)
class ValidationSettings(Settings):
    folds: int = define_setting(
        6, int, "Folds", "How many priors to build, each without some of the cases; 0 leaves one case out at a time",
        minimum=0,
    )  # fmt: skip
    extend: float = define_setting(
        0.0, float, "Extend sweeps", "Add up to this much of reflected slices, at random, to each end of a scored scan",
        unit="mm", minimum=0, maximum=50,
    )  # fmt: skip
    points: int = define_setting(
        0, int, "Correction points", "Simulate this many correction points, each where the outline is worst",
        minimum=0, maximum=50,
    )  # fmt: skip
    starter: bool = define_setting(
        False, bool, "Starter prior", "Score the built-in starter prior instead of building any"
    )
    labels_only: bool = define_setting(
        False, bool, "Labels only", "Build each prior from the labels, without the images"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds == 1:
            raise InputError("Folds must be two or more, or 0 to leave one case out at a time")

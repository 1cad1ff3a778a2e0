"""The sizes of the experiments."""

from dataclasses import dataclass

from spaem.core.settings import Settings, define_setting


@dataclass(frozen=True)
class ExperimentSettings(Settings):
    phantoms: int = define_setting(
        24, int, "Phantoms", "How many phantoms to score when no cases are given", minimum=2, maximum=500
    )
    folds: int = define_setting(
        6, int, "Folds", "How many priors to build, each without the cases that it scores", minimum=2
    )
    trials: int = define_setting(
        1000, int, "Trials", "Synthetic images for each point of figures 5 and 6", minimum=2, maximum=100_000
    )

"""The numbers behind each figure of the paper. The keys that `to_dict` writes are the format of results.json."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spaem import __version__
from spaem.experiments.settings import ExperimentSettings

ALPHAS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
CLASS_NAMES = ("background", "prostate")
FEATURE_COUNTS = (1, 3, 7)
PIXEL_COUNTS = (256, 1024, 4096, 16384)


@dataclass(frozen=True)
class MethodComparison:
    """Figure 2. The dictionaries are keyed by "paper", "em" and "atlas", and thirds run from apex to base."""

    case_count: int
    dice: dict[str, float]
    dice_by_third: dict[str, list[float]]
    win_counts: list[int]
    """For each third, the number of cases in which the published method has a higher Dice than plain EM."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "cases": self.case_count,
            "dice": self.dice,
            "dice_by_third": self.dice_by_third,
            "paper_beats_em": self.win_counts,
        }


@dataclass(frozen=True, eq=False)
class ParameterStatistics:
    """The estimates of one parameter. `variance` and `bias` have shape (FEATURE_COUNTS, PIXEL_COUNTS)."""

    bound: np.ndarray
    """The Cramér–Rao bound at each of `PIXEL_COUNTS`."""
    variance: np.ndarray
    bias: np.ndarray

    def to_dict(self) -> dict[str, Any]:
        return {"bound": self.bound.tolist(), "variance": self.variance.tolist(), "bias": self.bias.tolist()}


@dataclass(frozen=True)
class EstimatorVariance:
    """Figure 5. `parameters` has the prostate's "mean" and "variance" in the first feature."""

    trial_count: int
    gland_pixel_counts: list[float]
    """The expected number of prostate pixels at each of `PIXEL_COUNTS`."""
    parameters: dict[str, ParameterStatistics]

    def to_dict(self) -> dict[str, Any]:
        return {
            "trials": self.trial_count,
            "features": FEATURE_COUNTS,
            "pixels": PIXEL_COUNTS,
            "gland_pixels": self.gland_pixel_counts,
            **{name: statistics.to_dict() for name, statistics in self.parameters.items()},
        }


@dataclass(frozen=True, eq=False)
class FitCriteria:
    """The Cramér–von Mises criteria of SpAEM and of plain EM, each of shape (CLASS_NAMES, trials)."""

    spaem: np.ndarray
    plain_em: np.ndarray

    @property
    def gain(self) -> np.ndarray:
        """For each class, the fraction of plain EM's mean criterion that SpAEM removes."""
        return 1 - self.spaem.mean(axis=1) / self.plain_em.mean(axis=1)

    @property
    def win_fraction(self) -> np.ndarray:
        """For each class, the fraction of trials in which SpAEM's criterion is lower."""
        return (self.spaem < self.plain_em).mean(axis=1)

    def to_dict(self) -> dict[str, Any]:
        return {
            "spaem": self.spaem.mean(axis=1).tolist(),
            "em": self.plain_em.mean(axis=1).tolist(),
            "gain": self.gain.tolist(),
            "share_better": self.win_fraction.tolist(),
        }


@dataclass(frozen=True)
class GoodnessOfFit:
    """Figure 6. `criteria` is keyed by the type of synthetic image: "drawn" or "whole"."""

    trial_count: int
    criteria: dict[str, FitCriteria]

    def to_dict(self) -> dict[str, Any]:
        criteria = {image_type: values.to_dict() for image_type, values in self.criteria.items()}
        return {"trials": self.trial_count, "classes": CLASS_NAMES, **criteria}


@dataclass(frozen=True, eq=False)
class ExperimentResults:
    """All four figures."""

    data_description: str
    settings: ExperimentSettings
    methods: MethodComparison
    dice_by_alpha: np.ndarray
    """Figure 4: the mean Dice, of shape (thirds, ALPHAS)."""
    estimator_variance: EstimatorVariance
    goodness_of_fit: GoodnessOfFit

    def to_dict(self) -> dict[str, Any]:
        return {
            "data": self.data_description,
            "settings": self.settings.to_dict(),
            "version": __version__,
            "figure2": self.methods.to_dict(),
            "figure4": {"alphas": ALPHAS, "dice_by_third": self.dice_by_alpha.tolist()},
            "figure5": self.estimator_variance.to_dict(),
            "figure6": self.goodness_of_fit.to_dict(),
        }

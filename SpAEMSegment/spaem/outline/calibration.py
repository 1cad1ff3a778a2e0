"""What is fitted to held-out cases for each source of ξ: the default α, the range's scale and the confidence model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from spaem.core.activation import sigmoid
from spaem.model.settings import DEFAULT_ALPHA
from spaem.networks.model_file import CALIBRATION_KEY

RANGE_COVERAGE = 0.9
UNCALIBRATED_RANGE_SCALE = 1.645
"""The normal quantile for `RANGE_COVERAGE`: the range's scale until held-out cases have measured one."""
CONFIDENCE_PATH = Path(__file__).with_name("confidence.npz")


class Feature(StrEnum):
    """The inputs of a confidence model. The values are the keys of its stored weights."""

    CERTAINTY = "certainty"
    """The Dice that the network expects of its own outline."""
    AGREEMENT = "agreement"
    """The Dice between the network's outline and the shape model's."""
    DETECTOR_DICE = "detector_dice"
    """The Dice that the boundary detector expects of the mean shape in the outline's box."""
    RELATIVE_STD = "relative_std"
    """The mean standard deviation of the boundary, divided by the organ's radius."""
    SIZE_DEVIATION = "size_deviation"
    """How far the log ratio of the organ's linear size to the training cases' lies beyond normal variation."""
    SHAPE_DEVIATION = "shape_deviation"
    """The same for its most unusual proportion. It is zero if the scan truncates the organ."""
    NO_PROBE = "no_probe"
    """1 in ultrasound in which no probe was detected."""
    LARGE_FIELD = "large_field"
    """1 in ultrasound with the field of view of a head or an abdomen."""
    HAS_BOX = "has_box"
    IS_2D = "is_2d"
    IS_SAGITTAL_STILL = "is_sagittal_still"


@dataclass(frozen=True, eq=False)
class SourceEvidence:
    """What a source observed about its own estimate. See `Feature`; a value that it cannot measure stays zero."""

    certainty: float = 0.0
    agreement: float = 0.0
    detector_dice: float = 0.0
    log_size_ratios: np.ndarray = field(default_factory=lambda: np.zeros(3))
    """(3,): the logarithm of the organ's half-widths over those of the training cases."""
    log_volume_disagreement: float = 0.0
    """The absolute log ratio of two independent estimates of the volume."""
    has_box: bool = False
    """Whether the user's box was taken to fit the organ."""
    has_rival: bool = False
    """Whether something else in the scan looks as much like the organ."""


@dataclass(frozen=True)
class ConfidenceModel:
    """A logistic regression for the probability that an outline is correct. `spaem.training.calibration` fits it."""

    intercept: float
    weights: Mapping[Feature, float]

    def predict(self, features: Mapping[Feature, float]) -> float:
        log_odds = self.intercept + sum(weight * features[name] for name, weight in self.weights.items())
        return float(sigmoid(np.array(log_odds)))

    def to_dict(self) -> dict[str, float]:
        return {"intercept": self.intercept} | {name.value: weight for name, weight in self.weights.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, float]) -> Self:
        return cls(stored["intercept"], {Feature(name): stored[name] for name in stored if name != "intercept"})


@cache
def load_confidence_model(name: str) -> ConfidenceModel:
    """Return a shipped model: "network", "shape" or "network_and_shape", after the estimates that the source makes."""
    with np.load(CONFIDENCE_PATH) as arrays:
        return ConfidenceModel.from_dict(dict(zip(arrays[f"{name}_keys"], arrays[name].tolist(), strict=True)))


@dataclass(frozen=True)
class Calibration:
    """The range is the volume times exp(± scale × `Assessment.volume_log_std`), with one scale for use with a box."""

    alpha: float = DEFAULT_ALPHA
    range_scale: float = UNCALIBRATED_RANGE_SCALE
    range_scale_boxed: float = UNCALIBRATED_RANGE_SCALE
    confidence: ConfidenceModel = field(default_factory=lambda: load_confidence_model("network"))

    def to_json(self) -> str:
        scales = {"range_scale": self.range_scale, "range_scale_boxed": self.range_scale_boxed}
        return json.dumps({"alpha": self.alpha, **scales, "confidence": self.confidence.to_dict()})


@cache
def read_calibration(model_path: Path) -> Calibration:
    """Return the calibration that the trainer stored in the model file at `model_path`."""
    with np.load(model_path) as arrays:
        stored = json.loads(str(arrays[CALIBRATION_KEY]))
    confidence = ConfidenceModel.from_dict(stored["confidence"])
    return Calibration(stored["alpha"], stored["range_scale"], stored["range_scale_boxed"], confidence)

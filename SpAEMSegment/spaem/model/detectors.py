"""The types of boundary detector that a prior's header may name."""

from spaem.shape.detector import BoundaryDetector
from spaem.shape.perceptrons import (
    BiasCorrectedPerceptrons,
    BiplanePerceptrons,
    GammaNormalizedPerceptrons,
    Perceptrons,
)

DETECTORS: dict[str, type[BoundaryDetector]] = {
    detector.name: detector
    for detector in (Perceptrons, GammaNormalizedPerceptrons, BiplanePerceptrons, BiasCorrectedPerceptrons)
}
FORMAT_1_DETECTOR = Perceptrons.name
"""The detector of a format 1 file, whose header names none."""

"""Measurements of a result, and its agreement with a reference."""

from spaem.measure.agreement import THIRDS, Agreement, Comparison, compare, compute_dice, compute_dice_by_third
from spaem.measure.brain import Region
from spaem.measure.diameters import Diameter
from spaem.measure.pair import Still, measure_pair
from spaem.measure.report import Report, measure
from spaem.measure.structure import Structure

__all__ = [
    "THIRDS",
    "Agreement",
    "Comparison",
    "Diameter",
    "Region",
    "Report",
    "Still",
    "Structure",
    "compare",
    "compute_dice",
    "compute_dice_by_third",
    "measure",
    "measure_pair",
]

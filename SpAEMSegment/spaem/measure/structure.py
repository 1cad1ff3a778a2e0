"""The measurements of one labelled structure, and their names in JSON, in CSV rows and in tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

type Range = tuple[float, float]
"""A low and a high limit."""

PERIPHERAL_ZONE, TRANSITION_ZONE = "Peripheral zone", "Transition zone"


@dataclass(frozen=True)
class Structure:
    """The size of one class, or of all classes together. A measurement is None if it is withheld or undefined."""

    value: int | None
    """The label value, or None for the total of several classes."""
    name: str
    voxels: int
    volume_ml: float | None = None
    area_mm2: float | None = None
    fraction: float | None = None
    """The structure's voxels divided by the voxels of all classes."""
    width_mm: float | None = None
    height_mm: float | None = None
    length_mm: float | None = None
    ellipsoid_ml: float | None = None
    psa_density: float | None = None
    """In ng/mL per mL."""
    truncated: bool = False
    fractional_ml: float | None = None
    """A tissue's partial-volume estimate: the sum of its fraction of each voxel. `volume_ml` counts whole voxels."""
    volume_range_ml: Range | None = None
    """The 90% interval of a whole organ's true volume."""
    psa_density_range: Range | None = None

    @property
    def diameters_mm(self) -> dict[str, float]:
        """The width, height and length by name, without those that are None."""
        lengths = {"width": self.width_mm, "height": self.height_mm, "length": self.length_mm}
        return {name: length for name, length in lengths.items() if length is not None}

    def to_dict(self) -> dict[str, Any]:
        """Return the structure's entry in the JSON report. The keys are a released format."""
        return {
            "value": self.value,
            "name": self.name,
            "voxels": self.voxels,
            "volume_ml": self.volume_ml,
            "area_mm2": self.area_mm2,
            "fraction": self.fraction,
            "width_mm": self.width_mm,
            "height_mm": self.height_mm,
            "length_mm": self.length_mm,
            "ellipsoid_ml": self.ellipsoid_ml,
            "psa_density": self.psa_density,
            "truncated": self.truncated,
            "fractional_ml": self.fractional_ml,
            "volume_range_ml": self.volume_range_ml,
            "psa_density_range": self.psa_density_range,
        }


def add_volume_range(total: Structure, volume: float, factors: Sequence[float] | None, psa: float | None) -> Structure:
    """Return `total` with its PSA density and its 90% intervals.

    `volume` is in mL and `psa` in ng/mL. The two `factors` multiply `volume` to give the limits of its interval.
    """
    total = replace(total, psa_density=None if psa is None else psa / volume)
    if not factors:
        return total
    low_ml, high_ml = (volume * factor for factor in factors)
    density_range = None if psa is None else (psa / high_ml, psa / low_ml)
    return replace(total, volume_range_ml=(low_ml, high_ml), psa_density_range=density_range)


def add_transition_zone_density(structure: Structure, psa: float | None) -> Structure:
    """Return `structure` with `psa`, in ng/mL, divided by its own volume, if it is the transition zone."""
    if psa is None or structure.name != TRANSITION_ZONE or not structure.volume_ml:
        return structure
    return replace(structure, psa_density=psa / structure.volume_ml)


@dataclass(frozen=True)
class Column:
    """One measurement in a table. In a CSV row it has the released `row_keys`: one, or two for a range."""

    heading: str
    number_format: str
    row_keys: tuple[str, ...]
    get_value: Callable[[Structure], float | Range | None]

    def get_row_cells(self, structure: Structure) -> dict[str, float | None]:
        value = self.get_value(structure)
        if isinstance(value, tuple):
            return dict(zip(self.row_keys, value, strict=True))
        return dict.fromkeys(self.row_keys, value)


VOLUME = Column("Volume (mL)", ".1f", ("volume_ml",), lambda structure: structure.volume_ml)
VOLUME_RANGE = Column(
    "90% range (mL)", ".1f", ("volume_low_ml", "volume_high_ml"), lambda structure: structure.volume_range_ml
)
PARTIAL_VOLUME = Column(
    "Partial-volume estimate (mL)", ".1f", ("fractional_ml",), lambda structure: structure.fractional_ml
)
AREA = Column("Area (mm²)", ".0f", ("area_mm2",), lambda structure: structure.area_mm2)
FRACTION = Column("Fraction", ".1%", ("fraction",), lambda structure: structure.fraction)
WIDTH = Column("Width (mm)", ".1f", ("width_mm",), lambda structure: structure.width_mm)
HEIGHT = Column("Height (mm)", ".1f", ("height_mm",), lambda structure: structure.height_mm)
LENGTH = Column("Length (mm)", ".1f", ("length_mm",), lambda structure: structure.length_mm)
ELLIPSOID = Column("Ellipsoid formula (mL)", ".1f", ("ellipsoid_ml",), lambda structure: structure.ellipsoid_ml)
PSA_DENSITY = Column("PSA density (ng/mL²)", ".3f", ("psa_density_ng_ml2",), lambda structure: structure.psa_density)
PSA_DENSITY_RANGE = Column(
    "PSA density, 90% range",
    ".3f",
    ("psa_density_low_ng_ml2", "psa_density_high_ng_ml2"),
    lambda structure: structure.psa_density_range,
)
VOLUME_COLUMNS = (VOLUME, VOLUME_RANGE, PARTIAL_VOLUME, ELLIPSOID)

"""The measurements of a report as coded quantities, arranged in the groups of the SR.

Slicer shows an SR as a table with a row for each group. It takes the headings from the first group, fills the other
rows by position, and fails if there are more groups than segments. So there is one group for each segment, each has a
prefix of the first group's quantities, and all other measurements join the first group under names of their own.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from spaem.files import styles
from spaem.files.export.datasets import truncate_text
from spaem.files.export.segments import ExportedSegment
from spaem.files.names import split_words
from spaem.files.styles import Concept, get_segment_style
from spaem.measure import Report, Structure
from spaem.measure.diameters import Diameter

PRIVATE_SCHEME = "99SPAEM"

_ML = Concept("ml", "milliliter", "UCUM")
_MM = Concept("mm", "millimeter", "UCUM")
_DENSITY = Concept("ng/ml/ml", "ng/ml/ml", "UCUM")


@dataclass(frozen=True)
class Quantity:
    """`key` and `label` end the private code and the name that it has when it is qualified by a structure."""

    concept: Concept
    unit: Concept
    key: str
    label: str


def _define_private(key: str, label: str, unit: Concept) -> Quantity:
    return Quantity(Concept(key, label[0].upper() + label[1:], PRIVATE_SCHEME), unit, key, label)


VOLUME = Quantity(Concept("118565006", "Volume"), _ML, "ml", "volume")
_AREA = Quantity(Concept("42798000", "Area"), Concept("mm2", "square millimeter", "UCUM"), "mm2", "area")
_DIAMETERS = {
    "width": Quantity(Concept("103355008", "Width"), _MM, "width_mm", "width"),
    "height": Quantity(Concept("121207", "Height", "DCM"), _MM, "height_mm", "height"),
    "length": Quantity(Concept("410668003", "Length"), _MM, "length_mm", "length"),
}
_ELLIPSOID = Quantity(Concept("121221", "Volume of ellipsoid", "DCM"), _ML, "ellipsoid_ml", "ellipsoid volume")
_PSA = Quantity(Concept("2857-1", "Prostate Specific Antigen", "LN"), Concept("ng/ml", "ng/ml", "UCUM"), "psa", "PSA")
_PSA_DENSITY = Quantity(
    Concept("15325-4", "Prostate Specific Antigen Density", "LN"), _DENSITY, "psa_density", "PSA density"
)
_PARTIAL_VOLUME = _define_private("fractional_ml", "partial-volume estimate", _ML)
_FRACTION = _define_private("fraction", "fraction", Concept("1", "no units", "UCUM"))
_VOLUME_LIMITS = [_define_private(f"{end}_volume_ran", f"volume range, {end} limit", _ML) for end in ("lower", "upper")]
_DENSITY_LIMITS = [
    _define_private(f"{end}_psa_densit", f"PSA density range, {end} limit", _DENSITY) for end in ("lower", "upper")
]


@dataclass(frozen=True)
class Measurement:
    """`site` and `laterality` are set if they differ from the group's. `diameter` is the line that was measured."""

    quantity: Quantity
    value: float
    diameter: Diameter | None = None
    site: Concept | None = None
    laterality: Concept | None = None


def arrange_groups(report: Report, segments: Sequence[ExportedSegment]) -> list[list[Measurement]]:
    """Return the measurements of each segment's group. A pair of stills has no `segments`, and one group."""
    starts_with_total = not segments or segments[0].structure.value == report.total.value
    structures = [segment.structure for segment in segments] or [report.total]
    has_fractions = len(report.structures) > 1
    rows = [
        _list_measurements(structure, report.diameters if starts_with_total and index == 0 else {}, has_fractions)
        for index, structure in enumerate(structures)
    ]
    frequencies = Counter(quantity for row in rows for quantity in row)
    columns = sorted(rows[0], key=lambda quantity: -frequencies[quantity])
    groups = [[row.pop(quantity) for quantity in itertools.takewhile(row.__contains__, columns)] for row in rows]

    if report.psa is not None:
        groups[0].append(Measurement(_PSA, report.psa))
    for segment, remainder in zip(segments, rows, strict=False):
        groups[0] += (_qualify(segment.name, measurement) for measurement in remainder.values())
    if not starts_with_total:
        total = _list_measurements(report.total, report.diameters, has_fraction=False)
        groups[0] += (_qualify(report.total.name, measurement) for measurement in total.values())
    for name, volume_ml in _list_brain_volumes(report):
        if volume_ml is not None and not any(segment.name == name for segment in segments):
            groups[0].append(_qualify(name, Measurement(VOLUME, volume_ml)))
    return groups


def _list_measurements(
    structure: Structure, diameters: Mapping[str, Diameter], has_fraction: bool
) -> dict[Quantity, Measurement]:
    lines = {_DIAMETERS[name]: diameter for name, diameter in diameters.items()}
    values = {
        VOLUME: structure.volume_ml,
        _AREA: structure.area_mm2,
        **dict(zip(_VOLUME_LIMITS, structure.volume_range_ml or (), strict=False)),
        _PARTIAL_VOLUME: structure.fractional_ml,
        _FRACTION: structure.fraction if has_fraction else None,
        **{_DIAMETERS[name]: length_mm for name, length_mm in structure.diameters_mm.items()},
        _ELLIPSOID: structure.ellipsoid_ml,
        _PSA_DENSITY: structure.psa_density,
        **dict(zip(_DENSITY_LIMITS, structure.psa_density_range or (), strict=False)),
    }
    return {
        quantity: Measurement(quantity, value, lines.get(quantity))
        for quantity, value in values.items()
        if value is not None
    }


def _list_brain_volumes(report: Report) -> Iterator[tuple[str, float | None]]:
    """Yield the name and the volume in mL of each part of a brain beyond its three tissues."""
    yield from (("Intracranial", report.intracranial_ml), ("Brain", report.brain_ml), ("Lesion", report.lesion_ml))
    yield "Abnormal tissue", report.abnormal_ml
    for region in report.regions:
        yield region.name, region.volume_ml
        yield f"Left {region.name.lower()}", region.left_ml
        yield f"Right {region.name.lower()}", region.right_ml


def _qualify(name: str, measurement: Measurement) -> Measurement:
    """Return `measurement` as one of the structure called `name`, for a group that is about another structure.

    Its code is private, so that no reader takes it for the group's own. Its site and laterality have standard codes.
    """
    quantity, style = measurement.quantity, get_segment_style(name)
    label = f"{truncate_text(name, 63 - len(quantity.label))} {quantity.label}"
    qualified = _define_private("_".join([*split_words(name), quantity.key]), label, quantity.unit)
    site = None if style.category == styles.TISSUE else style.property_type
    return replace(measurement, quantity=qualified, site=site, laterality=style.laterality)

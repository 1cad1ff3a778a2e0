"""The report of a result. Its measurements are computed from the labels alone, so they follow manual edits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from spaem import __version__
from spaem.core.errors import Flag, InputError
from spaem.core.image import Image, find_bounding_region
from spaem.core.rotational_sweep import RotationalSweep
from spaem.core.settings import Settings
from spaem.measure import structure as columns
from spaem.measure.approval import Approval
from spaem.measure.brain import BrainVoxelCounts, Region, are_brain_classes, measure_brain
from spaem.measure.diameters import Diameter, compute_ellipsoid_volume_ml, measure_diameters
from spaem.measure.extent import find_truncated_sides, get_organ_axes, to_memory_order
from spaem.measure.formatting import format_measurement, format_table
from spaem.measure.structure import (
    PERIPHERAL_ZONE,
    TRANSITION_ZONE,
    Column,
    Structure,
    add_transition_zone_density,
    add_volume_range,
)

_TWO_DECIMALS_BELOW_ML = 10


@dataclass(frozen=True)
class Report:
    """The measurements, flags and provenance of one result. Volumes are in mL, and None if they are withheld."""

    structures: tuple[Structure, ...]
    total: Structure
    """All of `structures` together. With a single structure, it is that structure."""
    flags: tuple[Flag, ...] = ()
    tissue: bool = False
    """Whether the classes are brain tissues, which have no diameters."""
    is_2d: bool = False
    psa: float | None = None
    """In ng/mL."""
    details: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    version: str = __version__
    brain_ml: float | None = None
    """Grey and white matter together."""
    intracranial_ml: float | None = None
    """Given only if the labels fill a whole cranium."""
    lesion_ml: float | None = None
    regions: tuple[Region, ...] = ()
    approval: Approval | None = None
    diameters: dict[str, Diameter] = field(default_factory=dict)
    """The whole organ's "width", "height" and "length". They are present even if the sizes are withheld."""
    views: tuple[str, ...] = ()
    """For a pair of stills, the view of each, in input order."""
    other_structures: tuple[Structure, ...] = ()
    """Structures that the user added, such as the urethra. They may overlap the organ, and are not in `total`."""
    has_range_estimate: bool = False
    """Whether the method estimates a 90% range. Tables then have its columns even if the volume is withheld."""
    axes: tuple[np.ndarray, ...] = field(default=(), compare=False, repr=False)
    """The (3, 3) organ axes that `measure` was given for each image, if any. They are not in the JSON report."""
    abnormal_ml: float | None = None
    """The brain's abnormal tissue. It is zero if none was found, and None if none was searched for."""

    @property
    def protrusion_mm(self) -> float | None:
        """How far a median lobe protrudes into the bladder, if the fit found one and the sizes are not withheld."""
        return None if any(flag.withholds for flag in self.flags) else self.details.get("protrusion_mm")

    def rows(self) -> list[dict[str, Any]]:
        """Return one flat row per structure, with units in the keys. An organ with several classes adds its total."""
        has_total_row = len(self.structures) > 1 and not self.tissue
        selected_columns, flag_codes = self._select_columns(), " ".join(flag.code for flag in self.flags)
        rows = []
        for structure in (*self.structures, self.total) if has_total_row else self.structures:
            row: dict[str, Any] = {"value": structure.value, "name": structure.name, "voxels": structure.voxels}
            for column in selected_columns:
                row |= column.get_row_cells(structure)
            rows.append(row | {"flags": flag_codes})
        return rows

    def to_table(self) -> list[list[str]]:
        """Return a row of headings and a row of rounded measurements per structure."""
        selected_columns = self._select_columns()
        if self.total.volume_ml is not None and self.total.volume_ml < _TWO_DECIMALS_BELOW_ML:
            selected_columns = [
                replace(column, number_format=".2f") if column in columns.VOLUME_COLUMNS else column
                for column in selected_columns
            ]
        structures = (*self.structures, self.total) if len(self.structures) > 1 else self.structures
        return _build_table("Structure", structures, selected_columns)

    def to_brain_table(self) -> list[list[str]]:
        """Return the headings and rows of the whole-brain and regional volumes, or [] if there are none."""
        totals = {"Intracranial": self.intracranial_ml, "Brain, without CSF": self.brain_ml, "Lesions": self.lesion_ml}
        rows = [[name, f"{volume:.1f}", "", ""] for name, volume in totals.items() if volume is not None]
        for region in self.regions:
            if region.volume_ml is not None:
                volumes = (region.volume_ml, region.left_ml, region.right_ml)
                rows.append([region.name, *("" if volume is None else f"{volume:.1f}" for volume in volumes)])
        return [["Region", "Volume (mL)", "Left", "Right"], *rows] if rows else []

    def to_other_structures_table(self) -> list[list[str]]:
        """Return the headings and rows of `other_structures`, or [] if there are none."""
        column = columns.AREA if self.is_2d else replace(columns.VOLUME, number_format=".2f")
        return _build_table("Other structure", self.other_structures, [column]) if self.other_structures else []

    def to_tables(self) -> list[list[list[str]]]:
        """Return the main table, followed by each further table that is not empty."""
        return [table for table in (self.to_table(), self.to_brain_table(), self.to_other_structures_table()) if table]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report. The keys are a released format."""
        report = {
            "structures": [structure.to_dict() for structure in self.structures],
            "total": self.total.to_dict(),
            "flags": [{"code": flag.code, "message": flag.message, "withholds": flag.withholds} for flag in self.flags],
            "tissue": self.tissue,
            "is_2d": self.is_2d,
            "psa": self.psa,
            "details": dict(self.details),
            "settings": dict(self.settings),
            "version": self.version,
            "brain_ml": self.brain_ml,
            "intracranial_ml": self.intracranial_ml,
            "lesion_ml": self.lesion_ml,
            "abnormal_ml": self.abnormal_ml,
            "regions": [_region_to_dict(region) for region in self.regions],
            "approval": self.approval.to_dict() if self.approval else None,
            "diameters": {name: diameter.to_dict() for name, diameter in self.diameters.items()},
            "views": self.views,
        }
        if self.other_structures:
            report["other_structures"] = [structure.to_dict() for structure in self.other_structures]
        return report

    def to_text(self) -> str:
        """Return the tables as aligned plain text, followed by one line per flag."""
        tables = "\n\n".join("\n".join(format_table(table)) for table in self.to_tables())
        if self.protrusion_mm:
            tables += f"\nMedian lobe, protrusion into the bladder: {self.protrusion_mm:.0f} mm"
        return "\n".join([tables, *(f"Warning: {flag.message}" for flag in self.flags)])

    def _select_columns(self) -> list[Column]:
        has_range = (self.has_range_estimate or bool(self.views)) and not self.is_2d
        is_organ_volume = not (self.tissue or self.is_2d)
        conditions = (
            (columns.AREA, self.is_2d),
            (columns.VOLUME, not self.is_2d),
            (columns.VOLUME_RANGE, has_range),
            (columns.PARTIAL_VOLUME, any(structure.fractional_ml is not None for structure in self.structures)),
            (columns.FRACTION, self.tissue or len(self.structures) > 1),
            (columns.WIDTH, not self.tissue),
            (columns.HEIGHT, not self.tissue),
            (columns.LENGTH, not self.tissue),
            (columns.ELLIPSOID, is_organ_volume),
            (columns.PSA_DENSITY, is_organ_volume and self.psa is not None),
            (columns.PSA_DENSITY_RANGE, is_organ_volume and self.psa is not None and has_range),
        )
        return [column for column, is_selected in conditions if is_selected]


def _region_to_dict(region: Region) -> dict[str, Any]:
    return {"name": region.name, "volume_ml": region.volume_ml, "left_ml": region.left_ml, "right_ml": region.right_ml}


def _build_table(heading: str, structures: Sequence[Structure], table_columns: Sequence[Column]) -> list[list[str]]:
    table = [[heading, *(column.heading for column in table_columns)]]
    for structure in structures:
        cells = [format_measurement(column.get_value(structure), column.number_format) for column in table_columns]
        table.append([f"{structure.name} (truncated)" if structure.truncated else structure.name, *cells])
    return table


def measure(
    labels: Image,
    classes: Mapping[int, str],
    flags: Iterable[Flag] = (),
    *,
    axes: ArrayLike | None = None,
    psa: float | None = None,
    tissue: bool = False,
    details: Mapping[str, Any] | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
) -> Report:
    """Measure each of `classes` (names by label value) in the labelmap `labels`.

    The report has the fit's `flags` and those that follow from the labels. If any of them withholds, it has no sizes.
    `axes` is (3, 3), with columns in RAS from apex to base, towards the probe and across; it defaults to the scan's
    axes. `psa` is in ng/mL. With `tissue`, the classes are brain tissues, which have no diameters. The fit's `details`
    supply an organ's 90% range, the geometry of a rotational sweep, whose reconstruction is then measured, and
    a brain's regions, intracranial volume and partial-volume estimates.
    """
    check_psa(psa)
    details = dict(details or {})
    range_factors, brain_sizes = details.get("range_factors"), details.pop("sizes", {})
    sweep = RotationalSweep.from_dict(details["rotation"]) if "rotation" in details else None
    truncated_sides = []
    if sweep:
        frames = _LabelledBlock(labels, get_organ_axes(labels, axes))
        truncated_sides, labels = frames.find_truncated_sides(frames.image.array != 0), sweep.reconstruct_labels(labels)
    block = _LabelledBlock(labels, None if tissue else get_organ_axes(labels, axes))
    class_masks = {value: block.image.array == value for value in classes}
    total_mask = np.zeros(block.image.shape, bool)
    for mask in class_masks.values():
        total_mask |= mask
    total_voxels, total_diameters = int(np.count_nonzero(total_mask)), block.measure_diameters(total_mask)
    truncated_sides = truncated_sides or block.find_truncated_sides(total_mask)

    missing_names = [classes[value] for value, mask in class_masks.items() if not mask.any()]
    all_flags = _merge_flags(flags, _create_label_flags(labels, truncated_sides, missing_names, not total_voxels))
    withholding_codes = {flag.code for flag in all_flags if flag.withholds}
    # A fraction does not depend on the spacing, so an unknown spacing alone does not withhold it.
    has_fractions = total_voxels > 0 and withholding_codes <= {"uncalibrated"}

    def measure_structure(value: int | None, name: str, mask: np.ndarray) -> Structure:
        is_total, voxels = mask is total_mask, int(np.count_nonzero(mask))
        # If the fit found the truncation, such as at the edge of the fan, the labels cannot say which class it cuts.
        truncated = any(flag.code == "truncated" for flag in all_flags)
        if truncated_sides and not (tissue or is_total):
            truncated = bool(block.find_truncated_sides(mask))
        fraction = voxels / total_voxels if has_fractions else None
        structure = Structure(value, name, voxels, fraction=fraction, truncated=truncated)
        if withholding_codes:
            return structure
        return _add_sizes(structure, labels, total_diameters if is_total else block.measure_diameters(mask))

    has_zones = set(classes.values()) == {PERIPHERAL_ZONE, TRANSITION_ZONE}
    if len(classes) == 1:
        ((value, name),) = classes.items()
        total = measure_structure(int(value), name, total_mask)
    else:
        total = measure_structure(None, "Prostate" if has_zones else "Total", total_mask)
    if total.volume_ml and not tissue:
        total = add_volume_range(total, total.volume_ml, range_factors, psa)
    if len(classes) == 1:
        structures = [total]
    else:
        structures = [measure_structure(int(value), classes[value], mask) for value, mask in class_masks.items()]
    structures = [add_transition_zone_density(structure, psa) for structure in structures]
    report = Report(
        tuple(structures),
        total,
        all_flags,
        tissue=tissue,
        is_2d=labels.is_2d,
        psa=psa,
        details=details,
        settings=settings_to_dict(settings),
        diameters={} if sweep else total_diameters,  # A reconstruction's end points do not lie on the frames.
        has_range_estimate=bool(range_factors),
        axes=() if axes is None else (np.asarray(axes, float),),
    )
    if tissue and are_brain_classes(classes) and not labels.is_2d:
        voxel_ml = None if withholding_codes else labels.voxel_mm3 / 1000
        is_partial = total.truncated or np.count_nonzero(block.image.array) > total_voxels
        return _add_brain_measurements(report, BrainVoxelCounts.from_dict(brain_sizes), voxel_ml, bool(is_partial))
    return report


def check_psa(psa: float | None) -> None:
    """Raise `InputError` unless `psa`, in ng/mL, is None or a finite number that is not negative."""
    if psa is not None and not 0 <= psa < math.inf:
        raise InputError(f"PSA must be zero or more ng/mL, not {psa:g}")


def settings_to_dict(settings: Settings | Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `settings` as the report stores them."""
    return settings.to_dict() if isinstance(settings, Settings) else dict(settings or {})


class _LabelledBlock:
    """The bounding block of a labelmap's non-zero voxels. The methods take Boolean masks of that block's shape."""

    def __init__(self, labels: Image, organ_axes: np.ndarray | None) -> None:
        self._grid, self._organ_axes = to_memory_order(labels), organ_axes
        foreground = self._grid.array != 0
        self._region = find_bounding_region(foreground) if foreground.any() else (slice(0, 1),) * 3
        self.image = self._grid.cropped(self._region)

    def find_truncated_sides(self, mask: np.ndarray) -> list[str]:
        apex_to_base = None if self._organ_axes is None else self._organ_axes[:, 0]
        return find_truncated_sides(mask, self._region, self._grid, apex_to_base)

    def measure_diameters(self, mask: np.ndarray) -> dict[str, Diameter]:
        if self._organ_axes is None or not mask.any():
            return {}
        normal_axis = self._grid.to_canonical(self._organ_axes).shape.index(1) if self._grid.is_2d else None
        return measure_diameters(self.image.with_array(mask), self._organ_axes, normal_axis)


def _merge_flags(fit_flags: Iterable[Flag], label_flags: Iterable[Flag]) -> tuple[Flag, ...]:
    """Return the distinct `fit_flags`, followed by the `label_flags` whose codes are not among them."""
    distinct_flags = tuple(dict.fromkeys(fit_flags))
    codes = {flag.code for flag in distinct_flags}
    return (*distinct_flags, *(flag for flag in label_flags if flag.code not in codes))


def _create_label_flags(labels: Image, truncated_sides: list[str], missing_names: list[str], empty: bool) -> list[Flag]:
    flags = []
    if labels.uncalibrated:
        reason = labels.uncalibrated.rstrip(".")
        flags.append(Flag("uncalibrated", f"No sizes are given until you state the spacing: {reason}.", True))
    if empty:
        flags.append(Flag("empty", "Nothing is outlined, so there is nothing to measure.", True))
    elif missing_names:
        flags.append(Flag("empty", f"No voxel is labelled {' or '.join(missing_names)}."))
    if truncated_sides:
        edges = f"{' and '.join(truncated_sides)} {'edges' if len(truncated_sides) > 1 else 'edge'}"
        flags.append(Flag("truncated", f"Truncated at the image's {edges}: the true size is larger than measured."))
    return flags


def _add_sizes(structure: Structure, grid: Image, diameters: Mapping[str, Diameter]) -> Structure:
    """Return `structure` with the lengths of `diameters` and its volume, or its area if `grid` is a single frame."""
    lengths = {name: diameter.length_mm for name, diameter in diameters.items()}
    structure = replace(
        structure, width_mm=lengths.get("width"), height_mm=lengths.get("height"), length_mm=lengths.get("length")
    )
    if grid.is_2d:
        pixel_normal = np.cross(*np.delete(grid.affine[:3, :3], grid.shape.index(1), axis=1).T)
        return replace(structure, area_mm2=structure.voxels * float(np.linalg.norm(pixel_normal)))
    ellipsoid_ml = compute_ellipsoid_volume_ml(list(diameters.values())) if diameters else None
    return replace(structure, volume_ml=structure.voxels * grid.voxel_mm3 / 1000, ellipsoid_ml=ellipsoid_ml)


def _add_brain_measurements(
    report: Report, counts: BrainVoxelCounts, voxel_ml: float | None, is_partial: bool
) -> Report:
    volumes = measure_brain(counts, [structure.voxels for structure in report.structures], voxel_ml, is_partial)
    pairs = zip(report.structures, volumes.fractional_ml, strict=True)
    return replace(
        report,
        structures=tuple(replace(structure, fractional_ml=volume) for structure, volume in pairs),
        brain_ml=volumes.brain_ml,
        intracranial_ml=volumes.intracranial_ml,
        abnormal_ml=volumes.abnormal_ml,
        lesion_ml=volumes.lesion_ml,
        regions=volumes.regions,
    )

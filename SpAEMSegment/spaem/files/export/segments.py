"""The structures of an export, in the order in which the SEG, the RTSTRUCT and the SR all list them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.editing.structures import OtherStructure
from spaem.files import styles
from spaem.files.export.datasets import derive_uid, truncate_text
from spaem.files.export.series import ReferencedSeries
from spaem.files.styles import Concept, SegmentStyle, get_segment_style
from spaem.measure import Report, Structure

_ZONES = {styles.PERIPHERAL_ZONE, styles.TRANSITION_ZONE}
_MAX_NAME_BYTES = 60  # A long string's 64, less room for a number that makes the name unique.


@dataclass(frozen=True)
class ExportedSegment:
    """One non-empty structure. `mask` is Boolean, on the scan's voxels, and may overlap others.

    `number` counts from 1. `algorithm_type` is DICOM's term. `site` is the anatomy that the structure is or lies in.
    """

    number: int
    name: str
    structure: Structure
    mask: np.ndarray
    style: SegmentStyle
    site: Concept | None
    algorithm_type: str
    tracking_uid: str


def list_segments(
    series: ReferencedSeries, labels: Image, report: Report, other_structures: Sequence[OtherStructure], assisted: bool
) -> list[ExportedSegment]:
    """Return the whole gland if `report` has only its zones, then each class of `labels`, then `other_structures`."""
    algorithm_type = styles.get_algorithm_type(assisted)
    classes = [
        (structure, labels.array == structure.value, get_segment_style(structure.name, index))
        for index, structure in enumerate(report.structures, 1)
        if structure.voxels
    ]
    concepts = {style.property_type for _, _, style in classes}
    if len(report.structures) > 1 and concepts and concepts <= _ZONES:
        gland = np.logical_or.reduce([mask for _, mask, _ in classes])
        classes.insert(0, (replace(report.total, name="Prostate"), gland, get_segment_style("Prostate")))
    organ = styles.BRAIN if report.tissue else styles.PROSTATE if concepts & {styles.PROSTATE, *_ZONES} else None

    segments: list[ExportedSegment] = []

    def add_segment(structure: Structure, mask: np.ndarray, style: SegmentStyle, algorithm_type: str) -> None:
        stem = truncate_text(structure.name, _MAX_NAME_BYTES) or "Structure"
        used_names = {segment.name.casefold() for segment in segments}  # Planning systems reject duplicate names.
        candidates = itertools.chain([stem], (f"{stem} {number}" for number in itertools.count(2)))
        name = next(candidate for candidate in candidates if candidate.casefold() not in used_names)
        site = {styles.ANATOMICAL_STRUCTURE: style.property_type, styles.TISSUE: None}.get(style.category, organ)
        tracking_uid = derive_uid(f"{series.scan_uid} {name}")
        segments.append(
            ExportedSegment(len(segments) + 1, name, structure, mask, style, site, algorithm_type, tracking_uid)
        )

    for structure, mask, style in classes:
        add_segment(structure, mask, style, algorithm_type)
    for other in other_structures:
        if other.mask.shape != labels.shape:
            raise InputError(f"{other.name}: does not lie on the voxels of {series.scan.name}")
        if (mask := other.mask.array != 0).any():
            style = _get_other_style(other, len(segments) + 1)
            structure = _measure_other(other.name, mask, series.scan, report)
            add_segment(structure, mask, style, "SEMIAUTOMATIC" if other.is_generated else "MANUAL")
    return segments


def _get_other_style(other: OtherStructure, number: int) -> SegmentStyle:
    """The structure's code overrides its name, unless that is only Slicer's default code for a new segment."""
    style = get_segment_style(other.name, number)
    if other.code and other.code[0] not in (styles.TISSUE.value, style.property_type.value):
        concept = Concept(other.code[0], truncate_text(other.code[1]))
        style = replace(style, category=styles.find_category(concept.value), property_type=concept)
    return replace(style, colour=tuple(other.color)) if other.color else style


def _measure_other(name: str, mask: np.ndarray, scan: Image, report: Report) -> Structure:
    """Return the size of what is exported, which is less than the report's if the structure reaches beyond `scan`."""
    voxel_count = int(np.count_nonzero(mask))
    is_truncated = any(reported.name == name and reported.truncated for reported in report.other_structures)
    structure = Structure(None, name, voxel_count, truncated=is_truncated)
    if scan.is_2d:
        return replace(structure, area_mm2=voxel_count * float(np.prod(np.delete(scan.spacing, scan.shape.index(1)))))
    return replace(structure, volume_ml=voxel_count * scan.voxel_mm3 / 1000)

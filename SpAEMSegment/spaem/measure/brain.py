"""The measurements of a brain beyond its tissue volumes, from the voxel counts that a tissue fit supplies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

ABNORMAL, ABNORMAL_NAME = 4, "Abnormal tissue"
"""The class of tumours, infarcts, cavities and signal voids. Only a brain that has any has this class."""
_RENAMED_REGIONS = {"White matter": "Cerebral white matter"}
"""Region names in results that version 0.2.0 stored."""


@dataclass(frozen=True)
class Region:
    """One structure of the brain, in mL. A volume is None if it is withheld, and a side if it is midline or unknown."""

    name: str
    volume_ml: float | None = None
    left_ml: float | None = None
    right_ml: float | None = None


@dataclass(frozen=True)
class BrainVoxelCounts:
    """The counts that need the fit and not only its labels. They are stored as `details["sizes"]`."""

    classes: tuple[int, ...] = ()
    """The count of each class in the labels from which the other counts were taken."""
    fractional: tuple[float, ...] = ()
    """The sum of each class's partial volume fractions."""
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The left and right count of each region, or a single count."""
    lesions: int | None = None
    fills_cranium: bool = False
    was_screened: bool = False
    """Whether the head network searched for abnormal tissue."""

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"counted": list(self.classes), "intracranial": self.fills_cranium}
        if self.fractional:
            stored["fractional"] = list(self.fractional)
        if self.regions:
            stored["regions"] = {name: list(counts) for name, counts in self.regions.items()}
        if self.lesions is not None:
            stored["lesions"] = self.lesions
        return stored | {"screened": self.was_screened}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            tuple(stored.get("counted", ())),
            tuple(stored.get("fractional", ())),
            {_RENAMED_REGIONS.get(name, name): tuple(counts) for name, counts in stored.get("regions", {}).items()},
            stored.get("lesions"),
            stored.get("intracranial", False),
            stored.get("screened", False),
        )


@dataclass(frozen=True)
class BrainVolumes:
    """In mL, and None where withheld or unknown. `fractional_ml` has one volume per class."""

    brain_ml: float | None
    intracranial_ml: float | None
    abnormal_ml: float | None
    lesion_ml: float | None
    regions: tuple[Region, ...]
    fractional_ml: tuple[float | None, ...]


def are_brain_classes(classes: Mapping[int, str]) -> bool:
    """Return whether `classes` are three tissues, with or without abnormal tissue."""
    return len(classes) - (classes.get(ABNORMAL) == ABNORMAL_NAME) == 3


def measure_brain(
    counts: BrainVoxelCounts, class_counts: Sequence[int], voxel_ml: float | None, is_partial: bool
) -> BrainVolumes:
    """Return the volumes of a brain whose labels have `class_counts` voxels. A `voxel_ml` of None withholds them.

    `counts` that were taken from different labels are omitted. `is_partial` means that part of the cranium is missing.
    """

    def to_ml(voxel_count: float | None) -> float | None:
        return None if voxel_count is None or voxel_ml is None else voxel_count * voxel_ml

    current = counts if counts.classes == tuple(class_counts) else BrainVoxelCounts()
    _, grey, white, *abnormal = class_counts
    return BrainVolumes(
        brain_ml=to_ml(grey + white),
        # Studies divide by this volume, and the quotient would carry no truncation flag.
        intracranial_ml=to_ml(sum(class_counts) if counts.fills_cranium and not is_partial else None),
        abnormal_ml=to_ml(sum(abnormal) if abnormal or counts.was_screened else None),
        lesion_ml=to_ml(current.lesions),
        regions=tuple(
            Region(name, to_ml(sum(sides)), *map(to_ml, sides if len(sides) == 2 else ()))
            for name, sides in current.regions.items()
        ),
        fractional_ml=tuple(map(to_ml, current.fractional)) or (None,) * len(class_counts),
    )

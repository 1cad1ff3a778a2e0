"""The agreement of a result with a reference: overlap, volume and surface distance."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import InputError
from spaem.core.execution import get_thread_count
from spaem.core.image import MAX_VOXELS, Image, find_bounding_region, get_label_values
from spaem.core.resample import resample
from spaem.measure.extent import compute_extent_along_axes, get_organ_axes
from spaem.measure.formatting import format_measurement, format_table

THIRDS = ("apex", "mid-gland", "base")
_MAX_LABEL_COUNT = 255


@dataclass(frozen=True)
class Agreement:
    """The agreement of two masks. A measurement is None if a mask is empty or the spacing is unknown.

    Distances are from each surface voxel of one mask to the nearest surface voxel of the other.
    """

    dice: float
    volume_error: float | None
    """(result − reference) / reference, for the volume or, in a single frame, the area."""
    volume_ml: float | None
    reference_ml: float | None
    mean_distance_mm: float | None
    """The mean over both directions together."""
    distance_95_mm: float | None
    """The larger of the two directed 95th percentiles."""
    max_distance_mm: float | None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form. The keys are a released format."""
        return {
            "dice": self.dice,
            "volume_error": self.volume_error,
            "volume_ml": self.volume_ml,
            "reference_ml": self.reference_ml,
            "mean_distance_mm": self.mean_distance_mm,
            "distance_95_mm": self.distance_95_mm,
            "max_distance_mm": self.max_distance_mm,
        }


_TABLE_ROWS: tuple[tuple[str, Callable[[Agreement], float | None], str], ...] = (
    ("Dice", lambda agreement: agreement.dice, ".3f"),
    ("Volume (mL)", lambda agreement: agreement.volume_ml, ".2f"),
    ("Reference volume (mL)", lambda agreement: agreement.reference_ml, ".2f"),
    ("Volume error", lambda agreement: agreement.volume_error, "+.1%"),
    ("Mean surface distance (mm)", lambda agreement: agreement.mean_distance_mm, ".2f"),
    ("95th percentile distance (mm)", lambda agreement: agreement.distance_95_mm, ".2f"),
    ("Maximum distance (mm)", lambda agreement: agreement.max_distance_mm, ".2f"),
)


@dataclass(frozen=True)
class Comparison(Agreement):
    """The agreement of all labels together. `dice_by_third` follows `THIRDS`, and `labels` is by label value."""

    dice_by_third: tuple[float | None, ...]
    labels: dict[int, Agreement]

    @override
    def to_dict(self) -> dict[str, Any]:
        labels = {str(value): agreement.to_dict() for value, agreement in self.labels.items()}
        return super().to_dict() | {"dice_by_third": self.dice_by_third, "labels": labels}

    def to_table(self) -> list[list[str]]:
        """Return a row of headings and a row of rounded values per measure. Several labels get a column each."""
        labels = self.labels if len(self.labels) > 1 else {}
        dice_row, *other_rows = (
            [heading, *(format_measurement(get_value(column), number_format) for column in (self, *labels.values()))]
            for heading, get_value, number_format in _TABLE_ROWS
        )
        third_rows = [
            [f"Dice, {third}", format_measurement(dice, ".3f"), *[""] * len(labels)]
            for third, dice in zip(THIRDS, self.dice_by_third, strict=True)
            if dice is not None
        ]
        return [["Measure", "Whole", *(f"Label {value}" for value in labels)], dice_row, *third_rows, *other_rows]

    def to_text(self) -> str:
        """Return the table as aligned plain text."""
        return "\n".join(line.rstrip() for line in format_table(self.to_table()))


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Dice coefficient of the non-zero voxels of two arrays of one shape. It is 1 if both are empty."""
    voxel_count = int(np.count_nonzero(first) + np.count_nonzero(second))
    return 2 * int(np.count_nonzero(np.logical_and(first, second))) / voxel_count if voxel_count else 1.0


def compute_mean_class_dice(first: np.ndarray, second: np.ndarray, values: Iterable[int]) -> float:
    """Return the Dice coefficient of two label arrays of one shape, averaged over the label `values`."""
    return float(np.mean([compute_dice(first == value, second == value) for value in values]))


def compute_dice_by_third(result: Image, reference: Image, axes: ArrayLike | None = None) -> np.ndarray:
    """Return (3,) Dice in equal thirds of the reference's length along the first column of `axes`, apex first.

    Result voxels beyond an end of the reference count in that end's third. A third without either mask is NaN.
    """
    return _compute_dice_by_third(*_resample_to_common_grid(result, reference), get_organ_axes(result, axes))


def compare(result: Image, reference: Image, axes: ArrayLike | None = None) -> Comparison:
    """Compare two labelmaps in physical space. They may lie on different grids.

    Labels match by value, except that a reference with a single label matches any single label. The first column of
    the (3, 3) `axes` is the direction from apex to base; it defaults to the result's canonical slice axis.
    """
    common_result, common_reference = _resample_to_common_grid(result, reference)
    result_values, reference_values = map(_get_validated_label_values, (common_result, common_reference))
    is_calibrated = not (result.uncalibrated or reference.uncalibrated)
    is_2d = result.is_2d or reference.is_2d

    def measure_agreement(value: int | None) -> Agreement:
        result_mask, reference_mask, original_mask = (
            image.array != 0 if value is None else image.array == value
            for image in (common_result, common_reference, reference)
        )
        volume_ml = int(np.count_nonzero(result_mask)) * common_result.voxel_mm3 / 1000
        if is_2d:  # A frame's thickness is arbitrary, so areas are compared on the common grid.
            reference_ml = int(np.count_nonzero(reference_mask)) * common_result.voxel_mm3 / 1000
        else:
            reference_ml = int(np.count_nonzero(original_mask)) * reference.voxel_mm3 / 1000
        distances: tuple[float | None, float | None, float | None] = (None, None, None)
        if is_calibrated and result_mask.any() and reference_mask.any():
            distances = _compute_surface_distances(result_mask, reference_mask, common_result, result.is_2d)
        volume_error = volume_ml / reference_ml - 1 if reference_ml else None
        dice = compute_dice(result_mask, reference_mask)
        if is_2d or not is_calibrated:
            return Agreement(dice, volume_error, None, None, *distances)
        return Agreement(dice, volume_error, volume_ml, reference_ml, *distances)

    total = measure_agreement(None)
    if len(reference_values) == 1:
        labels = {(result_values or reference_values)[0]: total} if len(result_values) <= 1 else {}
    else:
        labels = {value: measure_agreement(value) for value in sorted({*result_values, *reference_values})}
    thirds = _compute_dice_by_third(common_result, common_reference, get_organ_axes(result, axes)).tolist()
    return Comparison(
        total.dice,
        total.volume_error,
        total.volume_ml,
        total.reference_ml,
        total.mean_distance_mm,
        total.distance_95_mm,
        total.max_distance_mm,
        dice_by_third=tuple(None if math.isnan(dice) else dice for dice in thirds),
        labels=labels,
    )


def _get_validated_label_values(labels: Image) -> list[int]:
    values = get_label_values(labels)
    if len(values) > _MAX_LABEL_COUNT or (values != np.rint(values.astype(float))).any():
        raise InputError(f"{labels.name}: not a labelmap, which has at most {_MAX_LABEL_COUNT} distinct integer values")
    return [int(value) for value in values]


def _resample_to_common_grid(result: Image, reference: Image) -> tuple[Image, Image]:
    """Return both images on the result's voxel lattice, extended where the reference lies beyond the result's edge."""
    result = result.to_canonical()
    if not reference.array.any():
        raise InputError(f"{reference.name}: the reference is empty")
    indices = result.to_index(reference.corners)
    if (indices.max(axis=0) <= -0.5).any() or (indices.min(axis=0) >= np.array(result.shape) - 0.5).any():
        raise InputError(f"{reference.name}: does not overlap {result.name} in physical space")
    blocks = [
        image.cropped(find_bounding_region(image.array != 0)) for image in (result, reference) if image.array.any()
    ]
    corners = result.to_index(np.concatenate([block.corners for block in blocks]))
    low, high = np.floor(corners.min(axis=0) + 0.51), np.ceil(corners.max(axis=0) - 0.51)
    if result.is_2d and reference.is_2d:
        low[result.shape.index(1)] = high[result.shape.index(1)] = 0
    shape = np.maximum(high - low + 1, 1)
    if shape.prod() > MAX_VOXELS:
        raise InputError(f"{reference.name}: far larger than {result.name}; check the spacing of both")
    affine = result.affine.copy()
    affine[:3, 3] = result.to_ras(low)
    grid = Image(np.broadcast_to(False, shape.astype(int)), affine)
    return (
        Image(resample(result, grid, nearest=True), affine, result.name),
        Image(resample(reference, grid, nearest=True), affine, reference.name),
    )


def _compute_dice_by_third(result: Image, reference: Image, axes: np.ndarray) -> np.ndarray:
    result_mask, reference_mask = result.array != 0, reference.array != 0
    dice = np.full(3, np.nan)
    if not reference_mask.any():
        return dice
    low, high = compute_extent_along_axes(reference.with_array(reference_mask), axes)[:, 0]
    *steps, origin = axes[:, 0] @ reference.affine[:3]
    indices = np.ogrid[tuple(slice(size) for size in reference.shape)]
    positions = sum((step * index for step, index in zip(steps, indices, strict=True) if step), origin)
    third_indices = np.clip((positions - low) * 3 / (high - low) + 1e-6, 0, 2).astype(np.int8)
    for index in range(3):
        result_third, reference_third = (mask & (third_indices == index) for mask in (result_mask, reference_mask))
        if result_third.any() or reference_third.any():
            dice[index] = compute_dice(result_third, reference_third)
    return dice


def _compute_surface_distances(
    first: np.ndarray, second: np.ndarray, grid: Image, is_2d: bool
) -> tuple[float, float, float]:
    """Return the mean, 95th percentile and maximum surface distance, in mm, of two masks on `grid`."""
    from scipy.spatial import KDTree  # Slow to import, and only a comparison needs it.

    surface_axes = [axis for axis in range(3) if not (is_2d and grid.shape[axis] == 1)]
    surfaces = [_extract_surface(mask, surface_axes) for mask in (first, second)]
    directed_distances = []
    for source, target in (surfaces, surfaces[::-1]):
        tree = KDTree(grid.to_ras(np.argwhere(target)), balanced_tree=False, compact_nodes=False)
        distances, _ = tree.query(grid.to_ras(np.argwhere(source & ~target)), workers=get_thread_count())
        directed_distances.append(np.pad(distances, (0, int(np.count_nonzero(source & target)))))
    percentile = max(np.percentile(distances, 95) for distances in directed_distances)
    all_distances = np.concatenate(directed_distances)
    return float(all_distances.mean()), float(percentile), float(all_distances.max())


def _extract_surface(mask: np.ndarray, axes: list[int]) -> np.ndarray:
    """Return the voxels of `mask` that have a face neighbour outside it along one of `axes`."""
    interior = mask.copy()
    for axis in axes:
        interior_view, mask_view = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
        interior_view[1:] &= mask_view[:-1]
        interior_view[:-1] &= mask_view[1:]
        interior_view[[0, -1]] = False
    return mask & ~interior

"""The volume from one transverse and one sagittal outline. It is computed from labels, so it follows manual edits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.calibration import find_shared_spacing_problem
from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.image import Image
from spaem.core.settings import Settings
from spaem.measure.approval import override_flags
from spaem.measure.diameters import Diameter, align_mask_to_axes, compute_ellipsoid_volume_ml
from spaem.measure.report import Report, check_psa, measure, settings_to_dict
from spaem.measure.structure import Structure, add_volume_range

TRANSVERSE, SAGITTAL = VIEWS = ("transverse", "sagittal")
DIAMETER_VIEWS = {"width": TRANSVERSE, "height": SAGITTAL, "length": SAGITTAL}
RANGE_SCALE = 1.6
"""The factor on a pair's standard deviation of log volume with which the range contains 90% of true volumes."""
SHAPE_HALF_WIDTH = 0.13
"""The half-width of the range, in log volume, when both outlines are exact: two planes are not the whole gland."""
HEIGHT_RATIO_WARNING, HEIGHT_RATIO_LIMIT = 1.35, 1.7
"""The ratios of the two heights beyond which a pair is flagged, and beyond which its sizes are withheld."""
SAME_IMAGE = "picture"
_DEFAULT_LOG_SIZE_STD = 0.1
_MIN_DIAMETER_MM = 1.0


@dataclass(frozen=True)
class VolumeWeights:
    """The shape model's volume, relative to the ellipsoid in the same box, as a linear function of two sections.

    Each view has one weight per sector of `compute_sector_angles`, on the mean cubed radius in that sector.
    """

    constant: float
    transverse: tuple[float, ...]
    sagittal: tuple[float, ...]


@dataclass(frozen=True)
class PairInfo:
    """What `segment_pair` found about the two stills together. Each fit stores it as `details["pair"]`.

    `duplicate` is `SAME_IMAGE`, or the view that both stills seem to show, or None.
    """

    weights: VolumeWeights
    duplicate: str | None = None
    is_view_specified: bool = False
    is_swapped: bool = False

    def to_dict(self) -> dict[str, Any]:
        weights = self.weights
        return {
            "same": self.duplicate,
            "stated": self.is_view_specified,
            "swapped": self.is_swapped,
            "weights": {
                "constant": weights.constant,
                TRANSVERSE: list(weights.transverse),
                SAGITTAL: list(weights.sagittal),
            },
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        weights = stored["weights"]
        volume_weights = VolumeWeights(weights["constant"], tuple(weights[TRANSVERSE]), tuple(weights[SAGITTAL]))
        return cls(volume_weights, stored["same"], stored["stated"], stored["swapped"])


class Section(NamedTuple):
    """The size of an outline's bounding box, and the outline's term in the sum that `VolumeWeights` defines."""

    height_mm: float
    breadth_mm: float
    volume_term: float


@dataclass(frozen=True, eq=False)
class Still:
    """One still of a pair: its 2D `labels`, and the (3, 3) `axes`, the `flags` and the `details` of its fit.

    `details` is the stored form of the fit, so that a pair can be measured again when a scene is reopened.
    """

    labels: Image
    axes: np.ndarray
    flags: Sequence[Flag] = ()
    details: Mapping[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the released form of all but the labels. The axes are stored in terms of the grid's directions."""
        axes = np.linalg.solve(self.labels.directions, self.axes).tolist()
        return {"axes": axes, "flags": [flag.to_dict() for flag in self.flags], "details": dict(self.details)}

    @classmethod
    def from_dict(cls, labels: Image, stored: Mapping[str, Any]) -> Self:
        flags = [Flag.from_dict(flag) for flag in stored["flags"]]
        return cls(labels, labels.directions @ np.array(stored["axes"]), flags, stored["details"])

    @property
    def view(self) -> str:
        return self.details["view"]

    @property
    def sagittal_log_odds(self) -> float:
        return self.details.get("sagittal_odds", 0)

    @property
    def log_size_std(self) -> float:
        return self.details.get("volume_deviation", _DEFAULT_LOG_SIZE_STD)

    @property
    def range_factors(self) -> Sequence[float] | None:
        """The factors of this outline's own range, or None if its method estimates no range."""
        return self.details.get("range_factors", (1, 1))

    @cached_property
    def pair_info(self) -> PairInfo:
        return PairInfo.from_dict(self.details["pair"])

    @cached_property
    def report(self) -> Report:
        """The measurements of this outline alone."""
        return measure(self._mask, {1: "Outline"}, self.flags, axes=self.axes)

    @cached_property
    def section(self) -> Section:
        is_transverse, volume_weights = self.view == TRANSVERSE, self.pair_info.weights
        weights = volume_weights.transverse if is_transverse else volume_weights.sagittal
        gland, normal_axis = align_mask_to_axes(self._mask, self.axes), 0 if is_transverse else 2
        mask, spacing = np.moveaxis(gland.array, (normal_axis, 1), (0, 1))[0], gland.spacing[[1, 2 - normal_axis]]
        shape = np.array(mask.shape)
        rows, columns = (2 * np.array(np.nonzero(mask)) + 1) / shape[:, None] - 1
        # A sector's mean cubed radius is three times the integral of the radius over its area, divided by its angle.
        # Both sides have the same weights, since nothing in a still distinguishes left from right.
        pixel_weights = np.interp(np.arctan2(np.abs(columns), rows), compute_sector_angles(len(weights)), weights)
        integral = pixel_weights @ np.hypot(rows, columns) * 4 / shape.prod()
        height_mm, breadth_mm = (shape * spacing).tolist()
        return Section(height_mm, breadth_mm, float(3 * integral * len(weights) / (2 * np.pi)))

    @cached_property
    def _mask(self) -> Image:
        return self.labels.with_array(self.labels.array != 0)


def compute_sector_angles(sector_count: int) -> np.ndarray:
    """Return the central angles of equal sectors of half an outline, from posterior (0) to anterior (π)."""
    return (np.arange(sector_count) + 0.5) * np.pi / sector_count


def measure_pair(
    stills: Sequence[Still],
    classes: Mapping[int, str],
    *,
    psa: float | None = None,
    dragged: Mapping[str, ArrayLike] | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    approved: bool = False,
) -> Report:
    """Measure the whole organ from the two `stills` of `segment_pair`, in the order in which they were given.

    `dragged` maps "width", "height" or "length" to (2, 3) RAS end points, to which the outlines are taken to be
    stretched. `psa` is in ng/mL. If `approved`, the flags that a reader may override do not withhold. Each `Still`
    caches its own measurements, so further calls with the same two are quick.
    """
    check_psa(psa)
    views = tuple(still.view for still in stills)
    if sorted(views) != sorted(VIEWS):
        raise InputError(f"A pair is one transverse and one sagittal picture, not {' and '.join(views)}")
    if unknown_names := set(dragged or ()) - set(DIAMETER_VIEWS):
        raise InputError(f"A diameter is the width, height or length, not {min(unknown_names)!r}")
    transverse, sagittal = (stills[views.index(view)] for view in VIEWS)
    sides = {name: views.index(view) for name, view in DIAMETER_VIEWS.items()}
    outlined = {
        name: replace(stills[side].report.diameters[name], picture=side)
        for name, side in sides.items()
        if name in stills[side].report.diameters
    }
    placed = {name: Diameter.from_endpoints(ends, sides[name]) for name, ends in (dragged or {}).items()}
    diameters, details = outlined | placed, _build_details(stills, list(placed))
    flags = _collect_flags(stills, placed)
    flags = override_flags(flags) if approved else flags
    value, name = next(iter(classes.items())) if len(classes) == 1 else (None, "Total")
    totals = [still.report.total for still in stills]
    total = Structure(
        value, name, sum(part.voxels for part in totals), truncated=any(part.truncated for part in totals)
    )
    if not any(flag.withholds for flag in flags):
        heights = [line["height"].length_mm for line in (transverse.report.diameters, outlined, diameters)]
        height_flags = _check_heights(*heights)
        height_flags = _check_shared_spacing([transverse.labels, sagittal.labels], *heights) or height_flags
        flags += override_flags(height_flags) if approved else height_flags
        details["heights_mm"] = {TRANSVERSE: heights[0], SAGITTAL: heights[2]}
        log_height_ratio = min(abs(math.log(heights[0] / height)) for height in heights[1:])
        log_volume_std, range_factors = _estimate_range(stills, log_height_ratio, total.truncated)
        details |= {"volume_deviation": round(log_volume_std, 4), "range_factors": range_factors}
        if not any(flag.withholds for flag in flags):
            scales = {name: diameters[name].length_mm / outlined[name].length_mm for name in outlined}
            scales["height"] = math.sqrt(scales["height"] * compute_transverse_height_scale(*heights))
            volume_ml = _compute_model_volume_ml(transverse, sagittal) * math.prod(scales.values())
            total = add_volume_range(_add_sizes(total, volume_ml, diameters), volume_ml, range_factors, psa)
    return Report(
        (total,),
        total,
        tuple(flags),
        psa=psa,
        details=details,
        settings=settings_to_dict(settings),
        diameters=diameters,
        views=views,
        axes=tuple(still.axes for still in stills),
    )


def compute_transverse_height_scale(transverse_mm: float, outlined_mm: float, dragged_mm: float) -> float:
    """Return the factor on the transverse height when the sagittal one is dragged from `outlined_mm` to `dragged_mm`.

    The transverse height stays while the user moves the sagittal one towards it. Otherwise it follows, so that the
    further the user moves, the less the transverse outline affects the volume.
    """
    difference, movement = (math.log(height / outlined_mm) for height in (transverse_mm, dragged_mm))
    return math.exp(movement - math.copysign(min(abs(difference), abs(movement)), difference))


def _compute_model_volume_ml(transverse: Still, sagittal: Still) -> float:
    """Return the shape model's expected volume, given both outlines as its sections at their mean height."""
    first, second = transverse.section, sagittal.section
    ellipsoid_mm3 = math.pi / 6 * first.breadth_mm * math.sqrt(first.height_mm * second.height_mm) * second.breadth_mm
    return ellipsoid_mm3 * (transverse.pair_info.weights.constant + first.volume_term + second.volume_term) / 1000


def _add_sizes(total: Structure, volume_ml: float, diameters: Mapping[str, Diameter]) -> Structure:
    return replace(
        total,
        volume_ml=volume_ml,
        ellipsoid_ml=compute_ellipsoid_volume_ml(list(diameters.values())),
        width_mm=diameters["width"].length_mm,
        height_mm=diameters["height"].length_mm,
        length_mm=diameters["length"].length_mm,
    )


def _estimate_range(
    stills: Sequence[Still], log_height_ratio: float, is_truncated: bool
) -> tuple[float, list[float] | None]:
    """Return the standard deviation of the log volume, and the factors of the 90% range if the method has one."""
    # The two heights estimate one length, so half of their log ratio is a standard deviation too.
    log_volume_std = math.hypot(*(still.log_size_std for still in stills), log_height_ratio / 2)
    if not all(still.range_factors for still in stills):
        return log_volume_std, None
    half_width = math.hypot(SHAPE_HALF_WIDTH, RANGE_SCALE * log_volume_std)
    # A truncated still's own range is asymmetric by as much of the gland as may lie beyond its edge.
    asymmetry = math.prod(math.prod(still.range_factors or ()) for still in stills) if is_truncated else 1
    return log_volume_std, [round(math.exp(-half_width), 4), round(math.exp(half_width) * asymmetry, 4)]


def _collect_flags(stills: Sequence[Still], placed: Mapping[str, Diameter]) -> list[Flag]:
    flags = _check_duplicate(stills[0].pair_info) or _check_views(stills)
    for still in stills:
        flags += [
            replace(flag, message=f"{still.view.capitalize()} picture: {flag.message}") for flag in still.report.flags
        ]
    for name, diameter in placed.items():
        if not diameter.length_mm >= _MIN_DIAMETER_MM:
            flags.append(Flag(FlagCode.EMPTY, f"The {name}'s line has no length: drag its ends apart.", True))
    return flags


def _check_duplicate(info: PairInfo) -> list[Flag]:
    if not info.duplicate:
        return []
    if info.duplicate == SAME_IMAGE:
        return [FlagCode.SAME_PICTURE.create_flag(True)]
    if info.is_view_specified:
        message = f"Both pictures look {info.duplicate}: the volume rests on the views that you stated."
        return [Flag(FlagCode.SAME_VIEW, message)]
    return [FlagCode.SAME_VIEW.create_flag(True, view=info.duplicate)]


def _check_views(stills: Sequence[Still]) -> list[Flag]:
    """Flag the first still whose view follows from the input order or the settings, against its appearance."""
    for still in stills:
        apparent_view = SAGITTAL if still.sagittal_log_odds > 0 else TRANSVERSE
        if still.sagittal_log_odds and apparent_view != still.view:
            return [FlagCode.VIEW.create_flag(view=still.view, other_view=apparent_view)]
    return []


def _check_heights(transverse_mm: float, outlined_mm: float, sagittal_mm: float) -> list[Flag]:
    """A dragged height (`sagittal_mm`) can resolve a disagreement, and never causes the sizes to be withheld."""
    outlined_ratio, ratio = (
        max(transverse_mm / height, height / transverse_mm) for height in (outlined_mm, sagittal_mm)
    )
    if ratio <= HEIGHT_RATIO_WARNING:
        return []
    withholds = min(outlined_ratio, ratio) > HEIGHT_RATIO_LIMIT
    return [FlagCode.HEIGHTS.create_flag(withholds, transverse_mm=transverse_mm, sagittal_mm=sagittal_mm)]


def _check_shared_spacing(
    labels: Sequence[Image], transverse_mm: float, outlined_mm: float, sagittal_mm: float
) -> list[Flag]:
    """The sagittal height, outlined or dragged, that agrees better with the transverse one is the one compared."""
    height_mm = min(outlined_mm, sagittal_mm, key=lambda height: abs(math.log(height / transverse_mm)))
    problem, is_conclusive = find_shared_spacing_problem(labels, [transverse_mm, height_mm])
    if is_conclusive:
        return [FlagCode.UNCALIBRATED.create_flag(withholds=True, reason=f"{problem}; state each still's own")]
    return [Flag(FlagCode.HEIGHTS, f"Check the depth settings: {problem}.")] if problem else []


def _build_details(stills: Sequence[Still], dragged_names: list[str]) -> dict[str, Any]:
    return {
        "prior": stills[0].details.get("prior"),
        "swapped": stills[0].pair_info.is_swapped,
        "box": any(still.details.get("box") for still in stills),
        "points": sum(still.details.get("points", 0) for still in stills),
        "edited_by_hand": any(still.details.get("edited_by_hand") for still in stills),
        "protrusion_mm": next(still.details.get("protrusion_mm") for still in stills if still.view == SAGITTAL),
        "dragged": dragged_names,
        "stills": [dict(still.details) for still in stills],
    }

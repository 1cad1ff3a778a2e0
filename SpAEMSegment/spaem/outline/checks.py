"""Faults of a scan that affect its outline, as flags."""

from collections import Counter, defaultdict

import numpy as np

from spaem.core.errors import Flag, FlagCode
from spaem.core.resample import resample
from spaem.em.classes import ClassFit
from spaem.outline.spatial_prior import AtlasPrior, SurfacePrior
from spaem.preprocessing.bladder import identify_other_organ
from spaem.preprocessing.coverage import Coverage
from spaem.preprocessing.probe_motion import MIN_AFFECTED_FRACTIONS

MIN_OBJECT_DETECTOR_DICE = 0.2
"""A bladder separates from its wall as two gels do, but the detector expects a lower Dice of it than this."""
_CONFIRMING_POINT_COUNT = 6
_MAX_FIELD_OF_VIEW_RATIO = 1.6
_MAX_SATURATED_FRACTION = 0.05  # Beyond this, clipping changed the volumes of some real sweeps by over 15%.
_MIN_FAN_FRACTION = (0.87, 0.75)  # Of the layer under the boundary: in a sweep, and in a still.
_MIN_MISSING_AT_DARK_END = 0.015
_END_FRACTION, _END_WEIGHT = 0.1, 2.5  # Frames within this fraction of the length from an end count this many times.
_FRAME_FAULTS = {
    "blank": (FlagCode.DROPPED_FRAMES, "scan again", 0.3),
    "dark": (FlagCode.LOST_CONTACT, "scan again", 0.3),
    "pause": (FlagCode.PAUSED, "remove them", 0.06),
}
"""Each fault's code, its remedy, and the fraction of the outline's length beyond which it withholds the sizes."""
_DARK_END = Flag(FlagCode.TRUNCATED, "The sweep goes dark where the outline ends, so some of the gland may be missing.")
_MOSTLY_MISSING = Flag(
    FlagCode.TRUNCATED,
    "Much of the gland lies beyond the scan, so no sizes are given: scan all of it, with enough depth and sector.",
    withholds=True,
)
_UNFAMILIAR_FIELD_OF_VIEW = Flag(
    FlagCode.UNSUPPORTED,
    "The scan's field of view is unlike that of the prior's cases: draw a box around the organ.",
    withholds=True,
)


def check_voxel_decision(spatial_prior: AtlasPrior, classes: ClassFit, is_default: bool) -> list[Flag]:
    """Return the flags of a decision under an atlas. The other presets are baselines, so only the default withholds."""
    flags = []
    if spatial_prior.scan.is_ultrasound:
        flags.append(FlagCode.VOXELWISE.create_flag(withholds=is_default))
    if classes.has_uniform_prior:
        flags.append(FlagCode.UNIFORM.create_flag())
    if is_default and not spatial_prior.has_box and spatial_prior.prior.field_of_view_range is not None:
        # Nothing searches for the organ here, and only similar fields of view put it in similar positions.
        grid = spatial_prior.scan.orientation.grid
        smallest, largest = (grid.spacing * grid.shape / spatial_prior.prior.field_of_view_range)[:, int(grid.is_2d) :]
        if smallest.min() < 1 / _MAX_FIELD_OF_VIEW_RATIO or largest.max() > _MAX_FIELD_OF_VIEW_RATIO:
            flags.append(_UNFAMILIAR_FIELD_OF_VIEW)
    if not classes.mixture.converged:
        flags.append(FlagCode.UNCONVERGED.create_flag(iteration_count=len(classes.mixture.history)))
    return flags


def check_scan(spatial_prior: SurfacePrior, coverage: Coverage) -> list[Flag]:
    """Return the flags for faults of the scan at the outline."""
    scan, distance = spatial_prior.scan, spatial_prior.distance
    flags = _check_frames(spatial_prior, coverage.missing_fraction) + _check_probe_motion(spatial_prior)
    if coverage.is_mostly_missing:
        flags = [flag for flag in flags if flag is not _DARK_END] + [_MOSTLY_MISSING]
    elif coverage.is_truncated and _DARK_END not in flags:
        flags.append(FlagCode.TRUNCATED.create_flag())
    if scan.is_ultrasound and (organ := identify_other_organ(scan, distance)):
        flags.insert(0, FlagCode.OTHER_ORGAN.create_flag(True, organ=organ))
    if spatial_prior.evidence.has_rival:
        flags.append(withhold_until_points(spatial_prior, FlagCode.PANES, "draw a box around one"))
    if scan.saturated_fraction > _MAX_SATURATED_FRACTION:
        flags.append(withhold_until_points(spatial_prior, FlagCode.SATURATED, "lower it"))
    layer = np.abs(distance.array / spatial_prior.box.half_widths.mean() - 0.2) < 0.05
    fan = resample(scan.coarse.with_array(scan.fan), distance, nearest=True)
    if layer.any() and fan[layer].mean() < _MIN_FAN_FRACTION[distance.is_2d]:
        flags.append(withhold_until_points(spatial_prior, FlagCode.NO_ECHOES, "widen the fan or raise the gain"))
    return flags


def withhold_until_points(spatial_prior: SurfacePrior, code: FlagCode, remedy: str) -> Flag:
    """Return a flag that withholds the sizes until the user has marked the boundary at enough distinct points."""
    points = spatial_prior.box.to_normalized(spatial_prior.points)
    is_repeat = np.tril(np.linalg.norm(points[:, None] - points, axis=-1) < 0.25, -1).any(axis=1)
    if np.count_nonzero(~is_repeat) >= _CONFIRMING_POINT_COUNT:
        return code.create_flag(remedy="it rests on your points")
    return code.create_flag(True, remedy=f"{remedy}, or mark the boundary in {_CONFIRMING_POINT_COUNT} places")


def _check_probe_motion(spatial_prior: SurfacePrior) -> list[Flag]:
    """Return a flag if the probe changed its speed or its direction within the outline."""
    for fault in spatial_prior.scan.frame_faults:
        if fault.fault_type not in MIN_AFFECTED_FRACTIONS or spatial_prior.is_test_object:
            continue
        axis = int(np.ptp(fault.end_points, axis=0).argmax())
        low, high = np.array(spatial_prior.box.corners)[:, axis]
        start, stop = np.sort(fault.end_points[:, axis])
        start, middle, stop = (np.clip([start, (start + stop) / 2, stop], low, high) - low) / (high - low)
        # A speed matters if it differs within the outline, and a reversal if the outline holds both of its passes.
        is_speed_change = fault.fault_type == "uneven"
        fraction = min(stop - start, 1 - (stop - start)) if is_speed_change else min(middle - start, stop - middle)
        if fraction > MIN_AFFECTED_FRACTIONS[fault.fault_type]:
            cause = "changes speed" if is_speed_change else "moves back"
            return [FlagCode.UNEVEN.create_flag(True, cause=cause)]
    return []


def _check_frames(spatial_prior: SurfacePrior, missing_fraction: float) -> list[Flag]:
    """Return the flags for frames without new tissue, within the outline or close enough to have ended it."""
    fractions: dict[str, float] = defaultdict(float)
    frame_counts, ends_in_darkness = Counter[str](), False
    for fault in spatial_prior.scan.frame_faults:
        if fault.fault_type not in _FRAME_FAULTS:
            continue
        axis = int(np.ptp(fault.end_points, axis=0).argmax())
        start, stop = np.sort(fault.end_points[:, axis])
        low, high = np.array(spatial_prior.box.corners)[:, axis]
        first, last = spatial_prior.scan.coarse.corners[[0, -1], axis]
        margin = _END_FRACTION * (high - low)
        if fault.fault_type == "pause":
            length = min(stop, high) - max(start, low)
        elif start > high + margin or stop < low - margin:
            continue
        elif not first < (start + stop) / 2 < last:
            ends_in_darkness = True
            continue
        else:
            # Neighbours can replace frames in the middle, but cannot show where an end lies.
            length = (stop - start) * (1 if low + margin < start < stop < high - margin else _END_WEIGHT)
        if length > 0:
            fractions[fault.fault_type] += length / (high - low)
            frame_counts[fault.fault_type] += fault.frame_count
    flags = [_DARK_END] if ends_in_darkness and missing_fraction > _MIN_MISSING_AT_DARK_END else []
    for fault_type, fraction in fractions.items():
        code, remedy, max_fraction = _FRAME_FAULTS[fault_type]
        withholds = fraction > max_fraction
        remedy = remedy if withholds else "check the outline there"
        flags.append(code.create_flag(withholds, frame_count=frame_counts[fault_type], remedy=remedy))
    return flags

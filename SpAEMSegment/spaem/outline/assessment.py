"""Stage 5, the assessment: confidence, the volume's range, and flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from spaem.core.errors import Flag, FlagCode
from spaem.core.image import Image
from spaem.em.classes import ClassFit
from spaem.outline import checks
from spaem.outline.base_direction import find_base_direction
from spaem.outline.calibration import Feature
from spaem.outline.likelihood import Likelihood
from spaem.outline.settings import OutlineSettings
from spaem.outline.spatial_prior import AtlasPrior, SpatialPrior, SurfacePrior
from spaem.preprocessing.coverage import assess_coverage
from spaem.preprocessing.side_fire import SideFireScan

MIN_CONFIDENCE = 0.5
_MAX_BOX_SHAPE_DEVIATION = 0.1  # No organ has the proportions of such a box, so a face of it is misplaced.
_MAX_RANGE_FACTOR = 1.5  # A range that is wider than this, either way, withholds the volume.
_VOXELWISE_LOG_STD = 0.1  # Nothing distinguishes one voxel decision's error from another's. The prior scales this.
_MIN_LOG_STD = 0.02  # What the voxel size and the beam's width leave unknown.
_CORRELATED_FRACTION = 0.35  # Of the boundary's error: the part that is common to the surface and does not average out.
_OPEN_END_LOG_STD = 0.06  # For each end of the gland that the sweep runs past.
_MAP_FULL_SCALE_MM = 5.0
_NORMAL_SIZE_RATIO = 1.5  # Organs vary by this much in linear size and in proportions, either way.
_MAX_FIELD_MM = 150.0  # Of a transrectal image.


@dataclass(frozen=True, eq=False)
class Assessment:
    """`range_factors` multiply the volume, so that its 90% range follows α and edits.
    `volume_log_std` is the standard deviation of the log volume before the calibrated scale is applied.

    A voxel decision has no `confidence` (0 to 1), `features` or `least_certain_point` (RAS).
    `base_direction` is 1 or −1 along the gland's axis, or 0 if the anatomy does not show where the base is.
    """

    flags: tuple[Flag, ...]
    volume_log_std: float
    range_factors: tuple[float, float] | None
    confidence: float | None = None
    features: Mapping[Feature, float] = field(default_factory=dict)
    least_certain_point: tuple[float, ...] | None = None
    base_direction: int = 0


def assess_outline(spatial_prior: SpatialPrior, likelihood: Likelihood, settings: OutlineSettings) -> Assessment:
    if isinstance(spatial_prior, AtlasPrior):
        assert isinstance(likelihood, ClassFit)
        is_default = settings.preset == "default"
        scale = spatial_prior.prior.tuning.get_alpha_and_range_scale(spatial_prior.has_box)[1] if is_default else None
        flags = (*spatial_prior.scan.flags, *checks.check_voxel_decision(spatial_prior, likelihood, is_default))
        factors = _compute_range_factors(scale * _VOXELWISE_LOG_STD) if scale else None
        return Assessment(flags, _VOXELWISE_LOG_STD, factors)

    # A side-fire frame has no fan: its echoes fill the image, whose edges are assessed in any case.
    has_fan_edges = spatial_prior.scan.is_ultrasound and not (
        spatial_prior.is_test_object or isinstance(spatial_prior.scan, SideFireScan)
    )
    coverage = assess_coverage(
        spatial_prior.scan, spatial_prior.distance, spatial_prior.view == "sagittal", has_fan_edges
    )
    features = compute_features(spatial_prior, coverage.is_truncated)
    confidence = spatial_prior.calibration.confidence.predict(features)
    if spatial_prior.is_test_object and spatial_prior.evidence.detector_dice > checks.MIN_OBJECT_DETECTOR_DICE:
        confidence = 1.0
    log_std = _estimate_volume_log_std(spatial_prior, features[Feature.RELATIVE_STD])
    has_box = spatial_prior.evidence.has_box
    half_width = log_std * (
        spatial_prior.calibration.range_scale_boxed if has_box else spatial_prior.calibration.range_scale
    )

    warnings = checks.check_scan(spatial_prior, coverage)
    remedy = "check the box" if has_box else "draw a box around the organ"
    if confidence < MIN_CONFIDENCE or (has_box and features[Feature.SHAPE_DEVIATION] > _MAX_BOX_SHAPE_DEVIATION):
        warnings.insert(0, checks.withhold_until_points(spatial_prior, FlagCode.UNSUPPORTED, remedy))
    elif half_width > np.log(_MAX_RANGE_FACTOR) and not spatial_prior.distance.is_2d:
        warnings.insert(0, checks.withhold_until_points(spatial_prior, FlagCode.UNCERTAIN, remedy))
    warnings.sort(key=lambda flag: flag.code != FlagCode.OTHER_ORGAN)  # It explains any other flag.
    is_truncated = any(flag.code == FlagCode.TRUNCATED for flag in warnings)
    return Assessment(
        (*spatial_prior.scan.flags, *spatial_prior.flags, *warnings),
        log_std,
        _compute_range_factors(half_width, coverage.missing_fraction if is_truncated else 0),
        confidence,
        features,
        _find_least_certain_point(spatial_prior),
        find_base_direction(spatial_prior),
    )


def compute_features(spatial_prior: SurfacePrior, is_truncated: bool) -> dict[Feature, float]:
    """Return the inputs of the confidence model."""
    scan, evidence, first_axis = spatial_prior.scan, spatial_prior.evidence, int(spatial_prior.distance.is_2d)
    sizes, log_tolerance = evidence.log_size_ratios[first_axis:], float(np.log(_NORMAL_SIZE_RATIO))
    radius_mm = np.exp(np.log(spatial_prior.box.half_widths[first_axis:]).mean())
    return {
        Feature.CERTAINTY: evidence.certainty,
        Feature.AGREEMENT: evidence.agreement,
        Feature.DETECTOR_DICE: evidence.detector_dice,
        Feature.RELATIVE_STD: float(spatial_prior.boundary_std[spatial_prior.boundary_mask].mean() / radius_mm),
        Feature.SIZE_DEVIATION: max(abs(float(sizes.mean())) - log_tolerance, 0),
        Feature.SHAPE_DEVIATION: 0 if is_truncated else max(np.abs(sizes - sizes.mean()).max() - log_tolerance, 0),
        Feature.NO_PROBE: scan.is_ultrasound and not scan.is_probe_detected,
        Feature.LARGE_FIELD: scan.is_ultrasound and np.median(scan.coarse.spacing * scan.coarse.shape) > _MAX_FIELD_MM,
        Feature.HAS_BOX: evidence.has_box,
        Feature.IS_2D: spatial_prior.distance.is_2d,
        Feature.IS_SAGITTAL_STILL: spatial_prior.distance.is_2d and spatial_prior.view == "sagittal",
    }


def compute_uncertainty_map(spatial_prior: SurfacePrior) -> Image:
    """Return, within one standard deviation of the boundary, that deviation from 0 to 1 (5 mm or more); else 0."""
    std = spatial_prior.boundary_std * (1 - spatial_prior.point_weights)
    return spatial_prior.distance.with_array(
        np.minimum(std / _MAP_FULL_SCALE_MM, 1) * (np.abs(spatial_prior.distance.array) < std)
    )


def _estimate_volume_log_std(spatial_prior: SurfacePrior, relative_std: float) -> float:
    """Return the standard deviation of the log volume, up to the scale that held-out cases measure."""
    (low, high), (first, last) = spatial_prior.box.corners, spatial_prior.scan.coarse.corners[[0, -1]]
    # A sweep that was trimmed to the gland shows where its ends are. In a longer sweep, only weak edges do.
    clearances = np.array([low[0] - first[0], last[0] - high[0]]) / spatial_prior.box.half_widths[0]
    ends = (
        _OPEN_END_LOG_STD
        * (5 * clearances).clip(0, 1)
        * (not (spatial_prior.is_test_object or spatial_prior.evidence.has_box))
    )
    # Two independent estimates differ by about twice the error of their mean.
    terms = [
        _MIN_LOG_STD,
        3 * _CORRELATED_FRACTION * relative_std,
        spatial_prior.evidence.log_volume_disagreement / 2,
        *ends,
    ]
    # Points that change the volume by more than that show that the outline was worse than it seemed.
    log_std = max(float(np.linalg.norm(terms)), abs(spatial_prior.point_log_volume_change) / 2)
    constrained = np.broadcast_to(spatial_prior.point_weights, spatial_prior.distance.shape)[
        spatial_prior.boundary_mask
    ].mean()
    return float(log_std * (1 - constrained) ** 1.5)


def _compute_range_factors(half_width: float, missing_fraction: float = 0) -> tuple[float, float]:
    return round(float(np.exp(-half_width)), 4), round(float(np.exp(half_width) * (1 + missing_fraction)), 4)


def _find_least_certain_point(spatial_prior: SurfacePrior) -> tuple[float, ...]:
    """Return the RAS point on the boundary at which a correction point would help most."""
    std = spatial_prior.boundary_std * (1 - spatial_prior.point_weights) * spatial_prior.boundary_mask
    index = np.unravel_index(std.argmax(), std.shape)
    return tuple(spatial_prior.scan.orientation.image_to_ras(spatial_prior.distance).to_ras(index).round(2).tolist())

"""The branch for a test object: a convex gel in another gel, as used in quality assurance.

In a patient the intensities of the gland and its surroundings overlap. In a test object EM separates them, and then
locates the boundary better than a detector or a network that was trained on anatomy.
"""

from dataclasses import dataclass, replace

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.filters import downsample_image, gaussian_blur
from spaem.core.image import Image
from spaem.core.morphology import erode_mask, label_connected_components
from spaem.em.mixture import fit_mixture
from spaem.outline.calibration import SourceEvidence
from spaem.outline.likelihood import GEL_INTENSITY_POWER
from spaem.outline.ray_surface import RaySurface
from spaem.preprocessing.scan import Scan
from spaem.shape.detector import FINE, UserConstraints
from spaem.shape.fitter import ActiveShapeModelFitter
from spaem.shape.model import MIN_RADIUS
from spaem.shape.rays import Rays

MIN_SEPARATION = 4.0
"""In standard deviations, between the classes of a test object. Patients stay under 2."""
_MIN_GLAND_DICE = 0.65  # Of an outline that is plausible enough to need no search for an object.
_BAND = np.linspace(0.12, 0.48, 8, dtype=np.float32)  # Where each ray is read, either side of its radius.
_INLIER_FRACTION = 0.8  # Of the rays. The others may cross a urethra, a shadow or the probe.
_MAX_GEL_VARIATION = 0.035  # A class's standard deviation over its mean. Tissue varies more.
_ECHO_FREE_LEVEL = 0.05
_THRESHOLD_VOXEL_MM = 1.5
_OPENING_MM = 3.5  # Thinner structures, such as the container's wall, are not the object.
_MAX_OBJECT_MM = 75.0
_MAX_ELLIPSOID_ERROR = 0.05  # Of the radius. Real test objects have 0.04, and whole fans 0.06 to 0.12.
_DETECTOR_WEIGHT = 0.1  # Beside the intensities. It bridges a urethra and places a boundary in shadow.
_REFINEMENT_PASSES = 4


@dataclass(frozen=True, eq=False)
class TestObjectDetection:
    """`surface` is the object's, or None for a patient. `separation` is in standard deviations."""

    separation: float
    surface: RaySurface | None = None


def detect_test_object(
    scan: Scan, fitter: ActiveShapeModelFitter, surface: RaySurface, evidence: SourceEvidence
) -> TestObjectDetection:
    """Test whether EM separates the intensities on either side of `surface`, or of an object that it missed."""
    separation, is_in_gel = _measure_separation(scan, surface)
    if scan.is_ultrasound and not evidence.has_box:
        is_gland = max(evidence.detector_dice, evidence.agreement * evidence.certainty) > _MIN_GLAND_DICE
        # An outline that half separates may hold only what lies on one side of an empty urethra.
        is_patient = is_gland and separation < MIN_SEPARATION / 2
        candidate = None if is_patient else find_object_in_echo_free_gel(scan, surface.rays)
        if not candidate and is_in_gel and separation < MIN_SEPARATION:
            candidate = _find_object_in_echogenic_gel(scan, surface.rays)
        if candidate and (candidate_separation := _measure_separation(scan, candidate)[0]) > MIN_SEPARATION:
            separation, surface = candidate_separation, candidate
    if separation < MIN_SEPARATION:
        return TestObjectDetection(separation)
    for _ in range(_REFINEMENT_PASSES):
        surface = _refine_surface(scan, fitter, surface, evidence.has_box)
    if surface.rays.is_2d and _has_echo_free_surroundings(scan, surface):
        # An empty urethra in the image plane is as black as the gel, and would open the outline.
        surface = replace(surface, radii=_compute_hull(surface.rays, surface.rays.directions * surface.radii[:, None]))
    return TestObjectDetection(separation, surface)


def find_object_in_echo_free_gel(scan: Scan, rays: Rays) -> RaySurface | None:
    """Return the convex hull of plain EM's brighter class, if it is an isolated object on black."""
    if not _has_isolated_foreground(scan):
        return None
    grid = downsample_image(scan.coarse, _THRESHOLD_VOXEL_MM)
    values = np.sqrt(grid.array).reshape(1, -1)
    if not np.ptp(values):
        return None
    mixture = fit_mixture(values, np.full((2, values.size), 0.5, np.float32), plain=True, tolerance=0.01)
    surface = _fit_convex_object(scan, grid.with_array(values.reshape(grid.shape) > mixture.means.mean()), rays)
    # Any bright region of a patient would separate from the rest, merely because it was selected as bright.
    return surface if surface and _has_echo_free_surroundings(scan, surface) else None


def _find_object_in_echogenic_gel(scan: Scan, rays: Rays) -> RaySurface | None:
    """Return the convex hull of the region that differs most from a gel that fills the fan."""
    grid = downsample_image(scan.coarse, _THRESHOLD_VOXEL_MM)
    fan = erode_mask(downsample_image(scan.coarse.with_array(~scan.fan), _THRESHOLD_VOXEL_MM).array == 0)
    if not fan.any():
        return None
    contrast = gaussian_blur(grid.array, 0.7) - np.median(grid.array[fan])
    extreme = max(np.percentile(contrast[fan], [1, 99]), key=abs)
    return _fit_convex_object(scan, grid.with_array(fan & (contrast * extreme > extreme**2 / 2)), rays)


def _measure_separation(scan: Scan, surface: RaySurface) -> tuple[float, bool]:
    """Fit EM to one intensity per ray on each side. Return the separation, and whether a class is as even as gel."""
    sides = []
    for samples in _sample_bands(scan, surface):
        is_valid = _find_valid_samples(scan, samples, samples)
        counts = is_valid.sum(axis=1)
        values = np.sqrt((samples * is_valid).sum(axis=1)[counts > 2] / counts[counts > 2])
        if len(values) < len(surface.rays) / 4:
            return 0, False
        sides.append(values[np.argsort(np.abs(values - np.median(values)))[: round(_INLIER_FRACTION * len(values))]])
    features = np.concatenate(sides).astype(np.float32)
    if not np.ptp(features):
        return 0, False
    inside = np.repeat(np.array([0.02, 0.98], np.float32), [len(side) for side in sides])
    mixture = fit_mixture(features[None], np.array([1 - inside, inside]))
    deviations = np.sqrt(mixture.variances)
    return float(np.ptp(mixture.means) / deviations.max()), bool(
        (deviations < _MAX_GEL_VARIATION * mixture.means).any()
    )


def _refine_surface(scan: Scan, fitter: ActiveShapeModelFitter, surface: RaySurface, has_box: bool) -> RaySurface:
    """Move each radius to where the intensity is halfway between the regional means on its two sides."""
    rays, radii, offsets = surface.rays, surface.radii, FINE.offsets
    samples = surface.sample_image(scan.coarse, radii[:, None] + offsets, nearest=False)
    is_valid = _find_valid_samples(scan, samples, samples[:, offsets > _BAND[0]])
    samples = np.maximum(samples, 0) ** GEL_INTENSITY_POWER
    pooling = rays.region_matrices[1] @ rays.region_matrices[0]
    inside, outside = (
        pooling @ (samples * is_valid)[:, side].sum(axis=1) / (pooling @ is_valid[:, side].sum(axis=1) + 1e-6)
        for side in (offsets < -_BAND[0], offsets > _BAND[0])
    )
    # A region in which a urethra or a shadow reverses the contrast gives no evidence.
    contrast = ((inside - outside) * ((inside - outside) * np.median(inside - outside) > 0))[:, None]
    variance = (contrast**2 + np.median(contrast**2) / 100) / 5 + 1e-12
    log_ratios = np.where(is_valid, (samples - (inside + outside)[:, None] / 2) * contrast / variance, -2).clip(-8, 8)
    detection = fitter.run_iteration(FINE, surface.box[None], radii[None], UserConstraints(has_box))[1]
    # A larger radius labels more of the ray's samples as the object, so their log-likelihood ratios accumulate.
    logits = _DETECTOR_WEIGHT * detection.logits[0] + log_ratios.cumsum(axis=1) - log_ratios / 2
    logits = (logits - logits.max(axis=1, keepdims=True)).astype(np.float32)
    radii = fitter.model.update_radii(FINE, rays, radii[None], logits[None])[0]
    return replace(surface, radii=radii, radius_std=np.sqrt(FINE.compute_offset_moments(logits)[1]))


def _fit_convex_object(scan: Scan, mask: Image, rays: Rays) -> RaySurface | None:
    """Return the convex hull of the thick parts of `mask`, unless it is the whole fan rather than an object."""
    padded = np.pad(mask.array, [(0 if rays.is_2d else 6,) * 2, (6, 6), (6, 6)])
    blurred = gaussian_blur(padded, _OPENING_MM / mask.spacing)[np.s_[:] if rays.is_2d else np.s_[6:-6], 6:-6, 6:-6]
    # 0.84 is the blurred value one σ inside an edge. A urethra may cut the object into two components.
    components = label_connected_components(blurred > 0.84)[0]
    points = mask.to_ras(np.argwhere(np.isin(components, components[blurred > 0.95])))
    if not len(points):
        return None
    low, high = points.min(axis=0) - _OPENING_MM, points.max(axis=0) + _OPENING_MM
    first, last = scan.orientation.grid.corners[[0, -1]]
    clearance = np.minimum(low - first, last - high)[int(rays.is_2d) :].min()
    if (high - low).max() > _MAX_OBJECT_MM or clearance < _THRESHOLD_VOXEL_MM:
        return None
    box = BoundingBox.from_corners(low, high)
    if rays.is_2d:
        box.half_widths[0] = box.half_widths[1:].mean()
    radii = _compute_hull(rays, box.to_normalized(points), _OPENING_MM / box.half_widths.mean())
    ends = rays.directions * radii[:, None]
    quadric = np.hstack([ends, ends**2, ends * np.roll(ends, 1, axis=1)])
    error = np.std(quadric @ np.linalg.lstsq(quadric, np.ones(len(rays)))[0]) / 2
    return RaySurface(rays, box, radii, np.zeros_like(radii)) if error < _MAX_ELLIPSOID_ERROR else None


def _compute_hull(rays: Rays, points: np.ndarray, margin: float = 0) -> np.ndarray:
    """Return the (rays,) radii of the convex hull of (n, 3) `points`, enlarged by `margin`; all in half-widths."""
    support = (points @ rays.directions.T).max(axis=0) + margin
    radii = (support / np.maximum(rays.directions @ rays.directions.T, 1e-3)).min(axis=1)
    return np.maximum(radii, MIN_RADIUS).astype(np.float32)


def _sample_bands(scan: Scan, surface: RaySurface) -> list[np.ndarray]:
    """Return the (rays, samples) intensities outside the surface and those inside it."""
    return [surface.sample_image(scan.coarse, surface.radii[:, None] * (1 + sign * _BAND)) for sign in (1, -1)]


def _has_echo_free_surroundings(scan: Scan, surface: RaySurface) -> bool:
    outside, inside = (np.median(samples.clip(0)) for samples in _sample_bands(scan, surface))
    return bool(outside < _ECHO_FREE_LEVEL * inside)


def _find_valid_samples(scan: Scan, samples: np.ndarray, surroundings: np.ndarray) -> np.ndarray:
    """Black is outside the fan, unless most of an isolated object's `surroundings` are: then it is echo-free gel."""
    is_gel = np.mean(surroundings == 0) > np.mean(surroundings > 0) and _has_isolated_foreground(scan)
    return samples >= 0 if is_gel else samples > 0


def _has_isolated_foreground(scan: Scan) -> bool:
    """Return True for a still, or if both end slices have much less foreground than the fullest slice."""
    areas = np.count_nonzero(scan.coarse.array > _ECHO_FREE_LEVEL, axis=(1, 2))
    return scan.coarse.is_2d or bool(areas[[0, -1]].max() < 0.6 * areas.max())

"""What the echoes show of the organs beside or instead of a prostate: a lobe inside the bladder, a bladder or a kidney.

Each function takes a scan and the outline's signed distance in millimetres, positive inside, both in local coordinates.
"""

from dataclasses import dataclass

import numpy as np

from spaem.core.filters import downsample_image, gaussian_blur
from spaem.core.image import Image
from spaem.core.morphology import dilate_mask, erode_mask, label_connected_components
from spaem.core.resample import resample
from spaem.preprocessing.scan import Scan

_VOXEL_MM = 1.6
_URINE_RATIO = 0.25  # Of the gland's median echo.
_MIN_LOBE_ECHO_RATIO = 0.55  # The same. The partial volume of a shadow is darker.
_MAX_LOBE_WIDTH_MM = 30.0
_MIN_LOBE_RADIUS_MM = 4.0
_MAX_WALL_MM = 5.5  # Tissue this close to the outline may be the bladder's wall.
_MIN_PROTRUSION_MM = 5.0  # The limit of grade 1.
_BLADDER_RATIO = 0.1
_KIDNEY_RATIO = 1.7


@dataclass(frozen=True, eq=False)
class MedianLobe:
    """`level_set` is positive in the tissue that the outline omits. `protrusion_mm` is its depth inside the bladder."""

    level_set: Image
    protrusion_mm: float


def find_median_lobe(scan: Scan, distance: Image) -> MedianLobe | None:
    """Return the tissue that adjoins the outline and that urine surrounds, if it is thicker than a bladder's wall."""
    echoes = downsample_image(scan.coarse, _VOXEL_MM)
    depth = resample(distance, echoes, outside=-99)
    is_gland = depth > 0
    if not is_gland.any():
        return None
    gland_echo = float(np.median(echoes.array[is_gland]))
    is_scanned = erode_mask(resample(scan.coarse.with_array(_find_scanned_voxels(scan)), echoes, nearest=True) > 0)
    is_dark = (echoes.array < _URINE_RATIO * gland_echo) & is_scanned & ~is_gland
    components, sizes = label_connected_components(erode_mask(is_dark))
    if len(sizes) < 2:
        return None
    is_urine = dilate_mask(components == sizes.argmax(), within=is_dark)
    axes = range(int(echoes.is_2d), 3)
    # In 3D a lobe has urine to its left and right, above it and beyond it. A still shows three of those sides.
    side_counts = sum(
        _count_urine_sides(is_urine, axis, round(_MAX_LOBE_WIDTH_MM / echoes.spacing[axis])) for axis in axes
    )
    is_inside_bladder = ~is_dark & is_scanned & (side_counts > len(axes))
    candidate = is_inside_bladder & ~is_gland
    sigmas = _MIN_LOBE_RADIUS_MM / 2 / echoes.spacing * (np.array(echoes.shape) > 1)
    core = gaussian_blur(candidate.astype(np.float32), sigmas) > 0.85
    core &= depth < -_MAX_WALL_MM
    if not core.any() or np.median(echoes.array[core]) < _MIN_LOBE_ECHO_RATIO * gland_echo:
        return None
    step_count = round(_MAX_WALL_MM / _VOXEL_MM) + 1
    is_lobe = dilate_mask(core, step_count, within=~is_dark & is_scanned)
    # The lobe's neck is not surrounded by urine. It is the tissue that lies close to both the lobe and the outline.
    is_lobe |= (
        dilate_mask(is_lobe, step_count, within=~is_dark)
        & dilate_mask(is_gland, step_count)
        & (side_counts >= len(axes))
    )
    components = label_connected_components(is_lobe | is_gland)[0]
    is_lobe &= components == components.flat[depth.argmax()]
    if not is_lobe.any():
        return None
    gland_points, protruding_points = (
        echoes.to_ras(np.argwhere(mask))
        for mask in (is_gland, (is_lobe | is_gland) & dilate_mask(is_lobe, 2 * step_count) & is_inside_bladder)
    )
    direction = protruding_points.mean(axis=0) - gland_points.mean(axis=0)
    positions = protruding_points @ direction / np.linalg.norm(direction)
    protrusion_mm = float(np.ptp(np.quantile(positions, [0.02, 1]))) + _VOXEL_MM
    level_set = gaussian_blur((is_lobe | is_gland).astype(np.float32), sigmas / 2) - 0.5
    level_set[~dilate_mask(is_lobe, 2)] = -0.5
    return MedianLobe(echoes.with_array(level_set), protrusion_mm) if protrusion_mm > _MIN_PROTRUSION_MM else None


def identify_other_organ(scan: Scan, distance: Image) -> str | None:
    """Return "bladder" if the outline is anechoic, "kidney" if its centre is far brighter than its rim, or None."""
    echoes, depth = resample(scan.coarse, distance), distance.array / max(float(distance.array.max()), 1e-3)
    core, rim, surroundings = (
        echoes[(depth > low) & (depth <= high)] for low, high in ((0.65, 1), (0.12, 0.35), (-0.4, -0.1))
    )
    if not (core.size and rim.size and surroundings.size):
        return None
    rim_echo, core_echo = np.quantile(rim, 0.75), np.median(core)
    if max(rim_echo, core_echo) < _BLADDER_RATIO * np.median(surroundings):
        return "bladder"
    return "kidney" if core_echo > _KIDNEY_RATIO * rim_echo and np.median(surroundings) > np.median(rim) else None


def _find_scanned_voxels(scan: Scan) -> np.ndarray:
    """Return the fan, with urine that is black and reaches its edge, but without the probe."""
    if scan.coarse.is_2d:
        is_anterior_to_echoes = np.logical_or.accumulate(scan.fan[:, ::-1], axis=1)[:, ::-1]
        is_beside = [np.logical_or.accumulate(scan.fan[..., ::step], axis=2)[..., ::step] for step in (1, -1)]
        return scan.fan | (is_anterior_to_echoes & is_beside[0] & is_beside[1])
    is_anterior_to_echoes = np.logical_or.accumulate(scan.fan[:, ::-1], axis=1)[:, ::-1]
    return scan.fan.any(axis=0) & is_anterior_to_echoes


def _count_urine_sides(is_urine: np.ndarray, axis: int, voxel_count: int) -> np.ndarray:
    """Return in how many of the two directions along `axis` each voxel has urine within `voxel_count` voxels."""
    totals = np.cumsum(is_urine, axis, dtype=np.int16)
    indices = np.arange(is_urine.shape[axis])
    before = totals - np.where(
        np.expand_dims(indices >= voxel_count, tuple({0, 1, 2} - {axis})),
        totals.take(indices - voxel_count, axis, mode="clip"),
        0,
    )
    after = totals.take(indices + voxel_count, axis, mode="clip") - totals
    return (before > 0).astype(np.int8) + (after > 0)

"""Averaging outlined cases into an atlas (equation 1)."""

from collections.abc import Sequence

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.filters import downsample_image, gaussian_blur
from spaem.core.image import Image, find_bounding_region
from spaem.core.resample import resample
from spaem.em.atlas import Atlas

_MAX_VOXELS = 8e6
_ORGAN_ATLAS_HALF_WIDTH = 1.25


def build_image_atlas(labelmaps: Sequence[Image], class_count: int, smoothing: float) -> Atlas:
    """Average labelmaps of class indices where they lie. `smoothing` is σ in millimetres.

    The grid is the first case's, at the finest spacing of any case, cropped to the labels.
    """
    first = labelmaps[0]
    corners = np.concatenate([case.cropped(find_bounding_region(case.array != 0)).corners for case in labelmaps])
    indices = first.to_index(corners)
    low, high = indices.min(axis=0), indices.max(axis=0)
    is_singleton = (np.array(first.shape) == 1) & (np.ptp(indices, axis=0) < 1.01)
    step = np.min([case.spacing for case in labelmaps], axis=0) / first.spacing
    step[np.abs(step - 1) < 1e-3] = 1
    margin = 3 * smoothing / first.spacing + 1
    step *= max(1, class_count * ((high - low + 2 * margin) / step).prod() / _MAX_VOXELS) ** (1 / 3)
    start, stop = np.floor((low - margin) / step) * ~is_singleton, np.ceil((high + margin) / step) * ~is_singleton
    affine = first.affine * [*np.where(is_singleton, 1, step), 1]
    affine[:3, 3] = first.to_ras(start * step)
    grid = Image(np.broadcast_to(False, (stop - start + 1).astype(int)), affine)
    return _average_cases(labelmaps, class_count, grid, smoothing / grid.spacing)


def build_organ_atlas(labelmaps: Sequence[Image], boxes: BoundingBox, class_count: int, smoothing: float) -> Atlas:
    """Average labelmaps of class indices, each stretched from its box to ±1. The grid is in half-widths."""
    mean_half_widths = boxes.half_widths.mean(axis=0)
    grid_half_widths = _ORGAN_ATLAS_HALF_WIDTH + 3 * smoothing / mean_half_widths
    counts = np.clip(
        np.rint(2 * grid_half_widths * mean_half_widths / np.mean([case.spacing for case in labelmaps], axis=0)),
        48,
        128,
    )
    if labelmaps[0].is_2d:
        counts[0] = 1
    step = 2 * grid_half_widths / counts
    grid = Image(np.broadcast_to(False, counts.astype(int)), BoundingBox(step / 2 - grid_half_widths, step).matrix)
    normalized = [
        Image(block.array, np.linalg.solve(boxes[index].matrix, block.affine))
        for index, case in enumerate(labelmaps)
        for block in [case.cropped(find_bounding_region(case.array != 0, 2))]
    ]
    return _average_cases(normalized, class_count, grid, smoothing / mean_half_widths / step)


def _average_cases(labelmaps: Sequence[Image], class_count: int, grid: Image, smoothing: np.ndarray) -> Atlas:
    """Return the mean of the aligned labelmaps on `grid`, blurred by σ = `smoothing` voxels."""
    total = np.zeros((class_count, *grid.shape), np.float32)
    for case in labelmaps:
        for index, probability in enumerate(total, start=1):
            mask = case.with_array(case.array == index)
            # Block means first, where the case is much finer than the grid, so that no voxel is skipped.
            is_finer = grid.voxel_mm3 > 4 * case.voxel_mm3
            probability += resample(downsample_image(mask, grid.spacing.min()) if is_finer else mask, grid)
    return Atlas.from_quantized(
        Atlas(gaussian_blur(total / len(labelmaps), smoothing), grid.affine).quantize(), grid.affine
    )

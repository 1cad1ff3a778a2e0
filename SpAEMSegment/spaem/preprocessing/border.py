"""The uniform background around a fan, which a frame grabber may leave grey or noisy."""

import numpy as np

from spaem.core.filters import apply_separable_filter
from spaem.core.image import Image, find_bounding_region
from spaem.core.morphology import dilate_in_frames, label_connected_components
from spaem.preprocessing.fan import find_slice_axis
from spaem.preprocessing.intensity import compute_intensity_p90

_BLOCK_SIZE = 4  # Pixels along each side of the blocks whose mean and deviation are taken.
_SAMPLED_FRAME_COUNT = 6
_MIN_BORDER_FRACTION = 0.12  # Of the blocks along the frames' edges: at least this many lie outside a fan.
# As fractions of the 90th percentile: the range of those blocks' means, their noise and their level.
_MAX_LEVEL_RANGE, _MAX_NOISE, _MAX_LEVEL = 0.012, 0.15, 0.7
_TOLERANCE_STD_ERRORS = 3.5  # Of a block's mean.


def remove_border(image: Image, black_level: float) -> tuple[Image, float]:
    """Return `image` with any grey or noisy border set to black, and the new black level."""
    frames = np.moveaxis(image.array, find_slice_axis(image), 0)
    sample = frames[:: max(1, len(frames) // _SAMPLED_FRAME_COUNT)]
    if not (sample > black_level).any():
        return image, black_level
    # The grey may be a window on a black screen.
    sample = sample[:, *find_bounding_region(sample > black_level)[1:]]
    if min(sample.shape[1:]) < 8 * _BLOCK_SIZE:
        return image, black_level
    intensity_p90 = compute_intensity_p90(sample - np.float32(black_level))
    blocks = _compute_block_statistics(sample, black_level)
    means, deviations = (np.hstack([part[:, 0], part[:, -1], part[:, :, 0], part[:, :, -1]]).ravel() for part in blocks)
    order = np.argsort(means)
    count = max(int(_MIN_BORDER_FRACTION * len(order)), 2)
    widths = means[order[count:]] - means[order[:-count]]
    # The darkest of the uniform levels: a saturated edge is uniform too.
    start = int(np.argmax(widths <= max(2 * widths.min(), 0.1 * _MAX_LEVEL_RANGE * intensity_p90)))
    border_blocks = order[start : start + count]
    level, noise = float(np.median(means[border_blocks])), float(np.median(deviations[border_blocks]))
    if (
        level <= 0
        or widths[start] > _MAX_LEVEL_RANGE * intensity_p90
        or noise > _MAX_NOISE * intensity_p90
        or level > _MAX_LEVEL * intensity_p90
    ):
        return image, black_level

    border = _find_border_mask(
        frames,
        black_level,
        level,
        noise,
        _TOLERANCE_STD_ERRORS * noise / _BLOCK_SIZE + _MAX_LEVEL_RANGE * intensity_p90 / 2,
    )
    # A border that is brighter than the darkest tissue was painted on. Otherwise it is the image's own black.
    floor = black_level + min(
        level, float(np.quantile(blocks[0], 0.002)) + 2 * _TOLERANCE_STD_ERRORS * noise / _BLOCK_SIZE
    )
    cleaned = np.where(border, np.float32(floor), np.maximum(frames, np.float32(floor), dtype=np.float32))
    return image.with_array(np.moveaxis(cleaned, 0, find_slice_axis(image))), float(np.float32(floor))


def _compute_block_statistics(frames: np.ndarray, black_level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean above black of each block, and its standard deviation."""
    values = frames - np.float32(black_level)
    pooling_matrices = [None, *(_make_pooling_matrix(size) for size in frames.shape[1:])]
    means = apply_separable_filter(values, pooling_matrices)
    return means, np.sqrt(np.maximum(apply_separable_filter(np.square(values), pooling_matrices) - np.square(means), 0))


def _make_pooling_matrix(size: int) -> np.ndarray:
    members = np.arange(size) // _BLOCK_SIZE == np.arange(-(-size // _BLOCK_SIZE))[:, None]
    return members / members.sum(axis=1, keepdims=True)


def _find_border_mask(
    frames: np.ndarray, black_level: float, level: float, noise: float, tolerance: float
) -> np.ndarray:
    """Return the uniform blocks at `level` that reach a frame's edge, and the adjacent pixels that match them."""
    means, deviations = _compute_block_statistics(frames, black_level)
    is_uniform = (np.abs(means - level) < tolerance) & (deviations < 1.8 * noise + tolerance / 2)
    is_uniform |= means <= 0
    components, sizes = label_connected_components(is_uniform, 0)
    touches_edge = np.zeros(len(sizes), bool)
    touches_edge[components[:, [0, -1]]] = touches_edge[components[:, :, [0, -1]]] = True
    is_border = touches_edge[components] & is_uniform
    proximity = is_border.view(np.uint8) + dilate_in_frames(is_border, 0)
    rows, columns = (np.arange(size) // _BLOCK_SIZE for size in frames.shape[1:])
    matches_level = np.abs(frames - np.float32(black_level + level)) < 3 * noise + tolerance / 2
    return proximity.take(rows, 1).take(columns, 2) + matches_level > 1

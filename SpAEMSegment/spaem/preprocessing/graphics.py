"""Removal of the graphics that are drawn over a still: banners, calipers, traces, text and guide lines.

A sweep's graphics are recognised by being the same in every frame (see `panes`). A still's are recognised by their
geometry: a banner is a uniform band with a straight edge, and a line is thin and has edges sharper than any echo's.
"""

import numpy as np

from spaem.core.image import Image, find_bounding_region
from spaem.core.morphology import dilate_in_frames
from spaem.preprocessing.border import remove_border
from spaem.preprocessing.intensity import compute_intensity_p90, sample_voxels

_MAX_LINE_WIDTH_MM = 2.0
_MAX_SCREEN_SIZE_MM = 200.0  # Bounds the pixel size of an image whose spacing is a default.
_MIN_EDGE_RATIO = 4.0
"""A line's edge is this many times the 90th percentile of the differences between adjacent echoes."""
_MIN_CONTRAST = 0.3  # Of the 90th intensity percentile.
_BLACK_THRESHOLD = 0.06  # The same.
_COVER_THICKNESS_RADII = 3
_BANNER_TOLERANCE = 0.02  # Of the brightest value: above the ripple that JPEG leaves.
_MIN_BANNER_ROWS = 6
_MIN_IMAGE_SIZE = 48


def clean_screen(image: Image, black_level: float) -> tuple[Image, float]:
    """Return an ultrasound `image` without its border and, if it is a still, its graphics; and its black level."""
    image, black_level = remove_border(image, black_level)
    if not image.is_2d or sorted(image.shape)[1] < _MIN_IMAGE_SIZE:
        return image, black_level
    slice_axis = image.shape.index(1)
    plane = np.subtract(image.array.squeeze(slice_axis), black_level, dtype=np.float32)
    if not plane.max() > 0:
        return image, black_level
    pixel_mm = np.minimum(np.delete(image.spacing, slice_axis), _MAX_SCREEN_SIZE_MM / max(plane.shape))
    window_radii = np.maximum(np.rint(_MAX_LINE_WIDTH_MM / 2 / pixel_mm), 1).astype(int)
    foreground = plane[find_bounding_region(plane[None] > 0)[1:]]
    has_banner = [_erase_banner(side) for side in (foreground, foreground[::-1], foreground.T, foreground.T[::-1])]
    if not (_inpaint_lines(foreground, window_radii) or any(has_banner)):
        return image, black_level
    return image.with_array(np.expand_dims(plane + np.float32(black_level), slice_axis)), black_level


def _erase_banner(plane: np.ndarray) -> bool:
    """Set a banner along the first rows of `plane` to zero, in place. Return whether there was one."""
    rows = plane[: len(plane) // 3]
    if len(rows) < 2 * _MIN_BANNER_ROWS:
        return False
    # JPEG leaves a faint fringe outside the banner.
    tolerance = _BANNER_TOLERANCE * plane.max()
    first_row = int(np.argmax(np.mean(rows > 2 * tolerance, axis=1) > 0.3))
    level = np.median(rows[min(first_row + 2, len(rows) - 1)])
    if level <= 2 * tolerance:
        return False
    matches = np.abs(rows[first_row:] - level) <= tolerance
    fractions = matches[:, matches[2:3].any(axis=0)].mean(axis=1) if matches[2:3].any() else np.zeros(1)
    uniform_rows = np.flatnonzero(fractions > 0.85)
    if not uniform_rows.size or not _MIN_BANNER_ROWS <= (stop := uniform_rows[-1] + 1) < len(fractions) - 3:
        return False
    # Text interrupts a banner. Uniform tissue, unlike a banner, does not end along one straight line.
    if fractions[:stop].mean() < 0.6 or fractions[stop + 1 : stop + 4].min() > 0.45:
        return False
    plane[: first_row + stop + 1] = 0
    return True


def _inpaint_lines(plane: np.ndarray, window_radii: np.ndarray) -> bool:
    """Replace thin, bright, sharp-edged structures of `plane` by nearby echoes, in place. Return whether it had any."""
    if min(plane.shape) <= 2 * window_radii.max() + 1:
        return False
    intensity_p90 = compute_intensity_p90(plane)
    min_contrast = _MIN_CONTRAST * intensity_p90
    is_edge = np.zeros(plane.shape, bool)
    for values, edges in ((plane, is_edge), (plane.T, is_edge.T)):
        differences = values[1:] - values[:-1]
        sample = np.abs(sample_voxels(differences[::3]))
        sample = sample[sample_voxels(values[1:][::3]) > 0]
        threshold = max(_MIN_EDGE_RATIO * np.quantile(sample, 0.9) if sample.size else 0, min_contrast)
        edges[1:] |= differences > threshold
        edges[:-1] |= differences < -threshold
    # The probe's cover is a thin, sharp line too. It lies beside the black that reaches the top or bottom edge.
    is_black = plane < _BLACK_THRESHOLD * intensity_p90
    is_outside = np.logical_and.accumulate(is_black) | np.logical_and.accumulate(is_black[::-1])[::-1]
    is_outside[[0, -1]] = True
    is_near_edge = _reduce_windows(np.maximum, is_outside, _COVER_THICKNESS_RADII * window_radii)
    is_edge &= ~is_near_edge
    if not is_edge.any():
        return False
    region = find_bounding_region(is_edge[None], [0, *3 * window_radii])[1:]
    block = plane[region]
    opening = _reduce_windows(np.maximum, _reduce_windows(np.minimum, block, window_radii), window_radii)
    is_thin = block - opening > min_contrast
    is_line = is_thin & _reduce_windows(np.maximum, is_edge[region] & is_thin, (window_radii + 1) // 2)
    if window_radii.min() > 1:  # Antialiasing and compression spread a line into the adjacent pixels.
        is_line = dilate_in_frames(is_line[None], 0)[0]
    rows, columns = np.nonzero(is_line)
    total, weight = 1e-3 * opening[rows, columns], np.full(len(rows), 1e-3, np.float32)
    for distance in sorted({2, *window_radii.tolist(), 2 * int(window_radii.max())}):
        for row_step, column_step in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            neighbours = (
                (rows + distance * row_step).clip(0, block.shape[0] - 1),
                (columns + distance * column_step).clip(0, block.shape[1] - 1),
            )
            weights = ~is_line[neighbours] / np.float32(distance**2)
            total += weights * block[neighbours]
            weight += weights
    block[rows, columns] = total / weight
    return bool(len(rows))


def _reduce_windows(operation: np.ufunc, plane: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the minimum or maximum over a window of 2 × `radii` + 1 pixels, by doubling the window's length."""
    result = np.pad(plane, radii[:, None], "edge")
    for size in (2 * radii + 1).tolist():
        length = 1
        while length < size:
            shift = min(length, size - length)
            result, length = operation(result[:-shift], result[shift:]), length + shift
        result = result.T
    return result

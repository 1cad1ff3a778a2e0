"""Removal of burned-in text, which may name the patient, from the frames that a report shows."""

from collections.abc import Iterable

import numpy as np

from spaem.core.image import Image

# As fractions of the frame's shorter side.
_MAX_BANNER_HEIGHT = 1 / 16  # Two lines of a scanner's text.
_TEXT_LINE_HEIGHT = 1 / 32
_MIN_TEXT_LINE_PIXELS = 9
_MIN_FIELD_AREA_RATIO = 0.25  # Of the largest echo field. A smaller one may be a logo or a photograph.
# As fractions of the intensity range.
_FLAT_TOLERANCE = 1 / 128  # What lossy compression leaves in a uniform background.
_MIN_STROKE_CONTRAST, _MAX_STROKE_VARIATION = 0.12, 0.1
_MIN_BRIGHT_TEXT_LEVEL, _MAX_DARK_TEXT_LEVEL = 0.6, 0.08
# A stroke's contrast must also be this multiple of the median difference between neighbouring echoes.
_MIN_STROKE_TO_SPECKLE_RATIO = 3
_MIN_WORD_CONTRAST_RATIO, _MAX_WORD_LENGTH_LINES = 1.5, 4  # For ridges next to a detected stroke.
_MIN_STROKE_LENGTH_PIXELS, _MIN_STROKE_COUNT = 3, 3


def get_frame_axis(image: Image) -> int:
    """Return the array axis along which the frames of `image` are stacked."""
    return image.shape.index(1) if image.is_2d else 0


def redact_burned_in_text(image: Image, frame_indices: Iterable[int] | None = None) -> Image:
    """Return a copy of `image` that is black outside its echo fields, and has any text inside them blanked out.

    Text inside the fields is replaced by the local mean, in the frames `frame_indices` or by default in all. It is
    found if it is bright, black, or the same in every frame of a sweep.
    """
    frames = np.moveaxis(image.array, get_frame_axis(image), 0)
    maximum, minimum = (np.nan_to_num(ufunc.reduce(frames).astype(np.float32)) for ufunc in (np.fmax, np.fmin))
    black, intensity_range = minimum.min(), float(maximum.max() - minimum.min())
    field_mask, static_mask = _find_echo_fields(maximum, minimum, _FLAT_TOLERANCE * intensity_range)
    redacted = np.where(field_mask, frames, frames.dtype.type(black))
    line_height = max(round(min(field_mask.shape) * _TEXT_LINE_HEIGHT), _MIN_TEXT_LINE_PIXELS)
    for index in range(len(frames)) if frame_indices is None else frame_indices:
        frame = (np.nan_to_num(frames[index].astype(np.float32)) - black) / (intensity_range or 1)
        text_mask = field_mask & _find_text(frame, field_mask, static_mask, line_height)
        if text_mask.any():
            local_mean = _compute_local_mean(frame, field_mask & ~text_mask, line_height)
            redacted[index][text_mask] = black + intensity_range * local_mean[text_mask]
    return image.with_array(np.moveaxis(redacted, 0, get_frame_axis(image)))


def _find_echo_fields(maximum: np.ndarray, minimum: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of the large echo fields, and the mask of the pixels that are static in a sweep.

    `maximum` and `minimum` are (rows, columns) projections over the frames. Echoes vary between frames or, in a still,
    between neighbouring pixels. A banner is thin, and its background is uniform.
    """
    from scipy import ndimage  # Slow to import, and only a report needs it.

    is_foreground = maximum > minimum.min() + tolerance
    is_varying = maximum - minimum > 2 * tolerance
    is_sweep = 5 * np.count_nonzero(is_varying) > np.count_nonzero(is_foreground)
    size = (int(min(maximum.shape) * _MAX_BANNER_HEIGHT) | 1) + 2
    # The window grows with the frame, because an enlarged or filtered still varies little between adjacent pixels.
    is_echo = is_varying if is_sweep else ndimage.morphological_gradient(maximum, max(size // 4, 3)) > tolerance / 2
    # With the constant border, a line of text at the frame's edge is eroded like any other.
    interior = ndimage.minimum_filter(ndimage.maximum_filter(is_echo, 3), size, mode="constant")
    components, _ = ndimage.label(interior)
    areas = np.bincount(components.ravel(), interior.ravel())
    large_interior = interior & (areas >= _MIN_FIELD_AREA_RATIO * areas.max())[components]
    field_mask = ndimage.maximum_filter(large_interior, size)
    for axis in (1, 0):  # Filling between the outermost pixels of each line restores anechoic regions.
        from_start = np.maximum.accumulate(field_mask, axis)
        field_mask = from_start & np.flip(np.maximum.accumulate(np.flip(field_mask, axis), axis), axis)
    return field_mask, ~is_varying & is_sweep


def _find_text(frame: np.ndarray, field_mask: np.ndarray, static_mask: np.ndarray, line_height: int) -> np.ndarray:
    """Return a mask of rectangles that cover the words in a 2D `frame` of values in [0, 1].

    Letters have thin, sharp, uniform strokes along both axes, whereas speckle is not uniform and a reflector has one
    direction. Each detection is extended sideways over thin ridges, which covers the curved letters of its word.
    """
    from scipy import ndimage

    may_be_bright_text = field_mask & (static_mask | (frame > _MIN_BRIGHT_TEXT_LEVEL))
    may_be_dark_text = field_mask & (static_mask | (frame < _MAX_DARK_TEXT_LEVEL))
    strokes, ridge_mask = [], np.zeros_like(field_mask)
    for axis in (0, 1):
        across = np.roll((max(line_height // 3, 4) | 1, 1), axis)
        along = np.roll((1, _MIN_STROKE_LENGTH_PIXELS), axis)
        differences = np.abs(frame - np.roll(frame, 1, axis))[field_mask & (frame > 0)]
        speckle_contrast = float(np.median(differences)) if differences.size else 0
        threshold = max(_MIN_STROKE_CONTRAST, _MIN_STROKE_TO_SPECKLE_RATIO * speckle_contrast)
        bright_contrast, dark_contrast = ndimage.white_tophat(frame, across), ndimage.black_tophat(frame, across)
        ridge_mask |= field_mask & (np.maximum(bright_contrast, dark_contrast) > _MIN_WORD_CONTRAST_RATIO * threshold)
        is_ridge = may_be_bright_text & (bright_contrast > threshold) | may_be_dark_text & (dark_contrast > threshold)
        # Rendered strokes have step edges, whereas the point spread function smooths every echo.
        is_ridge &= ndimage.morphological_gradient(frame, np.minimum(across, 3)) > threshold
        is_uniform = ndimage.morphological_gradient(frame, along) < _MAX_STROKE_VARIATION
        strokes.append(ndimage.minimum_filter(is_ridge, along) & is_uniform)
    window = 2 * line_height + 1
    counts = [ndimage.uniform_filter(mask.astype(np.float32), window, mode="constant") * window**2 for mask in strokes]
    is_text = (strokes[0] | strokes[1]) & (np.minimum(*counts) > _MIN_STROKE_COUNT - 0.5)
    if not is_text.any():
        return is_text
    word_mask = ndimage.maximum_filter(ridge_mask, line_height)
    text_mask = ndimage.maximum_filter(is_text, window)
    return ndimage.binary_dilation(text_mask, np.ones((1, 3)), _MAX_WORD_LENGTH_LINES * line_height, word_mask)


def _compute_local_mean(frame: np.ndarray, valid_mask: np.ndarray, line_height: int) -> np.ndarray:
    """Return the local mean of `frame` over `valid_mask` at every pixel, or 0 where no valid pixel is near."""
    from scipy import ndimage

    weights = valid_mask.astype(np.float32)
    sums, counts = (ndimage.gaussian_filter(array, line_height) for array in (frame * weights, weights))
    return sums / np.maximum(counts, 1e-6)

"""A scan's intensity scale, estimated so that a few extreme voxels cannot affect it."""

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image

_SAMPLE_SIZE = 200_000
_OUTLIER_FRACTION = 0.002  # The fraction of voxels, at each end of the scale, that may be marks, padding or ringing.
_HEADROOM = 0.15  # Of the range of the rest: values further out than this are extreme.
_MEDIAN_LEVEL = 0.38  # Of the 90th percentile: where the usual grey map puts the median echo.
_SATURATION_LEVEL = 0.985  # Of the brightest value: compression leaves ripples in what was clipped.
_MAX_GAMMA = 2.2
_MAX_LEVEL = 2.2


def sample_voxels(array: np.ndarray) -> np.ndarray:
    stride = slice(None, None, max(1, array.size // _SAMPLE_SIZE) | 1)
    return (
        array.ravel()[stride].copy()
        if array.flags.c_contiguous or array.size < 3 * _SAMPLE_SIZE
        else array.flat[stride]
    )


def compute_intensity_p90(array: np.ndarray) -> float:
    """Return the 90th percentile of the foreground, which neither a black border nor a few white marks affect."""
    values = sample_voxels(array)
    foreground = values[values > 0.2 * values.mean()]
    if not foreground.size:
        return float(array.max())
    # NumPy sorts with vector instructions, several times faster than it finds a quantile.
    foreground.sort()
    index, fraction = divmod(0.9 * (foreground.size - 1), 1)
    return float(np.interp(fraction, [0, 1], foreground[[int(index), min(int(index) + 1, foreground.size - 1)]]))


def compute_saturated_fraction(image: Image, black_level: float) -> float:
    values = sample_voxels(image.array).astype(np.float32) - np.float32(black_level)
    return float(np.mean(values[values > 0] >= _SATURATION_LEVEL * values.max()) if values.max() > 0 else 0)


def normalize_gamma(array: np.ndarray) -> np.ndarray:
    """Return `array`, whose 90th percentile is 1, through the power law that gives its median a fixed level."""
    values = sample_voxels(array)
    if not values.any():
        return array
    median, top = np.quantile(values[values > 0], [0.5, 0.985])
    # A small bright object does not affect the 90th percentile, and would exceed the scale.
    scale = max(float(top) / _MAX_LEVEL, 1.0)
    level = np.clip(float(median) / scale, 0.01, 0.99)
    return (array / np.float32(scale)) ** np.float32(
        np.clip(np.log(_MEDIAN_LEVEL) / np.log(level), 1 / _MAX_GAMMA, _MAX_GAMMA)
    )


def clip_outliers(image: Image) -> tuple[Image, float]:
    """Return `image` with outliers clipped and with padding and non-finite values set to black; and its black level."""
    if sum(size > 1 for size in image.shape) < 2:
        raise InputError(f"{image.name}: a single row of pixels is not an image")
    array = image.array.view(np.uint8) if image.array.dtype == bool else image.array
    finite = np.isfinite(array) if array.dtype.kind == "f" else None
    values = array if finite is None or finite.all() else array[finite]
    if values.size == 0 or (lowest := values.min()) == (highest := values.max()):
        raise InputError(f"{image.name}: the image is blank")
    if values is not array:
        array = np.where(finite, array, lowest)  # type: ignore[arg-type]
    sorted_values = np.sort(sample_voxels(values))
    low, high = sorted_values[
        [int(_OUTLIER_FRACTION * len(sorted_values)), int((1 - _OUTLIER_FRACTION) * len(sorted_values))]
    ]
    if low == high:  # A small object on a uniform background.
        return image.with_array(array), float(lowest)
    # A border may be padded with one value far below black. Masks and drawings have such gaps between all values.
    above = sorted_values[sorted_values > low]
    if float(above[0]) - float(low) > 0.05 * (float(high) - float(above[0])) and np.count_nonzero(np.diff(above)) > 16:
        low = values.min(where=values > low, initial=highest)
    headroom = _HEADROOM * (float(high) - float(low))
    # Magnitudes are never negative, so what little lies below zero is ringing from an interpolation.
    black_level = (
        max(low, array.dtype.type(0)) if float(low) > -headroom and sorted_values[len(sorted_values) // 5] >= 0 else low
    )
    top = high if float(highest) - float(high) > headroom / _HEADROOM else highest
    return image.with_array(array if (black_level, top) == (lowest, highest) else array.clip(black_level, top)), float(
        black_level
    )

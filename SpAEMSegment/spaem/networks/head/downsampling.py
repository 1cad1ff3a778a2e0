"""The head network's input: a scan in 2 mm voxels along its own axes, with zero for no signal."""

from dataclasses import dataclass

import numpy as np

from spaem.core.errors import InputError
from spaem.core.filters import gaussian_blur
from spaem.core.grid_resampler import GridResampler
from spaem.core.image import Image
from spaem.core.morphology import dilate_mask
from spaem.core.resample import resample
from spaem.core.sampling import compute_quantiles, subsample_voxels
from spaem.networks.head.architecture import VOXEL_MM
from spaem.networks.head.components import select_border_components

_MIN_AIR_FRACTION, _MAX_AIR_NOISE = 0.2, 0.03
"""A scan shows air if the first fraction of its voxels lie within the second fraction of its range from the minimum."""
_MAX_INTENSITY = 8
_MAX_AXIS_VOXELS = 320
"""A scan that is longer than this many 2 mm voxels is not a head, and gets larger voxels."""
_MIN_SAMPLE_COUNT = 100
_MIN_BACKGROUND_LEVEL, _MIN_BACKGROUND_NOISE = 0.25, 0.08
"""An MP2RAGE uniform image is a ratio of two signals, so air and bone are noise that spans its whole range."""
_SUPPRESSION_RANGE, _SUPPRESSED_GAIN = (0.45, 0.75), 0.03
"""As the local noise rises over this range, relative to the background's, the intensity is scaled down to this gain."""


@dataclass(frozen=True)
class IntensityNormalization:
    """Maps `floor` to 0 and `floor + 1 / scale` to 1. `padding_value`, which may be NaN, marks voxels with no data."""

    floor: float
    scale: float
    padding_value: float

    def apply(self, values: np.ndarray) -> np.ndarray:
        result = np.subtract(values, self.floor, dtype=np.result_type(values, np.float32))
        result *= self.scale
        np.clip(result, 0, _MAX_INTENSITY, out=result)
        if self.padding_value != self.floor or values.dtype.kind == "f":
            result[self.is_padding(values)] = 0
        return result

    def is_padding(self, values: np.ndarray) -> np.ndarray:
        return _is_padding(values, self.padding_value)


@dataclass(frozen=True, eq=False)
class DownsampledScan:
    """`padding_mask` is the padding connected to the border: around a stripped brain, a removed face or lost slices."""

    image: Image
    padding_mask: np.ndarray
    normalization: IntensityNormalization

    def find_padding(self, scan: Image) -> np.ndarray:
        """Return `padding_mask` on a region of the original grid. Enclosed fluid of the same value is not padding."""
        if not self.padding_mask.any():
            return np.zeros(scan.shape, bool)
        candidates = resample(self.image.with_array(dilate_mask(self.padding_mask, 2)), scan, nearest=True)
        return candidates & self.normalization.is_padding(scan.array)


def downsample_scan(scan: Image) -> DownsampledScan:
    """Return a canonical `scan` averaged into 2 mm voxels, with its 99.5th percentile at one and dark air."""
    normalization, grid = _estimate_normalization(scan), _make_grid(scan)
    resampler = GridResampler(scan, grid)
    array = resampler(scan.array, before=normalization.apply)
    if background_noise := _measure_bright_background_noise(scan.array, normalization):
        noise = resampler(scan.array, before=lambda slab: _compute_local_noise(normalization.apply(slab)))
        array *= np.interp(gaussian_blur(noise, 1) / background_noise, _SUPPRESSION_RANGE, (1, _SUPPRESSED_GAIN))
    is_padding = normalization.is_padding(resample(scan, grid, nearest=True, outside=0))
    return DownsampledScan(grid.with_array(array), select_border_components(is_padding), normalization)


def _estimate_normalization(scan: Image) -> IntensityNormalization:
    padding_value, samples = _find_padding_value(scan.array), subsample_voxels(scan.array)
    samples = samples[~_is_padding(samples, padding_value)]
    if samples.size <= _MIN_SAMPLE_COUNT:
        samples = scan.array[~_is_padding(scan.array, padding_value)]
    if not samples.size:
        raise InputError(f"{scan.name}: the image is constant, or has no voxel that is a number")
    low, air, high = compute_quantiles(samples, (0.005, _MIN_AIR_FRACTION, 0.995))
    # Without air, the padding gives the level of no signal, unless it is a negative code such as -1024.
    floor = low if air - low < _MAX_AIR_NOISE * (high - low) else min(low, max(np.nan_to_num(padding_value), 0))
    return IntensityNormalization(floor, 1 / (high - floor or 1), padding_value)


def _measure_bright_background_noise(array: np.ndarray, normalization: IntensityNormalization) -> float:
    """Return the local noise of a background that is bright noise, or zero for any other background."""
    if min(array.shape[1:]) < 2:
        return 0.0
    # The upper corners of an axial stack are air, whatever the field of view.
    size = max(min(array.shape[1:]) // 10, 2)
    ends = (slice(size), slice(-size, None))
    corners = np.array([array[len(array) // 2 :: 4, rows, columns] for rows in ends for columns in ends])
    is_data, values = ~normalization.is_padding(corners), normalization.apply(corners)
    if is_data.mean() < 0.25 or values[is_data].mean() < _MIN_BACKGROUND_LEVEL:
        return 0.0
    noise = float(_compute_local_noise(values)[is_data].mean())
    return noise if noise > _MIN_BACKGROUND_NOISE else 0.0


def _compute_local_noise(values: np.ndarray) -> np.ndarray:
    """Return the absolute mixed difference over the last two axes, which is small at the edges of smooth anatomy."""
    differences = np.abs(np.diff(np.diff(values, axis=-1), axis=-2)) / 2
    return np.pad(differences, [*[(0, 0)] * (values.ndim - 2), (0, 1), (0, 1)], mode="edge")


def _make_grid(scan: Image) -> Image:
    """Return a grid that starts at the scan's first corner, so that 1 mm voxels are averaged in whole pairs."""
    extent_mm = scan.spacing * scan.shape
    voxel_mm = max(VOXEL_MM, extent_mm.max() / _MAX_AXIS_VOXELS)
    shape = np.where(np.equal(scan.shape, 1), 1, np.maximum(np.floor(extent_mm / voxel_mm + 0.49), 1)).astype(int)
    factors = np.where(shape == 1, scan.shape, voxel_mm / scan.spacing)
    affine = scan.affine * [*factors, 1]
    affine[:3, 3] = scan.to_ras((factors - 1) / 2)
    return Image(np.broadcast_to(False, shape), affine, scan.name)


def _find_padding_value(array: np.ndarray) -> float:
    """Return the value, possibly NaN, of the majority of the border voxels, or zero if there is no majority."""
    axes = [axis for axis in range(3) if array.shape[axis] > 1] or [0]
    border = np.concatenate([np.moveaxis(array, axis, 0)[[0, -1]].ravel() for axis in axes])
    border = border[:: max(len(border) // 20_000, 1)]
    if 2 * np.count_nonzero(np.isnan(border)) > len(border):
        return np.nan
    median = compute_quantiles(border, (0.5,))[0]
    return median if 2 * np.count_nonzero(border == median) > len(border) else 0.0


def _is_padding(values: np.ndarray, padding_value: float) -> np.ndarray:
    return (values == padding_value) | ~np.isfinite(values) if values.dtype.kind == "f" else values == padding_value

"""The voxels that are classified: the mask's bounding box, the normalised channels in it, and subsamples of them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image, Region, find_bounding_region, intersect_regions
from spaem.core.sampling import compute_quantiles, make_strided_region, split_into_slabs, subsample_voxels
from spaem.tissue.markov import CancellationCheck
from spaem.tissue.spline import Positions

_MIN_BRAIN_MM3 = 300_000
_MIN_BRAIN_MM2 = 6000


def is_brain_sized(mask: Image) -> bool:
    """Return whether `mask` is large enough that a brain's layout can be expected in it."""
    volume_mm3 = np.count_nonzero(mask.array) * mask.voxel_mm3
    return bool(volume_mm3 >= (_MIN_BRAIN_MM2 * mask.spacing[mask.shape.index(1)] if mask.is_2d else _MIN_BRAIN_MM3))


def find_covering_region(image: Image, grid: Image) -> Region:
    """Return the region of `image` whose voxels cover `grid`. It has at least one voxel."""
    corners = np.rint(image.to_index(grid.corners) + 1e-3).astype(int)
    starts = np.clip(corners.min(axis=0), 0, np.subtract(image.shape, 1))
    return tuple(map(slice, starts, np.maximum(corners.max(axis=0), starts) + 1))


@dataclass(frozen=True, eq=False)
class Channel:
    """`values` is (intensity − `zero`) / `scale` on the masked region, and 0 outside `valid`.

    `valid` is the part of the mask that the channel covers. `index` is its position among the inputs.
    """

    index: int
    name: str
    values: np.ndarray
    valid: np.ndarray
    zero: float
    scale: float

    @property
    def label(self) -> str:
        """How a flag refers to it. `name` is a path, which could identify a patient."""
        return f"Channel {self.index + 1}"


class MaskedRegion:
    """The bounding box of a Boolean mask, with a border of one voxel along each axis that is longer than one."""

    def __init__(self, mask: Image) -> None:
        self._source_region, self._source_shape = find_bounding_region(mask.array), mask.shape
        sizes = np.array([axis.stop - axis.start for axis in self._source_region])
        border = (sizes > 1).astype(int)
        self._interior = tuple(map(slice, border.tolist(), (border + sizes).tolist()))
        self._origin = np.array([axis.start for axis in self._source_region]) - border
        self.shape: tuple[int, ...] = tuple((sizes + 2 * border).tolist())
        self.mask = self.crop(mask.array)
        self.voxel_count = int(np.count_nonzero(self.mask))
        affine = mask.affine.copy()
        affine[:3, 3] = mask.to_ras(self._origin)
        self.grid = replace(mask, array=self.mask, affine=affine)

    def crop(self, array: np.ndarray) -> np.ndarray:
        """Return a copy of this region of an array on the source grid, with a border of zeros."""
        result = np.zeros(self.shape, array.dtype)
        result[self._interior] = array[self._source_region]
        return result

    def uncrop(self, array: np.ndarray) -> np.ndarray:
        """Return an array of this region, which may be flattened, on the source grid, with zeros around it."""
        result = np.zeros(self._source_shape, array.dtype)
        result[self._source_region] = array.reshape(self.shape)[self._interior]
        return result

    def intersect_window(self, window: Region) -> tuple[Region, Region]:
        """Return the intersection with a `window` of the source grid, as slices of this region and of the window."""
        in_interior, in_window = intersect_regions(self._source_region, window, self._source_shape)
        pairs = zip(in_interior, self._interior, strict=True)
        return tuple(
            slice(axis.start + interior.start, axis.stop + interior.start) for axis, interior in pairs
        ), in_window

    def to_source_indices(self, flat_indices: np.ndarray) -> np.ndarray:
        """Convert flat indices of this region to flat indices of the source grid."""
        pairs = zip(np.unravel_index(flat_indices, self.shape), self._origin, strict=True)
        return np.ravel_multi_index(tuple(indices + origin for indices, origin in pairs), self._source_shape)

    def get_source_positions(self) -> Positions:
        """Return the coordinates of the source grid's voxels in this region."""
        return [np.arange(size) - origin for size, origin in zip(self._source_shape, self._origin, strict=True)]

    def choose_strides(self, sample_count: int) -> np.ndarray:
        """Return (3,) strides, as equal in millimetres as possible, that leave at least `sample_count` mask voxels."""
        strides, spacing = np.ones(3, int), self.grid.spacing.round(3)
        while (can_grow := np.array(self.shape) >= 8 * strides).any():
            larger = strides + (np.arange(3) == np.argmin(np.where(can_grow, (strides + 0.5) * spacing, np.inf)))
            if self.voxel_count < sample_count * larger.prod():
                break
            strides = larger
        return strides

    def normalize_channel(
        self, array: np.ndarray, index: int, name: str, check_cancelled: CancellationCheck
    ) -> Channel:
        """Scale the 99.5th percentile to one. `array` is on the source grid, and NaN where it has no value."""
        raw, valid = self.crop(array), self.mask
        if array.dtype.kind == "f":
            is_finite = valid & np.isfinite(raw)
            valid = valid if np.count_nonzero(is_finite) == self.voxel_count else is_finite
        slices = make_strided_region(self.choose_strides(20_000))
        samples = raw[slices][valid[slices]]
        if not samples.size or samples.min() == samples.max():
            samples = raw[valid]
        low, high = compute_quantiles(samples, (0.005, 0.995))
        if low == high:
            low, high = compute_quantiles(samples, (0, 1))
        if low == high:
            raise InputError(f"{name}: the image is constant inside the mask")
        zero, values = self._estimate_zero_level(array, low), np.zeros(self.shape, np.float32)
        # Without clipping, a few very bright voxels such as fat or vessels would form a class.
        minimum, maximum = (
            (limit - zero) / (high - zero) for limit in (low - (high - low) / 2, high + (high - low) / 2)
        )
        for slab in split_into_slabs(self.shape):
            check_cancelled()
            scaled = (raw[slab] - zero) * (1 / (high - zero))
            np.copyto(values[slab], scaled.clip(minimum, maximum), where=valid[slab])
        return Channel(index, name, values, valid, zero, high - zero)

    def _estimate_zero_level(self, array: np.ndarray, darkest_tissue: float) -> float:
        """Return the intensity of no signal, which a gain leaves unchanged: that of air, if the image has any."""
        samples = subsample_voxels(array)
        samples = np.concatenate([samples[np.isfinite(samples)], [darkest_tissue]])
        floor = min(compute_quantiles(samples, (0.002,))[0], darkest_tissue)
        return floor if floor < 0 or 2 * self.voxel_count < array.size else 0.0


class Samples:
    """At least `count` voxels of the mask on a strided grid, which suffice to estimate anything smooth.

    With `smooth`, each value is the mean of up to 2×2×2 voxels, which lowers its noise.
    """

    def __init__(self, region: MaskedRegion, channels: Sequence[Channel], count: int, *, smooth: bool) -> None:
        strides = region.choose_strides(count)
        self.slices = make_strided_region(strides)
        self.positions = [np.arange(size)[axis] for size, axis in zip(region.shape, self.slices, strict=True)]
        self.mask = region.mask[self.slices].copy()
        self.valid = [channel.valid[self.slices].copy() for channel in channels]
        shifts = list(itertools.product(*[range(1 + (smooth and stride > 2)) for stride in strides.tolist()]))
        self.values = [
            valid * self._sum_shifted(channel.values, shifts) / np.maximum(self._sum_shifted(channel.valid, shifts), 1)
            for channel, valid in zip(channels, self.valid, strict=True)
        ]

    def _sum_shifted(self, array: np.ndarray, shifts: list[tuple[int, ...]]) -> np.ndarray:
        total = np.zeros(self.mask.shape, np.float32)
        for shift in shifts:
            slices = (slice(axis.start - step, None, axis.step) for axis, step in zip(self.slices, shift, strict=True))
            total += array[tuple(slices)][tuple(map(slice, total.shape))]
        return total

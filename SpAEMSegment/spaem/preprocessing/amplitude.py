"""A scan's amplitudes on its own voxels, computed a few frames at a time, since a sweep of floats is large."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.execution import parallel_map, split_range
from spaem.core.filters import apply_separable_filter, build_averaging_matrix, gaussian_blur, make_coarse_grid
from spaem.core.image import Image, Region
from spaem.core.resample import resample

_SLAB_VOXELS = 500_000  # Few enough for the processor's cache, and enough to amortise the calls.
_STEPS_PER_SIGMA = 8  # A blur loses nothing on a grid this much finer than its width.


@dataclass(frozen=True, eq=False)
class AmplitudeImage:
    """The amplitude is (`image` − `black_level`) / `intensity_p90` in the `fan`, times any coarse `gain`."""

    image: Image
    fan: np.ndarray
    black_level: float = 0
    intensity_p90: float = 1
    gain: Image | None = None

    def compute_amplitudes(self) -> Image:
        array = np.subtract(self.image.array, self.black_level, dtype=np.float32, order="C")
        array *= self.fan
        array /= self.intensity_p90
        if self.gain:
            array *= resample(self.gain, self.image)
        return self.image.with_array(array)

    def crop(self, region: Region) -> Self:
        return replace(self, image=self.image.cropped(region), fan=self.fan[region])

    def transpose(self, order: list[int]) -> Self:
        image = replace(self.image, array=self.image.array.transpose(order), affine=self.image.affine[:, [*order, 3]])
        return replace(self, image=image, fan=self.fan.transpose(order))

    def split_into_slabs(self) -> list[Region]:
        return [np.s_[part, :, :] for part in split_range(len(self.fan), max(1, _SLAB_VOXELS // self.fan[0].size))]

    def compute_attenuation_gain(self, sigma_mm: float) -> Image:
        """Return the reciprocal of a Gaussian blur of `sigma_mm`, taken inside the fan (section 4.1)."""
        grid = make_coarse_grid(self.image, sigma_mm / _STEPS_PER_SIGMA)
        slice_matrix, *frame_matrices = (
            build_averaging_matrix(*sizes) for sizes in zip(grid.shape, self.image.shape, strict=True)
        )

        def pool_slab(region: Region) -> np.ndarray:
            part = self.crop(region)
            return np.array(
                [
                    apply_separable_filter(array, [None, *frame_matrices])
                    for array in (part.compute_amplitudes().array, part.fan)
                ]
            )

        frames = np.concatenate(parallel_map(pool_slab, self.split_into_slabs()), axis=1)
        total, fan_weight = gaussian_blur(
            apply_separable_filter(frames, [slice_matrix, None, None]), sigma_mm / grid.spacing
        )
        return grid.with_array(fan_weight / np.maximum(total, 1e-6 * total.max()))

"""Ultrasound phantoms whose gland and surroundings come from a labelled T2 MRI scan."""

from dataclasses import dataclass
from typing import Self, override

import numpy as np
from scipy import ndimage

from spaem.core.image import Image, find_bounding_region
from spaem.phantoms.ultrasound.gland import BodyCoordinates, Gland, Probe
from spaem.phantoms.ultrasound.sampling import Grid, ParameterSampler, smooth_step
from spaem.phantoms.ultrasound.tissue import Tissue

_SLICE_PADDING = ((8, 8), (0, 0), (0, 0))
_URINE_OPENING_MM = 6.0


@dataclass(frozen=True, eq=False)
class MriAnatomy:
    """Float32 maps on one canonical grid. `centre` and `half_widths` are the gland's (3,) bounds, in voxels."""

    signed_distance: np.ndarray
    log_intensity: np.ndarray
    urine: np.ndarray
    is_acquired: np.ndarray
    centre: np.ndarray
    half_widths: np.ndarray
    spacing: np.ndarray

    @classmethod
    def from_scan(cls, image: Image, labels: Image) -> Self:
        """`image` is a canonical axial T2 scan with values from 0 to 255, and `labels` is non-zero in the gland."""
        spacing, mask = image.spacing, np.pad(labels.array > 0, _SLICE_PADDING)
        distance = ndimage.distance_transform_edt(~mask, spacing) - ndimage.distance_transform_edt(mask, spacing)
        distance = ndimage.gaussian_filter(distance.astype(np.float32), (0.5, *1.3 / spacing[1:]))
        bounds = np.array([(part.start, part.stop) for part in find_bounding_region(mask)])
        centre = bounds.mean(axis=1) - 0.5
        intensity = np.pad(image.array, _SLICE_PADDING, "reflect").astype(np.float32)
        is_acquired = ndimage.gaussian_filter(np.pad(np.ones(image.shape, np.float32), _SLICE_PADDING), (1, 0, 0))

        # Urine is the large bright region that lies superior and anterior to the gland's centre.
        k, j = np.arange(mask.shape[0])[:, None, None], np.arange(mask.shape[1])[:, None]
        candidates = (k > centre[0]) & (j < centre[1] + 5 / spacing[1]) & (distance > 2)
        urine = candidates & (intensity > max(0.72 * np.percentile(intensity[candidates], 99.5), 100))
        width = round(_URINE_OPENING_MM / spacing[1])
        urine = ndimage.binary_dilation(ndimage.binary_opening(urine, np.ones((1, width, width))), np.ones((1, 3, 3)))
        urine = ndimage.gaussian_filter(urine.astype(np.float32), (0.3, 1, 1))
        log_intensity = np.log(intensity + 6)
        log_intensity -= np.median(log_intensity[mask])
        return cls(distance, log_intensity, urine, is_acquired, centre, np.diff(bounds)[:, 0] / 2, spacing)


class MriGland(Gland):
    """The MRI gland's shape, at a procedural gland's volume, posed and deformed by the probe in the same way."""

    def __init__(self, draw: ParameterSampler, probe: Probe, anatomy: MriAnatomy) -> None:
        self.anatomy, self._mirror = anatomy, draw.random.choice([-1, 1])
        super().__init__(draw, probe)

    @override
    def _adjust_half_axes(self, half_axes: np.ndarray) -> np.ndarray:
        mri_half_axes = self.anatomy.half_widths * self.anatomy.spacing
        self._scale = float((half_axes.prod() / mri_half_axes.prod()) ** (1 / 3))
        return 1.06 * np.sqrt(mri_half_axes * self._scale * half_axes)

    @override
    def _compute_signed_distance(self, grid: Grid, body: BodyCoordinates) -> np.ndarray:
        return self.sample_map(self.anatomy.signed_distance, body) * self._scale

    def sample_map(self, array: np.ndarray, body: BodyCoordinates, order: int = 1) -> np.ndarray:
        """Return one of the anatomy's maps, interpolated at the `body` coordinates."""
        coordinates = np.array([body.superior, -body.anterior, self._mirror * body.left], np.float32)
        indices = coordinates.T * self.anatomy.half_widths + self.anatomy.centre
        return ndimage.map_coordinates(array, indices.T, order=order, mode="nearest")


class MriTissue(Tissue):
    """Procedural tissue blended with the T2 intensities.

    Fat and the peripheral zone are bright in both modalities and muscle is dark in both. Urine is the exception.
    """

    def __init__(self, draw: ParameterSampler, gland: Gland, grid: Grid, body: BodyCoordinates) -> None:
        super().__init__(draw, gland, grid, body)
        assert isinstance(gland, MriGland)
        log_intensity = gland.sample_map(gland.anatomy.log_intensity, body)
        urine = gland.sample_map(gland.anatomy.urine, body)
        is_acquired = gland.sample_map(gland.anatomy.is_acquired, body, order=0)
        edges = np.tanh(2.5 * np.abs(np.gradient(log_intensity, grid.spacing[1], axis=1)))
        echo = draw(2.5, 7) * log_intensity + draw(0, 9) * (edges - 0.2)
        echo += draw(-2, 4) * smooth_step(self._apparent_distance)
        weight = draw(0.2, 0.8) * is_acquired * smooth_step(self._depth / 3 - 1.5) * (1 - self.urine)
        self.blend_echo(weight, 1.3 * echo)
        urine *= is_acquired * smooth_step(self._depth - 8) * smooth_step(body.signed_distance - 1.5)
        self.blend_echo(urine, draw(-26, -10))

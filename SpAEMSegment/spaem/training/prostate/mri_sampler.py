"""Training batches of T2 MRI, varied to resemble other scanners, coils, fields of view and treatments.

The axes z, y and x point superior, posterior and left. Coordinates are millimetres from the gland's centre.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spaem.core.filters import gaussian_blur
from spaem.core.image import find_bounding_region
from spaem.networks.model_file import NetworkSpecification
from spaem.networks.prostate_mri import GAIN_SIGMA_MM, normalize_intensity
from spaem.training.prostate.cases import LabelledScan, VolumeSet, select_rows
from spaem.training.sampler import Sampler, smooth_step, to_tensor

_BRIGHT_LEVEL = 160
"""The stored value of each scan's 99.9th percentile."""
_GLANDLESS_PROBABILITY = 0.07
_COLLAPSED_RECTUM_RADIUS_MM = 5
_LATERAL_BAND_MM = (42, 70)
"""The distances from the midline between which a training scan shows no gland."""


class MriSampler(Sampler):
    """Draws crops of `shape` voxels for the network `specification`, at most `max_offset_mm` from the gland."""

    def __init__(
        self,
        scans: Sequence[LabelledScan],
        specification: NetworkSpecification,
        shape: tuple[int, int, int],
        batch_size: int,
        max_offset_mm: float,
    ) -> None:
        super().__init__(shape, specification.voxel_mm, batch_size)
        self._class_count, self._max_offset_mm = specification.class_count, max_offset_mm
        volumes, spacings, bounds = [], [], []
        for scan in scans:
            image, labels = scan.image.to_canonical(), scan.image.with_array(scan.labels).to_canonical().array
            intensity = image.array * (_BRIGHT_LEVEL / np.percentile(image.array, 99.9))
            channels = np.array([intensity, np.full(labels.shape, 255), 255 * (labels == 1), 255 * (labels == 2)])
            # This makes linear interpolation at the network's voxel size approximate a block mean.
            antialias = np.sqrt(np.maximum((self.voxel_mm / image.spacing) ** 2 - 1, 0) / 12) * (0, 1, 1)
            volumes.append(gaussian_blur(channels, antialias).round().clip(0, 255).astype(np.uint8))
            spacings.append(image.spacing)
            bounds.append([(part.start, part.stop - 1) for part in find_bounding_region(labels)])
        self._cases = VolumeSet(volumes, spacings)
        self._centre_indices = to_tensor(np.mean(bounds, axis=2))
        self._half_widths_mm = to_tensor((np.ptp(bounds, axis=2) + 1) * np.array(spacings) / 2)

    def generate_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the network input, the true fractions and the loss weights, each (batch, channels, k, j, i)."""
        case_indices = self._cases.draw_case_indices(self.batch_size)
        keeps_slices = self.draw_bernoulli(0.4)
        log_size = self.draw_normal(0.13) + 0.03
        scales = [torch.exp(log_size + self.draw_normal(0.07)) for _ in range(3)]
        slice_mm = select_rows(self._cases.spacings_mm, case_indices)[0]
        scales[0] = torch.lerp(scales[0], slice_mm / self.voxel_mm[0], keeps_slices)
        halves = [
            half / scale for half, scale in zip(select_rows(self._half_widths_mm, case_indices), scales, strict=True)
        ]
        z, y, x = (
            line + self.draw_uniform(-1, 1) * limit
            for line, limit in zip(self.coordinates, (9, self._max_offset_mm, self._max_offset_mm), strict=True)
        )
        rectum = _DistendedRectum(self, (z, y, x), halves[1])
        positions = [
            value * scale
            for value, scale in zip(self._warp(rectum.source_positions, keeps_slices), scales, strict=True)
        ]
        image, is_scanned, zones = self._sample_anatomy(case_indices, positions, keeps_slices)
        image = self._vary_tissue_contrast(image, zones, (z, y, x), halves)
        image, is_scanned, zones = self._add_surroundings(image, is_scanned, zones)
        image = self._simulate_acquisition(rectum.fill_lumen(image), rectum.compute_log_gain())
        zones = zones * (1 - rectum.lumen)[:, None]
        for position, half in ((-y, halves[1]), (x, halves[2]), (-x, halves[2])):
            is_scanned = is_scanned * (position < half + self.draw_uniform(8, 200))
        is_scanned = is_scanned * (z.abs() < halves[0] + self.draw_uniform(-4, 90))
        network_input = normalize_intensity(image, is_scanned, lambda field: self.blur_field(field, GAIN_SIGMA_MM))
        fractions = zones if self._class_count == 2 else zones.sum(1, keepdim=True)
        return network_input[:, None], fractions, is_scanned[:, None]

    def _warp(self, positions: Sequence[Tensor], keeps_slices: Tensor) -> list[Tensor]:
        """Apply a random rotation, shear, mirror and elastic warp. With `keeps_slices`, z is left unchanged."""
        z, y, x = positions
        is_free = 1 - keeps_slices
        pitch, roll, amplitude_mm = self.draw_normal(0.2) * is_free, self.draw_normal(0.08), self.draw_uniform(0, 2.5)
        z, y = z * pitch.cos() - y * pitch.sin(), z * pitch.sin() + y * pitch.cos() + self.draw_normal(0.06) * z
        y, x = y * roll.cos() - x * roll.sin(), y * roll.sin() + x * roll.cos() + self.draw_normal(0.04) * z
        z = z + is_free * (self.draw_normal(0.04) * x + amplitude_mm * self.draw_field(22))
        y, x = (value + amplitude_mm * self.draw_field(22) for value in (y, x))
        return [z * self.draw_sign(0.03), y, x * self.draw_sign()]

    def _sample_anatomy(
        self, case_indices: Tensor, positions_mm: Sequence[Tensor], keeps_slices: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the intensity, the mask of scanned voxels and the (batch, 2, k, j, i) zone fractions."""
        spacings, centres = (
            select_rows(table, case_indices) for table in (self._cases.spacings_mm, self._centre_indices)
        )
        indices = [
            position / step + centre for position, step, centre in zip(positions_mm, spacings, centres, strict=True)
        ]
        indices[0] = torch.lerp(indices[0], indices[0].round(), keeps_slices)
        channels = self._cases.sample_voxels(case_indices, indices)
        coverage = channels[:, 1].clamp(min=12)
        image = channels[:, 0] * (255 / _BRIGHT_LEVEL) / coverage
        return image, (coverage > 127).float(), channels[:, 2:] / coverage[:, None]

    def _vary_tissue_contrast(
        self, image: Tensor, zones: Tensor, positions: Sequence[Tensor], halves: Sequence[Tensor]
    ) -> Tensor:
        """Simulate radiotherapy or haemorrhage, fat suppression, implanted seeds and a resection cavity."""
        gland = zones.sum(1).clamp(max=1)
        smooth_gland, smooth_periphery = self.blur_field(gland, 1.0), self.blur_field(zones[:, 0], 1.0)
        contrast = (self.draw_normal(0.25) - 0.1) * smooth_periphery + self.draw_normal(0.13) * smooth_gland
        image = image * torch.exp(self.draw_bernoulli(0.4) * contrast)
        fat = smooth_step((self.blur_field(image, 1.0) - 0.42) * 8) * (1 - smooth_gland)
        is_fluid = smooth_step(3 * self.draw_field(30) - 2)
        image = image * (1 - self.draw_bernoulli(0.15) * self.draw_uniform(0.2, 0.8) * fat * (1 - is_fluid))
        seeds = smooth_step(4 * (self.draw_field(3.0) - self.draw_uniform(1.4, 2.4)))
        image = image * (1 - self.draw_bernoulli(0.08) * 0.85 * seeds * gland)
        z, y, x = positions
        cavity_radius_mm = (self.draw_uniform(2, 7) + self.draw_uniform(0.1, 0.4) * z) * (1 + 0.2 * self.draw_field(10))
        cavity = smooth_step(cavity_radius_mm - torch.hypot(y + self.draw_uniform(0, 0.5) * halves[1], x))
        return torch.lerp(
            image, self.draw_uniform(0.6, 1.1), self.draw_bernoulli(0.06) * cavity * zones[:, 1].clamp(max=1)
        )

    def _add_surroundings(self, image: Tensor, is_scanned: Tensor, zones: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Continue some crops past their scan with glandless tissue, and replace others by it altogether."""
        tissue = self._draw_glandless_tissue()
        is_replaced = self.draw_bernoulli(_GLANDLESS_PROBABILITY)
        # Tissue does not continue directly past a gland that the end slice cuts.
        is_clear = self.blur_field(zones.sum(1), 3.0) < 0.03
        uses_tissue = torch.maximum(is_replaced, self.draw_bernoulli(0.3) * (1 - is_scanned) * is_clear)
        clutter = self.draw_bernoulli(0.15) * self.draw_uniform(0, 0.2)
        image = torch.lerp(image, tissue, torch.maximum(uses_tissue, clutter))
        return image, torch.maximum(is_scanned, uses_tissue), zones * (1 - uses_tissue)[:, None]

    def _draw_glandless_tissue(self) -> Tensor:
        """Return another patient's lateral muscle, fat and bone, tiled by reflection, with organ-like inclusions."""
        case_indices = self._cases.draw_case_indices(self.batch_size)
        z, y, x = self.coordinates
        angle, scale = self.draw_uniform(0, 2 * np.pi), torch.exp(self.draw_normal(0.3) - 0.2)
        y, x = y * angle.cos() - x * angle.sin(), y * angle.sin() + x * angle.cos()
        y, x = (scale * (value + 5 * self.draw_field(30)) + self.draw_uniform(0, 300) for value in (y, x))
        _, row_mm, column_mm = select_rows(self._cases.spacings_mm, case_indices)
        row_count, column_count = self._cases.frame_shape
        inner_mm, outer_mm = _LATERAL_BAND_MM
        lateral_mm = self.draw_sign() * (inner_mm + _reflect(x, outer_mm - inner_mm))
        last_slice = self._cases.slice_counts[case_indices].view(-1, 1, 1, 1) - 1
        slices = _reflect(z / self.voxel_mm[0] + self.draw_uniform(0, 40), last_slice)
        indices = slices, _reflect(y / row_mm, row_count - 1), lateral_mm / column_mm + (column_count - 1) / 2
        tissue = self._cases.sample_voxels(case_indices, indices, 1)[:, 0] / _BRIGHT_LEVEL
        depth = 12 * (self.draw_field(35) - self.draw_uniform(0.6, 3))
        content = self.draw_uniform(0, 1) * torch.exp(self.draw_uniform(0, 0.4) * self.draw_field(5))
        return torch.lerp(
            torch.lerp(tissue, self.draw_uniform(0.1, 0.25), smooth_step(depth)), content, smooth_step(depth - 3)
        )

    def _simulate_acquisition(self, image: Tensor, coil_log_gain: Tensor) -> Tensor:
        """Apply another sequence's contrast, a bias field, resolution and Rician noise."""
        image = image.clamp(min=0) ** torch.exp(self.draw_normal(0.22))
        bias = self.draw_uniform(0, 0.3) * self.draw_field(60) + self.draw_uniform(0, 0.1) * self.draw_field(12)
        slice_gain = self.draw_bernoulli(0.2) * 0.06 * torch.randn_like(image[:, :, :1, :1])
        image = image * torch.exp(bias + slice_gain + coil_log_gain)
        image = image + self.draw_uniform(-0.8, 1) * (self.blur_field(image, 0.8) - image)
        image = image + self.draw_bernoulli(0.15) * self.draw_uniform(0, 1) * (self.blur_field(image, 1.5) - image)
        noise = 0.07 * self.draw_uniform(0, 1) ** 4 / self.voxel_mm[1]
        return torch.hypot(image + noise * torch.randn_like(image), noise * torch.randn_like(image))


class _DistendedRectum:
    """In a random part of the batch, a rectum distended by gas or by an endorectal coil filled with air or fluid."""

    def __init__(self, sampler: Sampler, positions: Sequence[Tensor], gland_half_height_mm: Tensor) -> None:
        z, y, x = positions
        self._sampler, self._z = sampler, z
        choice = sampler.draw_uniform(0, 1)
        self._has_coil, is_distended = (choice < 0.27).float(), (choice < 0.37).float()
        taper = 1 - ((z + sampler.draw_normal(12)) / sampler.draw_uniform(35, 120)) ** 2
        self._radius_mm = sampler.draw_uniform(12, 27) * taper.clamp(min=0.1).sqrt()
        centre_y = gland_half_height_mm + sampler.draw_uniform(2, 9) + (0.12 + sampler.draw_normal(0.12)) * z
        centre_x = sampler.draw_normal(2.5)
        # The gland stays near the centre of the crop, although the rectum pushes it forward.
        self._y, self._x = y - centre_y - is_distended * sampler.draw_uniform(3, 10), x - centre_x
        distance_mm = torch.hypot(self._y, self._x).clamp(min=0.1)
        roughness = (0.03 + 0.1 * (1 - self._has_coil)) * sampler.draw_uniform(0, 1) * sampler.draw_field(15)
        radius_mm = self._radius_mm * torch.exp(roughness)
        self._depth_mm = radius_mm - distance_mm
        self.lumen = is_distended * smooth_step(1.5 * self._depth_mm)
        # The displacement preserves area in each slice, so the gland flattens and wraps around the rectum.
        source_distance_mm = ((distance_mm**2 - radius_mm**2).clamp(min=0) + _COLLAPSED_RECTUM_RADIUS_MM**2).sqrt()
        factor = torch.lerp(torch.ones_like(distance_mm), source_distance_mm / distance_mm, is_distended)
        self.source_positions = z, centre_y + factor * self._y, centre_x + factor * self._x

    def fill_lumen(self, image: Tensor) -> Tensor:
        """Return `image` with gas in the lumen, or a balloon of fluid with a dark wall and shaft."""
        sampler = self._sampler
        shaft_distance_mm = torch.hypot(self._y + sampler.draw_normal(4) + sampler.draw_normal(0.1) * self._z, self._x)
        shaft = smooth_step(2 * (sampler.draw_uniform(1.5, 6) - shaft_distance_mm)) * self._has_coil
        wall = torch.exp(-(((self._depth_mm - sampler.draw_uniform(0, 4)) / sampler.draw_uniform(0.6, 1.8)) ** 2))
        is_below_gas = smooth_step(self._y + self._radius_mm * sampler.draw_uniform(0.2, 3))
        texture = torch.exp(sampler.draw_uniform(0, 0.3) * (1.3 - self._has_coil) * sampler.draw_field(5))
        fluid = sampler.draw_bernoulli(0.6) * sampler.draw_uniform(0.05, 1.2) * texture * is_below_gas
        return torch.lerp(image, 0.02 + fluid * (1 - shaft) * (1 - 0.9 * wall), self.lumen)

    def compute_log_gain(self) -> Tensor:
        """Return the logarithm of the coil's sensitivity, which peaks at its two anterior conductors."""
        sampler = self._sampler
        tilt, half_angle = sampler.draw_normal(0.2), sampler.draw_uniform(0.45, 0.95)
        beyond_end_mm = ((self._z + sampler.draw_normal(8)).abs() - sampler.draw_uniform(20, 45)).clamp(min=0)
        distances_mm = [
            (
                (self._y + self._radius_mm * angle.cos()) ** 2
                + (self._x - self._radius_mm * angle.sin()) ** 2
                + beyond_end_mm**2
                + 2
            ).sqrt()
            for angle in (tilt - half_angle, tilt + half_angle)
        ]
        sensitivity = 500 / (distances_mm[0] * distances_mm[1]) + sampler.draw_uniform(0, 0.7) ** 2
        return self._has_coil * sampler.draw_uniform(0.25, 1) * sensitivity.log()


def _reflect(values: Tensor, limit: Tensor | float) -> Tensor:
    """Fold `values` into [0, `limit`] by repeated reflection."""
    return limit - (values % (2 * limit) - limit).abs()

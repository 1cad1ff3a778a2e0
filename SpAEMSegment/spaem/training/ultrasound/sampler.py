"""Training batches of sweeps or stills, drawn on the training device.

Tensors are (batch, z, y, x): along the gland, towards the probe, and across. A transverse still has one z, and a
sagittal still has one x until it is transposed at the end. Coordinates are in millimetres from the gland's centre.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spaem.networks.ultrasound import NetworkSpec, encode_echoes
from spaem.training.loop import DEVICE
from spaem.training.sampler import Sampler, smooth_step, to_tensor
from spaem.training.ultrasound.artefacts import Triple, apply_scanner_variation, compute_artefact_log_gain
from spaem.training.ultrasound.overlays import OverlayPainter
from spaem.training.ultrasound.sources import ECHO_SCALE, Source, Subject, get_source_spacing

_STILLS_PER_SOURCE = 4  # Converting a source to floating point costs more than sampling a plane from it.
_OVERLAY_PROBABILITY = {False: 0.15, True: 0.55}  # For sweeps, and for stills.
_HALF_SLICE_MM = 0.9
INVERTED_PROBABILITY = 0.1


@dataclass(frozen=True)
class SourceTensors:
    """The fields of a list of `Source`, stacked on the device."""

    channels: Tensor
    half_widths: Tensor
    subject: Tensor
    is_end_fire: Tensor

    @classmethod
    def from_sources(cls, sources: Sequence[Source]) -> Self:
        channels = torch.empty((len(sources), *sources[0].channels.shape), dtype=torch.uint8, device=DEVICE)
        for row, source in zip(channels, sources, strict=True):
            row.copy_(torch.from_numpy(source.channels))
        return cls(
            channels,
            to_tensor([source.half_widths for source in sources]),
            to_tensor([source.subject for source in sources]),
            to_tensor([source.is_end_fire for source in sources]),
        )


class Batch(NamedTuple):
    """`inputs`, the gland's `targets` and `weights` are (batch, 1, k, j, i). `is_inverted` is (batch,)."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor
    is_inverted: Tensor


class UltrasoundSampler(Sampler):
    """Draws each source as another patient, under another scanner, in another field of view.

    `shape` is the (z, y, x) size of a sample. The first half of each batch is cropped to `small_shape`, because the
    network's zero padding makes its output depend on the size of its input.
    """

    def __init__(
        self,
        sources: SourceTensors,
        spec: NetworkSpec,
        shape: tuple[int, int, int],
        small_shape: tuple[int, int, int],
        batch_size: int,
    ) -> None:
        super().__init__(shape, (spec.voxel_mm,) * 3, batch_size)
        self.is_still, self.is_sagittal = 1 in shape, shape[2] == 1
        self._sources, self._pixel_mm, self._small_shape = sources, spec.voxel_mm, small_shape
        self._axes = [axis for axis in range(3) if shape[axis] > 1]
        self._source_half_sizes = (np.array(sources.channels.shape[2:]) * get_source_spacing(spec) / 2).tolist()
        shapes = [small_shape] * (batch_size // 2) + [shape] * (batch_size // 2)
        self._crop_half_sizes = (to_tensor(shapes) * spec.voxel_mm / 2).T[..., None, None, None]

    def generate_batches(self) -> list[Batch]:
        """Return the small samples and the large ones."""
        group_size = _STILLS_PER_SOURCE if self.is_still else 1
        groups = torch.randint(len(self._sources.channels), (self.batch_size // group_size,), device=DEVICE)
        index = groups[:, None].expand(-1, group_size).flatten()
        subject, is_end_fire = (
            row[index].view(-1, 1, 1, 1) for row in (self._sources.subject, self._sources.is_end_fire)
        )
        is_patient, is_real = (subject <= Subject.REAL_PATIENT).float(), (subject == Subject.REAL_PATIENT).float()
        scales, half_widths, coordinates = self._draw_placement(index)

        warped = self._warp_coordinates(coordinates, half_widths, 1 - 0.7 * is_real)
        echoes, labels = self._sample_sources(groups, warped, scales)
        is_in_source = (echoes > 0).float()
        log_gain = compute_artefact_log_gain(self, coordinates, half_widths, is_end_fire)
        echoes = apply_scanner_variation(self, echoes * torch.exp(log_gain * is_patient))
        is_acquired = self._draw_field_of_view(coordinates, half_widths)
        if self.shape[0] > 1:
            trim_probability = (0.2 + 0.4 * is_end_fire) * is_patient * (1 - is_real)
            echoes, labels, is_in_sweep = self._end_sweep(
                echoes, labels, coordinates[0], half_widths[0], trim_probability
            )
            is_acquired = is_acquired * is_in_sweep
        echoes = self._paint_overlays(echoes * is_acquired, coordinates, half_widths)
        is_in_crop = self._draw_crop_margin()
        is_acquired = is_acquired * is_in_crop

        # Real labels stop at the edge of the frame, whereas a phantom's gland is known beyond it.
        weights = (0.25 + 0.75 * is_acquired) * (1 - is_real * (1 - is_in_source))
        return self._split_batch(encode_echoes(echoes * is_in_crop)[:, None], labels[:, None], weights[:, None])

    def _draw_placement(self, index: Tensor) -> tuple[Triple, Triple, Triple]:
        """Return source mm per output mm, the gland's half-widths and the coordinates, for each axis."""
        log_size = self.draw_normal(0.1)
        scales, half_widths, coordinates = [], [], []
        for axis, (line, crop_half_size) in enumerate(zip(self.coordinates, self._crop_half_sizes, strict=True)):
            source_half_width = self._sources.half_widths[index, axis].view(-1, 1, 1, 1)
            scale = torch.exp(log_size + self.draw_normal(0.12))
            if axis in self._axes:
                scale = torch.maximum(scale, source_half_width / (crop_half_size - (5, 8, 5)[axis]))
                margin = (crop_half_size - 6 - 1.1 * source_half_width / scale).clamp(min=1)
                offset = self.draw_uniform(-1, 1) * margin + (0, 3, 0)[axis]
            else:
                offset = self.draw_normal(0.13 if self.is_sagittal else 0.3) * source_half_width / scale
            scales.append(scale)
            half_widths.append(source_half_width / scale)
            coordinates.append(line + offset)
        return scales, half_widths, coordinates

    def _warp_coordinates(self, coordinates: Triple, half_widths: Triple, strength: Tensor) -> Triple:
        """Bend the gland around the probe, lower one side of it, and add a rotation, a shear and a smooth warp."""
        z, y, x = coordinates
        direction = self.draw_uniform(0, 2 * math.pi)
        is_aside = smooth_step((direction.cos() * z + direction.sin() * x - self.draw_uniform(4, 18)) / 7)
        drop = 14 * self.draw_uniform(0, 1) ** 1.5 * is_aside * strength
        bend = self.draw_uniform(-0.003, 0.005) * 900 * torch.tanh((x * x + z * z / 2) / 900) * strength
        y = y - bend - drop * smooth_step(y / half_widths[1])
        roll, amplitude = self.draw_normal(0.1), self.draw_uniform(0, 3.5) * strength
        sheared = (
            z + self.draw_normal(0.03) * y + self.draw_normal(0.03) * x,
            y + (self.draw_normal(0.13) * z + (self.draw_normal(0.08) + roll) * x),
            x + self.draw_normal(0.08) * z + (self.draw_normal(0.06) - roll) * y,
        )
        return [values + amplitude * self.draw_field(22) for values in sheared]

    def _sample_sources(self, groups: Tensor, warped: Triple, scales: Triple) -> tuple[Tensor, Tensor]:
        """Return the echoes, and the fraction of each voxel that is gland."""
        axes = zip(warped, scales, (self.draw_sign(), 1, self.draw_sign()), self._source_half_sizes, strict=True)
        grid = torch.stack([values * (scale * sign / half) for values, scale, sign, half in axes][::-1], -1)
        volumes = self._sources.channels.index_select(0, groups).float()
        samples = functional.grid_sample(volumes, grid.view(len(groups), -1, *grid.shape[2:]), align_corners=False)
        roots, gland = (channel.reshape(self.batch_size, *self.shape) for channel in samples.unbind(1))
        return (roots / ECHO_SCALE) ** 2, gland / 255

    def _draw_field_of_view(self, coordinates: Triple, half_widths: Triple) -> Tensor:
        """Return 1 inside straight edges that mostly clear the gland, but that a depth or sector setting may cross."""
        _, y, x = coordinates
        _, half_height, half_width = half_widths
        depth_margin = self.draw_uniform(-2, 50) * (1 - self.draw_bernoulli(0.3) * 0.8)
        depth_margin = torch.lerp(depth_margin, -self.draw_uniform(0, 0.9) * half_height, self.draw_bernoulli(0.05))
        is_inside = y + self.draw_bernoulli(0.4) * self.draw_normal(0.1) * x > -half_height - depth_margin
        is_inside = (
            is_inside & (x > -half_width - self.draw_uniform(-2, 60)) & (x < half_width + self.draw_uniform(-2, 60))
        )
        lateral = coordinates[0] if self.is_sagittal else x
        beam_angle = torch.atan2(lateral - self.draw_normal(3), half_height + self.draw_uniform(5, 25) - y)
        return (is_inside & (beam_angle.abs() < self.draw_uniform(0.4, 1.4) + 3 * self.draw_bernoulli(0.88))).float()

    def _end_sweep(
        self, echoes: Tensor, labels: Tensor, z: Tensor, half_length: Tensor, trim_probability: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the echoes, the labels and the mask of acquired frames, for a sweep that ends at random positions.

        A sweep runs past the gland, stops inside it, or is trimmed to the frames that a reader outlined. Half of the
        trimmed sweeps are extended by reflection, so that the gland's ends have no edge.
        """
        choice = self.draw_uniform(0, 1)
        is_trimmed, is_reflected = (choice < trim_probability).float(), (choice < trim_probability / 2).float()

        def draw_end() -> Tensor:
            shortfall = self.draw_bernoulli(0.04) * self.draw_uniform(0, 1) * half_length
            untrimmed = half_length + 35 * self.draw_uniform(0, 1) ** 1.5 - shortfall
            return torch.lerp(untrimmed, half_length * (1 - self.draw_uniform(0, 0.3)), is_trimmed)

        first, last = -draw_end(), draw_end()
        reflected_z = torch.lerp(z, last - (last - first - (z - first).abs()).abs(), is_reflected)
        position = ((reflected_z - z[:, :1]) / self._pixel_mm).round().clamp(0, self.shape[0] - 1)
        echoes = echoes.gather(1, position.long().expand_as(echoes))
        inside_mm = torch.minimum(z - first, last - z) + _HALF_SLICE_MM
        labels = labels * torch.lerp(torch.ones_like(z), (inside_mm / self._pixel_mm + 0.5).clamp(0, 1), is_reflected)
        first, last = first - is_reflected * self.draw_uniform(0, 20), last + is_reflected * self.draw_uniform(0, 20)
        return echoes, labels, ((z > first) & (z < last)).float()

    def _paint_overlays(self, echoes: Tensor, coordinates: Triple, half_widths: Triple) -> Tensor:
        z, y, x = coordinates
        probability = _OVERLAY_PROBABILITY[self.is_still]
        if self.is_sagittal:
            return OverlayPainter(self, y, z, half_widths[1], half_widths[0], self._pixel_mm).paint(echoes, probability)
        painted = OverlayPainter(self, y, x, half_widths[1], half_widths[2], self._pixel_mm).paint(echoes, probability)
        return painted * (echoes.amax((2, 3), keepdim=True) > 0)

    def _draw_crop_margin(self) -> Tensor:
        """Return 0 in the black margin that inference puts around every scan, and 1 within it."""
        masks = [
            self.coordinates[axis].abs() < self._crop_half_sizes[axis] - self._pixel_mm * self.draw_uniform(1.5, 3)
            for axis in self._axes
        ]
        return math.prod(mask.float() for mask in masks)

    def _split_batch(self, *tensors: Tensor) -> list[Batch]:
        """Turn some stills upside down, crop the first half of the batch, and make sagittal stills frames."""
        is_inverted = self.draw_bernoulli(INVERTED_PROBABILITY * self.is_still) > 0
        if self.is_still:
            tensors = tuple(torch.where(is_inverted[..., None], tensor.flip(3), tensor) for tensor in tensors)
        half = self.batch_size // 2
        crop = [
            slice((size - small) // 2, (size + small) // 2)
            for size, small in zip(self.shape, self._small_shape, strict=True)
        ]
        batches = []
        for region in ((slice(half), slice(None), *crop), (slice(half, None),)):
            inputs, targets, weights = (
                tensor[region].transpose(2, 4) if self.is_sagittal else tensor[region] for tensor in tensors
            )
            batches.append(Batch(inputs, targets, weights, is_inverted.flatten()[region[0]]))
        return batches

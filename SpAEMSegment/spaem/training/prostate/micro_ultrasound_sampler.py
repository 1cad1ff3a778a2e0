"""Training batches of micro-ultrasound. The axes are the frame, y towards the probe, and x along the probe."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spaem.core.filters import gaussian_blur
from spaem.networks.micro_ultrasound import normalize_echoes
from spaem.networks.model_file import NetworkSpecification
from spaem.training.prostate.cases import LabelledScan, VolumeSet, select_rows
from spaem.training.sampler import Sampler, smooth_step


class MicroUltrasoundSampler(Sampler):
    """Draws runs of `shape[0]` frames from `scans`, which are stored as frames with the probe at the bottom."""

    def __init__(
        self,
        scans: Sequence[LabelledScan],
        specification: NetworkSpecification,
        shape: tuple[int, int, int],
        batch_size: int,
    ) -> None:
        super().__init__(shape, specification.voxel_mm, batch_size)
        volumes = []
        for scan in scans:
            antialias = np.sqrt(np.maximum((self.voxel_mm / scan.image.spacing) ** 2 - 1, 0) / 12) * (0, 1, 1)
            channels = gaussian_blur(np.array([scan.image.array, 255 * (scan.labels > 0)]), antialias)
            volumes.append(channels.round().clip(0, 255).astype(np.uint8))
        self._cases = VolumeSet(volumes, [scan.image.spacing for scan in scans])

    def generate_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the network input, the true fractions and the loss weights, each (batch, 1, frames, j, i)."""
        echoes, gland, is_scanned = self._sample_frames()
        is_lit = smooth_step(200 * (echoes - 0.015))
        clutter = self.draw_bernoulli(0.35) * self.draw_uniform(0, 0.3) * is_lit
        echoes = self._vary_acquisition(torch.lerp(echoes, self._sample_frames()[0], clutter))
        echoes = torch.lerp(echoes, echoes.amax((1, 2, 3), keepdim=True), self._draw_line()) * is_scanned
        network_input = (normalize_echoes(echoes) + 2) * torch.exp(self.draw_normal(0.05)) - 2
        return network_input[:, None], gland[:, None], is_scanned[:, None]

    def _sample_frames(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the echoes, the gland fraction and the mask of scanned pixels of randomly warped frames."""
        case_indices = self._cases.draw_case_indices(self.batch_size)
        frame_counts = self._cases.slice_counts[case_indices].view(-1, 1, 1, 1)
        offsets, y, x = self.coordinates
        # Frames are taken whole, at a random step and in either order. Some stacks have frames out of order.
        step = torch.exp(self.draw_bernoulli(0.6) * self.draw_normal(0.35)) * self.draw_sign()
        shuffle = self.draw_bernoulli(0.1) * 2 * torch.randn_like(offsets * step)
        travel = (
            frame_counts / 2 if self.shape[0] == 1 else (frame_counts - self.shape[0] * step.abs()).clamp(min=0) / 2 + 5
        )
        frames = (offsets * step + shuffle + self.draw_uniform(-1, 1) * travel + frame_counts / 2).floor()
        log_size, angle, amplitude_mm = self.draw_normal(0.1), self.draw_normal(0.04), self.draw_uniform(0, 2)
        y, x = y + self.draw_uniform(-8, 8), x + self.draw_uniform(-7, 7)
        y, x = y * angle.cos() - x * angle.sin(), y * angle.sin() + x * angle.cos() + self.draw_normal(0.12) * y
        x = x * self.draw_sign(0.4)
        # The rectal wall stays flat against the probe, so the vertical warp grows with depth.
        y_mm = y + amplitude_mm * self.draw_field(16) * smooth_step((10 - y) / 8)
        x_mm = x + amplitude_mm * self.draw_field(16)
        spacings, sizes = select_rows(self._cases.spacings_mm, case_indices)[1:], self._cases.frame_shape
        rows, columns = (
            position * torch.exp(log_size + self.draw_normal(0.08)) / step_mm + (size - 1) / 2
            for position, step_mm, size in zip((y_mm, x_mm), spacings, sizes, strict=True)
        )
        is_scanned = (frames >= 0) & (frames < frame_counts) & (rows > -0.5) & (rows < sizes[0] - 0.5)
        is_scanned = is_scanned & (columns > -0.5) & (columns < sizes[1] - 0.5)
        indices = frames, rows.clamp(0, sizes[0] - 1), columns.clamp(0, sizes[1] - 1)
        echoes, gland = (self._cases.sample_voxels(case_indices, indices) / 255).unbind(1)
        return echoes * is_scanned, gland, is_scanned.float()

    def _vary_acquisition(self, echoes: Tensor) -> Tensor:
        """Apply another resolution, grey map and depth gain, with shadows and speckle."""
        y = self.coordinates[1]
        echoes = echoes + self.draw_uniform(-1, 0.8) * (self._blur_frames(echoes) - echoes)
        shadows = (self.draw_field(5)[:, :, :1] - 0.8).clamp(0, 1) * smooth_step((self.draw_uniform(-10, 16) - y) / 2)
        log_gain = self.draw_field(20) * self.draw_uniform(0, 0.3) + self.draw_field(6) * self.draw_uniform(0, 0.17)
        log_gain = log_gain + self.draw_normal(0.013) * y + self.draw_uniform(0, 0.13) * torch.randn_like(echoes)
        log_gain = log_gain - self.draw_bernoulli(0.4) * self.draw_uniform(0, 1.3) * shadows
        log_gain = log_gain - self.draw_bernoulli(0.25) * self.draw_uniform(0, 1.5) * (self.draw_field(14) - 0.6).clamp(
            0, 1
        )
        echoes = (echoes - self.draw_bernoulli(0.25) * self.draw_uniform(0, 0.08)).clamp(min=0)
        return echoes ** torch.exp(self.draw_normal(0.25)) * torch.exp(log_gain)

    def _blur_frames(self, echoes: Tensor) -> Tensor:
        return torch.nn.functional.avg_pool2d(echoes, 3, 1, 1, count_include_pad=False) / 2 + echoes / 2

    def _draw_line(self) -> Tensor:
        """Return the opacity of a needle or a dotted calliper line, in a small part of the batch."""
        _, y, x = self.coordinates
        angle = self.draw_uniform(0, np.pi)
        across_mm = y * angle.cos() + x * angle.sin() + self.draw_normal(8)
        along_mm = x * angle.cos() - y * angle.sin() + self.draw_normal(6)
        is_drawn = (along_mm.abs() < self.draw_uniform(8, 25)) & ((2 * along_mm).sin() > self.draw_uniform(-2, 0.5))
        return self.draw_bernoulli(0.12) * self.draw_uniform(0.3, 1) * torch.exp(-((across_mm / 0.5) ** 2)) * is_drawn

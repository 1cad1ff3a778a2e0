"""Simulation of MRI acquisition and preprocessing, on (batch, k, j, i) images on the training device."""

import math

import torch
from torch import Tensor

from spaem.networks.head.architecture import REFERENCE_QUANTILE, VOXEL_MM
from spaem.training.loop import DEVICE
from spaem.training.sampler import Sampler

_THICK_SLICE_PROBABILITY, _SLICE_THICKNESS_MM = 0.35, (2.0, 7.0)
_LOW_RESOLUTION_PROBABILITY, _LOW_RESOLUTION_MM = 0.15, (1.2, 3.2)
_NOISE_AT_1_MM = (0.02, 0.3)
"""The range of the Rician noise's standard deviation, relative to white matter."""


class Scanner(Sampler):
    """Random fields and artefacts for `batch_size` images of `shape` voxels of 2 mm."""

    def __init__(self, shape: tuple[int, int, int], batch_size: int) -> None:
        super().__init__(shape, (VOXEL_MM, VOXEL_MM, VOXEL_MM), batch_size)
        self.points = torch.stack(torch.broadcast_tensors(*self.coordinates))
        """(3, k, j, i): millimetres from the centre of the image."""

    def draw_condition(self, probability: float) -> Tensor:
        return self.draw_bernoulli(probability) > 0

    def draw_vector_field(self, pitch_mm: float, max_deviation: float) -> Tensor:
        """Return (batch, 3, k, j, i) smooth noise, with a random standard deviation up to `max_deviation`."""
        return self.draw_uniform(0, max_deviation)[:, None] * torch.stack(
            [self.draw_field(pitch_mm) for _ in range(3)], 1
        )

    def draw_texture(self, fine_pitch_mm: float, coarse_pitch_mm: float) -> Tensor:
        """Return a random mixture of a fine and a coarse field, of about unit variance."""
        angle = self.draw_uniform(0, math.pi / 2)
        return 1.2 * (angle.cos() * self.draw_field(fine_pitch_mm) + angle.sin() * self.draw_field(coarse_pitch_mm))

    def acquire_image(self, image: Tensor) -> Tensor:
        """Apply a bias field, the point spread function, Rician noise and the scan's voxel size."""
        image = image * (self.draw_uniform(0, 0.26) * self.draw_field(90)).exp()
        image = self.blur_image(image, self.draw_uniform(0.4, 0.7), self.draw_uniform(-0.3, 1))
        # Averaging into larger voxels lowers the noise but not its Rician floor.
        noise = (
            _NOISE_AT_1_MM[0] * (math.log(_NOISE_AT_1_MM[1] / _NOISE_AT_1_MM[0]) * self.draw_uniform(0, 1) ** 1.5).exp()
        )
        image = image + noise / VOXEL_MM**1.5 * torch.randn_like(image)
        image = (image.square() + (noise * self.draw_uniform(0, 0.9)).square()).sqrt()
        return self._reduce_resolution(image)

    def blur_image(self, image: Tensor, sigma_voxels: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """Apply a Gaussian filter along each axis. A negative `strength` sharpens."""
        for axis, size in enumerate(self.shape, 1):
            indices = torch.arange(size, device=DEVICE)
            weights = (-0.5 * ((indices[:, None] - indices) / sigma_voxels[:, 0]).square()).exp()
            filtered = _multiply_along(weights / weights.sum(dim=2, keepdim=True), image, axis)
            image = image + strength * (filtered - image)
        return image

    def normalize_intensity(self, image: Tensor, intracranial: Tensor) -> Tensor:
        """Scale the `intracranial` voxels' reference quantile to about one, with a random gain and gamma."""
        values, mask = (array[:, ::3, ::3, ::3].flatten(1) for array in (image, intracranial))
        mask = mask | (mask.sum(dim=1, keepdim=True) < 50)
        ranks = (mask.sum(dim=1, keepdim=True) * REFERENCE_QUANTILE).long()
        level = values.masked_fill(~mask, math.inf).sort(dim=1).values.gather(1, ranks).view(-1, 1, 1, 1)
        gamma, gain = self.draw_normal(0.12).exp(), self.draw_normal(0.13).exp()
        return gain * (image.clamp(min=0) / level.clamp(min=0.05)) ** gamma

    def draw_field_of_view(self, probability: float) -> Tensor:
        """Return a mask of one side of a plane: along an axis as a scan ends, or oblique as a face is removed."""
        direction = torch.randn(self.batch_size, 3, 1, 1, 1, device=DEVICE)
        along_axis = direction.sign() * (direction.abs() == direction.abs().amax(dim=1, keepdim=True))
        normal = along_axis + 0.5 * torch.randn_like(direction) * self.draw_condition(0.4)[:, None]
        height = (normal / self.points[:, -1:, -1:, -1:] * self.points).sum(dim=1)
        return (height < self.draw_uniform(0.2, 0.95)) | ~self.draw_condition(probability)

    def _reduce_resolution(self, image: Tensor) -> Tensor:
        """Average into larger voxels and interpolate linearly back, as inference resamples such a scan."""
        isotropic = self.draw_uniform(*_LOW_RESOLUTION_MM) * self.draw_bernoulli(_LOW_RESOLUTION_PROBABILITY)
        thickness = self.draw_uniform(*_SLICE_THICKNESS_MM) * self.draw_bernoulli(_THICK_SLICE_PROBABILITY)
        slice_axis = (3 * self.draw_uniform(0, 1) ** 1.5).floor() + 1  # Axial slices are the most frequent.
        for axis, size in enumerate(self.shape, 1):
            width = (torch.maximum(isotropic, thickness * (slice_axis == axis)) / VOXEL_MM).clamp(min=1)[:, 0]
            indices = torch.arange(size, device=DEVICE)
            centres = (indices[:, None] - self.draw_uniform(0, 1)[:, 0] * (width > 1)) * width
            distances = (centres.clamp(0, size - 1) - indices).abs()
            averaging = ((width + 1) / 2 - distances).clamp(0, 1)
            interpolation = (1 - (centres - indices).abs() / width).clamp(min=0).transpose(1, 2)
            matrix = interpolation @ (averaging / averaging.sum(dim=2, keepdim=True))
            image = _multiply_along(matrix / matrix.sum(dim=2, keepdim=True), image, axis)
        return image


def _multiply_along(matrices: Tensor, image: Tensor, axis: int) -> Tensor:
    """Apply each image's (size, size) matrix along `axis`."""
    moved = image.movedim(axis, 1)
    return torch.bmm(matrices, moved.flatten(2)).view(moved.shape).movedim(1, axis)

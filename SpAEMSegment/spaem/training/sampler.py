"""The random draws, filters and loss that the augmentation of every model shares. All run on the training device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from spaem.training.loop import DEVICE


def to_tensor(values: ArrayLike) -> torch.Tensor:
    """Return `values` as a float32 tensor on the training device."""
    return torch.tensor(np.asarray(values), dtype=torch.float32, device=DEVICE)


def smooth_step(values: torch.Tensor) -> torch.Tensor:
    """Return a smooth transition from 0 to 1 that is mostly complete between `values` of -1 and 1."""
    return torch.sigmoid(2 * values)


class Sampler:
    """The base of a generator of `batch_size` images of `shape` voxels, each `voxel_mm` in size.

    A random scalar has shape (batch, 1, 1, 1), and a field has shape (batch, k, j, i).
    """

    def __init__(self, shape: tuple[int, int, int], voxel_mm: tuple[float, float, float], batch_size: int) -> None:
        self.shape, self.voxel_mm, self.batch_size = shape, voxel_mm, batch_size
        self.coordinates = [
            to_tensor((np.arange(size) - (size - 1) / 2) * step).view([-1 if i == axis else 1 for i in range(3)])
            for axis, (size, step) in enumerate(zip(shape, voxel_mm, strict=True))
        ]
        """The position of each voxel along each axis, in millimetres from the centre, shaped for broadcasting."""
        self._blur_matrices: dict[float, list[torch.Tensor]] = {}

    def draw_uniform(self, low: float, high: float) -> torch.Tensor:
        return low + (high - low) * torch.rand(self.batch_size, 1, 1, 1, device=DEVICE)

    def draw_normal(self, deviation: float) -> torch.Tensor:
        return deviation * torch.randn(self.batch_size, 1, 1, 1, device=DEVICE)

    def draw_bernoulli(self, probability: float) -> torch.Tensor:
        """Return 1.0 with `probability`, and 0.0 otherwise."""
        return (self.draw_uniform(0, 1) < probability).float()

    def draw_sign(self, negative_probability: float = 0.5) -> torch.Tensor:
        return 1 - 2 * self.draw_bernoulli(negative_probability)

    def draw_field(self, pitch_mm: float) -> torch.Tensor:
        """Return smooth noise of about unit variance, interpolated from a lattice with a spacing of `pitch_mm`."""
        knot_counts = [int(size * step / pitch_mm) + 2 for size, step in zip(self.shape, self.voxel_mm, strict=True)]
        noise = 1.5 * torch.randn(self.batch_size, 1, *knot_counts, device=DEVICE)
        return functional.interpolate(noise, self.shape, mode="trilinear", align_corners=True)[:, 0]

    def blur_field(self, field: torch.Tensor, sigma_mm: float) -> torch.Tensor:
        """Return the Gaussian-weighted mean of a (batch, k, j, i) `field`, taken inside the field only."""
        if sigma_mm not in self._blur_matrices:
            distances = [(line.view(-1, 1) - line.view(1, -1)) / sigma_mm for line in self.coordinates]
            self._blur_matrices[sigma_mm] = [(-0.5 * distance**2).clamp(min=-30).softmax(1) for distance in distances]
        slices, rows, columns = self._blur_matrices[sigma_mm]
        return (slices @ (rows @ (field @ columns.T)).flatten(2)).view(field.shape)


def compute_segmentation_loss(logits: torch.Tensor, fractions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return cross-entropy plus soft Dice loss. The background's logit is fixed at zero.

    `logits` and the true `fractions` have shape (batch, foreground classes, k, j, i). `weights` has shape
    (batch, 1, k, j, i), and is zero outside the field of view.
    """
    log_probabilities = torch.cat([torch.zeros_like(logits[:, :1]), logits], 1).float().log_softmax(1)
    targets = torch.cat([(1 - fractions.sum(1, keepdim=True)).clamp(min=0), fractions], 1)
    cross_entropy = -(log_probabilities * targets * weights).sum(1).mean()
    probabilities, fractions = log_probabilities[:, 1:].exp() * weights, fractions * weights
    overlap, total = (
        (values.mean((2, 3, 4)) + 1e-3) for values in (2 * probabilities * fractions, probabilities + fractions)
    )
    return 6 * cross_entropy + 1 - (overlap / total).mean()

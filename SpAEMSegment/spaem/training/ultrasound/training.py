"""The losses of the sweep and still networks, and the trainer of each."""

import torch
from torch import Tensor
from torch.nn import functional

from spaem.networks.ultrasound import BLACK_INPUT, NetworkSpec, Output
from spaem.training.loop import Trainer, use_mixed_precision
from spaem.training.sampler import compute_segmentation_loss
from spaem.training.ultrasound.sampler import INVERTED_PROBABILITY, Batch, SourceTensors, UltrasoundSampler
from spaem.training.unet import UNet

_VIEW_WEIGHT, _UPRIGHT_WEIGHT = 0.08, 0.05
_STILLS_PER_SWEEP = 4


def create_trainer(sources: SourceTensors, spec: NetworkSpec, batch_size: int) -> Trainer:
    """Return a trainer of a new network. `batch_size` is even, and counts sweeps; stills are more numerous."""
    if spec.architecture.is_2d:
        count = _STILLS_PER_SWEEP * batch_size
        samplers = [
            UltrasoundSampler(sources, spec, (80, 80, 1), (48, 48, 1), 2 * count),  # Sagittal is the harder view.
            UltrasoundSampler(sources, spec, (1, 80, 96), (1, 48, 64), count),
        ]
    else:
        samplers = [UltrasoundSampler(sources, spec, (48, 48, 48), (32, 32, 48), batch_size)]
    network = UNet.for_classes(spec.architecture, spec.output_count)

    def compute_loss() -> Tensor:
        losses = [
            _compute_batch_loss(network, batch, sampler.is_sagittal)
            for sampler in samplers
            for batch in sampler.generate_batches()
        ]
        return torch.stack(losses).mean()

    return Trainer(network, compute_loss)


def _compute_batch_loss(network: UNet, batch: Batch, is_sagittal: bool) -> Tensor:
    with use_mixed_precision():
        logits = network(network.pad_images(batch.inputs, BLACK_INPUT))
    logits, is_upright = logits.float(), (~batch.is_inverted).float()
    # An inverted still teaches only its orientation.
    weights = batch.weights * is_upright.view(-1, 1, 1, 1, 1)
    loss = compute_segmentation_loss(logits[:, : Output.SAGITTAL], batch.targets, weights)
    if not network.architecture.is_2d:
        return loss
    gland_weights = batch.targets[:, Output.GLAND] * weights[:, 0]
    view_logits = _average_pixels(logits[:, Output.SAGITTAL], gland_weights)
    view_losses = functional.softplus(-view_logits if is_sagittal else view_logits) * gland_weights.amax((1, 2, 3))
    upright_logits = _average_pixels(logits[:, Output.UPRIGHT], (batch.inputs[:, 0] > BLACK_INPUT).float())
    balance = torch.where(batch.is_inverted, 0.5 / INVERTED_PROBABILITY, 0.5 / (1 - INVERTED_PROBABILITY))
    upright_loss = functional.binary_cross_entropy_with_logits(upright_logits, is_upright, balance)
    return loss + _VIEW_WEIGHT * view_losses.mean() + _UPRIGHT_WEIGHT * upright_loss


def _average_pixels(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum((1, 2, 3)) / (weights.sum((1, 2, 3)) + 1e-3)

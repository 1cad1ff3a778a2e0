"""Fitting a perceptron's weights: its loss, backpropagation and AdamW."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spaem.core.execution import ProgressCallback
from spaem.shape.detector import OFFSET_COUNT, softmax
from spaem.shape.network import Network, flatten_rays, forward, multiply_per_ray
from spaem.shape.perceptrons import compute_expected_dice
from spaem.shape.rays import Rays

_HIDDEN_WIDTHS = (96, 80, 48)
# The initial weights' σ times the root of the layer's width: for the ray, its region, all rays and the bias.
_INITIAL_STDS = (1.2, 0.5, 0.1, 0)
_RAYS_PER_BATCH = 1600
_WARM_UP_STEPS = 20
_WEIGHT_DECAY = 0.05
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99
_MIN_MOMENT = 1e-20  # Keeps the moments of dead units clear of subnormal numbers, which are slow.


@dataclass(frozen=True, eq=False)
class Samples:
    """(surfaces, rays, inputs) `inputs`, (surfaces, rays, offsets) `targets` or zeros, and the true `dice`."""

    rays: Rays
    inputs: np.ndarray
    targets: np.ndarray
    dice: np.ndarray


def initialize_network(inputs: int, outputs: int, random: np.random.Generator) -> Network:
    sizes = (inputs, *_HIDDEN_WIDTHS, outputs)
    layers = []
    for input_width, output_width in itertools.pairwise(sizes):
        std = np.repeat(_INITIAL_STDS, [input_width, input_width, input_width, 1])[:, None] / np.sqrt(input_width)
        layers.append((std * random.standard_normal((3 * input_width + 1, output_width))).astype(np.float32))
    layers[-1] *= 0.1
    return layers


def compute_gradients(network: Network, tape: list, error: np.ndarray, rays: Rays) -> Network:
    """Return the loss's gradient for each layer, from its gradient `error` at the outputs."""
    pooling, expansion = rays.region_matrices
    result = []
    for layer, (values, context) in zip(network[::-1], tape[::-1], strict=True):
        width = values.shape[2]
        regional = expansion.T @ error
        result.append(
            np.concatenate(
                [flatten_rays(values).T @ flatten_rays(error), flatten_rays(context).T @ flatten_rays(regional)]
            )
        )
        if layer is not network[0]:
            context_error = multiply_per_ray(regional, layer[width:-1].T)
            error = multiply_per_ray(error, layer[:width].T)
            error += pooling.T @ (context_error[..., :width] + context_error[..., width:].mean(axis=1, keepdims=True))
            error *= values > 0
    return result[::-1]


def train_network(
    start: Network,
    sets: Sequence[tuple[Samples, np.ndarray]],
    epochs: int,
    learning_rate: float,
    random: np.random.Generator,
    progress: ProgressCallback,
) -> Network:
    """Run AdamW over the indexed surfaces of each set, with a learning rate that decays linearly to zero."""
    network = [layer.copy() for layer in start]
    means, squares = ([np.zeros_like(layer) for layer in network] for _ in range(2))
    steps = []
    for _ in range(epochs):
        epoch = [
            (samples, rows)
            for samples, indices in sets
            for rows in np.array_split(
                random.permutation(indices), max(1, len(indices) * len(samples.rays) // _RAYS_PER_BATCH)
            )
        ]
        steps += [epoch[index] for index in random.permutation(len(epoch))]
    for step, (samples, rows) in enumerate(steps, start=1):
        progress(step / len(steps), "Learning the boundary")
        tape: list = []
        error = _compute_output_gradient(forward(network, samples.inputs[rows], samples.rays, tape), samples, rows)
        rate = learning_rate * min(step / _WARM_UP_STEPS, 1 - step / (len(steps) + 1))
        bias_correction = (1 - _SQUARES_MOMENTUM**step) ** 0.5 / (1 - _MOMENTUM**step)
        gradients = compute_gradients(network, tape, error, samples.rays)
        for layer, gradient, mean, square in zip(network, gradients, means, squares, strict=True):
            mean += (1 - _MOMENTUM) * (gradient - mean) + _MIN_MOMENT
            square += (1 - _SQUARES_MOMENTUM) * (gradient * gradient - square) + _MIN_MOMENT
            layer *= 1 - rate * _WEIGHT_DECAY
            layer -= rate * bias_correction * mean / (np.sqrt(square) + 1e-8)
    return network


def _compute_output_gradient(outputs: np.ndarray, samples: Samples, rows: np.ndarray) -> np.ndarray:
    """Return the gradient of the mean cross-entropy of the offsets and of the Dice."""
    targets, error = samples.targets[rows], np.empty_like(outputs)
    error[..., :OFFSET_COUNT] = softmax(outputs[..., :OFFSET_COUNT]) * targets.any(axis=(1, 2), keepdims=True) - targets
    error[..., OFFSET_COUNT] = (compute_expected_dice(outputs) - samples.dice[rows])[:, None]
    error /= error[..., 0].size
    return error

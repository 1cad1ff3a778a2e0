"""A small multilayer perceptron that reads each ray together with its region and the whole surface."""

import numpy as np

from spaem.shape.rays import Rays

Network = list[np.ndarray]
"""One matrix per layer, with rows for a ray's own values, its region's means, the means of all rays, and the bias."""


def forward(network: Network, inputs: np.ndarray, rays: Rays, tape: list | None = None) -> np.ndarray:
    """Map (surfaces, rays, inputs) to (surfaces, rays, outputs). `tape` receives the activations."""
    pooling, expansion = rays.region_matrices
    values = inputs
    for layer in network:
        width = values.shape[2]
        context = np.ones((len(values), len(pooling), 2 * width + 1), values.dtype)
        context[..., :width] = pooled = pooling @ values
        context[..., width:-1] = pooled.mean(axis=1, keepdims=True)
        if tape is not None:
            tape.append((values, context))
        values = multiply_per_ray(values, layer[:width])
        values += expansion @ multiply_per_ray(context, layer[width:])
        if layer is not network[-1]:
            np.maximum(values, 0, out=values)
    return values


def flatten_rays(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def multiply_per_ray(array: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (flatten_rays(array) @ matrix).reshape(*array.shape[:-1], -1)

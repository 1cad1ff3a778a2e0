"""The micro-ultrasound model: a 2D network that outlines the gland in each para-sagittal frame."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from spaem.core.image import Image
from spaem.networks.inference import convert_to_probabilities, predict_mirrored_logits
from spaem.networks.model_file import NetworkSpecification, read_network
from spaem.networks.unet import Architecture, UNet

MODEL_PATH = Path(__file__).with_name("micro_ultrasound.npz")
FRAME = NetworkSpecification("frame", Architecture((32, 48, 64, 96), (1, 2, 2, 2), is_2d=True), 1, (1, 0.7, 0.7))
BLACK_INPUT = -2.0


def normalize_echoes[ArrayT: Any](echoes: ArrayT) -> ArrayT:
    """Return the network input for non-negative NumPy or PyTorch `echoes` of shape (..., rows, columns).

    Each frame is divided by its intensity-weighted mean intensity, which a black margin does not change.
    """
    level = (echoes**2).sum((-2, -1), keepdims=True) / (echoes.sum((-2, -1), keepdims=True) + 1e-6)
    return 3 * (0.5 * echoes / (level + 1e-6)).clip(0, 3) ** 0.5 + BLACK_INPUT


@cache
def load_network(specification: NetworkSpecification) -> UNet:
    return read_network(MODEL_PATH, specification)


def predict_gland(frames: Image) -> Image:
    """Return the probability of the gland on the grid of `frames`.

    `frames` is non-negative and axis-aligned, with pixels of about `FRAME.voxel_mm` and the probe past the last row.
    """
    margins = -np.array(frames.shape) % FRAME.architecture.stride
    padding = [(margin // 2, margin - margin // 2) for margin in margins]
    network_input = np.pad(normalize_echoes(frames.array), padding, constant_values=BLACK_INPUT)
    logits = predict_mirrored_logits(load_network(FRAME), network_input, BLACK_INPUT, mirrors=(1, -1))
    region = tuple(slice(before, before + size) for (before, _), size in zip(padding, frames.shape, strict=True))
    return frames.with_array(convert_to_probabilities(logits)[0][region])

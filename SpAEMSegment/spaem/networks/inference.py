"""The steps around a forward pass that the prostate models share: mirror averaging and the softmax."""

from collections.abc import Sequence

import numpy as np

from spaem.networks.unet import UNet


def predict_mirrored_logits(
    network: UNet, network_input: np.ndarray, padding_value: float, mirrors: Sequence[int]
) -> np.ndarray:
    """Return (classes, k, j, i) logits of an unpadded input, averaged over the column steps `mirrors` (1 or -1)."""
    padding = np.array(network.architecture.padding)[:, None]
    padded = np.pad(network_input.astype(np.float32), padding, constant_values=padding_value)
    return np.mean([network.predict_logits(padded[..., ::step])[..., ::step] for step in mirrors], axis=0)


def convert_to_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of (foreground classes, ...) `logits`, where the background's logit is zero."""
    exponentials = np.exp(logits.clip(-30, 30))
    return exponentials / (1 + exponentials.sum(axis=0))

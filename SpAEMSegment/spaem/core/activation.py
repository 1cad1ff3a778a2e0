"""The logistic function, without the cost of importing `scipy.special`."""

import numpy as np


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + exp(-`logits`)) with the same shape and floating-point dtype. It never overflows."""
    return 0.5 + 0.5 * np.tanh(logits / 2)

"""The definitions that training and inference of the head network and the abnormality network share.

The head network sees the whole head at 2 mm. A U-Net computes features for each cell of 2×2×2 voxels, and a gate
selects the intracranial cells. For those, a perceptron maps the features and the cell's patch to each voxel's logits:
one for each of `STRUCTURES`, and one for the right hemisphere.
"""

import numpy as np

from spaem.networks.head.structures import STRUCTURES
from spaem.networks.unet import Architecture

VOXEL_MM = 2.0
HEAD_ARCHITECTURE = Architecture(widths=(32, 48, 64, 96), depths=(1, 2, 2, 2))
STRIDE = int(HEAD_ARCHITECTURE.stride[0])
CELL_UNITS, VOXEL_UNITS = 128, 24
SIDE_OUTPUT = len(STRUCTURES)
ABNORMALITY_ARCHITECTURE = Architecture(widths=(32, 48), depths=(1, 3), input_channels=11)


REFERENCE_QUANTILE = 0.7
"""Input images are scaled so that this quantile of their intracranial voxels is one."""


def compress_intensity[Array](intensity: Array) -> Array:
    """Map a non-negative NumPy array or tensor to [-3, 3), with the reference level at zero."""
    return 3 * (intensity - 1) / (intensity + 1)  # type: ignore[operator, return-value]


def build_network_input(intensity: np.ndarray) -> np.ndarray:
    """Return the float32 input for a scaled (k, j, i) image, with one voxel of background on each side."""
    return compress_intensity(np.pad(np.maximum(intensity, 0, dtype=np.float32), 1))

"""The head network's forward pass, and the shipped weights. See `architecture`."""

from functools import cache
from pathlib import Path

import numpy as np

from spaem.core.execution import ProgressCallback, ignore_progress, parallel_map, split_range
from spaem.networks.head.architecture import ABNORMALITY_ARCHITECTURE, HEAD_ARCHITECTURE, SIDE_OUTPUT
from spaem.networks.unet import MATRIX_ROW_COUNT, UNet, relu

WEIGHTS_FILE = Path(__file__).with_name("head.npz")
ABNORMALITY_WEIGHTS_FILE = Path(__file__).with_name("abnormality.npz")
_MIN_GATE_LOGIT = -3.5
"""A cell is skipped if its probability of being intracranial is under 3%."""


class HeadNetwork(UNet):
    def predict_gated_logits(
        self, image: np.ndarray, progress: ProgressCallback = ignore_progress
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat indices of the voxels that pass the gate, and their (outputs, voxels) logits.

        `image` is the result of `build_network_input`. The indices refer to it without its padding.
        """
        patches = self.extract_patches(image)
        cell_grid = patches.shape[:3]
        features = self.compute_features(patches, progress)
        features, patches = (array.reshape(-1, array.shape[3]) for array in (features, patches))
        cells = np.flatnonzero(self.apply_linear("gate", features) > _MIN_GATE_LOGIT)
        logits = np.empty((SIDE_OUTPUT + 1, len(cells), 8), np.float32)

        def classify_cells(chunk: slice) -> None:
            hidden = self.apply_linear("cell", np.hstack([features[cells[chunk]], patches[cells[chunk]]]))
            hidden = relu(self.apply_linear("voxel", relu(hidden)))
            outputs = self.apply_linear("logits", hidden.reshape(8 * len(hidden), -1))
            logits[:, chunk] = outputs.T.reshape(len(logits), -1, 8)

        parallel_map(classify_cells, split_range(len(cells), MATRIX_ROW_COUNT // 2))
        shape = tuple(2 * size for size in cell_grid)
        first_voxels = np.ravel_multi_index(tuple(2 * index for index in np.unravel_index(cells, cell_grid)), shape)
        voxel_offsets = np.ravel_multi_index(tuple(np.indices((2, 2, 2)).reshape(3, 8)), shape)
        return (first_voxels[:, None] + voxel_offsets).ravel(), logits.reshape(len(logits), -1)


@cache
def load_head_network() -> HeadNetwork:
    with np.load(WEIGHTS_FILE) as arrays:
        return HeadNetwork(HEAD_ARCHITECTURE, arrays)


@cache
def load_abnormality_network() -> UNet:
    with np.load(ABNORMALITY_WEIGHTS_FILE) as arrays:
        return UNet(ABNORMALITY_ARCHITECTURE, arrays)


def apply_softmax(logits: np.ndarray) -> np.ndarray:
    """Convert `logits` to probabilities along the first axis, in place, and return them."""
    logits -= logits.max(axis=0)
    # The limit avoids subnormal numbers, which are slow.
    np.exp(np.maximum(logits, -30, out=logits), out=logits)
    logits /= logits.sum(axis=0)
    return logits

"""The trainable head network and its loss.

It minimises cross-entropy against each voxel's true fractions. No structure is weighted above its neighbours, since
that moves its boundary outwards: the probabilities must sum to unbiased volumes.
"""

import torch
from torch import Tensor
from torch.nn import functional

from spaem.networks.head import architecture
from spaem.networks.head.architecture import SIDE_OUTPUT, compress_intensity
from spaem.networks.unet import PATCH_SIZE
from spaem.training.head.labelmaps import LEFT, MATERIAL_STRUCTURES, RIGHT
from spaem.training.head.synthesis import Batch
from spaem.training.loop import DEVICE, use_mixed_precision
from spaem.training.sampler import to_tensor
from spaem.training.unet import UNet

_SAMPLED_CELL_FRACTION = 0.25
_CENTRAL_RADIUS_MM = 45
_GATE_WEIGHT, _SIDE_WEIGHT = 0.5, 0.15
_HIDDEN_ANATOMY_WEIGHT = 0.25
"""The weight of the structure loss inside an abnormality, where the anatomy can only be inferred."""


class HeadModel(UNet):
    """See `spaem.networks.head.architecture`."""

    def __init__(self) -> None:
        width = architecture.HEAD_ARCHITECTURE.widths[0]
        hidden = {
            "cell": (architecture.CELL_UNITS, width + PATCH_SIZE**3),
            "voxel": (8 * architecture.VOXEL_UNITS, architecture.CELL_UNITS),
        }
        outputs = {"gate": (1, width), "logits": (SIDE_OUTPUT + 1, architecture.VOXEL_UNITS)}
        super().__init__(architecture.HEAD_ARCHITECTURE, outputs, hidden)
        self._structures = to_tensor(MATERIAL_STRUCTURES).long()

    def encode_cells(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the perceptron's (cells, inputs) and the (cells,) gate logits, for (batch, k, j, i) `images`."""
        inputs = compress_intensity(self.pad_images(images[:, None], 0))
        patches = self.extract_patches(inputs.bfloat16() if DEVICE == "cuda" else inputs)
        features = self.compute_features(patches)
        return torch.cat([features, patches], dim=-1).flatten(0, 3), self.layers["gate"](features).flatten()

    def classify_voxels(self, inputs: Tensor) -> Tensor:
        """Return (cells, 8, outputs) logits."""
        hidden = self.layers["voxel"](self.layers["cell"](inputs).relu()).relu()
        return self.layers["logits"](hidden.unflatten(1, (8, -1)))

    def compute_loss(self, batch: Batch) -> Tensor:
        codes, abnormal = _group_by_cell(self, batch.codes), _group_by_cell(self, batch.abnormal[:, None])[..., 0]
        is_intracranial = (self._structures[(codes[..., 0] & (LEFT - 1)).int()] > 0).any(dim=1).float()
        emphasis = 1 + (batch.thalamus_distance_mm < _CENTRAL_RADIUS_MM).float()
        with use_mixed_precision():
            inputs, gate = self.encode_cells(batch.image)
            # Cells that pass the gate in error are the perceptron's hard negatives.
            weights = torch.maximum(is_intracranial, gate.detach().float().sigmoid())
            cells = _sample_indices(weights * emphasis[:, ::2, ::2, ::2].flatten() + 0.005)
            logits = self.classify_voxels(inputs.index_select(0, cells)).float()
        codes, abnormal = codes[cells], abnormal[cells]
        entropy = _compute_cross_entropy(logits[..., :SIDE_OUTPUT], self._structures[(codes & (LEFT - 1)).int()])
        binary_entropy = functional.binary_cross_entropy_with_logits
        is_right, has_side = ((codes[..., 0] >= side).float() for side in (RIGHT, LEFT))
        return (
            (entropy * (1 - (1 - _HIDDEN_ANATOMY_WEIGHT) * abnormal)).mean()
            + _SIDE_WEIGHT * binary_entropy(logits[..., SIDE_OUTPUT], is_right, has_side)
            + _GATE_WEIGHT * binary_entropy(gate.float(), is_intracranial)
        )


def _group_by_cell(network: UNet, array: Tensor) -> Tensor:
    """Return a (batch, channels, k, j, i) `array` as (cells, 8, channels)."""
    return network.view_cells(array.movedim(1, -1)).reshape(-1, 8, array.shape[1])


def _sample_indices(weights: Tensor) -> Tensor:
    """Return a fixed fraction of the indices, in proportion to `weights`, by systematic sampling."""
    count, totals = int(len(weights) * _SAMPLED_CELL_FRACTION), weights.double().cumsum(0)
    positions = (torch.arange(count, device=DEVICE) + torch.rand(count, device=DEVICE)) / count
    return torch.searchsorted(totals, positions.double() * totals[-1]).clamp(max=len(weights) - 1)


def _compute_cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the mean over each voxel's eight `classes`, (..., 8), of the loss of its `logits`, (..., classes)."""
    return -logits.log_softmax(dim=-1).gather(-1, classes).mean(dim=-1)

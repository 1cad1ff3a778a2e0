"""The training set and loss of the abnormality network, whose input comes from the shipped head network."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from spaem.core.execution import ignore_progress
from spaem.core.image import AXIAL, Image
from spaem.networks.head.abnormality import compute_features, downsample_by_two
from spaem.networks.head.anatomy import classify_voxels
from spaem.networks.head.architecture import ABNORMALITY_ARCHITECTURE, VOXEL_MM
from spaem.training.head.labelmaps import LEFT, MATERIAL_STRUCTURES
from spaem.training.head.synthesis import HeadSynthesizer
from spaem.training.loop import DEVICE, use_mixed_precision
from spaem.training.unet import UNet

_MIN_CRANIUM_OVERLAP = 0.6
"""An image is skipped if the predicted cranium has a lower Dice, since inference would not recognise such a head."""
_GAIN_STD = 0.12
"""Of a random factor on each input channel, because the head network's confidence differs on real scans."""


def generate_examples(synthesizer: HeadSynthesizer) -> Iterator[np.ndarray]:
    """Yield float16 (channels + 1, k, j, i) arrays of one shape: the network's input, then the abnormal fraction."""
    affine = np.eye(4)
    affine[:3, :3] = AXIAL * VOXEL_MM
    while True:
        batch = synthesizer.draw_batch()
        for image, codes, abnormal in zip(
            *(part.cpu().numpy() for part in (batch.image, batch.codes, batch.abnormal)), strict=True
        ):
            grid, cranium = Image(image, affine), (MATERIAL_STRUCTURES > 0)[codes[0] % LEFT]
            anatomy = classify_voxels(grid, image == 0, ignore_progress)
            if anatomy is None:
                continue
            start = np.rint(grid.to_index(anatomy.grid.to_ras((0, 0, 0)))).astype(int)
            region = tuple(map(slice, start, start + anatomy.grid.shape))
            predicted = anatomy.intracranial_mask
            if 2 * (predicted & cranium[region]).sum() > _MIN_CRANIUM_OVERLAP * (predicted.sum() + cranium.sum()):
                example = np.concatenate([compute_features(anatomy), downsample_by_two(abnormal[region])[None]])
                paddings = [(0, size // 2 - used) for size, used in zip(image.shape, example.shape[1:], strict=True)]
                yield np.pad(example.astype(np.float16), [(0, 0), *paddings])


class AbnormalityModel(UNet):
    def __init__(self) -> None:
        super().__init__(ABNORMALITY_ARCHITECTURE, {"logits": (8, ABNORMALITY_ARCHITECTURE.widths[0])})
        self.layers["logits"].get_parameter("bias").data.fill_(-4)

    def compute_loss(self, examples: torch.Tensor, batch_size: int) -> torch.Tensor:
        """Return the cross-entropy of a random batch of the stacked `examples`, mirrored and shifted at random."""
        batch = examples[torch.randint(len(examples), (batch_size,), device=DEVICE)].float()
        is_mirrored, *are_shifted = torch.rand(4, batch_size, 1, 1, 1, 1, device=DEVICE) < 0.5
        batch = torch.where(is_mirrored, batch.flip(4), batch)
        for axis, is_shifted in enumerate(are_shifted, 2):
            batch = torch.where(is_shifted, batch.roll(1, axis), batch)
        inputs = batch[:, :-1] * (_GAIN_STD * torch.randn_like(batch[:, :-1, :1, :1, :1])).exp()
        with use_mixed_precision():
            logits = self(self.pad_images(inputs, 0))
        return functional.binary_cross_entropy_with_logits(logits.float(), batch[:, -1:])

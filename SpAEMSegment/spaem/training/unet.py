"""The batched PyTorch counterpart of `spaem.networks.unet`, with the same layer names and weight layout."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional

from spaem.networks.unet import Architecture


class UNet(torch.nn.Module):
    """A trainable U-Net. `output_layers` and `hidden_layers` map further layers' names to (outputs, inputs)."""

    def __init__(
        self,
        architecture: Architecture,
        output_layers: Mapping[str, tuple[int, int]],
        hidden_layers: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        super().__init__()
        self.architecture, self.output_names = architecture, tuple(output_layers)
        widths, kernel_size = architecture.widths, 9 if architecture.is_2d else 27
        sizes = {"stem": (widths[0], math.prod(architecture.patch) * architecture.input_channels)}
        for level, (width, depth) in enumerate(zip(widths, architecture.depths, strict=True)):
            sizes |= {f"encoder{level}_{index}": (width, kernel_size * width) for index in range(depth)}
        for level, (fine_width, coarse_width) in enumerate(itertools.pairwise(widths)):
            merged_width = math.prod(architecture.get_cell_shape(level + 1)) * fine_width
            sizes[f"down{level}"] = coarse_width, merged_width
            sizes[f"up{level}"] = merged_width, coarse_width
            sizes[f"decoder{level}"] = fine_width, kernel_size * fine_width
        sizes |= {**(hidden_layers or {}), **output_layers}
        self.layers = torch.nn.ModuleDict({name: torch.nn.Linear(size[1], size[0]) for name, size in sizes.items()})

    @classmethod
    def for_classes(cls, architecture: Architecture, class_count: int) -> "UNet":
        """Return a network whose only output layer gives `class_count` logits for each voxel."""
        return cls(architecture, {"logits": (math.prod(architecture.cell) * class_count, architecture.widths[0])})

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return (batch, classes, k, j, i) logits for padded (batch, channels, k, j, i) `images`."""
        outputs = self.layers["logits"](self.compute_features(self.extract_patches(images)).relu())
        return self.expand_cells(outputs).permute(0, 4, 1, 2, 3)

    def pad_images(self, images: torch.Tensor, value: float) -> torch.Tensor:
        """Return (batch, channels, k, j, i) `images` with the architecture's padding, filled with `value`."""
        return functional.pad(images, (1, 1, 1, 1, *[self.architecture.padding[0]] * 2), value=value)

    def extract_patches(self, images: torch.Tensor) -> torch.Tensor:
        """Return the (batch, k, j, i, values) window of each cell of padded (batch, channels, k, j, i) `images`."""
        for axis, (size, step) in enumerate(zip(self.architecture.patch, self.architecture.cell, strict=True), 2):
            images = images.unfold(axis, size, step)
        return images.movedim(1, -1).flatten(4)

    def compute_features(self, patches: torch.Tensor) -> torch.Tensor:
        """Return the (batch, k, j, i, channels) decoder output of each cell."""
        features, skips = self.layers["stem"](patches), []
        for level, depth in enumerate(self.architecture.depths):
            if level:
                skips.append(features)
                features = self.layers[f"down{level - 1}"](self.view_cells(features, level).flatten(4))
            for index in range(depth):
                features = self._add_convolution(f"encoder{level}_{index}", features)
            if not depth:
                features = features.relu()
        for level in reversed(range(len(skips))):
            features = skips[level] + self.expand_cells(self.layers[f"up{level}"](features.relu()), level + 1)
            features = self._add_convolution(f"decoder{level}", features)
        return features

    def view_cells(self, array: torch.Tensor, level: int = 0) -> torch.Tensor:
        """Return a (batch, 2k, 2j, 2i, channels) `array` as (batch, k, j, i, 2, 2, 2, channels)."""
        depth = self.architecture.get_cell_shape(level)[0]
        cells = array.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).unflatten(1, (-1, depth))
        return cells.permute(0, 1, 3, 5, 2, 4, 6, 7)

    def expand_cells(self, array: torch.Tensor, level: int = 0) -> torch.Tensor:
        """Return a (batch, k, j, i, 8 × channels) `array` as (batch, 2k, 2j, 2i, channels)."""
        cells = array.unflatten(4, (*self.architecture.get_cell_shape(level), -1))
        return cells.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2)

    def export_weights(self) -> dict[str, np.ndarray]:
        """Return the float16 arrays that `spaem.networks.unet.UNet` loads."""
        return {name: value.cpu().numpy().astype(np.float16) for name, value in self.layers.state_dict().items()}

    def import_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Load arrays in the layout of `export_weights`."""
        self.layers.load_state_dict({name: torch.from_numpy(np.asarray(arrays[name])) for name in arrays})

    def _add_convolution(self, name: str, features: torch.Tensor) -> torch.Tensor:
        weight, bias = (self.layers[name].get_parameter(parameter) for parameter in ("weight", "bias"))
        if self.architecture.is_2d:
            kernel = weight.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
            residual = functional.conv2d(features.relu().flatten(0, 1).permute(0, 3, 1, 2), kernel, bias, padding=1)
            return features + residual.permute(0, 2, 3, 1).reshape(features.shape)
        kernel = weight.unflatten(1, (3, 3, 3, -1)).permute(0, 4, 1, 2, 3)
        residual = functional.conv3d(features.relu().permute(0, 4, 1, 2, 3), kernel, bias, padding=1)
        return features + residual.permute(0, 2, 3, 4, 1)

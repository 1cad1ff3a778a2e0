"""A shipped model of several U-Nets, stored in one `.npz` file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spaem.networks.unet import Architecture, UNet

CALIBRATION_KEY = "calibration"


@dataclass(frozen=True)
class NetworkSpecification:
    """A U-Net with `class_count` foreground logits for each voxel of `voxel_mm`. The background's logit is zero."""

    name: str
    architecture: Architecture
    class_count: int
    voxel_mm: tuple[float, float, float]


def write_model(path: Path, weights: Mapping[NetworkSpecification, Mapping[str, np.ndarray]], calibration: str) -> None:
    """Write each network's arrays under the key `network name/array name`, and the JSON text `calibration`."""
    arrays = {f"{network.name}/{key}": array for network, arrays in weights.items() for key, array in arrays.items()}
    np.savez(path, allow_pickle=False, **arrays, **{CALIBRATION_KEY: np.array(calibration)})


def read_weights(path: Path, specification: NetworkSpecification) -> dict[str, np.ndarray]:
    """Return the arrays of one network in the model file at `path`."""
    prefix = f"{specification.name}/"
    with np.load(path) as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def read_network(path: Path, specification: NetworkSpecification) -> UNet:
    return UNet(specification.architecture, read_weights(path, specification))

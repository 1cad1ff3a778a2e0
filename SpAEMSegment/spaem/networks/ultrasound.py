"""The networks for conventional transrectal ultrasound: one for sweeps and one for stills.

Both take a scan in local coordinates (see `spaem.preprocessing.orientation`) whose 90th intensity percentile is 1.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.filters import downsample_image
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.networks.unet import Architecture, UNet
from spaem.preprocessing.intensity import normalize_gamma

BLACK_INPUT = -2
"""The input value of black, with which a network's input is padded."""
_MAX_ECHO = 3
_MARGIN_VOXELS = 2  # The black margin around a scan, into which the gland may be predicted to continue.


class Output(IntEnum):
    """The logits of each voxel. Only the still network has the last two, which are averaged over the image."""

    GLAND = 0
    SAGITTAL = 1
    UPRIGHT = 2


@dataclass(frozen=True)
class NetworkSpec:
    name: str
    architecture: Architecture
    voxel_mm: float
    output_count: int

    @property
    def weights_path(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.npz")


SWEEP = NetworkSpec("sweep", Architecture((32, 48, 64, 64), (0, 2, 2, 2)), 2.0, 1)
STILL = NetworkSpec("still", Architecture((32, 48, 64, 96), (1, 2, 2, 2), is_2d=True), 1.25, 3)


@dataclass(frozen=True, eq=False)
class Prediction:
    """The gland's `logits` on a local grid. A still also has the log-odds that it is sagittal, and upright."""

    logits: Image
    sagittal_log_odds: float = 0
    upright_log_odds: float = 0


_predictions = WeakKeyDictionary[Image, Prediction]()


def normalize_scan(scan: Image, voxel_mm: float) -> Image:
    """Return `scan` with a standard grey map, and with voxels of at least `voxel_mm`."""
    return downsample_image(scan.with_array(normalize_gamma(scan.array)), voxel_mm)


def encode_echoes(echoes: Any) -> Any:
    """Return the input for normalised `echoes`, in NumPy or in PyTorch. Usual tissue is near zero."""
    return 3 * echoes.clip(0, _MAX_ECHO) ** 0.5 + BLACK_INPUT


def predict_gland(scan: Image) -> Prediction:
    """Return the mean prediction for `scan` and its mirror image. It is cached for the lifetime of `scan`."""
    if scan not in _predictions:
        spec = STILL if scan.is_2d else SWEEP
        grid = _make_network_grid(scan, spec)
        inputs = encode_echoes(resample(normalize_scan(scan, spec.voxel_mm), grid))
        _predictions[scan] = _run_network(load_network(spec), grid.with_array(inputs))
    return _predictions[scan]


def _make_network_grid(scan: Image, spec: NetworkSpec) -> Image:
    stride = spec.architecture.stride
    shape = stride * np.ceil((scan.spacing * scan.shape / spec.voxel_mm + 2 * _MARGIN_VOXELS) / stride).astype(int)
    shape[0] = 1 if scan.is_2d else shape[0]
    affine = np.diag([*[spec.voxel_mm] * 3, 1])
    affine[:3, 3] = scan.centre - spec.voxel_mm * (shape - 1) / 2
    return Image(np.broadcast_to(False, tuple(shape)), affine)


def _run_network(network: UNet, inputs: Image) -> Prediction:
    padded = np.pad(inputs.array, np.array(network.architecture.padding)[:, None], constant_values=BLACK_INPUT)
    mirror = np.s_[..., ::-1, :, ::-1]
    logits = (network.predict_logits(padded) + network.predict_logits(padded[mirror])[mirror]) / 2
    gland_logits = inputs.with_array(logits[Output.GLAND])
    if not inputs.is_2d:
        return Prediction(gland_logits)
    sagittal = np.average(logits[Output.SAGITTAL], weights=sigmoid(gland_logits.array) + 1e-6)
    upright = np.average(logits[Output.UPRIGHT], weights=(inputs.array > BLACK_INPUT) + 1e-6)
    return Prediction(gland_logits, float(sagittal), float(upright))


@cache
def load_network(spec: NetworkSpec) -> UNet:
    with np.load(spec.weights_path) as arrays:
        return UNet(spec.architecture, arrays)

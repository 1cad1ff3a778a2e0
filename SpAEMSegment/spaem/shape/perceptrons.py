"""The boundary detector: for each stage, an ensemble of small perceptrons that read profiles along the rays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.image import Image
from spaem.preprocessing.fan import correct_attenuation
from spaem.preprocessing.intensity import compute_intensity_p90, normalize_gamma
from spaem.shape.detector import OFFSET_COUNT, STAGES, Detection, Stage, Surfaces
from spaem.shape.network import Network, forward
from spaem.shape.rays import get_rays
from spaem.shape.sampler import RaySampler

_BIAS_WIDTH = 14  # In the sampler's voxels: σ of the blur that estimates the bias field.
PROFILE_LENGTH = 28
INPUT_WIDTHS = {
    "profile": 2 * PROFILE_LENGTH,  # Brightness, then texture.
    "neighbours": 2 * PROFILE_LENGTH,  # The mean profile of the rays around.
    "unused": 2,  # Always zero. Stored networks have weights for them.
    "unsigned_direction": 2,  # The direction along the gland and across it, without its sign.
    "direction": 3,
    "radius": 1,
    "radius_residual": 1,  # The radius minus the mean shape's.
    "has_box": 1,
    "log_size": 3,  # Of the box, relative to the training organs'.
}
"""A ray's inputs and their widths, in order. Stored networks depend on it, and on the scales in `compute_inputs`."""
INPUT_COUNT = sum(INPUT_WIDTHS.values())
OUTPUT_COUNT = OFFSET_COUNT + 1
"""A ray's logits over the offsets, and then its contribution to the logit of the surface's Dice."""


def compute_inputs(stage: Stage, sampler: RaySampler, surfaces: Surfaces) -> np.ndarray:
    """Return the (surfaces, rays, `INPUT_COUNT`) inputs, each scaled to a standard deviation of about 1."""
    rays, radii, constraints = surfaces.rays, surfaces.radii, surfaces.constraints
    sample_radii = radii[..., None] + np.linspace(
        -stage.profile_range, stage.profile_range, PROFILE_LENGTH, dtype=np.float32
    )
    profiles = sampler.sample_profiles(surfaces.boxes, rays, sample_radii)
    sizes = np.abs(surfaces.boxes.half_widths[:, None]) / surfaces.mean_box.half_widths
    organ_axes = np.s_[..., :: -1 if surfaces.is_sagittal else 1]
    directions = rays.directions[organ_axes]
    values = {
        "profile": 0.5 * profiles,
        "neighbours": rays.smoothing_matrix @ profiles,
        "unused": 0,
        "unsigned_direction": 4 * np.abs(directions[:, ::2]) - 2,
        "direction": 2 * directions,
        "radius": 4 * (radii[..., None] - 1),
        "radius_residual": 6 * (radii - surfaces.mean)[..., None],
        "has_box": 2 * constraints.has_box - 1,
        "log_size": (3 * np.log(sizes) * [not rays.is_2d, 1, 1])[organ_axes],
    }
    result, start = np.empty((*radii.shape, INPUT_COUNT), np.float32), 0
    for name, width in INPUT_WIDTHS.items():
        result[..., start : start + width] = values[name]
        start += width
    return result


def compute_expected_dice(outputs: np.ndarray) -> np.ndarray:
    """Return each surface's expected Dice, from the network's (surfaces, rays, `OUTPUT_COUNT`) outputs."""
    return sigmoid(outputs[..., OFFSET_COUNT].mean(axis=-1))


@dataclass(frozen=True, eq=False)
class Perceptrons:
    """`networks` holds, for each stage, one network per fold of the training cases."""

    name: ClassVar[str] = "perceptrons-1"
    supports_sagittal: ClassVar[bool] = False

    networks: Sequence[Sequence[Network]]

    def create_sampler(self, scan: Image, voxel_mm: float) -> RaySampler:
        return RaySampler.from_image(scan, voxel_mm)

    def detect(self, stage: Stage, sampler: RaySampler, surfaces: Surfaces) -> Detection:
        inputs, networks = compute_inputs(stage, sampler, surfaces), self.networks[STAGES.index(stage)]
        outputs = np.mean([forward(network, inputs, surfaces.rays) for network in networks], axis=0)
        return Detection(outputs[..., :OFFSET_COUNT], compute_expected_dice(outputs))

    def select_member(self, fold: int) -> Self:
        return replace(self, networks=[stage and [stage[fold % len(stage)]] for stage in self.networks])

    def serialize(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays = {
            f"network_{stage}_{member}_{index}": layer.astype(np.float16)
            for stage, members in enumerate(self.networks)
            for member, network in enumerate(members)
            for index, layer in enumerate(network)
        }
        layers = [[len(network) for network in stage] for stage in self.networks]
        return {"layers": layers}, arrays

    @classmethod
    def deserialize(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        networks = [
            [
                [arrays[f"network_{stage}_{member}_{index}"].astype(np.float32) for index in range(count)]
                for member, count in enumerate(counts)
            ]
            for stage, counts in enumerate(header["layers"])
        ]
        ring = get_rays(is_2d=True)
        zeros = np.zeros((1, len(ring), INPUT_COUNT), np.float32)
        widths = {forward(network, zeros, ring).shape[2] for stage in networks for network in stage}
        if len(networks) != len(STAGES) or not all(networks) or widths != {OUTPUT_COUNT}:
            raise ValueError
        return cls(networks)


class GammaNormalizedPerceptrons(Perceptrons):
    """Normalises every scan to one grey map first."""

    name = "perceptrons-2"

    def create_sampler(self, scan: Image, voxel_mm: float) -> RaySampler:
        return RaySampler.from_image(scan.with_array(normalize_gamma(scan.array)), voxel_mm)


class BiplanePerceptrons(GammaNormalizedPerceptrons):
    """Also trained on sagittal frames."""

    name = "perceptrons-3"
    supports_sagittal = True


class BiasCorrectedPerceptrons(Perceptrons):
    """Removes the bias field first: in MRI, a coil beside the organ makes one side many times brighter."""

    name = "perceptrons-2-flattened"

    def create_sampler(self, scan: Image, voxel_mm: float) -> RaySampler:
        corrected = correct_attenuation(scan, scan.array > 0, _BIAS_WIDTH * voxel_mm)
        return RaySampler.from_image(
            scan.with_array(normalize_gamma(corrected / np.float32(compute_intensity_p90(corrected)))), voxel_mm
        )

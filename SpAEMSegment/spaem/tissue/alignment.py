"""Registration of the channels to each other, and their resampling to the first channel's grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.execution import parallel_map
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.networks.head import downsample_scan
from spaem.tissue.head_detection import BrainLocation
from spaem.tissue.inputs import resample_to_grid
from spaem.tissue.markov import CancellationCheck
from spaem.tissue.masked_region import is_brain_sized
from spaem.tissue.registration import RigidTransform, register_rigid

_MIN_DISPLACEMENT_MM = 0.5
"""A smaller motion is not applied, because interpolation would blur the channel by as much."""


@dataclass(frozen=True, eq=False)
class AlignedChannels:
    """The dictionaries have the indices of the channels that are used as keys, the reference channel first."""

    images: list[Image]
    """Every channel, with its affine moved into the first channel's space."""
    transforms: dict[int, RigidTransform | None]
    """From the reference channel. None for that channel, and where no registration was attempted."""
    arrays: dict[int, np.ndarray]
    """On the first channel's canonical grid, and NaN outside the channel's field of view."""
    flags: list[Flag]

    def transform_mask(self, mask: Image, channels: Sequence[Image]) -> Image:
        """Move `mask` with the first of the original `channels` whose grid it has, if any."""
        for original, moved in zip(channels, self.images, strict=True):
            if original.to_canonical().same_grid(mask.to_canonical()):
                return replace(mask, affine=moved.affine @ np.linalg.inv(original.affine) @ mask.affine)
        return mask


def align_channels(
    channels: Sequence[Image], reference_index: int, brain: BrainLocation, check_cancelled: CancellationCheck
) -> AlignedChannels:
    """Register each channel to the reference channel, in which `brain` was located."""
    transforms: dict[int, RigidTransform | None] = dict.fromkeys([reference_index, *range(len(channels))])
    flags = []
    for index, transform in _register_channels(channels, reference_index, brain, check_cancelled).items():
        transforms[index] = transform
        if transform is None:
            del transforms[index]
            cause = f"Channel {index + 1} could not be registered to channel {reference_index + 1}"
            flags.append(Flag(FlagCode.REGISTRATION, f"{cause}, and was not used. Check that both show the same head."))
    matrices = {
        index: transform.matrix
        for index, transform in transforms.items()
        if transform and transform.max_displacement_mm > _MIN_DISPLACEMENT_MM
    }
    images, grid = list(channels), channels[0].to_canonical()
    for index in transforms.keys() - {0}:
        matrix = matrices.get(0, np.eye(4)) @ np.linalg.inv(matrices.get(index, np.eye(4)))
        images[index] = replace(images[index], affine=matrix @ images[index].affine)
    arrays = {index: resample_to_grid(images[index], grid, check_cancelled) for index in transforms}
    return AlignedChannels(images, transforms, arrays, flags)


def _register_channels(
    channels: Sequence[Image], reference_index: int, brain: BrainLocation, check_cancelled: CancellationCheck
) -> dict[int, RigidTransform | None]:
    """Return each other channel's transform, or None if it failed. A small organ is not registered at all."""
    fixed, indices = brain.head.downsampled.image, [index for index in range(len(channels)) if index != reference_index]
    if not indices:
        return {}
    mask = resample(brain.mask, fixed, nearest=True)
    if not mask.any() or not is_brain_sized(fixed.with_array(mask)):
        return {}

    def register_channel(index: int) -> RigidTransform | None:
        image, reference_name = channels[index].to_canonical(), channels[reference_index].name
        coverage = resample(image.with_array(np.broadcast_to(True, image.shape)), fixed, nearest=True)
        if not coverage[mask].any():
            raise InputError(f"{image.name}: does not overlap the brain in {reference_name}, in physical space")
        return register_rigid(fixed, mask, downsample_scan(image).image, check_cancelled)

    return dict(zip(indices, parallel_map(register_channel, indices), strict=True))

"""The data of one fit: the voxels to classify, the normalised channels, and the tissue that is excluded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spaem.core.errors import Flag, InputError
from spaem.core.image import Image
from spaem.networks.head import Anatomy
from spaem.tissue.abnormal_tissue import AbnormalTissue, find_abnormal_tissue
from spaem.tissue.alignment import AlignedChannels
from spaem.tissue.head_detection import BrainLocation, HeadDetection, MaskSource
from spaem.tissue.inputs import resample_lesion_mask, resample_to_grid
from spaem.tissue.markov import CancellationCheck
from spaem.tissue.masked_region import Channel, MaskedRegion
from spaem.tissue.registration import RigidTransform
from spaem.tissue.settings import TissueSettings

_MAX_LESION_FRACTION = 0.4
"""A lesion mask that covers more of the brain is a brain mask or a labelmap, given by mistake."""


@dataclass(frozen=True, eq=False)
class Subject:
    """Every array is on the canonical grid of `images[0]`."""

    images: Sequence[Image]
    """All the channels, registered."""
    transforms: dict[int, RigidTransform | None]
    """See `AlignedChannels`."""
    channels: Sequence[Channel]
    """The channels that are used, the reference channel first."""
    region: MaskedRegion
    """The voxels that the fit classifies: `brain_mask` without lesions, abnormal tissue and NaN."""
    brain_mask: np.ndarray
    mask_source: MaskSource
    head: HeadDetection
    anatomy: Anatomy | None
    """The head's anatomy, if it was recognised and the classes are tissues."""
    lesion_mask: np.ndarray | None
    abnormal: AbnormalTissue | None
    """Its mask is limited to `brain_mask`, and excludes `lesion_mask`."""
    lesion_fraction_in_brain: float
    nan_count: int
    registration_flags: Sequence[Flag]

    @property
    def grid(self) -> Image:
        return self.images[0].to_canonical()


def prepare_subject(
    channels: Sequence[Image],
    aligned: AlignedChannels,
    brain: BrainLocation,
    lesions: Image | None,
    settings: TissueSettings,
    check_cancelled: CancellationCheck,
) -> Subject:
    """Select and normalise the voxels to classify. `brain` was located on the first channel's canonical grid."""
    grid, anatomy = channels[0].to_canonical(), brain.head.anatomy
    if not (settings.has_tissue_classes and brain.head.is_recognized):
        anatomy = None
    brain_mask = healthy_mask = brain.mask.array
    lesion_mask, lesion_fraction_in_brain = None, 1.0
    if lesions is not None:
        lesion_mask = resample_lesion_mask(aligned.transform_mask(lesions, channels), grid, settings, check_cancelled)
        overlap_count = np.count_nonzero(brain_mask & lesion_mask)
        if overlap_count > _MAX_LESION_FRACTION * np.count_nonzero(brain_mask):
            raise InputError(f"{lesions.name}: the lesion mask covers most of the brain; give only the lesions")
        if lesion_mask.any():
            lesion_fraction_in_brain = float(overlap_count / np.count_nonzero(lesion_mask))
        brain_mask, healthy_mask = brain_mask | lesion_mask, brain_mask & ~lesion_mask
    abnormal = find_abnormal_tissue(anatomy, grid, lesion_mask) if anatomy else None
    # A user's mask may lie wholly inside the abnormality, in order to analyse it.
    if abnormal and (remainder := healthy_mask & ~abnormal.mask).any():
        abnormal, healthy_mask = replace(abnormal, mask=abnormal.mask & healthy_mask), remainder
    elif abnormal:
        abnormal = replace(abnormal, mask=np.zeros_like(healthy_mask))

    region = MaskedRegion(grid.with_array(_exclude_nan(grid.with_array(healthy_mask), aligned, check_cancelled)))
    return Subject(
        images=aligned.images,
        transforms=aligned.transforms,
        channels=[
            region.normalize_channel(array, index, aligned.images[index].name, check_cancelled)
            for index, array in aligned.arrays.items()
        ],
        region=region,
        brain_mask=brain_mask,
        mask_source=brain.mask_source,
        head=brain.head,
        anatomy=anatomy,
        lesion_mask=lesion_mask,
        abnormal=abnormal,
        lesion_fraction_in_brain=lesion_fraction_in_brain,
        nan_count=int(np.count_nonzero(healthy_mask)) - region.voxel_count,
        registration_flags=aligned.flags,
    )


def _exclude_nan(mask: Image, aligned: AlignedChannels, check_cancelled: CancellationCheck) -> np.ndarray:
    """Return `mask` without NaN voxels. Beyond a later channel's field of view, the other channels still decide."""
    valid_mask = mask.array
    for position, (index, array) in enumerate(aligned.arrays.items()):
        check_cancelled()
        if array.dtype.kind != "f" or not (is_nan := mask.array & ~np.isfinite(array)).any():
            continue
        image = aligned.images[index]
        coverage = resample_to_grid(image.with_array(np.ones(image.shape, bool)), mask, check_cancelled, nearest=True)
        if not (coverage & mask.array).any():
            raise InputError(f"{image.name}: does not overlap the brain in {mask.name}, in physical space")
        valid_mask = valid_mask & ~(is_nan & coverage if position else is_nan)
        if not (valid_mask & ~is_nan).any():
            raise InputError(f"{image.name}: no voxel inside the mask is a number")
    return valid_mask

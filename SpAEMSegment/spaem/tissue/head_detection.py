"""Whether the reference channel shows a head, a stripped brain or neither, and which voxels to classify."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.core.grid_resampler import GridResampler
from spaem.core.image import Image
from spaem.core.morphology import dilate_mask
from spaem.core.resample import resample
from spaem.networks.head import Anatomy, DownsampledScan, downsample_scan, predict_anatomy, recognition
from spaem.networks.head.anatomy import FOREGROUND_THRESHOLD
from spaem.networks.head.components import select_border_components, select_main_component
from spaem.tissue.masked_region import find_covering_region
from spaem.tissue.settings import TissueSettings

_MIN_FOREGROUND_VOXELS = 500
"""In a smaller downsampled image, air cannot be told from tissue."""
_MIN_STRIPPED_FRACTION = 0.4
"""The fraction of the skull's position that is padding in a stripped scan. Defacing gives under 0.1."""


class MaskSource(StrEnum):
    """The values of `details["mask"]`."""

    USER = "given"
    NETWORK = "extracted"
    FOREGROUND = "foreground"


@dataclass(frozen=True, eq=False)
class HeadDetection:
    """`scan` is canonical. `anatomy` is None if it shows no cranium, or if the network was not run."""

    scan: Image
    downsampled: DownsampledScan
    anatomy: Anatomy | None
    was_searched: bool

    @cached_property
    def is_recognized(self) -> bool:
        """Whether the scan shows a human brain in a possible orientation."""
        return self.anatomy is not None and self.is_human and recognition.has_plausible_layout(self.anatomy)

    @cached_property
    def is_human(self) -> bool:
        """Whether the intracranial structures are those of a human brain, in any orientation."""
        return self.anatomy is not None and not self.scan.is_2d and recognition.has_human_structures(self.anatomy)

    @cached_property
    def has_reliable_cranium(self) -> bool:
        return self.anatomy is not None and recognition.has_reliable_cranium(self.anatomy)

    @cached_property
    def is_stripped(self) -> bool:
        if self.anatomy is None:
            return False
        dilated = dilate_mask(self.anatomy.intracranial_mask)
        skull = dilate_mask(dilated) & ~dilated
        padding_count = np.count_nonzero(self.anatomy.padding_mask & skull)
        return bool(padding_count > _MIN_STRIPPED_FRACTION * np.count_nonzero(skull))

    def extract_mask(self) -> tuple[np.ndarray, MaskSource]:
        """Return the voxels to classify, on the grid of `scan`."""
        if self.anatomy and (self.is_recognized or not self.is_stripped):
            mask, source = self._extract_cranium(self.anatomy), MaskSource.NETWORK
        else:
            mask, source = self._extract_foreground(), MaskSource.FOREGROUND
        if not mask.any():
            raise InputError(f"{self.scan.name}: no brain was found; check the image, or give a mask")
        return mask, source

    def _extract_cranium(self, anatomy: Anatomy) -> np.ndarray:
        region, mask = find_covering_region(self.scan, anatomy.grid), np.zeros(self.scan.shape, bool)
        cropped = self.scan.cropped(region)
        mask[region] = GridResampler(anatomy.grid, cropped)(anatomy.probabilities[0]) < 0.5
        if dilate_mask(anatomy.intracranial_mask, 2)[anatomy.padding_mask].any():
            mask[region] &= ~self.downsampled.find_padding(cropped)
        return mask

    def _extract_foreground(self) -> np.ndarray:
        """Return all that is neither padding nor air, without small separate objects such as fiducial markers."""
        image, padding_mask = self.downsampled.image, self.downsampled.padding_mask
        has_padding = bool(padding_mask.any())
        foreground = ~padding_mask if has_padding else ~select_border_components(image.array < FOREGROUND_THRESHOLD)
        if not foreground.any() or foreground.size < _MIN_FOREGROUND_VOXELS:
            return ~self.downsampled.normalization.is_padding(self.scan.array)
        if not self.scan.is_2d:  # In a single frame, the parts of a brain need not be connected.
            foreground = select_main_component(foreground, padding_mask)
        mask = resample(image.with_array(dilate_mask(foreground, 2 * has_padding)), self.scan, nearest=True)
        return mask & ~self.downsampled.find_padding(self.scan)


@dataclass(frozen=True, eq=False)
class BrainLocation:
    """`mask` is Boolean: the user's on the first channel's canonical grid, or else one on the grid of `head.scan`."""

    head: HeadDetection
    mask: Image
    mask_source: MaskSource


def locate_brain(
    scan: Image, user_mask: Image | None, settings: TissueSettings, progress: ProgressCallback
) -> BrainLocation:
    """Run the head network on a canonical `scan`, unless a `user_mask` leaves it nothing to contribute."""
    needs_search = user_mask is None or (settings.has_tissue_classes and not user_mask.is_2d)
    downsampled = downsample_scan(scan)
    anatomy = predict_anatomy(downsampled, progress) if needs_search else None
    head = HeadDetection(
        scan, downsampled, anatomy if anatomy and recognition.has_cranium(anatomy) else None, needs_search
    )
    if user_mask is not None:
        return BrainLocation(head, user_mask, MaskSource.USER)
    mask, source = head.extract_mask()
    return BrainLocation(head, scan.with_array(mask), source)

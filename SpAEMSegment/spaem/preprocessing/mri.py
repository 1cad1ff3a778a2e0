"""A prostate MRI in local coordinates."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from spaem.core.calibration import get_working_scale
from spaem.core.filters import downsample_image
from spaem.core.image import Image
from spaem.core.sampling import compute_quantiles, subsample_voxels
from spaem.preprocessing.orientation import compute_orientation
from spaem.preprocessing.scan import Scan

_WORKING_VOXEL_MM = (1.5, 0.5, 0.5)
_MAX_AIR_LEVEL = 0.08  # Of the bright tissue level.
_MIN_ANISOTROPY, _MIN_SLICE_MM = 1.8, 2.0


@dataclass(frozen=True, eq=False)
class MriScan(Scan):
    """The local axes are the scan's own, nearest to superior, posterior and left in the header."""

    @classmethod
    def from_mri(cls, image: Image) -> Self:
        """Intensities are not clipped, since the gland next to an endorectal coil is among the brightest voxels."""
        if image.array.dtype.kind == "f" and not np.isfinite(image.array).all():
            image = image.with_array(np.where(np.isfinite(image.array), image.array, 0))
        orientation = compute_orientation(image, scale=get_working_scale(image.to_canonical()))
        values = subsample_voxels(image.array)
        # Padding is one value, which may lie far below the darkest tissue.
        black, bright = compute_quantiles(values[values > values.min()] if np.ptp(values) else values, (0.001, 0.9))
        black = 0.0 if 0 <= black < 0.15 * bright else black
        coarse = downsample_image(orientation.grid, _WORKING_VOXEL_MM)
        array = np.maximum(coarse.array - np.float32(black), 0) / np.float32(bright - black or 1)
        return cls(orientation, False, coarse.with_array(array), np.ones(array.shape, bool), float(black))

    @property
    def has_dark_border(self) -> bool:
        """Whether air or padding lies on the left, on the right and behind, as around a head but not in a pelvis."""
        array = self.coarse.array
        return all(np.median(face) < _MAX_AIR_LEVEL for face in (array[:, :, 0], array[:, :, -1], array[:, -1]))

    @property
    def plane(self) -> str:
        """The plane of acquisition: "axial", "coronal" or "sagittal". An isotropic scan counts as axial."""
        spacing = self.orientation.grid.spacing
        has_thick_slices = spacing.max() > max(_MIN_ANISOTROPY * np.median(spacing), _MIN_SLICE_MM)
        return ("axial", "coronal", "sagittal")[int(spacing.argmax()) * bool(has_thick_slices)]

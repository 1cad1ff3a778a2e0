"""Validation of the user's channels and masks, and their resampling to one grid."""

from collections.abc import Sequence

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.core.sampling import split_into_slabs
from spaem.tissue.markov import CancellationCheck
from spaem.tissue.settings import CONTRASTS, TissueSettings


def select_reference_channel(channels: Sequence[Image], settings: TissueSettings) -> int:
    """Return the index of the channel whose stated contrast separates the tissues best."""
    if not channels:
        raise InputError("Tissue segmentation needs at least one image")
    if len(settings.contrast) > len(channels):
        raise InputError(f"Contrast: {len(settings.contrast)} are stated, which is more than there are images")
    return settings.contrast.index(min(settings.contrast, key=CONTRASTS.index))


def resample_to_grid(
    image: Image, grid: Image, check_cancelled: CancellationCheck, *, nearest: bool = False
) -> np.ndarray:
    """Return `image` on a canonical `grid`. Outside its field of view the result is NaN, or with `nearest` zero."""
    image = image.to_canonical()
    if image.same_grid(grid):
        return image.array
    image = image.with_array(np.ascontiguousarray(image.array, None if nearest else np.float32))
    result = np.empty(grid.shape, image.array.dtype)
    for slab in split_into_slabs(grid.shape):
        check_cancelled()
        target = grid.cropped((slab, slice(None), slice(None)))
        # Cropping the source keeps the cost of a slab independent of the source's size.
        corners = image.to_index(target.corners)
        starts = np.clip(np.floor(corners.min(axis=0)).astype(int) - 1, 0, np.array(image.shape) - 1)
        stops = np.maximum(np.ceil(corners.max(axis=0)).astype(int) + 2, starts + 1)
        source = image.cropped(tuple(map(slice, starts, stops)))
        result[slab] = resample(source, target, nearest=nearest, outside=0 if nearest else np.nan)
    return result


def resample_mask(mask: Image, grid: Image, check_cancelled: CancellationCheck) -> np.ndarray:
    """Return the non-zero voxels of `mask` on a canonical `grid`. Raises `InputError` if there are none."""
    is_inside = _binarize(mask.array)
    if not is_inside.any():
        raise InputError(f"{mask.name}: the mask is empty")
    is_inside = resample_to_grid(mask.with_array(is_inside), grid, check_cancelled, nearest=True)
    if not is_inside.any():
        raise InputError(f"{mask.name}: the mask does not overlap {grid.name} in physical space")
    return is_inside


def resample_lesion_mask(
    lesions: Image, grid: Image, settings: TissueSettings, check_cancelled: CancellationCheck
) -> np.ndarray:
    """Like `resample_mask`, but an empty mask is valid, since a patient may have no lesion."""
    if not settings.has_tissue_classes:
        raise InputError(f"{lesions.name}: a lesion mask needs three classes, not {settings.classes}")
    if not _binarize(lesions.array).any():
        return np.zeros(grid.shape, bool)
    return resample_mask(lesions, grid, check_cancelled)


def _binarize(array: np.ndarray) -> np.ndarray:
    return (array != 0) & ~np.isnan(array) if array.dtype.kind == "f" else array != 0

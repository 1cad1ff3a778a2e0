"""A smooth level set through the contours of a stack of slices, for surface rendering."""

import numpy as np
from scipy import ndimage

from spaem.core.image import Image, find_bounding_region

_MARGIN_MM = 4.0
_CELL_COUNT = 56  # Across the largest side. Even a cube then has under 40,000 triangles, which is 2 MB of STL.
_MIN_TAPER = 1.2  # Above one, a blunt end closes before the next slice.


def compute_smooth_field(mask: Image) -> Image:
    """Return a nearly isotropic field that is positive inside the non-empty `mask`, with rounded ends.

    Each slice gets depth × (2 × greatest depth − depth), which is r² − ρ² in a disc. That is quadratic along an
    ellipsoid's axis, so it can be interpolated between slices, where blurring the mask would leave terraces.
    """
    axis = int(mask.spacing.argmax())
    block = mask.cropped(find_bounding_region(mask.array))
    cell = float((block.spacing * block.shape).max()) / _CELL_COUNT
    pad = np.ceil(max(_MARGIN_MM, 4 * cell) / block.spacing).astype(int) + 1
    slices = np.moveaxis(np.pad(block.array != 0, np.column_stack([pad, pad])), axis, 0)
    pixel = np.delete(block.spacing, axis)
    labelled = np.flatnonzero(slices.any(axis=(1, 2)))
    field, peaks = np.zeros(slices.shape, np.float32), np.zeros(len(slices) + 1)
    for n in labelled:
        inside, outside = (ndimage.distance_transform_edt(side, pixel) for side in (slices[n], ~slices[n]))
        depth = inside - outside - np.where(slices[n], 0.5, -0.5) * pixel.mean()
        field[n], peaks[n] = depth * (2 * depth.max() - depth), depth.max() ** 2
    for n in np.setdiff1d(np.arange(len(slices)), labelled):
        nearest = labelled[np.abs(labelled - n).argmin()]
        taper = max(peaks[nearest + np.sign(nearest - n)] - peaks[nearest], _MIN_TAPER * peaks[nearest])
        field[n] = field[nearest] - taper * abs(n - nearest)
    field = np.moveaxis(field, 0, axis)
    steps = cell / block.spacing
    field = ndimage.gaussian_filter(field, np.where(steps > 1, steps / 2, 0), mode="nearest")
    shape = np.floor((np.array(field.shape) - 1) / steps).astype(int) + 1
    field = ndimage.affine_transform(field, steps, output_shape=tuple(shape), order=1, mode="nearest")
    affine = block.affine * [*steps, 1]
    affine[:3, 3] = block.to_ras(-pad)
    # Half a slice step rounds the creases that linear interpolation leaves at each slice.
    return Image(ndimage.gaussian_filter(field, max(1, 0.5 / steps[axis]), mode="nearest"), affine, mask.name)

"""The part of an ultrasound image that holds echoes, and the correction of their attenuation."""

import numpy as np

from spaem.core.image import Image
from spaem.core.morphology import dilate_in_frames, label_connected_components
from spaem.core.resample import resample
from spaem.preprocessing.amplitude import AmplitudeImage
from spaem.preprocessing.intensity import compute_intensity_p90

_BLACK_THRESHOLD = 0.015  # Of the 90th percentile: above the ripple that JPEG leaves in a black border.


def find_slice_axis(image: Image) -> int:
    """Return the axis across the acquired frames: the one of length one, or else the coarsest."""
    return image.shape.index(1) if image.is_2d else int(np.argmax(image.spacing * [1.05, 1, 1]))


def find_fan(image: Image) -> np.ndarray:
    """Return the mask of the largest foreground component, without thin marks and with holes filled. Black is 0."""
    slice_axis, foreground = find_slice_axis(image), image.array > _BLACK_THRESHOLD * compute_intensity_p90(image.array)
    components, sizes = label_connected_components(~dilate_in_frames(~foreground, slice_axis))
    if not sizes.any():
        return foreground
    # A dropped frame cuts a sweep in two, so any component of comparable size belongs to it.
    fan = dilate_in_frames((sizes > sizes.max() / 8)[components], slice_axis)
    gaps, sizes = label_connected_components(~fan, slice_axis)
    is_open_gap = np.zeros(len(sizes), bool)
    for axis in {0, 1, 2} - {slice_axis}:
        is_open_gap[gaps.take([0, -1], axis)] = True
    return fan | ~is_open_gap[gaps]


def correct_attenuation(image: Image, fan: np.ndarray, sigma_mm: float) -> np.ndarray:
    """Return `image` divided by its Gaussian blur of `sigma_mm`, taken inside the `fan` (section 4.1)."""
    return image.array * resample(AmplitudeImage(image, fan).compute_attenuation_gain(sigma_mm), image)

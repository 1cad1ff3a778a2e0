"""The mask of abnormal tissue: tumours, infarcts, resection cavities and signal voids."""

from dataclasses import dataclass

import numpy as np

from spaem.core.grid_resampler import GridResampler
from spaem.core.image import Image, find_bounding_region
from spaem.core.morphology import dilate_mask, label_connected_components
from spaem.core.resample import resample
from spaem.networks.head import Anatomy
from spaem.networks.head.abnormality import downsample_by_two, predict_abnormality
from spaem.networks.head.pose import compute_centroid
from spaem.networks.head.structures import STRUCTURE_INDEX
from spaem.tissue.masked_region import find_covering_region

_OUTLINE_PROBABILITY = 0.3
"""Below one half, because tissue that is wrongly left in a structure is the worse error."""
_MIN_CORE_ML, _MIN_CORE_PROBABILITY = 3.0, 0.8
"""An abnormality is a component of that outline which has at least this volume at this probability."""
_MIN_BILATERAL_FRACTION, _MIN_BILATERAL_CORE_ML = 0.25, 25.0
"""An unfamiliar contrast misleads the network equally on both sides, so a core that spans them must be larger."""
_VENTRICLE_GAIN = 6
"""Extends an outline, but not a core, into the part of a cavity that the head network takes for ventricle."""
_MIN_OUTLINED_FRACTION = 0.3
"""If a user's lesion mask covers this much of an abnormality's core, that mask replaces the detected outline."""
_MAX_EXTRACRANIAL_ML = 3


@dataclass(frozen=True, eq=False)
class AbnormalTissue:
    mask: np.ndarray
    """On the scan's canonical grid."""
    hides_cranium: bool
    """Whether it extends beyond the predicted cranium, as a signal void does, which is therefore too small."""


def find_abnormal_tissue(anatomy: Anatomy, grid: Image, lesion_mask: np.ndarray | None) -> AbnormalTissue | None:
    """Return the abnormalities that `lesion_mask` does not outline, or None. `lesion_mask` is on `grid`."""
    probability = predict_abnormality(anatomy)
    is_core, voxel_ml = probability.array > _MIN_CORE_PROBABILITY, probability.voxel_mm3 / 1000
    ventricle = downsample_by_two(anatomy.probabilities[STRUCTURE_INDEX["Lateral ventricle"]])
    probability = probability.with_array(np.minimum(probability.array * (1 + _VENTRICLE_GAIN * ventricle), 1))
    components, sizes = label_connected_components(probability.array > _OUTLINE_PROBABILITY)
    core_sizes = np.bincount(components[is_core], minlength=len(sizes))
    is_right = _is_right_of_midline(anatomy, probability.to_ras(np.argwhere(is_core)))
    right_sizes = np.bincount(components[is_core][is_right], minlength=len(sizes))
    is_bilateral = np.minimum(right_sizes, core_sizes - right_sizes) > _MIN_BILATERAL_FRACTION * core_sizes
    is_accepted = core_sizes * voxel_ml >= np.where(is_bilateral, _MIN_BILATERAL_CORE_ML, _MIN_CORE_ML)
    if lesion_mask is not None and is_accepted.any():
        is_outlined = resample(grid.with_array(lesion_mask), probability, nearest=True)
        outlined_sizes = np.bincount(components[is_core & is_outlined], minlength=len(sizes))
        is_accepted &= outlined_sizes < _MIN_OUTLINED_FRACTION * core_sizes
    if not is_accepted.any():
        return None
    accepted = is_accepted[components]
    source = probability.with_array(probability.array * dilate_mask(accepted)).cropped(
        find_bounding_region(accepted, 1)
    )
    region, mask = find_covering_region(grid, source), np.zeros(grid.shape, bool)
    mask[region] = GridResampler(source, grid.cropped(region))(source.array) > _OUTLINE_PROBABILITY
    cranium = resample(anatomy.grid.with_array(dilate_mask(anatomy.intracranial_mask)), probability, nearest=True)
    return AbnormalTissue(mask, bool(np.count_nonzero(accepted & ~cranium) * voxel_ml > _MAX_EXTRACRANIAL_ML))


def _is_right_of_midline(anatomy: Anatomy, points: np.ndarray) -> np.ndarray:
    """Classify (n, 3) RAS `points` by the plane between the hemispheres, since the predicted side fails in a cavity."""
    hemispheres = [anatomy.intracranial_mask & (anatomy.right_hemisphere == is_right) for is_right in (False, True)]
    if not (len(points) and all(mask.any() for mask in hemispheres)):
        return np.zeros(len(points), bool)
    left, right = (anatomy.grid.to_ras(compute_centroid(mask)) for mask in hemispheres)
    return (points - (left + right) / 2) @ (right - left) > 0

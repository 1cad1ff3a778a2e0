"""Whether a predicted anatomy is that of a human head. The network labels part of almost any scan as brain."""

import numpy as np

from spaem.core.image import Image
from spaem.networks.head.anatomy import Anatomy, predict_anatomy
from spaem.networks.head.downsampling import downsample_scan
from spaem.networks.head.pose import MAX_ROTATION_DEGREES, compute_centroid, compute_rotation_degrees
from spaem.networks.head.structures import STRUCTURE_INDEX

_MAX_EXTRACRANIAL_PROBABILITY = 0.075
"""The mean within the predicted cranium. Heads have about 0.02, and other scans 0.04 or more."""
_MIN_STRUCTURE_PROBABILITY = 0.66
"""The mean probability of the most probable structure: 0.7 to 0.85 in heads, and under 0.65 in a pelvis."""
_LANDMARKS = ("Thalamus", "Caudate", "Putamen", "Hippocampus", "Cerebellar cortex", "Brainstem")
_MIN_LANDMARK_PROBABILITY = 0.6
"""The mean probability of `_LANDMARKS` in their own voxels. Real brains have 0.8 or more."""
_MIN_LANDMARK_VOXELS = 500
"""With fewer, as in a slab through the top of a brain, the landmarks are not tested."""
_MIN_HEAD_MM3 = 400_000
"""A smaller predicted cranium, such as one around a bladder, does not show that a scan is of a head."""
_MIN_CEREBELLUM_FRACTION = 0.035
"""Of the brain's volume, which is about a third of the normal fraction."""


def is_head(image: Image) -> bool:
    """Return whether a 3D `image`, in any voxel order, is an MRI of a human head or of a stripped brain."""
    anatomy = None if image.is_2d else predict_anatomy(downsample_scan(image.to_canonical()))
    if anatomy is None or np.count_nonzero(anatomy.intracranial_mask) * anatomy.grid.voxel_mm3 < _MIN_HEAD_MM3:
        return False
    return has_cranium(anatomy) and has_human_structures(anatomy)


def has_cranium(anatomy: Anatomy) -> bool:
    extracranial = anatomy.probabilities[0][anatomy.intracranial_mask]
    return bool(extracranial.size and extracranial.mean() < _MAX_EXTRACRANIAL_PROBABILITY)


def has_reliable_cranium(anatomy: Anatomy) -> bool:
    """Return whether the cranium can serve as a mask, even if the structures in it are not recognised."""
    return bool(anatomy.most_probable[1][anatomy.intracranial_mask].mean() > _MIN_STRUCTURE_PROBABILITY)


def has_human_structures(anatomy: Anatomy) -> bool:
    """Return whether the intracranial structures are those of a human brain, in any orientation."""
    if not has_reliable_cranium(anatomy):
        return False
    structures, probabilities = anatomy.most_probable
    landmarks = probabilities[np.isin(list(STRUCTURE_INDEX), _LANDMARKS).take(structures)]
    return len(landmarks) < _MIN_LANDMARK_VOXELS or bool(landmarks.mean() > _MIN_LANDMARK_PROBABILITY)


def has_plausible_layout(anatomy: Anatomy) -> bool:
    """Return whether a whole brain has a cerebellum, a possible rotation, and its caudates anterior to its thalami."""
    if anatomy.pose is None:
        return True
    cerebellum, thalamus, caudate = (
        anatomy.probabilities[STRUCTURE_INDEX[name]] for name in ("Cerebellar cortex", "Thalamus", "Caudate")
    )
    return bool(
        compute_rotation_degrees(anatomy.pose) < MAX_ROTATION_DEGREES
        and (compute_centroid(thalamus) - compute_centroid(caudate)) @ anatomy.pose[:, 1] > 0
        and cerebellum.sum() > _MIN_CEREBELLUM_FRACTION * anatomy.tissue_probabilities[1:].sum()
    )

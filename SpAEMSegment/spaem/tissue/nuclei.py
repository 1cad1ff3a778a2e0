"""The deep grey matter structures on the scan's grid.

Intensity alone cannot delimit them: the lateral thalamus is as bright as white matter, and a voxel of mixed CSF and
white matter beside the hippocampus looks grey. The anatomy therefore restricts the tissues in and around them.
"""

from dataclasses import dataclass

import numpy as np

from spaem.core.grid_resampler import GridResampler
from spaem.core.image import Image, Region, find_bounding_region
from spaem.core.morphology import dilate_mask
from spaem.networks.head import Anatomy
from spaem.networks.head.anatomy import find_maximum
from spaem.networks.head.structures import NUCLEI, NUCLEUS_SLICE, STRUCTURE_INDEX
from spaem.tissue.masked_region import find_covering_region

_MARGIN_VOXELS = 2
"""In the anatomy's voxels."""
_MAX_CORTEX_PROBABILITY = 0.25
"""Where the margin is more likely than this to be cortex, it may be grey matter."""
_MIN_NUCLEUS_PROBABILITY = 0.4
_MYELINATED_NUCLEI = ("Thalamus", "Pallidum")
"""Their intensity overlaps that of white matter."""


@dataclass(frozen=True, eq=False)
class NucleusLabels:
    """Arrays for a `window` of the masked region."""

    window: Region
    structures: np.ndarray
    """The uint8 index in `STRUCTURES` of the nucleus that a voxel belongs to if it is grey matter, or zero."""
    excluded_tissues: np.ndarray
    """(3, *window shape): whether a voxel cannot be CSF, grey matter and white matter."""


def label_nuclei(anatomy: Anatomy, grid: Image) -> NucleusLabels | None:
    """Return the nuclei on `grid`, which has the anatomy's axes, or None if the scan does not include them."""
    indices = anatomy.most_probable[0]
    is_nucleus = (indices >= NUCLEUS_SLICE.start) & (indices < NUCLEUS_SLICE.stop)
    if not is_nucleus.any():
        return None
    region = find_bounding_region(is_nucleus, _MARGIN_VOXELS + 1)
    source, probabilities = anatomy.grid.cropped(region), anatomy.probabilities[:, *region]
    cortex = probabilities[STRUCTURE_INDEX["Cortex"]] + probabilities[STRUCTURE_INDEX["Cerebellar cortex"]]
    is_near = dilate_mask(is_nucleus[region], _MARGIN_VOXELS) & (cortex < _MAX_CORTEX_PROBABILITY)
    window = find_covering_region(grid, source)
    resampler = GridResampler(source, grid.cropped(window))
    nuclei = resampler(probabilities[NUCLEUS_SLICE])
    nucleus = probabilities[NUCLEUS_SLICE].sum(axis=0)
    # Half of the tissue, and not of the voxel: intensity finds the boundary with CSF better than the network does.
    tissue = anatomy.tissue_probabilities[1:, *region].sum(axis=0)
    is_inside = (resampler(nucleus - tissue / 2) > 0) & (resampler(nucleus) > _MIN_NUCLEUS_PROBABILITY)
    nucleus_indices = find_maximum(nuclei)[0]
    is_myelinated = np.isin(NUCLEI, _MYELINATED_NUCLEI).take(nucleus_indices) & is_inside
    excluded = np.array([np.zeros_like(is_inside), (resampler(is_near) > 0.5) & ~is_inside, is_myelinated])
    return NucleusLabels(window, (nucleus_indices + np.uint8(NUCLEUS_SLICE.start)) * is_inside, excluded)

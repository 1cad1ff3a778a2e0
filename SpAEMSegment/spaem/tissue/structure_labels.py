"""The division of the three tissues into structures, and the regions whose volumes are reported."""

import numpy as np

from spaem.core.execution import parallel_map
from spaem.core.image import Image, find_bounding_region
from spaem.core.resample import resample
from spaem.core.sampling import split_into_slabs
from spaem.networks.head import Anatomy
from spaem.networks.head.anatomy import find_maximum
from spaem.networks.head.structures import GREY, NUCLEI, STRUCTURE_INDEX, STRUCTURES, TISSUE_SLICES
from spaem.tissue.masked_region import MaskedRegion
from spaem.tissue.nuclei import NucleusLabels

REGIONS = {
    "Cortex": ("Cortex",),
    "Cerebral white matter": ("White matter",),
    "Lateral ventricle": ("Lateral ventricle",),
    "Thalamus": ("Thalamus",),
    "Caudate": ("Caudate",),
    "Putamen": ("Putamen",),
    "Pallidum": ("Pallidum",),
    "Hippocampus": ("Hippocampus",),
    "Amygdala": ("Amygdala",),
    "Cerebellum": ("Cerebellar cortex", "Cerebellar white matter"),
    "Brainstem": ("Brainstem",),
    "Accumbens": ("Accumbens",),
    "Ventral diencephalon": ("Ventral diencephalon",),
    "Cerebellar cortex": ("Cerebellar cortex",),
    "Cerebellar white matter": ("Cerebellar white matter",),
    "Third ventricle": ("Third ventricle",),
    "Fourth ventricle": ("Fourth ventricle",),
}
"""The structures that make up each reported region."""
_LABEL_VALUES = np.array([(structure.left, structure.right) for structure in STRUCTURES], np.uint8)
_DEFAULT_STRUCTURE_BIAS = np.float32(0.01)
"""A voxel of a tissue that the network did not predict there gets that tissue's default structure."""


def label_structures(
    labels: Image, anatomy: Anatomy, nuclei: NucleusLabels | None, masked_region: MaskedRegion
) -> np.ndarray:
    """Return FreeSurfer's label value for each voxel of the canonical tissue `labels`. Abnormal tissue gets zero."""
    result = np.zeros(labels.shape, np.uint8)
    if not labels.array.any():
        return result
    region = find_bounding_region(labels.array)
    tissues, output = labels.cropped(region), result[region]
    mapping = np.linalg.solve(anatomy.grid.affine, tissues.affine)
    slices, rows, columns = (
        np.floor(mapping[axis, 3] + mapping[axis, axis] * np.arange(size) + 0.499).astype(np.intp)
        for axis, size in enumerate(tissues.shape)
    )
    candidates = _select_label_values(anatomy).take(columns, axis=3, mode="clip").take(rows, axis=2, mode="clip")

    def fill_slab(slab: slice) -> None:
        for tissue, values in enumerate(candidates, 1):
            output[slab] += values.take(slices[slab], axis=0, mode="clip") * (tissues.array[slab] == tissue)

    parallel_map(fill_slab, split_into_slabs(tissues.shape))
    if nuclei:
        indices = np.argwhere(nuclei.structures)
        grid = masked_region.grid.cropped(nuclei.window)
        is_right = resample(anatomy.grid.with_array(anatomy.right_hemisphere), grid, nearest=True)[*indices.T]
        values = _LABEL_VALUES[nuclei.structures[*indices.T], is_right.view(np.uint8)]
        indices = np.clip(
            indices + np.rint(labels.to_index(grid.to_ras((0, 0, 0)))).astype(int), 0, np.subtract(labels.shape, 1)
        )
        is_grey = labels.array[*indices.T] == GREY
        result[*indices[is_grey].T] = values[is_grey]
    return result


def count_region_voxels(structure_labels: np.ndarray, *, has_sides: bool) -> dict[str, tuple[int, ...]]:
    """Return each region's left and right voxel counts, or one count for a midline region or unknown sides."""
    histogram = np.bincount(structure_labels[structure_labels > 0], minlength=256)
    counts = {}
    for name, structure_names in REGIONS.items():
        left, right = _LABEL_VALUES[[STRUCTURE_INDEX[structure] for structure in structure_names]].T
        sides = (left, right) if has_sides and (left != right).any() else (np.union1d(left, right),)
        counts[name] = tuple(int(histogram[values].sum()) for values in sides)
    return counts


def _select_label_values(anatomy: Anatomy) -> np.ndarray:
    """Return (3, *anatomy.grid.shape): each voxel's label value if it is CSF, grey or white matter, without nuclei."""
    result = []
    for tissue_slice in TISSUE_SLICES:
        default, *others = [
            index for index in range(len(STRUCTURES))[tissue_slice] if STRUCTURES[index].name not in NUCLEI
        ]
        maps = [
            anatomy.probabilities[default] + _DEFAULT_STRUCTURE_BIAS,
            *(anatomy.probabilities[index] for index in others),
        ]
        result.append(_LABEL_VALUES[[default, *others]].take(2 * find_maximum(maps)[0] + anatomy.right_hemisphere))
    return np.array(result)

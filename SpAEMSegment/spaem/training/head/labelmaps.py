"""Conversion of whole-head labelmaps, in FreeSurfer's label values, to the materials of a synthetic image.

A material is a part of a structure, or of the rest of the head, that has its own signal intensity.
"""

from dataclasses import dataclass

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image, find_bounding_region
from spaem.core.morphology import dilate_mask
from spaem.networks.head.structures import STRUCTURE_INDEX, STRUCTURES

_EXTRACRANIAL_LABELS = {
    "Soft tissue": (507,), "Fat": (), "Skin": (511,), "Bone": (515,), "Marrow": (516,), "Eye": (506,),
    "Mucosa": (509,), "Nerve": (85, 508, 512), "Vein": (514,), "Artery": (502, 530), "Spinal CSF": (),
}  # fmt: skip
_PARENT_STRUCTURES = {
    "Choroid plexus": "Lateral ventricle",
    "Deep white matter": "White matter",
    "Periventricular white matter": "White matter",
    "Perinuclear white matter": "White matter",
    "Claustrum": "White matter",
    "Lateral thalamus": "Thalamus",
    "Outer CSF": "CSF",
    "Dura": "CSF",
}
_EXTRA_LABELS = {
    "Choroid plexus": ((136, 137), (163, 164)),
    "Deep white matter": ((30,), (62,)),
    "Lateral ventricle": ((5,), (44,)),
    "CSF": ((72,), ()),
    "Lesion": ((25,), (57,)),
}
"""The left and right label values of a material, in addition to those in `STRUCTURES`."""

MATERIALS = {name: index for index, name in enumerate([*STRUCTURE_INDEX, *_PARENT_STRUCTURES, *_EXTRACRANIAL_LABELS])}
MATERIAL_STRUCTURES = np.array([STRUCTURE_INDEX.get(_PARENT_STRUCTURES.get(name, name), 0) for name in MATERIALS])
"""The index in `STRUCTURES` of each material."""
LEFT, RIGHT = 64, 128
"""A voxel's code is its material index, plus one of these if it lies in a hemisphere."""
_SCALP_FAT_MM = 6
_SULCAL_CSF_MM = 2
_PERIVENTRICULAR_MM = 5
_LATERAL_THALAMUS_MM = 3


@dataclass(frozen=True, eq=False)
class MaterialMap:
    """`codes` is uint8 on a canonical 1 mm grid with a border of air. `centre` is the (3,) index of the thalami."""

    codes: np.ndarray
    centre: np.ndarray


def convert_labelmap(labels: Image) -> MaterialMap:
    """Return the materials of a 1 mm whole-head labelmap. Those without a label value are derived by distance."""
    array = labels.to_canonical().array.astype(np.int16)
    if not np.allclose(labels.spacing, 1, atol=0.05) or not np.isin([10, 16, 24, 515], array[::2, ::2, ::2]).all():
        raise InputError(f"{labels.name}: expected a whole head at 1 mm, in FreeSurfer's numbers with 515 for bone")
    codes = np.pad(_build_code_table().take(array[find_bounding_region(array > 0)], mode="clip"), 2)
    _subdivide_csf(codes)
    _assign_material(codes, _select(codes, "Soft tissue") & dilate_mask(_select(codes, "Skin"), _SCALP_FAT_MM), "Fat")
    _subdivide_brain(codes[find_bounding_region(_select(codes, "White matter"), 2)])
    return MaterialMap(codes, np.argwhere(_select(codes, "Thalamus", "Lateral thalamus")).mean(axis=0))


def _select(codes: np.ndarray, *names: str) -> np.ndarray:
    materials = codes & np.uint8(LEFT - 1)
    return np.logical_or.reduce([materials == MATERIALS[name] for name in names])


def _assign_material(codes: np.ndarray, mask: np.ndarray, name: str) -> None:
    codes[mask] = codes[mask] & np.uint8(LEFT | RIGHT) | np.uint8(MATERIALS[name])


def _subdivide_csf(codes: np.ndarray) -> None:
    csf = _select(codes, "CSF")
    brain = (MATERIAL_STRUCTURES > 0)[codes & np.uint8(LEFT - 1)] & ~csf
    _assign_material(codes, csf & ~dilate_mask(brain, _SULCAL_CSF_MM), "Outer CSF")
    _assign_material(codes, csf & ~dilate_mask(brain) & dilate_mask(_select(codes, "Bone", "Marrow", "Vein")), "Dura")
    spinal = _select_below_foramen(csf, _select(codes, "Brainstem"))
    _assign_material(codes, spinal & ~dilate_mask(_select(codes, "Cerebellar cortex"), 4), "Spinal CSF")


def _subdivide_brain(codes: np.ndarray) -> None:
    """Add the materials that make real boundaries less sharp than the labels, and the nuclei look larger."""
    white, cortex, putamen = (_select(codes, name) for name in ("White matter", "Cortex", "Putamen"))
    ventricle = _select(codes, "Lateral ventricle")
    nuclei = putamen | _select(codes, "Caudate", "Hippocampus", "Amygdala", "Accumbens")
    capsule = white | _select(codes, "Ventral diencephalon")
    lateral = _select(codes, "Thalamus") & dilate_mask(capsule, _LATERAL_THALAMUS_MM)
    _assign_material(
        codes, lateral & ~dilate_mask(ventricle | _select(codes, "Third ventricle"), 2), "Lateral thalamus"
    )
    deep = white & ~dilate_mask(cortex, 2)
    _assign_material(codes, deep, "Deep white matter")
    _assign_material(codes, deep & dilate_mask(ventricle, _PERIVENTRICULAR_MM), "Periventricular white matter")
    _assign_material(codes, white & dilate_mask(nuclei), "Perinuclear white matter")
    claustrum = (
        white & dilate_mask(putamen, 4) & ~dilate_mask(putamen, 2) & dilate_mask(cortex, 7) & ~dilate_mask(cortex)
    )
    _assign_material(codes, claustrum, "Claustrum")


def _build_code_table() -> np.ndarray:
    """Return the code of each label value."""
    table = np.zeros(1000, np.uint8)
    labels = {item.name: ((item.left,), (item.right,)) for item in STRUCTURES if item.name != "Lesion"}
    for name, (left, right) in [*labels.items(), *_EXTRA_LABELS.items()]:
        is_paired = bool(right) and left != right
        table[list(left)], table[list(right)] = (MATERIALS[name] + is_paired * side for side in (LEFT, RIGHT))
    for name, values in _EXTRACRANIAL_LABELS.items():
        table[list(values)] = MATERIALS[name]
    return table


def _select_below_foramen(mask: np.ndarray, brainstem: np.ndarray) -> np.ndarray:
    """Return the part of `mask` below the plane through the inferior end of the medulla."""
    stem, points = np.argwhere(brainstem), np.argwhere(mask)
    inferior = stem[stem[:, 0] <= np.quantile(stem[:, 0], 0.05)].mean(axis=0) - stem.mean(axis=0)
    below = np.zeros_like(mask)
    below[tuple(points[points @ inferior > np.quantile(stem @ inferior, 0.998)].T)] = True
    return below

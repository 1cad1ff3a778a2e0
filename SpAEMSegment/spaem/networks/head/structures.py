"""The classes of the head network."""

from dataclasses import dataclass

CSF, GREY, WHITE = 1, 2, 3
"""The label values of the tissues."""


@dataclass(frozen=True)
class Structure:
    """`left` and `right` are FreeSurfer's label values, which are equal for a midline structure."""

    name: str
    tissue: int
    left: int
    right: int


STRUCTURES = (
    Structure("Outside", 0, 0, 0),
    Structure("CSF", CSF, 24, 24),
    Structure("Lateral ventricle", CSF, 4, 43),
    Structure("Third ventricle", CSF, 14, 14),
    Structure("Fourth ventricle", CSF, 15, 15),
    Structure("Cortex", GREY, 3, 42),
    Structure("Cerebellar cortex", GREY, 8, 47),
    Structure("Thalamus", GREY, 10, 49),
    Structure("Caudate", GREY, 11, 50),
    Structure("Putamen", GREY, 12, 51),
    Structure("Pallidum", GREY, 13, 52),
    Structure("Hippocampus", GREY, 17, 53),
    Structure("Amygdala", GREY, 18, 54),
    Structure("Accumbens", GREY, 26, 58),
    Structure("White matter", WHITE, 2, 41),
    Structure("Lesion", WHITE, 2, 41),
    Structure("Cerebellar white matter", WHITE, 7, 46),
    Structure("Ventral diencephalon", WHITE, 28, 60),
    Structure("Brainstem", WHITE, 16, 16),
)
"""In the order of the head network's outputs, which groups them by tissue."""
STRUCTURE_INDEX = {structure.name: index for index, structure in enumerate(STRUCTURES)}
STRUCTURE_TISSUES = [structure.tissue for structure in STRUCTURES]
TISSUE_SLICES = [
    slice(STRUCTURE_TISSUES.index(tissue), STRUCTURE_TISSUES.index(tissue) + STRUCTURE_TISSUES.count(tissue))
    for tissue in (CSF, GREY, WHITE)
]
"""The indices of each tissue's structures. The first of each is the tissue's default structure."""
STRUCTURE_NAMES_BY_LABEL = dict(
    sorted(
        (value, structure.name if structure.left == structure.right else f"{side} {structure.name.lower()}")
        for structure in STRUCTURES[1:]
        for side, value in (("Left", structure.left), ("Right", structure.right))
        if structure.name != "Lesion"
    )
)
"""The classes of a structure labelmap. White matter lesions are labelled as white matter."""
NUCLEI = ("Thalamus", "Caudate", "Putamen", "Pallidum", "Hippocampus", "Amygdala", "Accumbens")
NUCLEUS_SLICE = slice(STRUCTURE_INDEX[NUCLEI[0]], STRUCTURE_INDEX[NUCLEI[-1]] + 1)

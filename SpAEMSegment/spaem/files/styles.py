"""The colour and terminology of a segment, which are the same in a file, in a scene and in DICOM."""

from dataclasses import dataclass
from typing import NamedTuple

from spaem.files.names import split_words


class Concept(NamedTuple):
    """A coded concept, by default from SNOMED CT."""

    value: str
    meaning: str
    scheme: str = "SCT"


ANATOMICAL_STRUCTURE = Concept("123037004", "Anatomical Structure")
TISSUE = Concept("85756007", "Tissue")
ALTERED_STRUCTURE = Concept("49755003", "Morphologically Altered Structure")
RT_TARGET = Concept("130041", "RT Target", "DCM")
PROSTATE = Concept("41216001", "Prostate")
PERIPHERAL_ZONE = Concept("279706003", "Peripheral zone of the prostate")
TRANSITION_ZONE = Concept("399384005", "Transition zone of the prostate")
BRAIN = Concept("12738006", "Brain")
CTV = Concept("228792002", "CTV")
GTV = Concept("228791009", "GTV")
PTV = Concept("228793007", "PTV")

_LATERALITIES = {"left": Concept("7771000", "Left"), "right": Concept("24028007", "Right")}
_FALLBACK_COLOURS = (
    (128, 174, 128), (241, 214, 145), (177, 122, 101), (111, 184, 210), (216, 101, 79), (192, 104, 188),
)  # fmt: skip


@dataclass(frozen=True)
class _Term:
    """`colour` is RGB from 0 to 255, or None for one that depends on the label value."""

    names: tuple[str, ...]
    concept: Concept
    colour: tuple[int, int, int] | None = None
    category: Concept = ANATOMICAL_STRUCTURE


# The colours stand out on a grey scan and from each other, also with a colour vision deficiency.
_TERMS = (
    _Term(("prostate",), PROSTATE, (80, 255, 110)),
    _Term(("peripheral zone", "pz"), PERIPHERAL_ZONE, (30, 170, 255)),
    _Term(("transition zone", "tz"), TRANSITION_ZONE, (255, 170, 30)),
    _Term(("urethra",), Concept("13648007", "Urethra"), (255, 240, 60)),
    _Term(("rectum",), Concept("34402009", "Rectum"), (190, 130, 90)),
    _Term(("bladder",), Concept("89837001", "Bladder"), (222, 154, 132)),
    _Term(("seminal vesicle", "seminal vesicles"), Concept("64739004", "Seminal Vesicle"), (245, 172, 147)),
    _Term(("lesion", "lesions"), Concept("52988006", "Lesion"), (255, 70, 200), ALTERED_STRUCTURE),
    _Term(("abnormal tissue", "abnormal"), ALTERED_STRUCTURE, (230, 40, 90), ALTERED_STRUCTURE),
    _Term(("target volume", "ptv"), PTV, (255, 60, 60), RT_TARGET),
    _Term(("ctv",), CTV, (255, 120, 120), RT_TARGET),
    _Term(("gtv",), GTV, (200, 30, 30), RT_TARGET),
    _Term(("csf", "cerebrospinal fluid"), Concept("280371009", "Brain cerebrospinal fluid pathway"), (30, 120, 255)),
    _Term(("grey matter", "gray matter"), Concept("389081007", "Gray Matter"), (235, 110, 20)),
    _Term(("white matter",), Concept("389080008", "White Matter"), (255, 250, 190)),
    _Term(("brain", "brain mask"), BRAIN, (250, 250, 225)),
    _Term(("intracranial",), Concept("128319008", "Intracranial structure")),
    _Term(("ventricles",), Concept("35764002", "Brain ventricle")),
    _Term(("lateral ventricle", "lateral ventricles"), Concept("66720007", "Lateral ventricle")),
    _Term(("inferior lateral ventricle", "temporal horn"), Concept("53118009", "Inferior Horn of Lateral Ventricle")),
    _Term(("third ventricle",), Concept("49841001", "Third ventricle")),
    _Term(("fourth ventricle",), Concept("35918002", "Fourth ventricle")),
    _Term(("cortex", "cerebral cortex"), Concept("40146001", "Cerebral cortex")),
    _Term(("cerebral white matter",), Concept("68523003", "Cerebral White Matter")),
    _Term(("cerebellum",), Concept("113305005", "Cerebellum")),
    _Term(("cerebellar cortex",), Concept("25991003", "Cerebellar Cortex")),
    _Term(("cerebellar white matter",), Concept("33060004", "Cerebellar white matter")),
    _Term(("thalamus",), Concept("42695009", "Thalamus")),
    _Term(("caudate",), Concept("11000004", "Caudate nucleus")),
    _Term(("putamen",), Concept("89278009", "Putamen")),
    _Term(("pallidum",), Concept("14738005", "Globus pallidus")),
    _Term(("hippocampus",), Concept("5366008", "Hippocampus")),
    _Term(("amygdala",), Concept("4958002", "Amygdala")),
    _Term(("accumbens",), Concept("427667007", "Nucleus accumbens")),
    _Term(("ventral diencephalon",), Concept("110700", "Ventral Diencephalon", "DCM")),
    _Term(("brainstem", "brain stem"), Concept("119238007", "Brain stem")),
)
_TERMS_BY_NAME = {name: term for term in _TERMS for name in term.names}
_UNKNOWN_TERM = _Term((), TISSUE, None, TISSUE)


@dataclass(frozen=True)
class SegmentStyle:
    """`colour` is RGB from 0 to 1. The concepts are DICOM's segmented property category and type, and its modifier."""

    colour: tuple[float, ...]
    category: Concept
    property_type: Concept
    laterality: Concept | None = None

    @property
    def terminology(self) -> str:
        """The value of Slicer's TerminologyEntry tag."""
        category, property_type, modifier = (
            f"{concept.scheme}^{concept.value}^{concept.meaning}" if concept else "^^"
            for concept in (self.category, self.property_type, self.laterality)
        )
        return (
            f"Segmentation category and type - 3D Slicer General Anatomy list~{category}~{property_type}~{modifier}"
            "~Anatomic codes - DICOM master list~^^~^^"
        )


def format_segment_id(value: int) -> str:
    return f"Segment_{value}"


def get_algorithm_tags(assisted: bool) -> dict[str, str]:
    """Return the segment tags without which Slicer's own DICOM export marks an outline as manual."""
    return {"DICOM.SegmentAlgorithmType": get_algorithm_type(assisted), "DICOM.SegmentAlgorithmName": "SpAEM"}


def get_algorithm_type(assisted: bool) -> str:
    """Return DICOM's algorithm type for an outline. `assisted` means that a person guided or edited it."""
    return "SEMIAUTOMATIC" if assisted else "AUTOMATIC"


def get_segment_style(name: str, value: int = 1) -> SegmentStyle:
    """Return the style of the structure called `name`, which may start with its side and end with a number.

    An unknown structure is coded as tissue, because DICOM requires a code, and is coloured by its label `value`.
    """
    words = [word for word in split_words(name) if not word.isdecimal()]
    laterality = _LATERALITIES.get(words[0]) if words else None
    term = _TERMS_BY_NAME.get(" ".join(words[1:] if laterality else words), _UNKNOWN_TERM)
    colour = term.colour or _FALLBACK_COLOURS[(value - 1) % len(_FALLBACK_COLOURS)]
    return SegmentStyle(tuple(channel / 255 for channel in colour), term.category, term.concept, laterality)


def find_category(concept_value: str) -> Concept:
    """Return the segmented property category of the concept with this code value; by default, anatomical structure."""
    terms = (*_TERMS, _UNKNOWN_TERM, _Term((), Concept("4147007", "Mass"), None, ALTERED_STRUCTURE))
    return next((term.category for term in terms if term.concept.value == concept_value), ANATOMICAL_STRUCTURE)

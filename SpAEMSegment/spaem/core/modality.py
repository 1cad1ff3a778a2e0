"""The kinds of scan for which a prostate model exists."""

from enum import StrEnum


class Modality(StrEnum):
    """The values are those of the `modality` setting, and are stored in priors and reports."""

    ULTRASOUND = "ultrasound"
    MICRO_ULTRASOUND = "micro-ultrasound"
    MRI = "mri"
    OTHER = "other"
    """Any other scan. It has no built-in model, and needs a site prior."""

    @property
    def description(self) -> str:
        """A noun phrase for messages."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Modality.ULTRASOUND: "conventional ultrasound",
    Modality.MICRO_ULTRASOUND: "micro-ultrasound",
    Modality.MRI: "T2 MRI",
    Modality.OTHER: "another kind of scan",
}

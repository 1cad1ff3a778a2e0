"""Exceptions that end a job, and the quality flags that qualify a result."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self


class InputError(ValueError):
    """The input cannot be used. The message is one line that names the input and the cause."""


class SegmentChoiceError(InputError):
    """The user must select among a file's segments. `cause` omits the remedy, which depends on the interface."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} with --segment")
        self.cause = cause


class PriorModalityError(InputError):
    """The prior was built for another modality than the scan's."""


class CancelledError(Exception):
    """Raised by a progress callback to stop the job."""


@dataclass(frozen=True)
class Flag:
    """A quality warning about a result. If `withholds` is true, no size is reported.

    `code` is a `FlagCode` value. It is stored as a plain string, so that a code from a later release can be read.
    """

    code: str
    message: str
    withholds: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "code", str(self.code))
        object.__setattr__(self, "withholds", bool(self.withholds))

    def to_dict(self) -> dict[str, str | bool]:
        """Return the form that reports, scenes and batch records store."""
        return {"code": self.code, "message": self.message, "withholds": self.withholds}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["code"], stored["message"], stored.get("withholds", False))


class FlagCode(StrEnum):
    """Every flag's released code, with its message as a `str.format` template.

    A code with several causes has the message of the most common one; pass another to `Flag` for the rest.
    """

    message: str

    def __new__(cls, code: str, message: str = "") -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.message = message
        return member

    def create_flag(self, withholds: bool = False, **values: object) -> Flag:
        """Return a flag with this code, and with `values` substituted into its message."""
        return Flag(self, self.message.format(**values), withholds)

    # Input and measurement.
    EDITED = "edited", "Measured from the segmentation as it was edited. Delete that file to segment the case again."
    EMPTY = "empty", "Nothing is outlined, so there is nothing to measure."
    RESPACED = "respaced", "The stated spacing replaces the file's own."
    SPLIT_SCREEN = "split-screen", "The screen has several panes, and only one was measured."
    TRUNCATED = "truncated", "Truncated at the edge of the scan: the true size may be larger than measured."
    UNCALIBRATED = "uncalibrated", "No sizes are given until you state the spacing: {reason}."
    UNCONVERGED = "unconverged", "EM had not converged after {iteration_count} iterations."

    # Outlines.
    BOX_DEPTH = (
        "box-depth",
        "The box has no true depth yet. In another view, drag one handle to the apex and one to the base.",
    )
    DROPPED_FRAMES = "dropped-frames", "Blank frames ({frame_count}) were filled from their neighbours: {remedy}."
    LOOSE_BOX = (
        "loose-box",
        "The box is much larger than the organ, so it only guided the search: fit it to the organ's edges.",
    )
    LOST_CONTACT = "lost-contact", "Dark frames ({frame_count}) were filled from their neighbours: {remedy}."
    NO_ECHOES = "no-echoes", "Much of the outline lies where the image has no echoes: {remedy}."
    OTHER_ORGAN = "other-organ", "The outlined structure looks like a {organ}, not a prostate, so no sizes are given."
    PANES = "panes", "The image holds two structures that look like the gland: {remedy}."
    PAUSED = "paused", "The sweep stands still for some frames ({frame_count}), which stretches the gland: {remedy}."
    ROTATION_UNKNOWN = (
        "rotation-unknown",
        "The frames are planes of a rotation, so no sizes are given until you state {missing}.",
    )
    SATURATED = "saturated", "The gain is so high that it clips the echoes: {remedy}."
    UNCERTAIN = "uncertain", "The volume's range is too wide to use: {remedy}."
    UNEVEN = (
        "uneven-sweep",
        "The probe {cause} within the gland, so the frames are not evenly spaced: scan again at a steady speed.",
    )
    UNIFORM = "uniform", "The prior is the same everywhere: brighter voxels are outlined, and its level sets how many."
    UNSUPPORTED = "unsupported", "The image does not support this outline: {remedy}."
    VOXELWISE = (
        "voxelwise",
        "Without a shape model, volumes in ultrasound are often wrong by half or more: do not act on this one.",
    )
    WRONG_MODALITY = (
        "wrong-modality",
        "This seems to be {description}, but the prostate is measured only in ultrasound and in axial T2 MRI. "
        "State the modality if that is wrong.",
    )

    # Pairs of stills.
    HEIGHTS = (
        "heights",
        "The gland is {transverse_mm:.0f} mm high in the transverse picture but {sagittal_mm:.0f} mm in the sagittal "
        "one: check both outlines and both scales, and that each picture cuts the middle of the gland.",
    )
    OTHER_DAY = "other-day", "The two pictures were taken on different days."
    SAME_PICTURE = (
        "same-picture",
        "The same picture was given twice: a volume needs one transverse and one sagittal picture.",
    )
    SAME_VIEW = (
        "same-view",
        "Both pictures look {view}, and a volume needs one transverse and one sagittal picture: choose another or, if "
        "they are one of each, state the view.",
    )
    VIEW = "view", "The picture measured as {view} looks more like a {other_view} one: check the views."

    # Brain tissue.
    ABNORMAL = (
        "abnormal",
        "Part of the brain looks like a tumour, infarct, cavity or signal void. It is labelled as abnormal tissue, and "
        "is left out of the tissues and structures: check its outline.",
    )
    ANATOMY = "anatomy", "The built-in anatomy could not be used."
    CONTRAST = "contrast", "The contrast between grey and white matter is not as expected."
    IMPLAUSIBLE = "implausible", "The tissue volumes are not plausible for a brain."
    LESIONS = "lesions", "The lesion mask does not fit this scan."
    LOW_CONTRAST = "low-contrast", "Grey and white matter differ little in intensity."
    MASK = "mask", "The mask includes much that is not brain."
    MASK_UNCERTAIN = "mask-uncertain", "One frame shows little of a head: check that the mask is the brain."
    NAN = "nan", "Some voxels are not numbers."
    NOT_A_HEAD = "not-a-head", "The scan does not look like an MRI of a human head."
    ORIENTATION = "orientation", "The brain's orientation is impossible for a patient: correct it in the header."
    PRIOR = "prior", "The prior does not fit this scan."
    REGISTRATION = "registration", "A channel could not be registered, and was not used."
    TEMPLATE_SPACE = (
        "template-space",
        "The scan is in a template's space. If it was scaled or warped to get there, these are not the subject's "
        "volumes: use the scan in its native space.",
    )
    UNKNOWN_SIDES = (
        "unknown-sides",
        "The header has no orientation, so no left and right volumes are given, and the structure labelmap's sides "
        "may be swapped.",
    )

"""A transverse and a sagittal still as one case. The commands, the batch and the panel all assemble and fit it here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.execution import ProgressCallback, ignore_progress
from spaem.core.image import Image
from spaem.files.dicom import DicomSource
from spaem.files.images import get_split_screen_flags
from spaem.files.names import split_words
from spaem.model import Box, Prior
from spaem.outline import OutlineFit, OutlineSettings
from spaem.outline.pair import are_two_views, segment_pair

type StudyAttributes = Mapping[str, str]
"""Patient and study attributes, keyed by DICOM keyword."""
type FitPair = tuple[OutlineFit, OutlineFit]

_PATIENT_ATTRIBUTES = {"PatientID": "IDs", "PatientName": "names", "PatientBirthDate": "dates of birth"}


@dataclass(frozen=True)
class StillPair:
    """Two stills of one patient, each with the `flags` that reading it raised.

    If `is_ordered`, the user has called the first one transverse, which counts as evidence when the views are detected.
    """

    images: Sequence[Image]
    is_ordered: bool = False
    flags: Sequence[tuple[Flag, ...]] = ((), ())

    @classmethod
    def from_stills(
        cls,
        images: Sequence[Image],
        is_ordered: bool,
        studies: Sequence[StudyAttributes] | None = None,
        is_pane_specified: Sequence[bool] = (False, False),
    ) -> Self:
        """Raise `InputError` if the stills are of different patients. `studies` defaults to their DICOM attributes.

        A still that is one pane of a split screen is flagged, unless the user specified it or the other still is the
        other pane.
        """
        sources = [image.source if isinstance(image.source, DicomSource) else None for image in images]
        studies = studies or [source.study if source else {} for source in sources]
        check_same_patient(studies, " and ".join(image.name for image in images))
        is_one_frame = bool(sources[0] and sources[1] and sources[0].slices == sources[1].slices)
        first_flags, second_flags = (
            () if is_specified or is_one_frame else get_split_screen_flags(image)
            for image, is_specified in zip(images, is_pane_specified, strict=True)
        )
        if len({date for study in studies if (date := study.get("StudyDate"))}) > 1:
            second_flags += (FlagCode.OTHER_DAY.create_flag(),)
        return cls(images, is_ordered, (first_flags, second_flags))

    def fit(
        self,
        prior: Prior | None,
        settings: OutlineSettings,
        boxes: Sequence[Box | None] = (None, None),
        progress: ProgressCallback = ignore_progress,
    ) -> FitPair:
        return segment_pair(self.images, prior, settings, boxes, progress, self.is_ordered)

    def fit_if_two_views(
        self,
        prior: Prior | None,
        settings: OutlineSettings,
        boxes: Sequence[Box | None] = (None, None),
        progress: ProgressCallback = ignore_progress,
    ) -> FitPair | None:
        """Return the fits if the stills are recognised as the two views. This is for a pair that nobody asked for."""
        with suppress(InputError):  # A second pane that cannot be outlined leaves the first to be measured alone.
            if are_two_views(fits := self.fit(prior, settings, boxes, progress)):
                return fits
        return None


def check_same_patient(studies: Sequence[StudyAttributes], names: str) -> None:
    """Raise `InputError` if `studies` identify different patients. An attribute that only one has is no difference."""
    for keyword, description in _PATIENT_ATTRIBUTES.items():
        values = {split_words(study.get(keyword, "").replace("^", " ")) for study in studies}
        if len(values - {()}) > 1:
            raise InputError(f"{names}: are of different patients: their {description} differ")

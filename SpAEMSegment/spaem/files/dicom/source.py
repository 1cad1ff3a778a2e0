"""The record of the DICOM series that an image was read from."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from spaem.core.image import Image
from spaem.files.dicom.header import Header
from spaem.files.read_errors import suppress_pydicom_warnings

REQUIRED_STUDY_KEYWORDS = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate", "StudyTime",
    "StudyID", "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
"""The attributes that every object in a study has, if only with an empty value."""
DEIDENTIFICATION_CODES_KEYWORD = "DeidentificationMethodCodeSequence"
"""In `DicomSource.study`, its items are separated by backslashes, and each is "value^scheme^meaning"."""
LOSSY_COMPRESSION_KEYWORDS = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
_OPTIONAL_STUDY_KEYWORDS = (
    "IssuerOfPatientID", "StudyDescription", "PatientAge", "PatientSize", "PatientWeight", "InstitutionName",
    "InstitutionAddress", "InstitutionalDepartmentName", "PatientIdentityRemoved", "DeidentificationMethod",
    "LongitudinalTemporalInformationModified",
)  # fmt: skip
_SERIES_KEYWORDS = (
    "SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "Modality", "FrameOfReferenceUID", "BodyPartExamined",
    "PositionReferenceIndicator", "BurnedInAnnotation", "RecognizableVisualFeatures", *LOSSY_COMPRESSION_KEYWORDS,
)  # fmt: skip


@dataclass(frozen=True)
class SliceReference:
    """The instance that stores one slice. `frame` counts from 1, and is None in a single-frame instance."""

    sop_class: str
    uid: str
    frame: int | None = None


@dataclass(frozen=True, eq=False)
class DicomSource:
    """The attributes and the geometry of a series as it was read."""

    study: dict[str, str] = field(repr=False)
    """The attributes of the patient, the study and the institution, by DICOM keyword."""
    series: dict[str, str] = field(repr=False)
    files: tuple[Path, ...]
    slices: tuple[SliceReference, ...] = field(repr=False)
    """In the order of the voxel array's first axis."""
    shape: tuple[int, ...]
    ijk_to_ras: np.ndarray
    has_positions: bool
    """Whether the files state this geometry in a frame of reference, so that other programs will agree with it."""
    pane_index: int = 0
    """The pane of a split screen that the image shows, from 0."""
    pane_count: int = 1

    @property
    def slice_key(self) -> str:
        """Text that identifies the slices. Saved scenes and exported UIDs hold hashes of it, so it must not change."""
        items = [
            f"Instance(sop_class={reference.sop_class!r}, uid={reference.uid!r}, frame={reference.frame!r})"
            for reference in self.slices
        ]
        return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def has_source_geometry(image: Image) -> bool:
    """Return whether `image` lies where its DICOM files put it for any reader: not cropped, moved or rescaled."""
    source = image.source
    if not (isinstance(source, DicomSource) and source.has_positions):
        return False
    return image.same_grid(Image.from_ijk(np.broadcast_to(False, source.shape), source.ijk_to_ras))


def get_study_attributes(header: Header) -> dict[str, str]:
    """Return the value of `DicomSource.study` for `header`."""
    attributes = dict.fromkeys(REQUIRED_STUDY_KEYWORDS, "")
    attributes |= _get_texts(header, (*REQUIRED_STUDY_KEYWORDS, *_OPTIONAL_STUDY_KEYWORDS))
    if items := header.get(DEIDENTIFICATION_CODES_KEYWORD):
        keywords = ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")
        with suppress_pydicom_warnings:
            codes = ["^".join(str(item.get(keyword) or "") for keyword in keywords) for item in items]
        attributes[DEIDENTIFICATION_CODES_KEYWORD] = "\\".join(codes)
    return attributes


def get_series_attributes(header: Header) -> dict[str, str]:
    return _get_texts(header, _SERIES_KEYWORDS)


def get_slice_reference(header: Header, frame_index: int) -> SliceReference:
    frame = frame_index + 1 if header.frame_count > 1 else None
    return SliceReference(str(header.get("SOPClassUID") or ""), str(header.get("SOPInstanceUID") or ""), frame)


def _get_texts(header: Header, keywords: tuple[str, ...]) -> dict[str, str]:
    """Return the non-empty attributes among `keywords`, with multiple values joined by backslashes."""
    with suppress_pydicom_warnings:
        elements = [header.dataset[keyword] for keyword in keywords if header.get(keyword)]
        return {
            element.keyword: "\\".join(map(str, element.value if element.VM > 1 else [element.value]))
            for element in elements
        }

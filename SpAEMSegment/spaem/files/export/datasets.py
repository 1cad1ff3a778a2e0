"""Construction and encoding of pydicom datasets."""

import io
import uuid
from collections.abc import Iterable

import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import PYDICOM_IMPLEMENTATION_UID, ExplicitVRLittleEndian

from spaem.files.dicom.source import SliceReference
from spaem.files.styles import Concept

MANUFACTURER = "SpAEM"
_UTF_8 = "ISO_IR 192"
_LONG_STRING_BYTES = 64


def create_item(**attributes: object) -> Dataset:
    """Return a dataset with `attributes`, which are given by DICOM keyword."""
    return set_attributes(Dataset(), **attributes)


def set_attributes(dataset: Dataset, **attributes: object) -> Dataset:
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def create_code_item(concept: Concept) -> Dataset:
    return create_item(CodeValue=concept.value, CodingSchemeDesignator=concept.scheme, CodeMeaning=concept.meaning)


def create_reference_item(reference: SliceReference) -> Dataset:
    item = create_item(ReferencedSOPClassUID=reference.sop_class, ReferencedSOPInstanceUID=reference.uid)
    return set_attributes(item, ReferencedFrameNumber=reference.frame) if reference.frame else item


def encode_dataset(dataset: Dataset, transfer_syntax: str = ExplicitVRLittleEndian) -> bytes:
    """Return `dataset` as a DICOM file. pydicom 2 and 3 name the option that adds the file meta group differently."""
    dataset.preamble, dataset.SpecificCharacterSet = bytes(128), _UTF_8
    dataset.file_meta = FileMetaDataset(
        create_item(
            FileMetaInformationGroupLength=0, FileMetaInformationVersion=b"\0\1", TransferSyntaxUID=transfer_syntax,
            MediaStorageSOPClassUID=dataset.SOPClassUID, MediaStorageSOPInstanceUID=dataset.SOPInstanceUID,
            ImplementationClassUID=PYDICOM_IMPLEMENTATION_UID,
        )
    )  # fmt: skip
    pydicom.dcmwrite(file := io.BytesIO(), dataset)
    return file.getvalue()


def generate_uid() -> str:
    return f"2.25.{uuid.uuid4().int}"


def derive_uid(key: str) -> str:
    """Return a UID that depends only on `key`, so that a PACS recognises a second export of the same object."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, key).int}"


def format_decimals(values: Iterable[float]) -> list[str]:
    """Return `values` within the 16 characters of a decimal string."""
    return [f"{round(float(value), 9) + 0:.10g}" for value in values]


def truncate_text(text: str, max_bytes: int = _LONG_STRING_BYTES) -> str:
    """Return `text` as one line of at most `max_bytes` in UTF-8, without backslashes, which separate values."""
    return " ".join(text.replace("\\", "/").split()).encode(errors="replace")[:max_bytes].decode(errors="ignore")

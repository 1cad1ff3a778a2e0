"""The patient and study attributes of exported objects. Scanners and anonymisers often write nonconforming ones."""

import math
import re
from collections.abc import Mapping
from datetime import date

from pydicom.datadict import dictionary_VR
from pydicom.dataset import Dataset

from spaem.files.dicom.source import DEIDENTIFICATION_CODES_KEYWORD, REQUIRED_STUDY_KEYWORDS
from spaem.files.export.datasets import create_code_item, create_item, truncate_text
from spaem.files.styles import Concept

_MATCHING_KEYWORDS = ("PatientName", "PatientID", "IssuerOfPatientID", "StudyInstanceUID", "AccessionNumber")
"""A PACS files an object by these, so they are copied even if they do not conform."""
_ENUMERATED_VALUES = {
    "PatientSex": {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"},
    "PatientIdentityRemoved": {"YES": "YES", "NO": "NO"},
    "BurnedInAnnotation": {"YES": "YES", "NO": "NO"},
    "RecognizableVisualFeatures": {"YES": "YES", "NO": "NO"},
    "LossyImageCompression": {"00": "00", "0": "00", "01": "01", "1": "01"},
}
_MAX_TEXT_BYTES = {"SH": 16, "LO": 64, "PN": 64, "ST": 1024}
_MULTI_VALUED_KEYWORDS = ("DeidentificationMethod", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
_MAX_UID_LENGTH = 64


def is_valid_uid(uid: str) -> bool:
    return len(uid) <= _MAX_UID_LENGTH and bool(re.fullmatch(r"[0-2](\.(0|[1-9][0-9]*))+", uid))


def create_study_item(study: Mapping[str, str]) -> Dataset:
    """Return `study`, which is `DicomSource.study`, as a dataset whose values conform as far as they can."""
    texts = {keyword: text for keyword, text in study.items() if keyword != DEIDENTIFICATION_CODES_KEYWORD}
    dataset = create_item(**dict.fromkeys(REQUIRED_STUDY_KEYWORDS, "") | conform_attributes(texts))
    codes = [text.split("^", 2) for text in study.get(DEIDENTIFICATION_CODES_KEYWORD, "").split("\\")]
    if complete_codes := [code for code in codes if len(code) == 3 and all(code)]:
        dataset.DeidentificationMethodCodeSequence = [
            create_code_item(Concept(value, truncate_text(meaning), scheme))
            for value, scheme, meaning in complete_codes
        ]
    elif dataset.get("PatientIdentityRemoved") == "YES" and "DeidentificationMethod" not in dataset:
        dataset.DeidentificationMethod = "Not stated in the source images"
    return dataset


def conform_attributes(attributes: Mapping[str, str]) -> dict[str, str]:
    """Return `attributes`, which are by keyword, in their standard notation. Uninterpretable ones are omitted."""
    conforming = {}
    for keyword, text in attributes.items():
        values = text.split("\\") if keyword in _MULTI_VALUED_KEYWORDS else [text]
        if joined := "\\".join(filter(None, (_conform_value(keyword, value.strip()) for value in values))):
            conforming[keyword] = joined
    return conforming


def _conform_value(keyword: str, text: str) -> str:
    if keyword in _MATCHING_KEYWORDS:
        return text
    if keyword in _ENUMERATED_VALUES:
        return _ENUMERATED_VALUES[keyword].get(text.upper(), "")
    try:
        match representation := dictionary_VR(keyword):
            case "DA":
                return date.fromisoformat(re.sub(r"[-./]", "", text)).isoformat().replace("-", "")
            case "TM":
                text = text.replace(":", "")
                return text if re.fullmatch(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?", text) else ""
            case "AS":
                return text.zfill(4) if re.fullmatch(r"\d{1,3}[DWMY]", text) else ""
            case "DS":
                return f"{number:.10g}" if math.isfinite(number := float(text.replace(",", "."))) else ""
            case "CS":
                return re.sub(r"[^A-Z0-9 _]", "_", text.upper())[:16]
            case _:
                return truncate_text(text, _MAX_TEXT_BYTES[representation])
    except ValueError:
        return ""

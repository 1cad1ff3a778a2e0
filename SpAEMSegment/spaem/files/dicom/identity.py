"""The patient and study of a scan, formatted for display."""

import re
from collections.abc import Mapping

_HEADINGS = {
    "PatientName": "Patient",
    "PatientID": "ID",
    "PatientBirthDate": "Born",
    "StudyDescription": "Study",
    "StudyDate": "Date",
    "AccessionNumber": "Accession",
}
IDENTITY_KEYWORDS = tuple(_HEADINGS)


def format_identity(study: Mapping[str, str]) -> dict[str, str]:
    """Return the non-empty identifying attributes of `study`, which is keyed by DICOM keyword, under their headings."""
    texts = {keyword: (study.get(keyword) or "").strip() for keyword in IDENTITY_KEYWORDS}
    family_name, *other_names = texts["PatientName"].lstrip("=").split("=")[0].split("^")
    texts["PatientName"] = ", ".join(filter(None, [family_name, " ".join(filter(None, other_names))]))
    for keyword in ("PatientBirthDate", "StudyDate"):
        texts[keyword] = (
            re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", texts[keyword]) if texts[keyword].strip("0") else ""
        )
    return {_HEADINGS[keyword]: text for keyword, text in texts.items() if text}

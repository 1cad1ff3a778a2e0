"""The type of a series, as a noun phrase for `Image.series_type`."""

import re

from spaem.files.dicom.header import Header

_MODALITY_NAMES = {"CT": "CT", "PT": "PET"}
_DIFFUSION_IMAGE_TYPES = {"DIFFUSION", "ADC", "TRACEW"}
_DIFFUSION_WORDS = {"dwi", "adc", "diff", "diffusion", "trace", "tracew", "bval", "dti"}
_T2_WORDS = {"t2", "t2w", "trufi", "truefisp", "fiesta", "bffe", "bssfp", "ciss"}  # Balanced SSFP has a short echo.
_MAX_T1_ECHO_MS = 40


def describe_series_type(header: Header) -> str:
    """Return "ultrasound", "CT", "PET", "diffusion MRI", "T1-weighted MRI", "MRI", or "" if the type is unknown."""
    if header.is_ultrasound:
        return "ultrasound"
    if header.get("Modality") != "MR":
        return _MODALITY_NAMES.get(header.get("Modality"), "")
    words = _split_value(header.get("SeriesDescription"))
    b_value = header.get_frame_value(0, "MRDiffusionSequence", "DiffusionBValue")
    is_echo_planar = "ep" in _split_value(header.get("ScanningSequence"))
    image_types = {word.upper() for word in _split_value(header.get("ImageType"))}
    if b_value or is_echo_planar or image_types & _DIFFUSION_IMAGE_TYPES or words & _DIFFUSION_WORDS:
        return "diffusion MRI"
    echo_ms = header.get("EchoTime") or header.get_frame_value(0, "MREchoSequence", "EffectiveEchoTime")
    is_short_echo = isinstance(echo_ms, float) and 0 < echo_ms < _MAX_T1_ECHO_MS
    return "T1-weighted MRI" if is_short_echo and not words & _T2_WORDS else "MRI"


def _split_value(value: object) -> set[str]:
    """Return the lower-case words of an attribute with one value or several."""
    return set(re.findall(r"[a-z0-9]+", str(value or "").lower()))

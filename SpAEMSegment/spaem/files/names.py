"""What a file name states: its format, its MRI contrast, and whether it holds labels."""

import itertools
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

FORMATS = {
    ".seg.nrrd": "Nrrd", ".nrrd": "Nrrd", ".nhdr": "Nrrd", ".nii.gz": "Nifti", ".nii": "Nifti", ".mha": "Meta",
    ".mhd": "Meta", ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".tif": "TIFF", ".tiff": "TIFF", ".dcm": "GDCM",
    ".mgz": "MGH", ".mgh": "MGH",
}  # fmt: skip
"""The format of each suffix. A suffix precedes any that it ends with."""
UNSUPPORTED_FORMATS = {
    ".hdr": "an Analyze or NIfTI pair", ".mnc": "a MINC volume", ".vtk": "a VTK file", ".gipl": "a GIPL volume",
    ".bmp": "a BMP image", ".avi": "an AVI video", ".mp4": "an MPEG-4 video", ".mov": "a QuickTime video",
}  # fmt: skip
"""Directory listings include these, so that they produce an error instead of being skipped."""
LABEL_WORDS = frozenset(
    {"seg", "segm", "segmentation", "dseg", "label", "labels", "labelmap", "mask", "brainmask", "gt", "truth"}
)
CONTRAST_WORDS = {
    "flair": "flair", "t2flair": "flair", "t1": "t1", "t1w": "t1", "t1flair": "t1", "mprage": "t1", "spgr": "t1",
    "fspgr": "t1", "t2": "t2", "t2w": "t2", "pd": "pd", "pdw": "pd",
}  # fmt: skip
_CONTRAST_PRECEDENCE = ("flair", "t1", "t2", "pd")  # FLAIR is often called T2 FLAIR, and PD can be a diagnosis.
_REGISTRATION_WORDS = {"to", "in", "on", "space"}
_NATIVE_SPACES = {"", "t1w", "t2w", "orig", "anat", "individual", "scanner", "acpc", "flair", "native", "fsnative"}
_MIN_T2_ECHO_MS, _MAX_T1_REPETITION_MS, _MIN_FLAIR_INVERSION_MS = 60, 1000, 1500


def get_image_suffix(path: Path) -> str:
    """Return the whole suffix of an image file, such as ".nii.gz", in lower case; "" for any other name."""
    name = path.name.lower()
    return next((suffix for suffix in (*FORMATS, *UNSUPPORTED_FORMATS) if name.endswith(suffix)), "")


def get_stem(path: Path) -> str:
    """Return the file name without its image suffix."""
    return path.name[: len(path.name) - len(get_image_suffix(path))]


def split_words(name: str) -> tuple[str, ...]:
    """Return the words of `name`, case-folded and composed: macOS stores an accent separately from its letter."""
    return tuple(word for word in re.split(r"[\s_.-]+", unicodedata.normalize("NFC", name).casefold()) if word)


def derive_output_paths[T](path: Path, outputs: Mapping[str, T]) -> list[tuple[Path, T]]:
    """Return each of `outputs` with its path: `path` for a single one, else `path` with its key before the suffix."""
    if len(outputs) == 1:
        return [(path, next(iter(outputs.values())))]
    stem, suffix = get_stem(path), path.name.removeprefix(get_stem(path))
    return [
        (path.with_name(f"{stem}_{'_'.join(filter(str.isalnum, split_words(key)))}{suffix}"), output)
        for key, output in outputs.items()
    ]


def infer_contrast_from_name(name: str) -> str:
    """Return "t1", "t2", "pd" or "flair" if a file name or series description states it; otherwise ""."""
    text = re.sub(r"t2w?[\s_-]*(\*|star)", "t2star", name.casefold())
    text = re.sub(r"dark[\s_-]*fluid|da-fl", "flair", text.replace("mp-rage", "mprage"))
    contrasts: list[str] = []
    for previous_word, word in itertools.pairwise(["", *re.findall(r"[^\W_]+", text)]):
        # In "flair_to_t1" the second contrast is the target of a registration.
        if word in CONTRAST_WORDS and not (contrasts and previous_word in _REGISTRATION_WORDS):
            contrasts.append(CONTRAST_WORDS[word])
    if contrasts[-2:] == ["t1", "flair"]:  # T1 FLAIR is T1-weighted. Unqualified FLAIR is T2-weighted.
        return "t1"
    return next((contrast for contrast in _CONTRAST_PRECEDENCE if contrast in contrasts), "")


def infer_contrast_from_timing(repetition_ms: float, echo_ms: float, inversion_ms: float) -> str:
    """Return the contrast that these sequence times usually give, or "". A time of zero is unknown."""
    if not (repetition_ms and echo_ms):
        return ""
    if echo_ms >= _MIN_T2_ECHO_MS:
        return "flair" if inversion_ms > _MIN_FLAIR_INVERSION_MS else "t2"
    return "t1" if inversion_ms or repetition_ms < _MAX_T1_REPETITION_MS else "pd"


def is_template_space(space: str) -> bool:
    """Return True if the value of a BIDS `space` entity is not one of the subject's own spaces."""
    return space.lower() not in _NATIVE_SPACES


def has_template_name(path: Path) -> bool:
    match = re.search(r"_space-([0-9a-zA-Z+]+)", path.name)
    return bool(match and is_template_space(match[1]))


def has_diffusion_name(path: Path) -> bool:
    return not {"dwi", "adc"}.isdisjoint(split_words(get_stem(path)))


def has_label_name(path: Path) -> bool:
    return get_image_suffix(path) == ".seg.nrrd" or not LABEL_WORDS.isdisjoint(split_words(get_stem(path)))


def natural_sort_key(path: Path) -> list[str | int]:
    """Return the sort key that puts case2 before case10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path).lower()))]


def list_visible_entries(directory: Path) -> list[Path]:
    return sorted((entry for entry in directory.iterdir() if not entry.name.startswith(".")), key=natural_sort_key)

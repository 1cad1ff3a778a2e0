"""The files in a batch's output directory."""

import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from spaem.batch.records import CaseRecord
from spaem.files.names import get_stem
from spaem.files.stills import get_second_output_path

RESULTS_FILENAME = "results.csv"
CONTACT_SHEET_FILENAME = "outlines.html"
DICOM_DIRECTORY = "dicom"
RECORDS_DIRECTORY = ".spaem"
WORKLIST_FILENAME, PRIOR_FILENAME = "worklist", "prior"
"""In `RECORDS_DIRECTORY`."""
_MAX_STEM_BYTES = 200  # File systems allow 255, and suffixes are appended.


@dataclass(frozen=True)
class OutputPaths:
    """The output files of one case."""

    segmentation: Path

    @classmethod
    def from_case_name(cls, name: str, output_directory: Path, suffix: str) -> Self:
        stem = re.sub(r'^\.|[\x00-\x1f\\/:*?"<>|]', "_", name)
        stem = re.sub(r"(?i)^(con|prn|aux|nul|com[1-9]|lpt[1-9])(?=\.|$)", r"\1_", stem)  # Device names on Windows.
        if len(encoded := os.fsencode(stem)) > _MAX_STEM_BYTES:
            stem = encoded[: _MAX_STEM_BYTES - 9].decode(errors="ignore") + f"-{zlib.crc32(encoded):08x}"
        stem = re.sub(r"(?i)\.(seg)$", r"_\1", stem)  # Otherwise a plain .nrrd would become a segmentation.
        return cls(output_directory / (stem + suffix))

    def list_segmentations(self, second_view: str) -> list[Path]:
        """Return the segmentation of each image: two for a pair, whose second image has the view `second_view`."""
        if not second_view:
            return [self.segmentation]
        return [self.segmentation, get_second_output_path(self.segmentation, second_view)]

    @property
    def directory(self) -> Path:
        return self.segmentation.parent

    @property
    def record(self) -> Path:
        return self._get_record_path(".json")

    @property
    def thumbnail(self) -> Path:
        return self._get_record_path(".png")

    @property
    def overlay(self) -> Path:
        return self._get_record_path(".overlay.png")

    @property
    def dicom_directory(self) -> Path:
        return self.directory / DICOM_DIRECTORY / re.sub(r"[. ]$", "_", get_stem(self.segmentation))

    def read_record(self) -> CaseRecord | None:
        """Return the case's record, or None if it is missing or corrupt."""
        try:
            return CaseRecord.from_bytes(self.record.read_bytes())
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None

    def filter_backup_names(self, names: Iterable[str]) -> list[str]:
        """Return those of the file `names` that are kept copies of this case's segmentations."""
        stem = get_stem(self.segmentation)
        suffix = self.segmentation.name.removeprefix(stem)
        pattern = rf"{re.escape(stem)}(_sagittal|_transverse)?\.kept-\d+{re.escape(suffix)}"
        return [name for name in names if re.fullmatch(pattern, name)]

    def _get_record_path(self, suffix: str) -> Path:
        return self.directory / RECORDS_DIRECTORY / (self.segmentation.name + suffix)

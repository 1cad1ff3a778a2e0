"""The JSON schemas of the files from which a batch resumes and is reviewed. Their keys are released."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from spaem.batch.rows import ResultRow
from spaem.pipeline import Job

RECORD_FORMAT_VERSION = 2
"""Version 2 has the keys of version 1. The images that it lists under "maps" carry a stamp."""

type StoredFit = dict[str, Any]
"""`FitRecord.to_dict()`, with any keys that a pair or the panel adds."""


@dataclass(frozen=True)
class CaseRecord:
    """A finished case. Each tuple of digests has one SHA-256 per segmentation file: two for a pair."""

    inputs_digest: str
    """Of everything that the labels depend on."""
    written_digests: tuple[str, ...]
    """Of the segmentations as the method wrote them."""
    measured_digests: tuple[str, ...]
    """Of the segmentations that `row` describes. They differ from `written_digests` after an edit."""
    psa: float | None
    row: ResultRow
    replaced_digests: tuple[str, ...] = ()
    """Of the unedited previous segmentations, which remain if a run is killed just after it writes this record."""
    dicom_files: tuple[str, ...] | None = None
    """Relative to the case's DICOM directory; None if no export was requested."""
    outputs: tuple[str, ...] = ()
    """The names of the optional outputs that have been requested."""
    output_files: tuple[str, ...] = ()
    """The files of `outputs`, relative to the batch's directory."""
    fit: StoredFit | None = None
    review: StoredFit | None = None
    """`fit` as it was when a reader last saved the case."""
    second_view: str = ""
    format_version: int = RECORD_FORMAT_VERSION

    def to_bytes(self) -> bytes:
        stored = {
            "inputs": self.inputs_digest,
            "made": " ".join(self.written_digests),
            "measured": " ".join(self.measured_digests),
            "psa": self.psa,
            "row": self.row,
            "version": self.format_version,
            "replaced": " ".join(self.replaced_digests),
            "dicom": self.dicom_files,
            "outputs": self.outputs,
            "maps": self.output_files,
            "fit": self.fit,
            "review": self.review,
            "second": self.second_view,
        }
        return json.dumps(stored).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        stored = json.loads(content)
        fit, review, dicom_files = stored.get("fit"), stored.get("review"), stored.get("dicom")
        return cls(
            inputs_digest=stored["inputs"],
            written_digests=tuple(stored["made"].split()),
            measured_digests=tuple(stored["measured"].split()),
            psa=stored["psa"],
            row=stored["row"] | {"version": stored["row"].get("version") or (review or fit or {}).get("version")},
            replaced_digests=tuple(stored.get("replaced", "").split()),
            dicom_files=None if dicom_files is None else tuple(dicom_files),
            outputs=tuple(stored.get("outputs", ())),
            output_files=tuple(stored.get("maps", ())),
            fit=fit,
            review=review,
            second_view=stored.get("second", ""),
            format_version=stored.get("version", 1),
        )


@dataclass(frozen=True)
class WorklistEntry:
    """A case, the file name of its segmentation, and its row of the results table as SpAEM wrote it."""

    job: Job
    segmentation_name: str
    row: ResultRow


@dataclass(frozen=True)
class WorklistRecord:
    """The cases of a finished batch. `task_digest` covers the version, method, settings and prior that they share."""

    task_digest: str
    entries: Sequence[WorklistEntry]

    def to_bytes(self) -> bytes:
        cases = [[encode_job(entry.job), entry.segmentation_name, entry.row] for entry in self.entries]
        return json.dumps({"task": self.task_digest, "cases": cases}).encode()

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the record at `path`, or None if it is missing or corrupt."""
        try:
            stored = json.loads(path.read_bytes())
            return cls(
                stored["task"], [WorklistEntry(decode_job(job), name, row) for job, name, row in stored["cases"]]
            )
        except (OSError, ValueError, TypeError, KeyError):
            return None


def encode_job(job: Job) -> dict[str, Any]:
    """Return the stored form of `job`, with absolute paths."""
    return {
        "name": job.name,
        "images": [str(path.absolute()) for path in job.images],
        "contrasts": list(job.contrasts),
        "mask": job.mask and str(job.mask.absolute()),
        "box": None if job.box is None else list(job.box),
        "points": [list(point) for point in job.points],
        "psa": job.psa,
        "spacing": None if job.spacing is None else list(job.spacing),
        "problem": job.problem,
        "pane": job.pane,
        "mask_segments": list(job.mask_segments),
        "psa_note": job.psa_note,
        "lesions": job.lesions and str(job.lesions.absolute()),
        "frame": job.frame,
        "second": job.second and encode_job(job.second),
        "series": list(job.series),
        "age": job.age,
    }


def decode_job(stored: Mapping[str, Any]) -> Job:
    return Job(
        name=stored["name"],
        images=tuple(map(Path, stored["images"])),
        contrasts=tuple(stored["contrasts"]),
        mask=stored["mask"] and Path(stored["mask"]),
        box=stored["box"],
        points=stored["points"],
        psa=stored["psa"],
        spacing=stored["spacing"],
        problem=stored["problem"],
        pane=stored["pane"],
        mask_segments=tuple(stored["mask_segments"]),
        psa_note=stored["psa_note"],
        lesions=stored["lesions"] and Path(stored["lesions"]),
        frame=stored.get("frame"),
        second=decode_job(stored["second"]) if stored.get("second") else None,
        series=tuple(stored.get("series", ())),
        age=stored.get("age"),
    )

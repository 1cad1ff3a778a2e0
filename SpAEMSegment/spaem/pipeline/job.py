"""One case, from its files to its report. A single command and a batch both use it, so their results agree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spaem.core.errors import Flag
from spaem.core.execution import parallel_map
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.files.export import DicomExport, check_source, export_dicom, export_pair
from spaem.files.images import align_companion, get_split_screen_flags, list_source_files, read_image
from spaem.files.labels import read_mask
from spaem.files.spacing import apply_measurement_spacing
from spaem.files.stills import extract_frame
from spaem.measure import Report
from spaem.measure.pair import Still, measure_pair
from spaem.pipeline.method import Fit, Inputs, Method
from spaem.pipeline.record import build_provenance

if TYPE_CHECKING:
    from spaem.model import Box, Prior


@dataclass(frozen=True)
class Job:
    """The inputs of one case. `images` are its channels, with `contrasts` if known. `problem` is why it cannot run.

    `box` is two opposite corners, and `points` lie on the boundary, in RAS millimetres. `psa` is in ng/mL, and
    `psa_note` is why a given value cannot be used. `pane` selects a pane of a split screen and `frame` a frame of a
    cine loop, both from 0. A pair has a `second` job, with the other still and its own box and points.
    """

    name: str
    images: tuple[Path, ...]
    contrasts: tuple[str, ...] = ()
    mask: Path | None = None
    box: Sequence[float] | None = None
    points: Sequence[Sequence[float]] = ()
    psa: float | None = None
    spacing: Sequence[float] | None = None
    problem: str = ""
    pane: int | None = None
    mask_segments: tuple[str, ...] = ()
    psa_note: str = ""
    lesions: Path | None = None
    frame: int | None = None
    second: "Job | None" = None
    series: tuple[str, ...] = ()
    """For each of `images`, the selector of its DICOM series, if a directory holds several."""
    age: float | None = None
    """In years. Only a cohort's review uses it."""

    def get_input_paths(self) -> list[Path]:
        return [path for path in (*self.images, self.mask, self.lesions) if path] + (
            self.second.get_input_paths() if self.second else []
        )

    def get_source_files(self) -> list[Path]:
        return [file for path in self.get_input_paths() for file in list_source_files(path)]


@dataclass(frozen=True)
class CaseResult[FitT: Fit]:
    """`image` is the first channel, on whose grid the fit's labels lie. `flags` were raised while reading it.

    A pair has a `second` result, for its other still. A `labels` argument has one labelmap for each of `views`.
    """

    method: Method[Any, FitT]
    job: Job
    image: Image
    fit: FitT
    flags: tuple[Flag, ...]
    second: "CaseResult[FitT] | None" = None

    @property
    def views(self) -> "list[CaseResult[FitT]]":
        return [self, self.second] if self.second else [self]

    def create_report(
        self, labels: Sequence[Image], classes: Mapping[int, str] | None = None, flags: Iterable[Flag] = ()
    ) -> Report:
        fit, classes = self.fit, classes or self.fit.classes
        if self.second:
            stills = [
                Still(
                    view_labels,
                    np.asarray(self.method.get_axes(view.fit)),
                    (*view.fit.flags, *view.flags),
                    view.fit.details,
                )
                for view, view_labels in zip(self.views, labels, strict=True)
            ]
            report = measure_pair(stills, classes, psa=self.job.psa, settings=fit.settings)
            return replace(report, flags=(*report.flags, *flags))
        flags = (*fit.flags, *self.flags, *flags)
        return self.method.measure(
            labels[0], classes, flags, fit.details, fit.settings, self.method.get_axes(fit), self.job.psa
        )

    def with_edited_labels(self, labels: Image) -> "CaseResult[FitT]":
        return replace(self, fit=self.method.revise_fit(self.fit, {}, labels))

    @property
    def has_prompts(self) -> bool:
        return bool(self.job.box or self.job.points)

    def create_dicom_export(self, labels: Sequence[Image], report: Report, edited: bool = False) -> DicomExport:
        scans, assisted = [view.image for view in self.views], edited or any(view.has_prompts for view in self.views)
        resampled = [
            scan.with_array(resample(view_labels, scan, nearest=True))
            for scan, view_labels in zip(scans, labels, strict=True)
        ]
        if self.second:
            return export_pair(scans, resampled, report, assisted=assisted)
        return export_dicom(self.image, resampled[0], report, assisted=assisted)

    def build_provenance(self, report: Report) -> dict[str, Any]:
        details = self.fit.details if report.views else report.details
        return build_provenance(self.method.key, report.settings, details, report.flags)


def read_inputs(job: Job, prior: "Prior | None" = None, for_dicom: bool = False) -> tuple[Inputs, tuple[Flag, ...]]:
    """Return the job's inputs, and the flags that reading them raised."""
    return prepare_inputs(job, read_originals(job), prior, for_dicom)


def read_selected_image(job: Job, path: Path, channel_index: int = 0) -> Image:
    """Return the series, the pane and the frame of `path` that the job selects."""
    series = job.series[channel_index] if channel_index < len(job.series) else None
    return extract_frame(read_image(path, pane=job.pane, series=series or None), job.frame)


def read_originals(job: Job) -> list[Image]:
    return parallel_map(lambda index: read_selected_image(job, job.images[index], index), range(len(job.images)))


def prepare_inputs(
    job: Job, originals: Sequence[Image], prior: "Prior | None", for_dicom: bool, is_ultrasound: bool = True
) -> tuple[Inputs, tuple[Flag, ...]]:
    original, *others = originals
    if for_dicom:
        check_source(original)
    image, flags = apply_measurement_spacing(original, job.spacing, is_ultrasound)
    flags += get_split_screen_flags(image) if job.pane is None else ()
    channels = [image, *(align_companion(channel, original, image) for channel in others)]
    mask = align_companion(read_mask(job.mask, image, job.mask_segments), original, image) if job.mask else None
    lesions = align_companion(read_mask(job.lesions, image), original, image) if job.lesions else None
    inputs = Inputs(channels, prior, mask, create_box(job.box), lesions)
    return inputs, flags


def create_box(corners: Sequence[float] | None) -> "Box | None":
    if not corners:
        return None
    from spaem.model import Box  # Only a case with a box pays for importing it.

    return Box.from_corners(corners[:3], corners[3:])

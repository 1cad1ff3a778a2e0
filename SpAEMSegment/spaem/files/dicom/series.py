"""A DICOM series or multi-frame file as an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spaem.core.calibration import (
    NO_STEP_MESSAGE,
    SPACING_TOLERANCE,
    AlternativeSpacing,
    find_spacing_problem,
    format_spacing,
)
from spaem.core.errors import InputError
from spaem.core.image import CoordinateSystem, Image, SpacingSource
from spaem.files.dicom import pixels, source
from spaem.files.dicom.discovery import find_dicom_files
from spaem.files.dicom.enlargement import is_enlarged
from spaem.files.dicom.panes import (
    SAME_SPACING_TOLERANCE,
    Pane,
    create_resized_pane,
    find_swept_pane,
    mask_outside_pane,
    read_declared_panes,
    read_pixel_spacing,
    remove_colour_flow,
    sample_frames,
)
from spaem.files.dicom.regions import read_regions
from spaem.files.dicom.series_type import describe_series_type
from spaem.files.dicom.stack import Stack, read_slice_spacing, read_stack
from spaem.files.geometry import LPS_TO_RAS
from spaem.files.read_errors import suppress_pydicom_warnings, translate_read_errors


@dataclass(frozen=True, eq=False)
class Series:
    """`screen_frames` (k, j, i) are the whole frames in grey, and `echo_frames` the same without colour flow.

    `swept_pane_index` is the pane that is used by default.
    """

    name: Path
    stack: Stack
    screen_frames: np.ndarray
    echo_frames: np.ndarray
    panes: list[Pane]
    swept_pane_index: int

    def get_image(self, pane_index: int | None = None) -> Image:
        """Return one pane, counted from 0, at its own spacing, on the grid of the whole frame and black outside it."""
        index = self.swept_pane_index if pane_index is None else pane_index
        if not 0 <= index < len(self.panes):
            raise InputError(f"{self.name}: has no pane {index + 1}; its frames show {len(self.panes)}")
        pane, stack = self.panes[index], self.stack
        ijk_to_ras = LPS_TO_RAS @ stack.matrix * [*pane.pixel_spacing, 1, 1]
        problem = pane.problem
        if not (problem or stack.has_step):
            pixel_size = format_spacing(pane.pixel_spacing)
            alternative = "a cine loop or separate stills" if len(stack.headers) > 1 else "a cine loop"
            problem = f"{NO_STEP_MESSAGE}, which may be {alternative} and not a sweep; its pixels are {pixel_size}"
        with suppress_pydicom_warnings:
            image = replace(
                Image.from_ijk(mask_outside_pane(self.echo_frames, pane, self.panes), ijk_to_ras, str(self.name)),
                uncalibrated=problem,
                spacing_sources=(stack.step_source, pane.spacing_source, pane.spacing_source),
                source=self._create_source(ijk_to_ras, index),
                series_type=describe_series_type(stack.headers[0]),
                coordinate_system=CoordinateSystem.PATIENT if stack.has_patient_positions else CoordinateSystem.UNKNOWN,
            )
            problem = find_spacing_problem(image, stack.headers[0].is_ultrasound, self._list_alternative_spacings())
        return replace(image, uncalibrated=problem)

    def get_pane_images(self) -> list[Image]:
        """Return each pane, cropped to its window."""
        return [self.get_image(index).cropped((slice(None), *pane.window)) for index, pane in enumerate(self.panes)]

    def _list_alternative_spacings(self) -> list[AlternativeSpacing]:
        """Return the attributes that also state the spacing. A value of exactly 1 mm is a writer's placeholder."""
        header, alternatives = self.stack.headers[0], []
        pixel_spacing = read_pixel_spacing(header)
        # One Pixel Spacing can describe only one of several panes.
        if pixel_spacing not in (None, (1, 1)) and not any(
            np.allclose(pane.pixel_spacing, pixel_spacing or (), rtol=SPACING_TOLERANCE) for pane in self.panes
        ):
            alternatives.append(AlternativeSpacing("Pixel Spacing", [math.nan, *reversed(pixel_spacing or ())]))
        # MRI scanners measure their positions, and often misuse this attribute. An ultrasound exporter computes them.
        step = read_slice_spacing(header)
        if header.is_ultrasound and self.stack.step_source is SpacingSource.POSITIONS and step not in (0, 1):
            alternatives.append(AlternativeSpacing("Spacing Between Slices", [step, math.nan, math.nan]))
        return alternatives

    def _create_source(self, ijk_to_ras: np.ndarray, pane_index: int) -> source.DicomSource:
        first, frames = self.stack.headers[0], self.stack.frames
        slices = tuple(source.get_slice_reference(*frames[index]) for index in self.stack.order)
        series = source.get_series_attributes(first)
        pixel_spacing = read_pixel_spacing(first) or (0, 0)
        has_positions = (
            self.stack.has_patient_positions
            and "FrameOfReferenceUID" in series
            and (first.frame_count > 1 or first.is_single_frame_class)
            and len(set(slices)) == len(slices)
            and np.allclose(pixel_spacing, self.panes[pane_index].pixel_spacing, rtol=SAME_SPACING_TOLERANCE)
        )
        files = tuple(header.path for header in self.stack.headers)
        study, shape = source.get_study_attributes(first), self.screen_frames.shape
        return source.DicomSource(
            study, series, files, slices, shape, ijk_to_ras, has_positions, pane_index, len(self.panes)
        )


def read_series(path: Path, files: Sequence[Path] = (), series: str | None = None) -> Series:
    """Return the series in the file or directory `path`, or in `files`, which messages then refer to as `path`.

    `series` selects one of several, by number, UID or description.
    """
    with translate_read_errors(files[0] if files else path):
        stack = read_stack(path, files or (find_dicom_files(path) if path.is_dir() else [path]), series)
        first = stack.headers[0]
        panes = _read_common_panes(path, stack)
        components = _read_sorted_frames(stack)
        screen_frames = Image.from_ijk(components, np.eye(4), str(path)).array
        echo_frames = remove_colour_flow(screen_frames, components, first)
        for pane in panes:
            is_calibrated = pane.spacing_source is SpacingSource.ULTRASOUND_REGION and not pane.problem
            if is_calibrated and is_enlarged(sample_frames(screen_frames), pane.window, read_regions(first)):
                evidence = "a smaller frame: the echoes are not where their region is"
                panes = [create_resized_pane(pane.pixel_spacing, first, evidence)]
                break
        return Series(path, stack, screen_frames, echo_frames, panes, find_swept_pane(screen_frames, panes))


def _read_common_panes(name: Path, stack: Stack) -> list[Pane]:
    """Return the panes of the first frame. Raises if the spacing changes, as it does with the depth setting."""
    # Headers share the parsed values that they repeat, so identity finds the few that need comparing.
    keywords = ("SequenceOfUltrasoundRegions", "PixelSpacing", "SharedFunctionalGroupsSequence")
    distinct = {tuple(id(header.get(keyword)) for keyword in keywords): header for header in stack.headers}
    pane_spacings = [[pane.pixel_spacing for pane in read_declared_panes(header)] for header in distinct.values()]
    values = [header.get_frame_value(index, "PixelMeasuresSequence", "PixelSpacing") for header, index in stack.frames]
    frame_spacings = [
        np.array(value, float).ravel() for value in {id(value): value for value in values if value}.values()
    ]
    for spacings in (pane_spacings, frame_spacings):
        for spacing in spacings:
            if len(spacing) != len(spacings[0]) or not np.allclose(spacing, spacings[0], rtol=SAME_SPACING_TOLERANCE):
                raise InputError(f"{name}: the pixel size changes from slice to slice")
    return read_declared_panes(stack.headers[0])


def _read_sorted_frames(stack: Stack) -> np.ndarray:
    """Return the frames in slice order, as (k, j, i, component)."""
    if len(stack.headers) > 1:
        return np.stack(pixels.read_slices([stack.headers[index] for index in stack.order]))
    frames = pixels.read_frames(stack.headers[0])
    return frames if (np.diff(stack.order) > 0).all() else frames[stack.order]

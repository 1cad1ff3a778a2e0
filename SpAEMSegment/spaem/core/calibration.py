"""Whether the spacing of an image can be measured with, given the source of each axis's value."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from spaem.core.image import CoordinateSystem, Image, SpacingSource, SpacingSources

NO_SPACING_MESSAGE = "the file states no spacing"
NO_STEP_MESSAGE = "the file gives no step between its frames"
"""Starts every problem that the step alone resolves. Scenes store problems as text, so this prefix must not change."""
SPACING_TOLERANCE = 0.01
"""Relative. Rounding in a header stays far below it."""

_LIBRARY_DEFAULT_MM = 1.0
_VOXEL_RANGE_MM = (0.005, 20.0)
_MAX_ULTRASOUND_STEP_MM = 10.0
_SWEEP_LENGTH_RANGE_MM = (20.0, 300.0)
_MIN_SHORT_SWEEP_STEP_MM = 0.5  # A short stack with a step above this is a cropped sweep, not a wrong unit.
_NOMINAL_WIDTH_MM, _NOMINAL_SWEEP_LENGTH_MM = 90.0, 65.0
_SUSPECT_HEIGHT_RATIO, _CONCLUSIVE_HEIGHT_RATIO = 1.12, 1.2
_DISPLAY_RESOLUTIONS_DPI = (72, 96, 120, 144, 150, 300)
_DISPLAY_TOLERANCE = 3e-4  # PNG rounds a resolution to whole pixels per metre.


@dataclass(frozen=True)
class Calibration:
    """The fields of `Image` that a volume's files determine. `problem` is its `uncalibrated`."""

    problem: str
    sources: SpacingSources
    coordinate_system: CoordinateSystem = CoordinateSystem.PATIENT
    series_type: str = ""


@dataclass(frozen=True)
class AlternativeSpacing:
    """A second statement of the spacing in a file: its header field, and mm per array axis (NaN where unstated)."""

    field_name: str
    spacing: Sequence[float]


def find_spacing_problem(
    image: Image, is_ultrasound: bool = False, alternatives: Iterable[AlternativeSpacing] = ()
) -> str:
    """Return the reason why `image.spacing` cannot be measured with, or "" if it can.

    The readers call this with the `alternatives` that a file holds. It is called again once the modality is known,
    because a 1 mm step or a monitor's pixel size is only suspect in ultrasound. A problem of the pixels takes
    precedence, so that `lacks_only_step` of the result is True only if the pixels are calibrated.
    """
    if image.uncalibrated and not lacks_only_step(image.uncalibrated):
        return image.uncalibrated
    step_axis = _find_step_axis(image)
    alternatives = list(alternatives)
    if problem := _find_pixel_problem(image, step_axis, is_ultrasound, alternatives) or image.uncalibrated:
        return problem
    return "" if image.is_2d else _find_step_problem(image, step_axis, is_ultrasound, alternatives)


def find_shared_spacing_problem(images: Sequence[Image], heights_mm: Sequence[float]) -> tuple[str, bool]:
    """Return why one spacing may not fit both stills of a pair, or ""; and whether the evidence is conclusive.

    `heights_mm` are the organ's heights in the two `images`. They measure one length, so their ratio estimates that
    of the magnifications. On real pairs at a true spacing it is usually within `_SUSPECT_HEIGHT_RATIO`.
    """
    if not all(SpacingSource.USER_SHARED in image.spacing_sources for image in images):
        return "", False
    log_ratio = math.log(heights_mm[1] / heights_mm[0])
    if abs(log_ratio) <= math.log(_SUSPECT_HEIGHT_RATIO):
        return "", False
    # A frame that is larger in about the same proportion as its height has been resized.
    log_frame_ratio = math.log(images[1].array.size / images[0].array.size) / 2
    is_resized = abs(log_ratio - log_frame_ratio) < abs(log_ratio) / 2
    heights = " and ".join(f"{height:.0f}" for height in heights_mm)
    problem = f"one spacing was given for both stills, but the gland's heights of {heights} mm suggest two scales"
    return problem, is_resized or abs(log_ratio) > math.log(_CONCLUSIVE_HEIGHT_RATIO)


def lacks_only_step(problem: str) -> bool:
    """Return True if an image with this spacing problem has calibrated pixels."""
    return problem.startswith(NO_STEP_MESSAGE)


def get_working_scale(image: Image, is_ultrasound: bool = False) -> np.ndarray:
    """Return (3,) factors on `image.spacing` that replace an impossible spacing by a nominal one; otherwise ones.

    A method that resamples to millimetres needs them to bound its memory on a scan whose sizes are withheld.
    """
    step_axis, extent = _find_step_axis(image), image.spacing * image.shape
    scale = np.ones(3)
    if not _is_possible_voxel_size(np.delete(image.spacing, step_axis)):
        scale[:] = _NOMINAL_WIDTH_MM / np.delete(extent, step_axis).max()
    step, frame_count = image.spacing[step_axis] * scale[step_axis], image.shape[step_axis]
    if frame_count > 1 and not _is_possible_step(step, frame_count, is_ultrasound):
        scale[step_axis] = _NOMINAL_SWEEP_LENGTH_MM / extent[step_axis]
    return scale


def format_spacing(spacing: Iterable[float]) -> str:
    return " by ".join(f"{value:.4g}" for value in spacing) + " mm"


def _find_step_axis(image: Image) -> int:
    """Return the array axis across the frames: the one that leaves square pixels, or else the coarsest."""
    if image.is_2d:
        return image.shape.index(1)
    for axis in range(3):
        height, width = np.delete(image.spacing, axis)
        if abs(height / width - 1) <= SPACING_TOLERANCE:
            return axis
    is_first_axis_suspect = image.spacing_sources[0] is SpacingSource.DEFAULT or image.spacing[0] < _VOXEL_RANGE_MM[0]
    return 0 if is_first_axis_suspect else int(image.spacing.round(6).argmax())


def _find_pixel_problem(
    image: Image, step_axis: int, is_ultrasound: bool, alternatives: Sequence[AlternativeSpacing]
) -> str:
    axes = [axis for axis in (2, 1, 0) if axis != step_axis]
    spacing, sources = image.spacing[axes], {image.spacing_sources[axis] for axis in axes}
    if SpacingSource.DEFAULT in sources:
        return image.uncalibrated or NO_SPACING_MESSAGE
    if conflict := _find_conflict(image, axes, alternatives):
        return f"the file gives two pixel sizes: {conflict}"
    if not _is_possible_voxel_size(spacing):
        return f"pixels of {format_spacing(spacing)} are not possible; the unit may be wrong"
    if not is_ultrasound or sources != {SpacingSource.HEADER}:
        return ""
    for dpi in _DISPLAY_RESOLUTIONS_DPI:
        if np.allclose(spacing, 25.4 / dpi, rtol=_DISPLAY_TOLERANCE, atol=0):
            return f"pixels of {format_spacing(spacing)} are a display's {dpi} dpi, not a size in the patient"
    if _is_library_default(image, axes):
        return "exactly 1 mm is what ultrasound gets when its calibration is lost"
    return ""


def _find_step_problem(
    image: Image, step_axis: int, is_ultrasound: bool, alternatives: Sequence[AlternativeSpacing]
) -> str:
    step, source, frame_count = image.spacing[step_axis], image.spacing_sources[step_axis], image.shape[step_axis]
    if source is SpacingSource.DEFAULT:
        return NO_STEP_MESSAGE
    if conflict := _find_conflict(image, [step_axis], alternatives):
        return f"{NO_STEP_MESSAGE} that its fields agree on: {conflict}"
    if not _is_possible_step(step, frame_count, is_ultrasound):
        length = f"{frame_count} frames at {step:.4g} mm would span {frame_count * step:.4g} mm"
        return f"{NO_STEP_MESSAGE} that is possible: {length}"
    if is_ultrasound and source is SpacingSource.HEADER and _is_library_default(image, [step_axis]):
        return f"{NO_STEP_MESSAGE} but the 1 mm that programs write by default"
    return ""


def _find_conflict(image: Image, axes: list[int], alternatives: Sequence[AlternativeSpacing]) -> str:
    for alternative in alternatives:
        spacing = np.asarray(alternative.spacing, float)[axes]
        if (np.abs(spacing / image.spacing[axes] - 1) > SPACING_TOLERANCE).any():
            return f"{format_spacing(image.spacing[axes])}, but {format_spacing(spacing)} in {alternative.field_name}"
    return ""


def _is_possible_voxel_size(spacing: np.ndarray | float) -> bool:
    return bool(np.all((spacing >= _VOXEL_RANGE_MM[0]) & (spacing <= _VOXEL_RANGE_MM[1])))


def _is_possible_step(step: float, frame_count: int, is_ultrasound: bool) -> bool:
    if not is_ultrasound:
        return _is_possible_voxel_size(step)
    min_length, max_length = _SWEEP_LENGTH_RANGE_MM
    is_too_short = step * frame_count < min_length and step < _MIN_SHORT_SWEEP_STEP_MM
    return not is_too_short and step <= _MAX_ULTRASOUND_STEP_MM and step * frame_count <= max_length


def _is_library_default(image: Image, axes: list[int]) -> bool:
    """Return True if the spacing along `axes` is 1 mm and nothing else in the geometry shows that it was measured.

    A converter that has no spacing has no position either. It writes coordinate axes and a zero origin, which
    flipping, cropping or centring leaves at a multiple of 0.5 mm.
    """
    is_default = np.isclose(image.spacing, _LIBRARY_DEFAULT_MM, rtol=0, atol=1e-5)
    if not is_default[axes].all():
        return False
    is_unspecified = np.array([source is not SpacingSource.USER for source in image.spacing_sources])
    if len(axes) == 2 and is_default[is_unspecified & (np.array(image.shape) > 1)].all():
        return True
    directions = image.directions[:, axes]
    half_millimetres = 2 * image.affine[:3, 3] @ directions
    is_axis_aligned = np.allclose(np.abs(directions).max(axis=0), 1, rtol=0, atol=1e-6)
    return is_axis_aligned and np.allclose(half_millimetres, np.rint(half_millimetres), rtol=0, atol=1e-4)

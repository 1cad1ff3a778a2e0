"""Applying a spacing that the user specifies, and reporting when it replaces a file's value."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spaem.core.calibration import (
    NO_STEP_MESSAGE,
    SPACING_TOLERANCE,
    find_spacing_problem,
    format_spacing,
    lacks_only_step,
)
from spaem.core.errors import Flag, FlagCode
from spaem.core.image import Image, SpacingSource


def apply_spacing(image: Image, spacing: Sequence[float] | None) -> Image:
    """Return `image` at `spacing`, in mm: (step,), (pixel width, pixel height) or (width, height, step)."""
    if spacing is None:
        return image
    if len(spacing) == 1:
        result = replace(
            image.with_spacing([*image.spacing[:0:-1], *spacing]),
            spacing_sources=(SpacingSource.USER, *image.spacing_sources[1:]),
            uncalibrated="" if lacks_only_step(image.uncalibrated) else image.uncalibrated,
        )
    else:
        result = image.with_spacing(spacing)
        if result.uncalibrated:
            result = replace(result, uncalibrated=f"{NO_STEP_MESSAGE}, of which there are {image.shape[0]}")
    return replace(result, uncalibrated=find_spacing_problem(result))


def apply_measurement_spacing(
    original: Image, spacing: Sequence[float] | None, is_ultrasound: bool = True
) -> tuple[Image, tuple[Flag, ...]]:
    """Return `apply_spacing(original, spacing)`, with a flag if that replaces a usable value of the file.

    With `is_ultrasound`, a value that ultrasound could not be measured with, such as a default 1 mm step, is not
    usable.
    """
    image = apply_spacing(original, spacing)
    if image is original:
        return image, ()
    is_changed = ~np.isclose(image.spacing, original.spacing, rtol=SPACING_TOLERANCE, atol=0)
    replaced_values = []
    if is_changed[1:].any() and not lacks_pixel_spacing(original, is_ultrasound):
        replaced_values.append(f"pixels of {format_spacing(original.spacing[:0:-1])}")
    if is_changed[0] and original.shape[0] > 1 and not _lacks_step(original, is_ultrasound):
        replaced_values.append(f"step of {format_spacing(original.spacing[:1])}")
    if not replaced_values:
        return image, ()
    return image, (
        Flag(FlagCode.RESPACED, f"The stated spacing replaces the file's own {' and '.join(replaced_values)}."),
    )


def apply_training_spacing(original: Image, spacing: Sequence[float] | None) -> Image:
    """Apply `spacing` only where the file has no usable value: a prior has no report to carry a flag."""
    if spacing is None:
        return original
    if len(spacing) > 1 and lacks_pixel_spacing(original):
        return apply_spacing(original, spacing)
    if len(spacing) != 2 and _lacks_step(original, is_ultrasound=True):
        return apply_spacing(original, spacing[-1:])
    return original


def lacks_pixel_spacing(image: Image, is_ultrasound: bool = True) -> bool:
    """Return True if the pixels of `image` have no size that can be measured with."""
    problem = find_spacing_problem(image, is_ultrasound)
    return bool(problem) and not lacks_only_step(problem)


def _lacks_step(image: Image, is_ultrasound: bool) -> bool:
    if image.spacing_sources[0] is SpacingSource.DEFAULT:
        return True
    # Without the pixels' problem, any problem that remains is the step's.
    problem = image.uncalibrated if lacks_only_step(image.uncalibrated) else ""
    sources = (image.spacing_sources[0], SpacingSource.USER, SpacingSource.USER)
    return bool(find_spacing_problem(replace(image, uncalibrated=problem, spacing_sources=sources), is_ultrasound))

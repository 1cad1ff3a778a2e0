"""Frames of a sweep that show no new tissue: blank frames, lost contact and pauses."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spaem.core.filters import downsample_image
from spaem.core.image import Image
from spaem.core.morphology import erode_mask, find_runs

_CELL_COUNT = 48  # Across a frame: cells this large average away electronic noise.
_REFERENCE_QUANTILE = 0.75  # The quantile, over the frames, that represents a normal frame.
# Contact is lost if the median echo is below this fraction of a normal frame's, and so is the peak or the contrast.
_DARK_MEDIAN_RATIO, _DARK_PEAK_RATIO, _DARK_CONTRAST_RATIO = 0.8, 0.45, 0.2
_CONTACT_LOSS_MM, _CONTACT_LOSS_RATIO = 3.0, 0.55  # The contrast falls to this ratio within this distance.
_MIN_MEDIAN_TO_PEAK = 0.12
_NEAR_FIELD_CELLS = 3  # Cells from the fan's edge. A probe in air still rings there.
_REPEAT_CHANGE_RATIO = 0.22  # Of the change from one normal frame to the next.

type FaultType = Literal["blank", "dark", "pause", "uneven", "reversed", "retraced"]
"""`spaem.preprocessing.probe_motion` finds the last three."""


@dataclass(frozen=True, eq=False)
class FrameFault:
    """A run of frames with one fault. The (2, 3) `end_points` lie on its outer faces, in the image's coordinates."""

    fault_type: FaultType
    end_points: np.ndarray
    frame_count: int


def downsample_frames(image: Image, slice_axis: int, black_level: float) -> np.ndarray:
    """Return (frames, rows, columns) block means above `black_level`."""
    width = np.delete(image.spacing * image.shape, slice_axis).max() / _CELL_COUNT
    cells = downsample_image(image, np.where(np.arange(3) == slice_axis, image.spacing, width))
    return np.moveaxis(cells.array, slice_axis, 0) - np.float32(black_level)


def find_dark_frames(frames: np.ndarray, step_mm: float) -> np.ndarray:
    """Return a mask of the downsampled `frames` that were taken with the probe out of contact.

    Urine and the gel of a test object are not mistaken for that, because they leave some tissue bright.
    """
    brightest = frames.max(axis=0)
    inner = erode_mask(np.pad(brightest > 0.05 * brightest.max(), 1), _NEAR_FIELD_CELLS)[1:-1, 1:-1]
    if not inner.any():
        return np.zeros(len(frames), bool)
    median, peak = np.quantile(frames[:, inner], [0.5, 0.97], axis=1)
    reference_median, reference_peak, reference_contrast = np.quantile(
        [median, peak, peak - median], _REFERENCE_QUANTILE, axis=1
    )
    is_faint = (peak < _DARK_PEAK_RATIO * reference_peak) | (peak - median < _DARK_CONTRAST_RATIO * reference_contrast)
    # In a gel without echoes, every frame's median is dark.
    is_dark = (
        is_faint
        & (median < _DARK_MEDIAN_RATIO * reference_median)
        & (reference_median > _MIN_MEDIAN_TO_PEAK * reference_peak)
    )
    # Contact is lost within a few frames. The tissue beyond the gland only fades.
    contrast, radius = peak - median, max(1, round(_CONTACT_LOSS_MM / step_mm))
    is_sudden = (
        sliding_window_view(np.pad(contrast, radius, "edge"), 2 * radius + 1).max(axis=1) * _CONTACT_LOSS_RATIO
        > contrast
    )
    for start, stop in find_runs(is_dark):
        is_dark[start:stop] = is_sudden[start:stop].any()
    return is_dark


def find_repeated_frames(frames: np.ndarray) -> np.ndarray:
    """Return a mask of the downsampled `frames` that repeat the previous one more often than resampling explains."""
    changes = np.abs(np.diff(frames, axis=0)).mean(axis=(1, 2))
    is_repeat = np.concatenate([[False], changes < _REPEAT_CHANGE_RATIO * np.quantile(changes, 0.85)])
    first_indices = np.maximum.accumulate(np.arange(len(is_repeat)) * ~is_repeat)
    lengths = np.bincount(first_indices, minlength=len(is_repeat))[~is_repeat]
    usual_length = np.median(lengths) + (np.mean(lengths > np.median(lengths)) > 0.2)
    return np.arange(len(is_repeat)) - first_indices >= usual_length


def group_frame_faults(fault_type: FaultType, is_faulty: np.ndarray, view: Image, slice_axis: int) -> list[FrameFault]:
    """Return one fault for each run of `is_faulty` frames of `view`."""
    return [
        create_frame_fault(fault_type, start, stop, view, slice_axis) for start, stop in find_runs(is_faulty).tolist()
    ]


def create_frame_fault(fault_type: FaultType, start: int, stop: int, view: Image, slice_axis: int) -> FrameFault:
    indices = np.tile((np.array(view.shape) - 1) / 2, (2, 1))
    indices[:, slice_axis] = start - 0.5, stop - 0.5
    return FrameFault(fault_type, view.to_ras(indices), stop - start)

"""Changes of the probe's speed or direction during a sweep, found from the decorrelation of texture between frames."""

import numpy as np

from spaem.core.filters import gaussian_blur
from spaem.core.morphology import erode_mask
from spaem.preprocessing.frames import FaultType

MIN_AFFECTED_FRACTIONS = {"uneven": 0.15, "reversed": 0.06, "retraced": 0.3}
"""The fraction of an outline's length that each fault must affect to make its volume wrong.

A retraced end does not move the frames before it, so it matters only if the outline runs far into it.
"""
_STEP_MM = 1.5  # Frames closer than this are subsampled, since noise would dominate their differences.
_MIN_FRAME_COUNT, _MIN_CELL_COUNT = 10, 100
_HIGH_PASS_SIGMA_CELLS = 1.5
_MIN_RUN_LENGTH = 5
_MIN_SPEED_RATIO = 1.55
"""Between a run of frames and the rest. Anatomy alone changes the rate of decorrelation by less."""
_MAX_REVISIT_RATIO, _MAX_REVISIT_STEPS = 0.7, 0.85


def find_motion_faults(frames: np.ndarray, step_mm: float) -> list[tuple[FaultType, int, int]]:
    """Return the type, start and stop index of each fault in the (frames, rows, columns) output of `downsample_frames`.

    "uneven" is a run whose speed differs from the rest. "reversed" spans the frames over which the probe slipped back
    and then advanced again. "retraced" is a reversal that continues to an end of the recording.
    """
    stride = max(1, round(_STEP_MM / step_mm))
    distances = _compute_texture_distances(frames[::stride])
    if distances is None:
        return []
    faults = _find_reversals(distances) + _find_speed_change(np.diagonal(distances, 1))
    return [(fault_type, stride * start, min(stride * stop, len(frames))) for fault_type, start, stop in faults]


def _compute_texture_distances(frames: np.ndarray) -> np.ndarray | None:
    """Return (frames, frames) distances, proportional to small displacements, or None if there is no texture."""
    is_inside = erode_mask(np.mean(frames > 0.02 * frames.max(), axis=0) > 0.9, 2)
    if len(frames) < _MIN_FRAME_COUNT or np.count_nonzero(is_inside) < _MIN_CELL_COUNT:
        return None
    roots = np.sqrt(frames.clip(0))
    texture = (roots - gaussian_blur(roots, [0, _HIGH_PASS_SIGMA_CELLS, _HIGH_PASS_SIGMA_CELLS]))[:, is_inside]
    texture -= texture.mean(axis=0)  # The probe's rings are the same in every frame.
    # Compression keeps a few strong edges, such as the bladder's, from outweighing the speckle.
    texture = np.tanh(texture / (2 * np.median(np.abs(texture)) + 1e-6))
    texture /= np.linalg.norm(texture, axis=1, keepdims=True) + 1e-6
    return np.sqrt(-np.log((texture @ texture.T).clip(0.05, 1 - 1e-4)))


def _find_reversals(distances: np.ndarray) -> list[tuple[FaultType, int, int]]:
    """A frame revisits an earlier one if they are closer than adjacent frames, and than a frame between them."""
    frame_count = len(distances)
    farthest_between = np.maximum.accumulate(np.triu(distances, 1), axis=1)
    step_distance = np.median(np.diagonal(distances, 1))
    is_revisit = (distances < _MAX_REVISIT_RATIO * farthest_between) & (distances < _MAX_REVISIT_STEPS * step_distance)
    is_revisit &= farthest_between > step_distance / 2  # A pause is another fault.
    spans: list[list[int]] = []
    for start, last in np.argwhere(np.triu(is_revisit, 2)).tolist():
        # The reversals at the two ends of a short recording overlap by up to half of their spans.
        if spans and start < (spans[-1][1] - 1 if spans[-1][0] else spans[-1][1] / 2):
            spans[-1][1] = max(spans[-1][1], last + 1)
        else:
            spans.append([start, last + 1])
    return [("retraced" if start == 0 or stop == frame_count else "reversed", start, stop) for start, stop in spans]


def _find_speed_change(speeds: np.ndarray) -> list[tuple[FaultType, int, int]]:
    """Return the run of steps whose mean log speed differs most significantly from the rest, if it differs enough."""
    log_speeds = np.log(speeds)
    # A median of three removes the single steps that a pause or a gain change causes.
    log_speeds = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(log_speeds, 1, "reflect"), 3), axis=1)
    count, totals = len(speeds), np.r_[0, log_speeds.cumsum()]
    starts, stops = np.triu_indices(count + 1, _MIN_RUN_LENGTH)
    starts, stops = (indices[count - (stops - starts) >= _MIN_RUN_LENGTH] for indices in (starts, stops))
    if not len(starts):
        return []
    lengths, sums = stops - starts, totals[stops] - totals[starts]
    differences = sums / lengths - (totals[-1] - sums) / (count - lengths)
    best = int(np.argmax(differences**2 * lengths * (count - lengths)))
    if abs(differences[best]) < np.log(_MIN_SPEED_RATIO):
        return []
    return [("uneven", int(starts[best]), int(stops[best]) + 1)]

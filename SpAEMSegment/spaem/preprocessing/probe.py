"""Finding the probe: a black notch in the fan, under the bright arc of the rectal wall."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spaem.core.filters import build_interpolation_matrix, downsample_image
from spaem.core.image import Image
from spaem.core.morphology import dilate_in_frames
from spaem.preprocessing.fan import find_slice_axis
from spaem.preprocessing.intensity import compute_intensity_p90
from spaem.preprocessing.orientation import SIDES

_PIXEL_MM = 1.5
_RADII_MM = (7, 9, 11, 13.5, 16.5, 20, 24)
_ANGLES = np.radians(np.linspace(-60, 60, 11))
_MARGIN_PIXELS = int(max(_RADII_MM) / _PIXEL_MM) + 3
_ARC_OFFSETS = np.rint(
    _MARGIN_PIXELS
    + np.multiply.outer(np.add.outer(_RADII_MM, [1.5, -2.5]) / _PIXEL_MM, np.c_[-np.cos(_ANGLES), np.sin(_ANGLES)])
).astype(int)
"""(radii, 2, angles, 2): the row and column of each point of the wall, and of the notch just within it."""
_SLAB_HALF_WIDTH_MM = 5.0
_HEADER_WEIGHT = 1.25
_WEDGE_TOLERANCE = 0.08  # Of the fan's width.


@dataclass(frozen=True)
class ProbeDetection:
    side: str
    score: float
    """The arc's contrast relative to the 90th percentile: higher if edges are concentric with it, lower off centre."""


def find_probe(image: Image) -> ProbeDetection:
    """Return the side of a canonical scan on which the probe lies. Posterior, which the header implies, wins a tie."""
    scores = dict.fromkeys(SIDES, 0.0)
    for slice_axis in range(3):
        axes = [axis for axis in range(3) if axis != slice_axis]
        if min(image.shape[axis] for axis in axes) < 8:
            continue
        # The tip of an end-fire probe shows in some frames only. Across the frames, a bladder can resemble it.
        is_frame_plane = image.is_2d or image.spacing[slice_axis] > 0.9 * image.spacing.max()
        for plane_image in _iterate_slab_means(
            image, slice_axis, (0.3, 0.5, 0.7) if is_frame_plane and not image.is_2d else (0.5,)
        ):
            for side, (axis, end) in SIDES.items():
                if axis != slice_axis:
                    score = _score_probe((plane_image if axis == axes[0] else plane_image.T)[::end])
                    scores[side] = max(scores[side], score * (1 if is_frame_plane else 0.75))
    side = max(SIDES, key=lambda name: scores[name] * (_HEADER_WEIGHT if name == "posterior" else 1))
    return ProbeDetection(_find_sector_apex(image) or side, scores[side])


def _find_sector_apex(image: Image) -> str | None:
    """Return the side towards which the fan narrows, if it is a symmetric wedge. So narrow a sector has no notch."""
    slice_axis = find_slice_axis(image)
    fan = image.array.max(axis=slice_axis, keepdims=True) > 0
    for side, (axis, end) in SIDES.items():
        if axis != slice_axis and image.shape[axis] >= 8:
            rows = fan.transpose(slice_axis, axis, 3 - slice_axis - axis)[0, ::end]
            widths = rows[len(rows) // 3 :].mean(axis=1)
            wedge = np.linspace(widths[0], widths[-1], len(widths))
            is_wedge = widths[-1] < widths[0] / 3 and np.abs(widths - wedge).max() < _WEDGE_TOLERANCE
            if is_wedge and np.mean(rows != rows[:, ::-1]) < _WEDGE_TOLERANCE:
                return side
    return None


def _iterate_slab_means(image: Image, slice_axis: int, fractions: tuple[float, ...]) -> Iterator[np.ndarray]:
    """Yield the mean of the planes around each fraction of the total brightness, on square pixels."""
    profile = np.moveaxis(image.array, slice_axis, 0).sum(axis=(1, 2)).cumsum()
    half = int(_SLAB_HALF_WIDTH_MM / image.spacing[slice_axis])
    for middle in np.searchsorted(profile, profile[-1] * np.array(fractions)):
        region = tuple(
            slice(max(middle - half, 0), middle + half + 1) if n == slice_axis else slice(None) for n in range(3)
        )
        slab = downsample_image(image.cropped(region), np.where(np.arange(3) == slice_axis, np.inf, _PIXEL_MM))
        plane = slab.array.squeeze(slice_axis)
        row_values, column_values = (
            build_interpolation_matrix(np.linspace(0, size - 1, round(size * step / _PIXEL_MM)), size).astype(
                np.float32
            )
            for size, step in zip(plane.shape, np.delete(slab.spacing, slice_axis), strict=True)
        )
        plane_image = row_values @ plane @ column_values.T
        yield np.minimum(plane_image / max(compute_intensity_p90(plane_image), 1e-30), 1.5)


def _score_probe(plane_image: np.ndarray) -> float:
    """Return the score of a probe beyond the last row."""
    strength, centre = _find_best_arc(plane_image) if min(plane_image.shape) > 2 else (0, np.zeros(2))
    if strength <= 0:
        return 0
    lateral_offset = (
        plane_image.sum(axis=0) @ np.arange(plane_image.shape[1]) / plane_image.sum() - centre[1]
    ) * _PIXEL_MM
    return float(strength * (1 + _compute_edge_alignment(plane_image, centre)) / (1 + (lateral_offset / 30) ** 2))


def _find_best_arc(plane_image: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the best contrast of a bright arc over a black notch that is open towards the last row, and its centre."""
    rows, columns = plane_image.shape[0] + _MARGIN_PIXELS, plane_image.shape[1]
    width, margins = (
        columns + 2 * _MARGIN_PIXELS,
        ((_MARGIN_PIXELS, 2 * _MARGIN_PIXELS + 1), (_MARGIN_PIXELS, _MARGIN_PIXELS)),
    )
    # The rows lie end to end, so that a point of an arc is one offset for all centres.
    wall = np.pad(plane_image, margins).ravel()
    for offset in (1, width):
        wall[offset:] = np.maximum(wall[offset:], wall[:-offset])
    # Nothing is seen behind the probe, though a faint ring may be. Beyond the image, nothing is known to be black.
    behind = plane_image[::-1].cumsum(axis=0)[::-1] / 6
    notch = 2 * np.pad(np.minimum(np.maximum(plane_image, behind), 1), margins, constant_values=1).ravel()
    walls, notches = (sliding_window_view(array, rows * width) for array in (wall, notch))
    scores = []
    for outer, inner in _ARC_OFFSETS @ [width, 1]:
        contrast = walls[outer]
        contrast -= notches[inner]
        scores.append(contrast.mean(axis=0) + contrast.min(axis=0))
    best = np.max(scores, axis=0).reshape(rows, width)[:, :columns] / 2
    return max(float(best.max()), 0), np.array(np.unravel_index(best.argmax(), best.shape))


def _compute_edge_alignment(plane_image: np.ndarray, centre: np.ndarray) -> float:
    """Return the mean of cos 2φ, with φ between an edge's normal and the beam, in front of the probe."""
    beam = (np.arange(plane_image.shape[0]) - centre[0])[:, None] + 1j * (np.arange(plane_image.shape[1]) - centre[1])
    row_values, column_values = np.gradient(plane_image)
    is_near = ~dilate_in_frames(plane_image[None] <= 0.1, 0)[0] & (beam.real < 0) & (np.abs(beam) < 50 / _PIXEL_MM)
    edges = (row_values + 1j * column_values)[is_near] / np.exp(1j * np.angle(beam[is_near]))
    return float((edges**2).real.sum() / max((np.abs(edges) ** 2).sum(), 1e-12))

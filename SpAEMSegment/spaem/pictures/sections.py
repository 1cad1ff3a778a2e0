"""Magnified slices through an organ."""

from collections.abc import Sequence

import numpy as np

from spaem.core.image import Image, find_bounding_region
from spaem.pictures.views import (
    ColourMap,
    Viewport,
    apply_intensity_window,
    draw_orientation_labels,
    find_contour_pixels,
    to_display_orientation,
)

SCALE_BAR_MM = 10
_MARGIN_FRACTION = 0.15  # Of the organ's size, on each side. It shows whether the outline ends too early.


def render_sections(
    image: Image,
    labels: Image,
    axis: int,
    indices: Sequence[int],
    size: int,
    colours: ColourMap,
    scale_bar: bool = False,
    lines: Sequence[tuple[np.ndarray, Sequence[int]]] = (),
    sides: bool = True,
) -> list[np.ndarray]:
    """Return a (size, size, 3) uint8 view for each of `indices` along the array `axis`, oriented as in `three_views`.

    `labels` lies on the grid of `image`, and the classes in `colours` are outlined. Each of `lines` is a (2, 3) array
    of RAS points and an RGB colour. With `sides`, letters mark the sides of the patient.
    """
    region = find_bounding_region(labels.array) if labels.array.any() else tuple(map(slice, [0] * 3, labels.shape))
    starts, stops = np.array([(axis_slice.start, axis_slice.stop) for axis_slice in region]).T
    width_mm = float(np.delete((stops - starts) * image.spacing, axis).max()) * (1 + 2 * _MARGIN_FRACTION)
    centre, half_widths = (starts + stops) / 2, width_mm / 2 / image.spacing
    field_of_view = [
        slice(max(int(low), 0), int(high) + 1)
        for low, high in zip(centre - half_widths, centre + half_widths, strict=True)
    ]
    normal_axis = int(np.abs(image.directions[:, axis] @ image.to_canonical().directions).argmax())

    def extract_plane(source: Image, index: int) -> Image:
        cropped = source.cropped(
            tuple(
                slice(index, index + 1) if other_axis == axis else field_of_view[other_axis] for other_axis in range(3)
            )
        )
        return to_display_orientation(cropped)

    planes, views = [extract_plane(image, index) for index in indices], []
    for index, scan, grey_levels in zip(indices, planes, apply_intensity_window(planes), strict=True):
        viewport, section = Viewport(scan, normal_axis, width_mm / size, size), extract_plane(labels, index).array
        view = np.repeat(np.rint(viewport.resample_linear(grey_levels)).astype(np.uint8)[..., None], 3, axis=2)
        for value, colour in colours.items():
            if (inside := section == value).any():
                view[find_contour_pixels(viewport.resample_linear(inside) > 0.5, size)] = colour
        for ends, colour in lines:
            _draw_caliper(view, viewport.to_pixel_coordinates(ends), colour)
        if sides:
            draw_orientation_labels(view, normal_axis)
        if scale_bar:
            inset = size // 24
            view[-inset - max(size // 80, 2) : -inset, inset : inset + round(SCALE_BAR_MM * size / width_mm)] = 255
        views.append(view)
    return views


def _draw_caliper(view: np.ndarray, ends: np.ndarray, colour: Sequence[int]) -> None:
    """Draw a line between the (2, 2) pixel coordinates `ends`, with a tick across each end."""
    size = len(view)
    direction = (ends[1] - ends[0]) / max(float(np.linalg.norm(ends[1] - ends[0])), 1e-9)
    tick = np.array([-direction[1], direction[0]]) * size / 50
    for start, stop in np.array([ends, *([end - tick, end + tick] for end in ends)]):
        for corner in np.ndindex(2, 2):
            pixels = np.floor(np.linspace(start, stop, 2 * size) + corner).astype(int)
            view[*pixels[((pixels >= 0) & (pixels < size)).all(axis=1)].T] = colour

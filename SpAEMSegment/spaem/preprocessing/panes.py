"""The fans of a recording, without the screen around them and without frames that hold no echoes."""

from dataclasses import dataclass

import numpy as np

from spaem.core.image import Image, Region, find_bounding_region
from spaem.core.morphology import label_connected_components
from spaem.preprocessing.fan import find_fan, find_slice_axis
from spaem.preprocessing.frames import (
    FrameFault,
    create_frame_fault,
    downsample_frames,
    find_dark_frames,
    find_repeated_frames,
    group_frame_faults,
)
from spaem.preprocessing.probe_motion import find_motion_faults

_MIN_SIZE = 3  # Frames, rows or columns that an image needs.
_MIN_PANE_WIDTH_MM, _MIN_TOUCHING_PAIR_WIDTH_MM = 25.0, 105.0  # A narrower pair must have a clear gap.
_MAX_JUNCTION_RATIO = 0.3  # Two fans meet where the foreground's span is below this fraction of each one's.
_MAX_FAN_WIDTH_MM, _MAX_FAN_ASPECT = 150.0, 2.6  # The aspect is width over depth: a half disc has 2.
_MAX_COMPONENT_ASPECT = 5  # Length over breadth: a longer strip is a banner or a grey bar.
_MAX_UNIFORM_FRACTION = 0.75  # If more pixels than this equal their neighbour, a component is graphics.


@dataclass(frozen=True, eq=False)
class Pane:
    """`fan_image` is the canonical view of one fan. `full_image` is the recording, with the same frames filled in."""

    full_image: Image
    fan_image: Image
    faults: tuple[FrameFault, ...]


def find_panes(image: Image, black_level: float) -> list[Pane]:
    """Return each pane of the screen, the largest first."""
    view = image.to_canonical()
    slice_axis = find_slice_axis(view)
    panes = [view.cropped(region) for region in _find_pane_regions(view, slice_axis, black_level)]
    return [
        _extract_pane(image, pane, slice_axis, black_level) for pane in sorted(panes, key=lambda pane: -pane.array.size)
    ]


def _extract_pane(image: Image, pane: Image, slice_axis: int, black_level: float) -> Pane:
    """Frames without echoes are cut from the ends, and elsewhere filled from their nearest neighbours."""
    frame_count, frame_axes = pane.shape[slice_axis], tuple({0, 1, 2} - {slice_axis})
    if frame_count < 2 * _MIN_SIZE:
        return Pane(image, pane, ())
    cells = downsample_frames(pane, slice_axis, black_level)
    is_blank = pane.array.max(axis=frame_axes) <= pane.array.min(axis=frame_axes)
    if np.count_nonzero(~is_blank) < _MIN_SIZE:
        return Pane(image, pane, ())
    is_dark, is_paused = np.zeros((2, frame_count), bool)
    is_dark[~is_blank] = find_dark_frames(cells[~is_blank], pane.spacing[slice_axis])
    valid_indices = np.flatnonzero(~(is_blank | is_dark))
    if len(valid_indices) < _MIN_SIZE:
        return Pane(image, pane, ())
    is_paused[valid_indices] = find_repeated_frames(cells[valid_indices])
    # Blank frames at the ends are a recorder's padding.
    is_blank[: valid_indices[0]] = is_blank[valid_indices[-1] :] = False
    faults = group_frame_faults("blank", is_blank, pane, slice_axis) + group_frame_faults(
        "dark", is_dark, pane, slice_axis
    )
    faults += group_frame_faults("pause", is_paused, pane, slice_axis)
    moving_indices = valid_indices[~is_paused[valid_indices]]
    for fault_type, start, stop in find_motion_faults(cells[moving_indices], pane.spacing[slice_axis]):
        faults.append(
            create_frame_fault(fault_type, moving_indices[start], moving_indices[stop - 1] + 1, pane, slice_axis)
        )
    if len(valid_indices) < frame_count:
        nearest = valid_indices[np.abs(np.arange(frame_count)[:, None] - valid_indices).argmin(axis=1)]
        image = image.from_canonical(image.to_canonical().array.take(nearest, slice_axis))
        pane = pane.with_array(pane.array.take(nearest, slice_axis)).cropped(
            _make_axis_region(slice_axis, slice(valid_indices[0], valid_indices[-1] + 1))
        )
        pane = pane.cropped(_get_fan_region(_find_fan_projection(pane, slice_axis, black_level), slice_axis))
    return Pane(image, _remove_static_overlays(pane, slice_axis, black_level), tuple(faults))


def _remove_static_overlays(pane: Image, slice_axis: int, black_level: float) -> Image:
    """Replace pixels that are the same in every frame, such as text and scales, by their nearest echoes."""
    brightest = pane.array.max(axis=slice_axis)
    is_static = (brightest > black_level) & (brightest == pane.array.min(axis=slice_axis))
    if not 0 < is_static.mean() < 0.2:
        return pane
    from scipy import ndimage  # Slow to import, and most sweeps do without it.

    rows, columns = ndimage.distance_transform_edt(is_static, return_distances=False, return_indices=True)
    frames = np.moveaxis(pane.array, slice_axis, 0).copy()
    frames[:, is_static] = frames[:, rows[is_static], columns[is_static]]
    return pane.with_array(np.moveaxis(frames, 0, slice_axis))


def _find_fan_projection(view: Image, slice_axis: int, black_level: float) -> np.ndarray:
    """Return a single-frame mask of the pixels at which any frame has echoes."""
    brightest = view.array.max(axis=slice_axis, keepdims=True)
    # A screen's banners, borders and frozen panes are the same in every frame, and speckle never is.
    is_changing = brightest > view.array.min(axis=slice_axis, keepdims=True)
    projection = brightest.astype(np.float32) - np.float32(black_level)
    fan = find_fan(
        view.with_array(
            projection * is_changing if 5 * is_changing.sum() > np.count_nonzero(projection) else projection
        )
    )
    return _remove_graphics_components(fan, view, slice_axis) if view.is_2d else fan


def _remove_graphics_components(fan: np.ndarray, still: Image, slice_axis: int) -> np.ndarray:
    """Return `fan` without its thin or uniform components, which in a still are banners, grey bars and menus."""
    components, sizes = label_connected_components(fan, slice_axis)
    if len(sizes) <= 2:
        return fan
    axes, is_speckle = [axis for axis in range(3) if axis != slice_axis], np.zeros(len(sizes), bool)
    for label in range(1, len(sizes)):
        patch = still.cropped(region := find_bounding_region(component := components == label))
        breadth, length = sorted((patch.spacing * patch.shape)[axes])
        uniform_fraction = max(
            (patch.array == np.roll(patch.array, 1, axis))[component[region]].mean() for axis in axes
        )
        is_speckle[label] = length < _MAX_COMPONENT_ASPECT * breadth and uniform_fraction < _MAX_UNIFORM_FRACTION
    return is_speckle[components] if is_speckle.any() else fan


def _find_pane_regions(view: Image, slice_axis: int, black_level: float) -> list[Region]:
    fan = _find_fan_projection(view, slice_axis, black_level)
    return [_get_fan_region(part, slice_axis) for part in _split_fan(fan, view.spacing, slice_axis)]


def _split_fan(fan: np.ndarray, spacing: np.ndarray, slice_axis: int) -> list[np.ndarray]:
    """Return the fan, or the two fans that lie side by side or one above the other."""
    if not fan.any():
        return [fan]
    region, axes = find_bounding_region(fan), [axis for axis in range(3) if axis != slice_axis]
    sizes = spacing * [part.stop - part.start for part in region]
    for axis, other_axis in (axes, axes[::-1]):
        lines = fan.transpose(slice_axis, axis, other_axis)[0, region[axis]]
        spans = (lines.shape[1] - lines[:, ::-1].argmax(axis=1) - lines.argmax(axis=1)) * lines.any(axis=1)
        span_ratios = spans / np.minimum(np.maximum.accumulate(spans), np.maximum.accumulate(spans[::-1])[::-1])
        margin = int(np.ceil(max(_MIN_PANE_WIDTH_MM / spacing[axis], len(spans) / 4)))
        split_index = margin + int(span_ratios[margin:-margin].argmin()) if len(spans) > 2 * margin else 0
        if span_ratios[split_index] > (_MAX_JUNCTION_RATIO if sizes[axis] > _MIN_TOUCHING_PAIR_WIDTH_MM else 0):
            # Two that touch are too wide for one. Wider still is a wrong spacing.
            if not max(_MAX_FAN_WIDTH_MM, _MAX_FAN_ASPECT * sizes[other_axis]) < sizes[axis] < 2 * _MAX_FAN_WIDTH_MM:
                continue
            split_index = len(spans) // 2
        before = np.zeros(fan.shape, bool)
        before[_make_axis_region(axis, slice(region[axis].start + split_index))] = True
        return [fan & before, fan & ~before]
    return [fan]


def _get_fan_region(fan: np.ndarray, slice_axis: int) -> Region:
    """Return the region of all frames, within the rows and columns that the fan reaches."""
    if fan.any():
        region = find_bounding_region(fan)
        if all(part.stop - part.start >= _MIN_SIZE for axis, part in enumerate(region) if axis != slice_axis):
            return tuple(slice(None) if axis == slice_axis else part for axis, part in enumerate(region))
    return np.s_[:, :, :]


def _make_axis_region(axis: int, part: slice) -> Region:
    return tuple(part if index == axis else slice(None) for index in range(3))

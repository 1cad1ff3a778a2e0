"""Axial, coronal and sagittal views of a result, in radiological orientation."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from spaem.core.filters import downsample_image
from spaem.core.image import Image, find_bounding_region, get_label_values
from spaem.core.resample import resample
from spaem.pictures.redaction import get_frame_axis, redact_burned_in_text

type ColourMap = Mapping[int, Sequence[int]]
"""RGB colours from 0 to 255, by label value."""

_CLASS_COLOURS = ((255, 200, 40), (70, 170, 255), (255, 100, 130), (90, 220, 150), (190, 140, 255), (255, 140, 50))
_REFERENCE_COLOUR = (60, 220, 255)
_OVERLAY_OPACITY = 0.4
_STRIP_SLICES = [(0, 0.78), (0, 0.56), (0, 0.42), (0, 0.24), (1, 0.52), (2, 0.42)]
"""The normal axis of each slice in a strip, and its fractional position from superior, anterior or right."""
_STRIP_MARGIN_MM, _WINDOW_HEADROOM = 6, 0.25
# The letters S, A and R: the side of the patient at which each display axis starts.
_ORIENTATION_GLYPHS = np.array([
    [[mark == "#" for mark in row] for row in letter.split()]
    for letter in (".### #... .##. ...# ###.", ".##. #..# #### #..# #..#", "###. #..# ###. #.#. #..#")
])  # fmt: skip


def get_class_colour(index: int) -> tuple[int, int, int]:
    """Return the RGB colour of the class at `index` in ascending order of label value."""
    return _CLASS_COLOURS[index % len(_CLASS_COLOURS)]


def to_display_orientation(image: Image) -> Image:
    """Return a view of `image` whose axes run towards inferior, posterior and the patient's left."""
    return image.to_canonical().cropped((slice(None, None, -1), slice(None), slice(None)))


def three_views(
    image: Image,
    labels: Image | None = None,
    *,
    reference: Image | None = None,
    size: int = 320,
    colours: ColourMap | None = None,
    redact: bool = False,
) -> np.ndarray:
    """Return (size, 3 × size, 3) uint8: three orthogonal slices through the centre of `labels`, at one scale.

    A single frame has one view. The patient's right is on the left, and anterior is up or left. A single class is
    outlined, and several are tinted in `colours`. `reference` is drawn as a dotted outline. Both labelmaps may lie on
    other grids than `image`. With `redact`, burned-in text is removed.
    """
    scan, image = image, to_display_orientation(image)
    normal_axes = [image.shape.index(1)] if image.is_2d else [0, 1, 2]
    extents = image.spacing * image.shape
    pixel_mm = max(np.delete(extents, normal_axis).max() for normal_axis in normal_axes) / size
    if colours is None and labels is not None:
        colours = {value: get_class_colour(index) for index, value in enumerate(get_label_values(labels).tolist())}
    # A brain's midline slice shows only the fissure, so with several classes the sagittal slice is off centre.
    centre = _find_label_quantile_index(image, labels, [0.5, 0.5, 0.35 if len(colours or ()) > 1 else 0.5])
    if redact:
        frame_index = round(scan.to_index(image.to_ras(centre))[get_frame_axis(scan)])
        image = to_display_orientation(redact_burned_in_text(scan, [frame_index]))
    planes = [
        image.cropped(
            tuple(
                slice(centre[index], centre[index] + 1) if index == normal_axis else slice(None) for index in range(3)
            )
        )
        for normal_axis in normal_axes
    ]
    views = []
    for plane, grey_levels, normal_axis in zip(planes, apply_intensity_window(planes), normal_axes, strict=True):
        viewport = Viewport(plane, normal_axis, pixel_mm, size)
        grey = viewport.resample_linear(grey_levels)
        view = np.repeat(grey[..., None], 3, axis=2)
        if labels is not None and colours:
            section = resample(labels, plane, nearest=True)
            for value in colours.keys() & np.unique(section).tolist():
                inside = viewport.resample_linear(section == value) > 0.5
                if len(colours) > 1:
                    view[inside] += _OVERLAY_OPACITY * (np.array(colours[value]) - view[inside])
                else:
                    view[find_contour_pixels(inside, size)] = colours[value]
        if reference is not None:
            dot_pattern = np.add.outer(np.arange(size) // 3, np.arange(size) // 3) % 2 == 0
            view[
                find_contour_pixels(viewport.resample_linear(resample(reference, plane, nearest=True) != 0) > 0.5, size)
                & dot_pattern
            ] = _REFERENCE_COLOUR
        draw_orientation_labels(view, normal_axis)
        views.append(view)
    return np.rint(np.hstack(views)).astype(np.uint8)


def render_slice_strip(image: Image, labels: Image, colours: ColourMap, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return four axial slices, a coronal and a sagittal one through `labels`, side by side.

    The results are uint8: the scan with shape (size, 6 × size, 1), and an RGBA overlay of the labels with shape (size,
    6 × size, 4). A single frame has one slice.
    """
    image = to_display_orientation(image)
    labels = image.with_array(resample(labels, image, nearest=True))
    if labels.array.any():
        region = find_bounding_region(labels.array, _STRIP_MARGIN_MM / image.spacing)
        image, labels = image.cropped(region), labels.cropped(region)
    slices = [(image.shape.index(1), 0.0)] if image.is_2d else _STRIP_SLICES
    regions = [
        (
            *[slice(None)] * normal_axis,
            slice(index := int(fraction * image.shape[normal_axis]), index + 1),
            *[slice(None)] * (2 - normal_axis),
        )
        for normal_axis, fraction in slices
    ]
    planes, pixel_mm = (
        [image.cropped(slice_region) for slice_region in regions],
        (image.spacing * image.shape).max() / size,
    )
    labelled_values = np.concatenate(
        [image.array[slice_region][labels.array[slice_region] > 0] for slice_region in regions]
    )
    if labelled_values.size:  # Fat is much brighter than brain, so the window is limited to the labelled intensities.
        low, high = np.nanquantile(labelled_values.astype(float), (0.01, 0.99))
        planes = [plane.with_array(np.minimum(plane.array, high + _WINDOW_HEADROOM * (high - low))) for plane in planes]
    palette = np.zeros((max(colours, default=0) + 2, 4), np.uint8)
    palette[list(colours)] = [(*colour, round(255 * _OVERLAY_OPACITY)) for colour in colours.values()]
    greys, overlays = [], []
    for plane, grey_levels, slice_region, (normal_axis, _) in zip(
        planes, apply_intensity_window(planes), regions, slices, strict=True
    ):
        viewport = Viewport(plane, normal_axis, pixel_mm, size)
        greys.append(viewport.resample_linear(grey_levels)[..., None])
        draw_orientation_labels(greys[-1], normal_axis)
        overlays.append(palette.take(viewport.resample_nearest(labels.array[slice_region]), axis=0, mode="clip"))
    return np.rint(np.hstack(greys)).astype(np.uint8), np.hstack(overlays)


def png_bytes(rgb: np.ndarray) -> bytes:
    """Encode a uint8 array of shape (height, width, channels) as PNG. It has 1 (grey), 3 (RGB) or 4 (RGBA) channels."""
    import PIL.Image  # Not imported at start-up, because most commands draw nothing.

    buffer = io.BytesIO()
    PIL.Image.fromarray(rgb[..., 0] if rgb.shape[2] == 1 else rgb).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


class Viewport:
    """A square grid of `size` pixels of `pixel_mm` each, centred on `plane`, which has length 1 along `normal_axis`."""

    def __init__(self, plane: Image, normal_axis: int, pixel_mm: float, size: int) -> None:
        self._plane, self._normal_axis, self._pixel_mm = plane, normal_axis, pixel_mm
        in_plane = np.arange(3) != normal_axis
        shape, steps = np.where(in_plane, size, 1), np.where(in_plane, pixel_mm / plane.spacing, 1)
        affine = plane.affine * [*steps, 1]
        affine[:3, 3] = plane.centre - affine[:3, :3] @ (shape - 1) / 2
        self._grid = Image(np.broadcast_to(False, shape), affine)

    def resample_linear(self, array: np.ndarray) -> np.ndarray:
        """Return the (size, size) float32 view of `array`, which lies on the plane's grid."""
        return resample(downsample_image(self._plane.with_array(array), self._pixel_mm), self._grid).squeeze(
            self._normal_axis
        )

    def to_pixel_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Return the (n, 2) row and column of (n, 3) RAS `points`."""
        return np.delete(self._grid.to_index(points), self._normal_axis, axis=-1)

    def resample_nearest(self, array: np.ndarray) -> np.ndarray:
        """Return the (size, size) nearest-neighbour view of `array`, which lies on the plane's grid."""
        return resample(self._plane.with_array(array), self._grid, nearest=True).squeeze(self._normal_axis)


def apply_intensity_window(planes: Sequence[Image]) -> list[np.ndarray]:
    """Return the arrays of `planes` mapped to [0, 255] by one common intensity window."""
    values = np.concatenate([plane.array.ravel() for plane in planes]).astype(float)
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    black = np.quantile(values, 0.002)
    white = np.quantile(values[values > black], 0.997) if values.max() > black else black + 1
    return [np.nan_to_num(np.clip((plane.array - black) / (white - black), 0, 1)) * 255 for plane in planes]


def _find_label_quantile_index(image: Image, labels: Image | None, quantiles: Sequence[float]) -> np.ndarray:
    """Return the (3,) index in `image` of the labels' `quantiles` along each axis, or of the centre without labels."""
    point = image.centre
    if labels is not None and labels.array.any():
        labels = labels.to_canonical()
        foreground = labels.array != 0
        plane = foreground.sum(axis=0, dtype=np.int32)
        counts = (line.cumsum() for line in (foreground.sum(axis=(1, 2)), plane.sum(axis=1), plane.sum(axis=0)))
        point = labels.to_ras(
            [np.searchsorted(count, count[-1] * quantile) for count, quantile in zip(counts, quantiles, strict=True)]
        )
    return np.clip(np.rint(image.to_index(point)), 0, np.subtract(image.shape, 1)).astype(int)


def find_contour_pixels(inside: np.ndarray, size: int) -> np.ndarray:
    """Return the boundary of the 2D mask `inside`. It is two pixels wide if `size` is at least 400."""
    padded = np.pad(inside, 1)
    neighbours = np.array([padded[2:, 1:-1], padded[:-2, 1:-1], padded[1:-1, 2:], padded[1:-1, :-2]])
    return (neighbours != inside).any(axis=0) & (inside | (size >= 400))


def draw_orientation_labels(view: np.ndarray, normal_axis: int) -> None:
    """Draw the letters of the patient's sides at the top and left of `view`, in place."""
    size = len(view)
    if size < 64:
        return
    scale = 1 + size // 300
    for letter, (row, column) in zip(
        np.delete(_ORIENTATION_GLYPHS, normal_axis, 0), ((2, size // 2), (size // 2, 2)), strict=True
    ):
        glyph = np.pad(letter, 1).repeat(scale, 0).repeat(scale, 1)
        view[row : row + glyph.shape[0], column : column + glyph.shape[1]] = 230 * glyph[..., None]

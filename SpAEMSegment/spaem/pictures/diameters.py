"""A gland's diameters, drawn on the slice in which they were measured."""

from collections.abc import Mapping

import numpy as np

from spaem.core.image import Image
from spaem.measure.diameters import Diameter
from spaem.pictures.sections import render_sections
from spaem.pictures.views import ColourMap

DIAMETER_COLOURS = {"width": (90, 220, 255), "height": (255, 120, 40), "length": (255, 130, 220)}


def find_diameter_slice(image: Image, diameters: Mapping[str, Diameter], axis: int) -> int:
    """Return the index, along the array `axis` of `image`, of the slice nearest to `diameters`, or 0 without any."""
    positions = [image.to_index(np.mean(diameter.ends, axis=0))[axis] for diameter in diameters.values()]
    return int(np.clip(np.rint(np.mean(positions or [0])), 0, image.shape[axis] - 1))


def render_diameter_plane(
    image: Image,
    labels: Image,
    diameters: Mapping[str, Diameter],
    axis: int,
    size: int,
    colours: ColourMap,
    scale_bar: bool,
    sides: bool = True,
) -> np.ndarray:
    """Return the (size, size, 3) uint8 slice along `axis` that contains `diameters`, as `render_sections` draws it."""
    lines = [(np.array(diameter.ends), DIAMETER_COLOURS[name]) for name, diameter in diameters.items()]
    index = find_diameter_slice(image, diameters, axis)
    return render_sections(image, labels, axis, [index], size, colours, scale_bar, lines, sides)[0]

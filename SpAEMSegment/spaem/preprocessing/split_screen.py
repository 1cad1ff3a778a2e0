"""A screen that shows several panes without declaring them."""

import numpy as np

from spaem.core.image import Image
from spaem.preprocessing.graphics import clean_screen
from spaem.preprocessing.intensity import clip_outliers
from spaem.preprocessing.panes import find_panes


def separate_panes(frame: Image) -> list[Image]:
    """Return each fan alone on the whole grid of `frame`, in reading order."""
    screen, black_level = clean_screen(*clip_outliers(frame))
    panes = find_panes(screen, black_level)
    if len(panes) == 1:
        return [frame]
    images = []
    for pane in sorted(panes, key=lambda pane: frame.to_index(pane.fan_image.centre).sum()):
        low, high = np.sort(frame.to_index(pane.fan_image.corners[[0, -1]]) + 0.5, axis=0).round().astype(int)
        region, array = tuple(map(slice, low, high)), np.full_like(screen.array, black_level)
        array[region] = screen.array[region]
        images.append(frame.with_array(array))
    return images

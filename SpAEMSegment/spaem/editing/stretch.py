"""Stretching an outline so that it follows a dragged diameter."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.core.resample import resample

_MIN_LENGTH_MM = 1.0


def stretch_labels(labels: Image, old_ends: ArrayLike, new_ends: ArrayLike) -> Image:
    """Return `labels` under the affine map that takes a diameter's (2, 3) RAS `old_ends` to `new_ends`.

    A point's displacement depends only on its position along the diameter, so perpendicular chords keep their lengths.
    """
    old, new = np.asarray(old_ends, float), np.asarray(new_ends, float)
    direction, new_direction = old[1] - old[0], new[1] - new[0]
    if not new_direction @ direction > _MIN_LENGTH_MM * np.linalg.norm(direction):
        raise InputError(f"The line's ends must stay in order and at least {_MIN_LENGTH_MM:g} mm apart")
    transform = np.eye(4)
    transform[:3, :3] += np.outer(new_direction - direction, direction) / (direction @ direction)
    transform[:3, 3] = new[0] - transform[:3, :3] @ old[0]
    return labels.with_array(resample(replace(labels, affine=transform @ labels.affine), labels, nearest=True))

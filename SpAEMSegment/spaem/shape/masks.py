"""Converting masks to radii, and fitting the shape model to them."""

from collections.abc import Sequence

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.image import Image
from spaem.shape.model import MIN_RADIUS, ShapeModel
from spaem.shape.rays import Rays, get_rays

_SAMPLE_STEP, _MAX_RADIUS = 0.02, 1.8
# A mask is star-shaped if the rays span most of its volume and few of them are very short.
_MIN_SPANNED_FRACTION, _MAX_SHORT_RAY_FRACTION, _MIN_STAR_SHAPED_FRACTION = 0.8, 0.1, 0.7


def measure_radii(organ: Image, box: BoundingBox, rays: Rays) -> np.ndarray:
    """Return the (rays,) length, in half-widths of `box`, over which the local `organ` exceeds half its peak."""
    points = box.to_millimetres(
        rays.directions[:, None] * np.arange(_SAMPLE_STEP / 2, _MAX_RADIUS, _SAMPLE_STEP)[:, None]
    )
    indices = np.rint(organ.to_index(points)).astype(int)
    is_in_image = ((indices >= 0) & (indices < organ.shape)).all(axis=-1)
    values = organ.array[tuple(indices[is_in_image].T)] / np.float32(organ.array.max())
    # A short ramp instead of a threshold smooths the voxels' steps.
    inside = np.zeros(is_in_image.shape, np.float32)
    inside[is_in_image] = (4 * values - 1.5).clip(0, 1)
    return inside.sum(axis=1) * np.float32(_SAMPLE_STEP)


def fit_shape_model(labels: Sequence[Image], boxes: BoundingBox) -> ShapeModel | None:
    """Return the model of local labelmaps in their `boxes`, or None unless most of them are star-shaped."""
    is_2d = labels[0].is_2d
    rays = get_rays(is_2d)
    radii = np.array(
        [measure_radii(case.with_array(case.array != 0), boxes[index], rays) for index, case in enumerate(labels)]
    )
    spanned_volumes = (
        rays.compute_volume(radii) * boxes.half_widths.prod(axis=1) * (2 * np.pi if is_2d else 4 * np.pi / 3)
    )
    volumes = np.array([np.count_nonzero(case.array) * case.voxel_mm3 for case in labels])
    is_star_shaped = (spanned_volumes > _MIN_SPANNED_FRACTION * volumes) & (
        np.quantile(radii, _MAX_SHORT_RAY_FRACTION, axis=1) > MIN_RADIUS
    )
    return (
        ShapeModel.from_radii(radii[is_star_shaped], boxes[is_star_shaped], is_2d)
        if is_star_shaped.mean() > _MIN_STAR_SHAPED_FRACTION
        else None
    )

"""Stills extracted from a sweep, each with a header that states neither its view nor its position."""

import numpy as np

from spaem.core.image import AXIAL, Image, SpacingSource


def extract_still(
    image: Image, labels: Image, view: str, offset: float = 0.0, mirrored: bool = False
) -> tuple[Image, ...]:
    """Return the still and its labels, `offset` millimetres from the gland's centroid. The probe lies below."""
    image, labels = image.to_canonical(), labels.to_canonical()
    normal_axis = 0 if view == "transverse" else 2
    index = round(np.nonzero(labels.array)[normal_axis].mean() + offset / image.spacing[normal_axis])
    affine = np.eye(4)
    affine[:3, :3] = AXIAL * [1, image.spacing[1], image.spacing[2 - normal_axis]]
    planes = [
        np.moveaxis(volume.array, (normal_axis, 1), (0, 1))[index, None, :, :: -1 if mirrored else 1]
        for volume in (image, labels)
    ]
    return tuple(
        Image(np.ascontiguousarray(plane), affine, f"{view} of {image.name}").with_spacing_source(SpacingSource.USER)
        for plane in planes
    )

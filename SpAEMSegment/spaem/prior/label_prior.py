"""The parts of a prior that come from labels alone: the atlases and the shape model."""

from collections.abc import Mapping, Sequence

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image, find_bounding_region
from spaem.model import Prior, PriorSettings
from spaem.preprocessing.orientation import Orientation, compute_mask_bounding_box
from spaem.prior.atlas import build_image_atlas, build_organ_atlas
from spaem.prior.cases import Case, assign_class_names, to_class_indices
from spaem.shape.masks import fit_shape_model


def build_label_prior(
    cases: Sequence[Case],
    orientations: Sequence[Orientation],
    values: Sequence[int],
    settings: PriorSettings,
    names: Mapping[int, str] | None,
    progress: ProgressCallback,
) -> tuple[Prior, list[Image]]:
    """Return the prior of the labels alone, and each case's class indices in its scan's local coordinates."""
    class_indices, aligned = [], []
    for index, (case, orientation) in enumerate(zip(cases, orientations, strict=True)):
        progress(0.5 * index / len(cases), "Aligning the cases")
        block = to_class_indices(case.labels.cropped(find_bounding_region(case.labels.array != 0, 2)), values)
        class_indices.append(orientation.image_to_local(block).to_canonical(np.eye(3)))
        aligned.append(
            orientations[0].image_to_local(block).to_canonical(np.eye(3))
            if settings.align == "world"
            else class_indices[-1]
        )
    boxes = BoundingBox.stack(map(compute_mask_bounding_box, class_indices))
    progress(0.5, "Averaging the cases")
    image_atlas = build_image_atlas(aligned, len(values), settings.smoothing)
    progress(0.75, "Averaging the cases")
    organ_atlas = build_organ_atlas(class_indices, boxes, len(values), settings.smoothing)
    classes = assign_class_names(values, names, settings.modality == "ultrasound")
    to_world = np.linalg.inv(orientations[0].to_local)
    sizes = np.array([orientation.grid.spacing * orientation.grid.shape for orientation in orientations])
    size_range = np.array([sizes.min(axis=0), sizes.max(axis=0)]) if settings.align == "centre" else None
    shape = fit_shape_model(class_indices, boxes)
    return Prior(
        classes, len(cases), settings, image_atlas, organ_atlas, to_world, shape=shape, field_of_view_range=size_range
    ), class_indices

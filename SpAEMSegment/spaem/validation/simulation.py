"""Simulating a longer sweep, and a user who corrects the outline."""

from dataclasses import replace

import numpy as np

from spaem.core.filters import gaussian_blur
from spaem.core.image import Image, find_bounding_region
from spaem.outline import OutlineFit
from spaem.outline.spatial_prior import FarPointError
from spaem.prior import Case

_ERROR_WINDOW_MM = 4.0  # σ of the neighbourhood over which errors are summed.


def extend_sweep(case: Case, max_mm: float, random: np.random.Generator) -> Case:
    """Return the case with up to `max_mm` of reflected, unlabelled slices at each end of its sweep."""
    if case.image is None or case.image.is_2d:
        return case
    image = case.image.to_canonical()
    counts = np.rint(random.uniform(0, max_mm, 2) / image.spacing[0]).astype(int)
    affine = image.affine.copy()
    affine[:3, 3] = image.to_ras([-counts[0], 0, 0])
    return replace(
        case, image=replace(image, array=np.pad(image.array, [counts, (0, 0), (0, 0)], "reflect"), affine=affine)
    )


def simulate_corrections(fit: OutlineFit, truth: np.ndarray, count: int) -> OutlineFit:
    """Return the fit after `count` correction points, each placed where the outline's error is then largest."""
    result, points = fit, []
    for _ in range(count):
        points.append(find_worst_point(result.labels(), truth))
        try:
            result = fit.with_points(points)
        except FarPointError:
            # The outline is on another structure. That is this case's score, and must not abort the validation.
            break
    return result


def find_worst_point(result: Image, truth: np.ndarray) -> np.ndarray:
    """Return the RAS point on the true boundary around which most voxels are wrong. `truth` is on `result`'s grid."""
    region = find_bounding_region((result.array != 0) | (truth != 0))
    block = result.cropped(region)
    inside = np.pad(truth[region] != 0, 1)
    # Signed, so that a region is one where the outline is too large, or one where it is too small.
    error = np.abs(
        gaussian_blur(np.pad(block.array != 0, 1).astype(np.float32) - inside, _ERROR_WINDOW_MM / block.spacing)
    )
    best, index = -1.0, np.zeros(3)
    for axis in np.flatnonzero(np.array(result.shape) > 1):
        face_errors = np.diff(inside, axis=axis) * (np.delete(error, 0, axis) + np.delete(error, -1, axis) + 1e-9)
        if face_errors.max() > best:
            best, index = (
                face_errors.max(),
                np.unravel_index(face_errors.argmax(), face_errors.shape) + np.eye(3)[axis] / 2 - 1,
            )
    return block.to_ras(index)

"""Rigid registration of one channel to another, for any two contrasts.

It maximises the correlation ratio: the fraction of the moving channel's variance that a function of the fixed
channel's intensity explains, after smooth shading is removed from both. A search over translations initialises it,
and Gauss-Newton steps on successively less blurred 2 mm images refine it.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from spaem.core.filters import gaussian_blur
from spaem.core.image import Image
from spaem.core.morphology import dilate_mask, erode_mask
from spaem.networks.head.pose import compute_rotation_degrees
from spaem.tissue.markov import CancellationCheck

_LEVELS = ((6.0, 5, 3000), (3.0, 2, 5000), (1.2, -2, 30_000))
"""The blur's sigma in millimetres, the margin added to the brain in voxels, and the number of samples.

The skull widens the capture range. The brain's apparent edge depends on the contrast, so the last level omits it.
"""
_SEARCH_OFFSETS_MM = np.arange(-24, 25, 8)
_MAX_ITERATIONS = 20
_STEP_TOLERANCE = 0.01
"""A step shorter than this fraction of the blur's sigma ends a level."""
_KNOT_QUANTILES = (0, 0.02, 0.07, 0.15, 0.3, 0.5, 0.7, 0.9, 1)
_MIN_SAMPLE_COUNT = 100
_BAND_PASS_SIGMAS_MM = (1.2, 3.0)
_SURFACE_VOXELS = 4
"""The depth of the brain's surface layer, in which all heads are similar."""
_MIN_SIMILARITY = 0.12
"""Channels of one head reach 0.2 to 0.9, and those of two heads less than 0.1."""

type _Basis = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class RigidTransform:
    """`matrix` is (4, 4), and maps a RAS point of the fixed channel to the same anatomy in the moving one.

    `shift_mm` is the displacement of the brain's centroid, and `max_displacement_mm` the largest of any of its points.
    """

    matrix: np.ndarray
    shift_mm: float
    max_displacement_mm: float

    @property
    def rotation_degrees(self) -> float:
        return compute_rotation_degrees(self.matrix[:3, :3])


def register_rigid(
    fixed: Image, mask: np.ndarray, moving: Image, check_cancelled: CancellationCheck
) -> RigidTransform | None:
    """Register two `DownsampledScan` images within the brain `mask` of `fixed`. Return None if they do not match."""
    rng, poses = np.random.default_rng(0), [np.eye(4)]
    # The square root limits the influence of bright fluid and fat.
    moving = moving.with_array(np.sqrt(moving.array))
    for level, (sigma_mm, margin, count) in enumerate(_LEVELS):
        check_cancelled()
        flat_indices = rng.permutation(np.flatnonzero(erode_mask(dilate_mask(mask, margin), -margin)))[:count]
        # The points are jittered, since interpolation would favour poses between voxels.
        indices = np.transpose(np.unravel_index(flat_indices, mask.shape)) + rng.uniform(
            -0.5, 0.5, (len(flat_indices), 3)
        )
        points = fixed.to_ras(indices * np.greater(mask.shape, 1))
        values, mask_values = (
            _interpolate_with_gradient(_blur_image(fixed.with_array(array), sigma_mm), points)[0]
            for array in (fixed.array, mask)
        )
        basis, blurred = _build_basis(points, values, mask_values), _blur_image(moving, sigma_mm)
        if not level:
            poses.append(_search_translation(points, basis, blurred))
        poses = [
            max((_optimize_pose(pose, points, basis, blurred, sigma_mm) for pose in poses), key=lambda pair: pair[1])[0]
        ]
    matrix = poses[0]
    moved = points @ matrix[:3, :3].T + matrix[:3, 3]
    is_interior = erode_mask(mask, _SURFACE_VOXELS).take(flat_indices)
    if _compute_similarity(fixed, points[is_interior], moving, moved[is_interior]) < _MIN_SIMILARITY:
        return None
    shifts = moved - points
    return RigidTransform(
        matrix, float(np.linalg.norm(shifts.mean(axis=0))), float(np.linalg.norm(shifts, axis=1).max())
    )


def _blur_image(image: Image, sigma_mm: float) -> Image:
    return image.with_array(gaussian_blur(image.array, sigma_mm / image.spacing))


def _optimize_pose(
    pose: np.ndarray, points: np.ndarray, basis: _Basis, moving: Image, sigma_mm: float
) -> tuple[np.ndarray, float]:
    """Return the pose to which Gauss-Newton converges from `pose`, and its correlation ratio."""
    for _ in range(_MAX_ITERATIONS):
        moved = points @ pose[:3, :3].T + pose[:3, 3]
        step, ratio = _compute_gauss_newton_step(moved, basis, moving)
        pose = step @ pose
        if np.abs(moved[:100] @ (step[:3, :3] - np.eye(3)).T + step[:3, 3]).max() < _STEP_TOLERANCE * sigma_mm:
            break
    return pose, ratio


def _compute_similarity(fixed: Image, points: np.ndarray, moving: Image, moved: np.ndarray) -> float:
    """Return the fraction of the moving channel's band-pass variance that the fixed channel explains."""
    is_inside = _is_inside(moving, moved)
    if np.count_nonzero(is_inside) < _MIN_SAMPLE_COUNT:
        return 0.0
    (fine, coarse), (moving_fine, moving_coarse) = (
        [
            _interpolate_with_gradient(_blur_image(image, sigma_mm), positions[is_inside])[0]
            for sigma_mm in _BAND_PASS_SIGMAS_MM
        ]
        for image, positions in ((fixed, points), (moving, moved))
    )
    # After compression, the many faint edges of the sulci outweigh the few strong ones that all heads have.
    fixed_detail, detail = (
        np.tanh(band / (np.median(np.abs(band)) + 1e-9)) for band in (fine - coarse, moving_fine - moving_coarse)
    )
    predicted = _project(_build_linear_basis(coarse) * fixed_detail[:, None], detail)
    return float(predicted @ predicted / (detail @ detail + 1e-12))


def _build_linear_basis(values: np.ndarray) -> np.ndarray:
    """Return the columns of a piecewise linear function of `values`."""
    knots = np.quantile(values, _KNOT_QUANTILES)
    return np.column_stack([np.interp(values, knots, row) for row in np.eye(len(knots))])


def _build_basis(points: np.ndarray, values: np.ndarray, mask_values: np.ndarray) -> _Basis:
    """Return the columns of quadratic shading, and those plus a function of intensity and mask under a linear gain."""
    terms = np.column_stack([np.ones(len(points)), (points - points.mean(axis=0)) / 50])
    shading = np.column_stack([a * b for a, b in itertools.combinations_with_replacement(terms.T, 2)])
    gains = (values - values.mean())[:, None] * terms[:, 1:]
    return shading, np.column_stack(
        [shading, _build_linear_basis(values)[:, 1:], gains, mask_values, mask_values * values]
    )


def _project(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    return columns @ _solve_least_squares(columns, values)


def _solve_least_squares(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the minimum-norm solution, which is zero for the unobservable, such as motion out of a frame."""
    return np.linalg.lstsq(columns.T @ columns, columns.T @ values, rcond=1e-9)[0]


def _search_translation(points: np.ndarray, basis: _Basis, moving: Image) -> np.ndarray:
    steps = [_SEARCH_OFFSETS_MM if size > 1 else [0] for size in moving.shape]
    offsets = np.array(list(itertools.product(*steps)))
    offsets = offsets[np.argsort(np.linalg.norm(offsets, axis=1), kind="stable")]  # The smallest wins a tie.
    indices = np.rint(moving.to_index(points).T[:, :, None] + (offsets / moving.spacing).T[:, None]).astype(np.intp)
    values = moving.array.take(np.ravel_multi_index(tuple(indices), moving.shape, mode="clip")).astype(float)
    detail, residual = (np.square(values - _project(columns, values)).sum(axis=0) + 1e-9 for columns in basis)
    pose = np.eye(4)
    pose[:3, 3] = moving.directions @ offsets[np.argmin(residual / detail)]
    return pose


def _is_inside(image: Image, points: np.ndarray) -> np.ndarray:
    indices = image.to_index(points)
    return np.logical_and.reduce((indices > -0.5) & (indices < np.subtract(image.shape, 0.5)), axis=1)


def _compute_gauss_newton_step(points: np.ndarray, basis: _Basis, moving: Image) -> tuple[np.ndarray, float]:
    """Return the small motion of `points` that most raises the correlation ratio, and the ratio before it."""
    is_inside = _is_inside(moving, points)
    if np.count_nonzero(is_inside) < _MIN_SAMPLE_COUNT:
        return np.eye(4), 0.0
    points, (shading, full_basis) = points[is_inside], (columns[is_inside] for columns in basis)
    values, gradients = _interpolate_with_gradient(moving, points)
    centre = points.mean(axis=0)
    columns = np.column_stack([values, gradients, np.cross(points - centre, gradients)])
    columns -= _project(shading, columns)
    predicted = _project(full_basis, columns[:, 0])
    # The scale is free, since otherwise a move into air would be a perfect fit.
    scale, *motion = _solve_least_squares(columns, predicted)
    ratio = float(predicted @ predicted / (columns[:, 0] @ columns[:, 0] + 1e-12))
    shift, rotation = np.reshape(motion, (2, 3)) / max(scale, 0.1)
    skew = np.cross(np.eye(3), rotation / 2)
    step = np.eye(4)
    step[:3, :3] = np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew)  # The Cayley transform.
    step[:3, 3] = centre + shift - step[:3, :3] @ centre
    return step, ratio


def _interpolate_with_gradient(image: Image, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the trilinear value at each of the (n, 3) RAS `points`, and its (n, 3) gradient."""
    array, indices = image.array, np.clip(image.to_index(points), 0, np.subtract(image.shape, 1))
    lower = np.maximum(np.minimum(indices.astype(np.intp), np.subtract(array.shape, 2)), 0)
    corners = np.ravel_multi_index(tuple(np.indices((2, 2, 2))), array.shape, mode="clip")
    terms = array.take(np.add.outer(corners, np.ravel_multi_index(tuple(lower.T), array.shape)))[None]
    for fraction in (indices - lower).T.astype(np.float32):
        difference = terms[:, 1] - terms[:, 0]
        terms = np.concatenate([terms[:, 0] + fraction * difference, difference[:1]])
    return terms[0].astype(float), terms[1:].T @ np.linalg.inv(image.affine[:3, :3])

"""The rotation of a head in its scan, estimated from its predicted anatomy."""

import numpy as np

from spaem.core.filters import downsample_image, gaussian_blur
from spaem.core.image import Image
from spaem.core.resample import interpolate
from spaem.networks.head.structures import STRUCTURE_INDEX

MAX_ROTATION_DEGREES = 65
"""No patient is rotated further than this, so the header is wrong."""
_MAX_DIRECT_DEGREES, _MAX_DIRECT_LATERAL_DEGREES = 32, 22
"""Beyond these rotations, in total and of the midsagittal plane, the network has had few training examples."""
_CEREBELLUM_PITCH = np.radians(47)
"""In an upright head, the line from the thalami to the cerebellum points this far below the posterior direction."""
_MIN_COMPLETE_EXTENT_MM = 130
"""A cranium with this extent along every axis contains all the landmarks."""
_MIN_COMPLETE_ML, _MIN_CEREBELLUM_FRACTION = 700, 0.055
"""So does a smaller one with this volume, if this fraction of it is cerebellar cortex."""
_SYMMETRY_VOXEL_MM, _SYMMETRY_POINT_COUNT, _NORMAL_COUNT = 6, 500, 500
_MAX_ASYMMETRY_RATIO = 0.6
"""A plane of symmetry replaces the network's if it has at most this fraction of that plane's asymmetry."""


def estimate_pose(grid: Image, probabilities: np.ndarray, right_hemisphere: np.ndarray) -> np.ndarray | None:
    """Return the head's superior, posterior and left directions as (3, 3) columns in the axes of `grid`.

    The result is None for a partial head.
    """
    voxel_count = right_hemisphere.size - probabilities[0].sum()
    cerebellum = probabilities[STRUCTURE_INDEX["Cerebellar cortex"]]
    has_landmarks = min(grid.spacing * grid.shape) >= _MIN_COMPLETE_EXTENT_MM or (
        voxel_count * grid.voxel_mm3 > 1000 * _MIN_COMPLETE_ML
        and cerebellum.sum() > _MIN_CEREBELLUM_FRACTION * voxel_count
    )
    if not has_landmarks:
        return None
    cerebrum = probabilities[STRUCTURE_INDEX["Cortex"]] + probabilities[STRUCTURE_INDEX["White matter"]]
    left = _normalize(compute_centroid(cerebrum * ~right_hemisphere) - compute_centroid(cerebrum * right_hemisphere))
    left = _find_symmetry_normal(grid, 1 - probabilities[0], left)
    offset = compute_centroid(cerebellum) - compute_centroid(probabilities[STRUCTURE_INDEX["Thalamus"]])
    offset = _normalize(offset - left * (offset @ left))
    posterior = np.cos(_CEREBELLUM_PITCH) * offset + np.sin(_CEREBELLUM_PITCH) * np.cross(offset, left)
    return np.column_stack([np.cross(posterior, left), posterior, left])


def needs_reorientation(pose: np.ndarray) -> bool:
    """Return whether a head is rotated too far for the network, but no further than a patient can be."""
    degrees = compute_rotation_degrees(pose)
    is_rotated_laterally = pose[2, 2] < np.cos(np.radians(_MAX_DIRECT_LATERAL_DEGREES))
    return bool(is_rotated_laterally or degrees > _MAX_DIRECT_DEGREES) and degrees < MAX_ROTATION_DEGREES


def make_upright_grid(image: Image, pose: np.ndarray, centre_ras: np.ndarray, shape: tuple[int, ...]) -> Image:
    """Return a grid along the head's own axes, with the cubic voxels of `image`."""
    affine = image.affine.copy()
    affine[:3, :3] = affine[:3, :3] @ pose
    affine[:3, 3] = centre_ras - affine[:3, :3] @ np.subtract(shape, 1) / 2
    return Image(np.broadcast_to(False, shape), affine)


def compute_rotation_degrees(rotation: np.ndarray) -> float:
    """Return the angle of a (3, 3) rotation matrix."""
    return float(np.degrees(np.arccos(np.clip((np.trace(rotation) - 1) / 2, -1, 1))))


def compute_centroid(weights: np.ndarray) -> np.ndarray:
    """Return the (3,) weighted mean index of a 3D array."""
    plane = weights.sum(axis=0)
    profiles = (weights.sum(axis=(1, 2)), plane.sum(axis=1), plane.sum(axis=0))
    return np.array([np.average(np.arange(len(profile)), weights=profile + 1e-9) for profile in profiles])


def _find_symmetry_normal(grid: Image, intracranial: np.ndarray, initial_normal: np.ndarray) -> np.ndarray:
    """Return the normal of the brain's plane of symmetry, with the sign of `initial_normal`.

    In a head that is rotated further than any in training, the network assigns the image's sides and not the head's.
    """
    brain, mask = (
        downsample_image(grid.with_array(array), _SYMMETRY_VOXEL_MM)
        for array in (grid.array * intracranial, intracranial)
    )
    smoothed, spacing = np.pad(gaussian_blur(brain.array, 0.7), 1), brain.spacing
    points = np.argwhere(mask.array > 0.5)
    points = points[:: len(points) // _SYMMETRY_POINT_COUNT + 1]
    if not len(points):
        return initial_normal
    # A Fibonacci lattice over a hemisphere, with a pitch of about 6°.
    indices = np.arange(_NORMAL_COUNT)
    heights, azimuths = (indices + 0.5) / _NORMAL_COUNT, indices * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    normals = np.vstack(
        [initial_normal, np.column_stack([radii * np.cos(azimuths), radii * np.sin(azimuths), heights])]
    )
    distances = normals @ ((points - compute_centroid(mask.array)) * spacing).T
    mirrored = np.subtract(points.T[:, None] + 1, (2 * normals / spacing).T[..., None] * distances, dtype=np.float32)
    asymmetry = np.square(interpolate(smoothed, mirrored, nearest=True) - smoothed[*(points.T + 1)]).mean(axis=1)
    if asymmetry.min() >= _MAX_ASYMMETRY_RATIO * asymmetry[0]:
        return initial_normal
    normal = normals[asymmetry.argmin()]
    return normal * np.copysign(1, normal @ initial_normal)


def _normalize(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) + 1e-9)

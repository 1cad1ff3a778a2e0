"""A surface as one radius along each of a fixed set of rays.

Rays start at the centre of a box. Radii are in its half-widths, which normalises the organ's size and proportions.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from spaem.core.bounding_box import BoundingBox

_REGION_EQUATOR_COUNT, _REGION_WIDTH = 12, 0.25


def _create_directions(equator_count: int, is_2d: bool) -> np.ndarray:
    """Return evenly spread (rays, 3) unit vectors on circles of latitude; if `is_2d`, only the equator's."""
    circles = []
    for latitude in (
        [0] if is_2d else np.arange(1 - equator_count // 4, equator_count // 4) * 2 * np.pi / (equator_count - 2)
    ):
        count = 2 * max(round(equator_count * np.cos(latitude) / 2), 1)
        azimuth = (np.arange(count) + 0.5) * 2 * np.pi / count
        circles.append(
            [np.full(count, np.sin(latitude)), *np.cos(latitude) * np.array([np.cos(azimuth), np.sin(azimuth)])]
        )
    return np.concatenate(circles, axis=1).T.astype(np.float32)


def compute_gaussian_kernel(first: np.ndarray, second: np.ndarray, width: float) -> np.ndarray:
    """Return the (n, m) Gaussian, of σ `width`, of the distances between (n, 3) and (m, 3) unit vectors."""
    # The floor keeps subnormal numbers, which are slow, out of the products.
    return np.exp(np.maximum((first @ second.T - 1) / np.float32(width**2), -20))


def _compute_averaging_matrix(first: np.ndarray, second: np.ndarray, width: float) -> np.ndarray:
    weights = compute_gaussian_kernel(first, second, width)
    return weights / weights.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Rays:
    """(rays, 3) unit `directions`. `angular_spacing` is the angle between neighbours, in radians."""

    directions: np.ndarray
    angular_spacing: float
    is_2d: bool

    def __len__(self) -> int:
        return len(self.directions)

    @cached_property
    def smoothing_matrix(self) -> np.ndarray:
        """The matrix that averages each ray with its neighbours."""
        return _compute_averaging_matrix(self.directions, self.directions, self.angular_spacing)

    @cached_property
    def region_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """The (regions, rays) matrix that pools rays into a few dozen regions, and the one that expands them."""
        centres = _create_directions(_REGION_EQUATOR_COUNT, self.is_2d)
        return _compute_averaging_matrix(centres, self.directions, _REGION_WIDTH), _compute_averaging_matrix(
            self.directions, centres, _REGION_WIDTH
        )

    @cached_property
    def _inverse_kernel(self) -> np.ndarray:
        kernel = compute_gaussian_kernel(self.directions, self.directions, self.angular_spacing).astype(float)
        return np.linalg.inv(kernel + 0.01 * np.eye(len(self))).astype(np.float32)

    def interpolate(self, values: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Interpolate (..., rays) `values` smoothly to the (n, 3) unit `directions`."""
        return self.compute_coefficients(values) @ self.evaluate_basis(directions)

    def compute_coefficients(self, values: np.ndarray) -> np.ndarray:
        """Return the (..., rays) coefficients of the radial basis functions that interpolate `values`."""
        return values @ self._inverse_kernel

    def evaluate_basis(self, directions: np.ndarray) -> np.ndarray:
        """Return the (rays, n) basis functions at the (n, 3) `directions`, normalised to reproduce a constant."""
        kernel = compute_gaussian_kernel(self.directions, directions, self.angular_spacing)
        return kernel / (self._inverse_kernel.sum(axis=0) @ kernel)

    def compute_volume(self, radii: np.ndarray) -> np.ndarray:
        """Return the volume of (..., rays) `radii`, or the area in 2D, as a multiple of the unit ball's."""
        return (radii ** (3 - self.is_2d)).mean(axis=-1)

    def compute_dice(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (
            2
            * self.compute_volume(np.minimum(first, second))
            / (self.compute_volume(first) + self.compute_volume(second))
        )

    def compute_moments(self, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the solid's centroid and its standard deviation along each axis, both (..., 3)."""
        dimensions = 3 - self.is_2d
        weights = radii**dimensions
        weights /= weights.sum(axis=-1, keepdims=True)
        centroid = (weights * radii) @ self.directions * dimensions / (dimensions + 1)
        square = (weights * radii**2) @ self.directions**2 * dimensions / (dimensions + 2)
        return centroid, np.sqrt(np.maximum(square - centroid**2, 1e-6))

    def fit_box(self, boxes: BoundingBox, radii: np.ndarray, shape: np.ndarray) -> BoundingBox:
        """Return the boxes in which the radii `shape` have the same moments as `radii` have in `boxes`."""
        (centroid, std), (shape_centroid, shape_std) = self.compute_moments(radii), self.compute_moments(shape)
        half_widths = boxes.half_widths * std / shape_std
        return BoundingBox(boxes.to_millimetres(centroid) - half_widths * shape_centroid, half_widths)

    def compute_bounding_box(self, box: BoundingBox, radii: np.ndarray) -> BoundingBox:
        """Return the bounding box of the surface with (rays,) `radii` in `box`."""
        points = radii[:, None] * self.directions
        low, high = points.min(axis=0), points.max(axis=0)
        # Rays miss the extreme points, so the box around their ends is slightly too small.
        scale = np.where(high > low, 1.02 * (high - low) / 2, 1)
        return BoundingBox(box.to_millimetres((low + high) / 2), box.half_widths * scale)


@cache
def get_rays(is_2d: bool = False, equator_count: int = 36) -> Rays:
    """Return the rays with this many on the equator: by default 392 in 3D, or 36 in 2D."""
    return Rays(_create_directions(equator_count, is_2d), 2 * np.pi / equator_count, is_2d)

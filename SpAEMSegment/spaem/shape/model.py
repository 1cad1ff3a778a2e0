"""The point distribution model: a Gaussian over the radii."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from spaem.core.bounding_box import SWAP_FIRST_AND_LAST_AXES, BoundingBox
from spaem.shape.detector import FINE, BoundaryDetector, Stage
from spaem.shape.rays import Rays, compute_gaussian_kernel, get_rays

MIN_RADIUS = 0.15
_MAX_MODE_COUNT, _MIN_MODE_COUNT = 110, 24
# Standard deviations in half-widths, each with its width in radians, of smooth variation that is added to the cases'.
# It allows shapes that no training case had, and compensates for a misplaced box.
_SMOOTH_VARIATION = ((0.15, 1.0), (0.07, 0.45), (0.03, 0.22))
VOXELS_PER_HALF_WIDTH = 22


@dataclass(frozen=True, eq=False)
class ShapeModel:
    """(rays,) `mean` radii and their (modes, rays) `modes`, in half-widths. `mean_box` is the training organs'."""

    mean: np.ndarray
    modes: np.ndarray
    mean_box: BoundingBox
    detector: BoundaryDetector | None = None
    is_sagittal: bool = False
    _resampled: dict[Rays, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    @classmethod
    def from_radii(cls, radii: np.ndarray, boxes: BoundingBox, is_2d: bool) -> Self:
        """Fit the model to the cases' (cases, rays) `radii`, each in its own box."""
        directions = get_rays(is_2d).directions
        centred = (radii - radii.mean(axis=0)).astype(float)
        smooth = sum(
            std**2 * compute_gaussian_kernel(directions, directions, width) for std, width in _SMOOTH_VARIATION
        )
        modes = _compute_modes(centred.T @ centred / len(radii) + smooth)
        mean_box = BoundingBox(boxes.centre.mean(axis=0), np.exp(np.log(boxes.half_widths).mean(axis=0)))
        return cls(radii.mean(axis=0).astype(np.float32), modes, mean_box)

    @cached_property
    def sagittal(self) -> "ShapeModel":
        """The 2D model of the organ's mid-sagittal section, in which the apex may lie on either side."""
        ring = get_rays(is_2d=True).directions[:, ::-1]
        means, modes = (
            np.array([get_rays().interpolate(values, ring * np.array([sign, 1, 1], np.float32)) for sign in (1, -1)])
            for values in (self.mean, self.modes)
        )
        deviations = np.vstack([*modes, means - means.mean(axis=0)]).astype(float)
        modes = _compute_modes(deviations.T @ deviations / 2)
        return ShapeModel(
            means.mean(axis=0),
            modes,
            self.mean_box.permute_axes(SWAP_FIRST_AND_LAST_AXES),
            self.detector,
            is_sagittal=True,
        )

    @property
    def is_2d(self) -> bool:
        return len(self.mean) == len(get_rays(is_2d=True))

    @property
    def sampling_mm(self) -> float:
        """The voxel size at which scans are read, in millimetres."""
        return float(self.mean_box.half_widths[1:].mean()) / VOXELS_PER_HALF_WIDTH

    def resample_to_rays(self, rays: Rays) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the modes, interpolated to `rays`."""
        if rays not in self._resampled:
            model_rays = get_rays(self.is_2d)
            values = np.vstack([self.mean, self.modes])
            values = values if rays is model_rays else model_rays.interpolate(values, rays.directions)
            self._resampled[rays] = values[0], values[1:][-max(len(rays) // 2, _MIN_MODE_COUNT) :]
        return self._resampled[rays]

    def update_radii(self, stage: Stage, rays: Rays, radii: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the posterior mean of the (surfaces, rays) `radii`, given `logits` over the stage's offsets."""
        shift, variance = stage.compute_offset_moments(logits)
        if stage is FINE:
            # The Gaussian model would remove true detail here. Smooth the shifts, and then their residuals.
            smoothed = shift @ rays.smoothing_matrix.T
            return np.maximum(radii + smoothed + (shift - smoothed) @ rays.smoothing_matrix.T, MIN_RADIUS)
        mean, modes = self.resample_to_rays(rays)
        weighted = modes / variance[:, None]
        system = weighted @ modes.T + np.eye(len(modes), dtype=np.float32)
        coefficients = np.linalg.solve(system, weighted @ (radii + shift - mean)[..., None])
        return np.maximum(mean + coefficients[..., 0] @ modes, MIN_RADIUS)


def _compute_modes(covariance: np.ndarray) -> np.ndarray:
    """Return the (modes, rays) principal components, each one standard deviation long, the largest last."""
    variances, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(np.maximum(variances, 0)))[:, -_MAX_MODE_COUNT:].T.astype(np.float32)

"""The geometry of frames that were recorded while a side-fire probe rotated about its own axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spaem.core.errors import InputError
from spaem.core.filters import downsample_image
from spaem.core.image import Image, get_label_values
from spaem.core.resample import interpolate

_VOXEL_MM = 0.4
_MAX_GAP_DEGREES = 15.0


@dataclass(frozen=True)
class RotationalSweep:
    """Describes an image array whose `frame_axis` counts frames and whose `depth_axis` is the distance from the probe.

    `angles_degrees` has one value per frame, in stored order. The probe's surface is at the fractional index
    `surface_index` of the depth axis, and `radius_mm` from the rotation axis. `depth_step` is 1 if depth grows with
    the index, and otherwise -1.

    A reconstruction has the array axes (along the probe, depth, lateral), and its middle plane keeps its RAS position.
    """

    angles_degrees: tuple[float, ...]
    radius_mm: float
    frame_axis: int
    depth_axis: int
    depth_step: int
    surface_index: float

    def __post_init__(self) -> None:
        gaps = np.diff(np.sort(self.angles_degrees))
        if not gaps.any() or gaps.sum() > 360:
            raise InputError(f"The frames' angles span {gaps.sum():g} degrees; the span must be over 0 and at most 360")
        if gaps.max() > _MAX_GAP_DEGREES:
            raise InputError(f"Two frames are {gaps.max():g} degrees apart (maximum {_MAX_GAP_DEGREES:g})")

    def to_dict(self) -> dict[str, Any]:
        return {
            "angles_degrees": list(self.angles_degrees),
            "radius_mm": self.radius_mm,
            "frame_axis": self.frame_axis,
            "depth_axis": self.depth_axis,
            "depth_step": self.depth_step,
            "surface_index": self.surface_index,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        keys = "radius_mm", "frame_axis", "depth_axis", "depth_step", "surface_index"
        return cls(tuple(stored["angles_degrees"]), *(stored[key] for key in keys))

    def reconstruct_image(self, frames: Image) -> Image:
        """Return `frames` on a Cartesian grid as float32. Voxels outside the swept sector have the minimum value."""
        grid = self.create_grid(frames)
        spacing = np.where(np.arange(3) == self.frame_axis, frames.spacing, _VOXEL_MM)
        coarse = downsample_image(frames, spacing)
        angles, radii = self._to_polar(frames, grid.to_ras(np.moveaxis(np.indices((1, *grid.shape[1:])), 0, -1)[0]))
        distinct_angles, frame_indices = np.unique(self._get_angles(), return_index=True)
        depths = self.surface_index + self.depth_step * (radii - self.radius_mm) / frames.spacing[self.depth_axis]
        depths = (depths + 0.5) * coarse.shape[self.depth_axis] / frames.shape[self.depth_axis] - 0.5
        planes = coarse.array.transpose(self._along_axis, self.frame_axis, self.depth_axis)[:, frame_indices]
        array = interpolate(planes, np.array([np.interp(angles, distinct_angles, np.arange(len(planes[0]))), depths]))
        first, last = self._get_angular_limits()
        is_swept = (first <= angles) & (angles <= last) & (radii > 0)
        is_swept &= np.abs(depths - (planes.shape[2] - 1) / 2) <= planes.shape[2] / 2
        return grid.with_array(np.where(is_swept, array, coarse.array.min()).astype(np.float32))

    def reconstruct_labels(self, labels: Image) -> Image:
        """Return the labelmap `labels` on the grid of `reconstruct_image`."""
        grid, values = self.create_grid(labels), get_label_values(labels)
        if not len(values):
            return grid.with_array(np.zeros(grid.shape, labels.array.dtype))
        fractions = np.array(
            [self.reconstruct_image(labels.with_array(labels.array == value)).array for value in values]
        )
        return grid.with_array(values[fractions.argmax(axis=0)] * (fractions.sum(axis=0) > 0.5))

    def to_reconstructed_points(self, frames: Image, points_ras: np.ndarray) -> np.ndarray:
        """Return the true RAS positions of (..., 3) points that are given in the RAS coordinates of `frames`."""
        indices = np.moveaxis(frames.to_index(points_ras), -1, 0)
        angles = np.interp(indices[self.frame_axis], np.arange(len(self.angles_degrees)), self._get_angles())
        radii = self._compute_radii(frames, indices[self.depth_axis])
        along_mm = indices[self._along_axis] * frames.spacing[self._along_axis]
        origin, axes = self._get_frame_of_reference(frames)
        return origin + np.stack([along_mm, radii * np.cos(angles), radii * np.sin(angles)], axis=-1) @ axes.T

    def create_grid(self, frames: Image) -> Image:
        """Return the empty Cartesian grid that covers the swept sector."""
        if frames.shape[self.frame_axis] != len(self.angles_degrees):
            raise InputError(
                f"{frames.name}: {len(self.angles_degrees)} angles for {frames.shape[self.frame_axis]} frames"
            )
        radii = self._compute_radii(frames, np.array([-0.5, frames.shape[self.depth_axis] - 0.5])).clip(0)
        angles = np.linspace(*self._get_angular_limits(), 181)
        rim = np.multiply.outer([np.cos(angles), np.sin(angles)], radii).reshape(2, -1)
        length_mm, size = (
            frames.spacing[self._along_axis] * frames.shape[self._along_axis],
            frames.shape[self._along_axis],
        )
        along_count = int(np.clip(np.rint(length_mm / _VOXEL_MM + 1e-3), 1, size))
        spacing = np.array([length_mm / along_count, _VOXEL_MM, _VOXEL_MM])
        first_centre = np.array([-length_mm / size / 2, *rim.min(axis=1)]) + spacing / 2
        origin, axes = self._get_frame_of_reference(frames)
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = axes * spacing, origin + axes @ first_centre
        shape = along_count, *np.ceil(np.ptp(rim, axis=1) / _VOXEL_MM).astype(int)
        return Image(np.broadcast_to(False, shape), affine, frames.name)

    @property
    def _along_axis(self) -> int:
        return 3 - self.frame_axis - self.depth_axis

    def _get_angles(self) -> np.ndarray:
        """Return each frame's angle in radians from the middle of the sector, rising from the first to the last."""
        angles = np.radians(self.angles_degrees)
        return (angles - (angles.min() + angles.max()) / 2) * (1 if angles[-1] >= angles[0] else -1)

    def _get_angular_limits(self) -> tuple[float, float]:
        """Return the sector's limits in radians. Each end frame covers half a step beyond its own angle."""
        angles = np.unique(self._get_angles())
        return 1.5 * angles[0] - 0.5 * angles[1], 1.5 * angles[-1] - 0.5 * angles[-2]

    def _compute_radii(self, frames: Image, depth_indices: np.ndarray) -> np.ndarray:
        return self.radius_mm + self.depth_step * (depth_indices - self.surface_index) * frames.spacing[self.depth_axis]

    def _get_frame_of_reference(self, frames: Image) -> tuple[np.ndarray, np.ndarray]:
        """Return a RAS point on the rotation axis, and the (3, 3) columns along the probe, outward and lateral."""
        axes = frames.directions[:, [self._along_axis, self.depth_axis, self.frame_axis]] * [1, self.depth_step, 1]
        index = np.zeros(3)
        index[[self.frame_axis, self.depth_axis]] = (frames.shape[self.frame_axis] - 1) / 2, self.surface_index
        return frames.to_ras(index) - self.radius_mm * axes[:, 1], axes

    def _to_polar(self, frames: Image, points_ras: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the angle in radians and the radius in millimetres of (..., 3) true RAS positions."""
        origin, axes = self._get_frame_of_reference(frames)
        _, outward, lateral = np.moveaxis((points_ras - origin) @ np.linalg.inv(axes).T, -1, 0)
        return np.arctan2(lateral, outward), np.hypot(lateral, outward)

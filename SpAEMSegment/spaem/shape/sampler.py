"""Sampling a scan's brightness and texture along rays."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.filters import downsample_image, gaussian_blur
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.preprocessing.orientation import centre_on_origin
from spaem.shape.rays import Rays

BRIGHTNESS, TEXTURE, IN_SCAN, SPARE = range(4)
"""The bytes of a voxel."""
_MAX_VOXELS = 4e6
# Brightness is log(min(echo, 3) + 0.1), scaled to a byte. The offset limits the noise of black regions.
MAX_ECHO, BLACK_OFFSET, BRIGHTNESS_SCALE, BRIGHTNESS_ZERO = 3, 0.1, 73, 169
# Texture is the root of the mean absolute deviation from a local mean. Both σ are in the sampler's voxels.
_LOCAL_MEAN_SIGMA, _TEXTURE_SIGMA, _TEXTURE_SCALE = 1.2, 1.5, 300
_MIN_VARIANCE = 4  # In squared byte levels, so that standardising a uniform region does not amplify noise.
_OUTSIDE_TEXTURE = 3  # Standard deviations below the mean: the value that marks samples outside the scan.


@dataclass(frozen=True, eq=False)
class RaySampler:
    """A scan on nearly cubic voxels, with four channels packed as bytes so that one lookup fetches them all."""

    grid: Image

    @classmethod
    def from_image(cls, scan: Image, voxel_mm: float) -> Self:
        """`scan` is in local coordinates, with bright tissue at 1."""
        size = np.array(scan.shape) * scan.spacing
        voxel_mm = max(voxel_mm, (size.prod() / _MAX_VOXELS) ** (1 / 3) * (not scan.is_2d))
        shape = np.where(np.array(scan.shape) > 1, np.maximum(np.rint(size / voxel_mm), 2), 1).astype(int)
        grid = centre_on_origin(Image(np.broadcast_to(False, shape), np.eye(4)), size)
        grid.affine[:3, 3] += scan.centre

        downsampled = downsample_image(scan, voxel_mm)
        brightness = np.log(np.minimum(downsampled.array, MAX_ECHO) + np.float32(BLACK_OFFSET))
        in_frame = np.array([0, voxel_mm, voxel_mm]) / downsampled.spacing
        deviation = np.abs(brightness - gaussian_blur(brightness, _LOCAL_MEAN_SIGMA * in_frame))
        texture = gaussian_blur(deviation, _TEXTURE_SIGMA * voxel_mm / downsampled.spacing)
        layers = np.zeros((*shape, 4), np.uint8)
        layers[..., BRIGHTNESS] = (
            resample(downsampled.with_array(brightness), grid) * BRIGHTNESS_SCALE + BRIGHTNESS_ZERO
        )
        layers[..., TEXTURE] = np.minimum(
            np.sqrt(resample(downsampled.with_array(texture), grid)) * _TEXTURE_SCALE, 255
        )
        layers[..., IN_SCAN] = 1
        # Indices outside the scan are clipped to a border of zeros.
        affine = grid.affine.copy()
        affine[:3, 3] = grid.to_ras([-1, -1, -1])
        return cls(Image(np.pad(layers.view(np.uint32)[..., 0], 1), affine))

    def sample_profiles(self, boxes: BoundingBox, rays: Rays, radii: np.ndarray) -> np.ndarray:
        """Return (boxes, rays, 2 × samples) brightness and then texture at `radii`, standardised per box."""
        in_scan, channels = self._read_channels(self._compute_indices(boxes, rays, radii))
        count = np.maximum(in_scan.sum(axis=(1, 2), keepdims=True), 1)
        result = np.empty((*in_scan.shape[:2], 2, in_scan.shape[2]), np.float32)
        for channel, values in enumerate(channels):
            values -= values.sum(axis=(1, 2), keepdims=True) / count
            values *= in_scan
            values /= np.sqrt(np.square(values).sum(axis=(1, 2), keepdims=True) / count + _MIN_VARIANCE)
            result[:, :, channel] = values
        result[:, :, TEXTURE] += _OUTSIDE_TEXTURE * (in_scan - 1)
        return result.reshape(*in_scan.shape[:2], -1)

    def _read_channels(self, indices: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return whether each sample lies in the scan, and its brightness and texture."""
        voxels = self._gather_voxels(indices)
        in_scan, *channels = (voxels[..., byte].astype(np.float32) for byte in (IN_SCAN, BRIGHTNESS, TEXTURE))
        return in_scan, channels

    def _gather_voxels(self, indices: list[np.ndarray]) -> np.ndarray:
        (z, y, x), (_, rows, columns) = indices, self.grid.shape
        return self.grid.array.ravel().take((z * rows + y) * columns + x)[..., None].view(np.uint8)

    def _get_ray_vectors(self, boxes: BoundingBox, rays: Rays) -> tuple[np.ndarray, np.ndarray]:
        """Return each box's centre and, for each ray, the vector of one half-width, in millimetres."""
        return boxes.centre, rays.directions * boxes.half_widths[:, None]

    def _compute_indices(self, boxes: BoundingBox, rays: Rays, radii: np.ndarray) -> list[np.ndarray]:
        spacing, origin = self.grid.affine.diagonal()[:3], self.grid.affine[:3, 3]
        centres, vectors = self._get_ray_vectors(boxes, rays)
        starts, steps = ((centres - origin) / spacing + 0.5).astype(np.float32), (vectors / spacing).astype(np.float32)
        indices = []
        for axis, size in enumerate(self.grid.shape):
            position = steps[..., axis, None] * radii
            position += starts[:, axis, None, None]
            indices.append(position.clip(0, size - 1, out=position).astype(np.int32))
        return indices

"""A star-shaped surface in a scan: sampling the image along its rays, and converting it to a voxel field."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.filters import make_coarse_grid
from spaem.core.image import Image
from spaem.core.resample import interpolate, resample
from spaem.editing.constraints import get_finest_spacing
from spaem.shape.rays import Rays

_TABLE_STEPS = 44  # Per 180° of latitude and of azimuth.


@dataclass(frozen=True, eq=False)
class RaySurface:
    """(rays,) `radii` from the centre of `box`, and their standard deviations, both in the box's half-widths."""

    rays: Rays
    box: BoundingBox
    radii: np.ndarray
    radius_std: np.ndarray

    @property
    def bounding_box(self) -> BoundingBox:
        return self.rays.compute_bounding_box(self.box, self.radii)

    def sample_image(self, image: Image, radii: np.ndarray, *, nearest: bool = True) -> np.ndarray:
        """Return the values of a local `image` at (rays, samples) `radii`, and −1 outside it."""
        indices = image.to_index(self.box.to_millimetres(self.rays.directions[:, None] * radii[..., None]))
        is_inside = ((indices >= -0.5) & (indices <= np.array(image.shape) - 0.5)).all(axis=-1)
        return np.where(is_inside, interpolate(image.array, np.moveaxis(indices, -1, 0), nearest), -1)

    def rasterize(self, grid: Image) -> tuple[Image, np.ndarray]:
        """Return, on `grid`, a level set that is positive inside, and the boundary's standard deviation in mm."""
        ray_lengths_mm = np.linalg.norm(self.rays.directions * self.box.half_widths, axis=1)
        std_mm = (self.rays.smoothing_matrix @ self.radius_std) * ray_lengths_mm
        tables = self.rays.compute_coefficients(np.array([self.radii, std_mm], np.float32)) @ _build_table_basis(
            self.rays
        )
        tables = tables.reshape(2, _TABLE_STEPS + 1, -1)
        # The tables are smooth, so they are read on a coarser grid and interpolated.
        sparse = make_coarse_grid(grid, 1.5 * get_finest_spacing(grid))
        z, y, x = self._get_coordinates(sparse)
        angles = np.broadcast_arrays(np.arctan2(z, np.hypot(y, x)) + np.pi / 2, np.arctan2(x, y) + np.pi)
        radii, std = (
            resample(sparse.with_array(values), grid)
            for values in interpolate(tables, np.array(angles) * (_TABLE_STEPS / np.pi))
        )
        z, y, x = self._get_coordinates(grid)
        return grid.with_array(radii - np.sqrt(z * z + y * y + x * x)), std

    def _get_coordinates(self, grid: Image) -> tuple[np.ndarray, ...]:
        """Return the voxels' coordinates in half-widths, as three arrays that broadcast."""
        origin, step = self.box.to_normalized(grid.to_ras([0, 0, 0])), grid.spacing / self.box.half_widths
        return np.ix_(*((origin[n] + step[n] * np.arange(grid.shape[n])).astype(np.float32) for n in range(3)))


@cache
def _build_table_basis(rays: Rays) -> np.ndarray:
    """Return the (rays, latitudes × azimuths) basis functions of the rays on a regular table of directions."""
    latitude, azimuth = np.meshgrid(
        *(np.linspace(-n, n, n * _TABLE_STEPS + 1) * np.pi / 2 for n in (1, 2)), indexing="ij"
    )
    latitude = latitude * (not rays.is_2d)
    directions = np.stack(
        [np.sin(latitude), np.cos(latitude) * np.cos(azimuth), np.cos(latitude) * np.sin(azimuth)], -1
    )
    return rays.evaluate_basis(directions.reshape(-1, 3).astype(np.float32))

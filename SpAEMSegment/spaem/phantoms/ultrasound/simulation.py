"""Simulation of one sweep from an organ's shape and the medium around it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from spaem.core.image import AXIAL, Image
from spaem.core.resample import resample
from spaem.phantoms.ultrasound.gland import BodyCoordinates, Gland, Probe
from spaem.phantoms.ultrasound.sampling import Grid, ParameterSampler, PhantomSamplers
from spaem.phantoms.ultrasound.scanner import Medium, Scanner

_MIN_MEDIUM_SPACING_MM = 0.5  # Only speckle and the rectal lining are finer, and the scanner adds both.

type MediumFactory = Callable[[ParameterSampler, Gland, Grid, BodyCoordinates], Medium]


@dataclass(frozen=True, eq=False)
class SimulatedSweep:
    """A uint8 `image`, and the organ's Boolean mask on its grid."""

    image: Image
    organ_mask: np.ndarray


def draw_probe(draw: ParameterSampler, is_end_fire: bool) -> Probe:
    return Probe(is_end_fire, draw(8, 16) if is_end_fire else draw(9, 17))


def simulate_sweep(
    samplers: PhantomSamplers, shape: Gland, make_medium: MediumFactory, spacing_mm: np.ndarray, name: str = "phantom"
) -> SimulatedSweep:
    """Return a sweep that covers `shape` with random margins. `spacing_mm` is (3,), in array order."""
    low, high, half_angle, fan_radius = _plan_field_of_view(samplers.anatomy, shape)
    grid = Grid.from_bounds(low, high, spacing_mm)
    medium_spacing = np.maximum(spacing_mm, [0, _MIN_MEDIUM_SPACING_MM, _MIN_MEDIUM_SPACING_MM])
    medium_grid = Grid.from_bounds(low, high, medium_spacing)
    body = shape.compute_body_coordinates(medium_grid)
    medium = make_medium(samplers.texture, shape, medium_grid, body)
    scanner = Scanner(samplers.scanner, shape.probe, grid, half_angle, fan_radius)
    image = _make_image(scanner.render_image(medium), grid, name)
    organ_mask = resample(_make_image(body.signed_distance, medium_grid, name), image, outside=1) < 0
    return SimulatedSweep(image, organ_mask)


def _plan_field_of_view(draw: ParameterSampler, shape: Gland) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Return the scan's low and high corners (mm), the fan's half angle (radians) and the fan's radius (mm)."""
    points = shape.sample_interior_points()
    low, high = points.min(axis=1), points.max(axis=1)
    half_width = max(-low[2], high[2]) + draw(5, 28, 13)
    half_angle = max(math.radians(draw(58, 98)), float(np.abs(np.arctan2(points[2], points[1])).max()) + 0.03)
    top = high[1] + draw(3, 24)
    fan_radius = max(float(np.linalg.norm(points, axis=0).max()) + 4, top * draw(0.95, 1.45))
    bottom = min(low[1] - 2, draw(-10, 0.5 * shape.probe.radius))
    low_corner = np.array([low[0] - draw(3, 24), bottom, draw(-2, 2) - half_width])
    return low_corner, np.array([high[0] + draw(3, 24), top, half_width]), half_angle, fan_radius


def _make_image(array: np.ndarray, grid: Grid, name: str) -> Image:
    """Return `array` as an image whose rows run from anterior to posterior, as a scanner stores them."""
    affine = np.eye(4)
    affine[:3, :3] = AXIAL * grid.spacing
    affine[:3, 3] = -grid.x.flat[0], grid.y.flat[-1], grid.z.flat[0]
    return Image(np.ascontiguousarray(array[:, ::-1]), affine, name)

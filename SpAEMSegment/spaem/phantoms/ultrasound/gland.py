"""The shape of the gland and its pose relative to the probe."""

import math
from typing import NamedTuple

import numpy as np

from spaem.phantoms.ultrasound.sampling import Grid, ParameterSampler, gaussian, smooth_max, smooth_step


class Probe(NamedTuple):
    """A side-fire cylinder along the sweep, or an end-fire sphere. Its centre is the grid's origin."""

    is_end_fire: bool
    radius: float

    def compute_depth(self, grid: Grid) -> np.ndarray:
        """Return the distance in millimetres from the probe's surface."""
        squared = grid.y**2 + grid.x**2
        return np.sqrt(squared + grid.z**2 if self.is_end_fire else squared) - self.radius


class BodyCoordinates(NamedTuple):
    """Each voxel's position in half-axes from the gland's centre, and its distance outside the gland in mm."""

    superior: np.ndarray
    anterior: np.ndarray
    left: np.ndarray
    signed_distance: np.ndarray


class MedianLobe(NamedTuple):
    """`centre` is (superior, anterior, left), in half-axes of the gland."""

    centre: tuple[float, float, float]
    radius_mm: float


class Gland:
    """A tapered, bent and irregular superellipsoid that the probe indents."""

    def __init__(self, draw: ParameterSampler, probe: Probe) -> None:
        self.probe = probe
        # The sum of two draws makes medium-sized glands the most common.
        volume = math.exp((draw(math.log(12), math.log(130), 3.55) + draw(math.log(12), math.log(130), 3.55)) / 2)
        if draw.draw_bernoulli(0.3):
            volume = math.exp(draw(math.log(14), math.log(125)))
        self.enlargement = min(max(math.log(volume / 20) / math.log(6), 0), 1)
        height = draw(0.48, 0.9) + 0.2 * self.enlargement  # Glands grow rounder as they grow.
        proportions = np.array([draw(0.72, 1.08) + 0.1 * self.enlargement, height, 1])
        half_axes = proportions * (volume * 1000 / 4.6 / proportions.prod()) ** (1 / 3)
        self.half_axes: list[float] = self._adjust_half_axes(half_axes).tolist()
        # An end-fire probe looks towards the base, so that the bladder lies beyond the gland.
        pitch = draw(15, 85) if probe.is_end_fire else draw(-12, 18)
        rotation = (
            make_rotation_matrix(0, 1, pitch)
            @ make_rotation_matrix(1, 2, draw(-13, 13))
            @ make_rotation_matrix(0, 2, draw(-10, 10))
        )
        self._to_body = (rotation / self.half_axes).T.tolist()
        self.rectal_wall_mm = draw(1.2, 4.8)
        # A probe that presses lightly leaves fat between the rectum and the gland, most of all a small one.
        self.fat_mm = draw(1, 6) * draw.draw_bernoulli(0.3 - 0.25 * self.enlargement)
        radius = float(np.linalg.norm(rotation[1] * self.half_axes))
        self.half_length = float(np.linalg.norm(rotation[0] * self.half_axes))
        z = draw(-0.4, 0.4) * self.half_axes[0] * probe.is_end_fire
        self.centre = (
            z,
            probe.radius + self.rectal_wall_mm + self.fat_mm + radius * (draw(0.66, 0.98) - 0.08 * probe.is_end_fire),
            draw(-7, 7),
        )
        self._lateral_bend = draw(0, 0.02 if probe.is_end_fire else 0.017) * (1 - 0.4 * self.enlargement)
        self._axial_bend = draw(0, 0.03) * (1 - 0.5 * self.enlargement) * probe.is_end_fire
        # An end-fire tip pushes in off centre, so that one horn hangs lower. The base lifts off a side-fire probe.
        self._sag_skew = (draw(-1, 0.5), draw(-1, 1)) if probe.is_end_fire else (0, draw(-0.4, 0.4))
        self._base_lift = draw(2, 15, 6) * draw.draw_bernoulli(0.75) * (not probe.is_end_fire)
        self._exponents = draw(2.0, 2.7), draw(1.9, 3.3, 2.3)
        self._taper = draw(0.03, 0.3) * (0.6 if probe.is_end_fire else 1), draw(0, 0.22), draw(-0.08, 0.36, 0.05)
        # Towards the base a gland may flatten under the bladder as it spreads, and be tallest nearer the apex.
        self._taper = self._taper[0], self._taper[1] - draw(0.1, 0.35) * draw.draw_bernoulli(0.4), self._taper[2]
        self._asymmetry = draw(-0.14, 0.14)
        self._surface_noise = draw.draw_noise(0.8 * self.half_axes[2]), draw(0.02, 0.1, 0.04)
        self._base_swelling = draw(0.08, 0.3) * draw.draw_bernoulli(0.15 + 0.4 * self.enlargement), draw(-0.1, 0.5)
        self._neck_indentation = draw(0, 0.18)
        self._rounding_mm = draw(4, 9)
        self.median_lobe: MedianLobe | None = None

    def add_median_lobe(self, draw: ParameterSampler, radius_mm: float) -> None:
        """Add a spherical lobe at the base, which protrudes into the bladder."""
        superior = 0.9 + draw(0, 0.75, 0.5) * radius_mm / self.half_axes[0]
        self.median_lobe = MedianLobe((superior, draw(-0.2, 0.45), draw(-0.2, 0.2)), radius_mm)

    def compute_lobe_distance(self, body: BodyCoordinates) -> np.ndarray:
        """Return the distance in millimetres outside the median lobe, which must have been added."""
        assert self.median_lobe
        axes = zip(body[:3], self.median_lobe.centre, self.half_axes, strict=True)
        return (
            np.sqrt(sum(((values - centre) * half) ** 2 for values, centre, half in axes)) - self.median_lobe.radius_mm
        )

    def compute_body_coordinates(self, grid: Grid) -> BodyCoordinates:
        z, y, x = (line - centre for line, centre in zip(grid, self.centre, strict=True))
        lift = self._base_lift * smooth_step(z / self.half_length * 2 - 0.7)
        axial_shift = self._axial_bend * _compute_sag(grid.z, self._sag_skew[0]) - lift
        y = y + axial_shift + self._lateral_bend * _compute_sag(grid.x, self._sag_skew[1])
        superior, anterior, left = (a * z + c * x + b * y for a, b, c in self._to_body)
        body = BodyCoordinates(superior, anterior, left, np.sqrt(z**2 + x**2 + y**2) + 1e-3)
        distance = self._compute_signed_distance(grid, body)
        if self.median_lobe:
            distance = -smooth_max(-distance, -self.compute_lobe_distance(body), 3)
        rectum_distance = self.rectal_wall_mm + self.fat_mm - self.probe.compute_depth(grid)
        return body._replace(signed_distance=smooth_max(distance, rectum_distance, self._rounding_mm))

    def _adjust_half_axes(self, half_axes: np.ndarray) -> np.ndarray:
        return half_axes

    def _compute_signed_distance(self, grid: Grid, body: BodyCoordinates) -> np.ndarray:
        """Return the distance outside the gland's own surface. `body` holds the distance from its centre."""
        superior, anterior, left, distance = body
        towards_base, towards_anterior = np.tanh(superior), np.tanh(anterior)
        width_coordinate = left / (1 + self._taper[0] * towards_base - self._taper[2] * towards_anterior)
        height_coordinate = anterior / (1 + self._taper[1] * towards_base + self._asymmetry * np.tanh(left))
        in_plane, lengthwise = self._exponents
        section = (np.abs(width_coordinate) ** in_plane + np.abs(height_coordinate) ** in_plane) ** (
            lengthwise / in_plane
        )
        level = (section + np.abs(superior) ** lengthwise) ** (1 / lengthwise)
        midline = gaussian(left * 2.2) * np.clip(superior, 0, 1)
        swelling = midline * (
            self._base_swelling[0] * gaussian((anterior - self._base_swelling[1]) * 2.4)
            - self._neck_indentation * towards_anterior
        )
        level *= np.exp(self._surface_noise[0].evaluate(grid) * self._surface_noise[1] - swelling)
        # A point's distance from the centre over its level is the radius of the surface in its direction.
        return distance - distance / np.maximum(level, 1e-3)

    def sample_interior_points(self) -> np.ndarray:
        """Return (3, n) points, in mm, that fill the gland."""
        radius = 1.8 * max(self.half_axes) + (1.5 * self.median_lobe.radius_mm if self.median_lobe else 0)
        grid = Grid.from_bounds(np.subtract(self.centre, radius), np.add(self.centre, radius), radius / 24)
        inside = np.nonzero(self.compute_body_coordinates(grid).signed_distance < radius / 48)
        return np.array([line.ravel()[index] for line, index in zip(grid, inside, strict=True)])


def _compute_sag(distance: np.ndarray, skew: float) -> np.ndarray:
    """Return a function that is `distance`² near zero, saturates far from it, and is larger on one side."""
    return 700 * np.tanh(distance**2 / 700) * (1 + skew * np.tanh(distance / 10))


def make_rotation_matrix(first_axis: int, second_axis: int, degrees: float) -> np.ndarray:
    matrix = np.eye(3)
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix[np.ix_([first_axis, second_axis], [first_axis, second_axis])] = [[cosine, -sine], [sine, cosine]]
    return matrix

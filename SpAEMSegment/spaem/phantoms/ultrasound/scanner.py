"""Image formation: tissue is sampled along beams, attenuated, speckled, compressed and scan-converted."""

import math

import numpy as np

from spaem.core.filters import gaussian_blur
from spaem.phantoms.ultrasound.gland import Probe
from spaem.phantoms.ultrasound.sampling import Grid, ParameterSampler, gaussian, smooth_step


class Medium:
    """Acoustic properties on `grid`, as float32 arrays.

    `echo` is in decibels above the gland's usual level. `attenuation` is in decibels per millimetre beyond that of
    usual tissue: a positive value casts a shadow, and a negative one enhances what lies behind it. `texture_std` is
    the standard deviation, in decibels, of structures too fine to paint. `urine` is the fraction that is urine.
    """

    has_contact_artefacts = True

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        shape = [line.size for line in grid]
        self.echo, self.attenuation, self.texture_std, self.urine = np.zeros((4, *shape), np.float32)

    def blend_echo(self, weight: np.ndarray, echo: np.ndarray | float) -> None:
        self.echo += weight * (echo - self.echo)


class Scanner:
    """Forms an image through polar arrays, whose axes are (slice, radius, beam)."""

    def __init__(self, draw: ParameterSampler, probe: Probe, grid: Grid, half_angle: float, fan_radius: float) -> None:
        self._draw, self._probe, self._grid, self._half_angle, self._fan_radius = (
            draw,
            probe,
            grid,
            half_angle,
            fan_radius,
        )
        self._radial_step = grid.spacing[1]
        angle_step = max(self._radial_step / 42, 0.007)
        self._z = grid.z.ravel()
        self._radii = np.arange(
            0 if probe.is_end_fire else probe.radius - 2, fan_radius + 1, self._radial_step, dtype=np.float32
        )
        self._angles = np.arange(-half_angle, half_angle + angle_step, angle_step, dtype=np.float32)
        self._depth = probe.compute_depth(Grid(grid.z, self._radii[None, :, None], np.zeros((1, 1, 1), np.float32)))
        self._beam_width = draw(0.006, 0.016) / angle_step

    def render_image(self, medium: Medium) -> np.ndarray:
        """Return the uint8 scan on the scanner's grid."""
        draw = self._draw
        echo, attenuation, texture_std = (
            self._sample_beams(part, medium.grid) for part in (medium.echo, medium.attenuation, medium.texture_std)
        )
        echo += draw(0.2, 1.2) * (echo - gaussian_blur(echo, [0, 0.8 / self._radial_step, 0]))  # Edge enhancement.
        echo = gaussian_blur(echo, [draw(0.4, 2, 0.6) / self._grid.spacing[0], 0, 0])  # The thickness of the beam.
        echo += texture_std * self._draw_streaks()
        max_shadow_db = draw(14, 30)
        echo -= max_shadow_db * np.tanh(self._accumulate_attenuation(attenuation) / max_shadow_db)
        echo = gaussian_blur(echo, [0, 0, self._beam_width]) + self._draw_near_field_rings()
        echo += self._draw_gain_errors() * (1 if medium.has_contact_artefacts else draw(0, 0.5))
        speckle = self._draw_speckle(echo.shape)

        # Logarithmic compression into the display's range, then its grey map.
        gamma, floor = draw(1.3, 3.2), max(draw(-5, 12), 0)
        grey = np.maximum(1 + (echo + speckle) / (gamma * draw(10, 19, 14)), 1e-3) ** gamma
        grey = np.sqrt(np.square(grey * math.exp(draw(3.9, 4.8, 4.25))) + floor**2 * np.exp(speckle / 6))
        grey /= np.sqrt(np.sqrt(1 + np.square(np.square(grey / 255))))
        return np.rint(self._scan_convert(grey)).astype(np.uint8)

    def _sample_beams(self, array: np.ndarray, grid: Grid) -> np.ndarray:
        coordinates = self._radii[:, None] * np.cos(self._angles), self._radii[:, None] * np.sin(self._angles)
        polar = _interpolate_bilinear(array.transpose(1, 2, 0), grid.y.ravel(), grid.x.ravel(), *coordinates)
        return np.ascontiguousarray(polar.transpose(2, 0, 1))

    def _accumulate_attenuation(self, attenuation: np.ndarray) -> np.ndarray:
        """Return the loss along the beam to each point. An end-fire probe's beams also tilt out of the slice."""
        if not self._probe.is_end_fire:
            return np.cumsum(attenuation * (self._depth > 0), axis=1) * self._radial_step
        tilts = np.linspace(-1.55, 1.55, 72, dtype=np.float32)
        ranges = np.arange(self._probe.radius, self._fan_radius + 1, dtype=np.float32)
        beams = _interpolate_bilinear(
            attenuation, self._z, self._radii, np.outer(np.sin(tilts), ranges), np.outer(np.cos(tilts), ranges)
        )
        z = self._z[:, None]
        return _interpolate_bilinear(
            beams.cumsum(axis=1), tilts, ranges, np.arctan2(z, self._radii), np.hypot(z, self._radii)
        )

    def _draw_streaks(self) -> np.ndarray:
        """Return short arcs of unit variance, more bright than dark: fibres are seen where they lie across the beam."""
        draw = self._draw
        sizes = [draw(1.2, 2.5), max(draw(0.4, 0.8), 0.7 * self._radial_step), draw(0.04, 0.11)]
        # Two fields of unrelated periods, so that no pattern repeats.
        polar = self._z, self._radii, self._angles
        arcs = 0.7 * (
            draw.draw_noise(sizes).evaluate(polar) + draw.draw_noise(np.multiply(sizes, 1.37)).evaluate(polar)
        )
        return arcs + 0.15 * (arcs * arcs - 1)

    def _draw_near_field_rings(self) -> np.ndarray:
        """Return the bright rings of the probe's cover and the rectal lining."""
        draw, depth = self._draw, self._depth
        width = max(draw(0.35, 0.9), 0.6 * self._radial_step)
        rings = draw(5, 16) * gaussian((depth - 0.7) / width) + draw(0, 7) * gaussian((depth - draw(1.9, 3)) / width)
        return rings - draw(0, 5) * gaussian((depth - 1.6) / width)

    def _draw_gain_errors(self) -> np.ndarray:
        """Return, in decibels, the residual of time-gain compensation and the shadows due to poor contact."""
        draw, depth = self._draw, self._depth
        slope = draw(0, 0.26) if self._probe.is_end_fire else draw(-0.06, 0.18)
        gain = draw(-2, 3) * gaussian((depth - draw(8, 35)) / 12) - slope * (depth - 18)
        gain = gain - draw(0, 7) * (self._angles / self._half_angle) ** 4 + draw(-2, 2) * self._angles
        beams = self._z, np.zeros(1), self._angles
        contact = draw(0, 0.8) * draw.draw_noise([6, 1, 0.08]).evaluate(beams)
        gas = draw.draw_noise([14, 1, 0.3]).evaluate(beams) + np.abs(self._angles) - draw(2.2, 4.5, 5)
        contact -= draw(4, 14) * smooth_step(2.5 * gas)
        # An end-fire tip that is aimed to one side loses touch with the other.
        lateral_offset = (
            self._angles * np.sign(draw(-1, 1)) - draw(0.4, 1.1) + 0.15 * draw.draw_noise([14, 1, 1]).evaluate(beams)
        )
        contact -= draw(3, 13) * draw.draw_bernoulli(0.45 * self._probe.is_end_fire) * smooth_step(4 * lateral_offset)
        flicker = draw(0, 0.5) * draw.draw_noise(1).evaluate((self._z, np.zeros(1), np.zeros(1)))
        # Where a rotated sweep meets its own start, or the probe slips, the gain jumps.
        flicker += draw(-4, 4) * draw.draw_bernoulli(0.3) * (smooth_step(self._grid.z - draw(-8, 8)) - 0.5)
        return gain + flicker + contact * smooth_step(depth / 3 - 1)

    def _draw_speckle(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return Rayleigh speckle in decibels, weakened by compounding and by pixels that span several grains."""
        draw = self._draw
        widths = [draw(0.2, 0.6), max(draw(0.12, 0.25) / self._radial_step, draw(0.3, 0.6)), max(self._beam_width, 0.6)]
        strength = draw(0.25, 0.7) if self._probe.is_end_fire else draw(0.4, 1)
        waves = gaussian_blur(
            np.random.default_rng(draw.random.integers(2**62)).random((2, *shape), np.float32) - 0.5, widths
        )
        power = np.square(waves[0]) + np.square(waves[1])
        return strength * min((0.3 / self._radial_step) ** 0.55, 1) * (10 * np.log10(power / power.mean() + 0.02) + 2.2)

    def _scan_convert(self, polar: np.ndarray) -> np.ndarray:
        _, y, x = self._grid
        radius, angle = np.hypot(y[0], x[0]), np.arctan2(x[0], y[0])
        image = _interpolate_bilinear(polar.transpose(1, 2, 0), self._radii, self._angles, radius, angle).transpose(
            2, 0, 1
        )
        depth = self._probe.compute_depth(self._grid)
        is_in_fan = (np.abs(angle) <= self._half_angle) & (depth + self._probe.radius <= self._fan_radius)
        return np.ascontiguousarray(image) * (is_in_fan * np.clip(depth / self._radial_step + 0.5, 0, 1))


def _interpolate_bilinear(
    array: np.ndarray, rows: np.ndarray, columns: np.ndarray, *coordinates: np.ndarray
) -> np.ndarray:
    """Return the values at `coordinates` along the first two axes, which lie at evenly spaced `rows` and `columns`."""
    row, column = (
        np.clip((positions - line[0]) / (line[1] - line[0]), 0, len(line) - 1.001)
        for positions, line in zip(coordinates, (rows, columns), strict=True)
    )
    pixels = np.ascontiguousarray(array).reshape(-1, array.shape[2])
    first = row.astype(np.intp) * len(columns) + column.astype(np.intp)
    row_weight, column_weight = (row % 1)[..., None], (column % 1)[..., None]
    result = pixels[first] * ((1 - row_weight) * (1 - column_weight))
    for offset, weight in (
        (1, (1 - row_weight) * column_weight),
        (len(columns), row_weight * (1 - column_weight)),
        (len(columns) + 1, row_weight * column_weight),
    ):
        corner = pixels[first + offset]
        corner *= weight
        result += corner
    return result

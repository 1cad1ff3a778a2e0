"""Graphics that scanners and sonographers draw over an image, and biopsy needles, for training batches.

Positions are in millimetres from the centre of the gland, with rows towards the probe.
"""

import math

import torch
from torch import Tensor

from spaem.training.sampler import Sampler

_CALIPER_ARM_MM = 2.0


class OverlayPainter:
    """Draws on (batch, k, rows, columns) echoes. Each overlay is the same in all k slices.

    `rows` and `columns` broadcast to (batch, 1, rows, columns). `half_height` and `half_width` are the gland's.
    """

    def __init__(
        self, sampler: Sampler, rows: Tensor, columns: Tensor, half_height: Tensor, half_width: Tensor, pixel_mm: float
    ) -> None:
        self._sampler, self._pixel_mm = sampler, pixel_mm
        self._y, self._x = torch.broadcast_tensors(rows, columns)
        self._half_height, self._half_width = half_height, half_width

    def paint(self, echoes: Tensor, probability: float) -> Tensor:
        """Return `echoes` with some overlays on the fraction `probability` of the samples."""
        draw = self._sampler
        is_annotated = draw.draw_bernoulli(probability)
        white = torch.exp(draw.draw_uniform(0.1, 1.7))
        for make_coverage, frequency in (
            (self._make_doppler, 0.15),
            (self._make_needle, 0.35),
            (self._make_calipers, 0.5),
            (self._make_trace, 0.3),
            (self._make_guide_line, 0.3),
            (self._make_grid, 0.06),
            (self._make_text, 0.4),
            (self._make_text, 0.25),
            (self._make_body_marker, 0.2),
            (self._make_banner, 0.12),
        ):
            # A colour is stored as its luminance, which can be anything from nearly black to white.
            is_fill = make_coverage in (self._make_doppler, self._make_banner)
            level = white * (1 - draw.draw_bernoulli(1 if is_fill else 0.35) * draw.draw_uniform(0, 0.97))
            coverage = make_coverage().clamp(0, 1) * (is_annotated * draw.draw_bernoulli(frequency))
            echoes = echoes + coverage * (level - echoes)
        return echoes

    def _cover_line(self, distance: Tensor, width_mm: Tensor) -> Tensor:
        """Return the fraction of each pixel under a line of `width_mm`, at a `distance` from its centre line."""
        overlap = (width_mm + self._pixel_mm) / 2 - distance.abs()
        return torch.minimum(overlap, width_mm).clamp(0, self._pixel_mm) / self._pixel_mm

    def _draw_frame(self, offset_std: float, angle: Tensor) -> tuple[Tensor, Tensor]:
        """Return coordinates along and across the direction `angle`, from a random point near the gland's centre."""
        x = self._x - self._sampler.draw_normal(offset_std) * self._half_width
        y = self._y - self._sampler.draw_normal(offset_std) * self._half_height
        return x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()

    def _draw_dashes(self, position: Tensor) -> Tensor:
        """Return the coverage, along a line, of a solid, dashed or dotted pattern."""
        draw = self._sampler
        period, duty_cycle = draw.draw_uniform(1, 6), draw.draw_uniform(0.2, 0.7)
        dashes = self._cover_line(position % period - period / 2, duty_cycle * period)
        return torch.maximum(dashes, draw.draw_bernoulli(0.35))

    def _make_calipers(self) -> Tensor:
        """Two measurement lines that cross near the gland's centre, each with a cross at both ends."""
        draw, coverage = self._sampler, torch.zeros_like(self._x)
        tilt, width_mm, scale = draw.draw_normal(0.25), draw.draw_uniform(0.15, 0.7), draw.draw_uniform(0.5, 1.25)
        for direction, half_length in ((0, self._half_width), (math.pi / 2, self._half_height)):
            along, across = self._draw_frame(0.15, tilt + direction)
            from_end = along.abs() - half_length * scale
            line = self._cover_line(across, width_mm) * self._draw_dashes(along) * (from_end < 0)
            arms = self._cover_line(across, 1.5 * width_mm) + self._cover_line(from_end, 1.5 * width_mm)
            coverage = coverage + line + arms * (torch.maximum(from_end.abs(), across.abs()) < _CALIPER_ARM_MM)
        return coverage

    def _make_trace(self) -> Tensor:
        """A closed curve of any size around the gland's centre, so that it says nothing about the capsule."""
        draw = self._sampler
        x, y = self._draw_frame(0.13, draw.draw_normal(0.2))
        scale = draw.draw_uniform(0.35, 1.25)
        x_radius, y_radius = (
            half * scale * torch.exp(draw.draw_normal(0.1)) for half in (self._half_width, self._half_height)
        )
        angle = torch.atan2(y, x)
        radius = torch.rsqrt((angle.cos() / x_radius) ** 2 + (angle.sin() / y_radius) ** 2)
        radius = radius * (
            1 + draw.draw_bernoulli(0.5) * draw.draw_normal(0.07) * (3 * angle + draw.draw_normal(9)).sin()
        )
        line = self._cover_line(torch.hypot(x, y) - radius, draw.draw_uniform(0.15, 0.9))
        return line * self._draw_dashes(angle * x_radius)

    def _make_needle(self) -> Tensor:
        """A thick line that enters the gland and ends in or beyond it, with a reverberation beside it."""
        draw = self._sampler
        along, across = self._draw_frame(0.4, draw.draw_uniform(0, 2 * math.pi))
        width_mm = draw.draw_uniform(0.5, 2.2)
        reverberation = self._cover_line(across - draw.draw_uniform(1.5, 3), width_mm) * draw.draw_uniform(-0.4, 0.4)
        is_on_shaft = (along < draw.draw_uniform(-0.2, 1.3) * self._half_height) & (along > -draw.draw_uniform(15, 70))
        return (self._cover_line(across, width_mm) + reverberation.clamp(min=0)) * is_on_shaft

    def _make_guide_line(self) -> Tensor:
        """One or two parallel lines across the whole image: a biopsy guide, a cursor or a depth scale."""
        draw = self._sampler
        along, across = self._draw_frame(0.8, math.pi / 2 + draw.draw_bernoulli(0.7) * draw.draw_normal(0.8))
        distance = across.abs() - draw.draw_bernoulli(0.3) * draw.draw_uniform(1, 6)
        return self._cover_line(distance, draw.draw_uniform(0.2, 0.9)) * self._draw_dashes(along)

    def _make_grid(self) -> Tensor:
        """The dots of a brachytherapy template, 5 mm apart."""
        x, y = self._draw_frame(1, self._sampler.draw_normal(0))
        width_mm = self._sampler.draw_uniform(0.4, 1.1)
        return self._cover_line(x % 5 - 2.5, width_mm) * self._cover_line(y % 5 - 2.5, width_mm)

    def _make_text(self) -> Tensor:
        """One to three lines of characters, which at this resolution are noise."""
        draw = self._sampler
        x, y = self._draw_frame(1, draw.draw_normal(0))
        line_mm = draw.draw_uniform(2.5, 6)
        is_inside = (x.abs() < draw.draw_uniform(4, 26)) & (y > 0) & (y < line_mm * draw.draw_uniform(0.8, 3))
        strokes = torch.rand_like(x) * draw.draw_uniform(0.4, 1)
        return is_inside * self._cover_line(y % line_mm - line_mm / 2, 0.65 * line_mm) * strokes

    def _make_body_marker(self) -> Tensor:
        """A small ring with a bar through it."""
        draw = self._sampler
        x, y = self._draw_frame(1.4, draw.draw_uniform(0, math.pi))
        radius, width_mm = draw.draw_uniform(2, 9), draw.draw_uniform(0.2, 1)
        bar = self._cover_line(y, 2 * width_mm) * (x.abs() < 0.7 * radius)
        return self._cover_line(torch.hypot(x, y) - radius, width_mm) + bar

    def _make_doppler(self) -> Tensor:
        """Colour flow: blobs of a few millimetres inside an outlined box."""
        draw = self._sampler
        x, y = self._draw_frame(0.3, draw.draw_normal(0.1))
        distance = torch.maximum(
            x.abs() - draw.draw_uniform(0.4, 1.3) * self._half_width,
            y.abs() - draw.draw_uniform(0.4, 1.3) * self._half_height,
        )
        field = draw.draw_field(3)[:, :1] + draw.draw_uniform(0, 1) * draw.draw_field(7)[:, :1]
        flow = (3 * (field - draw.draw_uniform(0.9, 2.2))).clamp(0, 1) * (distance < 0)
        return flow + self._cover_line(distance, draw.draw_uniform(0.2, 0.6))

    def _make_banner(self) -> Tensor:
        """A uniform band along the side of the image that is opposite the probe."""
        return (-self._y - self._half_height - self._sampler.draw_uniform(2, 25)) / self._pixel_mm

"""Acoustic artefacts and scanner settings for training batches. See `sampler` for the axes and coordinates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spaem.training.sampler import Sampler, smooth_step

type Triple = Sequence[Tensor]
"""One tensor for each of z, y and x."""

_MEDIAN_ECHO = 0.38
_GAIN_FIELDS = ((30, 0.35), (12, 0.2), (5, 0.15), (2.6, 0.16))  # Pitch in mm, and the largest σ of the log gain.


def compute_artefact_log_gain(draw: Sampler, coordinates: Triple, half_widths: Triple, is_end_fire: Tensor) -> Tensor:
    """Return the logarithm of the gain due to calcifications, a catheter and a seam between two gain settings."""
    z = coordinates[0]
    seam = smooth_step((z - draw.draw_uniform(-0.4, 0.4) * half_widths[0]) / draw.draw_uniform(0.7, 4)) - 0.5
    log_gain = seam * draw.draw_bernoulli(0.25) * draw.draw_normal(0.4)
    has_catheter = draw.draw_uniform(0, 1) < 0.28 - 0.2 * is_end_fire
    log_gain = log_gain + has_catheter * _draw_catheter(draw, coordinates, half_widths)
    has_calcifications, roughness = draw.draw_bernoulli(0.33), draw.draw_field(4)
    for probability in (1, 0.5):
        calcification = _draw_calcification(draw, coordinates, half_widths, is_end_fire, roughness)
        log_gain = log_gain + has_calcifications * draw.draw_bernoulli(probability) * calcification
    return log_gain.clamp(-3.5, 2)


def _draw_calcification(
    draw: Sampler, coordinates: Triple, half_widths: Triple, is_end_fire: Tensor, roughness: Tensor
) -> Tensor:
    """A bright plate inside the gland, whose shadow diverges from the probe and hides the capsule beyond it."""
    z, y, x = coordinates
    centre_z, centre_x = draw.draw_normal(0.3) * half_widths[0], draw.draw_normal(0.3) * half_widths[2]
    centre_y, probe_y = draw.draw_uniform(-0.3, 0.55) * half_widths[1], half_widths[1] + draw.draw_uniform(8, 18)
    magnification = ((probe_y - y) / (probe_y - centre_y)).clamp(min=0.2)
    radius = 2 + 12 * draw.draw_uniform(0, 1) ** 1.5
    along = (z / (1 + is_end_fire * (magnification - 1)) - centre_z) / (radius * draw.draw_uniform(0.6, 1.8))
    across = (x / magnification - centre_x) / radius
    footprint = smooth_step(3 * (1 - torch.hypot(along, across)) + 0.7 * roughness)
    beyond_mm = centre_y + draw.draw_uniform(-0.03, 0.02) * x * x - y + roughness
    plate = torch.exp(-((beyond_mm / draw.draw_uniform(1, 2.5)) ** 2).clamp(max=20))
    shadow = smooth_step(beyond_mm / 1.5 - 1.5)
    return footprint * (draw.draw_uniform(0.2, 1.6) * plate - draw.draw_uniform(0.4, 2.6) * shadow)


def _draw_catheter(draw: Sampler, coordinates: Triple, half_widths: Triple) -> Tensor:
    """A bright tube that runs on past both ends of the gland, and shadows everything anterior to it."""
    z, y, x = coordinates
    course = draw.draw_uniform(-0.35, 0.3) * half_widths[1] + draw.draw_normal(0.2) * z
    course = course - draw.draw_uniform(0, 0.006) * z * z
    lateral, radius = x - draw.draw_normal(1.5) - draw.draw_normal(0.04) * z, draw.draw_uniform(1.5, 3.5)
    wall_distance = torch.hypot(y - course, lateral) - radius * draw.draw_uniform(0, 1)
    walls = torch.exp(-((wall_distance / draw.draw_uniform(0.8, 1.6)) ** 2).clamp(max=20))
    shadow = smooth_step((course - y - radius) / 1.5) * smooth_step(radius * (1 + (course - y) / 35) - lateral.abs())
    return draw.draw_uniform(0.3, 1.4) * walls - draw.draw_uniform(0.3, 2.2) * shadow


def apply_scanner_variation(draw: Sampler, echoes: Tensor) -> Tensor:
    """Return `echoes` with another sharpness, speckle, local gain and grey map. Black stays black."""
    blur_weight = draw.draw_bernoulli(0.45) * draw.draw_uniform(-1.2, 1)
    echoes = torch.maximum(echoes + blur_weight * (draw.blur_field(echoes, 1.2) - echoes), 0.4 * echoes)
    log_gain = torch.randn_like(echoes) * draw.draw_uniform(0, 0.13) + draw.draw_normal(0.15)
    for pitch_mm, max_std in _GAIN_FIELDS:
        log_gain = log_gain + draw.draw_field(pitch_mm) * draw.draw_uniform(0, max_std)
    shadows = (draw.draw_field(20) - 0.5).clamp(0, 1)
    log_gain = log_gain - draw.draw_bernoulli(0.25) * draw.draw_uniform(0.5, 2) * shadows
    echoes = (echoes / _MEDIAN_ECHO) ** torch.exp(draw.draw_normal(0.2)) * torch.exp(log_gain) * _MEDIAN_ECHO
    echoes = torch.minimum(echoes, draw.draw_uniform(0.7, 1.3) + 9 * draw.draw_bernoulli(0.92))
    return (echoes - draw.draw_bernoulli(0.1) * draw.draw_uniform(0, 0.15)).clamp(min=0)

"""A simulated micro-ultrasound sweep: para-sagittal frames of a rotation about a side-fire probe."""

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.filters import gaussian_blur
from spaem.core.image import Image

PROBE_RADIUS_MM = 10.0
ANGULAR_STEP_DEGREES = 2.0
GLAND_HALF_WIDTHS_MM = (18.0, 12.0, 19.0)
"""The ellipsoid's semi-axes: along the probe, in depth and across."""
_FRAME_SIZE_MM = (32.0, 46.08)
_MARGIN_MM = 1.2  # The scanner leaves black rows above and below the echoes.
_RECTAL_WALL_MM = 2.5
_SAGITTAL_FRAMES = np.array([[-1.0, 0, 0], [0, -1, 0], [0, 0, -1]])


def create_micro_ultrasound_phantom(
    seed: int = 0, frame_count: int = 45, pixel_mm: float = 0.18
) -> tuple[Image, Image]:
    """Return uint8 frames with the probe at the bottom, and the gland's labels. One frame is the mid-sagittal one.

    The frames are `ANGULAR_STEP_DEGREES` apart on a probe of `PROBE_RADIUS_MM`. As in a scanner's export, the header
    does not record that, and its step between frames means nothing.
    """
    random = np.random.default_rng(seed)
    shape = frame_count, *np.rint(np.divide(_FRAME_SIZE_MM, pixel_mm)).astype(int)
    frames, rows, columns = np.ix_(*(np.arange(size, dtype=np.float32) - (size - 1) / 2 for size in shape))
    angles, along_mm = frames * np.float32(np.radians(ANGULAR_STEP_DEGREES)), columns * np.float32(pixel_mm)
    depth_mm = _FRAME_SIZE_MM[0] / 2 - _MARGIN_MM - rows * np.float32(pixel_mm)
    radius_mm = PROBE_RADIUS_MM + depth_mm
    length, height, width = GLAND_HALF_WIDTHS_MM
    outward_mm = radius_mm * np.cos(angles) - (PROBE_RADIUS_MM + _RECTAL_WALL_MM + height)
    distance = np.sqrt(
        (along_mm / length) ** 2 + (outward_mm / height) ** 2 + (radius_mm * np.sin(angles) / width) ** 2
    )
    inside_mm = (1 - distance) * height

    def draw_noise(*sigmas_mm: float) -> np.ndarray:
        sigmas = np.divide(sigmas_mm, [1, pixel_mm, pixel_mm])
        noise = gaussian_blur(random.standard_normal(shape, np.float32), sigmas)
        return noise / noise.std()

    # Bright periprostatic fat gives way to dark muscle further from the gland.
    fat = (0.1 + 0.7 * np.exp(-(((inside_mm + 1) / 2.8) ** 2))) * np.exp(0.3 * draw_noise(1, 0.35, 2.5))
    fat += 0.6 * np.exp(0.5 * draw_noise(1, 0.3, 2) - np.square(depth_mm / 6))
    gland = 0.3 * np.exp(0.12 * draw_noise(2, 1.5, 1.5))
    echoes = fat + sigmoid(3 * inside_mm) * (gland - fat)
    wall = 0.4 + 0.3 * np.cos(4.2 * depth_mm)
    echoes += sigmoid(6 * (_RECTAL_WALL_MM - 0.4 - depth_mm)) * (wall - echoes)
    echoes *= np.exp(0.2 * draw_noise(0, 0.12, 0.3) - 0.015 * depth_mm)
    echoes *= (depth_mm > 0) & (depth_mm < _FRAME_SIZE_MM[0] - 2 * _MARGIN_MM)
    affine = np.eye(4)
    affine[:3, :3] = _SAGITTAL_FRAMES * [1.25, pixel_mm, pixel_mm]
    image = Image((230 * echoes).clip(0, 255).astype(np.uint8), affine, "micro-ultrasound phantom")
    return image, Image((inside_mm > 0).astype(np.uint8), affine)

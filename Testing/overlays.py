"""Graphics as scanners draw them over a still. They are drawn in colour with Pillow, independently of training."""

import io

import numpy as np
from PIL import Image as PillowImage
from PIL import ImageDraw, ImageFont

from spaem.core.image import Image

_COLOURS = ((255, 255, 255), (255, 255, 0), (0, 255, 0), (0, 220, 255))


class Screen:
    """A still on an RGB canvas. The gland's centre and half-sizes are in (x, y) pixels."""

    def __init__(self, image, labels, random):
        self.canvas = PillowImage.fromarray(image.array[0].astype(np.uint8)).convert("RGB")
        self.draw, self.random = ImageDraw.Draw(self.canvas), random
        self.pixels_per_mm = 1 / image.spacing[1]
        indices = np.argwhere(labels.array[0])[:, ::-1]
        self.centre, self.half_sizes = (indices.min(axis=0) + indices.max(axis=0)) / 2, np.ptp(indices, axis=0) / 2
        self.first_echo_row = np.flatnonzero(image.array[0].any(axis=1))[0]
        self.colour = _COLOURS[random.integers(len(_COLOURS))]
        self.line_width = max(1, round(random.uniform(0.2, 0.45) * self.pixels_per_mm))

    def get_point(self, x, y):
        return self.centre + self.half_sizes * [x, y]

    def draw_line(self, start, end, width=None, colour=None):
        self.draw.line([*start, *end], colour or self.colour, width or self.line_width)

    def draw_dotted_line(self, start, end, period_mm):
        count = np.linalg.norm(end - start) / self.pixels_per_mm / period_mm
        for index in range(int(count)):
            self.draw_line(*(start + (end - start) * (index + offset) / count for offset in (0, 0.4)))

    def draw_text(self, position, text):
        self.draw.text(tuple(position), text, self.colour, ImageFont.load_default(3.2 * self.pixels_per_mm))


def draw_calipers(screen):
    for ends in (((-1, 0.1), (1, 0)), ((0, -1), (0.05, 0.9))):
        points = [screen.get_point(*end) for end in ends]
        screen.draw_dotted_line(*points, period_mm=2)
        for point in points:
            for arm in 1.6 * screen.pixels_per_mm * np.eye(2):
                screen.draw_line(point - arm, point + arm)
    screen.draw_text(screen.get_point(0.4, 0.6), "D1 4.52 cm")


def draw_trace(screen):
    scale = screen.random.uniform(0.55, 1.05)
    corners = [*screen.get_point(-scale, -scale), *screen.get_point(scale, 0.85 * scale)]
    screen.draw.ellipse(corners, outline=screen.colour, width=screen.line_width)


def draw_label(screen):
    screen.draw_text(screen.get_point(-0.8, screen.random.uniform(-1.3, -0.7)), "PROSTATE TRANS MID\nBASE RT")


def draw_body_marker(screen):
    centre, radius = screen.get_point(-1.1, 0.6), 5 * screen.pixels_per_mm
    screen.draw.ellipse([*(centre - radius), *(centre + radius)], outline=screen.colour, width=screen.line_width)
    half_bar = np.array([0.7 * radius, 0])
    screen.draw_line(centre - half_bar, centre + half_bar, 3 * screen.line_width)


def draw_doppler(screen):
    corners = [*screen.get_point(-0.9, -0.8), *screen.get_point(0.9, 0.9)]
    screen.draw.rectangle(corners, outline=screen.colour, width=screen.line_width)
    for index in range(14):
        centre = screen.get_point(*screen.random.uniform(-0.8, 0.8, 2))
        radii = screen.random.uniform(0.6, 2.2, 2) * screen.pixels_per_mm
        colour = ((220, 30, 20), (20, 60, 230), (255, 170, 0))[index % 3]
        screen.draw.ellipse([*(centre - radii), *(centre + radii)], colour)


def draw_banner(screen):
    """It touches the echoes, and covers them if the image has no margin, as far as 3 mm from the gland."""
    bottom = min(
        max(screen.first_echo_row, 6 * screen.pixels_per_mm), screen.get_point(0, -1)[1] - 3 * screen.pixels_per_mm
    )
    screen.draw.rectangle([0, 0, screen.canvas.width, max(bottom, 1)], (70, 80, 125))
    screen.draw_text((5, bottom - 5 * screen.pixels_per_mm), "GENERAL CLINIC   TEST^PHANTOM   12:04")


def draw_needle(screen):
    entry, slope = screen.get_point(screen.random.uniform(-0.6, 0.3), 1.15), screen.random.uniform(0.3, 0.9)
    direction = np.array([slope, -1]) * screen.half_sizes[1]
    screen.draw_dotted_line(entry, entry + 3 * direction, period_mm=3)
    width = round(screen.random.uniform(0.9, 1.4) * screen.pixels_per_mm)
    screen.draw_line(entry, entry + screen.random.uniform(1.2, 2) * direction, width, (250, 250, 250))


OVERLAYS = {
    "calipers": draw_calipers,
    "trace": draw_trace,
    "label": draw_label,
    "body marker": draw_body_marker,
    "Doppler": draw_doppler,
    "banner": draw_banner,
    "needle": draw_needle,
}


def add_overlays(image, labels, names, random, jpeg_quality=None):
    """Return the (1, rows, columns) still with the named overlays, converted to grey as the reader converts it."""
    screen = Screen(image, labels, random)
    for name in names:
        OVERLAYS[name](screen)
    canvas = screen.canvas
    if jpeg_quality:
        canvas.save(encoded := io.BytesIO(), "JPEG", quality=jpeg_quality)
        canvas = PillowImage.open(encoded)
    return image.with_array(Image.from_ijk(np.asarray(canvas)[None], np.eye(4)).array)


def render_on_screen(image, labels, pixel_mm=0.2, margin_mm=8):
    """Return a still and its labels with a scanner's small square pixels, inside a black margin."""
    size = np.rint(image.spacing[:0:-1] * image.shape[:0:-1] / pixel_mm).astype(int).tolist()
    affine = image.affine.copy()
    affine[:3, 1:3] = image.directions[:, 1:] * pixel_mm
    arrays = (
        np.asarray(PillowImage.fromarray(array[0].astype(np.uint8)).resize(size, PillowImage.Resampling.BILINEAR))
        for array in (image.array, 255 * (labels.array > 0))
    )
    echoes, gland = (np.pad(array, round(margin_mm / pixel_mm))[None] for array in arrays)
    return Image(echoes, affine, image.name), Image((gland > 127).astype(np.uint8), affine, image.name)

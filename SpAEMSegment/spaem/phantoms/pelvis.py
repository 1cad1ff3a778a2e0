"""A simulated axial T2 MRI of the male pelvis, with the prostate's two zones."""

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.filters import gaussian_blur
from spaem.core.image import AXIAL, Image

_FAT, _MUSCLE, _MARROW, _CORTEX, _URINE, _PERIPHERAL_ZONE, _TRANSITION_ZONE = 0.75, 0.13, 0.5, 0.06, 1.0, 0.68, 0.36
_FULL_SCALE = 800


def create_pelvis_phantom(
    seed: int = 0, spacing: tuple[float, float, float] = (3.0, 0.8, 0.8), size_mm: tuple[float, ...] = (72, 160, 160)
) -> tuple[Image, Image]:
    """Return an int16 T2 scan and its labels: 1 is the peripheral zone, and 2 is the rest of the gland.

    `spacing` and `size_mm` are in millimetres, along the superior, posterior and left axes.
    """
    random = np.random.default_rng(seed)
    shape = np.rint(np.divide(size_mm, spacing)).astype(int)
    z, y, x = np.ix_(
        *(
            np.float32(step) * (np.arange(n, dtype=np.float32) - (n - 1) / 2)
            for n, step in zip(shape, spacing, strict=True)
        )
    )
    length, height, width = (np.array([21, 18, 24]) * random.uniform(0.9, 1.15, 3)).tolist()

    def draw_noise(sigma_mm: float) -> np.ndarray:
        noise = gaussian_blur(random.standard_normal(shape, np.float32), sigma_mm / np.array(spacing))
        return noise / noise.std()

    def compute_depth(centre: tuple[float | np.ndarray, ...], radii: tuple[float | np.ndarray, ...]) -> np.ndarray:
        """Return the approximate depth in millimetres inside a roughened ellipsoid. Both sides mirror each other."""
        offsets = z - centre[0], y - centre[1], np.abs(x) - centre[2]
        radius = np.sqrt(sum((offset / size) ** 2 for offset, size in zip(offsets, radii, strict=True)))
        return (1 - radius) * min(float(np.mean(size)) for size in radii) + roughness

    def paint(depth: np.ndarray, level: float | np.ndarray) -> None:
        image[...] += sigmoid(3 * depth) * (level - image)

    roughness, fine_noise, nodules = 0.45 * draw_noise(5), draw_noise(0.9), draw_noise(2)
    image = np.float32(_FAT) * (1 - 0.5 * sigmoid(4 * (draw_noise(1.2) - 1.3)) + 0.06 * nodules)
    muscle = _MUSCLE * (1 + 0.2 * fine_noise)
    paint(compute_depth((-5, 8, 47 + 0.25 * y + 0.12 * z), (60, 42, 9)), muscle)  # Obturator internus.
    paint(compute_depth((0, 88, 50), (90, 26, 48)), muscle)  # Gluteus.
    paint(compute_depth((-20, -42, 55), (30, 16, 30)), muscle)  # Adductors.
    paint(compute_depth((-18, 14, width + 5 + 0.45 * z - 0.004 * (y - 5) ** 2), (24, 34, 3)), muscle)  # Levator ani.
    for centre, radii in (((-6, -height - 24 + 0.3 * np.abs(x), 17), (20, 9, 16)), ((12, 2, 80), (34, 26, 20))):
        bone = compute_depth(centre, radii)
        paint(bone, _CORTEX)
        paint(bone - 1.5, _MARROW * (1 + 0.1 * fine_noise))
    rectum = compute_depth((0, height + 15 + 0.2 * z, 0), (150, 12, 14))
    paint(rectum, muscle)
    paint(rectum - 3.5, 0.3 * (1 + 0.35 * nodules))
    paint(compute_depth((length + 7, height - 3, 15), (11, 6, 14)), 0.55 + 0.2 * np.tanh(2 * fine_noise))  # Vesicles.
    paint(compute_depth((-length - 6, 0, 0), (14, 7, 7)), 0.2 * (1 + 0.2 * fine_noise))  # Urethral sphincter.
    bladder = compute_depth((length + 22, -20, 0), (27, 32, 36))
    paint(bladder, muscle)
    paint(bladder - 4, _URINE)

    taper = 1 + 0.16 * np.tanh(z / length) + 0.12 * np.tanh(y / height)
    gland = compute_depth((0, 0.006 * x**2 - 1, 0), (length, height, width * taper))
    centre = np.minimum(gland, compute_depth((4, -5, 0), (length, 0.8 * height, 0.72 * width)))
    paint(gland + 1.3, 0.17)  # The capsule.
    paint(gland, _PERIPHERAL_ZONE * (1 + 0.13 * fine_noise))
    paint(np.minimum(gland, centre + 0.6), 0.2)
    paint(centre - 0.8, _TRANSITION_ZONE * np.exp(0.25 * nodules + 0.15 * fine_noise))
    paint(np.minimum(gland, compute_depth((0, -height, 0), (length, 6, 11))), muscle)  # Fibromuscular stroma.

    noisy = np.abs(image * np.exp(0.003 * y) + 0.02 * random.standard_normal(shape, np.float32))
    affine = np.eye(4)
    affine[:3, :3] = AXIAL * spacing
    affine[:3, 3] = -affine[:3, :3] @ (shape - 1) / 2
    labels = np.where(centre > 0, 2, gland > 0).astype(np.uint8)
    return Image((_FULL_SCALE * noisy).astype(np.int16), affine, "pelvis phantom"), Image(labels, affine)

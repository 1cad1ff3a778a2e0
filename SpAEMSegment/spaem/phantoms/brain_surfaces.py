"""The anatomy of the head phantom, as smooth maps of the distance inwards from each surface.

Each part is a few ellipsoids, mirrored in the midline: a centre and radii in millimetres, along superior, anterior and
lateral, from the anterior commissure. They follow the textbook positions closely enough for the head network to know
them, and are no one's brain.
"""

from typing import NamedTuple

import numpy as np

_Ellipsoids = list[tuple[tuple[float, float, float], tuple[float, float, float]]]

CENTRE = (2.0, -17.0, 0.0)
_CEREBRUM: _Ellipsoids = [
    ((28, -20, 8), (46, 72, 56)), ((12, 28, 16), (33, 38, 34)), ((-15, -17, 42), (23, 41, 22)),
    ((7, -66, 17), (24, 34, 34)), ((4, -24, 20), (25, 42, 44)),
]  # fmt: skip
_CEREBELLUM: _Ellipsoids = [((-38, -60, 22), (20, 26, 28)), ((-27, -56, 0), (20, 19, 20))]
_CEREBELLAR_WHITE: _Ellipsoids = [((-36, -53, 17), (7, 13, 13)), ((-35, -39, 13), (7, 12, 7))]
_BRAINSTEM: _Ellipsoids = [((-32, -26, 0), (14, 13, 16)), ((-50, -37, 0), (18, 8, 8)), ((-11, -21, 7), (14, 11, 11))]
_NUCLEI: _Ellipsoids = [
    ((7, -19, 11), (9, 16, 10)), ((9, 12, 13), (9, 11, 5)), ((19, -3, 15), (4, 15, 4)), ((1, 2, 25), (11, 16, 5.5)),
    ((-1, -3, 19), (5, 8, 4)),
]  # fmt: skip
"""The thalamus, the caudate's head and body, the putamen and the pallidum."""
_LIMBIC: _Ellipsoids = [((-19, -15, 26), (6, 11, 9)), ((-10, -29, 27), (6, 11, 7)), ((-20, -3, 23), (7, 7, 8))]
_VENTRICLES: _Ellipsoids = [((20, -8, 7), (5, 29, 6)), ((9, 16, 5), (10, 10, 4)), ((14, -38, 21), (10, 10, 6))]
_MIDLINE_FLUID: _Ellipsoids = [((1, -13, 0), (9, 14, 2)), ((-32, -43, 0), (9, 4, 6))]
_FISSURES: _Ellipsoids = [
    ((2, -3, 41), (16, 26, 1.5)), ((6, -12, 56), (1.5, 28, 17)), ((-17, -18, 0), (16, 24, 19)),
    ((0, -40, 0), (9, 9, 14)),
]  # fmt: skip
"""Over the insula, the lateral fissure, and the cisterns around the midbrain."""
_CALLOSUM: _Ellipsoids = [((4, -5, 0), (27, 36, 200))]
_NECK: _Ellipsoids = [((-70, -30, 0), (70, 72, 62)), ((-50, 35, 0), (55, 42, 58))]
_WAVES = 10
_FOLDING = 0.3
"""Radians per millimetre of cortex."""
_SULCUS_MM = 15


class Surfaces(NamedTuple):
    """Sulci follow the zero level of `folds`, and end where `shallow` falls below zero."""

    skin: np.ndarray
    cranium: np.ndarray
    cerebrum: np.ndarray
    folds: np.ndarray
    shallow: np.ndarray
    cerebellum: np.ndarray
    stem: np.ndarray
    limbic: np.ndarray
    nuclei: np.ndarray
    ventricles: np.ndarray


def compute_surfaces(axes: list[np.ndarray], rng: np.random.Generator) -> Surfaces:
    """On a grid whose `axes` run towards superior, posterior and left from the head's centre."""
    stretch, dilatation = rng.uniform(0.93, 0.99, 3), rng.uniform(0.9, 1.25)
    scaled = [(along / factor).astype(np.float32) for along, factor in zip(axes, stretch, strict=True)]
    up, back, left = np.ix_(*scaled)
    position = (up + CENTRE[0], CENTRE[1] - back, np.abs(left))

    def inside(parts: _Ellipsoids, size: float = 1, rounding: float = 0) -> np.ndarray:
        """`rounding` fills the creases between the ellipsoids, over about that many millimetres."""
        distances = []
        for centre, radii in parts:
            unit = [(along - at) / (size * radius) for along, at, radius in zip(position, centre, radii, strict=True)]
            radius = np.sqrt(sum(part**2 for part in unit)) + 1e-6
            slope = np.sqrt(sum((part / (size * along)) ** 2 for part, along in zip(unit, radii, strict=True))) + 1e-8
            distances.append((1 - radius) * radius / slope)
        return rounding * np.logaddexp.reduce(np.divide(distances, rounding)) if rounding else np.max(distances, axis=0)

    cerebrum, cerebellum, stem = inside(_CEREBRUM, rounding=2.5), inside(_CEREBELLUM), inside(_BRAINSTEM)
    cranium = inside([*_CEREBRUM, *_CEREBELLUM, *_BRAINSTEM, _FISSURES[2]], rounding=3.5) + 0.5
    skin = np.maximum(cranium + 12, inside(_NECK, rounding=6))
    midline = position[2] - 2.2 + np.maximum(inside(_CALLOSUM) + 1, 0)
    pia = np.min([cerebrum, midline, -inside(_FISSURES), -cerebellum - 2], axis=0)
    ventricles = np.maximum(inside(_VENTRICLES, dilatation, 1.5), inside(_MIDLINE_FLUID))
    stem = np.maximum(stem, inside(_CEREBELLAR_WHITE))
    folds, shallow = _folds(up, back, left, rng), np.minimum(_SULCUS_MM - cerebrum, position[2] + 2)
    shallow = np.minimum(shallow, -inside([((2, -5, 0), (24, 42, 40))]))
    return Surfaces(skin, cranium, pia, folds, shallow, cerebellum, stem, inside(_LIMBIC), inside(_NUCLEI), ventricles)


def _folds(up: np.ndarray, back: np.ndarray, left: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The signed distance from the zero level of random waves. These depend only on direction, so sulci run inwards."""
    waves = rng.standard_normal((_WAVES, 4)).astype(np.float32)
    waves[:, :3] *= _FOLDING / np.linalg.norm(waves[:, :3], axis=1, keepdims=True)
    squared = up**2 + back**2 + left**2 + 1
    outwards = np.float32(70) / np.sqrt(squared)
    folds, slopes = np.zeros_like(squared), np.zeros((3, *squared.shape), np.float32)
    for *wave, phase in waves:
        angle = (wave[0] * up + wave[1] * back + wave[2] * left) * outwards + 10 * phase
        folds += np.cos(angle)
        slopes += np.multiply.outer(wave, np.sin(angle))
    radial = (slopes[0] * up + slopes[1] * back + slopes[2] * left) ** 2 / squared
    return folds / np.sqrt((slopes**2).sum(axis=0) - 0.95 * radial + 0.02) / outwards

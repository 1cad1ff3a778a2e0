"""Tracing masks as contours, and filling contours as masks."""

import numpy as np
import pytest
from scipy import ndimage

from spaem.files.dicom.contours import trace_contours
from spaem.files.dicom.solids import fill_contours


def compute_area(polygon):
    (y, x), (next_y, next_x) = polygon[:, 1:].T, np.roll(polygon[:, 1:], -1, axis=0).T
    return abs(np.sum(y * next_x - x * next_y) / 2)


def make_square(start, stop):
    return np.array([(start, start), (start, stop), (stop, stop), (stop, start)]) - 0.5


@pytest.mark.parametrize("seed", range(12))
def test_each_contour_holds_exactly_its_pixels_and_their_area_within_half_a_percent(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, 30, 37)), (0, *[seed % 4] * 2)) > 0
    polygons = trace_contours(mask)
    assert len(polygons) == sum(ndimage.label(section)[1] for section in mask)
    # Each is filled alone, as by a reader that adds contours: a hole must be part of its outline.
    coverage = np.zeros(mask.shape, int)
    for polygon in polygons:
        filled = fill_contours([polygon[:, 1:]], mask.shape[1:])
        coverage[int(polygon[0, 0])] += filled
        assert compute_area(polygon) == pytest.approx(filled.sum(), rel=0.005)
    assert np.array_equal(coverage, mask)


def test_disc_is_round_and_has_few_points():
    j, i = np.ogrid[:280, :280]
    (polygon,) = trace_contours((np.hypot(j - 140.3, i - 139.6) < 130)[None])
    assert len(polygon) <= 94  # It has 1,040 pixel edges. A planning system's contour of this size has 94 points.
    assert np.abs(np.hypot(polygon[:, 1] - 140.3, polygon[:, 2] - 139.6) - 130).max() < 0.3
    perimeter = np.linalg.norm(polygon - np.roll(polygon, 1, axis=0), axis=1).sum()
    assert perimeter == pytest.approx(2 * np.pi * 130, rel=0.003)  # Midpoint crossings give 5% more, and steps 27%.


@pytest.mark.parametrize(
    ("squares", "is_xor", "expected_count"),
    [
        ([(0, 10), (0, 10)], False, 100),
        ([(0, 10), (2, 8), (0, 10), (2, 8)], False, 100 - 36),
        ([(4, 6), (0, 10), (2, 8)], False, 100 - 36 + 4),
        ([(0, 6), (3, 9)], False, 72 - 9),
        ([(0, 6), (3, 9)], True, 72 - 18),
    ],
    ids=["duplicate", "duplicate_hole", "island", "partial_overlap", "xor"],
)
def test_overlapping_contours(squares, is_xor, expected_count):
    polygons = [make_square(*square)[:: (-1) ** index] for index, square in enumerate(squares)]
    assert fill_contours(polygons, (12, 12), is_xor).sum() == expected_count

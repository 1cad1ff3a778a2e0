"""The joint fit of a pair: both views cut the gland along one vertical chord, so each corrects the other's height."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.calibration import find_shared_spacing_problem
from spaem.core.resample import resample
from spaem.outline.spatial_prior import SurfacePrior, create_working_grid, to_signed_distance

_CHORD_WIDTH_MM = 10.0
_CHORD_LOG_STD = 0.07  # Between the true chords of two planes that miss the gland's centre by a few millimetres.
_MAX_Z_SCORE = 3.0
"""A larger disagreement is a wrong scale or a wrong structure. It is left for `measure_pair` to flag."""


@dataclass(frozen=True)
class _Chord:
    """The rows, in local millimetres, of the anterior and posterior `ends`, and the variance of each."""

    ends: np.ndarray
    variances: np.ndarray

    @classmethod
    def from_prior(cls, prior: SurfacePrior) -> Self:
        distance = prior.distance
        _, rows, columns = np.moveaxis(distance.to_ras(np.moveaxis(np.indices(distance.shape), 0, -1))[0], -1, 0)
        inside = (distance.array[0] / distance.spacing[1] + 0.5).clip(0, 1)
        offsets = columns - np.average(columns, weights=inside + 1e-9)
        column_weights = (1 + (offsets[0] / _CHORD_WIDTH_MM) ** 2) ** -4
        profile = inside @ column_weights / column_weights.sum()
        centre, height = np.average(rows[:, 0], weights=profile + 1e-9), profile.sum() * distance.spacing[1]
        ends = centre + height * np.array([-0.5, 0.5])
        radii = np.hypot(rows - ends[:, None, None], offsets)
        weights = (prior.boundary_mask[0] + 1e-6) / (1 + (4 * radii / (height + 1)) ** 4)
        stds = (weights * prior.boundary_std[0]).sum(axis=(1, 2)) / weights.sum(axis=(1, 2))
        # A box fixes the height better than the echoes do.
        return cls(ends, np.square(stds / (3 if prior.evidence.has_box else 1)))

    @property
    def height_mm(self) -> float:
        return max(float(np.ptp(self.ends)), 1)

    @property
    def log_variance(self) -> float:
        return float(self.variances.sum()) / self.height_mm**2


def reconcile_heights(priors: Sequence[SurfacePrior]) -> list[SurfacePrior]:
    """Return the priors of two stills, each stretched vertically to its posterior height given both.

    The less certain view moves further, and within it the less certain of the anterior and posterior boundaries.
    """
    chords = [_Chord.from_prior(prior) for prior in priors]
    log_ratio = np.log(chords[1].height_mm / chords[0].height_mm)
    variance = _CHORD_LOG_STD**2 + sum(chord.log_variance for chord in chords)
    # Reconciling the heights would hide the only evidence that one shared spacing does not fit both stills.
    images = [prior.scan.orientation.source for prior in priors]
    scale_problem, _ = find_shared_spacing_problem(images, [chord.height_mm for chord in chords])
    if scale_problem or log_ratio**2 > _MAX_Z_SCORE**2 * variance:
        return list(priors)
    return [
        _stretch_prior(prior, chord, chord.height_mm * np.expm1(sign * log_ratio * chord.log_variance / variance))
        for prior, chord, sign in zip(priors, chords, (1, -1), strict=True)
    ]


def _stretch_prior(prior: SurfacePrior, chord: _Chord, growth_mm: float) -> SurfacePrior:
    if abs(growth_mm) < prior.distance.spacing[1] / 4:
        return prior
    ends = chord.ends + growth_mm * chord.variances / chord.variances.sum() * [-1, 1]
    transform = np.eye(4)
    transform[1, 1] = np.ptp(ends) / chord.height_mm
    transform[1, 3] = ends[0] - transform[1, 1] * chord.ends[0]
    stretched = replace(prior.distance, affine=transform @ prior.distance.affine)
    corners = np.array(prior.box.corners) @ transform[:3, :3] + transform[:3, 3]
    grid = create_working_grid(prior.scan, BoundingBox.from_corners(*corners))
    boundary_std = resample(stretched.with_array(prior.boundary_std), grid, outside=float(prior.boundary_std.mean()))
    return replace(prior, distance=to_signed_distance(stretched, grid), boundary_std=boundary_std)

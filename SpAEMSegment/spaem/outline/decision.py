"""Stage 4, the decision: equation 11 at any α. Only this stage runs when α moves."""

from dataclasses import dataclass, field

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.execution import ProgressCallback
from spaem.core.filters import apply_separable_filter, build_interpolation_matrix
from spaem.core.image import Image, Region, find_bounding_region, intersect_regions
from spaem.core.morphology import label_connected_components
from spaem.em.classes import ClassFit
from spaem.em.decision import Scores, VoxelDecision
from spaem.outline.likelihood import Likelihood
from spaem.outline.spatial_prior import SpatialPrior, SurfacePrior, get_region_between


@dataclass(eq=False)
class SurfaceDecision:
    """Equation 11 on the `working_grid`, interpolated to the voxels of `scan_grid`. The organ is one solid component.

    `organ` and `parts` are those of `SurfaceLikelihood`.
    """

    scan_grid: Image
    working_grid: Image
    organ: Scores
    parts: Scores | None
    _cache: tuple[bytes, Image, np.ndarray | None] | None = field(default=None, init=False)

    def write_labels(self, out: np.ndarray, values: np.ndarray, alphas: np.ndarray, window: Region) -> None:
        """Fill the zeroed array `out`, which is `window` of the scan, with `values[class]`. `alphas` are per slice."""
        scores, part_scores = self._compute_scores(alphas)
        region, in_window = self._intersect(scores, window)
        target = out[in_window]
        if not target.size:
            return
        matrices = self._build_matrices(scores, region)
        inside = apply_separable_filter(scores.array, matrices) > 0
        if part_scores is None:
            np.multiply(inside, values[1], out=target)
            return
        best = np.zeros(inside.shape, np.float32)
        labels = np.full(inside.shape, values[1])
        for value, class_scores in zip(values[2:], part_scores[1:], strict=True):
            margin = apply_separable_filter(class_scores - part_scores[0], matrices)
            labels[margin > best] = value
            np.maximum(best, margin, out=best)
        np.multiply(inside, labels, out=target)

    def compute_posterior(self, alphas: np.ndarray) -> Image:
        """Return the probability of the organ on the scan's voxels around it, with one of `alphas` per slice."""
        scores = self._blend(alphas)[0]
        region = self._intersect(scores, np.s_[:, :, :])[0]
        log_odds = apply_separable_filter(scores.array, self._build_matrices(scores, region))
        return self.scan_grid.cropped(region).with_array(sigmoid(log_odds))

    def _compute_scores(self, alphas: np.ndarray) -> tuple[Image, np.ndarray | None]:
        """Return `_blend`, cropped to the organ. The last result is cached, since a preview asks for several slices."""
        cache = self._cache
        if cache is None or cache[0] != alphas.tobytes():
            scores, slice_alphas = self._blend(alphas)
            region = find_bounding_region(scores.array >= min(scores.array.max(), 0), 1)
            parts = self.parts.cropped(region).blend(slice_alphas[region[0]]) if self.parts else None
            cache = self._cache = alphas.tobytes(), scores.cropped(region), parts
        return cache[1:]

    def _blend(self, alphas: np.ndarray) -> tuple[Image, np.ndarray]:
        """Return the organ's log-odds without islands or holes, and α for each slice of the working grid."""
        positions = _map_indices(self.working_grid, self.scan_grid, 0, np.arange(self.working_grid.shape[0]))
        slice_alphas = np.interp(positions, np.arange(len(alphas)), alphas)
        scores = self.organ.blend(slice_alphas)
        block = scores[find_bounding_region(scores >= min(scores.max(), 0))]
        _remove_minor_components(block, 1)
        _remove_minor_components(block, -1)
        return self.working_grid.with_array(scores), slice_alphas

    def _intersect(self, scores: Image, window: Region) -> tuple[Region, Region]:
        """Return the voxels of `window` that `scores` cover, as a region of the scan and as one of the window."""
        half_voxel = self.scan_grid.spacing * 0.499
        covered = get_region_between(self.scan_grid, scores.corners[0] + half_voxel, scores.corners[-1] - half_voxel)
        in_covered, in_window = intersect_regions(covered, window, self.scan_grid.shape)
        region = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(covered, in_covered, strict=True))
        return region, in_window

    def _build_matrices(self, scores: Image, region: Region) -> list[np.ndarray]:
        return [
            build_interpolation_matrix(_map_indices(self.scan_grid, scores, axis, np.r_[part]), scores.shape[axis])
            for axis, part in enumerate(region)
        ]


type Decision = VoxelDecision | SurfaceDecision


def create_decision(spatial_prior: SpatialPrior, likelihood: Likelihood, progress: ProgressCallback) -> Decision:
    if isinstance(likelihood, ClassFit):
        return likelihood.create_decision(progress)
    assert isinstance(spatial_prior, SurfacePrior)
    return SurfaceDecision(
        spatial_prior.scan.orientation.grid, spatial_prior.distance, likelihood.organ, likelihood.parts
    )


def _map_indices(source: Image, target: Image, axis: int, indices: np.ndarray) -> np.ndarray:
    """Return `indices` along `axis` of `source` as fractional indices of `target`. Both grids are axis-aligned."""
    coordinates = source.affine[axis, axis] * indices + source.affine[axis, 3]
    return (coordinates - target.affine[axis, 3]) / target.affine[axis, axis]


def _remove_minor_components(scores: np.ndarray, sign: int) -> None:
    """Negate, in place, all but the largest component of the voxels whose `scores` have this `sign`."""
    # The background continues around the grid, so the padding joins any parts that the organ separates.
    padding = [(int(size > 1),) * 2 for size in scores.shape]
    components, sizes = label_connected_components(np.pad(sign * scores > 0, padding, constant_values=sign < 0))
    if len(sizes) > 2:
        components = components[
            tuple(slice(low, low + size) for (low, _), size in zip(padding, scores.shape, strict=True))
        ]
        scores[(components > 0) & (components != (sizes.argmax() if sign > 0 else 1))] *= -1

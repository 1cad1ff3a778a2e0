"""The unary terms of the energy: the cost of each class at each voxel, from the channels and the spatial prior."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from spaem.core.execution import parallel_map
from spaem.core.grid_resampler import GridResampler
from spaem.core.image import Image, Region
from spaem.core.sampling import split_into_slabs
from spaem.tissue.markov import OUTSIDE, CancellationCheck, Energy, Neighbourhood, find_two_lowest
from spaem.tissue.masked_region import Channel, MaskedRegion
from spaem.tissue.mean_fields import IntensityModel
from spaem.tissue.settings import TissueSettings

MIN_PROBABILITY = 1e-6
"""Added to ξ, so that strong evidence in the image can select a class that the prior excludes."""
_BETA_RANGE = (0.02, 0.22)
_CUBIC_NEIGHBOUR_WEIGHT = 6 + 12 / 2**0.5
_SMOOTHING_PER_BETA, _MAX_SMOOTHING = 2.0, 0.5
"""The fraction of a voxel's intensity that is taken from its face neighbours."""
_MAX_PRIOR_WEIGHT = 1e4

type MeanEvaluator = Callable[[int, slice, np.ndarray | None], np.ndarray]
"""Maps a channel's position, a slab and an optional output array to the (classes, *slab shape) means."""


def compute_prior_costs(probabilities: np.ndarray, grid: Image, region: MaskedRegion) -> np.ndarray:
    """Return (classes, *region.shape) values of −log ξ, from ξ on a coarser `grid` with the same axes."""
    return GridResampler(grid, region.grid)(
        probabilities + np.float32(MIN_PROBABILITY), after=lambda slab: np.negative(np.log(slab, out=slab), out=slab)
    )


class UnaryPotentials:
    """With the paper's preset, the only term compares a voxel's own intensity with the fitted means.

    `prior_costs` is −log ξ, and `offsets` has, for each channel, what the anatomy adds to each class's mean. Both are
    (classes, *region.shape). `variance_ratios` is (channels, classes): each class's variance over the shared one.
    """

    def __init__(
        self,
        region: MaskedRegion,
        channels: Sequence[Channel],
        settings: TissueSettings,
        check_cancelled: CancellationCheck,
        prior_costs: np.ndarray | None = None,
        offsets: Sequence[np.ndarray] = (),
        variance_ratios: np.ndarray | None = None,
    ) -> None:
        self.region, self.channels, self._is_paper_preset = region, channels, settings.preset == "paper"
        self.prior_costs, self.offsets = prior_costs, offsets
        ratios = np.ones((len(channels), settings.classes)) if variance_ratios is None else variance_ratios
        self._variance_ratios = ratios.astype(np.float32)[..., None, None, None]
        self._neighbourhood = Neighbourhood(region.shape, region.grid.spacing)
        smoothed_channels = () if self._is_paper_preset else channels
        self._laplacians = [self._compute_laplacian(channel, check_cancelled) for channel in smoothed_channels]
        self._mask, self._positions = region.mask, [np.arange(size) for size in region.shape]
        self._fixed_mask: np.ndarray | None = None
        self._cached_means: list[np.ndarray] = []

    def crop(self, window: Region, model: IntensityModel) -> "UnaryPotentials":
        """Return the potentials of `window`, for `model` only. The window's border keeps its unary labels."""

        def crop_array(array: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(array[..., window[0], window[1], window[2]])

        cropped = copy(self)
        cropped._mask = mask = crop_array(self._mask)
        cropped._positions = [positions[axis] for positions, axis in zip(self._positions, window, strict=True)]
        cropped.channels = [
            replace(
                channel,
                values=crop_array(channel.values),
                valid=mask if channel.valid is self._mask else crop_array(channel.valid),
            )
            for channel in self.channels
        ]
        cropped.prior_costs = None if self.prior_costs is None else crop_array(self.prior_costs)
        cropped.offsets, cropped._laplacians = (
            list(map(crop_array, self.offsets)),
            list(map(crop_array, self._laplacians)),
        )
        origin = [positions[0] for positions in cropped._positions]
        cropped._neighbourhood = Neighbourhood(mask.shape, self.region.grid.spacing, origin)
        interior = tuple(slice(1, -1) if size > 1 else slice(None) for size in self.region.shape)
        cropped._fixed_mask = np.ones(mask.shape, bool)
        cropped._fixed_mask[interior] = ~mask[interior]
        evaluate_means = cropped.make_mean_evaluator(model)
        cropped._cached_means = [evaluate_means(index, slice(None), None) for index in range(len(self.channels))]
        cropped.offsets = ()
        return cropped

    def compute_default_beta(self, model: IntensityModel) -> float:
        """Return β, which rises with the noise, with fewer neighbours, and if intensities are not smoothed."""
        beta = np.clip(0.7 / max(model.compute_separation(), 1e-6) - 0.04, *_BETA_RANGE)
        neighbour_factor = (_CUBIC_NEIGHBOUR_WEIGHT / self._neighbourhood.weights.sum()) ** 0.5
        # With large voxels or more classes, a layer is fewer voxels thick and the same β would erase it.
        spacing = self.region.grid.spacing[np.array(self.region.shape) > 1]
        thickness_factor = min(3 / model.levels.shape[1], 1) / max(spacing.prod() ** (1 / len(spacing)), 1)
        return round(float(beta * neighbour_factor * thickness_factor) * (2 if self._is_paper_preset else 1), 2)

    def make_mean_evaluator(self, model: IntensityModel) -> MeanEvaluator:
        if self._cached_means:
            return lambda index, slab, out: np.positive(self._cached_means[index][:, slab], out=out)
        slice_basis, row_basis, column_basis = model.spline.build_design(self._positions).bases
        control_rows = (np.einsum("za,mkabc->mkzbc", slice_basis, model.fields) @ column_basis.T).astype(np.float32)
        row_basis = row_basis.astype(np.float32)

        def evaluate_means(index: int, slab: slice, out: np.ndarray | None) -> np.ndarray:
            means = np.matmul(row_basis, control_rows[index][:, slab], out=out)
            if self.offsets:
                means += self.offsets[index][:, slab]
            return means

        return evaluate_means

    def build_energy(
        self,
        model: IntensityModel,
        alpha: float,
        beta: float,
        check_cancelled: CancellationCheck,
        recycled: Energy | None = None,
    ) -> Energy:
        """The arrays of a `recycled` energy are overwritten, which is faster than allocating new pages."""
        shape, class_count = self._mask.shape, model.levels.shape[1]
        costs = recycled.costs.reshape(class_count, *shape) if recycled else np.empty((class_count, *shape), np.float32)
        margins = recycled.margins.reshape(shape) if recycled else np.empty(shape, np.float32)
        unary_labels = np.empty(shape, np.uint8)
        prior_weight = min(alpha / max(1 - alpha, 1e-9), _MAX_PRIOR_WEIGHT)
        smoothing = 0 if self._is_paper_preset else min(_SMOOTHING_PER_BETA * beta, _MAX_SMOOTHING)
        evaluate_means = self.make_mean_evaluator(model)

        def fill_slab(slab: slice) -> None:
            check_cancelled()
            total = costs[:, slab]
            for index, (channel, variance) in enumerate(zip(self.channels, model.variances.tolist(), strict=True)):
                terms, values = evaluate_means(index, slab, None if index else total), channel.values[slab]
                terms -= values + smoothing * self._laplacians[index][slab] if smoothing else values
                terms *= terms
                terms *= 0.5 / variance / self._variance_ratios[index]
                if (self._variance_ratios[index] != 1).any():
                    terms += np.log(self._variance_ratios[index]) / 2
                if channel.valid is not self._mask:
                    terms *= channel.valid[slab]
                if index:
                    total += terms
            if self.prior_costs is not None:
                total += prior_weight * self.prior_costs[:, slab]
            best_labels, _, margin = find_two_lowest(total)
            is_outside = ~self._mask[slab]
            np.bitwise_or(best_labels, is_outside * np.uint8(OUTSIDE), out=unary_labels[slab])
            is_fixed = is_outside if self._fixed_mask is None else self._fixed_mask[slab]
            np.add(margin, is_fixed * np.float32(1e30), out=margins[slab])

        # A window of a few slices takes less time than starting threads.
        parallel_map(fill_slab, split_into_slabs(shape) if self._fixed_mask is None else [slice(None)])
        return Energy(self._neighbourhood, beta, costs.reshape(class_count, -1), unary_labels.ravel(), margins.ravel())

    def _compute_laplacian(self, channel: Channel, check_cancelled: CancellationCheck) -> np.ndarray:
        """Return the mean difference to the six face neighbours, weighted by distance and without invalid ones."""
        values, valid = channel.values.ravel(), channel.valid.ravel().view(np.uint8)
        result = np.zeros(values.shape, np.float32)

        def fill_chunk(chunk: slice) -> None:
            check_cancelled()
            for offset, weight in self._neighbourhood.axes:
                before, after = (slice(chunk.start + step, chunk.stop + step) for step in (-offset, offset))
                difference = values[before] + values[after]
                difference -= (valid[before] + valid[after]) * values[chunk]
                difference *= weight**2 / 6
                result[chunk] += difference

        parallel_map(fill_chunk, self._neighbourhood.chunks)
        return result.reshape(channel.values.shape)

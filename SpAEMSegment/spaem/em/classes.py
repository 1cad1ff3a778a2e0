"""The published steps from a scan to each class's log-likelihood: attenuation correction, features and EM."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from spaem.core.blas import single_threaded_blas
from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress, make_monotonic, parallel_map, scale_progress
from spaem.core.image import Image, Region, find_bounding_region
from spaem.em.atlas import Atlas
from spaem.em.batches import Batch, get_active_mask, get_sample_slice, get_undecided_mask
from spaem.em.decision import Scores, VoxelDecision
from spaem.em.likelihood import LOG_ZERO, Mixture, compute_log_probability, softmax_in_place
from spaem.em.mixture import fit_batches, get_value_bounds, is_uniform
from spaem.preprocessing.amplitude import AmplitudeImage
from spaem.preprocessing.fan import find_slice_axis
from spaem.preprocessing.features import compute_features, insert_rayleigh_feature

_MEAN_FIELD_STEPS = 5
_LOW_MEMORY_VOXEL_COUNT = 20_000_000  # Above this, one feature is recomputed from two others instead of stored.


class ClassSettings(Protocol):
    """The members of `OutlineSettings` that EM reads."""

    @property
    def preset(self) -> str: ...
    @property
    def modality(self) -> str | None: ...
    @property
    def selected_features(self) -> tuple[str, ...]: ...
    @property
    def window(self) -> float: ...
    @property
    def attenuation(self) -> float: ...
    @property
    def likelihood(self) -> str: ...
    @property
    def markov(self) -> float: ...


@dataclass(frozen=True, eq=False)
class _VoxelSource:
    """The amplitudes, transposed by `order` so that their frames lie along the first axis."""

    amplitudes: AmplitudeImage
    order: list[int]
    atlas: Atlas
    settings: ClassSettings

    def compute_slab_features(self, slab: Region, mask: np.ndarray) -> np.ndarray:
        frames = self.amplitudes.crop(slab).compute_amplitudes()
        return compute_features(frames, mask, self.settings.selected_features, self.settings.window)

    def resample_prior(self, slab: Region) -> np.ndarray:
        return self.atlas.resample_to(self.amplitudes.image.cropped(slab))

    def transpose_array(self, array: np.ndarray) -> np.ndarray:
        """Return a view of an array on the scan's grid with the axis order of `amplitudes`."""
        return np.moveaxis(array, np.subtract(self.order, 3).tolist(), (-3, -2, -1))


@dataclass(frozen=True, eq=False)
class ClassFit:
    """The fitted classes on `grid`. `has_uniform_prior` is True if ξ is the same everywhere."""

    mixture: Mixture
    grid: Image
    has_uniform_prior: bool
    _voxels: _VoxelSource
    _log_ratios: list[np.ndarray] | None
    """For two classes: each slab's log-likelihood ratios at the voxels that EM visited."""

    @cached_property
    def prior(self) -> np.ndarray:
        """ξ: (1 + classes, z, y, x)."""
        return self._voxels.atlas.resample_to(self.grid)

    @cached_property
    def likelihood(self) -> np.ndarray:
        """The (1 + classes, z, y, x) log-likelihood."""
        return self._compute_log_likelihood(ignore_progress)

    @single_threaded_blas()
    def _compute_log_likelihood(self, progress: ProgressCallback) -> np.ndarray:
        voxels, settings = self._voxels, self._voxels.settings
        result = np.full((len(self.mixture.counts), *self.grid.shape), LOG_ZERO)
        result[0] = 0

        def score_slab(slab: Region) -> None:
            progress(0.9, "Scoring the voxels")
            inside = voxels.amplitudes.fan[slab]
            values = (
                self.mixture.compute_log_likelihood(voxels.compute_slab_features(slab, inside))
                + self._log_mixing_weights[:, None]
            )
            for out, row in zip(voxels.transpose_array(result), values, strict=True):
                out[slab][inside] = row

        parallel_map(score_slab, voxels.amplitudes.split_into_slabs())
        if settings.markov:
            log_prior = np.float32(0) if self._is_plain else compute_log_probability(self.prior)
            result += _compute_markov_field(log_prior + result, settings.markov, self.grid.spacing, progress)
        return result

    def create_decision(self, progress: ProgressCallback) -> VoxelDecision:
        """Return equation 11. Plain EM's image term includes its mixing weights, and decides at every α."""
        if self._log_ratios is not None:
            scores, score_deferred = self._compute_binary_scores(self._log_ratios)
        else:
            terms = (compute_log_probability(self.prior), self._compute_log_likelihood(progress))
            scores, score_deferred = Scores(*(term[1] - term[0] if len(term) == 2 else term for term in terms)), None
        if self._is_plain:
            return VoxelDecision(Scores(scores.image, scores.image))
        allowed = scores.prior > LOG_ZERO if scores.prior.ndim == 3 else scores.prior[1:].max(axis=0) > LOG_ZERO
        return VoxelDecision(scores, find_bounding_region(allowed), score_deferred)

    @property
    def _is_plain(self) -> bool:
        return self._voxels.settings.preset == "em"

    @property
    def _log_mixing_weights(self) -> np.ndarray:
        return np.log(self.mixture.counts / self.mixture.counts.sum()).astype(np.float32) * self._is_plain

    def _compute_binary_scores(self, log_ratios: list[np.ndarray]) -> tuple[Scores, "_DeferredScorer"]:
        voxels = self._voxels
        scores = Scores(*np.empty((2, *self.grid.shape), np.float32))

        def score_slab(item: tuple[Region, np.ndarray]) -> None:
            slab, values = item
            prior, inside, out = (
                voxels.resample_prior(slab),
                voxels.amplitudes.fan[slab],
                voxels.transpose_array(scores.image)[slab],
            )
            logs = compute_log_probability(prior)
            np.subtract(logs[1], logs[0], out=voxels.transpose_array(scores.prior)[slab])
            np.multiply(~inside, LOG_ZERO, out=out)
            out[inside if len(values) == np.count_nonzero(inside) else inside & get_undecided_mask(prior)] = values

        if self._is_plain:
            log_ratios = [values + np.diff(self._log_mixing_weights) for values in log_ratios]
        parallel_map(score_slab, zip(voxels.amplitudes.split_into_slabs(), log_ratios, strict=True))
        return scores, _DeferredScorer(voxels, self.mixture, scores.image)


@dataclass(eq=False)
class _DeferredScorer:
    """Scores the voxels whose ξ is 0 or 1 when first called, since their image term counts only at α = 0."""

    voxels: _VoxelSource
    mixture: Mixture
    log_ratios: np.ndarray
    is_done: bool = False

    @single_threaded_blas()
    def __call__(self) -> None:
        if not self.is_done:
            parallel_map(self._score_slab, self.voxels.amplitudes.split_into_slabs())
            self.is_done = True

    def _score_slab(self, slab: Region) -> None:
        is_fixed = self.voxels.amplitudes.fan[slab] & ~get_undecided_mask(self.voxels.resample_prior(slab))
        self.voxels.transpose_array(self.log_ratios)[slab][is_fixed] = self.mixture.compute_log_odds(
            self.voxels.compute_slab_features(slab, is_fixed)
        )


def fit_classes(
    amplitudes: AmplitudeImage, atlas: Atlas, settings: ClassSettings, progress: ProgressCallback
) -> ClassFit:
    """Run EM on the voxels in the fan. The image term assigns all other voxels to the background."""
    if settings.modality == "ultrasound" and settings.attenuation:
        progress(0, "Correcting attenuation")
        amplitudes = replace(amplitudes, gain=amplitudes.compute_attenuation_gain(settings.attenuation))
    amplitudes, plain = amplitudes, settings.preset == "em"
    slice_axis = 0 if settings.selected_features == ("intensity",) else find_slice_axis(amplitudes.image)
    order = [slice_axis, *(axis for axis in range(3) if axis != slice_axis)]
    voxels = _VoxelSource(amplitudes.transpose(order), order, atlas, settings)
    slabs = _create_batches(voxels, make_monotonic(scale_progress(progress, 0.1, 0.65)))
    batches = [batch for batch in slabs if batch]
    if not batches or not get_value_bounds(batches)[1][1:].any():
        raise InputError(f"{atlas.name}: as placed, it does not overlap the picture in {amplitudes.image.name}")
    if not get_value_bounds(batches)[1][0].any():
        raise InputError(f"{atlas.name}: leaves no background in {amplitudes.image.name}")
    mixture = fit_batches(batches, plain, settings.likelihood, scale_progress(progress, 0.65, 0.9))
    fit = ClassFit(mixture, amplitudes.image, is_uniform(batches), voxels, None)
    if len(mixture.counts) > 2 or settings.markov:
        return fit
    progress(0.9, "Scoring the voxels")

    def score_batch(batch: Batch | None) -> np.ndarray:
        if batch is None:
            return np.empty(0, np.float32)
        log_ratios = np.atleast_2d(batch.log_prior)[0]  # EM no longer needs this array, and memory is at its peak.
        for part, features in batch.iterate_chunks():
            log_ratios[part] = mixture.compute_log_odds(features)
        return log_ratios

    return replace(fit, _log_ratios=parallel_map(score_batch, slabs))


def _create_batches(voxels: _VoxelSource, progress: ProgressCallback) -> list[Batch | None]:
    """Return one batch for each slab, or None for a slab with no voxel in the fan."""
    fan, settings, slabs = voxels.amplitudes.fan, voxels.settings, voxels.amplitudes.split_into_slabs()
    names, plain = settings.selected_features, settings.preset == "em"
    starts = np.cumsum([0, *(np.count_nonzero(fan[slab]) for slab in slabs)]).tolist()

    def get_fan_prior(slab: Region) -> np.ndarray:
        return np.array([probability[fan[slab]] for probability in voxels.resample_prior(slab)])

    buffers = []
    if starts[-1] > _LOW_MEMORY_VOXEL_COUNT and {"mean", "deviation", "rayleigh"} <= set(names):
        # One large block returns to the operating system when it is freed, unlike many small ones.
        counts = parallel_map(
            lambda slab: np.count_nonzero(get_active_mask(get_fan_prior(slab), plain, settings.likelihood)), slabs
        )
        buffers = np.split(np.empty((len(names) - 1, sum(counts)), np.float32), np.cumsum(counts)[:-1], axis=1)

    def create_batch(index: int) -> Batch | None:
        progress(index / len(slabs), "Measuring texture")
        slab, sample = slabs[index], get_sample_slice(starts[-1], starts[index])
        if starts[index] == starts[index + 1]:
            return None
        batch = Batch.from_features(
            voxels.compute_slab_features(slab, fan[slab]), get_fan_prior(slab), sample, plain, settings.likelihood
        )
        if not buffers:
            return batch
        np.stack(
            [row for row, name in zip(batch.features, names, strict=True) if name != "rayleigh"], out=buffers[index]
        )
        return replace(batch, features=buffers[index], restore_features=partial(insert_rayleigh_feature, names))

    return parallel_map(create_batch, range(len(slabs)))


def _compute_markov_field(
    scores: np.ndarray, weight: float, spacing: np.ndarray, progress: ProgressCallback
) -> np.ndarray:
    """Return the mean field of a Potts model: `weight` times each class's probability at the face neighbours."""
    field = np.zeros_like(scores)
    for _ in range(_MEAN_FIELD_STEPS):
        progress(0.95, "Smoothing")
        posterior = scores + field
        softmax_in_place(posterior)
        field[...] = 0
        for axis, axis_weight in enumerate(spacing.min() / spacing, start=1):
            total, neighbours = (
                np.moveaxis(field, axis, 0),
                np.moveaxis(posterior, axis, 0) * np.float32(weight * axis_weight),
            )
            total[1:] += neighbours[:-1]
            total[:-1] += neighbours[1:]
    return field

"""The head's anatomy as the spatial prior: ξ, the initial means, and each structure's offset from its tissue's mean."""

from collections.abc import Sequence

import numpy as np

from spaem.core.grid_resampler import GridResampler
from spaem.core.resample import resample
from spaem.core.sampling import compute_quantiles
from spaem.networks.head import Anatomy
from spaem.networks.head.structures import STRUCTURE_TISSUES, STRUCTURES, TISSUE_SLICES, WHITE
from spaem.tissue.estimation import gather_face_neighbours
from spaem.tissue.markov import CancellationCheck, find_two_lowest
from spaem.tissue.masked_region import Channel, MaskedRegion, Samples
from spaem.tissue.mean_fields import IntensityModel, MeanFieldFitter
from spaem.tissue.nuclei import NucleusLabels
from spaem.tissue.potentials import UnaryPotentials, compute_prior_costs
from spaem.tissue.settings import TissueSettings
from spaem.tissue.spline import Spline

_SAMPLE_COUNT = 60_000
_ITERATION_COUNT = 4
_MIN_WEIGHT = 1e-4
_OFFSET_SHRINKAGE = 3.0
"""A structure's offset is shrunk as if this many more samples had an offset of zero."""
_STRUCTURE_CLASSES = np.maximum(np.array(STRUCTURE_TISSUES) - 1, 0).astype(np.uint8)
_CLASS_INDICES = np.arange(len(TISSUE_SLICES))[:, None, None, None]
_DEFAULT_STRUCTURES = [0, *(indices.start for indices in TISSUE_SLICES)]
"""The structures whose mean is that of their tissue."""
_EXTRACRANIAL_PROBABILITIES = np.array([0.9, 0.09, 0.01], np.float32)
"""ξ where a user's mask extends beyond the cranium."""
_NUCLEUS_COST = np.float32(1000)
"""The prior cost of a tissue that `NucleusLabels` excludes, which intensity outweighs only as α approaches zero."""

_DISAGREEMENT_COST = np.float32(0.3)
"""In squared standard deviations. Where two means are this close, as CSF and grey matter in PD, the anatomy decides."""
_MIN_PRIOR_WEIGHT, _MAX_PRIOR_WEIGHT = 0.15, 9.0
"""α/(1−α). The minimum is for a clean 1 mm scan, whose voxels are finer than the anatomy's."""
_CLEAN_SEPARATION, _CLEAN_SMOOTH_SEPARATION = 4.2, 4.8
"""In such a scan, the distance between the closest classes: in standard deviations of noise, and of its smooth part."""
_NOISE_EXPONENT, _VOXEL_SIZE_EXPONENT, _SMOOTH_NOISE_EXPONENT = 2, 4, 8
"""The likelihood already models white noise, but not blur, lesions or vessels, so those raise the weight faster."""
_STD_PER_MEDIAN_DIFFERENCE = 1.4826 / (1 + 1 / 6) ** 0.5
_TYPICAL_CSF_VARIANCE_RATIO = 2.5
"""CSF is mixed with vessels, dura and bone, so its variance is this multiple of the tissues' even in a plain T1. Any
excess, as in a T2 or with gadolinium, becomes a separate variance for its class."""


class AnatomicalPrior:
    """Fits the initial `model` to the anatomy's labels, so that it needs neither k-means nor a stated contrast.

    `initial_levels` are the (channels, 3) class means under those labels alone. `agreement` is the fraction of voxels
    whose intensity is closest to the mean of the tissue that the anatomy predicts.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        region: MaskedRegion,
        channels: Sequence[Channel],
        settings: TissueSettings,
        check_cancelled: CancellationCheck,
    ) -> None:
        self.anatomy, self._region, self._channels = anatomy, region, channels
        self._samples = samples = Samples(region, channels, _SAMPLE_COUNT, smooth=False)
        structures, purity = self._sample_anatomy(samples)
        self._expected_classes = expected = _STRUCTURE_CLASSES[structures]
        spline = Spline(region.shape, region.grid.spacing, settings.control_spacing)
        fitter, design = MeanFieldFitter(spline, samples, len(TISSUE_SLICES)), spline.build_design(samples.positions)
        self._offsets = np.zeros((len(channels), len(STRUCTURES)), np.float32)
        self._variance_ratios = np.ones((len(channels), len(TISSUE_SLICES)))
        # The first gain is fitted to the default structures, so that it cannot absorb a nucleus's offset.
        labels, weights = expected, np.maximum(purity * np.isin(structures, _DEFAULT_STRUCTURES), _MIN_WEIGHT)
        models: list[IntensityModel] = []
        for iteration in range(_ITERATION_COUNT):
            # The classes' own fields are fitted last, for the same reason.
            is_adaptive = settings.model == "adaptive" and iteration == _ITERATION_COUNT - 1
            offsets, previous = self._offsets[:, structures] * (labels == expected), models[-1] if models else None
            models.append(fitter.fit(labels, weights, previous, check_cancelled, offsets, is_adaptive=is_adaptive)[0])
            costs = _DISAGREEMENT_COST * (expected != _CLASS_INDICES)
            for index, means in enumerate(design.evaluate(models[-1].fields)):
                values, valid = samples.values[index], samples.valid[index]
                residuals = (values - expected.choose(means))[valid]
                self._offsets[index], ratio = _estimate_structure_statistics(
                    structures[valid], residuals, purity[valid]
                )
                if not iteration:
                    self._variance_ratios[index, 0] = ratio
                means += self._offsets[index, structures] * (expected == _CLASS_INDICES)
                costs += np.square(means - values) * (valid / np.float32(models[-1].variances[index]))
            # Where the image disagrees, the anatomy may be wrong, and its errors must not be counted as noise.
            labels = find_two_lowest(costs)[0]
            weights = np.maximum(purity * (labels == expected), _MIN_WEIGHT)
        self.model, self.initial_levels = models[-1], models[0].levels
        self._white_noise = _estimate_white_noise(channels[0], samples, (labels == expected) & (expected == WHITE - 1))
        self.agreement = float(np.mean((labels == expected)[samples.mask]))

    def build_potentials(
        self, nuclei: NucleusLabels | None, settings: TissueSettings, check_cancelled: CancellationCheck
    ) -> UnaryPotentials:
        anatomy, tissues = self.anatomy, self.anatomy.tissue_probabilities
        extracranial = np.multiply.outer(_EXTRACRANIAL_PROBABILITIES, anatomy.probabilities[0])
        costs, offset_maps = compute_prior_costs(tissues + extracranial, anatomy.grid, self._region), []
        if nuclei:
            costs[:, *nuclei.window] += _NUCLEUS_COST * nuclei.excluded_tissues
        resampler = GridResampler(anatomy.grid, self._region.grid)
        for offsets in self._offsets:
            check_cancelled()
            sums = np.array(
                [np.tensordot(offsets[indices], anatomy.probabilities[indices], 1) for indices in TISSUE_SLICES]
            )
            offset_maps.append(resampler(sums / (tissues + np.float32(1e-3))))
        return UnaryPotentials(
            self._region, self._channels, settings, check_cancelled, costs, offset_maps, self._variance_ratios
        )

    def compute_default_alpha(self) -> float:
        """Return α such that the prior's weight, α/(1−α), rises with the noise and the voxel size."""
        # Only the reference channel counts, so that adding another does not change the balance.
        noise = float(self.model.noise[0])
        separation = max(np.diff(np.sort(self.model.levels[0])).min() / noise, 1e-6)
        smooth_fraction = max(1 - (self._white_noise / noise) ** 2, 0) ** 0.5
        degradations = (
            _CLEAN_SEPARATION / separation,
            self._region.grid.voxel_mm3 ** (1 / 3),
            _CLEAN_SMOOTH_SEPARATION * smooth_fraction / separation,
        )
        factor = np.prod(np.maximum(degradations, 1) ** [_NOISE_EXPONENT, _VOXEL_SIZE_EXPONENT, _SMOOTH_NOISE_EXPONENT])
        weight = min(_MIN_PRIOR_WEIGHT * factor, _MAX_PRIOR_WEIGHT)
        return round(float(weight / (1 + weight)), 2)

    def compute_agreement(self, labels: np.ndarray) -> float:
        """Return the fraction of the masked region's class indices `labels` that the anatomy predicts."""
        return float(np.mean((labels[self._samples.slices] == self._expected_classes)[self._samples.mask]))

    def weight_samples(self, labels: np.ndarray, samples: Samples) -> np.ndarray:
        """Weight each sample by its structure's probability, if `labels` and the anatomy agree on its tissue."""
        structures, purity = self._sample_anatomy(samples)
        return np.maximum(purity * (_STRUCTURE_CLASSES[structures] == labels[samples.slices]), _MIN_WEIGHT)

    def _sample_anatomy(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Return the most probable structure at each sample, and its probability."""
        grid = self._region.grid.cropped(samples.slices)
        structures, probabilities = (
            resample(self.anatomy.grid.with_array(array), grid, nearest=True) for array in self.anatomy.most_probable
        )
        return structures, np.maximum((structures > 0) * probabilities, _MIN_WEIGHT)


def _estimate_structure_statistics(
    structures: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return each structure's offset and the variance ratio of CSF, from the residuals about the tissues' means."""
    totals = np.bincount(structures, weights, len(STRUCTURES))
    offsets = np.bincount(structures, weights * residuals, len(STRUCTURES)) / (totals + _OFFSET_SHRINKAGE)
    offsets[_DEFAULT_STRUCTURES] = 0
    squares = np.bincount(structures, weights * np.square(residuals - offsets[structures]), len(STRUCTURES))
    csf_variance, tissue_variance = (
        squares[mask].sum() / (totals[mask].sum() + 1) for mask in (_STRUCTURE_CLASSES == 0, _STRUCTURE_CLASSES > 0)
    )
    return offsets, max(csf_variance / (tissue_variance + 1e-9) / _TYPICAL_CSF_VARIANCE_RATIO, 1)


def _estimate_white_noise(channel: Channel, samples: Samples, mask: np.ndarray) -> float:
    """Return the standard deviation of uncorrelated noise, from the samples in `mask` and their face neighbours."""
    neighbour_means = gather_face_neighbours(channel.values, samples).mean(axis=0)
    differences = (neighbour_means - samples.values[0])[mask & samples.valid[0]]
    return compute_quantiles(np.abs(differences), (0.5,))[0] * _STD_PER_MEDIAN_DIFFERENCE if differences.size else 0.0

"""The adaptive Bayesian iteration: k-means, then labels and mean fields alternately."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.tissue.kmeans import count_distinct, initialize_labels
from spaem.tissue.markov import CancellationCheck, find_two_lowest
from spaem.tissue.masked_region import Channel, MaskedRegion, Samples
from spaem.tissue.mean_fields import IntensityModel, MeanFieldFitter
from spaem.tissue.potentials import UnaryPotentials
from spaem.tissue.settings import TissueSettings
from spaem.tissue.spline import Spline

_COARSE_SAMPLE_COUNT, _FINE_SAMPLE_COUNT = 24_000, 200_000
_COARSE_TOLERANCE, _FINE_TOLERANCE = 0.003, 0.005
"""The fraction of labels that may change in the last iteration."""
_ANATOMY_TOLERANCE = 0.015
"""The anatomy keeps the means from drifting, so a larger change can be the last."""
_BOUNDARY_WEIGHT = np.float32(0.5)
"""A boundary voxel mixes two tissues, so at full weight it biases their means towards each other. At zero weight, a
thin or heterogeneous class shrinks to its most extreme part, further in each iteration."""

type WeightFunction = Callable[[np.ndarray, Samples], np.ndarray]
"""Maps the masked region's labels to each sample's weight in the fit of the means."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """`labels` are the class indices of the masked region's voxels at `slices`, and undefined outside the mask."""

    model: IntensityModel
    labels: np.ndarray
    slices: tuple[slice, ...]
    iteration_count: int
    converged: bool


def initialize_estimate(
    region: MaskedRegion, channels: Sequence[Channel], settings: TissueSettings, check_cancelled: CancellationCheck
) -> Estimate:
    """Run k-means, then fit gain fields on successively finer control grids, each until the labels converge.

    The samples are too far apart to be neighbours, so ICM reduces to selecting the nearest mean.
    """
    samples, reference = Samples(region, channels, _COARSE_SAMPLE_COUNT, smooth=True), channels[0]
    if count_distinct(reference.values[samples.slices][samples.valid[0]]) < settings.classes:
        count = count_distinct(reference.values[reference.valid])
        if count < settings.classes:
            raise InputError(
                f"{reference.name}: {count} distinct values in the mask are too few for {settings.classes} classes"
            )
        samples = Samples(region, channels, region.voxel_count, smooth=False)
    labels = initialize_labels(np.array(samples.values), np.array(samples.valid), settings.classes)
    weights, model, iteration_count = weight_uniformly(labels, samples), None, 0
    splines = [Spline(region.shape, region.grid.spacing, factor * settings.control_spacing) for factor in (4, 2, 1)]
    for spline in {spline.control_shape: spline for spline in splines}.values():
        fitter = MeanFieldFitter(spline, samples, settings.classes)
        for _ in range(settings.iterations):
            model, costs = fitter.fit(labels, weights, model, check_cancelled, is_adaptive=False)
            previous_labels, labels = labels, find_two_lowest(costs)[0]
            iteration_count += 1
            if converged := _compute_changed_fraction(previous_labels, labels, samples.mask) <= _COARSE_TOLERANCE:
                break
    assert model is not None
    return Estimate(model, labels, samples.slices, iteration_count, converged)


def refine_estimate(
    potentials: UnaryPotentials,
    model: IntensityModel,
    alpha: float,
    settings: TissueSettings,
    progress: ProgressCallback,
    compute_weights: WeightFunction,
) -> Estimate:
    """Alternate ICM over every voxel with a fit of the mean fields, until the labels converge.

    `alpha` and β are always the defaults here, so that the means do not depend on the values that are used later.
    """
    samples = Samples(potentials.region, potentials.channels, _FINE_SAMPLE_COUNT, smooth=False)
    fitter, is_adaptive = MeanFieldFitter(model.spline, samples, settings.classes), settings.model == "adaptive"
    tolerance = _ANATOMY_TOLERANCE if potentials.offsets else _FINE_TOLERANCE
    previous, energy, iteration_count = None, None, 0

    def check_cancelled() -> None:
        progress(1 - 0.6**iteration_count, "Classifying tissue")

    while True:
        energy = potentials.build_energy(model, alpha, potentials.compute_default_beta(model), check_cancelled, energy)
        labels = energy.minimise(check_cancelled).reshape(potentials.region.shape)
        sampled = labels[samples.slices].copy()
        converged = previous is not None and _compute_changed_fraction(previous, sampled, samples.mask) <= tolerance
        if converged or iteration_count == settings.iterations:
            return Estimate(model, labels, (slice(None),) * 3, iteration_count, converged)
        offsets = [sampled.choose(maps[:, *samples.slices], mode="clip") for maps in potentials.offsets]
        weights = compute_weights(labels, samples)
        model, _ = fitter.fit(
            sampled, weights, model, check_cancelled, np.array(offsets) if offsets else None, is_adaptive=is_adaptive
        )
        previous, iteration_count = sampled, iteration_count + 1


def weight_uniformly(labels: np.ndarray, samples: Samples) -> np.ndarray:
    return samples.mask.astype(np.float32)


def weight_by_interior(labels: np.ndarray, samples: Samples) -> np.ndarray:
    return np.maximum(find_interior_samples(labels, samples), _BOUNDARY_WEIGHT)


def find_interior_samples(labels: np.ndarray, samples: Samples) -> np.ndarray:
    """Return a mask of the samples whose face neighbours all have their label."""
    return (gather_face_neighbours(labels, samples) == labels[samples.slices]).all(axis=0)


def gather_face_neighbours(array: np.ndarray, samples: Samples) -> np.ndarray:
    """Return the (6, *samples shape) face neighbours of the samples. At the array's edge, the edge's value repeats."""
    neighbours = []
    for axis, positions in enumerate(samples.positions):
        lines = array[(*samples.slices[:axis], slice(None), *samples.slices[axis + 1 :])]
        neighbours += [lines.take(positions + step, axis, mode="clip") for step in (-1, 1)]
    return np.array(neighbours)


def _compute_changed_fraction(before: np.ndarray, after: np.ndarray, mask: np.ndarray) -> float:
    return int(np.count_nonzero((before != after) & mask)) / max(int(np.count_nonzero(mask)), 1)

"""The numerical components of the tissue method, each against a direct reference implementation."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import BSpline

from spaem.tissue.kmeans import fit_k_means
from spaem.tissue.markov import OUTSIDE, Energy, Neighbourhood, find_two_lowest
from spaem.tissue.spline import Spline

quick_settings = settings(max_examples=20, deadline=None, derandomize=True)
SPACINGS = [(1, 1, 1), (3, 1, 1), (0.8, 1.1, 2)]


class ReferenceProblem:
    """Random costs in a random mask, with the energy and ICM written out voxel by voxel."""

    def __init__(self, seed, size, classes, spacing, beta):
        rng = np.random.default_rng(seed)
        self.mask = np.pad(rng.random(size) < 0.85, [(int(length > 1),) * 2 for length in size])
        self.costs = rng.random((classes, *self.mask.shape), np.float32) * 3
        self.beta = beta
        steps = [
            step
            for step in itertools.product(*[(-1, 0, 1) if length > 1 else (0,) for length in size])
            if np.count_nonzero(step) in (1, 2)
        ]
        distances = np.linalg.norm(np.multiply(steps, spacing), axis=1)
        self.weights = dict(zip(steps, distances.min() / distances, strict=True))
        best, _, margin = find_two_lowest(self.costs)
        self.start = np.where(self.mask, self.costs.argmin(axis=0), OUTSIDE)
        self.vectorized = Energy(
            Neighbourhood(self.mask.shape, spacing),
            beta,
            self.costs.reshape(classes, -1),
            np.where(self.mask, best, np.uint8(OUTSIDE)).ravel(),
            np.where(self.mask, margin, np.float32(1e30)).ravel(),
        )

    def compute_local_energies(self, labels, voxel):
        energies = self.costs[:, *voxel].astype(float)
        for step, weight in self.weights.items():
            if (label := labels[*np.add(voxel, step)]) != OUTSIDE:
                energies[label] -= self.beta * weight
        return energies

    def compute_energy(self, labels):
        # Each pair is counted from both ends.
        voxels = np.argwhere(self.mask)
        return sum(
            (self.compute_local_energies(labels, voxel) + self.costs[:, *voxel])[labels[*voxel]] / 2 for voxel in voxels
        )

    def run_sweep(self, labels):
        labels = labels.copy()
        for voxel in sorted(np.argwhere(self.mask), key=lambda voxel: tuple(voxel % 2)):
            energies = self.compute_local_energies(labels, voxel)
            if energies.min() < energies[labels[*voxel]]:
                labels[*voxel] = energies.argmin()
        return labels


@quick_settings
@given(
    st.integers(0, 10**6),
    st.sampled_from([(5, 6, 5), (1, 11, 12), (9, 1, 8), (2, 7, 6)]),
    st.integers(2, 6),
    st.sampled_from(SPACINGS),
    st.sampled_from([0.07, 0.2, 0.45, 1.3]),
)
def test_each_sweep_equals_a_sequential_one_and_never_raises_the_energy(seed, size, classes, spacing, beta):
    problem = ReferenceProblem(seed, size, classes, spacing, beta)
    expected = problem.start
    for labels in problem.vectorized.iterate_sweeps():
        before, expected = expected, problem.run_sweep(expected)
        np.testing.assert_array_equal(labels.reshape(expected.shape), expected)
        assert problem.compute_energy(expected) <= problem.compute_energy(before) + 1e-9
    np.testing.assert_array_equal(problem.run_sweep(expected), expected)


def test_sweeps_change_labels_unless_beta_is_zero():
    unsmoothed, smoothed = (ReferenceProblem(1, (6, 6, 6), 3, (1, 1, 1), beta) for beta in (0, 0.4))
    np.testing.assert_array_equal(unsmoothed.vectorized.minimise(), unsmoothed.start.ravel())
    assert (smoothed.vectorized.minimise() != smoothed.start.ravel()).sum() > 30


def test_cubes_have_six_neighbours_of_weight_one_and_twelve_of_one_over_root_two():
    weights = np.sort(Neighbourhood((5, 5, 5), (2, 2, 2)).weights)
    np.testing.assert_allclose(weights, [2**-0.5] * 12 + [1] * 6, atol=1e-4)


def test_posteriors_are_the_normalised_exponentials_of_the_local_energies():
    problem = ReferenceProblem(2, (4, 5, 6), 4, (3, 1, 1), 0.3)
    labels = problem.vectorized.minimise()
    posteriors = problem.vectorized.compute_posteriors(labels).reshape(problem.costs.shape)
    for voxel in np.argwhere(problem.mask):
        odds = np.exp(-problem.compute_local_energies(labels.reshape(problem.mask.shape), voxel))
        np.testing.assert_allclose(posteriors[:, *voxel], odds / odds.sum(), atol=1e-4)
    assert not posteriors[:, ~problem.mask].any()


@quick_settings
@given(st.integers(0, 10**6), st.sampled_from([(9, 12, 10), (1, 20, 14)]), st.sampled_from([0, 1e-3, 1]))
def test_the_spline_fit_equals_a_dense_least_squares_solve(seed, shape, stiffness):
    rng = np.random.default_rng(seed)
    spline = Spline(shape, np.array([4.0, 5, 6]), 25)
    values, weights = rng.normal(size=shape), rng.random(shape) * (rng.random(shape) < 0.9)
    bases = [
        BSpline.design_matrix((np.arange(size) + 0.5) / size * spans, np.arange(-3.0, spans + 4), 3).toarray()
        if size > 1
        else np.ones((1, 1))
        for size, spans in zip(shape, spline.spans, strict=True)
    ]
    dense, roots = np.kron(np.kron(bases[0], bases[1]), bases[2]), np.sqrt(weights.ravel())
    penalty = stiffness * (spline.penalties[0] + 1e4 * spline.penalties[2])
    scales, vectors = np.linalg.eigh(penalty)
    rows = np.vstack([dense * roots[:, None], (vectors * np.sqrt(scales.clip(0))).T])
    expected = np.linalg.lstsq(rows, np.r_[values.ravel() * roots, np.zeros(len(penalty))])[0]

    design = spline.build_design([np.arange(size) for size in shape])
    coefficients = design.fit(weights, weights * values, penalty)
    np.testing.assert_allclose(dense @ coefficients.ravel(), dense @ expected, atol=1e-4)
    rounding = 1e-6 * np.abs(coefficients).max()
    np.testing.assert_allclose(design.evaluate(coefficients).ravel(), dense @ coefficients.ravel(), atol=rounding)


def test_the_penalties_are_mean_squared_derivatives_in_millimetres():
    shape, spacing = (20, 30, 25), np.array([3.0, 2, 4])
    spline = Spline(shape, spacing, 40)
    z, y, x = ((along + 0.5) * step for along, step in zip(np.indices(shape), spacing, strict=True))
    design = spline.build_design([np.arange(size) for size in shape])

    def compute_penalty(field, order):
        coefficients = design.fit(np.ones(shape), field, 0 * spline.penalties[0]).ravel()
        return coefficients @ spline.penalties[order] @ coefficients

    assert compute_penalty(3 * z - 4 * x, 1) == pytest.approx(25)
    assert compute_penalty(3 * z - 4 * x, 2) == pytest.approx(0, abs=1e-6)
    assert compute_penalty(y**2 + z * x, 2) == pytest.approx(2**2 + 2 * 1**2)


@quick_settings
@given(st.integers(0, 10**6), st.integers(2, 4))
def test_k_means_finds_the_best_of_all_partitions(seed, classes):
    values = np.sort(np.random.default_rng(seed).lognormal(size=14))
    partitions = [np.split(values, cuts) for cuts in itertools.combinations(range(1, 14), classes - 1)]
    best = min(partitions, key=lambda parts: sum(part.var() * len(part) for part in parts))
    np.testing.assert_allclose(fit_k_means(values, classes), [part.mean() for part in best])

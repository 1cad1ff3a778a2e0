"""EM and the decision, against the equations written out."""

import numpy as np
import pytest
from scipy import stats
from sklearn.mixture import GaussianMixture

from spaem.em.decision import Scores
from spaem.em.likelihood import compute_log_probability
from spaem.em.mixture import fit_mixture


def generate_data(seed, classes=3, voxels=300, features=2):
    random = np.random.default_rng(seed)
    prior = random.dirichlet(np.ones(classes), voxels).T
    prior[0, :20] = prior[1:, 20:50] = 0
    prior /= prior.sum(axis=0)
    truth = (random.random(voxels) > prior.cumsum(axis=0)).sum(axis=0).clip(0, classes - 1)
    data = random.normal(10 + 2 * truth, 1 + 0.3 * truth, (features, voxels))
    return data.astype(np.float32), prior.astype(np.float32)


def run_m_step(data, gamma):
    means = np.array([[np.average(row, weights=weights) for row in data] for weights in gamma])
    variances = [
        [np.average((row - mean) ** 2, weights=weights) for row, mean in zip(data, class_means, strict=True)]
        for weights, class_means in zip(gamma, means, strict=True)
    ]
    return means, np.array(variances)


def compute_densities(data, means, variances):
    return np.array([stats.norm.pdf(data.T, *pair).prod(axis=1) for pair in zip(means, variances**0.5, strict=True)])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("classes", [2, 3])
def test_steps_equal_equations_7_9_and_10(classes, seed):
    data, prior = generate_data(seed, classes)
    prior = prior[:: (-1) ** seed]  # Either of two classes may be the rarer.
    means, variances = run_m_step(data.astype(float), prior)
    for _ in range(4):
        joint = prior * compute_densities(data, means, variances)
        means, variances = run_m_step(data.astype(float), joint / joint.sum(axis=0))
    fit = fit_mixture(data, prior, iterations=4, tolerance=0)
    np.testing.assert_allclose(fit.means, means, rtol=1e-4)
    np.testing.assert_allclose(fit.variances, variances, rtol=1e-3)
    np.testing.assert_allclose(
        fit.compute_log_likelihood(data), np.log(compute_densities(data, means, variances)), rtol=1e-3
    )
    assert fit.history[-1] == pytest.approx(np.log(joint.sum(axis=0)).mean(), rel=1e-4)
    assert fit.to_details()["stopped"] == "iteration limit"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
def test_agrees_with_scikit_learn_at_equal_fixed_weights_and_as_plain_em(classes, plain):
    data, prior = generate_data(0, classes)
    equal_weights = np.ones(classes) / classes
    start = fit_mixture(data, prior, iterations=0)
    weights, means, precisions = start.counts / start.counts.sum(), start.means, 1 / start.variances
    for _ in range(10):
        peer = GaussianMixture(
            classes, covariance_type="diag", max_iter=1, reg_covar=0, weights_init=weights if plain else equal_weights,
            means_init=means, precisions_init=precisions,
        ).fit(data.T.astype(float))  # fmt: skip
        weights, means, precisions = peer.weights_, peer.means_, peer.precisions_
    fit = fit_mixture(data, np.full_like(prior, 1 / classes), plain=plain, start=start, iterations=10, tolerance=0)
    np.testing.assert_allclose(fit.means, means, rtol=1e-4)
    np.testing.assert_allclose(fit.variances, 1 / precisions, rtol=1e-3)
    assert fit.history[-1] == pytest.approx(peer.lower_bound_, rel=1e-4)


@pytest.mark.parametrize("likelihood", ["gaussian", "rayleigh", "nakagami"])
@pytest.mark.parametrize("plain", [False, True])
def test_log_likelihood_is_monotonic(likelihood, plain):
    history = fit_mixture(*generate_data(1), plain=plain, likelihood=likelihood, iterations=40, tolerance=0).history
    assert np.diff(history).min() > -1e-4
    assert history[-1] > history[0]


@pytest.mark.parametrize(("likelihood", "shapes"), [("rayleigh", [1, 1]), ("nakagami", [0.8, 3])])
def test_amplitude_likelihoods_recover_scipys_distributions(likelihood, shapes):
    random = np.random.default_rng(0)
    fraction = random.random(20_000)
    distributions = [stats.nakagami(shape, scale=scale) for shape, scale in zip(shapes, (1, 2), strict=True)]
    data = np.where(
        random.random(len(fraction)) < fraction,
        *(distribution.rvs(len(fraction), random) for distribution in distributions),
    )
    fit = fit_mixture(np.float32([data]), np.float32([fraction, 1 - fraction]), likelihood=likelihood)
    amplitudes = np.linspace(0.8, 2, 5, dtype=np.float32)
    np.testing.assert_allclose(
        fit.compute_log_likelihood(amplitudes[None]),
        [distribution.logpdf(amplitudes) for distribution in distributions],
        atol=0.15,
    )


def test_a_large_fit_that_starts_on_a_sample_reaches_the_same_answer(monkeypatch):
    data, prior = generate_data(2, classes=2, voxels=500_000, features=1)
    fit = fit_mixture(data, prior)
    direct = fit_mixture(data, prior, start=fit_mixture(data[:, :500], prior[:, :500], iterations=0), tolerance=1e-5)
    np.testing.assert_allclose(fit.means, direct.means, atol=0.01)
    np.testing.assert_allclose(fit.standard_errors[0][:, 0], [1, 1.3] / np.sqrt(250_000), rtol=0.02)
    monkeypatch.setenv("SPAEM_THREADS", "3")
    np.testing.assert_array_equal(fit_mixture(data, prior).means, fit.means)


def test_a_class_without_variance_stays_finite():
    data, prior = np.float32([[5] * 50 + list(range(50))]), np.float32([[1] * 50 + [0] * 50, [0] * 50 + [1] * 50])
    assert np.isfinite(fit_mixture(data, prior).compute_log_likelihood(data)).all()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("alpha", [0, 0.3, 0.875, 1])
def test_decision_equals_equation_11(classes, alpha):
    data, prior = generate_data(3, classes)
    likelihood = compute_densities(data, *run_m_step(data, prior))
    expected = (prior**alpha * likelihood ** (1 - alpha)).argmax(axis=0)
    terms = [
        term.reshape(classes, 3, 10, 10) for term in (compute_log_probability(prior), np.float32(np.log(likelihood)))
    ]
    scores = Scores(*(term[1] - term[0] if classes == 2 else term for term in terms))
    np.testing.assert_array_equal(scores.classify(np.full(3, alpha)).ravel(), expected)

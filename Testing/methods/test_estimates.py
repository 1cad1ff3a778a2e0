import numpy as np
import pytest
from scipy import stats

from spaem.core.errors import InputError
from spaem.measure.estimates import cramer_rao_bound, cramer_von_mises


def test_the_sample_mean_and_variance_reach_the_bound():
    variances = np.array([0.5, 9.0])
    samples = np.random.default_rng(0).normal(3, np.sqrt(variances), (8000, 200, 2))
    of_mean, of_variance = cramer_rao_bound(variances, 200)
    assert samples.mean(axis=1).var(axis=0) == pytest.approx(of_mean, rel=0.05)
    assert samples.var(axis=1, ddof=1).var(axis=0) == pytest.approx(of_variance, rel=0.05)


@pytest.mark.parametrize(("mean", "deviation"), [(1.3, 2), (1, 3), (-2, 0.4), (4, 20)])
def test_the_criterion_is_scipys_statistic_per_sample(mean, deviation):
    quantiles = stats.norm(mean, deviation).ppf((np.arange(20_000) + 0.5) / 20_000)
    expected = stats.cramervonmises(quantiles, stats.norm(1, 2).cdf).statistic / len(quantiles)
    assert cramer_von_mises(mean, deviation**2, 1, 4) == pytest.approx(expected, rel=1e-3)


def test_the_criterion_runs_from_zero_to_a_third():
    assert cramer_von_mises(4, 2, 4, 2) == pytest.approx(0, abs=1e-20)
    assert cramer_von_mises(400, 2, 4, 2) == pytest.approx(1 / 3)


def test_impossible_parameters_are_refused():
    with pytest.raises(InputError, match="one pixel"):
        cramer_rao_bound(1, [10, 0])
    with pytest.raises(InputError, match="positive variances"):
        cramer_von_mises(0, np.nan, 0, 1)

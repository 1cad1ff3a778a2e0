from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from spaem.experiments.estimation import (
    PhantomSections,
    measure_estimator_variance,
    measure_goodness_of_fit,
)
from spaem.experiments.results import PIXEL_COUNTS
from spaem.experiments.segmentation import sweep_alpha
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.prior import Case
from spaem.validation import ValidationSettings, validate


@pytest.fixture(scope="module")
def sections():
    return PhantomSections.from_phantoms(10)


@pytest.fixture(scope="module")
def estimates(sections):
    return measure_estimator_variance(sections, 150)


def compute_variance_ratio(estimates, name):
    """Return the variance over the bound for each feature count. The mean of 600 trials is accurate to about 6%."""
    return (estimates.parameters[name].variance / estimates.parameters[name].bound).mean(axis=1)


@pytest.mark.parametrize("name", ["mean", "variance"])
def test_with_seven_features_the_estimates_reach_the_bound(estimates, name):
    assert compute_variance_ratio(estimates, name)[-1] == pytest.approx(1, abs=0.18)
    assert abs(estimates.parameters[name].bias[-1][-1]) < 0.01


def test_with_one_feature_they_reach_the_bound_of_the_mixture_itself(sections, estimates):
    probabilities, counts = np.unique(sections.compute_prior()[1].astype(float), return_counts=True)
    x, step = np.linspace(-6, 11, 2000, retstep=True)
    scores = x - np.array([1, 4])[:, None, None]
    joint_densities = np.array([probabilities, 1 - probabilities])[..., None] * stats.norm.pdf(scores)
    gradients = np.concatenate([joint_densities * scores, joint_densities * (scores**2 - 1) / 2])
    information = np.einsum("isx,jsx,s->ij", gradients, gradients / joint_densities.sum(axis=0), counts) * step
    assert counts.sum() == PIXEL_COUNTS[-1]
    exact = np.linalg.inv(information)[0, 0] / estimates.parameters["mean"].bound[-1]
    assert exact > 1.2
    assert compute_variance_ratio(estimates, "mean")[0] == pytest.approx(exact, rel=0.18)


def test_the_prior_helps_when_classes_follow_it_and_biases_one_whole_gland(sections):
    results = measure_goodness_of_fit(sections, 30)
    assert min(results.criteria["drawn"].gain) > 0.3
    assert max(results.criteria["whole"].gain) < 0


def test_at_alpha_one_the_curves_end_at_the_validated_atlas():
    phantoms = [ultrasound_phantom(seed, spacing=1.5) for seed in range(4)]
    cases = [Case(image.name, labels, image) for image, labels in phantoms]
    curves = sweep_alpha(cases, 2)
    atlas = validate([replace(case, image=None) for case in cases], validation=ValidationSettings(folds=2))
    assert curves[:, -1] == pytest.approx(atlas.summary()["atlas"]["dice_by_third"], abs=0.03)
    assert np.abs(curves[:, 0] - curves[:, -1]).mean() > 0.03

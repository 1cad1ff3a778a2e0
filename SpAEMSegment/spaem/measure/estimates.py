"""The quality of the estimated parameters of a Gaussian class (section 4.3 of the SpAEM paper)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import InputError


def cramer_rao_bound(variance: ArrayLike, count: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum variances of unbiased estimates of a class's mean and variance (equations 15 and 16).

    The bound holds for `count` independent pixels of known class, so overlapping classes do not attain it. Both
    results have the broadcast shape of `variance` and `count`.
    """
    variances, counts = np.asarray(variance, float), np.asarray(count, float)
    if not (np.all(variances >= 0) and np.all(counts > 0)):
        raise InputError("The Cramér–Rao bound needs a variance of zero or more, and at least one pixel")
    return variances / counts, 2 * variances**2 / counts


def cramer_von_mises(mean: float, variance: float, true_mean: float, true_variance: float) -> float:
    """Return the integral of (F̂ − F)² dF̂ for the estimated Gaussian F̂ and the true one F. It lies in [0, ⅓].

    This is the limit of equation 17 on a fine grid, without its constant factor.
    """
    if not (variance > 0 and true_variance > 0):
        raise InputError("The Cramér–von Mises criterion needs positive variances")
    z_scores = np.linspace(-8, 8, 1601)
    true_z_scores = (mean - true_mean + math.sqrt(variance) * z_scores) / math.sqrt(true_variance)
    erf = np.vectorize(math.erf)
    cdf_differences = (erf(z_scores / math.sqrt(2)) - erf(true_z_scores / math.sqrt(2))) / 2
    return float(np.average(cdf_differences**2, weights=np.exp(-(z_scores**2) / 2)))

"""The decision of equation 11, at any α, without a refit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.image import Region, intersect_regions
from spaem.em.likelihood import softmax_in_place


@dataclass(frozen=True, eq=False)
class Scores:
    """The two terms of equation 11: log ξ and the log-likelihood.

    Each is (classes, z, y, x) or, for two classes, the (z, y, x) log-odds of the second.
    """

    prior: np.ndarray
    image: np.ndarray

    def blend(self, alphas: np.ndarray) -> np.ndarray:
        """Return α log ξ + (1 − α) log-likelihood, with one of `alphas` per slice."""
        weights = alphas.astype(np.float32)[:, None, None]
        return weights * self.prior + (1 - weights) * self.image

    def classify(self, alphas: np.ndarray) -> np.ndarray:
        """Return the (z, y, x) index of the class with the largest `blend`."""
        prior, image = self.prior, self.image
        result = np.zeros(prior.shape[-3:], np.uint8)
        # Slice by slice, the products stay in the processor's cache.
        for index, (out, alpha) in enumerate(zip(result, alphas.astype(np.float32), strict=True)):
            if prior.ndim == 3:
                np.greater(alpha * prior[index], (alpha - 1) * image[index], out=out.view(bool))
            else:
                out[...] = (alpha * prior[:, index] + (1 - alpha) * image[:, index]).argmax(axis=0)
        return result

    def cropped(self, region: Region) -> "Scores":
        return Scores(*(term[..., region[0], region[1], region[2]] for term in (self.prior, self.image)))

    def compute_foreground_probability(self, prior_weight: float, image_weight: float) -> np.ndarray:
        """Return the (z, y, x) probability of any class but the first, from the weighted sum of the two terms."""
        scores = np.float32(prior_weight) * self.prior + np.float32(image_weight) * self.image
        if scores.ndim == 3:
            return sigmoid(scores)
        softmax_in_place(scores)
        return 1 - scores[0]


@dataclass(frozen=True, eq=False)
class VoxelDecision:
    """Equation 11 at each voxel of a scan. For α > 0, only `support` can be other than background."""

    scores: Scores
    support: Region | None = None
    score_deferred_voxels: Callable[[], None] | None = None
    """Fills in the image term where it counts only at α = 0."""

    def write_labels(self, out: np.ndarray, values: np.ndarray, alphas: np.ndarray, window: Region) -> None:
        """Fill the zeroed array `out`, which is `window` of the scan, with `values[class]`. `alphas` are per slice."""
        if self.score_deferred_voxels and alphas.min() == 0:
            self.score_deferred_voxels()
        support = self.support if self.support and alphas.min() > 0 else np.s_[:, :, :]
        in_window = intersect_regions(window, support, self.scores.prior.shape[-3:])[0]
        indices = self.scores.cropped(window).cropped(in_window).classify(alphas[window[0]][in_window[0]])
        if len(values) == 2:
            np.multiply(indices, values[1], out=out[in_window])
        else:
            out[in_window] = values[indices]

"""The estimation of the class means, with and without the spatial prior."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from spaem.core.execution import ProgressCallback, ignore_progress
from spaem.tissue import checks
from spaem.tissue.anatomical_prior import AnatomicalPrior
from spaem.tissue.estimation import initialize_estimate, refine_estimate, weight_by_interior, weight_uniformly
from spaem.tissue.markov import CancellationCheck
from spaem.tissue.nuclei import label_nuclei
from spaem.tissue.potentials import UnaryPotentials
from spaem.tissue.settings import INTENSITY_RANKS, TissueSettings
from spaem.tissue.site_prior import compute_site_prior_costs
from spaem.tissue.solution import Solution
from spaem.tissue.subject import Subject

if TYPE_CHECKING:
    from spaem.model import Prior

_SITE_PRIOR_ALPHA = 0.5
"""Bayes' rule: the site's atlas and the image have equal weight."""


class TissueSolver:
    """Computes each of the two solutions when it is first needed: α = 0 has different means from α > 0."""

    def __init__(
        self, subject: Subject, settings: TissueSettings, site_prior: "Prior | None", check_cancelled: CancellationCheck
    ) -> None:
        self.subject, self.site_prior, self._settings = subject, site_prior, settings
        self.anatomical_prior = None
        """Present for any recognised brain. It also checks the results that do not use it."""
        self.contrast = settings.contrast[subject.channels[0].index]
        """That of the reference channel: the stated one, unless the anatomy shows another."""
        if subject.anatomy:
            self.anatomical_prior = AnatomicalPrior(
                subject.anatomy, subject.region, subject.channels, settings, check_cancelled
            )
            observed = checks.infer_contrasts(self.anatomical_prior.initial_levels[0])
            self.contrast = observed[0] if observed and self.contrast not in observed else self.contrast
        self.uses_anatomy = bool(subject.anatomy) and site_prior is None and settings.preset != "paper"
        self.has_prior = self.uses_anatomy or site_prior is not None
        self._solutions: dict[bool, Solution] = {}

    def solve(self, alpha: float | None, progress: ProgressCallback = ignore_progress) -> Solution:
        """Return the solution that applies at `alpha`, where None is the default."""
        uses_prior = self.has_prior and alpha != 0
        if uses_prior not in self._solutions:
            if uses_prior and self.uses_anatomy and self.anatomical_prior:
                self._solutions[uses_prior] = self._solve_with_anatomy(self.anatomical_prior, progress)
            else:
                self._solutions[uses_prior] = self._solve_from_intensity(
                    self.site_prior if uses_prior else None, progress
                )
        return self._solutions[uses_prior]

    def _solve_with_anatomy(self, prior: AnatomicalPrior, progress: ProgressCallback) -> Solution:
        check_cancelled = _make_cancellation_check(progress)
        nuclei = label_nuclei(prior.anatomy, self.subject.region.grid)
        potentials, alpha = (
            prior.build_potentials(nuclei, self._settings, check_cancelled),
            prior.compute_default_alpha(),
        )
        estimate = refine_estimate(potentials, prior.model, alpha, self._settings, progress, prior.weight_samples)
        return Solution(potentials, estimate, alpha, uses_anatomy=True, nuclei=nuclei)

    def _solve_from_intensity(self, site_prior: "Prior | None", progress: ProgressCallback) -> Solution:
        """Start from k-means, with the classes ordered by the contrast."""
        region, channels, settings = self.subject.region, self.subject.channels, self._settings
        check_cancelled = _make_cancellation_check(progress)
        coarse = initialize_estimate(region, channels, settings, check_cancelled)
        class_order, flags = np.argsort(coarse.model.levels[0], kind="stable"), []
        if settings.has_tissue_classes:
            class_order = class_order[list(INTENSITY_RANKS[self.contrast])]
        if settings.has_tissue_classes and not self.anatomical_prior:
            flags += checks.check_white_matter_depth(region, coarse, class_order, channels[0], self.contrast)
        model, prior_costs, alpha = coarse.model.reorder_classes(class_order), None, 0.0
        if site_prior is not None:
            prior_costs, prior_flags = compute_site_prior_costs(
                site_prior, region, coarse, class_order, check_cancelled
            )
            flags, alpha = flags + prior_flags, _SITE_PRIOR_ALPHA
            # At the variance of a clean image the prior could change no label, and the variance would stay that small.
            inflation = len(model.levels) * (np.ptp(model.levels, axis=1) / 4) ** 2
            model = replace(model, variances=model.variances + inflation)
        potentials = UnaryPotentials(region, channels, settings, check_cancelled, prior_costs)
        # With more classes, one of them often consists of boundary voxels.
        weight = weight_by_interior if settings.has_tissue_classes and settings.preset != "paper" else weight_uniformly
        fine = refine_estimate(potentials, model, alpha, settings, progress, weight)
        estimate = replace(
            fine,
            iteration_count=coarse.iteration_count + fine.iteration_count,
            converged=coarse.converged and fine.converged,
        )
        return Solution(potentials, estimate, alpha, tuple(flags))


def _make_cancellation_check(progress: ProgressCallback) -> CancellationCheck:
    return lambda: progress(0, "Classifying tissue")

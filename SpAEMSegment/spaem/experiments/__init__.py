"""The experiments of the SpAEM paper, run with this package's EM, priors and validation."""

from collections.abc import Sequence
from typing import Any

from spaem.core.execution import ProgressCallback, ignore_progress, scale_progress
from spaem.experiments.estimation import PhantomSections, measure_estimator_variance, measure_goodness_of_fit
from spaem.experiments.figures import format_summary, render_plots
from spaem.experiments.results import ExperimentResults
from spaem.experiments.segmentation import compare_methods, generate_phantom_cases, sweep_alpha
from spaem.experiments.settings import ExperimentSettings
from spaem.prior import Case

__all__ = ["ExperimentSettings", "compute_results", "format_summary", "render_plots", "run_experiments"]


def run_experiments(
    cases: Sequence[Case] | None = None,
    settings: ExperimentSettings = ExperimentSettings(),  # noqa: B008
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Return the results of `compute_results` in the format of results.json."""
    return compute_results(cases, settings, progress).to_dict()


def compute_results(
    cases: Sequence[Case] | None = None,
    settings: ExperimentSettings = ExperimentSettings(),  # noqa: B008
    progress: ProgressCallback = ignore_progress,
) -> ExperimentResults:
    """Reproduce figures 2, 4, 5 and 6. Figures 2 and 4 score `cases` or, by default, phantoms."""
    progress(0, "Making phantoms")
    scored_cases = generate_phantom_cases(settings.phantoms) if cases is None else cases
    methods = compare_methods(scored_cases, settings.folds, scale_progress(progress, 0.05, 0.45))
    dice_by_alpha = sweep_alpha(scored_cases, settings.folds, scale_progress(progress, 0.45, 0.55))
    sections = PhantomSections.from_phantoms()
    return ExperimentResults(
        f"{len(scored_cases)} {'phantoms' if cases is None else 'scans'}",
        settings,
        methods,
        dice_by_alpha,
        measure_estimator_variance(sections, settings.trials, scale_progress(progress, 0.58, 0.7)),
        measure_goodness_of_fit(sections, settings.trials, scale_progress(progress, 0.7, 1)),
    )

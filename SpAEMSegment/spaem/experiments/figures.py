"""The experiments' results as SVG plots and as text. Neither shows a scan."""

from collections.abc import Iterable

from spaem.experiments.results import ALPHAS, CLASS_NAMES, FEATURE_COUNTS, ExperimentResults
from spaem.measure import THIRDS
from spaem.measure.formatting import format_measurement, format_table
from spaem.pictures import bar_plot, line_plot
from spaem.validation.results import METHODS

_BOUND_LABEL = "Cramér–Rao bound"
_IMAGE_DESCRIPTIONS = {"drawn": "classes drawn from the prior", "whole": "one whole gland"}


def render_plots(results: ExperimentResults) -> dict[str, str]:
    """Return each SVG plot by the stem of its file name."""
    plots = {
        "figure2": bar_plot(
            THIRDS,
            {METHODS[method]: dice for method, dice in results.methods.dice_by_third.items()},
            title=f"Dice by third, {results.data_description}",
            y_label="Mean Dice",
        ),
        "figure4": line_plot(
            ALPHAS,
            dict(zip(THIRDS, results.dice_by_alpha, strict=True)),
            title=f"As published, intensity alone, {results.data_description}",
            x_label="α",
            y_label="Mean Dice",
        ),
    }
    for name, statistics in results.estimator_variance.parameters.items():
        series = {f"L = {count}": row for count, row in zip(FEATURE_COUNTS, statistics.variance, strict=True)}
        plots[f"figure5-{name}"] = line_plot(
            results.estimator_variance.gland_pixel_counts,
            series | {_BOUND_LABEL: statistics.bound},
            log=True,
            dashed=[_BOUND_LABEL],
            title=f"The prostate's estimated {name}",
            x_label="Prostate pixels",
            y_label="Variance of the estimate",
        )
    for image_type, criteria in results.goodness_of_fit.criteria.items():
        plots[f"figure6-{image_type}"] = bar_plot(
            CLASS_NAMES,
            {"SpAEM": criteria.spaem.mean(axis=1) * 1e6, "Plain EM": criteria.plain_em.mean(axis=1) * 1e6},
            title=f"Cramér–von Mises, {_IMAGE_DESCRIPTIONS[image_type]}",
            y_label="Mean criterion × 10⁶ (lower is better)",
        )
    return plots


def format_summary(results: ExperimentResults) -> str:
    """Return one plain-text table per figure."""
    methods, variance, fit = results.methods, results.estimator_variance, results.goodness_of_fit
    tables = {
        f"Figure 2: mean Dice on {results.data_description}. The apex is taken to be the inferior end.": [
            ["Method", "whole", *THIRDS],
            *(_format_row(METHODS[name], [dice, *methods.dice_by_third[name]]) for name, dice in methods.dice.items()),
            ["As published beats plain EM", "", *(f"{count} of {methods.case_count}" for count in methods.win_counts)],
        ],
        "Figure 4: mean Dice of the published method on intensity alone": [
            _format_row("α", ALPHAS, ".1f"),
            *(_format_row(third, row, ".2f") for third, row in zip(THIRDS, results.dice_by_alpha, strict=True)),
        ],
        f"Figure 5: the variance of estimates over the Cramér–Rao bound, {variance.trial_count} trials": [
            _format_row("Prostate pixels", variance.gland_pixel_counts, ".0f"),
            *(
                _format_row(f"{name}, L = {count}", row / statistics.bound, ".2f")
                for name, statistics in variance.parameters.items()
                for count, row in zip(FEATURE_COUNTS, statistics.variance, strict=True)
            ),
        ],
        f"Figure 6: mean Cramér–von Mises criterion, {fit.trial_count} trials": [
            ["Image and class", "SpAEM", "Plain EM", "Gain", "SpAEM better in"],
            *(
                [
                    f"{_IMAGE_DESCRIPTIONS[image_type]}, {class_name}",
                    f"{criteria.spaem[index].mean():.2e}",
                    f"{criteria.plain_em[index].mean():.2e}",
                    f"{criteria.gain[index]:.0%}",
                    f"{criteria.win_fraction[index]:.0%}",
                ]
                for image_type, criteria in fit.criteria.items()
                for index, class_name in enumerate(CLASS_NAMES)
            ),
        ],
    }
    return "\n\n".join("\n".join([heading, *format_table(table)]) for heading, table in tables.items())


def _format_row(name: str, values: Iterable[float | None], number_format: str = ".3f") -> list[str]:
    return [name, *(format_measurement(value, number_format) for value in values)]

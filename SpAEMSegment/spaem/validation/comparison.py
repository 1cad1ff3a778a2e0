"""Comparing a site's prior with the built-in one on the same held-out cases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spaem.core.image import Image, find_bounding_region
from spaem.core.resample import resample
from spaem.measure import Agreement, compare
from spaem.measure.formatting import format_measurement
from spaem.outline import OutlineFit, segment
from spaem.prior import Case
from spaem.validation.simulation import simulate_corrections

SITE_PRIOR, STARTER_PRIOR = "Your prior", "Starter prior"
_STATISTICS = (
    ("Mean Dice", lambda scores: np.mean([item.dice for item in scores]), ".3f"),
    ("Worst Dice", lambda scores: min(item.dice for item in scores), ".3f"),
    ("Mean surface distance (mm)", lambda scores: _compute_mean([item.mean_distance_mm for item in scores]), ".2f"),
    ("95th percentile distance (mm)", lambda scores: _compute_mean([item.distance_95_mm for item in scores]), ".2f"),
    (
        "Volume error",
        lambda scores: _compute_mean([item.volume_error and abs(item.volume_error) for item in scores]),
        ".1%",
    ),
    ("Volume bias", lambda scores: _compute_mean([item.volume_error for item in scores]), "+.1%"),
)


@dataclass(frozen=True)
class PriorComparison:
    """One held-out case: its result's `labels`, and the whole organ's agreement with the truth under each prior."""

    name: str
    labels: Image
    agreements: dict[str, Agreement]

    @classmethod
    def from_fit(cls, case: Case, fit: OutlineFit, is_starter: bool, points: int) -> "PriorComparison":
        """The starter knows only ultrasound, so it stays out of any other trial."""
        labels = fit.labels()
        results = {STARTER_PRIOR if is_starter else SITE_PRIOR: labels}
        if case.image and not is_starter and fit.modality == "ultrasound":
            truth = resample(case.labels, case.image, nearest=True)
            results[STARTER_PRIOR] = simulate_corrections(
                segment(case.image, None, fit.settings, case.box), truth, points
            ).labels()
        block = labels.cropped(find_bounding_region(labels.array) if labels.array.any() else np.s_[:1, :1, :1])
        cropped_labels = replace(block, array=block.array.copy(), source=None)
        organ = case.labels.with_array(case.labels.array != 0)
        agreements = {name: compare(item.with_array(item.array != 0), organ) for name, item in results.items()}
        return cls(case.name, cropped_labels, dict(agreements))


def list_compared_priors(comparisons: Sequence[PriorComparison]) -> list[str]:
    """Return the names of the priors that outlined every case."""
    return [
        name
        for name in (SITE_PRIOR, STARTER_PRIOR)
        if comparisons and all(name in comparison.agreements for comparison in comparisons)
    ]


def build_summary_table(comparisons: Sequence[PriorComparison]) -> list[list[str]]:
    """Return the headings, and then a row for each statistic with a column for each prior."""
    columns = {
        name: [comparison.agreements[name] for comparison in comparisons] for name in list_compared_priors(comparisons)
    }
    rows = [
        [heading, *(format_measurement(compute(scores), number_format) for scores in columns.values())]
        for heading, compute, number_format in _STATISTICS
    ]
    return [["", *columns], *rows]


def build_case_table(comparisons: Sequence[PriorComparison]) -> list[list[str]]:
    """Return the headings, and then each case's Dice by prior, with the first prior's distance and volume error."""
    names = list_compared_priors(comparisons)
    rows = [["Case", *names, "Distance (mm)", "Volume error"]]
    for comparison in comparisons:
        first, dice = comparison.agreements[names[0]], (f"{comparison.agreements[name].dice:.3f}" for name in names)
        rows.append(
            [
                comparison.name,
                *dice,
                format_measurement(first.mean_distance_mm, ".2f"),
                format_measurement(first.volume_error, "+.1%"),
            ]
        )
    return rows


def describe_difference(comparisons: Sequence[PriorComparison]) -> str:
    """Describe the 95% interval of the paired difference in Dice. Return "" unless both priors were run."""
    from scipy.special import stdtrit

    if len(list_compared_priors(comparisons)) < 2 or len(comparisons) < 2:
        return ""
    differences = np.array(
        [
            comparison.agreements[SITE_PRIOR].dice - comparison.agreements[STARTER_PRIOR].dice
            for comparison in comparisons
        ]
    )
    margin = stdtrit(len(differences) - 1, 0.975) * differences.std(ddof=1) / np.sqrt(len(differences))
    low, high = differences.mean() - margin, differences.mean() + margin
    relation = "is better than" if low > 0 else "is worse than" if high < 0 else "cannot be told from"
    return (
        f"Your prior {relation} the starter: Dice {differences.mean():+.3f} (95% interval {low:+.3f} to {high:+.3f}), "
        f"higher in {np.count_nonzero(differences > 0)} of {len(differences)} cases."
    )


def _compute_mean(values: list[float | None]) -> float | None:
    """Return None if any value is None, since omitting the cases with no outline would favour that prior."""
    return None if None in values else float(np.mean(np.array(values, float)))

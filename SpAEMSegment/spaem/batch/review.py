"""Cohort review: which cases are outliers, and the page that shows them first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spaem.batch.layout import OutputPaths
from spaem.batch.rows import ResultRow


class _Criterion(NamedTuple):
    """`sign` is that of a suspect deviation, or 0 for both.

    `min_relative_std` is the variation among good scans, so that a small deviation is no outlier in a uniform cohort.
    """

    name: str
    sign: int
    min_relative_std: float


_CRITERIA = {
    "contrast_to_noise": _Criterion("contrast to noise", -1, 0.05),
    "bias": _Criterion("bias", 1, 0.15),
    "anatomy_agreement": _Criterion("agreement with the anatomy", -1, 0.015),
    "volume_ml": _Criterion("volume", 0, 0.06),
    "csf_fraction": _Criterion("CSF fraction", 0, 0.1),
    "grey_matter_fraction": _Criterion("grey matter fraction", 0, 0.03),
    "white_matter_fraction": _Criterion("white matter fraction", 0, 0.03),
}
_STATUS_ORDER = ("failed", "doubtful", "ok", "approved")
_MIN_COHORT_SIZE = 5
_MAX_ROBUST_Z_SCORE = 3.5
"""Iglewicz and Hoaglin's limit."""
_STD_PER_MAD = 1.4826
_MIN_AGE_RANGE_YEARS = 10
_REGRESSION_ITERATIONS = 50


def add_outlier_scores(rows: Sequence[ResultRow]) -> list[ResultRow]:
    """Add `outlier_score`, the largest robust z-score, and `stands_out`, the criteria over the limit, to brain rows.

    A row with an `age`, in years, is compared with the cohort's trend at that age.
    """
    if not any("contrast_to_noise" in row for row in rows):
        return list(rows)
    ages = np.array([row.get("age") for row in rows], float)
    max_scores, reasons = np.zeros(len(rows)), [list[str]() for _ in rows]
    for column, criterion in _CRITERIA.items():
        values = np.array([row.get(column) for row in rows], float)
        if np.count_nonzero(np.isfinite(values)) < _MIN_COHORT_SIZE:
            continue
        expected = _predict_values(values, ages)
        deviations = (values - expected) / np.maximum(np.abs(expected), 1e-9)
        std = max(_STD_PER_MAD * np.nanmedian(np.abs(deviations)), criterion.min_relative_std)
        z_scores = np.nan_to_num(deviations / std)
        scores = criterion.sign * z_scores if criterion.sign else np.abs(z_scores)
        max_scores = np.maximum(max_scores, scores)
        for index in np.flatnonzero(scores > _MAX_ROBUST_Z_SCORE):
            reasons[index].append(f"{'high' if z_scores[index] > 0 else 'low'} {criterion.name}")
    return [
        row if row["status"] == "failed" else row | {"outlier_score": round(score, 1), "stands_out": ", ".join(names)}
        for row, score, names in zip(rows, max_scores.tolist(), reasons, strict=True)
    ]


def _predict_values(values: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Return the median of `values` at each age, or the overall median where `ages` is NaN or they hardly vary."""
    expected, is_known = np.full(len(values), np.nanmedian(values)), np.isfinite(values) & np.isfinite(ages)
    if np.count_nonzero(is_known) < _MIN_COHORT_SIZE or np.ptp(ages[is_known]) < _MIN_AGE_RANGE_YEARS:
        return expected
    # Atrophy accelerates, so the trend is linear in the square of age.
    design, targets = np.column_stack([np.ones(len(ages)), (ages / 100) ** 2])[is_known], values[is_known]
    weights, min_residual = np.ones(len(targets)), 1e-4 * np.abs(targets).max() + 1e-12
    for _ in range(_REGRESSION_ITERATIONS):  # Least absolute deviations, by iteratively reweighted least squares.
        coefficients = np.linalg.lstsq(design * weights[:, None], targets * weights)[0]
        weights = np.maximum(np.abs(targets - design @ coefficients), min_residual) ** -0.5
    expected[is_known] = design @ coefficients
    return expected


def render_review_page(rows: Sequence[ResultRow], output_paths: Sequence[OutputPaths], title: str) -> str:
    """Return an HTML page with a tile for each case, in order of need for review."""
    from spaem.pictures import Tile, contact_sheet, scatter_plot

    # With several classes, each has a column for its fraction.
    prefixes = [column.removesuffix("_fraction") for column in rows[0] if column.endswith("_fraction")]
    class_names = {prefix: "CSF" if prefix == "csf" else prefix.replace("_", " ").capitalize() for prefix in prefixes}

    def build_tile(row: ResultRow, paths: OutputPaths) -> Tile:
        outlier_note = row.get("stands_out") and f"Stands out from the cohort: {row['stands_out']}."
        thumbnail, overlay = (
            path.read_bytes() if row["status"] != "failed" and path.exists() else None
            for path in (paths.thumbnail, paths.overlay)
        )
        lines = tuple(filter(None, [_format_sizes(row, class_names), row["warnings"], outlier_note, row["error"]]))
        return Tile(row["case"], thumbnail, lines, _needs_review(row), overlay)

    plot, measured_rows = "", [row for row in rows if row["volume_ml"]]
    if class_names and len(measured_rows) > 1:
        volumes = {
            name: [row.get(f"{prefix}_volume_ml") or 0 for row in measured_rows] for prefix, name in class_names.items()
        }
        plot = scatter_plot(
            [row["volume_ml"] for row in measured_rows],
            volumes,
            [row["case"] for row in measured_rows],
            ringed=[_needs_review(row) for row in measured_rows],
            title="The cohort, with the cases to check ringed", x_label="Total (mL)", y_label="Volume (mL)",
        )  # fmt: skip
    cases = sorted(zip(rows, output_paths, strict=True), key=lambda case: _compute_sort_key(case[0]))
    return contact_sheet([build_tile(*case) for case in cases], title, list(class_names.values()), plot)


def _format_sizes(row: ResultRow, class_names: dict[str, str]) -> str:
    units = {"volume_ml": "mL", "area_mm2": "mm²"}
    sizes = [f"{row[column]:.1f} {unit}" for column, unit in units.items() if row.get(column)]
    if row.get("volume_low_ml"):
        sizes.append(f"90% range {row['volume_low_ml']:.1f} to {row['volume_high_ml']:.1f} mL")
    sizes += [f"{name} {ml:.1f} mL" for prefix, name in class_names.items() if (ml := row.get(f"{prefix}_volume_ml"))]
    return ", ".join(sizes)


def _compute_sort_key(row: ResultRow) -> tuple[float, ...]:
    flag_count, score = len((row["flags"] or "").split()), row.get("outlier_score") or 0
    return _STATUS_ORDER.index(row["status"]), row["volume_ml"] is not None, -flag_count, -score


def _needs_review(row: ResultRow) -> bool:
    return row["status"] != "approved" and (row["status"] != "ok" or bool(row.get("stands_out")))

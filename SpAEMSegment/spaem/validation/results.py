"""The scores of a validation, and their summary."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spaem import __version__
from spaem.core.errors import FlagCode
from spaem.core.settings import Settings
from spaem.measure import THIRDS
from spaem.measure.formatting import format_measurement, format_table

METHODS = {"spaem": "SpAEM", "atlas": "Atlas alone", "paper": "SpAEM as published", "em": "Plain EM"}


@dataclass(frozen=True)
class CaseScore:
    """`dice` is the mean over the classes. `volume_error` is signed, as a fraction of the true volume.

    `dice_by_third` runs from apex to base. `dice_by_alpha` is empty for a method without an α.
    """

    name: str
    dice: float
    volume_error: float
    dice_by_third: tuple[float | None, ...]
    dice_by_alpha: tuple[float, ...]
    flags: tuple[str, ...]
    range_factors: tuple[float, float] | None = None
    """The ends of the volume's 90% range, as factors on it."""

    @property
    def in_range(self) -> bool:
        """Whether the range holds the true volume."""
        low, high = self.range_factors or (np.nan, np.nan)
        return bool(low * (1 + self.volume_error) <= 1 <= high * (1 + self.volume_error))

    def to_dict(self) -> dict[str, object]:
        """Return the released JSON form."""
        return {
            "name": self.name,
            "dice": self.dice,
            "volume_error": self.volume_error,
            "dice_by_third": self.dice_by_third,
            "dice_by_alpha": self.dice_by_alpha,
            "flags": self.flags,
            "range_factors": self.range_factors,
        }


@dataclass(frozen=True)
class Validation:
    """`scores` holds, for each method, the cases in their given order. `folds` is zero for the starter prior."""

    scores: dict[str, list[CaseScore]]
    alphas: tuple[float, ...]
    folds: int
    settings: Settings
    validation: Settings

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(self.scores)

    @property
    def outliers(self) -> list[str]:
        """The cases, worst first, that the first method flags as unsupported or scores far below the others."""
        cases = sorted(self.scores[self.methods[0]], key=lambda case: case.dice)
        low, high = np.quantile([case.dice for case in cases], [0.25, 0.75])
        fence = low - max(1.5 * (high - low), 0.03)
        return [case.name for case in cases if case.dice < fence or FlagCode.UNSUPPORTED in case.flags]

    def summary(self) -> dict[str, dict[str, Any]]:
        """Return each method's mean and worst Dice, mean absolute volume error, and mean Dice by third and by α."""
        return {
            method: {
                "dice": float(np.mean([case.dice for case in cases])),
                "worst_dice": min(case.dice for case in cases),
                "volume_error": float(np.mean([abs(case.volume_error) for case in cases])),
                "dice_by_third": [
                    _compute_mean(third) for third in zip(*(case.dice_by_third for case in cases), strict=True)
                ],
                "dice_by_alpha": np.mean([case.dice_by_alpha for case in cases], axis=0).tolist(),
                "unsupported": sum(FlagCode.UNSUPPORTED in case.flags for case in cases),
                **_summarize_ranges(cases),
            }
            for method, cases in self.scores.items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the released JSON form."""
        return {
            "summary": self.summary(),
            "outliers": self.outliers,
            "scores": {method: [case.to_dict() for case in cases] for method, cases in self.scores.items()},
            "alphas": self.alphas,
            "folds": self.folds,
            "settings": self.settings.to_dict(),
            "validation": self.validation.to_dict(),
            "version": __version__,
        }

    def to_rows(self) -> list[dict[str, object]]:
        """Return a CSV row for each case and method."""
        return [
            {"case": score.name, "method": method, "dice": score.dice, "volume_error": score.volume_error}
            | {f"dice_{third}": dice for third, dice in zip(THIRDS, score.dice_by_third, strict=True)}
            for method, scores in self.scores.items()
            for score in scores
        ]

    @property
    def scheme(self) -> str:
        """A description of how many cases were scored, and by which priors."""
        count, folds = len(self.scores[self.methods[0]]), self.folds
        priors = "the starter prior" if not folds else "leave-one-out" if folds == count else f"{folds} folds"
        return f"{count} cases, {priors}"

    def build_case_table(self) -> list[list[str]]:
        """Return the headings, then each case's Dice by method, with the first method's volume error and flags."""
        return [["Case", *(METHODS[method] for method in self.methods), "Volume error", "Flags"]] + [
            [row[0].name, *(f"{case.dice:.3f}" for case in row), f"{row[0].volume_error:+.1%}", " ".join(row[0].flags)]
            for row in zip(*self.scores.values(), strict=True)
        ]

    def build_method_table(self) -> list[list[str]]:
        """Return the headings, and then each method's summary."""
        return [["Method", "Mean Dice", "Worst", "Volume error", "Apex", "Mid-gland", "Base"]] + [
            [METHODS[method], f"{row['dice']:.3f}", f"{row['worst_dice']:.3f}", f"{row['volume_error']:.1%}"]
            + [format_measurement(third, ".3f") for third in row["dice_by_third"]]
            for method, row in self.summary().items()
        ]

    def to_text(self) -> str:
        lines = [*format_table(self.build_case_table()), "", self.scheme, *format_table(self.build_method_table())]
        if (first := self.summary()[self.methods[0]])["in_range"] is not None:
            coverage, width = first["in_range"], first["range_half_width"]
            lines += [f"The 90% range held the true volume in {coverage:.0%} of the cases; its median is ±{width:.0%}"]
        if self.outliers:
            lines.append(f"Outlying cases: {', '.join(self.outliers)}")
        return "\n".join(line.rstrip() for line in lines)


def _summarize_ranges(cases: list[CaseScore]) -> dict[str, float | None]:
    """Return the fraction of cases whose range contains the true volume, and the ranges' median half-width."""
    widths = [(case.range_factors[1] - case.range_factors[0]) / 2 for case in cases if case.range_factors]
    coverage = float(np.mean([case.in_range for case in cases]))
    return {"in_range": coverage if widths else None, "range_half_width": float(np.median(widths)) if widths else None}


def _compute_mean(values: tuple[float | None, ...]) -> float | None:
    present = [value for value in values if value is not None]
    return float(np.mean(present)) if present else None

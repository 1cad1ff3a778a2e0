"""A validation's results as the scene stores them, and the table and charts that show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from slicer.i18n import tr as _

from spaem.validation.settings import ValidationSettings
from SpAEMCommonLib import tables
from SpAEMCommonLib.slicer_types import ChartNode, Node

if TYPE_CHECKING:
    from spaem.validation import Validation
    from spaem.validation.comparison import PriorComparison

TABLE_ROLE, ALPHA_PLOT_ROLE, AGREEMENT_PLOT_ROLE = "SpAEM.Table", "SpAEM.Plot", "SpAEM.Agreement"

type TextTable = Sequence[Sequence[str]]
"""A row of headings, followed by rows of formatted values."""


@dataclass(frozen=True)
class ValidationScores:
    """Everything that the panel shows of a validation. The last four fields are empty if no case had a scan."""

    scheme: str
    settings: ValidationSettings
    methodTable: TextTable
    caseTable: TextTable
    csvRows: Sequence[dict[str, Any]]
    outlierNames: Sequence[str]
    excludedNames: Sequence[str]
    alphas: Sequence[float]
    diceCurves: dict[str, Sequence[float]]
    """Each method's mean Dice at `alphas`."""
    signature: int
    """A checksum of the cases and settings that were validated."""
    priorTable: TextTable = ()
    """The site prior beside the starter prior."""
    verdict: str = ""
    referenceVolumesMl: Sequence[float] = ()
    """In ascending order."""
    volumesMlByPrior: dict[str, Sequence[float]] = field(default_factory=dict)
    """In the order of `referenceVolumesMl`."""

    @classmethod
    def fromValidation(
        cls,
        validation: "Validation",
        comparisons: Sequence["PriorComparison"],
        excludedNames: Sequence[str],
        signature: int,
    ) -> Self:
        """`comparisons` has one item per scored case, in the validation's order, or is empty."""
        from spaem.validation import comparison
        from spaem.validation.results import METHODS

        means = validation.summary()
        curves = {METHODS[method]: row["dice_by_alpha"] for method, row in means.items() if row["dice_by_alpha"]}
        if curves:  # The atlas alone does not depend on α.
            curves[METHODS["atlas"]] = [means["atlas"]["dice"]] * len(validation.alphas)
        scores = cls(
            validation.scheme,
            ValidationSettings.from_dict(validation.validation.to_dict()),
            validation.build_method_table(),
            validation.build_case_table(),
            validation.to_rows(),
            validation.outliers,
            excludedNames,
            validation.alphas,
            curves,
            signature,
        )
        if not comparisons:
            return scores
        priorNames = comparison.list_compared_priors(comparisons)
        flagColumn = ["Flags", *(" ".join(case.flags) for case in validation.scores["spaem"])]
        caseRows = zip(comparison.build_case_table(comparisons), flagColumn, strict=True)
        volumeRows = sorted(
            (referenceMl, [case.agreements[name].volume_ml or 0 for name in priorNames])
            for case in comparisons
            if (referenceMl := case.agreements[priorNames[0]].reference_ml) is not None
        )
        return replace(
            scores,
            caseTable=[[*row, flags] for row, flags in caseRows],
            priorTable=comparison.build_summary_table(comparisons),
            verdict=comparison.describe_difference(comparisons),
            referenceVolumesMl=[referenceMl for referenceMl, _volumes in volumeRows],
            volumesMlByPrior={name: [row[1][index] for row in volumeRows] for index, name in enumerate(priorNames)},
        )

    @classmethod
    def fromRecord(cls, record: Mapping[str, Any]) -> Self:
        """Read what `toRecord` writes. Scenes of earlier releases lack the optional keys."""
        return cls(
            scheme=record["scheme"],
            settings=ValidationSettings.from_dict(record["settings"]),
            methodTable=record["methods"],
            caseTable=record["cases"],
            csvRows=record["rows"],
            outlierNames=record["outliers"],
            excludedNames=record["leftOut"],
            alphas=record["alphas"],
            diceCurves=record["curves"],
            signature=record["signature"],
            priorTable=record.get("versus", ()),
            verdict=record.get("verdict", ""),
            referenceVolumesMl=record.get("outlined", ()),
            volumesMlByPrior=record.get("volumes", {}),
        )

    def toRecord(self) -> dict[str, Any]:
        """Return the JSON that the scene stores. The keys are a released format."""
        return {
            "scheme": self.scheme,
            "settings": self.settings.to_dict(),
            "methods": self.methodTable,
            "cases": self.caseTable,
            "rows": self.csvRows,
            "outliers": self.outlierNames,
            "leftOut": self.excludedNames,
            "alphas": self.alphas,
            "curves": self.diceCurves,
            "signature": self.signature,
            "versus": self.priorTable,
            "verdict": self.verdict,
            "outlined": self.referenceVolumesMl,
            "volumes": self.volumesMlByPrior,
        }


def updateScoreNodes(owner: Node, scores: ValidationScores) -> ChartNode | None:
    """Update the table and charts that `owner` references. Return the chart of Dice against α, if there is one."""
    tables.updateTable(owner, TABLE_ROLE, _("Validation scores"), scores.caseTable)
    if referenceVolumes := scores.referenceVolumesMl:
        axisTitles = _("Your outline (mL)"), _("SpAEM (mL)")
        series = scores.volumesMlByPrior | {_("Equal"): referenceVolumes}
        chart = tables.updatePlot(
            owner,
            AGREEMENT_PLOT_ROLE,
            _("Volume agreement"),
            axisTitles,
            referenceVolumes,
            series,
            scores.volumesMlByPrior,
        )
        # The legend cannot be moved, so the axis leaves space for it to the right of the largest case.
        chart.SetLegendFontSize(12)
        chart.XAxisRangeAutoOff()
        chart.SetXAxisRange(0, 1.4 * referenceVolumes[-1])
    else:
        tables.removePlot(owner, AGREEMENT_PLOT_ROLE)
    if scores.diceCurves:
        return tables.updateDicePlot(owner, ALPHA_PLOT_ROLE, _("Validation"), scores.alphas, scores.diceCurves)
    tables.removePlot(owner, ALPHA_PLOT_ROLE)
    return None

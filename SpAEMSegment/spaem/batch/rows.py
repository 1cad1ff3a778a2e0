"""The schema of `results.csv`. Its column names are released.

The columns are `LEADING_COLUMNS`; the measurements, whose names end in their unit; and `TRAILING_COLUMNS`.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from spaem.files.names import split_words
from spaem.measure import Report

type ResultRow = dict[str, Any]
"""One case's cells by column name. A blank cell is None."""

LEADING_COLUMNS = ("case", "file", "status", "volume_ml")
TRAILING_COLUMNS = ("version", "flags", "warnings", "note", "error", "segmentation")
_IDENTITY_KEYS = ("value", "name", "voxels", "flags")  # The keys of `Report.rows` that are not measurements.


class CaseStatus(StrEnum):
    OK = "ok"
    DOUBTFUL = "doubtful"
    APPROVED = "approved"
    FAILED = "failed"


def create_failed_row(message: str) -> ResultRow:
    return {"status": CaseStatus.FAILED.value, "error": " ".join(message.splitlines())}


def build_result_row(
    report: Report, classes: Mapping[int, str], segmentation_name: str, version: str, has_box: bool
) -> ResultRow:
    """Return the cells that follow from `report`. `version` is that of the SpAEM that made the labels."""
    status = CaseStatus.APPROVED if report.approval else CaseStatus.DOUBTFUL if report.flags else CaseStatus.OK
    row: ResultRow = {"status": status.value}
    if report.approval:
        row |= {"approved_by": report.approval.by, "approved_at": report.approval.at}
    row |= _build_structure_cells(report, classes)
    if report.tissue:
        row |= _build_brain_cells(report)
    if report.psa is not None:
        row["psa_ng_ml"] = report.psa
    if has_box:
        row["box"] = "given"
    return row | {
        "version": version,
        "flags": " ".join(flag.code for flag in report.flags),
        "warnings": " ".join(flag.message for flag in report.flags),
        "segmentation": segmentation_name,
    }


def align_columns(rows: Sequence[ResultRow]) -> list[ResultRow]:
    """Return `rows` with the same keys, in the table's column order."""
    keys = dict.fromkeys([*LEADING_COLUMNS, *(key for row in rows for key in row)])
    columns = [*(key for key in keys if key not in TRAILING_COLUMNS), *TRAILING_COLUMNS]
    return [{column: row.get(column) for column in columns} for row in rows]


def _build_structure_cells(report: Report, classes: Mapping[int, str]) -> ResultRow:
    """Return the measurements of the whole and, if there are several structures, the size of each under its name."""
    structure_rows = report.rows()
    keys = [key for key in structure_rows[0] if key not in _IDENTITY_KEYS]
    size_key = "area_mm2" if report.is_2d else "volume_ml"
    if report.tissue:
        cells: ResultRow = {size_key: report.total.area_mm2 if report.is_2d else report.total.volume_ml}
    else:
        cells = {key: structure_rows[-1][key] for key in keys if key != "fraction"}
    if len(structure_rows) > 1:
        for structure_row in structure_rows[: len(report.structures)]:
            prefix = _format_column_name(classes[structure_row["value"]])
            cells |= {
                f"{prefix}_{key}": structure_row[key] for key in (size_key, "fractional_ml", "fraction") if key in keys
            }
    return cells


def _build_brain_cells(report: Report) -> ResultRow:
    cells: ResultRow = {"intracranial_ml": report.intracranial_ml, "brain_ml": report.brain_ml}
    if report.abnormal_ml is not None:
        cells["abnormal_ml"] = report.abnormal_ml
    if report.lesion_ml is not None:
        cells["lesion_ml"] = report.lesion_ml
    for region in report.regions:
        name = _format_column_name(region.name)
        if region.left_ml is not None:
            cells |= {f"left_{name}_ml": region.left_ml, f"right_{name}_ml": region.right_ml}
        elif region.volume_ml is not None:
            cells[f"{name}_ml"] = region.volume_ml
    for channel in report.details["channels"]:
        if "moved_mm" in channel:
            cells |= {f"channel_{channel['channel']}_{key}": channel[key] for key in ("moved_mm", "turned_degrees")}
    return cells | report.details["quality"]


def _format_column_name(name: str) -> str:
    return "_".join(split_words(name))

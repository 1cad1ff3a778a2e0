"""`spaem batch` with the panel's method, prior and settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from slicer.i18n import tr as _

from spaem.core.execution import ProgressCallback
from spaem.pipeline import get_method
from SpAEMCommonLib import priors, tables
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic.parameters import Parameters
from SpAEMSegmentLib.logic.scene_keys import BATCH_TABLE_ROLE
from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic

if TYPE_CHECKING:
    from spaem.batch.run import BatchResult


def batchTask(
    logic: SpAEMSegmentLogic,
    source: Path,
    directory: Path,
    contrasts: tuple[str, ...] = ("t1",),
    dicom: bool = False,
    outputs: Sequence[str] = (),
    overrides: Mapping[str, object] | None = None,
) -> "Task[BatchResult]":
    """Run the cases in `source` into `directory`, and add the table to the scene. `overrides` replace some settings."""
    from spaem.batch import find_jobs, run_batch

    parameters = logic.parameters
    method, readPrior = get_method(parameters.method), priors.createPriorReader(parameters.prior)
    values = parameters.settings.to_dict() | ({"view": None} if parameters.pair else {})  # It orders this pair only.
    settings = method.with_contrasts(method.settings.from_dict({**values, **(overrides or {})}), contrasts)

    def work(progress: ProgressCallback) -> "BatchResult":
        progress(0, "Finding the cases")
        command = method.command
        jobs = find_jobs(command, source, directory, getattr(settings, "contrast", ()))
        return run_batch(
            command, jobs, directory, settings, readPrior(), dicom=dicom, outputs=outputs, progress=progress
        )

    def finish(batch: "BatchResult") -> "BatchResult":
        updateBatchTable(parameters, batch.rows)
        return batch

    return Task(work, finish)


def updateBatchTable(parameters: Parameters, rows: Sequence[Mapping[str, object]]) -> None:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [[_formatCell(row.get(heading)) for heading in headings] for row in rows]
    owner = parameters.requireNode(shared=True)
    tables.updateTable(owner, BATCH_TABLE_ROLE, _("SpAEM batch results"), [headings, *cells])


def _formatCell(value: object) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

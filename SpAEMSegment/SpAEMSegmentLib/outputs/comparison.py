"""A result compared with the reference segmentation in `parameters.reference`."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.files.cases import map_reference_values
from spaem.measure import Comparison, compare
from spaem.outline.scoring import compute_dice_by_alpha
from SpAEMCommonLib import nodes, segments, tables
from SpAEMCommonLib.slicer_types import ChartNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic.fitting import CachedFit
from SpAEMSegmentLib.logic.scene_keys import COMPARISON_ROLE, PLOT_ROLE
from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic

if TYPE_CHECKING:
    from spaem.outline import OutlineFit

_PLOTTED_ALPHAS = np.linspace(0, 1, 21).tolist()


def comparisonTask(logic: SpAEMSegmentLogic) -> Task[Comparison]:
    """Compute the Dice and the surface distances of the result as it now stands."""
    result, measureResult = logic.requireResult(), logic.prepareMeasurement()
    labels, reference, axes = result.getLabels(), _readReference(logic), result.axes

    def work(progress: ProgressCallback) -> Comparison:
        progress(0.5, "Comparing")
        withheldReason = next((flag.message for flag in measureResult().report.flags if flag.withholds), "")
        return compare(replace(labels, uncalibrated=withheldReason), reference, axes)

    def finish(comparison: Comparison) -> Comparison:
        if result is logic.result:
            name = _("{name} comparison").format(name=result.record.name)
            table = tables.updateTable(result.node, COMPARISON_ROLE, name, comparison.to_table())
            nodes.moveToSameParent(table, result.node)
        return comparison

    return Task(work, finish)


def dicePlotTask(logic: SpAEMSegmentLogic) -> Task[ChartNode]:
    """Plot the Dice that each α would give."""
    reference = _readReference(logic)

    def work(cachedFit: CachedFit, progress: ProgressCallback) -> list[float]:
        referenceOnScan = resample(reference, cachedFit.image, nearest=True)
        return compute_dice_by_alpha(cast("OutlineFit", cachedFit.fit), referenceOnScan, _PLOTTED_ALPHAS, progress)

    def finish(cachedFit: CachedFit, scores: list[float]) -> ChartNode:
        owner, title = logic.parameters.requireNode(shared=False), _("{name}: Dice against α")
        title = title.format(name=cachedFit.image.name)
        return tables.updateDicePlot(owner, PLOT_ROLE, title, _PLOTTED_ALPHAS, {"Dice": scores})

    return logic.createFitTask(work, finish)


def getReferenceSegments(logic: SpAEMSegmentLogic) -> dict[str, int] | None:
    """Return the label value of each reference segment to compare with, by ID, or None for a labelmap.

    These are the segments that have the result's names or, if there are none, the visible segments.
    """
    node, classes = logic.parameters.reference, logic.requireResult().classes
    if not node or node.IsA("vtkMRMLVolumeNode"):
        return None
    names, values = segments.getSegmentNames(node), segments.getSegmentValues(node)
    if resultValues := map_reference_values({values[segmentId]: name for segmentId, name in names.items()}, classes):
        return {segmentId: resultValues[value] for segmentId, value in values.items() if resultValues[value]}
    display = node.GetDisplayNode()
    visibleIds = [segmentId for segmentId in names if not display or display.GetSegmentVisibility(segmentId)]
    return dict.fromkeys(visibleIds, 1) if len(classes) == 1 else segments.getSegmentValues(node, visibleIds)


def _readReference(logic: SpAEMSegmentLogic) -> Image:
    if not (reference := logic.parameters.reference):
        raise InputError(_("Choose a reference"))
    return segments.labelsFromNode(reference, getReferenceSegments(logic))

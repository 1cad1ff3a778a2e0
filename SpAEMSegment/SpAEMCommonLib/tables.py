"""Table and plot nodes. An owner node refers to each under a role, so that an update reuses the same node."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import slicer
import vtk
from slicer.i18n import tr as _

from SpAEMCommonLib import nodes
from SpAEMCommonLib.slicer_types import ChartNode, Node, TableNode

_SERIES_ROLE = "SpAEM.Series"
_TABLE_ROLE = "SpAEM.Table"
_SERIES_COLOURS = ((0.0, 0.45, 0.7), (0.84, 0.37, 0.0), (0.0, 0.62, 0.45), (0.8, 0.47, 0.65))


def getOrCreateOwnedNode(owner: Node, role: str, className: str, name: str) -> Any:
    """Return the node that `owner` refers to as `role`, after adding one of `className` if there is none."""
    if not owner.GetNodeReference(role):
        owner.SetNodeReferenceID(role, nodes.addNode(className, name).GetID())
    return owner.GetNodeReference(role)


def updateTable(owner: Node, role: str, name: str, rows: Sequence[Sequence[object]]) -> TableNode:
    """Fill a locked table with `rows`, the first of which holds the headings. A column without strings is numeric."""
    node = getOrCreateOwnedNode(owner, role, "vtkMRMLTableNode", name)
    table = vtk.vtkTable()
    for heading, *cells in zip(*rows, strict=True):
        isText = any(isinstance(cell, str) for cell in cells)
        column = vtk.vtkStringArray() if isText else vtk.vtkDoubleArray()
        column.SetName(heading)
        for cell in cells:
            column.InsertNextValue(str(cell) if isText else cell)
        table.AddColumn(column)
    with slicer.util.NodeModify(node):
        node.SetUseColumnTitleAsColumnHeader(True)
        node.SetLocked(True)
        node.SetAndObserveTable(table)
    return node


def updatePlot(
    owner: Node,
    role: str,
    title: str,
    axes: tuple[str, str],
    x: Sequence[float],
    curves: Mapping[str, Sequence[float]],
    dotted: Collection[str] = (),
) -> ChartNode:
    """Plot each of `curves` against `x`: as a line, or as markers if it is in `dotted`. `axes` are the axis titles."""
    chart = getOrCreateOwnedNode(owner, role, "vtkMRMLPlotChartNode", title)
    table = updateTable(chart, _TABLE_ROLE, title, [[axes[0], *curves], *zip(x, *curves.values(), strict=True)])
    chart.RemoveAllPlotSeriesNodeIDs()
    for series in _getSeriesNodes(chart):
        slicer.mrmlScene.RemoveNode(series)
    for index, name in enumerate(curves):
        series = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLPlotSeriesNode", name)
        series.SetPlotType(series.PlotTypeScatter)
        if name in dotted:
            series.SetLineStyle(series.LineStyleNone)
            series.SetMarkerStyle(series.MarkerStyleCircle)
        elif dotted:
            series.SetMarkerStyle(series.MarkerStyleNone)
        series.SetXColumnName(axes[0])
        series.SetYColumnName(name)
        series.SetColor(*_SERIES_COLOURS[index % len(_SERIES_COLOURS)])
        series.SetAndObserveTableNodeID(table.GetID())
        chart.AddAndObservePlotSeriesNodeID(series.GetID())
        chart.AddNodeReferenceID(_SERIES_ROLE, series.GetID())
    # The font of Slicer's plots has no Greek letters.
    chart.SetTitle(title.replace("α", "alpha"))
    chart.SetXAxisTitle(axes[0].replace("α", "alpha"))
    chart.SetYAxisTitle(axes[1])
    chart.SetLegendVisibility(len(curves) > 1)
    return chart


def updateDicePlot(
    owner: Node, role: str, title: str, alphas: Sequence[float], curves: Mapping[str, Sequence[float]]
) -> ChartNode:
    """Plot the Dice coefficients in `curves` against `alphas`."""
    chart = updatePlot(owner, role, title, (_("Trust in prior (α)"), _("Dice")), alphas, curves)
    chart.SetLegendFontSize(12)
    chart.YAxisRangeAutoOff()
    chart.SetYAxisRange(0, 1)
    return chart


def removePlot(owner: Node, role: str) -> None:
    """Remove the chart that `owner` refers to as `role`, with its series and its table."""
    if chart := owner.GetNodeReference(role):
        for node in filter(None, (*_getSeriesNodes(chart), chart.GetNodeReference(_TABLE_ROLE), chart)):
            slicer.mrmlScene.RemoveNode(node)


def showPlot(chart: ChartNode) -> None:
    slicer.modules.plots.logic().ShowChartInLayout(chart)


def restorePlots() -> None:
    """Add the series back to each chart. Call this after a scene loads, when an open plot view has removed them."""
    for chart in slicer.util.getNodesByClass("vtkMRMLPlotChartNode"):
        for series in _getSeriesNodes(chart):
            if not chart.HasPlotSeriesNodeID(series.GetID()):
                chart.AddAndObservePlotSeriesNodeID(series.GetID())


def _getSeriesNodes(chart: ChartNode) -> list[Node]:
    indices = range(chart.GetNumberOfNodeReferences(_SERIES_ROLE))
    return list(filter(None, (chart.GetNthNodeReference(_SERIES_ROLE, index) for index in indices)))

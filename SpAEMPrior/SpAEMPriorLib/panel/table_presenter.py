"""Rows of text in a QTableWidget."""

import html
from collections.abc import Sequence
from typing import NamedTuple

import qt

from SpAEMCommonLib.slicer_types import QtObject, Widget
from SpAEMCommonLib.widgets import WARNING_COLOUR


class TableRow(NamedTuple):
    """`isChecked` is the state of a check box in the first cell, or None for no check box."""

    cells: tuple[str, ...]
    warning: bool = False
    isChecked: bool | None = None
    toolTip: str = ""


class TablePresenter:
    """Updates only the rows that change, which preserves the selection and the scroll position."""

    def __init__(self, table: Widget) -> None:
        self._table, self._rows = table, list[TableRow]()
        # With automatic resizing, the header would measure every row again for each cell that is set.
        self._resizeTimer = qt.QTimer(table)
        self._resizeTimer.setSingleShot(True)
        self._resizeTimer.connect("timeout()", lambda: table.resizeRowsToContents())
        table.horizontalHeader().connect("sectionResized(int,int,int)", lambda: self._resizeTimer.start(0))

    def setRows(self, rows: Sequence[TableRow]) -> None:
        table, changed = self._table, list(rows) != self._rows
        table.rowCount = len(rows)
        for index, row in enumerate(rows):
            if self._rows[index : index + 1] != [row]:
                for column in range(len(row.cells)):
                    table.setItem(index, column, _createItem(row, column))
        self._rows = list(rows)
        if changed:
            self._resizeTimer.start(0)
            lineHeight, lastColumn = table.fontMetrics().height(), table.columnCount - 1
            for column in range(lastColumn):
                table.resizeColumnToContents(column)
                table.setColumnWidth(column, min(table.columnWidth(column), 10 * lineHeight))
            # The last column stretches to fill the table, and this is its minimum width.
            table.setColumnWidth(lastColumn, 4 * lineHeight)

    def getSelectedRows(self) -> list[int]:
        return sorted({index.row() for index in self._table.selectionModel().selectedRows()})


def _createItem(row: TableRow, column: int) -> QtObject:
    item = qt.QTableWidgetItem(row.cells[column])
    item.setToolTip("".join(f"<p>{html.escape(line)}</p>" for line in (row.toolTip or row.cells[0]).splitlines()))
    if row.warning:
        item.setForeground(qt.QBrush(qt.QColor(WARNING_COLOUR)))
    if row.isChecked is not None and not column:
        item.setCheckState(qt.Qt.Checked if row.isChecked else qt.Qt.Unchecked)
    return item

"""The review layout: every slice of the gland at once, beside one large view."""

import math
from dataclasses import dataclass

import numpy as np
import qt
import slicer
from slicer.i18n import tr as _
from slicer.util import VTKObservationMixin

from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.editing.ends import find_labelled_slices, find_long_axis
from spaem.pictures import png_bytes
from spaem.pictures.sections import render_sections
from SpAEMCommonLib import event_filters, nodes
from SpAEMCommonLib.base_panel import PanelContext
from SpAEMCommonLib.slicer_types import SliceNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.interaction import navigation, slice_views
from SpAEMSegmentLib.panel.changes import Change
from SpAEMSegmentLib.panel.controller import SegmentController

_MAX_TILE_COUNT = 64  # More tiles would be too small to judge, so slices are skipped evenly.
_END_MARGIN_MM = 4  # Beyond each end, to show whether the gland continues.
_CAPTION_HEIGHT_PX, _GAP_PX, _MIN_TILE_SIZE_PX = 22, 6, 72
_WINDOW_WIDTH_FRACTION = 0.4
_REDRAW_CHANGES = Change.RESULT | Change.SEGMENTS | Change.VISIBILITY | Change.CANCELLATION


@dataclass(frozen=True)
class _Tile:
    png: bytes
    caption: str
    centerRas: np.ndarray


class SliceGallery(VTKObservationMixin):
    def __init__(self, context: PanelContext, controller: SegmentController) -> None:
        super().__init__()
        self._context, self._controller = context, controller
        self.tiles, self._dock = qt.QListWidget(), qt.QDockWidget(_("All slices, from apex to base"))
        self.tiles.viewMode, self.tiles.movement = qt.QListView.IconMode, qt.QListView.Static
        self.tiles.resizeMode, self.tiles.styleSheet = qt.QListView.Adjust, "background: black; color: white"
        self.tiles.connect("currentRowChanged(int)", self._onTileSelected)
        self._resizeFilter = event_filters.EventFilter(self.tiles, qt.QEvent.Resize, self._onResized)
        self.tiles.installEventFilter(self._resizeFilter)
        self._dock.objectName, self._dock.features = "SpAEMGallery", qt.QDockWidget.DockWidgetMovable
        self._dock.setWidget(self.tiles)
        self._previousLayout: int | None = None
        self._centersRas: list[np.ndarray] = []
        self._sliceNode: SliceNode | None = None
        self._isStale = self._needsZoom = False

    def refresh(self, changes: Change, isShown: bool) -> None:
        """The gallery stays open, and empty, for a scan that has no result yet."""
        if isShown and self._previousLayout is None:
            self._open()
        elif not isShown and self._previousLayout is not None:
            self._restoreLayout()
        if Change.RESULT in changes:
            self._setTiles([], 0)
        self._isStale |= bool(changes & _REDRAW_CHANGES)
        if isShown and self._isStale and not self._controller.isBusy:
            self._isStale = False
            self._context.runner.submit(self._createRenderTask, quiet=True)

    def close(self) -> None:
        self.refresh(Change.NONE, False)
        self._dock.deleteLater()

    def _onResized(self, *_event: object) -> None:
        self._isStale = True
        self._context.scheduleRefresh()

    def _open(self) -> None:
        window, result = slicer.util.mainWindow(), self._controller.logic.result
        self._previousLayout, self._isStale = slicer.app.layoutManager().layout, True
        window.addDockWidget(qt.Qt.RightDockWidgetArea, self._dock)
        self._dock.show()
        window.resizeDocks([self._dock], [round(_WINDOW_WIDTH_FRACTION * window.width)], qt.Qt.Horizontal)
        self._showSingleView(result.axes if result else None)

    def _showSingleView(self, axes: np.ndarray | None) -> None:
        layouts = slicer.vtkMRMLLayoutNode
        name = "Red" if axes is None else slice_views.findSliceNodeByNormal(axes[:, 0]).GetLayoutName()
        layout = getattr(layouts, f"SlicerLayoutOneUp{name}SliceView", layouts.SlicerLayoutOneUpRedSliceView)
        slicer.app.layoutManager().setLayout(layout)
        self._needsZoom = True

    def _restoreLayout(self) -> None:
        self.removeObservers()
        self._setTiles([], 0)
        slicer.util.mainWindow().removeDockWidget(self._dock)
        slicer.app.layoutManager().setLayout(self._previousLayout)
        self._previousLayout = None
        qt.QTimer.singleShot(0, self._zoomView)  # Only then does the view have its new size.

    def _zoomView(self) -> None:
        if self._sliceNode:
            navigation.zoomToResult(self._sliceNode, self._controller.logic.result)

    def _createRenderTask(self) -> Task | None:
        result = self._controller.logic.result
        if self._previousLayout is None or not (result and result.volume) or (axes := result.axes) is None:
            return None
        sliceNode = slice_views.findSliceNodeByNormal(axes[:, 0])
        if not sliceNode.IsMappedInLayout():  # The previous scan's gland lay along another axis.
            self._showSingleView(axes)
        image, labels = nodes.imageFromVolume(result.volume), result.getLabels()
        colors, width, height = result.colors if result.visible else {}, self.tiles.width, self.tiles.height

        def work(progress: ProgressCallback) -> tuple[list[_Tile], int]:
            labelsOnScan = image.with_array(resample(labels, image, nearest=True))
            axis, indices, captions = _chooseSlices(labelsOnScan, axes)
            sizePx, centerIndex = _computeTileSize(len(indices), width, height), (np.array(image.shape) - 1) / 2
            centers = [image.to_ras(np.where(np.arange(3) == axis, index, centerIndex)) for index in indices]
            images = map(png_bytes, render_sections(image, labelsOnScan, axis, indices, sizePx, colors))
            return list(map(_Tile, images, captions, centers)), sizePx

        def finish(rendered: tuple[list[_Tile], int]) -> None:
            if self._previousLayout is None or result is not self._controller.logic.result:
                return
            self.removeObservers()
            self._sliceNode = sliceNode
            self.addObserver(sliceNode, "ModifiedEvent", self._selectTileInView)
            self._setTiles(*rendered)
            if self._needsZoom:
                self._needsZoom = False
                self._zoomView()
            self._selectTileInView()

        return Task(work, finish, [result.node, result.volume])

    def _setTiles(self, tiles: list[_Tile], sizePx: int) -> None:
        self._centersRas = []
        self.tiles.clear()
        self.tiles.iconSize = qt.QSize(sizePx, sizePx)
        self.tiles.gridSize = qt.QSize(sizePx + _GAP_PX, sizePx + _CAPTION_HEIGHT_PX)
        for tile in tiles:
            pixmap, icon = qt.QPixmap(), qt.QIcon()
            pixmap.loadFromData(qt.QByteArray(tile.png))
            for mode in (qt.QIcon.Normal, qt.QIcon.Selected):  # Otherwise Qt tints the selected tile.
                icon.addPixmap(pixmap, mode)
            self.tiles.addItem(qt.QListWidgetItem(icon, tile.caption))
        self._centersRas = [tile.centerRas for tile in tiles]

    def _onTileSelected(self, row: int) -> None:
        if self._sliceNode and 0 <= row < len(self._centersRas):
            self._sliceNode.JumpSliceByOffsetting(*self._centersRas[row])

    def _selectTileInView(self, *_event: object) -> None:
        if self._sliceNode and (centers := self._centersRas):
            plane, wasBlocked = slice_views.getPlane(self._sliceNode), self.tiles.blockSignals(True)
            distances = np.abs((centers - plane[:, 3]) @ plane[:, 2])
            stepMm = np.linalg.norm(centers[0] - centers[-1]) / max(len(centers) - 1, 1)
            self.tiles.currentRow = int(distances.argmin()) if distances.min() <= stepMm / 2 else -1
            self.tiles.blockSignals(wasBlocked)


def _chooseSlices(labels: Image, axes: np.ndarray) -> tuple[int, list[int], list[str]]:
    """Return the array axis along the gland, and the index and caption of each slice to show, from the apex."""
    axis, isApexFirst = find_long_axis(labels, axes)
    labelled, margin = find_labelled_slices(labels, axis).tolist(), math.ceil(_END_MARGIN_MM / labels.spacing[axis])
    start, stop = 0, labels.shape[axis]
    if labelled:
        start, stop = max(labelled[0] - margin, start), min(labelled[-1] + margin + 1, stop)
    ends = (labelled[0], labelled[-1])[:: 1 if isApexFirst else -1] if len(labelled) > 1 else ()
    endNames = dict(zip(ends, (_("Apex"), _("Base")), strict=False))
    indices = sorted({*range(start, stop, math.ceil((stop - start) / _MAX_TILE_COUNT)), *ends}, reverse=not isApexFirst)
    return axis, indices, [f"{index + 1} {endNames.get(index, '')}".strip() for index in indices]


def _computeTileSize(tileCount: int, widthPx: int, heightPx: int) -> int:
    """Return the largest size in pixels at which all tiles fit, with room for a scroll bar."""
    sizes = (
        min(
            (widthPx - 4 * _GAP_PX) // columnCount - _GAP_PX,
            (heightPx - _GAP_PX) // math.ceil(tileCount / columnCount) - _CAPTION_HEIGHT_PX,
        )
        for columnCount in range(1, tileCount + 1)
    )
    return max(*sizes, _MIN_TILE_SIZE_PX)

"""Moves and zooms the slice views."""

import numpy as np
import slicer

from spaem.core.image import Image, find_bounding_region
from spaem.measure import Report
from SpAEMCommonLib import nodes
from SpAEMCommonLib.slicer_types import SliceNode, VolumeNode
from SpAEMSegmentLib.interaction import slice_views
from SpAEMSegmentLib.logic.result import Result

_ZOOM_MARGIN_MM = 18.0  # On each side of the gland: room for its neighbours and for the diameters' labels.


def jumpToPoint(pointRas: np.ndarray) -> None:
    for sliceNode in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
        sliceNode.JumpSliceByOffsetting(*pointRas)


def jumpToFrame(volume: VolumeNode, frameIndex: int) -> None:
    jumpToPoint(_getCenterVoxel(nodes.imageFromVolume(volume).cropped(np.s_[frameIndex : frameIndex + 1, :, :])))


def showResult(result: Result, report: Report) -> None:
    """Go to where the planes of a gland's diameters cross and zoom to it, or go to the centre of other labels."""
    block, axes = _cropToLabels(result), result.axes
    if report.views or not block:
        return
    if axes is not None and len(report.diameters) == 3:
        width, height = (np.mean(report.diameters[name].ends, axis=0) for name in ("width", "height"))
        jumpToPoint(width + axes[:, 2] * ((height - width) @ axes[:, 2]))
    else:
        jumpToPoint(_getCenterVoxel(block))
    if axes is not None:
        for sliceNode in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
            _zoomToBlock(sliceNode, block)


def zoomToResult(sliceNode: SliceNode, result: Result | None) -> None:
    """Fill the view with the gland or, without one, with the scan. The view stays on its slice."""
    if result and result.axes is not None and not result.montage and (block := _cropToLabels(result)):
        _zoomToBlock(sliceNode, block)
    else:
        slice_views.fitToBackground(sliceNode)


def _zoomToBlock(sliceNode: SliceNode, block: Image) -> None:
    plane, (columnCount, rowCount, _sliceCount) = slice_views.getPlane(sliceNode), sliceNode.GetDimensions()
    sizeMm = np.ptp(block.corners @ plane[:, :2], axis=0) + 2 * _ZOOM_MARGIN_MM
    pixelMm = max(sizeMm[0] / max(columnCount, 1), sizeMm[1] / max(rowCount, 1))
    with slicer.util.NodeModify(sliceNode):
        sliceNode.SetXYZOrigin(0, 0, 0)
        sliceNode.SetFieldOfView(pixelMm * columnCount, pixelMm * rowCount, sliceNode.GetFieldOfView()[2])
        sliceNode.JumpSliceByCentering(*(block.centre - plane[:, 2] * ((block.centre - plane[:, 3]) @ plane[:, 2])))


def _cropToLabels(result: Result) -> Image | None:
    labels = result.getLabels()
    return labels.cropped(find_bounding_region(labels.array)) if labels.array.any() else None


def _getCenterVoxel(block: Image) -> np.ndarray:
    return block.to_ras(np.array(block.shape) // 2)

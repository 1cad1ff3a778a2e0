"""Access to Slicer's slice views."""

import numpy as np
import slicer

from SpAEMCommonLib.slicer_types import SliceNode, VtkObject, Widget

ANNOTATION_COLOR = (0.45, 0.85, 1.0)


def getSliceWidgets() -> list[Widget]:
    manager = slicer.app.layoutManager()
    return [manager.sliceWidget(name) for name in manager.sliceViewNames()] if manager else []


def getRenderer(sliceView: Widget) -> VtkObject:
    return sliceView.interactor().GetRenderWindow().GetRenderers().GetFirstRenderer()


def getPlane(sliceNode: SliceNode) -> np.ndarray:
    """Return a (3, 4) matrix whose columns are the view's two directions, its normal and a point in it, in RAS."""
    return slicer.util.arrayFromVTKMatrix(sliceNode.GetSliceToRAS())[:3]


def getXyToRas(sliceNode: SliceNode) -> np.ndarray:
    """Return the (4, 4) matrix from the view's pixels to RAS."""
    return slicer.util.arrayFromVTKMatrix(sliceNode.GetXYToRAS())


def findSliceNodeByNormal(direction: np.ndarray) -> SliceNode:
    """Return the slice node whose normal is nearest to `direction`. Of several, prefer one that is in the layout."""
    sliceNodes = slicer.util.getNodesByClass("vtkMRMLSliceNode")
    return max(sliceNodes, key=lambda node: (round(abs(getPlane(node)[:, 2] @ direction), 2), node.IsMappedInLayout()))


def fitToBackground(sliceNode: SliceNode) -> None:
    """Show the whole scan, and stay on the same slice."""
    if logic := slicer.app.applicationLogic().GetSliceLogic(sliceNode):
        offset = logic.GetSliceOffset()
        logic.FitSliceToBackground()
        logic.SetSliceOffset(offset)

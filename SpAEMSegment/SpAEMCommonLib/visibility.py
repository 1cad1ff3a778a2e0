"""The scan that the views display, and the visibility of the results that belong to other scans."""

import slicer

from SpAEMCommonLib import segments
from SpAEMCommonLib.slicer_types import DisplayableNode, SliceCompositeNode, VolumeNode

SCAN_ROLE = "SpAEM.Scan"
"""The role by which a markup, model or map refers to the scan that it was made from."""
_AUTO_HIDDEN_ATTRIBUTE = "SpAEM.PutAway"


def getFirstSliceComposite() -> SliceCompositeNode:
    """Return the node that holds the layers of the first slice view."""
    return slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLSliceCompositeNode")


def getBackgroundVolume() -> VolumeNode | None:
    composite = getFirstSliceComposite()
    return slicer.mrmlScene.GetNodeByID(composite.GetBackgroundVolumeID() or "") if composite else None


def showOnlyResultsOf(scan: VolumeNode | None) -> None:
    """Hide the nodes that SpAEM made from other scans, and show those of `scan` that this function had hidden."""
    for node in slicer.util.getNodesByClass("vtkMRMLDisplayableNode"):
        if node.IsA("vtkMRMLVolumeNode") or not _isResultNode(node):
            continue
        if scan and _getScan(node) is scan:
            if node.GetAttribute(_AUTO_HIDDEN_ATTRIBUTE):
                setVisible(node, True)
        elif node.GetDisplayVisibility():
            node.SetAttribute(_AUTO_HIDDEN_ATTRIBUTE, "true")
            node.SetDisplayVisibility(False)


def setVisible(node: DisplayableNode, visible: bool) -> None:
    """Set the visibility explicitly, so that `showOnlyResultsOf` does not show a hidden `node` again."""
    node.RemoveAttribute(_AUTO_HIDDEN_ATTRIBUTE)
    node.SetDisplayVisibility(visible)


def _isResultNode(node: DisplayableNode) -> bool:
    if node.IsA("vtkMRMLSegmentationNode"):
        return bool(_getScan(node) or node.GetAttribute("SpAEM.Result")) and any(
            segmentId.startswith(segments.makeSegmentId("")) for segmentId in node.GetSegmentation().GetSegmentIDs()
        )
    return bool(node.GetNodeReference(SCAN_ROLE))


def _getScan(node: DisplayableNode) -> VolumeNode | None:
    isSegmentation = node.IsA("vtkMRMLSegmentationNode")
    return node.GetNodeReference(node.GetReferenceImageGeometryReferenceRole() if isSegmentation else SCAN_ROLE)

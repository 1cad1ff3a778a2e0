"""Removes nodes without leaving another volume over the slice views."""

import slicer

from SpAEMCommonLib.slicer_types import Node


def removeNode(node: Node) -> None:
    """If a view's foreground volume is simply removed, Slicer's selector puts another scan in its place."""
    for composite in slicer.util.getNodesByClass("vtkMRMLSliceCompositeNode"):
        if composite.GetForegroundVolumeID() == node.GetID():
            composite.SetForegroundVolumeID(None)
    slicer.mrmlScene.RemoveNode(node)

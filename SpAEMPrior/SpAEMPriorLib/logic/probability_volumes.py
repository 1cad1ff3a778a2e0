"""The scalar volumes that display a prior's atlas, one per class."""

import slicer
from slicer.i18n import tr as _

from spaem.prior import Prior
from SpAEMCommonLib import nodes, priors
from SpAEMCommonLib.slicer_types import ParameterNode, VolumeNode

_CLASS_ATTRIBUTE = "SpAEM.Class"


def findVolumes(priorNode: ParameterNode) -> dict[int, VolumeNode]:
    """Return the probability volumes of `priorNode` by label value."""
    return {
        int(volume.GetAttribute(_CLASS_ATTRIBUTE)): volume
        for volume in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
        if volume.GetNodeReference(priors.PRIOR_ATTRIBUTE) is priorNode and volume.GetAttribute(_CLASS_ATTRIBUTE)
    }


def addVolumes(priorNode: ParameterNode, prior: Prior) -> None:
    """Add the probability volumes that the scene lacks, and refill those that were saved without their voxels."""
    existingVolumes = findVolumes(priorNode)
    for value, image in prior.volumes().items():
        if value in existingVolumes and existingVolumes[value].GetImageData():
            continue
        # Slicer's Save names the file after the node, so the name says that the file is not the whole prior.
        name = _("{prior} - {label} (atlas only)").format(prior=priorNode.GetName(), label=prior.classes[value])
        volume = nodes.showProbability(
            existingVolumes.get(value) or nodes.addNode("vtkMRMLScalarVolumeNode", name), image
        )
        volume.SetAttribute(_CLASS_ATTRIBUTE, str(value))
        priors.linkToPrior(volume, priorNode)


def showVolume(volume: VolumeNode) -> None:
    """Show a probability volume in the slice views, with a colour legend."""
    slicer.util.setSliceViewerLayers(background=volume, foreground=None, label=None, fit=True)
    legend = slicer.vtkSlicerColorLogic.AddDefaultColorLegendDisplayNode(volume)
    legend.SetTitleText("")
    legend.SetLabelFormat("%.1f")
    legend.SetNumberOfLabels(3)
    legend.SetSize(0.1, 0.25)
    legend.SetPosition(1, 1)


def refreshLegends() -> None:
    """Update the legends. Slicer does so when the user changes a view's layers, but not when a module does."""
    for legend in slicer.util.getNodesByClass("vtkMRMLColorLegendDisplayNode"):
        volume = legend.GetDisplayableNode()
        if volume and volume.GetAttribute(_CLASS_ATTRIBUTE):
            legend.Modified()


def isInUse(priorNode: ParameterNode) -> bool:
    """Return whether another module references the prior or one of its probability volumes."""
    priorNodeIds = {node.GetID() for node in (priorNode, *findVolumes(priorNode).values())}
    return any(
        node.GetNodeReferenceID(node.GetNthNodeReferenceRole(roleIndex)) in priorNodeIds
        for node in slicer.util.getNodesByClass("vtkMRMLScriptedModuleNode")
        if node.GetAttribute("ModuleName") != "SpAEMPrior"
        for roleIndex in range(node.GetNumberOfNodeReferenceRoles())
    )


def removePrior(priorNode: ParameterNode) -> None:
    """Remove the prior's node and its probability volumes from the scene."""
    for volume in findVolumes(priorNode).values():
        displayNodes = [volume.GetNthDisplayNode(index) for index in range(volume.GetNumberOfDisplayNodes())]
        for node in (volume, *displayNodes, volume.GetStorageNode()):
            if node and node.GetScene():
                slicer.mrmlScene.RemoveNode(node)
    slicer.mrmlScene.RemoveNode(priorNode)

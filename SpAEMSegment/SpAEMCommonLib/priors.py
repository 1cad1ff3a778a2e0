"""Priors as nodes. The whole model is a parameter of its node, so that it is saved in the scene file itself."""

import base64
import functools
import zlib
from collections.abc import Callable
from typing import cast

import slicer

from spaem.prior import Prior
from SpAEMCommonLib import nodes
from SpAEMCommonLib.slicer_types import Node, NodeSelector, ParameterNode, VolumeNode

PRIOR_ATTRIBUTE = "SpAEM.Prior"
"""The attribute that holds a prior node's checksum, and the role by which a probability volume refers to that node."""
_PRIOR_CLASS = "vtkMRMLScriptedModuleNode"


def addPrior(prior: Prior, name: str) -> ParameterNode:
    return addPriorBytes(prior.to_bytes(), name)


def addPriorBytes(content: bytes, name: str) -> ParameterNode:
    """Add a node that holds `content`, the bytes of a prior file."""
    node = slicer.vtkMRMLScriptedModuleNode()
    node.SetName(nodes.generateUniqueName(name))
    node.HideFromEditorsOff()
    node.SetAttribute(PRIOR_ATTRIBUTE, f"{zlib.crc32(content):08x}")
    node.SetParameter("Model", base64.b64encode(content).decode())
    return slicer.mrmlScene.AddNode(node)


def linkToPrior(volume: VolumeNode, priorNode: ParameterNode) -> None:
    """Make `volume`, which displays a prior, select the whole model in `priorNode` when it is chosen as the prior."""
    volume.SetNodeReferenceID(PRIOR_ATTRIBUTE, priorNode.GetID())


def getPriorBytes(node: Node) -> bytes | None:
    """Return the prior file that `node` holds or is linked to, or None for a plain volume."""
    priorNode = node.GetNodeReference(PRIOR_ATTRIBUTE) or node
    return base64.b64decode(priorNode.GetParameter("Model")) if priorNode.IsA(_PRIOR_CLASS) else None


def priorFromNode(node: Node) -> Prior:
    """Return the prior of a prior node, of a volume that is linked to one, or of any volume of probabilities."""
    return _copyPrior(node)()


def createPriorReader(node: Node | None) -> Callable[[], Prior | None]:
    """Copy the data of `node` now, and return a thread-safe function that parses it as `priorFromNode` does."""
    return _copyPrior(node) if node else lambda: None


def addPriorFilter(selector: NodeSelector) -> None:
    """Make `selector` list only those scripted module nodes that are priors."""
    selector.addAttribute(_PRIOR_CLASS, PRIOR_ATTRIBUTE)


def _copyPrior(node: Node) -> Callable[[], Prior]:
    if content := getPriorBytes(node):
        return functools.partial(Prior.from_bytes, content, node.GetName())
    return functools.partial(Prior.from_volume, nodes.imageFromVolume(cast(VolumeNode, node)))

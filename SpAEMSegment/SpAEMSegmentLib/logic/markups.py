"""The box, the edge points and the urethra's points: creating them, and letting the user place them."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import slicer
from slicer.i18n import tr as _

from spaem.core.image import Image, find_bounding_region
from spaem.measure.extent import compute_extent_along_axes
from SpAEMCommonLib import nodes, visibility
from SpAEMCommonLib.slicer_types import MarkupsNode, RoiNode, VolumeNode
from SpAEMSegmentLib.logic.parameters import Parameters
from SpAEMSegmentLib.logic.scene_keys import BOX_DEPTH_ATTRIBUTE

_BEING_DRAWN = "null"
_PROMPT_COLOR = (1.0, 0.85, 0.2)
_URETHRA_COLOR = (1.0, 0.55, 0.9)
_MIN_MOVE_MM = 0.01


@dataclass(frozen=True)
class BoxGeometry:
    size: tuple[float, float, float]
    objectToNode: list[list[float]]


@dataclass(frozen=True)
class PromptGeometry:
    """In each node's own coordinates, so a transform of the scan together with its markups does not change it."""

    boxes: list[BoxGeometry]
    points: list[tuple[float, ...]]


@dataclass(frozen=True)
class PromptState:
    geometry: PromptGeometry
    boxDepthAttributes: list[str | None]


def addBox(parameters: Parameters) -> RoiNode:
    box = _addNode("vtkMRMLMarkupsROINode", _("{name} box"), parameters.requireVolume(), _PROMPT_COLOR)
    box.GetDisplayNode().SetFillVisibility(False)
    box.GetDisplayNode().SetTranslationHandleVisibility(False)
    parameters.box = box
    return box


def addPoints(parameters: Parameters) -> MarkupsNode:
    points = _addNode("vtkMRMLMarkupsFiducialNode", _("{name} edge points"), parameters.requireVolume(), _PROMPT_COLOR)
    parameters.points = points
    return points


def addUrethraPoints(parameters: Parameters) -> MarkupsNode:
    points = _addNode("vtkMRMLMarkupsFiducialNode", _("{name} urethra"), parameters.requireVolume(), _URETHRA_COLOR)
    parameters.urethraPoints = points
    return points


def removeBoxes(parameters: Parameters) -> None:
    for box in parameters.boxes:
        stopPlacing(box)
        slicer.mrmlScene.RemoveNode(box)


def startDrawingBox(parameters: Parameters) -> None:
    """Start a box that replaces the last one. In a pair, both are kept until the new box's still is known."""
    if parameters.pair:
        parameters.earlierBoxes = list(parameters.boxes)
    else:
        removeBoxes(parameters)
    box = addBox(parameters)
    box.SetAttribute(BOX_DEPTH_ATTRIBUTE, _BEING_DRAWN)
    startPlacing(box, isPersistent=False)


def removeSupersededBoxes(parameters: Parameters) -> None:
    """Keep only the newest box in each still of a pair."""
    pair, earlierBoxes = parameters.pair, parameters.earlierBoxes
    if not (pair and earlierBoxes) or isPlacing(parameters.box):
        return
    volume = parameters.requireVolume()
    worldToIndex = np.linalg.inv(nodes.getWorldMatrix(volume) @ nodes.getIjkToRas(volume))[2::-1]
    centers = {box: roiAxes[0] for box in parameters.boxes if (roiAxes := nodes.getRoiAxes(box))}
    newestBySide = {pair.montage.get_side(worldToIndex @ [*center, 1]): box for box, center in centers.items()}
    for box in set(earlierBoxes) - set(newestBySide.values()):
        slicer.mrmlScene.RemoveNode(box)


def initializeBoxDepth(box: RoiNode | None, getOutline: Callable[[], tuple[Image, bool] | None]) -> None:
    """Give a box that has just been drawn the depth of the current outline: two clicks in a slice define no depth.

    `getOutline` returns the labels, if any, and whether their size is reported. If not, the depth is a placeholder.
    """
    if not (box and box.GetAttribute(BOX_DEPTH_ATTRIBUTE) == _BEING_DRAWN and (roiAxes := nodes.getRoiAxes(box))):
        return
    center, halfEdges = roiAxes
    sliceNodes = slicer.util.getNodesByClass("vtkMRMLSliceNode")
    planes = [slicer.util.arrayFromVTKMatrix(node.GetSliceToRAS())[:3] for node in sliceNodes] or [np.eye(4)[:3]]
    normal = min(planes, key=lambda plane: abs((center - plane[:, 3]) @ plane[:, 2]))[:, 2]
    axis = int(np.argmax(np.abs(normal @ halfEdges) / np.maximum(box.GetSize(), 1e-6)))
    labels, isReported = getOutline() or (None, False)
    hasDepth = labels is not None and _copyDepth(box, axis, labels) and isReported
    box.SetAttribute(BOX_DEPTH_ATTRIBUTE, None if hasDepth else json.dumps([axis, *_getFacePositions(box, axis)]))


def hasPlaceholderDepth(box: RoiNode | None) -> bool:
    """Return True until the user has moved both faces of a placeholder depth, other than by moving the whole box."""
    if not (box and (placeholder := json.loads(box.GetAttribute(BOX_DEPTH_ATTRIBUTE) or "null"))):
        return False
    startShift, stopShift = _getFacePositions(box, placeholder[0]) - placeholder[1:]
    return bool(min(abs(startShift), abs(stopShift), abs(stopShift - startShift)) < _MIN_MOVE_MM)


def startPlacing(node: MarkupsNode, isPersistent: bool) -> None:
    application = slicer.app.applicationLogic()
    interaction, selection = application.GetInteractionNode(), application.GetSelectionNode()
    interaction.SwitchToViewTransformMode()  # First, because Slicer ends place mode when it discards a half-drawn box.
    node.SetDisplayVisibility(True)
    selection.SetReferenceActivePlaceNodeClassName(node.GetClassName())
    selection.SetActivePlaceNodeID(node.GetID())
    interaction.SetPlaceModePersistence(isPersistent)
    interaction.SetCurrentInteractionMode(interaction.Place)


def stopPlacing(*candidates: MarkupsNode | None) -> None:
    if any(map(isPlacing, candidates)):
        slicer.app.applicationLogic().GetInteractionNode().SwitchToViewTransformMode()


def togglePlacing(points: MarkupsNode) -> bool:
    """Start or stop placing `points`, and return True if placing has started."""
    if isPlacing(points):
        stopPlacing(points)
        return False
    startPlacing(points, isPersistent=True)
    return True


def isPlacing(node: MarkupsNode | None) -> bool:
    application = slicer.app.applicationLogic()
    interaction, activeId = application.GetInteractionNode(), application.GetSelectionNode().GetActivePlaceNodeID()
    return bool(node and interaction.GetCurrentInteractionMode() == interaction.Place and activeId == node.GetID())


def getLocalGeometry(parameters: Parameters) -> PromptGeometry:
    boxes = [
        BoxGeometry(box.GetSize(), slicer.util.arrayFromVTKMatrix(box.GetObjectToNodeMatrix()).tolist())
        for box in filter(nodes.getRoiAxes, parameters.boxes)
    ]
    if not (points := parameters.points):
        return PromptGeometry(boxes, [])
    return PromptGeometry(
        boxes, [tuple(points.GetNthControlPointPosition(n)) for n in nodes.getDefinedPointIndices(points)]
    )


def captureState(parameters: Parameters) -> PromptState:
    depths = [box.GetAttribute(BOX_DEPTH_ATTRIBUTE) for box in filter(nodes.getRoiAxes, parameters.boxes)]
    return PromptState(getLocalGeometry(parameters), depths)


def restoreState(parameters: Parameters, state: PromptState) -> None:
    current, boxes = captureState(parameters), state.geometry.boxes
    hasSameNodes = len(boxes) == len(current.geometry.boxes) == len(parameters.boxes)  # One may be half drawn.
    if not hasSameNodes:
        removeBoxes(parameters)
        for _geometry in boxes:
            parameters.earlierBoxes = list(parameters.boxes)
            addBox(parameters)
    if not hasSameNodes or boxes != current.geometry.boxes or state.boxDepthAttributes != current.boxDepthAttributes:
        for box, geometry, depth in zip(parameters.boxes, boxes, state.boxDepthAttributes, strict=True):
            with slicer.util.NodeModify(box):
                box.SetAttribute(BOX_DEPTH_ATTRIBUTE, depth)
                box.SetAndObserveObjectToNodeMatrix(slicer.util.vtkMatrixFromArray(np.array(geometry.objectToNode)))
                box.SetSize(geometry.size)
    if state.geometry.points != current.geometry.points:
        points = parameters.points or addPoints(parameters)
        with slicer.util.NodeModify(points):
            points.RemoveAllControlPoints()
            for position in state.geometry.points:
                points.AddControlPoint(*position)


def _copyDepth(box: RoiNode, axis: int, labels: Image) -> bool:
    """Fit `box` to `labels` along its `axis` and return True, if its centre lies within their extent."""
    if not labels.array.any():
        return False
    objectToWorld = slicer.util.arrayFromVTKMatrix(box.GetObjectToWorldMatrix())[:3]
    scales, center = np.linalg.norm(objectToWorld[:, :3], axis=0), objectToWorld[:, 3]
    axes, block = objectToWorld[:, :3] / scales, labels.cropped(find_bounding_region(labels.array))
    starts, stops = compute_extent_along_axes(block.with_array(block.array != 0), axes) - center @ axes
    if (starts > 0).any() or (stops < 0).any():
        return False
    size = list(box.GetSize())
    size[axis] = (stops - starts)[axis] / scales[axis]
    with slicer.util.NodeModify(box):
        box.SetCenterWorld(center + axes[:, axis] * (starts + stops)[axis] / 2)
        box.SetSize(size)
    return True


def _getFacePositions(box: RoiNode, axis: int) -> np.ndarray:
    matrix = slicer.util.arrayFromVTKMatrix(box.GetObjectToNodeMatrix())[:3]
    return matrix[:, axis] @ matrix[:, 3] + box.GetSize()[axis] * np.array([-0.5, 0.5])


def _addNode(className: str, nameTemplate: str, volume: VolumeNode, color: tuple[float, ...]) -> RoiNode:
    node = nodes.addNode(className, nameTemplate.format(name=volume.GetName()))
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetPointLabelsVisibility(False)
    node.GetDisplayNode().SetPropertiesLabelVisibility(False)
    node.GetDisplayNode().SetSelectedColor(*color)
    if nodes.getWorldMatrix(volume) is not None:
        node.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    node.SetNodeReferenceID(visibility.SCAN_ROLE, volume.GetID())
    nodes.moveToSameParent(node, volume)
    return node

"""Turns MRML events into named changes of the selected scan and its result."""

from collections.abc import Callable
from enum import Flag, auto
from functools import partial

import slicer
import vtk

from SpAEMCommonLib.slicer_types import Node, VtkObject
from SpAEMCommonLib.stored_values import VALUE_CHANGED_EVENT
from SpAEMSegmentLib.logic.fitting import getInputNodes
from SpAEMSegmentLib.logic.parameters import Parameters
from SpAEMSegmentLib.logic.result import APPROVAL_MODIFIED_EVENT, LABELS_MODIFIED_EVENT


class Change(Flag):
    NONE = 0
    SCAN = auto()
    """Another scan or method is selected."""
    RESULT = auto()
    """Another result, or none, is selected."""
    INPUTS = auto()
    """A scan, prior or mask was replaced or modified."""
    SETTINGS = auto()
    PROMPTS = auto()
    """A box or the edge points."""
    FIT = auto()
    SEGMENTS = auto()
    """The voxels, names or colours of the result's segments."""
    STRUCTURE_INPUTS = auto()
    """The urethra's points or diameter, or the target volume's margins."""
    PSA = auto()
    APPROVAL = auto()
    REPORT = auto()
    """A measurement has finished."""
    REFERENCE = auto()
    OVERLAY = auto()
    VISIBILITY = auto()
    CANCELLATION = auto()
    SELECTION = SCAN | RESULT


_PARAMETER_CHANGES = {
    "volume": Change.SELECTION,
    "method": Change.SELECTION,
    "result": Change.RESULT,
    "reference": Change.REFERENCE,
    "overlay": Change.OVERLAY,
    "storedPsa": Change.PSA,
    **dict.fromkeys(("prior", "secondVolume", "thirdVolume", "mask", "lesions"), Change.INPUTS),
    **dict.fromkeys(("box", "earlierBoxes", "points"), Change.PROMPTS),
    **dict.fromkeys(("storedSettings", "ends"), Change.SETTINGS),
    **dict.fromkeys(("urethraPoints", "urethraDiameter", "storedMargins"), Change.STRUCTURE_INPUTS),
}
_TRANSFORM_EVENT = slicer.vtkMRMLTransformableNode.TransformModifiedEvent
_VOLUME_EVENTS = ("ModifiedEvent", _TRANSFORM_EVENT, slicer.vtkMRMLVolumeNode.ImageDataModifiedEvent)
_MARKUPS_EVENTS = (
    "ModifiedEvent",
    _TRANSFORM_EVENT,
    slicer.vtkMRMLMarkupsNode.PointModifiedEvent,
    slicer.vtkMRMLMarkupsNode.PointPositionDefinedEvent,
    slicer.vtkMRMLMarkupsNode.PointRemovedEvent,
)
_SEGMENTATION_EVENTS = (
    _TRANSFORM_EVENT,
    LABELS_MODIFIED_EVENT,
    slicer.vtkSegmentation.SourceRepresentationModified,
    slicer.vtkSegmentation.SegmentModified,
    slicer.vtkSegmentation.SegmentAdded,
    slicer.vtkSegmentation.SegmentRemoved,
)


class ChangeObserver:
    """Calls `onChange` from inside MRML events, so `onChange` should only record the change."""

    def __init__(self, parameters: Parameters, onChange: Callable[[Change], None]) -> None:
        self._parameters, self._onChange = parameters, onChange
        self._changesByNode: dict[Node, Change] = {}
        self._parameterNode: Node | None = None
        self._observations: list[tuple[VtkObject, int]] = []

    def updateObservations(self) -> None:
        """Observe the nodes that the parameters now refer to."""
        parameters, changesByNode = self._parameters, dict[Node, Change]()
        for change, watchedNodes in (
            (Change.INPUTS, getInputNodes(parameters)),
            (Change.PROMPTS, parameters.promptNodes),
            (Change.STRUCTURE_INPUTS, [parameters.urethraPoints]),
            (Change.REFERENCE, [parameters.reference]),
            (Change.SEGMENTS, [parameters.result]),
        ):
            for node in filter(None, watchedNodes):
                changesByNode[node] = changesByNode.get(node, Change.NONE) | change
        parameterNode = parameters.requireNode(shared=True)
        if changesByNode == self._changesByNode and parameterNode is self._parameterNode:
            return
        self.close()
        self._changesByNode, self._parameterNode = changesByNode, parameterNode
        interactionNode = slicer.app.applicationLogic().GetInteractionNode()
        self._observe(parameterNode, VALUE_CHANGED_EVENT, self._onParameterChanged)
        self._observe(slicer.mrmlScene, slicer.mrmlScene.NodeAboutToBeRemovedEvent, self._onNodeRemoved)
        self._observe(interactionNode, interactionNode.InteractionModeChangedEvent, partial(self._emit, Change.PROMPTS))
        for node, change in changesByNode.items():
            for event in _getEvents(node):
                self._observe(node, event, partial(self._emit, change))
        if result := parameters.result:
            self._observe(result, APPROVAL_MODIFIED_EVENT, partial(self._emit, Change.APPROVAL))
            self._observe(result, "ModifiedEvent", partial(self._emit, Change.NONE))

    def close(self) -> None:
        while self._observations:
            subject, tag = self._observations.pop()
            subject.RemoveObserver(tag)
        self._changesByNode, self._parameterNode = {}, None

    def _observe(self, subject: VtkObject, event: int | str, callback: Callable[..., None]) -> None:
        self._observations.append((subject, subject.AddObserver(event, callback)))

    def _emit(self, change: Change, *_event: object) -> None:
        self._onChange(change)

    @vtk.calldata_type(vtk.VTK_STRING)
    def _onParameterChanged(self, _node: Node, _event: str, name: str) -> None:
        self._onChange(_PARAMETER_CHANGES.get(name, Change.NONE))

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _onNodeRemoved(self, _scene: VtkObject, _event: str, node: Node) -> None:
        if node not in self._changesByNode:
            return
        if node is self._parameters.volume:
            self._onChange(Change.SELECTION)
        else:
            self._onChange(Change.RESULT if node is self._parameters.result else self._changesByNode[node])


def _getEvents(node: Node) -> tuple[int | str, ...]:
    if node.IsA("vtkMRMLSegmentationNode"):
        return _SEGMENTATION_EVENTS
    return _MARKUPS_EVENTS if node.IsA("vtkMRMLMarkupsNode") else _VOLUME_EVENTS

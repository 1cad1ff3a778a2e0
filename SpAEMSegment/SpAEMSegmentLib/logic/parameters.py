"""The user's choices, stored in the scene.

The scan, the method and the priors are in the module's parameter node. Everything else belongs to one scan and is in
that scan's own parameter node, so that one patient's box, points or PSA are never applied to the next.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import slicer
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.core.settings import Settings
from spaem.editing.structures import Margins
from spaem.pipeline import OUTLINE, Method, get_method
from spaem.pipeline.montage import PairMethod
from SpAEMCommonLib import dicom_metadata
from SpAEMCommonLib.slicer_types import (
    DisplayableNode,
    MarkupsNode,
    Node,
    ParameterNode,
    RoiNode,
    SegmentationNode,
    VolumeNode,
)
from SpAEMCommonLib.stored_values import StoredReference, StoredReferenceList, StoredValue, findModuleNode
from SpAEMSegmentLib.logic.scene_keys import RESULT_ATTRIBUTE, SCAN_PARAMETERS_MODULE_NAME
from SpAEMSegmentLib.logic.scene_records import JsonObject, ResultRecord, SignedInputs
from SpAEMSegmentLib.logic.still_pairs import getPair

_DEFAULT_CONTRASTS = ("t1", "t2", "pd")
_VOLUME_ROLE = "Volume"
_PSA_KEY = "PSA"
WORKLIST_CASE_KEY = "WorklistCase"


class Parameters:
    """The string arguments below are the keys of the scene format. Reading a parameter never changes the scene."""

    volume = StoredReference[VolumeNode | None](_VOLUME_ROLE, shared=True)
    method = StoredValue[str]("Method", OUTLINE, shared=True)
    prior = StoredReference[Node | None]("Prior.{method}", shared=True)
    isPriorChosen = StoredValue[bool]("PriorSettled.{method}", False, shared=True)
    """True once this scene has its prior, so that the site's prior does not replace it."""
    overlay = StoredValue[str]("Overlay", "", shared=True)
    overlayVolume = StoredReference[VolumeNode | None]("OverlayVolume", shared=True)
    worklistVolume = StoredReference[VolumeNode | None]("WorklistVolume", shared=True)
    """The scan of the worklist case that was opened last."""

    box = StoredReference[RoiNode | None]("Box")
    earlierBoxes = StoredReferenceList("EarlierBoxes", [])
    """In a pair, the box of the other still, or those of both while a new box is being drawn."""
    points = StoredReference[MarkupsNode | None]("Points")
    secondStill = StoredReference[VolumeNode | None]("SecondStill")
    ends = StoredValue[list[int | None]]("Ends", [])
    """The array axis and the first and last slice indices that the user has set, or empty."""
    secondVolume = StoredReference[VolumeNode | None]("SecondVolume")
    thirdVolume = StoredReference[VolumeNode | None]("ThirdVolume")
    mask = StoredReference[DisplayableNode | None]("Mask")
    lesions = StoredReference[DisplayableNode | None]("Lesions")
    reference = StoredReference[DisplayableNode | None]("Reference.{method}")
    result = StoredReference[SegmentationNode | None]("Result.{method}")
    urethraPoints = StoredReference[MarkupsNode | None]("UrethraPoints")
    urethraDiameter = StoredValue[float]("UrethraDiameter", 6.0)
    """In millimetres."""
    fusionResult = StoredReference[SegmentationNode | None]("FusionResult")
    """The result of the same patient's other scan."""
    worklistCase = StoredValue[JsonObject | None](WORKLIST_CASE_KEY, None)
    """A `CaseLink`, if the scan was opened from a batch."""
    worklistNodes = StoredReferenceList("WorklistNodes", [])
    """The volumes that were loaded for that case."""
    storedPsa = StoredValue[float | None](_PSA_KEY, None)
    storedSettings = StoredValue[JsonObject]("Settings.{method}", {})
    storedMargins = StoredValue[dict[str, float]]("Margins", {})

    def __init__(self, moduleName: str, createModuleNode: Callable[[], ParameterNode]) -> None:
        self._moduleName, self._createModuleNode = moduleName, createModuleNode
        self._lastScanNode: ParameterNode | None = None

    def findNode(self, shared: bool) -> ParameterNode | None:
        """Return the module's node or the selected scan's, if it exists. Without a scan, the module's is both."""
        if shared or not (volume := self.volume):
            return findModuleNode(self._moduleName)
        node = self._lastScanNode  # Each refresh of the panel reads about a hundred parameters.
        isInScene = node and slicer.mrmlScene.GetNodeByID(node.GetID()) is node
        if not (node and isInScene and node.GetNodeReference(_VOLUME_ROLE) is volume):
            self._lastScanNode = findScanNode(volume)
        return self._lastScanNode

    def requireNode(self, shared: bool) -> ParameterNode:
        """Return the node that `findNode` looks for, after adding it to the scene if necessary."""
        if node := self.findNode(shared):
            return node
        if shared or not (volume := self.volume):
            return self._createModuleNode()
        node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScriptedModuleNode", SCAN_PARAMETERS_MODULE_NAME)
        node.SetAttribute("ModuleName", SCAN_PARAMETERS_MODULE_NAME)
        node.SetNodeReferenceID(_VOLUME_ROLE, volume.GetID())
        return node

    def batchChanges(self) -> slicer.util.NodeModify:
        """Return a context manager within which all changes raise one ModifiedEvent."""
        return slicer.util.NodeModify(self.requireNode(shared=True))

    def requireVolume(self) -> VolumeNode:
        if not (volume := self.volume):
            raise InputError(_("Choose a scan"))
        return volume

    def replaceVolume(self, volume: VolumeNode) -> None:
        """Select `volume`, and transfer the selected scan's parameters to it."""
        if scanNode := self.findNode(shared=False):
            scanNode.SetNodeReferenceID(_VOLUME_ROLE, volume.GetID())
        self.volume = volume

    def removeOrphanedScanNodes(self) -> None:
        """Remove the parameter nodes of scans that have been deleted."""
        for node in getScanNodes():
            if not node.GetNodeReference(_VOLUME_ROLE):
                slicer.mrmlScene.RemoveNode(node)

    @property
    def isProstate(self) -> bool:
        return self.method == OUTLINE

    @property
    def methodEntry(self) -> Method:
        """The `Method` for the selected scan."""
        return self.pair or get_method(self.method)

    @property
    def pair(self) -> PairMethod | None:
        return getPair(self.volume) if self.isProstate else None

    @property
    def boxes(self) -> list[RoiNode]:
        """The newest box is last."""
        return [*cast(list[RoiNode], self.earlierBoxes), *filter(None, [self.box])]

    @property
    def promptNodes(self) -> list[MarkupsNode]:
        """The markups that guide the fit."""
        return [*self.boxes, *filter(None, [self.points])]

    @property
    def markupsNodes(self) -> list[MarkupsNode]:
        return [*self.promptNodes, *filter(None, [self.urethraPoints])]

    @property
    def psa(self) -> float | None:
        """In ng/mL."""
        return self.storedPsa

    @psa.setter
    def psa(self, psa: float | None) -> None:
        if psa != self.storedPsa and self.volume:
            _recordPsaInEarlierApprovals(self.volume, self.storedPsa)
        self.storedPsa = psa

    @property
    def margins(self) -> Margins:
        """The target volume's."""
        return Margins(**self.storedMargins)

    @margins.setter
    def margins(self, margins: Margins) -> None:
        self.storedMargins = margins.to_dict()

    @property
    def channels(self) -> list[VolumeNode]:
        """The scan and, for brain tissues, the other scans that are selected."""
        return list(filter(None, self._getChannelSlots()))

    @property
    def contrasts(self) -> list[str]:
        """The contrast of each channel slot: as the user set it, or else as the scan's name or header suggests."""
        volumes = [None] * 3 if self.isProstate else self._getChannelSlots()
        return [
            userContrast or (volume and dicom_metadata.getContrast(volume)) or default
            for userContrast, volume, default in zip(self._getUserContrasts(), volumes, _DEFAULT_CONTRASTS, strict=True)
        ]

    def setContrast(self, slotIndex: int, contrast: str) -> None:
        """An empty `contrast` is detected from the scan."""
        contrasts = self._getUserContrasts()
        contrasts[slotIndex] = contrast
        self.storedSettings = self.storedSettings | {"contrast": contrasts}

    @property
    def settings(self) -> Settings:
        """The method's `OutlineSettings` or `TissueSettings`."""
        isUsed = [True, *self._getChannelSlots()[1:]]
        contrasts = [contrast for contrast, used in zip(self.contrasts, isUsed, strict=False) if used]
        return self.methodEntry.settings.from_dict(self.storedSettings | {"contrast": contrasts})

    def update(self, **changes: object) -> None:
        """Validate and store some of the method's settings, by name."""
        validated = self.methodEntry.settings(**changes).to_dict()
        self.storedSettings = self.storedSettings | json.loads(json.dumps({name: validated[name] for name in changes}))

    def restoreSettings(self, stored: JsonObject) -> None:
        """Replace all of the method's settings by those that a record stores."""
        self.update(**self.methodEntry.settings.from_dict(stored).to_dict())

    def _getUserContrasts(self) -> list[str]:
        return [*self.storedSettings.get("contrast", ()), "", "", ""][:3]

    def _getChannelSlots(self) -> list[VolumeNode | None]:
        return [self.volume] if self.isProstate else [self.volume, self.secondVolume, self.thirdVolume]


def getScanNodes() -> list[ParameterNode]:
    candidates = slicer.util.getNodesByClass("vtkMRMLScriptedModuleNode")
    return [node for node in candidates if node.GetAttribute("ModuleName") == SCAN_PARAMETERS_MODULE_NAME]


def findScanNode(volume: VolumeNode) -> ParameterNode | None:
    return next((node for node in getScanNodes() if node.GetNodeReference(_VOLUME_ROLE) is volume), None)


def readPsa(volume: VolumeNode) -> float | None:
    """Return the PSA of any scan, selected or not."""
    node = findScanNode(volume)
    return json.loads(node.GetParameter(_PSA_KEY) or "null") if node else None


def getSegmentationsOf(volume: VolumeNode) -> list[SegmentationNode]:
    candidates = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    return [
        node for node in candidates if node.GetNodeReference(node.GetReferenceImageGeometryReferenceRole()) is volume
    ]


def _recordPsaInEarlierApprovals(volume: VolumeNode, psa: float | None) -> None:
    """Version 0.2.0 did not store the PSA with an approval, so store it before it changes."""
    for node in getSegmentationsOf(volume):
        if text := node.GetAttribute(RESULT_ATTRIBUTE):
            record = ResultRecord.fromDict(json.loads(text), node.GetName())
            if record.approval and not record.approval.inputs and record.fit.method == OUTLINE:
                record = replace(record, approval=replace(record.approval, inputs=SignedInputs(psa)))
                node.SetAttribute(RESULT_ATTRIBUTE, json.dumps(record.toDict()))

"""A batch's cases in the scene: adding one, saving it back to the batch's directory, and removing it.

Each case's scan stores a `CaseLink`, so the worklist continues after the scene is saved and reopened.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import slicer
from slicer.i18n import tr as _

from spaem.batch.worklist import OpenedCase, Worklist, WorklistCase
from spaem.core.errors import Flag, InputError
from spaem.core.execution import ProgressCallback
from spaem.editing.structures import Margins
from spaem.pipeline import Job
from spaem.pipeline.job import create_box
from spaem.pipeline.pair import StillPair
from SpAEMCommonLib import nodes, priors, volume_loading
from SpAEMCommonLib.slicer_types import Node, VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic import markups, still_pairs
from SpAEMSegmentLib.logic.other_structures import StructureSnapshot
from SpAEMSegmentLib.logic.parameters import WORKLIST_CASE_KEY, Parameters, getScanNodes, getSegmentationsOf
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_keys import EDITS_ATTRIBUTE, TABLE_ROLE
from SpAEMSegmentLib.logic.scene_records import JsonObject, ResultRecord
from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic


@dataclass(frozen=True)
class CaseLink:
    """`savedChecksum` identifies the state of the result that the batch's `directory` has."""

    directory: Path
    caseName: str
    method: str
    savedChecksum: int

    def toDict(self) -> JsonObject:
        return {
            "directory": str(self.directory),
            "case": self.caseName,
            "method": self.method,
            "saved": self.savedChecksum,
        }

    @classmethod
    def fromDict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(Path(stored["directory"]), stored["case"], stored["method"], stored["saved"])

    def findCase(self, worklist: Worklist) -> WorklistCase:
        for case in worklist.cases:
            if case.job.name == self.caseName:
                return case
        raise InputError(
            _("{name}: is no longer a case in {directory}").format(name=self.caseName, directory=self.directory)
        )


def getCaseLinks() -> dict[VolumeNode, CaseLink]:
    """Return the link of each scan in the scene that is a batch's case."""
    return {
        volume: CaseLink.fromDict(json.loads(text))
        for node in getScanNodes()
        if (text := node.GetParameter(WORKLIST_CASE_KEY)) and (volume := node.GetNodeReference("Volume"))
    }


def getSelectedLink(parameters: Parameters) -> CaseLink | None:
    """Return the link of the selected scan, if it is a case and the batch's method is selected."""
    link = CaseLink.fromDict(stored) if (stored := parameters.worklistCase) else None
    return link if link and link.method == parameters.method else None


def hasUnsavedChanges(logic: SpAEMSegmentLogic) -> bool:
    link, result = getSelectedLink(logic.parameters), logic.result
    return bool(link and result and link.savedChecksum != _computeStateChecksum(result, logic.parameters))


def addCase(logic: SpAEMSegmentLogic, worklist: Worklist, opened: OpenedCase) -> None:
    """Add the case's scans and result to the scene, and select them."""
    parameters, job, stored = logic.parameters, opened.case.job, opened.record
    record, scans = ResultRecord.fromDict(stored, job.name), _addScans(opened)
    with parameters.batchChanges():
        logic.selectScan(scans[0], opened.method)
        parameters.secondVolume, parameters.thirdVolume = [*scans, None, None][1:3]
        loadedNodes: list[Node] = [*scans]
        for parameterName, mask in (("mask", opened.inputs.mask), ("lesions", opened.inputs.lesions)):
            if mask:
                loadedNodes.append(nodes.addVolume(mask, f"{job.name} {parameterName}", "vtkMRMLLabelMapVolumeNode"))
                setattr(parameters, parameterName, loadedNodes[-1])
        _selectPrior(parameters, worklist.read_prior_bytes())
        parameters.restoreSettings(record.fit.settings)
        parameters.psa, parameters.ends, parameters.margins = (
            opened.psa,
            record.ends,
            Margins(**stored.get("margins", {})),
        )
        if pair := parameters.pair:
            for side, (stillJob, _image) in enumerate(opened.pictures):
                _addPrompts(
                    parameters, stillJob, pair.montage.grid.affine @ np.linalg.inv(pair.montage.get_index_to_ras(side))
                )
        else:
            _addPrompts(parameters, job, np.eye(4))
        result = Result.create(opened.labels, record, scans[0], f"{job.name} {opened.method}", stored.get("edits"))
        result.otherStructures.write(
            [StructureSnapshot.fromDict(one, opened.labels) for one in stored.get("structures", ())]
        )
        link = CaseLink(
            worklist.directory.resolve(), job.name, opened.method, _computeStateChecksum(result, parameters)
        )
        parameters.result, parameters.worklistCase, parameters.worklistNodes = result.node, link.toDict(), loadedNodes
        parameters.worklistVolume = scans[0]


def createSaveTask(logic: SpAEMSegmentLogic, worklist: Worklist, opened: OpenedCase | None) -> Task[list[JsonObject]]:
    """Return a task that saves the selected case and returns the batch's rows. `opened` is the case, if cached."""
    parameters, result, link = logic.parameters, logic.requireResult(), getSelectedLink(logic.parameters)
    assert link
    if not logic.isReportCurrent:
        logic.measure()  # It brings the generated structures up to date.
    result.flushPendingUpdates()
    case, volume, measureResult = link.findCase(worklist), parameters.requireVolume(), logic.prepareMeasurement()
    labels, scanInScene, structures = result.getLabels(), nodes.imageFromVolume(volume), result.readOtherStructures()
    provenance, isAssisted, checksum = result.provenance, result.isAssisted(), _computeStateChecksum(result, parameters)
    record = result.record.toDict() | {
        "edits": result.node.GetAttribute(EDITS_ATTRIBUTE),
        "margins": parameters.storedMargins,
    }
    scanNode = parameters.requireNode(shared=False)

    def work(progress: ProgressCallback) -> list[JsonObject]:
        progress(0.2, "Saving the case")
        measurement, openedCase = (
            measureResult(),
            opened if opened and opened.case is case else worklist.open_case(case),
        )
        review = record | {"structures": [structure.toDict() for structure in structures]}
        return worklist.save_case(
            openedCase,
            scanInScene,
            labels,
            measurement.report,
            provenance,
            isAssisted,
            review,
            measurement.otherStructures,
        )

    def finish(rows: list[JsonObject]) -> list[JsonObject]:
        scanNode.SetParameter(WORKLIST_CASE_KEY, json.dumps(replace(link, savedChecksum=checksum).toDict()))
        return rows

    return Task(work, finish)


def removeSelectedCase(logic: SpAEMSegmentLogic) -> None:
    """Remove the selected case, because a day's cases would not fit in memory, unless it has other segmentations."""
    parameters, result = logic.parameters, logic.result
    if not (result and getSelectedLink(parameters) and getSegmentationsOf(parameters.requireVolume()) == [result.node]):
        return
    ownedNodes = result.node.GetNodeReference(TABLE_ROLE), result.model, *result.lines
    removedNodes = [*filter(None, (*parameters.markupsNodes, *ownedNodes)), result.node, *parameters.worklistNodes]
    logic.selectScan(None, parameters.method)
    for node in removedNodes:
        slicer.mrmlScene.RemoveNode(node)


def _computeStateChecksum(result: Result, parameters: Parameters) -> int:
    approval, montage = result.approval, result.montage
    state = [
        result.getSnapshot().checksums,
        approval and approval.to_dict(),
        parameters.psa,
        result.placedDiameters,
        montage and montage.to_list(),
        [[structure.name, structure.mask.checksum] for structure in result.readOtherStructures()],
    ]
    return zlib.crc32(json.dumps(state).encode())


def _addScans(opened: OpenedCase) -> list[VolumeNode]:
    job = opened.case.job
    if opened.pictures:
        flags = [tuple(map(Flag.from_dict, stillFlags)) for stillFlags in opened.record["doubts"]]
        stills = StillPair([image for _job, image in opened.pictures], bool(job.second), flags)
        return [still_pairs.addPair(stills, job.name)]
    names = [job.name, *(f"{job.name} {contrast}" for contrast in job.contrasts[1:])]
    volumes = [volume_loading.addScan(image, name) for image, name in zip(opened.inputs.images, names, strict=False)]
    for volume in volumes:
        # A case is saved by voxel index, and Slicer would reverse a left-handed volume when the scene is reopened.
        if np.linalg.det(nodes.getIjkToRas(volume)) < 0:
            volume.AddDefaultStorageNode()
            volume.GetStorageNode().SetForceRightHandedIJKCoordinateSystem(False)
    return volumes


def _selectPrior(parameters: Parameters, content: bytes) -> None:
    """Select the batch's prior. With any other, the first move of a slider would change the whole outline."""
    if not (parameters.prior and priors.getPriorBytes(parameters.prior) == content):
        parameters.prior = priors.addPriorBytes(content, _("The batch's prior")) if content else None
    parameters.isPriorChosen = True


def _addPrompts(parameters: Parameters, job: Job, jobToWorld: np.ndarray) -> None:
    """Add the box and the points that the batch was given. `jobToWorld` is (4, 4)."""
    linear, translation = jobToWorld[:3, :3], jobToWorld[:3, 3]
    if jobBox := create_box(job.box):
        parameters.earlierBoxes = list(parameters.boxes)
        box = markups.addBox(parameters)
        box.SetCenter(linear @ jobBox.centre + translation)
        box.SetSize(2 * np.abs(linear @ jobBox.half_edges).sum(axis=1))
    for point in job.points:
        (parameters.points or markups.addPoints(parameters)).AddControlPoint(*(linear @ point + translation))

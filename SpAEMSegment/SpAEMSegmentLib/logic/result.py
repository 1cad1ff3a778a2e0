"""A segmentation node that SpAEM made. It is updated in place for as long as the user's edits can be carried over."""

import json
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
import slicer
import vtk
from slicer.i18n import tr as _

from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.image import Image
from spaem.core.rotational_sweep import RotationalSweep
from spaem.editing import Corrections, LabelCorrector
from spaem.editing.montage import Montage
from spaem.files.styles import get_algorithm_tags
from spaem.measure.approval import Approval, override_flags
from spaem.pipeline import OUTLINE, build_provenance
from SpAEMCommonLib import nodes, segments, visibility
from SpAEMCommonLib.slicer_types import DisplayableNode, MarkupsNode, SegmentationNode, VolumeNode
from SpAEMSegmentLib.logic.class_segments import ClassSegments
from SpAEMSegmentLib.logic.correcting import CorrectedLabels, createEndsMask
from SpAEMSegmentLib.logic.edit_tracker import EditTracker
from SpAEMSegmentLib.logic.label_snapshot import LabelSnapshot
from SpAEMSegmentLib.logic.other_structures import OtherStructures, StructureSnapshot, getSegmentTag
from SpAEMSegmentLib.logic.parameters import readPsa
from SpAEMSegmentLib.logic.scene_keys import EDITS_ATTRIBUTE, LINE_ROLES, MODEL_ROLE, PROVENANCE_TAG, RESULT_ATTRIBUTE
from SpAEMSegmentLib.logic.scene_records import (
    ApprovalRecord,
    EditRecord,
    JsonObject,
    ResultRecord,
    SignedInputs,
    decodeEnds,
)
from SpAEMSegmentLib.logic.still_pairs import getPair

LABELS_MODIFIED_EVENT = vtk.vtkCommand.UserEvent + 7101
"""Invoked on the node when SpAEM writes its labels in place, which Slicer's own segment events do not report."""
APPROVAL_MODIFIED_EVENT = vtk.vtkCommand.UserEvent + 7102


class Result:
    """Properties and `get` methods never change the scene."""

    def __init__(self, node: SegmentationNode) -> None:
        self.node = node
        self._recordCache: tuple[str, ResultRecord] | None = None
        self._scanChecksumCache: tuple[int, int] | None = None
        self._flushedSnapshot: LabelSnapshot | None = None
        self.classSegments = ClassSegments(node, list(self.record.fit.classes))
        self.otherStructures = OtherStructures(node)
        self._tracker = EditTracker(self.classSegments, self.record.fit.method == OUTLINE)
        self._corrector: LabelCorrector | None = None

    @classmethod
    def create(
        cls, labels: Image, record: ResultRecord, volume: VolumeNode, name: str, edits: str | None = None
    ) -> Self:
        """Add a result to the scene. A `record` with checksums, and `edits`, restore a result that was stored."""
        node = segments.addSegmentation(labels, record.fit.classes, name, volume)
        node.SetAttribute(RESULT_ATTRIBUTE, json.dumps(replace(record, name=node.GetName()).toDict()))
        node.SetAttribute(EDITS_ATTRIBUTE, edits)
        display, isOutline = node.GetDisplayNode(), record.fit.method == OUTLINE
        display.SetOpacity2DFill(0 if isOutline else 0.4)  # A fill would dim the edges by which an outline is judged.
        display.SetVisibility2DOutline(isOutline)  # Lines would cover most of a thin cortex.
        display.SetSliceIntersectionThickness(2)
        result = cls(node)
        if record.checksums is None:
            result.classSegments.claimLayer()
            result._tracker.setBaseline(labels, Corrections())
        result.flushPendingUpdates()
        return result

    # The record

    @property
    def record(self) -> ResultRecord:
        text = self.node.GetAttribute(RESULT_ATTRIBUTE) or ""
        if not self._recordCache or self._recordCache[0] != text:
            self._recordCache = text, ResultRecord.fromDict(json.loads(text), self.node.GetName())
        return self._recordCache[1]

    def storeRecord(self, record: ResultRecord) -> None:
        self.node.SetAttribute(RESULT_ATTRIBUTE, json.dumps(record.toDict()))

    def storeDetails(self, **details: object) -> None:
        record = self.record
        self.storeRecord(replace(record, fit=replace(record.fit, details={**record.fit.details, **details})))

    @property
    def volume(self) -> VolumeNode | None:
        return self.node.GetNodeReference(self.node.GetReferenceImageGeometryReferenceRole())

    @property
    def flags(self) -> list[Flag]:
        """The fit's flags, overridden if the result is approved."""
        return override_flags(self.record.fit.flags) if self.approval else list(self.record.fit.flags)

    @property
    def provenance(self) -> JsonObject:
        fit = self.record.fit
        return build_provenance(fit.method, fit.settings, fit.details, self.flags, fit.version, self.approval)

    @property
    def classes(self) -> dict[int, str]:
        """The name of each label value, as the user may have changed it."""
        names = segments.getSegmentNames(self.node)
        return {
            value: names.get(segments.makeSegmentId(value), name) for value, name in self.record.fit.classes.items()
        }

    @property
    def colors(self) -> dict[int, list[int]]:
        """The RGB colour, from 0 to 255, of each label value."""
        segmentation = self.node.GetSegmentation()
        return {
            value: [round(255 * component) for component in segmentation.GetSegment(segmentId).GetColor()]
            for segmentId, value in self.classSegments.valuesById.items()
        }

    @property
    def axes(self) -> np.ndarray | None:
        """An organ's directions in world space, as the columns of a (3, 3) matrix. The first runs from apex to base."""
        return self.record.fit.get_axes(self.getSnapshot().labels)

    @property
    def montage(self) -> Montage | None:
        stored = self.record.fit.details.get("montage")
        return Montage.from_list(stored) if stored else None

    @property
    def sweep(self) -> RotationalSweep | None:
        """The geometry of a rotational sweep. Its frames are not parallel, so the labels' grid is not true to scale."""
        stored = self.record.fit.details.get("rotation")
        return RotationalSweep.from_dict(stored) if stored else None

    @property
    def hasParallelSlices(self) -> bool:
        isRotational = self.sweep or any(flag.code == FlagCode.ROTATION_UNKNOWN for flag in self.record.fit.flags)
        return not (isRotational or self.getSnapshot().labels.is_2d)

    @property
    def views(self) -> tuple[str, ...]:
        """The view of each still, from the left."""
        return tuple(details["view"] for details in self._getStillDetails() if "view" in details)

    @property
    def canRecognizeViews(self) -> bool:
        return any(details.get("sagittal_odds") for details in self._getStillDetails())

    @property
    def placedDiameters(self) -> dict[str, list[list[float]]]:
        """The end indices of the diameters that the user placed in version 0.2.0, which did not move the outline."""
        return self.record.fit.details.get("dragged", {})

    def setPlacedDiameters(self, diameters: dict[str, list[list[float]]]) -> None:
        self.storeDetails(dragged=diameters)
        self.setApproval(None)

    @property
    def hasSpacingChanged(self) -> bool:
        if not (volume := self.volume):
            return False
        if (pair := getPair(volume)) and pair.montage != self.montage:
            return True
        return not np.allclose(volume.GetSpacing(), self.record.fit.spacing, rtol=1e-4)

    def _getStillDetails(self) -> list[JsonObject]:
        details = self.record.fit.details
        return [still["details"] for still in details.get("stills", ())] or [dict(details)]

    # The approval

    @property
    def approval(self) -> Approval | None:
        """The approval, if everything that it signed is unchanged."""
        signed = self.record.approval
        return signed.approval if signed and not self.describeChangesSinceApproval() else None

    def setApproval(self, approval: Approval | None) -> None:
        """Sign the result as it is now, or reopen it if `approval` is None."""
        self.flushPendingUpdates()
        signed = ApprovalRecord(approval, self.getSnapshot().checksums, self._getSignedInputs()) if approval else None
        self.storeRecord(replace(self.record, approval=signed))
        self.updateTags()
        self.node.InvokeEvent(APPROVAL_MODIFIED_EVENT)

    def describeChangesSinceApproval(self) -> str:
        """Return what has changed since the stored approval, for a message. It is empty if nothing has."""
        if not (signed := self.record.approval):
            return ""
        changes = {
            _("the outline"): signed.checksums != self.getSnapshot().checksums,
            _("the spacing"): self.hasSpacingChanged,
        }
        if before := signed.inputs:
            now = self._getSignedInputs()
            changes |= {
                _("the PSA"): before.psa != now.psa,
                _("a segment's name"): before.classNames not in (None, now.classNames),
                _("the scan"): before.scanChecksum not in (None, now.scanChecksum),
                _("another structure"): before.structures not in (None, now.structures),
            }
        return _(" and ").join(description for description, hasChanged in changes.items() if hasChanged)

    def _getSignedInputs(self) -> SignedInputs:
        volume = self.volume
        psa = readPsa(volume) if volume and self.record.fit.method == OUTLINE else None
        structures: dict[str, list[str | int]] = {
            structure.segmentId: [structure.name, structure.mask.checksum] for structure in self.readOtherStructures()
        }
        return SignedInputs(psa, list(self.classes.values()), self._getScanChecksum(), structures)

    def _getScanChecksum(self) -> int | None:
        """Return a checksum that does not depend on the order of the slices, which Slicer may reverse on loading."""
        if not (self.volume and (data := self.volume.GetImageData())):
            return None
        if not self._scanChecksumCache or self._scanChecksumCache[0] != data.GetMTime():
            self._scanChecksumCache = (
                data.GetMTime(),
                sum(zlib.crc32(plane.data) for plane in nodes.getVoxelArray(data)),
            )
        return self._scanChecksumCache[1]

    # Other structures

    def readOtherStructures(self) -> list[StructureSnapshot]:
        """Return the structures that are not empty."""
        structures = self.otherStructures.read(self.getSnapshot().labels)
        return [structure for structure in structures if not structure.mask.isEmpty]

    def getStructureOmissionReason(self) -> str:
        """Return why reports and exports must omit the other structures, or an empty string."""
        signed = self.record.approval
        if self.montage:
            return _("a pair of stills is exported with its gland only")
        if signed and self.approval and (not signed.inputs or signed.inputs.structures is None):
            return _("the approval is older than SpAEM's export of structures. Reopen and approve again")
        return ""

    def describeOmittedStructures(self) -> str:
        reason = self.getStructureOmissionReason() if self.otherStructures.segmentIds else ""
        names = ", ".join(structure.name for structure in self.readOtherStructures()) if reason else ""
        return (
            _("Reports and exports omit {names}, because {reason}.").format(names=names, reason=reason) if names else ""
        )

    # The labels

    def getSnapshot(self) -> LabelSnapshot:
        return self._tracker.getSnapshot(self.record)

    def getLabels(self) -> Image:
        """Return the current labels on the scan's full grid, in world space."""
        return replace(self.getSnapshot().labels, name=self.node.GetName(), uncalibrated=self.record.fit.uncalibrated)

    def isEdited(self) -> bool:
        return self.getSnapshot().isEdited

    def isAssisted(self) -> bool:
        """Return True if the user guided or edited the result."""
        return self.record.fit.has_prompts or bool(self.placedDiameters) or self.isEdited()

    @property
    def isWritable(self) -> bool:
        return nodes.getWorldMatrix(self.node) is not None and self.getSnapshot().untrackedChecksums is None

    def canUpdateInPlace(self, labels: Image, classes: dict[int, str]) -> bool:
        return classes == self.record.fit.classes and self.isWritable and labels.same_grid(self.getSnapshot().labels)

    def writeFit(self, corrected: CorrectedLabels, record: ResultRecord) -> None:
        record = replace(record, name=self.record.name, pairFlags=self.record.pairFlags)
        self._write(corrected.labels, replace(record, checksums=[] if corrected.corrections.is_edited else None))
        self.setCorrections(corrected)

    def setCorrections(self, corrected: CorrectedLabels) -> None:
        """Record how the labels that the segments already hold were made."""
        self._tracker.setBaseline(corrected.labels, corrected.corrections)
        self._corrector = corrected.corrector

    def startDrag(self, startRas: np.ndarray) -> Callable[[np.ndarray], None]:
        """Return a function that moves the outline at `startRas` to a RAS point. Each call replaces the last move."""
        snapshot = self.getSnapshot()
        labels, corrections = snapshot.labels, snapshot.corrections.with_ends(decodeEnds(self.record.ends))
        corrector = self._corrector or LabelCorrector(labels)

        def dragTo(endRas: np.ndarray) -> None:
            dragged = corrections.with_drag(labels, startRas, endRas)
            self._writeEdit(labels.with_array(corrector.apply(dragged).array), dragged)

        return dragTo

    def startDiameterDrag(self, name: str) -> Callable[[np.ndarray], None]:
        """Return a function that gives a pair's diameter `name` the (2, 3) RAS ends. Each call replaces the last."""
        if not ((pair := getPair(self.volume)) and name in LINE_ROLES and self.isWritable):
            raise InputError(_("Only the width, height and length of a pair's outline can be placed"))
        labels, corrections, details = (
            self.getSnapshot().labels,
            self.getSnapshot().corrections,
            self.record.fit.details,
        )

        def moveEnds(endsRas: np.ndarray) -> None:
            endIndices = labels.to_index(endsRas)
            stretched = pair.move_diameter(labels, details, name, endIndices)
            isHeld = (stretched.array != labels.array) | createEndsMask(labels, endIndices)
            self._writeEdit(stretched, corrections.with_mask(stretched, isHeld))
            if name in (diameters := self.placedDiameters):
                self.setPlacedDiameters({other: ends for other, ends in diameters.items() if other != name})

        return moveEnds

    def restore(self, labels: Image, record: ResultRecord, edits: str | None) -> None:
        """Return to an earlier state. `edits` is the value that `EDITS_ATTRIBUTE` had."""
        self._write(labels, record)
        stored = EditRecord.fromDict(json.loads(edits), labels, self._tracker.hasSurface) if edits else None
        self._tracker.setBaseline(labels, stored.corrections if stored else Corrections())
        self._corrector = None

    def _writeEdit(self, labels: Image, corrections: Corrections) -> None:
        self._write(labels, replace(self.record, checksums=[]))
        self._tracker.setBaseline(labels, corrections)

    def _write(self, labels: Image, record: ResultRecord) -> None:
        with slicer.util.NodeModify(self.node):
            self.storeRecord(replace(record, approval=None))
            self.classSegments.write(labels)
        self.node.InvokeEvent(LABELS_MODIFIED_EVENT)

    def flushPendingUpdates(self) -> None:
        """Bring the attributes, the tags, the 3D surface and Segment Editor up to date with the labels."""
        snapshot = self.getSnapshot()
        if snapshot is self._flushedSnapshot:
            return
        self._flushedSnapshot = snapshot
        with slicer.util.NodeModify(self.node):
            if self.record.checksums is None and (baseline := self._tracker.baseline):
                self.storeRecord(replace(self.record, checksums=baseline.checksums))
            if snapshot.untrackedChecksums is None:
                edits = EditRecord(snapshot.checksums, snapshot.corrections) if snapshot.corrections else None
                self.node.SetAttribute(EDITS_ATTRIBUTE, json.dumps(edits.toDict()) if edits else None)
            self.updateTags()
            if self._tracker.hasResolvedOverlap:
                self.classSegments.write(snapshot.labels)
            self.classSegments.announceWrite()
            self._tracker.markAsWritten()

    def updateTags(self) -> None:
        """Store the provenance in each class's segment, with the tags that Slicer's own DICOM export reads."""
        provenance = json.dumps(self.provenance).replace("|", "\\u007c")  # A bar would end the tag in a saved file.
        tags = get_algorithm_tags(self.isAssisted()) | {PROVENANCE_TAG: provenance}
        for segmentId in self.classSegments.valuesById:
            segment = self.node.GetSegmentation().GetSegment(segmentId)
            for name, value in tags.items():
                if getSegmentTag(segment, name) != value:
                    segment.SetTag(name, value)

    # The display

    @property
    def model(self) -> DisplayableNode | None:
        """The model that Show in 3D made. Slicer's own closed surface would freeze the window."""
        return self.node.GetNodeReference(MODEL_ROLE)

    @property
    def lines(self) -> list[MarkupsNode]:
        """A pair's diameters."""
        return list(filter(None, map(self.node.GetNodeReference, LINE_ROLES.values())))

    @property
    def visible(self) -> bool:
        display, segmentIds = self.node.GetDisplayNode(), self.classSegments.valuesById
        return bool(display and display.GetVisibility() and any(map(display.GetSegmentVisibility, segmentIds)))

    def setVisible(self, isVisible: bool) -> None:
        """Show or hide the whole node: Slicer's slice controllers show hidden segments again when another node goes."""
        self.node.CreateDefaultDisplayNodes()
        display = self.node.GetDisplayNode()
        with slicer.util.NodeModify(display):
            for segmentId in self.classSegments.valuesById if isVisible else ():
                display.SetSegmentVisibility(segmentId, True)
            for node in filter(None, (self.node, self.model, *self.lines)):
                visibility.setVisible(node, isVisible)

    def showFlagsInName(self, flagCodes: list[str]) -> None:
        """Append `flagCodes` to the node's name, which the rest of Slicer shows, unless the user has renamed it."""
        name = self.record.name
        if self.node.GetName().split(" [")[0] == name.split(" [")[0]:
            self.node.SetName(f"{name} [{', '.join(flagCodes)}]" if flagCodes else name)

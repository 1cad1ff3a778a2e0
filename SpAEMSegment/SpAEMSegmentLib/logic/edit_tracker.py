"""Tells the user's edits from a fit's labels, by comparing a result's segments with what SpAEM last wrote."""

import json
from dataclasses import replace

import numpy as np

from spaem.core.image import Image
from spaem.editing import Corrections
from SpAEMCommonLib import segments
from SpAEMSegmentLib.logic.class_segments import ClassSegments
from SpAEMSegmentLib.logic.label_snapshot import LabelSnapshot
from SpAEMSegmentLib.logic.scene_keys import EDITS_ATTRIBUTE
from SpAEMSegmentLib.logic.scene_records import EditRecord, ResultRecord, computeChecksum


class EditTracker:
    """It only reads the scene.

    `baseline` is the last snapshot whose edits are known. `hasResolvedOverlap` is True while the segments overlap and
    the snapshot has assigned each voxel to one class.
    """

    def __init__(self, classSegments: ClassSegments, hasSurface: bool) -> None:
        self._segments, self.hasSurface = classSegments, hasSurface
        self.baseline: LabelSnapshot | None = None
        self.hasResolvedOverlap = False
        self._snapshot: LabelSnapshot | None = None
        self._changeKey: tuple | None = None

    def getSnapshot(self, record: ResultRecord) -> LabelSnapshot:
        changeKey = self._segments.getChangeKey()
        if not self._snapshot or changeKey != self._changeKey:
            self._snapshot, self._changeKey = self._readSnapshot(record), changeKey
        return self._snapshot

    def setBaseline(self, labels: Image, corrections: Corrections) -> None:
        """Record that the segments now hold `labels`, which include `corrections`."""
        self._snapshot = self.baseline = LabelSnapshot(labels, self._segments.labelValues, self.hasSurface, corrections)
        self.markAsWritten()

    def markAsWritten(self) -> None:
        """Record that the segments hold the labels of the current snapshot."""
        self._changeKey, self.hasResolvedOverlap = self._segments.getChangeKey(), False

    def _readSnapshot(self, record: ResultRecord) -> LabelSnapshot:
        values, baseline = list(self._segments.valuesById.values()), self.baseline
        grid, masks = self._segments.readMasks()
        labels, checksums = segments.mergeMasks(grid, values, masks), list(map(computeChecksum, masks))
        snapshot = LabelSnapshot(labels, self._segments.labelValues, self.hasSurface)
        self.hasResolvedOverlap = False
        if baseline and baseline.labels.shape != labels.shape:
            return replace(snapshot, untrackedChecksums=checksums)
        if checksums != snapshot.checksums:  # Segments overlap, or one was deleted.
            if not (self._snapshot and baseline and self._isOverlapExpected()):
                return replace(snapshot, untrackedChecksums=checksums)
            self.hasResolvedOverlap = True
            return self._createEditedSnapshot(_resolveOverlap(labels, self._snapshot.labels, values, masks))
        if baseline:
            isUnchanged = checksums == baseline.checksums
            return replace(baseline, labels=labels) if isUnchanged else self._createEditedSnapshot(labels)
        edits = json.loads(self._segments.node.GetAttribute(EDITS_ATTRIBUTE) or "null")
        if edits and edits["fingerprint"] == checksums:
            corrections = EditRecord.fromDict(edits, labels, self.hasSurface).corrections
            snapshot = replace(snapshot, earlierCorrections=corrections)
        elif checksums != record.checksums:
            return replace(snapshot, untrackedChecksums=checksums)
        self.baseline = snapshot
        return snapshot

    def _isOverlapExpected(self) -> bool:
        """With other structures in the node, Segment Editor allows overlap, so painting one class erases no other."""
        classCount, segmentation = len(self._segments.labelValues), self._segments.node.GetSegmentation()
        return len(self._segments.valuesById) == classCount < segmentation.GetNumberOfSegments()

    def _createEditedSnapshot(self, labels: Image) -> LabelSnapshot:
        assert self.baseline
        return replace(self.baseline, labels=labels, labelsBeforePaint=self.baseline.labels)


def _resolveOverlap(labels: Image, previous: Image, values: list[int], masks: list[np.ndarray]) -> Image:
    """Return `labels` with each voxel that lies in several `masks` given to the class that it did not have before."""
    array = labels.array.copy()
    for value, mask in zip(values, masks, strict=True):
        array[mask & (previous.array != value)] = value
    return labels.with_array(array)

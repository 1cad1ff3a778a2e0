"""The segments of a result that are not its classes: a urethra, rectum, lesion, target volume, or any that a user adds.

They may overlap the gland, never change it, and are exported with it.
"""

import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import slicer
import vtk

from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.editing.structures import Margins, OtherStructure, expand_by_margins, rasterize_tube
from spaem.files import get_segment_style
from SpAEMCommonLib import nodes, segments
from SpAEMCommonLib.slicer_types import Segment, SegmentationNode
from SpAEMSegmentLib.logic.class_segments import getSegmentsChangeKey
from SpAEMSegmentLib.logic.label_snapshot import LabelSnapshot
from SpAEMSegmentLib.logic.scene_keys import CLASS_SEGMENT_PREFIX, GENERATED_TAG
from SpAEMSegmentLib.logic.scene_records import JsonObject, computeChecksum, decodeMask, encodeMask

_TERMINOLOGY_TYPE = re.compile(r"[^~]*~[^~]*~SCT\^([^^~]+)\^([^~]+)")  # Context~category~type~...
_GENERIC_TISSUE_CODE = "85756007"  # The type that Segment Editor gives every new segment.


@dataclass(frozen=True)
class MaskGenerator:
    """Computes a generated structure. `describeInputs` returns JSON values. Both may run on any thread."""

    describeInputs: Callable[[], object]
    computeMask: Callable[[], Image]


def createTargetGenerator(snapshot: LabelSnapshot, axes: np.ndarray, margins: Margins) -> MaskGenerator:
    """`axes` (3, 3) has the gland's directions in world space as columns: to the base, posterior, and across."""
    labels, directedAxes = snapshot.labels, axes.copy()
    if directedAxes[0, 2] > 0:  # The views label the negative R axis as the patient's left.
        directedAxes[:, 2] *= -1
    return MaskGenerator(
        lambda: [
            snapshot.checksums,
            margins.to_dict(),
            np.rint(labels.directions.T @ directedAxes).astype(int).tolist(),
        ],
        lambda: expand_by_margins(labels.with_array(labels.array != 0), directedAxes, margins),
    )


def createUrethraGenerator(grid: Image, pointsRas: np.ndarray, diameterMm: float) -> MaskGenerator:
    return MaskGenerator(
        lambda: [np.rint(10 * grid.to_index(pointsRas)).astype(int).tolist(), diameterMm],
        lambda: rasterize_tube(grid, pointsRas, diameterMm),
    )


@dataclass(frozen=True, eq=False)
class SegmentMask:
    image: Image

    @cached_property
    def checksum(self) -> int:
        return computeChecksum(self.image.array)

    @cached_property
    def isEmpty(self) -> bool:
        return not self.image.array.any()


@dataclass(frozen=True, eq=False)
class StructureSnapshot:
    """One segment on its result's grid. Immutable, so any thread may read it.

    `generatedTag` is its `GENERATED_TAG`, or empty. `isRegenerated` says that `mask` is newer than the segment.
    """

    segmentId: str
    name: str
    terminology: str
    color: tuple[float, ...]
    generatedTag: str
    mask: SegmentMask
    isRegenerated: bool = False

    @property
    def isGenerated(self) -> bool:
        """True if SpAEM generated the mask and the user has not edited it since."""
        return bool(self.generatedTag) and int(self.generatedTag.split()[1]) == self.mask.checksum

    def regenerate(self, generator: MaskGenerator | None) -> "StructureSnapshot":
        """Return the snapshot for the current inputs of `generator`. A mask that the user has edited is kept."""
        if not (generator and self.isGenerated):
            return self
        inputsChecksum = zlib.crc32(json.dumps(generator.describeInputs()).encode())
        if inputsChecksum == int(self.generatedTag.split()[0]):
            return self
        mask = SegmentMask(generator.computeMask())
        return replace(self, mask=mask, generatedTag=f"{inputsChecksum} {mask.checksum}", isRegenerated=True)

    def toOtherStructure(self) -> OtherStructure:
        match = _TERMINOLOGY_TYPE.match(self.terminology)
        code = (match[1], match[2]) if match and match[1] != _GENERIC_TISSUE_CODE else None
        return OtherStructure(self.name, self.mask.image, code, self.color, self.isGenerated)

    def toDict(self) -> JsonObject:
        """Return the JSON that a batch stores for a reviewed case."""
        return {
            "id": self.segmentId,
            "name": self.name,
            "terminology": self.terminology,
            "color": self.color,
            "generated": self.generatedTag,
            "mask": encodeMask(self.mask.image.array),
        }

    @classmethod
    def fromDict(cls, stored: Mapping[str, Any], grid: Image) -> "StructureSnapshot":
        mask = SegmentMask(grid.with_array(decodeMask(stored["mask"], grid.shape)))
        return cls(
            stored["id"], stored["name"], stored["terminology"], tuple(stored["color"]), stored["generated"], mask
        )


class OtherStructures:
    def __init__(self, node: SegmentationNode) -> None:
        self._node = node
        self._maskCache: dict[str, tuple[tuple, SegmentMask]] = {}

    @property
    def segmentIds(self) -> list[str]:
        segmentIds = self._node.GetSegmentation().GetSegmentIDs()
        return [segmentId for segmentId in segmentIds if not segmentId.startswith(CLASS_SEGMENT_PREFIX)]

    def getChangeKey(self) -> tuple:
        """Return a cache key that changes with the structures' voxels and names."""
        names = segments.getSegmentNames(self._node)
        return getSegmentsChangeKey(self._node, self.segmentIds), [names[segmentId] for segmentId in self.segmentIds]

    def read(self, grid: Image) -> list[StructureSnapshot]:
        """Return every structure, empty ones included, resampled to `grid`."""
        names, snapshots = segments.getSegmentNames(self._node), []
        self._maskCache = {segmentId: self._readMask(segmentId, grid) for segmentId in self.segmentIds}
        for segmentId, (_key, mask) in self._maskCache.items():
            segment = self._node.GetSegmentation().GetSegment(segmentId)
            terminology, tag = (
                getSegmentTag(segment, segment.GetTerminologyEntryTagName()),
                getSegmentTag(segment, GENERATED_TAG),
            )
            snapshots.append(StructureSnapshot(segmentId, names[segmentId], terminology, segment.GetColor(), tag, mask))
        return snapshots

    def add(self, name: str, grid: Image, generatedId: str = "") -> str:
        """Add an empty structure with the terminology of `name`, and return its segment ID.

        With `generatedId`, one of the IDs in `scene_keys`, the next measurement generates its mask.
        """
        usedNames, style = segments.getSegmentNames(self._node).values(), get_segment_style(name)
        candidates = [name, *(f"{name} {number}" for number in range(2, len(usedNames) + 2))]
        uniqueName = next(candidate for candidate in candidates if candidate not in usedNames)
        segmentId = generatedId or self._node.GetSegmentation().GenerateUniqueSegmentID(uniqueName)
        mask = SegmentMask(grid.with_array(np.zeros(grid.shape, bool)))
        tag = f"0 {mask.checksum}" if generatedId else ""
        self.write([StructureSnapshot(segmentId, uniqueName, style.terminology, style.colour, tag, mask)])
        return segmentId

    def remove(self, segmentId: str) -> None:
        self._node.GetSegmentation().RemoveSegment(segmentId)

    def write(self, snapshots: Sequence[StructureSnapshot]) -> None:
        """Store the mask of each snapshot in a layer of its own, and add the segments that do not exist."""
        segmentation, worldMatrix = self._node.GetSegmentation(), nodes.getWorldMatrix(self._node)
        for snapshot in snapshots:
            layer = segments.createLabelmapLayer(snapshot.mask.image, worldMatrix)
            nodes.getVoxelArray(layer)[..., 0] = snapshot.mask.image.array
            with slicer.util.NodeModify(self._node):
                if segment := segmentation.GetSegment(snapshot.segmentId):
                    segmentation.SeparateSegmentLabelmap(snapshot.segmentId)
                    _setLayer(segment, layer, snapshot.generatedTag)
                else:
                    segment = slicer.vtkSegment()
                    segment.SetName(snapshot.name)
                    segment.SetColor(*snapshot.color)
                    segment.SetTag(segment.GetTerminologyEntryTagName(), snapshot.terminology)
                    _setLayer(segment, layer, snapshot.generatedTag)
                    segmentation.AddSegment(segment, snapshot.segmentId)
                layer.Modified()
                self._node.Modified()
            self._maskCache[snapshot.segmentId] = (
                self._getMaskKey(snapshot.segmentId, snapshot.mask.image),
                snapshot.mask,
            )

    def _getMaskKey(self, segmentId: str, grid: Image) -> tuple:
        return getSegmentsChangeKey(self._node, [segmentId]), grid.shape

    def _readMask(self, segmentId: str, grid: Image) -> tuple[tuple, SegmentMask]:
        key = self._getMaskKey(segmentId, grid)
        if segmentId in self._maskCache and self._maskCache[segmentId][0] == key:
            return self._maskCache[segmentId]
        segmentGrid, (mask,) = segments.getSegmentMasks(self._node, [segmentId])
        return key, SegmentMask(grid.with_array(resample(segmentGrid.with_array(mask), grid, nearest=True)))


def _setLayer(segment: Segment, layer: object, generatedTag: str) -> None:
    segment.SetLabelValue(1)
    segment.AddRepresentation(segments.LABELMAP, layer)
    if generatedTag:
        segment.SetTag(GENERATED_TAG, generatedTag)


def getSegmentTag(segment: Segment, name: str) -> str:
    value = vtk.reference("")
    segment.GetTag(name, value)
    return str(value)

"""The segments of a result's classes: reading them with their edits, and writing labels into them in place."""

from collections.abc import Sequence

import numpy as np
import slicer

from spaem.core.image import Image
from SpAEMCommonLib import nodes, segments
from SpAEMCommonLib.segments import LABELMAP, SURFACE
from SpAEMCommonLib.slicer_types import ImageData, SegmentationNode


class ClassSegments:
    """Reads and writes the segments that have `labelValues`, and never touches the node's other segments."""

    def __init__(self, node: SegmentationNode, labelValues: Sequence[int]) -> None:
        self.node, self.labelValues = node, tuple(labelValues)
        self._layer: ImageData | None = None
        self._writtenKey: tuple | None = None
        self._hasUnannouncedWrite = False

    @property
    def valuesById(self) -> dict[str, int]:
        """The label value of each segment that has not been deleted."""
        segmentation = self.node.GetSegmentation()
        valuesById = {segments.makeSegmentId(value): value for value in self.labelValues}
        return {segmentId: value for segmentId, value in valuesById.items() if segmentation.GetSegment(segmentId)}

    @property
    def hasSurface(self) -> bool:
        return self.node.GetSegmentation().ContainsRepresentation(SURFACE)

    def setSurfaceShown(self, isShown: bool) -> None:
        if isShown:
            self.node.CreateClosedSurfaceRepresentation()
        elif self.hasSurface:
            self.node.RemoveClosedSurfaceRepresentation()

    def getChangeKey(self) -> tuple:
        """Return a cache key that changes with these segments' voxels and with the node's transform."""
        return getSegmentsChangeKey(self.node, list(self.valuesById))

    def readMasks(self) -> tuple[Image, list[np.ndarray]]:
        """Return the grid in world space, and a boolean mask on it for each entry of `valuesById`."""
        grid, masks = segments.getSegmentMasks(self.node, list(self.valuesById))
        return grid, list(masks)

    def claimLayer(self) -> None:
        """Use the labelmap that `segments.addSegmentation` has just created for later writes."""
        self._layer = self.node.GetSegmentation().GetSegment(next(iter(self.valuesById))).GetRepresentation(LABELMAP)
        self._writtenKey = self.getChangeKey()

    def write(self, labels: Image) -> None:
        """Write `labels` quickly enough for a drag. The slice views follow at once, and the rest at `announceWrite`."""
        layer = self._layer if self._writtenKey == self.getChangeKey() else None
        isNewLayer = layer is None
        layer = layer or segments.createLabelmapLayer(labels, nodes.getWorldMatrix(self.node))
        nodes.getVoxelArray(layer)[..., 0] = labels.array
        if isNewLayer:
            self._replaceLayer(layer)
        layer.GetPointData().GetScalars().Modified()  # Modifying the layer itself would discard every surface.
        self._writtenKey, self._hasUnannouncedWrite = self.getChangeKey(), True
        self.node.Modified()

    def announceWrite(self) -> None:
        """Update Slicer's closed surface and Segment Editor after `write`."""
        if self._layer and self._hasUnannouncedWrite and self._writtenKey == self.getChangeKey():
            hadSurface = self.hasSurface
            self._layer.Modified()
            self.setSurfaceShown(hadSurface)
            self._writtenKey = self.getChangeKey()
        self._hasUnannouncedWrite = False

    def _replaceLayer(self, layer: ImageData) -> None:
        """Slicer may have cropped the previous layer, or stored other segments in it."""
        segmentation, valuesById, hadSurface = self.node.GetSegmentation(), self.valuesById, self.hasSurface
        with slicer.util.NodeModify(self.node):
            for segmentId, value in valuesById.items():
                if segmentation.GetNumberOfSegments() > len(valuesById):
                    segmentation.SeparateSegmentLabelmap(segmentId)
                segmentation.GetSegment(segmentId).AddRepresentation(LABELMAP, layer)
                segmentation.GetSegment(segmentId).SetLabelValue(value)
            self.setSurfaceShown(hadSurface)
        self._layer = layer


def getSegmentsChangeKey(node: SegmentationNode, segmentIds: Sequence[str]) -> tuple:
    """Return a cache key that changes with the voxels of `segmentIds` and with the transform of `node`."""
    segmentation, matrix = node.GetSegmentation(), nodes.getWorldMatrix(node)
    transformKey = node.GetParentTransformNode().GetTransformToWorldMTime() if matrix is None else matrix.tobytes()
    representationName = segmentation.GetSourceRepresentationName()
    layers = [segmentation.GetSegment(segmentId).GetRepresentation(representationName) for segmentId in segmentIds]
    return transformKey, tuple(segmentIds), tuple(layer and layer.GetMTime() for layer in layers)

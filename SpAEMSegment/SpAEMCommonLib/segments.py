"""Conversion between segmentation or labelmap nodes and label images in world coordinates."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import cast

import numpy as np
import slicer
import vtk
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.files import get_segment_style
from SpAEMCommonLib import nodes
from SpAEMCommonLib.slicer_types import DisplayableNode, ImageData, Segment, SegmentationNode, VolumeNode

LABELMAP = "Binary labelmap"
SURFACE = "Closed surface"
_GEOMETRY_PARAMETER = "Reference image geometry"


def makeSegmentId(value: int | str) -> str:
    """Return the ID that `addSegmentation` gives to the segment of the label `value`."""
    return f"SpAEM_{value}"


def getSegmentNames(node: SegmentationNode) -> dict[str, str]:
    """Return the name of each segment by its ID, in the segmentation's order."""
    segmentation = node.GetSegmentation()
    return {
        segmentId: segmentation.GetSegment(segmentId).GetName() or segmentId
        for segmentId in segmentation.GetSegmentIDs()
    }


def getSegmentValues(node: SegmentationNode, segmentIds: list[str] | None = None) -> dict[str, int]:
    """Return the label value of each segment by its ID, or 1, 2 and so on if separate layers repeat a value."""
    segmentIds = list(getSegmentNames(node)) if segmentIds is None else segmentIds
    values = [node.GetSegmentation().GetSegment(segmentId).GetLabelValue() for segmentId in segmentIds]
    areUnique = len(set(values)) == len(values)
    return dict(zip(segmentIds, values if areUnique else range(1, len(values) + 1), strict=True))


def labelsFromNode(node: DisplayableNode, values: Mapping[str, int] | None = None) -> Image:
    """Return a labelmap or mask volume unchanged, or the segments whose IDs are in `values`, each with its value.

    Segments are returned on the full grid of their source volume. Where they overlap, the later one takes precedence.
    """
    if node.IsA("vtkMRMLVolumeNode"):
        return nodes.imageFromVolume(cast(VolumeNode, node))
    segmentationNode = cast(SegmentationNode, node)
    values = getSegmentValues(segmentationNode) if values is None else values
    grid, masks = getSegmentMasks(segmentationNode, list(values))
    return mergeMasks(grid, values.values(), masks)


def mergeMasks(grid: Image, values: Collection[int], masks: Iterable[np.ndarray]) -> Image:
    """Return a labelmap on `grid` in which each Boolean mask has its label value. Later masks take precedence."""
    array = np.zeros(grid.shape, np.uint8 if max(values, default=0) < 256 else np.uint16)
    for value, mask in zip(values, masks, strict=True):
        np.maximum(array * ~mask, mask * array.dtype.type(value), out=array)
    return grid.with_array(array)


def getSegmentMasks(node: SegmentationNode, segmentIds: list[str]) -> tuple[Image, Iterator[np.ndarray]]:
    """Return the segmentation's grid, enlarged to hold all of `segmentIds`, and each one's Boolean mask on it."""
    segmentation, name = node.GetSegmentation(), node.GetName()
    if segmentIds and not segmentation.ContainsRepresentation(LABELMAP):
        segmentation = slicer.vtkSegmentation()  # The conversion is done in a copy, to leave the scene unchanged.
        segmentation.DeepCopy(node.GetSegmentation())
        segmentation.CreateRepresentation(LABELMAP)
    segments = [segmentation.GetSegment(segmentId) for segmentId in segmentIds]
    layers = [segment.GetRepresentation(LABELMAP) for segment in segments]
    layerImages = [_viewLayer(layer, name) if layer and not layer.IsEmpty() else None for layer in layers]
    geometry = slicer.vtkOrientedImageData()
    if serializedGeometry := segmentation.GetConversionParameter(_GEOMETRY_PARAMETER):
        slicer.vtkSegmentationConverter.DeserializeImageGeometry(serializedGeometry, geometry, False)
    grids = ([] if geometry.IsEmpty() else [_viewLayer(geometry, name)]) + list(filter(None, layerImages))
    if not grids:
        raise InputError(_("{name}: the segmentation is empty").format(name=name))
    grid = nodes.createBoundingGrid(grids[0], np.concatenate([image.corners for image in grids]))

    def createMask(segment: Segment, layer: Image | None) -> np.ndarray:
        localMask = layer.with_array(layer.array == segment.GetLabelValue()) if layer else grid
        return nodes.transformToWorld(
            grid.with_array(resample(localMask, grid, nearest=True)), node, nearest=True
        ).array

    return nodes.transformToWorld(grid, node, nearest=True), map(createMask, segments, layerImages)


def createLabelmapLayer(labels: Image, worldMatrix: np.ndarray | None) -> ImageData:
    """Return an uninitialised vtkOrientedImageData on the grid of `labels`, which is in world coordinates.

    `worldMatrix` (4, 4) is the parent transform of the segmentation that the layer is for; None is the identity.
    """
    layer = slicer.vtkOrientedImageData()
    matrix = labels.ijk_to_ras if worldMatrix is None else np.linalg.solve(worldMatrix, labels.ijk_to_ras)
    layer.SetImageToWorldMatrix(slicer.util.vtkMatrixFromArray(matrix))
    layer.SetDimensions(*labels.shape[::-1])
    layer.AllocateScalars(vtk.VTK_UNSIGNED_CHAR if labels.array.itemsize == 1 else vtk.VTK_UNSIGNED_SHORT, 1)
    return layer


def addSegmentation(
    labels: Image, names: Mapping[int, str], name: str, source: VolumeNode | None = None
) -> SegmentationNode:
    """Add a node called `name`, with one segment for each label value in `names`, to the study of `source`."""
    node = nodes.addNode("vtkMRMLSegmentationNode", name)
    if source:
        if nodes.getWorldMatrix(source) is not None:
            node.SetAndObserveTransformNodeID(source.GetTransformNodeID())
        node.SetNodeReferenceID(node.GetReferenceImageGeometryReferenceRole(), source.GetID())
        nodes.moveToSameParent(node, source)
    node.CreateDefaultDisplayNodes()
    layer = createLabelmapLayer(labels, nodes.getWorldMatrix(node))
    nodes.getVoxelArray(layer)[..., 0] = labels.array
    segmentation = node.GetSegmentation()
    serializedGeometry = slicer.vtkSegmentationConverter.SerializeImageGeometry(layer)
    segmentation.SetConversionParameter(_GEOMETRY_PARAMETER, serializedGeometry)
    for value, segmentName in names.items():
        segment, style = slicer.vtkSegment(), get_segment_style(segmentName, value)
        segment.SetName(segmentName)
        segment.SetColor(*style.colour)
        segment.SetTag(segment.GetTerminologyEntryTagName(), style.terminology)
        segment.SetLabelValue(value)
        segment.AddRepresentation(LABELMAP, layer)
        segmentation.AddSegment(segment, makeSegmentId(value))
    return node


def _viewLayer(layer: ImageData, name: str) -> Image:
    """Return a view of a vtkOrientedImageData, or only its grid if it has no scalars."""
    imageToWorld, extentOffset = vtk.vtkMatrix4x4(), np.eye(4)
    layer.GetImageToWorldMatrix(imageToWorld)
    extentOffset[:3, 3] = layer.GetExtent()[::2]
    hasScalars = layer.GetPointData().GetScalars()
    array = nodes.getVoxelArray(layer) if hasScalars else np.broadcast_to(False, layer.GetDimensions()[::-1])
    return Image.from_ijk(array, slicer.util.arrayFromVTKMatrix(imageToWorld) @ extentOffset, name)

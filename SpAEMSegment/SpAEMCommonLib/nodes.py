"""Conversion between MRML volumes or markups and arrays in world coordinates (RAS millimetres)."""

import itertools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import slicer
import vtk
from slicer.i18n import tr as _
from vtk.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from spaem.core.errors import InputError
from spaem.core.image import Image
from SpAEMCommonLib.slicer_types import DisplayableNode, ImageData, MarkupsNode, Node, RoiNode, VolumeNode

_WARP_SAMPLES_PER_AXIS = 7  # Points at which a non-linear transform is evaluated to bound its output.
_MIN_VISIBLE_PROBABILITY = 0.02


def getWorldMatrix(node: DisplayableNode) -> np.ndarray | None:
    """Return the (4, 4) matrix of the parent transforms of `node`, or None if they are not linear."""
    parent, matrix = node.GetParentTransformNode(), vtk.vtkMatrix4x4()
    if parent:
        if not parent.IsTransformToWorldLinear():
            return None
        parent.GetMatrixTransformToWorld(matrix)
    return slicer.util.arrayFromVTKMatrix(matrix)


def transformToWorld(image: Image, node: DisplayableNode, nearest: bool) -> Image:
    """Return `image`, which is in the local coordinates of `node`, in world coordinates.

    Only a non-linear transform resamples it, by nearest-neighbour interpolation if `nearest` and otherwise linearly.
    """
    if (matrix := getWorldMatrix(node)) is not None:
        return replace(image, affine=matrix @ image.affine)
    toWorld, imageData, reslice = vtk.vtkGeneralTransform(), vtk.vtkImageData(), vtk.vtkImageReslice()
    node.GetParentTransformNode().GetTransformToWorld(toWorld)
    axisSamples = [np.linspace(-0.5, size - 0.5, _WARP_SAMPLES_PER_AXIS) for size in image.shape]
    samplePoints = image.to_ras(list(itertools.product(*axisSamples)))
    grid = createBoundingGrid(image, np.array([toWorld.TransformPoint(point) for point in samplePoints]))
    imageData.SetDimensions(image.shape[::-1])
    imageData.GetPointData().SetScalars(numpy_to_vtk(image.array.astype(np.float32).ravel(), deep=True))
    outputToInput = vtk.vtkGeneralTransform()
    outputToInput.Concatenate(np.linalg.inv(image.ijk_to_ras).ravel())
    outputToInput.Concatenate(toWorld.GetInverse())
    outputToInput.Concatenate(grid.ijk_to_ras.ravel())
    reslice.SetInputData(imageData)
    reslice.SetResliceTransform(outputToInput)
    reslice.SetInterpolationMode(vtk.VTK_NEAREST_INTERPOLATION if nearest else vtk.VTK_LINEAR_INTERPOLATION)
    reslice.SetOutputOrigin(0, 0, 0)
    reslice.SetOutputSpacing(1, 1, 1)
    reslice.SetOutputExtent([bound for size in grid.shape[::-1] for bound in (0, size - 1)])
    reslice.Update()
    dtype = image.array.dtype if nearest else np.float32
    return grid.with_array(getVoxelArray(reslice.GetOutput())[..., 0].astype(dtype))


def createBoundingGrid(image: Image, points: np.ndarray) -> Image:
    """Return the smallest grid on the lattice of `image` that holds `points`, (n, 3) in RAS. It allocates no voxels."""
    indices = image.to_index(points)
    first, last = np.floor(indices.min(axis=0) + 0.51), np.ceil(indices.max(axis=0) - 0.51)
    matrix = image.ijk_to_ras
    matrix[:3, 3] = image.to_ras(first)
    return Image.from_ijk(np.broadcast_to(False, np.maximum(last - first + 1, 1).astype(int)), matrix, image.name)


def getIjkToRas(volume: VolumeNode) -> np.ndarray:
    """Return the (4, 4) matrix of `volume`, without its parent transforms."""
    matrix = vtk.vtkMatrix4x4()
    volume.GetIJKToRASMatrix(matrix)
    return slicer.util.arrayFromVTKMatrix(matrix)


def getVoxelArray(imageData: ImageData) -> np.ndarray:
    """Return a view of the scalars of `imageData`, with the shape (k, j, i, component)."""
    return vtk_to_numpy(imageData.GetPointData().GetScalars()).reshape(*imageData.GetDimensions()[::-1], -1)


def copyLocalImage(volume: VolumeNode) -> Image:
    """Return a copy of a scalar, label or colour volume, without its parent transforms."""
    name = volume.GetName()
    if not (volume.GetImageData() and volume.GetImageData().GetPointData().GetScalars()):
        raise InputError(_("{name}: the volume is empty").format(name=name))
    return Image.from_ijk(getVoxelArray(volume.GetImageData()).copy(), getIjkToRas(volume), name)


def imageFromVolume(volume: VolumeNode) -> Image:
    """Return a copy of a scalar, label or colour volume, in world coordinates."""
    return transformToWorld(copyLocalImage(volume), volume, nearest=volume.IsA("vtkMRMLLabelMapVolumeNode"))


def updateVolume(
    volume: VolumeNode, image: Image, colours: str | None = None, limits: tuple[float, float] | None = None
) -> VolumeNode:
    """Copy `image` into `volume`. `colours` is the ID of a colour node, and `limits` is the display range."""
    volume.CreateDefaultDisplayNodes()
    displayNode = volume.GetDisplayNode()
    if colours:
        displayNode.SetAndObserveColorNodeID(colours)
    if limits:
        displayNode.AutoWindowLevelOff()
        displayNode.SetWindowLevelMinMax(*limits)
    # The voxels are set last, so that Slicer computes no histogram for a range that `limits` replaces.
    volume.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(image.ijk_to_ras))
    slicer.util.updateVolumeFromArray(volume, image.array.view(np.uint8) if image.array.dtype == bool else image.array)
    # A new display node keeps the window 0 to 256 until it is modified.
    displayNode.Modified()
    return volume


def addVolume(image: Image, name: str, className: str = "vtkMRMLScalarVolumeNode") -> VolumeNode:
    return updateVolume(addNode(className, name), image)


def showProbability(volume: VolumeNode, image: Image) -> VolumeNode:
    """Copy probabilities in [0, 1] into `volume`, and display them in colour, with those near zero transparent."""
    displayNode = updateVolume(volume, image, "vtkMRMLColorTableNodeFileViridis.txt", (0, 1)).GetDisplayNode()
    displayNode.SetThreshold(_MIN_VISIBLE_PROBABILITY, 2)
    displayNode.ApplyThresholdOn()
    return volume


def addNode(className: str, name: str) -> Any:
    """Add a node with a unique name. Its type depends on `className`, so the caller annotates it."""
    return slicer.mrmlScene.AddNewNodeByClass(className, generateUniqueName(name))


def generateUniqueName(name: str) -> str:
    """Return `name`, followed by a number if a node in the scene already has it."""
    candidates = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if not slicer.mrmlScene.GetFirstNodeByName(candidate))


def moveToSameParent(node: Node, sibling: Node) -> None:
    """Move `node` to the subject hierarchy item, such as a study, that holds `sibling`."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    if siblingItem := hierarchy.GetItemByDataNode(sibling):
        parentItem = hierarchy.GetItemParent(siblingItem)
        hierarchy.SetItemParent(hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(parentItem, node), parentItem)


def getDefinedPointIndices(markups: MarkupsNode | None) -> list[int]:
    """Return the indices of the control points, without the preview point that follows the mouse."""
    if not markups:
        return []
    indices = range(markups.GetNumberOfControlPoints())
    return [index for index in indices if markups.GetNthControlPointPositionStatus(index) == markups.PositionDefined]


def getDefinedPoints(markups: MarkupsNode | None) -> np.ndarray:
    """Return (n, 3): the world coordinates of the points of `getDefinedPointIndices`."""
    if not markups:
        return np.empty((0, 3))
    points = [tuple(markups.GetNthControlPointPositionWorld(index)) for index in getDefinedPointIndices(markups)]
    return np.array(points, float).reshape(-1, 3)


def getRoiAxes(roi: RoiNode | None) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the centre (3,) and the half edges (3, 3 columns) of `roi` in world coordinates, or None until drawn."""
    if not roi or not any(roi.GetSize()) or roi.GetNumberOfUndefinedControlPoints(True):
        return None
    objectToWorld = slicer.util.arrayFromVTKMatrix(roi.GetObjectToWorldMatrix())
    return objectToWorld[:3, 3], objectToWorld[:3, :3] * np.array(roi.GetSize()) / 2


def getChangeKey(node: Node | None) -> tuple[Hashable, ...] | None:
    """Return a value that changes with the content or the world position of a volume, segmentation or prior."""
    if not node:
        return None
    if not node.IsA("vtkMRMLTransformableNode"):
        return node.GetID(), node.GetAttribute("SpAEM.Prior")
    matrix = getWorldMatrix(cast(DisplayableNode, node))
    transformKey = node.GetParentTransformNode().GetTransformToWorldMTime() if matrix is None else matrix.tobytes()
    if node.IsA("vtkMRMLVolumeNode"):
        imageData = node.GetImageData()
        return (
            node.GetID(),
            transformKey,
            getIjkToRas(cast(VolumeNode, node)).tobytes(),
            imageData and imageData.GetMTime(),
        )
    segmentation = node.GetSegmentation()
    representationName = segmentation.GetSourceRepresentationName()
    representations = {
        segmentId: segmentation.GetSegment(segmentId).GetRepresentation(representationName)
        for segmentId in segmentation.GetSegmentIDs()
    }
    segmentKeys = ((segmentId, data and data.GetMTime()) for segmentId, data in representations.items())
    return node.GetID(), transformKey, *segmentKeys

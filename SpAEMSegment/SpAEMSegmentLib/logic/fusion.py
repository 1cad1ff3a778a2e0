"""Two outlines of one patient, such as from MRI and ultrasound, shown together and prepared for registration.

The other scan and its result are never moved, so their exports do not change. Copies of them lie under one transform,
which starts by aligning the two glands' axes and centroids, and which a registration module can refine.
"""

import numpy as np
import slicer
from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image, find_bounding_region
from spaem.core.resample import resample
from spaem.pipeline.pair import check_same_patient
from SpAEMCommonLib import dicom_metadata, nodes, segments, tables, visibility
from SpAEMCommonLib.slicer_types import Node, SegmentationNode, VolumeNode
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic.node_removal import removeNode
from SpAEMSegmentLib.logic.other_structures import OtherStructures
from SpAEMSegmentLib.logic.parameters import Parameters
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_keys import FUSION_ROLES

_OTHER_GLAND_COLOR = (1.0, 0.35, 0.85)
_FOREGROUND_OPACITY = 0.5
_DISTANCE_SPACING_MM = 1.0
_DISTANCE_MARGIN_MM = 20.0


def getFusionNode(parameters: Parameters, name: str) -> Node | None:
    """Return the selected scan's node for a key of `FUSION_ROLES`, if it exists."""
    owner = parameters.findNode(shared=False)
    return owner.GetNodeReference(FUSION_ROLES[name]) if owner else None


def selectOtherResult(parameters: Parameters, node: SegmentationNode | None) -> None:
    """Select the result to show with the selected one. The previous one's alignment does not apply to it."""
    _removeNodes(parameters, *FUSION_ROLES)
    parameters.fusionResult = node


def showTogether(parameters: Parameters, result: Result) -> None:
    """Show copies of the other scan and of its segments over the selected scan."""
    other, volume = _requireOtherResult(parameters, result), parameters.requireVolume()
    assert other.volume
    hideOther(parameters)
    transform, owner = _requireTransform(parameters, result, other), parameters.requireNode(shared=False)
    name = _("{name} (aligned)")
    scanCopy = nodes.addVolume(nodes.imageFromVolume(other.volume), name.format(name=other.volume.GetName()))
    labels = other.getLabels()
    gland = labels.with_array((labels.array != 0).view(np.uint8))
    outlineCopy = segments.addSegmentation(gland, {1: "Prostate"}, name.format(name=other.record.name))
    outlineCopy.SetNodeReferenceID(outlineCopy.GetReferenceImageGeometryReferenceRole(), volume.GetID())
    outlineCopy.GetSegmentation().GetNthSegment(0).SetColor(*_OTHER_GLAND_COLOR)
    outlineCopy.GetDisplayNode().SetOpacity2DFill(0)
    outlineCopy.GetDisplayNode().SetSliceIntersectionThickness(2)
    OtherStructures(outlineCopy).write(other.readOtherStructures())
    scanCopy.SetNodeReferenceID(visibility.SCAN_ROLE, volume.GetID())
    for key, node in (("scan", scanCopy), ("outline", outlineCopy)):
        node.SetAndObserveTransformNodeID(transform.GetID())
        owner.SetNodeReferenceID(FUSION_ROLES[key], node.GetID())
    slicer.util.setSliceViewerLayers(foreground=scanCopy, foregroundOpacity=_FOREGROUND_OPACITY)


def hideOther(parameters: Parameters) -> None:
    """Remove the copies. The transform stays, because it may hold a registration."""
    _removeNodes(parameters, "scan", "outline")


def createDistanceMapsTask(parameters: Parameters, result: Result) -> Task[tuple[VolumeNode, VolumeNode, Node]]:
    """Return a task that adds the inputs of an intensity-based registration of the two outlines.

    Its result is the signed distance maps of the selected (fixed) and the other (moving) gland, and the transform.
    """
    other = _requireOtherResult(parameters, result)
    labelmaps, owner, volume = (
        [result.getLabels(), other.getLabels()],
        parameters.requireNode(shared=False),
        result.volume,
    )

    def work(_progress: ProgressCallback) -> list[Image]:
        return list(map(_computeSignedDistance, labelmaps))

    def finish(distanceMaps: list[Image]) -> tuple[VolumeNode, VolumeNode, Node]:
        added = []
        for key, source, distanceMap in zip(("fixed", "moving"), (result, other), distanceMaps, strict=True):
            name = _("{name} distance").format(name=source.record.name)
            node = tables.getOrCreateOwnedNode(owner, FUSION_ROLES[key], "vtkMRMLScalarVolumeNode", name)
            node.SetNodeReferenceID(visibility.SCAN_ROLE, volume.GetID() if volume else None)
            added.append(nodes.updateVolume(node, distanceMap))
        return added[0], added[1], _requireTransform(parameters, result, other)

    return Task(work, finish, [result.node, other.node, owner])


def computeAlignment(fixed: Image, fixedAxes: np.ndarray, moving: Image, movingAxes: np.ndarray) -> np.ndarray:
    """Return the rigid (4, 4) matrix that takes the centroid and the axes of the `moving` labels to the `fixed` ones.

    The first two columns of each (3, 3) axes matrix point to the base and posterior.
    """
    fixedFrame, movingFrame = (
        np.column_stack([*axes.T[:2], np.cross(*axes.T[:2])]) for axes in (fixedAxes, movingAxes)
    )
    left, _singularValues, right = np.linalg.svd(fixedFrame @ np.linalg.inv(movingFrame))
    fixedCentroid, movingCentroid = (
        labels.to_ras(np.argwhere(labels.array).mean(axis=0)) for labels in (fixed, moving)
    )
    matrix = np.eye(4)
    matrix[:3, :3] = left @ right
    matrix[:3, 3] = fixedCentroid - matrix[:3, :3] @ movingCentroid
    return matrix


def _requireOtherResult(parameters: Parameters, result: Result) -> Result:
    other = Result(parameters.fusionResult) if parameters.fusionResult else None
    if not (other and other.volume and result.volume) or other.volume is result.volume:
        raise InputError(_("Choose the outline of the patient's other scan"))
    for candidate in (result, other):
        labels, name = candidate.getLabels(), candidate.node.GetName()
        if candidate.axes is None or not candidate.hasParallelSlices or not labels.array.any():
            raise InputError(_("{name}: is not a prostate outline in parallel slices").format(name=name))
        if labels.uncalibrated or candidate.hasSpacingChanged:
            raise InputError(_("{name}: its scale is unknown, so it cannot be aligned").format(name=name))
    volumes = result.volume, other.volume
    names = _("{first} and {second}").format(first=volumes[0].GetName(), second=volumes[1].GetName())
    check_same_patient([dicom_metadata.getStudyAttributes(volume) for volume in volumes], names)
    return other


def _requireTransform(parameters: Parameters, result: Result, other: Result) -> Node:
    if transform := getFusionNode(parameters, "transform"):
        return transform
    assert result.axes is not None
    assert other.axes is not None
    name = _("{moving} to {fixed}").format(moving=other.record.name, fixed=result.record.name)
    owner = parameters.requireNode(shared=False)
    transform = tables.getOrCreateOwnedNode(owner, FUSION_ROLES["transform"], "vtkMRMLLinearTransformNode", name)
    matrix = computeAlignment(result.getLabels(), result.axes, other.getLabels(), other.axes)
    transform.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(matrix))
    return transform


def _removeNodes(parameters: Parameters, *names: str) -> None:
    for node in filter(None, [getFusionNode(parameters, name) for name in names]):
        removeNode(node)


def _computeSignedDistance(labels: Image) -> Image:
    """Return the signed distance to the gland's surface, in millimetres, on an isotropic grid around the gland.

    It is offset by `_DISTANCE_MARGIN_MM` and clipped, so that it is 0 at the grid's border, as it is beyond it.
    """
    from scipy import ndimage

    block, affine = labels.cropped(find_bounding_region(labels.array)), np.eye(4)
    affine[:3, :3] = block.directions * _DISTANCE_SPACING_MM
    affine[:3, 3] = block.to_ras(-0.5 - _DISTANCE_MARGIN_MM / block.spacing)
    shape = np.ceil((block.spacing * block.shape + 2 * _DISTANCE_MARGIN_MM) / _DISTANCE_SPACING_MM).astype(int) + 1
    grid = Image(np.broadcast_to(False, shape), affine)
    isInside = resample(labels.with_array((labels.array != 0).astype(np.float32)), grid) > 0.5
    inside, outside = (ndimage.distance_transform_edt(side, _DISTANCE_SPACING_MM) for side in (isInside, ~isInside))
    return grid.with_array(np.maximum(inside - outside, -_DISTANCE_MARGIN_MM).astype(np.float32) + _DISTANCE_MARGIN_MM)

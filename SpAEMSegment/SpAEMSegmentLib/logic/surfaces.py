"""Surfaces that are computed off the main thread, for STL files and for the 3D view."""

import numpy as np
import vtk
from slicer.i18n import tr as _
from vtk.util.numpy_support import numpy_to_vtk

from spaem.core.execution import ProgressCallback
from spaem.core.image import Image, find_bounding_region
from spaem.pipeline import TISSUE
from SpAEMCommonLib import nodes, tables, visibility
from SpAEMCommonLib.slicer_types import DisplayableNode, VtkObject
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.scene_keys import MODEL_ROLE

_CORTEX_LEVEL = 0.7  # Above 0.5, so that a sulcus one voxel wide stays open.
_CORTEX_SPACING_MM = 1.5  # At 1 mm there are 570,000 triangles, which take 0.1 s to draw without a GPU.
_CORTEX_COLOR = (0.93, 0.78, 0.70)
_GREY_MATTER_VALUE = 2
_VOLUME_TOLERANCE = 0.002


def createOrganSurface(mask: Image) -> VtkObject:
    """Return a smooth closed vtkPolyData that has the volume of `mask`."""
    from spaem.editing.surface_field import compute_smooth_field

    return _contourAtMaskVolume(compute_smooth_field(mask), mask)


def createTissueSurface(mask: Image) -> VtkObject:
    """Return a vtkPolyData that has the volume and every fold of `mask`."""
    return _contourAtMaskVolume(_blurMask(mask), mask)


def createModelTask(result: Result) -> Task[DisplayableNode]:
    """Return a task that adds or updates the result's model: the whole organ, or a brain's cortex."""
    labels, volume, isBrain = result.getLabels(), result.volume, result.record.fit.method == TISSUE
    color = (
        _CORTEX_COLOR if isBrain else [component / 255 for component in next(iter(result.colors.values()), (0, 0, 0))]
    )

    sweep = result.sweep

    def work(progress: ProgressCallback) -> VtkObject:
        progress(0.3, "Making the surface")
        spatialLabels = sweep.reconstruct_labels(labels) if sweep else labels
        mask = spatialLabels.with_array(spatialLabels.array >= (_GREY_MATTER_VALUE if isBrain else 1))
        if not mask.array.any():
            return vtk.vtkPolyData()
        return _createCortexSurface(mask) if isBrain else createOrganSurface(mask)

    def finish(surface: VtkObject) -> DisplayableNode:
        name = (_("{name} cortex") if isBrain else _("{name} surface")).format(name=(volume or result.node).GetName())
        model = tables.getOrCreateOwnedNode(result.node, MODEL_ROLE, "vtkMRMLModelNode", name)
        model.SetNodeReferenceID(visibility.SCAN_ROLE, volume.GetID() if volume else None)
        model.SetAndObservePolyData(surface)
        model.CreateDefaultDisplayNodes()
        model.GetDisplayNode().SetColor(*color)
        model.GetDisplayNode().SetBackfaceCulling(True)
        nodes.moveToSameParent(model, result.node)
        return model

    return Task(work, finish, [result.node, volume])


def _createCortexSurface(mask: Image) -> VtkObject:
    from scipy import ndimage

    field = _blurMask(mask)
    steps = np.maximum(_CORTEX_SPACING_MM / field.spacing, 1)
    shape = tuple(np.ceil(field.shape / steps).astype(int) + 1)
    coarse = ndimage.affine_transform(field.array, steps, output_shape=shape, order=1)
    return _extractContour(Image(coarse, field.affine * [*steps, 1]), _CORTEX_LEVEL)


def _blurMask(mask: Image) -> Image:
    from scipy import ndimage

    block, shift = mask.cropped(find_bounding_region(mask.array)), np.eye(4)
    shift[:3, 3] = -2
    return Image(ndimage.gaussian_filter(np.pad(block.array, 2).astype(np.float32), 0.6), block.affine @ shift)


def _contourAtMaskVolume(field: Image, mask: Image) -> VtkObject:
    """Choose the level by counting the field's voxels, then correct the count by the volume of the surface."""
    targetMm3 = countedMm3 = np.count_nonzero(mask.array) * mask.voxel_mm3
    levels, massProperties = np.sort(field.array, axis=None)[::-1], vtk.vtkMassProperties()
    for _iteration in range(3):
        surface = _extractContour(field, float(levels[min(round(countedMm3 / field.voxel_mm3), levels.size - 1)]))
        if not surface.GetNumberOfCells():
            break
        massProperties.SetInputData(surface)
        massProperties.Update()  # GetVolume would do this while holding the GIL.
        if abs(massProperties.GetVolume() / targetMm3 - 1) < _VOLUME_TOLERANCE:
            break
        countedMm3 += targetMm3 - massProperties.GetVolume()
    return surface


def _extractContour(field: Image, level: float) -> VtkObject:
    """Return the isosurface in world space, with its triangles facing outwards."""
    imageData, contour = vtk.vtkImageData(), vtk.vtkFlyingEdges3D()
    imageData.SetDimensions(field.shape[::-1])
    imageData.GetPointData().SetScalars(numpy_to_vtk(field.array.ravel(), deep=True))
    contour.SetInputData(imageData)
    contour.SetValue(0, level)
    contour.ComputeScalarsOff()
    ijkToRas, transformFilter, reverseFilter = (
        vtk.vtkTransform(),
        vtk.vtkTransformPolyDataFilter(),
        vtk.vtkReverseSense(),
    )
    ijkToRas.SetMatrix(field.ijk_to_ras.ravel())
    transformFilter.SetTransform(ijkToRas)
    transformFilter.SetInputConnection(contour.GetOutputPort())
    reverseFilter.SetInputConnection(transformFilter.GetOutputPort())
    lastFilter = reverseFilter if np.linalg.det(field.ijk_to_ras) < 0 else transformFilter
    lastFilter.Update()
    return lastFilter.GetOutput()

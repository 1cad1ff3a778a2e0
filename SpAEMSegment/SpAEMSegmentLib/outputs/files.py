"""A result as a labelmap, a report page or an STL surface."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import vtk
from slicer.i18n import tr as _

from spaem import files
from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.files.stills import get_second_output_path
from spaem.files.writing import OutputTransaction, stage_labels, write_atomically
from spaem.measure import Report
from spaem.measure.approval import format_approval_status
from spaem.pictures.report import PAGE_WIDTH_PX, report_page
from spaem.pipeline.montage import split_pair_labelmaps
from SpAEMCommonLib import dicom_metadata, nodes, pdf_output, source_files
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic import still_pairs, surfaces
from SpAEMSegmentLib.logic.fitting import getInputNodes
from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic

_STL_HEADER_LENGTH = 79


def labelmapTask(logic: SpAEMSegmentLogic, path: Path) -> Task[Path | str]:
    """Write the result with its fixed label values on the scan's full grid. A pair's second still goes beside it."""
    result = logic.requireResult()
    if result.montage:
        return _createPairLabelmapsTask(logic, path)
    labels, classes, provenance, isAssisted = result.getLabels(), result.classes, result.provenance, result.isAssisted()
    if result.volume and (forms := source_files.getNiftiForms(result.volume)):
        labels = forms.attach_to(labels)
    _checkOutputPath(logic, path)
    return Task(lambda _progress: files.write_labels(path, labels, classes, provenance, isAssisted), lambda _none: path)


def reportTask(logic: SpAEMSegmentLogic, path: Path, identified: bool = True) -> Task[Path]:
    """Write the report as PDF or, for any other suffix, HTML. Unless `identified`, it names no patient or reader."""
    _checkOutputPath(logic, path)
    return createPageTask(logic, identified).then(lambda page: savePage(path, page))


def surfaceTask(logic: SpAEMSegmentLogic, path: Path) -> Task[Path]:
    """Write the result's visible classes as STL, in world space and LPS millimetres, as Slicer writes models."""
    result, measureResult = logic.requireResult(), logic.prepareMeasurement()
    labels, valuesById, display = result.getLabels(), result.classSegments.valuesById, result.node.GetDisplayNode()
    sweep = result.sweep
    values = [value for segmentId, value in valuesById.items() if display.GetSegmentVisibility(segmentId)]
    _checkOutputPath(logic, path)

    def work(progress: ProgressCallback) -> None:
        report = measureResult().report
        progress(0.5, "Making the surface")
        _writeStl(
            path, sweep.reconstruct_labels(labels) if sweep else labels, values or list(valuesById.values()), report
        )

    return Task(work, lambda _none: path)


def createPageTask(logic: SpAEMSegmentLogic, isIdentified: bool) -> Task[str]:
    """Return a task whose result is the report as HTML."""
    result, measureResult, volume = logic.requireResult(), logic.prepareMeasurement(), logic.parameters.requireVolume()
    image, labels, colors, axes = nodes.imageFromVolume(volume), result.getLabels(), result.colors, result.axes
    identity = dicom_metadata.getPatientIdentity(volume) if isIdentified else None
    defaults, secondStill = logic.parameters.methodEntry.settings().to_dict(), None
    if montage := result.montage:
        stills = [replace(still, name=image.name) for still in still_pairs.getStills(volume)]
        (image, labels), secondStill = zip(stills, montage.split(labels.array), strict=True)

    def work(_progress: ProgressCallback) -> str:
        return report_page(measureResult().report, image, labels, None, colors, identity, axes, defaults, secondStill)

    return Task(work, str)


def savePage(path: Path, page: str) -> Path:
    if path.suffix.lower() == ".pdf":
        pdf_output.writePdf(path, page, PAGE_WIDTH_PX)
    else:
        files.write_bytes(path, page.encode(errors="replace"))
    return path


def _createPairLabelmapsTask(logic: SpAEMSegmentLogic, path: Path) -> Task[Path | str]:
    result, measureResult = logic.requireResult(), logic.prepareMeasurement()
    labels, classes, record, isAssisted = result.getLabels(), result.classes, result.record.fit, result.isAssisted()
    paths = [path, get_second_output_path(path, result.views[1])]
    for stillPath in paths:
        _checkOutputPath(logic, stillPath)

    def work(_progress: ProgressCallback) -> None:
        labelmaps = split_pair_labelmaps(labels, record.to_dict(), measureResult().report)
        with OutputTransaction() as transaction:
            for stillPath, (stillLabels, provenance) in zip(paths, labelmaps, strict=True):
                isNamed = stillPath == path
                stage_labels(
                    transaction, stillPath, stillLabels, classes, provenance, isAssisted, is_user_specified=isNamed
                )

    return Task(work, lambda _none: f"{paths[0]}, {paths[1].name}")


def _writeStl(path: Path, labels: Image, values: list[int], report: Report) -> None:
    if flag := next((flag for flag in report.flags if flag.withholds), None):
        raise InputError(_("No surface is exported from a result whose size is withheld. ") + flag.message)
    if report.is_2d or report.views:
        raise InputError(_("A single frame has no surface"))
    labelsLps = replace(labels, affine=np.diag([-1, -1, 1, 1]) @ labels.affine)
    # An organ's zones form one surface, whereas each tissue has its own.
    masks = [labels.array == value for value in values] if report.tissue else [np.isin(labels.array, values)]
    createSurface = surfaces.createTissueSurface if report.tissue else surfaces.createOrganSurface
    combined = vtk.vtkAppendPolyData()
    for mask in filter(np.any, masks):
        combined.AddInputData(createSurface(labelsLps.with_array(mask)))
    if not combined.GetTotalNumberOfInputConnections():
        raise InputError(_("The visible segments are empty"))
    writer, approval = vtk.vtkSTLWriter(), format_approval_status(report.approval, named=False)
    writer.SetInputConnection(combined.GetOutputPort())
    writer.SetFileTypeToBinary()
    writer.SetHeader(
        " ".join([f"SPACE=LPS SpAEM {approval}", *(flag.code for flag in report.flags)])[:_STL_HEADER_LENGTH]
    )
    with write_atomically(path) as temporaryPath:
        writer.SetFileName(str(temporaryPath))
        writer.Update()  # Unlike Write, it releases the GIL.
        if writer.GetErrorCode() or not temporaryPath.stat().st_size:
            raise OSError(_("the disk may be full"))


def _checkOutputPath(logic: SpAEMSegmentLogic, path: Path) -> None:
    """Raise `InputError` if `path` is the file of an input."""
    inputs = filter(None, (*getInputNodes(logic.parameters), logic.parameters.reference))
    storable = [node for node in inputs if node.IsA("vtkMRMLStorableNode")]
    files.check_output(path, [name for node in storable for name in source_files.getStorageFiles(node)])

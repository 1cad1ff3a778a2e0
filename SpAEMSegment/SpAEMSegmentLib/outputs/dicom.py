"""A result as DICOM, in its scan's study."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from slicer.i18n import tr as _

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.files import export_dicom
from spaem.files.export import export_pair
from SpAEMCommonLib import nodes, source_files, volume_loading
from SpAEMCommonLib.task import Task
from SpAEMSegmentLib.logic import still_pairs
from SpAEMSegmentLib.logic.result import Result
from SpAEMSegmentLib.logic.segment_logic import SpAEMSegmentLogic
from SpAEMSegmentLib.outputs.files import createPageTask, savePage


@dataclass(frozen=True)
class WrittenDicom:
    """`note` says what was left out, if anything."""

    paths: list[Path]
    note: str


def dicomTask(logic: SpAEMSegmentLogic, directory: Path) -> Task[WrittenDicom]:
    """Write the result as it now stands, with its other structures, as an RTSTRUCT, a SEG, an SR and a PDF."""
    result, measureResult = logic.requireResult(), logic.prepareMeasurement()
    readScans, scanInScene = createSourceReader(result), nodes.imageFromVolume(logic.parameters.requireVolume())
    labels, isAssisted, montage = result.getLabels(), result.isAssisted(), result.montage
    omissionNote = result.describeOmittedStructures()
    earlierFiles = source_files.findStudyDocuments(logic.parameters.requireVolume())

    def resampleToScan(image: Image) -> Image:
        """By voxel, so that a scan that has been moved in the scene still gets contours on its own slices."""
        return image.with_array(resample(image, scanInScene, nearest=True))

    def work(progress: ProgressCallback) -> WrittenDicom:
        progress(0.1, "Writing DICOM")
        scans, measurement, labelsOnScan = readScans(), measureResult(), resampleToScan(labels)
        if montage:
            export = export_pair(scans, montage.split(labelsOnScan.array), measurement.report, assisted=isAssisted)
        else:
            structures = [replace(other, mask=resampleToScan(other.mask)) for other in measurement.otherStructures]
            export = export_dicom(
                scans[0], labelsOnScan, measurement.report, assisted=isAssisted, other_structures=structures
            )
        progress(0.9, "Writing DICOM")
        return WrittenDicom(export.write(directory, earlierFiles), f"{export.note} {omissionNote}".strip())

    return Task(work, lambda written: written, [result.node, result.volume])


def createFilingTask(logic: SpAEMSegmentLogic, directory: Path, isIdentified: bool) -> Task[tuple[Path, WrittenDicom]]:
    """Return a task that writes the DICOM files and the PDF report, whose path is the first item of its result."""
    dicom, page = dicomTask(logic, directory), createPageTask(logic, isIdentified)

    def finish(outcome: tuple[str, WrittenDicom]) -> tuple[Path, WrittenDicom]:
        html, written = outcome
        if not written.paths:
            raise InputError(written.note)
        scanTag = written.paths[-1].stem.rpartition("-")[2]  # Volumes of different patients often have the same name.
        return savePage(directory / f"report-{scanTag}.pdf", html), written

    return Task(lambda progress: (page.work(progress), dicom.work(progress)), finish, dicom.inputs)


def createSourceReader(result: Result) -> Callable[[], list[Image]]:
    """Return a function that reads the result's DICOM scan, or a pair's two. Raise `InputError` if it has none."""
    if not (volume := result.volume):
        raise InputError(_("{name}: its scan is no longer in the scene").format(name=result.node.GetName()))
    if result.montage:
        return still_pairs.createSourceReader(volume)
    readScan = volume_loading.createSourceReader(volume)
    return lambda: [readScan()]

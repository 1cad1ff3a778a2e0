"""The source of a volume node: its files, Slicer's DICOM database, or a sequence."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import slicer
from slicer.i18n import tr as _

from spaem.core.errors import Flag, InputError
from spaem.files import nifti
from spaem.files.dicom import is_dicom
from spaem.files.names import get_image_suffix
from SpAEMCommonLib.slicer_types import Node, SequenceNode, VolumeNode

INSTANCE_UIDS_ATTRIBUTE = "DICOM.instanceUIDs"
_RECORD_ATTRIBUTE = "SpAEM.Source"
_NIFTI_FORMS_ATTRIBUTE = "SpAEM.NiftiForms"


@dataclass(frozen=True)
class SourceRecord:
    """The result of checking a volume against its DICOM files. It holds no attribute of the patient."""

    files: tuple[str, ...] = ()
    flags: tuple[Flag, ...] = ()
    """Those that reading the files raised."""
    paneIndex: int | None = None
    slicesChecksum: int | None = None
    """Identifies the instances that the voxels came from. None if the volume does not have a series' own voxels."""
    frameIndex: int | None = None
    """For a volume that is one frame of the series."""

    def toDict(self) -> dict[str, Any]:
        """Return the form that scenes store. The keys are a released format."""
        flags = [flag.to_dict() for flag in self.flags]
        indices = {"pane": self.paneIndex, "slices": self.slicesChecksum, "frame": self.frameIndex}
        known = {key: value for key, value in indices.items() if value is not None}
        return {"files": self.files, "flags": flags, **known}

    @classmethod
    def fromDict(cls, stored: dict[str, Any]) -> Self:
        flags = tuple(map(Flag.from_dict, stored.get("flags", ())))
        return cls(tuple(stored.get("files", ())), flags, stored.get("pane"), stored.get("slices"), stored.get("frame"))


def getSourceRecord(volume: VolumeNode) -> SourceRecord | None:
    """Return the volume's record, or None if it has not been checked."""
    stored = volume.GetAttribute(_RECORD_ATTRIBUTE)
    return SourceRecord.fromDict(json.loads(stored)) if stored else None


def storeSourceRecord(volume: VolumeNode, record: SourceRecord) -> None:
    volume.SetAttribute(_RECORD_ATTRIBUTE, json.dumps(record.toDict()))


def getStorageFiles(node: Node) -> list[str]:
    """Return the paths that `node` was loaded from or last saved to."""
    storage = node.GetStorageNode()
    if not (storage and storage.GetFileName()):
        return []
    return [storage.GetFullNameFromNthFileName(index) for index in range(-1, storage.GetNumberOfFileNames())]


def getNiftiForms(volume: VolumeNode) -> nifti.NiftiTransforms | None:
    """Return the qform and sform of the volume's NIfTI file, as `storeNiftiForms` stored them or else from the file."""
    if stored := volume.GetAttribute(_NIFTI_FORMS_ATTRIBUTE):
        return nifti.NiftiTransforms.from_dict(json.loads(stored))
    for path in map(Path, getStorageFiles(volume)[:1]):
        if get_image_suffix(path) in (".nii", ".nii.gz"):
            with suppress(InputError, OSError, EOFError):  # The file may have been deleted.
                source = nifti.read_geometry(path).source
                return source if isinstance(source, nifti.NiftiTransforms) else None
    return None


def storeNiftiForms(volume: VolumeNode, source: object) -> None:
    """Store `source`, an `Image.source`, if it is NIfTI's. Slicer drops the forms' codes when it saves the volume."""
    if isinstance(source, nifti.NiftiTransforms):
        volume.SetAttribute(_NIFTI_FORMS_ATTRIBUTE, json.dumps(source.to_dict()))


def getInstanceUids(volume: VolumeNode) -> list[str]:
    """Return the SOP instance UIDs that Slicer's DICOM module recorded. For a sequence, those of all its frames."""
    text = volume.GetAttribute(INSTANCE_UIDS_ATTRIBUTE)
    if selection := findSequence(volume):
        sequence = selection[0]
        frames = map(sequence.GetNthDataNode, range(sequence.GetNumberOfDataNodes()))
        text = " ".join(frame.GetAttribute(INSTANCE_UIDS_ATTRIBUTE) or "" for frame in frames).strip()
        # Saving the scene drops the frames' attributes, but not the UIDs of the subject hierarchy item.
        hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
        if not text and (item := hierarchy.GetItemByDataNode(volume)):
            text = hierarchy.GetItemUID(item, "DICOMInstanceUID")
    return list(dict.fromkeys((text or "").split()))


def isFromDicom(volume: VolumeNode) -> bool:
    """Return whether the scene says that `volume` came from DICOM. No file is opened."""
    record = getSourceRecord(volume)
    return bool((record and record.files) or volume.GetAttribute(INSTANCE_UIDS_ATTRIBUTE))


def getDicomFiles(volume: VolumeNode) -> list[Path]:
    """Return the volume's DICOM files, or [] if it is not from DICOM. Raises `InputError` if they are not found."""
    record = getSourceRecord(volume) or SourceRecord()
    return findDicomFiles(getInstanceUids(volume), record.files, getStorageFiles(volume))


def findDicomFiles(uids: Sequence[str], recordedPaths: Sequence[str], loadedPaths: Sequence[str] = ()) -> list[Path]:
    """Return the first complete set of files: those of `uids` in the database, `recordedPaths` or `loadedPaths`."""
    database = getattr(slicer, "dicomDatabase", None)
    indexedPaths = [database.fileForInstance(uid) for uid in uids] if database and database.isOpen else []
    for names in (indexedPaths, recordedPaths, loadedPaths):
        paths = list(map(Path, dict.fromkeys(names)))
        if paths and all(path.is_file() for path in paths) and is_dicom(paths[0]):
            return paths
    if uids or recordedPaths or any(name.lower().endswith(".dcm") for name in loadedPaths):
        raise InputError(_("its DICOM files are not in Slicer's DICOM database, so its scale cannot be checked"))
    return []


def findStudyDocuments(volume: VolumeNode) -> list[Path]:
    """Return the single-file series, such as reports, that Slicer's DICOM database has in the study of `volume`."""
    database, uids = getattr(slicer, "dicomDatabase", None), getInstanceUids(volume)
    if not (uids and database and database.isOpen and (path := database.fileForInstance(uids[0]))):
        return []
    seriesUids = database.seriesForStudy(database.studyForSeries(database.seriesForFile(path)))
    return [Path(files[0]) for files in map(database.filesForSeries, seriesUids) if len(files) == 1]


def findSequence(volume: VolumeNode) -> tuple[SequenceNode, int] | None:
    """Return the sequence whose proxy node is `volume`, and the index of its selected frame."""
    for browser in slicer.util.getNodesByClass("vtkMRMLSequenceBrowserNode"):
        if sequence := browser.GetSequenceNode(volume):
            return sequence, max(browser.GetSelectedItemNumber(), 0)
    return None


def findSeriesStills(volume: VolumeNode) -> list[VolumeNode]:
    """Return all stills of the series of `volume`. Slicer loads each ultrasound file as a sequence of its own."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()

    def getSeriesUid(node: VolumeNode) -> str:
        item = hierarchy.GetItemByDataNode(node)
        return hierarchy.GetItemUID(item, "DICOM") if item else ""

    def isStill(node: VolumeNode) -> bool:
        selection = findSequence(node)
        return bool(selection and selection[0].GetNumberOfDataNodes() == 1)

    if not ((seriesUid := getSeriesUid(volume)) and isStill(volume)):
        return [volume]
    volumes = slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
    return [node for node in volumes if getSeriesUid(node) == seriesUid and isStill(node)]


def isInUltrasoundStudy(volume: VolumeNode) -> bool:
    """Return whether the study of `volume` has ultrasound. A cropped scan has no other link to its source."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(volume)
    if not item or hierarchy.GetItemLevel(study := hierarchy.GetItemParent(item)) != "Study":
        return False
    rows = range(hierarchy.GetNumberOfItemChildren(study))
    siblings = (hierarchy.GetItemByPositionUnderParent(study, row) for row in rows)
    return any(hierarchy.GetItemAttribute(sibling, "DICOM.Modality") == "US" for sibling in siblings)

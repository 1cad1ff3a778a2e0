"""Metadata of a volume from its DICOM header. No attribute that identifies the patient is copied into the scene."""

from contextlib import suppress
from functools import lru_cache

import slicer

from spaem.core.errors import InputError
from spaem.files.dicom.header import Header, read_header
from spaem.files.dicom.identity import IDENTITY_KEYWORDS, format_identity
from spaem.files.dicom.source import get_study_attributes
from spaem.files.names import infer_contrast_from_name, infer_contrast_from_timing
from SpAEMCommonLib import source_files
from SpAEMCommonLib.slicer_types import VolumeNode

_CONTRAST_ATTRIBUTE = "SpAEM.Contrast"
_UNKNOWN_CONTRAST = "unknown"


def getPatientIdentity(volume: VolumeNode) -> dict[str, str]:
    """Return the patient and study of `volume` as display text, keyed by heading (see `format_identity`)."""
    return format_identity(getStudyAttributes(volume))


def getStudyAttributes(volume: VolumeNode) -> dict[str, str]:
    """Return patient and study attributes by DICOM keyword, from the files or else from the subject hierarchy."""
    if header := _readHeader(volume):
        return get_study_attributes(header)
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item, attributes = hierarchy.GetItemByDataNode(volume), dict[str, str]()
    while item and item != hierarchy.GetSceneItemID():
        for keyword in IDENTITY_KEYWORDS:
            if text := hierarchy.GetItemAttribute(item, f"DICOM.{keyword}"):
                attributes[keyword] = text
        item = hierarchy.GetItemParent(item)
    return attributes


def getContrast(volume: VolumeNode) -> str:
    """Return an MRI's weighting, such as "t1", from the node's name or else its header, or "" if neither tells."""
    contrast = infer_contrast_from_name(volume.GetName()) or _getHeaderContrast(volume)
    return "" if contrast == _UNKNOWN_CONTRAST else contrast


def storeContrast(volume: VolumeNode) -> None:
    """Copy the header's weighting to the node, so that a saved scene keeps it without the DICOM files."""
    if contrast := _getHeaderContrast(volume):
        volume.SetAttribute(_CONTRAST_ATTRIBUTE, contrast)


def _getHeaderContrast(volume: VolumeNode) -> str:
    if stored := volume.GetAttribute(_CONTRAST_ATTRIBUTE):
        return stored
    imageData = volume.GetImageData()
    return _readContrast(volume.GetID(), imageData.GetMTime()) if imageData else ""


@lru_cache(maxsize=32)
def _readContrast(nodeId: str, _modifiedTime: int) -> str:
    """The panel asks at every refresh. `_modifiedTime` is unique in the process, so it identifies the voxels."""
    volume = slicer.mrmlScene.GetNodeByID(nodeId)
    if not (header := volume and _readHeader(volume)):
        return ""
    timesMs = (float(header.get(f"{name}Time") or 0) for name in ("Repetition", "Echo", "Inversion"))
    return infer_contrast_from_name(str(header.get("SeriesDescription") or "")) or infer_contrast_from_timing(*timesMs)


def _readHeader(volume: VolumeNode) -> Header | None:
    with suppress(InputError):
        if files := source_files.getDicomFiles(volume):
            header, uids = read_header(files[0]), source_files.getInstanceUids(volume)
            # A recorded path may by now hold another patient's file.
            return header if not uids or header.get("SOPInstanceUID") in uids else None
    return None

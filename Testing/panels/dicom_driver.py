"""Ultrasound as Slicer's DICOM module loads it: by its own plugins in the application, and likewise in the host."""

import ctk
import numpy as np
import pydicom
import slicer
from pydicom.dataset import Dataset

from spaem.core.image import Image
from spaem.files.export.datasets import encode_dataset
from SpAEMCommonLib import nodes

IN_APPLICATION = hasattr(slicer.modules, "dicomPlugins")
SEQUENCE_PLUGIN, VOLUME_PLUGIN = "DICOMImageSequencePlugin", "DICOMScalarVolumePlugin"
STILL_SOP_CLASS, MULTIFRAME_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.6.1", "1.2.840.10008.5.1.4.1.1.3.1"


def make_dataset(**fields):
    item = Dataset()
    item.update(fields)
    return item


def make_region(pixel, left, top, columns, rows):
    return make_dataset(
        RegionSpatialFormat=1, RegionDataType=1, RegionFlags=2, PhysicalUnitsXDirection=3, PhysicalUnitsYDirection=3,
        PhysicalDeltaX=pixel / 10, PhysicalDeltaY=pixel / 10, RegionLocationMinX0=left, RegionLocationMinY0=top,
        RegionLocationMaxX1=left + columns - 1, RegionLocationMaxY1=top + rows - 1,
    )  # fmt: skip


def write_series(directory, frames, stills=False, get_frame_fields=lambda k: {}, **fields):
    """One multi-frame file, or a file for each frame under names in another order. Returns the files."""
    directory.mkdir(parents=True, exist_ok=True)
    uids = {key: pydicom.uid.generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID")}
    files = []
    for k, part in enumerate(np.split(frames, len(frames)) if stills else [frames]):
        header = make_dataset(
            SOPClassUID=STILL_SOP_CLASS if stills else MULTIFRAME_SOP_CLASS,
            SOPInstanceUID=pydicom.uid.generate_uid(), Modality="US",
            PatientName="Phantom^One", PatientID="P1", StudyDate="20240131", SeriesNumber=1, InstanceNumber=k + 1,
            SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2", Rows=part.shape[1], Columns=part.shape[2],
            BitsAllocated=8, BitsStored=8, HighBit=7, PixelRepresentation=0, PixelData=part.astype("u1").tobytes(),
        )  # fmt: skip
        header.update(uids | fields | get_frame_fields(k))
        if not stills:
            header.update({"NumberOfFrames": len(part), "FrameTime": 33.3, "FrameIncrementPointer": 0x00181063})
        files.append(directory / f"{k * 7 % 101:03}.dcm")
        files[-1].write_bytes(encode_dataset(header))
    return sorted(files)


def load_series(files, plugin):
    """Imports `files` and loads them. Returns the volumes that the user can choose."""
    before = slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
    indexer = ctk.ctkDICOMIndexer()
    indexer.addListOfFiles(slicer.dicomDatabase, list(map(str, files)), False)
    indexer.waitForImportFinished()
    if IN_APPLICATION:
        loader = slicer.modules.dicomPlugins[plugin]()
        for loadable in loader.examineForImport([list(map(str, files))]) or loader.examine([list(map(str, files))]):
            assert not loadable.selected or loader.load(loadable)
    else:
        headers = list(map(pydicom.dcmread, files))
        for group in [headers] if plugin == VOLUME_PLUGIN else [[header] for header in headers]:
            _load(group, plugin)
    return [node for node in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode") if node not in before]


def _load(headers, plugin):
    """What the plugins leave in the scene: the pixel size but never the step, UIDs, and no storage node."""
    first, scene = headers[0], slicer.mrmlScene
    regions = first.get("SequenceOfUltrasoundRegions", [])
    pixel = regions[0].PhysicalDeltaX * 10 if len(regions) == 1 else first.get("PixelSpacing", [1])[0]
    array = np.concatenate([header.pixel_array.reshape(-1, first.Rows, first.Columns) for header in headers])
    image, uids = (
        Image.from_ijk(array, np.diag([-pixel, -pixel, 1, 1])),
        " ".join(item.SOPInstanceUID for item in headers),
    )
    volume = (
        nodes.addVolume(image, "1: US")
        if plugin == VOLUME_PLUGIN
        else add_sequence(image, f"1: US [{first.InstanceNumber}]", uids)
    )
    volume.SetAttribute("DICOM.instanceUIDs", uids)
    hierarchy = scene.GetSubjectHierarchyNode()
    study = hierarchy.GetItemByUID("DICOM", first.StudyInstanceUID)
    study = study or hierarchy.CreateStudyItem(hierarchy.GetSceneItemID(), "Study")
    hierarchy.SetItemUID(study, "DICOM", first.StudyInstanceUID)
    item = hierarchy.GetItemByDataNode(volume) or hierarchy.CreateItem(study, volume)
    hierarchy.SetItemParent(item, study)
    hierarchy.SetItemUID(item, "DICOM", first.SeriesInstanceUID)
    hierarchy.SetItemUID(item, "DICOMInstanceUID", uids)
    hierarchy.SetItemAttribute(item, "DICOM.Modality", "US")


def add_sequence(image, name, uids=None):
    """The volume that shows one frame at a time of a new sequence."""
    frames = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceNode", name)
    for k in range(image.shape[0]):
        frame = slicer.vtkMRMLScalarVolumeNode()
        frame.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(image.ijk_to_ras))
        slicer.util.updateVolumeFromArray(frame, image.array[k : k + 1])
        frame.SetAttribute("DICOM.instanceUIDs", uids)
        frames.SetDataNodeAtValue(frame, str(k))
    browser = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceBrowserNode")
    browser.AddSynchronizedSequenceNode(frames)
    return browser.GetProxyNode(frames)

"""DICOM scans of several geometries with outlines on them, and the independent programs that check an export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK

from commands.support import (
    get_ijk_to_lps,
    make_dataset,
    make_rigid_transform,
    make_ultrasound_region,
    save_dicom,
    save_series,
)
from spaem.core.image import Image
from spaem.files import export_dicom, read_image
from spaem.measure import measure

STUDY = {
    "SpecificCharacterSet": "ISO_IR 100", "PatientName": "Phantom^Zoë", "PatientID": "P7", "PatientSex": "M",
    "StudyInstanceUID": "2.25.77", "StudyDate": "20240131", "StudyTime": "120000", "StudyID": "1",
}  # fmt: skip
STUDY_WITH_FRAME = STUDY | {"FrameOfReferenceUID": "2.25.78"}
GEOMETRIES = ["axial", "oblique", "flipped", "enhanced", "sweep", "no_frame_of_reference"]
CLASSES = {1: "Prostate", 2: "Lésion"}
SHAPE = (12, 61, 75)
VOXEL_ML = 0.5 * 0.6 * 2 / 1000


def make_labels():
    """Return a gland with two holes, an island in one of them and an empty slice, and a second structure beside it."""
    k, j, i = np.ogrid[: SHAPE[0], : SHAPE[1], : SHAPE[2]]
    labels = (((k - 5) / 4.6) ** 2 + ((j - 28) / 22) ** 2 + ((i - 30 - k / 2) / 25) ** 2 < 1).astype(np.uint8)
    labels[4:7, 20:32, 20:31] = labels[5, 36:39, 24:40] = labels[7] = 0
    labels[5, 24:27, 24:27] = 1
    labels[2:6, 50:57, 62:71] = 2
    return labels


def save_scan(directory, geometry, array=None, **attributes):
    """Write a scan of 0.5 × 0.6 × 2 mm voxels in one of `GEOMETRIES`, and return the path to read."""
    array = np.random.default_rng(0).integers(1, 250, SHAPE, np.uint8) if array is None else array
    if geometry == "sweep":
        calibration = {"SequenceOfUltrasoundRegions": [make_ultrasound_region(0.5, 0.6)], "SpacingBetweenSlices": 2}
        return save_dicom(directory / "US1", array, **calibration | STUDY | attributes)
    transform = {"axial": np.eye(4), "flipped": np.diag([-1.0, 1, -1, 1])}.get(geometry, make_rigid_transform(3, 25))
    image = Image.from_ijk(array.astype(np.uint16), transform @ np.diag([-0.5, -0.6, 2, 1]))
    attributes = (STUDY if geometry == "no_frame_of_reference" else STUDY_WITH_FRAME) | attributes
    if geometry != "enhanced":
        return save_series(directory, image, SliceThickness=2, **attributes)
    matrix, frame_order = get_ijk_to_lps(image), np.random.default_rng(1).permutation(len(array))
    orientation = (matrix[:3, :2] / [0.5, 0.6]).T.ravel().round(8).tolist()
    shared_group = make_dataset(
        PixelMeasuresSequence=[make_dataset(PixelSpacing=[0.6, 0.5], SliceThickness=2)],
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=orientation)],
    )
    positions = [(matrix @ [0, 0, k, 1])[:3].round(6).tolist() for k in frame_order]
    frame_groups = [make_dataset(PlanePositionSequence=[make_dataset(ImagePositionPatient=xyz)]) for xyz in positions]
    attributes |= {"SharedFunctionalGroupsSequence": [shared_group], "PerFrameFunctionalGroupsSequence": frame_groups}
    return save_dicom(
        directory / "MR1", image.array[frame_order], pydicom.uid.EnhancedMRImageStorage, Modality="MR", **attributes
    )


class ExportFiles:
    """The paths of one export in `directory`."""

    def __init__(self, export, directory):
        self.directory, self.paths = directory, export.write(directory)
        self.seg, self.rtstruct, self.sr, self.pdf = (
            next(path for path in self.paths if path.name.startswith(f"{prefix}-"))
            for prefix in ("seg", "rtstruct", "sr", "pdf")
        )
        self.objects = [self.seg, self.rtstruct, self.sr, self.pdf]
        self.copies = [path for path in self.paths if path.parent != directory]


class ExportedPhantom(ExportFiles):
    """`make_labels` on a scan of `geometry`, measured and exported. `series` is the directory that it refers to."""

    def __init__(self, directory, geometry, flags=(), **attributes):
        self.scan = read_image(save_scan(directory / "scan", geometry, **attributes))
        self.labels = self.scan.with_array(make_labels())
        self.report = measure(self.labels, CLASSES, flags, psa=6)
        super().__init__(export_dicom(self.scan, self.labels, self.report), directory / "out")
        self.series = self.copies[0].parent if self.copies else directory / "scan"


def read_polygons(path, roi_number):
    """Return the contours of one ROI, each (n, 3) in LPS."""
    (roi,) = [item for item in pydicom.dcmread(path).ROIContourSequence if item.ReferencedROINumber == roi_number]
    return [np.reshape(list(contour.ContourData), (-1, 3)).astype(float) for contour in roi.ContourSequence]


def compute_contour_volume_ml(path, roi_number, step_mm):
    """Return the volume of one ROI by the shoelace formula in each contour's own plane."""
    vector_areas = (np.cross(points, np.roll(points, -1, 0)).sum(0) / 2 for points in read_polygons(path, roi_number))
    return sum(map(np.linalg.norm, vector_areas)) * step_mm / 1000


def run_tool(name, *arguments):
    """Return the output of an independent program. The test is skipped if it is not installed."""
    if not (program := shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)):
        pytest.skip(f"{name} is not installed")
    process = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert process.returncode == 0 or name == "dciodvfy", process.stdout + process.stderr
    return process.stdout + process.stderr


def list_dciodvfy_errors(path):
    return [line for line in run_tool("dciodvfy", path).splitlines() if line.startswith("Error")]


def read_table_as_slicer(sr_path):
    """Return `{row name: {heading: value}}` as Slicer builds it from dcmqi's output: the first group's headings.

    It asserts that each value is under the heading of its own concept, and that the headings are distinct.
    """
    json_path = sr_path.parent.with_name("sr.json")
    run_tool("tid1500reader", "--inputDICOM", sr_path, "--outputMetadata", json_path)
    groups = json.loads(json_path.read_bytes())["Measurements"]
    columns = [(item["quantity"], item["units"]) for item in groups[0]["measurementItems"]]
    headings = [f"{quantity['CodeMeaning']} [{unit['CodeValue']}]" for quantity, unit in columns]
    assert len(set(headings)) == len({quantity["CodeValue"] for quantity, _ in columns}) == len(headings)
    table = {}
    for group in groups:
        items = group["measurementItems"]
        assert [(item["quantity"], item["units"]) for item in items] == columns[: len(items)]
        table[group["TrackingIdentifier"]] = dict(zip(headings, (float(item["value"]) for item in items), strict=False))
    assert len(table) == len(groups)
    return table


def resample_with_itk(path, grid_path):
    """Return the volume at `path`, resampled by SimpleITK onto the grid of the volume at `grid_path`."""
    image, grid = SimpleITK.ReadImage(path), SimpleITK.ReadImage(grid_path)
    return SimpleITK.GetArrayFromImage(SimpleITK.Resample(image, grid, interpolator=SimpleITK.sitkNearestNeighbor))

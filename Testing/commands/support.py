"""Files as other programs write them. Nothing here uses SpAEM's own writers."""

import locale
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

import spaem
from spaem.core.image import Image

ULTRASOUND_FRAMES = "1.2.840.10008.5.1.4.1.1.3.1"
MR_SLICE = "1.2.840.10008.5.1.4.1.1.4"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(spaem.__file__).parents[1]), "OPENBLAS_NUM_THREADS": "1"}
COMMAND = [sys.executable, "-m", "spaem"]

if sys.platform == "win32":
    locale.setlocale(locale.LC_CTYPE, ".UTF-8")  # For the accents in names that SimpleITK is given here.


def run_subprocess(*arguments, env=None, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | (env or {}), **options)


def get_ijk_to_lps(image):
    return np.diag([-1.0, -1, 1, 1]) @ image.ijk_to_ras


def save_image(path, image, array=None, fields=None, compress=False):
    """`image`, or `array` on its grid; a fourth axis is components. A picture format gets its one frame."""
    array = np.ascontiguousarray(image.array if array is None else array)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".png", ".jpg", ".tif"):
        volume = SimpleITK.GetImageFromArray(array[0], isVector=array.ndim == 4)
    else:
        volume = SimpleITK.GetImageFromArray(array, isVector=array.ndim == 4)
        volume.SetSpacing(image.spacing[::-1].tolist())
        volume.SetDirection((get_ijk_to_lps(image)[:3, :3] / image.spacing[::-1]).ravel().tolist())
        volume.SetOrigin(get_ijk_to_lps(image)[:3, 3].tolist())
    for key, value in (fields or {}).items():
        volume.SetMetaData(key, str(value))
    SimpleITK.WriteImage(volume, str(path), compress)
    return path


def read_voxels(path):
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path)))


def save_segmentation(path, grid, segments):
    """`segments` are (name, layer, label value, mask)."""
    layers = np.zeros((*grid.shape, 1 + max(layer for _, layer, _, _ in segments)), np.uint8)
    fields = {}
    for index, (name, layer, value, mask) in enumerate(segments):
        layers[mask, layer] = value
        segment_fields = {"ID": f"id{index}", "Name": name, "Layer": layer, "LabelValue": value}
        fields |= {f"Segment{index}_{key}": text for key, text in segment_fields.items()}
    return save_image(path, grid, layers if layers.shape[3] > 1 else layers[..., 0], fields)


def make_dataset(**fields):
    item = Dataset()
    item.update(fields)
    return item


def save_dicom(path, frames, storage_type=ULTRASOUND_FRAMES, **fields):
    """`frames` is (frame, row, column), with RGB last if it has colour."""
    colour = frames.ndim == 4
    bits = 8 * frames.itemsize
    item = make_dataset(
        SOPClassUID=storage_type, SOPInstanceUID=generate_uid(), SeriesInstanceUID=generate_uid(),
        Modality="MR" if storage_type == MR_SLICE else "US", Rows=frames.shape[1], Columns=frames.shape[2],
        SamplesPerPixel=3 if colour else 1, PhotometricInterpretation="RGB" if colour else "MONOCHROME2",
        BitsAllocated=bits, BitsStored=bits, HighBit=bits - 1, PixelRepresentation=int(frames.dtype.kind == "i"),
        PixelData=frames.tobytes(),
    )  # fmt: skip
    item.update({"PlanarConfiguration": 0} if colour else {})
    item.update({"NumberOfFrames": len(frames)} if storage_type != MR_SLICE else {})
    item.update(fields)
    item.file_meta = FileMetaDataset()
    item.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, item, enforce_file_format=True)
    return path


def make_ultrasound_region(width_mm, height_mm, **fields):
    defaults = {
        "RegionSpatialFormat": 1,
        "RegionDataType": 1,
        "PhysicalUnitsXDirection": 3,
        "PhysicalUnitsYDirection": 3,
    }
    return make_dataset(PhysicalDeltaX=float(width_mm) / 10, PhysicalDeltaY=float(height_mm) / 10, **defaults | fields)


def save_series(directory, image, **fields):
    """A slice a file, with names and instance numbers that say nothing about their order."""
    matrix, series = get_ijk_to_lps(image), generate_uid()
    for index, number in enumerate(np.random.default_rng(0).permutation(image.shape[0])):
        save_dicom(
            directory / f"IM{number:03}", image.array[index : index + 1], MR_SLICE,
            SeriesInstanceUID=series, InstanceNumber=int(number), PixelSpacing=image.spacing[1:].round(6).tolist(),
            ImagePositionPatient=(matrix @ [0, 0, index, 1])[:3].round(6).tolist(),
            ImageOrientationPatient=(matrix[:3, :2] / image.spacing[:0:-1]).T.ravel().round(8).tolist(), **fields,
        )  # fmt: skip
    return directory


def make_rigid_transform(seed, degrees):
    """A rigid motion: `degrees` about a random axis, and a shift."""
    from scipy.spatial.transform import Rotation

    random = np.random.default_rng(seed)
    axis = random.normal(size=3)
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(axis / np.linalg.norm(axis) * degrees, degrees=True).as_matrix()
    matrix[:3, 3] = random.uniform(-50, 50, 3)
    return matrix


def compute_dice(a, b):
    return 2 * np.count_nonzero((a != 0) & (b != 0)) / (np.count_nonzero(a) + np.count_nonzero(b))


def get_flag_codes(report):
    return {flag["code"] for flag in report["flags"]}


def randomize_storage(image, seed):
    """The same anatomy in another voxel order, type, intensity scale and format, somewhere else in the scanner.

    Returns that image, an extension, and the function that puts an array like it back in the first order.
    """
    random = np.random.default_rng(seed)
    order, signs = random.permutation(3), random.choice([-1, 1], 3)
    flips = tuple(slice(None, None, sign) for sign in signs)
    affine = image.affine[:, [*order, 3]] * [*signs, 1]
    affine[:3, 3] -= affine[:3, :3] @ ((np.array(image.shape)[order] - 1) * (signs < 0))
    storage_type, max_value = [("u2", 60000), ("i2", 4000), ("f4", 1e-3), ("i4", 2e9), ("f8", 1e12), ("f4", 1)][
        seed % 6
    ]
    array = image.array.transpose(order)[flips] * (max_value / float(image.array.max()))
    array = (array if storage_type[0] == "f" else array.round()).astype(storage_type)
    transformed = Image(array, make_rigid_transform(seed, random.uniform(0, 25)) @ affine)
    return (
        transformed,
        [".nrrd", ".nii.gz", ".mha", ".nii"][seed % 4],
        lambda stored_array: stored_array[flips].transpose(np.argsort(order)),
    )

"""A copy of a scan with a frame of reference and a position for each slice, which planning systems require."""

import hashlib
import io
from dataclasses import replace

import numpy as np
import pydicom
from pydicom.uid import SecondaryCaptureImageStorage, UltrasoundImageStorage

from spaem.core.image import Image
from spaem.files.dicom.references import REORIENTED_INDICATOR
from spaem.files.dicom.source import LOSSY_COMPRESSION_KEYWORDS, SliceReference
from spaem.files.export.datasets import (
    create_code_item,
    create_item,
    create_reference_item,
    derive_uid,
    encode_dataset,
    set_attributes,
)
from spaem.files.export.series import ReferencedSeries, SeriesNumber, list_instances
from spaem.files.styles import Concept

_COPIED_KEYWORDS = ("BodyPartExamined", "BurnedInAnnotation", "RecognizableVisualFeatures", *LOSSY_COMPRESSION_KEYWORDS)
_COPY_DESCRIPTION = "The source's frames as parallel slices, at the spacing at which they were measured"
_RECONSTRUCTION_DESCRIPTION = "Parallel slices reconstructed from the source's frames, which are planes of a rotation"
_SOURCE_PURPOSE = Concept("121322", "Source image for image processing operation", "DCM")


def create_calibrated_copy(original: ReferencedSeries, axes: np.ndarray | None) -> tuple[ReferencedSeries, list[bytes]]:
    """Return the copy and its files. The same voxels with the same geometry always get the same UIDs.

    The columns of `axes` (3, 3) are the directions, in the scan's array indices scaled to millimetres, from apex to
    base, towards the probe and across. The copy is rotated so that they point superior, posterior and sideways.
    """
    source = original.source
    rotation = np.eye(3) if axes is None else _find_patient_rotation(original.scan, original.scan.directions @ axes)
    is_reconstruction = original.scan.source is None  # A rotational sweep, resampled to parallel slices.
    series = replace(original, position_reference="")
    if is_reconstruction or not np.allclose(rotation, np.eye(3), atol=1e-6):
        affine, centre = original.scan.affine.copy(), original.scan.centre
        affine[:3] = rotation @ affine[:3]
        affine[:3, 3] += centre - rotation @ centre
        series = replace(original, scan=replace(original.scan, affine=affine), position_reference=REORIENTED_INDICATOR)

    modality = series.get_source_attributes(["Modality"]).get("Modality", "OT")
    sop_class = UltrasoundImageStorage if modality == "US" else SecondaryCaptureImageStorage
    pixels, class_attributes = (_encode_ultrasound if modality == "US" else _encode_capture)(series.scan)
    frame_uid = derive_uid(f"({source.slice_key}, {source.pane_index}, {series.ijk_to_lps.round(6).tolist()})")
    series_uid = derive_uid(f"{frame_uid} {hashlib.sha256(pixels.data).hexdigest()}")
    bits = 8 * pixels.itemsize
    dataset = create_item(
        SOPClassUID=sop_class, Modality=modality, FrameOfReferenceUID=frame_uid,
        PositionReferenceIndicator=series.position_reference, ImageType=["DERIVED", "SECONDARY"],
        DerivationDescription=_RECONSTRUCTION_DESCRIPTION if is_reconstruction else _COPY_DESCRIPTION,
        ImageOrientationPatient=series.get_orientation(), SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2",
        Rows=pixels.shape[1], Columns=pixels.shape[2], BitsAllocated=bits, BitsStored=bits, HighBit=bits - 1,
        PixelRepresentation=0, PatientOrientation="", **series.get_pixel_measures(), **class_attributes,
        **series.get_source_attributes(_COPIED_KEYWORDS),
    )  # fmt: skip
    description = f"Calibrated {source.series.get('SeriesDescription', 'scan')}"
    series.set_common_attributes(dataset, SeriesNumber.CALIBRATED_COPY, description).SeriesInstanceUID = series_uid
    # Every export has the same instances, so they are dated by their study and not by the export.
    set_attributes(dataset, SeriesDate=dataset.StudyDate, SeriesTime=dataset.StudyTime)
    if "BodyPartExamined" not in dataset:
        dataset.Laterality = ""

    purpose = [create_code_item(_SOURCE_PURPOSE)]
    slices = tuple(SliceReference(sop_class, derive_uid(f"{series_uid} {index}")) for index in range(len(pixels)))
    files = []
    for index, reference in enumerate(slices):
        source_items = [
            set_attributes(create_reference_item(source_reference), PurposeOfReferenceCodeSequence=purpose)
            for source_reference in (list_instances(source.slices) if is_reconstruction else [source.slices[index]])
        ]
        set_attributes(
            dataset, SOPInstanceUID=reference.uid, InstanceNumber=index + 1, SourceImageSequence=source_items,
            ImagePositionPatient=series.get_position(index),
        )  # fmt: skip
        dataset.add_new("PixelData", "OB" if bits == 8 else "OW", pixels[index].tobytes())
        files.append(encode_dataset(dataset))
        if index == 0:  # pydicom writes the elements of a file that it has read without encoding them again.
            dataset = pydicom.dcmread(io.BytesIO(files[0]))
    return replace(series, uid=series_uid, frame_of_reference_uid=frame_uid, slices=slices), files


def _find_patient_rotation(scan: Image, axes: np.ndarray) -> np.ndarray:
    """Return the (3, 3) rotation that takes the array axes nearest to `axes` to those that the header calls axial.

    An image does not show which side is the left. The sideways axis is therefore chosen to keep the stack's handedness.
    """
    declared, found = scan.to_canonical().directions, scan.to_canonical(axes).directions
    found[:, 2] *= np.sign(np.linalg.det(declared) * np.linalg.det(found))
    left, _, right = np.linalg.svd(declared @ np.linalg.inv(found))  # A sheared grid needs the nearest rotation.
    return left @ right


def _encode_ultrasound(scan: Image) -> tuple[np.ndarray, dict[str, object]]:
    _, row_count, column_count = scan.shape
    height_mm, width_mm = scan.spacing[1:].tolist()
    region = create_item(
        RegionSpatialFormat=1, RegionDataType=1, RegionFlags=2, RegionLocationMinX0=0, RegionLocationMinY0=0,
        RegionLocationMaxX1=column_count - 1, RegionLocationMaxY1=row_count - 1, PhysicalUnitsXDirection=3,
        PhysicalUnitsYDirection=3, PhysicalDeltaX=width_mm / 10, PhysicalDeltaY=height_mm / 10,
    )  # fmt: skip
    return _quantize(scan.array, "u1")[0], {"SequenceOfUltrasoundRegions": [region]}


def _encode_capture(scan: Image) -> tuple[np.ndarray, dict[str, object]]:
    pixels, slope, intercept = _quantize(scan.array, "<u2")
    rescaling = {"RescaleSlope": f"{slope:.9g}", "RescaleIntercept": f"{intercept:.9g}", "RescaleType": "US"}
    return pixels, {"ConversionType": "WSD", **rescaling}


def _quantize(array: np.ndarray, dtype: str) -> tuple[np.ndarray, float, float]:
    """Return `array` as integers of `dtype`, with the slope and intercept that restore it. Values that fit are kept."""
    if array.dtype == dtype:
        return np.ascontiguousarray(array), 1, 0
    array, max_value = np.nan_to_num(array), np.iinfo(dtype).max
    minimum, maximum = min(float(array.min()), 0), float(array.max())
    is_unit_step_enough = array.dtype.kind != "f" or maximum - minimum > max_value / 4
    slope = 1 if is_unit_step_enough and maximum - minimum <= max_value else (maximum - minimum) / max_value or 1
    return np.rint((array.astype(np.float32) - minimum) / slope).astype(dtype, order="C"), slope, minimum

"""Decoding of DICOM pixel data, against arrays that the tests encode themselves."""

import numpy as np
import pydicom
import pytest
from pydicom.uid import ExplicitVRBigEndian, JPEGLSLossless, RLELossless

from commands.support import make_dataset, save_dicom, save_series
from spaem.files import read_image
from spaem.files.dicom.header import read_header
from spaem.files.dicom.pixels import read_frames


def compress_file(path, transfer_syntax):
    if transfer_syntax:
        dataset = pydicom.dcmread(path)
        dataset.compress(transfer_syntax, generate_instance_uid=False)
        dataset.save_as(path)
    return path


def make_palette(descriptor, data, prefix=""):
    attributes = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour in ("Red", "Green", "Blue"):
        attributes[f"{colour}PaletteColorLookupTableDescriptor"] = descriptor
        attributes[f"{prefix}{colour}PaletteColorLookupTableData"] = np.array(data, "<u2").tobytes()
    return attributes


@pytest.mark.parametrize("transfer_syntax", [None, RLELossless, JPEGLSLossless])
def test_palette_with_a_first_mapped_value_above_zero(tmp_path, noise, transfer_syntax):
    palette = make_palette([200, 20, 16], np.arange(200)[::-1] * 257)
    path = compress_file(save_dicom(tmp_path / "a.dcm", noise.array, **palette), transfer_syntax)
    assert np.array_equal(read_image(path).array, 199 - (noise.array.clip(20, 219) - 20))


def test_segmented_palette_with_8_bit_indices(tmp_path, noise):
    # A discrete segment with one entry, then a linear segment of 255 entries down to 0.
    palette = make_palette([256, 0, 16], [0, 1, 65535, 1, 255, 0], "Segmented")
    assert np.array_equal(read_image(save_dicom(tmp_path / "a.dcm", noise.array, **palette)).array, 255 - noise.array)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
def test_rle_colour_of_any_depth(tmp_path, dtype):
    frames = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, 5, 7, 3), dtype)
    dataset = pydicom.dcmread(path := save_dicom(tmp_path / "a.dcm", frames))
    # pydicom's encoder refuses 32 bits. Each byte plane is one PackBits segment with a single literal run.
    fragments = []
    for frame in frames:
        planes = frame.astype(f">{dtype}").view("u1").reshape(35, -1).T
        offsets = [len(planes), *(64 + 36 * np.arange(len(planes))), *[0] * (15 - len(planes))]
        fragments.append(np.array(offsets, "<u4").tobytes() + b"".join(b"\x22" + plane.tobytes() for plane in planes))
    dataset.add_new("PixelData", "OB", pydicom.encaps.encapsulate(fragments))
    dataset.file_meta.TransferSyntaxUID = RLELossless
    dataset.save_as(path)
    assert np.array_equal(read_frames(read_header(path)), frames)


@pytest.mark.parametrize("transfer_syntax", [None, JPEGLSLossless])
def test_monochrome1_series_is_inverted(tmp_path, noise, transfer_syntax):
    for path in save_series(tmp_path, noise, PhotometricInterpretation="MONOCHROME1").iterdir():
        compress_file(path, transfer_syntax)
    assert np.array_equal(read_image(tmp_path).array, 255 - noise.array)


def test_big_endian_series(tmp_path, noise):
    values = noise.array.astype(np.int16) * 100 - 9000
    for path in save_series(tmp_path, noise.with_array(values)).iterdir():
        dataset = pydicom.dcmread(path)
        list(dataset.iterall())
        dataset.PixelData = dataset.pixel_array.astype(">i2").tobytes()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRBigEndian
        pydicom.dcmwrite(path, dataset, implicit_vr=False, little_endian=False, force_encoding=True)
    assert np.array_equal(read_image(tmp_path).array, values)


def test_jpeg_frames_each_have_their_own_slope(tmp_path, noise):
    slopes = [1.5, 0.25, 3, 1, 2.5, 7]
    groups = [make_dataset(PixelValueTransformationSequence=[make_dataset(RescaleSlope=slope)]) for slope in slopes]
    path = save_dicom(
        tmp_path / "a.dcm", noise.array.astype("u2"), pydicom.uid.EnhancedMRImageStorage,
        PerFrameFunctionalGroupsSequence=groups,
    )  # fmt: skip
    assert np.array_equal(read_image(compress_file(path, JPEGLSLossless)).array, noise.array * np.c_[slopes][..., None])

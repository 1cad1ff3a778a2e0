"""Every format gives the voxels and geometry that were written, or one line that names the file and the cause."""

import gzip
import os
import struct
import sys
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK

from commands.support import get_ijk_to_lps, read_voxels, run_subprocess, save_image
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files import find_loaded_calibration, read_image, write_image, write_labels

VOLUMES = [".nrrd", ".nhdr", ".nii", ".nii.gz", ".mha", ".mhd"]


def is_same_image(image, expected):
    return np.array_equal(image.array, expected.array) and np.allclose(image.affine, expected.affine, atol=1e-4)


@pytest.mark.parametrize("suffix", VOLUMES)
@pytest.mark.parametrize("kind", ["u1", "i2", "u2", "i4", "i8", "f4", "f8"])
def test_volumes_of_every_format_and_voxel_type(tmp_path, noise, suffix, kind):
    image = read_image(save_image(tmp_path / f"scan{suffix}", noise, noise.array.astype(kind), compress=kind != "u1"))
    assert is_same_image(image, noise)
    assert not image.uncalibrated


@pytest.mark.parametrize("name", ["Müller é 1.NRRD", "a b.NII.GZ", "a.Nii.gz", "前列腺.MHA"])
def test_names_with_spaces_accents_and_capitals(tmp_path, noise, name):
    assert is_same_image(read_image(save_image(tmp_path / name.lower(), noise).rename(tmp_path / name)), noise)
    write_image(tmp_path / "out" / name, noise)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name]
    assert is_same_image(read_image(tmp_path / "out" / name), noise)


@pytest.mark.parametrize("suffix", [".nrrd", ".nii.gz", ".mha"])
def test_fourth_dimension_must_have_length_one(tmp_path, noise, suffix):
    volume = SimpleITK.ReadImage(save_image(tmp_path / "scan.nrrd", noise))
    SimpleITK.WriteImage(SimpleITK.JoinSeries([volume]), tmp_path / f"one{suffix}")
    SimpleITK.WriteImage(SimpleITK.JoinSeries([volume] * 3), tmp_path / f"three{suffix}")
    assert is_same_image(read_image(tmp_path / f"one{suffix}"), noise)
    with pytest.raises(InputError, match=r"three.*3 volumes"):
        read_image(tmp_path / f"three{suffix}")


@pytest.mark.parametrize("suffix", [".nrrd", ".nii.gz", ".mha"])
@pytest.mark.parametrize("components", [3, 4])
def test_colour_is_read_as_grey(tmp_path, noise, suffix, components):
    colour = np.stack([*[noise.array] * 3, np.full_like(noise.array, 255)][:components], axis=-1)
    assert is_same_image(read_image(save_image(tmp_path / f"scan{suffix}", noise, colour)), noise)


def test_nifti_keeps_nan_and_applies_its_scaling_in_either_byte_order(tmp_path, noise):
    values = np.where(noise.array < 20, np.nan, noise.array).astype(np.float32)
    assert np.array_equal(read_image(save_image(tmp_path / "nan.nii.gz", noise, values)).array, values, equal_nan=True)
    for order in "<>":
        header = bytearray(352)
        for offset, form, fields in (
            (0, "i", [348]), (40, "8h", [3, 40, 30, 6, 1, 1, 1, 1]), (70, "2h", [4, 16]),
            (76, "4f", [1, 1, 1, 1]), (108, "3f", [352, 2.5, -100]), (344, "4s", [b"n+1"]),
        ):  # fmt: skip
            struct.pack_into(order + form, header, offset, *fields)
        (tmp_path / "scaled.nii").write_bytes(header + noise.array.astype(f"{order}i2").tobytes())
        assert np.array_equal(read_image(tmp_path / "scaled.nii").array, noise.array * 2.5 - 100)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_image_has_no_scale_until_one_is_stated(tmp_path, noise, suffix):
    path = save_image(tmp_path / f"frame{suffix}", noise)
    assert "does not say how large" in read_image(path).uncalibrated
    image = read_image(path, [0.2, 0.3])
    assert np.array_equal(image.array[0], read_voxels(path))
    assert (image.uncalibrated, image.spacing_confirmed, image.spacing[1:].tolist()) == ("", True, [0.3, 0.2])


def test_stack_of_images_needs_the_step_too(tmp_path, noise):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(noise.array), tmp_path / "stack.tiff")
    assert (
        "no step between its frames, of which there are 6"
        in read_image(tmp_path / "stack.tiff", [0.2, 0.2]).uncalibrated
    )
    assert not read_image(tmp_path / "stack.tiff", [0.2, 0.2, 1.5]).uncalibrated


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("a.nrrd", "", "states no spacing"),
        ("a.nrrd", "spacings: 0.2 0.2 nan\n", "no step"),
        ("a.nrrd", 'spacings: 0.2 0.2 1\nunits: "cm" "cm" "cm"\n', "in cm"),
        ("a.nrrd", 'spacings: 0.2 0.2 0.033\nunits: "mm" "mm" "s"\n', "third axis is a time"),
        ("a.nrrd", "spacings: 0.2 0.2 33\nkinds: space space time\n", "third axis is a time"),
        ("a.nrrd", 'spacings: 4 0.2 0.2\nunits: "ms" "mm" "mm"\n', "a time, not a length"),
        (
            "a.nrrd",
            'space dimension: 3\nspace directions: (0.2,0,0) (0,0.2,0) (0,0,1)\nspace units: "mm" "mm" "s"\n',
            "third axis is a time",
        ),
        ("a.mha", "", "states no spacing"),
        ("a.mha", "ElementSpacing = 0.2 0.2 1\nSeq_Frame0000_Timestamp = 1\n", "recorded sequence"),
    ],
)
def test_header_without_a_scale_is_detected(tmp_path, name, fields, cause):
    nrrd = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n{fields}\n"
    meta = f"NDims = 3\nDimSize = 2 2 2\n{fields}ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    (tmp_path / name).write_bytes((nrrd if name == "a.nrrd" else meta).encode() + b"12345678")
    image = read_image(tmp_path / name)
    assert cause in image.uncalibrated
    assert cause in find_loaded_calibration([tmp_path / name], image.spacing[::-1]).problem
    assert not find_loaded_calibration([tmp_path / name], [0.3, 0.3, 2]).problem


def test_cine_loop_that_itk_cannot_open_is_not_called_corrupt(tmp_path):
    axes = "space: LPS\nspace directions: (0.2,0,0) (0,0.2,0) none\nkinds: domain domain list\n"
    (tmp_path / "a.nrrd").write_text(
        f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 1 2 5\nencoding: raw\n{axes}\n{10**9}"
    )
    with pytest.raises(InputError, match="is a cine loop"):
        read_image(tmp_path / "a.nrrd")


def test_nifti_spacing_of_zero_is_not_a_millimetre(tmp_path, noise):
    content = bytearray(save_image(tmp_path / "a.nii", noise).read_bytes())
    struct.pack_into("<f", content, 88, 0)
    struct.pack_into("<2h", content, 252, 0, 0)
    (tmp_path / "a.nii").write_bytes(content)
    assert "no spacing" in read_image(tmp_path / "a.nii").uncalibrated


@pytest.mark.parametrize("suffix", [".nrrd", ".nii.gz", ".mha"])
def test_result_of_unknown_scale_stays_so_in_its_file(tmp_path, noise, suffix):
    write_image(tmp_path / f"out{suffix}", replace(noise, uncalibrated="a film"))
    assert read_image(tmp_path / f"out{suffix}").uncalibrated


@pytest.mark.parametrize("suffix", [".nrrd", ".nii", ".nii.gz", ".mha", ".png", ".jpg", ".tif"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("fraction", [0, 0.03, 0.5, 0.95])
def test_truncated_and_empty_files_are_refused(tmp_path, noise, suffix, compress, fraction):
    path = save_image(tmp_path / f"cut{suffix}", noise, compress=compress)
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(InputError, match=rf"^.*cut{suffix}: the file is {'truncated' if fraction else 'empty'}.*$"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".nrrd", ".nii.gz", ".mha", ".png"])
def test_flipped_bit_in_compressed_voxels_is_detected(tmp_path, noise, suffix):
    path = save_image(tmp_path / f"bad{suffix}", noise, compress=True)
    content = bytearray(path.read_bytes())
    content[-300] ^= 4
    path.write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        read_image(path)


def test_libraries_native_errors_are_suppressed(tmp_path, noise):
    path = save_image(tmp_path / "cut.mha", noise)
    path.write_bytes(path.read_bytes()[:-100])
    completed = run_subprocess("compare", path, path)
    assert (completed.returncode, completed.stdout, completed.stderr.count("\n")) == (2, "", 1)


def save_huge_header(tmp_path, noise, suffix, side):
    path = tmp_path / f"huge{suffix}"
    if suffix == ".nrrd":
        path.write_text(
            f"NRRD0004\ntype: double\ndimension: 3\nsizes: {side} {side} {side}\nendian: little\nencoding: raw\n\n0"
        )
    elif suffix == ".mha":
        path.write_text(
            f"NDims = 3\nDimSize = {side} {side} {side}\nElementType = MET_DOUBLE\nElementDataFile = LOCAL\n0"
        )
    else:
        content = bytearray(save_image(tmp_path / "small.nii", noise).read_bytes())
        struct.pack_into("<3h", content, 42, side, side, side)
        path.write_bytes(gzip.compress(content))
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("suffix", "side", "cause"),
    [(".nrrd", 3000, "limit"), (".mha", 30000, "limit"), (".nii.gz", 3000, "limit"), (".nrrd", 800, "memory")],
)
def test_huge_header_is_refused_under_a_memory_cap(tmp_path, noise, suffix, side, cause):
    import resource

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2**30 * 3 // 2,) * 2)

    path = save_huge_header(tmp_path, noise, suffix, side)
    completed = run_subprocess("tissue", path, "-o", tmp_path / "out.nrrd", preexec_fn=limit_memory)
    assert (completed.returncode, completed.stderr.count("\n")) == (2, 1)
    assert f"{path}: too large" in completed.stderr
    assert cause in completed.stderr.partition("too large")[2]


@pytest.mark.parametrize("suffix", [".nrrd", ".nii", ".nii.gz", ".mha"])
@pytest.mark.parametrize("kind", ["u1", "i1", ">i2", "u2", "i4", "u4", "i8", "f4", "f8"])
def test_itk_reads_what_is_written(tmp_path, noise, suffix, kind):
    array = (noise.array // 2).astype(kind)
    write_image(tmp_path / f"a{suffix}", noise.with_array(np.asfortranarray(array)))
    volume = SimpleITK.ReadImage(tmp_path / f"a{suffix}")
    assert np.array_equal(actual := SimpleITK.GetArrayFromImage(volume), array)
    assert actual.dtype == array.dtype.newbyteorder("=")
    assert np.allclose(
        volume.TransformIndexToPhysicalPoint((39, 20, 5)), (get_ijk_to_lps(noise) @ [39, 20, 5, 1])[:3], atol=1e-4
    )


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a file's size to stand for a full disk")
@pytest.mark.parametrize("suffix", [".seg.nrrd", ".nii", ".nii.gz", ".mha"])
def test_full_disk_is_an_error_and_leaves_the_old_file(tmp_path, noise, suffix):
    import resource

    (path := tmp_path / f"a{suffix}").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(InputError, match=f"a{suffix}: cannot be written"):
            write_labels(path, noise, {1: "a"})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".nii.gz", ".mha"])
def test_name_that_is_not_utf_8(tmp_path, noise, suffix):
    name = os.fsdecode(b"M\xfcller")
    save_image(tmp_path / "plain" / f"a{suffix}", noise)
    directory = (tmp_path / "plain").rename(tmp_path / name)
    assert is_same_image(read_image((directory / f"a{suffix}").rename(directory / f"{name}{suffix}")), noise)
    write_image(directory / f"{name}-out.nrrd", noise)
    assert is_same_image(read_image(directory / f"{name}-out.nrrd"), noise)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_large_map_of_noise_and_zeros_is_one_stream_that_itk_reads(tmp_path, suffix):
    array = np.random.default_rng(0).random((80, 256, 256), np.float32)
    array[20:70, 30:] = 0
    write_image(tmp_path / f"map{suffix}", Image(array, np.eye(4)))
    assert np.array_equal(read_voxels(tmp_path / f"map{suffix}"), array)
    assert (tmp_path / f"map{suffix}").stat().st_size < 0.5 * array.nbytes

"""NIfTI and MGH files are placed as Slicer places them, and outputs repeat their input's forms."""

import nibabel
import numpy as np
import pytest
import SimpleITK

from commands.support import get_ijk_to_lps, make_rigid_transform
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files import read_image, read_labels, write_image, write_labels


def save_nifti(path, image, qform=None, sform=None, image_class=nibabel.Nifti1Image, order="<"):
    """`qform` and `sform` are each a matrix and its code."""
    volume = image_class(image.array.T, None, image_class.header_class(endianness=order), dtype=np.int16)
    volume.header.set_qform(*(qform or (image.ijk_to_ras, 0)))
    volume.header.set_sform(*(sform or (None, 0)))
    volume.to_filename(path)
    return path


def make_oblique_image(seed, noise):
    flips = np.random.default_rng(seed).choice([-1, 1], 3)
    return Image.from_ijk(noise.array, make_rigid_transform(seed, 45 * seed) @ np.diag([*flips * [0.4, 0.3, 2], 1]))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 0), (0, 1), (1, 2), (2, 4), (2, 1)])
def test_image_is_placed_as_itk_places_it_and_outputs_keep_both_forms(tmp_path, noise, seed, qform_code, sform_code):
    image, image_class = make_oblique_image(seed, noise), [nibabel.Nifti1Image, nibabel.Nifti2Image][seed % 2]
    forms = (image.ijk_to_ras, qform_code), (make_rigid_transform(seed + 1, 10) @ image.ijk_to_ras, sform_code)
    reference = nibabel.load(save_nifti(tmp_path / "a.nii.gz", image, *forms, image_class, "<>"[seed // 4]))
    result = read_image(tmp_path / "a.nii.gz")
    assert np.array_equal(result.array, noise.array)
    itk_image = SimpleITK.ReadImage(save_nifti(tmp_path / "itk.nii", image, *forms))
    corner = itk_image.TransformIndexToPhysicalPoint((39, 20, 5))
    assert np.allclose(corner, (get_ijk_to_lps(result) @ [39, 20, 5, 1])[:3], atol=0.02)
    assert not result.uncalibrated

    write_labels(tmp_path / "b.nii", result.with_array(result.array > 99), {1: "a"})
    written = nibabel.load(tmp_path / "b.nii")
    assert np.array_equal(written.get_fdata().T, noise.array > 99)
    assert (written.header["qform_code"], written.header["sform_code"]) == (qform_code, sform_code)
    assert np.allclose(written.get_qform(), reference.get_qform(), atol=2e-3)
    assert np.allclose(written.get_sform(), reference.get_sform(), atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_grid_from_another_format_gets_two_forms_that_agree(tmp_path, noise, seed):
    write_image(tmp_path / "a.nii.gz", image := make_oblique_image(seed, noise))
    written, volume = nibabel.load(tmp_path / "a.nii.gz"), SimpleITK.ReadImage(tmp_path / "a.nii.gz")
    assert np.allclose([written.get_qform(), written.get_sform()], image.ijk_to_ras, atol=2e-3)
    assert np.allclose(
        volume.TransformIndexToPhysicalPoint((39, 20, 5)), (get_ijk_to_lps(image) @ [39, 20, 5, 1])[:3], atol=1e-3
    )


def test_sform_and_a_pixdim_that_give_different_volumes_give_none(tmp_path, noise):
    path = save_nifti(tmp_path / "a.nii", noise, (np.diag([0.4, 0.3, 1, 1]), 0), (noise.ijk_to_ras, 1))
    image = read_image(path)
    assert np.allclose(image.affine, noise.affine, atol=1e-4)
    assert image.uncalibrated.endswith("2 mm, but 1 mm in pixdim")
    write_image(tmp_path / "b.nii", read_image(path, [0.4, 0.3, 1]))
    assert np.allclose(nibabel.affines.voxel_sizes(nibabel.load(tmp_path / "b.nii").affine), [0.4, 0.3, 1])
    assert not read_image(tmp_path / "b.nii").uncalibrated


@pytest.mark.parametrize("skew", [0.0004, 0.3])
def test_skewed_sform_is_read_and_written(tmp_path, noise, skew):
    matrix = noise.ijk_to_ras @ [[1, 0, 0, 0], [0, 1, skew * 2 / 0.3, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    image = read_image(save_nifti(tmp_path / "a.nii", noise, sform=(matrix, 2)))
    write_image(tmp_path / "b.nii", image)
    assert np.allclose([image.ijk_to_ras, nibabel.load(tmp_path / "b.nii").affine], matrix, atol=1e-4)
    assert not image.uncalibrated


def test_nifti_in_metres_is_read_in_millimetres(tmp_path, noise):
    volume = nibabel.Nifti1Image(noise.array.T, np.diag([1e-3, 1e-3, 1e-3, 1]) @ noise.ijk_to_ras)
    volume.header.set_xyzt_units("meter", "sec")
    volume.to_filename(tmp_path / "a.nii")
    assert read_image(tmp_path / "a.nii").same_grid(noise)


def test_axis_too_long_for_nifti_1_is_written_as_nifti_2(tmp_path):
    array = np.arange(80000, dtype=np.float32).reshape(1, 2, -1)
    write_image(tmp_path / "a.nii", Image.from_ijk(array, np.eye(4)))
    assert np.array_equal(nibabel.load(tmp_path / "a.nii").get_fdata().T, array)


def test_complex_voxels_are_named(tmp_path):
    nibabel.Nifti1Image(np.ones((3, 3, 3), np.complex64), np.eye(4)).to_filename(tmp_path / "a.nii")
    with pytest.raises(InputError, match="complex numbers"):
        read_image(tmp_path / "a.nii")


@pytest.mark.parametrize("suffix", [".mgz", ".mgh"])
@pytest.mark.parametrize("image_class", ["u1", "i2", "i4", "f4"])
def test_freesurfer_volumes(tmp_path, noise, suffix, image_class):
    nibabel.MGHImage(noise.array.T.astype(image_class), noise.ijk_to_ras).to_filename(
        path := tmp_path / f"aseg{suffix}"
    )
    for image in (read_image(path), read_labels(path)[0]):
        assert np.array_equal(image.array, noise.array)
        assert image.same_grid(noise)
        assert not image.uncalibrated
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(InputError, match="truncated"):
        read_image(path)


def test_every_output_of_the_commands_keeps_the_forms(spaem, tmp_path, sweep, brain):
    for command, image, extra in (("segment", sweep[0], "--posterior"), ("tissue", brain[0], "--posteriors")):
        forms = (make_rigid_transform(2, 5) @ image.ijk_to_ras, 1), (image.ijk_to_ras, 4)
        source = nibabel.load(save_nifti(tmp_path / "in.nii", image, *forms))
        report = spaem(command, tmp_path / "in.nii", "-o", tmp_path / "a.nii.gz", extra, tmp_path / "b.nii")
        assert len(report["outputs"]) > 1
        for written in map(nibabel.load, report["outputs"]):
            assert (written.header["qform_code"], written.header["sform_code"]) == (1, 4)
            # An output may be a part of the grid, but the way from one space to the other is the same.
            transforms = [item.get_qform() @ np.linalg.inv(item.get_sform()) for item in (written, source)]
            assert np.allclose(*transforms, atol=0.01)
            assert written.shape != source.shape or np.array_equal(written.get_sform(), source.get_sform())

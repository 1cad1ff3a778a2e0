"""What names and headers state about a scan, and that names stay out of the results."""

import json
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK

from commands.support import save_image
from spaem.batch import find_jobs
from spaem.batch.bids import build_case_files
from spaem.core.image import CoordinateSystem
from spaem.files import read_image, read_mask, write_labels
from spaem.files.images import align_companion
from spaem.files.names import infer_contrast_from_name
from spaem.pipeline import Job


def save_nifti(path, image, qform_code, sform_code, sform_offset_mm=0.0):
    volume, sform = nibabel.Nifti1Image(image.array.T, None), image.ijk_to_ras.copy()
    sform[0, 3] += sform_offset_mm
    volume.header.set_qform(image.ijk_to_ras, qform_code)
    volume.header.set_sform(sform, sform_code)
    volume.to_filename(path)
    return path


@pytest.mark.parametrize(
    ("name", "contrast"),
    [("Ax_T1_FLAIR", "t1"), ("Sag T1FLAIR", "t1"), ("AX T1 FLAIR +C", "t1"), ("Ax T2 FLAIR", "flair"),
     ("flair", "flair"),
     ("t2_tirm_tra_dark-fluid", "flair"), ("flair_to_t1", "flair"), ("T2_in_T1_space", "t2"), ("T2_star", ""),
     ("Ax T2* GRE", ""), ("MP-RAGE", "t1"), ("PD_012_T1", "t1"), ("st1mulus", "")],
)  # fmt: skip
def test_contrast_is_inferred_from_a_name(name, contrast):
    assert infer_contrast_from_name(name) == contrast


@pytest.mark.parametrize(
    ("name", "qform_code", "sform_code", "expected"),
    [("a.nii", 1, 1, "patient"), ("a.nii", 0, 0, "unknown"), ("a.nii", 4, 4, "template"), ("a.nii", 0, 4, "template"),
     ("sub-1_space-MNI152Lin_T1w.nii", 1, 1, "template"), ("sub-1_space-ACPC_T1w.nii", 1, 1, "patient")],
)  # fmt: skip
def test_coordinate_system_follows_form_codes_and_bids_space(tmp_path, noise, name, qform_code, sform_code, expected):
    path = save_nifti(tmp_path / name, noise, qform_code, sform_code)
    assert read_image(path).coordinate_system is CoordinateSystem(expected)


def test_segmentation_and_mask_lie_on_a_scan_whose_forms_differ(tmp_path, noise):
    scan = read_image(scan_path := save_nifti(tmp_path / "scan.nii", noise, 1, 2, sform_offset_mm=30))
    write_labels(tmp_path / "a.seg.nrrd", scan.with_array(scan.array > 99), {1: "a"})
    origins = [SimpleITK.ReadImage(path).GetOrigin() for path in (scan_path, tmp_path / "a.seg.nrrd")]
    assert origins[0] == pytest.approx(origins[1], abs=1e-3)
    nibabel.Nifti1Image(noise.array.T, nibabel.load(scan_path).affine).to_filename(tmp_path / "mask.nii")
    assert align_companion(read_mask(tmp_path / "mask.nii"), scan, scan).same_grid(scan)


@pytest.mark.parametrize(("entities", "keys"), [("", set()), ("_space-ACPC_res-2", {"SpatialReference", "Resolution"})])
def test_sidecars_have_the_fields_that_their_entities_require(tmp_path, noise, entities, keys):
    fit = SimpleNamespace(
        labels=lambda: noise, fractions=lambda: {1: noise}, classes={1: "CSF"}, mask=noise, has_structures=False
    )
    job = Job("a", (tmp_path / f"sub-01{entities}_T1w.nii",))
    files = build_case_files(job, fit, SimpleNamespace(flags=(), settings={}))
    sidecars = [json.loads(content) for name, content in files.items() if name.endswith(".json")]
    assert [set(sidecar) - {"Description", "Type", "SpAEM"} for sidecar in sidecars] == [keys] * 3
    assert not keys or sidecars[0]["SpatialReference"].removeprefix("bids::") in files


def test_ages_come_from_participants_or_a_table(tmp_path):
    for subject in ("sub-01", "sub-02"):
        (tmp_path / subject / "anat").mkdir(parents=True)
        (tmp_path / subject / "anat" / f"{subject}_run-1_T1w.nii").touch()
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-01\t71.5\nsub-02\t89+\n")
    (tmp_path / "ages.csv").write_text("case,age\nsub-02_run-1,90\n")
    assert [job.age for job in find_jobs("tissue", tmp_path, tmp_path / "out")] == [71.5, None]
    assert [job.age for job in find_jobs("tissue", tmp_path, tmp_path / "out", ages=tmp_path / "ages.csv")] == [
        71.5,
        90,
    ]


@pytest.mark.parametrize("command", ["segment", "tissue"])
def test_no_path_enters_a_flag_report_or_segmentation(spaem, tmp_path, sweep, brain, command):
    directory = tmp_path / "Testperson"
    if command == "segment":
        prior = save_image(directory / "Testperson_prior.nrrd", sweep[1], sweep[1].array * np.float32(0.9))
        arguments = [save_image(directory / "Testperson.nrrd", sweep[0]), "--prior", prior, "--step", 1.5]
    else:
        lesions = save_image(directory / "Testperson_lesions.nrrd", brain[2], np.uint8(brain[2].array == 1))
        arguments = [save_image(directory / "Testperson.nrrd", brain[1]), "--contrast", "t1", "--lesions", lesions]
    outputs = [tmp_path / "a.seg.nrrd", tmp_path / "a.html"]
    report = spaem(command, *arguments, "-o", outputs[0], "--report", outputs[1])
    assert report["flags"]
    for content in (json.dumps(report).encode(), *(path.read_bytes() for path in outputs)):
        assert b"Testperson" not in content

"""Which cases a directory or a table holds, and which files belong to each."""

import pytest

from commands.support import save_dicom, save_series
from spaem.batch import find_jobs
from spaem.core.errors import InputError


def find_case_files(root, method, names=(), source="", **options):
    """Each case's files, or its problem."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")
    return {
        job.name: job.problem or [path.name for path in (*job.images, job.mask) if path]
        for job in find_jobs(method, root / source, root / "out", **options)
    }


def test_directory_of_scans_among_other_files(tmp_path):
    scans = ["a.NRRD", "a.mha", "b 2.nii.gz", "b 10.nii.gz", "clip.avi", "Smith_GT.nrrd"]
    others = [".DS_Store", "._a.NRRD", "notes.txt", "b 2_seg.nii.gz", "a.seg.nrrd", "out/x.nrrd", "labels/a.nrrd"]
    others += ["earlier/.spaem/x.json", "earlier/x.nrrd"]
    assert list(find_case_files(tmp_path, "segment", scans + others)) == [
        "a.mha",
        "a.NRRD",
        "b 2",
        "b 10",
        "clip",
        "Smith_GT",
    ]


def test_directory_for_each_subject(tmp_path, noise):
    save_series(tmp_path / "p3", noise)
    save_series(tmp_path / "p4" / "DICOM", noise)
    for name in ("p5/US1", "p5/US2"):
        save_dicom(tmp_path / name, noise.array)
    names = ["p1/us.nrrd", "p1/gland_mask.nrrd", "p2/pre.nrrd", "p2/post.nrrd", "images/p6.nrrd"]
    assert sorted(find_case_files(tmp_path, "segment", names)) == [
        "p1",
        "p2_post",
        "p2_pre",
        "p3",
        "p4",
        "p5_US1",
        "p5_US2",
        "p6",
    ]


def test_bids_cases_and_channels_are_found(tmp_path):
    names = [f"sub-01/anat/sub-01_{end}" for end in ("T1w.nii.gz", "T1w.json", "acq-tse_T2w.nii.gz", "T2starw.nii.gz")]
    names += [f"sub-02/ses-{visit}/anat/sub-02_ses-{visit}_T1w.nii" for visit in "ab"]
    names += [f"sub-03/anat/sub-03_run-{run}_T1w.nii" for run in "12"]
    names += ["sub-01/anat/sub-01_desc-brain_mask.nii.gz", "sub-01/func/sub-01_bold.nii.gz", "participants.tsv"]
    names += ["sub-04/anat/sub-04_FLAIR.nii", "derivatives/x/sub-01/anat/sub-01_T1w.nii.gz"]
    cases = find_case_files(tmp_path, "tissue", names)
    assert list(cases) == ["sub-01", "sub-02_ses-a", "sub-02_ses-b", "sub-03_run-1", "sub-03_run-2", "sub-04"]
    assert cases["sub-01"] == ["sub-01_T1w.nii.gz", "sub-01_desc-brain_mask.nii.gz"]
    assert "has no t1" in cases["sub-04"]
    cases = find_case_files(tmp_path, "tissue", contrasts=["t1", "t2"])
    assert cases["sub-01"][:2] == ["sub-01_T1w.nii.gz", "sub-01_acq-tse_T2w.nii.gz"]
    assert "has no t2" in cases["sub-02_ses-a"]


def test_channels_and_masks_stay_with_their_own_subject(tmp_path):
    names = ["a_t1.nii", "a_t2.nii", "a_mask.nii", "a_lesion_mask.nii", "a_seg.nii", "b_T1.nii", "b_T2.nii"]
    names += ["masks/b.nii", "c/t1.nii", "c/t2.nii", "c/t2_flair.nii", "c/brainmask.nii", "c/labels.nii"]
    assert find_case_files(tmp_path, "tissue", names, contrasts=["t2", "t1"]) == {
        "a": ["a_t2.nii", "a_t1.nii", "a_mask.nii"],
        "b": ["b_T2.nii", "b_T1.nii", "b.nii"],
        "c": ["t2.nii", "t1.nii", "brainmask.nii"],
    }


def test_table_of_brains(tmp_path):
    (tmp_path / "cases.csv").write_text("Subject;T1;T2;Mask\n007;x\\a.nii;x\\b.nii;m.nii\nb;c.nii;;\nc;;;\n")
    cases = find_case_files(tmp_path, "tissue", source="cases.csv")
    assert (cases["007"], cases["b"]) == (["a.nii", "b.nii", "m.nii"], ["c.nii"])
    assert "line 4: names no image" in cases["c"]


def test_bad_cell_fails_its_own_case_only(tmp_path):
    (tmp_path / "cases.csv").write_text(
        "image,r0,a0,s0,r1,a1,s1,psa,spacing_i,spacing_j\na.png,1,2,3,4,5,6,0,0.2,0.3\nb.nrrd,,,,,,,high\nc.nrrd\n"
    )
    (tmp_path / "psa.csv").write_text("case,psa\nc,7.5\n")
    a, b, c = find_jobs("segment", tmp_path / "cases.csv", tmp_path / "out", psa=tmp_path / "psa.csv")
    assert (a.name, a.images, a.box, a.psa, a.spacing) == (
        "a",
        (tmp_path / "a.png",),
        [1, 2, 3, 4, 5, 6],
        0,
        [0.2, 0.3],
    )
    assert (b.problem, "line 3: 'high' under psa" in b.psa_note) == ("", True)
    assert (c.problem, c.box, c.psa) == ("", None, 7.5)


def test_results_never_overwrite_inputs(tmp_path):
    (tmp_path / "results.csv").write_text("image\na.nrrd\n")
    with pytest.raises(InputError, match="would be overwritten"):
        find_jobs("segment", tmp_path / "results.csv", tmp_path)
    with pytest.raises(InputError, match="choose another directory"):
        find_jobs("segment", tmp_path, tmp_path)
    with pytest.raises(InputError, match="no scans"):
        find_jobs("segment", tmp_path, tmp_path / "out")

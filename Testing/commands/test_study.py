"""A neuroimaging study: BIDS in and out, further outputs, and the review of a cohort."""

import csv
import json
import re

import numpy as np
import pytest

from commands.support import read_voxels, save_image
from spaem.batch import find_jobs
from spaem.batch.review import add_outlier_scores
from spaem.phantoms.brain import brain_phantom

pytestmark = pytest.mark.usefixtures("in_process_workers")

ANAT = "sub-01/anat/sub-01_"


def find_case_files(root, names, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return {
        job.name: job.problem
        or [path.name.removeprefix("sub-01_") for path in (*job.images, job.mask, job.lesions) if path]
        for job in find_jobs("tissue", root, root / "out", **options)
    }


def read_results(output_directory):
    with (output_directory / "results.csv").open(encoding="utf-8-sig") as table:
        return {row["case"]: row for row in csv.DictReader(table)}


def test_only_the_suffix_gives_a_bids_contrast(tmp_path):
    names = [f"{ANAT}{end}.nii" for end in ("acq-flair_T1w", "mod-T1w_defacemask", "part-phase_T1w", "T1map")]
    names += ["sub-01/meg/sub-01_photo.jpg", "sub-02/ses-T1/anat/sub-02_ses-T1_T2w.nii"]
    names += ["sub-03/ses-a/eeg/sub-03_ses-a_photo.jpg", "sub-04/anat/sub-04_T1map.nii"]
    cases = find_case_files(tmp_path, names)
    assert cases.pop("sub-01_acq-flair") == ["acq-flair_T1w.nii"]
    assert {name: "has no t1" in problem for name, problem in cases.items()} == {"sub-02_ses-T1": True, "sub-04": True}


def test_entities_pair_channels_masks_and_lesions(tmp_path):
    ends = ["run-1_T1w", "run-2_T1w", "T2w", "run-2_FLAIR", "run-1_FLAIR", "run-2_desc-brain_mask", "label-lesion_roi"]
    assert find_case_files(tmp_path, [f"{ANAT}{end}.nii" for end in ends], contrasts=["t1", "t2", "flair"]) == {
        "sub-01_run-1": ["run-1_T1w.nii", "T2w.nii", "run-1_FLAIR.nii", "label-lesion_roi.nii"],
        "sub-01_run-2": [
            "run-2_T1w.nii",
            "T2w.nii",
            "run-2_FLAIR.nii",
            "run-2_desc-brain_mask.nii",
            "label-lesion_roi.nii",
        ],
    }
    (tmp_path / f"{ANAT}T2w.nii").rename(tmp_path / f"{ANAT}acq-a_T2w.nii")
    assert (
        "may both be its t2"
        in find_case_files(tmp_path, [f"{ANAT}acq-b_T2w.nii"], contrasts=["t1", "t2"])["sub-01_run-1"]
    )


def test_fmripreps_output_gives_one_case_in_the_subjects_own_space(tmp_path):
    ends = ["desc-preproc_T1w", "desc-brain_mask", "dseg", "label-GM_probseg", "desc-ribbon_mask"]
    names = [f"{ANAT}{space}{end}.nii.gz" for end in ends for space in ("", "space-MNI152NLin2009cAsym_")]
    assert find_case_files(tmp_path, names) == {"sub-01": ["desc-preproc_T1w.nii.gz", "desc-brain_mask.nii.gz"]}


def test_mask_in_the_subjects_own_space_is_used_and_a_misnamed_scan_gets_a_row(tmp_path):
    ends = ["T1w", "space-T1w_desc-brain_mask", "space-orig_label-L_desc-T1lesion_mask", "acq-1.0mm_T1w"]
    cases = find_case_files(tmp_path, [f"{ANAT}{end}.nii" for end in ends])
    assert cases["sub-01"] == [f"{end}.nii" for end in ends[:3]]
    assert "not a BIDS name" in cases["sub-01_acq-1.0mm_T1w"]


def test_lesion_masks_are_found_in_plain_directories_and_tables(tmp_path):
    assert find_case_files(tmp_path, ["a/t1.nii", "a/lesions.nii", "b_t1.nii", "b_lesion_mask.nii", "c_t1.nii"]) == {
        "a": ["t1.nii", "lesions.nii"], "b": ["b_t1.nii", "b_lesion_mask.nii"], "c": ["c_t1.nii"],
    }  # fmt: skip
    (tmp_path / "cases.csv").write_text("t1,Lesions\nc_t1.nii,x.nii\n")
    assert find_jobs("tissue", tmp_path / "cases.csv", tmp_path / "out")[0].lesions == tmp_path / "x.nii"


def test_batch_writes_what_the_command_does_and_a_derivatives_dataset_that_follows_edits(spaem, tmp_path, brain):
    scan, output_directory = (
        save_image(tmp_path / "in" / "sub-01" / "ses-a" / "anat" / "sub-01_ses-a_T1w.nii.gz", brain[0]),
        tmp_path / "out",
    )
    names = ("save-mask", "structures", "fractions", "posteriors", "bias", "corrected")
    single = [part for name in names for part in (f"--{name}", tmp_path / "one" / name / "sub-01_ses-a.nii.gz")]
    report = spaem("tissue", scan, "-o", tmp_path / "one.nii.gz", *single)
    batch = ("batch", "tissue", tmp_path / "in", "-o", output_directory, "--format", "nii.gz")
    spaem(*batch)
    assert spaem(*batch, "--bids", *(f"--{name}" for name in names))["reused"] == 0
    written = list((tmp_path / "one").glob("*/*"))
    assert len(written) == 10
    for path in written:
        assert np.array_equal(
            read_voxels(path), read_voxels(output_directory / path.parent.name.removeprefix("save-") / path.name)
        )
    row = read_results(output_directory)["sub-01_ses-a"]
    assert row["flags"] == ""
    assert float(row["intracranial_ml"]) == pytest.approx(report["intracranial_ml"], rel=1e-5)
    assert float(row["left_cortex_ml"]) == pytest.approx(report["regions"][0]["left_ml"], rel=1e-5)
    assert float(row["grey_matter_fractional_ml"]) == pytest.approx(report["structures"][1]["fractional_ml"], rel=1e-5)

    anat_directory = output_directory / "sub-01" / "ses-a" / "anat"
    assert json.loads((output_directory / "dataset_description.json").read_text())["DatasetType"] == "derivative"
    assert json.loads((anat_directory / "sub-01_ses-a_desc-brain_mask.json").read_text())["Type"] == "Brain"
    assert "10\tLeft thalamus\n" in (anat_directory / "sub-01_ses-a_desc-structures_dseg.tsv").read_text()
    assert spaem(*batch, "--bids")["reused"] == 1
    labels = read_voxels(output_directory / "sub-01_ses-a.nii.gz").copy()
    grey = labels[35] == 2
    labels[35][grey] = 3
    save_image(output_directory / "sub-01_ses-a.nii.gz", brain[0], labels)
    spaem(*batch)
    assert np.array_equal(read_voxels(anat_directory / "sub-01_ses-a_dseg.nii.gz"), labels)
    assert (read_voxels(anat_directory / "sub-01_ses-a_label-WM_probseg.nii.gz")[35][grey] == 1).all()
    assert float(read_results(output_directory)["sub-01_ses-a"]["left_cortex_ml"]) < float(row["left_cortex_ml"])


def test_derivatives_need_bids_names_and_a_directory_of_their_own(spaem, tmp_path, brain):
    scan = save_image(tmp_path / "in" / "head.nrrd", brain[0])
    assert "BIDS names" in spaem.refuses("batch", "tissue", tmp_path / "in", "-o", tmp_path / "out", "--bids")
    scan.rename(scan.with_name("sub-01_T1w.nrrd"))
    (tmp_path / "dataset_description.json").write_text("{}")
    assert "another dataset" in spaem.refuses("batch", "tissue", tmp_path / "in", "-o", tmp_path, "--bids")


def test_case_is_an_outlier_only_on_the_side_that_is_suspect():
    values = [(4.0, 0.3), (4.2, 0.32), (3.9, 0.27), (4.1, 0.3), (2.0, 0.3), (7.0, 0.02), (4.0, 0.9)]
    cohort = [{"status": "ok", "contrast_to_noise": ratio, "bias": bias} for ratio, bias in values]
    scored_rows = add_outlier_scores([*cohort, {"status": "failed"}])
    assert [row.get("stands_out") for row in scored_rows] == [
        "",
        "",
        "",
        "",
        "low contrast to noise",
        "",
        "high bias",
        None,
    ]
    assert not any(row["stands_out"] for row in add_outlier_scores(cohort[3:]))


def test_review_page_shows_the_outlier_first_and_loads_nothing(spaem, tmp_path):
    for seed in range(6):
        save_image(
            tmp_path / "in" / f"s{seed}.nrrd", brain_phantom(seed, spacing=2, bias=1.2 if seed == 4 else 0.2)[0][0]
        )
    spaem("batch", "tissue", tmp_path / "in", "-o", tmp_path / "out")
    table, page = read_results(tmp_path / "out"), (tmp_path / "out" / "outlines.html").read_text()
    assert "high bias" in table["s4"]["stands_out"]
    assert re.findall("<b>(.*?)</b>", page)[0] == "Check: s4"
    assert f"White matter {float(table['s0']['white_matter_volume_ml']):.1f} mL" in page
    assert (page.count("<img"), page.count("<circle"), page.count('type="checkbox"')) == (12, 18, 1)
    assert "<script" not in page
    assert {source[:5] for source in re.findall('(?:src|href)="([^"]*)', page)} == {"data:"}

"""The prior and the batch directories that release 0.2.0 wrote open whole, and its documented imports still work."""

import csv
import importlib

import numpy as np
import pytest

from releases.stored import STORED_DIRECTORY, extract_study
from spaem.cli import main
from spaem.files import read_image, read_labels, read_prior
from spaem.measure import compare
from spaem.outline import segment
from spaem.prior import Prior

DOCUMENTED_NAMES = {
    "spaem.batch": "find_jobs run_batch",
    "spaem.core.errors": "CancelledError Flag InputError",
    "spaem.core.image": "Image",
    "spaem.experiments": "run_experiments",
    "spaem.files": "export_dicom find_cases match_labels read_case read_image read_labels read_mask read_points "
    "read_panes read_prior write_bytes write_image write_labels write_prior write_table",
    "spaem.measure": "Comparison Report Still compare measure measure_pair",
    "spaem.measure.estimates": "cramer_rao_bound cramer_von_mises",
    "spaem.outline": "OutlineFit OutlineSettings segment segment_pair",
    "spaem.phantoms.brain": "brain_phantom",
    "spaem.phantoms.ultrasound": "ultrasound_phantom",
    "spaem.pictures": "Tile contact_sheet line_plot png_bytes report_page three_views",
    "spaem.prior": "Box Case Prior PriorSettings build_prior case_problem starter_prior",
    "spaem.tissue": "TissueFit TissueSettings segment_tissue",
    "spaem.validation": "CaseScore Validation ValidationSettings validate",
}


@pytest.fixture
def study_directory(tmp_path):
    return extract_study(tmp_path)


def read_results(batch_directory):
    lines = (batch_directory / "results.csv").read_text("utf-8-sig").splitlines()
    return {row["case"]: row for row in csv.DictReader(lines)}


@pytest.mark.parametrize("module_name", DOCUMENTED_NAMES)
def test_documented_names_can_be_imported(module_name):
    module = importlib.import_module(module_name)
    assert [name for name in DOCUMENTED_NAMES[module_name].split() if not hasattr(module, name)] == []


def test_format_3_prior_opens_whole_and_segments_an_unseen_sweep(study_directory):
    prior = read_prior(STORED_DIRECTORY / "prior.npz")
    assert (prior.classes, prior.cases, prior.learned, prior.alpha) == (
        {2: "Gland"},
        4,
        True,
        0.8,
    )  # Its α of 0.5 is migrated.
    atlas = prior.volumes()[2]
    assert atlas.array.sum() * atlas.voxel_mm3 / 1000 == pytest.approx(32.309, rel=1e-3)
    image = read_image(study_directory / "scans" / "plain.nrrd")
    fit = segment(image, prior)
    dice = compare(fit.labels(), read_labels(study_directory / "truth" / "plain.nrrd")[0]).dice
    assert dice > 0.94  # Release 0.2.0 scored 0.957.
    assert (np.unique(fit.labels().array).tolist(), fit.flags) == ([0, 2], ())
    np.testing.assert_array_equal(segment(image, Prior.from_bytes(prior.to_bytes())).labels().array, fit.labels().array)


def test_resumed_batch_recomputes_every_case_and_keeps_the_edited_segmentations(study_directory):
    batch_directory = study_directory / "outlines"
    edited_files = {case: (batch_directory / f"{case}.seg.nrrd").read_bytes() for case in ("edited", "approved")}
    previous_rows = read_results(batch_directory)
    arguments = [study_directory / "scans", "-o", batch_directory, "--psa", study_directory / "psa.csv"]
    assert main(["batch", "segment", *map(str, arguments), "--workers", "1", "--quiet"]) == 0
    rows = read_results(batch_directory)
    assert rows.keys() == previous_rows.keys()
    assert set(previous_rows["plain"]) - set(rows["plain"]) <= {"approved_by", "approved_at"}
    for case, content in edited_files.items():
        assert content in [path.read_bytes() for path in batch_directory.glob(f"{case}*.seg.nrrd")]
    for row in (rows["plain"], rows["pair"]):
        assert b'"0.1.0"' not in (batch_directory / row["segmentation"]).read_bytes()
    assert not list(batch_directory.glob("p*.kept-*"))

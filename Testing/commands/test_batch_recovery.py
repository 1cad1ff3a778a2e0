"""A rerun, a concurrent run, an unusual name or an unusable PSA never loses a result."""

import json
import locale
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from commands.support import read_voxels, run_subprocess, save_image, save_segmentation
from spaem.batch import find_jobs, run_batch
from spaem.batch.layout import OutputPaths
from spaem.core import worker
from spaem.core.errors import InputError
from spaem.core.image import find_bounding_region
from spaem.files import itk, read_image
from spaem.outline import OutlineSettings


@pytest.fixture
def run_one_case(spaem, tmp_path, sweep, monkeypatch, in_process_workers):
    """Runs one listed sweep in this process, and gives its row."""
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "a.nrrd", sweep[0])
    (tmp_path / "cases.csv").write_text("case,image\na,a.nrrd\n")
    return lambda *options, status=0: spaem("batch", "segment", "cases.csv", "-o", "out", *options, status=status)[
        "rows"
    ][0]


def test_result_survives_an_input_that_is_offline(run_one_case, tmp_path):
    first, result = run_one_case(), tmp_path / "out" / "a.seg.nrrd"
    written = result.stat().st_mtime_ns
    (tmp_path / "a.nrrd").rename(tmp_path / "away")
    assert run_one_case(status=1)["volume_ml"] is None
    (tmp_path / "away").rename(tmp_path / "a.nrrd")
    assert (run_one_case(), result.stat().st_mtime_ns) == (first, written)


def test_renamed_and_cropped_segment_is_measured_as_edited(run_one_case, tmp_path, sweep):
    run_one_case()
    result = tmp_path / "out" / "a.seg.nrrd"
    mask = read_voxels(result) != 0
    mask[:, :, :60] = False
    block = sweep[0].with_array(mask).cropped(find_bounding_region(mask))
    save_segmentation(result, block, [("CTV", 0, 3, block.array), ("Prostate", 1, 1, ~block.array)])
    result.write_bytes(result.read_bytes().replace(b"ID:=id0", b"ID:=Segment_1"))
    for row in (run_one_case(), run_one_case()):
        assert (row["volume_ml"], row["flags"]) == (pytest.approx(mask.sum() * block.voxel_mm3 / 1000), "edited")
    assert [path.name for path in result.parent.glob("*.nrrd")] == [result.name]


def test_run_killed_before_it_replaces_a_result_does_not_take_that_for_an_edit(run_one_case, tmp_path):
    run_one_case()
    result = tmp_path / "out" / "a.seg.nrrd"
    old, new = result.read_bytes(), run_one_case("--alpha", 0.9)
    result.write_bytes(old)
    assert run_one_case("--alpha", 0.9) == new
    assert result.read_bytes() != old


def test_second_batch_on_a_directory_is_refused_until_the_first_ends(run_one_case, tmp_path):
    refusals = []

    def start_second_batch(fraction, step):
        if not refusals:
            refusals.append(run_subprocess("batch", "segment", "cases.csv", "-o", "out", "-q"))
            with pytest.raises(InputError, match="another batch"):
                run_batch("segment", jobs, "out", OutlineSettings())

    jobs = find_jobs("segment", "cases.csv", "out")
    assert run_batch("segment", jobs, "out", OutlineSettings(), progress=start_second_batch).failed == 0
    assert (refusals[0].returncode, "another batch" in refusals[0].stderr) == (2, True)
    assert run_one_case()["status"] == "ok"


@pytest.mark.parametrize("psa", ["<0.1", "> 100 ng/mL", "pending", "-4"])
def test_psa_that_is_no_value_costs_only_the_density(run_one_case, tmp_path, psa):
    (tmp_path / "psa.csv").write_text(f"case,psa\na,{psa}\n")
    row = run_one_case("--psa", "psa.csv")
    assert (row["status"], row["volume_ml"] > 0, row.get("psa_density_ng_ml2")) == ("ok", True, None)
    assert psa in row["note"]


def test_command_takes_a_psa_that_is_a_limit(spaem, tmp_path, sweep):
    report = spaem("segment", save_image(tmp_path / "a.nrrd", sweep[0]), "--psa", "<0.1", "-o", tmp_path / "b.nrrd")
    assert (report["total"]["volume_ml"] > 0, report["total"]["psa_density"]) == (True, None)
    assert "<0.1" in report["notes"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_names_that_are_not_utf_8_or_are_as_long_as_can_be(spaem, tmp_path, sweep):
    names = [os.fsdecode(b"M\xfcller.nrrd"), "é" * 125 + ".nrrd"]
    for name in names:
        save_image(tmp_path / "in" / "a.nrrd", sweep[0]).rename(tmp_path / "in" / name)
    assert spaem("batch", "segment", tmp_path / "in", "-o", tmp_path / "out", "-j", 1)["failed"] == 0
    completed = run_subprocess(
        "segment", tmp_path / "in" / names[0], "-o", tmp_path / names[0], "--report", tmp_path / "a.html", "--json"
    )
    assert json.loads(completed.stdout)["total"]["volume_ml"] > 0
    assert np.any(read_voxels((tmp_path / names[0]).rename(tmp_path / "b.nrrd")))


def test_case_is_not_named_after_a_windows_device(tmp_path):
    assert [OutputPaths.from_case_name(name, tmp_path, ".nrrd").segmentation.name for name in ("aux", "auxin")] == [
        "aux_.nrrd",
        "auxin.nrrd",
    ]


def test_greek_letters_survive_a_pipe_with_a_legacy_code_page():
    assert "α" in run_subprocess("segment", "--help", env={"PYTHONIOENCODING": "cp1252"}, encoding="utf-8").stdout


def test_workers_are_capped_by_the_memory_that_windows_reports(monkeypatch):
    def report(status):
        status[1] = 3 * 2**30 if status[0] == 64 else 0

    monkeypatch.delenv("SPAEM_THREADS", raising=False)
    monkeypatch.setattr(worker, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    windows = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=report))
    monkeypatch.setattr(worker.ctypes, "windll", windows, raising=False)
    assert worker.get_worker_count() == 3


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a file's size to stand for a full disk")
def test_batch_on_a_full_disk_says_so_and_keeps_the_old_result(run_one_case, spaem, tmp_path):
    import resource

    run_one_case("--format", "nii")
    old, limits = (tmp_path / "out" / "a.nii").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2, limits[1]))
    try:
        status, _, errors = spaem.run("batch", "segment", "cases.csv", "-o", "out", "--format", "nii", "--alpha", 0.9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "a.nii: cannot be written" in errors) == (2, True)
    assert (tmp_path / "out" / "a.nii").read_bytes() == old
    assert run_one_case("--format", "nii", "--alpha", 0.9)["note"] is None
    assert (tmp_path / "out" / "a.nii").read_bytes() != old


def test_on_windows_itk_is_given_a_locale_that_can_name_the_file(tmp_path, noise, monkeypatch):
    path, selected = save_image(tmp_path / "a.nrrd", noise).rename(tmp_path / "Müller.nrrd"), []
    monkeypatch.setattr(itk, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(locale, "setlocale", lambda *arguments: selected.append(arguments))
    read_image(path)
    assert selected == [(locale.LC_CTYPE, ".UTF-8")]

"""A cohort gets one right row a case, whatever goes wrong and wherever the run is stopped."""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from commands.support import COMMAND, ENVIRONMENT, read_voxels, save_image, save_segmentation
from spaem.batch import find_jobs, run_batch
from spaem.core import worker
from spaem.core.errors import CancelledError
from spaem.core.image import find_bounding_region
from spaem.tissue import TissueSettings

MARKUP = "=cmd &b" if os.name == "nt" else "=cmd <b>"  # Windows allows no angle bracket in a name.


@pytest.fixture
def brain_directory(tmp_path, brain):
    """Six heads whose masks, and so volumes, differ."""
    for number in range(6):
        mask = brain[2].array.copy()
        mask[: find_bounding_region(mask)[0].start + number] = 0
        save_image(tmp_path / "in" / f"s{number}_t1.nrrd", brain[0])
        save_image(tmp_path / "in" / f"s{number}_mask.nrrd", brain[0], mask)
    return tmp_path / "in"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_results(output_directory):
    with (output_directory / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def get_modified_times(output_directory):
    return {path.name: path.stat().st_mtime_ns for path in output_directory.glob("[!.]*.nrrd")}


def test_bad_cases_get_their_own_rows_and_do_not_stop_the_rest(spaem, tmp_path, sweep, output_directory):
    directory = tmp_path / "in"
    for name in ("007", MARKUP, "René"):
        good = save_image(directory / f"{name}.nrrd", sweep[0])
    save_image(directory / "blank.nrrd", sweep[0], 0 * sweep[0].array)
    save_image(directory / "frame.png", sweep[0], sweep[0].array[sweep[0].shape[0] // 2 :])
    (directory / "cut.nrrd").write_bytes(good.read_bytes()[:9000])
    (directory / "empty.nii.gz").touch()
    (directory / ".DS_Store").write_text("x")
    (tmp_path / "psa.csv").write_text("Case;PSA\n7;4,5\n")
    summary = spaem("batch", "segment", directory, "--psa", tmp_path / "psa.csv", "-o", output_directory, status=1)
    rows = read_results(output_directory)
    assert {name: row["status"] for name, row in rows.items()} == {
        "'007": "ok", f"'{MARKUP}": "ok", "René": "ok",
        "blank": "failed", "cut": "failed", "empty": "failed", "frame": "doubtful",
    }  # fmt: skip
    assert (summary["failed"], summary["doubtful"], len(get_modified_times(output_directory))) == (3, 1, 4)
    assert all(f"{name}." in rows[name]["error"] and not rows[name]["volume_ml"] for name in ("blank", "cut", "empty"))
    single_report = spaem("segment", good, "--psa", 4.5, "-o", tmp_path / "alone.nrrd")["total"]
    assert np.array_equal(
        read_voxels(output_directory / rows["René"]["segmentation"]), read_voxels(tmp_path / "alone.nrrd")
    )
    assert float(rows["'007"]["volume_ml"]) == pytest.approx(single_report["volume_ml"], rel=1e-5)
    assert float(rows["'007"]["psa_density_ng_ml2"]) == pytest.approx(single_report["psa_density"], rel=1e-5)
    sheet = (output_directory / "outlines.html").read_text()
    assert sheet.index("Check: frame<") < sheet.index(">007<")
    assert MARKUP not in sheet


@pytest.mark.usefixtures("in_process_workers")
def test_among_whole_heads_the_sheet_marks_only_those_with_a_fault_of_their_own(
    spaem, tmp_path, brain, output_directory
):
    save_image(tmp_path / "in" / "good.nrrd", brain[0])
    save_image(tmp_path / "in" / "swapped.nrrd", brain[1], brain[1].array * (brain[2].array > 0))
    (tmp_path / "in" / "void.nrrd").touch()
    _, stdout, _ = spaem.run("batch", "tissue", tmp_path / "in", "-o", output_directory)
    assert re.search("Flags: contrast 1", stdout)
    assert read_results(output_directory)["good"]["status"] == "ok"
    sheet = (output_directory / "outlines.html").read_text()
    assert re.findall("<b>(.*?)</b>", sheet) == ["Check: void", "Check: swapped", "good"]
    assert read_results(output_directory)["swapped"]["warnings"] in sheet
    assert re.findall("</span> ([A-Za-z ]*[A-Za-z])", sheet) == ["CSF", "Grey matter", "White matter"]


@pytest.mark.usefixtures("in_process_workers")
def test_only_cases_whose_inputs_or_settings_changed_are_redone(spaem, brain, brain_directory, output_directory):
    def list_recomputed(*options, status=0):
        before = get_modified_times(output_directory)
        spaem("batch", "tissue", brain_directory, "-o", output_directory, *options, status=status)
        return sorted(
            name[:2]
            for name, modified_time in get_modified_times(output_directory).items()
            if before.get(name) != modified_time
        )

    assert len(list_recomputed()) == 6
    first = read_results(output_directory)
    for name, row in first.items():
        assert float(row["volume_ml"]) == pytest.approx(
            np.count_nonzero(read_voxels(brain_directory / f"{name}_mask.nrrd")) * 0.027, 1e-5
        )
    (brain_directory / "s0_t1.nrrd").touch()
    assert (list_recomputed(), read_results(output_directory)) == ([], first)

    shutil.copy2(brain_directory / "s0_mask.nrrd", brain_directory / "s5_mask.nrrd")
    (output_directory / "s1.seg.nrrd").unlink()
    (output_directory / "s2.seg.nrrd").write_bytes((output_directory / "s2.seg.nrrd").read_bytes()[:3000])
    (output_directory / ".spaem" / "s3.seg.nrrd.json").write_text("{")
    assert set(list_recomputed()) == {"s1", "s2", "s3", "s5"}
    assert [row["volume_ml"] for row in read_results(output_directory).values()] == [
        first[f"s{n}"]["volume_ml"] for n in "012340"
    ]
    assert len(list_recomputed("--beta", 0)) == 6

    (brain_directory / "s4_t1.nrrd").write_text("broken")
    assert list_recomputed("--beta", 0, status=1) == []
    assert (read_results(output_directory)["s4"]["volume_ml"], read_results(output_directory)["s4"]["note"]) == (
        "",
        "s4.seg.nrrd is from an earlier run.",
    )
    assert (output_directory / "s4.seg.nrrd").exists()


@pytest.mark.usefixtures("in_process_workers")
def test_manual_edit_is_measured_and_never_lost(spaem, brain, brain_directory, output_directory):
    spaem("batch", "tissue", brain_directory, "-o", output_directory)
    labels = read_voxels(output_directory / "s0.seg.nrrd")
    labels[:, :, :30] = 0
    parts = [
        (name, 0, 4 - value, labels == value) for value, name in enumerate(["CSF", "Grey matter", "White matter"], 1)
    ]
    edited = save_segmentation(
        output_directory / "s0.seg.nrrd", brain[0], [*parts, ("Lesion", 1, 1, labels == 2)]
    ).read_bytes()
    for reused in (5, 6):
        assert spaem("batch", "tissue", brain_directory, "-o", output_directory)["reused"] == reused
        assert (output_directory / "s0.seg.nrrd").read_bytes() == edited
        assert "edited" in read_results(output_directory)["s0"]["flags"]
        assert float(read_results(output_directory)["s0"]["csf_volume_ml"]) == pytest.approx(
            (labels == 1).sum() * 0.027, rel=1e-5
        )
    for _ in range(2):
        spaem("batch", "tissue", brain_directory, "-o", output_directory, "--beta", 0)
        assert (output_directory / "s0.kept-1.seg.nrrd").read_bytes() == edited
        assert "s0.kept-1.seg.nrrd" in read_results(output_directory)["s0"]["note"]


@pytest.mark.usefixtures("in_process_workers")
def test_listed_case_cannot_overwrite_an_input_or_another_case(spaem, brain_directory):
    (brain_directory / "cases.csv").write_text("case,image\ns0_t1,s1_t1.nrrd\n../a,s0_t1.nrrd\n../A,s2_t1.nrrd\n")
    before = (brain_directory / "s0_t1.nrrd").read_bytes()
    rows = spaem("batch", "tissue", brain_directory / "cases.csv", "-o", brain_directory, "--format", "nrrd", status=1)[
        "rows"
    ]
    assert "is an input" in rows[0]["error"]
    assert (brain_directory / rows[1]["segmentation"]).exists()
    assert "same name" in rows[2]["error"]
    assert (brain_directory / "s0_t1.nrrd").read_bytes() == before


def test_run_killed_halfway_resumes_to_the_same_table(spaem, tmp_path, brain_directory, output_directory):
    command = [*COMMAND, "batch", "tissue", brain_directory, "-o", output_directory, "-q", "-j", "1"]
    with subprocess.Popen(command, env=ENVIRONMENT) as running:
        while len(get_modified_times(output_directory)) < 2 and running.poll() is None:
            time.sleep(0.005)
        running.kill()
    finished = get_modified_times(output_directory)
    assert len(finished) >= 2
    assert not (output_directory / "results.csv").exists()
    assert spaem("batch", "tissue", brain_directory, "-o", output_directory)["reused"] >= len(finished)
    assert finished.items() <= get_modified_times(output_directory).items()
    spaem("batch", "tissue", brain_directory, "-o", tmp_path / "whole")
    for name in ("results.csv", *get_modified_times(output_directory)):
        assert (output_directory / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert sorted(path.name for path in output_directory.rglob("*")) == sorted(
        path.name for path in (tmp_path / "whole").rglob("*")
    )


@pytest.fixture
def worker_processes(monkeypatch):
    """The processes that a batch starts."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *arguments, **keywords: started.append(start(*arguments, **keywords)) or started[-1]
    )
    return started


def test_cancelling_from_a_thread_ends_the_workers_and_keeps_finished_cases(
    brain_directory, output_directory, worker_processes
):
    steps, raised = [], []

    def progress(fraction, step):
        steps.append(step)
        if fraction > 0:
            raise CancelledError

    def run_until_cancelled():
        with pytest.raises(CancelledError) as caught:
            run_batch(
                "tissue",
                find_jobs("tissue", brain_directory, output_directory),
                output_directory,
                TissueSettings(),
                workers=2,
                progress=progress,
            )
        raised.append(caught)

    thread = threading.Thread(target=run_until_cancelled)
    thread.start()
    thread.join(60)
    assert raised
    assert re.fullmatch(r"\d of 6 cases, \d.* left", steps[-1])
    assert [child.returncode is None for child in worker_processes] == [False, False]
    assert 1 <= len(get_modified_times(output_directory)) < 6


def test_crash_costs_one_case(brain_directory, output_directory, worker_processes):
    def progress(fraction, step):
        if fraction > 0 and len(worker_processes) == 1 and worker_processes[0].returncode is None:
            os.kill(worker_processes[0].pid, signal.SIGTERM)

    result = run_batch(
        "tissue",
        find_jobs("tissue", brain_directory, output_directory),
        output_directory,
        TissueSettings(),
        workers=1,
        progress=progress,
    )
    assert (result.failed, len(worker_processes)) == (1, 2)
    assert "died" in result.to_text()


def test_inside_slicer_its_python_is_started_and_not_the_application(monkeypatch, tmp_path):
    python = tmp_path / ("PythonSlicer.exe" if os.name == "nt" else "PythonSlicer")
    python.touch(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "SlicerApp-real"))
    assert python.samefile(worker.find_python_executable())

"""What a user adds to a batch's output directory survives a rerun."""

import csv
import dataclasses
import json
from pathlib import Path

import pytest

from commands.support import save_image
from spaem.batch import find_jobs, run_batch
from spaem.batch.records import decode_job, encode_job
from spaem.core.errors import CancelledError, InputError
from spaem.outline import OutlineSettings
from spaem.pipeline import Job


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(output_directory):
    """Run a batch of cases that fail before they are read: each has a row, at no cost."""

    def run_cases(*names, **options):
        jobs = [Job(name, (Path(f"{name}.nrrd"),), problem="unreadable", psa_note="No PSA.") for name in names]
        return run_batch("segment", jobs, output_directory, OutlineSettings(), **options)

    return run_cases


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def write_rows(path, rows, delimiter=",", encoding="utf-8-sig"):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def cancel(fraction, step_name):
    raise CancelledError


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_added_columns_and_notes_follow_their_cases(run, output_directory, delimiter, is_interrupted):
    table = run("007", "b").table
    first, second = read_rows(table)
    first = {"Gleason": "3+4", **first, "case": "7", "note": f"{first['note']} Répéter, s.v.p.", "": "0012"}
    write_rows(table, [{"Gleason": "", **second, "": ""}, first], delimiter)
    if is_interrupted:
        for _ in range(2):
            with pytest.raises(CancelledError):
                run("007", "b", progress=cancel)
        assert [path.name for path in output_directory.glob("*.csv")] == ["results.before-rerun.csv"]
    for _ in range(2):
        assert run("new", "007", "b").kept_table is None
        assert [(row["case"], row["Gleason"], row["note"], row[""]) for row in read_rows(table)] == [
            ("new", "", "No PSA.", ""),
            ("'007", "3+4", "No PSA. Répéter, s.v.p.", "0012"),
            ("b", "", "No PSA.", ""),
        ]
    assert list(output_directory.glob("*.csv")) == [table]


@pytest.mark.parametrize("change", ["added row", "removed case", "typed status", "lost records"])
def test_change_that_the_new_table_cannot_hold_is_kept_in_a_copy(run, output_directory, change):
    table = run("a", "b").table
    rows = [row | {"reader": ""} for row in read_rows(table)]
    if change == "added row":
        rows.append({"case": "Mean", "volume_ml": "33"})
    elif change == "typed status":
        rows[0]["status"] = "excluded"
    else:
        rows[1]["reader"] = "AB"
    if change == "lost records":
        (output_directory / ".spaem" / "worklist").unlink()
    write_rows(table, rows)
    saved_content = table.read_bytes()
    result = run("a") if change == "removed case" else run("a", "b")
    assert (result.kept_table.name, result.kept_table.read_bytes()) == ("results.kept-1.csv", saved_content)
    assert "results.kept-1.csv" in result.to_text()
    assert ("[status: excluded]" in read_rows(table)[0]["note"]) == (change == "typed status")
    assert run("a", "b").kept_table is None


def test_table_that_cannot_be_merged_or_replaced_is_left_unchanged(run):
    table = run("a").table
    write_rows(table, [row | {"note": "Répéter"} for row in read_rows(table)], encoding="cp1252")
    saved_content = table.read_bytes()
    with pytest.raises(InputError, match="save it as CSV UTF-8"):
        run("a")
    table.chmod(0o444)
    with pytest.raises(InputError, match="read-only"):
        run("a")
    assert table.read_bytes() == saved_content


@pytest.mark.parametrize(("name", "content"), [("results.csv", "case,volume_ml\na,33\n"), ("outlines.html", "<p>Mine")])
def test_users_file_with_a_summary_name_stops_the_batch(run, output_directory, name, content):
    output_directory.mkdir()
    (output_directory / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: would be overwritten"):
        run("a")
    assert [(path.name, path.read_text()) for path in output_directory.iterdir()] == [(name, content)]


@pytest.mark.usefixtures("in_process_workers")
def test_users_image_with_an_output_name_fails_only_its_case(tmp_path, output_directory, sweep):
    for name in "abc":
        save_image(tmp_path / "scans" / f"{name}.nrrd", sweep[0])
    user_paths = [save_image(output_directory / name, sweep[1]) for name in ("a.nrrd", "posterior/b.nrrd")]
    contents = [path.read_bytes() for path in user_paths]
    jobs = find_jobs("segment", tmp_path / "scans", output_directory)
    result = run_batch("segment", jobs, output_directory, OutlineSettings(), suffix=".nrrd", outputs=["posterior"])
    assert ["would be overwritten" in (row["error"] or "") for row in result.rows] == [True, True, False]
    assert [path.read_bytes() for path in user_paths] == contents
    assert not (output_directory / "b.nrrd").exists()


def test_worklist_stores_every_field_of_a_job(tmp_path):
    second = Job("a", (tmp_path / "s.png",), points=[])
    job = Job(
        name="a", images=(tmp_path / "t.png",), contrasts=("t1",), mask=tmp_path / "m.nrrd", box=[1, 2, 3, 4, 5, 6],
        points=[[1, 2, 3]], psa=4.5, spacing=[2], problem="none", pane=1, mask_segments=("brain",), psa_note="note",
        lesions=tmp_path / "l.nrrd", frame=3, second=second, series=("5",), age=61,
    )  # fmt: skip
    assert decode_job(json.loads(json.dumps(encode_job(job)))) == job
    assert set(encode_job(job)) == {field.name for field in dataclasses.fields(Job)}

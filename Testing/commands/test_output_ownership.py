"""A set of outputs is replaced completely or not at all, and never replaces a file that is the user's."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK

from commands.support import COMMAND, ENVIRONMENT, save_image
from spaem.core.errors import InputError
from spaem.files import write_bytes, write_image, write_labels
from spaem.files.ownership import is_spaem_output
from spaem.files.writing import OutputTransaction, stage_results, write_directory
from spaem.measure.pair import VIEWS
from stills import extract_still


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def replace_three_files(directory):
    with OutputTransaction() as transaction:
        transaction.write_bytes(directory / "a", b"new")
        transaction.write_bytes(directory / "added", b"new")
        transaction.remove(directory / "obsolete")
        transaction.write_bytes(directory / "b", b"new")


@pytest.mark.parametrize("failing_call", [1, 2, 3])
@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.parametrize("has_hard_links", [False, True])
def test_failed_rename_restores_every_file(tmp_path, monkeypatch, failing_call, is_persistent, has_hard_links):
    original = {"a": b"old a", "b": b"old b", "obsolete": b"old"}
    for name, content in original.items():
        (tmp_path / name).write_bytes(content)
    call_count, rename = 0, os.replace

    def fail_rename(source, target):
        nonlocal call_count
        call_count += 1
        if call_count == failing_call or (is_persistent and call_count > failing_call):
            raise PermissionError(errno.EACCES, "The file is open in another program")
        rename(source, target)

    def fail_link(*arguments):
        raise OSError(errno.EPERM, "Not supported")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_rename)
        if not has_hard_links:
            patch.setattr(Path, "hardlink_to", fail_link)
        with pytest.raises(InputError, match="cannot be written: The file is open"):
            replace_three_files(tmp_path)
    assert read_directory(tmp_path) == original
    replace_three_files(tmp_path)
    assert read_directory(tmp_path) == dict.fromkeys(["a", "added", "b"], b"new")


def test_read_only_file_is_not_replaced(tmp_path, noise):
    (path := tmp_path / "b").write_bytes(b"old")
    path.chmod(0o444)
    for write in (lambda: write_bytes(path, b"new"), lambda: replace_three_files(tmp_path)):
        with pytest.raises(InputError, match="b: is read-only"):
            write()
    assert read_directory(tmp_path) == {"b": b"old"}


@pytest.mark.parametrize("suffix", [".seg.nrrd", ".nrrd", ".nii.gz", ".nii", ".mha"])
def test_only_an_unchanged_result_is_recognised_as_spaems(tmp_path, noise, suffix):
    path, labels = tmp_path / f"a{suffix}", noise.with_array(noise.array > 99)
    write_labels(path, labels, {1: "a"})
    assert not is_spaem_output(path)
    write_labels(path, labels, {1: "a"}, {"method": "outline"})
    assert is_spaem_output(path)
    edited = SimpleITK.ReadImage(path)
    edited[0, 0, 0] = 1 - edited[0, 0, 0]
    SimpleITK.WriteImage(edited, path)
    assert not is_spaem_output(path)


def test_derived_name_replaces_a_result_but_not_a_scan(tmp_path, noise):
    def write_result(value):
        with OutputTransaction() as transaction:
            result = noise.with_array(np.full(noise.shape, value, np.float32))
            stage_results(transaction, {tmp_path / "a.nii": result}, is_user_specified=False)

    write_result(0.25)
    write_result(0.5)
    write_image(tmp_path / "a.nii", noise)
    original = read_directory(tmp_path)
    with pytest.raises(InputError, match=r"a\.nii: would be overwritten"):
        write_result(0.75)
    assert read_directory(tmp_path) == original


def test_directory_output_replaces_only_the_files_that_it_wrote(tmp_path):
    for content in (b"first", b"second"):
        write_directory(tmp_path, {"results.json": content, "plot.svg": content})
    (tmp_path / "results.json").write_bytes(b"the user's")
    with pytest.raises(InputError, match=r"results\.json: would be overwritten"):
        write_directory(tmp_path, {"plot.svg": b"third", "results.json": b"third"})
    assert [(tmp_path / name).read_bytes() for name in ("plot.svg", "results.json")] == [b"second", b"the user's"]


def test_pair_does_not_replace_a_scan_with_its_second_name(spaem, tmp_path, sweep):
    first, second = (save_image(tmp_path / f"{view}.nrrd", extract_still(*sweep, view)[0]) for view in VIEWS)
    arguments = ("segment", first, "--sagittal", second, "--view", "transverse", "-o", tmp_path / "p1.nrrd")
    scan = save_image(tmp_path / "p1_sagittal.nrrd", sweep[0])
    original = read_directory(tmp_path)
    assert "p1_sagittal.nrrd: would be overwritten" in spaem.refuses(*arguments)
    assert read_directory(tmp_path) == original
    scan.unlink()
    spaem(*arguments)
    assert spaem(*arguments, "--alpha", 0.3)["outputs"] == [str(tmp_path / "p1.nrrd"), str(scan)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_full_standard_output_is_one_error_line(tmp_path, noise):
    path = save_image(tmp_path / "a.nrrd", noise, (noise.array > 99).astype(np.uint8))
    with Path("/dev/full").open("w") as full_device:
        command = [*COMMAND, "compare", path, path]
        completed = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT)
    assert (completed.returncode, completed.stderr.count("\n")) == (2, 1)
    assert "standard output" in completed.stderr

"""Different results never carry the same version."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import manual
import spaem
from releases.reference import RELATIVE_TOLERANCE, compute_outputs, parse_release, read_references
from spaem import version

PACKAGE_DIRECTORY = Path(spaem.__file__).parent


@pytest.fixture
def package_copy(tmp_path):
    return shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "spaem", ignore=shutil.ignore_patterns("__pycache__"))


def test_outputs_match_the_release_or_the_version_is_a_later_development_version(tmp_path):
    references, outputs = read_references(), compute_outputs(tmp_path)
    latest_version = max(references, key=parse_release)
    if ".dev" in version.VERSION:
        assert parse_release(version.VERSION) > parse_release(latest_version)
        # Without recorded outputs, a gross error is still detected, for example with Slicer's library versions.
        keys = [key for key in references[latest_version] if key.endswith("voxels") and "paper" not in key]
        expected = {key: references[latest_version][key] for key in keys}
        assert {key: outputs[key] for key in keys} == pytest.approx(expected, rel=0.25)
    else:
        assert latest_version == version.VERSION
        advice = "The results have changed. Set VERSION in spaem/version.py to the next release, ending in .dev0."
        expected = {
            key: value if isinstance(value, str) else pytest.approx(value, rel=RELATIVE_TOLERANCE)
            for key, value in references[latest_version].items()
        }
        assert outputs == expected, advice


def test_changelog_has_a_section_for_each_release():
    changelog = (manual.ROOT / "CHANGELOG.md").read_text("utf-8")
    assert set(read_references()) <= set(re.findall(r"(?m)^## (\S+)", changelog))


def test_version_has_a_fingerprint_unless_the_package_is_as_released(monkeypatch):
    fingerprint = version.compute_fingerprint()
    monkeypatch.setattr(version, "RELEASE_FINGERPRINT", "0123456789")
    assert version.get_version() == f"{version.VERSION}+{fingerprint}"
    monkeypatch.setattr(version, "RELEASE_FINGERPRINT", fingerprint)
    assert version.get_version() == version.VERSION


def test_fingerprint_ignores_location_and_bytecode_and_changes_with_source(package_copy):
    (package_copy / "core" / "__pycache__").mkdir()
    (package_copy / "core" / "__pycache__" / "image.pyc").write_bytes(b"bytecode")
    assert version.compute_fingerprint(package_copy) == version.compute_fingerprint()
    with (package_copy / "core" / "image.py").open("a") as file:
        file.write("MAX_VOXELS = 1\n")
    assert version.compute_fingerprint(package_copy) != version.compute_fingerprint()


def test_fingerprint_changes_with_one_weight_at_the_start_of_a_model(package_copy):
    weights, fingerprints = np.zeros(10**6, np.float32), set()
    for value in (0, 1):
        weights[0] = value
        np.savez(package_copy / "model.npz", first=weights, last=np.zeros(10**5))
        fingerprints.add(version.compute_fingerprint(package_copy))
    assert len(fingerprints) == 2

"""The files that CMake passes to Slicer's macros, found by configuring against a mock Slicer that records them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MODULES = ("SpAEMSegment", "SpAEMPrior")
# Nothing is built, so neither a compiler nor make has to be present.
WITHOUT_COMPILER = """
cmake_minimum_required(VERSION 3.20)
project(Recorder NONE)
macro(project name)
  set(PROJECT_NAME ${name})
endmacro()
add_subdirectory("${SOURCE}" extension)
"""
RECORDER = """
set(Slicer_INSTALL_SHARE_DIR share)
set(BUILD_TESTING ON)
foreach(name USE_FILE EXTENSION_GENERATE_CONFIG EXTENSION_CPACK)
  set(Slicer_${name} "${CMAKE_CURRENT_LIST_DIR}/empty.cmake")
endforeach()
function(record kind)
  foreach(value ${ARGN})
    file(APPEND "${CMAKE_BINARY_DIR}/record.txt" "${kind} ${value}\\n")
  endforeach()
endfunction()
function(slicerMacroBuildScriptedModule)
  cmake_parse_arguments(MY "WITH_GENERIC_TESTS" "NAME" "SCRIPTS;RESOURCES" ${ARGN})
  record(${MY_NAME} ${MY_SCRIPTS} ${MY_RESOURCES})
endfunction()
function(slicer_add_python_unittest keyword script)
  record(test ${script})
endfunction()
record(extension ${PROJECT_NAME} ${EXTENSION_CATEGORY} ${EXTENSION_DEPENDS})
"""


def configure_extension(source, directory):
    """Configure `source` in `directory`, and return the recorded values by category."""
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
    assert cmake, "these tests need CMake, which the test extra installs"
    (directory / "SlicerConfig.cmake").write_text(RECORDER)
    (directory / "empty.cmake").touch()
    (directory / "CMakeLists.txt").write_text(WITHOUT_COMPILER)
    command = [
        cmake,
        "-S",
        directory,
        "-B",
        directory / "build",
        f"-DSlicer_DIR={directory}",
        f"-DSOURCE={source.as_posix()}",
    ]
    command += ["-GUnix Makefiles", f"-DCMAKE_MAKE_PROGRAM={cmake}"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    record = {}
    for line in (directory / "build" / "record.txt").read_text().splitlines():
        kind, value = line.split(" ", 1)
        record.setdefault(kind, []).append(value)
    return record


def find_unlisted_files(source, record):
    return [
        f"{module}/{name}"
        for module in MODULES
        for path in sorted((source / module).rglob("*"))
        if path.is_file() and path.name != "CMakeLists.txt"
        for name in [path.relative_to(source / module).as_posix()]
        if not any(part.startswith((".", "__pycache__")) for part in name.split("/")) and name not in record[module]
    ]


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return configure_extension(ROOT, tmp_path_factory.mktemp("cmake"))


def test_every_source_and_resource_is_listed(record):
    assert find_unlisted_files(ROOT, record) == []
    assert any(name.endswith(".npz") for name in record["SpAEMSegment"])


def test_a_file_that_the_lists_miss_is_noticed(tmp_path):
    source = tmp_path / "source"
    for module in MODULES:
        shutil.copytree(ROOT / module, source / module, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "CMakeLists.txt", source)
    for name in ("SpAEMSegment/spaem/new.py", "SpAEMSegment/spaem/table.json", "SpAEMPrior/Resources/new.svg"):
        (source / name).touch()
    unlisted_files = find_unlisted_files(source, configure_extension(source, tmp_path))
    assert unlisted_files == ["SpAEMSegment/spaem/table.json", "SpAEMPrior/Resources/new.svg"]


def test_the_modules_can_share_one_directory_when_installed(record):
    names = [name for module in MODULES for name in record[module]]
    assert len({name.lower() for name in names}) == len(names)
    # Slicer tries every script at the top of that directory as a module.
    assert [name for name in names if "/" not in name] == [f"{module}.py" for module in MODULES]


def test_each_module_has_its_icon_and_its_self_test_in_ctest(record):
    assert record["test"] == [f"{module}.py" for module in MODULES]
    for module in MODULES:
        assert f"Resources/Icons/{module}.png" in record[module]


def test_the_index_entry_agrees_with_cmake(record):
    name, category, *depends = record["extension"]
    entry = json.loads((ROOT / f"{name}.json").read_text())
    assert (entry["category"], entry["build_dependencies"] or ["NA"]) == (category, depends)

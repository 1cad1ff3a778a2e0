"""Run the tests or the demo on a machine that has only Python 3.12 or later.

    python3 Testing/run.py [pytest arguments]   all tests; the panel tests also in desktop Slicer, if it is installed
    python3 Testing/run.py desktop [tests]      only the tests in desktop Slicer, found on PATH or through SLICER
    python3 Testing/run.py demo [options]       spaem demo
    python3 Testing/run.py lint                 Ruff on all files and mypy on the source
    python3 Testing/run.py bundled [arguments]  selected tests on the library versions that each Slicer bundles
    python3 Testing/run.py training [arguments] the tests that need PyTorch, which is a large download
    python3 Testing/run.py release VERSION      set the version and record its reference outputs

Each command installs its dependencies under .venv/ and nowhere else.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

if sys.version_info < (3, 12):  # noqa: UP036
    sys.exit("SpAEM needs Python 3.12 or later.")

from environments import (
    DEMO,
    ENVIRONMENTS_DIRECTORY,
    LATEST,
    LINT,
    ROOT,
    SLICER_5_10,
    SLICER_5_12,
    TRAINING,
    Environment,
    install_packages,
    prepare_environment,
)

# These import slicer-core, which has no wheel for recent Python versions.
HOST_TEST_PATHS = ("Testing/panels", "Testing/test_host.py")
# The release tests run each method from end to end, and these run the code that depends most on NumPy and SciPy.
NUMERICAL_TESTS = (
    "corrections filters image measure mixture modalities pair pictures redaction rotational_sweep scan shape "
    "structures tissue_numerics tissue_registration unet"
)
# The panel tests also run on Slicer 5.12's libraries.
BUNDLED_TEST_PATHS = {
    SLICER_5_10: ("Testing/releases", *(f"Testing/methods/test_{name}.py" for name in NUMERICAL_TESTS.split())),
    SLICER_5_12: ("Testing/releases", "Testing/commands/test_export.py"),
}
NO_TESTS_COLLECTED = 5
# The test processes already use every core, so idle BLAS and OpenMP threads would only compete with them.
TEST_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


@dataclass(frozen=True)
class Suite:
    """One pytest invocation."""

    name: str
    environment: Environment
    arguments: tuple[str, ...]


def run_module(python, *arguments):
    return subprocess.call([python, "-m", *arguments], cwd=ROOT)


def run_suite(suite, output_file):
    """Return pytest's exit status. Its output goes to `output_file`, or to the terminal if that is None."""
    command = [prepare_environment(suite.environment), "-m", "pytest", "--numprocesses=auto", "--dist=loadfile"]
    command += ["-o", f"cache_dir={suite.environment.directory / 'pytest-cache'}", *suite.arguments]
    variables = os.environ | TEST_VARIABLES
    return subprocess.call(command, cwd=ROOT, env=variables, stdout=output_file, stderr=subprocess.STDOUT)


def run_suites(suites):
    """Run `suites` concurrently and return 0 if all pass. The first one's output is live, and the others' follows."""
    start_time, statuses = time.monotonic(), []
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(suites)) as pool:

        def run_logged(index):
            with Path(directory, str(index)).open("wb") as log_file:
                return run_suite(suites[index], log_file if index else None)

        futures = [pool.submit(run_logged, index) for index in range(len(suites))]
        for index, (suite, future) in enumerate(zip(suites, futures, strict=True)):
            print(f"\n{suite.name}", flush=True)
            statuses.append(future.result())
            sys.stdout.buffer.write(Path(directory, str(index)).read_bytes())
            sys.stdout.flush()
    print(f"\nFinished in {time.monotonic() - start_time:.0f} s.")
    for suite, status in zip(suites, statuses, strict=True):
        print(f"{suite.name}: { ({0: 'passed', NO_TESTS_COLLECTED: 'no tests selected'}.get(status, 'FAILED')) }")
    return int(set(statuses) - {NO_TESTS_COLLECTED} != {0})


def plan_suites(arguments):
    """Return the suites for the pytest `arguments`. Each test path goes to the environment that can import it."""
    paths = {}
    for argument in arguments:
        path = (ROOT / argument.partition("::")[0]).resolve()
        if path.is_relative_to(ROOT / "Testing") and path.exists():
            paths[argument] = path
    options = [argument for argument in arguments if argument not in paths]
    if not paths or ROOT / "Testing" in paths.values():
        package_paths, host_paths = [f"--ignore={path}" for path in HOST_TEST_PATHS], list(HOST_TEST_PATHS)
    else:
        host_paths = [
            argument
            for argument, path in paths.items()
            if any(path.is_relative_to(ROOT / host_path) for host_path in HOST_TEST_PATHS)
        ]
        package_paths = [argument for argument in paths if argument not in host_paths]
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    candidates = (
        (f"Methods and commands (Python {python_version}, latest libraries)", LATEST, package_paths),
        ("Panels (Python 3.12, Slicer 5.12's libraries, headless host)", SLICER_5_12, host_paths),
    )
    return [Suite(name, environment, (*selected, *options)) for name, environment, selected in candidates if selected]


def find_slicer():
    """Return the path of desktop Slicer, or None if it is not installed."""
    configured_path = os.environ.get("SLICER")
    path = shutil.which(configured_path or "Slicer")
    if configured_path and not path:
        sys.exit(f"SLICER is set to {configured_path}, which is not an executable.")
    return path and str(Path(path).absolute())


def run_in_slicer(slicer, script, *arguments):
    """Run `script` in desktop Slicer and return the text of its result file, or None if it failed.

    The variable SPAEM_SCRIPT holds the path of the result file and then `arguments`, one per line.
    """
    command = [slicer, "--no-splash", "--testing", "--python-script", script, "--additional-module-paths"]
    command += [ROOT / "SpAEMSegment", ROOT / "SpAEMPrior"]
    if sys.platform == "linux" and not os.environ.get("DISPLAY") and shutil.which("xvfb-run"):
        command = ["xvfb-run", "--auto-servernum", "--server-args=-screen 0 1600x1200x24", *command]
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory) / "result"
        script_arguments = "\n".join(map(str, [result_path, *arguments]))
        status = subprocess.call(command, cwd=ROOT, env=os.environ | {"SPAEM_SCRIPT": script_arguments})
        # Slicer can exit with status 0 without having run the script.
        return result_path.read_text(encoding="utf-8") if status == 0 and result_path.exists() else None


def run_desktop_tests(arguments):
    slicer = find_slicer()
    if not slicer:
        sys.exit("Desktop Slicer was not found. Put Slicer on PATH, or set SLICER to its path.")
    # Slicer does not bundle pytest. It is pure Python, so Slicer can import it from here without being modified.
    pytest_directory = ENVIRONMENTS_DIRECTORY / "desktop"
    if not (pytest_directory / "pytest").exists():
        install_packages(sys.executable, "--upgrade", "--target", pytest_directory, "pytest")
    script = ROOT / "Testing" / "desktop.py"
    passed = run_in_slicer(slicer, script, pytest_directory, *(arguments or ["Testing/panels"])) == "0"
    print(f"Panels (desktop Slicer, {slicer}): {'passed' if passed else 'FAILED'}")
    return int(not passed)


def run_tests(arguments):
    slicer = find_slicer()
    status = run_suites(plan_suites(arguments))
    if slicer and not arguments:
        return run_desktop_tests([]) or status
    reason = "pytest was given arguments" if slicer else "Slicer is not on PATH and SLICER is not set"
    print(f"Panels (desktop Slicer): NOT RUN, because {reason}")
    return status


def run_bundled_tests(arguments):
    return run_suites(
        [
            Suite(f"Python 3.12 with {', '.join(environment.pins)}", environment, (*paths, *arguments))
            for environment, paths in BUNDLED_TEST_PATHS.items()
        ]
    )


def run_training_tests(arguments):
    paths = [
        str(path) for path in sorted((ROOT / "Testing").rglob("test_*.py")) if b'orskip("torch' in path.read_bytes()
    ]
    return run_suites([Suite("Trainer (PyTorch)", TRAINING, (*paths, *arguments))])


def run_demo(arguments):
    return subprocess.call([prepare_environment(DEMO), "-m", "spaem", "demo", *arguments])


def run_linters(arguments):
    python = prepare_environment(LINT)
    return max(run_module(python, *command) for command in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]))


def record_release(arguments):
    command = [prepare_environment(DEMO), "-m", "releases.record", *arguments]
    return subprocess.call(command, cwd=ROOT / "Testing")


COMMANDS = {
    "desktop": run_desktop_tests,
    "demo": run_demo,
    "lint": run_linters,
    "bundled": run_bundled_tests,
    "training": run_training_tests,
    "release": record_release,
}


def main(arguments):
    if arguments and arguments[0] in COMMANDS:
        return COMMANDS[arguments[0]](arguments[1:])
    return run_tests(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

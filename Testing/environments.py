"""The virtual environments that run.py creates under .venv/. This module needs only the standard library."""

import functools
import os
import shutil
import subprocess
import sys
import threading
import tomllib
import venv
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENTS_DIRECTORY = ROOT / ".venv"
SLICER_PYTHON_VERSION = (3, 12)

_INSTALL_PYTHON_SCRIPT = """
import asyncio, os, sys
import rattler

async def install_python(specification, prefix, cache_directory):
    gateway = rattler.Gateway(cache_dir=os.path.join(cache_directory, "repodata"))
    packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [specification], gateway=gateway, virtual_packages=packages)
    await rattler.install(records, prefix, cache_dir=os.path.join(cache_directory, "packages"), show_progress=False)

asyncio.run(install_python(*sys.argv[1:]))
os._exit(0)  # rattler's native threads can crash the interpreter while it finalizes.
"""
_bootstrap_lock = threading.RLock()


@dataclass(frozen=True)
class Environment:
    """An editable installation of this checkout with its `extras`, and with exact versions for the `pins`."""

    name: str
    extras: str = ""
    pins: tuple[str, ...] = ()
    uses_slicer_python: bool = False

    @property
    def directory(self):
        return ENVIRONMENTS_DIRECTORY / self.name


DEMO = Environment("spaem")
# Types are checked against Slicer 5.12's NumPy. With NumPy 2.6's stubs, mypy runs for over five minutes.
LINT = Environment("lint", "lint", ("numpy==2.4.6",), uses_slicer_python=True)
LATEST = Environment("test", "test")
TRAINING = Environment("training", "test,train")
SLICER_5_10 = Environment(
    "slicer-5.10",
    "test",
    ("numpy==2.0.2", "scipy==1.13.1", "SimpleITK==2.5.2", "Pillow==11.2.1"),
    uses_slicer_python=True,
)
SLICER_5_12 = Environment(
    "slicer-5.12",
    "test,host",
    ("numpy==2.4.6", "scipy==1.17.1", "SimpleITK==2.5.5", "pydicom==3.0.2", "highdicom==0.27.0", "Pillow==12.2.0"),
    uses_slicer_python=True,
)


def prepare_environment(environment):
    """Return the Python executable of `environment`, which is created again whenever its requirements change."""
    python = _get_executable(environment.directory)
    project = f"{ROOT}[{environment.extras}]" if environment.extras else str(ROOT)
    requirements = ["--editable", project, *environment.pins]
    stamp_path = environment.directory / "installed.txt"
    stamp = repr([sys.version, requirements, tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]])
    if not (python.exists() and stamp_path.exists() and stamp_path.read_text(encoding="utf-8") == stamp):
        print(f"Setting up {environment.directory}", file=sys.stderr, flush=True)
        base_python = _prepare_slicer_python() if environment.uses_slicer_python else sys.executable
        _run_setup_step(base_python, "-m", "venv", "--clear", "--without-pip", environment.directory)
        install_packages(python, *requirements)
        stamp_path.write_text(stamp, encoding="utf-8")
    return python


def install_packages(python, *arguments):
    """Run `uv pip install arguments` for the interpreter `python`. It takes a fraction of pip's time."""
    options = ["--quiet", "--python", python, "--cache-dir", ENVIRONMENTS_DIRECTORY / "uv-cache"]
    _run_setup_step(_prepare_tools(), "-m", "uv", "pip", "install", *options, *arguments, variables=_get_uv_variables())


@functools.cache
def _get_uv_variables():
    """Return the environment variables with pip's package index, if one is configured, because uv does not read it."""
    command = [_prepare_tools(), "-m", "pip", "config", "get", "global.index-url"]
    index_url = (
        os.environ.get("PIP_INDEX_URL") or subprocess.run(command, capture_output=True, text=True).stdout.strip()
    )
    return ({"UV_DEFAULT_INDEX": index_url} if index_url else {}) | dict(os.environ)


def _prepare_tools():
    """Return the executable of the environment that has uv, which installs into all the others."""
    directory = ENVIRONMENTS_DIRECTORY / f"tools-{sys.version_info.major}.{sys.version_info.minor}"
    python = _get_executable(directory)
    with _bootstrap_lock:
        if not (python.exists() and shutil.which("uv", path=python.parent)):
            venv.create(directory, with_pip=True, clear=True, symlinks=os.name != "nt")
            _run_setup_step(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv")
    return python


def _prepare_slicer_python():
    """Return a Python of Slicer's version: the running one if it matches, otherwise conda-forge's, through rattler."""
    if sys.version_info[:2] == SLICER_PYTHON_VERSION:
        return sys.executable
    version = ".".join(map(str, SLICER_PYTHON_VERSION))
    prefix = ENVIRONMENTS_DIRECTORY / f"python-{version}"
    stamp_path = prefix / "installed.txt"
    with _bootstrap_lock:
        # A conda prefix contains its own absolute path, so it is installed again if the checkout has moved.
        if not (stamp_path.exists() and stamp_path.read_text(encoding="utf-8") == str(prefix)):
            print(f"Installing Python {version}, which Slicer uses, in {prefix}", file=sys.stderr, flush=True)
            shutil.rmtree(prefix, ignore_errors=True)
            tools_python = _prepare_tools()
            install_packages(tools_python, "py-rattler")
            cache_directory = ENVIRONMENTS_DIRECTORY / "rattler-cache"
            _run_setup_step(tools_python, "-c", _INSTALL_PYTHON_SCRIPT, f"python {version}.*", prefix, cache_directory)
            stamp_path.write_text(str(prefix), encoding="utf-8")
    return prefix / ("python.exe" if os.name == "nt" else "bin/python")


def _get_executable(directory):
    return directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _run_setup_step(*command, variables=None):
    if status := subprocess.call(command, env=variables):
        sys.exit(f"The set-up failed with exit status {status}. The cause is printed above.")

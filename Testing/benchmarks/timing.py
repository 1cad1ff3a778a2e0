"""Time and peak memory, measured the same way in every benchmark."""

import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import spaem
from spaem.core.image import Image
from spaem.core.resample import resample

# An installed package has its bytecode, so the commands may cache theirs.
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(spaem.__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": ""}
# On Linux a child's peak starts from its parent's, so a small intermediate process starts the command.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"\\n{status} {seconds} {peak}", file=sys.stderr)
"""


@dataclass(frozen=True)
class Timing:
    """`seconds` is the median wall-clock time. `result` is what the last run returned or printed."""

    seconds: float
    peak_mb: float | None
    result: Any

    def to_row(self, feature, interface, subject, **extra_cells):
        """Return a table row. `extra_cells` may have accuracy, peer, peer_seconds and peer_accuracy."""
        measurements = {"seconds": self.seconds, "peak_mb": self.peak_mb}
        return {"feature": feature, "interface": interface, "input": subject, **measurements, **extra_cells}


def time_function(function, repeats=3, memory=True):
    """Time `function()` in this process. Peak memory counts Python's and NumPy's allocations, in an untimed run.

    That run comes first, so it is also the warm-up. For a slow peer, pass `repeats=1, memory=False`.
    """
    peak = None
    if memory:
        tracemalloc.start()
        try:
            function()
            peak = tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()
    times = []
    for _ in range(repeats):
        result = None  # Release the previous run's memory.
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return Timing(statistics.median(times), peak, result)


def upsample_image(image, factors, nearest=False):
    """Return `image` with the same extent and dtype, and `factors` times as many voxels along each axis."""
    shape = np.rint(np.multiply(image.shape, factors)).astype(int)
    steps = image.shape / shape
    affine = image.affine * [*steps, 1]
    affine[:3, 3] = image.to_ras((steps - 1) / 2)
    array = resample(image, Image(np.broadcast_to(False, shape), affine), nearest=nearest)
    if array.dtype != image.array.dtype:
        array = np.rint(array, out=array).astype(image.array.dtype)
    return replace(image, array=array, affine=affine)


def add_growth_ratios(rows, baseline_rows):
    """Add to each of `rows` its time and memory as multiples of the same feature's in `baseline_rows`."""
    baselines = {(row["feature"], row["interface"]): row for row in baseline_rows}

    def compute_growth(row):
        baseline = baselines[row["feature"], row["interface"]]
        return [row[key] / baseline[key] for key in ("seconds", "peak_mb") if row[key] and baseline[key]]

    return [row | {"growth": compute_growth(row)} for row in rows]


def time_command(*arguments, repeats=3, status=0):
    """Time `spaem ARGUMENTS` as a process. Peak memory is the resident size of its largest process."""
    return time_process([sys.executable, "-m", "spaem", *arguments], repeats, status)


def time_process(command, repeats=3, status=0):
    times = []
    for _ in range(repeats):
        measured_command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, *map(str, command)]
        process = subprocess.run(measured_command, capture_output=True, text=True, env=ENVIRONMENT, check=True)
        exit_status, seconds, peak = process.stderr.split()[-3:]
        if int(exit_status) != status:
            raise RuntimeError(f"{command} ended with status {exit_status}: {process.stderr}")
        times.append(float(seconds))
    return Timing(statistics.median(times), int(peak) / 1e6, process.stdout)

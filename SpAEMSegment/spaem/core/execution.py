"""Progress callbacks and thread pools for long computations."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

type ProgressCallback = Callable[[float, str], None]
"""Receives the fraction completed and the step's name, on any thread. It cancels by raising `CancelledError`."""

SINGLE_THREADED_BLAS_ENVIRONMENT = dict.fromkeys(
    ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)
"""Variables to set before NumPy is imported. The BLAS thread count changes the rounding of matrix products."""

_MAX_THREAD_COUNT = 8  # With more threads, memory bandwidth is the limit.


def ignore_progress(fraction: float, step: str) -> None:
    """The default `ProgressCallback`, which does nothing."""


def scale_progress(callback: ProgressCallback, start: float, stop: float) -> ProgressCallback:
    """Return a callback that maps a fraction in [0, 1] linearly to [`start`, `stop`] and calls `callback`."""
    return lambda fraction, step: callback(start + fraction * (stop - start), step)


def make_monotonic(callback: ProgressCallback) -> ProgressCallback:
    """Return a callback for concurrent tasks, which passes the largest fraction so far to `callback`."""
    max_fraction = 0.0

    def report_progress(fraction: float, step: str) -> None:
        nonlocal max_fraction
        max_fraction = max(max_fraction, fraction)
        callback(max_fraction, step)

    return report_progress


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_count() -> int:
    """Return `SPAEM_THREADS` if it is set, and otherwise the number of cores, up to eight."""
    return max(1, int(os.environ.get("SPAEM_THREADS", min(get_cpu_count(), _MAX_THREAD_COUNT))))


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function` to `items` on a thread pool, and return the results in order.

    Callers divide their work by size and never by thread count, so that results do not depend on the machine.
    """
    item_list = list(items)
    thread_count = min(get_thread_count(), len(item_list))
    if thread_count <= 1:
        return [function(item) for item in item_list]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, item_list))


def split_range(length: int, size: int) -> list[slice]:
    """Divide `range(length)` into consecutive slices of `size` items. The last one may be shorter."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]

"""Restriction of NumPy's matrix products to one thread.

The way that BLAS divides a product among threads changes its rounding, and its threads would compete with ours. Inside
Slicer, NumPy is loaded before an environment variable can be set, so its OpenBLAS is configured through ctypes.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

_lock = threading.Lock()
_saved_thread_counts: list[int] = []


@cache
def _find_openblas_libraries() -> list[ctypes.CDLL]:
    """Return the OpenBLAS library of NumPy's wheel, or [] if NumPy uses another BLAS."""
    package_directory = Path(np.__file__).parent
    directories = (package_directory.with_name("numpy.libs"), package_directory / ".dylibs")
    paths = [path for directory in directories for path in directory.glob("libscipy_openblas64_*")]
    libraries = [ctypes.CDLL(str(path)) for path in paths]
    return [library for library in libraries if hasattr(library, "scipy_openblas_set_num_threads64_")]


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Use one BLAS thread, as a context manager or a decorator. The last caller to exit restores the original count."""
    with _lock:
        for library in _find_openblas_libraries():
            _saved_thread_counts.append(library.scipy_openblas_get_num_threads64_())
            library.scipy_openblas_set_num_threads64_(1)
    try:
        yield
    finally:
        with _lock:
            for library in _find_openblas_libraries():
                library.scipy_openblas_set_num_threads64_(_saved_thread_counts.pop())

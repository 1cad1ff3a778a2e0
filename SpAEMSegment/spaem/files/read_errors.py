"""Conversion of read failures into one-line errors that name the file and the cause."""

import logging
import math
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spaem.core.errors import InputError
from spaem.core.image import MAX_VOXELS

CORRUPT_FILE_MESSAGE = "the file is truncated or corrupt"
WRONG_FORMAT_MESSAGE = f"{CORRUPT_FILE_MESSAGE}, or is not in the format that its name says"
OUT_OF_MEMORY_MESSAGE = "too large for the memory that is free"
_ITK_ERROR_CAUSES = {
    "alloc": OUT_OF_MEMORY_MESSAGE,
    "spacing": "the voxel spacing is zero or not a number",
    "determinant": "the voxel spacing or orientation is zero or not a number",
}


class _PydicomWarningSuppressor:
    """A reentrant, thread-safe context in which pydicom neither warns nor logs warnings.

    Anonymised files hold many harmless nonconforming values, and pydicom's messages quote them, names included.
    The filters exist only while a read is in progress, because the rest of Slicer shares pydicom.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                warnings.filterwarnings("ignore", module=r"pydicom(\.|$)")
                self._warning_filter = warnings.filters[0]
                logging.getLogger("pydicom").addFilter(self._is_error)

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                logging.getLogger("pydicom").removeFilter(self._is_error)
                with suppress(ValueError):  # Another thread may have reset the filters.
                    warnings.filters.remove(self._warning_filter)  # type: ignore[attr-defined]

    @staticmethod
    def _is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR


suppress_pydicom_warnings = _PydicomWarningSuppressor()


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert failures of the operating system, and of the libraries that read `path`, into `InputError`."""
    try:
        if path.stat().st_size == 0 and path.is_file():
            raise InputError(f"{path}: the file is empty")
        with suppress_pydicom_warnings:
            yield
    except (InputError, ImportError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or path}: no such file or directory") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or CORRUPT_FILE_MESSAGE}") from error
    except MemoryError as error:
        raise InputError(f"{path}: {OUT_OF_MEMORY_MESSAGE}") from error
    except Exception as error:  # Parsers raise arbitrary exception types on corrupt input.
        raise InputError(f"{path}: {_summarize_library_error(str(error).replace(str(path), ''))}") from error


def check_voxel_count(path: Path, sizes: Iterable[int], component_count: int = 1) -> None:
    """Raise `InputError` if an array with these axis `sizes` would exceed `MAX_VOXELS`."""
    voxel_count = math.prod(sizes)
    value_count = voxel_count * component_count
    if voxel_count > MAX_VOXELS or value_count > 4 * MAX_VOXELS:
        raise InputError(f"{path}: too large: {value_count:,} values, and the limit is {MAX_VOXELS:,} voxels")


def _summarize_library_error(message: str) -> str:
    """Return one line for `message`. ITK's messages span several lines and name its source files."""
    detail = message.rpartition("ERROR")[2].lower()
    return next((cause for keyword, cause in _ITK_ERROR_CAUSES.items() if keyword in detail), WRONG_FORMAT_MESSAGE)

"""An exclusive lock on a batch's output directory."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spaem.core.errors import InputError


@contextmanager
def lock_directory(records_directory: Path) -> Iterator[None]:
    """Hold the lock, or raise `InputError`. The operating system releases it when a process ends for any reason."""
    try:
        descriptor = _acquire_lock(records_directory)
    except (BlockingIOError, FileExistsError) as error:
        raise InputError(f"{records_directory.parent}: another batch is writing here; wait for it to end") from error
    try:
        yield
    finally:
        os.close(descriptor)


def _acquire_lock(directory: Path) -> int:
    if sys.platform == "win32":
        # Windows deletes an O_TEMPORARY file with its last handle. One that a power failure left is deleted here.
        lock_path = directory / "lock"
        with suppress(PermissionError, FileNotFoundError):
            lock_path.open("rb").close()  # Raises PermissionError while the file is in use.
            lock_path.unlink()
        return os.open(lock_path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:  # Some network drives have no locks, and a batch must still run there.
        pass
    return descriptor

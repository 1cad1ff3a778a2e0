"""Replacing a set of files completely or not at all, and only those that may be replaced."""

import filecmp
import itertools
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

from spaem.core.errors import InputError
from spaem.files.names import get_image_suffix
from spaem.files.ownership import is_spaem_output

_TEMPORARY_PREFIX = ".partial-"


class WriteError(InputError):
    """A file could not be written. The previous files are unchanged."""


class OutputTransaction:
    """A context whose staged files replace their targets, in staging order, if it exits without an exception.

    If a rename fails, the targets that were already replaced are restored. No target may be one of `inputs` or be
    read-only. A target that the user did not name must be absent, or an unchanged output of SpAEM.
    """

    def __init__(self, inputs: Iterable[Path] = ()) -> None:
        self._inputs = list(inputs)
        self._temporary_paths: dict[Path, Path | None] = {}
        """The staged file of each target, or None for a target to delete."""
        self._unnamed_targets: set[Path] = set()
        self._resolved_targets: set[Path] = set()

    @property
    def paths(self) -> list[Path]:
        """The targets that will be written."""
        return [path for path, temporary_path in self._temporary_paths.items() if temporary_path]

    def stage(self, path: Path, *, is_user_specified: bool = True) -> Path:
        """Return an empty hidden file to fill, which will replace `path`. `is_user_specified` if the user chose
        that name.
        """
        check_output(path, self._inputs)
        if (resolved := path.resolve()) in self._resolved_targets:
            raise InputError(f"{path}: named for two outputs")
        self._resolved_targets.add(resolved)
        self._temporary_paths[path] = temporary_path = _create_temporary_name(path)
        if not is_user_specified:
            self._unnamed_targets.add(path)
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.touch()
        return temporary_path

    @contextmanager
    def open(self, path: Path, *, is_user_specified: bool = True) -> Iterator[BinaryIO]:
        """Stage `path` unless it is staged, and yield its temporary file, open for writing."""
        temporary_path = self._temporary_paths.get(path) or self.stage(path, is_user_specified=is_user_specified)
        with translate_write_errors(path), temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # A network drive reports a full disk only now.

    def write_bytes(self, path: Path, content: bytes, *, is_user_specified: bool = True) -> None:
        with self.open(path, is_user_specified=is_user_specified) as file:
            file.write(content)

    def remove(self, path: Path) -> None:
        """Delete `path` with the commit, if it exists."""
        if path.exists():
            self._temporary_paths[check_output(path, self._inputs)] = None

    def keep_copy(self, path: Path, name_source: Path | None = None) -> Path:
        """Copy `path`, before any other change, to the first free `NAME.kept-N.EXT` for `name_source` or itself."""
        candidates = _iterate_kept_paths(name_source or path)
        copy_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        with self.open(copy_path) as file:
            file.write(path.read_bytes())
        self._temporary_paths = {copy_path: self._temporary_paths[copy_path]} | self._temporary_paths
        return copy_path

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._commit()
        finally:
            for temporary_path in filter(None, self._temporary_paths.values()):
                with suppress(OSError):
                    temporary_path.unlink(missing_ok=True)

    def _commit(self) -> None:
        for path, temporary_path in self._temporary_paths.items():
            check_output(path)
            if path in self._unnamed_targets and temporary_path:
                with translate_write_errors(path):
                    if not (path.exists() and filecmp.cmp(path, temporary_path, shallow=False)):
                        check_unnamed_output(path)
        backups: dict[Path, Path | None] = {}
        try:
            for path, temporary_path in self._temporary_paths.items():
                with translate_write_errors(path):
                    backups[path] = _create_backup(path) if len(self._temporary_paths) > 1 else None
                    try:
                        temporary_path.replace(path) if temporary_path else path.unlink(missing_ok=True)
                    except OSError:
                        _delete_backups([backups.pop(path)])
                        raise
        except BaseException:
            if len(self._temporary_paths) > 1:
                _restore_backups(backups)
            raise
        _delete_backups(backups.values())


def check_output(path: Path | str, inputs: Iterable[Path | str] = (), suffixes: Sequence[str] = ()) -> Path:
    """Return `path`, or raise `InputError` if it lacks all `suffixes`, is a directory, an input or read-only."""
    path = Path(path)
    if suffixes and (get_image_suffix(path) or path.suffix.lower()) not in suffixes:
        raise InputError(f"{path}: the name must end in {' or '.join(suffixes)}")
    if not os.path.exists(path):  # noqa: PTH110  Before Python 3.14, Path.exists raises for an inaccessible directory.
        return path
    if path.is_dir():
        raise InputError(f"{path}: is a directory; name a file")
    if any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path}: is an input, and would be overwritten; choose another name")
    # A rename ignores the permissions of its target, and `os.access` ignores them for a privileged user.
    if not (path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) and os.access(path, os.W_OK)):
        raise WriteError(f"{path}: is read-only, and would be overwritten; choose another name or make it writable")
    return path


def check_unnamed_output(path: Path) -> None:
    """Raise `InputError` if `path`, a name that SpAEM derived, holds anything but an unchanged output of SpAEM."""
    if os.path.lexists(path) and not is_spaem_output(path):
        cause = "would be overwritten, and SpAEM did not write it or it has been edited"
        raise InputError(f"{path}: {cause}; move it, or choose another output name")


def _iterate_kept_paths(path: Path) -> Iterator[Path]:
    """Yield `NAME.kept-1.EXT`, `NAME.kept-2.EXT` and so on."""
    stem_length = len(path.name) - len(get_image_suffix(path) or path.suffix)
    stem, suffix = path.name[:stem_length], path.name[stem_length:]
    return (path.with_name(f"{stem}.kept-{number}{suffix}") for number in itertools.count(1))


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left in and below `directory`."""
    for path in list(directory.rglob(f"{_TEMPORARY_PREFIX}*")):
        if re.match("[0-9a-f]{32}", path.name.removeprefix(_TEMPORARY_PREFIX)):
            path.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert `OSError` into a `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror or error}") from error


def _create_temporary_name(path: Path) -> Path:
    return path.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}{get_image_suffix(path)}")


def _create_backup(path: Path) -> Path | None:
    """Return a second name for the file at `path`, or None if there is none. `path` stays, in case of a kill."""
    if not os.path.lexists(path):
        return None
    backup_path = _create_temporary_name(path)
    try:
        backup_path.hardlink_to(path)
    except OSError:  # FAT and some network drives have no hard links.
        try:
            shutil.copy2(path, backup_path)
        except OSError:
            _delete_backups([backup_path])
            raise
    return backup_path


def _restore_backups(backups: dict[Path, Path | None]) -> None:
    """Undo the replacement of each target. A backup that cannot be restored is left in the directory."""
    for path, backup_path in reversed(backups.items()):
        with suppress(OSError):
            if backup_path is None:
                path.unlink(missing_ok=True)
                continue
            try:
                backup_path.replace(path)
            except OSError:  # Whatever stopped the commit may stop every rename.
                if not (path.exists() and path.samefile(backup_path)):
                    shutil.copy2(backup_path, path)
            backup_path.unlink(missing_ok=True)


def _delete_backups(backup_paths: Iterable[Path | None]) -> None:
    for backup_path in filter(None, backup_paths):
        with suppress(OSError):
            backup_path.unlink(missing_ok=True)

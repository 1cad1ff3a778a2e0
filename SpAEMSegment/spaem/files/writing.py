"""Writing images, labels and other files, alone or as part of an `OutputTransaction`."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from spaem.core.execution import parallel_map
from spaem.core.image import Image
from spaem.files.encoding import encode_image
from spaem.files.names import get_image_suffix
from spaem.files.segmentation_fields import Provenance, build_approval_fields, build_segmentation_fields
from spaem.files.transaction import (
    OutputTransaction,
    WriteError,
    check_output,
    check_unnamed_output,
    translate_write_errors,
)

__all__ = [
    "IMAGE_SUFFIXES",
    "LABEL_SUFFIXES",
    "OutputTransaction",
    "WriteError",
    "check_output",
    "check_unnamed_output",
    "compute_file_digest",
    "stage_labels",
    "stage_results",
    "write_atomically",
    "write_bytes",
    "write_directory",
    "write_files",
    "write_image",
    "write_labels",
]

IMAGE_SUFFIXES = (".nrrd", ".nii.gz", ".nii", ".mha")
LABEL_SUFFIXES = (".seg.nrrd", *IMAGE_SUFFIXES)
_MANIFEST_FILENAME = ".spaem-outputs.json"


def write_bytes(path: Path | str, content: bytes) -> None:
    """Replace the file at `path` with `content`."""
    with OutputTransaction() as transaction:
        transaction.write_bytes(Path(path), content)


def write_image(path: Path | str, image: Image) -> None:
    """Replace the file at `path` with `image`, in the format of its suffix."""
    path = check_output(path, suffixes=IMAGE_SUFFIXES)
    with OutputTransaction() as transaction, transaction.open(path) as file:
        encode_image(file, path, image, {}, is_result=False)


def write_labels(
    path: Path | str,
    labels: Image,
    classes: Mapping[int, str],
    provenance: Provenance | None = None,
    assisted: bool = False,
) -> None:
    """Write a labelmap on the whole grid or, as `.seg.nrrd`, a segmentation with names, colours and terminology.

    `classes` has the name of each label value. `provenance` is stored with each segment, and marks the file as a
    method's result. `assisted` says that a person guided or edited the outline.
    """
    with OutputTransaction() as transaction:
        stage_labels(transaction, Path(path), labels, classes, provenance, assisted)


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write all of `contents` or none. SpAEM chose their names, so they replace only its own outputs."""
    with OutputTransaction() as transaction:
        stage_results(transaction, contents, is_user_specified=False)


def write_directory(directory: Path, contents: Mapping[str, bytes | Image]) -> None:
    """Write all of `contents` or none, by file name. A manifest identifies the files that a rerun may replace."""
    manifest_path, digests = directory / _MANIFEST_FILENAME, {}
    with suppress(OSError, ValueError):
        digests = json.loads(manifest_path.read_bytes())
    with OutputTransaction() as transaction:
        for name, content in contents.items():
            path = directory / name
            staged_path = transaction.stage(path, is_user_specified=digests.get(name) == compute_file_digest(path))
            stage_results(transaction, {path: content})
            digests[name] = compute_file_digest(staged_path)
        transaction.write_bytes(manifest_path, json.dumps(digests, indent=2).encode())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary file for another library to fill, which replaces `path` if the block raises no exception."""
    with OutputTransaction() as transaction, translate_write_errors(path):
        yield transaction.stage(path)


def stage_labels(
    transaction: OutputTransaction,
    path: Path,
    labels: Image,
    classes: Mapping[int, str],
    provenance: Provenance | None = None,
    is_assisted: bool = False,
    *,
    is_user_specified: bool = True,
) -> None:
    """Add to `transaction` what `write_labels` writes. `is_user_specified` is False if SpAEM derived the name."""
    check_output(path, suffixes=LABEL_SUFFIXES)
    dtype = np.uint8 if max(classes, default=0) < 256 else np.uint16
    labels = labels.with_array(np.ascontiguousarray(labels.array, dtype))
    fields = build_approval_fields(provenance)
    if get_image_suffix(path) == ".seg.nrrd":
        fields |= build_segmentation_fields(labels, classes, provenance, is_assisted)
    with transaction.open(path, is_user_specified=is_user_specified) as file:
        encode_image(file, path, labels, fields, is_result=bool(provenance))


def stage_results(
    transaction: OutputTransaction, contents: Mapping[Path, bytes | Image], *, is_user_specified: bool = True
) -> None:
    """Add `contents` to `transaction`, writing them in parallel. Images are stamped as SpAEM's results."""
    staged_paths = set(transaction.paths)
    for path in contents:
        if path not in staged_paths:
            transaction.stage(path, is_user_specified=is_user_specified)

    def write(path: Path) -> None:
        content = contents[path]
        with transaction.open(path) as file:
            if isinstance(content, Image):
                encode_image(file, path, content, {}, is_result=True)
            else:
                file.write(content)

    parallel_map(write, contents)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's content, or "" if there is no file. Modification times are not reliable."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

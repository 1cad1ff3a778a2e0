"""The version that every output records, which identifies the exact code and weights that computed it.

A released package reports `VERSION`. Any other state of the package appends a fingerprint of its files, as in
"0.3.0+1a2b3c4d5e". Results of different code therefore never share a version, and a resumed batch recomputes them.
`python3 Testing/run.py release VERSION` rewrites the two constants below.
"""

import hashlib
from pathlib import Path

VERSION = "0.3.0"
RELEASE_FINGERPRINT = "0daae17f3d"

_PACKAGE_DIRECTORY = Path(__file__).parent
# An .npz file ends with its ZIP directory, which holds the CRC-32 of every array. Reading only that is faster.
_ZIP_DIRECTORY_MAX_BYTES = 2**17


def compute_fingerprint(package_directory: Path = _PACKAGE_DIRECTORY) -> str:
    """Return ten hexadecimal digits that depend on every source and model file of the package except this one."""
    digest = hashlib.sha256()
    for directory, subdirectories, file_names in package_directory.walk():
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__pycache__")))
        for name in sorted(file_names):
            is_version_module = name == "version.py" and directory == package_directory
            if name.startswith(".") or not name.endswith((".py", ".npz", ".json")) or is_version_module:
                continue
            with (directory / name).open("rb", buffering=0) as file:
                if name.endswith(".npz"):
                    file.seek(max(file.seek(0, 2) - _ZIP_DIRECTORY_MAX_BYTES, 0))
                digest.update(name.encode() + b"\0" + file.read())
    return digest.hexdigest()[:10]


def get_version() -> str:
    """Return `VERSION`, followed by "+" and the fingerprint unless the package is exactly as it was released."""
    fingerprint = compute_fingerprint()
    return VERSION if fingerprint == RELEASE_FINGERPRINT else f"{VERSION}+{fingerprint}"

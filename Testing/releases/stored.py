"""Files that release 0.2.0 wrote from phantoms. They stand for what users keep, so they are never regenerated.

That release still recorded its version as "0.1.0".

    prior.npz    a format 3 prior, learned from four sweeps with one class: 2, "Gland"
    scene.mrb    an edited and approved sweep, a pair of stills, an approved head, and a validated prior
    scene.json   the report of each result in that scene, by the name of its volume
    study.zip    scans/ and its batch outlines/, with one edited and one approved case; heads/ and its batch volumes/
"""

import json
import zipfile
from pathlib import Path

STORED_DIRECTORY = Path(__file__).with_name("0.2.0")
_ORIGINAL_STUDY_DIRECTORY = b"/tmp/spaem-study"


def extract_study(directory):
    """Extract study.zip into `directory`, which replaces the absolute path in the batches' records, and return it."""
    new_path = json.dumps(directory.as_posix())[1:-1].encode()
    with zipfile.ZipFile(STORED_DIRECTORY / "study.zip") as archive:
        archive.extractall(directory)
    for pattern in ("*/.spaem/*.json", "*/.spaem/worklist", "*/results.csv"):
        for path in directory.glob(pattern):
            path.write_bytes(path.read_bytes().replace(_ORIGINAL_STUDY_DIRECTORY, new_path))
    return directory

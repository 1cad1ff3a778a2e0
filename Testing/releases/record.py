"""`run.py release VERSION`: make the package as it stands that version, and record its reference outputs."""

import json
import re
import sys
import tempfile
from pathlib import Path

from releases.reference import REFERENCE_PATH, compute_outputs, parse_release, read_references
from spaem import version as version_module

CHANGELOG_PATH = Path(__file__).parents[2] / "CHANGELOG.md"


def record_release(version):
    references = read_references()
    latest_version = max(references, key=parse_release)
    if not re.fullmatch(r"\d+\.\d+\.\d+", version) or parse_release(version) <= parse_release(latest_version):
        sys.exit(f"VERSION must have the form 1.2.3 and be later than {latest_version}, not {version!r}.")
    with tempfile.TemporaryDirectory() as directory:
        references[version] = compute_outputs(Path(directory))
    module_path = Path(version_module.__file__)
    source = module_path.read_text("utf-8")
    for name, value in (("VERSION", version), ("RELEASE_FINGERPRINT", version_module.compute_fingerprint())):
        source = re.sub(f"(?m)^{name} = .*", f'{name} = "{value}"', source)
    changelog = CHANGELOG_PATH.read_text("utf-8").replace("\n## Unreleased\n", f"\n## {version}\n", 1)
    reference_text = json.dumps(references, indent=1) + "\n"
    for path, text in ((module_path, source), (CHANGELOG_PATH, changelog), (REFERENCE_PATH, reference_text)):
        path.write_text(text, "utf-8", newline="\n")
        print(f"Updated {path}")


if __name__ == "__main__":
    record_release(" ".join(sys.argv[1:]))

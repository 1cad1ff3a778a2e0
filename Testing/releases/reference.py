"""The reference outputs of each release: measurements of fixed inputs, computed through the command line."""

import contextlib
import io
import json
from pathlib import Path

from releases.stored import STORED_DIRECTORY, extract_study
from spaem.cli import main
from spaem.files import write_image
from spaem.phantoms.micro_ultrasound import create_micro_ultrasound_phantom
from spaem.phantoms.pelvis import create_pelvis_phantom

REFERENCE_PATH = Path(__file__).with_name("reference.json")
# The labels of a few boundary voxels depend on the CPU and on the BLAS build.
RELATIVE_TOLERANCE = 0.005
_COMMANDS = {
    "sweep": "segment scans/plain.nrrd",
    "sweep, paper preset": "segment scans/plain.nrrd --preset paper",
    "sweep, site prior": "segment scans/plain.nrrd --prior prior.npz",
    "still": "segment scans/pair_transverse.nrrd",
    "pair of stills": "segment scans/pair_transverse.nrrd --sagittal scans/pair_sagittal.nrrd",
    "MRI": "segment pelvis.nrrd",
    "micro-ultrasound": "segment frames.nrrd --angular-step 2 --probe-radius 10",
    "head": "tissue heads/head_t1.nii.gz",
    "head, paper preset": "tissue heads/head_t1.nii.gz --preset paper",
}


def read_references():
    """Return the recorded outputs by version."""
    return json.loads(REFERENCE_PATH.read_bytes())


def compute_outputs(directory):
    """Return a flat dictionary of measurements and flag codes. The inputs are extracted into `directory`."""
    extract_study(directory)
    (directory / "prior.npz").write_bytes((STORED_DIRECTORY / "prior.npz").read_bytes())
    write_image(directory / "pelvis.nrrd", create_pelvis_phantom(spacing=(3, 1, 1))[0])
    write_image(directory / "frames.nrrd", create_micro_ultrasound_phantom(pixel_mm=0.36)[0])
    outputs = {}
    for case, command in _COMMANDS.items():
        with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()) as printed:
            status = main([*command.split(), "-o", "result.nrrd", "--json", "--quiet"])
        assert status == 0, command
        report = json.loads(printed.getvalue())
        outputs[f"{case}: flags"] = " ".join(sorted(flag["code"] for flag in report["flags"]))
        for structure in report["structures"]:
            low, high = structure["volume_range_ml"] or (None, None)
            values = {key: structure[key] for key in ("voxels", "volume_ml", "fractional_ml")}
            for key, value in (values | {"volume_low_ml": low, "volume_high_ml": high}).items():
                if value is not None:
                    outputs[f"{case}: label {structure['value']} {key}"] = round(value, 3)
    return outputs


def parse_release(version):
    """Return the three numbers of a version such as "0.3.0" or "0.3.0.dev0"."""
    return tuple(int(number) for number in version.split(".")[:3])

"""Building and validating a prior from 24 sweeps. Accuracy is Dice."""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.timing import time_command, time_function
from spaem.files import find_cases, read_case, write_image
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.prior import Case, build_prior
from spaem.validation import ValidationSettings, validate


def time_training(name, cases, directory):
    for case in cases:
        for part in ("image", "labels"):
            (directory / part).mkdir(exist_ok=True)
            write_image(directory / part / f"{case.name}.nrrd", getattr(case, part))
    labels_only = [replace(case, image=None) for case in cases]
    command = ["prior", directory / "labels", "-o", directory / "prior.npz"]
    validation_timing = time_function(
        lambda: validate(cases, validation=ValidationSettings(folds=2)), repeats=1, memory=False
    )
    return [
        time_function(lambda: build_prior(labels_only)).to_row("Prior from labels", "Python", name),
        time_command(*command).to_row("Prior from labels", "command", name),
        time_function(lambda: build_prior(cases), repeats=1, memory=False).to_row("Prior with images", "Python", name),
        time_command(*command, "--images", directory / "image", repeats=1).to_row("Prior with images", "command", name),
        validation_timing.to_row(
            "Validation, two folds", "Python", name, accuracy=validation_timing.result.summary()["spaem"]["dice"]
        ),
    ]


def run(data):
    if data:
        cases = [read_case(files)[0] for files in find_cases(data / "trus/labels", data / "trus/images")]
    else:
        cases = [Case(f"case{seed}", *ultrasound_phantom(seed)[::-1]) for seed in range(24)]
    with tempfile.TemporaryDirectory() as directory:
        return time_training(f"{len(cases)} {'real cases' if data else 'phantoms'}", cases, Path(directory))

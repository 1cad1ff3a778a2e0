"""The built-in T2 MRI and micro-ultrasound models: accuracy on patients that they never saw, and the command's time."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import Timing, time_command
from spaem.files import read_image, write_image
from spaem.measure import compute_dice, measure
from spaem.outline import segment
from spaem.phantoms.micro_ultrasound import create_micro_ultrasound_phantom
from spaem.phantoms.pelvis import create_pelvis_phantom

# The MRI trainer holds out every fifth case of prostate-zones, and never reads prostate-mri.
HELD_OUT_STEPS = {"prostate-zones": 5, "prostate-mri": 1}


def score_case(image, truth):
    fit = segment(image)
    labels = fit.labels()
    total = measure(labels, fit.classes, fit.flags, axes=fit.axes, details=fit.details).total
    true_ml = np.count_nonzero(truth) * image.voxel_mm3 / 1000
    low_ml, high_ml = total.volume_range_ml or (np.nan, np.nan)
    scores = {
        "Gland Dice": compute_dice(labels.array > 0, truth > 0),
        "Gland Dice at α = 1": compute_dice(fit.labels(1).array > 0, truth > 0),
        "Absolute volume error": abs(np.count_nonzero(labels.array) / np.count_nonzero(truth) - 1),
        "Withheld": total.volume_ml is None,
        "Given ranges that hold the truth": np.nan if total.volume_ml is None else low_ml <= true_ml <= high_ml,
        "Half-width of the range": high_ml / (total.volume_ml or np.nan) - 1,
    }
    if truth.max() == 2:
        scores |= {
            f"{name} Dice": compute_dice(labels.array == value, truth == value) for value, name in fit.classes.items()
        }
    return scores


def run(data):
    for name, step in HELD_OUT_STEPS.items() if data else ():
        paths, start = sorted((data / name / "images").iterdir())[::step], time.perf_counter()
        scores = [score_case(read_image(path), read_image(data / name / "labels" / path.name).array) for path in paths]
        timing = Timing((time.perf_counter() - start) / len(paths), None, None)
        for key in scores[0]:
            values = np.array([score[key] for score in scores], float)
            summary = [float(function(values)) for function in (np.nanmean, np.nanmedian, np.nanmin, np.nanmax)]
            yield timing.to_row(f"{key}: mean / median / min / max", "Python", name, accuracy=summary)
    inputs = {
        "T2, 384 × 384 × 24": create_pelvis_phantom(spacing=(3, 0.5, 0.5), size_mm=(72, 192, 192))[0],
        "Micro-ultrasound, 686 × 476 × 45": create_micro_ultrasound_phantom(pixel_mm=46.08 / 686)[0],
    }
    with tempfile.TemporaryDirectory() as directory:
        for subject, image in inputs.items():
            write_image(path := Path(directory, "scan.nrrd"), image)
            yield time_command("segment", path, "-o", path.with_name("labels.nrrd")).to_row(
                "Segment", "command", subject
            )

"""Outlines beside SciPy with scikit-learn, on a frame, a usual sweep and one ten times larger. Accuracy is Dice."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage
from sklearn.mixture import GaussianMixture

from benchmarks.timing import add_growth_ratios, time_command, time_function, upsample_image
from spaem.files import read_image, write_image
from spaem.measure import compute_dice, measure
from spaem.outline import OutlineSettings, segment
from spaem.phantoms.ultrasound import CLINICAL_SPACING, ultrasound_phantom
from spaem.preprocessing.features import estimate_nakagami_shape
from spaem.prior import Box
from spaem.validation.simulation import find_worst_point

PAPER = OutlineSettings(preset="paper")
OUTPUTS = {"posterior": ".nrrd", "uncertainty": ".nrrd", "placed-prior": ".nrrd", "report": ".html"}
TENFOLD = (2.5, 2, 2)


def scipy_and_scikit_learn(image):
    """The seven features over 9×9 pixels, and a diagonal Gaussian mixture of two classes."""
    array, size = image.array.astype(np.float32), (1, 9, 9)
    squared = np.maximum(array, 1) ** 2
    mean, power, log_power = (ndimage.uniform_filter(item, size) for item in (array, squared, np.log(squared)))
    features = [
        array,
        mean,
        ndimage.median_filter(array, size),
        ndimage.maximum_filter(array, size) - ndimage.minimum_filter(array, size),
        np.sqrt(np.maximum(power - mean**2, 0)),
        np.sqrt(power / 2),
        estimate_nakagami_shape(np.log(power) - log_power),
    ]
    foreground, labels = array > 0, np.zeros(array.shape, np.uint8)
    data = np.stack([feature[foreground] for feature in features], axis=1)
    labels[foreground] = 1 + GaussianMixture(2, covariance_type="diag", random_state=0).fit_predict(data)
    return labels


def beside(name, function, truth):
    """A peer's part of a row, with the benefit of whichever of its two classes is more like the gland."""
    timing = time_function(function, repeats=1, memory=False)
    accuracy = truth and max(compute_dice(timing.result.reshape(truth.shape) == value, truth.array) for value in (1, 2))
    return {"peer": name, "peer_seconds": timing.seconds, "peer_accuracy": accuracy}


def time_scan(name, image, truth, directory, repeats, peers=True):
    def score(labels):
        return truth and compute_dice(labels.array, truth.array)

    peer = beside("SciPy + scikit-learn", lambda: scipy_and_scikit_learn(image), truth) if peers else {}
    rows, scan, result = [], directory / "scan.nrrd", directory / "result.nrrd"
    write_image(scan, image)
    for feature, settings in (("Outline, paper preset", PAPER), ("Outline", OutlineSettings())):
        timing = time_function(
            lambda case_settings=settings: ((fit := segment(image, settings=case_settings)), fit.labels()), repeats
        )
        fit, labels = timing.result
        rows.append(timing.to_row(feature, "Python", name, accuracy=score(labels), **peer))
        timing = time_command("segment", scan, "--preset", settings.preset, "-o", result, repeats=repeats)
        rows.append(timing.to_row(feature, "command", name, accuracy=truth and score(read_image(result)), **peer))
        rows.append(
            time_function(lambda fit=fit: fit.labels(0.6), 9).to_row(f"α preview, {settings.preset}", "Python", name)
        )
        if settings is PAPER:
            rows.append(
                time_function(lambda fit=fit: fit.labels(0), 1, False).to_row("First α = 0, paper", "Python", name)
            )
    point, box = find_worst_point(labels, (truth or fit.labels(1)).array), Box.around(labels)
    for feature, work in (
        ("Correction point", lambda: fit.with_points([point]).labels()),
        ("Outline in a box", lambda: segment(image, box=box).labels()),
        ("Measurement", lambda: measure(labels, fit.classes, fit.flags, axes=fit.axes, details=fit.details)),
        ("Probability maps", lambda: (fit.posterior(), fit.uncertainty(), fit.placed_prior())),
    ):
        rows.append(time_function(work, repeats).to_row(feature, "Python", name))
    options = [part for output, ending in OUTPUTS.items() for part in (f"--{output}", directory / f"{output}{ending}")]
    timing = time_command("segment", scan, *options, "-o", result, repeats=repeats)
    return [*rows, timing.to_row("Outline, every output", "command", name)]


def usual_sweep(data):
    """Its name, the sweep, and its true labels if they are known."""
    if data:
        return "stepper", read_image(data / "trus-clinical/stepper.nrrd"), None
    return "phantom", *ultrasound_phantom(1, spacing=CLINICAL_SPACING)


def describe_size(name, image):
    return f"{name}, {image.array.size / 1e6:.0f}M voxels"


def run(data):
    name, image, truth = usual_sweep(data)
    middle = int(np.nonzero(truth.array)[0].mean()) if truth else image.shape[0] // 2
    frame = [part and part.cropped(np.s_[middle : middle + 1, :, :]) for part in (image, truth)]
    large = [part and upsample_image(part, TENFOLD, nearest=part is truth) for part in (image, truth)]
    with tempfile.TemporaryDirectory() as directory:
        rows = time_scan("2D frame", *frame, Path(directory), 5)
        usual_rows = time_scan(describe_size(name, image), image, truth, Path(directory), 5)
        rows += usual_rows + add_growth_ratios(
            time_scan(describe_size(name, large[0]), *large, Path(directory), 1, peers=False), usual_rows
        )
    if data:
        # The phantom is the larger, and more of it lies outside the prior.
        large = upsample_image(usual_sweep(None)[1], TENFOLD)
        timing = time_function(lambda: segment(large, settings=PAPER).labels(), 1)
        rows.append(timing.to_row("Outline, paper preset", "Python", describe_size("phantom", large)))
    return rows

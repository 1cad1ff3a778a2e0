"""What each stage and option adds, in three folds. Accuracy is mean Dice / worst Dice / mean absolute volume error.

The folds are those of `spaem validate`, built once for all rows. Seconds are for one case.
"""

import time
from dataclasses import replace

import numpy as np

from spaem.core.resample import resample
from spaem.files import find_cases, read_boxes, read_case
from spaem.measure import compute_dice
from spaem.outline import OutlineSettings, segment
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.prior import Box, Case, build_prior, starter_prior
from spaem.validation.simulation import extend_sweep, simulate_corrections

FOLD_COUNT = 3


def create_variant(labels=lambda fit, _: fit.labels(), **settings):
    """Return a function from a case and a prior to labels."""
    return lambda case, prior: labels(segment(case.image, prior, OutlineSettings(**settings), case.box), case).array


VARIANTS = {
    "Atlas alone": create_variant(preset="paper", alpha=1),
    "As published": create_variant(preset="paper"),
    "As published, Rayleigh intensity": create_variant(preset="paper", likelihood="rayleigh"),
    "As published, Nakagami intensity": create_variant(preset="paper", likelihood="nakagami"),
    "As published, Markov weight 1": create_variant(preset="paper", markov=1),
    "Spatial prior alone (α = 1)": create_variant(alpha=1),
    "Default": create_variant(),
    "Default, α 0.4 at both ends": create_variant(alpha_apex=0.4, alpha_base=0.4),
    "Default, α 0.4 in mid-gland": create_variant(lambda fit, _: fit.labels(0.4, fit.alpha, fit.alpha)),
    "Default, six points": create_variant(lambda fit, case: simulate_corrections(fit, case.labels.array, 6).labels()),
}


def score_variant(feature, subject, method, cases, priors):
    start_time, scores, errors = time.perf_counter(), [], []
    for index, case in enumerate(cases):
        labels = method(case, priors[index % len(priors)])
        scores.append(compute_dice(labels, resample(case.labels, case.image, nearest=True)))
        errors.append(abs(np.count_nonzero(labels) / np.count_nonzero(case.labels.array) - 1))
    seconds, accuracy = (time.perf_counter() - start_time) / len(cases), [np.mean(scores), min(scores), np.mean(errors)]
    return {"feature": feature, "interface": "Python", "input": subject, "seconds": seconds, "accuracy": accuracy}


def trus_cases(data):
    """Return the real sweeps, or else phantoms, and a box for each."""
    if data:
        cases = [read_case(files)[0] for files in find_cases(data / "trus/labels", data / "trus/images")]
        corners = read_boxes(data / "trus/boxes.csv", [case.name for case in cases])
        boxes = {name: Box.from_corners(item[:3], item[3:]) for name, item in corners.items()}
    else:
        cases = [Case(f"case{seed}", *ultrasound_phantom(seed)[::-1]) for seed in range(24)]
        boxes = {case.name: Box.around(case.labels) for case in cases}
    return cases, boxes


def run(data):
    cases, boxes = trus_cases(data)
    training = [[case for index, case in enumerate(cases) if index % FOLD_COUNT != fold] for fold in range(FOLD_COUNT)]
    learned = [build_prior(fold_cases) for fold_cases in training]
    other_priors = {
        "Prior from labels alone": [build_prior([replace(case, image=None) for case in item]) for item in training],
        "Starter prior": [starter_prior()],
    }
    rows = []
    for subject, scored_cases in (
        ("no input", cases),
        ("box", [replace(case, box=boxes[case.name]) for case in cases]),
    ):
        rows += [score_variant(name, subject, method, scored_cases, learned) for name, method in VARIANTS.items()]
        rows += [
            score_variant(name, subject, create_variant(), scored_cases, priors)
            for name, priors in other_priors.items()
        ]
    for max_mm in (12, 20):
        random = np.random.default_rng(0)
        extended = [extend_sweep(case, max_mm, random) for case in cases]
        for name, priors in {"Default": learned, **other_priors}.items():
            rows.append(score_variant(name, f"extended by up to {max_mm} mm", create_variant(), extended, priors))
    return rows

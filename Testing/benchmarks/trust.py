"""The reliability of the volume: corrupted sweeps, wrong boxes, test objects and the range.

Accuracy is described in each row's feature. Seconds are for one case.
"""

import time

import numpy as np

from alterations import HARMFUL, HARMLESS
from benchmarks.stages import trus_cases
from spaem.measure import measure
from spaem.outline import segment
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.prior import Box


def segment_and_measure(image, box=None):
    """Return the outlined millilitres, and the report."""
    fit = segment(image, box=box)
    labels = fit.labels()
    report = measure(labels, fit.classes, fit.flags, axes=fit.axes, details=fit.details)
    return compute_volume_ml(labels), report


def compute_volume_ml(labels):
    return np.count_nonzero(labels.array) * labels.voxel_mm3 / 1000


def create_row(feature, subject, start_time, count, accuracy):
    seconds = (time.perf_counter() - start_time) / count
    return {"feature": feature, "interface": "Python", "input": subject, "seconds": seconds, "accuracy": accuracy}


def score_alterations(cases):
    clean = [segment_and_measure(case.image) for case in cases]
    for name, alter in (HARMLESS | HARMFUL).items():
        start_time, changes, safe = time.perf_counter(), [], []
        for seed, (case, (volume, report)) in enumerate(zip(cases, clean, strict=True)):
            after, altered = segment_and_measure(alter(case.image, case.labels, np.random.default_rng(seed)))
            supplied = altered.total.volume_ml is not None
            is_flagged = "contact" in name and any(flag.code == "truncated" for flag in altered.flags)
            changes += [abs(after / volume - 1)] * (supplied and report.total.volume_ml is not None)
            safe.append(not supplied or is_flagged or abs(after / volume - 1) < 0.15)
        if name in HARMLESS:
            yield create_row(
                "Change in a given volume: mean / most", name, start_time, len(cases), [np.mean(changes), max(changes)]
            )
        else:
            yield create_row("Share within 15%, withheld or truncated", name, start_time, len(cases), np.mean(safe))


def score_scaled_boxes(cases, boxes):
    baseline = np.array([segment_and_measure(case.image, boxes[case.name])[0] for case in cases])
    for factor in (0.8, 1.15):
        start_time, scaled = (
            time.perf_counter(),
            {name: Box(box.centre, factor * box.half_edges) for name, box in boxes.items()},
        )
        changes = np.abs([segment_and_measure(case.image, scaled[case.name])[0] for case in cases] / baseline - 1)
        yield create_row(
            "Change in volume: mean / most", f"box × {factor}", start_time, len(cases), [changes.mean(), changes.max()]
        )


def score_ranges(cases, boxes):
    for subject, supplied in (("no input", {}), ("box", boxes)):
        start_time = time.perf_counter()
        totals = [
            (segment_and_measure(case.image, supplied.get(case.name))[1].total, compute_volume_ml(case.labels))
            for case in cases
        ]
        totals = [(total, truth) for total, truth in totals if total.volume_ml]
        coverage = np.mean([total.volume_range_ml[0] <= truth <= total.volume_range_ml[1] for total, truth in totals])
        width = np.median([np.ptp(total.volume_range_ml) / 2 / total.volume_ml for total, _ in totals])
        accuracy = [len(totals) / len(cases), coverage, width]
        yield create_row(
            "Range: given / holds the truth / median half-width", subject, start_time, len(cases), accuracy
        )


def score_test_objects():
    for contrast in (25, 12, 6, -6, -10):
        pairs = [ultrasound_phantom(seed, contrast=contrast) for seed in range(6)]
        start_time = time.perf_counter()
        errors = [abs(segment_and_measure(image)[0] / compute_volume_ml(truth) - 1) for image, truth in pairs]
        subject = f"test object, {contrast:+d} dB"
        yield create_row("Volume error: mean / most", subject, start_time, len(pairs), [np.mean(errors), max(errors)])


def run(data):
    cases, boxes = trus_cases(data)
    return [
        *score_alterations(cases),
        *score_scaled_boxes(cases, boxes),
        *score_ranges(cases, boxes),
        *score_test_objects(),
    ]

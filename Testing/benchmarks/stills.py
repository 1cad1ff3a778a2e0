"""The volume from two stills, cut from sweeps that have been extended so that no edge gives away the length.

Accuracy is described in each row's feature. Seconds are for one pair.
"""

import itertools
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.outline import scipy_and_scikit_learn
from benchmarks.stages import trus_cases
from benchmarks.timing import time_command, time_function
from overlays import OVERLAYS, add_overlays, render_on_screen
from spaem.core.resample import resample
from spaem.files import write_image
from spaem.measure import Still, compute_dice, measure_pair
from spaem.measure import pair as measuring
from spaem.measure.pair import VIEWS
from spaem.outline import OutlineSettings, segment_pair
from spaem.outline.pair import PAIR_PRIOR_LOG_ODDS
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.prior import starter_prior
from spaem.validation.simulation import extend_sweep
from stills import extract_still, make_known_still

EXTENSION, OFF_CENTRE = 20.0, 3.0  # Millimetres.
GLAND = {1: "Prostate"}
STATED = OutlineSettings(view="transverse")


@dataclass(frozen=True)
class Pair:
    images: tuple
    truths: tuple
    volume: float


def extract_pairs(cases, offset):
    """Each plane lies `offset` to a random side of the centroid, and each picture is shown a random way round."""
    random = np.random.default_rng(0)
    for case in cases:
        image = extend_sweep(case, EXTENSION, random).image
        labels = image.with_array(resample(case.labels, image, nearest=True))
        stills = [
            extract_still(image, labels, view, offset * random.choice([-1, 1]), random.random() < 0.5) for view in VIEWS
        ]
        yield Pair(*zip(*stills, strict=True), np.count_nonzero(labels.array) * labels.voxel_mm3 / 1000)


def measure_images(images, settings=OutlineSettings()):  # noqa: B008
    fits = segment_pair(images, settings=settings)
    stills = [Still(fit.labels(), fit.axes, fit.flags, fit.details) for fit in fits]
    return stills, measure_pair(stills, GLAND)


def make_row(feature, subject, scores, seconds=None):
    return {"feature": feature, "interface": "Python", "input": subject, "seconds": seconds, "accuracy": scores}


def summarise_errors(volumes, pairs):
    relative_errors = np.array(volumes, float) / [pair.volume for pair in pairs] - 1
    return [np.nanmean(np.abs(relative_errors)), np.nanmean(relative_errors), np.nanmax(np.abs(relative_errors))]


def compute_flag_rate(reports, code):
    return np.mean([any(flag.code == code for flag in report.flags) for report in reports])


def score_true_outlines(pairs, subject):
    shape = starter_prior().shape
    stills = [[make_known_still(*both, shape) for both in zip(pair.truths, VIEWS, strict=True)] for pair in pairs]
    totals = [measure_pair(pair_stills, GLAND).total for pair_stills in stills]
    for name, key in (("shape model", "volume_ml"), ("ellipsoid formula", "ellipsoid_ml")):
        volumes = [getattr(total, key) for total in totals]
        yield make_row(f"True outlines, {name}: mean error / bias / worst", subject, summarise_errors(volumes, pairs))
    boxes = [np.pi / 6 * first.section.breadth_mm * np.prod(second.section[:2]) / 1000 for first, second in stills]
    yield make_row("True outlines, ellipsoid from their extents: the same", subject, summarise_errors(boxes, pairs))


def score_fits(pairs, subject):
    start_time = time.perf_counter()
    stills, reports = zip(*(measure_images(pair.images) for pair in pairs), strict=True)
    seconds = (time.perf_counter() - start_time) / len(pairs)
    # So that no pair escapes the scores, one that was misread or withheld is measured as it would be once overruled.
    forced_stills = [
        pair_stills
        if report.views == VIEWS and not compute_flag_rate([report], "same-view")
        else measure_images(pair.images, STATED)[0]
        for pair_stills, report, pair in zip(stills, reports, pairs, strict=True)
    ]
    for number, view in enumerate(VIEWS):
        scores = [
            compute_dice(pair_stills[number].labels.array, pair.truths[number].array)
            for pair_stills, pair in zip(forced_stills, pairs, strict=True)
        ]
        right = np.mean([(pair_stills[number].details["sagittal_odds"] > 0) == number for pair_stills in stills])
        yield make_row(
            f"{view.capitalize()}: mean Dice / worst / recognised", subject, [np.mean(scores), min(scores), right]
        )
    totals = [report.total for report in reports]
    overruled = [measure_pair(pair_stills, GLAND, approved=True) for pair_stills in forced_stills]
    all_totals = [report.total for report in overruled]
    yield make_row(
        "Every pair: mean error / bias / worst",
        subject,
        summarise_errors([item.volume_ml for item in all_totals], pairs),
        seconds,
    )
    yield make_row(
        "Every pair, ellipsoid formula: the same",
        subject,
        summarise_errors([item.ellipsoid_ml for item in all_totals], pairs),
    )
    given = [(total, pair) for total, pair in zip(totals, pairs, strict=True) if total.volume_ml]
    if given:
        yield make_row(
            "Given volumes: mean error / bias / worst",
            subject,
            summarise_errors([item.volume_ml for item in totals], pairs),
        )
        coverage = np.mean(
            [total.volume_range_ml[0] <= pair.volume <= total.volume_range_ml[1] for total, pair in given]
        )
        width = np.median([np.ptp(total.volume_range_ml) / 2 / total.volume_ml for total, _ in given])
        yield make_row(
            "Range: given / holds the truth / median half-width", subject, [len(given) / len(pairs), coverage, width]
        )
        scales = [
            np.sqrt(max(np.log(report.total.volume_ml / pair.volume) ** 2 - measuring.SHAPE_HALF_WIDTH**2, 0))
            / report.details["volume_deviation"]
            for report, pair in zip(reports, pairs, strict=True)
            if report.total.volume_ml
        ]
        yield make_row(
            "RANGE_SCALE: as set / that holds 90%", subject, [measuring.RANGE_SCALE, np.quantile(scales, 0.9)]
        )
    misread = [compute_flag_rate(reports, "same-view"), np.mean([report.details["swapped"] for report in reports])]
    yield make_row(
        "Good pairs: taken for one view / swapped / heights flagged",
        subject,
        [*misread, compute_flag_rate(overruled, "heights")],
    )
    odds = np.array([[still.details["sagittal_odds"] for still in pair_stills] for pair_stills in stills])
    needed = np.max([odds[:, 0], -odds[:, 1], 2 * (odds[:, 0] - odds[:, 1])], axis=0)
    yield make_row(
        "PAIR_ODDS: as set / that passes 95% / all", subject, [PAIR_PRIOR_LOG_ODDS, *np.quantile(needed, [0.95, 1])]
    )
    heights = np.array(
        [[still.report.diameters["height"].length_mm for still in pair_stills] for pair_stills in forced_stills]
    )
    ratios = np.exp(np.abs(np.diff(np.log(heights))))
    yield make_row("Ratio of the heights: median / 95% / most", subject, list(np.quantile(ratios, [0.5, 0.95, 1])))


def score_invalid_pairs(pairs, others):
    """`others` are cut from the same sweeps, in other planes."""
    for number, view in enumerate(VIEWS):
        reports = [
            measure_images([item.images[number], pair_stills.images[number]])[1]
            for item, pair_stills in zip(pairs, others, strict=True)
        ]
        named = np.mean(
            [
                compute_flag_rate([report], "same-view") or compute_flag_rate([report], "same-picture")
                for report in reports
            ]
        )
        withheld = np.mean([report.total.volume_ml is None for report in reports])
        yield make_row("Refused by that name / withheld", f"two {view} pictures", [named, withheld])
    reports = [measure_images(pair.images[::-1])[1] for pair in pairs]
    yield make_row("Recognised", "the wrong way round", np.mean([report.details["swapped"] for report in reports]))
    larger = [replace(pair.images[1], affine=pair.images[1].affine * [1, 1.5, 1.5, 1]) for pair in pairs]
    stills = [measure_images([pair.images[0], image], STATED)[0] for pair, image in zip(pairs, larger, strict=True)]
    flagged = compute_flag_rate([measure_pair(pair_stills, GLAND, approved=True) for pair_stills in stills], "heights")
    withheld = np.mean([measure_pair(pair_stills, GLAND).total.volume_ml is None for pair_stills in stills])
    yield make_row("Heights flagged / withheld for any cause", "the sagittal scale × 1.5", [flagged, withheld])


def score_overlays(pairs, subject, names_per_pair=4):
    """Each pair that has a volume at a scanner's resolution gets the next few overlays, one at a time."""
    random, names, changes = np.random.default_rng(1), itertools.cycle(OVERLAYS), {name: [] for name in OVERLAYS}
    for pair in pairs:
        stills = [render_on_screen(*still, pixel_mm=0.25) for still in zip(pair.images, pair.truths, strict=True)]
        clean_ml = measure_images([image for image, _ in stills])[1].total.volume_ml
        for name in itertools.islice(names, names_per_pair if clean_ml else 0):
            report = measure_images([add_overlays(*still, [name], random) for still in stills])[1]
            changes[name].append(abs((report.total.volume_ml or np.inf) / clean_ml - 1))
    for name, values in changes.items():
        counts = [len(values), int(np.less(values, 0.07).sum()), int(np.isinf(values).sum())]
        yield make_row(f"With {name}: pairs / within 7% of the clean pair / withheld", subject, counts)


def time_pair(images, subject):
    """The peer only outlines the two pictures: it gives no volume, so this is not like with like."""
    timing = time_function(lambda: measure_images(images), 9)
    seconds = time_function(lambda: list(map(scipy_and_scikit_learn, images)), memory=False).seconds
    yield timing.to_row("A pair", "Python", subject, peer="SciPy + scikit-learn, outlines only", peer_seconds=seconds)
    stills, dragged = timing.result[0], {"width": [[0, 0, 0], [50, 0, 0]]}
    yield time_function(lambda: measure_pair(stills, GLAND, dragged=dragged), 9).to_row(
        "A dragged line", "Python", subject
    )
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.nrrd") for name in (*VIEWS, "out")]
        for path, image in zip(paths, images, strict=False):
            write_image(path, image)
        yield time_command("segment", paths[0], "--sagittal", paths[1], "-o", paths[2]).to_row(
            "A pair", "command", subject
        )


def score_accuracy(cases):
    central, off_centre = (list(extract_pairs(cases, offset)) for offset in (0, OFF_CENTRE))
    for pairs, subject in ((central, "through the middle"), (off_centre, f"{OFF_CENTRE:g} mm off it")):
        yield from score_true_outlines(pairs, subject)
        yield from score_fits(pairs, subject)
    yield from score_overlays(central, "through the middle")
    yield from score_invalid_pairs(central, off_centre)


def run(data):
    cases = trus_cases(data)[0]
    fine = [
        ultrasound_phantom(3, spacing=steps, typical=True, end_fire=True) for steps in ((0.2, 0.2, 2), (2, 0.2, 0.2))
    ]
    clinical = [extract_still(*phantom, view)[0] for phantom, view in zip(fine, VIEWS, strict=True)]
    return [
        *score_accuracy(cases),
        *time_pair(next(extract_pairs(cases, 0)).images, cases[0].name),
        *time_pair(clinical, "0.2 mm pixels"),
    ]

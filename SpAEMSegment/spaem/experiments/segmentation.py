"""Figures 2 and 4: Dice in the apex, mid-gland and base of cases that are held out of the prior."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress, parallel_map, scale_progress
from spaem.experiments.results import (
    ALPHAS,
    MethodComparison,
)
from spaem.measure import compute_dice_by_third
from spaem.outline import OutlineSettings, segment
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.prior import Case, PriorSettings, build_prior
from spaem.validation import ValidationSettings, validate

_METHODS = ("paper", "em", "atlas")


def generate_phantom_cases(count: int) -> list[Case]:
    """Return `count` side-fire sweeps, which is the probe type of the paper's scans."""
    phantoms = parallel_map(lambda seed: ultrasound_phantom(seed, end_fire=False), range(count))
    return [Case(image.name, labels, image) for image, labels in phantoms]


def compare_methods(
    cases: Sequence[Case], folds: int, progress: ProgressCallback = ignore_progress
) -> MethodComparison:
    """Figure 2: cross-validate the published method, plain EM and the atlas alone in `folds` folds."""
    for case in cases:
        if case.image is None or case.image.is_2d:
            raise InputError(f"{case.name}: the experiments need a 3D scan with each labelmap")
    result = validate(
        cases, PriorSettings(), OutlineSettings(preset="paper"), ValidationSettings(folds=folds), progress
    )
    means = result.summary()
    paper_dice, plain_em_dice = (
        np.array([case.dice_by_third for case in result.scores[name]], float) for name in ("paper", "em")
    )
    return MethodComparison(
        len(cases),
        {method: means[method]["dice"] for method in _METHODS},
        {method: means[method]["dice_by_third"] for method in _METHODS},
        (paper_dice > plain_em_dice).sum(axis=0).tolist(),
    )


def sweep_alpha(cases: Sequence[Case], folds: int, progress: ProgressCallback = ignore_progress) -> np.ndarray:
    """Figure 4: return the (thirds, ALPHAS) mean Dice of the published method on intensity alone."""
    settings = OutlineSettings(preset="paper", features=("intensity",))
    scores: list[list[np.ndarray]] = []
    for fold in range(min(folds, len(cases))):
        prior = build_prior([replace(case, image=None) for index, case in enumerate(cases) if index % folds != fold])
        for case in cases[fold::folds]:
            assert case.image is not None
            case_progress = scale_progress(progress, len(scores) / len(cases), (len(scores) + 1) / len(cases))
            fit = segment(case.image, prior, settings, case.box, case_progress)
            scores.append([compute_dice_by_third(fit.labels(alpha), case.labels, fit.axes) for alpha in ALPHAS])
    return np.nanmean(scores, axis=0).T

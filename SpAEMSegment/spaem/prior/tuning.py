"""What a prior's own cross-validation selects: α, the scale of the range, and whether the shape model helps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit

from spaem.core.bounding_box import BoundingBox
from spaem.core.errors import FlagCode
from spaem.core.execution import ProgressCallback, parallel_map
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.model import Box, Prior
from spaem.model.settings import DEFAULT_ALPHA
from spaem.outline.calibration import RANGE_COVERAGE, UNCALIBRATED_RANGE_SCALE
from spaem.outline.fit import OutlineFit, segment
from spaem.outline.scoring import ALPHAS, compute_label_dice
from spaem.outline.settings import OutlineSettings
from spaem.preprocessing.orientation import compute_mask_bounding_box
from spaem.preprocessing.scan import Scan
from spaem.prior.atlas import build_image_atlas, build_organ_atlas
from spaem.shape.masks import fit_shape_model

FOLD_COUNT = 3
_MAX_SCORED_CASES = 60
_SURFACE_ALPHAS = (0.4, 0.6, DEFAULT_ALPHA, 1.0)  # Under a fitted surface, Dice varies slowly with α.
_BOX_FACE_STD = 0.06  # In half-widths: the error of the boxes that simulate a user's.
_PSEUDO_CASE_COUNT = 3  # The weight of the uncalibrated range, so that a few accurate cases cannot make it narrow.
_OUTLIER_FACTOR = 3  # Errors are capped at this many medians, which is two standard deviations of a Gaussian.
_FAILURE_DICE = 0.5  # A lower Dice is a failed search, which the confidence model has to catch, not the range.
_SETTINGS = OutlineSettings(probe="posterior")  # A held-out scan is already oriented, and has no header.


@dataclass(frozen=True, eq=False)
class HeldOutCase:
    """A scan without its source image, its class indices in local coordinates, and the fold that omits it."""

    scan: Scan
    class_indices: Image
    fold: int


@dataclass(frozen=True, eq=False)
class _CaseScore:
    """(alphas,) Dice, and the log volume's error divided by the fit's own estimate of it: NaN if it is unsupported."""

    dice: np.ndarray
    errors: np.ndarray

    @classmethod
    def from_fit(cls, fit: OutlineFit, truth: np.ndarray, alphas: Sequence[float]) -> Self:
        labels = (fit.labels(alpha).array for alpha in alphas)
        dice, counts = np.transpose([(compute_label_dice(x, truth, fit.classes), np.count_nonzero(x)) for x in labels])
        errors = np.log(np.maximum(counts, 1) / max(np.count_nonzero(truth), 1)) / fit.assessment.volume_log_std
        is_unsupported = any(flag.code == FlagCode.UNSUPPORTED for flag in fit.flags)
        return cls(dice, errors * (np.nan if is_unsupported else 1))


@dataclass(frozen=True, eq=False)
class _Selection:
    """The `alpha` and `range_scale` selected for one variant of the prior, and each case's (cases,) `dice` there."""

    alpha: float
    range_scale: float
    dice: np.ndarray

    @classmethod
    def from_scores(cls, scores: Sequence[_CaseScore], alphas: Sequence[float], preferred_alpha: float) -> Self:
        """Select the α nearest to `preferred_alpha` among those that score as well as the best."""
        all_dice = np.array([score.dice for score in scores])
        index = min(
            np.flatnonzero(_find_near_best(all_dice)).tolist(), key=lambda index: abs(alphas[index] - preferred_alpha)
        )
        dice, errors = all_dice[:, index], np.array([score.errors[index] for score in scores])
        is_valid = (dice > min(_FAILURE_DICE, 0.8 * np.median(dice))) & np.isfinite(errors)
        return cls(float(alphas[index]), estimate_range_scale(errors[is_valid]), dice)


def tune_prior(
    prior: Prior, cases: Sequence[HeldOutCase], progress: ProgressCallback, ensemble_error: float = 1
) -> Prior:
    """Return the prior with the settings that score best on held-out cases, and with its shape only if that helps.

    `ensemble_error` is the whole detector's error relative to that of the single member that scores a held-out case.
    """
    fold_priors = [_omit_fold(prior, cases, fold) for fold in range(min(FOLD_COUNT, len(cases)))]
    cases = cases[:_MAX_SCORED_CASES]
    # In ultrasound a voxel decision is never an option if there is a shape model.
    variants = [False] if not prior.shape else [True] if prior.settings.modality == "ultrasound" else [True, False]

    def select(uses_shape: bool, has_box: bool) -> _Selection:
        alphas = _SURFACE_ALPHAS if uses_shape else tuple(ALPHAS)
        completed = 2 * variants.index(uses_shape) + has_box

        def score_case(index: int) -> _CaseScore:
            progress((completed + index / len(cases)) / (2 * len(variants)), "Choosing α")
            case = cases[index]
            fold_prior = fold_priors[case.fold] if uses_shape else replace(fold_priors[case.fold], shape=None)
            fit = segment(case.scan, fold_prior, _SETTINGS, _simulate_box(case, index) if has_box else None)
            return _CaseScore.from_fit(fit, resample(case.class_indices, case.scan.coarse, nearest=True), alphas)

        scores = parallel_map(score_case, range(len(cases)))
        return _Selection.from_scores(scores, alphas, DEFAULT_ALPHA if uses_shape else 1)

    selections = [(select(uses_shape, False), select(uses_shape, True)) for uses_shape in variants]
    best = int(_find_near_best(np.transpose([(free.dice + boxed.dice) / 2 for free, boxed in selections])).argmax())
    (free, boxed), factor = selections[best], ensemble_error if variants[best] else 1
    tuning = replace(
        prior.tuning,
        alpha=free.alpha,
        alpha_boxed=boxed.alpha,
        range_scale=round(free.range_scale * factor, 3),
        range_scale_boxed=round(min(free.range_scale, boxed.range_scale) * factor, 3),
    )
    return replace(prior, shape=prior.shape if variants[best] else None, tuning=tuning)


def estimate_range_scale(errors: np.ndarray) -> float:
    """Return the half-width of Student's prediction interval, about zero, for the next of these standardised errors.

    Their standard deviation is estimated from the mean absolute error, with outliers capped.
    """
    count, level = len(errors) + _PSEUDO_CASE_COUNT, (1 + RANGE_COVERAGE) / 2
    magnitudes = np.minimum(np.abs(errors), _OUTLIER_FACTOR * np.median(np.abs(errors))) if len(errors) else errors
    default_std = UNCALIBRATED_RANGE_SCALE / stdtrit(np.inf, level)
    std = (np.sqrt(np.pi / 2) * magnitudes.sum() + _PSEUDO_CASE_COUNT * default_std) / count
    return round(float(stdtrit(count, level) * std), 3)


def _simulate_box(case: HeldOutCase, seed: int) -> Box:
    """Return the organ's bounding box with a random error at each face. A held-out scan's RAS is its local frame."""
    faces = np.random.default_rng(seed).normal([[-1], [1]], _BOX_FACE_STD, (2, 3))
    return Box.from_corners(*compute_mask_bounding_box(case.class_indices).to_millimetres(faces))


def _find_near_best(scores: np.ndarray) -> np.ndarray:
    """Given (cases, options) scores, return which options fall short of the best by at most one standard error."""
    shortfall = scores[:, [scores.mean(axis=0).argmax()]] - scores
    return shortfall.mean(axis=0) <= shortfall.std(axis=0, ddof=1) / np.sqrt(len(scores)) + 1e-9


def _omit_fold(prior: Prior, cases: Sequence[HeldOutCase], fold: int) -> Prior:
    """Return the prior as it would be without the cases of `fold`."""
    labelmaps = [case.class_indices for case in cases if case.fold != fold]
    boxes = BoundingBox.stack(map(compute_mask_bounding_box, labelmaps))
    class_count, smoothing, shape = len(prior.classes), prior.settings.smoothing, prior.shape
    if shape and shape.detector:
        shape = replace(fit_shape_model(labelmaps, boxes) or shape, detector=shape.detector.select_member(fold))
    return replace(
        prior,
        classes=dict.fromkeys(range(1, class_count + 1), ""),
        settings=replace(prior.settings, align="centre"),
        image_atlas=build_image_atlas(labelmaps, class_count, smoothing),
        organ_atlas=build_organ_atlas(labelmaps, boxes, class_count, smoothing),
        oriented=True,
        shape=shape,
    )

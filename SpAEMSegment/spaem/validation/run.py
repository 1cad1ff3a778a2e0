"""Cross-validation: building priors without some cases, and scoring them on those."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress, scale_progress
from spaem.core.image import Image, get_label_values
from spaem.core.resample import resample
from spaem.core.worker import get_worker_count, map_in_workers
from spaem.measure.agreement import compute_dice_by_third, compute_mean_class_dice
from spaem.outline import OutlineFit, OutlineSettings, segment
from spaem.outline.scoring import ALPHAS, compute_dice_by_alpha
from spaem.preprocessing.orientation import compute_orientation
from spaem.preprocessing.scan import Scan
from spaem.prior import Case, Prior, PriorSettings, build_prior, starter_prior
from spaem.prior.cases import collect_class_values, reject_duplicates, to_class_indices
from spaem.validation.results import CaseScore, Validation
from spaem.validation.settings import ValidationSettings
from spaem.validation.simulation import extend_sweep, simulate_corrections

_BUILD_TIME_FRACTION = {True: 0.95, False: 0.1}
"""The fraction of the time that building the priors takes, by whether they learn from images."""


def validate(
    cases: Sequence[Case],
    prior_settings: PriorSettings = PriorSettings(),  # noqa: B008
    settings: OutlineSettings = OutlineSettings(),  # noqa: B008
    validation: ValidationSettings = ValidationSettings(),  # noqa: B008
    progress: ProgressCallback = ignore_progress,
    baselines: bool = True,
    on_fit: Callable[[Case, OutlineFit], None] | None = None,
) -> Validation:
    """Score each case with a prior that was built without it, using the case's box if it has one.

    The result has SpAEM under `settings`, the atlas alone and, with `baselines`, the published method and plain EM.
    Without images it has only the atlas. `on_fit` is called with each case and SpAEM's held-out fit of it.
    """
    values = collect_class_values(cases)
    if len(cases) < 2 and not validation.starter:
        raise InputError("Validation needs at least two cases")
    imageless = [case.name for case in cases if case.image is None]
    if imageless and (len(imageless) < len(cases) or validation.starter):
        raise InputError(f"{imageless[0]}: has no image to be scored on")
    if not validation.starter:
        reject_duplicates(cases)
    values = [1] if validation.starter else values
    cases = [replace(case, labels=to_class_indices(case.labels, values)) for case in cases]
    random = np.random.default_rng(0)
    scored_cases = [extend_sweep(case, validation.extend, random) for case in cases] if validation.extend else cases
    folds = 1 if validation.starter else min(validation.folds or len(cases), len(cases))
    uses_images = not (imageless or validation.starter or validation.labels_only or settings.preset != "default")
    prior_settings = replace(prior_settings, modality=prior_settings.modality or settings.modality)
    scores: list[dict[str, CaseScore]] = [{} for _ in cases]
    training = [
        replace(case, image=replace(case.image, source=None) if uses_images and case.image else None) for case in cases
    ]
    training = [replace(case, labels=replace(case.labels, source=None)) for case in training]
    build_arguments = [
        ([case for n, case in enumerate(training) if n % folds != fold], prior_settings, None) for fold in range(folds)
    ]
    build_fraction, built_fraction, scored_count = _BUILD_TIME_FRACTION[uses_images], 0.0, 0

    def report(fraction: float, step: str) -> None:
        nonlocal built_fraction
        built_fraction = max(built_fraction, fraction)
        progress(build_fraction * built_fraction + (1 - build_fraction) * scored_count / len(cases), step)

    with closing(_build_priors(build_arguments, validation.starter, uses_images, report)) as priors:
        for fold, prior in enumerate(priors):
            for index in range(fold, len(cases), folds):
                case = scored_cases[index]
                scoring_progress = _create_scoring_progress(report, (fold + 1) / folds, case.name)
                scores[index] = score_case(
                    case, prior, settings, validation.points, scoring_progress, baselines, on_fit
                )
                scored_count += 1
    by_method = {method: [case[method] for case in scores] for method in scores[0]}
    return Validation(by_method, tuple(ALPHAS.tolist()), 0 if validation.starter else folds, settings, validation)


def _build_priors(
    build_arguments: list[tuple[list[Case], PriorSettings, None]],
    starter: bool,
    uses_images: bool,
    progress: ProgressCallback,
) -> Generator[Prior, None, None]:
    """Yield each fold's prior. Training runs mostly in Python, so it uses processes rather than threads."""
    if starter:
        yield starter_prior()
    elif uses_images and get_worker_count() > 1:
        yield from map_in_workers(build_prior, build_arguments, progress)
    else:
        for fold, (cases, settings, names) in enumerate(build_arguments):
            yield build_prior(
                cases,
                settings,
                names,
                scale_progress(progress, fold / len(build_arguments), (fold + 1) / len(build_arguments)),
            )


def _create_scoring_progress(progress: ProgressCallback, fraction: float, name: str) -> ProgressCallback:
    return lambda *_: progress(fraction, f"Scoring {name}")


def score_case(
    case: Case,
    prior: Prior,
    settings: OutlineSettings,
    points: int = 0,
    progress: ProgressCallback = ignore_progress,
    baselines: bool = True,
    on_fit: Callable[[Case, OutlineFit], None] | None = None,
) -> dict[str, CaseScore]:
    """Return each method's score on a case whose label values are the prior's."""
    image = case.image or case.labels
    truth = image.with_array(resample(case.labels, image, nearest=True))
    values = get_label_values(case.labels).tolist()
    true_volume = np.count_nonzero(case.labels.array) * case.labels.voxel_mm3

    def score_labels(labels: Image, axes: np.ndarray, fit: OutlineFit | None = None) -> CaseScore:
        error = np.count_nonzero(labels.array) * labels.voxel_mm3 / true_volume - 1
        thirds = tuple(
            None if np.isnan(third) else float(third) for third in compute_dice_by_third(labels, truth, axes)
        )
        curve = tuple(compute_dice_by_alpha(fit, truth.array)) if fit else ()
        flags = tuple(flag.code for flag in fit.flags) if fit else ()
        factors = fit.assessment.range_factors if fit else None
        dice = compute_mean_class_dice(labels.array, truth.array, values)
        return CaseScore(case.name, dice, float(error), thirds, curve, flags, factors)

    orientation = (
        Scan.from_image(image, True, settings.probe).orientation if prior.oriented else compute_orientation(image)
    )
    probabilities = prior.register_atlas(
        orientation, case.box.to_local_box(orientation) if case.box else None
    ).resample_to(orientation.image_to_local(image))
    atlas = image.with_array(np.array([0, *prior.classes])[probabilities.argmax(axis=0)])
    if case.image is None:
        return {"atlas": score_labels(atlas, orientation.axes)}

    fit = simulate_corrections(segment(image, prior, settings, case.box, progress), truth.array, points)
    scores = {"spaem": score_labels(fit.labels(), fit.axes, fit), "atlas": score_labels(atlas, fit.axes)}
    if on_fit:
        on_fit(case, fit)
    if not baselines:
        return scores
    published = replace(
        settings, preset="paper", alpha=None, alpha_apex=None, alpha_base=None, markov=0, likelihood="gaussian"
    )
    paper = segment(image, prior, published, case.box, progress)
    scores["paper"] = score_labels(paper.labels(), fit.axes, paper)
    plain = segment(image, prior, replace(published, preset="em"), case.box, progress)
    scores["em"] = score_labels(_match_classes(plain, truth.array), fit.axes)
    return scores


def _match_classes(fit: OutlineFit, truth: np.ndarray) -> Image:
    """Return plain EM's labels under the best matching of its classes, which are unordered, to the true ones."""
    from scipy.optimize import linear_sum_assignment

    labels, values = fit.labels(), np.array([0, *fit.classes])
    inside = fit.get_fan_mask().array
    masks = [(labels.array == value) & inside for value in values]
    overlaps = [
        [compute_mean_class_dice(mask, truth == value, [True]) * bool(value) for value in values] for mask in masks
    ]
    assignment = values[linear_sum_assignment(overlaps, maximize=True)[1]]
    return labels.with_array(assignment[np.searchsorted(values, labels.array)] * inside)

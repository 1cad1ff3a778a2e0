"""A site prior for T2 MRI or micro-ultrasound: the built-in model, adjusted to how the site's readers draw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.execution import ProgressCallback, scale_progress
from spaem.core.image import Image
from spaem.core.modality import Modality
from spaem.core.resample import resample
from spaem.measure.agreement import compute_dice
from spaem.model.prior import Prior
from spaem.model.settings import PriorSettings, Tuning
from spaem.outline.fit import OutlineFit, segment
from spaem.outline.modality import get_modality, preprocess_for_prior
from spaem.outline.mri_source import ZONE_CLASSES
from spaem.outline.settings import OutlineSettings
from spaem.preprocessing.orientation import compute_orientation
from spaem.preprocessing.scan import Scan
from spaem.prior.cases import Case
from spaem.prior.label_prior import build_label_prior
from spaem.prior.tuning import estimate_range_scale

_MAX_CLASS_COUNTS = {Modality.MRI: 2, Modality.MICRO_ULTRASOUND: 1}
_MAX_SCORED_CASES = 30
_MIN_GLAND_DICE, _MIN_ZONE_DICE = 0.7, 0.5  # Medians. Below them, the site's labels are of other structures.
_MIN_GAIN_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class _Score:
    """How one fit compares with the site's labels. `radius_error_mm` is that of a sphere or disc of equal size."""

    dice: float
    zone_dice: tuple[float, float]
    """The mean Dice of two zones with the label values in the built-in order, and swapped."""
    radius_error_mm: float
    standardized_error: float

    @classmethod
    def from_fit(cls, fit: OutlineFit, labels: Image, values: Sequence[int]) -> Self:
        result = fit.labels()
        truth = resample(labels, result, nearest=True)
        counts = np.maximum([np.count_nonzero(array) for array in (result.array, truth)], 1)
        sizes = counts * fit.spatial_prior.scan.orientation.grid.spacing[int(result.is_2d) :].prod()
        radii = np.sqrt(sizes / np.pi) if result.is_2d else np.cbrt(sizes * 0.75 / np.pi)
        direct, swapped = (
            float(np.mean([compute_dice(result.array == zone, truth == value) for zone, value in enumerate(order, 1)]))
            for order in (values, values[::-1])
        )
        error = np.log(counts[0] / counts[1]) / fit.assessment.volume_log_std
        return cls(compute_dice(result.array > 0, truth > 0), (direct, swapped), radii[0] - radii[1], error)


def adapt_built_in_model(
    cases: Sequence[Case],
    values: Sequence[int],
    settings: PriorSettings,
    names: Mapping[int, str] | None,
    progress: ProgressCallback,
) -> Prior | None:
    """Return the prior, or None if the cases do not show the gland or its zones in one of the two modalities.

    The boundary is moved only if that raises the cases' Dice by clearly more than chance.
    """
    if settings.modality not in (None, *_MAX_CLASS_COUNTS):
        return None
    labelled = [(case.image, case.labels) for case in cases if case.image is not None][:_MAX_SCORED_CASES]

    def preprocess(image: Image, modality: str | None) -> Scan:
        progress(0, "Reading the images")
        return preprocess_for_prior(image, None, OutlineSettings(modality=modality))[0]

    votes = [
        get_modality(preprocess(image, settings.modality)) for image, _ in labelled[:: len(labelled) // 3 or 1][:3]
    ]
    modality = max(votes, key=votes.count)
    if len(values) > _MAX_CLASS_COUNTS.get(modality, 0):
        return None
    scans = [preprocess(image, modality.value) for image, _ in labelled]

    def score_cases(prior: Prior | None, report: ProgressCallback) -> list[_Score]:
        scores = []
        for index, (scan, (_, labels)) in enumerate(zip(scans, labelled, strict=True)):
            report(index / len(scans), "Comparing with the built-in model")
            scores.append(_Score.from_fit(segment(scan, prior), labels, values))
        return scores

    scores = score_cases(None, scale_progress(progress, 0.03, 0.6))
    zone_dice = np.median([score.zone_dice for score in scores], axis=0)
    is_gland = np.median([score.dice for score in scores]) > _MIN_GLAND_DICE
    if not is_gland or (len(values) == 2 and zone_dice.max() < _MIN_ZONE_DICE):
        return None
    is_swapped = len(values) == 2 and bool(zone_dice.argmax())
    default_names = ["Prostate"] if len(values) == 1 else [*ZONE_CLASSES.values()][:: -1 if is_swapped else 1]
    names = dict(zip(values, default_names, strict=True)) | dict(names or {})
    orientations = [compute_orientation(case.labels) for case in cases]
    settings = replace(settings, modality=modality.value)
    prior = build_label_prior(cases, orientations, values, settings, names, scale_progress(progress, 0.6, 0.7))[0]

    offset_mm = round(-float(np.median([score.radius_error_mm for score in scores])), 2)
    tuning = Tuning(boundary_offset=offset_mm, zones_swapped=is_swapped)
    moved = score_cases(replace(prior, tuning=tuning), scale_progress(progress, 0.7, 1))
    gains = np.array([after.dice - before.dice for before, after in zip(scores, moved, strict=True)])
    if len(gains) > 2 and gains.mean() > _MIN_GAIN_STANDARD_ERRORS * gains.std(ddof=1) / np.sqrt(len(gains)):
        scores = moved
    else:
        tuning = replace(tuning, boundary_offset=0.0)
    errors = np.array([score.standardized_error for score in scores if score.dice > _MIN_GLAND_DICE])
    return replace(prior, shape=None, tuning=replace(tuning, range_scale=estimate_range_scale(errors)))

"""The prostate pipeline, from a scan and a prior to labels, and its result."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.blas import single_threaded_blas
from spaem.core.bounding_box import BoundingBox
from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.execution import ProgressCallback, ignore_progress, scale_progress
from spaem.core.filters import make_coarse_grid
from spaem.core.image import Image, Region
from spaem.core.resample import resample
from spaem.core.rotational_sweep import RotationalSweep
from spaem.em.decision import VoxelDecision
from spaem.em.likelihood import Mixture
from spaem.measure.pair import SAGITTAL
from spaem.model import Box, Prior
from spaem.outline.assessment import MIN_CONFIDENCE, Assessment, assess_outline, compute_uncertainty_map
from spaem.outline.decision import Decision, create_decision
from spaem.outline.likelihood import fit_likelihood
from spaem.outline.modality import get_modality, preprocess_for_prior
from spaem.outline.settings import OutlineSettings
from spaem.outline.source_selection import select_source
from spaem.outline.spatial_prior import Prompts, SpatialPrior, SpatialPriorSource, SurfacePrior
from spaem.preprocessing.scan import Scan
from spaem.preprocessing.side_fire import SideFireScan

_MAX_PANE_VOLUME_RATIO = 1.15
_PANES_DIFFER = Flag(
    FlagCode.PANES, "The screen holds two pictures whose outlines differ: draw a box in the one to measure.", True
)


@single_threaded_blas()
def segment(
    image: Image | Scan,
    prior: Prior | SpatialPriorSource | None = None,
    settings: OutlineSettings = OutlineSettings(),  # noqa: B008
    box: Box | None = None,
    progress: ProgressCallback = ignore_progress,
    points: ArrayLike = (),
) -> "OutlineFit":
    """Outline the organ in `image`, inside `box` if there is one, and through the (n, 3) RAS `points`.

    Without a `prior`, the built-in model is used. `image` may be a scan that is already preprocessed, and `prior` may
    be any source of ξ.
    """
    points_ras = np.asarray(points, float).reshape(-1, 3)
    fits = []
    # 1. Preprocess. A split screen gives one scan for each pane.
    scans = [image] if isinstance(image, Scan) else preprocess_image(image, prior, settings, box, progress)
    for index, scan in enumerate(scans):
        scan_progress = scale_progress(scale_progress(progress, 0.15, 1), index / len(scans), (index + 1) / len(scans))
        scan_settings = replace(settings, modality=get_modality(scan).value)
        # 2. Spatial prior.
        source = select_source(scan, prior, scan_settings) if isinstance(prior, Prior | None) else prior
        local_box = box.to_local_box(scan.orientation) if box else None
        prompts = Prompts(local_box, scan.orientation.points_to_local(points_ras))
        estimate = source.estimate(scan, prompts, scale_progress(scan_progress, 0, 0.3))
        spatial_prior = _apply_points(estimate, points_ras)
        # 3. EM.
        likelihood = fit_likelihood(spatial_prior, scan_settings, scale_progress(scan_progress, 0.3, 1))
        # 4. Decide. The decision is evaluated for each α that is asked of it.
        decision = create_decision(spatial_prior, likelihood, scale_progress(scan_progress, 0.3, 1))
        # 5. Assess.
        assessment = assess_outline(spatial_prior, likelihood, scan_settings)
        refit = _Refit(scan, source if source.uses_points else _FixedSource(estimate), box)
        fits.append(OutlineFit(settings, spatial_prior, likelihood.mixture, decision, assessment, refit))
    return _select_pane(fits)


_FILE_NAME = re.compile(r"[/\\]|\.[A-Za-z]+$")  # A path can identify a patient, so it never enters a report.


def preprocess_image(
    image: Image,
    prior: Prior | SpatialPriorSource | None,
    settings: OutlineSettings,
    box: Box | None,
    progress: ProgressCallback,
) -> list[Scan]:
    """Stage 1. Return the normalised scan of each pane of `image`, or only of the pane nearest to `box`."""
    progress(0, "Reading the scan")
    scans = preprocess_for_prior(image, prior if isinstance(prior, Prior) else None, settings)
    if box is None:
        return scans
    return [
        min(scans, key=lambda scan: np.linalg.norm(scan.orientation.points_to_local(box.centre) - scan.coarse.centre))
    ]


@dataclass(frozen=True, eq=False)
class _FixedSource:
    """A source that returns an earlier estimate, for a refit with points."""

    spatial_prior: SpatialPrior
    uses_points: bool = False

    def estimate(self, scan: Scan, prompts: Prompts, progress: ProgressCallback) -> SpatialPrior:
        return self.spatial_prior


@dataclass(frozen=True, eq=False)
class _Refit:
    """The arguments with which `segment` repeats a fit."""

    scan: Scan
    source: SpatialPriorSource
    box: Box | None


@dataclass(frozen=True, eq=False)
class OutlineFit:
    """The result of `segment`: each stage's output, from which the labels at any α follow without a refit.

    `extra_flags` and `extra_details` come from outside the stages, such as the comparison of two panes or stills.
    """

    settings: OutlineSettings
    spatial_prior: SpatialPrior
    mixture: Mixture
    decision: Decision
    assessment: Assessment
    _refit: _Refit
    extra_flags: tuple[Flag, ...] = ()
    extra_details: dict[str, Any] | None = None

    @property
    def classes(self) -> dict[int, str]:
        """Names by label value."""
        return self.spatial_prior.classes

    @property
    def flags(self) -> tuple[Flag, ...]:
        return (*self.assessment.flags, *self.extra_flags)

    @property
    def view(self) -> str:
        return self.spatial_prior.view

    @property
    def sagittal_log_odds(self) -> float:
        return self.spatial_prior.sagittal_log_odds

    @property
    def modality(self) -> str:
        return get_modality(self.spatial_prior.scan).value

    @property
    def sweep(self) -> RotationalSweep | None:
        """The geometry of a rotational sweep whose angles and probe radius are known."""
        scan = self.spatial_prior.scan
        return scan.sweep if isinstance(scan, SideFireScan) else None

    @property
    def is_test_object(self) -> bool:
        return isinstance(self.spatial_prior, SurfacePrior) and self.spatial_prior.is_test_object

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features that EM was fitted to."""
        if isinstance(self.spatial_prior, SurfacePrior):
            return ("intensity",)
        return replace(self.settings, modality=self.modality).selected_features

    @property
    def alpha(self) -> float:
        """The α of `labels()`: the setting, else the calibrated one, else the paper's L / (L + 1) for L features."""
        prior = self.spatial_prior
        if self.settings.alpha is not None:
            return self.settings.alpha
        if isinstance(prior, SurfacePrior):
            return prior.calibration.alpha
        alpha = prior.prior.tuning.get_alpha_and_range_scale(prior.has_box)[0]
        if alpha is None or self.settings.preset != "default":
            return len(self.features) / (len(self.features) + 1)
        return alpha

    @property
    def axes(self) -> np.ndarray:
        """(3, 3) columns in RAS: from apex to base, towards the probe, and across."""
        scan = self.spatial_prior.scan
        is_sagittal_still = scan.coarse.is_2d and self.view == SAGITTAL
        return scan.orientation.axes[:, :: -1 if is_sagittal_still else 1] * [self._base_direction, 1, 1]

    @cached_property
    def details(self) -> dict[str, Any]:
        """What the fit found, for reports and provenance, as values that JSON can hold."""
        prior, assessment = self.spatial_prior, self.assessment
        details = {
            "prior": "a site prior" if _FILE_NAME.search(prior.name) else prior.name,
            "box": self._refit.box is not None,
            "modality": self.modality,
            "probe": prior.scan.probe_side,
            "view": self.view,
            "sagittal_odds": round(self.sagittal_log_odds, 2),
            "volume_deviation": round(assessment.volume_log_std, 4),
            "range_factors": assessment.range_factors and list(assessment.range_factors),
            "voxel_em": not isinstance(prior, SurfacePrior),
            "features": list(self.features),
        }
        if isinstance(prior, SurfacePrior):
            details |= {
                "support": round(assessment.confidence or 0, 3),
                "points": len(prior.points),
                "least_sure": list(assessment.least_certain_point or ()),
                "protrusion_mm": prior.protrusion_mm and round(prior.protrusion_mm, 1),
                "test_object": prior.is_test_object,
                "feature_weight": float(prior.is_test_object),
                "separation": round(prior.separation, 2),
                "apex_from": "anatomy" if assessment.base_direction else "header",
            }
        if self.sweep:
            details["rotation"] = self.sweep.to_dict()
        return details | self.mixture.to_details() | (self.extra_details or {})

    def labels(self, alpha: float | None = None, apex: float | None = None, base: float | None = None) -> Image:
        """Return the labelmap on the input's grid. `apex` and `base` are α in those thirds; None takes the settings."""
        return self.labels_in(np.s_[:, :, :], alpha, apex, base)

    @single_threaded_blas()
    def labels_in(
        self, region: Region, alpha: float | None = None, apex: float | None = None, base: float | None = None
    ) -> Image:
        """Return `labels(alpha, apex, base).cropped(region)` without computing the voxels outside `region`."""
        orientation = self.spatial_prior.scan.orientation
        values = np.array([0, *self.classes], np.uint8 if max(self.classes) < 256 else np.uint16)
        result = orientation.source.cropped(region)
        result = result.with_array(np.zeros(result.shape, values.dtype))
        window = orientation.source.to_canonical_region(region, orientation.axes)
        alphas = self._get_slice_alphas(alpha, apex, base)
        self.decision.write_labels(result.to_canonical(orientation.axes).array, values, alphas, window)
        return result

    def with_points(self, points: ArrayLike) -> Self:
        """Return the fit whose surface passes through these (n, 3) RAS points at every α. They replace earlier ones."""
        if not np.size(points):
            return self
        fit = segment(self._refit.scan, self._refit.source, self.settings, self._refit.box, points=points)
        return replace(
            self, spatial_prior=fit.spatial_prior, mixture=fit.mixture, decision=fit.decision, assessment=fit.assessment
        )

    def with_spatial_prior(self, spatial_prior: SpatialPrior) -> "OutlineFit":
        """Return the fit of the same scan and box under another estimate of ξ."""
        if spatial_prior is self.spatial_prior:
            return self
        fit = segment(self._refit.scan, _FixedSource(spatial_prior), self.settings, self._refit.box)
        return replace(fit, extra_flags=self.extra_flags, extra_details=self.extra_details)

    def uncertainty(self) -> Image:
        """Return a band along the outline, as wide as its standard deviation. A value of 1 is 5 mm or more."""
        prior = self.spatial_prior
        if not isinstance(prior, SurfacePrior):
            raise InputError("Uncertainty needs a shape model: use the default preset and a prior built with images")
        return prior.scan.orientation.image_to_ras(compute_uncertainty_map(prior))

    def placed_prior(self) -> Image:
        """Return ξ of the whole organ, possibly on a coarser grid."""
        prior, scan = self.spatial_prior, self.spatial_prior.scan
        probability = prior.get_probability() if isinstance(prior, SurfacePrior) else prior.atlas.get_foreground()
        grid = make_coarse_grid(scan.orientation.grid, scan.coarse.spacing)
        return scan.orientation.image_to_ras(grid.with_array(resample(probability, grid)))

    def posterior(self) -> Image:
        """Return the probability of the organ: γ of equation 7 under an atlas, and otherwise the decision's own."""
        orientation = self.spatial_prior.scan.orientation
        if isinstance(self.decision, VoxelDecision):
            probability = self.decision.scores.compute_foreground_probability(self.settings.preset != "em", 1)
            return orientation.image_to_ras(orientation.grid.with_array(probability))
        return orientation.image_to_ras(self.decision.compute_posterior(self._get_slice_alphas(None, None, None)))

    def reconstruct_scan(self) -> Image:
        """Return a rotational sweep on a Cartesian grid."""
        return self._require_sweep().reconstruct_image(self.spatial_prior.scan.orientation.source)

    def reconstruct_labels(self) -> Image:
        """Return `labels()` on the grid of `reconstruct_scan`."""
        return self._require_sweep().reconstruct_labels(self.labels())

    def _require_sweep(self) -> RotationalSweep:
        if self.sweep is None:
            raise InputError("A reconstruction needs a stack of side-fire frames, their angles and the probe's radius")
        return self.sweep

    def get_fan_mask(self) -> Image:
        """Return the voxels that EM may use, on the input's grid."""
        scan = self.spatial_prior.scan
        return scan.orientation.source.from_canonical(scan.get_amplitude_image().fan, scan.orientation.axes)

    @property
    def _base_direction(self) -> int:
        return (self.assessment.base_direction or 1) * (-1 if self.settings.swap_apex_base else 1)

    @cached_property
    def _organ_box(self) -> BoundingBox:
        prior = self.spatial_prior
        return prior.box if isinstance(prior, SurfacePrior) else prior.atlas.get_bounding_box()

    def _get_slice_alphas(self, alpha: float | None, apex: float | None, base: float | None) -> np.ndarray:
        """Return α for each slice along the gland, interpolated linearly between the centres of its thirds."""
        middle = self.alpha if alpha is None else alpha
        apex = self.settings.alpha_apex if apex is None else apex
        base = self.settings.alpha_base if base is None else base
        validate = self.settings.options()["alpha"].validate_value
        thirds = [validate(middle if value is None else value) for value in (apex, middle, base)]
        grid, box = self.spatial_prior.scan.orientation.grid, self._organ_box
        positions = (
            grid.affine[0, 0] * np.arange(grid.shape[0]) + grid.affine[0, 3] - box.centre[0]
        ) / box.half_widths[0]
        return np.interp(positions * self._base_direction * (not grid.is_2d), [-2 / 3, 0, 2 / 3], thirds)


def _apply_points(prior: SpatialPrior, points_ras: np.ndarray) -> SpatialPrior:
    if isinstance(prior, SurfacePrior):
        return prior.with_points(prior.scan.orientation.points_to_local(points_ras))
    if len(points_ras):
        raise InputError("Correction points need a shape model: use the default preset and a prior built with images")
    return prior


def _select_pane(fits: list[OutlineFit]) -> OutlineFit:
    """Return the most confident fit, flagged if another confident one has a different volume."""
    best = max(fits, key=lambda fit: (not any(flag.withholds for flag in fit.flags), fit.assessment.confidence or 0))
    volumes = [
        np.count_nonzero(prior.distance.array > 0) * prior.distance.voxel_mm3
        for fit in fits
        if isinstance(prior := fit.spatial_prior, SurfacePrior) and (fit.assessment.confidence or 0) >= MIN_CONFIDENCE
    ]
    if len(volumes) > 1 and max(volumes) > _MAX_PANE_VOLUME_RATIO * min(volumes):
        return replace(best, extra_flags=(_PANES_DIFFER,))
    return best

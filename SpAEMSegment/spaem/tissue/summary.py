"""The parameters and image quality of a fit, and their schema in the report's `details`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spaem.core.sampling import compute_quantiles
from spaem.tissue.head_detection import MaskSource
from spaem.tissue.masked_region import Samples
from spaem.tissue.registration import RigidTransform
from spaem.tissue.solution import Solution
from spaem.tissue.solver import TissueSolver

_BIAS_SAMPLE_COUNT = 30_000
_BIAS_QUANTILES = (0.025, 0.5, 0.975)


@dataclass(frozen=True)
class ChannelParameters:
    """In the channel's own units. `number` counts from one, in the order of the inputs."""

    number: int
    means: tuple[float, ...]
    residual_std: float
    noise_std: float
    transform: RigidTransform | None

    def to_dict(self) -> dict[str, Any]:
        stored = {
            "channel": self.number,
            "means": list(self.means),
            "deviation": self.residual_std,
            "noise": self.noise_std,
        }
        if self.transform:
            stored |= {"moved_mm": self.transform.shift_mm, "turned_degrees": self.transform.rotation_degrees}
        return stored


@dataclass(frozen=True)
class ScanQuality:
    """Properties of the reference channel, by which scans of a cohort can be compared."""

    contrast: str
    slice_thickness_mm: float
    """The largest voxel spacing."""
    contrast_to_noise: float
    """The difference between the last two classes, grey and white matter, in standard deviations of the noise."""
    bias: float
    """The range of the gain within the brain, as a fraction of its median."""
    anatomy_agreement: float | None
    """See `AnatomicalPrior.agreement`."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "contrast_to_noise": self.contrast_to_noise,
            "bias": self.bias,
            "anatomy_agreement": self.anatomy_agreement,
            "contrast": self.contrast,
            "slice_thickness_mm": self.slice_thickness_mm,
        }


@dataclass(frozen=True)
class FitSummary:
    iteration_count: int
    converged: bool
    prior_name: str | None
    """Either "anatomy" or "site"."""
    mask_source: MaskSource
    is_stripped: bool
    nan_count: int
    control_shape: tuple[int, ...]
    channels: tuple[ChannelParameters, ...]
    quality: ScanQuality
    beta: float
    alpha: float | None

    def to_dict(self) -> dict[str, Any]:
        """The keys are a released format."""
        return {
            "iterations": self.iteration_count,
            "stop_reason": "converged" if self.converged else "iteration limit",
            "prior": self.prior_name,
            "mask": self.mask_source.value,
            "stripped": self.is_stripped,
            "nan_voxels": self.nan_count,
            "control_points": list(self.control_shape),
            "channels": [channel.to_dict() for channel in self.channels],
            "quality": self.quality.to_dict(),
            "beta": self.beta,
            "alpha": self.alpha,
        }


def summarize_fit(solver: TissueSolver, solution: Solution, alpha: float, beta: float) -> FitSummary:
    subject, model = solver.subject, solution.model
    channels = tuple(
        ChannelParameters(
            channel.index + 1,
            tuple((levels * channel.scale + channel.zero).tolist()),
            float(variance**0.5 * channel.scale),
            float(noise * channel.scale),
            subject.transforms[channel.index],
        )
        for channel, levels, variance, noise in zip(
            subject.channels, model.levels, model.variances, model.noise, strict=True
        )
    )
    return FitSummary(
        iteration_count=solution.estimate.iteration_count,
        converged=solution.estimate.converged,
        prior_name="site" if solver.site_prior else "anatomy" if solver.uses_anatomy else None,
        mask_source=subject.mask_source,
        is_stripped=subject.head.is_stripped,
        nan_count=subject.nan_count,
        control_shape=model.spline.control_shape,
        channels=channels,
        quality=_measure_quality(solver, solution),
        beta=beta,
        alpha=alpha if solver.has_prior else None,
    )


def _measure_quality(solver: TissueSolver, solution: Solution) -> ScanQuality:
    subject, model = solver.subject, solution.model
    samples = Samples(subject.region, subject.channels[:1], _BIAS_SAMPLE_COUNT, smooth=False)
    gain = model.spline.build_design(samples.positions).evaluate(model.gains[0])
    low, median, high = compute_quantiles(gain[samples.mask], _BIAS_QUANTILES)
    return ScanQuality(
        contrast=solver.contrast,
        slice_thickness_mm=round(float(subject.images[subject.channels[0].index].spacing.max()), 3),
        contrast_to_noise=float(np.ptp(model.levels[0, -2:]) / model.noise[0]),
        bias=(high - low) / median,
        anatomy_agreement=solver.anatomical_prior.agreement if solver.anatomical_prior else None,
    )

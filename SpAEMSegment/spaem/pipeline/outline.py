"""The prostate method's implementation of `Method`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from spaem.core.errors import Flag
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.core.settings import Settings
from spaem.measure import Report, measure
from spaem.model import starter_prior
from spaem.networks.ultrasound import STILL, SWEEP, load_network
from spaem.outline import OutlineFit, OutlineSettings, segment
from spaem.pipeline.method import OUTLINE, Inputs, InputType, Method, OptionalOutput

_OPTIONAL_OUTPUTS: dict[str, OptionalOutput[OutlineFit]] = {
    "posterior": OptionalOutput("the probability of the organ", lambda fit: {"": fit.posterior()}),
    "uncertainty": OptionalOutput("how unsure the edge is: 1 is 5 mm or more", lambda fit: {"": fit.uncertainty()}),
    "placed-prior": OptionalOutput("the prior as it was placed", lambda fit: {"": fit.placed_prior()}),
    "reconstructed-scan": OptionalOutput(
        "a rotational sweep on a Cartesian grid", lambda fit: {"": fit.reconstruct_scan()}, lambda fit: bool(fit.sweep)
    ),
    "reconstructed-labels": OptionalOutput(
        "the outline on that grid", lambda fit: {"": fit.reconstruct_labels()}, lambda fit: bool(fit.sweep)
    ),
}


class OutlineMethod(Method[OutlineSettings, OutlineFit]):
    key = OUTLINE
    summary = "outline and measure each scan"
    settings = OutlineSettings
    live_settings = ("alpha", "alpha_apex", "alpha_base")
    default_prior = "the built-in model for the scan's modality"
    input_types = frozenset({InputType.BOX, InputType.POINTS, InputType.PSA, InputType.SECOND_VIEW})
    optional_outputs = _OPTIONAL_OUTPUTS

    def preload_model(self) -> None:
        starter_prior()
        for spec in (SWEEP, STILL):
            load_network(spec)

    def fit(self, inputs: Inputs, settings: OutlineSettings, progress: ProgressCallback) -> OutlineFit:
        return segment(inputs.images[0], inputs.prior, settings, inputs.box, progress)

    def apply_points(self, fit: OutlineFit, points: Sequence[Sequence[float]]) -> OutlineFit:
        return fit.with_points(points)

    def get_axes(self, fit: OutlineFit) -> np.ndarray:
        return fit.axes

    def measure(
        self,
        labels: Image,
        classes: Mapping[int, str],
        flags: Iterable[Flag],
        details: Mapping[str, Any],
        settings: Settings | Mapping[str, Any],
        axes: np.ndarray | None = None,
        psa: float | None = None,
    ) -> Report:
        return measure(labels, classes, flags, axes=axes, psa=psa, details=details, settings=settings)


METHOD = OutlineMethod()

"""The tissue method, as the commands, batches and panel run it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spaem.core.errors import Flag
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.core.settings import Settings
from spaem.measure import Report, measure
from spaem.networks.head.network import load_abnormality_network, load_head_network
from spaem.pipeline.method import TISSUE, Inputs, InputType, Method, OptionalOutput
from spaem.tissue import TissueFit, TissueSettings, segment_tissue


def _key_by_class_name(fit: TissueFit, images: Mapping[int, Image]) -> dict[str, Image]:
    return {fit.classes[value]: image for value, image in images.items()}


def _key_by_channel_number(images: list[Image]) -> dict[str, Image]:
    return {str(number): image for number, image in enumerate(images, 1)}


_OPTIONAL_OUTPUTS: dict[str, OptionalOutput[TissueFit]] = {
    "save-mask": OptionalOutput("the brain mask that was used", lambda fit: {"": fit.mask}),
    "structures": OptionalOutput(
        "the structures, in FreeSurfer's numbers", lambda fit: {"": fit.structures()}, lambda fit: fit.has_structures
    ),
    "fractions": OptionalOutput(
        "each tissue's fraction of each voxel, with the tissue's name put before the extension",
        lambda fit: _key_by_class_name(fit, fit.fractions()),
    ),
    "posteriors": OptionalOutput(
        "the probability of each class, named likewise", lambda fit: _key_by_class_name(fit, fit.posteriors())
    ),
    "bias": OptionalOutput(
        "the bias field; with several channels, each has its number put before the extension",
        lambda fit: _key_by_channel_number(fit.bias()),
    ),
    "corrected": OptionalOutput(
        "the image with its bias divided out, numbered likewise", lambda fit: _key_by_channel_number(fit.corrected())
    ),
}


class TissueMethod(Method[TissueSettings, TissueFit]):
    key = TISSUE
    summary = "classify the tissue of each brain"
    settings = TissueSettings
    live_settings = ("beta", "alpha")
    default_prior = "the built-in anatomy"
    input_types = frozenset({InputType.CHANNELS, InputType.MASK, InputType.LESIONS})
    optional_outputs = _OPTIONAL_OUTPUTS

    def preload_model(self) -> None:
        load_head_network()
        load_abnormality_network()

    def fit(self, inputs: Inputs, settings: TissueSettings, progress: ProgressCallback) -> TissueFit:
        return segment_tissue(inputs.images, settings, inputs.mask, inputs.prior, progress, inputs.lesions)

    def revise_fit(self, fit: TissueFit, live: Mapping[str, float | None], edited: Image | None) -> TissueFit:
        return fit.revised(live.get("beta"), live.get("alpha"), edited)

    def with_contrasts(self, settings: TissueSettings, contrasts: Sequence[str]) -> TissueSettings:
        return replace(settings, contrast=tuple(contrasts) or settings.contrast)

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
        return measure(labels, classes, flags, tissue=True, details=details, settings=settings)


METHOD = TissueMethod()

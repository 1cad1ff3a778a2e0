"""Fits the ultrasound confidence models and the starter prior's range: `python -m spaem.training confidence`.

Run it after any change to the ultrasound networks, the starter prior or the shape-model fit. It uses only phantoms.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from spaem.core.errors import InputError
from spaem.core.execution import parallel_map
from spaem.core.filters import gaussian_blur
from spaem.core.image import Image
from spaem.model import Box, Prior, starter_prior
from spaem.model.prior import STARTER_PATH
from spaem.outline import segment
from spaem.outline.calibration import CONFIDENCE_PATH, Feature
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.preprocessing.scan import Scan
from spaem.training.calibration import CalibrationSample, fit_calibration, fit_confidence_model

_FIRST_SEED = 3_000_000  # No network or detector has learned from these phantoms.
_PATIENT_COUNT = 60
_SPACING_MM = (0.9, 0.9, 1.8)
_NETWORK_FEATURES = (Feature.CERTAINTY, Feature.SIZE_DEVIATION, Feature.SHAPE_DEVIATION, Feature.HAS_BOX)

type _Example = tuple[Image, np.ndarray, Box | None]
"""A scan, its true mask, and the user's box."""


def generate_examples(index: int) -> Iterator[_Example]:
    """Yield scans made from one simulated patient, in some of which no outline can be correct."""
    random, seed = np.random.default_rng(index), _FIRST_SEED + index
    image, labels = ultrasound_phantom(seed, spacing=_SPACING_MM)
    glandless = ultrasound_phantom(seed, spacing=_SPACING_MM, gland=False)[0]
    # Phantoms are clearer than patients. Fading the gland and shading the image spans the range between the two.
    shading = gaussian_blur(random.standard_normal(image.shape, np.float32), 3 / image.spacing)
    shading = np.exp(random.uniform(0, 0.25) * shading / shading.std())
    fading = random.uniform(0, 0.6)
    image = image.with_array(((1 - fading) * image.array + fading * glandless.array) * shading)
    glandless, empty = glandless.with_array(glandless.array * shading), np.zeros_like(labels.array)

    tight = Box.around(labels)
    box = Box(tight.centre + random.normal(0, 1, 3), tight.half_edges * np.exp(random.normal(0, 0.05, 3)))
    yield from ((image, labels.array, None), (image, labels.array, box), (glandless, empty, None))
    slice_index, _, column = np.argwhere(labels.array).mean(axis=0).astype(int) + random.integers(-2, 3, 3)
    for plane in (np.s_[slice_index : slice_index + 1, :, :], np.s_[:, :, column : column + 1]):
        yield image.cropped(plane), labels.array[plane], None
        yield (
            (glandless.cropped(plane), empty[plane], None)
            if index % 2
            else (image.cropped(plane), labels.array[plane], box)
        )
    match index % 5:
        case 0:
            yield image.with_array(random.rayleigh(1, image.shape)), empty, box if index % 2 else None
        case 1:
            head = brain_phantom(seed, [("t1", "t2")[index % 2]], spacing=2.5)[0][0]
            yield head, np.zeros(head.shape, bool), None
        case 2:
            yield image.with_spacing(np.array(_SPACING_MM) * (0.4, 2.3)[index % 2]), empty, None
        case 3:
            # The user should check a box of such proportions, even if the outline happens to recover from it.
            yield image, empty, Box(box.centre, box.half_edges * np.roll([0.35, 1, 1], index))
        case 4:
            yield glandless, empty, box


def collect_samples(index: int, priors: list[Prior]) -> list[list[CalibrationSample]]:
    """Return, for each of `priors`, the samples of one simulated patient."""
    samples: list[list[CalibrationSample]] = [[] for _ in priors]
    for image, truth, box in generate_examples(index):
        scan = Scan.from_image(image, True)
        for prior, prior_samples in zip(priors, samples, strict=True):
            try:
                fit = segment(scan, prior, box=box)
            except InputError:
                continue
            if not fit.is_test_object:
                prior_samples.append(CalibrationSample.from_fit(fit, truth))
    return samples


def train_confidence_models(data_directory: Path, step_count: int | None, duration_s: float | None) -> None:
    """Replace the shipped confidence models and the starter prior's range. It needs no data, and has a fixed length."""
    starter = starter_prior()
    priors = [starter, replace(starter, tuning=replace(starter.tuning, network_weight=0))]
    patients = parallel_map(lambda index: collect_samples(index, priors), range(_PATIENT_COUNT))
    combined, shape_only = (
        [sample for samples in group for sample in samples] for group in zip(*patients, strict=True)
    )
    calibration = fit_calibration(combined)
    models = {
        "network_and_shape": calibration.confidence,
        "shape": fit_confidence_model(shape_only, tuple(Feature)),
        "network": fit_confidence_model(combined, _NETWORK_FEATURES),
    }
    arrays: dict[str, np.ndarray] = {}
    for name, model in models.items():
        weights = model.to_dict()
        arrays |= {name: np.array(list(weights.values())), f"{name}_keys": np.array(list(weights))}
        print(name, weights)
    np.savez(CONFIDENCE_PATH, **arrays)  # type: ignore[arg-type]
    tuning = replace(
        starter.tuning, range_scale=calibration.range_scale, range_scale_boxed=calibration.range_scale_boxed
    )
    STARTER_PATH.write_bytes(replace(starter, tuning=tuning).to_bytes())
    print(f"Range scale {tuning.range_scale}, and {tuning.range_scale_boxed} with a box")

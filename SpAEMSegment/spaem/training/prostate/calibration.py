"""The confidence model and the range of a built-in model, from patients that its networks never saw."""

from collections.abc import Iterator, Sequence

import numpy as np

from spaem.core.image import Image, find_bounding_region
from spaem.core.modality import Modality
from spaem.outline import OutlineSettings, segment
from spaem.outline.calibration import Calibration, Feature
from spaem.training.calibration import CalibrationSample, fit_calibration
from spaem.training.prostate.cases import LabelledScan

_MIN_USABLE_DICE = 0.85
"""These networks usually exceed 0.9, so an outline below this indicates a scan unlike those they learned from."""
_FEATURES = {
    Modality.MRI: (Feature.CERTAINTY,),
    Modality.MICRO_ULTRASOUND: (Feature.CERTAINTY, Feature.RELATIVE_STD),
}


def calibrate_model(modality: Modality, scans: Sequence[LabelledScan]) -> Calibration:
    """Return the calibration for `scans`, and for degraded and glandless variants of each."""
    settings, random = OutlineSettings(modality=modality.value), np.random.default_rng(0)
    create_variants = _create_mri_variants if modality is Modality.MRI else _create_frame_variants
    samples = [
        CalibrationSample.from_fit(segment(image, settings=settings), truth)
        for scan in scans
        for image, truth in ((scan.image, scan.labels), *create_variants(scan, random))
    ]
    return fit_calibration(samples, _FEATURES[modality], _MIN_USABLE_DICE)


def _create_mri_variants(scan: LabelledScan, random: np.random.Generator) -> Iterator[tuple[Image, np.ndarray]]:
    yield _degrade_image(scan.image, random), scan.labels
    # Anatomy that the networks were not trained on gives the doubtful and wrong outlines that set the threshold.
    yield scan.image.with_array(scan.image.array.swapaxes(1, 2)), scan.labels.swapaxes(1, 2)
    yield scan.image.with_array(scan.image.array.max() - scan.image.array), scan.labels
    # The columns that hold the gland are removed, and the two sides of the pelvis exchanged.
    gland_columns, array = find_bounding_region(scan.labels, 2)[2], scan.image.array
    sides = np.concatenate([array[..., gland_columns.stop :], array[..., : gland_columns.start]], axis=2)
    yield scan.image.with_array(sides), np.zeros(sides.shape)


def _create_frame_variants(scan: LabelledScan, random: np.random.Generator) -> Iterator[tuple[Image, np.ndarray]]:
    areas = np.count_nonzero(scan.labels, axis=(1, 2))
    for index in {int(areas.argmax()), int(areas.argmin())}:
        frame = np.s_[index : index + 1, :, :]
        yield scan.image.cropped(frame), scan.labels[frame]
        yield _degrade_image(scan.image.cropped(frame), random), scan.labels[frame]


def _degrade_image(image: Image, random: np.random.Generator) -> Image:
    """Return `image` with another gamma and with noise of up to half its mean intensity."""
    array = (image.array / image.array.mean()) ** np.exp(random.normal(0, 0.4))
    noise = random.uniform(0, 0.5) * random.standard_normal(array.shape) * (image.array > 0)
    return image.with_array(np.abs(array + noise).astype(np.float32))

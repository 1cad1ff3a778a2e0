"""The phantoms that the starter prior learns from."""

from dataclasses import dataclass

import numpy as np

from spaem.core.image import Image, find_bounding_region
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.preprocessing.scan import Scan

_FIRST_SEED = 1_000_000  # Far from the seeds of the demo, the samples and the tests, which must stay unseen.
_TEST_OBJECT_INTERVAL = 10
_END_FIRE_PROBABILITY = 0.6  # Its views of the gland are the more varied.
# In decibels: dark glands, bright ones, and bright ones in a gel that gives almost no echo.
_CONTRASTS_DB = ((-16, -4), (4, 16), (16, 35))
_NOISE_PROBABILITY, _MAX_NOISE_STD = 0.35, 5  # Electronic noise, in grey levels.


@dataclass(frozen=True, eq=False)
class TrainingPhantom:
    """`scan` has no full-resolution source, and `labels` are in its local coordinates."""

    scan: Scan
    labels: Image
    is_patient: bool


def make_training_phantom(index: int) -> TrainingPhantom:
    random = np.random.default_rng(index)
    contrast = None if (index + 1) % _TEST_OBJECT_INTERVAL else random.uniform(*random.choice(_CONTRASTS_DB))
    image, labels = ultrasound_phantom(
        _FIRST_SEED + index, end_fire=random.random() < _END_FIRE_PROBABILITY, contrast=contrast
    )
    echoes = image.array.astype(np.float32)
    if random.random() < _NOISE_PROBABILITY:
        echoes += (echoes > 0) * random.uniform(0, _MAX_NOISE_STD) * random.standard_normal(echoes.shape, np.float32)
    # Nothing says which end of a user's sweep is the apex.
    direction = int(random.choice([-1, 1]))
    scan = Scan.from_image(image.with_array(echoes.clip(0, 255)[::direction]), True, "posterior")
    oriented_labels = labels.with_array(labels.array[::direction])
    local_labels = scan.orientation.image_to_local(
        oriented_labels.cropped(find_bounding_region(oriented_labels.array, 2))
    ).to_canonical(np.eye(3))
    return TrainingPhantom(scan.drop_source(), local_labels, contrast is None)


def make_glandless_scan(seed: int) -> Scan:
    return Scan.from_image(ultrasound_phantom(2 * _FIRST_SEED + seed, gland=False)[0], True, "posterior").drop_source()

"""Simulated transrectal B-mode sweeps. The ranges were chosen by eye beside real scans, and none is fitted."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.phantoms.ultrasound.gel import Gel, GelInclusion
from spaem.phantoms.ultrasound.gland import Gland
from spaem.phantoms.ultrasound.sampling import PhantomSamplers
from spaem.phantoms.ultrasound.simulation import MediumFactory, draw_probe, simulate_sweep
from spaem.phantoms.ultrasound.tissue import Tissue

CLINICAL_SPACING = (0.2, 0.2, 2.0)


def ultrasound_phantom(
    seed: int = 0,
    *,
    spacing: ArrayLike | None = None,
    typical: bool = False,
    gland: bool = True,
    end_fire: bool | None = None,
    contrast: float | None = None,
    lobe_radius_mm: float = 0,
) -> tuple[Image, Image]:
    """Return a uint8 axial sweep, with the probe posterior and the apex inferior, and its labels (1 is the gland).

    `seed` selects the patient, the probe and the scanner's settings. `spacing` is in millimetres along i, j and k, or
    one number for all three; it does not change the anatomy. If `typical` is True, every parameter is close to its
    default. If `gland` is False, fat replaces the gland and the labels are empty. `end_fire` selects a probe with a
    spherical tip instead of a side-fire probe on a stepper. `contrast` makes a test object: an inclusion of uniform
    gel that is this many decibels brighter than the gel around it. `lobe_radius_mm` adds a median lobe.
    """
    samplers = PhantomSamplers.from_seed(seed, typical)
    draw = samplers.acquisition
    default_end_fire, pixel_mm = draw.draw_bernoulli(0.5), draw(0.6, 0.9)
    spacing_mm = np.array([draw(1, 2), pixel_mm, pixel_mm]) if spacing is None else _parse_spacing(spacing)
    is_inclusion = contrast is not None and draw.draw_bernoulli(0.6)
    probe = draw_probe(samplers.anatomy, default_end_fire if end_fire is None else end_fire)
    shape = GelInclusion(samplers.anatomy, probe) if is_inclusion else Gland(samplers.anatomy, probe)
    if lobe_radius_mm:
        shape.add_median_lobe(draw, lobe_radius_mm)
    make_medium: MediumFactory = (
        partial(Tissue, has_gland=gland) if contrast is None else partial(Gel, contrast_db=contrast * gland)
    )
    sweep = simulate_sweep(samplers, shape, make_medium, spacing_mm, f"ultrasound phantom {seed}")
    return sweep.image, sweep.image.with_array((sweep.organ_mask & gland).astype(np.uint8))


def _parse_spacing(spacing: ArrayLike) -> np.ndarray:
    """Return the (3,) spacing in array order (k, j, i), from one or three values in (i, j, k) order."""
    values = np.asarray(spacing, float).ravel()
    if len(values) not in (1, 3) or not np.all((values >= 0.05) & (values <= 5)):
        raise InputError("A phantom's spacing must be one or three numbers from 0.05 to 5 mm")
    return np.broadcast_to(values, 3)[::-1]

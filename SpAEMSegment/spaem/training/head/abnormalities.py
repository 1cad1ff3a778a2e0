"""Random parameters of synthetic tumours, infarcts, resection cavities and signal voids.

All four are one model: an irregular ellipsoid with a core, a margin and surrounding oedema. Distances from its centre
are in units of `radius_mm`.
"""

from typing import NamedTuple

import numpy as np

SITE_MATERIALS = (
    ("Cortex", "Cerebellar cortex", "Putamen"),
    ("Cortex", "White matter", "Deep white matter", "Cerebellar cortex"),
    ("Cortex", "White matter", "Deep white matter", "Cerebellar white matter", "Thalamus", "Putamen", "Brainstem"),
)
"""The materials in which the centre may lie, by `Abnormality.site_group`."""
_GREY_SITES, _HEMISPHERE_SITES, _ALL_SITES = range(3)


class Abnormality[Value](NamedTuple):
    """A `*_fluid` or `*_enhancement` field in [0, 1] mixes that intensity into the white matter lesion's."""

    radius_mm: Value
    site_group: Value
    opacity: Value
    """How much of the underlying tissue's signal is replaced. Zero, with no `signal_loss`, is a healthy head."""
    edge_mm: Value
    roughness: Value
    mass_effect: Value
    """Positive values displace the surrounding anatomy outwards."""
    csf_opacity: Value
    """One if it fills the sulci and ventricles that it reaches, zero if it leaves them."""
    core_radius: Value
    core_fluid: Value
    margin_fluid: Value
    margin_enhancement: Value
    texture: Value
    oedema_radius: Value
    signal_loss: Value
    """One for a void, which also removes the signal of the skull and scalp."""
    pile_up: Value
    """The gain in the bright rim of a void."""


_HEALTHY = Abnormality[float]._make([0] * len(Abnormality._fields))._replace(radius_mm=10, edge_mm=0.4)


def draw_abnormality(rng: np.random.Generator, probability: float) -> Abnormality[float]:
    """Return one of the four types with `probability`, and otherwise parameters that change nothing."""
    if rng.random() >= probability:
        return _HEALTHY
    return (_draw_tumour, _draw_infarct, _draw_cavity, _draw_void)[rng.choice(4, p=[0.36, 0.33, 0.18, 0.13])](rng)


def _draw_tumour(rng: np.random.Generator) -> Abnormality[float]:
    is_infiltrative = rng.random() < 0.45
    is_necrotic = rng.random() < (0.25 if is_infiltrative else 0.65)
    return _HEALTHY._replace(
        radius_mm=rng.uniform(8, 28),
        site_group=_ALL_SITES,
        opacity=rng.uniform(0.7, 1) if is_infiltrative else 1.0,
        edge_mm=rng.uniform(0.6, 2.2) if is_infiltrative else rng.uniform(0.3, 0.8),
        roughness=rng.uniform(0.03, 0.25),
        mass_effect=rng.uniform(0, 0.6),
        csf_opacity=float(rng.random() < 0.75),
        core_radius=rng.uniform(0.3, 0.9) * is_necrotic,
        core_fluid=rng.uniform(0.3, 1),
        margin_fluid=rng.uniform(0, 0.4) * (rng.random() < 0.6),
        margin_enhancement=rng.uniform(0.3, 1) * (rng.random() < (0.1 if is_infiltrative else 0.5)),
        texture=rng.uniform(0.02, 0.18),
        oedema_radius=rng.uniform(1.1, 1.7) * (rng.random() < 0.6),
    )


def _draw_infarct(rng: np.random.Generator) -> Abnormality[float]:
    is_chronic = rng.random() < 0.7
    return _HEALTHY._replace(
        radius_mm=rng.uniform(10, 36),
        site_group=_GREY_SITES,
        opacity=rng.uniform(0.75, 1),
        edge_mm=rng.uniform(0.5, 2.2),
        roughness=rng.uniform(0.1, 0.35),
        mass_effect=rng.uniform(-0.3, 0) if is_chronic else rng.uniform(0, 0.2),
        core_radius=rng.uniform(0.3, 0.95) * is_chronic,
        core_fluid=rng.uniform(0.5, 1),
        margin_fluid=rng.uniform(0, 0.4),
        texture=rng.uniform(0.02, 0.2),
        oedema_radius=rng.uniform(1, 1.3) * (rng.random() < 0.4),
    )


def _draw_cavity(rng: np.random.Generator) -> Abnormality[float]:
    return _HEALTHY._replace(
        radius_mm=rng.uniform(8, 30),
        site_group=_HEMISPHERE_SITES,
        opacity=1.0,
        roughness=rng.uniform(0, 0.18),
        mass_effect=rng.uniform(-0.15, 0.1),
        csf_opacity=1.0,
        core_radius=rng.uniform(0.8, 1.1),
        core_fluid=rng.uniform(0.85, 1),
        margin_fluid=min(rng.uniform(0, 2), 1),
        texture=rng.uniform(0, 0.05),
    )


def _draw_void(rng: np.random.Generator) -> Abnormality[float]:
    return _HEALTHY._replace(
        radius_mm=rng.uniform(12, 50),
        site_group=_GREY_SITES,
        edge_mm=rng.uniform(0.5, 4),
        roughness=rng.uniform(0, 0.12),
        signal_loss=min(rng.uniform(0.85, 1.3), 1),
        pile_up=rng.uniform(0, 1) * (rng.random() < 0.5),
    )

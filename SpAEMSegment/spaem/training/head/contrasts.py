"""Random signal intensities for each material, within the range of each MRI contrast.

The ranges are wide, because the networks are not given the contrast and must not depend on one scanner.
"""

from typing import NamedTuple

import numpy as np

from spaem.training.head.labelmaps import MATERIALS

_CONTRAST_PROBABILITIES = {
    "t1": 0.39, "gadolinium": 0.12, "mp2rage": 0.07, "t2": 0.16, "flair": 0.16, "pd": 0.07, "any": 0.03,
}  # fmt: skip
_INTENSITY_RANGES = {
    #                     t1          t2           flair        pd
    "Cortex":       ((0.45, 0.88), (1.15, 1.9), (1.08, 1.5), (1.06, 1.4)),
    "Lesion":       ((0.40, 0.85), (1.4, 2.6), (1.35, 2.3), (1.2, 1.6)),
    "Soft tissue":  ((0.30, 0.9), (0.25, 1.1), (0.3, 1.1), (0.6, 1.3)),
    "Fat":          ((0.50, 2.8), (0.4, 3.0), (0.3, 2.4), (0.6, 1.9)),
    "Skin":         ((0.20, 1.2), (0.2, 1.5), (0.2, 1.3), (0.4, 1.4)),
    "Bone":         ((0.02, 0.3), (0.02, 0.35), (0.02, 0.3), (0.02, 0.4)),
    "Marrow":       ((0.15, 1.6), (0.2, 1.7), (0.15, 1.4), (0.2, 1.4)),
    "Mucosa":       ((0.20, 0.9), (0.5, 2.5), (0.4, 1.6), (0.6, 1.4)),
    "Vein":         ((0.15, 0.8), (0.05, 1.2), (0.05, 0.9), (0.1, 1.3)),
    "Artery":       ((0.10, 1.3), (0.05, 1.0), (0.05, 0.9), (0.1, 1.2)),
    "Choroid plexus": ((0.25, 0.75), (1.2, 2.6), (0.4, 1.5), (1.0, 1.4)),
}  # fmt: skip
"""Relative to white matter."""
_CSF_TO_CORTEX_RATIOS = ((0.08, 0.62), (1.35, 2.6), (0.03, 0.45), (0.75, 1.3))
_MYELINATION_RANGES = {
    "Cerebellar cortex": (-0.15, 0.35), "Thalamus": (0.2, 0.75), "Caudate": (-0.05, 0.45), "Putamen": (0.15, 0.7),
    "Pallidum": (0.6, 1.1), "Hippocampus": (-0.2, 0.25), "Amygdala": (-0.2, 0.25), "Accumbens": (-0.1, 0.3),
    "Cerebellar white matter": (0.7, 1.1), "Ventral diencephalon": (0.65, 1.05), "Brainstem": (0.6, 1.1),
    "Nerve": (0.3, 1.0), "Perinuclear white matter": (0.55, 1.05), "Claustrum": (0.35, 1.0),
}  # fmt: skip
"""The intensity of a material on a scale from cortex (0) to white matter (1)."""
_MAX_IRON_SHIFTS = {"Pallidum": 1.0, "Putamen": 0.6, "Ventral diencephalon": 0.2}
"""The darkening by iron in T2 and FLAIR, on the same scale."""
_FLUIDS = ("CSF", "Outer CSF", "Spinal CSF", "Lateral ventricle", "Third ventricle", "Fourth ventricle", "Eye")
_ENHANCING = ("Vein", "Artery", "Choroid plexus", "Mucosa")
_HETEROGENEOUS = ("Soft tissue", "Fat", "Skin", "Marrow", "Mucosa", "Bone", "Vein")


class Contrast(NamedTuple):
    """Each field is (materials,), in units of the white matter's intensity.

    `drifts` scales a smooth random field, `patches` a sparse one, and `noise` white noise in voxels of 2 mm.
    """

    means: np.ndarray
    drifts: np.ndarray
    patches: np.ndarray
    noise: np.ndarray


def draw_contrast(rng: np.random.Generator) -> Contrast:
    """Return the intensities of one synthetic scan."""
    weighting = str(rng.choice(list(_CONTRAST_PROBABILITIES), p=list(_CONTRAST_PROBABILITIES.values())))
    levels = _draw_means(weighting, rng)
    means = np.array([max(levels[name], 0) for name in MATERIALS])
    grey, fluid = levels["Cortex"], levels["CSF"]

    drifts = abs(1 - grey) * rng.uniform(0.03, 0.2, len(means))
    drifts[_get_indices("Thalamus", "Lateral thalamus", "Lesion", "Hippocampus", "Claustrum")] *= 1.5
    drifts[_get_indices("CSF", "Outer CSF", "Dura")] = abs(grey - fluid) * rng.uniform(0, 0.25)
    drifts[MATERIALS["Outside"]] = 0
    patches, noise = np.zeros((2, len(means)))
    heterogeneous = _get_indices(*_HETEROGENEOUS)
    patches[heterogeneous] = rng.uniform(-0.7, 0.7, len(heterogeneous)) * means[heterogeneous]
    drifts[heterogeneous] = rng.uniform(0, 0.3, len(heterogeneous)) * means[heterogeneous]
    patches[MATERIALS["Soft tissue"]] = rng.uniform(0.2, 1) * (levels["Fat"] - levels["Soft tissue"])
    vessels = rng.uniform(0, 0.6) * (levels["Vein"] - fluid)
    patches[_get_indices("CSF", "Outer CSF")] = vessels * (0.7 if weighting == "gadolinium" else 0.4)
    # Enlarged perivascular spaces and the hippocampal sulcus are small, fluid-filled and normal.
    patches[_get_indices("Putamen", "Hippocampus")] = rng.uniform(0, 0.5, 2) ** 2 * (fluid - grey)
    if weighting == "mp2rage":
        # The uniform image is a ratio of two signals. Where both are noise, it is uniform over its whole range.
        background, bone_fraction = rng.uniform(0.5, 0.85), rng.uniform(0.3, 1)
        air, bone = _get_indices("Outside", "Bone")
        means[air], means[bone] = background, means[bone] + bone_fraction * (background - means[bone])
        noise[[air, bone]] = background * rng.uniform(0.1, 0.35) * np.array([1, bone_fraction])
    return Contrast(means, drifts, patches, noise)


def _draw_means(weighting: str, rng: np.random.Generator) -> dict[str, float]:
    column = {"t2": 1, "flair": 2, "pd": 3, "any": int(rng.integers(4))}.get(weighting, 0)
    means = {name: rng.uniform(*ranges[column]) for name, ranges in _INTENSITY_RANGES.items()}
    if weighting == "any":
        means = {name: value * np.exp(rng.normal(0, 0.35)) for name, value in means.items()}
    if weighting == "mp2rage":
        means |= {"Cortex": rng.uniform(0.42, 0.72), "Fat": rng.uniform(0.8, 1.4), "Marrow": rng.uniform(0.5, 1.3)}
    grey = means["Cortex"]
    fluid = grey * rng.uniform(*_CSF_TO_CORTEX_RATIOS[column])
    means |= {name: fluid * np.exp(rng.normal(0, 0.06)) for name in _FLUIDS}
    means |= {"Outside": 0.0, "White matter": 1.0, "Deep white matter": 1 + (1 - grey) * rng.uniform(-0.05, 0.35)}
    means["Periventricular white matter"] = means["Deep white matter"]
    for name, limits in _MYELINATION_RANGES.items():
        iron = rng.uniform(0, _MAX_IRON_SHIFTS.get(name, 0)) if column in (1, 2) else 0
        means[name] = grey + (1 - grey) * (rng.uniform(*limits) + iron)
    means["Lateral thalamus"] = means["Thalamus"] + rng.uniform(0, 0.65) * (1 - means["Thalamus"])
    means["Dura"] = fluid if rng.random() < 0.4 else rng.uniform(0.2, 0.9) * min(grey, 1.2)
    if weighting == "gadolinium":
        means |= {name: rng.uniform(0.9, 2.6) for name in _ENHANCING} | {"Dura": rng.uniform(0.3, 1.4)}
    return means


def _get_indices(*names: str) -> list[int]:
    return [MATERIALS[name] for name in names]

"""A synthetic head with a folded cortex, ventricles, nuclei, cerebellum, brainstem and skull, as MRI shows it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import InputError
from spaem.core.execution import parallel_map, split_range
from spaem.core.filters import apply_separable_filter, build_interpolation_matrix
from spaem.core.image import AXIAL, Image
from spaem.phantoms.brain_surfaces import Surfaces, compute_surfaces

_EXTENT = np.array([172.0, 216, 180])
_KNOT_MM = 2.0
_EDGE = 0.7
"""The width of a boundary, in voxels."""
_CORTEX_MM, _SKULL_MM, _FAT_MM = 3.3, 6.0, 4.5
_CROWN_MM = 11.0
_SULCUS_CLOSURE_MM = 0.3
"""The banks of a sulcus press together, and part only towards the surface."""
_NUCLEI_WHITENESS = 0.2
"""Myelin makes the deep nuclei look this much of the way from grey matter to white."""
# The signal of CSF, grey matter, white matter, skull, muscle and fat.
_SIGNALS = {
    "t1": (230, 690, 1000, 110, 620, 1300),
    "t2": (1000, 450, 310, 70, 200, 650),
    "pd": (1000, 890, 730, 100, 650, 950),
    "flair": (150, 1000, 780, 90, 500, 1000),
}


def brain_phantom(
    seed: int = 0,
    contrasts: Sequence[str] = ("t1",),
    *,
    spacing: ArrayLike = 1.0,
    whole_head: bool = True,
    bias: float = 0.3,
    noise: float = 0.03,
) -> tuple[list[Image], Image]:
    """One image for each contrast, and the true labels: 1 CSF, 2 grey matter, 3 white matter.

    `spacing` is in millimetres, one number or (slice, row, column). `bias` is the range of the gain within the brain:
    0.4 runs from 0.8 to 1.2. `noise` is Rician, as a share of the brightest tissue. A stripped head is 0 outside the
    brain. The anatomy depends on `seed` alone.
    """
    if unknown := set(contrasts) - set(_SIGNALS):
        raise InputError(f"The phantom's contrasts are {', '.join(_SIGNALS)}, not {', '.join(sorted(unknown))}")
    steps = np.broadcast_to(np.asarray(spacing, float), 3)
    shape = np.maximum(np.rint(_EXTENT / steps), 1).astype(int)
    axes = [
        ((np.arange(size) - (size - 1) / 2) * step).astype(np.float32) for size, step in zip(shape, steps, strict=True)
    ]
    affine = np.eye(4)
    affine[:3, :3] = AXIAL * steps
    affine[:3, 3] = AXIAL @ [along[0] for along in axes]

    knots = [np.arange(-extent / 2, extent / 2 + 1, _KNOT_MM) for extent in _EXTENT]
    maps = np.array(compute_surfaces(knots, np.random.default_rng(seed)))
    linear = [
        build_interpolation_matrix((along - at[0]) / _KNOT_MM, len(at)) for along, at in zip(axes, knots, strict=True)
    ]
    labels, width = np.zeros(shape, np.uint8), _EDGE * steps.min()
    arrays = np.zeros((len(contrasts), *shape), np.float32)

    def draw(part: slice) -> None:
        near = linear[0][part].any(axis=0)
        within = _layers(
            Surfaces(*apply_separable_filter(maps[:, near], [linear[0][part][:, near], *linear[1:]])), width
        )
        # Each of the first six lies within the one before.
        labels[part] = sum((layer > 0.5).view(np.uint8) for layer in within[3:6])
        for array, contrast in zip(arrays, contrasts, strict=True):
            *tissues, skull, muscle, fat = _SIGNALS[contrast]
            changes = [
                *np.diff([0, fat, muscle, skull, *tissues]).tolist(),
                _NUCLEI_WHITENESS * (tissues[2] - tissues[1]),
            ]
            for layer, change in zip(within, changes, strict=True):
                array[part] += change * layer

    parallel_map(draw, split_range(shape[0], 4))
    brain, images = labels > 0, []
    for array, contrast in zip(arrays, contrasts, strict=True):
        rng = np.random.default_rng([seed, list(_SIGNALS).index(contrast)])
        gain = _random_field(rng, axes, width=70)
        low, high = gain[brain].min(), gain[brain].max()
        array *= np.maximum(1 + bias * ((gain - low) / (high - low) - 0.5), 0.2)
        for plane in array:
            real, imaginary = np.float32(1000 * noise) * rng.standard_normal((2, *plane.shape), np.float32)
            plane[:] = np.sqrt((plane + real) ** 2 + imaginary**2)
        stored = np.rint(array).astype(np.int16)
        images.append(
            Image(stored if whole_head else np.maximum(stored, 1) * brain, affine, f"the {contrast.upper()} phantom")
        )
    return images, Image(labels, affine, "the phantom's labels")


def _random_field(rng: np.random.Generator, axes: list[np.ndarray], width: float) -> np.ndarray:
    """Smooth noise of unit variance, which is the same function of position at any spacing."""
    knots = [np.arange(-extent / 2 - width, extent / 2 + 2 * width, width) for extent in _EXTENT]
    kernels = [np.exp(-0.5 * ((along[:, None] - at) / width) ** 2) for along, at in zip(axes, knots, strict=True)]
    kernels = [np.where(kernel > 1e-6, kernel, 0) / np.linalg.norm(kernel, axis=1, keepdims=True) for kernel in kernels]
    return apply_separable_filter(rng.standard_normal([len(at) for at in knots]), kernels)


def _layers(parts: Surfaces, width: float) -> list[np.ndarray]:
    """The share of each voxel within the fat, muscle, skull, CSF, grey and white matter, and in the deep nuclei."""
    sulci = np.abs(parts.folds) + _SULCUS_CLOSURE_MM + np.maximum(-parts.shallow, 0) * np.float32(0.7)
    # A smooth minimum, which rounds the crown of each gyrus.
    overlap = np.maximum(_CROWN_MM - np.abs(parts.cerebrum - sulci), 0)
    cerebrum = np.minimum(parts.cerebrum, sulci) - overlap**2 / np.float32(4 * _CROWN_MM)
    pia = np.max([cerebrum, parts.cerebellum, parts.stem, parts.limbic, parts.nuclei], axis=0)
    white = np.maximum(cerebrum - _CORTEX_MM, parts.stem)
    distances = (
        parts.skin,
        # Sheets of fat divide the muscles of the face and neck.
        np.minimum(parts.skin - _FAT_MM, np.abs(parts.folds) - 1 + np.maximum(parts.cranium + 2 * _SKULL_MM, 0)),
        parts.cranium + _SKULL_MM,
        parts.cranium,
        np.minimum(pia, -parts.ventricles),
        np.min([white, -parts.nuclei, -parts.limbic, -parts.ventricles], axis=0),
        np.minimum(parts.nuclei, -parts.ventricles),
    )
    return [np.clip(0.5 + distance / np.float32(width), 0, 1) for distance in distances]

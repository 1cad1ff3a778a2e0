"""The interface between the active shape model and a boundary detector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.image import Image
from spaem.shape.rays import Rays
from spaem.shape.sampler import RaySampler

OFFSET_COUNT = 17
_VOXEL_VARIANCE = 1e-3  # In squared half-widths: no boundary is located more precisely than a voxel.


@dataclass(frozen=True)
class Stage:
    """A level of the coarse-to-fine search.

    Along each ray it samples a profile of ± `profile_range`, and moves the surface by up to `search_range`. Both are in
    half-widths.
    """

    equator_ray_count: int
    search_range: float
    profile_range: float

    @property
    def offsets(self) -> np.ndarray:
        return np.linspace(-self.search_range, self.search_range, OFFSET_COUNT, dtype=np.float32)

    def compute_offset_moments(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean offset and its variance, from (..., offsets) `logits`."""
        probabilities = softmax(logits)
        mean = probabilities @ self.offsets
        return mean, probabilities @ self.offsets**2 - mean**2 + _VOXEL_VARIANCE


LOCATE, WIDE, FINE = STAGES = Stage(20, 0.8, 1.2), Stage(36, 0.56, 0.85), Stage(36, 0.32, 0.55)


def softmax(logits: np.ndarray) -> np.ndarray:
    # Clipping replaces the subtraction of each row's maximum, which is slow on short rows.
    weights = np.exp(np.clip(logits, -30, 30))
    return weights / (weights @ np.ones(weights.shape[-1], weights.dtype))[..., None]


@dataclass(frozen=True, eq=False)
class UserConstraints:
    """What the detector is told of the user's input: whether the box is the user's."""

    has_box: bool = False


@dataclass(frozen=True, eq=False)
class Surfaces:
    """Candidate surfaces, as (surfaces, rays) `radii` in `boxes`, with the model's `mean` radii and `mean_box`."""

    rays: Rays
    boxes: BoundingBox
    radii: np.ndarray
    mean: np.ndarray
    mean_box: BoundingBox
    constraints: UserConstraints
    is_sagittal: bool = False
    """Whether they lie in a sagittal frame, whose last axis runs along the organ."""


@dataclass(frozen=True, eq=False)
class Detection:
    """The (surfaces, rays, offsets) `logits` of the boundary's position, and each surface's expected `dice`."""

    logits: np.ndarray
    dice: np.ndarray


class BoundaryDetector(Protocol):
    """A prior's header names its detector type, so a new type needs only an entry in `spaem.model.detectors`."""

    name: ClassVar[str]
    supports_sagittal: ClassVar[bool]

    def create_sampler(self, scan: Image, voxel_mm: float) -> RaySampler:
        """Return the local `scan` as this detector reads it, at voxels of `voxel_mm`."""

    def detect(self, stage: Stage, sampler: RaySampler, surfaces: Surfaces) -> Detection: ...

    def select_member(self, fold: int) -> Self:
        """Return the ensemble member that was trained without the cases of `fold`, modulo the number of folds."""

    def serialize(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return its entries in a prior's header, and its arrays."""

    @classmethod
    def deserialize(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Raises `ValueError` if `header` and `arrays` are inconsistent."""

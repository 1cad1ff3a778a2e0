"""ξ from a segmentation network alone, and the parts of that which the shape-model source shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.errors import FlagCode
from spaem.core.execution import ProgressCallback
from spaem.core.filters import gaussian_blur
from spaem.core.image import Image
from spaem.core.morphology import dilate_mask, label_connected_components
from spaem.core.resample import resample
from spaem.editing.constraints import get_finest_spacing
from spaem.em.atlas import Atlas
from spaem.outline.calibration import Calibration, SourceEvidence
from spaem.outline.spatial_prior import (
    PROBIT_SLOPE,
    Prompts,
    SurfacePrior,
    compute_field_box,
    create_working_grid,
    to_signed_distance,
)
from spaem.preprocessing.scan import Scan

LOOSE_BOX_RATIO = 0.75
"""If the organ's linear size is under this fraction of the box's, the faces were not meant to touch it."""
_MIN_RIVAL_MASS = 0.3  # Of the best candidate's summed probability.
_MIN_PROBABILITY = 1e-4


@dataclass(frozen=True, eq=False)
class Candidate:
    """One connected component of a network's output: its `logits` on the network's grid, and its bounding `box`.

    `certainty` is the Dice that the network expects of it, and `mass` is its summed probability.
    """

    logits: Image
    box: BoundingBox
    certainty: float
    mass: float

    def estimate_boundary_std(self, distance: Image) -> np.ndarray:
        """Return the (z, y, x) standard deviation, in millimetres, that the logits' slope across `distance` implies."""
        voxel_mm, depth = get_finest_spacing(distance), np.abs(distance.array)
        band = depth < 3 * voxel_mm
        terms = np.array([depth * band, np.abs(resample(self.logits, distance)) * band])
        terms += 1e-3 * terms.mean(axis=(1, 2, 3), keepdims=True) + 1e-9
        depths, logits = gaussian_blur(terms, 3 * voxel_mm / distance.spacing)
        return (PROBIT_SLOPE * depths / logits).clip(voxel_mm / 2, self.box.half_widths.mean() / 2)


def find_candidates(probability: Image, box: BoundingBox | None = None) -> list[Candidate]:
    """Return the organ's plausible components, the most probable first. With a `box`, only those centred in it."""
    array = probability.array.astype(np.float32).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    peak = array.max()
    component_map = label_connected_components(array > peak / 2)[0]
    masses = np.bincount(component_map.ravel(), array.ravel())[1:]
    candidates: list[Candidate] = []
    for index in np.argsort(-masses, kind="stable"):
        if candidates and masses[index] < _MIN_RIVAL_MASS * candidates[0].mass:
            break
        component = component_map == index + 1
        component_box = compute_field_box(probability.with_array(component - 0.5))
        if box and np.linalg.norm(box.to_normalized(component_box.centre)) > 1:
            continue
        values = array * (dilate_mask(component, 3) & (component | (component_map == 0)))
        # A network that is nowhere sure still gives an outline, which the confidence model then rejects.
        scaled = (values / peak).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        logits = probability.with_array(np.log(scaled / (1 - scaled)))
        certainty = float(np.square(values).sum() / values.sum())
        candidates.append(Candidate(logits, component_box, certainty, float(masses[index])))
    return candidates


def compute_size_ratio(box: BoundingBox, reference: BoundingBox, is_2d: bool) -> float:
    """Return the geometric mean, over the axes, of the size of `box` relative to `reference`."""
    return float(np.exp(np.log((box.half_widths / reference.half_widths)[int(is_2d) :]).mean()))


@dataclass(frozen=True, eq=False)
class NetworkSource:
    """`predict` returns one probability image for each of `classes`, on one axis-aligned grid in local coordinates.

    The organ is the union of the classes. `mean_half_widths` are the training organs', in millimetres, if known.
    """

    name: str
    classes: dict[int, str]
    predict: Callable[[Scan, Prompts], Sequence[Image]]
    calibration: Calibration = field(default_factory=Calibration)
    uses_points: bool = False
    mean_half_widths: tuple[float, float, float] | None = None

    def estimate(self, scan: Scan, prompts: Prompts, progress: ProgressCallback) -> SurfacePrior:
        progress(0, "Finding the gland")
        images, box = self.predict(scan, prompts), prompts.box
        parts = Atlas(np.array([image.array for image in images], np.float32), images[0].affine, self.name)
        candidates = find_candidates(parts.get_foreground(), box)
        candidate = candidates[0] if candidates or not box else _create_ellipsoid(box, scan)
        distance = to_signed_distance(candidate.logits, create_working_grid(scan, candidate.box))
        is_loose = bool(box and compute_size_ratio(candidate.box, box, scan.coarse.is_2d) < LOOSE_BOX_RATIO)
        evidence = SourceEvidence(
            certainty=candidate.certainty,
            log_size_ratios=np.log(candidate.box.half_widths / (self.mean_half_widths or candidate.box.half_widths)),
            has_box=bool(box and candidates) and not is_loose,
            has_rival=not box and len(candidates) > 1 and candidates[1].mass > candidate.mass / 2,
        )
        return SurfacePrior(
            scan,
            self.name,
            self.classes,
            distance,
            candidate.estimate_boundary_std(distance),
            self.calibration,
            evidence,
            parts if len(images) > 1 else None,
            (FlagCode.LOOSE_BOX.create_flag(),) if is_loose else (),
        )


def _create_ellipsoid(box: BoundingBox, scan: Scan) -> Candidate:
    """Return the ellipsoid that fills `box`, with no certainty: a start for points where the network finds nothing."""
    grid = create_working_grid(scan, box)
    radii = np.linalg.norm(box.to_normalized(grid.to_ras(np.moveaxis(np.indices(grid.shape), 0, -1))), axis=-1)
    return Candidate(grid.with_array((10 * (1 - radii)).astype(np.float32)), box, 0, 0)

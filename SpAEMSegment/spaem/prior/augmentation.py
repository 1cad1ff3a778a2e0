"""Augmentation for the boundary detector: random anatomy, sweep lengths, gains and start boxes from a few cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from spaem.core.bounding_box import BoundingBox
from spaem.core.filters import gaussian_blur
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.prior.clutter import Clutter
from spaem.shape.detector import LOCATE, Stage
from spaem.shape.model import MIN_RADIUS, ShapeModel
from spaem.shape.rays import Rays, compute_gaussian_kernel
from spaem.shape.sampler import BRIGHTNESS_ZERO, IN_SCAN, SPARE, RaySampler

# Standard deviations of the anatomy's changes: of log size, of log proportions, of the shears, of the roll around
# the probe in radians, and of each region's radii. The shears leave the slices almost as they are.
_SIZE_STD, _PROPORTION_STD, _ROLL_STD, _WARP_STD = 0.14, 0.1, 0.12, 0.1
_NON_ULTRASOUND_SIZE_STD = 0.24  # Outside ultrasound, no phantom has supplied the sizes that a few cases lack.
_SHEAR_STDS = ((0, 0.02, 0.02), (0.16, 0, 0.07), (0.1, 0.07, 0))
_MAX_HORN, _HORN_WIDTH = 0.45, 0.45  # Of the radius, and in radians.
_REVERSED_FRACTION = 0.25
_MAX_FRAME_OFFSETS = (0.5, 0.25)  # In half-widths, of a transverse and of a sagittal frame from the centre.

MAX_SWEEP_MARGIN_MM = 20.0
"""A training sweep extends past the gland by up to this distance."""
# The fractions of sweeps that hold only the outlined frames, as in archives, and that stop inside the gland.
# Each has its largest cut from an end, in half-lengths.
_TRIMMED_FRACTION, _MAX_TRIM = 0.25, 0.3
_TRUNCATED_FRACTION, _MAX_TRUNCATION = 0.08, 0.8

# The fractions of scans whose gain saturates or blacks out echoes, and the ranges of those levels.
_SATURATED_FRACTION, _SATURATION_LEVELS = 0.12, (BRIGHTNESS_ZERO - 25, BRIGHTNESS_ZERO + 20)
_BLACKED_FRACTION, _BLACKOUT_LEVELS = 0.12, (20, 70)
_BLACK_LEVEL = 20  # Darker voxels lie outside the fan, and get no clutter.

_FACE_ERRORS = (0.03, 0.08)  # A user's error at each face of a box, in half-widths.
_BOX_SCALE_ERROR = 0.1  # Of all faces together: some users draw well outside the organ, and some inside it.
_LOCATED_BOX_ERRORS = (0.03, 0.17)
_ERROR_BY_AXIS = np.array([1.4, 1, 0.9])  # The ends along the sweep are the least certain.
_RAY_SAMPLES = np.arange(0.025, 2.4, 0.05, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class AugmentedSampler(RaySampler):
    """A sampler of a transformed scan, with the organ's coverage of each voxel in the spare byte.

    `linear_transform` maps its coordinates to the scan's, `warp` scales the rays of each region, the sweep is cropped
    to `ends` (in mm along its first axis), and brightness is clipped to `window`.
    """

    linear_transform: np.ndarray = field(default_factory=lambda: np.eye(3))
    warp: np.ndarray | None = None
    ends: tuple[float, float] | None = None
    clutter: Clutter | None = None
    window: tuple[float, float] | None = None

    @classmethod
    def from_sampler(cls, sampler: RaySampler, organ: Image, margin_mm: float) -> "AugmentedSampler":
        """Both ends are extended by `margin_mm` of reflected slices without the organ."""
        inner = sampler.grid.cropped(np.s_[1:-1, 1:-1, 1:-1])
        pad_count = 0 if inner.is_2d else round(margin_mm / inner.spacing[0])
        packed = np.pad(inner.array, [(pad_count, pad_count), (0, 0), (0, 0)], mode="symmetric")
        packed[..., None].view(np.uint8)[pad_count : len(packed) - pad_count, ..., SPARE] = (
            resample(organ, inner) * 255.4
        )
        affine = inner.affine.copy()
        affine[:3, 3] = inner.to_ras([-pad_count - 1, -1, -1])
        return cls(Image(np.pad(packed, 1), affine), ends=tuple(inner.corners[[0, -1], 0]) if pad_count else None)

    def measure_organ_radii(self, boxes: BoundingBox, rays: Rays) -> np.ndarray:
        """Return the (boxes, rays) length of each ray inside the organ, in half-widths."""
        inside = self._gather_voxels(self._compute_indices(boxes, rays, _RAY_SAMPLES))[..., SPARE].astype(np.float32)
        return inside @ np.full(len(_RAY_SAMPLES), (_RAY_SAMPLES[1] - _RAY_SAMPLES[0]) / 255, np.float32)

    def is_outside_scan(self, boxes: BoundingBox, rays: Rays, radii: np.ndarray) -> np.ndarray:
        """Return, as (boxes, rays), whether each ray has left the scan at its radius."""
        return self._gather_voxels(self._compute_indices(boxes, rays, radii[..., None]))[..., 0, IN_SCAN] == 0

    def _read_channels(self, indices: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        in_scan, (brightness, texture) = super()._read_channels(indices)
        if self.clutter:
            added = self.clutter.sample(indices) * (brightness > _BLACK_LEVEL)[..., None]
            brightness, texture = np.maximum(brightness + added[..., 0], 0), np.maximum(texture + added[..., 1], 0)
        if self.window:
            low, high = self.window
            texture *= np.clip(0.5 + np.minimum(brightness - low, high - brightness) / 30, 0.1, 1)
            brightness = (brightness.clip(low, high) - low) * (high / (high - low))
        return in_scan, [brightness, texture]

    def _get_ray_vectors(self, boxes: BoundingBox, rays: Rays) -> tuple[np.ndarray, np.ndarray]:
        centres, vectors = super()._get_ray_vectors(boxes, rays)
        if self.warp is not None:
            vectors = vectors * (1 + rays.region_matrices[1] @ self.warp)[:, None]
        return centres @ self.linear_transform.T, vectors @ self.linear_transform.T

    def _compute_indices(self, boxes: BoundingBox, rays: Rays, radii: np.ndarray) -> list[np.ndarray]:
        z, y, x = super()._compute_indices(boxes, rays, radii)
        if self.ends is not None:
            low, high = ((np.array(self.ends) - self.grid.affine[0, 3]) / self.grid.affine[0, 0]).tolist()
            z *= (z >= round(low + 0.5)) & (z <= round(high - 0.5))
        return [z, y, x]


@dataclass(frozen=True, eq=False)
class TrainingCase:
    """A scan, the organ's box in it, and the fold that must not train on it.

    Only a sweep may be cropped or reversed, and only a symmetric organ may be mirrored.
    """

    sampler: AugmentedSampler
    box: BoundingBox
    fold: int
    is_sweep: bool
    is_symmetric: bool


def augment_case(
    case: TrainingCase, rays: Rays, model: ShapeModel, random: Generator
) -> tuple[AugmentedSampler, BoundingBox, BoundingBox]:
    """Return a random variant of `case`, the organ's bounding box in it, and the box that fits the mean shape."""
    scale = np.exp(
        random.normal(0, _SIZE_STD if case.is_sweep else _NON_ULTRASOUND_SIZE_STD)
        + random.normal(0, _PROPORTION_STD, 3)
    )
    shear = random.normal(0, _SHEAR_STDS)
    shear[[1, 2], [2, 1]] += random.normal(0, _ROLL_STD) * np.array([1, -1])
    mirrored = random.random(3) < [
        0.5 if model.is_sagittal else _REVERSED_FRACTION * case.is_sweep,
        0,
        0.5 * case.is_symmetric,
    ]
    centre, half_widths, ends = case.box.centre.copy(), case.box.half_widths, case.sampler.ends
    if rays.is_2d:
        normal = 2 * model.is_sagittal
        shear[normal] = 0
        centre[normal] += random.uniform(-1, 1) * _MAX_FRAME_OFFSETS[model.is_sagittal] * half_widths[normal]
    if case.is_sweep and (model.is_sagittal or not rays.is_2d):
        ends = _sample_sweep_ends(case.box, random)
    transform, half_widths = (np.eye(3) + shear) * np.where(mirrored, -scale, scale), half_widths / scale
    if model.is_sagittal:
        transform, half_widths = transform[:, ::-1], half_widths[::-1]
    warp = random.normal(0, _WARP_STD, len(rays.region_matrices[0])).astype(np.float32)
    if case.is_sweep:
        warp -= _sample_horn_warp(rays, random)
    window = _sample_gain_window(random) if case.is_sweep else None
    sampler = replace(
        case.sampler,
        linear_transform=transform,
        warp=warp,
        ends=ends,
        clutter=Clutter.from_random(random),
        window=window,
    )

    box = BoundingBox(np.linalg.solve(transform, centre), half_widths)
    radii = np.maximum(sampler.measure_organ_radii(box[None], rays)[0], MIN_RADIUS)
    return (
        sampler,
        rays.compute_bounding_box(box, radii),
        rays.fit_box(box, radii, model.resample_to_rays(rays)[0]),
    )


def _sample_horn_warp(rays: Rays, random: Generator) -> np.ndarray:
    """Return a per-region stretch on one side of the probe, around which a gland may wrap."""
    side = random.uniform(0, 2 * np.pi)
    direction = np.array([[np.cos(side), 1, np.sin(side)]]) / np.sqrt(2)
    weights = rays.region_matrices[0] @ compute_gaussian_kernel(rays.directions, direction, _HORN_WIDTH)[:, 0]
    return (_MAX_HORN * random.random() ** 2 * weights).astype(np.float32)


def _sample_sweep_ends(box: BoundingBox, random: Generator) -> tuple[float, float]:
    draw, half_length = random.random(), box.half_widths[0]
    margins = random.uniform(-0.1 * MAX_SWEEP_MARGIN_MM, MAX_SWEEP_MARGIN_MM, 2).clip(0)
    if draw < _TRIMMED_FRACTION:
        margins = -_MAX_TRIM * half_length * random.random(2) ** 1.5
    elif draw < _TRIMMED_FRACTION + _TRUNCATED_FRACTION:
        margins[random.integers(2)] = -_MAX_TRUNCATION * half_length * random.random()
    return box.centre[0] - half_length - margins[0], box.centre[0] + half_length + margins[1]


def _sample_gain_window(random: Generator) -> tuple[float, float] | None:
    draw = random.random()
    if draw < _SATURATED_FRACTION:
        return 0, random.uniform(*_SATURATION_LEVELS)
    return (random.uniform(*_BLACKOUT_LEVELS), 255) if draw < _SATURATED_FRACTION + _BLACKED_FRACTION else None


def sample_user_box(box: BoundingBox, random: Generator) -> BoundingBox:
    """Return `box` with the errors of one that a user draws."""
    faces = random.normal(0, random.uniform(*_FACE_ERRORS), (2, 3)) + np.array([[-1], [1]])
    return BoundingBox.from_corners(*box.to_millimetres(faces * np.exp(random.normal(0, _BOX_SCALE_ERROR))))


def sample_search_box(fitted: BoundingBox, mean_box: BoundingBox, stage: Stage, random: Generator) -> BoundingBox:
    """Return a box as the search meets it: in the first stage anywhere and near the mean size, later accurate."""
    if stage is LOCATE:
        shift, stretch = np.full(3, 0.05 + 0.9 * random.random() ** 2.5), np.full(3, 0.2)
        shrinkage = np.clip(random.uniform(-0.5, 1.5), 0, 1)
    else:
        shift = stretch = random.uniform(*_LOCATED_BOX_ERRORS) * _ERROR_BY_AXIS
        shrinkage = 0.1
    half_widths = fitted.half_widths * (mean_box.half_widths / fitted.half_widths) ** shrinkage
    half_widths *= np.exp(random.normal(0, stretch))
    return BoundingBox(fitted.centre + half_widths * random.normal(0, shift), half_widths)


def sample_negative(
    sampler: AugmentedSampler, box: BoundingBox, empty_scans: Sequence[RaySampler], random: Generator
) -> tuple[AugmentedSampler, BoundingBox]:
    """Return a scan and a box with no organ: one of the `empty_scans`, or this one rotated by quarter turns."""
    if random.random() < 0.6:
        negative = AugmentedSampler(empty_scans[int(random.integers(len(empty_scans)))].grid, clutter=sampler.clutter)
        shift = box.half_widths * random.normal(0, 0.4, 3) * (np.array(negative.grid.shape) > 3)
        return negative, BoundingBox(negative.grid.centre + shift, box.half_widths)
    rotation = np.linalg.matrix_power(np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]), random.integers(1, 4))
    return replace(sampler, linear_transform=sampler.linear_transform @ rotation), BoundingBox(
        rotation.T @ box.centre, box.half_widths
    )


def create_noise_scans(scans: Sequence[Image]) -> list[Image]:
    """Return noise images at several scales. Most keep a real scan's fan and the tissue along its edge."""
    random = np.random.default_rng(0)
    result = []
    for index, scan in enumerate(scans):
        field = gaussian_blur(random.standard_normal(scan.shape, np.float32), (0.4, 1, 3)[index % 3] / scan.spacing)
        noise = 0.6 * np.exp(random.uniform(0.15, 0.5) * field / field.std())
        inner = gaussian_blur(scan.array > 0, 3 / scan.spacing) ** 8 if index % 4 else 1
        result.append(scan.with_array(inner * noise + (1 - inner) * scan.array))
    return result

"""Batches of synthetic MRI on the training device: warped labelmaps, rendered in random contrasts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from spaem.networks.head.architecture import VOXEL_MM
from spaem.networks.head.structures import CSF, STRUCTURE_TISSUES, WHITE
from spaem.training.head.abnormalities import SITE_MATERIALS, Abnormality, draw_abnormality
from spaem.training.head.contrasts import draw_contrast
from spaem.training.head.labelmaps import LEFT, MATERIAL_STRUCTURES, MATERIALS, RIGHT, MaterialMap
from spaem.training.head.scanner import Scanner
from spaem.training.loop import DEVICE
from spaem.training.sampler import to_tensor

_SITE_COUNT, _SITE_CANDIDATE_COUNT = 512, 4
_ROTATION_STD_DEGREES = np.array([7, 6, 13])
"""Of yaw, roll and pitch. A quarter of the heads have twice as much."""
_CROP_CENTRE_MM, _MAX_SHIFT_MM = (5, 0, 0), 36
"""An image's centre lies within the second distance of the first position, which is relative to the thalami."""
_TRUNCATION_PROBABILITY, _NON_HEAD_PROBABILITY = 0.22, 0.015
_SCALE_RANGE = (0.86, 1.14)
_VENTRICLE_CENTRE_MM, _VENTRICLE_RADII_MM = (16, 0, 0), (20, 36, 24)
_MATERIAL_TISSUES = np.array(STRUCTURE_TISSUES)[MATERIAL_STRUCTURES]
_STRIPPING_VARIANTS = (
    ((), ("Dura", "Outer CSF", "CSF")), ((), ("Dura", "Outer CSF")), ((), ("Dura",)), (("Vein", "Artery"), ()),
    (("Vein", "Bone"), ()),
)  # fmt: skip
"""From tight to loose: the extracranial materials that brain extraction keeps, and the intracranial ones it removes."""


@dataclass(frozen=True, eq=False)
class Batch:
    """`image` and `abnormal`, a fraction, are (batch, k, j, i).

    `codes` is (batch, 8, k, j, i): the material and side at eight points in each voxel, as if the head were healthy.
    `thalamus_distance_mm` is (batch, k, j, i), for weighting the loss.
    """

    image: Tensor
    codes: Tensor
    abnormal: Tensor
    thalamus_distance_mm: Tensor


class HeadSynthesizer:
    """Parameters that need branches are drawn `pool_size` times on the host, and each batch picks among them."""

    def __init__(
        self,
        heads: Sequence[MaterialMap],
        shape: tuple[int, int, int],
        batch_size: int,
        abnormal_probability: float,
        pool_size: int = 3000,
    ) -> None:
        self._batch_size = batch_size
        self._scanner = Scanner(shape, batch_size)
        rng = np.random.default_rng(torch.initial_seed())
        self._codes = torch.from_numpy(np.concatenate([head.codes.ravel() for head in heads])).to(DEVICE)
        self._starts = torch.tensor(
            [0, *accumulate(head.codes.size for head in heads)], dtype=torch.int32, device=DEVICE
        )
        self._shapes = to_tensor([head.codes.shape for head in heads]).int()
        self._centres = to_tensor([head.centre for head in heads])
        self._sites = to_tensor([_draw_sites(head, rng) for head in heads]).flatten(0, 2)
        self._contrasts = to_tensor([draw_contrast(rng) for _ in range(pool_size)])
        self._abnormalities = to_tensor([draw_abnormality(rng, abnormal_probability) for _ in range(pool_size)])
        self._matrices, self._ellipsoids = (
            to_tensor(_draw_matrices(pool_size, rng)),
            to_tensor(_draw_ellipsoids(pool_size, rng)),
        )
        self._crop_centre, self._ventricle_centre, self._ventricle_radii = to_tensor(
            [_CROP_CENTRE_MM, _VENTRICLE_CENTRE_MM, _VENTRICLE_RADII_MM]
        ).view(3, 3, 1, 1, 1)
        self._tissues = to_tensor(_MATERIAL_TISSUES).byte()
        self._kept_materials = to_tensor(
            [(_MATERIAL_TISSUES > 0) & ~_mark(removed) | _mark(kept) for kept, removed in _STRIPPING_VARIANTS]
        )
        self._lesion_thresholds = to_tensor(
            np.select([_mark(["Periventricular white matter"]), _mark(["Deep white matter"])], [-1, 0], np.inf)
        )

    def draw_batch(self) -> Batch:
        scanner = self._scanner
        head_indices = torch.randint(len(self._centres), (self._batch_size,), device=DEVICE)
        abnormality = Abnormality[Tensor]._make(self._pick(self._abnormalities).T[..., None, None, None])
        points, is_mirrored = self._draw_points()
        distance, points = self._insert_abnormality(points, head_indices, abnormality)
        codes = self._add_white_matter_lesions(self._sample_codes(points, head_indices))
        materials = (codes & (LEFT - 1)).long()
        contrast = self._pick(self._contrasts)
        image = self._render_tissues(materials, contrast)
        image, abnormal = self._render_abnormality(image, materials, contrast[:, 0], distance, abnormality)
        image, is_head = self._replace_with_non_head(image)
        image = scanner.acquire_image(image)
        image = scanner.normalize_intensity(image, (self._tissues[materials[:, 0]] > 0) & is_head)
        gain = self._draw_stripping(materials) * scanner.draw_field_of_view(_TRUNCATION_PROBABILITY)
        gain = gain * scanner.draw_field_of_view(_TRUNCATION_PROBABILITY / 2)
        is_labelled = (gain > 0) & is_head
        codes = torch.where(is_mirrored & (codes >= LEFT), codes ^ (LEFT | RIGHT), codes) * is_labelled[:, None]
        return Batch(image * gain, codes, abnormal * is_labelled, _compute_norm(points))

    def _pick(self, pool: Tensor) -> Tensor:
        return pool[torch.randint(len(pool), (self._batch_size,), device=DEVICE)]

    def _draw_points(self) -> tuple[Tensor, Tensor]:
        """Return each voxel's (batch, 3, k, j, i) position from the thalami, and which images are mirrored."""
        scanner, shift = self._scanner, _MAX_SHIFT_MM
        points = (
            scanner.points + self._crop_centre + torch.stack([scanner.draw_uniform(-shift, shift) for _ in range(3)], 1)
        )
        matrices = self._pick(self._matrices)
        points = _transform(matrices, points)
        offsets = points - self._ventricle_centre
        dilation = scanner.draw_uniform(0, 0.45) * scanner.draw_condition(0.2)
        dilation = dilation * (-0.5 * (offsets / self._ventricle_radii).square().sum(dim=1)).exp()
        points = points - dilation[:, None] * offsets
        points = points + scanner.draw_vector_field(26, 2.2)
        points = points + scanner.draw_vector_field(11, 0.6)
        return points, (matrices[:, 2, 2] < 0).view(-1, 1, 1, 1, 1)

    def _insert_abnormality(
        self, points: Tensor, head_indices: Tensor, abnormality: Abnormality[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return each voxel's distance from the abnormality's centre, in radii, and `points` with its mass effect."""
        scanner = self._scanner
        groups = head_indices * len(SITE_MATERIALS) + abnormality.site_group.flatten().long()
        indices = torch.randint(_SITE_COUNT, (self._batch_size, _SITE_CANDIDATE_COUNT), device=DEVICE)
        candidates = self._sites[groups[:, None] * _SITE_COUNT + indices]
        # A site is redrawn if it lies outside the image, where it would teach nothing.
        gaps = (candidates[..., None] - points[:, None, :, ::4, ::4, ::4].flatten(3)).square().sum(dim=2).amin(dim=2)
        first_visible = gaps.clamp(min=(4 * VOXEL_MM) ** 2).argmin(dim=1)
        sites = candidates.gather(1, first_visible.view(-1, 1, 1).expand(-1, 1, 3)).view(-1, 3, 1, 1, 1)
        # The implant that causes a void lies on the skull, outside the brain.
        outwards = sites / _compute_norm(sites).clamp(min=1)[:, None]
        sites = (
            sites + outwards * (abnormality.signal_loss * abnormality.radius_mm * scanner.draw_uniform(0, 0.7))[:, None]
        )
        offsets = points - sites
        distance = _compute_norm(_transform(self._pick(self._ellipsoids), offsets)) / abnormality.radius_mm
        points = points - (abnormality.mass_effect * (-0.5 * distance.square()).exp())[:, None] * offsets
        field = scanner.draw_field(20) + scanner.draw_uniform(0, 0.7) * scanner.draw_field(8)
        return distance * (abnormality.roughness * field).exp(), points

    def _sample_codes(self, points: Tensor, head_indices: Tensor) -> Tensor:
        """Return the (batch, 8, k, j, i) codes at the centres of each voxel's octants."""
        shapes = self._shapes[head_indices][..., None, None, None]
        positions = points + self._centres[head_indices][..., None, None, None] + 0.5
        step = VOXEL_MM / 4
        pairs = torch.stack([positions - step, positions + step], dim=2).int().clamp(min=0)
        k, j, i = torch.minimum(pairs, shapes[:, :, None] - 1).unbind(1)
        slices = k * (shapes[:, 1:2] * shapes[:, 2:]) + self._starts[head_indices].view(-1, 1, 1, 1, 1)
        rows = (slices[:, :, None] + (j * shapes[:, 2:])[:, None]).flatten(1, 2)
        indices = (rows[:, :, None] + i[:, None]).flatten(1, 2)
        return self._codes.index_select(0, indices.flatten()).view(indices.shape)

    def _add_white_matter_lesions(self, codes: Tensor) -> Tensor:
        """Add the lesions of age and multiple sclerosis, which are white matter and not abnormal tissue."""
        scanner = self._scanner
        field = scanner.draw_texture(5, 13)
        field = field + 0.5 * scanner.draw_field(40) - scanner.draw_uniform(0.7, 2.6)
        field = field.masked_fill(~scanner.draw_condition(0.35), -100)
        is_lesion = field[:, None] > self._lesion_thresholds[(codes & (LEFT - 1)).int()]
        return torch.where(is_lesion, codes & (LEFT | RIGHT) | MATERIALS["Lesion"], codes)

    def _render_tissues(self, materials: Tensor, contrast: Tensor) -> Tensor:
        scanner, (means, drifts, patches, noise) = self._scanner, contrast.unbind(1)
        drift, patch = scanner.draw_texture(4, 16), scanner.draw_texture(3, 10)
        image = _look_up(means, materials).mean(dim=1) + _look_up(drifts, materials[:, 0]) * drift
        image = image + _look_up(patches, materials[:, -1]) * (2 * patch - scanner.draw_uniform(0, 1.5)).clamp(0, 1)
        return image + _look_up(noise, materials[:, 0]) * torch.randn_like(image)

    def _render_abnormality(
        self, image: Tensor, materials: Tensor, means: Tensor, distance: Tensor, abnormality: Abnormality[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return `image` with the abnormality, and the fraction of each voxel that is abnormal."""
        scanner, corners = self._scanner, materials[:, ::7]
        lesion_level, fluid_level = (means[:, MATERIALS[name]].view(-1, 1, 1, 1) for name in ("Lesion", "CSF"))
        tissues = self._tissues[corners]
        intracranial, parenchyma, white, sulcal = (
            mask.float().mean(dim=1)
            for mask in (tissues > 0, tissues > CSF, tissues == WHITE, corners == MATERIALS["CSF"])
        )
        steepness = abnormality.radius_mm / abnormality.edge_mm
        texture, irregularity = scanner.draw_texture(5, 12), scanner.draw_texture(5, 12)
        irregular_distance = distance + abnormality.roughness * irregularity
        extent = ((1 - distance) * steepness).sigmoid()
        core = ((abnormality.core_radius - irregular_distance) * steepness).sigmoid() * (abnormality.core_radius > 0)
        oedema = ((abnormality.oedema_radius - irregular_distance) * abnormality.radius_mm).sigmoid() * (
            abnormality.oedema_radius > 0
        )
        margin_level = torch.lerp(lesion_level, fluid_level, abnormality.margin_fluid)
        margin_level = torch.lerp(margin_level, scanner.draw_uniform(1.1, 2.3), abnormality.margin_enhancement)
        level = torch.lerp(margin_level, torch.lerp(lesion_level, fluid_level, abnormality.core_fluid), core)
        replaced = torch.lerp(parenchyma, intracranial, abnormality.csf_opacity)
        image = image + (lesion_level - image) * oedema * white * scanner.draw_uniform(0.7, 1)
        image = image + (level * (1 + abnormality.texture * texture) - image) * extent * replaced * abnormality.opacity
        rim = (-(8 * (distance - 1.1)).square()).exp() * irregularity.clamp(0, 1.5)
        image = image * (1 - abnormality.signal_loss * extent) * (1 + abnormality.pile_up * rim)

        # Fluid that joins a ventricle leaves it a ventricle. Only solid tissue and voids hide one.
        is_solid = (abnormality.csf_opacity > 0) & (abnormality.core_radius < 0.8) | (abnormality.signal_loss > 0)
        support = torch.where(is_solid, intracranial, parenchyma + sulcal)
        abnormal = torch.maximum((distance < 1) * support, (oedema > 0.5) * white)
        return image, abnormal * (abnormality.opacity + abnormality.signal_loss > 0)

    def _replace_with_non_head(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Replace some images by random texture, so that other body parts get no cranium. Also return which remain."""
        scanner = self._scanner
        is_head = ~scanner.draw_condition(_NON_HEAD_PROBABILITY)
        field = scanner.draw_texture(12, 50)
        texture = (field * scanner.draw_uniform(0.5, 5)).tanh() + scanner.draw_uniform(0.2, 1.5)
        texture = texture * (scanner.draw_uniform(0, 0.5) * scanner.draw_field(6)).exp()
        return torch.where(is_head, image, texture), is_head

    def _draw_stripping(self, materials: Tensor) -> Tensor:
        """Return the (batch, k, j, i) gain of brain extraction, which is one in images that have none."""
        scanner = self._scanner
        kept = _look_up(self._pick(self._kept_materials), materials).mean(dim=1)
        sigma_mm = scanner.draw_uniform(0, 2.4) * scanner.draw_condition(0.6)
        kept = scanner.blur_image(kept, (sigma_mm / VOXEL_MM).clamp(min=0.1))
        gain = ((kept - scanner.draw_uniform(0.1, 0.4)) * scanner.draw_uniform(1.7, 4)).clamp(0, 1)
        return gain.masked_fill(~scanner.draw_condition(0.27), 1)


def _look_up(tables: Tensor, materials: Tensor) -> Tensor:
    """Index each image's row of the (batch, materials) `tables`."""
    return tables.gather(1, materials.flatten(1)).view(materials.shape)


def _transform(matrices: Tensor, points: Tensor) -> Tensor:
    """Multiply (batch, 3, k, j, i) `points` by (batch, 3, 3) `matrices`."""
    columns = matrices[..., None, None, None].unbind(2)
    return (columns[0] * points[:, :1]).addcmul(columns[1], points[:, 1:2]).addcmul(columns[2], points[:, 2:])


def _compute_norm(points: Tensor) -> Tensor:
    return points.square().sum(dim=1).sqrt()


def _mark(names: Iterable[str]) -> np.ndarray:
    """Return a (materials,) mask."""
    return np.isin(list(MATERIALS), list(names))


def _draw_sites(head: MaterialMap, rng: np.random.Generator) -> np.ndarray:
    """Return (site groups, `_SITE_COUNT`, 3) centres for abnormalities, in millimetres from the thalami."""
    materials = head.codes[::4, ::4, ::4] % LEFT
    candidates = (np.argwhere(_mark(names)[materials]) for names in SITE_MATERIALS)
    return np.array([4 * rng.choice(indices, _SITE_COUNT) - head.centre for indices in candidates])


def _draw_matrices(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (`count`, 3, 3) maps from an image to a head. In a mirrored one, the last diagonal element is negative."""
    degrees = rng.normal(0, _ROTATION_STD_DEGREES, (count, 3)) * (1 + (rng.random((count, 1)) < 0.25))
    shears = np.eye(3) + rng.normal(0, 0.035, (count, 3, 3))
    matrices = (
        Rotation.from_rotvec(np.radians(degrees)).as_matrix() @ shears / rng.uniform(*_SCALE_RANGE, (count, 1, 1))
    )
    matrices[:, 2] *= rng.choice([-1, 1], (count, 1))
    return matrices


def _draw_ellipsoids(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (`count`, 3, 3) maps from a randomly oriented ellipsoid to a sphere of the same volume."""
    log_scales = rng.normal(0, 0.25, (count, 3, 1))
    scales = np.exp(log_scales - log_scales.mean(axis=1, keepdims=True))
    return scales * Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix()

"""The volumes from which training batches are drawn: simulated sweeps and real micro-ultrasound stacks."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
from scipy import ndimage

from spaem.core.filters import downsample_image
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.networks.ultrasound import NetworkSpec, normalize_scan
from spaem.phantoms.ultrasound.gel import Gel, GelInclusion
from spaem.phantoms.ultrasound.gland import Gland
from spaem.phantoms.ultrasound.organs import Bladder, Kidney
from spaem.phantoms.ultrasound.sampling import ParameterSampler, PhantomSamplers
from spaem.phantoms.ultrasound.simulation import MediumFactory, draw_probe, simulate_sweep
from spaem.phantoms.ultrasound.tissue import Tissue
from spaem.preprocessing.intensity import compute_intensity_p90
from spaem.preprocessing.orientation import centre_on_origin, compute_mask_bounding_box
from spaem.preprocessing.scan import Scan
from spaem.training.ultrasound.anatomy import MriAnatomy, MriGland, MriTissue

ECHO_SCALE = 140
"""A source stores this multiple of the square root of the normalised echo."""
_SOURCE_SIZE_MM = np.array([112, 104, 128])
_SOURCE_SPACING = 0.8  # Of the network's voxel size: with linear interpolation, this approximates a block mean.
_FIRST_SEED = 3_000_000  # Far from the seeds of the demo, the samples and the tests, which must stay unseen.
_END_FIRE_PROBABILITY = 0.55
_MRI_PROBABILITY = 0.45
_MEDIAN_LOBE_PROBABILITY = 0.16
_GEL_CONTRASTS_DB = ((-16, -4), (4, 16), (16, 35))
_NOISE_PROBABILITY, _MAX_NOISE_STD = 0.35, 5  # Electronic noise, in grey levels.
_MICRO_PROBE_RADIUS_MM = 11.0


class Subject(IntEnum):
    """What a source shows. The first three are positive examples."""

    PHANTOM_PATIENT = 0
    REAL_PATIENT = 1
    TEST_OBJECT = 2
    NO_GLAND = 3
    BLADDER = 4
    KIDNEY = 5


_SUBJECT_PROBABILITIES = {
    Subject.PHANTOM_PATIENT: 0.81,
    Subject.TEST_OBJECT: 0.08,
    Subject.NO_GLAND: 0.04,
    Subject.BLADDER: 0.03,
    Subject.KIDNEY: 0.04,
}


@dataclass(frozen=True, eq=False)
class TrainingScan:
    """`echoes` with a 90th percentile of 1, and the mask of the `subject`'s `organ`, in local coordinates."""

    echoes: Image
    organ: Image
    subject: Subject
    is_end_fire: bool = False


@dataclass(frozen=True, eq=False)
class Source:
    """(2, k, j, i) uint8 echoes and labels on a grid centred on the organ, whose (3,) half-widths are in mm."""

    channels: np.ndarray
    half_widths: np.ndarray
    subject: Subject
    is_end_fire: bool


def get_source_spacing(spec: NetworkSpec) -> float:
    return _SOURCE_SPACING * spec.voxel_mm


def make_source(scan: TrainingScan, spec: NetworkSpec) -> Source:
    box, spacing = compute_mask_bounding_box(scan.organ), get_source_spacing(spec)
    shape = np.ceil(_SOURCE_SIZE_MM / spacing).astype(int)
    affine = np.diag([spacing, spacing, spacing, 1])
    affine[:3, 3] = box.centre - spacing * (shape - 1) / 2
    grid = Image(np.broadcast_to(False, tuple(shape)), affine)
    echoes = ECHO_SCALE * np.sqrt(resample(normalize_scan(scan.echoes, spacing), grid).clip(0))
    labels = 255 * (scan.subject <= Subject.TEST_OBJECT) * resample(downsample_image(scan.organ, spacing), grid)
    channels = np.rint([echoes, labels]).clip(0, 255).astype(np.uint8)
    return Source(channels, box.half_widths, scan.subject, scan.is_end_fire)


def simulate_sources(indices: range, mri_case: tuple[Image, Image] | None, spec: NetworkSpec) -> list[Source]:
    """Return the source of each phantom in `indices`. Some take their anatomy from `mri_case`, if there is one."""
    anatomy = MriAnatomy.from_scan(*mri_case) if mri_case else None
    return [make_source(simulate_training_scan(index, anatomy), spec) for index in indices]


def simulate_training_scan(index: int, anatomy: MriAnatomy | None) -> TrainingScan:
    samplers = PhantomSamplers.from_seed(_FIRST_SEED + index)
    draw = samplers.acquisition
    subject = Subject(draw.random.choice(list(_SUBJECT_PROBABILITIES), p=list(_SUBJECT_PROBABILITIES.values())))
    shape, make_medium = _draw_subject(subject, draw, samplers.anatomy, anatomy)
    pixel_mm = draw(0.7, 1.0)
    sweep = simulate_sweep(samplers, shape, make_medium, np.array([draw(1.2, 2.2), pixel_mm, pixel_mm]))
    echoes = sweep.image.array.astype(np.float32)
    if draw.draw_bernoulli(_NOISE_PROBABILITY):
        echoes += (echoes > 0) * draw(0, _MAX_NOISE_STD) * draw.random.standard_normal(echoes.shape, np.float32)
    scan = Scan.from_image(sweep.image.with_array(echoes.clip(0, 255)), True, "posterior")
    organ = scan.orientation.image_to_local(sweep.image.with_array(sweep.organ_mask.astype(np.float32)))
    return TrainingScan(scan.coarse, organ.to_canonical(np.eye(3)), subject, shape.probe.is_end_fire)


def _draw_subject(
    subject: Subject, draw: ParameterSampler, draw_shape: ParameterSampler, anatomy: MriAnatomy | None
) -> tuple[Gland, MediumFactory]:
    probe = draw_probe(draw_shape, draw.draw_bernoulli(_END_FIRE_PROBABILITY))
    if subject == Subject.TEST_OBJECT:
        shape_type = GelInclusion if draw.draw_bernoulli(0.6) else Gland
        contrast_db = draw(*_GEL_CONTRASTS_DB[draw.random.integers(len(_GEL_CONTRASTS_DB))])
        return shape_type(draw_shape, probe), partial(Gel, contrast_db=contrast_db)
    if subject in (Subject.BLADDER, Subject.KIDNEY):
        stretch = (draw(1, 1.6), draw(0.9, 1.2), draw(1, 1.6))
        return GelInclusion(draw_shape, probe, stretch), Bladder if subject == Subject.BLADDER else Kidney
    if subject == Subject.NO_GLAND:
        return Gland(draw_shape, probe), partial(Tissue, has_gland=False)
    uses_mri = draw.draw_bernoulli(_MRI_PROBABILITY)
    gland = MriGland(draw_shape, probe, anatomy) if anatomy and uses_mri else Gland(draw_shape, probe)
    if draw.draw_bernoulli(_MEDIAN_LOBE_PROBABILITY):
        gland.add_median_lobe(draw, min(draw(5, 16), 0.9 * gland.half_axes[1]))
    return gland, MriTissue if isinstance(gland, MriGland) else Tissue


def reconstruct_micro_ultrasound(image: Image, labels: Image) -> TrainingScan:
    """Return a rotational stack, with axes (frame, towards the probe, along the probe), as a Cartesian volume.

    The frames' angles were not published. The step is chosen so that the gland subtends a usual angle, which is
    accurate enough for a training image.
    """
    gland_frames = np.flatnonzero(labels.array.any(axis=(1, 2)))
    angle_step = math.radians(105) / len(gland_frames)
    row_mm, column_mm = image.spacing[1:]
    fan_radius = _MICRO_PROBE_RADIUS_MM + row_mm * image.shape[1]
    y, x = np.ix_(np.arange(fan_radius, 0, -row_mm), np.arange(-fan_radius, fan_radius, row_mm))
    indices = np.arctan2(x, y) / angle_step + gland_frames.mean(), (fan_radius - np.hypot(x, y)) / row_mm - 0.5

    def reconstruct(array: np.ndarray) -> Image:
        sections = [ndimage.map_coordinates(plane, indices, np.float32, order=1) for plane in array.transpose(2, 0, 1)]
        volume = Image(np.array(sections), np.eye(4))
        return centre_on_origin(volume, np.array([column_mm, row_mm, row_mm]) * volume.shape)

    echoes, gland = reconstruct(image.array), reconstruct((labels.array > 0).astype(np.float32))
    echoes = echoes.with_array(echoes.array / compute_intensity_p90(echoes.array))
    return TrainingScan(echoes, gland, Subject.REAL_PATIENT)

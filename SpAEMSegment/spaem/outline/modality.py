"""Stage 1, preprocessing: which kind of scan an image is, and its normalised form for that modality's model."""

from dataclasses import replace

import numpy as np

from spaem.core.errors import FlagCode, InputError, PriorModalityError
from spaem.core.image import Image
from spaem.core.modality import Modality
from spaem.core.sampling import subsample_voxels
from spaem.model import Prior
from spaem.networks.head.recognition import is_head
from spaem.outline.mri_source import CachedMriScan
from spaem.outline.settings import OutlineSettings
from spaem.preprocessing.fan import find_slice_axis
from spaem.preprocessing.mri import MriScan
from spaem.preprocessing.scan import Scan
from spaem.preprocessing.side_fire import SideFireFrames, SideFireScan

_SERIES_TYPES = {"ultrasound": Modality.ULTRASOUND, "MRI": Modality.MRI}
_MIN_MRI_FIELD_MM = 100.0  # Transrectal ultrasound is shallower than this, or has a black region around its fan.
_MIN_CROPPED_MRI_MM = 40.0
_MAX_MRI_BLACK_FRACTION = 0.05
_MAX_T2_PIXEL_MM = 1.6  # A thick-slice series with coarser pixels is a diffusion, perfusion or survey series.
_MIN_GLAND_SCORE = 0.5
_AIR_HU, _SOFT_TISSUE_HU = -500, (-150, 150)


def get_modality(scan: Scan) -> Modality:
    """Return the modality for which `scan` was preprocessed."""
    if isinstance(scan, MriScan):
        return Modality.MRI
    if isinstance(scan, SideFireScan) and scan.is_micro:
        return Modality.MICRO_ULTRASOUND
    return Modality.ULTRASOUND if scan.is_ultrasound else Modality.OTHER


def preprocess_for_prior(image: Image, prior: Prior | None, settings: OutlineSettings) -> list[Scan]:
    """Return the scan of each pane of `image`. Raises `InputError` if `prior` was built for another modality."""
    prior_modality = prior and prior.settings.modality and Modality(prior.settings.modality)
    requested = Modality(settings.modality) if settings.modality else None
    if settings.preset != "default" or (prior and prior_modality in (None, Modality.OTHER)):
        # No built-in model is used, so it matters only whether the scan is ultrasound.
        modality = requested or (prior_modality if prior else Modality.ULTRASOUND)
        is_ultrasound = modality in (Modality.ULTRASOUND, Modality.MICRO_ULTRASOUND) if modality else None
        return list(Scan.from_panes(image, is_ultrasound, settings.probe))
    scans = _preprocess_as(image, requested, settings) if requested else _detect_and_preprocess(image, settings)
    modality = get_modality(scans[0])
    if prior_modality and modality not in (prior_modality, Modality.OTHER):
        raise PriorModalityError(
            f"{image.name}: this is {modality.description}, but the prior was built for {prior_modality.description}. "
            "Use no prior, or state the modality"
        )
    return scans


def _preprocess_as(image: Image, modality: Modality, settings: OutlineSettings) -> list[Scan]:
    """Return the scan of each pane of `image`, taken as `modality`."""
    if modality is Modality.MRI:
        if image.is_2d:
            raise InputError(f"{image.name}: the MRI model needs the whole series, not a single slice")
        return [CachedMriScan.from_mri(image)]
    is_micro = modality is Modality.MICRO_ULTRASOUND
    if is_micro or (modality is Modality.ULTRASOUND and settings.is_rotational and not image.is_2d):
        return [_create_side_fire_scan(SideFireFrames.from_image(image), is_micro, settings)]
    return list(Scan.from_panes(image, modality is Modality.ULTRASOUND, settings.probe))


def _detect_and_preprocess(image: Image, settings: OutlineSettings) -> list[Scan]:
    """Return the scan of each pane of `image`, for the modality that it shows.

    An image that no built-in model fits gets a flag that names what it seems to be, and withholds its sizes.
    """
    declared = Modality.ULTRASOUND if settings.is_rotational else _SERIES_TYPES.get(image.series_type)
    if declared is Modality.ULTRASOUND:
        return _preprocess_ultrasound(image, settings)
    if description := image.series_type if declared is None and image.series_type else _describe_values(image):
        return _reject(image, description, settings)
    if declared is Modality.MRI or _fills_large_field(image):
        if image.is_2d:
            return _reject(image, "a single MRI slice", settings)
        scan = CachedMriScan.from_mri(image)
        if declared or scan.prediction.score > _MIN_GLAND_SCORE:
            return _check_mri(scan, image)
    scans = _preprocess_ultrasound(image, settings)
    if image.is_2d or isinstance(scans[0], SideFireScan):
        return scans
    # An image too large to be ultrasound is rescaled, and flagged as uncalibrated.
    is_large = any(scan.is_large or scan.flags for scan in scans)
    if any(scan.is_probe_detected for scan in scans) and not is_large:
        return scans
    if (image.spacing * image.shape).min() < _MIN_CROPPED_MRI_MM and not is_large:
        return scans
    # No probe was found, so this may be an MRI that was cropped, padded or masked.
    scan = CachedMriScan.from_mri(image)
    if is_head(image):
        return [_add_flag(scan, "a head")]
    is_mri = scan.prediction.score > _MIN_GLAND_SCORE or _fills_large_field(image)
    return _check_mri(scan, image) if is_mri and not any(each.is_probe_detected for each in scans) else scans


def _preprocess_ultrasound(image: Image, settings: OutlineSettings) -> list[Scan]:
    """Return the micro-ultrasound scan if the echoes have that array's geometry, and otherwise conventional scans."""
    if _may_be_micro(image) and (frames := SideFireFrames.from_image(image)).has_micro_geometry:
        return [_create_side_fire_scan(frames, True, settings)]
    return _preprocess_as(image, Modality.ULTRASOUND, settings)


def _may_be_micro(image: Image) -> bool:
    """A quick test that spares other scans the search for the echo region: in one frame, the echoes are narrow."""
    frame_axis = find_slice_axis(image)
    frame = image.array.take(image.shape[frame_axis] // 2, frame_axis)
    is_textured = np.diff(frame, axis=0, append=frame[-1:]) != 0
    pixel_mm = np.delete(image.spacing, frame_axis)
    widths_mm = [np.count_nonzero(is_textured.mean(axis=1 - axis) > 0.25) * pixel_mm[axis] for axis in (0, 1)]
    return max(widths_mm) < 56


def _create_side_fire_scan(frames: SideFireFrames, is_micro: bool, settings: OutlineSettings) -> SideFireScan:
    scan = frames.create_scan(settings.probe or frames.find_probe_side(is_micro), is_micro)
    return scan.with_rotation(settings.angles, settings.angular_step, settings.probe_radius)


def _fills_large_field(image: Image) -> bool:
    """Whether `image` is a volume with a wide field of view and no black region, as an MRI has noise everywhere."""
    frame_axis = find_slice_axis(image)
    if image.is_2d or np.delete(image.spacing * image.shape, frame_axis).min() < _MIN_MRI_FIELD_MM:
        return False
    values = subsample_voxels(image.array)
    return bool(np.mean(values == values.min()) < _MAX_MRI_BLACK_FRACTION)


def _describe_values(image: Image) -> str:
    """Return "CT" if the values are Hounsfield units, in which fat is negative and soft tissue is near zero."""
    if image.array.dtype.kind not in "if" or image.is_2d:
        return ""
    values = subsample_voxels(image.array)
    tissue = values[values > _AIR_HU]
    low, high = _SOFT_TISSUE_HU
    is_ct = tissue.size and np.mean((tissue > low) & (tissue < high)) > 0.6 and np.mean(tissue < -40) > 0.05
    return "CT" if is_ct and tissue.max() > 2 * high else ""


def _check_mri(scan: CachedMriScan, image: Image) -> list[Scan]:
    spacing = np.sort(image.spacing)
    # The head network takes longer than the whole prostate fit, so it runs only if the scan could be a head.
    if (scan.has_dark_border or scan.prediction.score < _MIN_GLAND_SCORE) and is_head(image):
        return [_add_flag(scan, "a head")]
    if scan.plane != "axial":
        return [_add_flag(scan, f"a {scan.plane} series")]
    if spacing[1] > _MAX_T2_PIXEL_MM and spacing[2] > 1.3 * spacing[1]:
        return [_add_flag(scan, f"a diffusion or survey series, with pixels of {spacing[1]:.1f} mm")]
    return [scan]


def _reject(image: Image, description: str, settings: OutlineSettings) -> list[Scan]:
    scans = _preprocess_as(image, Modality.ULTRASOUND if image.is_2d else Modality.MRI, settings)
    return [_add_flag(scan, description) for scan in scans]


def _add_flag(scan: Scan, description: str) -> Scan:
    return replace(scan, flags=(FlagCode.WRONG_MODALITY.create_flag(True, description=description), *scan.flags))

"""The checks of a tissue fit. Each returns its flags. No message has a file name, which could identify a patient."""

from collections.abc import Sequence

import numpy as np

from spaem.core.errors import Flag, FlagCode
from spaem.core.filters import gaussian_blur
from spaem.core.image import CoordinateSystem, Image
from spaem.core.morphology import dilate_mask, erode_mask
from spaem.core.resample import resample
from spaem.core.sampling import make_strided_region
from spaem.networks.head import Anatomy
from spaem.networks.head.structures import STRUCTURE_INDEX
from spaem.tissue.estimation import Estimate
from spaem.tissue.head_detection import HeadDetection
from spaem.tissue.masked_region import Channel, MaskedRegion, is_brain_sized
from spaem.tissue.mean_fields import IntensityModel
from spaem.tissue.settings import TISSUES

_TISSUE_FRACTION_RANGES = ((0.002, 0.55), (0.25, 0.75), (0.16, 0.58))
"""Of CSF, grey and white matter, from a tight mask to severe atrophy."""
_MIN_BRAIN_ML, _MAX_BRAIN_ML = 700, 2500
_MIN_CLASS_SEPARATION = 1.0
_MIN_T1_CONTRAST, _MIN_T2_CONTRAST = 0.1, 0.03
"""Between grey and white matter, relative to the brighter. They are isointense from six to nine months of age."""
_MIN_ANATOMY_AGREEMENT = 0.58
"""Adults' scans have 0.7 to 0.9, and scans with reversed contrast about 0.5."""
_MIN_SPACING_MM = 0.01
_MAX_END_SECTION_MM2 = 1500
"""A brain that ends in a flat section of this area has lost 3 to 5 mL."""
_MAX_EXPOSED_WHITE_MM2 = 400
"""Cortex covers the white matter of a whole brain, so more than this at the surface is a cut."""
_MIN_LESION_FRACTION_IN_BRAIN, _MIN_LESION_FRACTION_IN_WHITE = 0.95, 0.5
_MAX_ZERO_VENTRICLE_FRACTION = 0.8
_MAX_UNMASKED_FRACTION = 0.08
"""Of grey and white matter. A mask that is drawn on the cortex itself excludes a few per cent."""
_MAX_EXTRACRANIAL_FRACTION = 0.06


def check_missing_voxels(nan_count: int, valid_count: int) -> list[Flag]:
    if not nan_count:
        return []
    count = f"{nan_count:,} voxels, {nan_count / (nan_count + valid_count):.2%} of the mask"
    return [Flag(FlagCode.NAN, f"{count}, have no value (NaN) and are left out of every class.")]


def check_voxel_size(grid: Image) -> list[Flag]:
    if grid.spacing.max() >= _MIN_SPACING_MM or grid.spacing_confirmed:
        return []
    return [Flag(FlagCode.UNCALIBRATED, "No MRI has voxels this small: state the spacing in millimetres.", True)]


def has_known_sides(image: Image) -> bool:
    """A mirrored head looks normal, so only the header can tell left from right."""
    return image.coordinate_system != CoordinateSystem.UNKNOWN


def check_coordinate_system(image: Image, *, has_structures: bool) -> list[Flag]:
    if image.coordinate_system == CoordinateSystem.TEMPLATE:
        return [FlagCode.TEMPLATE_SPACE.create_flag()]
    return [FlagCode.UNKNOWN_SIDES.create_flag()] if has_structures and not has_known_sides(image) else []


def flag_unrecognized_head(head: HeadDetection, *, is_intensity_requested: bool) -> Flag:
    advice = "Check its orientation and spacing."
    if head.is_human and not is_intensity_requested:
        return FlagCode.ORIENTATION.create_flag(withholds=True)
    if is_intensity_requested or head.has_reliable_cranium:
        cause = "No human brain was recognised in the scan, so it was classified by intensity alone."
        return Flag(FlagCode.ANATOMY, f"{cause} {advice}")
    return Flag(FlagCode.NOT_A_HEAD, f"{FlagCode.NOT_A_HEAD.message} {advice}", withholds=True)


def infer_contrasts(levels: np.ndarray) -> tuple[str, ...]:
    """Return the contrasts in which an adult can have these (3,) intensities of CSF, grey and white matter."""
    csf, grey, white = levels
    if white > (1 - _MIN_T2_CONTRAST) * grey:
        return ("t1",) if csf < grey < (1 - _MIN_T1_CONTRAST) * white else ()
    # With a short repetition time, CSF in a PD scan is no brighter than white matter.
    return ("flair",) if csf < 0.75 * white else ("t2", "pd")


def check_contrast(
    channels: Sequence[Channel], levels: np.ndarray, stated_contrasts: Sequence[str], agreement: float
) -> list[Flag]:
    """`levels` are the (channels, 3) class means under the anatomy. `stated_contrasts` are in input order."""
    observed, stated, name = infer_contrasts(levels[0]), stated_contrasts[channels[0].index], channels[0].label
    if not observed and stated != "t1" and abs(levels[0, 1] - levels[0, 2]) < _MIN_T1_CONTRAST * levels[0, 2]:
        message = f"{name} has too little contrast between grey and white matter: add a T1."
        return [Flag(FlagCode.CONTRAST, message, withholds=True)]
    # An infant's T1 looks like an adult's FLAIR.
    if not observed or agreement < _MIN_ANATOMY_AGREEMENT or (observed == ("flair",) and stated != "flair"):
        message = (
            f"{name} does not look like an adult's {stated.upper()}: its grey and white matter are alike or reversed, "
            "as in an infant. If it is no infant, state its contrast."
        )
        return [Flag(FlagCode.CONTRAST, message, withholds=True)]
    flags = []
    for channel, observed in zip(channels, map(infer_contrasts, levels), strict=True):
        if channel.index < len(stated_contrasts) and observed and stated_contrasts[channel.index] not in observed:
            appearance, stated = " or ".join(map(str.upper, observed)), stated_contrasts[channel.index].upper()
            flags.append(Flag(FlagCode.CONTRAST, f"{channel.label} looks like {appearance}, not the stated {stated}."))
    return flags


def check_white_matter_depth(
    region: MaskedRegion, coarse: Estimate, class_order: np.ndarray, channel: Channel, contrast: str
) -> list[Flag]:
    """Check `contrast` without an anatomy: white matter lies deeper than grey, and fills more of the interior than CSF.

    `class_order` lists the classes of `coarse` that `contrast` makes CSF, grey and white matter.
    """
    if not is_brain_sized(region.grid):
        return []
    mask = region.grid.cropped(coarse.slices)
    padded = np.pad(mask.array, [(6, 6) if size > 1 else (0, 0) for size in mask.shape])
    depth, labels = gaussian_blur(padded, 6 / mask.spacing)[padded], coarse.labels[mask.array]
    counts, deep_counts = (
        np.bincount(values, minlength=3)[class_order] + 1 for values in (labels, labels[depth > np.median(depth)])
    )
    _, deep_grey_fraction, deep_white_fraction = deep_counts / counts
    if deep_white_fraction >= deep_grey_fraction - 0.08 and deep_counts[0] <= 1.5 * deep_counts[2]:
        return []
    message = (
        f"{channel.label} does not look like the stated {contrast.upper()}: the class that would be white matter is "
        "not in the brain's interior. State its contrast."
    )
    return [Flag(FlagCode.CONTRAST, message, withholds=True)]


def check_anatomy_agreement(agreement: float) -> list[Flag]:
    """`agreement` is that of labels which the anatomy did not influence."""
    message = "Intensity alone does not separate the tissues in this scan. Use the anatomical prior, or add a T1."
    return [Flag(FlagCode.IMPLAUSIBLE, message, withholds=True)] if agreement < _MIN_ANATOMY_AGREEMENT else []


def check_truncation(anatomy: Anatomy, mask: np.ndarray) -> list[Flag]:
    """Check whether the image's edge, padding or `mask`, which is on the anatomy's grid, cuts the brain."""
    brain = anatomy.tissue_probabilities[1] + anatomy.tissue_probabilities[2]
    is_masked_out = brain[~mask].sum() > _MAX_UNMASKED_FRACTION * brain.sum()
    if is_masked_out or _has_flat_end(anatomy) or _measure_exposed_white_matter_mm2(anatomy) > _MAX_EXPOSED_WHITE_MM2:
        message = "Part of the brain is cut off or blank: the true sizes are larger than measured."
        return [Flag(FlagCode.TRUNCATED, message)]
    return []


def _has_flat_end(anatomy: Anatomy) -> bool:
    brain = np.pad(anatomy.most_probable[0] >= STRUCTURE_INDEX["Cortex"], 1)
    for axes in ((1, 2), (0, 2), (0, 1)):
        areas = np.count_nonzero(brain, axis=axes) * anatomy.grid.spacing.min() ** 2
        smaller, larger = np.sort([areas[1:], areas[:-1]], axis=0)
        if ((larger > _MAX_END_SECTION_MM2) & (smaller < 0.1 * larger)).any():
            return True
    return False


def _measure_exposed_white_matter_mm2(anatomy: Anatomy) -> float:
    values = anatomy.grid.array
    is_cortex, is_white = (anatomy.most_probable[0] == STRUCTURE_INDEX[name] for name in ("Cortex", "White matter"))
    missing = np.pad(anatomy.padding_mask | _find_zero_filled_holes(anatomy), 1, constant_values=True)
    borders_missing = dilate_mask(missing)[1:-1, 1:-1, 1:-1]
    # The network labels the face of a cut as cortex. In a T1, its intensity shows that it is white matter.
    grey, white = (values[mask].sum() / max(np.count_nonzero(mask), 1) for mask in (is_cortex, is_white))
    if white > grey:
        is_white |= is_cortex & (values > (grey + white) / 2)
    return float(np.count_nonzero(borders_missing & is_white) * anatomy.grid.spacing.min() ** 2)


def _find_zero_filled_holes(anatomy: Anatomy) -> np.ndarray:
    """Return thick regions of zeros inside the head, unless the ventricles show that fluid is zero in this scan."""
    is_zero = (anatomy.grid.array == 0) & ~anatomy.padding_mask
    ventricles = anatomy.probabilities[STRUCTURE_INDEX["Lateral ventricle"]]
    is_fluid_nonzero = ventricles[is_zero].sum() < _MAX_ZERO_VENTRICLE_FRACTION * ventricles.sum()
    return dilate_mask(erode_mask(is_zero, 2), 2) & is_fluid_nonzero


def check_mask_extent(anatomy: Anatomy, region: MaskedRegion) -> list[Flag]:
    mask = region.grid.cropped(make_strided_region(region.choose_strides(30_000)))
    cranium = resample(anatomy.grid.with_array(dilate_mask(anatomy.intracranial_mask)), mask, nearest=True)
    fraction = 1 - cranium[mask.array].mean()
    message = f"{fraction:.0%} of the mask lies outside the cranium. Every non-zero voxel is inside: threshold it."
    return [Flag(FlagCode.MASK, message, withholds=True)] if fraction > _MAX_EXTRACRANIAL_FRACTION else []


def check_lesion_location(lesions: Image, fraction_in_brain: float, anatomy: Anatomy | None) -> list[Flag]:
    """With an `anatomy`, also check that the Boolean `lesions` lie in white matter."""
    if fraction_in_brain < _MIN_LESION_FRACTION_IN_BRAIN:
        message = "The lesion mask lies partly outside the brain: check that it belongs to this scan."
        return [Flag(FlagCode.LESIONS, message, withholds=True)]
    if anatomy is None or not lesions.array.any():
        return []
    indices = np.rint(anatomy.grid.to_index(lesions.to_ras(np.argwhere(lesions.array)))).astype(np.intp)
    flat_indices = np.ravel_multi_index(tuple(indices.T), anatomy.grid.shape, mode="clip")
    fraction = anatomy.tissue_probabilities[2].take(flat_indices).mean()
    message = (
        f"Only {fraction:.0%} of the lesion mask lies in white matter, but all of it counts as white matter: "
        "set the lesion class to abnormal."
    )
    return [Flag(FlagCode.LESIONS, message)] if fraction < _MIN_LESION_FRACTION_IN_WHITE else []


def check_class_separation(model: IntensityModel) -> list[Flag]:
    message = "Two classes differ by less than the noise, so their sizes are unreliable."
    return [Flag(FlagCode.LOW_CONTRAST, message)] if model.compute_separation() < _MIN_CLASS_SEPARATION else []


def check_plausibility(region: MaskedRegion, class_indices: np.ndarray, *, is_whole_brain: bool) -> list[Flag]:
    """Check the total volume and the three tissues' fractions. Unusual fractions withhold a whole brain's sizes."""
    volume_ml = region.voxel_count * region.grid.voxel_mm3 / 1000
    if not region.grid.is_2d and (volume_ml > _MAX_BRAIN_ML or (is_whole_brain and volume_ml < _MIN_BRAIN_ML)):
        comparison = "larger" if volume_ml > _MAX_BRAIN_ML else "smaller"
        message = f"This is {comparison} than a whole brain: check the voxel spacing and the mask."
        return [Flag(FlagCode.IMPLAUSIBLE, message, withholds=True)]
    slices = make_strided_region(region.choose_strides(200_000))
    samples = class_indices[slices][region.mask[slices]]
    fractions = np.bincount(samples, minlength=3) / max(len(samples), 1)
    outliers = [
        f"{name} {fraction:.0%}"
        for name, fraction, (low, high) in zip(TISSUES.values(), fractions, _TISSUE_FRACTION_RANGES, strict=True)
        if not low <= fraction <= high
    ]
    message = f"Unusual for a whole brain: {', '.join(outliers)}. Check the mask and the stated contrast."
    return [Flag(FlagCode.IMPLAUSIBLE, message, withholds=is_whole_brain)] if outliers else []

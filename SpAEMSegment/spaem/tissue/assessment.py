"""Selects the checks that apply to a fit. A good scan of a healthy head raises no flag."""

from spaem.core.errors import Flag, FlagCode
from spaem.core.resample import resample
from spaem.tissue import checks
from spaem.tissue.head_detection import MaskSource
from spaem.tissue.settings import TissueSettings
from spaem.tissue.solution import Solution
from spaem.tissue.solver import TissueSolver
from spaem.tissue.subject import Subject


def collect_flags(solver: TissueSolver, solution: Solution, settings: TissueSettings) -> tuple[Flag, ...]:
    """Return the flags of `solution`, which is the solver's at `settings.alpha`."""
    subject, anatomical_prior, estimate = solver.subject, solver.anatomical_prior, solution.estimate
    flags = [
        *subject.registration_flags,
        *checks.check_missing_voxels(subject.nan_count, subject.region.voxel_count),
        *checks.check_voxel_size(subject.grid),
        *checks.check_coordinate_system(subject.images[0], has_structures=solution.uses_anatomy),
    ]
    if anatomical_prior:
        levels, agreement = anatomical_prior.initial_levels, anatomical_prior.agreement
        flags += checks.check_contrast(subject.channels, levels, settings.contrast, agreement)
    if subject.abnormal:
        flags.append(FlagCode.ABNORMAL.create_flag())
    if subject.lesion_mask is not None:
        anatomy = subject.anatomy if settings.lesion_class == "white" else None
        lesions = subject.grid.with_array(subject.lesion_mask)
        flags += checks.check_lesion_location(lesions, subject.lesion_fraction_in_brain, anatomy)
    flags += solution.flags
    if anatomical_prior and not solution.uses_anatomy and (solver.site_prior is None or settings.alpha == 0):
        flags += checks.check_anatomy_agreement(anatomical_prior.compute_agreement(estimate.labels))
    if subject.head.was_searched:
        flags += _check_head(subject, solution, settings)
    elif settings.has_tissue_classes:
        flags += checks.check_plausibility(subject.region, estimate.labels, is_whole_brain=False)
    if not estimate.converged:
        flags.append(
            Flag(FlagCode.UNCONVERGED, f"The labels had not converged after {settings.iterations} iterations.")
        )
    return tuple(flags)


def _check_head(subject: Subject, solution: Solution, settings: TissueSettings) -> list[Flag]:
    head, mask, flags = subject.head, subject.grid.with_array(subject.brain_mask), []
    has_user_mask = subject.mask_source == MaskSource.USER
    # A mask with no anatomical prior is a request for intensity alone, as for an animal's brain.
    is_intensity_requested = has_user_mask and (settings.alpha == 0 or settings.preset == "paper")
    if head.anatomy and not mask.is_2d:
        flags += checks.check_truncation(head.anatomy, resample(mask, head.anatomy.grid, nearest=True))
        if has_user_mask and head.has_reliable_cranium:
            flags += checks.check_mask_extent(head.anatomy, subject.region)
    if head.has_reliable_cranium and mask.is_2d:
        if not (has_user_mask or head.is_stripped):
            flags.append(FlagCode.MASK_UNCERTAIN.create_flag())
    elif not head.is_recognized:
        flags.append(checks.flag_unrecognized_head(head, is_intensity_requested=is_intensity_requested))
    if not solution.uses_anatomy:
        flags += checks.check_class_separation(solution.model)
    if settings.has_tissue_classes:
        is_truncated = any(flag.code == FlagCode.TRUNCATED for flag in flags)
        is_partial = mask.is_2d or is_truncated or (is_intensity_requested and not head.is_recognized)
        flags += checks.check_plausibility(subject.region, solution.estimate.labels, is_whole_brain=not is_partial)
    return flags

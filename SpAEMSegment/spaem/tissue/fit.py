"""A tissue fit: the labels for any α and β, and the maps and counts that follow from them."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from spaem.core.blas import single_threaded_blas
from spaem.core.errors import InputError
from spaem.core.image import Image, Region
from spaem.core.resample import resample
from spaem.measure.brain import ABNORMAL, ABNORMAL_NAME, BrainVoxelCounts
from spaem.networks.head.structures import WHITE
from spaem.tissue import checks
from spaem.tissue.assessment import collect_flags
from spaem.tissue.fractions import estimate_partial_volumes
from spaem.tissue.head_detection import MaskSource
from spaem.tissue.markov import CancellationCheck, never_cancel
from spaem.tissue.settings import TISSUES, TissueSettings
from spaem.tissue.solution import Solution
from spaem.tissue.solver import TissueSolver
from spaem.tissue.structure_labels import count_region_voxels, label_structures
from spaem.tissue.summary import FitSummary, summarize_fit

_UNEDITED = np.uint8(255)
_WHOLE_GRID = np.s_[:, :, :]


class TissueFit:
    """The result of `segment_tissue`. Every image is on the first channel's grid.

    `alpha` and `beta` are the defaults: the settings, or else values chosen for the scan. With no prior, α is zero.
    `mask` is the brain, including lesions, abnormal tissue and NaN voxels. `classes` has the names by label value.
    """

    def __init__(
        self, solver: TissueSolver, settings: TissueSettings, check_cancelled: CancellationCheck = never_cancel
    ) -> None:
        self._solver, self._subject, self.settings = solver, solver.subject, settings
        subject, self._region = solver.subject, solver.subject.region
        self.mask = subject.images[0].from_canonical(subject.brain_mask.view(np.uint8))
        lesion_value = WHITE if settings.lesion_class == "white" else ABNORMAL
        exclusions = (
            (subject.abnormal.mask if subject.abnormal else None, ABNORMAL),
            (subject.lesion_mask, lesion_value),
        )
        self._exclusions = [(mask, value) for mask, value in exclusions if mask is not None and mask.any()]
        self.classes = {value: f"Class {value}" for value in range(1, settings.classes + 1)}
        if settings.has_tissue_classes:
            self.classes = TISSUES | {value: ABNORMAL_NAME for _, value in self._exclusions if value == ABNORMAL}
        self._solution, self.alpha, self.beta = self._resolve_parameters(None, None)
        self.flags = collect_flags(solver, self._solution, settings)
        self._class_indices = self._solution.compute_labels(self.alpha, self.beta, check_cancelled)
        self._edits: np.ndarray | None = None

    @cached_property
    @single_threaded_blas()
    def summary(self) -> FitSummary:
        return summarize_fit(self._solver, self._solution, self.alpha, self.beta)

    @cached_property
    @single_threaded_blas()
    def voxel_counts(self) -> BrainVoxelCounts:
        """Those of the default labels, for `measure`."""
        labels, subject = self._default_labels, self._subject
        class_counts = [int(np.count_nonzero(labels == value)) for value in self.classes]
        counts = BrainVoxelCounts(
            tuple(class_counts),
            fills_cranium=subject.mask_source == MaskSource.NETWORK
            and not subject.head.is_stripped
            and not (subject.abnormal and subject.abnormal.hides_cranium),
            was_screened=subject.anatomy is not None,
        )
        if subject.lesion_mask is not None:
            lesion_value = WHITE if self.settings.lesion_class == "white" else ABNORMAL
            counts = replace(counts, lesions=int(np.count_nonzero(labels[subject.lesion_mask] == lesion_value)))
        if self.settings.has_tissue_classes:
            indices, fractions = self._partial_volumes
            fractional = np.array(class_counts, float)
            fractional[: len(TISSUES)] += fractions.sum(axis=1, dtype=float)
            fractional[: len(TISSUES)] -= np.bincount(self._class_indices.take(indices), minlength=len(TISSUES))
            counts = replace(counts, fractional=tuple(fractional.tolist()))
        if self.has_structures:
            has_sides = checks.has_known_sides(subject.images[0])
            counts = replace(counts, regions=count_region_voxels(self._structure_labels, has_sides=has_sides))
        return counts

    @cached_property
    def details(self) -> dict[str, Any]:
        """`summary` and `voxel_counts` as they are stored. Pass this to `measure`."""
        return self.summary.to_dict() | {"sizes": self.voxel_counts.to_dict()}

    @property
    def has_structures(self) -> bool:
        """False unless the built-in anatomy was the prior: intensity alone labels half the thalamus white."""
        return self._solution.uses_anatomy

    @single_threaded_blas()
    def revised(
        self, beta: float | None = None, alpha: float | None = None, edited: Image | None = None
    ) -> "TissueFit":
        """Return this fit with other defaults, and with the `edited` labelmap as its labels."""
        changes: dict[str, Any] = {
            name: value for name, value in (("beta", beta), ("alpha", alpha)) if value is not None
        }
        settings = replace(self.settings, **changes)
        if settings == self.settings and edited is None:
            return self
        fit = TissueFit(self._solver, settings)
        if edited is not None:
            labels = resample(edited.to_canonical(), self._subject.grid, nearest=True)
            labels = np.where(np.isin(labels, list(self.classes)), labels, 0).astype(np.uint8)
            fit._edits = np.where(labels == fit._to_label_values(fit._class_indices), _UNEDITED, labels)
        return fit

    @single_threaded_blas()
    def labels(self, beta: float | None = None, alpha: float | None = None) -> Image:
        """Return the uint8 labelmap that a new fit with these settings would give."""
        return self.mask.from_canonical(self._to_label_values(self._classify(*self._resolve_parameters(beta, alpha))))

    @single_threaded_blas()
    def labels_in(self, region: Region, beta: float | None = None, alpha: float | None = None) -> Image | None:
        """Return `region` of `labels` for a preview. A rare voxel differs, where a change of label propagates far.

        The result is None if α changes to or from zero, which needs different means.
        """
        if self._solver.has_prior and alpha is not None and (alpha == 0) != (self.settings.alpha == 0):
            return None
        solution, alpha, beta = self._resolve_parameters(beta, alpha)
        grid, window = self.mask.cropped(region), self.mask.to_canonical_region(region)
        labels = np.zeros(grid.to_canonical().shape, np.uint8)
        source, target = self._region.intersect_window(window)
        if labels[target].size:
            labels[target] = solution.compute_window_labels(source, alpha, beta) + np.uint8(1)
        return grid.from_canonical(self._apply_overrides(labels, window))

    @single_threaded_blas()
    def posteriors(self, beta: float | None = None, alpha: float | None = None) -> dict[int, Image]:
        """Return each class's probability given the image and the neighbours' labels. They sum to one in the brain."""
        solution, alpha, beta = self._resolve_parameters(beta, alpha)
        posteriors = solution.build_energy(alpha, beta).compute_posteriors(
            self._classify(solution, alpha, beta).ravel()
        )
        maps = dict(enumerate(map(self._region.uncrop, posteriors), 1))
        for mask, value in self._exclusions:
            maps.setdefault(value, np.zeros(mask.shape, np.float32))[mask] = 1
        if self._edits is not None:
            for value, array in maps.items():
                np.copyto(array, self._edits == value, where=self._edits != _UNEDITED)
        return {value: self.mask.from_canonical(array) for value, array in maps.items()}

    @single_threaded_blas()
    def fractions(self) -> dict[int, Image]:
        """Return each class's fraction of each voxel. They sum to one in the brain, and an edited voxel is pure."""
        indices, fractions = self._partial_volumes
        indices = self._region.to_source_indices(indices)
        maps = {value: (self._default_labels == value).astype(np.float32) for value in self.classes}
        for value, values in enumerate(fractions, 1):
            maps[value].put(indices, values)
        return {value: self.mask.from_canonical(array) for value, array in maps.items()}

    def structures(self) -> Image:
        """Return the three tissues divided into structures, with FreeSurfer's label values."""
        return self.mask.from_canonical(self._structure_labels)

    def bias(self) -> list[Image]:
        """Return each channel's gain, with a mean of one in the brain. That of an unused channel is one."""
        return [self.mask.from_canonical(gain) for gain, _ in self._gains]

    def corrected(self) -> list[Image]:
        """Return each registered channel divided by its gain."""
        images = []
        for image, (gain, zero) in zip(self._subject.images, self._gains, strict=True):
            values = resample(image.to_canonical(), self._subject.grid, outside=zero)
            images.append(self.mask.from_canonical((values - zero) / gain + zero))
        return images

    def _resolve_parameters(self, beta: float | None, alpha: float | None) -> tuple[Solution, float, float]:
        """Return the solution, α and β. An argument of None stands for the setting, or else the default."""
        options = self.settings.options()
        alpha = self.settings.alpha if alpha is None else options["alpha"].validate_value(alpha)
        beta = self.settings.beta if beta is None else options["beta"].validate_value(beta)
        solution = self._solver.solve(alpha)
        alpha = solution.alpha if alpha is None or not self._solver.has_prior else alpha
        return solution, alpha, solution.beta if beta is None else beta

    def _classify(self, solution: Solution, alpha: float, beta: float) -> np.ndarray:
        is_default = (alpha, beta) == (self.alpha, self.beta)
        return self._class_indices if is_default else solution.compute_labels(alpha, beta)

    def _to_label_values(self, class_indices: np.ndarray) -> np.ndarray:
        """Convert the masked region's class indices to labels on the canonical grid."""
        # Adding one wraps `OUTSIDE` to zero.
        return self._apply_overrides(self._region.uncrop(class_indices + np.uint8(1)), _WHOLE_GRID)

    def _apply_overrides(self, labels: np.ndarray, window: Region) -> np.ndarray:
        """Add abnormal tissue, lesions and edits to the `labels` of a `window` of the canonical grid."""
        for mask, value in self._exclusions:
            labels[mask[window]] = value
        edits = None if self._edits is None else self._edits[window]
        return labels if edits is None else np.where(edits == _UNEDITED, labels, edits)

    @cached_property
    def _default_labels(self) -> np.ndarray:
        return self._to_label_values(self._class_indices)

    @cached_property
    def _partial_volumes(self) -> tuple[np.ndarray, np.ndarray]:
        """The flat indices of the masked region's mixed, unedited voxels, and their (classes, voxels) fractions."""
        indices, fractions = estimate_partial_volumes(
            self._solution.potentials, self._solution.model, self._class_indices
        )
        if self._edits is None:
            return indices, fractions
        is_unedited = self._region.crop(self._edits).take(indices) == _UNEDITED
        return indices[is_unedited], fractions[:, is_unedited]

    @cached_property
    def _structure_labels(self) -> np.ndarray:
        if self._subject.anatomy is None or not self.has_structures:
            raise InputError(
                f"{self.mask.name}: structures need the built-in prior, at α > 0, in a recognised human brain"
            )
        labels = self._subject.grid.with_array(self._default_labels)
        return label_structures(labels, self._subject.anatomy, self._solution.nuclei, self._region)

    @cached_property
    @single_threaded_blas()
    def _gains(self) -> list[tuple[np.ndarray, float]]:
        """Each channel's gain on the canonical grid, with the intensity of no signal."""
        model, region = self._solution.model, self._region
        design = model.spline.build_design(region.get_source_positions())
        gains = [(np.ones(self._subject.grid.shape, np.float32), 0.0)] * len(self._subject.images)
        for coefficients, channel in zip(model.gains, self._subject.channels, strict=True):
            gain = design.evaluate(coefficients)
            brain_gain = region.crop(gain)[region.mask]
            # The spline has no data outside the brain, so it is clipped to its range inside.
            np.clip(gain, max(brain_gain.min(), 0.05), brain_gain.max(), out=gain)
            gain /= brain_gain.mean()
            gains[channel.index] = gain, channel.zero
        return gains

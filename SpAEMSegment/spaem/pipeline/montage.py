"""A pair of stills as a `Method` on its montage, so that it is corrected, undone and approved as a single scan is."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import Flag, InputError
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image, Region, SpacingSource
from spaem.core.resample import resample
from spaem.core.settings import Settings, define_setting
from spaem.editing.montage import Montage
from spaem.editing.stretch import stretch_labels
from spaem.measure import Report
from spaem.measure.approval import override_flags
from spaem.measure.pair import DIAMETER_VIEWS, TRANSVERSE, Still, compute_transverse_height_scale, measure_pair
from spaem.model import Box
from spaem.outline import OutlineFit, OutlineSettings
from spaem.pipeline.job import CaseResult
from spaem.pipeline.method import OUTLINE, Inputs, Method, get_method
from spaem.pipeline.outline import METHOD
from spaem.pipeline.pair import StillPair
from spaem.pipeline.record import build_provenance


@dataclass(frozen=True)
class PairSettings(OutlineSettings):
    """`alpha` and `view` apply to the left still."""

    second_alpha: float | None = define_setting(None, float, "Second α", "α in the right picture", minimum=0, maximum=1)


@dataclass(frozen=True, eq=False)
class PairFit:
    """The `fits` of two stills, presented on `frame`: the montage's image, wherever the scene has positioned it."""

    montage: Montage
    frame: Image
    fits: Sequence[OutlineFit]
    settings: PairSettings
    input_flags: Sequence[Sequence[Flag]]
    flags: tuple[Flag, ...] = ()

    @property
    def classes(self) -> dict[int, str]:
        return self.fits[0].classes

    @property
    def alpha(self) -> float:
        return self.fits[0].alpha

    @property
    def second_alpha(self) -> float:
        return self.fits[1].alpha

    @property
    def details(self) -> dict[str, Any]:
        """The released form. "stills" holds what `PairMethod.measure` needs of each fit."""
        stills = [
            Still(tile.make_image(np.broadcast_to(False, tile.shape)), fit.axes, (*fit.flags, *flags), fit.details)
            for tile, fit, flags in zip(self.montage.tiles, self.fits, self.input_flags, strict=True)
        ]
        side = int(np.argmax([still.log_size_std for still in stills]))
        point = stills[side].details.get("least_sure")
        return {
            "prior": stills[0].details["prior"],
            "voxel_em": any(still.details["voxel_em"] for still in stills),
            "least_sure": point and self.frame.to_ras(self.montage.ras_to_indices(side, point)).tolist(),
            "montage": self.montage.to_list(),
            "stills": [still.to_dict() for still in stills],
        }

    def labels(self, alpha: float | None = None, second_alpha: float | None = None) -> Image:
        arrays = [fit.labels(value).array for fit, value in zip(self.fits, (alpha, second_alpha), strict=True)]
        return self.frame.with_array(self.montage.join(arrays).array)

    def labels_in(self, region: Region, alpha: float | None = None, second_alpha: float | None = None) -> Image:
        return self.labels(alpha, second_alpha).cropped(region)

    def uncertainty(self) -> Image:
        return self._join_maps(OutlineFit.uncertainty)

    def placed_prior(self) -> Image:
        return self._join_maps(OutlineFit.placed_prior)

    def posterior(self) -> Image:
        return self._join_maps(OutlineFit.posterior)

    def _join_maps(self, get_map: Callable[[OutlineFit], Image]) -> Image:
        arrays = [resample(get_map(fit), fit.labels()) for fit in self.fits]
        return self.frame.with_array(self.montage.join(arrays).array)


@dataclass(frozen=True)
class PairMethod(Method[PairSettings, PairFit]):
    """The method of one pair. Its scan is the montage, on which a prompt belongs to the still in which it lies.

    `is_ordered` and `input_flags` are those of the `StillPair`.
    """

    montage: Montage
    is_ordered: bool = False
    input_flags: tuple[tuple[Flag, ...], ...] = ((), ())

    key = OUTLINE
    settings = PairSettings
    live_settings = ("alpha", "second_alpha")
    input_types = METHOD.input_types

    @classmethod
    def from_pair(cls, pair: StillPair) -> Self:
        return cls(Montage.from_images(pair.images), pair.is_ordered, tuple(map(tuple, pair.flags)))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        flags = tuple(tuple(map(Flag.from_dict, still_flags)) for still_flags in stored["doubts"])
        return cls(Montage.from_list(stored["montage"]), stored["ordered"], flags)

    def to_dict(self) -> dict[str, Any]:
        """Return the released form, which a scene stores with the montage's volume."""
        flags = [[flag.to_dict() for flag in still_flags] for still_flags in self.input_flags]
        return {"montage": self.montage.to_list(), "ordered": self.is_ordered, "doubts": flags}

    def split_pair(self, frame: np.ndarray) -> StillPair:
        """Return the stills that the montage's (1, rows, columns) `frame` shows, each on its own grid."""
        return StillPair(self.montage.split(frame, is_labelmap=False), self.is_ordered, self.input_flags)

    def with_spacing(self, frame: np.ndarray, spacing: Sequence[float], sides: Iterable[int]) -> StillPair:
        """Return the pair in which the stills on `sides` have `spacing`: mm across the montage, and down it."""
        pair = self.split_pair(frame)
        images, sides = list(pair.images), list(sides)
        source = SpacingSource.USER_SHARED if len(sides) == 2 else SpacingSource.USER
        for side in sides:
            displayed_axes, steps = self.montage.tiles[side].grid.directions, images[side].spacing
            for axis, step in zip((2, 1), spacing, strict=False):
                steps[np.abs(displayed_axes[:, axis] @ images[side].directions).argmax()] = step
            images[side] = images[side].with_spacing(steps[::-1]).with_spacing_source(source)
        return replace(pair, images=images)

    @override
    def fit(self, inputs: Inputs, settings: PairSettings, progress: ProgressCallback) -> PairFit:
        frame = inputs.images[0]
        boxes: list[Box | None] = [None, None]
        for box in filter(None, (*inputs.earlier_boxes, inputs.box)):
            side = self.montage.get_side(centre := frame.to_index(box.centre))
            frame_to_still = self.montage.get_index_to_ras(side) @ np.linalg.inv(frame.affine)
            boxes[side] = Box(self.montage.indices_to_ras(side, centre), frame_to_still[:3, :3] @ box.half_edges)
        still_settings = OutlineSettings.from_dict(settings.to_dict())
        fits = self.split_pair(frame.array).fit(inputs.prior, still_settings, boxes, progress)
        return PairFit(self.montage, frame, fits, settings, self.input_flags)

    @override
    def apply_points(self, fit: PairFit, points: Sequence[Sequence[float]]) -> PairFit:
        indices = fit.frame.to_index(np.reshape(points, (-1, 3)))
        sides = np.array([self.montage.get_side(index) for index in indices])
        fits = [
            still_fit.with_points(self.montage.indices_to_ras(side, indices[sides == side]))
            for side, still_fit in enumerate(fit.fits)
        ]
        return replace(fit, fits=fits)

    @override
    def get_axes(self, fit: PairFit) -> np.ndarray:
        return fit.frame.directions

    @override
    def measure(
        self,
        labels: Image,
        classes: Mapping[int, str],
        flags: Iterable[Flag],
        details: Mapping[str, Any],
        settings: Settings | Mapping[str, Any],
        axes: np.ndarray | None = None,
        psa: float | None = None,
    ) -> Report:
        """`details` may also hold "approved", and under "dragged" the two montage indices of each placed diameter."""
        stills = self._restore_stills(labels, details)
        sides = _get_diameter_sides(stills)
        # A line that lies on the other still was placed before the views were swapped.
        dragged = {
            name: self.montage.indices_to_ras(sides[name], indices)
            for name, indices in details.get("dragged", {}).items()
            if self.montage.get_side(np.mean(indices, axis=0)) == sides[name]
        }
        is_approved = details.get("approved", False)
        stills[0] = replace(
            stills[0], flags=[*stills[0].flags, *(override_flags(list(flags)) if is_approved else flags)]
        )
        report = measure_pair(stills, classes, psa=psa, dragged=dragged, settings=settings, approved=is_approved)
        pair_details = {name: details[name] for name in ("prior", "edited_by_hand") if name in details}
        return replace(report, details=report.details | pair_details)

    def move_diameter(self, labels: Image, details: Mapping[str, Any], name: str, end_indices: ArrayLike) -> Image:
        """Return the montage's `labels`, stretched so that the diameter `name` ends at the (2, 3) `end_indices`.

        `details` are those of the fit's record. Both stills show the height, so the transverse outline follows it too.
        """
        stills = self._restore_stills(labels, details)
        side = _get_diameter_sides(stills).get(name)
        if side is None or name not in stills[side].report.diameters:
            raise InputError(f"The pair has no outlined {name!r}: a diameter is the width, height or length")
        old, new_ends = stills[side].report.diameters[name], self.montage.indices_to_ras(side, end_indices)
        arrays = [still.labels.array for still in stills]
        arrays[side] = stretch_labels(stills[side].labels, old.ends, new_ends).array
        if name == "height" and (other := stills[1 - side].report.diameters.get(name)):
            assert stills[1 - side].view == TRANSVERSE
            scale = compute_transverse_height_scale(other.length_mm, old.length_mm, math.dist(*new_ends))
            anterior, posterior = np.array(other.ends)
            scaled_ends = posterior + scale * (anterior - posterior), posterior
            arrays[1 - side] = stretch_labels(stills[1 - side].labels, other.ends, scaled_ends).array
        return labels.with_array(self.montage.join(arrays).array)

    def _restore_stills(self, labels: Image, details: Mapping[str, Any]) -> list[Still]:
        return list(map(Still.from_dict, self.montage.split(labels.array), details["stills"]))


def _get_diameter_sides(stills: Sequence[Still]) -> dict[str, int]:
    views = [still.view for still in stills]
    return {name: views.index(view) for name, view in DIAMETER_VIEWS.items()}


def get_record_method(record: Mapping[str, Any]) -> Method[Any, Any]:
    """Return the method that measures the result with this stored `FitRecord`."""
    stored = record["details"].get("montage")
    return PairMethod(Montage.from_list(stored)) if stored else get_method(record["method"])


def split_pair_labelmaps(
    labels: Image, record: Mapping[str, Any], report: Report
) -> list[tuple[Image, dict[str, Any]]]:
    """Return each still's part of the montage's `labels` on its own grid, with its provenance."""
    labelmaps = Montage.from_list(record["details"]["montage"]).split(labels.array)
    return [
        (
            labelmap,
            build_provenance(OUTLINE, report.settings, details, report.flags, record["version"], report.approval),
        )
        for labelmap, details in zip(labelmaps, report.details["stills"], strict=True)
    ]


def make_pair_record(result: CaseResult[OutlineFit]) -> dict[str, Any]:
    """Return the stored `FitRecord` of a pair's `result`, as the panel would make it, with the flags of its inputs."""
    views = result.views
    method = PairMethod.from_pair(StillPair([view.image for view in views], flags=[view.flags for view in views]))
    settings = PairSettings.from_dict(result.fit.settings.to_dict() | {"second_alpha": result.fit.settings.alpha})
    fit = PairFit(method.montage, method.montage.grid, [view.fit for view in views], settings, method.input_flags)
    record = method.create_record(fit, fit.frame, (), any(view.has_prompts for view in views))
    return record.to_dict() | {"doubts": method.to_dict()["doubts"]}

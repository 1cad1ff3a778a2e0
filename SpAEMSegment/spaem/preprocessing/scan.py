"""A preprocessed scan: in local coordinates, with the probe below and black at zero."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.calibration import find_spacing_problem, get_working_scale
from spaem.core.errors import Flag, FlagCode
from spaem.core.execution import parallel_map
from spaem.core.filters import downsample_image
from spaem.core.image import Image, Region
from spaem.core.morphology import erode_mask
from spaem.core.resample import resample
from spaem.preprocessing.amplitude import AmplitudeImage
from spaem.preprocessing.fan import find_fan, find_slice_axis
from spaem.preprocessing.frames import FrameFault
from spaem.preprocessing.graphics import clean_screen
from spaem.preprocessing.intensity import (
    clip_outliers,
    compute_intensity_p90,
    compute_saturated_fraction,
    sample_voxels,
)
from spaem.preprocessing.orientation import Orientation, compute_orientation
from spaem.preprocessing.panes import Pane, find_panes
from spaem.preprocessing.probe import find_probe

_COARSE_VOXEL_MM = 0.8  # Finer detail is speckle.
_FAN_WIDTH_RANGE_MM = (20.0, 250.0)
_NOMINAL_FAN_WIDTH_MM = 90.0
# A head has faint bright arcs over black notches too, so an image of that size needs a higher score.
MIN_HEAD_SIZE_MM, _MIN_PROBE_SCORE, _MIN_PROBE_SCORE_IF_LARGE = 125.0, 0.4, 0.7


@dataclass(frozen=True, eq=False)
class Scan:
    """`coarse` is the image in local coordinates, with a 90th percentile of 1, and with 0 outside the `fan` mask."""

    orientation: Orientation
    is_ultrasound: bool
    coarse: Image
    fan: np.ndarray
    black_level: float
    probe_side: str | None = None
    is_probe_detected: bool = False
    flags: tuple[Flag, ...] = ()
    frame_faults: tuple[FrameFault, ...] = ()
    """In local coordinates."""
    saturated_fraction: float = 0
    """The fraction of the echoes that lie at the top of the grey scale."""

    @classmethod
    def from_image(cls, image: Image, ultrasound: bool | None = None, probe: str | None = None) -> Self:
        """Return the largest pane. `ultrasound` and the side of the `probe` are detected if they are None."""
        return cls.from_panes(image, ultrasound, probe)[0]

    @classmethod
    def from_panes(cls, image: Image, ultrasound: bool | None = None, probe: str | None = None) -> list[Self]:
        """Return `from_image` of each pane of an ultrasound screen, the largest first."""
        image, black_level = clip_outliers(image)
        if ultrasound is not False:
            screen, screen_black_level = clean_screen(image, black_level)
            scans = [cls._from_pane(pane, screen_black_level, probe) for pane in find_panes(screen, screen_black_level)]
            # Noise that was taken for a border leaves black notches in a head, too.
            if ultrasound or any(
                scan.is_probe_detected and (screen_black_level == black_level or not scan.is_large) for scan in scans
            ):
                return scans
        orientation = compute_orientation(image)
        array = orientation.grid.array.astype(np.float32) - np.float32(black_level)
        array /= compute_intensity_p90(array)
        return [cls(orientation, False, orientation.grid.with_array(array), np.ones(array.shape, bool), black_level)]

    @classmethod
    def _from_pane(cls, pane: Pane, black_level: float, probe: str | None) -> Self:
        fan_image, scale = pane.fan_image, _compute_plausible_scale(pane.fan_image)
        coarse = downsample_image(fan_image, _COARSE_VOXEL_MM / scale)
        array = coarse.array - np.float32(black_level)
        fan = find_fan(coarse.with_array(array))
        array = np.maximum(array, 0) * fan
        coarse = coarse.with_array(array / (compute_intensity_p90(array) or 1))
        detection = None if probe else find_probe(replace(coarse, affine=coarse.affine * [*scale, 1]))
        is_small = (scale == 1).all() and np.median(fan_image.spacing * fan_image.shape) < MIN_HEAD_SIZE_MM
        is_detected = detection is None or detection.score > (
            _MIN_PROBE_SCORE if is_small else _MIN_PROBE_SCORE_IF_LARGE
        )
        side = detection.side if detection else probe
        orientation = compute_orientation(pane.full_image, side, scale)
        coarse, fan_mask = (orientation.reorient_to_local(image) for image in (coarse, coarse.with_array(fan)))
        faults = tuple(
            replace(fault, end_points=orientation.points_to_local(fault.end_points)) for fault in pane.faults
        )
        flags = _check_calibration(pane.full_image, scale)
        return cls(
            orientation,
            True,
            coarse,
            fan_mask.array,
            black_level,
            side,
            is_detected,
            flags,
            faults,
            compute_saturated_fraction(fan_image, black_level),
        )

    @property
    def is_large(self) -> bool:
        """Whether the image has the size of a head or an abdomen."""
        return bool(np.median(self.coarse.spacing * self.coarse.shape) > MIN_HEAD_SIZE_MM)

    def reorient(self, matrix: np.ndarray) -> Self:
        """Return the scan in other local coordinates. The (4, 4) `matrix` only exchanges or reverses axes."""

        def transform_image(image: Image) -> Image:
            return replace(image, affine=matrix @ image.affine).to_canonical(np.eye(3))

        current, rotation = self.orientation, matrix[:3, :3].T
        orientation = Orientation(
            current.source, transform_image(current.grid), current.axes @ rotation, matrix @ current.to_local
        )
        coarse, fan = (
            np.ascontiguousarray(transform_image(self.coarse.with_array(image)).array)
            for image in (self.coarse.array, self.fan)
        )
        faults = tuple(replace(fault, end_points=fault.end_points @ rotation) for fault in self.frame_faults)
        coarse_image = transform_image(self.coarse).with_array(coarse)
        return replace(
            self,
            orientation=orientation,
            coarse=coarse_image,
            fan=fan,
            probe_side=orientation.probe_side,
            frame_faults=faults,
        )

    def drop_source(self) -> Self:
        """Return a scan whose source is `coarse`, so that the full-resolution image can be freed."""
        return replace(self, orientation=Orientation(self.coarse, self.coarse, np.eye(3), np.eye(4)), black_level=0)

    def get_amplitude_image(self) -> AmplitudeImage:
        """Return the equivalent of `coarse` and `fan` on the scan's own voxels."""
        if not self.is_ultrasound:
            return AmplitudeImage(self.coarse, self.fan)
        grid, black_level = self.orientation.grid, np.float32(self.black_level)
        amplitudes = AmplitudeImage(grid, np.empty(grid.shape, bool), self.black_level)
        # Coarse voxels on the fan's rim hold black ones that lie outside it.
        depth = self.coarse.with_array(self.fan.view(np.uint8) + erode_mask(self.fan))

        def fill_fan(region: Region) -> None:
            part = grid.cropped(region)
            amplitudes.fan[region] = (
                resample(depth, part, nearest=True) + (part.array.astype(np.float32) > black_level) > 1
            )

        parallel_map(fill_fan, amplitudes.split_into_slabs())
        values = (sample_voxels(grid.array).astype(np.float32) - black_level) * sample_voxels(amplitudes.fan)
        return replace(amplitudes, intensity_p90=compute_intensity_p90(values))


def _compute_plausible_scale(fan_image: Image) -> np.ndarray:
    """Return (3,) factors on the spacing that give the fan a nominal size; ones unless the spacing is impossible."""
    extent, slice_axis = fan_image.spacing * fan_image.shape, find_slice_axis(fan_image)
    width = np.delete(extent, slice_axis).max()
    if _FAN_WIDTH_RANGE_MM[0] <= width <= _FAN_WIDTH_RANGE_MM[1]:
        return get_working_scale(fan_image, is_ultrasound=True)
    scale = np.full(3, _NOMINAL_FAN_WIDTH_MM / width)
    if (
        not _FAN_WIDTH_RANGE_MM[0] <= extent[slice_axis] * scale[slice_axis] <= _FAN_WIDTH_RANGE_MM[1]
        and not fan_image.is_2d
    ):
        scale[slice_axis] = 0.75 * _NOMINAL_FAN_WIDTH_MM / extent[slice_axis]
    return scale


def _check_calibration(image: Image, scale: np.ndarray) -> tuple[Flag, ...]:
    if np.median(scale) != 1:
        reason = f"an ultrasound picture {_NOMINAL_FAN_WIDTH_MM / np.median(scale):.3g} mm across is not plausible"
    else:
        reason = find_spacing_problem(image, is_ultrasound=True)
    if not reason or reason == image.uncalibrated:  # `measure` reports the image's own problem.
        return ()
    return (FlagCode.UNCALIBRATED.create_flag(True, reason=reason),)

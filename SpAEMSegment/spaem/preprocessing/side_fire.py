"""Frames from the linear array of a side-fire probe: micro-ultrasound, and rotational sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.bounding_box import SWAP_FIRST_AND_LAST_AXES
from spaem.core.calibration import find_spacing_problem, lacks_only_step
from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.filters import average_onto_grid, downsample_image
from spaem.core.image import Image, SpacingSource
from spaem.core.rotational_sweep import RotationalSweep
from spaem.preprocessing.border import remove_border
from spaem.preprocessing.fan import find_slice_axis
from spaem.preprocessing.intensity import clip_outliers, compute_intensity_p90
from spaem.preprocessing.orientation import SIDES, compute_orientation
from spaem.preprocessing.panes import Pane, find_panes
from spaem.preprocessing.scan import Scan

MICRO_TRANSDUCER_MM = 46.08
"""The length of the 29 MHz array, and so the width of its image."""
_TRANSDUCER_TOLERANCE_MM = 0.8
_MAX_MICRO_DEPTH_MM, _MAX_MICRO_PIXEL_MM = 52.0, 0.6
_MIN_CORNER_FILL = 0.5  # Of the lines at the probe's face. A curved array leaves them mostly black.
_LAYER_PIXEL_MM = 0.35
_MIN_REVERSED_LAYER_RATIO = 1.4  # Below this, the probe is taken to lie where scanners draw it: at the bottom.
_PIXEL_MM = 0.7
_NOMINAL_STEP_MM = 1.25
_MARGIN_MM = 10.0  # The gland may continue this far into the black margin around the echoes.


@dataclass(frozen=True, eq=False)
class SideFireFrames:
    """The echo region of a recording, before the side of the probe is known. `frame_axis` is a canonical axis."""

    pane: Pane
    black_level: float
    frame_axis: int

    @classmethod
    def from_image(cls, image: Image) -> Self:
        screen, black_level = remove_border(*clip_outliers(image))
        pane = find_panes(screen, black_level)[0]
        return cls(pane, black_level, find_slice_axis(pane.fan_image))

    @property
    def has_micro_geometry(self) -> bool:
        """Whether the echoes fill a rectangle of square pixels, as wide as the micro-ultrasound array."""
        echoes = self.pane.fan_image
        pixel_mm, size_mm = (np.delete(values, self.frame_axis) for values in (echoes.spacing, self._size_mm))
        if np.ptp(pixel_mm) > 0.02 * pixel_mm.min() or pixel_mm.max() > _MAX_MICRO_PIXEL_MM:
            return False
        is_array_wide = np.abs(size_mm - MICRO_TRANSDUCER_MM).min() < _TRANSDUCER_TOLERANCE_MM
        return bool(is_array_wide and size_mm.max() < _MAX_MICRO_DEPTH_MM and self._is_rectangular)

    def find_probe_side(self, is_micro: bool) -> str:
        """Return the side with the rectal wall, whose thin parallel layers survive averaging along the probe."""
        in_plane = [axis for axis in (1, 2, 0) if axis != self.frame_axis]
        errors = np.abs(self._size_mm[in_plane] - MICRO_TRANSDUCER_MM)
        depth_axis = in_plane[int(is_micro and errors[0] < _TRANSDUCER_TOLERANCE_MM < errors[1])]
        echoes = downsample_image(self.pane.fan_image, np.where(np.arange(3) == depth_axis, _LAYER_PIXEL_MM, np.inf))
        curvature = np.abs(np.diff(echoes.array.ravel(), 2))[1:-1]
        count = max(len(curvature) // 5, 1)
        is_reversed = curvature[:count].sum() > _MIN_REVERSED_LAYER_RATIO * curvature[-count:].sum()
        return next(side for side, end in SIDES.items() if end == (depth_axis, -1 if is_reversed else 1))

    def create_scan(self, probe_side: str, is_micro: bool) -> "SideFireScan":
        """Return the scan. A stack's local axes run along the probe, towards it and across the frames."""
        image, echoes = self.pane.full_image, self.pane.fan_image
        problem = find_spacing_problem(image, is_ultrasound=True)
        has_pixel_problem = bool(problem) and not lacks_only_step(problem)
        scale = np.ones(3)
        if has_pixel_problem and is_micro:
            scale *= MICRO_TRANSDUCER_MM / self._size_mm[3 - self.frame_axis - SIDES[probe_side][0]]
        scale[self.frame_axis] = _NOMINAL_STEP_MM / echoes.spacing[self.frame_axis]
        orientation = compute_orientation(image, probe_side, scale)
        local_echoes = orientation.reorient_to_local(echoes)
        local_frame_axis = int(np.abs(echoes.directions[:, self.frame_axis] @ orientation.axes).argmax())

        is_frame_axis = np.arange(3) == local_frame_axis
        (low, high), (scan_low, scan_high) = local_echoes.corners[[0, -1]], orientation.grid.corners[[0, -1]]
        margin_mm, voxel_mm = _MARGIN_MM * ~is_frame_axis, np.where(is_frame_axis, _NOMINAL_STEP_MM, _PIXEL_MM)
        low, high = np.maximum(low - margin_mm, scan_low), np.minimum(high + margin_mm, scan_high)
        shape = np.rint((high - low) / voxel_mm + 1e-3).clip(1).astype(int)
        affine = np.diag([*((high - low) / shape), 1])
        affine[:3, 3] = low + (high - low) / shape / 2
        grid = Image(np.broadcast_to(False, tuple(shape)), affine, image.name)
        means, has_echoes = average_onto_grid(local_echoes, grid)
        array = np.maximum(means - np.float32(self.black_level), 0)
        faults = [
            replace(fault, end_points=orientation.points_to_local(fault.end_points)) for fault in self.pane.faults
        ]
        scan = SideFireScan(
            orientation,
            is_ultrasound=True,
            coarse=grid.with_array(array / (compute_intensity_p90(array) or 1)),
            fan=has_echoes > 0,
            black_level=self.black_level,
            probe_side=probe_side,
            is_probe_detected=True,
            flags=(FlagCode.UNCALIBRATED.create_flag(True, reason=problem),) if has_pixel_problem else (),
            frame_faults=tuple(faults),
            is_micro=is_micro,
            probe_surface_mm=float(local_echoes.corners[-1, 1]),
        )
        return scan.reorient(SWAP_FIRST_AND_LAST_AXES) if local_frame_axis == 0 and not image.is_2d else scan

    @property
    def _size_mm(self) -> np.ndarray:
        return self.pane.fan_image.spacing * self.pane.fan_image.shape

    @property
    def _is_rectangular(self) -> bool:
        is_lit = self.pane.fan_image.array.max(axis=self.frame_axis) > self.black_level
        edges = is_lit[:3], is_lit[-3:], is_lit[:, :3], is_lit[:, -3:]
        return sum(edge.mean() > _MIN_CORNER_FILL for edge in edges) >= 2 and is_lit.mean() > 0.85


@dataclass(frozen=True, eq=False)
class SideFireScan(Scan):
    """Para-sagittal frames at a nominal step. `probe_surface_mm` is the local coordinate of the first echoes."""

    is_micro: bool = False
    probe_surface_mm: float = 0.0
    sweep: RotationalSweep | None = None

    def with_rotation(self, angles: Sequence[float] | None, step: float | None, radius_mm: float | None) -> Self:
        """Return the scan with its sweep's geometry, or with a flag that asks for it. Angles are in degrees.

        A stack whose step in millimetres the user has stated, and which has no angles, consists of parallel frames.
        """
        source, axes = self.orientation.source, self.orientation.axes
        if source.is_2d:
            return self
        _, depth_axis, frame_axis = np.abs(axes.T @ source.directions).argmax(axis=1).tolist()
        frame_count = source.shape[frame_axis]
        if angles and len(angles) != frame_count:
            raise InputError(f"{source.name}: {len(angles)} angles were given for {frame_count} frames")
        angles = angles or (step and (step * np.arange(frame_count)).tolist()) or None
        if not angles and source.spacing_sources[frame_axis] is SpacingSource.USER:
            return self
        if not (angles and radius_mm):
            missing = ["the angular step or each frame's angle"] * (not angles) + ["the probe's radius"] * (
                not radius_mm
            )
            flag: Flag = FlagCode.ROTATION_UNKNOWN.create_flag(True, missing=" and ".join(missing))
            return replace(self, flags=(*self.flags, flag))
        surface = self.orientation.image_to_local(source).to_index([0, self.probe_surface_mm, 0])
        depth_step = -1 if axes[:, 1] @ source.directions[:, depth_axis] > 0 else 1
        sweep = RotationalSweep(
            tuple(angles), radius_mm, frame_axis, depth_axis, depth_step, float(surface[depth_axis])
        )
        # The labels lie on the frames, where counting voxels gives no volume.
        frames = replace(source, uncalibrated="the frames are planes of a rotation")
        return replace(self, orientation=replace(self.orientation, source=frames), sweep=sweep)

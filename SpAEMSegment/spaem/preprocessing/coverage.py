"""How much of an outlined organ lies beyond a scan: past the end of a sweep, the depth setting or the sector."""

from dataclasses import dataclass

import numpy as np

from spaem.core.image import Image
from spaem.core.morphology import dilate_in_frames, erode_mask
from spaem.core.resample import resample
from spaem.measure.extent import MAX_END_SECTION_RATIO, compute_cap_fraction
from spaem.preprocessing.scan import Scan

_CONTACT_MM = 2.4  # A boundary this close to the edge of the fan is taken to have been stopped by it.
_MIN_EDGE_ECHO = 0.12  # Of the 90th percentile. A darker edge is a shadow or the far field, which fade out.
_CLOSING_MM, _WIDEST_SECTION_RATIO = 3.5, 0.97
_MIN_FAN_CAP = 0.05
_MAX_CAP = 0.2  # Sweeps cut at mid-gland give 0.22 or more, and whole real sweeps 0.13 or less.


@dataclass(frozen=True)
class Coverage:
    """`cap_fraction` is the part of an ellipsoid that would lie beyond the scan on its worst side, up to 0.5."""

    cap_fraction: float
    is_truncated: bool

    @property
    def missing_fraction(self) -> float:
        """The missing volume divided by the visible volume."""
        return self.cap_fraction / (1 - self.cap_fraction)

    @property
    def is_mostly_missing(self) -> bool:
        """Whether the cut is so near the organ's widest section that nothing bounds the part beyond it."""
        return self.cap_fraction > _MAX_CAP


def assess_coverage(scan: Scan, distance: Image, is_sagittal: bool, has_fan_edges: bool) -> Coverage:
    """`distance` is the organ's signed distance in mm, positive inside, on a local grid that ends where the scan does.

    Without `has_fan_edges`, black is not taken to be outside the scan. That suits MRI and an echo-free gel.
    """
    inside, is_2d = distance.array > 0, distance.is_2d
    caps = [0.0]
    for axis in range(int(is_2d), 3):
        # A chord of a still stands for the section of which it is the diameter.
        sections = np.count_nonzero(inside, axis=tuple({0, 1, 2} - {axis})) ** (1 + is_2d)
        caps += [compute_cap_fraction(section / max(sections.max(), 1)) for section in sections[[0, -1]]]
    if not is_2d:
        # An outline closes within a few millimetres of a sweep's end, even if the gland is still at its widest there.
        sections = np.count_nonzero(inside, axis=(1, 2)) / max(np.count_nonzero(inside, axis=(1, 2)).max(), 1)
        end_count = round(_CLOSING_MM / distance.spacing[0]) + 1
        for inwards in (sections, sections[::-1]):
            if inwards[0] > 0.3 and inwards[:end_count].max() > _WIDEST_SECTION_RATIO:
                caps.append(compute_cap_fraction(_WIDEST_SECTION_RATIO))
    # Only the worst side counts: an outline that just reaches both ends is blunt, not truncated.
    is_truncated = max(caps) > compute_cap_fraction(MAX_END_SECTION_RATIO)
    fan_cap = _estimate_cap_beyond_fan(scan, distance, is_2d and is_sagittal) if has_fan_edges else 0.0
    # One chord says too little about the section at a gland's end to withhold its volume.
    end_cap = min(max(caps), _MAX_CAP) if is_2d else max(caps)
    return Coverage(max(end_cap, fan_cap), is_truncated or fan_cap > _MIN_FAN_CAP)


def _estimate_cap_beyond_fan(scan: Scan, distance: Image, is_sagittal_still: bool) -> float:
    """Return the cap fraction of a sphere or disc whose cut face is as large a part of its boundary as the organ's."""
    projection = scan.fan.max(axis=0)
    # The probe's notch, urine and shadows are concavities of the fan, with echoes on both sides of them.
    is_scanned = _is_between(projection, 0) | _is_between(projection, 1)
    is_edge = ~np.pad(is_scanned, 1)[None]
    if is_sagittal_still:  # Its left and right edges are the ends of the gland, which readers outline bluntly.
        is_edge[..., [0, -1]] = False
    for _ in range(round(_CONTACT_MM / scan.coarse.spacing[1:].mean())):
        is_edge = dilate_in_frames(is_edge, 0)
    is_cut = is_edge[:, 1:-1, 1:-1] & (~is_scanned | (scan.coarse.array > _MIN_EDGE_ECHO))
    is_cut_sampled, is_scanned_sampled = (
        resample(scan.coarse.with_array(np.broadcast_to(mask, scan.coarse.shape)), distance, nearest=True) > 0
        for mask in (is_cut, is_scanned)
    )
    inside = (distance.array > 0) & is_scanned_sampled
    boundary = inside & ~erode_mask(np.pad(inside, ((0, 0), (1, 1), (1, 1))))[:, 1:-1, 1:-1]
    cut_fraction = float(is_cut_sampled[boundary].mean()) if boundary.any() else 0.0
    angles = np.linspace(0, np.pi / 2, 32)
    heights = 1 - np.cos(angles)
    fractions = np.sin(angles) / (np.sin(angles) + np.pi - angles) if distance.is_2d else heights / (heights + 2)
    # The band of contact makes the cut seem deeper than it is, by its own width.
    radius_mm = max(float(distance.array.max()), _CONTACT_MM)
    height = max(float(np.interp(cut_fraction, fractions, heights)) - _CONTACT_MM / radius_mm / 2, 0)
    return height**2 * (3 - height) / 4


def _is_between(mask: np.ndarray, axis: int) -> np.ndarray:
    """Return the pixels that lie between the first and the last pixel of `mask` along `axis`."""
    backward = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return np.logical_or.accumulate(mask, axis) & backward

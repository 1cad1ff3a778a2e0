"""The panes of an ultrasound frame: the B-mode images that it declares, each with its window and spacing."""

from dataclasses import dataclass

import numpy as np

from spaem.core.calibration import format_spacing
from spaem.core.image import SpacingSource
from spaem.files.dicom.header import Header
from spaem.files.dicom.regions import (
    COLOUR_FLOW_DATA_TYPE,
    TISSUE_DATA_TYPE,
    UltrasoundRegion,
    Window,
    compute_overlap_area,
    read_regions,
)

SAME_SPACING_TOLERANCE = 1e-3
_NO_CALIBRATION_MESSAGE = "the file has no region calibration and no pixel spacing"
_MIN_INSET_OVERLAP = 0.9  # A region with this fraction inside another is drawn on it.
_MAX_FROZEN_VARIATION = 0.1  # Relative to the pane that varies most between frames.
_MIN_FLOW_CHROMA = 40  # Of 255: above JPEG's error on grey echoes, and below the colours of any flow map.
_SAMPLED_FRAME_COUNT = 9


@dataclass(frozen=True)
class Pane:
    """`pixel_spacing` is mm along i and j, from `spacing_source`. `problem` says why it is unusable, or is empty."""

    window: Window
    pixel_spacing: tuple[float, float]
    spacing_source: SpacingSource
    problem: str = ""


def read_declared_panes(header: Header) -> list[Pane]:
    """Return at least one pane, in reading order. Spectra, traces and boxes drawn on an image are not panes."""
    regions = [region for region in read_regions(header) if region.is_2d]
    regions = [region for region in regions if region.data_type == TISSUE_DATA_TYPE] or regions
    if not regions:
        return [_create_plain_pane(header)]
    panes: list[Pane] = []
    candidates = [_create_region_pane(region, header) for region in regions]
    for pane in sorted(candidates, key=lambda pane: -compute_overlap_area(pane.window)):
        enclosing = [other for other in panes if _is_inset(pane, other)]
        if any(
            np.allclose(other.pixel_spacing, pane.pixel_spacing, rtol=SAME_SPACING_TOLERANCE) for other in enclosing
        ):
            continue
        area = compute_overlap_area(pane.window)
        if any(area >= _MIN_INSET_OVERLAP * compute_overlap_area(other.window) for other in enclosing):
            return [_create_uncalibrated_pane(header, "the frame declares one image at several different scales")]
        panes.append(pane)
    # Panes side by side seldom start on exactly the same row.
    height = header.frame_shape[0]
    return sorted(panes, key=lambda pane: (round(2 * pane.window[0].start / height), pane.window[1].start))


def read_pixel_spacing(header: Header) -> tuple[float, float] | None:
    """Return the first frame's Pixel Spacing as mm along i and j, or None if it is absent or not positive."""
    spacing = np.array(header.get_frame_value(0, "PixelMeasuresSequence", "PixelSpacing") or [0], float).ravel()
    return (float(spacing[1]), float(spacing[0])) if len(spacing) == 2 and (spacing > 0).all() else None


def find_swept_pane(frames: np.ndarray, panes: list[Pane]) -> int:
    """Return the index of the first pane of `frames` (k, j, i) that is not blank, frozen or an inset."""
    if len(panes) == 1:
        return 0
    sampled_frames = sample_frames(frames).astype(np.float32)
    contents = [sampled_frames[:, *pane.window] for pane in panes]
    variation = np.array([content.std(axis=0).mean() for content in contents])
    if not variation.any():
        variation = np.array([content.std() for content in contents])
    is_frozen = variation < _MAX_FROZEN_VARIATION * variation.max()
    is_inset = [any(_is_inset(pane, other) for other in panes) for pane in panes]
    return min(range(len(panes)), key=lambda index: (is_frozen[index], is_inset[index]))


def mask_outside_pane(frames: np.ndarray, pane: Pane, panes: list[Pane]) -> np.ndarray:
    """Return `frames` (k, j, i) with everything outside `pane`, and any inset in it, set to the pane's minimum."""
    inset_windows = [other.window for other in panes if _is_inset(other, pane)]
    content = frames[:, *pane.window]
    if content.shape == frames.shape and not inset_windows:
        return frames
    black_level = content.min()
    masked = np.full_like(frames, black_level)
    masked[:, *pane.window] = content
    for window in inset_windows:
        masked[:, *window] = black_level
    return masked


def remove_colour_flow(frames: np.ndarray, colour_frames: np.ndarray, header: Header) -> np.ndarray:
    """Return `frames` (k, j, i) with Doppler pixels, found in `colour_frames` (k, j, i, 3), set to the box's median."""
    if colour_frames.shape[3] < 3 or colour_frames.dtype != np.uint8:
        return frames
    for region in read_regions(header):
        if region.is_2d and region.data_type == COLOUR_FLOW_DATA_TYPE:
            frames = frames.copy()
            for box, colour_box in zip(frames[:, *region.window], colour_frames[:, *region.window], strict=True):
                is_flow = np.ptp(colour_box, axis=2) > _MIN_FLOW_CHROMA
                if 0 < is_flow.mean() < 0.5:  # If most pixels have colour, it is a tint of the echoes.
                    box[is_flow] = np.median(box[~is_flow])
    return frames


def sample_frames(frames: np.ndarray) -> np.ndarray:
    """Return a view of a few evenly spaced frames."""
    return frames[:: -(-len(frames) // _SAMPLED_FRAME_COUNT)]


def create_resized_pane(pixel_spacing: tuple[float, float], header: Header, evidence: str) -> Pane:
    """Return the whole frame as an uncalibrated pane: a region declared for another size does not locate the image."""
    problem = f"its calibration, {format_spacing(pixel_spacing)}, is for {evidence}"
    return Pane(_get_frame_window(header), pixel_spacing, SpacingSource.ULTRASOUND_REGION, problem)


def _create_plain_pane(header: Header) -> Pane:
    pixel_spacing = read_pixel_spacing(header)
    if pixel_spacing is None:
        return _create_uncalibrated_pane(header, _NO_CALIBRATION_MESSAGE)
    # PS3.3 10.7.1.1: without a calibration type, a capture's Pixel Spacing need not be a size in the patient.
    has_position = header.get_frame_value(0, "PlanePositionSequence", "ImagePositionPatient")
    is_calibrated = header.get("PixelSpacingCalibrationType") or has_position
    if header.is_secondary_capture and not is_calibrated:
        problem = f"it is a screen capture, whose pixel spacing of {format_spacing(pixel_spacing)} is not calibrated"
        return Pane(_get_frame_window(header), pixel_spacing, SpacingSource.DEFAULT, problem)
    return Pane(_get_frame_window(header), pixel_spacing, SpacingSource.HEADER)


def _create_region_pane(region: UltrasoundRegion, header: Header) -> Pane:
    if not all(0 < value < np.inf for value in region.pixel_spacing):
        return Pane(region.window, (1, 1), SpacingSource.DEFAULT, _NO_CALIBRATION_MESSAGE)
    if region.exceeds_frame:
        return create_resized_pane(region.pixel_spacing, header, "a larger frame: it has been resized or cropped since")
    return Pane(region.window, region.pixel_spacing, SpacingSource.ULTRASOUND_REGION)


def _create_uncalibrated_pane(header: Header, problem: str) -> Pane:
    return Pane(_get_frame_window(header), (1, 1), SpacingSource.DEFAULT, problem)


def _get_frame_window(header: Header) -> Window:
    return slice(0, header.frame_shape[0]), slice(0, header.frame_shape[1])


def _is_inset(pane: Pane, other: Pane) -> bool:
    overlap = compute_overlap_area(pane.window, other.window)
    return pane is not other and overlap >= _MIN_INSET_OVERLAP * compute_overlap_area(pane.window)

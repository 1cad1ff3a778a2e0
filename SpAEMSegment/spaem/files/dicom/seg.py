"""Reader of DICOM segmentations: binary, fractional and labelmap."""

from functools import partial

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.files.dicom.header import Header
from spaem.files.dicom.pixels import create_frame_reader
from spaem.files.dicom.segments import LazySegment, create_grid
from spaem.files.dicom.source import DicomSource
from spaem.files.geometry import LPS_TO_RAS

_PLANE_TOLERANCE_MM = 0.02
_LATTICE_TOLERANCE = 0.1  # In voxels: how far a frame may lie from a grid that it is placed on.
_BACKGROUND_CODE = "125040"


def read_segmentation(header: Header, scan: Image | None) -> tuple[Image, list[LazySegment]]:
    """Return a grid, which is `scan` if one is given, and the segments on it."""
    grid, offsets = _locate_frames(header, scan)
    read_frame = create_frame_reader(header)
    is_labelmap = header.get("SegmentationType") == "LABELMAP"
    threshold = (header.get("MaximumFractionalValue") or 1) / 2
    segment_numbers = [
        header.get_frame_value(index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        for index in range(header.frame_count)
    ]
    row_count, column_count = header.frame_shape

    def create_mask(number: int) -> np.ndarray:
        mask = np.zeros(grid.shape, bool)
        for index, (k, j, i) in enumerate(offsets):
            if is_labelmap or segment_numbers[index] == number:
                frame = read_frame(index)
                mask[k, j : j + row_count, i : i + column_count] |= (
                    frame == number if is_labelmap else frame >= threshold
                )
        return mask if scan is None or grid is scan else resample(grid.with_array(mask), scan, nearest=True)

    segments = []
    for item in header.get("SegmentSequence"):
        number, codes = int(item.SegmentNumber), item.get("SegmentedPropertyTypeCodeSequence") or [{}]
        if number and codes[0].get("CodeValue") != _BACKGROUND_CODE:
            name = item.get("SegmentLabel") or f"Segment {number}"
            segments.append(LazySegment(name, number, partial(create_mask, number)))
    return grid if scan is None else scan, segments


def _locate_frames(header: Header, scan: Image | None) -> tuple[Image, np.ndarray]:
    """Return a grid that holds all frames, and (frame, 3): the index on it of each frame's first pixel.

    Empty frames are usually omitted, and frames that are cropped to their segment have their own in-plane origins.
    """
    positions, orientations, spacings = (
        [header.get_frame_value(index, sequence, keyword) for index in range(header.frame_count)]
        for sequence, keyword in (
            ("PlanePositionSequence", "ImagePositionPatient"),
            ("PlaneOrientationSequence", "ImageOrientationPatient"),
            ("PixelMeasuresSequence", "PixelSpacing"),
        )
    )
    if not all([*positions, *orientations, *spacings]):
        return _locate_frames_by_reference(header, scan)
    orientation, spacing = (_get_common_value(header, values) for values in (orientations, spacings))
    row_direction, column_direction = orientation.reshape(2, 3)
    points, normal = np.array([list(point) for point in positions], float), np.cross(row_direction, column_direction)
    heights = points @ normal
    step = _find_step(header, heights, normal, scan)
    last_index = round(np.ptp(heights) / step)
    lowest, highest = points[heights.argmin()], points[heights.argmax()]
    # A tilted gantry shears the stack. Other differences between the origins are shifts by whole pixels.
    candidates = [normal * np.ptp(heights) / last_index, (highest - lowest) / last_index] if last_index else []
    fits = []
    for slice_vector in candidates or [normal * step]:
        axes = np.transpose([row_direction * spacing[1], column_direction * spacing[0], slice_vector])
        indices = np.linalg.solve(axes, (points - lowest).T).T
        fits.append((np.abs(indices - np.rint(indices)).max(), axes, np.rint(indices).astype(int)))
    _, axes, indices = min(fits, key=lambda fit: max(fit[0], _LATTICE_TOLERANCE))
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([axes, lowest + axes @ indices.min(axis=0)])
    offsets = (indices - indices.min(axis=0))[:, ::-1]
    shape = np.add(offsets.max(axis=0), [1, *header.frame_shape])
    return create_grid(header.path, tuple(shape), LPS_TO_RAS @ matrix), offsets


def _get_common_value(header: Header, values: list[list[float]]) -> np.ndarray:
    distinct = np.array([list(value) for value in {id(value): value for value in values}.values()], float)
    if np.ptp(distinct, axis=0).max() > 1e-3:
        raise InputError(f"{header.path}: its frames differ in orientation or in pixel spacing")
    return distinct[0]


def _find_step(header: Header, heights: np.ndarray, normal: np.ndarray, scan: Image | None) -> float:
    """Return the distance between slices in millimetres: the first candidate that divides every gap between frames."""
    gaps = np.diff(np.sort(heights))
    gaps = gaps[gaps > _PLANE_TOLERANCE_MM]
    declared_step, thickness = (
        header.get_frame_value(0, "PixelMeasuresSequence", keyword)
        for keyword in ("SpacingBetweenSlices", "SliceThickness")
    )
    scan_step = None if scan is None else np.abs(normal @ LPS_TO_RAS[:3, :3] @ scan.affine[:3, :3]).max()
    # Slices may overlap or have gaps, so their thickness is the last resort.
    for candidate in filter(None, (declared_step, scan_step, *np.sort(gaps)[:1], thickness, 1)):
        step = abs(float(candidate))
        if step > _PLANE_TOLERANCE_MM and np.allclose(
            gaps / step, np.rint(gaps / step).clip(1), atol=_LATTICE_TOLERANCE
        ):
            return step
    raise InputError(f"{header.path}: its frames are unevenly spaced")


def _locate_frames_by_reference(header: Header, scan: Image | None) -> tuple[Image, np.ndarray]:
    """As `_locate_frames`, for frames without positions: each names the frame of `scan` that it belongs to."""
    error = InputError(f"{header.path}: its frames have no positions, so it needs the scan that it refers to")
    if scan is None or not isinstance(scan.source, DicomSource):
        raise error
    slice_indices = {(reference.uid, reference.frame or 1): k for k, reference in enumerate(scan.source.slices)}
    offsets = np.zeros((header.frame_count, 3), int)
    for index in range(header.frame_count):
        item = (header.get_frame_value(index, "DerivationImageSequence", "SourceImageSequence") or [{}])[0]
        key = item.get("ReferencedSOPInstanceUID", ""), int(item.get("ReferencedFrameNumber") or 1)
        if key not in slice_indices or scan.shape != (len(scan.source.slices), *header.frame_shape):
            raise error
        offsets[index, 0] = slice_indices[key]
    return scan, offsets

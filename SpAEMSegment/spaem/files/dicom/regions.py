"""The Sequence of Ultrasound Regions (PS3.3 C.8.5.5), as typed values."""

from dataclasses import dataclass

from spaem.files.dicom.header import Header

type Window = tuple[slice, slice]
"""Rows and columns of a frame."""

TISSUE_DATA_TYPE, COLOUR_FLOW_DATA_TYPE = 1, 2
_CENTIMETRE_UNIT = 3
_SPATIAL_FORMAT_2D = 1


@dataclass(frozen=True)
class UltrasoundRegion:
    """`window` is clipped to the frame, and `exceeds_frame` says whether that changed it.

    `pixel_spacing` is mm along i and j, and is meaningful if `is_2d`. `reference_column` is the frame's column of the
    reference pixel, usually the middle of the transducer.
    """

    window: Window
    exceeds_frame: bool
    is_2d: bool
    data_type: int
    pixel_spacing: tuple[float, float]
    reference_column: int | None


def read_regions(header: Header) -> list[UltrasoundRegion]:
    regions = []
    for item in header.get("SequenceOfUltrasoundRegions") or []:
        starts = [item.get(f"RegionLocationMin{axis}0") or 0 for axis in "YX"]
        ends = [item.get(f"RegionLocationMax{axis}1") or 0 for axis in "YX"]
        rows, columns = map(_clip_range, starts, ends, header.frame_shape)
        width, height = (10 * abs(item.get(f"PhysicalDelta{axis}") or 0) for axis in "XY")
        is_in_centimetres = all(item.get(f"PhysicalUnits{axis}Direction") == _CENTIMETRE_UNIT for axis in "XY")
        reference_offset = item.get("ReferencePixelX0")
        regions.append(
            UltrasoundRegion(
                window=(rows, columns),
                exceeds_frame=any(end > size for end, size in zip(ends, header.frame_shape, strict=True)),
                is_2d=is_in_centimetres and item.get("RegionSpatialFormat", _SPATIAL_FORMAT_2D) == _SPATIAL_FORMAT_2D,
                data_type=item.get("RegionDataType", TISSUE_DATA_TYPE),
                pixel_spacing=(width, height),
                reference_column=None if reference_offset is None else starts[1] + reference_offset,
            )
        )
    return regions


def compute_overlap_area(*windows: Window) -> int:
    """Return the number of pixels that lie in all `windows`."""
    height, width = (
        max(0, min(part.stop for part in parts) - max(part.start for part in parts))
        for parts in zip(*windows, strict=True)
    )
    return height * width


def _clip_range(start: int, inclusive_end: int, size: int) -> slice:
    stop = min((inclusive_end or size) + 1, size)
    return slice(start, stop) if start < stop else slice(0, size)

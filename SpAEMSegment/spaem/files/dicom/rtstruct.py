"""Reader of RT structure sets. Each ROI is a solid of its own, which no other ROI affects."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files.dicom.header import Header
from spaem.files.dicom.segments import LazySegment, create_grid
from spaem.files.dicom.solids import Solid
from spaem.files.read_errors import CORRUPT_FILE_MESSAGE

if TYPE_CHECKING:
    from pydicom import Dataset

_CONTOUR_DATA_TAG = 0x30060050
_XOR_TYPE = "CLOSEDPLANAR_XOR"
_CLOSED_TYPES = ("CLOSED_PLANAR", _XOR_TYPE)
_DEFAULT_SPACING_MM = 0.5  # Of the grid for contours that have no scan.
_MARGIN_VOXELS = 2


@dataclass(frozen=True)
class _Roi:
    """`polygons` are each (n, 3) in RAS. `description` names the file and the ROI in messages."""

    name: str
    number: int
    description: str
    polygons: list[np.ndarray]
    declared_step: float | None
    is_xor: bool

    @cached_property
    def solid(self) -> Solid:
        return Solid.from_polygons(self.description, self.polygons, self.declared_step, self.is_xor)

    def sample(self, grid: Image) -> np.ndarray:
        return self.solid.sample(grid)


def read_structure_set(header: Header, scan: Image | None, extend: bool) -> tuple[Image, list[LazySegment]]:
    """Return a grid and the ROIs on it. The grid is `scan`, which `extend` enlarges to hold every contour."""
    rois = list(_read_rois(header))
    if not rois:
        raise InputError(f"{header.path}: holds no closed contours")
    if scan is None:
        grid = _create_default_grid(header.path, rois)
    else:
        grid = _extend_grid(header.path, scan, rois) if extend else scan
    return grid, [LazySegment(roi.name, max(roi.number, 1), partial(roi.sample, grid)) for roi in rois]


def list_contour_points(header: Header) -> np.ndarray:
    """Return (n, 3) in RAS: three vertices of each closed contour."""
    samples = [polygon[:: len(polygon) // 3][:3] for roi in _read_rois(header) for polygon in roi.polygons]
    return np.reshape(samples, (-1, 3))


def _read_rois(header: Header) -> Iterator[_Roi]:
    names = {int(item.ROINumber): item.get("ROIName") for item in header.get("StructureSetROISequence") or []}
    for item in header.get("ROIContourSequence") or []:
        number, contours = int(item.ReferencedROINumber), item.get("ContourSequence") or []
        types = [contour.get("ContourGeometricType") for contour in contours]
        # Points and needles enclose no volume.
        closed = [contour for contour, kind in zip(contours, types, strict=True) if kind in _CLOSED_TYPES]
        polygons = [points for contour in closed if len(points := _read_points(header, contour)) >= 3]
        if polygons:
            name = names.get(number) or f"Structure {number}"
            planes = item.get("SourcePixelPlanesCharacteristicsSequence") or [{}]
            step = abs(float(planes[0].get("SpacingBetweenSlices") or 0)) or None
            yield _Roi(name, number, f"{header.path}: ROI {name!r}", polygons, step, _XOR_TYPE in types)


def _read_points(header: Header, contour: "Dataset") -> np.ndarray:
    """Return (n, 3) in RAS, from the raw text: pydicom would create an object for every number."""
    element = contour.get_item(_CONTOUR_DATA_TAG)
    text = element.value if element else b""
    values = np.array(text.rstrip(b"\0 ").split(b"\\") if text else [], float)
    if len(values) < 3 * int(contour.get("NumberOfContourPoints") or 0) or not np.isfinite(values).all():
        raise InputError(f"{header.path}: {CORRUPT_FILE_MESSAGE}")
    return values.reshape(-1, 3) * [-1, -1, 1]


def _list_solids(rois: list[_Roi]) -> list[Solid]:
    """Return the solids of the valid ROIs. An invalid one raises its error only if its mask is requested."""
    solids = []
    for roi in rois:
        with suppress(InputError):
            solids.append(roi.solid)
    return solids or [rois[0].solid]


def _list_extreme_points(solids: list[Solid]) -> np.ndarray:
    """Return (n, 3) in RAS: the vertices, each moved to just within both faces of its slab."""
    offsets = [0.45 * (solid.step or 0) * solid.normal for solid in solids]
    return np.concatenate(
        [solid.points + sign * offset for solid, offset in zip(solids, offsets, strict=True) for sign in (-1, 1)]
    )


def _extend_grid(path: Path, scan: Image, rois: list[_Roi]) -> Image:
    indices = np.rint(scan.to_index(_list_extreme_points(_list_solids(rois))))
    starts, stops = np.minimum(indices.min(axis=0), 0), np.maximum(indices.max(axis=0) + 1, scan.shape)
    matrix = scan.ijk_to_ras
    matrix[:3, 3] = scan.to_ras(starts)
    return create_grid(path, tuple((stops - starts).astype(int)), matrix)


def _create_default_grid(path: Path, rois: list[_Roi]) -> Image:
    """Return a grid with a slice on each plane of the largest ROI, subdivided if another ROI has other planes."""
    solids = _list_solids(rois)
    stacks = [(solid, step) for solid in solids if (step := solid.step)]
    if not stacks:
        raise InputError(f"{path}: its contours lie in one plane, so it needs the scan that it refers to")
    largest, step = max(stacks, key=lambda stack: np.linalg.norm(np.ptp(stack[0].points, axis=0)))
    height_range = np.ptp(largest.heights)
    step = height_range / max(round(height_range / step), 1) or step  # This averages out the rounding of the heights.
    positions = (np.concatenate([solid.points for solid, _ in stacks]) @ largest.normal - largest.heights[0]) / step
    is_on_planes = np.abs(positions - np.rint(positions)).max() < 0.1
    # An odd number of slices for each plane keeps the slabs' faces between slices.
    step /= 1 if is_on_planes else 2 * int(step / _DEFAULT_SPACING_MM / 2) + 1
    axes = largest.frame[:, ::-1] * [_DEFAULT_SPACING_MM, _DEFAULT_SPACING_MM, step]
    origin = largest.heights[0] * largest.normal
    indices = np.rint(np.linalg.solve(axes, (_list_extreme_points(solids) - origin).T))
    starts = indices.min(axis=1) - _MARGIN_VOXELS
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([axes, origin + axes @ starts])
    return create_grid(path, tuple((indices.max(axis=1) - starts + 1 + _MARGIN_VOXELS).astype(int)[::-1]), matrix)

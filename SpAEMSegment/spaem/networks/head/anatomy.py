"""The anatomy of a whole head at 2 mm, as the head network predicts it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spaem.core.blas import single_threaded_blas
from spaem.core.execution import ProgressCallback, ignore_progress
from spaem.core.filters import gaussian_blur
from spaem.core.image import Image, find_bounding_region
from spaem.core.morphology import dilate_mask, erode_mask
from spaem.core.resample import resample
from spaem.core.sampling import compute_quantiles
from spaem.networks.head.architecture import (
    REFERENCE_QUANTILE,
    SIDE_OUTPUT,
    STRIDE,
    VOXEL_MM,
    build_network_input,
)
from spaem.networks.head.components import select_border_components, select_main_component
from spaem.networks.head.downsampling import DownsampledScan
from spaem.networks.head.network import apply_softmax, load_head_network
from spaem.networks.head.pose import compute_centroid, estimate_pose, make_upright_grid, needs_reorientation
from spaem.networks.head.structures import STRUCTURE_INDEX, STRUCTURES, TISSUE_SLICES

FOREGROUND_THRESHOLD = 0.15
"""In the units of `DownsampledScan.image`: above the noise of air and below the darkest tissue."""
_CRANIUM_HEIGHT_MM = 130
"""The centroid of this much of the top of a head lies in the brain, whatever the length of the neck."""
_CORE_RADIUS_MM = 40
_MAX_HEIGHT_MM = 288
"""No brain lies further than this below the top of the foreground, even in a scan of head and neck."""
_MAX_LEVEL_RATIO = 1.15
"""If the brain's intensity differs from the first estimate by more than this factor, the network runs again."""
_UPRIGHT_SHAPE = (96, 112, 96)


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Maps on `grid`, which is the network's scaled input, cropped to the cranium."""

    grid: Image
    probabilities: np.ndarray
    """(structures, *grid.shape), summing to one."""
    right_hemisphere: np.ndarray
    padding_mask: np.ndarray

    @cached_property
    def intracranial_mask(self) -> np.ndarray:
        return self.probabilities[0] < 0.5

    @cached_property
    def tissue_probabilities(self) -> np.ndarray:
        """(3, *grid.shape): CSF, grey matter and white matter."""
        return np.array([self.probabilities[indices].sum(axis=0) for indices in TISSUE_SLICES])

    @cached_property
    def most_probable(self) -> tuple[np.ndarray, np.ndarray]:
        """The index of each voxel's most probable structure, and its probability."""
        return find_maximum(self.probabilities)

    @cached_property
    def pose(self) -> np.ndarray | None:
        """See `estimate_pose`."""
        return estimate_pose(self.grid, self.probabilities, self.right_hemisphere)


@single_threaded_blas()
def predict_anatomy(scan: DownsampledScan, progress: ProgressCallback = ignore_progress) -> Anatomy | None:
    """Return the anatomy of a canonical `scan`, or None if no voxel is predicted to be intracranial."""
    image = scan.image
    if not np.allclose(image.spacing[np.greater(image.shape, 1)], VOXEL_MM) or sorted(image.shape)[1] < STRIDE:
        return None
    foreground = erode_mask(image.array > FOREGROUND_THRESHOLD)
    if not foreground.any():
        return None
    slices, *in_plane = find_bounding_region(foreground, 3)
    region = (slice(max(slices.start, slices.stop - int(_MAX_HEIGHT_MM / VOXEL_MM)), slices.stop), *in_plane)
    image, padding_mask = image.cropped(region), scan.padding_mask[region]
    level = _estimate_brain_level(image.array, foreground[region])
    for _ in range(2):
        anatomy = classify_voxels(image.with_array(image.array / level), padding_mask, progress)
        if anatomy is None:
            break
        ratio = compute_quantiles(anatomy.grid.array[anatomy.intracranial_mask][::5], (REFERENCE_QUANTILE,))[0]
        if 1 / _MAX_LEVEL_RATIO < ratio < _MAX_LEVEL_RATIO or not ratio:
            break
        level *= ratio
    if anatomy and anatomy.pose is not None and needs_reorientation(anatomy.pose):
        return _predict_upright(anatomy, anatomy.pose, image.with_array(image.array / level), progress)
    return anatomy


def find_maximum(maps: Sequence[np.ndarray] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 argmax and the maximum along the first axis, several times faster than `np.argmax`."""
    indices, maximum = np.zeros(maps[0].shape, np.uint8), maps[0].copy()
    for index in range(1, len(maps)):
        np.maximum(indices, (maps[index] > maximum) * np.uint8(index), out=indices)
        np.maximum(maximum, maps[index], out=maximum)
    return indices, maximum


def _predict_upright(initial: Anatomy, pose: np.ndarray, image: Image, progress: ProgressCallback) -> Anatomy:
    """Predict on `image` rotated upright, and return the result on the grid of the `initial` prediction."""
    grid = make_upright_grid(image, pose, initial.grid.centre, _UPRIGHT_SHAPE)
    upright = classify_voxels(grid.with_array(resample(image, grid)), grid.array, progress)
    if upright is None:
        return initial
    *structures, right = (
        resample(upright.grid.with_array(array), initial.grid)
        for array in (*upright.probabilities[1:], upright.right_hemisphere)
    )
    intracranial = np.array(structures) * ~initial.padding_mask
    probabilities = np.concatenate([[1 - intracranial.sum(axis=0)], intracranial]).clip(0, 1)
    return Anatomy(initial.grid, probabilities, right > 0.5, initial.padding_mask)


def _estimate_brain_level(array: np.ndarray, foreground: np.ndarray) -> float:
    first_slice = max(len(foreground) - int(_CRANIUM_HEIGHT_MM / VOXEL_MM), 0)
    centre, radius = compute_centroid(foreground[first_slice:]).astype(int), int(_CORE_RADIUS_MM / VOXEL_MM)
    core = array[first_slice:][tuple(slice(max(index - radius, 0), index + radius) for index in centre)]
    return max(compute_quantiles(core, (REFERENCE_QUANTILE,))[0], FOREGROUND_THRESHOLD)


def _run_network(array: np.ndarray, progress: ProgressCallback) -> tuple[np.ndarray, np.ndarray]:
    """Return (outputs, columns) logits, and for each voxel of `array` its column, or -1 if the gate rejected it."""
    # A frame or thin slab is extruded. Zeros are added inferiorly and anteriorly, so that defacing moves no cell.
    extrusions = [max(STRIDE - size, 0) for size in array.shape]
    padded = np.pad(array, [(count // 2, count - count // 2) for count in extrusions], mode="edge")
    paddings = [-size % STRIDE for size in padded.shape]
    padded = np.pad(padded, [(count, 0) for count in paddings])
    voxel_indices, logits = load_head_network().predict_gated_logits(build_network_input(padded), progress)
    columns = np.full(padded.shape, -1, np.int32)
    columns.ravel()[voxel_indices] = np.arange(len(voxel_indices))
    starts = [padding + extrusion // 2 for padding, extrusion in zip(paddings, extrusions, strict=True)]
    return logits, columns[tuple(slice(start, start + size) for start, size in zip(starts, array.shape, strict=True))]


def classify_voxels(image: Image, padding_mask: np.ndarray, progress: ProgressCallback) -> Anatomy | None:
    """Run the network once on `image`, which is scaled to the brain's level, and keep the main cranium."""
    logits, columns = _run_network(image.array, progress)
    table = apply_softmax(logits[:SIDE_OUTPUT])
    confidence = _scatter_values(np.maximum(1 - 2 * table[0], 0) ** 2, columns) * ~padding_mask
    predicted = confidence > 0
    cranium = ~select_border_components(~select_main_component(confidence, padding_mask))
    if not cranium.any():
        return None
    region = find_bounding_region(cranium, 2)
    columns = np.where(dilate_mask(cranium & predicted) & (cranium | ~predicted), columns, -1)[region]
    # The appended column, which index -1 selects, is that of an extracranial voxel.
    probabilities = np.column_stack([table, np.eye(len(STRUCTURES), 1, dtype=np.float32)]).take(columns, axis=1)
    interior = erode_mask(cranium[region]) & ~padding_mask[region]
    probabilities[STRUCTURE_INDEX["CSF"]] += probabilities[0] * interior
    probabilities[0] *= ~interior
    side = gaussian_blur(_scatter_values(np.tanh(logits[SIDE_OUTPUT] / 2), columns), 1)
    return Anatomy(image.cropped(region), probabilities, side > 0, padding_mask[region])


def _scatter_values(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `values[columns]`, with zero where `columns` is -1."""
    return np.concatenate([values, np.zeros(1, values.dtype)]).take(columns)

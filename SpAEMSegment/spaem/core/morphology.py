"""Binary morphology and connected components, without `scipy.ndimage`, whose import takes longer than they do."""

import numpy as np


def dilate_mask(mask: np.ndarray, steps: int = 1, within: np.ndarray | None = None) -> np.ndarray:
    """Dilate a Boolean `mask` `steps` times by its face neighbours. Each step stays inside `within`, if given."""
    for _ in range(steps):
        previous, mask = mask, mask.copy()
        for axis in range(mask.ndim):
            _dilate_along_axis(previous, mask, axis)
        if within is not None:
            mask &= within
    return mask


def erode_mask(mask: np.ndarray, steps: int = 1) -> np.ndarray:
    """Erode a Boolean `mask` `steps` times by its face neighbours. Voxels beyond the array count as inside."""
    return ~dilate_mask(~mask, steps)


def dilate_in_frames(mask: np.ndarray, slice_axis: int) -> np.ndarray:
    """Dilate a 3D Boolean `mask` by a 3 × 3 square within each slice along `slice_axis`."""
    for axis in {0, 1, 2} - {slice_axis}:
        previous, mask = mask, mask.copy()
        _dilate_along_axis(previous, mask, axis)
    return mask


def _dilate_along_axis(source: np.ndarray, target: np.ndarray, axis: int) -> None:
    source, target = source.swapaxes(0, axis), target.swapaxes(0, axis)
    target[1:] |= source[:-1]
    target[:-1] |= source[1:]


def find_runs(line: np.ndarray) -> np.ndarray:
    """Return (n, 2): the start and stop index of each run of True in a 1D Boolean array."""
    return np.flatnonzero(np.diff(line, prepend=False, append=False)).reshape(-1, 2)


def label_connected_components(mask: np.ndarray, slice_axis: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 component labels of a 3D Boolean `mask`, and the voxel count of each label (0 for label 0).

    Labels start at 1 in raster order, as in `scipy.ndimage.label`. Voxels are 6-connected or, with `slice_axis`,
    8-connected within each slice along that axis.
    """
    # With a border of zeros, each neighbour is at a fixed offset in the flattened array.
    padded = np.zeros(np.add(mask.shape, 1), bool)
    padded[:-1, :-1, :-1] = mask
    flat, offsets = padded.ravel(), [stride for axis, stride in enumerate(padded.strides) if axis != slice_axis]
    if slice_axis is not None:
        offsets += [offsets[0] - offsets[1], offsets[0] + offsets[1]]
    # The graph's nodes are runs along the last axis, or single voxels if that is the slice axis.
    runs = np.add.outer(np.flatnonzero(flat), [0, 1]) if slice_axis == 2 else find_runs(flat)
    run_starts, run_lengths = runs[:, 0].copy(), runs[:, 1] - runs[:, 0]
    is_start = np.zeros_like(flat)
    is_start[run_starts] = True
    adjacent_voxels = [
        np.add.outer([0, step], np.flatnonzero(flat[:-step] & flat[step:] & (is_start[:-step] | is_start[step:])))
        for step in offsets
        if step > 1
    ]
    roots = _find_roots(len(run_starts), np.searchsorted(run_starts, np.hstack(adjacent_voxels), "right") - 1)
    run_labels = np.cumsum(roots == np.arange(len(roots)), dtype=np.int32)[roots]
    labels = np.zeros(mask.shape, np.int32)
    labels[mask] = np.repeat(run_labels, run_lengths)
    return labels, np.bincount(run_labels, run_lengths, minlength=1).astype(int)


def _find_roots(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return, for each node, the lowest node of its component under the (2, n) `edges` (vectorized union-find)."""
    roots = np.arange(node_count)
    while edges.size:
        np.minimum.at(roots, edges.max(axis=0), edges.min(axis=0))
        while (roots != (roots := roots[roots])).any():  # Path compression.
            pass
        edges = roots[edges]
        edges = edges[:, edges[0] != edges[1]]
    return roots

"""Conversion of masks to closed planar contours. Points are array indices, which are integers at voxel centres.

A contour passes through one crossing between each two adjacent pixels that differ. It is traced by marching squares,
smoothed by sliding each crossing between its two pixel centres, and reduced to the vertices that it needs.
"""

from dataclasses import dataclass

import numpy as np

from spaem.core.image import find_bounding_region

AREA_TOLERANCE = 0.005
"""The largest relative difference between the area of a contour and that of its pixels."""
_SMOOTHING_ITERATIONS = 12  # Removes stair steps up to about seven pixels long.
_AREA_ITERATIONS = 4
_CLEARANCE = 0.05  # Pixels between a contour and every pixel centre, so that no reader rounds it across one.
_MAX_CHORD_CROSSINGS = 255  # Bounds the search for the longest chord.


@dataclass(frozen=True)
class _Loops:
    """Closed polygons, concatenated. Each ends with a copy of its first vertex. Points are complex: row + column·i.

    Vertex `points[n]` lies between the pixel centre `inner[n]`, which is in the mask, and `inner[n] + outward[n]`,
    which is not. Simplification keeps the vertices that are `is_fixed`, which include both ends of each polygon.
    """

    points: np.ndarray
    inner: np.ndarray
    outward: np.ndarray
    loop_indices: np.ndarray
    is_fixed: np.ndarray


def trace_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return one polygon, (n, 3) indices, for each 4-connected component of each slice of `mask` (k, j, i).

    Each polygon separates exactly the centres of its pixels from all others, and encloses their area within
    `AREA_TOLERANCE`. A hole is joined to its outline by a channel of zero width. That is DICOM's keyhole technique,
    which has the same meaning to readers that add overlapping contours and to those that subtract them.
    """
    if not mask.any():
        return []
    region = find_bounding_region(mask)
    inner, outward, successors, vertical_count = _find_crossings(np.pad(mask[region], [(0, 0), (1, 1), (1, 1)]))
    loops = _split_cycles(successors)
    loop_indices = np.empty(len(successors), np.intp)
    loop_indices[np.concatenate(loops)] = np.repeat(np.arange(len(loops)), [len(loop) for loop in loops])
    centres, steps = inner[:, 1:] @ [1, 1j], outward @ [1, 1j]
    points, areas = _smooth_crossings(centres, steps, successors, loop_indices)

    # The crossing above the top of a hole, in the same column, lies on its outline or on a higher hole.
    holes = [loop[loop < vertical_count] for loop, area in zip(loops, areas, strict=True) if area < 0]
    tops = np.array([hole[inner[hole, 1].argmin()] for hole in holes], np.intp)
    channel_ends = np.concatenate([tops, tops - 1])
    crossing_indices = np.concatenate([np.arange(len(points)), channel_ends])
    if holes:
        successors = np.concatenate([successors, successors[channel_ends]])
        successors[channel_ends] = np.roll(np.arange(len(points), len(successors)), len(tops))
        loops = _split_cycles(successors)

    lengths = np.array([len(loop) + 1 for loop in loops])
    order = crossing_indices[np.concatenate([part for loop in loops for part in (loop, loop[:1])])]
    last_indices = np.cumsum(lengths) - 1
    is_fixed = np.isin(order, channel_ends)
    is_fixed[last_indices] = is_fixed[last_indices - lengths + 1] = True
    closed = _Loops(points[order], centres[order], steps[order], np.repeat(np.arange(len(loops)), lengths), is_fixed)
    # A polygon's pixel count is the sum of the signed areas of its outline and its holes.
    polygon_indices = np.empty(len(areas), np.intp)
    polygon_indices[loop_indices[order]] = closed.loop_indices
    pixel_counts = np.bincount(polygon_indices, areas)
    is_kept = _restore_area(closed, _select_longest_chords(closed), pixel_counts)
    is_kept[last_indices] = False
    kept = order[is_kept]
    vertices = np.column_stack([inner[kept, 0], points[kept].real - 1, points[kept].imag - 1])
    vertices += [part.start for part in region]
    return np.split(vertices, np.cumsum(np.bincount(closed.loop_indices[is_kept]))[:-1])


def _find_crossings(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Run marching squares on the slices of `mask`, whose border pixels must be False.

    Returns the inner pixel of each crossing (n, 3), the step to its outer pixel (n, 2), the index of the next crossing
    along the contour (n,), and the number of crossings between two rows. Those come first, ordered down each column.
    """
    k, i, j = np.nonzero((mask[:, 1:] != mask[:, :-1]).transpose(0, 2, 1))
    horizontal = np.argwhere(mask[:, :, 1:] != mask[:, :, :-1])
    first_pixels = np.concatenate([np.transpose([k, j, i]), horizontal])
    steps = np.repeat([[0, 1, 0], [0, 0, 1]], [len(k), len(horizontal)], axis=0)
    is_exit = mask[*first_pixels.T][:, None]
    inner, outward = np.where(is_exit, first_pixels, first_pixels + steps), np.where(is_exit, steps, -steps)
    forward = outward[:, [0, 2, 1]] * [0, -1, 1]
    # The contour turns inwards at a saddle, which separates pixels that touch only diagonally.
    has_forward, has_diagonal = mask[*(inner + forward).T][:, None], mask[*(inner + forward + outward).T][:, None]
    next_inner = inner + has_forward * (forward + has_diagonal * outward)
    next_outward = np.where(has_forward, np.where(has_diagonal, -forward, outward), forward)

    def compute_keys(pixels: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(pixels.T), mask.shape) * 5 + directions @ [0, 2, 1]

    keys = compute_keys(inner, outward)
    order = np.argsort(keys)
    return inner, outward[:, 1:], order[np.searchsorted(keys[order], compute_keys(next_inner, next_outward))], len(k)


def _split_cycles(successors: np.ndarray) -> list[np.ndarray]:
    """Return the cycles of the permutation `successors`."""
    links, cycles = successors.tolist(), []
    for index in range(len(links)):
        cycle = []
        while links[index] >= 0:
            cycle.append(index)
            links[index], index = -1, links[index]
        if cycle:
            cycles.append(np.array(cycle))
    return cycles


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cross products of 2D vectors that are stored as complex numbers."""
    return first.real * second.imag - first.imag * second.real


def _smooth_crossings(
    inner: np.ndarray, outward: np.ndarray, successors: np.ndarray, loop_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the smoothed position of each crossing, and the pixel area of each loop, which is negative for a hole."""
    predecessors = np.argsort(successors)
    offsets = np.full(len(inner), 0.5)

    def compute_areas(points: np.ndarray) -> np.ndarray:
        return np.bincount(loop_indices, _cross(points, points[successors])) / 2

    # Midpoint crossings cut an eighth of a pixel from each convex corner, and a loop has four more convex than concave.
    midpoint_areas = compute_areas(inner + offsets * outward)
    target_areas = midpoint_areas + np.sign(midpoint_areas) / 2
    for iteration in range(_SMOOTHING_ITERATIONS + _AREA_ITERATIONS):
        points = inner + offsets * outward
        previous = points[predecessors]
        chords = points[successors] - previous
        gradients = _cross(outward, chords)
        if iteration < _SMOOTHING_ITERATIONS:  # Move halfway to the chord between the two neighbours.
            offsets = (offsets + _cross(previous - inner, chords) / gradients) / 2
        else:  # Newton's step for the area, in which all crossings that are not at a bound move equally.
            residuals = target_areas - compute_areas(points)
            is_free = np.where(residuals[loop_indices] > 0, offsets < 1 - _CLEARANCE, offsets > _CLEARANCE)
            derivatives = np.maximum(np.bincount(loop_indices, gradients * is_free) / 2, _CLEARANCE)
            offsets = offsets + (residuals / derivatives)[loop_indices]
        offsets = offsets.clip(_CLEARANCE, 1 - _CLEARANCE)
    return inner + offsets * outward, target_areas


def _select_longest_chords(loops: _Loops) -> np.ndarray:
    """Return which vertices to keep so that each chord is the longest that still passes between the same pixels.

    For each vertex, a cone holds the directions that pass through all crossings so far (Sklansky and Gonzalez).
    """
    inner_limits = loops.inner + _CLEARANCE / 2 * loops.outward
    outer_limits = loops.inner + (1 - _CLEARANCE / 2) * loops.outward
    farthest = np.arange(len(loops.points)) + 1
    starts = np.flatnonzero(~loops.is_fixed[1:])
    origins = loops.points[starts]
    left, right = inner_limits[starts + 1] - origins, outer_limits[starts + 1] - origins
    for length in range(2, _MAX_CHORD_CROSSINGS + 1):
        ends = starts + length
        chords = loops.points[ends] - origins
        new_left, new_right = inner_limits[ends] - origins, outer_limits[ends] - origins
        is_facing = _cross(new_right, new_left) > 0
        is_valid = is_facing & (_cross(right, chords) >= 0) & (_cross(chords, left) >= 0)
        farthest[starts[is_valid]] = ends[is_valid]
        left = np.where(_cross(new_left, left) > 0, new_left, left)
        right = np.where(_cross(right, new_right) > 0, new_right, right)
        is_open = is_facing & (_cross(right, left) > 0) & ~loops.is_fixed[ends]
        starts, origins, left, right = starts[is_open], origins[is_open], left[is_open], right[is_open]
        if not len(starts):
            break
    is_kept = loops.is_fixed.copy()
    frontier = np.flatnonzero(is_kept[:-1])
    while len(frontier):
        frontier = farthest[frontier]
        frontier = frontier[~is_kept[frontier]]
        is_kept[frontier] = True
    return is_kept


def _restore_area(loops: _Loops, is_kept: np.ndarray, target_areas: np.ndarray) -> np.ndarray:
    """Return `is_kept` with chords bisected until each polygon's area is within `AREA_TOLERANCE` of its target.

    The chords that restore the most area are bisected first. A half that then misses a crossing is bisected again.
    """
    is_kept = is_kept.copy()
    active = np.arange(len(is_kept))
    while len(active):
        vertices = active[is_kept[active]]
        is_chord = loops.loop_indices[vertices[:-1]] == loops.loop_indices[vertices[1:]]
        starts, ends = vertices[:-1][is_chord], vertices[1:][is_chord]
        owners, middles = loops.loop_indices[starts], (starts + ends) // 2
        origins, chords = loops.points[starts], loops.points[ends] - loops.points[starts]

        skipped = active[~is_kept[active]]
        chord_indices = np.searchsorted(starts, skipped) - 1
        depths = _cross(chords[chord_indices], loops.inner[skipped] - origins[chord_indices])
        spans = _cross(loops.outward[skipped], chords[chord_indices])
        is_split = np.zeros(len(starts), bool)
        is_split[chord_indices[np.abs(depths - spans / 2) > (0.5 - _CLEARANCE / 4) * spans]] = True

        residuals = target_areas - np.bincount(owners, _cross(origins, chords), len(target_areas)) / 2
        excess = np.abs(residuals) - 0.98 * AREA_TOLERANCE * target_areas  # The margin is for rounding in the file.
        gains = (_cross(loops.points[middles] - origins, chords) / 2 * np.sign(residuals[owners])).clip(0)
        ranked = np.flatnonzero((excess[owners] > 0) & (middles > starts))
        ranked = ranked[np.lexsort((-gains[ranked], owners[ranked]))]
        earlier_gains = np.cumsum(gains[ranked]) - gains[ranked]
        earlier_gains -= earlier_gains[np.searchsorted(owners[ranked], owners[ranked])]
        is_split[ranked[earlier_gains < excess[owners[ranked]]]] = True

        is_kept[middles[is_split]] = True
        active = active[np.isin(loops.loop_indices[active], owners[is_split], kind="table")]
    return is_kept

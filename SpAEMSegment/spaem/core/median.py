"""An exact median filter, implemented as a selection network of element-wise minima and maxima of whole arrays.

The windows of a small tile of pixels overlap. The pixels that they all share are sorted once. The tile is then halved
down to single pixels, and each half merges in the strip of pixels that it gains. A value that is too high or too low to
be the median is discarded as early as possible. A 9×9 window takes 186 minima and maxima per pixel.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from spaem.core.execution import split_range

_TILE_SIZE = 2  # In pixels. For these windows, larger tiles save no comparisons and need more CPU cache.
_PIXELS_PER_TILE = _TILE_SIZE**2
_TILES_PER_CALL = 1 << 15  # Enough to amortize the overhead of a ufunc call and of acquiring the GIL.


class _Operand(NamedTuple):
    """One of the network's arrays, read at an offset in tiles. The first arrays hold the tile's own pixels."""

    array_index: int
    row_offset: int
    column_offset: int


type _Block = tuple[range, range]
"""Rows and columns of pixels."""
type _Median = tuple[int, int, _Operand]
"""A row and a column of the tile, and the median of the window that starts there."""


class _NetworkBuilder:
    """Records the comparisons. A comparison that another tile also makes, at its own offset, is recorded once."""

    def __init__(self) -> None:
        self.steps: dict[tuple[np.ufunc, _Operand, _Operand], int] = {}

    def _compare_pair(self, first: _Operand, second: _Operand) -> list[_Operand]:
        row, column = min(first.row_offset, second.row_offset), min(first.column_offset, second.column_offset)
        left, right = sorted(
            _Operand(operand.array_index, operand.row_offset - row, operand.column_offset - column)
            for operand in (first, second)
        )
        return [
            _Operand(self.steps.setdefault((ufunc, left, right), _PIXELS_PER_TILE + len(self.steps)), row, column)
            for ufunc in (np.minimum, np.maximum)
        ]

    def merge_sorted(self, first: list[_Operand], second: list[_Operand]) -> list[_Operand]:
        """Merge two sorted lists by Batcher's odd-even merge."""
        if not first or not second:
            return first or second
        if len(first) == len(second) == 1:
            return self._compare_pair(first[0], second[0])
        even, odd = self.merge_sorted(first[::2], second[::2]), self.merge_sorted(first[1::2], second[1::2])
        pairs = [operand for pair in zip(odd, even[1:], strict=False) for operand in self._compare_pair(*pair)]
        return [even[0], *pairs, *odd[len(pairs) // 2 :], *even[1 + len(pairs) // 2 :]]

    def sort_block(self, rows: range, columns: range) -> list[_Operand]:
        """Sort a block of pixels. Its columns are sorted first, because neighbouring blocks share them."""
        if len(rows) * len(columns) <= 1:
            return [
                _Operand(row % _TILE_SIZE * _TILE_SIZE + column % _TILE_SIZE, row // _TILE_SIZE, column // _TILE_SIZE)
                for row in rows
                for column in columns
            ]
        axis = int(len(columns) > 1)
        indices = (rows, columns)[axis]
        split = 1 << (len(indices) - 1).bit_length() - 1
        halves = (_replace_axis((rows, columns), axis, half) for half in (indices[:split], indices[split:]))
        return self.merge_sorted(*(self.sort_block(*half) for half in halves))

    def select_medians(
        self, size: tuple[int, int], origins: _Block, merged_block: _Block, candidates: list[_Operand]
    ) -> list[_Median]:
        """Return the medians of the windows at `origins`. `candidates` are the possible medians in `merged_block`."""
        shared = _intersect_windows(size, origins)
        for axis in (0, 1):
            old, new = merged_block[axis], shared[axis]
            strip = range(new.start, old.start) if new.start < old.start else range(old.stop, new.stop)
            candidates = self.merge_sorted(candidates, self.sort_block(*_replace_axis(merged_block, axis, strip)))
            merged_block = _replace_axis(merged_block, axis, new)
        # The pixels that are not yet merged can shift the median's rank by at most their number.
        discard_count = max(len(candidates) - 1 - (size[0] * size[1] - len(shared[0]) * len(shared[1])), 0) // 2
        candidates = candidates[discard_count : len(candidates) - discard_count]
        if len(origins[0]) == len(origins[1]) == 1:
            return [(origins[0][0], origins[1][0], candidates[0])]
        axis = int(len(origins[1]) >= len(origins[0]))
        split = len(origins[axis]) // 2
        halves = (_replace_axis(origins, axis, half) for half in (origins[axis][:split], origins[axis][split:]))
        return [median for half in halves for median in self.select_medians(size, half, shared, candidates)]


def _replace_axis(block: _Block, axis: int, indices: range) -> _Block:
    return (block[0], indices) if axis else (indices, block[1])


def _intersect_windows(size: tuple[int, int], origins: _Block) -> _Block:
    """Return the pixels that lie in every window of `size` that starts at one of `origins`."""
    return range(origins[0][-1], origins[0][0] + size[0]), range(origins[1][-1], origins[1][0] + size[1])


@dataclass(frozen=True)
class _Network:
    """Each step is a ufunc, two operands and the output buffer's index. The first buffers hold the tile's pixels."""

    steps: list[tuple[np.ufunc, _Operand, _Operand, int]]
    medians: list[_Median]
    buffer_count: int


@cache
def _build_network(size: tuple[int, int]) -> _Network:
    """Build the network, drop the comparisons that no median depends on, and assign reusable buffers."""
    builder, origins = _NetworkBuilder(), (range(_TILE_SIZE), range(_TILE_SIZE))
    shared = _intersect_windows(size, origins)
    medians = builder.select_medians(size, origins, shared, builder.sort_block(*shared))
    # Going backwards, an array is allocated a buffer at its last read, and releases it at the step that writes it.
    live_buffers: dict[int, int] = {}
    free_buffers: list[int] = []

    def assign_buffer(operand: _Operand) -> _Operand:
        index = operand.array_index
        if index >= _PIXELS_PER_TILE and index not in live_buffers:
            live_buffers[index] = free_buffers.pop() if free_buffers else _PIXELS_PER_TILE + len(live_buffers)
        return operand._replace(array_index=live_buffers.get(index, index))

    medians = [(row, column, assign_buffer(operand)) for row, column, operand in medians]
    steps = []
    for (ufunc, first, second), array_index in reversed(builder.steps.items()):
        if array_index in live_buffers:
            steps.append((ufunc, assign_buffer(first), assign_buffer(second), live_buffers[array_index]))
            free_buffers.append(live_buffers.pop(array_index))
    return _Network(steps[::-1], medians, _PIXELS_PER_TILE + len(free_buffers))


def median_filter(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return, for each pixel of a 2D `array`, the median of the window of `size` whose first pixel it is.

    Both sides of `size` must be odd and at least 3. The result is undefined where the window extends past the array.
    """
    network = _build_network(size)
    rows, columns, extra_rows = (-(-length // _TILE_SIZE) for length in (*array.shape, size[0] + _TILE_SIZE))
    result = np.empty((rows, _TILE_SIZE, columns, _TILE_SIZE), array.dtype)
    bands = split_range(rows, -(-rows // max(round(rows * columns / _TILES_PER_CALL), 1)))
    # Rows of tiles are contiguous, so an offset in rows and columns is a single offset in a flat array.
    buffers = np.empty((network.buffer_count, bands[0].stop + extra_rows, columns), array.dtype)
    buffers[:_PIXELS_PER_TILE] = 0
    flat_buffers = buffers.reshape(network.buffer_count, -1)
    get_view = cache(lambda index, start, length: flat_buffers[index, start : start + length])
    calls = []
    for ufunc, first, second, output_index in network.steps:
        first_start = first.row_offset * columns + first.column_offset
        second_start = second.row_offset * columns + second.column_offset
        length = flat_buffers.shape[1] - max(first_start, second_start)
        inputs = get_view(first.array_index, first_start, length), get_view(second.array_index, second_start, length)
        calls.append((ufunc, *inputs, get_view(output_index, 0, length)))
    for band in bands:
        row_count = band.stop - band.start
        for index in range(_PIXELS_PER_TILE):
            row, column = divmod(index, _TILE_SIZE)
            pixels = array[band.start * _TILE_SIZE + row :: _TILE_SIZE, column::_TILE_SIZE][: row_count + extra_rows]
            buffers[index, : len(pixels), : pixels.shape[1]] = pixels
        for ufunc, left, right, output in calls:
            ufunc(left, right, out=output)
        for row, column, median in network.medians:
            values = get_view(
                median.array_index, median.row_offset * columns + median.column_offset, row_count * columns
            )
            result[band, row, :, column] = values.reshape(row_count, columns)
    return result.reshape(rows * _TILE_SIZE, -1)[: array.shape[0], : array.shape[1]]

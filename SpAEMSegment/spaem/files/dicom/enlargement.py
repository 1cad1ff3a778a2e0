"""Detecting a frame that was enlarged after its ultrasound regions were written.

Enlarging by a factor moves every pixel down and to the right by that factor, while the regions stay. The speckle then
extends past its region, or a symmetric fan is centred at that factor times the centre of its region.
"""

from collections.abc import Sequence

import numpy as np

from spaem.core.morphology import label_connected_components
from spaem.files.dicom.regions import UltrasoundRegion, Window

_BLOCKS_PER_SIDE, _MIN_BLOCK_SIZE = 80, 3
_MAX_GROUND_FRACTION = 0.5  # Text and flat panels have more than this fraction of a block at one value.
_MAX_OUTSIDE_FRACTION = 0.01
_MIN_ZOOM = 1.03
_MIN_CENTRE_ZOOM = 1.05  # A shadow on one side of the fan moves its centre by a few percent.
_MIN_SYMMETRY = 0.9


def is_enlarged(frames: np.ndarray, window: Window, regions: Sequence[UltrasoundRegion]) -> bool:
    """Return True if the echoes in `frames` (frame, row, column) are displaced from the region at `window`."""
    height, width = frames.shape[1:]
    if window[0].stop * _MIN_ZOOM > height and window[1].stop * _MIN_ZOOM > width:
        return False
    block_size = max(_MIN_BLOCK_SIZE, min(height, width) // _BLOCKS_PER_SIDE)
    inner_blocks = tuple(slice(-(-part.start // block_size), part.stop // block_size) for part in window)
    echoes = _find_echo_blocks(frames, block_size, inner_blocks)
    # A noisy background, as from a video capture, is indistinguishable from speckle.
    touched_border_count = sum(border.mean() > 0.5 for border in (echoes[0], echoes[-1], echoes.T[0], echoes.T[-1]))
    if not echoes.any() or (touched_border_count > 2 and (window[0].start or window[1].start)):
        return False
    is_outside = echoes.copy()
    is_outside[: -(-window[0].stop // block_size), : -(-window[1].stop // block_size)] = False
    for region in regions:
        is_outside[*(slice(part.start // block_size, -(-part.stop // block_size)) for part in region.window)] = False
    if is_outside.sum() > _MAX_OUTSIDE_FRACTION * echoes.sum():
        return True
    same_window = [region for region in regions if region.window == window]
    is_only_pane = sum(region.is_2d and region.window[1].start >= window[1].stop - 1 for region in regions) == 0
    return is_only_pane and _is_centre_displaced(echoes, block_size, same_window[0])


def _find_echo_blocks(frames: np.ndarray, block_size: int, inner_blocks: tuple[slice, ...]) -> np.ndarray:
    """Return the (row, column) mask of textured blocks that are connected to most of those in `inner_blocks`.

    Texture rather than brightness identifies the echoes, so that a dark far field counts and a grey panel does not.
    """
    rows, columns = (size // block_size for size in frames.shape[1:])
    blocks = frames[:, : rows * block_size, : columns * block_size].reshape(-1, rows, block_size, columns, block_size)
    values = blocks.transpose(0, 1, 3, 2, 4).reshape(-1, rows, columns, block_size**2)
    ground_fraction = (values == values.min(axis=3, keepdims=True)).mean(axis=3)
    is_textured = (ground_fraction <= _MAX_GROUND_FRACTION).mean(axis=0) >= 0.5
    components = label_connected_components(is_textured[None])[0][0]
    sizes = np.bincount(components[inner_blocks].ravel(), minlength=2)[1:]
    return (components == 1 + sizes.argmax()) & is_textured


def _is_centre_displaced(echoes: np.ndarray, block_size: int, region: UltrasoundRegion) -> bool:
    filled_columns = np.flatnonzero(echoes.any(axis=0))
    fan = echoes[:, filled_columns[0] : filled_columns[-1] + 1]
    # Holes are anechoic tissue, so only the outline of each row is compared.
    fan = np.maximum.accumulate(fan, axis=1) & np.maximum.accumulate(fan[:, ::-1], axis=1)[:, ::-1]
    if (fan & fan[:, ::-1]).sum() < _MIN_SYMMETRY * fan.sum():
        return False
    centre = (filled_columns[0] + filled_columns[-1] + 1) * block_size / 2
    rows, columns = region.window
    expected_centre = (columns.start + columns.stop) / 2
    if region.reference_column is not None and abs(centre / max(region.reference_column, 1) - 1) < _MIN_ZOOM - 1:
        return False
    zoom = (centre - block_size / 2) / expected_centre
    height, width = (np.array(echoes.shape) + 1) * block_size
    return bool(zoom >= _MIN_CENTRE_ZOOM and zoom * rows.stop <= height and zoom * columns.stop <= width)

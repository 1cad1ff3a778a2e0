"""Two stills side by side at one scale, as one frame that can be displayed, edited and stored like any other.

The frame's pixels are no larger than those of either still, so `split` returns exactly what was joined.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.errors import InputError
from spaem.core.image import AXIAL, Image, SpacingSource, find_bounding_region

SIDES = ("left", "right")
_MAX_ZOOM = 8  # No two depths of one probe differ so much, and the frame would be huge.
_MARGIN_FRACTION = 0.04  # Of the taller still: the space above each for its caption, and between them.


@dataclass(frozen=True)
class MontageTile:
    """The grid of one still. Outside `window` (top, bottom, left, right, as displayed) it is all `black_level`."""

    shape: tuple[int, ...]
    affine: tuple[float, ...]
    uncalibrated: str
    is_spacing_confirmed: bool
    dtype: str
    black_level: float
    window: tuple[int, ...]
    is_spacing_shared: bool = False

    @classmethod
    def from_image(cls, image: Image) -> Self:
        if not image.is_2d:
            raise InputError(f"{image.name}: has {min(image.shape)} frames, and a pair is two stills: choose one frame")
        displayed = _orient_for_display(image).array
        black_level = np.nan_to_num(displayed.min())
        foreground = displayed != black_level
        window = tuple(
            end
            for part in find_bounding_region(foreground if foreground.any() else ~foreground)[1:]
            for end in (part.start, part.stop)
        )
        grid = tuple(image.affine.ravel().tolist())
        return cls(
            image.shape,
            grid,
            image.uncalibrated,
            image.spacing_confirmed,
            image.array.dtype.name,
            float(black_level),
            window,
            SpacingSource.USER_SHARED in image.spacing_sources,
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        shape, affine, window = (tuple(stored[key]) for key in ("shape", "affine", "window"))
        calibration, is_shared = (stored["uncalibrated"], stored["vouched"]), stored.get("shared", False)
        return cls(shape, affine, *calibration, stored["dtype"], stored["black"], window, is_shared)

    def to_dict(self) -> dict[str, Any]:
        """Return the released form."""
        return {
            "shape": self.shape,
            "affine": self.affine,
            "uncalibrated": self.uncalibrated,
            "vouched": self.is_spacing_confirmed,
            "dtype": self.dtype,
            "black": self.black_level,
            "window": self.window,
            "shared": self.is_spacing_shared,
        }

    @property
    def is_calibrated(self) -> bool:
        """Whether the spacing is known. Exactly 1 mm is the default of a conversion that lost it."""
        return not self.uncalibrated and (self.is_spacing_confirmed or not np.allclose(self.grid.spacing[1:], 1))

    def make_image(self, array: np.ndarray, name: str = "the picture") -> Image:
        image = Image(array, np.reshape(self.affine, (4, 4)), name, self.uncalibrated)
        source = SpacingSource.USER_SHARED if self.is_spacing_shared else SpacingSource.USER
        return image.with_spacing_source(source) if self.is_spacing_confirmed else image

    def crop_to_window(self, array: np.ndarray) -> Image:
        """Return the view of `array`, which lies on this still's grid, that the frame displays."""
        top, bottom, left, right = self.window
        return _orient_for_display(self.make_image(array)).cropped(np.s_[:, top:bottom, left:right])

    @cached_property
    def grid(self) -> Image:
        return self.crop_to_window(np.broadcast_to(False, self.shape))


@dataclass(frozen=True)
class Montage:
    """Positions on the frame are (0, row, column) indices, which stay valid when a scene moves it."""

    tiles: tuple[MontageTile, ...]

    @classmethod
    def from_images(cls, images: Sequence[Image]) -> Self:
        montage = cls(tuple(map(MontageTile.from_image, images)))
        if (zoom := montage._zooms.max()) > _MAX_ZOOM:
            names = " and ".join(image.name for image in images)
            raise InputError(f"{names}: their pixels differ {zoom:.0f} times in size, so one has the wrong spacing")
        return montage

    @staticmethod
    def from_list(stored: Sequence[Mapping[str, Any]]) -> "Montage":
        return _get_cached_montage(tuple(map(MontageTile.from_dict, stored)))

    def to_list(self) -> list[dict[str, Any]]:
        return [tile.to_dict() for tile in self.tiles]

    @cached_property
    def grid(self) -> Image:
        """The frame's geometry, as an axial slice."""
        rows, columns = (self._origins + self._sizes).max(axis=0)
        affine = np.eye(4)
        affine[:3, :3] = AXIAL * [1, self._pixel_mm, self._pixel_mm]
        return Image(np.broadcast_to(False, (1, rows + self._origins[0, 0], columns)), affine)

    @property
    def divider_column(self) -> int:
        """The first column of the right-hand half."""
        return int(self._sizes[0, 1] + self._origins[1, 1]) // 2

    def get_side(self, index: ArrayLike) -> int:
        return int(np.asarray(index)[2] >= self.divider_column)

    def get_top_centre(self, side: int) -> np.ndarray:
        """Return the index of the middle of a still's upper edge."""
        return np.array([0, *(self._origins[side] + self._sizes[side] * [0, 0.5])])

    def join(self, arrays: Sequence[np.ndarray]) -> Image:
        """Return the frame that shows `arrays`, each of which lies on its still's grid."""
        frame = np.full(self.grid.shape, min(array.min() for array in arrays), np.result_type(*arrays))
        for tile, array, zoom, size, (top, left) in zip(
            self.tiles, arrays, self._zooms, self._sizes, self._origins, strict=True
        ):
            frame[0, top : top + size[0], left : left + size[1]] = _resample_nearest(
                tile.crop_to_window(array).array[0], size, 1 / zoom
            )
        return self.grid.with_array(frame)

    def split(self, frame: np.ndarray, is_labelmap: bool = True) -> list[Image]:
        """Return each still's part of `frame` on its own grid. Without `is_labelmap`, `frame` holds the echoes."""
        images = []
        for tile, side, zoom, (top, left) in zip(self.tiles, SIDES, self._zooms, self._origins, strict=True):
            array = (
                np.zeros(tile.shape, frame.dtype) if is_labelmap else np.full(tile.shape, tile.black_level, tile.dtype)
            )
            displayed = tile.crop_to_window(array).array[0]
            displayed[...] = _resample_nearest(frame[0, top:, left:], displayed.shape, zoom)
            images.append(tile.make_image(array, f"the {side} picture"))
        return images

    def apply_tile_geometry(self, side: int, image: Image) -> Image:
        """Return a still as it was read, with the geometry that the montage stores for it."""
        return replace(self.tiles[side].make_image(image.array, image.name), source=image.source)

    def get_index_to_ras(self, side: int) -> np.ndarray:
        """Return the (4, 4) matrix from the frame's indices to the RAS coordinates of one still."""
        matrix = np.diag([1, *1 / self._zooms[side], 1])
        matrix[1:3, 3] = (0.5 - self._origins[side]) / self._zooms[side] - 0.5
        return self.tiles[side].grid.affine @ matrix

    def ras_to_indices(self, side: int, points: ArrayLike) -> np.ndarray:
        """Return the frame's indices of (..., 3) RAS `points` of one still."""
        return replace(self.grid, affine=self.get_index_to_ras(side)).to_index(points) * [0, 1, 1]

    def indices_to_ras(self, side: int, indices: ArrayLike) -> np.ndarray:
        """Return the inverse of `ras_to_indices`."""
        return replace(self.grid, affine=self.get_index_to_ras(side)).to_ras(np.asarray(indices) * [0, 1, 1])

    @cached_property
    def _pixel_mm(self) -> float:
        calibrated_tiles = [tile for tile in self.tiles if tile.is_calibrated] or self.tiles
        return float(min(tile.grid.spacing[1:].min() for tile in calibrated_tiles))

    @cached_property
    def _zooms(self) -> np.ndarray:
        """(2, 2): frame pixels per pixel of each still, down and across. An uncalibrated still is not rescaled."""
        steps = [(tile.grid.spacing[1:], not tile.is_calibrated) for tile in self.tiles]
        return np.array(
            [step / (step.min() if is_uncalibrated else self._pixel_mm) for step, is_uncalibrated in steps]
        ).round(9)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.ceil(self._zooms * [tile.grid.shape[1:] for tile in self.tiles]).astype(int)

    @cached_property
    def _origins(self) -> np.ndarray:
        margin = math.ceil(_MARGIN_FRACTION * self._sizes[:, 0].max())
        return np.array([[margin, 0], [margin, self._sizes[0, 1] + margin]])


@lru_cache(maxsize=8)
def _get_cached_montage(tiles: tuple[MontageTile, ...]) -> Montage:
    """The panel reads a scene's montage at every mouse event, so its cached properties must be shared."""
    return Montage(tiles)


def _orient_for_display(image: Image) -> Image:
    """Return a view of shape (1, rows, columns), with anterior or else superior at the top."""
    view = image.to_canonical()
    normal = view.shape.index(1)
    order = ((0, 1, 2), (1, 0, 2), (2, 1, 0))[normal]
    transposed = replace(view, array=view.array.transpose(order), affine=view.affine[:, [*order, 3]])
    return transposed.cropped(np.s_[:, :: -1 if normal == 1 else 1, :])


def _resample_nearest(plane: np.ndarray, shape: Sequence[int] | np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return `plane` resampled to `shape` pixels, each of which is `steps` original pixels wide."""
    for axis, (size, step) in enumerate(zip(shape, steps, strict=True)):
        plane = plane.take(((np.arange(size) + 0.5) * step).astype(np.intp), axis, mode="clip")
    return plane

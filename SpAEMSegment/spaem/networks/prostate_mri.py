"""The T2 MRI model: a coarse network locates the gland, and a fine network labels its zones."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from spaem.core.bounding_box import BoundingBox
from spaem.core.filters import average_onto_grid, gaussian_blur
from spaem.core.image import Image, find_bounding_region
from spaem.networks.inference import convert_to_probabilities, predict_mirrored_logits
from spaem.networks.model_file import NetworkSpecification, read_network
from spaem.networks.unet import Architecture, UNet

MODEL_PATH = Path(__file__).with_name("prostate_mri.npz")
LOCATOR = NetworkSpecification(
    "locator", Architecture((16, 32, 48, 48), (0, 2, 2, 1), in_plane_levels=1), 1, (3, 2.5, 2.5)
)
ZONES = NetworkSpecification(
    "zones", Architecture((24, 40, 64, 64), (0, 2, 2, 1), in_plane_levels=2), 2, (3, 1.25, 1.25)
)
BLACK_INPUT = -3.0
GAIN_SIGMA_MM = 16.0
_MAX_SEARCH_MM = (360, 256, 256)
_NATIVE_SLICE_RANGE_MM = (2.45, 4.55)
_CROP_HALF_WIDTH_MM = 40
_END_MARGIN_MM = 12
_MAX_HALF_WIDTH_MM = 30


def normalize_intensity[ArrayT: Any](image: ArrayT, is_scanned: ArrayT, blur: Callable[[ArrayT], ArrayT]) -> ArrayT:
    """Return the network input, from -3 to 3, for a non-negative NumPy or PyTorch `image` of any scale near 1.

    Each voxel is divided by the local mean level, which `blur` takes over `GAIN_SIGMA_MM` within the 0 or 1 mask
    `is_scanned`. The mean is of square roots, so that the hot spots of an endorectal coil do not dominate it.
    """
    level = (blur(image**0.5 * is_scanned) / (blur(is_scanned) + 1e-6)) ** 2
    ratio = image * is_scanned / (level + 1e-6)
    return 3 * (ratio - 1) / (ratio + 1)


@cache
def load_network(specification: NetworkSpecification) -> UNet:
    return read_network(MODEL_PATH, specification)


def locate_gland(image: Image, centre: np.ndarray) -> Image:
    """Return the coarse probability of the gland in a non-negative, axis-aligned `image` of scale near 1.

    The axes point superior, posterior and left. At most `_MAX_SEARCH_MM` around `centre` are searched.
    """
    low, high = image.corners[[0, -1]]
    half_size_mm = np.minimum(high - low, _MAX_SEARCH_MM) / 2
    grid = _create_grid(image, LOCATOR, BoundingBox(centre.clip(low + half_size_mm, high - half_size_mm), half_size_mm))
    return _predict_probabilities(image, LOCATOR, grid, mirrors=(1,))[0]


def predict_zones(image: Image, box: BoundingBox) -> list[Image]:
    """Return the probabilities of the peripheral zone and of the rest of the gland, around the gland's `box`.

    `image` is as for `locate_gland`. A very large gland is sampled more coarsely, so that it has a usual size.
    """
    zoom = max(1.0, float(box.half_widths[1:].max()) / _MAX_HALF_WIDTH_MM)
    half_size_mm = np.array([box.half_widths[0] + _END_MARGIN_MM, *[zoom * _CROP_HALF_WIDTH_MM] * 2])
    grid = _create_grid(image, ZONES, BoundingBox(box.centre, half_size_mm), zoom)
    return _predict_probabilities(image, ZONES, grid, mirrors=(1, -1))


def _create_grid(image: Image, specification: NetworkSpecification, box: BoundingBox, zoom: float = 1) -> Image:
    """Return an empty grid of the network's voxels that covers `box`. Slices of a usual thickness are kept."""
    voxel_mm = zoom * np.array(specification.voxel_mm, float)
    if _NATIVE_SLICE_RANGE_MM[0] * zoom <= image.spacing[0] <= _NATIVE_SLICE_RANGE_MM[1] * zoom:
        voxel_mm[0] = image.spacing[0]
    low, high = box.corners
    scan_low, scan_high = image.corners[[0, -1]]
    low[0], high[0] = max(low[0], scan_low[0]), min(high[0], scan_high[0])
    stride = specification.architecture.stride
    shape = stride * np.ceil((high - low) / voxel_mm / stride - 1e-3).clip(1).astype(int)
    # Voxel edges coincide with the scan's, which avoids interpolation where the spacings are multiples.
    first_edge = scan_low + voxel_mm * np.rint(((low + high) / 2 - scan_low) / voxel_mm - shape / 2 + 1e-3)
    affine = np.diag([*voxel_mm, 1])
    affine[:3, 3] = first_edge + voxel_mm / 2
    return Image(np.broadcast_to(False, tuple(shape)), affine)


def _predict_probabilities(
    image: Image, specification: NetworkSpecification, grid: Image, mirrors: tuple[int, ...]
) -> list[Image]:
    """Return each class's probability on the scanned part of `grid`, from logits averaged over left-right `mirrors`."""
    intensity, is_scanned = average_onto_grid(image, grid)
    network_input = normalize_intensity(
        intensity, is_scanned, lambda field: gaussian_blur(field, GAIN_SIGMA_MM / np.array(specification.voxel_mm))
    )
    logits = predict_mirrored_logits(load_network(specification), network_input, BLACK_INPUT, mirrors)
    region = find_bounding_region(is_scanned > 0)
    return [grid.with_array(probability).cropped(region) for probability in convert_to_probabilities(logits)]

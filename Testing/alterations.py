"""Simulated acquisition and recording artefacts for a sweep whose frames are stacked along its first axis.

An alteration is a function of the image, its labels and a random generator. Each `make_` function returns one.
"""

import numpy as np
from scipy import ndimage

from spaem.core.image import Image


def to_uint8_image(image, array):
    return image.with_array(np.rint(array).clip(0, 255).astype(np.uint8))


def make_noise(sigma):
    return lambda image, _, random: to_uint8_image(image, image.array + random.normal(0, sigma, image.shape))


def make_gain(factor, offset=0):
    return lambda image, *_: to_uint8_image(image, image.array * float(factor) + offset)


def make_gamma(power):
    return lambda image, *_: to_uint8_image(image, 255 * (image.array / 255) ** power)


def make_grey_border(level, sigma=0):
    def alter_sweep(image, _, random):
        outside = ~np.array([ndimage.binary_fill_holes(frame > 2) for frame in image.array])
        return to_uint8_image(image, np.where(outside, level, image.array) + random.normal(0, sigma, image.shape))

    return alter_sweep


def make_upsampling(factors, order=1):
    def alter_sweep(image, *_):
        array = ndimage.zoom(image.array, factors, order=order, mode="nearest", grid_mode=True)
        steps = np.divide(image.shape, array.shape)
        affine = image.affine * [*steps, 1]
        affine[:3, 3] = image.to_ras((steps - 1) / 2)
        return Image(array, affine)

    return alter_sweep


def add_extreme_voxels(image, _, random):
    """Set 20 voxels to values far outside the grey range."""
    array = image.array.astype(np.float32)
    array.flat[random.choice(array.size, 20)] = random.choice([-3000, 30000], 20)
    return image.with_array(array)


def add_overlay(image, *_):
    """Draw a Doppler box and a line of text on every frame."""
    array, (rows, columns) = image.array.copy(), np.array(image.shape[1:]) // 8
    array[:, [3 * rows, 5 * rows], 2 * columns : 5 * columns] = 255
    array[:, 3 * rows : 5 * rows, [2 * columns, 5 * columns]] = 255
    array[:, 2 * rows : 2 * rows + 3, 3 * columns : 6 * columns : 2] = 255
    return image.with_array(array)


def find_frame_index(labels, gland_fraction):
    frames = np.flatnonzero(labels.array.any(axis=(1, 2)))
    return frames[int(gland_fraction * (len(frames) - 1))]


def make_pause(frame_count, sigma=0):
    def alter_sweep(image, labels, random):
        repeats = np.ones(image.shape[0], int)
        repeats[find_frame_index(labels, random.uniform(0.15, 0.85))] += frame_count
        array = np.repeat(image.array, repeats, axis=0)
        return to_uint8_image(image, array + (array > 0) * random.normal(0, sigma, array.shape))

    return alter_sweep


def make_contact_loss(start, stop, echo_fraction=0.1, speckle=0):
    """Scale the echoes by `echo_fraction` from `start` to `stop` of the gland's length. A None `stop` is the end."""

    def alter_sweep(image, labels, random):
        array, affected_frames = (
            image.array.astype(float),
            slice(find_frame_index(labels, start), stop and find_frame_index(labels, stop)),
        )
        array[affected_frames] = array[affected_frames] * echo_fraction + (
            array[affected_frames] > 0
        ) * random.rayleigh(speckle, array[affected_frames].shape)
        return to_uint8_image(image, array)

    return alter_sweep


def make_second_pane(axis, live):
    """Add a pane along `axis`: a frozen frame or, if `live`, a smaller copy of the sweep."""

    def alter_sweep(image, *_):
        pane = np.repeat(image.array[image.shape[0] // 2][None], image.shape[0], axis=0)
        if live:
            scaled, pane = ndimage.zoom(image.array[::-1], (1, 0.8, 0.8), order=1), np.zeros_like(image.array)
            pane[:, : scaled.shape[1], -scaled.shape[2] :] = scaled
        return image.with_array(np.concatenate([image.array, pane], axis=axis))

    return alter_sweep


HARMLESS = {
    "noise of 2 levels": make_noise(2),
    "noise of 6 levels": make_noise(6),
    "grey border": make_grey_border(35),
    "noisy grey border": make_grey_border(16, 2),
    "raised black": make_gain(0.9, 20),
    "gamma 0.6": make_gamma(0.6),
    "gamma 1.6": make_gamma(1.6),
    "finer pixels": make_upsampling((1, 2, 2)),
    "doubled frames": make_upsampling((2, 1, 1), order=0),
    "extreme voxels": add_extreme_voxels,
    "overlay": add_overlay,
}
HARMFUL = {
    "gain × 2": make_gain(2),
    "gain × 3": make_gain(3),
    "gain × 5": make_gain(5),
    "crushed blacks": make_gain(1.5, -50),
    "short pause": make_pause(3),
    "noisy pause": make_pause(10, 3),
    "contact lost to the end": make_contact_loss(0.6, None),
    "contact lost in noise": make_contact_loss(0.7, None, 0, 12),
    "contact lost for a while": make_contact_loss(0.35, 0.55, 0.2),
    "frozen pane": make_second_pane(2, live=False),
    "live pane": make_second_pane(2, live=True),
    "live pane below": make_second_pane(1, live=True),
}

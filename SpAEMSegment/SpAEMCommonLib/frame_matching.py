"""Matching of the frames that Slicer loaded with those that SpAEM reads from the same files.

The two readers may order, rescale and convert colours differently, so frames are compared by correlation.
"""

import numpy as np

_MIN_CORRELATION = 0.999
_SAMPLES_PER_FRAME = 4000


def containsAllFrames(stored: np.ndarray, loaded: np.ndarray) -> bool:
    """Return whether each frame of `loaded` that is not blank is a frame of `stored`. Both are (k, j, i)."""
    isBlank = np.ptp(_samplePixels(loaded), axis=1) == 0
    return bool((_correlateFrames(stored, loaded).max(axis=1) > _MIN_CORRELATION)[~isBlank].all())


def findFrame(stored: np.ndarray, loaded: np.ndarray, preferredIndex: int) -> int | None:
    """Return the index in `stored` (k, j, i) of the first frame of `loaded`, or None if it is not there.

    The frames of a frozen image are identical, so `preferredIndex` is returned if it is among the matches.
    """
    correlations = _correlateFrames(stored, loaded)[0]
    matches = np.flatnonzero(correlations > _MIN_CORRELATION)
    if not len(matches):
        return None
    return preferredIndex if preferredIndex in matches else int(correlations.argmax())


def _samplePixels(frames: np.ndarray) -> np.ndarray:
    return frames.reshape(len(frames), -1)[:, :: frames[0].size // _SAMPLES_PER_FRAME + 1].astype(float)


def _correlateFrames(stored: np.ndarray, loaded: np.ndarray) -> np.ndarray:
    """Return (loaded, stored): the absolute correlation of each pair of frames."""

    def standardize(frames: np.ndarray) -> np.ndarray:
        samples = _samplePixels(frames)
        samples -= samples.mean(axis=1, keepdims=True)
        return samples / np.maximum(np.linalg.norm(samples, axis=1, keepdims=True), 1e-30)

    return np.abs(standardize(loaded) @ standardize(stored).T)

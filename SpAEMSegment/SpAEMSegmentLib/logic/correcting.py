"""Applies a result's drags and paint, and the current edge points and ends, to the labels of a new fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spaem.core.image import Image, Region
from spaem.editing import Corrections, Ends, LabelCorrector
from SpAEMSegmentLib.logic.label_snapshot import LabelSnapshot

_END_RADIUS_MM = 6.0


@dataclass(frozen=True)
class CorrectedLabels:
    """`corrector` holds the fit's own labels, so that a later drag deforms the same surface."""

    labels: Image
    corrections: Corrections
    corrector: LabelCorrector


def updateCorrections(snapshot: LabelSnapshot, pointsRas: Sequence[Sequence[float]], ends: Ends) -> Corrections:
    """Return the corrections of `snapshot` with these edge points and ends."""
    if not snapshot.hasSurface:
        return snapshot.corrections
    return snapshot.corrections.with_ends(ends).with_points(snapshot.labels, np.reshape(pointsRas, (-1, 3)))


def changesFit(corrections: Corrections) -> bool:
    """A fit already passes through the edge points, so those alone leave it identical to the command line's."""
    return corrections.is_edited or corrections.ends.is_set


def correctLabels(
    fitLabels: Image, snapshot: LabelSnapshot, pointsRas: Sequence[Sequence[float]], ends: Ends
) -> CorrectedLabels:
    corrections, corrector = (
        updateCorrections(snapshot, pointsRas, ends),
        LabelCorrector(fitLabels, snapshot.hasSurface),
    )
    return CorrectedLabels(
        corrector.apply(corrections) if changesFit(corrections) else fitLabels, corrections, corrector
    )


def createEndsMask(grid: Image, endIndices: np.ndarray) -> np.ndarray:
    """Return the pixels of a montage around a diameter's (2, 3) ends. Holding them keeps its length when α changes."""
    rows, columns = np.ogrid[: grid.shape[1], : grid.shape[2]]
    distances = [
        np.hypot((rows - end[1]) * grid.spacing[1], (columns - end[2]) * grid.spacing[2]) for end in endIndices
    ]
    return (np.minimum(*distances) < _END_RADIUS_MM)[None]


def applyPaint(regionLabels: Image, region: Region, corrections: Corrections, shape: tuple[int, ...]) -> Image:
    """Return `regionLabels`, which are `region` of a grid of `shape`, with the painted voxels of `corrections`."""
    if not corrections.paint:
        return regionLabels
    array = regionLabels.array.copy()
    corrections.paint.write_to(array, region, shape)
    return regionLabels.with_array(array)

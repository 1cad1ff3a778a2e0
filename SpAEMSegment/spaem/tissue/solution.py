"""The fitted means, from which the labels follow for any α and β."""

from dataclasses import dataclass, field

import numpy as np

from spaem.core.errors import Flag
from spaem.core.image import Region, intersect_regions
from spaem.tissue.estimation import Estimate
from spaem.tissue.markov import CancellationCheck, Energy, never_cancel
from spaem.tissue.mean_fields import IntensityModel
from spaem.tissue.nuclei import NucleusLabels
from spaem.tissue.potentials import UnaryPotentials

_HALO_VOXELS = 2
"""The margin that is classified with a window. A change of label rarely propagates further."""
_MAX_CACHED_WINDOWS = 6
"""Two for each of the three slice views."""


@dataclass(frozen=True, eq=False)
class Solution:
    """`estimate` has the labels at the default `alpha` and `beta`. A class's index is its label value minus one."""

    potentials: UnaryPotentials
    estimate: Estimate
    alpha: float
    flags: tuple[Flag, ...] = ()
    uses_anatomy: bool = False
    nuclei: NucleusLabels | None = None
    _windows: dict[Region, UnaryPotentials] = field(default_factory=dict, init=False, repr=False)

    @property
    def model(self) -> IntensityModel:
        return self.estimate.model

    @property
    def beta(self) -> float:
        return self.potentials.compute_default_beta(self.model)

    def build_energy(self, alpha: float, beta: float, check_cancelled: CancellationCheck = never_cancel) -> Energy:
        return self.potentials.build_energy(self.model, alpha, beta, check_cancelled)

    def compute_labels(
        self, alpha: float, beta: float, check_cancelled: CancellationCheck = never_cancel
    ) -> np.ndarray:
        """Return the class indices of the masked region."""
        if (alpha, beta) == (self.alpha, self.beta):
            return self.estimate.labels
        labels = self.build_energy(alpha, beta, check_cancelled).minimise(check_cancelled)
        return labels.reshape(self.potentials.region.shape)

    def compute_window_labels(self, window: Region, alpha: float, beta: float) -> np.ndarray:
        """Return the class indices of a `window` of the masked region, from the energy of that window and a halo."""
        if (alpha, beta) == (self.alpha, self.beta):
            return self.estimate.labels[window]
        padded = tuple(slice(max(axis.start - _HALO_VOXELS, 0), axis.stop + _HALO_VOXELS) for axis in window)
        if padded not in self._windows:
            if len(self._windows) == _MAX_CACHED_WINDOWS:
                self._windows.clear()
            self._windows[padded] = self.potentials.crop(padded, self.model)
        labels = self._windows[padded].build_energy(self.model, alpha, beta, never_cancel).minimise()
        interior, _ = intersect_regions(padded, window, self.potentials.region.shape)
        return labels.reshape(self.estimate.labels[padded].shape)[interior]

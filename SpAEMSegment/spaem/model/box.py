"""A box around an organ."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from spaem.core.bounding_box import BoundingBox
from spaem.core.errors import InputError
from spaem.core.image import Image, find_bounding_region
from spaem.preprocessing.orientation import Orientation


@dataclass(frozen=True, eq=False)
class Box:
    """The (3,) `centre`, and as the columns of `half_edges` the vectors from it to three faces, in RAS millimetres."""

    centre: np.ndarray
    half_edges: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "centre", np.asarray(self.centre, float))
        object.__setattr__(self, "half_edges", np.asarray(self.half_edges, float))
        if not (np.isfinite(self.centre).all() and np.isfinite(self.half_edges).all()):
            raise InputError("The box has a corner that is not a number")

    @classmethod
    def from_corners(cls, first: ArrayLike, second: ArrayLike) -> Self:
        """Return the box along the patient's axes between two opposite RAS corners."""
        corners = np.array([first, second], float)
        return cls(corners.mean(axis=0), np.diag(np.ptp(corners, axis=0) / 2))

    @classmethod
    def around(cls, mask: Image) -> Self:
        """Return the smallest box along the mask's own axes that contains its non-zero voxels."""
        foreground = mask.array != 0
        if not foreground.any():
            raise InputError(f"{mask.name}: the mask is empty")
        block = mask.cropped(find_bounding_region(foreground))
        return cls(block.centre, block.affine[:3, :3] * np.array(block.shape) / 2)

    @property
    def corners(self) -> np.ndarray:
        return self.centre + np.array(list(itertools.product((-1, 1), repeat=3))) @ self.half_edges.T

    def to_local_box(self, orientation: Orientation) -> BoundingBox:
        """Return the bounding box, along a scan's local axes, of the ellipsoid that fills this box."""
        edges = orientation.to_local[:3, :3] @ self.half_edges
        squared_cosines = (edges / np.maximum(np.linalg.norm(edges, axis=0), 1e-12)) ** 2
        squares = (edges**2).sum(axis=1)
        # An ellipsoid along the scan's axes reaches sqrt(cosinesᵀ · half²) along the box's. Near 45° that has no
        # stable inverse, and the ellipsoid along the box's axes is used instead.
        if abs(np.linalg.det(squared_cosines)) > 0.5:
            solved = np.linalg.solve(squared_cosines.T, (edges**2).sum(axis=0))
            squares = solved if (solved > squares / 2).all() else squares
        centre, half_widths, scan_half_widths = (
            orientation.points_to_local(self.centre),
            np.sqrt(squares),
            orientation.grid.corners[-1],
        )
        if (np.abs(centre) - half_widths > scan_half_widths + 1e-6).any():
            raise InputError(f"The box lies outside {orientation.source.name}: its corners must be in RAS millimetres")
        if orientation.grid.is_2d:
            centre[0], half_widths[0] = 0, half_widths[1:].mean()
        if (half_widths < orientation.grid.spacing / 2.01)[orientation.grid.is_2d :].any():
            raise InputError(f"The box is thinner than a voxel of {orientation.source.name}")
        return BoundingBox(centre, half_widths)

"""A prior: the atlas in two alignments, and what was learned from images."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from spaem.core.bounding_box import SWAP_FIRST_AND_LAST_AXES, BoundingBox
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.em.atlas import Atlas
from spaem.model import archive
from spaem.model.box import Box
from spaem.model.detectors import DETECTORS, FORMAT_1_DETECTOR
from spaem.model.settings import DEFAULT_ALPHA, PriorSettings, Tuning
from spaem.preprocessing.orientation import Orientation, compute_mask_bounding_box, compute_orientation
from spaem.shape.masks import fit_shape_model
from spaem.shape.model import ShapeModel
from spaem.shape.rays import get_rays

STARTER_PATH = Path(__file__).with_name("starter.npz")
_ATLAS_KEYS = ("image_atlas", "organ_atlas")


@dataclass(frozen=True, eq=False)
class Prior:
    """`image_atlas` is in local millimetres, which `to_world` maps to RAS. `organ_atlas` is in half-widths.

    The axes of an `oriented` prior follow the probe, and those of any other follow the header. `shape` is None for an
    organ that is not star-shaped. `cases` is the number of training cases, and zero for a plain probability volume.
    """

    classes: dict[int, str]
    cases: int
    settings: PriorSettings
    image_atlas: Atlas
    organ_atlas: Atlas
    to_world: np.ndarray
    oriented: bool = False
    shape: ShapeModel | None = None
    tuning: Tuning = Tuning()  # noqa: RUF009
    field_of_view_range: np.ndarray | None = None
    """(2, 3): the smallest and largest size of the training grids in mm, if their centres were aligned."""

    @property
    def name(self) -> str:
        """The name that error messages use."""
        return self.image_atlas.name

    @property
    def learned(self) -> bool:
        """Whether the prior has a boundary detector that was trained on images."""
        return bool(self.shape and self.shape.detector)

    @property
    def alpha(self) -> float | None:
        """The α that cross-validation selected for use without a box, if the cases had images."""
        return self.tuning.alpha

    @property
    def is_world_aligned(self) -> bool:
        """Whether, without a box, the atlas stays at its world position and no search locates the organ."""
        return self.settings.align == "world" and not self.learned

    @cached_property
    def sagittal(self) -> "Prior":
        """The prior for sagittal stills. It requires a 3D shape model."""
        assert self.shape
        organ_atlas = self.organ_atlas
        symmetrized = (
            organ_atlas.probabilities
            + organ_atlas.transform(np.diag([-1, 1, 1, 1])).resample_to(organ_atlas.get_foreground())[1:]
        ) / 2
        return replace(
            self,
            settings=replace(self.settings, align="centre"),
            image_atlas=self.image_atlas.transform(SWAP_FIRST_AND_LAST_AXES),
            organ_atlas=replace(organ_atlas, probabilities=symmetrized).transform(SWAP_FIRST_AND_LAST_AXES),
            oriented=True,
            shape=self.shape.sagittal,
        )

    def volumes(self) -> dict[int, Image]:
        """Return each class's probability image by label value, in world coordinates."""
        return dict(zip(self.classes, self.image_atlas.transform(self.to_world).get_class_images(), strict=True))

    def register_atlas(self, orientation: Orientation, box: BoundingBox | None = None) -> Atlas:
        """Return the atlas in a scan's local coordinates: stretched to `box`, or else where the cases lay."""
        if box is None and self.settings.align == "world":
            return self.image_atlas.transform(orientation.to_local @ self.to_world)
        if self.organ_atlas.probabilities.shape[1] == 1 and not orientation.grid.is_2d:
            raise InputError(
                f"{self.name}: made from single frames, so it cannot outline the volume {orientation.source.name}"
            )
        rotation = np.eye(4)
        rotation[:3, :3] = np.eye(3) if self.oriented else orientation.rotation_from_header
        return (
            self.image_atlas.transform(rotation)
            if box is None
            else self.organ_atlas.transform(rotation).transform(box.matrix)
        )

    def resample_atlas(self, grid: Image, box: Box | None = None) -> np.ndarray:
        """Return ξ at the voxels of `grid`: (1 + classes, z, y, x), with the background first."""
        orientation = compute_orientation(grid)
        return self.register_atlas(orientation, box.to_local_box(orientation) if box else None).resample_to(
            orientation.image_to_local(grid)
        )

    def to_bytes(self) -> bytes:
        """Return the content of the prior's file. Equal priors give equal bytes."""
        settings, tuning = self.settings, self.tuning
        header = {
            "classes": list(self.classes.items()),
            "cases": self.cases,
            "settings": {"smoothing": settings.smoothing, "align": settings.align, "modality": settings.modality},
            "tuning": {
                "alpha": tuning.alpha,
                "alpha_boxed": tuning.alpha_boxed,
                "network_weight": tuning.network_weight,
                "range_scale": tuning.range_scale,
                "range_scale_boxed": tuning.range_scale_boxed,
                "boundary_offset": tuning.boundary_offset,
                "zones_swapped": tuning.zones_swapped,
            },
            "oriented": self.oriented,
        }
        arrays = {"to_world": self.to_world}
        for key, atlas in zip(_ATLAS_KEYS, (self.image_atlas, self.organ_atlas), strict=True):
            arrays |= {key: atlas.quantize(), f"{key}_affine": atlas.affine}
        if self.field_of_view_range is not None:
            arrays["fields"] = self.field_of_view_range
        if self.shape:
            mean_box = np.array([self.shape.mean_box.centre, self.shape.mean_box.half_widths])
            arrays |= {"shape_mean": self.shape.mean, "shape_modes": self.shape.modes, "shape_frame": mean_box}
            if detector := self.shape.detector:
                detector_header, detector_arrays = detector.serialize()
                header |= {"detector": detector.name, **detector_header}
                arrays |= detector_arrays
        return archive.pack_archive(header, arrays)

    @staticmethod
    def from_bytes(data: bytes, name: str = "the prior") -> "Prior":
        return archive.unpack_archive(data, name, lambda header, arrays: _read_prior(header, arrays, name))

    @staticmethod
    def from_volume(volume: Image) -> "Prior":
        """Return the prior of one class whose probability `volume` stays at its world position."""
        lowest, highest = float(volume.array.min()), float(volume.array.max())
        if not (lowest > -1e-3 and highest < 1 + 1e-3):
            raise InputError(f"{volume.name}: not a probability: its values run from {lowest:g} to {highest:g}")
        if highest <= 0:
            raise InputError(f"{volume.name}: the probability is zero everywhere")
        orientation = compute_orientation(volume)
        atlas = Atlas(orientation.grid.array.astype(np.float32).clip(0, 1)[None], orientation.grid.affine, volume.name)
        mask = orientation.grid.with_array(atlas.probabilities[0] >= min(highest, 1) / 2)
        box = compute_mask_bounding_box(mask)
        organ_atlas = atlas.transform(np.linalg.inv(box.matrix))
        shape = fit_shape_model([mask], box[None]) if highest - lowest > 0.5 else None
        settings, to_world = PriorSettings(align="world"), np.linalg.inv(orientation.to_local)
        return Prior({1: "Label 1"}, 0, settings, atlas, organ_atlas, to_world, shape=shape)


@cache
def starter_prior() -> Prior:
    """Return the built-in prior for conventional transrectal ultrasound, which is trained on phantoms only."""
    return Prior.from_bytes(STARTER_PATH.read_bytes(), "the starter prior")


def _read_prior(header: archive.Header, arrays: dict[str, np.ndarray], name: str) -> Prior:
    """Raises `ValueError` if the arrays are inconsistent."""
    classes = {int(value): str(label) for value, label in header["classes"]}
    atlases = [Atlas.from_quantized(arrays[key], arrays[f"{key}_affine"], name) for key in _ATLAS_KEYS]
    is_valid = all(0 < value < 2**16 for value in classes)
    for atlas in atlases:
        is_valid &= len(atlas.transform(arrays["to_world"]).get_class_images()) == len(classes) and bool(
            0 < atlas.probabilities.max() <= 1
        )
    shape = _read_shape(header, arrays, name) if "shape_mean" in arrays else None
    if not is_valid:
        raise ValueError
    tuning = Tuning.from_dict(header["tuning"])
    if header["format"] < 4 and shape and shape.detector:
        # These formats' α weighed the atlas against the shape model's outline, which equation 11 no longer does.
        tuning = replace(tuning, alpha=DEFAULT_ALPHA, alpha_boxed=DEFAULT_ALPHA)
    return Prior(
        classes, int(header["cases"]), PriorSettings.from_dict(header["settings"]), atlases[0], atlases[1],
        arrays["to_world"], bool(header["oriented"]), shape, tuning,
        arrays["fields"].reshape(2, 3) if "fields" in arrays else None,
    )  # fmt: skip


def _read_shape(header: archive.Header, arrays: dict[str, np.ndarray], name: str) -> ShapeModel:
    detector_name = header.get("detector", FORMAT_1_DETECTOR if header.get("layers") else None)
    if detector_name and detector_name not in DETECTORS:
        raise archive.UnsupportedVersionError(name, f"boundary detector {detector_name}")
    detector = DETECTORS[detector_name].deserialize(header, arrays) if detector_name else None
    shape = ShapeModel(
        arrays["shape_mean"], arrays["shape_modes"], BoundingBox(*arrays["shape_frame"].reshape(2, 3)), detector
    )
    if not (
        shape.mean.shape == shape.modes.shape[1:] == (len(get_rays(shape.is_2d)),)
        and shape.mean_box.half_widths.min() > 0
    ):
        raise ValueError
    return shape

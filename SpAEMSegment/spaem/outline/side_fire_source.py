"""ξ for side-fire frames: from the micro-ultrasound network, or from the reconstruction of a rotational sweep."""

from dataclasses import dataclass, field, replace

import numpy as np

from spaem.core.bounding_box import SWAP_FIRST_AND_LAST_AXES
from spaem.core.execution import ProgressCallback
from spaem.core.image import Image
from spaem.core.resample import interpolate
from spaem.networks import micro_ultrasound
from spaem.outline.calibration import Calibration, read_calibration
from spaem.outline.network_source import NetworkSource
from spaem.outline.spatial_prior import AtlasPrior, Prompts, SpatialPriorSource, SurfacePrior
from spaem.outline.view import SAGITTAL
from spaem.preprocessing.scan import Scan
from spaem.preprocessing.side_fire import SideFireScan

MODEL_NAME = "the built-in micro-ultrasound model"


@dataclass(frozen=True, eq=False)
class MicroUltrasoundSource:
    """The built-in micro-ultrasound model. See `MriSource` for a site's `classes` and `boundary_offset_mm`."""

    name: str = MODEL_NAME
    classes: dict[int, str] = field(default_factory=lambda: {1: "Prostate"})
    calibration: Calibration = field(default_factory=lambda: read_calibration(micro_ultrasound.MODEL_PATH))
    boundary_offset_mm: float = 0.0
    uses_points: bool = False

    def estimate(self, scan: Scan, prompts: Prompts, progress: ProgressCallback) -> SurfacePrior:
        probability = micro_ultrasound.predict_gland(_to_frame_order(scan.coarse))
        source = NetworkSource(self.name, self.classes, lambda *_: [_to_frame_order(probability)], self.calibration)
        prior = source.estimate(scan, prompts, progress)
        distance = prior.distance.with_array(prior.distance.array + np.float32(self.boundary_offset_mm))
        return replace(prior, distance=distance, view=SAGITTAL)


@dataclass(frozen=True, eq=False)
class ReconstructionSource:
    """Runs `source` on the Cartesian reconstruction of a conventional rotational sweep, and returns ξ on the frames."""

    source: SpatialPriorSource
    reconstruction: Scan
    uses_points: bool = False

    def estimate(self, scan: Scan, prompts: Prompts, progress: ProgressCallback) -> SurfacePrior:
        assert isinstance(scan, SideFireScan)
        sweep, frames = scan.sweep, scan.orientation.image_to_ras(scan.coarse)
        assert sweep
        inner = self.source.estimate(self.reconstruction, Prompts(), progress)
        assert not isinstance(inner, AtlasPrior)
        points = frames.to_ras(np.moveaxis(np.indices(frames.shape), 0, -1))
        true_points = sweep.to_reconstructed_points(scan.orientation.source, points)
        field_indices = inner.distance.to_index(inner.scan.orientation.points_to_local(true_points))
        probability = interpolate(np.pad(inner.get_probability().array, 1), np.moveaxis(field_indices + 1, -1, 0))
        source = NetworkSource(inner.name, inner.classes, lambda *_: [scan.coarse.with_array(probability)])
        prior = source.estimate(scan, prompts, progress)
        return replace(prior, calibration=inner.calibration, evidence=inner.evidence, flags=inner.flags, view=SAGITTAL)


def _to_frame_order(image: Image) -> Image:
    """Exchange the first and last local axes of a stack, so that the frames come first, or back again."""
    return (
        image if image.is_2d else replace(image, affine=SWAP_FIRST_AND_LAST_AXES @ image.affine).to_canonical(np.eye(3))
    )

"""Which source of ξ a scan gets."""

from dataclasses import dataclass, replace

import numpy as np

from spaem.core.bounding_box import SWAP_FIRST_AND_LAST_AXES
from spaem.core.execution import ProgressCallback
from spaem.core.modality import Modality
from spaem.model import Prior, starter_prior
from spaem.outline.modality import get_modality
from spaem.outline.mri_source import MriSource
from spaem.outline.settings import OutlineSettings
from spaem.outline.shape_source import ShapeModelSource
from spaem.outline.side_fire_source import MicroUltrasoundSource, ReconstructionSource
from spaem.outline.spatial_prior import AtlasPrior, Prompts, SpatialPriorSource
from spaem.preprocessing.scan import Scan
from spaem.preprocessing.side_fire import SideFireScan
from spaem.shape.model import ShapeModel


@dataclass(frozen=True, eq=False)
class AtlasSource:
    """ξ as the paper has it: the prior's atlas, stretched to fill the box if there is one."""

    prior: Prior
    view: str
    uses_points: bool = False

    def estimate(self, scan: Scan, prompts: Prompts, progress: ProgressCallback) -> AtlasPrior:
        progress(0, "Placing the prior")
        prior = self.prior
        classes = {1: "Prostate"} if scan.is_ultrasound and prior.classes == {1: "Label 1"} else prior.classes
        atlas = prior.register_atlas(scan.orientation, prompts.box)
        return AtlasPrior(scan, prior.name, classes, atlas, prior, prompts.box is not None, view=self.view)


def select_source(scan: Scan, prior: Prior | None, settings: OutlineSettings) -> SpatialPriorSource:
    """Return the source for `scan`: that of the user's `prior`, or else the built-in one."""
    modality = get_modality(scan)
    if modality is Modality.MRI:
        return _adapt_to_site(MriSource(), prior)
    if modality is Modality.MICRO_ULTRASOUND:
        return _adapt_to_site(MicroUltrasoundSource(), prior)
    if isinstance(scan, SideFireScan) and scan.sweep:
        image = scan.sweep.reconstruct_image(scan.orientation.source)
        reconstruction = Scan.from_image(image, ultrasound=True, probe=scan.probe_side)
        # The gland's axis is known to run along the probe, whatever the header says.
        if abs(reconstruction.orientation.axes[:, 0] @ image.directions[:, 0]) < 0.5:
            reconstruction = reconstruction.reorient(SWAP_FIRST_AND_LAST_AXES)
        source = select_source(reconstruction, prior, replace(settings, view="transverse"))
        return ReconstructionSource(source, reconstruction)
    prior = prior or starter_prior()
    if settings.preset == "default" and (model := _select_shape_model(prior, scan)):
        return ShapeModelSource(prior, model, settings)
    return AtlasSource(prior, settings.view or "transverse")


def _adapt_to_site[SourceT: (MriSource, MicroUltrasoundSource)](source: SourceT, prior: Prior | None) -> SourceT:
    """Return the built-in `source` with the classes, boundary offset and calibration of a site's `prior`, if any."""
    if prior is None:
        return source
    tuning, calibration = prior.tuning, source.calibration
    classes = dict(reversed(prior.classes.items())) if tuning.zones_swapped else prior.classes
    scale = tuning.range_scale or calibration.range_scale
    calibration = replace(calibration, range_scale=scale, range_scale_boxed=scale)
    return replace(
        source, name=prior.name, classes=classes, calibration=calibration, boundary_offset_mm=tuning.boundary_offset
    )


def _select_shape_model(prior: Prior, scan: Scan) -> ShapeModel | None:
    """Return the prior's shape model. One without a detector borrows the starter's, and so works only in ultrasound."""
    if prior.shape is None or prior.learned:
        return prior.shape
    if not scan.is_ultrasound:
        return None
    starter = starter_prior().shape
    is_upright = prior.oriented or np.array_equal(scan.orientation.rotation_from_header, np.eye(3))
    return replace(prior.shape, detector=starter.detector) if starter and is_upright else starter

"""ξ from one active-shape-model fit, averaged with the ultrasound network's outline where that network applies."""

from dataclasses import dataclass, replace

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.bounding_box import BoundingBox
from spaem.core.errors import FlagCode, InputError
from spaem.core.execution import ProgressCallback, scale_progress
from spaem.core.image import Image
from spaem.core.resample import resample
from spaem.measure.pair import SAGITTAL
from spaem.model import Prior, starter_prior
from spaem.model.settings import DEFAULT_ALPHA
from spaem.outline.calibration import (
    UNCALIBRATED_RANGE_SCALE,
    Calibration,
    SourceEvidence,
    load_confidence_model,
)
from spaem.outline.network_source import LOOSE_BOX_RATIO, Candidate, compute_size_ratio, find_candidates
from spaem.outline.ray_surface import RaySurface
from spaem.outline.settings import OutlineSettings
from spaem.outline.spatial_prior import (
    Prompts,
    SurfacePrior,
    compute_field_box,
    create_working_grid,
    to_signed_distance,
)
from spaem.outline.test_object import detect_test_object
from spaem.outline.view import ViewDetection
from spaem.preprocessing.bladder import find_median_lobe
from spaem.preprocessing.scan import Scan
from spaem.shape.detector import UserConstraints
from spaem.shape.fitter import ActiveShapeModelFitter, create_start_boxes
from spaem.shape.masks import measure_radii
from spaem.shape.model import MIN_RADIUS, ShapeModel

_MAX_SIZE_RATIO = 2.2  # A candidate of ten times the mean volume, or a tenth of it, is not this prior's organ.
_BOX_TOLERANCE = 0.085  # Of the log size: a smaller disagreement with the box is as likely the estimate's error.
_BOXED_NETWORK_FACTOR = 0.6  # On the network's weight, beside a detector that was trained with boxes.
_VOLUME_WEIGHT = 0.25  # Of a plain probability volume in ξ. It is low because the volume may be misregistered.
_MAX_SHAPE_PULL = 0.4  # In half-widths. Rays cannot follow a lobe, so a larger disagreement counts only this much.
_TEST_OBJECT_ALPHA = 0.4


@dataclass(frozen=True, eq=False)
class _Initialization:
    """The `box` in which the shape model is fitted, and the network's `candidate` for the organ there."""

    box: BoundingBox
    candidate: Candidate | None
    has_box: bool = False
    has_rival: bool = False


@dataclass(frozen=True, eq=False)
class ShapeModelSource:
    """For conventional ultrasound and site priors. `model` is the shape model, with a detector, that `prior` uses."""

    prior: Prior
    model: ShapeModel
    settings: OutlineSettings
    uses_points: bool = False

    def estimate(self, scan: Scan, prompts: Prompts, progress: ProgressCallback) -> SurfacePrior:
        progress(0, "Finding the gland")
        prior, model, box = self.prior, self.model, prompts.box
        # A prior that has not learned the sagittal view borrows the starter's detector, and the network with it.
        borrows_detector = self.settings.view == SAGITTAL and scan.coarse.is_2d and not model.is_2d
        uses_network = bool(get_tuned_prior(prior).tuning.network_weight or borrows_detector)
        uses_network = uses_network and scan.is_ultrasound and not prior.is_world_aligned
        detection = ViewDetection.from_scan(scan, self.settings, uses_network and not model.is_2d)
        box = box and box.permute_axes(detection.scan.orientation.to_local @ np.linalg.inv(scan.orientation.to_local))
        scan = detection.scan
        if detection.view == SAGITTAL and scan.is_ultrasound and scan.coarse.is_2d and not model.is_2d:
            prior = _select_sagittal_prior(prior, model)
            model = prior.shape or model
        candidates = None
        if uses_network and detection.prediction:
            logits = detection.prediction.logits
            candidates = find_candidates(logits.with_array(sigmoid(logits.array)), box)
        spatial_prior = _fit_surface(scan, prior, model, box, candidates, progress)
        return replace(spatial_prior, view=detection.view, sagittal_log_odds=detection.sagittal_log_odds)


def get_tuned_prior(prior: Prior) -> Prior:
    """Return the prior whose tuning applies: one from labels alone has the starter's detector, and so its errors."""
    return prior if prior.learned else starter_prior()


def _fit_surface(
    scan: Scan,
    prior: Prior,
    model: ShapeModel,
    box: BoundingBox | None,
    candidates: list[Candidate] | None,
    progress: ProgressCallback,
) -> SurfacePrior:
    """`candidates` are the network's, or None if it was not run."""
    fitter, tuning = ActiveShapeModelFitter.from_scan(model, scan), get_tuned_prior(prior).tuning
    start = _initialize(fitter, scan, prior, box, candidates or [], scale_progress(progress, 0.3, 0.7))
    progress(0.7, "Tracing the boundary")
    surface = RaySurface(fitter.rays, start.box, *fitter.fit_boundary(start.box, UserConstraints(start.has_box)))
    # Rays see least of the gland's ends, which are half of a sagittal outline.
    network_weight = tuning.network_weight ** (1 / 4 if model.is_sagittal else 1)
    network_weight *= _BOXED_NETWORK_FACTOR if start.has_box else 1
    distance, boundary_std, evidence = _combine_estimates(scan, fitter, surface, start, network_weight)
    test_object = detect_test_object(scan, fitter, surface, evidence)
    if test_object.surface:
        start = replace(start, candidate=None)
        distance, boundary_std, evidence = _combine_estimates(scan, fitter, test_object.surface, start, 0)
    elif prior.is_world_aligned and not prior.cases and not start.has_box:
        distance = _average_with_volume(distance, prior.register_atlas(scan.orientation).get_foreground())

    alpha, _ = prior.tuning.get_alpha_and_range_scale(start.has_box)
    calibration = Calibration(
        _TEST_OBJECT_ALPHA if test_object.surface else DEFAULT_ALPHA if alpha is None else alpha,
        tuning.range_scale or UNCALIBRATED_RANGE_SCALE,
        tuning.range_scale_boxed or UNCALIBRATED_RANGE_SCALE,
        load_confidence_model("shape" if candidates is None else "network_and_shape"),
    )
    is_unnamed = scan.is_ultrasound and prior.classes == {1: "Label 1"}
    result = SurfacePrior(
        scan,
        prior.name,
        {1: "Prostate"} if is_unnamed else prior.classes,
        distance,
        boundary_std,
        calibration,
        evidence,
        flags=(FlagCode.LOOSE_BOX.create_flag(),) if box and not start.has_box else (),
        is_test_object=test_object.surface is not None,
        separation=test_object.separation,
    )
    if candidates and not result.is_test_object:
        result = _add_median_lobe(result, box)
    if len(prior.classes) == 1:
        return result
    atlas_box = None if prior.is_world_aligned and not start.has_box else result.box
    return replace(result, parts=prior.register_atlas(scan.orientation, atlas_box))


def _average_with_volume(distance: Image, probability: Image) -> Image:
    """A plain probability volume describes this very scan, so its own surface takes the network's place in ξ."""
    level_set = probability.with_array(probability.array - probability.array.max() / 2)
    volume_distance = to_signed_distance(level_set, distance).array
    return distance.with_array(distance.array + _VOLUME_WEIGHT * (volume_distance - distance.array))


def _add_median_lobe(prior: SurfacePrior, box: BoundingBox | None) -> SurfacePrior:
    """Extend the outline over a lobe that protrudes into the bladder, which rays from one centre cannot follow."""
    lobe = find_median_lobe(prior.scan, prior.distance)
    if lobe is None:
        return prior
    lobe_box = compute_field_box(lobe.level_set)
    if box and np.abs(box.to_normalized(lobe_box.centre)).max() > 1:
        return prior
    corners = np.concatenate([prior.box.corners, lobe_box.corners])
    grid = create_working_grid(prior.scan, BoundingBox.from_corners(corners.min(axis=0), corners.max(axis=0)))
    union = np.maximum(*(to_signed_distance(level_set, grid).array for level_set in (prior.distance, lobe.level_set)))
    boundary_std = resample(
        prior.distance.with_array(prior.boundary_std), grid, outside=float(prior.boundary_std.mean())
    )
    distance = to_signed_distance(grid.with_array(union), grid)
    return replace(prior, distance=distance, boundary_std=boundary_std, protrusion_mm=lobe.protrusion_mm)


def _combine_estimates(
    scan: Scan, fitter: ActiveShapeModelFitter, surface: RaySurface, start: _Initialization, network_weight: float
) -> tuple[Image, np.ndarray, SourceEvidence]:
    """Average `surface` with the network's candidate. Return the signed distance, its deviation and the evidence."""
    candidate = start.candidate
    corners = np.concatenate([surface.bounding_box.corners, (candidate.box if candidate else surface.box).corners])
    grid = create_working_grid(scan, BoundingBox.from_corners(corners.min(axis=0), corners.max(axis=0)))
    level_set, boundary_std = surface.rasterize(grid)
    distance = to_signed_distance(level_set, grid)
    fitted_box = fitter.rays.fit_box(surface.box, surface.radii, fitter.mean_radii)
    half_widths = (start.box if start.has_box else fitted_box).half_widths
    evidence = SourceEvidence(
        detector_dice=float(fitter.predict_dice(fitted_box[None])[0]),
        log_size_ratios=np.log(half_widths / fitter.model.mean_box.half_widths),
        has_box=start.has_box,
        has_rival=start.has_rival and scan.is_ultrasound,
    )
    if not candidate:
        return distance, boundary_std, evidence
    shape, network = distance.array, to_signed_distance(candidate.logits, grid).array
    first, second, both = (np.count_nonzero(each > 0) + 1 for each in (shape, network, np.minimum(shape, network)))
    evidence = replace(
        evidence,
        certainty=candidate.certainty,
        agreement=2 * both / (first + second),
        log_volume_disagreement=abs(float(np.log(first / second))),
    )
    limit = _MAX_SHAPE_PULL * float(surface.box.half_widths.mean())
    return (
        grid.with_array(network + (1 - network_weight) * (shape - network).clip(-limit, limit)),
        boundary_std,
        evidence,
    )


def _initialize(
    fitter: ActiveShapeModelFitter,
    scan: Scan,
    prior: Prior,
    box: BoundingBox | None,
    candidates: list[Candidate],
    progress: ProgressCallback,
) -> _Initialization:
    """Take the box from the user, else from the network, else from the detector's own search."""
    mean_box, is_2d = fitter.model.mean_box, fitter.is_2d
    candidates = [
        candidate
        for candidate in candidates
        if 1 / _MAX_SIZE_RATIO < compute_size_ratio(candidate.box, mean_box, is_2d) < _MAX_SIZE_RATIO
    ]
    candidate = candidates[0] if candidates else None
    if box:
        # The box gives the centre and the proportions. Users differ in how tightly they draw it, so the image sizes it.
        radii = fitter.fit_boundary(box, UserConstraints(has_box=True), pass_count=0)[0]
        estimates = [fitter.rays.compute_bounding_box(box, radii), *([candidate.box] if candidate else [])]
        sizes = [compute_size_ratio(estimate, box, is_2d) for estimate in estimates]
        # The user's box is set aside only if every estimate finds it loose.
        if max(sizes) > LOOSE_BOX_RATIO or not scan.is_ultrasound:
            log_size = np.log(sizes).mean()
            scale = np.exp(log_size * (1 - np.exp(-((log_size / _BOX_TOLERANCE) ** 4))))
            return _Initialization(box.scale_by(scale), candidate, has_box=True)
        if not candidate:
            starts = BoundingBox.stack([estimates[0], BoundingBox(box.centre, mean_box.half_widths)])
            return _Initialization(fitter.locate_organ(starts)[0], None)
    if candidate:
        boxes = BoundingBox.stack(_fit_mean_shape(fitter, each) for each in candidates)
        has_rival = not box and len(boxes) > 1 and fitter.has_rival(boxes[0], boxes[1:])
        return _Initialization(boxes[0], candidate, has_rival=has_rival)
    if prior.is_world_aligned:
        atlas = prior.register_atlas(scan.orientation)
        if not resample(atlas.get_foreground(), scan.coarse).any():
            raise InputError(f"{atlas.name}: as placed, it does not overlap the picture in {scan.coarse.name}")
        return _Initialization(atlas.get_bounding_box(is_2d), None)
    located, has_rival = fitter.locate_organ(create_start_boxes(fitter.model, scan), progress)
    # A search that finds nothing may drift off the image.
    centre = located.centre.clip(*scan.coarse.corners[[0, -1]])
    return _Initialization(BoundingBox(centre, located.half_widths), None, has_rival=has_rival)


def _fit_mean_shape(fitter: ActiveShapeModelFitter, candidate: Candidate) -> BoundingBox:
    """Return the box in which the mean shape has the candidate's centroid and second moments."""
    probability = candidate.logits.with_array(sigmoid(candidate.logits.array))
    radii = np.maximum(measure_radii(probability, candidate.box, fitter.rays), MIN_RADIUS)
    return fitter.rays.fit_box(candidate.box, radii, fitter.mean_radii)


def _select_sagittal_prior(prior: Prior, model: ShapeModel) -> Prior:
    """Return the prior of a sagittal still. One whose detector has not learned that view borrows the starter's."""
    if model is prior.shape and model.detector and model.detector.supports_sagittal:
        return prior.sagittal
    starter = starter_prior()
    assert starter.shape
    return replace(prior, shape=replace(model, detector=starter.shape.detector), tuning=starter.tuning).sagittal

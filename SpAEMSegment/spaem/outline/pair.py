"""The joint fit of a transverse and a sagittal still, and the 3D shape model's volume given both."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from spaem.core.blas import single_threaded_blas
from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress, make_monotonic, parallel_map
from spaem.core.image import Image, find_bounding_region
from spaem.measure.pair import SAME_IMAGE, VIEWS, PairInfo, VolumeWeights, compute_sector_angles
from spaem.model import Box, Prior, starter_prior
from spaem.outline.fit import OutlineFit, segment
from spaem.outline.joint_height import reconcile_heights
from spaem.outline.settings import OutlineSettings
from spaem.outline.spatial_prior import SurfacePrior
from spaem.shape.model import ShapeModel
from spaem.shape.rays import get_rays

PAIR_PRIOR_LOG_ODDS = 4.0
"""The prior log-odds that two stills are the two views in the given order, against one view twice.

The opposite order, or no stated order, has half of this.
"""
_SECTOR_COUNT = 12
_CUBED_RADIUS_STD = 0.3  # A tenth of the radius, for an outline's error and a plane that is off centre.
_MIN_MATCHING_GRADIENT_FRACTION = 0.8  # Two different planes have about 0.5.


@single_threaded_blas()
def segment_pair(
    images: Sequence[Image],
    prior: Prior | None = None,
    settings: OutlineSettings = OutlineSettings(),  # noqa: B008
    boxes: Sequence[Box | None] = (None, None),
    progress: ProgressCallback = ignore_progress,
    ordered: bool = True,
) -> tuple[OutlineFit, OutlineFit]:
    """Return the joint fits of two 2D `images`, in the given order, for `measure_pair`. Each has its `view`.

    `settings.view` states the view of the first. Otherwise the views are detected and, if `ordered`, the first is
    expected to be the transverse one. `boxes` holds one RAS box, or None, for each image.
    """
    for image in images:
        if not image.is_2d:
            cause = f"is a 3D image or a film, of {image.shape[0]} frames, and a pair is two stills"
            raise InputError(f"{image.name}: {cause}: choose one frame, or measure a sweep on its own")
    prior, report = prior or starter_prior(), make_monotonic(progress)

    def fit_views(first_view: str) -> list[OutlineFit]:
        view_settings = [replace(settings, view=view) for view in (VIEWS if first_view == VIEWS[0] else VIEWS[::-1])]
        return parallel_map(
            lambda index: segment(images[index], prior, view_settings[index], boxes[index], report), range(2)
        )

    fits = fit_views(settings.view or VIEWS[0])
    first, second = (fit.sagittal_log_odds for fit in fits)
    log_odds = {
        "as given": second + PAIR_PRIOR_LOG_ODDS / (1 if ordered else 2),
        "swapped": first + PAIR_PRIOR_LOG_ODDS / 2,
        "transverse": 0,
        "sagittal": first + second,
    }
    hypothesis = max(log_odds, key=log_odds.__getitem__)
    if hypothesis == "swapped" and not settings.view:
        fits = fit_views(VIEWS[1])
    duplicate = SAME_IMAGE if _is_same_image(*images) else hypothesis if hypothesis in VIEWS else None
    is_swapped = ordered and hypothesis == "swapped" and not settings.view
    weights = compute_volume_weights(_get_3d_shape_model(prior))
    pair = PairInfo(weights, duplicate, settings.view is not None, is_swapped).to_dict()
    priors = [
        fit.spatial_prior for fit in fits if isinstance(fit.spatial_prior, SurfacePrior) and not fit.is_test_object
    ]
    is_calibrated = not any(
        image.uncalibrated or fit.spatial_prior.scan.flags for image, fit in zip(images, fits, strict=True)
    )
    if len(priors) == 2 and is_calibrated and not duplicate:
        fits = list(map(OutlineFit.with_spatial_prior, fits, reconcile_heights(priors)))
    first_fit, second_fit = (replace(fit, settings=settings, extra_details={"pair": pair}) for fit in fits)
    return first_fit, second_fit


def are_two_views(fits: Sequence[OutlineFit]) -> bool:
    """Return whether two stills that nobody called a pair, such as two panes, are recognised as the two views."""
    first, second = (fit.sagittal_log_odds for fit in fits)
    return not PairInfo.from_dict(fits[0].details["pair"]).duplicate and first * second < 0


@lru_cache(maxsize=4)
def compute_volume_weights(model: ShapeModel) -> VolumeWeights:
    """Return the model's expected volume in a unit box, as a linear function of the cubed radii of two sections.

    Volume is linear in the cubed radii, so conditioning the Gaussian model on those of two planes needs no search.
    A scene stores these few numbers, and can measure its outlines again without the prior.
    """
    cosines, sines, zeros = (
        np.cos(angles := compute_sector_angles(_SECTOR_COUNT)),
        np.sin(angles),
        np.zeros(_SECTOR_COUNT),
    )
    half_planes = np.array([np.r_[zeros, sines], np.r_[cosines, cosines], np.r_[sines, zeros]]).T
    # Each sector is the mean of its two sides, whichever way round the gland is shown.
    sides = [
        get_rays().interpolate(np.vstack([model.mean, model.modes]), half_planes * [sign, 1, sign]) for sign in (1, -1)
    ]
    mean_cubes = np.mean([side[0] ** 3 for side in sides], axis=0)
    cube_gradients = np.mean([3 * side[0] ** 2 * side[1:] for side in sides], axis=0)
    volume_gradient = (3 * model.mean**2 * model.modes).mean(axis=1)
    weights = np.linalg.solve(
        cube_gradients.T @ cube_gradients + _CUBED_RADIUS_STD**2 / 2 * np.eye(len(mean_cubes)),
        cube_gradients.T @ volume_gradient,
    )
    constant = float(get_rays().compute_volume(model.mean) - weights @ mean_cubes)
    return VolumeWeights(round(constant, 4), *map(tuple, weights.reshape(2, -1).round(5).tolist()))


def _get_3d_shape_model(prior: Prior) -> ShapeModel:
    """Return the shape model of `prior`, or the starter's if it has none or was built from single frames."""
    shape = prior.shape if prior.shape and not prior.shape.is_2d else starter_prior().shape
    assert shape
    return shape


def _is_same_image(first: Image, second: Image) -> bool:
    """Return whether both show the same speckle, even after recompression or in the other pane of a screen."""

    def crop_to_foreground(image: Image) -> np.ndarray:
        echoes = image.array > image.array.min()
        return image.array[find_bounding_region(echoes)] if echoes.any() else image.array

    for first_array, second_array in (
        (first.array, second.array),
        (crop_to_foreground(first), crop_to_foreground(second)),
    ):
        if first_array.shape == second_array.shape:
            gradients = [
                np.diff(array.astype(np.float32), axis=int(np.argmax(array.shape)))
                for array in (first_array, second_array)
            ]
            products = gradients[0] * gradients[1]
            if np.count_nonzero(products > 0) > _MIN_MATCHING_GRADIENT_FRACTION * np.count_nonzero(products):
                return True
    return False

"""Detection of the plane that an ultrasound image shows, and of which way up it is."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.bounding_box import SWAP_FIRST_AND_LAST_AXES
from spaem.measure.pair import SAGITTAL, TRANSVERSE
from spaem.networks.ultrasound import Prediction, predict_gland
from spaem.outline.settings import OutlineSettings
from spaem.preprocessing.fan import find_slice_axis
from spaem.preprocessing.scan import Scan

_UPSIDE_DOWN = np.diag([1.0, -1, 1, 1])
_NEUTRAL_VIEW_LOG_ODDS = -2.5  # Midway between real stills of the two views.
_MIN_SAGITTAL_SWEEP_LOG_ODDS = 3.0  # To reorient a sweep against its header.
_NOTCH_LOG_ODDS = 4.0  # The evidence of a probe's notch, against the network's on which way is up.
_MIN_UPRIGHT_LOG_ODDS = 2.0


@dataclass(frozen=True, eq=False)
class ViewDetection:
    """A `scan` whose first axis runs along the gland or across a still, with the network's `prediction` if it ran."""

    scan: Scan
    view: str = TRANSVERSE
    prediction: Prediction | None = None
    sagittal_log_odds: float = 0

    @classmethod
    def from_scan(cls, scan: Scan, settings: OutlineSettings, is_prostate: bool) -> Self:
        """Unless `is_prostate`, only `settings` can reorient the scan or make it sagittal."""
        if not scan.is_ultrasound:
            return cls(scan, settings.view or TRANSVERSE)
        if not scan.coarse.is_2d:
            return cls._from_sweep(scan, settings.view, is_prostate)
        prediction = predict_gland(scan.coarse)
        if is_prostate and not settings.probe:
            scan, prediction = _orient_still(scan, prediction)
        log_odds = prediction.sagittal_log_odds - _NEUTRAL_VIEW_LOG_ODDS
        view = settings.view or (SAGITTAL if is_prostate and log_odds > 0 else TRANSVERSE)
        return cls(scan, view, prediction, log_odds)

    @classmethod
    def _from_sweep(cls, scan: Scan, specified_view: str | None, is_prostate: bool) -> Self:
        """A recording with no orientation of its own has its frames along the first axis, whichever they show."""
        source = scan.orientation.source.to_canonical()
        frame_axis = int(np.abs(source.directions[:, find_slice_axis(source)] @ scan.orientation.axes).argmax())
        header_view = SAGITTAL if frame_axis == 2 else TRANSVERSE
        if specified_view not in (None, header_view):
            scan = scan.reorient(SWAP_FIRST_AND_LAST_AXES)
        prediction = predict_gland(scan.coarse) if is_prostate else None
        if specified_view or prediction is None or frame_axis != 0:
            return cls(scan, specified_view or header_view, prediction)
        weights = sigmoid(prediction.logits.array)
        centroid = prediction.logits.to_ras([np.average(np.arange(size), weights=weights.sum(axis=other_axes) + 1e-9)
            for size, other_axes in zip(weights.shape, ((1, 2), (0, 2), (0, 1)), strict=True)])  # fmt: skip
        log_odds = _predict_sagittal_log_odds(scan, centroid)
        if log_odds < _MIN_SAGITTAL_SWEEP_LOG_ODDS or log_odds < _predict_sagittal_log_odds(
            swapped := scan.reorient(SWAP_FIRST_AND_LAST_AXES), centroid[::-1]
        ):
            return cls(scan, TRANSVERSE, prediction, log_odds)
        return cls(swapped, SAGITTAL, predict_gland(swapped.coarse), log_odds)


def _predict_sagittal_log_odds(scan: Scan, point: np.ndarray) -> float:
    """Return the log-odds that the frame through the local `point` is sagittal."""
    frame = int(np.rint(scan.coarse.to_index(point)[0]).clip(0, scan.coarse.shape[0] - 1))
    return predict_gland(scan.coarse.cropped(np.s_[frame : frame + 1, :, :])).sagittal_log_odds - _NEUTRAL_VIEW_LOG_ODDS


def _orient_still(scan: Scan, prediction: Prediction) -> tuple[Scan, Prediction]:
    """A linear probe leaves no notch in its image, and a bladder may resemble one."""
    if scan.is_probe_detected and prediction.upright_log_odds > _MIN_UPRIGHT_LOG_ODDS:
        return scan, prediction
    header = np.eye(4)
    header[:3, :3] = scan.orientation.rotation_from_header.T
    header_scan = scan.reorient(header) if scan.reorient(header).coarse.shape[0] == 1 else scan
    candidates = [
        (scan if candidate.probe_side == scan.probe_side else candidate)
        for candidate in (header_scan, header_scan.reorient(_UPSIDE_DOWN))
    ]
    log_odds = [
        predict_gland(candidate.coarse).upright_log_odds
        + _NOTCH_LOG_ODDS * (candidate is scan and scan.is_probe_detected)
        for candidate in candidates
    ]
    # Scanners show the probe above or below, so a notch at a side counts only if neither of those looks right.
    best = (
        scan
        if scan.is_probe_detected and max(log_odds) < min(prediction.upright_log_odds, 0)
        else candidates[int(np.argmax(log_odds))]
    )
    best_prediction = predict_gland(best.coarse)
    return replace(
        best,
        is_probe_detected=(best is scan and scan.is_probe_detected)
        or best_prediction.upright_log_odds > _MIN_UPRIGHT_LOG_ODDS,
    ), best_prediction

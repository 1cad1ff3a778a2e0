"""Stills of a pair whose outlines are known."""

from spaem.measure.pair import VIEWS, PairInfo, Still
from spaem.outline.pair import compute_volume_weights
from spaem.phantoms.stills import extract_still

__all__ = ["extract_still", "make_known_still"]


def make_known_still(labels, view, shape, **details):
    """Return the `labels` of `extract_still` as a still of a pair, as if a fit with this shape model had found them."""
    pair = PairInfo(compute_volume_weights(shape)).to_dict()
    axes = labels.directions if view == VIEWS[0] else labels.directions[:, ::-1]
    return Still(labels, axes, (), {"view": view, "pair": pair, "volume_deviation": 0} | details)

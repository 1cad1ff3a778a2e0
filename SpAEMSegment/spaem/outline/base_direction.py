"""Which end of a gland is its base."""

import numpy as np

from spaem.core.resample import resample
from spaem.outline.spatial_prior import SurfacePrior, get_region_between

_MIN_INTENSITY_RATIO = 1.5  # One end must be this much darker for the anatomy to overrule the header.
_DARK_QUANTILE = 0.1  # The bladder may fill only this fraction of its region.
_NOISE_LEVEL = 0.05  # Of the bright tissue level: smaller differences are noise.


def find_base_direction(prior: SurfacePrior) -> int:
    """Return 1 or −1, the direction along the gland in which the bladder lies, or 0 if the image does not show it.

    The bladder is the darker of the two regions that lie beyond the gland's ends, away from the probe.
    """
    scan = prior.scan
    is_sagittal_still = scan.coarse.is_2d and prior.view == "sagittal"
    if not scan.is_ultrasound or prior.is_test_object or scan.coarse.is_2d != is_sagittal_still:
        return 0
    levels = []
    for end in (-1, 1):
        # In half-widths: along the gland, towards the probe, and across.
        corners = np.array([[end / 2, -3 / 2, -1 / 2], [3 * end / 2, 0, 1 / 2]])[:, :: -1 if is_sagittal_still else 1]
        region = get_region_between(scan.coarse, *np.sort(prior.box.to_millimetres(corners), axis=0))
        block = scan.coarse.cropped(region)
        values = block.array[(block.array > 0) & (resample(prior.distance, block, nearest=True, outside=-1) < 0)]
        if len(values) < block.array.size / 4:
            return 0
        levels.append(np.quantile(values, _DARK_QUANTILE) + _NOISE_LEVEL)
    return int(np.sign(levels[0] - levels[1])) if max(levels) > _MIN_INTENSITY_RATIO * min(levels) else 0

"""The default outline beside Atropos, which needs antspyx and takes over a minute. Accuracy is Dice."""

import importlib.util

import numpy as np

from benchmarks.outline import beside, usual_sweep
from benchmarks.timing import time_function
from spaem.measure import compute_dice
from spaem.outline import segment
from spaem.prior import starter_prior


def atropos(image):
    """A call of Atropos on intensity under the starter prior's atlas, with the conversions done beforehand."""
    import ants

    def converted(array):
        long = np.array(array.shape) > 1
        return ants.from_numpy(array.squeeze().T.astype(np.float32), spacing=tuple(image.spacing[long][::-1]))

    scan, mask = converted(image.array), converted(image.array > 0)
    priors = [converted(share) for share in starter_prior().resample_atlas(image)]
    markov = f"[0.2,{'x'.join('1' * mask.dimension)}]"
    return lambda: ants.atropos(scan, mask, priors, markov, "[5,0]", priorweight=0.5)["segmentation"].numpy().T


def run(data):
    name, image, truth = usual_sweep(data)
    peer = beside("Atropos, same atlas", atropos(image), truth) if importlib.util.find_spec("ants") else {}
    timing = time_function(lambda: segment(image).labels())
    return [
        timing.to_row(
            "Outline", "Python", name, accuracy=truth and compute_dice(timing.result.array, truth.array), **peer
        )
    ]

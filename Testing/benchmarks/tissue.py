"""The time of tissue segmentation, beside ANTs if antspyx is installed. Accuracy is CSF / grey / white Dice."""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import add_growth_ratios, time_command, time_function, upsample_image
from spaem.files import read_image, write_image
from spaem.measure import compute_dice
from spaem.phantoms.brain import brain_phantom
from spaem.tissue import TissueSettings, segment_tissue

OUTPUTS = ("save-mask", "structures", "fractions", "posteriors", "bias", "corrected")
HAS_ANTS = bool(importlib.util.find_spec("ants"))
TENFOLD = 10 ** (1 / 3)


def compute_tissue_dice(labels, truth):
    return [compute_dice(labels == value, truth.array == value) for value in (1, 2, 3)]


def run_peer(image, truth):
    """Return the peer's cells of a row, inside the reference's mask. Its time excludes the conversion of images."""
    if not HAS_ANTS:
        return {}
    import ants

    def to_ants_image(array):
        is_spatial = np.array(array.shape) > 1
        return ants.from_numpy(array.squeeze().T.astype(np.float32), spacing=tuple(truth.spacing[is_spatial][::-1]))

    mask, scan = to_ants_image(truth.array > 0), to_ants_image(image.array)

    def run_n4_and_atropos():
        markov = f"[0.2,{'x'.join('1' * mask.dimension)}]"
        return ants.atropos(ants.n4_bias_field_correction(scan, mask), mask, "kmeans[3]", markov, "[5,0]")

    timing = time_function(run_n4_and_atropos, repeats=1, memory=False)
    labels = timing.result["segmentation"].numpy().T.reshape(truth.shape)
    return {"peer": "N4 + Atropos", "peer_seconds": timing.seconds, "peer_accuracy": compute_tissue_dice(labels, truth)}


def compute_all_maps(fit):
    for compute_map in (fit.labels, fit.structures, fit.fractions, fit.posteriors, fit.bias, fit.corrected):
        compute_map()


def time_all_paths(name, image, truth, peer, repeats=3):
    rows = []
    for feature, alpha, mask in (
        ("Whole head", None, None),
        ("Mask given", None, truth),
        ("Mask given, α = 0", 0, truth),
    ):
        settings = TissueSettings(alpha=alpha)
        timing = time_function(lambda s=settings, m=mask: segment_tissue([image], s, m).labels(), repeats)
        rows.append(
            timing.to_row(feature, "Python", name, accuracy=compute_tissue_dice(timing.result.array, truth), **peer)
        )
    fit = segment_tissue([image])
    rows.append(time_function(lambda: fit.labels(2 * fit.beta), repeats).to_row("α or β preview", "Python", name))
    if not image.is_2d:
        # A fit caches its maps, so each run needs a new one.
        timing = time_function(lambda: compute_all_maps(segment_tissue([image])), repeats)
        rows.append(timing.to_row("Whole head, every output", "Python", name))
        del timing, fit
    with tempfile.TemporaryDirectory() as directory:
        write_image(scan := Path(directory, "in", "scan.nii.gz"), image)
        timing = time_command("tissue", scan, "-o", Path(directory, "result.nii.gz"), repeats=2 * repeats - 1)
        rows.append(timing.to_row("Whole head", "command", name, **peer))
        if not image.is_2d:
            options = [part for output in OUTPUTS for part in (f"--{output}", Path(directory, f"{output}.nii.gz"))]
            timing = time_command("tissue", scan, *options, "-o", Path(directory, "result.nii.gz"), repeats=repeats)
            rows.append(timing.to_row("Whole head, every output", "command", name))
    return rows


def run(data):
    if data:
        name, (image, truth) = "brainweb", (read_image(data / f"brainweb/{part}.nii.gz") for part in ("t1", "labels"))
    else:
        name, ((image,), truth) = "1 mm phantom", brain_phantom(0)
    frame, frame_truth = (part.cropped(np.s_[95:96, :, :]) for part in (image, truth))
    rows = time_all_paths("2D frame", frame, frame_truth, run_peer(frame, frame_truth))
    baseline = time_all_paths(name, image, truth, run_peer(image, truth))
    large = time_all_paths(
        f"{name}, ten times the voxels", upsample_image(image, TENFOLD), upsample_image(truth, TENFOLD, True), {}, 1
    )
    return rows + baseline + add_growth_ratios(large, baseline)

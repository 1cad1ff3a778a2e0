"""Tissue segmentation of real heads with default settings, against reference labels and itself. Needs --data."""

import numpy as np

from benchmarks.timing import Timing
from benchmarks.tissue import compute_tissue_dice, run_peer
from spaem.core.filters import downsample_image
from spaem.files import read_image
from spaem.measure import compute_dice
from spaem.tissue import TissueSettings, segment_tissue

STRUCTURE_LABELS = {
    "Lateral ventricle": [4, 5, 43, 44],
    "Thalamus": [10, 49],
    "Caudate": [11, 50],
    "Putamen": [12, 51],
    "Pallidum": [13, 52],
    "Hippocampus": [17, 53],
    "Amygdala": [18, 54],
}
TISSUE_LABELS = {"Grey matter": [2], "White matter": [3]}


def make_row(feature, subject, accuracy, **extra_cells):
    accuracy = np.asarray(accuracy).tolist()
    return Timing(None, None, None).to_row(feature, "Python", subject, accuracy=accuracy, **extra_cells)


def read_images(directory, *stems):
    return [read_image(directory / f"{stem}.nii.gz") for stem in stems]


def measure_volumes_ml(fit):
    """Return the volumes of CSF, grey matter, white matter and the hippocampi."""
    counts = fit.voxel_counts
    return np.array([*counts.classes[:3], sum(counts.regions["Hippocampus"])]) * fit.mask.voxel_mm3 / 1000


def score_labels(labels, reference, label_values):
    """Return the Dice and the volume error in per cent for each of `label_values`, by name."""
    masks = {
        name: (np.isin(labels.array, values), np.isin(reference.array, values)) for name, values in label_values.items()
    }
    return {name: (compute_dice(*pair), 100 * (pair[0].sum() / pair[1].sum() - 1)) for name, pair in masks.items()}


def compare_with_reference(name, directories):
    scores, flagged_count = [], 0
    for directory in directories:
        image, tissues, structures = read_images(directory, "t1", "tissues", "structures")
        fit = segment_tissue([image])
        scores.append(
            score_labels(fit.labels(), tissues, TISSUE_LABELS)
            | score_labels(fit.structures(), structures, STRUCTURE_LABELS)
        )
        flagged_count += bool(fit.flags)
    rows = [
        make_row(f"{key}: Dice / volume bias, %", name, np.mean([case[key] for case in scores], 0)) for key in scores[0]
    ]
    return [*rows, make_row("Heads flagged", name, flagged_count)]


def compare_intensity_methods(name, directories, mask_stem):
    """Score α = 0 and the peer, both inside the same mask."""
    ours, peer = [], []
    for directory in directories:
        image, truth, mask = read_images(directory, "t1", "tissues", mask_stem)
        masked_truth = truth.with_array(np.where(mask.array, np.where(truth.array, truth.array, 4), 0))
        peer.append(run_peer(image, masked_truth).get("peer_accuracy", [np.nan] * 3)[1:])
        ours.append(
            compute_tissue_dice(segment_tissue([image], TissueSettings(alpha=0), mask).labels().array, truth)[1:]
        )
    peer_cells = {"peer": "N4 + Atropos", "peer_accuracy": np.mean(peer, axis=0).tolist()}
    return make_row("α = 0: grey / white Dice", name, np.mean(ours, axis=0), **peer_cells)


def measure_change(name, baseline_ml, channels, contrasts=("t1",)):
    volumes_ml = measure_volumes_ml(segment_tissue(channels, TissueSettings(contrast=contrasts)))
    return make_row("Change in CSF / grey / white / hippocampus, %", name, 100 * (volumes_ml / baseline_ml - 1))


def add_rician_noise(image, std):
    real, imaginary = np.float32(std) * np.random.default_rng(0).standard_normal((2, *image.shape), np.float32)
    return image.with_array(np.hypot(image.array + real, imaginary))


def deface_image(image, mask):
    """Return `image` with zeros anterior and inferior to an oblique plane that passes 5 mm from `mask`."""
    image, mask = image.to_canonical(), mask.to_canonical().array
    superior, posterior, _ = (
        indices * step for indices, step in zip(np.ogrid[tuple(map(slice, image.shape))], image.spacing, strict=True)
    )
    height = np.broadcast_to((superior + posterior) / 2**0.5, image.shape)
    return image.with_array(image.array * (height > height[mask > 0].min() - 5))


def measure_degradations(directory):
    image = read_images(directory, "t1")[0].to_canonical()
    fit = segment_tissue([image])
    variants = {
        "5 mm axial slices": downsample_image(image, (5, 1, 1)),
        "5 mm coronal slices": downsample_image(image, (1, 5, 1)),
        "2 mm voxels": downsample_image(image, 2),
        "13% noise": add_rician_noise(image, 0.13 * fit.summary.channels[0].means[2]),
        "defaced": deface_image(image, fit.mask),
    }
    return [
        measure_change(f"{directory.name}, {name}", measure_volumes_ml(fit), [scan]) for name, scan in variants.items()
    ]


def compare_scans(data):
    """Compare different scans of the same head with its T1."""
    varied, clinical, manual = data / "brain-varied", data / "brain-clinical", data / "brain-manual"
    comparisons = [
        ("rescan", manual / "head1003", manual / "head1023", ["t1"], ["t1"]),
        ("supine to prone", varied / "supine", varied / "prone", ["t1"], ["t1"]),
        ("gadolinium", varied / "sclerosis", varied / "sclerosis", ["t1-gadolinium"], ["t1"]),
        ("FLAIR alone", varied / "sclerosis", varied / "sclerosis", ["flair"], ["flair"]),
        ("T2 alone", clinical / "stripped", clinical / "stripped", ["t2"], ["t2"]),
        ("T2 added", clinical / "stripped", clinical / "stripped", ["t1", "t2"], ["t1", "t2"]),
    ]
    baselines = {
        path: measure_volumes_ml(segment_tissue(read_images(path, "t1"))) for path in {case[1] for case in comparisons}
    }
    return [
        measure_change(name, baselines[baseline], read_images(directory, *stems), tuple(contrasts))
        for name, baseline, directory, stems, contrasts in comparisons
    ]


def score_infarct(directory):
    image, infarct = read_images(directory, "t1", "lesions")
    detected = segment_tissue([image]).labels().array == 4
    volume_ml = np.count_nonzero(detected) * image.voxel_mm3 / 1000
    return make_row(
        "Abnormal tissue: Dice / mL", directory.name, [compute_dice(detected, infarct.array > 0), volume_ml]
    )


def score_fractions(directory):
    """Return the ratio of the fractions' RMS error to the labels', in a simulated head downsampled to 2 mm."""
    image, truth = (part.cropped(np.s_[:180, :216, :180]) for part in read_images(directory, "t1", "labels"))
    true_fractions = np.array(
        [downsample_image(truth.with_array(truth.array == value), 2).array for value in (1, 2, 3)]
    )
    downsampled, mask = downsample_image(image, 2), true_fractions.sum(axis=0) > 0.5
    fit = segment_tissue([downsampled], mask=downsampled.with_array(mask))
    expected = true_fractions[:, mask] / true_fractions[:, mask].sum(axis=0)
    fractions = np.array([fit.fractions()[value].array[mask] for value in (1, 2, 3)])
    labels = fit.labels().array[mask] == np.c_[[1, 2, 3]]
    ratio = np.sqrt(np.square(fractions - expected).mean() / np.square(labels - expected).mean())
    return make_row("Fractions' error / labels' error", directory.name, ratio)


def compare_with_fast(directory):
    image, *fast_maps = read_images(directory, "t1", "fast_gm", "fast_wm")
    fit = segment_tissue([image])
    mask, fractions = fit.mask.array > 0, fit.fractions()
    correlations = [
        np.corrcoef(fractions[value].array[mask], fast.array[mask])[0, 1] for value, fast in enumerate(fast_maps, 2)
    ]
    return make_row("Grey / white fractions against FAST's: r", directory.name, correlations)


def run(data):
    if not data:
        return []
    varied = data / "brain-varied"
    manual, elderly = (sorted((data / name).glob("head*")) for name in ("brain-manual", "brain-elderly"))
    return [
        *compare_with_reference("brain-manual", manual),
        *compare_with_reference("freesurfer", [varied / "freesurfer"]),
        *compare_with_reference("brain-elderly", elderly),
        compare_intensity_methods("brain-elderly", elderly, "tissues"),
        compare_intensity_methods("freesurfer", [varied / "freesurfer"], "t1"),
        *measure_degradations(varied / "young"),
        *measure_degradations(data / "brain-manual" / "head1110")[:2],
        *compare_scans(data),
        score_infarct(varied / "stroke"),
        score_fractions(data / "brain-simulated" / "subject04"),
        compare_with_fast(data / "brain-fast"),
    ]

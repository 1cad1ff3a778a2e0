"""`spaem demo`: both methods on phantoms, scored against their true labels."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spaem.cli.console import print_report, show_progress
from spaem.core.execution import parallel_map, scale_progress
from spaem.core.image import Image
from spaem.files.writing import write_directory
from spaem.measure import Report, compute_dice, measure
from spaem.measure.formatting import format_measurement, format_table
from spaem.outline import segment
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.pictures import png_bytes, three_views
from spaem.prior import Case, build_prior
from spaem.tissue import segment_tissue

_TRAINING_SEEDS = (1, 2, 3, 4)
_UNSEEN_SEED = 0
_OUTPUT_FILENAMES = {
    "picture": "demo.png",
    "ultrasound": "ultrasound.nrrd",
    "brain": "brain.nrrd",
    "prior": "prior.npz",
}


@dataclass(frozen=True)
class _StructureScore:
    name: str
    dice: float
    volume_ml: float | None
    true_volume_ml: float

    def to_dict(self) -> dict[str, object]:
        return {
            "name": self.name,
            "dice": self.dice,
            "volume_ml": self.volume_ml,
            "true_volume_ml": self.true_volume_ml,
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("spaem-demo"), metavar="DIR",
        help="receives the picture, the two scans and the prior (default spaem-demo)",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    arguments.output.mkdir(parents=True, exist_ok=True)
    with show_progress(arguments) as progress:
        progress(0, "Making ultrasound phantoms")
        prior = build_prior(
            parallel_map(_create_training_case, _TRAINING_SEEDS), progress=scale_progress(progress, 0.1, 0.7)
        )
        sweep, gland = ultrasound_phantom(_UNSEEN_SEED, spacing=(0.35, 0.35, 1.5), typical=True)
        outline = segment(sweep, prior, progress=scale_progress(progress, 0.7, 0.75))
        progress(0.75, "Making a brain phantom")
        (head,), tissues = brain_phantom()
        brain = segment_tissue([head], progress=scale_progress(progress, 0.85, 1))
    prostate, brain_labels = outline.labels(), brain.labels()
    reports = (
        measure(prostate, outline.classes, outline.flags, axes=outline.axes),
        measure(brain_labels, brain.classes, brain.flags, tissue=True, details=brain.details),
    )
    scores = _score_structures(reports[0], prostate, gland) + _score_structures(reports[1], brain_labels, tissues)
    warnings = [flag.message for report in reports for flag in report.flags]

    views = three_views(sweep, prostate, reference=gland, size=400), three_views(head, brain_labels, size=400)
    contents: list[bytes | Image] = [png_bytes(np.vstack(views)), sweep, head, prior.to_bytes()]
    write_directory(arguments.output, dict(zip(_OUTPUT_FILENAMES.values(), contents, strict=True)))
    paths = {role: arguments.output / name for role, name in _OUTPUT_FILENAMES.items()}
    data = {"structures": [score.to_dict() for score in scores], "warnings": warnings, "outputs": paths}
    print_report(arguments, data, _format_summary(scores, warnings, paths))
    return 0


def _create_training_case(seed: int) -> Case:
    image, labels = ultrasound_phantom(seed, spacing=(0.8, 0.8, 2), typical=True)
    return Case(image.name, labels, image)


def _score_structures(report: Report, labels: Image, truth: Image) -> list[_StructureScore]:
    return [
        _StructureScore(
            name=structure.name,
            dice=compute_dice(labels.array == structure.value, truth.array == structure.value),
            volume_ml=structure.volume_ml,
            true_volume_ml=float(np.count_nonzero(truth.array == structure.value) * truth.voxel_mm3 / 1000),
        )
        for structure in report.structures
    ]


def _format_summary(scores: list[_StructureScore], warnings: list[str], paths: Mapping[str, Path]) -> str:
    table = [["Structure", "Dice", "Volume (mL)", "True volume (mL)"]] + [
        [score.name, f"{score.dice:.3f}", format_measurement(score.volume_ml, ".1f"), f"{score.true_volume_ml:.1f}"]
        for score in scores
    ]
    return "\n".join([
        f"Built a prior from {len(_TRAINING_SEEDS)} ultrasound phantoms and outlined another, then classified a brain.",
        "Phantoms are easier than patients: expect lower scores on real scans.",
        "",
        *format_table(table),
        *(f"Warning: {message}" for message in warnings),
        "",
        f"Picture: {paths['picture']} (the true outline is dotted)",
        "Next, try:",
        f'  spaem segment "{paths["ultrasound"]}" --prior "{paths["prior"]}" -o prostate.seg.nrrd',
        f'  spaem tissue "{paths["brain"]}" -o tissue.seg.nrrd',
    ])  # fmt: skip

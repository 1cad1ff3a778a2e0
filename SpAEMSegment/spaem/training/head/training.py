"""The training runs of the head network and the abnormality network, from the same labelmaps."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from spaem.core.errors import InputError
from spaem.files import read_image, write_bytes
from spaem.networks.head.network import ABNORMALITY_WEIGHTS_FILE, WEIGHTS_FILE
from spaem.training.head.detector import AbnormalityModel, generate_examples
from spaem.training.head.labelmaps import MaterialMap, convert_labelmap
from spaem.training.head.objectives import HeadModel
from spaem.training.head.synthesis import HeadSynthesizer
from spaem.training.loop import DEVICE, Trainer, train_networks

_HEAD_STEP_COUNT, _ABNORMALITY_STEP_COUNT = 30_000, 6000
_EXAMPLE_COUNT = 1200
_CPU_SHAPE, _GPU_SHAPE = (48, 64, 64), (80, 96, 80)
_BATCH_SIZE = 4 if DEVICE == "cuda" else 1


def train_head(data_directory: Path, step_count: int | None, duration_s: float | None) -> None:
    """Replace `head.npz` with weights trained on the 1 mm `.nii.gz` labelmaps in `data_directory`."""
    trainer = create_head_trainer(_read_labelmaps(data_directory), _GPU_SHAPE if DEVICE == "cuda" else _CPU_SHAPE)
    _run_trainer(trainer, WEIGHTS_FILE, step_count or _HEAD_STEP_COUNT, duration_s)


def train_abnormality(data_directory: Path, step_count: int | None, duration_s: float | None) -> None:
    """Replace `abnormality.npz` with weights trained on the installed head network's predictions for the labelmaps."""
    step_count = step_count or _ABNORMALITY_STEP_COUNT
    trainer = create_abnormality_trainer(_read_labelmaps(data_directory), min(step_count, _EXAMPLE_COUNT))
    _run_trainer(trainer, ABNORMALITY_WEIGHTS_FILE, step_count, duration_s)


def create_head_trainer(heads: Sequence[MaterialMap], shape: tuple[int, int, int]) -> Trainer:
    torch.manual_seed(0)
    model, synthesizer = HeadModel(), HeadSynthesizer(heads, shape, _BATCH_SIZE, abnormal_probability=0.2)
    return Trainer(model, lambda: model.compute_loss(synthesizer.draw_batch()))


def create_abnormality_trainer(heads: Sequence[MaterialMap], example_count: int) -> Trainer:
    """The examples are generated once and reused, since one costs several times as much as a training step."""
    torch.manual_seed(0)
    synthesizer = HeadSynthesizer(heads, _CPU_SHAPE, 1, abnormal_probability=0.85)
    examples = torch.from_numpy(np.array(list(itertools.islice(generate_examples(synthesizer), example_count))))
    model, examples = AbnormalityModel(), examples.to(DEVICE)
    return Trainer(model, lambda: model.compute_loss(examples, 2 * _BATCH_SIZE))


def _read_labelmaps(directory: Path) -> list[MaterialMap]:
    heads = [convert_labelmap(read_image(path)) for path in sorted(directory.glob("*.nii.gz"))]
    if not heads:
        raise InputError(f"{directory}: contains no .nii.gz file")
    return heads


def _run_trainer(trainer: Trainer, path: Path, step_count: int, duration_s: float | None) -> None:
    train_networks({path.stem: trainer}, step_count, duration_s)
    np.savez(archive := io.BytesIO(), allow_pickle=False, **trainer.network.export_weights())
    write_bytes(path, archive.getvalue())

"""The commands that train the sweep and still networks and replace their shipped weights."""

import itertools
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from spaem.core.image import Image
from spaem.files import read_image
from spaem.networks.ultrasound import STILL, SWEEP, NetworkSpec
from spaem.training.loop import DEVICE, train_networks
from spaem.training.ultrasound.sampler import SourceTensors
from spaem.training.ultrasound.sources import Source, make_source, reconstruct_micro_ultrasound, simulate_sources
from spaem.training.ultrasound.training import create_trainer

_PHANTOM_COUNT, _PHANTOMS_PER_TASK = 1400, 10
_MICRO_ULTRASOUND_REPEATS = 3
_STEP_COUNT = 20_000
_BATCH_SIZES = {"cpu": 4, "cuda": 24}


def train_sweep_model(data_directory: Path, step_count: int | None, duration_s: float | None) -> None:
    """Train on phantoms. If `data_directory` has `prostate-zones/`, some of them take their anatomy from its scans."""
    _train_model(SWEEP, _simulate_phantoms(SWEEP, data_directory), step_count, duration_s)


def train_still_model(data_directory: Path, step_count: int | None, duration_s: float | None) -> None:
    """As `train_sweep_model`, and on the real stacks in `micro-ultrasound/` if `data_directory` has that too."""
    stacks = _read_cases(data_directory / "micro-ultrasound")
    real_sources = [make_source(reconstruct_micro_ultrasound(*stack), STILL) for stack in stacks]
    sources = _simulate_phantoms(STILL, data_directory) + _MICRO_ULTRASOUND_REPEATS * real_sources
    _train_model(STILL, sources, step_count, duration_s)


def _read_cases(directory: Path) -> list[tuple[Image, Image]]:
    """Return the image and labels of each case in `images/` and `labels/`, or [] if `directory` does not exist."""
    paths = sorted((directory / "images").glob("*"))
    return [(read_image(path), read_image(directory / "labels" / path.name)) for path in paths]


def _simulate_phantoms(spec: NetworkSpec, data_directory: Path) -> list[Source]:
    cases = [
        (image.to_canonical(), labels.to_canonical())
        for image, labels in _read_cases(data_directory / "prostate-zones")
    ]
    whole_glands = [(image, labels) for image, labels in cases if not labels.array[[0, -1]].any()]
    groups = (range(start, start + _PHANTOMS_PER_TASK) for start in range(0, _PHANTOM_COUNT, _PHANTOMS_PER_TASK))
    mri_cases = itertools.cycle(whole_glands) if whole_glands else itertools.repeat(None)
    with ProcessPoolExecutor() as executor:
        results = executor.map(simulate_sources, groups, mri_cases, itertools.repeat(spec))
        return list(itertools.chain.from_iterable(results))


def _train_model(spec: NetworkSpec, sources: list[Source], step_count: int | None, duration_s: float | None) -> None:
    torch.manual_seed(0)
    trainer = create_trainer(SourceTensors.from_sources(sources), spec, _BATCH_SIZES[DEVICE])
    sources.clear()
    train_networks({spec.name: trainer}, step_count or _STEP_COUNT, duration_s)
    np.savez(spec.weights_path, allow_pickle=False, **trainer.network.export_weights())

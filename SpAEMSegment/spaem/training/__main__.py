"""Train one shipped model, and replace its file in this package. The networks need PyTorch: install the train extra."""

import argparse
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class _TrainFunction(Protocol):
    def __call__(self, data_directory: Path, step_count: int | None, duration_s: float | None) -> None: ...


@dataclass(frozen=True)
class _Model:
    """`function` in `module` is a `_TrainFunction`. `data` describes its data directory, if it needs one."""

    module: str
    function: str
    data: str = ""


_MODELS = {
    "sweep": _Model("ultrasound.models", "train_sweep_model"),
    "still": _Model("ultrasound.models", "train_still_model"),
    "mri": _Model("prostate.models", "train_mri_model", "images/ and labels/ of axial T2 scans with two zones"),
    "micro-ultrasound": _Model("prostate.models", "train_micro_ultrasound_model", "images/ and labels/ of stacks"),
    "head": _Model("head.training", "train_head", "whole-head labelmaps at 1 mm"),
    "abnormality": _Model("head.training", "train_abnormality", "the same labelmaps"),
    "starter": _Model("starter", "train_starter_prior"),
    "confidence": _Model("confidence", "train_confidence_models"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m spaem.training", description=__doc__)
    parser.add_argument("model", choices=_MODELS)
    data_help = "; ".join(f"for {name}, {model.data}" for name, model in _MODELS.items() if model.data)
    parser.add_argument("data_directory", type=Path, nargs="?", help=data_help)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, help="the number of steps; by default that of the shipped model")
    length.add_argument("--seconds", type=float, help="train for this duration instead")
    arguments = parser.parse_args()
    model = _MODELS[arguments.model]
    if model.data and not arguments.data_directory:
        parser.error(f"{arguments.model} needs a data directory: {model.data}")
    train: _TrainFunction = getattr(importlib.import_module(f"spaem.training.{model.module}"), model.function)
    train(arguments.data_directory or Path(), arguments.steps, arguments.seconds)


if __name__ == "__main__":
    main()

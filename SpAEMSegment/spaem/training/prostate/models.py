"""The training runs of the T2 MRI model and the micro-ultrasound model."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from spaem.core.modality import Modality
from spaem.networks import micro_ultrasound, prostate_mri
from spaem.networks.model_file import NetworkSpecification, write_model
from spaem.outline.calibration import Calibration
from spaem.training.loop import DEVICE, Trainer, train_networks, use_mixed_precision
from spaem.training.prostate.calibration import calibrate_model
from spaem.training.prostate.cases import LabelledScan, read_labelled_scans
from spaem.training.prostate.micro_ultrasound_sampler import MicroUltrasoundSampler
from spaem.training.prostate.mri_sampler import MriSampler
from spaem.training.sampler import compute_segmentation_loss
from spaem.training.unet import UNet

type Trainers = Mapping[NetworkSpecification, Trainer]

_HOLD_OUT_EVERY = 5
_MRI_STEP_COUNT, _MICRO_STEP_COUNT = 3700, 12_000
_BATCH_FACTOR = 4 if DEVICE == "cuda" else 1


def train_mri_model(data_directory: Path, step_count: int | None, duration_s: float | None) -> None:
    """Train and calibrate the MRI model. The labels are 1 (peripheral zone) and 2 (the rest of the gland)."""
    training_scans, held_out = _split_scans(read_labelled_scans(data_directory))
    locator, zones = prostate_mri.LOCATOR, prostate_mri.ZONES
    samplers = {
        locator: MriSampler(training_scans, locator, (24, 64, 64), _BATCH_FACTOR, max_offset_mm=45),
        zones: MriSampler(training_scans, zones, (20, 64, 64), 2 * _BATCH_FACTOR, max_offset_mm=7),
    }
    trainers = {
        specification: create_trainer(specification, sampler.generate_batch, prostate_mri.BLACK_INPUT)
        for specification, sampler in samplers.items()
    }
    _train_and_write(
        prostate_mri.MODEL_PATH, trainers, Modality.MRI, held_out, step_count or _MRI_STEP_COUNT, duration_s
    )


def train_micro_ultrasound_model(data_directory: Path, step_count: int | None, duration_s: float | None) -> None:
    """Train and calibrate the micro-ultrasound model. Each scan is a stack of frames with the probe at the bottom."""
    training_scans, held_out = _split_scans(read_labelled_scans(data_directory))
    frame = micro_ultrasound.FRAME
    sampler = MicroUltrasoundSampler(training_scans, frame, (1, 64, 80), 16 * _BATCH_FACTOR)
    trainers = {frame: create_trainer(frame, sampler.generate_batch, micro_ultrasound.BLACK_INPUT)}
    _train_and_write(
        micro_ultrasound.MODEL_PATH,
        trainers,
        Modality.MICRO_ULTRASOUND,
        held_out,
        step_count or _MICRO_STEP_COUNT,
        duration_s,
    )


def _split_scans(scans: Sequence[LabelledScan]) -> tuple[list[LabelledScan], list[LabelledScan]]:
    """Return the scans to train on, and every fifth scan, which is held out for the calibration."""
    return [scan for index, scan in enumerate(scans) if index % _HOLD_OUT_EVERY], list(scans[::_HOLD_OUT_EVERY])


def create_trainer(
    specification: NetworkSpecification, generate_batch: Callable[[], tuple[Tensor, Tensor, Tensor]], black_input: float
) -> Trainer:
    network = UNet.for_classes(specification.architecture, specification.class_count)

    def compute_loss() -> Tensor:
        images, fractions, weights = generate_batch()
        with use_mixed_precision():
            logits = network(network.pad_images(images, black_input))
        return compute_segmentation_loss(logits, fractions, weights)

    return Trainer(network, compute_loss, weight_decay=0.04)


def _train_and_write(
    path: Path,
    trainers: Trainers,
    modality: Modality,
    held_out: Sequence[LabelledScan],
    step_count: int | None,
    duration_s: float | None,
) -> None:
    train_networks({specification.name: trainer for specification, trainer in trainers.items()}, step_count, duration_s)
    weights = {specification: trainer.network.export_weights() for specification, trainer in trainers.items()}
    # The calibration runs the product itself, which reads the new weights from their file.
    write_model(path, weights, Calibration().to_json())
    write_model(path, weights, calibrate_model(modality, held_out).to_json())

"""The NumPy U-Net against outputs that PyTorch computed. Run this file as a script to record them again."""

from pathlib import Path

import numpy as np
import pytest

from spaem.networks.unet import Architecture, UNet

STORED_PATH = Path(__file__).with_name("stored") / "unet-outputs.npz"
ARCHITECTURES = {
    "isotropic": Architecture((4, 6), (0, 1)),
    "thick-slices": Architecture((4, 4, 6), (1, 1, 1), input_channels=2, in_plane_levels=2),
    "frames": Architecture((4, 6), (1, 2), is_2d=True, input_channels=3),
}


def load_case(name):
    """Return the stored weights, padded input and logits of the architecture `name`."""
    with np.load(STORED_PATH) as stored:
        arrays = {key.removeprefix(f"{name}/"): stored[key] for key in stored if key.startswith(f"{name}/")}
    return arrays, arrays.pop("input"), arrays.pop("output")


def compute_torch_logits(architecture, weights, image):
    import torch

    from spaem.training.unet import UNet as TrainableUNet

    network = TrainableUNet.for_classes(architecture, 2)
    network.import_weights(weights)
    return network(torch.from_numpy(image)[None])[0].detach().numpy()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_numpy_forward_pass_equals_the_stored_pytorch_output(name):
    weights, image, expected = load_case(name)
    assert expected.std() > 0.05
    np.testing.assert_allclose(UNet(ARCHITECTURES[name], weights).predict_logits(image), expected, atol=1e-5)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_trainable_network_still_computes_the_stored_output(name):
    pytest.importorskip("torch")
    weights, image, expected = load_case(name)
    np.testing.assert_allclose(compute_torch_logits(ARCHITECTURES[name], weights, image), expected, atol=1e-5)


@pytest.mark.parametrize("model", ["mri", "micro-ultrasound"])
def test_prostate_training_lowers_the_loss_from_random_weights(model):
    torch = pytest.importorskip("torch")
    from spaem.networks.model_file import NetworkSpecification
    from spaem.phantoms.micro_ultrasound import create_micro_ultrasound_phantom
    from spaem.phantoms.pelvis import create_pelvis_phantom
    from spaem.training.loop import train_networks
    from spaem.training.prostate.cases import LabelledScan
    from spaem.training.prostate.models import MicroUltrasoundSampler, MriSampler, create_trainer

    torch.manual_seed(0)
    is_mri = model == "mri"
    image, labels = (
        create_pelvis_phantom(spacing=(3, 2, 2)) if is_mri else create_micro_ultrasound_phantom(pixel_mm=0.7)
    )
    specification = NetworkSpecification(
        "test", Architecture((8, 8), (0, 1), not is_mri), 1, (6, 5, 5) if is_mri else (1, 2, 2)
    )
    scans = [LabelledScan(image, labels.array)]
    sampler = (
        MriSampler(scans, specification, (8, 16, 16), 2, 5)
        if is_mri
        else MicroUltrasoundSampler(scans, specification, (1, 16, 24), 8)
    )
    trainer = create_trainer(specification, sampler.generate_batch, -2)
    train_networks({model: trainer}, step_count=1)
    initial_loss = trainer.get_loss()
    train_networks({model: trainer}, step_count=700)
    assert trainer.get_loss() < 0.7 * initial_loss


def record_outputs():
    from spaem.training.unet import UNet as TrainableUNet

    arrays, random = {}, np.random.default_rng(0)
    for name, architecture in ARCHITECTURES.items():
        weights = TrainableUNet.for_classes(architecture, 2).export_weights()
        shape = architecture.input_channels, *np.add((4, 8, 16), 2 * np.array(architecture.padding))
        image = random.standard_normal(shape, np.float32)
        case = weights | {"input": image, "output": compute_torch_logits(architecture, weights, image)}
        arrays |= {f"{name}/{key}": array for key, array in case.items()}
    np.savez_compressed(STORED_PATH, **arrays)


if __name__ == "__main__":
    record_outputs()

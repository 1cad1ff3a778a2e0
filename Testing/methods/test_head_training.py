"""The synthetic images and training runs of the head network and the abnormality network."""

import numpy as np
import pytest

from spaem.core.image import Image
from spaem.networks.head.structures import STRUCTURE_INDEX
from spaem.training.head.labelmaps import LEFT, MATERIAL_STRUCTURES, MATERIALS, RIGHT, convert_labelmap


@pytest.fixture(scope="module")
def labelmap():
    """Concentric spheres in FreeSurfer's numbers, with a brainstem, and CSF that continues below it."""
    superior, posterior, left = np.indices((110, 90, 90)) - np.reshape([64, 45, 45], (3, 1, 1, 1))
    radius, on_left = np.sqrt(superior**2 + posterior**2 + left**2), left >= 0
    array = np.array([10, 2, 3, 24, 515, 507, 511, 0])[np.digitize(radius, [8, 26, 30, 34, 38, 42, 44])]
    array = np.where(on_left | (array > 10) | (array == 0), array, array + 39)
    array[(np.hypot(posterior, left) < 8) & (superior < -30)] = 24
    array[(np.hypot(posterior, left) < 4) & (superior < -8) & (superior > -40)] = 16
    return Image(array, np.array([[0, 0, -1, 0], [0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]))


@pytest.fixture(scope="module")
def heads(labelmap):
    pytest.importorskip("torch").manual_seed(0)
    return [convert_labelmap(labelmap)]


def test_cranium_ends_with_the_brainstem(labelmap):
    materials = convert_labelmap(labelmap).codes % LEFT
    cranium, brainstem = MATERIAL_STRUCTURES[materials] > 0, materials == STRUCTURE_INDEX["Brainstem"]
    assert np.nonzero(cranium)[0].min() == pytest.approx(np.nonzero(brainstem)[0].min(), abs=1)
    assert (materials == MATERIALS["Spinal CSF"]).sum() > 3000


@pytest.mark.parametrize("abnormal_probability", [0, 1])
def test_synthetic_sides_follow_mirroring_and_abnormal_tissue_is_intracranial(heads, abnormal_probability):
    from spaem.training.head.synthesis import HeadSynthesizer

    batch = HeadSynthesizer(heads, (48, 48, 48), 12, abnormal_probability, pool_size=50).draw_batch()
    sides = [[np.nonzero(codes & side)[2] for side in (LEFT, RIGHT)] for codes in batch.codes[:, 0].cpu().numpy()]
    offsets = [left.mean() - right.mean() for left, right in sides if min(len(left), len(right)) > 500]
    assert len(offsets) >= 6
    assert min(offsets) > 0
    assert batch.image.isfinite().all()
    is_intracranial = (MATERIAL_STRUCTURES[batch.codes.cpu().numpy() % LEFT] > 0).any(axis=1)
    is_abnormal = batch.abnormal.cpu().numpy() > 0
    assert not is_abnormal[~is_intracranial].any()
    assert is_abnormal.any(axis=(1, 2, 3)).mean() == pytest.approx(abnormal_probability, abs=0.3 * abnormal_probability)


def test_head_training_lowers_the_loss(heads, monkeypatch):
    from spaem.training import loop
    from spaem.training.head.training import create_head_trainer

    monkeypatch.setattr(loop, "_WARM_UP_STEPS", 3)
    trainer = create_head_trainer(heads, (32, 32, 32))
    trainer.run_step(0)
    initial_loss = trainer.get_loss()
    loop.train_networks({"head": trainer}, 70)
    assert trainer.get_loss() < 0.8 * initial_loss


def test_abnormality_training_fits_a_planted_feature():
    torch = pytest.importorskip("torch")
    from spaem.networks.head.architecture import ABNORMALITY_ARCHITECTURE
    from spaem.training import loop
    from spaem.training.head.detector import AbnormalityModel

    torch.manual_seed(0)
    examples = torch.rand(4, ABNORMALITY_ARCHITECTURE.input_channels + 1, 8, 8, 8, device=loop.DEVICE)
    examples[:, -1] = 0
    examples[:2, [0, -1], 1:7, 1:7, 1:7] += 1
    model = AbnormalityModel()
    trainer = loop.Trainer(model, lambda: model.compute_loss(examples, 2), learning_rate=0.02)
    loop.train_networks({"abnormality": trainer}, 60)
    assert model.compute_loss(examples, 16).item() < 0.1

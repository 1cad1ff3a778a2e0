"""The head network and its mask operations, against independent implementations."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

from spaem.core.filters import downsample_image
from spaem.core.grid_resampler import GridResampler
from spaem.core.image import Image
from spaem.core.morphology import dilate_mask, erode_mask
from spaem.core.resample import resample
from spaem.networks.head.architecture import HEAD_ARCHITECTURE, build_network_input
from spaem.networks.head.components import select_border_components, select_main_component, select_seeded_components
from spaem.networks.head.network import WEIGHTS_FILE, load_head_network
from spaem.networks.head.recognition import is_head
from spaem.networks.head.structures import STRUCTURE_INDEX
from spaem.phantoms.brain import brain_phantom

CORNERS = list(itertools.product((0, 1), repeat=3))


@pytest.fixture(scope="module")
def crop():
    (image,), _ = brain_phantom(0, spacing=2)
    return image.array[30:62, 40:56, 20:68] / 1000


def compute_reference_outputs(image):
    """Return each cell's gate and each voxel's logits, computed by loops over the kernels' taps."""
    weights = {name: array.astype(float) for name, array in np.load(WEIGHTS_FILE).items()}

    def apply_linear(name, values):
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def add_convolution(name, features):
        padded, (a, b, c, width) = np.pad(np.maximum(features, 0), [(1, 1)] * 3 + [(0, 0)]), features.shape
        kernel = weights[f"{name}.weight"].reshape(width, 3, 3, 3, width)
        taps = (padded[k : k + a, j : j + b, i : i + c] @ kernel[:, k, j, i].T for k, j, i in np.ndindex(3, 3, 3))
        return features + sum(taps) + weights[f"{name}.bias"]

    a, b, c = (size - 2 for size in image.shape)
    patches = np.stack([image[k : k + a : 2, j : j + b : 2, i : i + c : 2] for k, j, i in np.ndindex(4, 4, 4)], -1)
    levels = []
    for level, depth in enumerate(HEAD_ARCHITECTURE.depths):
        if level:
            features = apply_linear(
                f"down{level - 1}", np.concatenate([levels[-1][k::2, j::2, i::2] for k, j, i in CORNERS], -1)
            )
        else:
            features = apply_linear("stem", patches)
        for index in range(depth):
            features = add_convolution(f"encoder{level}_{index}", features)
        levels.append(features)
    for level in (2, 1, 0):
        for (k, j, i), part in zip(
            CORNERS, np.split(apply_linear(f"up{level}", np.maximum(features, 0)), 8, -1), strict=True
        ):
            levels[level][k::2, j::2, i::2] += part
        features = add_convolution(f"decoder{level}", levels[level])
    hidden = np.maximum(
        apply_linear("voxel", np.maximum(apply_linear("cell", np.concatenate([features, patches], -1)), 0)), 0
    )
    logits = np.empty((a, b, c, len(STRUCTURE_INDEX) + 1))
    for (k, j, i), part in zip(CORNERS, np.split(hidden, 8, -1), strict=True):
        logits[k::2, j::2, i::2] = apply_linear("logits", part)
    return apply_linear("gate", features)[..., 0], logits


def test_forward_pass_equals_the_reference(crop):
    voxels, logits = load_head_network().predict_gated_logits(build_network_input(crop))
    gate, expected = compute_reference_outputs(build_network_input(crop))
    np.testing.assert_allclose(logits.T, expected.reshape(-1, len(logits))[voxels], atol=0.01, rtol=1e-3)
    assert set(np.flatnonzero(np.kron(gate > 0, np.ones((2, 2, 2))))) <= set(voxels)
    assert len(voxels) > 1000
    assert WEIGHTS_FILE.stat().st_size < 3_000_000


def test_trainable_network_equals_the_reference(crop):
    torch = pytest.importorskip("torch")
    from spaem.training.head.objectives import HeadModel

    model = HeadModel()
    model.import_weights(np.load(WEIGHTS_FILE))
    with torch.no_grad():
        inputs, gate = model.encode_cells(torch.tensor(crop[None], dtype=torch.float32))
        logits = model.classify_voxels(inputs).numpy()
    expected_gate, expected = compute_reference_outputs(build_network_input(crop))
    np.testing.assert_allclose(gate, expected_gate.ravel(), atol=0.01, rtol=1e-3)
    np.testing.assert_allclose(logits[:, 3], expected[::2, 1::2, 1::2].reshape(len(logits), -1), atol=0.01, rtol=1e-3)


def test_is_head_accepts_a_permuted_head_and_rejects_texture():
    (image,), _ = brain_phantom(0, spacing=3)
    assert is_head(Image(image.array.transpose(2, 0, 1), image.affine[:, [2, 0, 1, 3]]))
    assert not is_head(image.with_array(ndimage.gaussian_filter(np.random.default_rng(0).random(image.shape), 2)))


@pytest.mark.parametrize("seed", range(4))
def test_morphology_agrees_with_scipy(seed):
    rng = np.random.default_rng(seed)
    mask, seeds = rng.random((9, 14, 12)) < 0.35, rng.random((9, 14, 12)) < 0.01
    np.testing.assert_array_equal(dilate_mask(seeds, 2), ndimage.binary_dilation(seeds, iterations=2))
    np.testing.assert_array_equal(erode_mask(~seeds, 2), ndimage.binary_erosion(~seeds, iterations=2, border_value=1))
    np.testing.assert_array_equal(
        select_seeded_components(mask, seeds), ndimage.binary_propagation(seeds & mask, mask=mask)
    )
    np.testing.assert_array_equal(~select_border_components(mask), ndimage.binary_fill_holes(~mask))


def test_main_component_drops_thin_attachments_and_spans_missing_slices():
    mask, padding_mask = np.zeros((80, 50, 50), bool), np.zeros((80, 50, 50), bool)
    mask[35:75, 5:45, 5:45] = mask[2:18, 15:35, 15:35] = mask[:40, 24:27, 24:27] = True
    mask[42:46], padding_mask[42:46] = False, True
    component = select_main_component(mask, padding_mask)
    assert not component[:25].any()
    assert component[35:].sum() > 0.98 * mask[35:].sum()


def test_grid_resampler_averages_and_interpolates():
    fine = Image(np.random.default_rng(0).random((12, 18, 9)), np.diag([1.0, 2, 3, 1]))
    coarse = downsample_image(fine, (3, 4, 9))
    expected = fine.array.reshape(4, 3, 9, 2, 3, 3).mean(axis=(1, 3, 5))
    np.testing.assert_allclose(GridResampler(fine, coarse)(fine.array), expected, atol=1e-4)
    np.testing.assert_allclose(GridResampler(coarse, fine)(coarse.array), resample(coarse, fine), atol=2e-3)

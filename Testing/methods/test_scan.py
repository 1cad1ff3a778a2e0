"""The fan, the probe, attenuation and the seven features."""

import numpy as np
import pytest
from scipy import ndimage, optimize, special

from alterations import HARMLESS
from spaem.core.image import Image
from spaem.measure import compute_dice
from spaem.outline.settings import FEATURES
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.preprocessing.fan import correct_attenuation, find_fan
from spaem.preprocessing.features import compute_features, estimate_nakagami_shape
from spaem.preprocessing.intensity import compute_intensity_p90, normalize_gamma
from spaem.preprocessing.scan import Scan


def gamma_shape(y):
    return optimize.brentq(lambda m: np.log(m) - special.digamma(m) - y, 1e-3, 1e4)


def sector():
    rows, columns = np.ogrid[:70, :90]
    depth = np.hypot(72 - rows, columns - 45)
    return np.broadcast_to((depth > 12) & (depth < 66) & (72 - rows > 0.8 * np.abs(columns - 45)), (3, 70, 90)), depth


@pytest.mark.parametrize("y", np.geomspace(0.002, 16, 9))
def test_nakagami_shape_solves_its_equation(y):
    assert estimate_nakagami_shape(np.array(y)) == pytest.approx(gamma_shape(y), rel=1e-3)


@pytest.mark.parametrize("rows", [np.s_[:], np.s_[3:4], np.s_[5:]])
def test_features_equal_table_2_written_as_a_loop(rows):
    random = np.random.default_rng(0)
    frames = random.rayleigh(0.8, (2, 7, 8)).astype(np.float32) + 0.01
    expected = np.empty((7, *frames.shape))
    padded = np.pad(frames.astype(float), [(0, 0), (1, 1), (2, 2)], "symmetric")
    for frame, row, column in np.ndindex(frames.shape):
        window = padded[frame, row : row + 3, column : column + 5].ravel()
        power = (window**2).mean()
        expected[:, frame, row, column] = [
            frames[frame, row, column], window.mean(), np.median(window), np.ptp(window), window.std(),
            np.sqrt(power / 2), gamma_shape(np.log(power) - np.log(window**2).mean()),
        ]  # fmt: skip
    image = Image(frames, np.diag([2, 0.5, 0.3, 1]))
    inside = np.zeros(image.shape, bool)
    inside[:, rows] = random.random(inside[:, rows].shape) < 0.7
    found = compute_features(image, inside, FEATURES, 1.5)
    np.testing.assert_allclose(found, expected[:, inside], rtol=2e-3)


def test_black_and_flat_windows_give_finite_features():
    array = np.zeros((1, 12, 12), np.float32)
    array[:, 6:] = 1
    assert np.isfinite(compute_features(Image(array, np.eye(4)), array >= 0, FEATURES, 3)).all()


def test_fan_keeps_a_cyst_and_drops_text():
    fan, _ = sector()
    array = fan * np.random.default_rng(0).uniform(0.3, 1, fan.shape)
    array[:, 25:33, 40:50] = 0
    array[:, 60:66, 2:12] = 3
    found = find_fan(Image(array, np.diag([2, 1, 1, 1])))
    assert compute_dice(found, fan) > 0.995
    assert found[:, 25:33, 40:50].all()
    assert not found[:, 60:66, 2:12].any()


def test_attenuation_correction_divides_by_a_blur_inside_the_fan():
    fan, depth = sector()
    array = (fan * np.exp(-depth / 50) * np.random.default_rng(0).uniform(0.5, 1, fan.shape)).astype(np.float32)
    total, weight = (ndimage.gaussian_filter(each, (8, 16, 16), mode="constant") for each in (array, fan * 1.0))
    found = correct_attenuation(Image(array, np.diag([2, 1, 1, 1])), fan, 16)
    np.testing.assert_allclose(found[fan], (array * weight / total)[fan], rtol=0.02)


@pytest.mark.parametrize("end_fire", [False, True])
def test_probe_is_found_wherever_the_header_puts_it(end_fire):
    image, _ = ultrasound_phantom(3, spacing=(0.8, 0.8, 1.5), end_fire=end_fire)
    for turns, side in enumerate(["posterior", "left", "anterior", "right"]):
        scan = Scan.from_image(image.with_array(np.rot90(image.array, turns, (1, 2))))
        assert (scan.is_ultrasound, scan.probe_side) == (True, side)


def test_a_head_is_not_taken_for_ultrasound():
    assert not Scan.from_image(brain_phantom(0, spacing=2.5)[0][0]).is_ultrasound


def test_wide_windows_equal_scipys_filters():
    array = np.random.default_rng(0).rayleigh(0.8, (1, 30, 40)).astype(np.float32)
    found = compute_features(Image(array, np.diag([2, 1, 11 / 19, 1])), array > 0, ("mean", "median", "range"), 11)
    size, lattice = (1, 11, 19), np.broadcast_to(np.arange(19) % 2, (1, 11, 19))
    spread = ndimage.maximum_filter(array, size) - ndimage.minimum_filter(array, size)
    expected = [ndimage.uniform_filter(array, size), ndimage.median_filter(array, footprint=lattice), spread]
    np.testing.assert_allclose(found, np.reshape(expected, (3, -1)), rtol=1e-5)


@pytest.mark.parametrize("name", ["noise of 6 levels", "grey border", "noisy grey border", "raised black"])
def test_the_fan_is_found_without_exact_black(name):
    image, labels = ultrasound_phantom(11, spacing=(0.8, 0.8, 2), typical=True)
    image = image.with_array(np.pad(image.array, [(0, 0), (8, 8), (8, 8)]))
    altered = HARMLESS[name](image, labels, np.random.default_rng(0))
    scan = Scan.from_image(altered)
    assert scan.is_probe_detected
    fan, echoes = altered.from_canonical(scan.get_amplitude_image().fan, scan.orientation.axes).array, image.array > 0
    assert fan[~echoes].mean() < 0.1
    assert fan[echoes].mean() > 0.88  # Urine that reaches the edge may be as dark as the border.


@pytest.mark.parametrize("power", [0.85, 1.5])
def test_levelling_undoes_a_grey_map(power):
    echoes = np.random.default_rng(0).uniform(0, 1, (4, 50, 50)).astype(np.float32)
    echoes /= compute_intensity_p90(echoes)
    np.testing.assert_allclose(normalize_gamma(echoes**power), normalize_gamma(echoes), rtol=2e-3)

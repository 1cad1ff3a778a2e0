"""The ultrasound networks, and their predictions of the gland, the view and the probe's side."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from spaem.core.image import AXIAL, Image
from spaem.core.resample import resample
from spaem.measure import Still, compute_dice, measure, measure_pair
from spaem.networks import ultrasound
from spaem.networks.ultrasound import STILL, SWEEP, encode_echoes, load_network, predict_gland
from spaem.outline import OutlineSettings, segment, segment_pair
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.preprocessing.scan import Scan
from spaem.prior import Box, Case, Prior, build_prior, detector_training, starter_prior
from spaem.shape.perceptrons import compute_inputs
from stills import extract_still


@pytest.fixture(scope="module", params=["side-fire", "end-fire"])
def phantom(request):
    return ultrasound_phantom(11, spacing=0.8, typical=True, end_fire=request.param == "end-fire")


@pytest.fixture(scope="module")
def side_fire():
    return ultrasound_phantom(12, spacing=0.8, typical=True, end_fire=False)


def compute_reference_features(spec, image):
    """Return the features, by SciPy's convolution and one cell's voxel at a time."""
    weights = {name: array.astype(float) for name, array in np.load(spec.weights_path).items()}
    depths, cell, patch = spec.architecture.depths, spec.architecture.cell, spec.architecture.patch

    def linear(name, values):
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def residual(name, values):
        kernels = weights[f"{name}.weight"].reshape(values.shape[3], -1, 3, 3, values.shape[3])
        padding = [(width, width) for width in (*spec.architecture.padding, 0)]
        padded = np.pad(np.maximum(values, 0), padding)
        windows = np.lib.stride_tricks.sliding_window_view(padded, kernels.shape[1:4], axis=(0, 1, 2))
        return values + np.einsum("kjicxyz,oxyzc->kjio", windows, kernels, optimize=True) + weights[f"{name}.bias"]

    def voxel(values, offset, counts):
        return values[tuple(slice(a, a + b * c, b) for a, b, c in zip(offset, cell, counts, strict=True))]

    counts = (np.array(image.shape) - patch) // cell + 1
    values, skips = linear("stem", np.stack([voxel(image, each, counts) for each in np.ndindex(patch)], -1)), []
    for level, depth in enumerate(depths):
        if level:
            skips.append(values)
            counts = np.array(values.shape[:3]) // cell
            values = linear(
                f"down{level - 1}", np.concatenate([voxel(values, n, counts) for n in np.ndindex(cell)], -1)
            )
        for number in range(depth):
            values = residual(f"encoder{level}_{number}", values)
        values = values if depth else np.maximum(values, 0)
    for level, skip in reversed(list(enumerate(skips))):
        upsampled = np.split(linear(f"up{level}", np.maximum(values, 0)), np.prod(cell), axis=-1)
        for offset, part in zip(np.ndindex(cell), upsampled, strict=True):
            voxel(skip, offset, values.shape[:3])[...] += part
        values = residual(f"decoder{level}", skip)
    return values


@pytest.fixture(params=[SWEEP, STILL], ids=lambda spec: spec.name)
def spec_and_input(request):
    shape = (2, 16, 32) if request.param is STILL else (16, 16, 16)
    return request.param, np.pad(
        encode_echoes(np.random.default_rng(0).random(shape, np.float32)),
        np.array(request.param.architecture.padding)[:, None],
    )


def test_forward_pass_equals_the_reference_implementation(spec_and_input):
    spec, image = spec_and_input
    network = load_network(spec)
    np.testing.assert_allclose(
        network.compute_features(network.extract_patches(image)), compute_reference_features(spec, image), atol=2e-3
    )


def test_pytorch_network_computes_the_same_logits(spec_and_input):
    torch = pytest.importorskip("torch")
    from spaem.training.unet import UNet

    spec, image = spec_and_input
    network = UNet.for_classes(spec.architecture, spec.output_count)
    network.import_weights(dict(np.load(spec.weights_path)))
    with torch.no_grad():
        logits = network(torch.from_numpy(image)[None, None])[0].numpy()
    np.testing.assert_allclose(logits, load_network(spec).predict_logits(image), atol=2e-3)


@pytest.mark.parametrize("spec", [SWEEP, STILL], ids=lambda spec: spec.name)
def test_shipped_network_has_a_far_lower_training_loss_than_a_random_one(side_fire, spec):
    """So the batches, their labels and the loss agree with the conventions of inference."""
    torch = pytest.importorskip("torch")
    from spaem.training.ultrasound.sampler import SourceTensors
    from spaem.training.ultrasound.sources import Subject, TrainingScan, make_source
    from spaem.training.ultrasound.training import create_trainer

    scan = Scan.from_image(side_fire[0])
    gland = scan.orientation.image_to_local(side_fire[1]).to_canonical(np.eye(3))
    sources = SourceTensors.from_sources([make_source(TrainingScan(scan.coarse, gland, Subject.PHANTOM_PATIENT), spec)])
    torch.manual_seed(0)
    untrained, trained = (create_trainer(sources, spec, 2) for _ in range(2))
    trained.network.import_weights(dict(np.load(spec.weights_path)))
    for trainer in (untrained, trained):
        trainer.run_step(0)
    assert trained.get_loss() < 0.4 * untrained.get_loss()


def test_the_network_alone_finds_an_unseen_gland(phantom):
    scan = Scan.from_image(phantom[0])
    logits = predict_gland(scan.coarse).logits
    assert (
        compute_dice(logits.array > 0, resample(scan.orientation.image_to_local(phantom[1]), logits, nearest=True))
        > 0.88
    )


def test_no_scan_outlives_its_fit(phantom):
    before = len(ultrasound._predictions)
    fit = segment(phantom[0])
    assert len(ultrasound._predictions) > before
    del fit
    assert len(ultrasound._predictions) == before


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("view", ["transverse", "sagittal"])
def test_a_still_is_recognised_and_outlined_with_or_without_mirroring(phantom, view, mirrored):
    image, truth = extract_still(*phantom, view, mirrored=mirrored)
    fit = segment(image)
    report = measure(fit.labels(), fit.classes, fit.flags, axes=fit.axes)
    assert (fit.details["view"], report.flags) == (view, ())
    assert set(report.diameters) == {"height", "width" if view == "transverse" else "length"}
    assert compute_dice(fit.labels().array, truth.array) > 0.87


def test_the_user_overrules_the_view(side_fire):
    fit = segment(extract_still(*side_fire, "sagittal")[0], settings=OutlineSettings(view="transverse"))
    assert (fit.details["view"], fit.details["sagittal_odds"] > 0) == ("transverse", True)
    assert abs(fit.axes[2, 0]) == 1


@pytest.mark.parametrize("mirrored", [False, True])
def test_bladder_identifies_the_base_of_a_sagittal_still(side_fire, mirrored):
    fit = segment(extract_still(*side_fire, "sagittal", mirrored=mirrored)[0])
    # The base lies in the last columns, towards the patient's left, unless the picture is mirrored.
    assert (fit.details["apex_from"], round(fit.axes[0, 0])) == ("anatomy", 1 if mirrored else -1)


@pytest.mark.parametrize(("rows", "probe"), [(1, "posterior"), (-1, "anterior")])
def test_a_linear_probe_is_found_at_either_edge_and_a_box_follows(side_fire, rows, probe):
    still = extract_still(*side_fire, "sagittal")
    image, truth = (each.with_array(np.pad(each.array, [(0, 0), (0, 40), (0, 0)])[:, ::rows]) for each in still)
    for box in (None, Box.around(truth)):
        fit = segment(image, box=box)
        assert (fit.details["probe"], fit.flags) == (probe, ())
        assert compute_dice(fit.labels().array, truth.array) > 0.87


@pytest.mark.parametrize("header", ["true", "none"])
def test_a_sweep_of_sagittal_frames_gives_the_same_gland(phantom, header):
    image, truth = (each.cropped(np.s_[:, :, ::2]) for each in phantom)
    if header == "none":
        affine = np.eye(4)
        affine[:3, :3] = AXIAL * image.spacing[::-1]
        image, truth = (Image(np.ascontiguousarray(each.array.T), affine) for each in (image, truth))
    fit, transverse_fit = segment(image), segment(phantom[0].cropped(np.s_[::2, :, :]))
    sagittal, transverse = (
        measure(each.labels(), each.classes, each.flags, axes=each.axes) for each in (fit, transverse_fit)
    )
    assert (fit.details["view"], transverse_fit.details["view"], sagittal.flags) == ("sagittal", "transverse", ())
    assert compute_dice(fit.labels().array, truth.array) > 0.87
    for size in ("volume_ml", "width_mm", "length_mm"):
        assert getattr(sagittal.total, size) == pytest.approx(getattr(transverse.total, size), rel=0.08)


def test_a_site_prior_learns_its_readers_boundary_in_the_sagittal_view_too(monkeypatch):
    """These readers outline 3 mm inside the capsule."""

    def case(seed):
        image, labels = ultrasound_phantom(seed, spacing=1.2, typical=True)
        return Case(str(seed), labels.with_array(ndimage.distance_transform_edt(labels.array, 1.2) > 3), image)

    seen_views = set()
    monkeypatch.setattr(
        detector_training,
        "compute_inputs",
        lambda *given: seen_views.add(given[2].is_sagittal) or compute_inputs(*given),
    )
    prior = Prior.from_bytes(build_prior([case(seed) for seed in range(6)]).to_bytes())
    assert seen_views == {False, True}
    # By the detector alone, which is the part that a site trains.
    prior = replace(prior, tuning=replace(prior.tuning, network_weight=1e-9))
    untrained = replace(prior, shape=replace(prior.shape, detector=starter_prior().shape.detector))
    stills = [extract_still(each.image, each.labels, "sagittal") for each in map(case, range(9, 13))]
    before, after = (
        np.mean([compute_dice(segment(image, each).labels().array, truth.array) for image, truth in stills])
        for each in (untrained, prior)
    )
    assert after > max(before + 0.03, 0.88)


def test_a_prior_of_an_earlier_format_outlines_a_still_that_is_said_to_be_sagittal(side_fire):
    image, truth = extract_still(*side_fire, "sagittal")
    prior = Prior.from_bytes(Path(__file__).with_name("stored").joinpath("prior-2.npz").read_bytes())
    fit = segment(image.with_array(image.array[:, ::-1]), prior, OutlineSettings(view="sagittal"))
    assert (fit.details["probe"], fit.flags) == ("anterior", ())
    assert compute_dice(fit.labels().array[:, ::-1], truth.array) > 0.87


@pytest.mark.parametrize("settings", [{"preset": "paper"}, {"modality": "other"}])
def test_a_fit_that_recognises_nothing_keeps_the_stated_view(side_fire, settings):
    fit = segment(extract_still(*side_fire, "sagittal")[0], settings=OutlineSettings(view="sagittal", **settings))
    assert (fit.details["view"], abs(fit.axes[0, 0])) == ("sagittal", 1)


def test_a_pair_by_the_published_method_has_no_range(side_fire):
    images = [extract_still(*side_fire, view)[0] for view in ("transverse", "sagittal")]
    fits = segment_pair(images, settings=OutlineSettings(preset="paper"))
    total = measure_pair([Still(fit.labels(), fit.axes, fit.flags, fit.details) for fit in fits], {1: "Gland"}).total
    assert (total.volume_ml > 0, total.volume_range_ml) == (True, None)

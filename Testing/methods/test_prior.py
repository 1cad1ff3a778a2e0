"""Building, placing, saving and loading priors."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from spaem.core.errors import CancelledError, InputError
from spaem.core.image import Image
from spaem.measure import compute_dice
from spaem.outline import segment
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.preprocessing.orientation import compute_orientation
from spaem.prior import Box, Case, Prior, PriorSettings, build_prior, case_problem, starter_prior

AFFINE = np.array([[0, 0, -1.0, 20], [0, -1, 0, 30], [2, 0, 0, -10], [0, 0, 0, 1]])


def create_block_labels(seed, values=(2, 7)):
    low = np.random.default_rng(seed).integers(4, 8, 3)
    array = np.zeros((20, 24, 28), np.uint8)
    array[low[0] : 14, low[1] : 18, low[2] : 14], array[low[0] : 14, low[1] : 18, 14 : 28 - low[2]] = values
    return Image(array, AFFINE)


def create_cases(labels):
    return [Case(f"patient{index}", item) for index, item in enumerate(labels)]


def rewrite_archive(data, **changes):
    arrays = dict(np.load(io.BytesIO(data)))
    file = io.BytesIO()
    np.savez(file, **arrays | {key: change(arrays[key]) for key, change in changes.items()})
    return file.getvalue()


@pytest.mark.parametrize("align", ["centre", "world"])
def test_atlas_is_equation_1_in_any_voxel_order(align):
    labels = [create_block_labels(seed) for seed in range(5)]
    expected = [np.mean([item.array == value for item in labels], axis=0) for value in (0, 2, 7)]
    labels[1] = labels[1].to_canonical(np.eye(3))
    prior = build_prior(create_cases(labels), PriorSettings(align=align), {7: "Tail"})
    assert (prior.classes, prior.cases, prior.learned) == ({2: "Label 2", 7: "Tail"}, 5, False)
    np.testing.assert_allclose(prior.resample_atlas(labels[0]), expected, atol=1e-5)
    np.testing.assert_allclose(
        Prior.from_volume(prior.volumes()[7]).resample_atlas(labels[0])[1], expected[2], atol=1e-5
    )


def test_centre_alignment_removes_translation_and_world_alignment_keeps_it():
    translated = Image(create_block_labels(0).array, AFFINE + np.outer([100, 0, 0, 0], [0, 0, 0, 1]))
    both = create_cases([create_block_labels(0), translated])
    np.testing.assert_allclose(build_prior(both).resample_atlas(translated)[0], translated.array == 0, atol=1e-5)
    assert build_prior(both, PriorSettings(align="world")).resample_atlas(translated)[0].min() == pytest.approx(0.5)


def test_smoothing_is_a_gaussian_in_millimetres():
    labels = create_block_labels(0, (1, 1))
    expected = ndimage.gaussian_filter(labels.array * 1.0, (1, 2, 2), mode="constant")
    np.testing.assert_allclose(
        build_prior(create_cases([labels]), PriorSettings(smoothing=2)).resample_atlas(labels)[1], expected, atol=5e-3
    )


def test_a_box_places_the_atlas_at_any_size():
    prior, target = (
        build_prior(create_cases([create_block_labels(0), create_block_labels(1)])),
        create_block_labels(2).with_spacing([1.5, 0.7, 3]),
    )
    placed = prior.resample_atlas(target, Box.around(target)).argmax(axis=0)
    assert compute_dice(placed == 1, target.array == 2) > 0.99
    assert compute_dice(placed == 2, target.array == 7) > 0.99


def test_a_box_along_the_patients_axes_is_read_along_an_oblique_scans():
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("z", 15, degrees=True).as_matrix()
    scan, half = compute_orientation(Image(create_block_labels(0).array, rotation @ AFFINE)), np.array([8.0, 6, 11])
    half_size = np.linalg.norm(scan.axes * half, axis=1)
    box = Box.from_corners(scan.source.centre - half_size, scan.source.centre + half_size)
    local_box = box.to_local_box(scan)
    np.testing.assert_allclose([local_box.centre, local_box.half_widths], [[0, 0, 0], half], atol=1e-6)


def test_masks_of_1_and_of_255_are_one_class():
    assert list(
        build_prior(
            create_cases(
                [create_block_labels(0, (1, 1)), create_block_labels(1, (255, 255)), create_block_labels(2, (1, 1))]
            )
        ).classes
    ) == [1]


@pytest.mark.parametrize(
    ("labels", "image", "cause"),
    [
        (create_block_labels(0, (0, 0)), None, "empty"),
        (create_block_labels(0).with_array(create_block_labels(0).array / 9), None, "not a labelmap"),
        (create_block_labels(0), create_block_labels(0, (0, 0)), "blank"),
        (
            create_block_labels(0),
            Image(create_block_labels(0).array, AFFINE + np.outer([500, 0, 0, 0], [0, 0, 0, 1])),
            "outside",
        ),
    ],
)
def test_an_unusable_case_is_named_with_its_cause(labels, image, cause):
    assert cause in case_problem(Case("odd", labels, image))
    with pytest.raises(InputError, match=f"odd: .*{cause}"):
        build_prior([*create_cases([create_block_labels(1)]), Case("odd", labels, image)])


@pytest.mark.parametrize("scale", [0, 3, -1, np.nan])
def test_a_volume_that_is_no_probability_is_refused(scale):
    with pytest.raises(InputError, match="probability"):
        Prior.from_volume(create_block_labels(0).with_array(create_block_labels(0, (1, 1)).array * float(scale)))


@pytest.fixture(scope="module")
def learned():
    pairs = [ultrasound_phantom(seed, spacing=1.4, typical=True) for seed in range(3)]
    return build_prior([Case(f"patient{n}", labels, image) for n, (image, labels) in enumerate(pairs)])


def test_a_learned_prior_outlines_an_unseen_scan_the_same_after_saving(learned):
    image, truth = ultrasound_phantom(9, spacing=1.2, typical=True)
    fit = segment(image, learned)
    assert (learned.learned, learned.settings.modality, fit.alpha) == (True, "ultrasound", learned.alpha)
    assert compute_dice(fit.labels().array, truth.array) > 0.87
    np.testing.assert_array_equal(
        segment(image, Prior.from_bytes(learned.to_bytes())).labels().array, fit.labels().array
    )


def test_the_file_holds_no_case_name_and_needs_no_pickle(learned):
    arrays = dict(np.load(io.BytesIO(learned.to_bytes()), allow_pickle=False))
    assert "patient" not in arrays["header"].item()
    assert {key.split("_")[0] for key in arrays} == {"header", "to", "fields", "image", "organ", "shape", "network"}


def test_damaged_and_newer_files_get_a_clear_error(learned):
    data = learned.to_bytes()
    for damaged in (
        b"",
        data[: len(data) // 2],
        data[:5000] + bytes(50) + data[5050:],
        rewrite_archive(data, shape_mean=lambda array: array[1:]),
        rewrite_archive(data, network_1_0_1=lambda array: array.T),
        rewrite_archive(data, organ_atlas_affine=lambda array: array * np.nan),
        rewrite_archive(data, header=lambda _: np.array("[]")),
    ):
        with pytest.raises(InputError, match="site: not a SpAEM prior"):
            Prior.from_bytes(damaged, "site")
    newer = rewrite_archive(data, header=lambda header: np.array(json.dumps(json.loads(header.item()) | {"format": 5})))
    other = rewrite_archive(data, header=lambda header: np.array(header.item().replace("perceptrons-3", "u-net-1")))
    for unknown in (newer, other):
        with pytest.raises(InputError, match="site: made by a newer"):
            Prior.from_bytes(unknown, "site")


def test_the_starter_prior_is_a_current_file():
    starter = starter_prior()
    assert (starter.learned, starter.classes) == (True, {1: "Prostate"})
    assert Prior.from_bytes(starter.to_bytes()).tuning == starter.tuning


def test_building_can_be_cancelled():
    def cancel(fraction, _):
        if fraction > 0.15:
            raise CancelledError

    pairs = [ultrasound_phantom(seed, spacing=2, typical=True) for seed in range(2)]
    with pytest.raises(CancelledError):
        build_prior([Case("case", labels, image) for image, labels in pairs], progress=cancel)


def test_a_case_given_twice_is_refused():
    first = Case("first", create_block_labels(0), create_block_labels(0))
    with pytest.raises(InputError, match="again: a copy of first"):
        build_prior([first, replace(first, name="again")])
    with pytest.raises(InputError, match="first: outlines the same scan as rival"):
        build_prior([first, Case("rival", create_block_labels(1), first.image)])


def test_a_stored_prior_of_format_1_still_gives_its_outline():
    """Release 0.1.0 made both files from phantoms: never regenerate them. Its outline was blended with the atlas."""
    directory = Path(__file__).with_name("stored")
    prior, case = Prior.from_bytes((directory / "prior-1.npz").read_bytes()), np.load(directory / "outline-1.npz")
    assert (prior.classes, prior.cases, prior.learned) == ({4: "Gland"}, 3, True)
    assert compute_dice(segment(Image(case["image"], case["affine"]), prior).labels().array == 4, case["labels"]) > 0.94


def test_a_stored_prior_of_format_2_still_gives_its_outline():
    """Both were made from phantoms while that format was current: never regenerate them."""
    directory = Path(__file__).with_name("stored")
    prior, case = Prior.from_bytes((directory / "prior-2.npz").read_bytes()), np.load(directory / "outline-1.npz")
    labels = segment(Image(case["image"], case["affine"]), prior).labels().array
    assert (prior.classes, prior.tuning.network_weight) == ({1: "Gland"}, 0)
    assert compute_dice(labels, np.load(directory / "outline-2.npz")["labels"]) > 0.97


def test_stored_labels_only_prior_uses_the_starter_detector():
    """Made by release 0.1.0 from four phantoms' labels: never regenerate it."""
    prior = Prior.from_bytes((Path(__file__).with_name("stored") / "labels-only-1.npz").read_bytes())
    image, truth = ultrasound_phantom(9, spacing=1.2, typical=True)
    fit = segment(image, prior)
    assert (prior.classes, prior.learned, fit.flags) == ({1: "Gland"}, False, ())
    assert compute_dice(fit.labels().array, truth.array) > 0.9

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import spaem
from releases.stored import STORED_DIRECTORY
from spaem.core.errors import Flag, InputError
from spaem.core.image import Image
from spaem.measure import Structure, compare, compute_dice, compute_dice_by_third, measure

GLAND = {1: "Prostate"}
RADII = (20, 15, 25)  # Half the length, height and width.
VOLUME = 4 / 3 * math.pi * 20 * 15 * 25 / 1000


def make_ellipsoid(radii=RADII, centre=(0, 0, 0), shape=(30, 80, 110), spacing=(2, 0.6, 0.6), rotation=None, value=1):
    """An axial stack centred on the origin. `centre` and `radii` follow the array's axes."""
    affine = np.eye(4)
    affine[:3, :3] = np.array([[0, 0, -1], [0, -1, 0], [1, 0, 0]]) * spacing
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    points = (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) * spacing - centre
    inside = (((points if rotation is None else points @ rotation) / radii) ** 2).sum(axis=-1) < 1
    return Image(inside.astype(np.uint8) * np.uint8(value), affine)


def reorder_axes(image, order, flips):
    transposed = Image(image.array.transpose(order), image.affine[:, [*order, 3]])
    return transposed.cropped(tuple(slice(None, None, flip) for flip in flips))


def get_flag_codes(report):
    return [flag.code for flag in report.flags]


def test_an_ellipsoid_has_its_known_sizes():
    report = measure(make_ellipsoid(), GLAND, psa=6.0)
    (gland,) = report.structures
    assert gland.volume_ml == pytest.approx(VOLUME, rel=0.01)
    assert (gland.length_mm, gland.height_mm, gland.width_mm) == pytest.approx((40, 30, 50), abs=0.6)
    assert gland.ellipsoid_ml == pytest.approx(VOLUME, rel=0.02)
    assert gland.psa_density == pytest.approx(6 / VOLUME, rel=0.01)
    assert (gland.area_mm2, report.flags) == (None, ())
    assert report.rows()[0]["psa_density_ng_ml2"] == gland.psa_density
    assert json.loads(json.dumps(report.to_dict()))["version"] == spaem.__version__


def test_diameters_follow_the_axes_of_a_tilted_gland():
    rotation = Rotation.from_euler("xyz", [25, 20, -30], degrees=True).as_matrix()
    labels = make_ellipsoid(shape=(100, 100, 100), spacing=(0.6, 0.6, 0.6), rotation=rotation)
    gland = measure(labels, GLAND, axes=labels.affine[:3, :3] @ rotation).total
    assert (gland.length_mm, gland.height_mm, gland.width_mm) == pytest.approx((40, 30, 50), abs=0.7)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_voxel_order_changes_no_measurement(order):
    labels, reference = make_ellipsoid(centre=(-20, 0, 3)), make_ellipsoid((18, 16, 22), centre=(-17, 2, 0))
    other = reorder_axes(labels, order, (-1, 1, -1))
    for array in (other.array, other.array.copy()):
        report = measure(other.with_array(array), GLAND)
        assert report.rows()[0] == pytest.approx(measure(labels, GLAND).rows()[0])
        assert "inferior" in report.flags[0].message
    assert compare(other, reference).to_text() == compare(labels, reorder_axes(reference, order, (1, -1, 1))).to_text()


def test_truncated_gland_keeps_its_volume_and_is_flagged():
    report = measure(make_ellipsoid(centre=(0, 0, 18)), GLAND)
    assert get_flag_codes(report) == ["truncated"]
    assert "left edge" in report.flags[0].message
    assert 0.8 * VOLUME < report.total.volume_ml < 0.95 * VOLUME
    assert "Prostate (truncated)" in report.to_text()
    assert report.rows()[0]["flags"] == "truncated"


@pytest.mark.parametrize(("slices", "step"), [(20, 2), (8, 5)])
def test_a_gland_that_ends_in_the_last_slice_is_not_truncated(slices, step):
    labels = make_ellipsoid(shape=(slices, 80, 110), spacing=(step, 0.6, 0.6))
    assert labels.array[[0, -1]].any(axis=(1, 2)).all()
    assert measure(labels, GLAND).flags == ()


def test_a_frame_has_an_area_and_never_a_volume():
    report = measure(make_ellipsoid(shape=(1, 80, 110)), GLAND, psa=4)
    gland = report.total
    assert gland.area_mm2 == pytest.approx(math.pi * 15 * 25, rel=0.01)
    assert (gland.height_mm, gland.width_mm) == pytest.approx((30, 50), abs=0.6)
    assert (gland.volume_ml, gland.length_mm, gland.ellipsoid_ml, gland.psa_density) == (None,) * 4
    assert report.flags == ()
    assert "mL" not in report.to_text()


def test_a_gland_one_slice_thick_in_a_volume_has_a_volume():
    gland = measure(make_ellipsoid((1.5, 15, 25), centre=(1, 0, 0)), GLAND).total
    assert (gland.length_mm, gland.area_mm2) == (2, None)
    assert gland.volume_ml == pytest.approx(math.pi * 15 * 25 * 2 / 1000, rel=0.01)


def test_sizes_are_withheld_without_a_scale_a_gland_or_support():
    labels = make_ellipsoid()
    reports = {
        "uncalibrated": measure(Image(labels.array, labels.affine, uncalibrated="no spacing"), GLAND, psa=4),
        "empty": measure(labels.with_array(labels.array * 0), GLAND, psa=4),
        "unsupported": measure(labels, GLAND, [Flag("unsupported", "No gland.", withholds=True)], psa=4),
    }
    for code, report in reports.items():
        assert get_flag_codes(report) == [code]
        assert {value for key, value in report.rows()[0].items() if key.endswith(("_ml", "_mm", "_ml2"))} == {None}


def test_tissues_are_fractions_of_the_brain_and_other_labels_are_ignored():
    array = np.zeros((10, 10, 10), np.int16)
    array[1:2, 1:9, 1:9], array[2:5, 1:9, 1:9], array[5:9, 1:9, 1:9], array[9] = 1, 2, 3, 7
    report = measure(Image(array, np.diag([2, 2, 2, 1])), {1: "CSF", 2: "Grey", 3: "White"}, tissue=True)
    assert [row["fraction"] for row in report.rows()] == [1 / 8, 3 / 8, 4 / 8]
    assert report.total.volume_ml == pytest.approx(8**3 * 8 / 1000)
    assert (report.flags, report.total.width_mm) == ((), None)


def test_psa_density_is_of_the_whole_gland_not_of_a_zone():
    labels = make_ellipsoid()
    report = measure(labels.with_array(labels.array + make_ellipsoid((9, 9, 9)).array), {1: "Outer", 2: "Inner"}, psa=6)
    assert [row["psa_density_ng_ml2"] for row in report.rows()] == [None, None, pytest.approx(6 / VOLUME, rel=0.01)]


def test_a_missing_class_is_named_and_the_others_are_measured():
    report = measure(make_ellipsoid(), {1: "Prostate", 2: "Urethra"})
    assert "Urethra" in report.flags[0].message
    assert [part.volume_ml for part in report.structures] == pytest.approx([VOLUME, 0], rel=0.01)


@pytest.mark.parametrize("psa", [-1, math.nan, math.inf])
def test_an_impossible_psa_is_refused(psa):
    with pytest.raises(InputError, match="PSA"):
        measure(make_ellipsoid(), GLAND, psa=psa)


def test_dice_counts_shared_voxels():
    assert compute_dice(np.array([1, 1, 1, 0]), np.array([0, 0, 2, 2])) == 0.4
    assert compute_dice(np.zeros(3, bool), np.zeros(3, bool)) == 1


def test_thirds_run_from_apex_to_base_and_take_what_lies_beyond():
    reference, result = np.zeros((2, 15, 4, 4), np.uint8)
    reference[3:12], result[4:15] = 1, 1
    affine = make_ellipsoid().affine
    result, reference = Image(result, affine), Image(reference, affine)
    assert compute_dice_by_third(result, reference) == pytest.approx([4 / 5, 1, 6 / 9])
    assert compute_dice_by_third(result, reference, -affine[:3, :3]) == pytest.approx([6 / 9, 1, 4 / 5])


@pytest.mark.parametrize("slices", [1, 30])
def test_surface_distances_equal_those_of_a_distance_transform(slices):
    result, reference = (
        make_ellipsoid(shape=(slices, 80, 110)),
        make_ellipsoid((17, 16, 21), (2, 3, -1), (slices, 80, 110)),
    )
    masks = [image.array.squeeze() > 0 for image in (result, reference)]
    a, b = (mask & ~ndimage.binary_erosion(mask) for mask in masks)
    sampling = result.spacing[-a.ndim :]
    directed = [ndimage.distance_transform_edt(~q, sampling)[p] for p, q in ((a, b), (b, a))]
    both = np.concatenate(directed)
    comparison = compare(result, reference)
    assert (comparison.mean_distance_mm, comparison.distance_95_mm, comparison.max_distance_mm) == pytest.approx(
        (both.mean(), max(np.percentile(distances, 95) for distances in directed), both.max())
    )
    assert comparison.volume_error == pytest.approx(masks[0].sum() / masks[1].sum() - 1)
    assert (comparison.volume_ml is None) == (slices == 1)
    json.dumps(comparison.to_dict(), allow_nan=False)


def test_a_255_mask_on_another_grid_matches():
    comparison = compare(make_ellipsoid(), make_ellipsoid(shape=(70, 61, 83), spacing=(0.7, 0.7, 0.7), value=255))
    assert comparison.labels[1].dice == comparison.dice > 0.98
    assert abs(comparison.volume_error) < 0.01


def test_the_reference_beyond_the_results_edge_counts_against_it():
    reference = make_ellipsoid()
    comparison = compare(reference.cropped(np.s_[:15, :, :]), reference)
    assert (comparison.dice, comparison.volume_error) == pytest.approx((2 / 3, -0.5))


def test_swapped_labels_agree_only_as_a_whole():
    outer, inner = make_ellipsoid(), make_ellipsoid((9, 9, 9)).array
    comparison = compare(outer.with_array(outer.array + inner), outer.with_array(2 * outer.array - inner))
    assert (comparison.dice, comparison.labels[1].dice, comparison.labels[2].dice) == (1, 0, 0)
    assert "Label 2" in comparison.to_text()


def test_an_empty_result_scores_zero_with_no_distance():
    comparison = compare(make_ellipsoid(value=0), make_ellipsoid())
    assert (comparison.dice, comparison.volume_error, comparison.max_distance_mm) == (0, -1, None)


def test_references_that_cannot_be_compared_are_refused():
    labels = make_ellipsoid()
    far = labels.affine.copy()
    far[:3, 3] += 500
    for reference, cause in (
        (Image(labels.array, far), "does not overlap"),
        (make_ellipsoid(value=0), "empty"),
        (labels.with_array(labels.array * 0.3), "not a labelmap"),
    ):
        with pytest.raises(InputError, match=cause):
            compare(labels, reference)


def test_height_and_length_are_mid_sagittal_and_each_end_lies_on_the_outline():
    # Two lobes, which reach further back and further along than the isthmus between them.
    lobes = [make_ellipsoid((22, 18, 11), (0, 3, side)).array for side in (-16, 16)]
    labels = make_ellipsoid((16, 11, 20)).with_array(make_ellipsoid((16, 11, 20)).array | lobes[0] | lobes[1])
    report = measure(labels, GLAND)
    assert (report.total.length_mm, report.total.height_mm) == pytest.approx((32, 22), abs=0.6)
    assert report.total.width_mm == pytest.approx(54, abs=0.6)
    for name, line in report.diameters.items():
        ends = labels.to_index(line.ends)
        assert line.length_mm == getattr(report.total, f"{name}_mm")
        assert ndimage.map_coordinates(labels.array.astype(float), ends.T, order=1) == pytest.approx([0.5, 0.5])
        assert np.ptp(ends[:, 0 if name == "width" else 2]) == pytest.approx(0)


def test_length_tilts_with_an_oblique_gland():
    rotation = Rotation.from_euler("z", 30, degrees=True).as_matrix()
    labels = make_ellipsoid((25, 14, 20), shape=(110, 110, 80), spacing=(0.6, 0.6, 0.6), rotation=rotation)
    gland = measure(labels, GLAND).total
    # The longest chord along the scan's own axis is 40 mm.
    assert 46 < gland.length_mm < 50.6
    assert gland.ellipsoid_ml == pytest.approx(gland.volume_ml, rel=0.06)


def test_json_reports_have_the_released_keys():
    report = json.loads(json.dumps(measure(make_ellipsoid(), GLAND, psa=6).to_dict()))
    released = json.loads((STORED_DIRECTORY / "scene.json").read_bytes())["approved"]
    assert set(report) >= {*released, "flags", "tissue", "is_2d", "details", "settings", "brain_ml", "lesion_ml"}
    assert set(report["total"]) >= set(released["total"])
    assert set(report["diameters"]["width"]) == set(released["diameters"]["width"])


def test_other_structures_are_listed_but_not_counted_in_the_total():
    report = measure(make_ellipsoid(), GLAND)
    extended = replace(report, other_structures=(Structure(None, "Urethra", 1700, volume_ml=1.234),))
    assert "other_structures" not in report.to_dict()
    assert extended.to_dict()["other_structures"][0]["volume_ml"] == 1.234
    assert extended.to_text().splitlines()[-1].split() == ["Urethra", "1.23"]
    assert extended.rows() == report.rows()

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from spaem.core.errors import Flag, InputError
from spaem.core.image import AXIAL, Image
from spaem.editing.montage import Montage
from spaem.measure import Still, measure, measure_pair
from spaem.measure.approval import get_approval_blocker
from spaem.measure.dictation import format_dictation
from spaem.measure.pair import VIEWS
from spaem.outline import OutlineSettings, pair, segment_pair
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.pipeline.montage import PairMethod
from spaem.pipeline.pair import StillPair
from spaem.prior import starter_prior
from stills import extract_still, make_known_still

GLAND = {1: "Prostate"}
WIDTH, HEIGHT, LENGTH = 50, 30, 40


def make_oval(breadth, height, view, pixel=0.25, power=2, tilt=0, shift=0, **details):
    """A superellipse in a picture of 80 mm, `shift` millimetres off its centre."""
    rows, columns = np.indices((round(80 / pixel),) * 2) * pixel - 40 + shift + pixel / 2
    rotated = (columns + 1j * rows) * np.exp(1j * np.radians(tilt))
    inside = np.abs(2 * rotated.real / breadth) ** power + np.abs(2 * rotated.imag / height) ** power < 1
    affine = np.eye(4)
    affine[:3, :3] = AXIAL * [1, pixel, pixel]
    return make_known_still(Image(inside[None].astype(np.uint8), affine), view, starter_prior().shape, **details)


def make_oval_pair(height=HEIGHT, **options):
    return [
        make_oval(WIDTH, height, "transverse", **options),
        make_oval(LENGTH, HEIGHT, "sagittal", 0.4, shift=7, **options),
    ]


def make_line(length):
    return [[1, 2, 3], [1, 2 + length, 3]]


def get_flag_codes(report):
    return [flag.code for flag in report.flags]


@pytest.fixture(scope="module")
def phantom():
    return ultrasound_phantom(3, spacing=0.7, typical=True, end_fire=True)


@pytest.mark.parametrize("power", [1.7, 2, 3])
def test_model_volume_of_a_superellipsoid_is_closer_than_the_ellipsoid_formula(power):
    expected = WIDTH * HEIGHT * LENGTH * math.gamma(1 + 1 / power) ** 3 / math.gamma(1 + 3 / power) / 1000
    total = measure_pair(make_oval_pair(power=power), GLAND, psa=6).total
    assert (total.width_mm, total.height_mm, total.length_mm) == pytest.approx((WIDTH, HEIGHT, LENGTH), abs=0.9)
    assert total.ellipsoid_ml == pytest.approx(math.pi / 6 * WIDTH * HEIGHT * LENGTH / 1000, rel=0.04)
    assert abs(total.volume_ml - expected) < max(0.6 * abs(total.ellipsoid_ml - expected), 0.05 * expected)
    assert total.volume_range_ml[0] < expected < total.volume_range_ml[1]
    assert total.psa_density * total.volume_ml == pytest.approx(6)
    assert total.psa_density_range[0] * total.volume_range_ml[1] == pytest.approx(6)


def test_order_mirroring_and_serialisation_change_no_measurement():
    stills = [make_oval(WIDTH, HEIGHT, "transverse", tilt=8), make_oval(LENGTH + 6, HEIGHT, "sagittal", tilt=20)]
    report = measure_pair(stills, GLAND)
    restored = [
        Still(item.labels.with_array(item.labels.array[..., ::-1]), item.axes, (), json.loads(json.dumps(item.details)))
        for item in stills[::-1]
    ]
    restored_report = measure_pair(restored, GLAND)
    assert restored_report.total.volume_ml == pytest.approx(report.total.volume_ml)
    assert restored_report.total.ellipsoid_ml == pytest.approx(report.total.ellipsoid_ml, rel=0.01)
    assert restored_report.views == ("sagittal", "transverse")
    assert {name: item.picture for name, item in restored_report.diameters.items()} == {
        "width": 1,
        "height": 0,
        "length": 0,
    }
    assert json.dumps(report.to_dict())
    assert "from two planes" in format_dictation(report)


@pytest.mark.parametrize("name", ["width", "height", "length"])
def test_every_measurement_follows_a_dragged_line(name):
    stills = make_oval_pair()
    before = measure_pair(stills, GLAND, psa=6)
    diameter = before.diameters[name]
    assert measure_pair(stills, GLAND, psa=6, dragged={name: diameter.ends}).total == before.total
    after = measure_pair(stills, GLAND, psa=6, dragged={name: make_line(1.2 * diameter.length_mm)}).total
    for key, factor in {"volume_ml": 1.2, "ellipsoid_ml": 1.2, f"{name}_mm": 1.2, "psa_density": 1 / 1.2}.items():
        assert getattr(after, key) == pytest.approx(factor * getattr(before.total, key), rel=0.01)
    assert after.volume_range_ml[0] > before.total.volume_range_ml[0]
    assert measure_pair(stills, GLAND, dragged={name: make_line(0)}).total.volume_ml is None


@pytest.mark.parametrize("name", ["width", "height", "length"])
def test_moving_a_diameter_stretches_the_outline_and_keeps_the_other_diameters(name):
    stills = make_oval_pair()
    method = PairMethod.from_pair(StillPair([still.labels.with_array(still.labels.array + 1) for still in stills]))
    method = replace(
        method, montage=Montage(tuple(replace(t, window=(0, t.shape[1], 0, t.shape[2])) for t in method.montage.tiles))
    )
    details = {"stills": [still.to_dict() for still in stills]}
    labels = method.montage.join([still.labels.array for still in stills])
    before = method.measure(labels, GLAND, (), details, {})
    start, end = np.array(before.diameters[name].ends)
    indices = method.montage.ras_to_indices(before.diameters[name].picture, [start, start + 1.2 * (end - start)])
    moved = method.move_diameter(labels, details, name, indices)
    after = method.measure(moved, GLAND, (), details, {})
    for key, diameter in before.diameters.items():
        assert after.diameters[key].length_mm == pytest.approx(
            diameter.length_mm * (1.2 if key == name else 1), abs=0.9
        )
    assert after.total.volume_ml == pytest.approx(1.2 * before.total.volume_ml, rel=0.025)
    with pytest.raises(InputError, match="at least 1 mm apart"):
        method.move_diameter(labels, details, name, indices[::-1])


@pytest.mark.parametrize("wrong", [0.65, 1.55])
def test_heights_that_disagree_are_flagged_until_the_wrong_one_is_dragged_right(wrong):
    right, stills = (
        measure_pair(make_oval_pair(), GLAND),
        [make_oval_pair()[0], make_oval(LENGTH, wrong * HEIGHT, "sagittal")],
    )
    assert (get_flag_codes(right), get_flag_codes(measure_pair(stills, GLAND))) == ([], ["heights"])
    reports = [measure_pair(stills, GLAND, dragged={"height": make_line(mm)}) for mm in range(15, 50)]
    assert (np.diff([report.total.volume_ml for report in reports]) > 0).all()
    assert get_flag_codes(reports[HEIGHT - 15]) == []
    assert reports[HEIGHT - 15].total.volume_ml == pytest.approx(right.total.volume_ml, rel=0.02)


def test_a_picture_at_twice_its_scale_withholds_the_volume():
    report = measure_pair(make_oval_pair(height=2.1 * HEIGHT), GLAND, psa=6)
    assert (get_flag_codes(report), report.total.volume_ml, report.total.psa_density) == (["heights"], None, None)
    assert "63 mm high in the transverse picture but 30 mm" in report.flags[0].message


def test_flag_of_either_still_names_its_view_and_withholds_the_pair():
    first, second = make_oval_pair()
    flagged = [first, replace(second, flags=[Flag("unsupported", "No gland.", True)])]
    report = measure_pair(flagged, GLAND)
    assert (report.flags[0].message, report.total.volume_ml) == ("Sagittal picture: No gland.", None)
    assert measure_pair(flagged, GLAND, approved=True).total.volume_ml
    for labels, code in (
        (replace(first.labels, uncalibrated="no scale"), "uncalibrated"),
        (first.labels.with_array(first.labels.array * 0), "empty"),
    ):
        report = measure_pair([replace(first, labels=labels), second], GLAND, approved=True)
        assert (get_flag_codes(report), report.total.volume_ml, report.total.ellipsoid_ml) == ([code], None, None)


def test_a_pair_of_phantom_stills_gives_its_volume(phantom):
    images = [extract_still(*phantom, view)[0] for view in VIEWS]
    fits = segment_pair(images, settings=OutlineSettings(view="transverse"))
    report = measure_pair([Still(fit.labels(), fit.axes, fit.flags, fit.details) for fit in fits], GLAND)
    expected = measure(phantom[1], GLAND).total
    assert report.total.volume_ml == pytest.approx(expected.volume_ml, rel=0.2)
    assert report.total.length_mm == pytest.approx(expected.length_mm, rel=0.15)
    with pytest.raises(InputError, match=r"phantom 3: is a 3D image"):
        segment_pair([images[0], phantom[0]])


@pytest.mark.parametrize(
    ("odds", "stated", "views", "flag"),
    [
        ((-1.5, 1.5), None, VIEWS, None),
        ((-1.5, -0.5), None, VIEWS, "as sagittal looks"),  # A little like the other view is no reason to refuse.
        ((1.5, 0.25), None, VIEWS[::-1], "as transverse looks"),
        ((0.1, -0.1), None, VIEWS, "check the views"),
        ((0, 0), None, VIEWS, None),  # A prior without a shape model.
        ((1.5, -1.5), None, VIEWS[::-1], None),
        ((1.5, -1.5), "transverse", VIEWS, "check the views"),
        ((-1.5, 1.5), "sagittal", VIEWS[::-1], "check the views"),
        ((-1.5, -1.5), None, VIEWS, "look transverse, and"),
        ((1.5, 1.5), None, VIEWS, "look sagittal, and"),
        ((-1.5, -1.5), "transverse", VIEWS, "that you stated"),
    ],
)
def test_the_views_are_judged_from_both_pictures_together(phantom, monkeypatch, odds, stated, views, flag):
    images = [extract_still(*phantom, view)[0] for view in VIEWS]
    real, blank = pair.segment(images[0]), make_oval_pair()

    def segment(image, prior, settings, *_):
        log_odds = odds[images.index(image)] * pair.PAIR_PRIOR_LOG_ODDS
        return replace(real, spatial_prior=replace(real.spatial_prior, view=settings.view, sagittal_log_odds=log_odds))

    monkeypatch.setattr(pair, "segment", segment)
    fits = segment_pair(images, settings=OutlineSettings(view=stated))
    stills = [replace(blank[VIEWS.index(fit.details["view"])], details=fit.details) for fit in fits]
    report = measure_pair(stills, GLAND)
    assert report.views == views
    assert [flag in item.message for item in report.flags] == [True] * bool(flag)
    assert (report.total.volume_ml is None) == bool(get_approval_blocker(report.flags)) == (", and" in (flag or ""))


def test_the_same_picture_twice_is_known_after_it_is_saved_again_or_moved(phantom):
    image = extract_still(*phantom, "transverse")[0]
    noise = np.random.default_rng(0).integers(-2, 3, image.shape) * (image.array > 4)
    moved = np.pad(image.array, ((0, 0), (3, 0), (40, 0)))
    neighbour = extract_still(*phantom, "transverse", 2)[0].array
    for array, same in ((image.array + noise, True), (moved, True), (neighbour, False)):
        fit = segment_pair([image, image.with_array(array)], settings=OutlineSettings(view="transverse"))[0]
        assert (fit.details["pair"]["same"] == "picture") == same

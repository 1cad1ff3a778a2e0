import base64
import itertools
import re
import xml.etree.ElementTree as ET
from html.parser import HTMLParser

import numpy as np
import pytest
import SimpleITK

from spaem import __version__
from spaem.core.errors import Flag
from spaem.core.image import Image, find_bounding_region
from spaem.measure import measure
from spaem.pictures import (
    NOTICE,
    Tile,
    bar_plot,
    contact_sheet,
    get_class_colour,
    line_plot,
    png_bytes,
    report_page,
    three_views,
)

SIZE = 200
MARKUP = '<script>alert("x")</script> & Müller'


def make_ball(centre=(0, 0, 0), radius=10, spacing=(0.5, 1, 2)):
    """A mask in a 100 mm cube around the origin, stored along R, A and S."""
    lines = [np.arange(-50 + step / 2, 50, step) for step in spacing]
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = [line[0] for line in lines]
    squared = sum((line - middle) ** 2 for line, middle in zip(np.ix_(*lines), centre, strict=True))
    return Image((squared < radius**2).astype(np.uint8), affine)


def find_outline_boxes(picture, rgb=None):
    """For each view, the outline's centre and size as (row, column)."""
    views = np.hsplit((picture == (rgb or get_class_colour(0))).all(axis=2), picture.shape[1] // SIZE)
    ends = np.array([[(part.start, part.stop) for part in find_bounding_region(view[None])[1:]] for view in views])
    return ends.mean(axis=2), np.diff(ends, axis=2)[..., 0]


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_views_are_radiological_and_true_to_scale():
    labels = make_ball(centre=(25, 15, 30))
    centres, sizes = find_outline_boxes(three_views(labels, labels, size=SIZE))
    # Two pixels to the millimetre; right, anterior and superior all lie towards the top left.
    assert centres == pytest.approx(100 - 2 * np.array([[15, 25], [30, 25], [30, 15]]), abs=1)
    assert sizes == pytest.approx(40, abs=2)


def test_voxel_order_does_not_change_the_views():
    labels = make_ball(centre=(20, -12, 8), spacing=(2, 2.5, 4))
    image = labels.with_array(np.random.default_rng(0).random(labels.shape))
    expected = three_views(image, labels, size=80)
    for order, sign in itertools.product(itertools.permutations(range(3)), (1, -1)):
        flips = slice(None, None, sign), slice(None), slice(None, None, -sign)
        reordered = [Image(x.array.transpose(order), x.affine[:, [*order, 3]]).cropped(flips) for x in (image, labels)]
        assert np.abs(three_views(*reordered, size=80).astype(int) - expected).max() <= 1


def test_labels_and_reference_on_other_grids_are_drawn_in_physical_space():
    labels = make_ball(centre=(-20, 0, 0), spacing=(1, 1, 1))
    picture = three_views(make_ball(), labels.cropped(find_bounding_region(labels.array)), size=SIZE)
    assert find_outline_boxes(picture)[0][0] == pytest.approx([100, 140], abs=1)
    picture = three_views(make_ball(), make_ball(), reference=make_ball(radius=20, spacing=(1, 1, 1)), size=SIZE)
    assert find_outline_boxes(picture, (60, 220, 255))[1] == pytest.approx(80, abs=3)


def test_a_frame_has_one_view_and_each_class_its_colour():
    labels = np.zeros((1, 40, 40), np.int16)
    labels[0, 10:30, 5:15], labels[0, 10:30, 25:35] = 7, 300
    frame = Image.from_ijk(labels, np.diag([-1.0, -1, 1, 1]))
    picture = three_views(frame.with_array(labels * 0), frame, size=SIZE, colours={7: (255, 0, 0), 300: (0, 0, 255)})
    assert picture.shape == (SIZE, SIZE, 3)
    assert (picture[100, [50, 100, 150]] > 0).tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 1]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e6, -1e7)])
def test_grey_levels_ignore_the_intensity_scale_and_missing_values(scale, offset):
    mask = make_ball()
    values = mask.array * scale + float(offset)
    values[0] = np.nan
    assert np.array_equal(three_views(mask.with_array(values), size=SIZE), three_views(mask, size=SIZE))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, 5, np.nan])
def test_a_blank_image_with_no_outline_is_black(value):
    empty = make_ball(radius=0)
    assert not three_views(empty.with_array(np.full(empty.shape, value)), empty, size=40).any()


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_png_decodes_to_the_same_pixels_in_simpleitk(channel_count, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, channel_count), np.uint8)
    (tmp_path / "picture.png").write_bytes(png_bytes(pixels))
    decoded = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "picture.png"))
    np.testing.assert_array_equal(decoded, pixels.squeeze())


def test_the_report_holds_figures_warnings_and_settings_as_text():
    labels = make_ball(radius=20, spacing=(0.5, 0.5, 1))
    image = Image(labels.array, labels.affine, MARKUP)
    report = measure(labels, {1: MARKUP}, [Flag("doubt", MARKUP)], psa=6.7, settings={"alpha": 0.25, "note": MARKUP})
    page = ParsedPage(report_page(report, image, labels))
    for expected in ("33.5", "0.200", f"Warning: {MARKUP}", "α: 0.25", "PSA (ng/mL)", NOTICE, __version__):
        assert expected in page.text
    assert "script" not in page.tags
    (source,) = page.sources
    assert base64.b64decode(source.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


def test_the_report_shows_no_size_that_is_withheld():
    labels = make_ball(radius=20, spacing=(0.5, 0.5, 1))
    labels = Image(labels.array, labels.affine, uncalibrated="the file holds no spacing")
    text = ParsedPage(report_page(measure(labels, {1: "Prostate"}), labels, labels)).text
    assert "the file holds no spacing" in text
    assert "33.5" not in text
    assert "0.5 ×" not in text


def test_the_contact_sheet_lists_flagged_cases_first():
    png = png_bytes(np.zeros((2, 2, 3), np.uint8))
    tiles = [Tile("one", png), Tile("two", None, [MARKUP], True), Tile("three\udce9", png), Tile(MARKUP, png, (), True)]
    page = ParsedPage(contact_sheet(tiles).encode().decode())
    assert re.findall("Check: (two|<script>)|(one|three)", page.text) == [
        ("two", ""), ("<script>", ""), ("", "one"), ("", "three")
    ]  # fmt: skip
    assert len(page.sources) == 3
    assert "script" not in page.tags


@pytest.mark.parametrize(("log", "values"), [(False, [0.2, 0.4, 0.6]), (True, [0.1, 1, 10])])
def test_points_lie_level_with_their_ticks(log, values):
    svg = ET.fromstring(line_plot([*values, 20], {MARKUP: [*values, np.nan]}, log=log))
    ticks = {text.text: float(text.get("y")) - 4 for text in svg.findall("{*}text[@text-anchor='end']")}
    assert [float(dot.get("cy")) for dot in svg.findall("{*}circle")] == pytest.approx(
        [ticks[f"{v:g}"] for v in values]
    )
    assert MARKUP in svg.itertext()


def test_bars_start_at_zero_and_skip_missing_values():
    svg = ET.fromstring(bar_plot(["a", "b"], {"first": [0.8, 0.4], "second": [None, 0.2]}))
    heights = np.array([float(bar.get("height")) for bar in svg.findall("{*}rect[@x]")])
    assert heights / heights[0] == pytest.approx([1, 0.5, 0.25], abs=0.01)

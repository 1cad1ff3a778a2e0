"""A report's pictures show no burned-in text, even over the echoes."""

import base64
import io
import re

import numpy as np
import PIL.Image
import pytest
from PIL import ImageDraw, ImageFont
from scipy import ndimage

from spaem.core.image import Image
from spaem.measure import measure
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.pictures import report_page, three_views
from spaem.pictures.redaction import redact_burned_in_text


@pytest.fixture(scope="module")
def sweep():
    image, labels = ultrasound_phantom(3, spacing=(0.4, 0.4, 5), typical=True)
    return image.with_array(image.array.clip(0, 255).astype(np.uint8)), labels


def select_central_frame(sweep):
    index = sweep[0].shape[0] // 2
    return [image.cropped(np.s_[index : index + 1, :, :]) for image in sweep]


def render_name(labels, font_size, antialiased):
    """Return the (rows, columns) opacity of a name written across the middle of the gland."""
    canvas = PIL.Image.new("L", labels.shape[:0:-1])
    draw = ImageDraw.Draw(canvas)
    draw.fontmode = "L" if antialiased else "1"
    _, row, column = np.argwhere(labels.array).mean(axis=0)
    draw.text((column, row), "DOE, Jane 1947", fill=255, font=ImageFont.load_default(font_size), anchor="mm")
    return np.asarray(canvas) / 255


def burn_in(image, opacity, level):
    return image.with_array(np.rint(image.array * (1 - opacity) + level * opacity).astype(np.uint8))


def measure_legibility(frame, opacity):
    """Return the absolute correlation between `frame` and the text, within the text's bounding box."""
    rows, columns = np.nonzero(opacity)
    box = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return abs(np.corrcoef(frame[box].ravel(), opacity[box].ravel())[0, 1])


@pytest.mark.parametrize(("font_size", "antialiased"), [(11, False), (12, True), (16, True)])
@pytest.mark.parametrize(("is_still", "level"), [(True, 255), (True, 200), (False, 255), (False, 0)])
def test_text_over_the_echoes_is_no_longer_legible(sweep, is_still, level, font_size, antialiased):
    image, labels = select_central_frame(sweep) if is_still else sweep
    opacity, index = render_name(labels, font_size, antialiased), image.shape[0] // 2
    annotated = burn_in(image, opacity, level)
    assert measure_legibility(annotated.array[index], opacity) > 0.6
    assert measure_legibility(redact_burned_in_text(annotated, [index]).array[index], opacity) < 0.2


def test_gland_without_text_is_unchanged(sweep):
    for image, labels in (sweep, select_central_frame(sweep)):
        gland = labels.array != 0
        np.testing.assert_array_equal(redact_burned_in_text(image).array[gland], image.array[gland])


@pytest.mark.parametrize("is_still", [True, False])
def test_report_and_thumbnail_of_an_annotated_scan_have_no_text_edges(sweep, is_still):
    image, labels = select_central_frame(sweep) if is_still else sweep
    opacity = render_name(labels, 14, False)
    clean, annotated = image, burn_in(image, opacity, 255)

    def render_report(scan):
        (encoded,) = re.findall('base64,([^"]+)', report_page(measure(labels, {1: "Prostate"}), scan, labels))
        return np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(encoded))))

    def count_new_edges(render):
        """Count the pixels where the grey level rises much more steeply than speckle does."""
        counts = []
        for scan in (clean, annotated):
            grey = render(scan).min(axis=2).astype(int)
            counts.append(np.count_nonzero(grey[:, 4:] - grey[:, :-4] > 100))
        return counts[1] - counts[0]

    unredacted_count = count_new_edges(lambda scan: three_views(scan, labels, size=400))
    assert unredacted_count > 300
    assert (
        count_new_edges(lambda scan: three_views(scan, labels, size=400, redact=True)[:, :400]) < unredacted_count / 5
    )
    assert count_new_edges(render_report) < unredacted_count / 5


def test_dark_and_smooth_still_under_a_white_banner_is_not_blacked_out(sweep):
    image, labels = select_central_frame(sweep)
    frame = ndimage.zoom(ndimage.gaussian_filter(image.array[0].astype(float), 2), 3, order=1) / 3
    screen = np.pad(frame, ((60, 0), (0, 0))).astype(np.uint8)
    screen[20:34, 10:300:3] = 255
    gland = np.pad(labels.array[0].repeat(3, 0).repeat(3, 1), ((60, 0), (0, 0))) != 0
    redacted = redact_burned_in_text(Image(screen[None], np.eye(4))).array[0]
    assert not redacted[:40].any()
    np.testing.assert_array_equal(redacted[gland], screen[gland])

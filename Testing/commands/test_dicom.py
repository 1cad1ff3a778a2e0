"""DICOM gives a scale only where the file states one."""

import shutil

import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate
from pydicom.uid import MPEG4HP41, RLELossless

from commands.support import get_ijk_to_lps, make_dataset, make_ultrasound_region, save_dicom, save_series
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files import find_loaded_calibration, read_image, read_panes

CALIBRATED = {"SequenceOfUltrasoundRegions": [make_ultrasound_region(0.4, 0.3)]}


def get_slice_path(directory, slice_index):
    return sorted(directory.glob("IM*"), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])[slice_index]


@pytest.mark.parametrize("tilt", [0, 0.2])
def test_series_is_ordered_by_position_among_stray_files(tmp_path, noise, tilt):
    shear = np.eye(4)
    shear[1, 2] = tilt
    image = Image.from_ijk(noise.array.astype(np.int16), noise.ijk_to_ras @ shear)
    directory = save_series(tmp_path / "study" / "series", image, RescaleSlope=2, RescaleIntercept=-1000)
    for stray in (".DS_Store", "notes.txt", "Thumbs.db"):
        (directory / stray).write_text("stray")
    shutil.copy(directory / "IM001", directory / "IM001 copy")
    actual = read_image(tmp_path / "study")
    assert np.array_equal(actual.array, image.array * 2 - 1000)
    assert np.allclose(actual.affine, image.affine, atol=1e-4)
    assert not actual.uncalibrated


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"SeriesInstanceUID": "1.2.3"}, "2 DICOM series"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}, "not parallel"),
        ({"PixelSpacing": [1, 1]}, "pixel size changes"),
        ({"ImagePositionPatient": [0, 0, 900]}, "unevenly spaced"),
    ],
)
def test_slices_that_make_no_volume_are_refused(tmp_path, noise, change, cause):
    path = get_slice_path(save_series(tmp_path, noise), 2)
    header = pydicom.dcmread(path)
    header.update(change)
    header.save_as(path)
    with pytest.raises(InputError, match=cause):
        read_image(tmp_path)


def test_slices_at_one_position_are_a_cine_loop_even_if_they_share_an_identifier(tmp_path, noise):
    for path in save_series(tmp_path, noise, SpacingBetweenSlices=2, SOPInstanceUID="1.2.3").iterdir():
        header = pydicom.dcmread(path)
        header.ImagePositionPatient = [0, 0, 0]
        header.save_as(path)
    image = read_image(tmp_path)
    assert (image.shape[0], "may be a cine loop" in image.uncalibrated) == (6, True)


def test_missing_slice_is_detected(tmp_path, noise):
    get_slice_path(save_series(tmp_path, noise), 2).unlink()
    with pytest.raises(InputError, match="one may be missing"):
        read_image(tmp_path)


@pytest.mark.parametrize("length", [0, 100, 300, 600, -100])
def test_truncated_end_slice_does_not_just_shorten_the_volume(tmp_path, noise, length):
    path = get_slice_path(save_series(tmp_path, noise), -1)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=rf"{path.name}: the file is (truncated|empty)"):
        read_image(tmp_path)


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("compress", [False, True])
def test_ultrasound_sweep_takes_its_scale_from_the_image_region(tmp_path, noise, colour, compress):
    trace = make_ultrasound_region(9, 9, RegionSpatialFormat=3, PhysicalUnitsXDirection=4)
    frames = np.stack([noise.array] * 3, axis=-1) if colour else noise.array
    regions = [trace, make_ultrasound_region(0.4, 0.3)]
    path = save_dicom(tmp_path / "US1", frames, SequenceOfUltrasoundRegions=regions, SpacingBetweenSlices=2)
    if compress:
        header = pydicom.dcmread(path)
        header.compress(RLELossless)
        header.save_as(path)
    image = read_image(path)
    assert np.array_equal(image.array, noise.array)
    assert np.allclose(image.spacing, [2, 0.3, 0.4])
    assert not image.uncalibrated
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"US1: .*truncated"):
        read_image(path)


def test_palette_colour_is_looked_up(tmp_path, noise):
    table = (np.arange(256)[::-1] * 257).astype("<u2").tobytes()
    palette = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour in ("Red", "Green", "Blue"):
        palette[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        palette[f"{colour}PaletteColorLookupTableData"] = table
    actual = read_image(save_dicom(tmp_path / "a.dcm", noise.array, **palette)).array
    assert np.corrcoef(actual.ravel(), noise.array.ravel())[0, 1] == pytest.approx(-1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (CALIBRATED | {"FrameTime": 33, "FrameIncrementPointer": 0x00181063}, "may be a cine loop"),
        (CALIBRATED | {"SliceThickness": 1}, "no step"),
        ({"SequenceOfUltrasoundRegions": [make_ultrasound_region(0.2, 0.2, RegionLocationMaxX1=79)]}, "resized"),
        ({"SpacingBetweenSlices": 2}, "no region calibration"),
        (
            {"SequenceOfUltrasoundRegions": [make_ultrasound_region(0.4, 0.4), make_ultrasound_region(0.2, 0.2)]},
            "different scales",
        ),
    ],
)
def test_frames_without_a_complete_spacing_are_marked(tmp_path, noise, fields, cause):
    path = save_dicom(tmp_path / "a.dcm", noise.array, **fields)
    assert cause in read_image(path).uncalibrated
    assert cause in find_loaded_calibration([path], [0.4, 0.3, 33]).problem
    assert not read_image(path, [0.4, 0.3, 2]).uncalibrated


def test_one_calibrated_frame_needs_no_step(tmp_path, noise):
    image = read_image(save_dicom(tmp_path / "a.dcm", noise.array[:1], **CALIBRATED))
    assert (image.is_2d, image.uncalibrated) == (True, "")


def test_calibration_that_another_loader_lost_is_detected(tmp_path, noise):
    path = save_dicom(tmp_path / "a.dcm", noise.array, SpacingBetweenSlices=2, **CALIBRATED)
    assert "0.4 by 0.3 by 2 mm" in find_loaded_calibration([path], [1, 1, 1]).problem
    assert not find_loaded_calibration([path], [0.4, 0.3, 2]).problem


def test_enhanced_frames_lie_where_their_functional_groups_say(tmp_path, noise):
    matrix = get_ijk_to_lps(noise)
    orientation = (matrix[:3, :2] / noise.spacing[:0:-1]).T.ravel().round(8).tolist()
    shared = make_dataset(
        PixelMeasuresSequence=[make_dataset(PixelSpacing=[0.3, 0.4])],
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=orientation)],
    )
    positions = [(matrix @ [0, 0, index, 1])[:3].round(6).tolist() for index in range(6)]
    per_frame = [
        make_dataset(PlanePositionSequence=[make_dataset(ImagePositionPatient=position)])
        for position in positions[::-1]
    ]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": per_frame}
    image = read_image(save_dicom(tmp_path / "a.dcm", noise.array[::-1], "1.2.840.10008.5.1.4.1.1.4.1", **groups))
    assert np.array_equal(image.array, noise.array)
    assert np.allclose(image.affine, noise.affine, atol=1e-4)


def test_header_past_the_size_limit_is_refused(tmp_path, noise):
    with pytest.raises(InputError, match="too large"):
        read_image(save_dicom(tmp_path / "a.dcm", noise.array, Rows=9000, Columns=9000, NumberOfFrames=9000))


@pytest.mark.parametrize("compress", [False, True])
def test_each_frame_has_its_own_slope(tmp_path, noise, compress):
    slopes = [1.5, 0.25, 3, 1, 2.5, 7]
    per_frame = [
        make_dataset(PixelValueTransformationSequence=[make_dataset(RescaleSlope=slope, RescaleIntercept=-slope)])
        for slope in slopes
    ]
    enhanced = "1.2.840.10008.5.1.4.1.1.4.1"
    path = save_dicom(
        tmp_path / "a.dcm", noise.array.astype("u2"), enhanced, PerFrameFunctionalGroupsSequence=per_frame
    )
    if compress:
        header = pydicom.dcmread(path)
        header.compress(RLELossless)
        header.save_as(path)
    assert np.array_equal(read_image(path).array, (noise.array - 1.0) * np.reshape(slopes, (-1, 1, 1)))


@pytest.mark.parametrize("syntax", [pydicom.uid.ImplicitVRLittleEndian, pydicom.uid.DeflatedExplicitVRLittleEndian])
def test_bits_beyond_those_stored_are_not_intensity(tmp_path, noise, syntax):
    values = noise.array.astype(np.int16) - 100
    path = save_dicom(tmp_path / "a.dcm", values & 0x0FFF, BitsStored=12, HighBit=11)
    header = pydicom.dcmread(path)
    header.file_meta.TransferSyntaxUID = syntax
    header.save_as(path)
    assert np.array_equal(read_image(path).array, values)


def test_valid_file_that_is_not_read_is_named_for_what_it_is(tmp_path, noise):
    header = pydicom.dcmread(path := save_dicom(tmp_path / "a.dcm", noise.array))
    header.PixelData, header.file_meta.TransferSyntaxUID = encapsulate([b"a video "]), MPEG4HP41
    header.save_as(path)
    with pytest.raises(InputError, match=r"compressed as MPEG-4.*export it uncompressed"):
        read_image(path)
    plan = save_dicom(tmp_path / "b.dcm", noise.array, pydicom.uid.RTPlanStorage, Rows=None, PixelData=None)
    with pytest.raises(InputError, match="'RT Plan', not a scan"):
        read_image(plan)
    (tmp_path / "c.mp4").write_text("a video")
    with pytest.raises(InputError, match="is an MPEG-4 video"):
        read_image(tmp_path / "c.mp4")


def save_stills(directory, frames, names, per_frame):
    for index, name in enumerate(names):
        save_dicom(
            directory / name, frames[index : index + 1], SeriesInstanceUID="1.2", **CALIBRATED | per_frame(index)
        )
    return directory


@pytest.mark.parametrize(
    ("names", "per_frame"),
    [
        ("fedcba", lambda index: {"InstanceNumber": index + 8}),
        ("fedcba", lambda index: {"InstanceNumber": 1, "ContentTime": f"1200{index:02}"}),
        ([f"{number}.dcm" for number in range(7, 13)], lambda index: {"SOPInstanceUID": "1.2.3"}),
    ],
)
def test_stills_without_positions_are_put_in_order(tmp_path, noise, names, per_frame):
    frames = noise.array.copy()
    frames[4:] = 0
    directory = save_stills(tmp_path, frames, names, per_frame)
    shutil.copy(directory / names[1], directory / f"copy of {names[1]}")
    assert np.array_equal(read_image(directory, [2]).array, frames)
    (directory / names[2]).unlink()
    if "ContentTime" not in per_frame(0):
        with pytest.raises(InputError, match="one may be missing"):
            read_image(directory, [2])


def test_stills_in_no_known_order_are_refused(tmp_path, noise):
    with pytest.raises(InputError, match="order is unknown"):
        read_image(save_stills(tmp_path, noise.array, "abcdef", lambda index: {}))


def make_region_bounds(left, max_value, right, bottom):
    keys = [f"RegionLocation{end}" for end in ("MinX0", "MinY0", "MaxX1", "MaxY1")]
    return dict(zip(keys, (left, max_value, right, bottom), strict=True))


@pytest.mark.parametrize("frozen", [None, 0])
def test_each_pane_is_a_image_with_its_own_scale(tmp_path, noise, frozen):
    frames = np.concatenate([noise.array, noise.array[::-1]], axis=2)
    frames[:, :4] = 255
    if frozen is not None:
        frames[:, :, :40] = frames[0, :, :40]
    regions = [
        make_ultrasound_region(0.2, 0.2, **make_region_bounds(40, 4, 79, 25)),
        make_ultrasound_region(0.4, 0.3, **make_region_bounds(0, 4, 39, 25)),
        make_ultrasound_region(0.4, 0.3, **make_region_bounds(10, 10, 20, 20)),
        make_ultrasound_region(0.1, 0.1, RegionDataType=2, **make_region_bounds(50, 10, 60, 20)),
        make_ultrasound_region(
            9,
            9,
            RegionSpatialFormat=3,
            RegionDataType=3,
            PhysicalUnitsXDirection=4,
            **make_region_bounds(0, 26, 79, 29),
        ),
    ]
    path = save_dicom(tmp_path / "a.dcm", frames, SequenceOfUltrasoundRegions=regions, SpacingBetweenSlices=2)
    windows, spacings = [np.s_[:, 4:26, :40], np.s_[:, 4:26, 40:]], [[2, 0.3, 0.4], [2, 0.2, 0.2]]
    for pane, window, spacing in zip(read_panes(path), windows, spacings, strict=True):
        assert np.array_equal(pane.array, frames[window])
        assert np.allclose(pane.spacing, spacing)
    for selected, expected_index in ((None, 0 if frozen is None else 1), (1, 1)):
        image = read_image(path, pane=selected)
        expected = np.full_like(frames, frames[windows[expected_index]].min())
        expected[windows[expected_index]] = frames[windows[expected_index]]
        assert np.array_equal(image.array, expected)
        assert np.allclose(image.spacing, spacings[expected_index])
        assert (image.uncalibrated, image.source.pane_index, image.source.pane_count) == ("", expected_index, 2)
    with pytest.raises(InputError, match="no pane 3"):
        read_image(path, pane=2)


def test_colour_flow_is_not_taken_for_echoes(tmp_path):
    frames = np.full((1, 30, 40, 3), 60, np.uint8)
    frames[0, 12:15, 12:15] = [255, 200, 0]
    regions = [
        make_ultrasound_region(0.4, 0.3),
        make_ultrasound_region(0.4, 0.3, RegionDataType=2, **make_region_bounds(10, 10, 20, 20)),
    ]
    assert (read_image(save_dicom(tmp_path / "a.dcm", frames, SequenceOfUltrasoundRegions=regions)).array == 60).all()


def test_source_is_recorded_but_never_printed(tmp_path, noise):
    directory = save_series(tmp_path, noise, PatientName="Phantom^Zoë", SpecificCharacterSet="ISO_IR 100")
    image = read_image(directory)
    assert image.source.study["PatientName"] == "Phantom^Zoë"
    assert image.source.slices[2].uid == pydicom.dcmread(get_slice_path(directory, 2)).SOPInstanceUID
    assert "Phantom" not in repr(image) + repr(image.source)


@pytest.mark.parametrize("slopes", [[2] * 6, [1, 0.5, 3, 1, 2.25, 7]])
def test_compressed_series(tmp_path, noise, slopes):
    save_series(tmp_path, noise.with_array(noise.array.astype(np.int16)))
    for slice_index, slope in enumerate(slopes):
        header = pydicom.dcmread(path := get_slice_path(tmp_path, slice_index))
        header.update({"RescaleSlope": slope, "RescaleIntercept": -9})
        header.compress(RLELossless)
        header.save_as(path)
    assert np.array_equal(read_image(tmp_path).array, noise.array * np.reshape(slopes, (-1, 1, 1)) - 9)
    path.write_bytes(path.read_bytes()[:-700])
    with pytest.raises(InputError, match=f"{path.name}: the file is truncated"):
        read_image(tmp_path)

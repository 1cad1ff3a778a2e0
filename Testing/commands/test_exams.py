"""An exam's directory, with its stills or its several series, and two stills that are given one spacing."""

import numpy as np
import pydicom
import pytest
from scipy import ndimage

from commands.support import get_flag_codes, make_ultrasound_region, save_dicom, save_image, save_series
from spaem.batch import find_jobs
from spaem.core.errors import InputError
from spaem.files import read_image
from spaem.measure.pair import VIEWS
from spaem.phantoms.ultrasound import ultrasound_phantom
from spaem.pipeline import Job
from spaem.pipeline.exam import resolve_exam
from stills import extract_still


@pytest.fixture(scope="module")
def stills():
    """The (1, row, column) pixels of a transverse and a sagittal still, both at 0.7 mm."""
    phantom = ultrasound_phantom(3, spacing=0.7, typical=True, end_fire=True)
    return [extract_still(*phantom, view)[0].array.astype(np.uint8) for view in VIEWS]


def save_still(path, pixels, spacing=0.7, number=1, **fields):
    fields = {"SeriesInstanceUID": "2.25.2", "StudyInstanceUID": "2.25.1", "InstanceNumber": number} | fields
    regions = [make_ultrasound_region(spacing, spacing)]
    return save_dicom(path, pixels, pydicom.uid.UltrasoundImageStorage, SequenceOfUltrasoundRegions=regions, **fields)


def resolve_names(directory):
    job = resolve_exam(Job("exam", (directory,)), "choose two")
    return [path.name for path in job.get_input_paths()]


def test_directory_of_two_stills_at_two_depths_gives_the_volume_of_its_files(spaem, tmp_path, stills):
    sagittal = save_still(tmp_path / "exam" / "IM1", ndimage.zoom(stills[1], (1, 1.25, 1.25), order=1), 0.56)
    transverse = save_still(tmp_path / "exam" / "IM2", stills[0], number=2)
    expected = spaem("segment", transverse, "--sagittal", sagittal, "-o", tmp_path / "a.nrrd")["total"]["volume_ml"]
    report = spaem("segment", tmp_path / "exam", "-o", tmp_path / "b.nrrd")
    assert (report["flags"], report["total"]["volume_ml"]) == ([], pytest.approx(expected))


def test_more_stills_are_listed_unless_two_state_their_views(tmp_path, noise):
    for number, spacing in enumerate([0.2, 0.25, 0.2], 1):
        save_still(tmp_path / f"IM{number}", noise.array[:1], spacing, number)
    with pytest.raises(InputError, match=r"3 separate stills; choose two: IM1 \(0.2 by 0.2 mm\), IM2 \(0.25 .*, IM3"):
        resolve_names(tmp_path)
    save_still(tmp_path / "IM4", noise.array[:1], number=4, ImageComments="PROSTATE SAG")
    save_still(tmp_path / "IM5", noise.array[:1], number=5, ImageComments="PROSTATE TRV")
    assert resolve_names(tmp_path) == ["IM5", "IM4"]


def test_frames_of_a_sweep_are_not_separate_stills(tmp_path, noise):
    for index in range(6):
        save_still(tmp_path / "sweep" / f"IM{index}", noise.array[index : index + 1], number=index + 1)
    assert resolve_names(tmp_path / "sweep") == ["sweep"]


def test_stills_in_separate_series_and_directories_are_a_pair(tmp_path, noise):
    for number in (1, 2):
        path = tmp_path / "DICOM" / f"SE{number}" / f"IM{number}"
        save_still(path, noise.array[:1], SeriesInstanceUID=f"2.25.{number}0")
    assert resolve_names(tmp_path) == ["IM1", "IM2"]


def test_batch_takes_each_exam_as_one_case(tmp_path, noise):
    for subject, count, has_own_series in (("a", 2, False), ("b", 2, True), ("c", 3, True)):
        for number in range(1, count + 1):
            series_uid = f"2.25.{number if has_own_series else 9}0"
            save_still(
                tmp_path / "in" / subject / f"IM{number}", noise.array[:1], 0.7, number, SeriesInstanceUID=series_uid
            )
    jobs = find_jobs("segment", tmp_path / "in", tmp_path / "out", spacing=[2])
    assert [(job.name, job.second and job.second.images[0].name) for job in jobs] == [
        ("a", "IM2"),
        ("b", "IM2"),
        ("c", None),
    ]
    assert "3 separate stills" in jobs[2].problem


@pytest.mark.parametrize("is_nested", [False, True])
def test_series_is_selected_by_number_description_or_uid(tmp_path, noise, is_nested):
    for number, description in ((3, "t2_tse_tra"), (5, "t2_tse_sag"), (12, "ep2d_diff")):
        image = noise.with_array(np.full_like(noise.array, number))
        directory = save_series(tmp_path / str(number), image, SeriesNumber=number, SeriesDescription=description)
        for path in [] if is_nested else list(directory.iterdir()):
            path.rename(tmp_path / f"{path.name}.{number}")
    with pytest.raises(
        InputError, match=r"3 DICOM series; choose one with --series: 3 \(MR, t2_tse_tra, 6 frames\), 5"
    ):
        read_image(tmp_path)
    uid = read_image(tmp_path, series="12").source.series["SeriesInstanceUID"]
    for selector, number in (("3", 3), ("T2 TSE SAG", 5), ("tra", 3), (uid, 12)):
        assert (read_image(tmp_path, series=selector).array == number).all()
    for selector, cause in (("t2", "has 2 series that match"), ("2", "has no series that match")):
        with pytest.raises(InputError, match=cause):
            read_image(tmp_path, series=selector)


@pytest.mark.parametrize(
    ("fields", "series_type"),
    [
        ({"EchoTime": 110}, "MRI"),
        ({"EchoTime": 9}, "T1-weighted MRI"),
        ({"EchoTime": 2, "SeriesDescription": "t2_trufi_tra"}, "MRI"),
        ({"EchoTime": 70, "ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}, "diffusion MRI"),
        ({"Modality": "CT"}, "CT"),
        ({"Modality": "US"}, "ultrasound"),
    ],
)
def test_series_type_follows_the_header(tmp_path, noise, fields, series_type):
    path = save_dicom(tmp_path / "a.dcm", noise.array[:1], pydicom.uid.MRImageStorage, **fields)
    assert read_image(path).series_type == series_type


def test_one_spacing_for_two_magnifications_withholds_the_volume(spaem, tmp_path, noise, stills):
    # As on a scanner, the frame keeps its size when the depth changes.
    frames = [stills[0], stills[1], ndimage.zoom(stills[1], (1, 1.3, 1.3), order=1)]
    shape = np.max([frame.shape for frame in frames], axis=0)
    paths = [
        save_image(tmp_path / f"{index}.png", noise, np.pad(frame, [(0, size) for size in shape - frame.shape]))
        for index, frame in enumerate(frames)
    ]
    arguments = ("segment", paths[0], "--spacing", 0.7, 0.7, "-o", tmp_path / "a.nrrd", "--sagittal")
    matching, magnified = spaem(*arguments, paths[1]), spaem(*arguments, paths[2])
    assert (matching["flags"], get_flag_codes(magnified), magnified["total"]["volume_ml"]) == (
        [],
        {"uncalibrated"},
        None,
    )
    assert "--sagittal-spacing" in magnified["notes"][0]
    corrected = spaem(*arguments, paths[2], "--sagittal-spacing", 0.7 / 1.3, 0.7 / 1.3)
    assert corrected["total"]["volume_ml"] == pytest.approx(matching["total"]["volume_ml"], rel=0.1)

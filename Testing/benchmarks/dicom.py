"""Reading DICOM beside SimpleITK, and exporting a result, on a frame, a usual sweep and one ten times larger."""

import tempfile
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from pydicom.pixels.encoders import JPEGLSLosslessEncoder

from benchmarks.timing import add_growth_ratios, time_command, time_function
from commands.exports import STUDY, STUDY_WITH_FRAME, compute_contour_volume_ml
from commands.support import make_ultrasound_region, save_dicom, save_series
from spaem.files import export_dicom, read_image, read_labels
from spaem.measure import compute_dice, measure
from spaem.phantoms.brain import brain_phantom
from spaem.phantoms.ultrasound import CLINICAL_SPACING, ultrasound_phantom

_SINGLE_RUN_VOXELS = 5e7


def run(data):
    """The files are phantoms whatever `data` is. An export's accuracy is its contours' volume over the report's."""
    with tempfile.TemporaryDirectory() as name:
        frame, usual, large, *others = (
            list(time_case(Path(name, f"output_directory{number}"), *case))
            for number, case in enumerate(write_cases(Path(name)))
        )
    return [*frame, *usual, *add_growth_ratios(large, usual), *(row for part in others for row in part)]


def write_cases(directory):
    image, labels = ultrasound_phantom(0, spacing=(*CLINICAL_SPACING[:2], 1.6), typical=True)
    middle = int(labels.array.sum(axis=(1, 2)).argmax())
    usual = np.linspace(0, image.shape[0] - 1, 46).round().astype(int)
    for slice_indices in ([middle], usual, usual.repeat(10)):
        step = round(image.spacing[0] * image.shape[0] / max(len(slice_indices), 46), 4)
        attributes = {
            "SequenceOfUltrasoundRegions": [make_ultrasound_region(*image.spacing[:0:-1])],
            "SpacingBetweenSlices": step,
        }
        frames = image.array[slice_indices].astype(np.uint8)
        yield (
            "sweep in one file",
            save_dicom(directory / f"US{len(slice_indices)}", frames, **attributes, **STUDY),
            labels.array[slice_indices],
        )
    stills = image.with_array(image.array[usual].astype(np.uint8))
    yield "series", save_series(directory / "stills", stills, **STUDY_WITH_FRAME), labels.array[usual]
    if JPEGLSLosslessEncoder.is_available:
        for path in save_series(directory / "compressed", stills, **STUDY_WITH_FRAME).iterdir():
            dataset = pydicom.dcmread(path)
            dataset.compress(JPEGLSLosslessEncoder.UID, generate_instance_uid=False)
            dataset.save_as(path)
        yield "JPEG-LS series", directory / "compressed", labels.array[usual]
    (head,), tissues = brain_phantom(1, ("t1",), spacing=1)
    yield (
        "brain series",
        save_series(directory / "MR", head.with_array(head.array.astype(np.int16)), **STUDY_WITH_FRAME),
        tissues.array,
    )


def read_with_simple_itk(path):
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(path) if path.is_dir() else path
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(files))


def time_case(output_directory, description, path, true_labels):
    subject = f"{' x '.join(map(str, true_labels.shape[::-1]))} {description}"
    repeat_count = 1 if true_labels.size > _SINGLE_RUN_VOXELS else 3
    read_timing, peer_timing = (
        time_function(lambda read=read: read(path), 2 * repeat_count + 1) for read in (read_image, read_with_simple_itk)
    )
    assert np.array_equal(read_timing.result.array, peer_timing.result)
    yield read_timing.to_row("read DICOM", "Python", subject, peer="SimpleITK", peer_seconds=peer_timing.seconds)

    scan = read_timing.result
    labels = scan.with_array(true_labels)
    report = measure(labels, {int(value): f"Part {value}" for value in np.unique(true_labels)[1:]})
    export_timing = time_function(lambda: export_dicom(scan, labels, report).write(output_directory), repeat_count)
    rtstruct, seg, _ = export_timing.result[-3:]
    volume = report.structures[0].volume_ml
    yield export_timing.to_row(
        "export DICOM",
        "Python",
        subject,
        accuracy=volume and compute_contour_volume_ml(rtstruct, 1, scan.spacing[0]) / volume,
    )
    for name, outline_path in (("RTSTRUCT", rtstruct), ("SEG", seg)):
        outline_timing = time_function(
            lambda outline_path=outline_path: read_labels(outline_path, scan=scan)[0], repeat_count
        )
        yield outline_timing.to_row(
            f"read {name}", "Python", subject, accuracy=compute_dice(outline_timing.result.array, true_labels)
        )
    if description == "sweep in one file":
        command = ["segment", path, "-q", "-o", output_directory / "labels.nrrd"]
        yield time_command(*command, repeats=repeat_count).to_row("segment", "command line", subject)
        timing = time_command(*command, "--dicom", output_directory / "exported", repeats=repeat_count)
        assert any((output_directory / "exported").iterdir()), "a withheld result is not exported"
        yield timing.to_row("segment --dicom", "command line", subject)

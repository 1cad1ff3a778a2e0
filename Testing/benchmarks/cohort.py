"""Start-up, reading and writing, comparison, and a cohort with bad cases in it on one core and on two."""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK

from benchmarks.timing import ENVIRONMENT, add_growth_ratios, time_command, time_function, time_process
from spaem.files import read_image, write_image, write_labels
from spaem.measure import compare, compute_dice
from spaem.phantoms.ultrasound import CLINICAL_SPACING, ultrasound_phantom

CASES = 80
BAD_EVERY = 20
_PATIENTS = 7


def run(data):
    """The files are phantoms whatever `data` is: these times depend on size and format, not on anatomy."""
    with tempfile.TemporaryDirectory() as name:
        return [*start_up(), *files(Path(name)), *cohort(Path(name))]


def start_up():
    for command in ("segment", "tissue"):
        yield time_command(command, "--help", repeats=5).to_row("start-up", "command line", f"{command} --help")
    loading = time_process([sys.executable, "-c", "import numpy; import SimpleITK"], repeats=5)
    yield loading.to_row("start-up", "Python", "NumPy and SimpleITK alone")


def files(folder):
    image, labels = ultrasound_phantom(0, spacing=CLINICAL_SPACING, typical=True)
    middle = int(labels.array.sum(axis=(1, 2)).argmax())

    def rows(resize, repeats):
        scan, truth = resize(image), resize(labels)
        for ending in (".nrrd", ".nii.gz", ".mha"):
            yield from reading_and_writing(folder / f"scan{ending}", scan, truth, repeats)
        yield from comparison(folder, truth, repeats)

    usual = list(rows(lambda part: part, 3))
    large = rows(lambda part: part.with_array(part.array.repeat(10, axis=0)).with_spacing([0.2, 0.2, 0.2]), 1)
    return [
        *rows(lambda part: part.cropped(np.s_[middle : middle + 1, :, :]), 3),
        *usual,
        *add_growth_ratios(large, usual),
    ]


def reading_and_writing(path, image, labels, repeats):
    subject, ending = _size(image), "".join(path.suffixes)
    write_image(path, image)
    peer = time_function(lambda: SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)), repeats, False)
    ours = time_function(lambda: read_image(path), repeats)
    yield ours.to_row(f"read {ending}", "Python", subject, peer="SimpleITK", peer_seconds=peer.seconds)
    peer = time_function(
        lambda: SimpleITK.WriteImage(SimpleITK.GetImageFromArray(labels.array), path, True), repeats, False
    )
    ours = time_function(lambda: write_labels(path, labels, {1: "Prostate"}), repeats)
    yield ours.to_row(f"write labels {ending}", "Python", subject, peer="SimpleITK", peer_seconds=peer.seconds)


def comparison(folder, labels, repeats):
    """The peer, which is slow, is left out where there is a single run."""
    result = labels.with_array(np.roll(labels.array, (4, 7), axis=(1, 2)))
    paths = [folder / "result.nrrd", folder / "reference.nrrd"]
    for path, part in zip(paths, (result, labels), strict=True):
        write_image(path, part)
    volumes = [SimpleITK.ReadImage(path) for path in paths]

    def itk():
        overlap = SimpleITK.LabelOverlapMeasuresImageFilter()
        overlap.Execute(*volumes)
        SimpleITK.HausdorffDistanceImageFilter().Execute(*volumes)
        return overlap.GetDiceCoefficient()

    ours, beside = time_function(lambda: compare(result, labels), repeats), {}
    if repeats > 1:
        peer = time_function(itk, repeats=1, memory=False)
        beside = {"peer": "SimpleITK overlap and Hausdorff", "peer_seconds": peer.seconds, "peer_accuracy": peer.result}
    yield ours.to_row("compare", "Python", _size(labels), accuracy=ours.result.dice, **beside)
    yield time_command("compare", *paths, repeats=1).to_row("compare", "command line", _size(labels))


def cohort(folder):
    """Peak memory is that of the largest process. A tenth of the cohort shows whether it grows with the count."""
    truths = make_cohort(folder / "all", CASES)
    few = make_cohort(folder / "few", CASES // 10)

    def batch(source, out, cores):
        return time_command("batch", "segment", folder / source, "-o", folder / out, "-j", cores, repeats=1, status=1)

    def subject(cases):
        return f"{len(cases)} phantoms, {sum(truth is None for truth in cases.values())} bad, two cores"

    small, one, two = batch("few", "small", 2), batch("all", "one", 1), batch("all", "two", 2)
    yield small.to_row("batch", "command line", subject(few), accuracy=checked(folder / "small", few))
    yield two.to_row(
        "batch", "command line", subject(truths), accuracy=checked(folder / "two", truths),
        peer="one core", peer_seconds=one.seconds, peer_accuracy=checked(folder / "one", truths),
    )  # fmt: skip

    command = [sys.executable, "-m", "spaem", "batch", "segment", folder / "all", "-o", folder / "killed", "-q"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as running:
        while len(list(folder.glob("killed/case*"))) < CASES // 2 and running.poll() is None:
            time.sleep(0.1)
        running.kill()
    for state in ("killed halfway", "finished"):
        resumed = batch("all", "killed", 2)
        same = len({(folder / out / "results.csv").read_bytes() for out in ("one", "two", "killed")}) == 1
        yield resumed.to_row(
            "batch, resumed", "command line", state, accuracy=f"{'same' if same else 'DIFFERENT'} table"
        )


def make_cohort(folder, count):
    """Each case's true labels, or None for a bad file. The good ones are a few patients over and over."""
    patients = [ultrasound_phantom(seed, typical=True) for seed in range(_PATIENTS)]
    truths = {}
    for number in range(count):
        image, labels = patients[number % _PATIENTS]
        path = folder / f"case{number:03}{('.nrrd', '.nii.gz', '.mha')[number % 3]}"
        fault = number // BAD_EVERY % 4 if number % BAD_EVERY == 7 else None
        write_image(path, image.with_array(0 * image.array) if fault == 3 else image)
        if fault in (0, 1, 2):
            path.write_bytes([path.read_bytes()[:5000], b"", b"not an image"][fault])
        truths[f"case{number:03}"] = labels if fault is None else None
    return truths


def checked(out, truths):
    """A right row has an error that names a bad file, or the volume of the segmentation of that same patient."""
    with (out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["case"]: row for row in csv.DictReader(file)}
    right, scores = 0, []
    for name, truth in truths.items():
        row = rows[name]
        if truth is None:
            right += name in row["error"] and not row["volume_ml"] and not list(out.glob(f"{name}*"))
        elif row["volume_ml"]:
            found = read_image(out / row["segmentation"])
            volume = np.count_nonzero(found.array) * found.voxel_mm3 / 1000
            scores.append(compute_dice(found.array, truth.array))
            right += found.same_grid(truth) and abs(float(row["volume_ml"]) - volume) < 1e-3
    return f"{right} of {len(rows)} rows right, Dice {np.mean(scores):.3f}"


def _size(image):
    return " × ".join(map(str, image.shape[::-1]))

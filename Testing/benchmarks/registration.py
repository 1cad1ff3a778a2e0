"""A second channel and its registration, beside SimpleITK and, if antspyx is installed, ANTs."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from benchmarks.timing import add_growth_ratios, time_function, upsample_image
from benchmarks.tissue import HAS_ANTS, TENFOLD, compute_tissue_dice
from spaem.core.resample import resample
from spaem.files import read_image, write_image
from spaem.networks.head import downsample_scan
from spaem.phantoms.brain import brain_phantom
from spaem.tissue import segment_tissue
from spaem.tissue.markov import never_cancel
from spaem.tissue.registration import register_rigid

LPS = np.diag([-1.0, -1, 1, 1])


def time_registration(name, t1, t2, truth):
    """A T2 moved by 15 mm and 10°. Accuracy is the greatest error in the brain, in millimetres."""
    points, motion = truth.to_ras(np.argwhere(truth.array)[::200]), np.eye(4)
    motion[:3, :3] = Rotation.from_rotvec(np.radians(10) * np.array([2, -1, 2]) / 3).as_matrix()
    motion[:3, 3] = (np.eye(3) - motion[:3, :3]) @ points.mean(axis=0) + [10, 10, -5]
    moved = replace(t2, affine=motion @ t2.affine)

    def compute_max_error(mapped_points):
        return float(np.linalg.norm(mapped_points - (points @ motion[:3, :3].T + motion[:3, 3]), axis=1).max())

    def run_spaem():
        fixed = downsample_scan(t1.to_canonical()).image
        return register_rigid(
            fixed, resample(truth, fixed, nearest=True) > 0, downsample_scan(moved.to_canonical()).image, never_cancel
        ).matrix

    timing = time_function(run_spaem)
    row = timing.to_row(
        "Registration",
        "Python",
        name,
        accuracy=compute_max_error(points @ timing.result[:3, :3].T + timing.result[:3, 3]),
    )
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        paths = [str(Path(directory, f"{stem}.nii")) for stem in ("fixed", "moving")]
        for path, image in zip(paths, (t1, moved), strict=True):
            write_image(path, image)
        for peer, prepare in {
            "SimpleITK": prepare_simpleitk,
            **({"ANTs rigid": prepare_ants} if HAS_ANTS else {}),
        }.items():
            peer_timing = time_function(prepare(*paths), repeats=1, memory=False)
            mapped_points = (
                np.array([peer_timing.result.TransformPoint(point) for point in points @ LPS[:3, :3]]) @ LPS[:3, :3]
            )
            rows.append(
                row
                | {"peer": peer, "peer_seconds": peer_timing.seconds, "peer_accuracy": compute_max_error(mapped_points)}
            )
    for feature, channel in (("T1 + T2", t2), ("T1 + moved T2", moved)):
        timing = time_function(lambda c=channel: segment_tissue([t1, c], mask=truth).labels(), 1, memory=False)
        rows.append(timing.to_row(feature, "Python", name, accuracy=compute_tissue_dice(timing.result.array, truth)))
    return rows


def prepare_ants(*paths):
    import ants

    fixed, moving = map(ants.image_read, paths)
    return lambda: sitk.ReadTransform(ants.registration(fixed, moving, "Rigid")["fwdtransforms"][0])


def prepare_simpleitk(*paths):
    fixed, moving = (sitk.ReadImage(path, sitk.sitkFloat32) for path in paths)

    def find():
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentagePerLevel([0.3, 0.1, 0.03], 1)
        method.SetShrinkFactorsPerLevel([8, 4, 2])
        method.SetSmoothingSigmasPerLevel([4, 2, 1])
        method.SetOptimizerAsRegularStepGradientDescent(2, 0.01, 200)
        method.SetOptimizerScalesFromPhysicalShift()
        method.SetInterpolator(sitk.sitkLinear)
        method.SetInitialTransform(sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform()))
        return method.Execute(fixed, moving)

    return find


def run(data):
    if data:
        directory = data / "brain-simulated" / "subject04"
        name, (t1, t2, truth) = (
            directory.name,
            (read_image(directory / f"{part}.nii.gz") for part in ("t1", "t2", "labels")),
        )
    else:
        name, ((t1, t2), truth) = "1 mm phantom", brain_phantom(0, ("t1", "t2"))
    baseline = time_registration(name, t1, t2, truth)
    channels, mask = (
        [upsample_image(t1, TENFOLD), upsample_image(t2, TENFOLD)],
        upsample_image(truth, TENFOLD, nearest=True),
    )
    timing = time_function(lambda: segment_tissue(channels, mask=mask).labels(), 1, memory=False)
    return baseline + add_growth_ratios([timing.to_row("T1 + T2", "Python", f"{name}, ten times the voxels")], baseline)

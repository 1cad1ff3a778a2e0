"""DICOM export from the commands."""

import numpy as np
import pydicom
import pytest

from commands.exports import STUDY, compute_contour_volume_ml, read_table_as_slicer
from commands.support import (
    compute_dice,
    make_ultrasound_region,
    read_voxels,
    save_dicom,
    save_image,
    save_segmentation,
    save_series,
)
from spaem.files import get_segment_style, read_image, read_labels


def save_sweep(path, sweep, **attributes):
    return save_dicom(
        path, sweep[0].array, SequenceOfUltrasoundRegions=[make_ultrasound_region(0.7, 0.7)], **STUDY, **attributes
    )


def test_command_exports_what_it_reports_and_names_the_patient_only_in_dicom(spaem, tmp_path, sweep):
    options = ["-o", tmp_path / "a.seg.nrrd", "--report", tmp_path / "a.html", "--dicom", tmp_path / "pacs"]
    cine_loop = save_sweep(tmp_path / "US1", sweep)
    assert "withheld" in spaem("segment", cine_loop, *options)["notes"][0]
    assert not (tmp_path / "pacs").exists()
    report = spaem("segment", cine_loop, "--step", 2, *options)
    _, rtstruct, seg, _ = sorted((tmp_path / "pacs").glob("*.dcm"))
    assert compute_contour_volume_ml(rtstruct, 1, 2) == pytest.approx(report["total"]["volume_ml"], rel=0.005)
    assert [spaem("compare", tmp_path / "a.seg.nrrd", path)["dice"] for path in (rtstruct, seg)] == [1, 1]
    contents = [(tmp_path / name).read_bytes() for name in ("a.seg.nrrd", "a.html")]
    assert not any(
        word in content for word in (b"Phantom^", b"2.25.77") for content in [*contents, str(report).encode()]
    )
    assert b"DICOM.SegmentAlgorithmType:AUTOMATIC|" in contents[0]
    assert "did not come from DICOM" in spaem.refuses("segment", save_image(tmp_path / "b.nrrd", sweep[0]), *options)


@pytest.mark.filterwarnings("ignore:Invalid value for VR DA")
def test_probe_at_the_top_is_posterior_in_the_copy_despite_nonconforming_patient_data(spaem, tmp_path, sweep):
    image = sweep[0].with_array(sweep[0].array[:, ::-1])
    path = save_sweep(tmp_path / "US1", [image], SpacingBetweenSlices=2, PatientBirthDate="00000000")
    spaem("segment", path, "-o", tmp_path / "a.nrrd", "--dicom", tmp_path / "pacs")
    header = pydicom.dcmread(next(tmp_path.glob("pacs/series-*/*")))
    assert header.ImageOrientationPatient[3:] == [0, -1, 0]  # Rows run from the probe towards anterior.
    assert np.array_equal(read_labels(next(tmp_path.glob("pacs/seg-*")))[0].array, read_voxels(tmp_path / "a.nrrd"))


def test_brain_is_exported_and_its_seg_serves_as_a_mask(spaem, tmp_path, brain):
    t1 = brain[0].with_array((brain[0].array * (900 / brain[0].array.max())).astype(np.int16))
    directory = save_series(tmp_path / "MR", t1, FrameOfReferenceUID="2.25.9", **STUDY)
    report = spaem("tissue", directory, "-o", tmp_path / "a.nrrd", "--dicom", directory)
    rtstruct, seg = (next(directory.glob(f"{name}-*")) for name in ("rtstruct", "seg"))
    assert np.array_equal(read_labels(rtstruct)[0].array, read_voxels(tmp_path / "a.nrrd"))
    for structure in report["structures"][:3]:
        assert compute_contour_volume_ml(rtstruct, structure["value"], 3) == pytest.approx(
            structure["volume_ml"], rel=0.005
        )
    first_row = read_table_as_slicer(next(directory.glob("sr-*")))["CSF"]
    for region in report["regions"]:
        assert get_segment_style(region["name"]).category.meaning == "Anatomical Structure"
        assert first_row[f"{region['name']} volume [ml]"] == pytest.approx(region["volume_ml"], rel=1e-4)
    assert first_row["Intracranial volume [ml]"] == pytest.approx(report["intracranial_ml"], rel=1e-4)
    spaem("tissue", directory, "--mask", seg, "-o", tmp_path / "b.nrrd")
    assert compute_dice(read_voxels(tmp_path / "a.nrrd"), read_voxels(tmp_path / "b.nrrd")) > 0.99


def test_batch_exports_follow_manual_edits(spaem, tmp_path, sweep):
    scan = read_image(save_sweep(tmp_path / "in" / "a.dcm", sweep, SpacingBetweenSlices=2))
    save_image(tmp_path / "in" / "b.nrrd", sweep[0])
    output_directory = tmp_path / "out"
    spaem("batch", "segment", tmp_path / "in", "-o", output_directory, "-j", 1)
    rows = {
        row["case"]: row
        for row in spaem("batch", "segment", tmp_path / "in", "-o", output_directory, "--dicom")["rows"]
    }
    assert (rows["a"]["dicom"], rows["b"]["status"]) == ("dicom/a", "ok")
    assert "did not come from DICOM" in rows["b"]["note"]
    assert spaem("batch", "segment", tmp_path / "in", "-o", output_directory, "--dicom")["reused"] == 2
    mask = read_voxels(output_directory / "a.seg.nrrd") != 0
    mask[:, :, :60] = False
    save_segmentation(output_directory / "a.seg.nrrd", scan, [("CTV", 0, 1, mask)])
    spaem("batch", "segment", tmp_path / "in", "-o", output_directory)
    (rtstruct,) = output_directory.glob("dicom/a/rtstruct*")
    labels, names = read_labels(rtstruct)
    assert (np.array_equal(labels.array, mask), names) == (True, {1: "CTV"})
    assert pydicom.dcmread(rtstruct).StructureSetROISequence[0].ROIGenerationAlgorithm == "SEMIAUTOMATIC"


def test_split_screen_is_flagged_until_a_pane_is_chosen(spaem, tmp_path, sweep):
    array, (_, rows, columns) = sweep[0].array, sweep[0].shape
    bounds = [{"RegionLocationMinX0": left, "RegionLocationMaxX1": left + columns - 1} for left in (0, columns)]
    regions = [
        make_ultrasound_region(size, size, RegionLocationMaxY1=rows - 1, **region_bounds)
        for size, region_bounds in zip((0.7, 0.63), bounds, strict=True)
    ]
    frames = np.concatenate([array, array], axis=2)
    path = save_dicom(tmp_path / "a.dcm", frames, SequenceOfUltrasoundRegions=regions, SpacingBetweenSlices=2)
    first, second = (spaem("segment", path, *pane, "-o", tmp_path / "a.nrrd") for pane in ([], ["--pane", 2]))
    assert ["split-screen" in str(report["flags"]) for report in (first, second)] == [True, False]
    assert second["total"]["volume_ml"] / first["total"]["volume_ml"] == pytest.approx(0.81, abs=0.07)
    assert not read_voxels(tmp_path / "a.nrrd")[..., :columns].any()

"""The geometry, identity and conformance of an export, as independent programs read it."""

import json
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK

from commands.exports import (
    CLASSES,
    GEOMETRIES,
    SHAPE,
    STUDY,
    VOXEL_ML,
    ExportedPhantom,
    ExportFiles,
    compute_contour_volume_ml,
    list_dciodvfy_errors,
    make_labels,
    read_polygons,
    read_table_as_slicer,
    resample_with_itk,
    run_tool,
    save_scan,
)
from commands.support import compute_dice, make_dataset, save_image
from spaem.core.errors import Flag, InputError
from spaem.core.image import AXIAL
from spaem.core.rotational_sweep import RotationalSweep
from spaem.editing.structures import OtherStructure
from spaem.files import export_dicom, read_image, read_labels
from spaem.measure import measure

WARNING = Flag("truncated", "Vérifier la base.")


@pytest.fixture(scope="module", params=GEOMETRIES)
def exported(request, tmp_path_factory):
    return ExportedPhantom(tmp_path_factory.mktemp(request.param), request.param, [WARNING])


def test_seg_and_rtstruct_are_read_back_exactly(exported):
    for path in (exported.seg, exported.rtstruct):
        for scan in (None, exported.scan):
            labels, names = read_labels(path, scan=scan)
            assert np.array_equal(labels.array, make_labels())
            assert labels.same_grid(exported.scan)
            assert names == CLASSES


def test_contours_have_the_reported_volume_and_the_warnings(exported):
    for number, structure in enumerate(exported.report.structures, 1):
        assert compute_contour_volume_ml(exported.rtstruct, number, 2) == pytest.approx(structure.volume_ml, rel=0.005)
    assert pydicom.dcmread(exported.rtstruct).StructureSetDescription == WARNING.message


def test_objects_are_in_the_study_and_refer_to_its_instances(exported):
    original_uids = {pydicom.dcmread(path).SOPInstanceUID for path in exported.scan.source.files}
    for path in exported.paths:
        header = pydicom.dcmread(path)
        assert all(header.get(key) == value for key, value in STUDY.items() if key != "SpecificCharacterSet")
        assert header.SeriesDate
        assert header.SeriesTime
        uids = {element.value for element in header.iterall() if element.keyword == "ReferencedSOPInstanceUID"}
        assert uids >= original_uids if path in exported.objects else uids and uids <= original_uids

    headers = {header.SOPInstanceUID: header for header in map(pydicom.dcmread, exported.series.iterdir())}
    structure_set = pydicom.dcmread(exported.rtstruct)
    for contour in structure_set.ROIContourSequence[0].ContourSequence:
        (reference,) = contour.ContourImageSequence
        position = orientation = header = headers[reference.ReferencedSOPInstanceUID]
        if "ReferencedFrameNumber" in reference:
            (position,) = header.PerFrameFunctionalGroupsSequence[
                reference.ReferencedFrameNumber - 1
            ].PlanePositionSequence
            (orientation,) = header.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence
        normal = np.cross(*np.reshape(list(orientation.ImageOrientationPatient), (2, 3)))
        points = np.reshape(list(contour.ContourData), (-1, 3)) - list(position.ImagePositionPatient)
        assert np.abs(points @ normal).max() < 1e-3
        assert header.FrameOfReferenceUID == structure_set.FrameOfReferenceUID


def test_itk_reads_the_referenced_series_as_the_scan(exported, tmp_path):
    paths = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(exported.series)
    if len(paths) > 1:
        SimpleITK.WriteImage(SimpleITK.ReadImage(paths), tmp_path / "series.nrrd")
        grid_path = save_image(tmp_path / "grid.nrrd", exported.scan)
        assert np.array_equal(resample_with_itk(tmp_path / "series.nrrd", grid_path), exported.scan.array)
    assert read_image(exported.series).source.has_positions


def test_dciodvfy_finds_no_error(exported):
    for path in (*exported.objects, *exported.copies[:1]):
        assert list_dciodvfy_errors(path) == [], path


def test_dcmqi_reads_the_seg_and_the_sr(exported, tmp_path):
    run_tool("segimage2itkimage", "--inputDICOM", exported.seg, "--outputDirectory", tmp_path)
    grid_path = save_image(tmp_path / "grid.mha", exported.scan)
    table = read_table_as_slicer(exported.sr)
    for number, name in CLASSES.items():
        expected = make_labels() == number
        assert np.array_equal(resample_with_itk(tmp_path / f"{number}.nrrd", grid_path) != 0, expected)
        assert table[name]["Volume [ml]"] == pytest.approx(expected.sum() * VOXEL_ML, rel=1e-4)


def test_plastimatch_rasterises_the_contours(exported, tmp_path):
    grid_path = save_image(tmp_path / "grid.mha", exported.scan)
    masks = tmp_path / "masks"
    run_tool("plastimatch", "convert", "--input", exported.rtstruct, "--fixed", grid_path, "--output-prefix", masks)
    assert compute_dice(resample_with_itk(masks / "Prostate.mha", grid_path), make_labels() == 1) > 0.995


@pytest.mark.parametrize(
    "axes",
    [AXIAL * [1, -1, 1], AXIAL * [-1, 1, 1], AXIAL[:, [0, 2, 1]], AXIAL[:, ::-1]],
    ids=["probe_at_top", "base_first", "probe_at_side", "sagittal"],
)
def test_calibrated_copy_has_the_probe_posterior_and_the_base_superior(tmp_path, axes):
    scan = read_image(save_scan(tmp_path / "scan", "sweep"))
    # The second structure marks the probe's side of the base.
    offsets = (scan.to_ras(np.moveaxis(np.indices(SHAPE), 0, -1)) - scan.centre) @ axes
    array = (np.abs(offsets).max(axis=-1) < 10) * np.where((offsets[..., :2] > 4).all(axis=-1), 2, 1).astype(np.uint8)
    labels = scan.with_array(array)
    files = ExportFiles(export_dicom(scan, labels, measure(labels, CLASSES, axes=axes)), tmp_path / "out")
    gland_lps, marker_lps = (np.concatenate(read_polygons(files.rtstruct, number)) for number in CLASSES)
    assert ((marker_lps.mean(axis=0) - (gland_lps.min(axis=0) + gland_lps.max(axis=0)) / 2)[1:] > 4).all()
    assert np.array_equal(read_image(files.copies[0].parent).array, scan.array)
    for path in (files.rtstruct, files.seg):
        assert np.array_equal(read_labels(path, scan=scan)[0].array, array)
    files.copies[0].parent.rename(tmp_path / "scan" / "moved")
    with pytest.raises(InputError, match="lies on a rotated copy"):
        read_labels(files.seg, scan=scan)


@pytest.mark.parametrize("depth_step", [1, -1])
def test_rotational_sweep_is_exported_as_its_reconstruction(tmp_path, depth_step):
    scan = read_image(save_scan(tmp_path / "scan", "sweep", SpacingBetweenSlices=None))
    sector = np.zeros(SHAPE, np.uint8)
    sector[2:10, 10:50, 15:55] = 1
    labels, surface_index = scan.with_array(sector[:, ::depth_step]), -0.5 if depth_step > 0 else SHAPE[1] - 0.5
    rotation = RotationalSweep(tuple(range(0, 60, 5)), 10, 0, 1, depth_step, surface_index).to_dict()
    axes = scan.directions[:, ::-1] * [1, -depth_step, 1]
    report = measure(labels, {1: "Prostate"}, axes=axes, details={"rotation": rotation})
    files = ExportFiles(export_dicom(scan, labels, report), tmp_path / "out")
    exact_ml = np.radians(40) / 2 * (40**2 - 16**2) * 20 / 1000  # 40 degrees, radii of 16 to 40 mm, 20 mm long.
    copy = read_image(files.copies[0].parent)
    assert compute_contour_volume_ml(files.rtstruct, 1, copy.spacing[0]) == pytest.approx(exact_ml, rel=0.02)
    mask = read_labels(files.seg)[0]
    assert mask.same_grid(copy)
    assert mask.array.sum() * mask.voxel_mm3 / 1000 == pytest.approx(report.total.volume_ml)
    points_lps = np.concatenate(read_polygons(files.rtstruct, 1))
    is_posterior = points_lps[:, 1] > np.median(points_lps[:, 1])
    assert np.ptp(points_lps[is_posterior, 0]) < np.ptp(points_lps[:, 0])  # The sector narrows towards the probe.
    assert [list_dciodvfy_errors(path) for path in (*files.objects, files.copies[0])] == [[]] * 5
    with pytest.raises(InputError, match="lies on a rotated copy"):
        read_labels(files.seg, scan=scan)
    approved_despite_flag = replace(report, flags=(Flag("rotation-unknown", "No angles."),), details={})
    assert export_dicom(scan, labels, approved_despite_flag).files == {}


def test_zones_and_overlapping_structures_are_exported_with_their_terminology(tmp_path):
    scan = read_image(save_scan(tmp_path / "scan", "oblique"))
    zones = scan.with_array(make_labels())
    urethra, target, lesion, rectum = np.zeros((4, *SHAPE), bool)
    urethra[1::2, 26:30, 36:40] = target[1:10, 4:54, 4:66] = lesion[3:5, 12:18, 30:40] = rectum[:, 57:, 20:40] = True
    others = [
        OtherStructure("Urethra", scan.with_array(urethra), is_generated=True),
        OtherStructure("Target volume", scan.with_array(target), is_generated=True),
        OtherStructure("Lesion 2", scan.with_array(lesion), code=("85756007", "Tissue")),
        OtherStructure("Empty", scan.with_array(np.zeros(SHAPE, bool))),
        OtherStructure("urethra", scan.with_array(rectum), code=("34402009", "Rectum"), color=(1, 0, 0)),
    ]
    report = measure(zones, {1: "Peripheral zone", 2: "Transition zone"}, psa=6)
    files = ExportFiles(export_dicom(scan, zones, report, other_structures=others), tmp_path / "out")
    expected = {
        "Prostate": (zones.array > 0, "41216001", "ORGAN", "AUTOMATIC"),
        "Peripheral zone": (zones.array == 1, "279706003", "ORGAN", "AUTOMATIC"),
        "Transition zone": (zones.array == 2, "399384005", "ORGAN", "AUTOMATIC"),
        "Urethra": (urethra, "13648007", "ORGAN", "SEMIAUTOMATIC"),
        "Target volume": (target, "228793007", "PTV", "SEMIAUTOMATIC"),
        "Lesion 2": (lesion, "52988006", "GTV", "MANUAL"),
        "urethra 2": (rectum, "34402009", "ORGAN", "MANUAL"),
    }
    run_tool("segimage2itkimage", "--inputDICOM", files.seg, "--outputDirectory", tmp_path)
    grid_path, table = save_image(tmp_path / "grid.mha", scan), read_table_as_slicer(files.sr)
    seg, structure_set = pydicom.dcmread(files.seg), pydicom.dcmread(files.rtstruct)
    assert list(table) == [segment.SegmentLabel for segment in seg.SegmentSequence] == list(expected)
    for index, (name, (mask, code, interpreted_type, algorithm_type)) in enumerate(expected.items()):
        segment, observation = seg.SegmentSequence[index], structure_set.RTROIObservationsSequence[index]
        assert np.array_equal(resample_with_itk(tmp_path / f"{index + 1}.nrrd", grid_path) != 0, mask)
        assert np.array_equal(read_labels(files.rtstruct, [name], scan)[0].array != 0, mask)
        assert table[name]["Volume [ml]"] == pytest.approx(mask.sum() * VOXEL_ML, rel=1e-4)
        assert segment.SegmentedPropertyTypeCodeSequence[0].CodeValue == code
        assert observation.RTROIIdentificationCodeSequence[0].CodeValue == code
        assert (observation.RTROIInterpretedType, segment.SegmentAlgorithmType) == (interpreted_type, algorithm_type)
    heading = "Prostate Specific Antigen Density [ng/ml/ml]"
    densities = [table[name][heading] for name in ("Prostate", "Transition zone")]
    assert densities == pytest.approx([6 / VOXEL_ML / mask.sum() for mask in (zones.array > 0, zones.array == 2)], 1e-4)
    (tmp_path / "report.pdf").write_bytes(pydicom.dcmread(files.pdf).EncapsulatedDocument)
    pdf_text = " ".join(run_tool("pdftotext", "-layout", tmp_path / "report.pdf", "-").split())
    assert f"Target volume {target.sum() * VOXEL_ML:.2f}" in pdf_text
    assert "PSA (ng/mL): 6" in pdf_text
    assert structure_set.ROIContourSequence[-1].ROIDisplayColor == [255, 0, 0]
    assert [list_dciodvfy_errors(path) for path in files.objects] == [[]] * 4


@pytest.mark.parametrize(
    ("keyword", "stored", "expected"),
    [
        ("PatientSex", "U", ""), ("PatientSex", "male", "M"), ("PatientBirthDate", "00000000", ""),
        ("PatientBirthDate", "1950.01.31", "19500131"), ("StudyDate", "20241341", ""), ("StudyTime", "9h30", ""),
        ("StudyTime", "09:30:00", "093000"), ("PatientAge", "65Y", "065Y"), ("PatientAge", "65", None),
        ("PatientWeight", "70,5", 70.5), ("PatientSize", "tall", None), ("StudyID", "S" * 20, "S" * 16),
        ("ReferringPhysicianName", "Dr\\Who", "Dr/Who"), ("PatientName", "No caret", "No caret"),
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("error::UserWarning")
def test_nonconforming_patient_data_is_corrected_or_omitted(tmp_path, keyword, stored, expected):
    header = pydicom.dcmread(path := save_scan(tmp_path, "sweep", np.arange(1, 49, dtype=np.uint8).reshape(3, 4, 4)))
    tag, value = pydicom.tag.Tag(keyword), stored.encode().ljust(len(stored) + len(stored) % 2)
    header[tag] = pydicom.dataelem.RawDataElement(
        tag, pydicom.datadict.dictionary_VR(tag), len(value), value, 0, False, True
    )
    header.save_as(path)
    scan = read_image(path)
    labels = scan.with_array(np.pad(np.ones((1, 2, 2), np.uint8), 1))
    files = ExportFiles(export_dicom(scan, labels, measure(labels, {1: "Prostate"})), tmp_path / "out")
    assert [pydicom.dcmread(path).get(keyword) for path in files.paths] == [expected] * len(files.paths)


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI", "ignore:The (value|PN component) length")
@pytest.mark.parametrize(
    ("geometry", "keyword", "uid"),
    [
        ("sweep", "SOPInstanceUID", "1.2.840.01.5"), ("sweep", "StudyInstanceUID", "1.2.840.01.6"),
        ("enhanced", "SOPInstanceUID", "1.2.840.01.5"), ("enhanced", "SeriesInstanceUID", "1.2.abc-5"),
        ("enhanced", "FrameOfReferenceUID", "1.2." + "3" * 62), ("enhanced", "PatientID", "7" * 70),
        ("enhanced", "PatientName", "a^b^c^d^e^f^" + "g" * 70), ("enhanced", "AccessionNumber", "A\\" + "1" * 20),
    ],
)  # fmt: skip
def test_nonconforming_identifier_costs_no_measurement(tmp_path, geometry, keyword, uid):
    exported = ExportedPhantom(tmp_path, geometry, **{keyword: uid})
    volume_ml = read_table_as_slicer(exported.sr)["Prostate"]["Volume [ml]"]
    assert volume_ml == pytest.approx(exported.report.structures[0].volume_ml, rel=1e-4)
    run_tool("segimage2itkimage", "--inputDICOM", exported.seg, "--outputDirectory", tmp_path)
    assert len(json.loads((tmp_path / "meta.json").read_bytes())["segmentAttributes"]) == 2
    assert uid.encode() in exported.rtstruct.read_bytes()
    assert np.array_equal(read_labels(exported.seg)[0].array, make_labels())


def test_institution_and_deidentification_attributes_are_copied(tmp_path):
    code = make_dataset(
        CodeValue="113100", CodingSchemeDesignator="DCM", CodeMeaning="Basic Application Confidentiality Profile"
    )
    attributes = {
        "InstitutionName": "General", "PatientIdentityRemoved": "YES", "DeidentificationMethod": ["CTP", "Manual"],
        "DeidentificationMethodCodeSequence": [code], "LongitudinalTemporalInformationModified": "MODIFIED",
    }  # fmt: skip
    exported = ExportedPhantom(tmp_path, "sweep", BurnedInAnnotation="YES", **attributes)
    for path in (*exported.objects, exported.copies[0]):
        header = pydicom.dcmread(path)
        assert {keyword: header.get(keyword) for keyword in attributes} == attributes
    assert header.BurnedInAnnotation == "YES"


def test_later_export_replaces_and_names_only_its_own_predecessor(tmp_path):
    def list_predecessors(files):
        headers = [pydicom.dcmread(path) for path in (files.rtstruct, files.sr, files.pdf)]
        items = [
            item for header in headers for tag in (0x30060018, 0x0040A360) if tag in header for item in header[tag]
        ]
        elements = [element for item in items for element in item.iterall()]
        return [element.value for element in elements if element.keyword == "ReferencedSOPInstanceUID"]

    def list_uids(files):
        return [pydicom.dcmread(path).SOPInstanceUID for path in (files.rtstruct, files.sr, files.pdf)]

    first = ExportedPhantom(tmp_path, "sweep")
    first_uids, contents = list_uids(first), {path: path.read_bytes() for path in first.paths}
    assert list_predecessors(first) == []
    second = ExportFiles(export_dicom(first.scan, first.labels, first.report, assisted=True), first.directory)
    assert second.paths == first.paths
    assert {path for path in second.paths if path.read_bytes() != contents[path]} == set(second.objects)
    assert pydicom.dcmread(second.seg).SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"
    assert list_predecessors(second) == first_uids
    assert [list_dciodvfy_errors(path) for path in second.objects] == [[]] * 4
    assert np.array_equal(read_labels(second.rtstruct)[0].array, make_labels())

    other_scan = read_image(save_scan(tmp_path / "other", "sweep"))
    other = ExportFiles(export_dicom(other_scan, first.labels, first.report), first.directory)
    assert set(other.paths).isdisjoint(first.paths)
    export = export_dicom(first.scan, first.labels, first.report)
    contents = export.get_contents("", earlier_files=[*second.paths, *other.paths, tmp_path / "deleted.dcm"])
    assert list_predecessors(ExportFiles(replace(export, files=contents), tmp_path / "new")) == list_uids(second)


def test_file_names_are_those_of_release_0_2(tmp_path):
    exported = ExportedPhantom(tmp_path, "sweep", SOPInstanceUID="2.25.1")
    assert exported.sr.name == "sr-82035570.dcm"


def test_user_spacing_gets_a_series_of_its_own(tmp_path):
    scan = read_image(save_scan(tmp_path / "scan", "axial"), [0.7, 0.7, 3])
    labels = scan.with_array(make_labels())
    files = ExportFiles(export_dicom(scan, labels, measure(labels, CLASSES)), tmp_path / "out")
    assert read_image(files.copies[0].parent).same_grid(scan)
    assert pydicom.dcmread(files.rtstruct).FrameOfReferenceUID != scan.source.series["FrameOfReferenceUID"]


def test_withheld_result_and_scan_without_study_are_not_exported(tmp_path):
    scan = read_image(save_scan(tmp_path, "sweep"))
    labels = scan.with_array(make_labels())
    export = export_dicom(scan, labels, measure(labels, CLASSES, [Flag("unsupported", "Not a gland.", True)]))
    assert (export.files, "withheld" in export.note) == ({}, True)
    with pytest.raises(InputError, match="did not come from DICOM"):
        export_dicom(replace(scan, source=None), labels, measure(labels, CLASSES))


def test_without_highdicom_the_other_objects_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    scan = read_image(save_scan(tmp_path, "axial"))
    labels = scan.with_array(make_labels())
    export = export_dicom(scan, labels, measure(labels, CLASSES))
    assert [path.name.partition("-")[0] for path in export.files] == ["pdf", "rtstruct"]
    assert "5.12" in export.note

"""Planning exports in SpAEM Prior, and the panel's exports as desktop Slicer's DICOM module reloads them."""

import logging

import numpy as np
import pydicom
import pytest
import slicer

from panels import dicom_driver
from panels.prior_driver import PriorPanelDriver, make_ball, make_scan
from panels.segment_driver import make_head, make_sweep
from panels.test_segment_pair import segment_pair, write_dicom_still
from spaem import files
from spaem.measure import measure
from spaem.phantoms.pelvis import create_pelvis_phantom
from SpAEMCommonLib import nodes, segments

pytestmark = pytest.mark.usefixtures("database")
requires_desktop = pytest.mark.skipif(not dicom_driver.IN_APPLICATION, reason="needs Slicer's own DICOM plugins")
MR = {"SOPClassUID": pydicom.uid.MRImageStorage, "Modality": "MR"}
DENSITY_HEADING = "Prostate Specific Antigen Density [ng/ml/ml]"


def write_axial_series(directory, image, **attributes):
    canonical = image.to_canonical()
    step, *pixel_spacing = canonical.spacing.round(4).tolist()
    return dicom_driver.write_series(
        directory, canonical.array.clip(0) * (250 / canonical.array.max()), True,
        lambda index: {"ImagePositionPatient": [0, 0, step * index]}, PixelSpacing=pixel_spacing, SliceThickness=step,
        ImageOrientationPatient=[1, 0, 0, 0, 1, 0], FrameOfReferenceUID="2.25.3", **attributes,
    )  # fmt: skip


@pytest.fixture
def load_quietly(logged_warnings):
    """A function that loads files. What Slicer's image loaders log about the source is not SpAEM's doing."""

    def load(paths, plugin):
        logging.disable(logging.ERROR)
        try:
            return dicom_driver.load_series(paths, plugin)[0]
        finally:
            logging.disable(logging.NOTSET)
            slicer.app.processEvents()
            logged_warnings.clear()

    return load


def list_exported_series(source_path, modality):
    database = slicer.dicomDatabase
    uids = database.seriesForStudy(pydicom.dcmread(source_path).StudyInstanceUID)
    return [uid for uid in uids if database.fileValue(database.filesForSeries(uid)[0], "0008,0060") == modality]


def export_and_reload(driver, source_path, logged_warnings):
    """Add the result to the database, close the scene and load the SR. Returns `{row name: {heading: value}}`."""
    driver.click("database")
    (sr_uid,) = list_exported_series(source_path, "SR")
    (pdf_uid,) = list_exported_series(source_path, "DOC")
    assert pydicom.dcmread(slicer.dicomDatabase.filesForSeries(pdf_uid)[0]).EncapsulatedDocument.startswith(b"%PDF")
    slicer.mrmlScene.Clear()
    # The plugin is called directly, because DICOMUtils would catch its exceptions.
    plugin = slicer.modules.dicomPlugins["DICOMTID1500Plugin"]()
    (loadable,) = plugin.examineFiles(slicer.dicomDatabase.filesForSeries(sr_uid))
    assert plugin.load(loadable)
    slicer.app.processEvents()
    # The plugin itself calls deprecated methods of the table node.
    logged_warnings[:] = [
        text for text in logged_warnings if not ("vtkMRMLTableNode::" in text and "deprecated" in text)
    ]
    (table,) = slicer.util.getNodesByClass("vtkMRMLTableNode")
    columns = range(1, table.GetNumberOfColumns())
    return {
        table.GetCellText(row, 0): {
            table.GetColumnName(column): float(text) for column in columns if (text := table.GetCellText(row, column))
        }
        for row in range(table.GetNumberOfRows())
    }


def measure_reloaded_segments():
    """Return the volume in mL of each segment of the only segmentation, by name."""
    (node,) = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    names = segments.getSegmentNames(node)
    grid, masks = segments.getSegmentMasks(node, list(names))
    return {name: mask.sum() * grid.voxel_mm3 / 1000 for name, mask in zip(names.values(), masks, strict=True)}


def get_expected_gland_row(report):
    total = report.total
    row = {
        "Volume [ml]": total.volume_ml,
        "Volume range, lower limit [ml]": total.volume_range_ml[0],
        "Volume range, upper limit [ml]": total.volume_range_ml[1],
        "Width [mm]": total.width_mm,
        "Height [mm]": total.height_mm,
        "Length [mm]": total.length_mm,
        "Volume of ellipsoid [ml]": total.ellipsoid_ml,
        DENSITY_HEADING: total.psa_density,
        "PSA density range, lower limit [ng/ml/ml]": total.psa_density_range[0],
        "PSA density range, upper limit [ng/ml/ml]": total.psa_density_range[1],
        "Prostate Specific Antigen [ng/ml]": report.psa,
    }
    return pytest.approx(row | ({"Fraction [1]": 1} if len(report.structures) > 1 else {}), rel=1e-5)


def set_psa(driver):
    driver.parameters.psa = 6.5
    driver.wait_until_idle()
    return driver.logic.measure()


@requires_desktop
@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize("source_uid", ["2.25.11", "1.2.840.011"], ids=["conforming", "leading_zero"])
def test_sweep_export_reloads(driver, load_quietly, tmp_path, logged_warnings, caplog, source_uid):
    caplog.set_level(logging.ERROR, "pydicom")  # It warns when this test or Slicer's plugins parse the malformed UID.
    caplog.handler.setLevel(logging.NOTSET)
    frames = make_sweep()[0].array[:, ::-1]  # The probe is at the top, so the copy is rotated.
    attributes = {"SpacingBetweenSlices": 2, "SOPInstanceUID": source_uid, "PatientID": source_uid}
    regions = [dicom_driver.make_region(0.7, 0, 0, *frames.shape[:0:-1])]
    paths = dicom_driver.write_series(tmp_path, frames, SequenceOfUltrasoundRegions=regions, **attributes)
    driver.segment(load_quietly(paths, dicom_driver.SEQUENCE_PLUGIN))
    report = set_psa(driver)
    assert export_and_reload(driver, paths[0], logged_warnings) == {"Prostate": get_expected_gland_row(report)}
    assert measure_reloaded_segments() == {"Prostate": pytest.approx(report.total.volume_ml, rel=1e-5)}


@requires_desktop
def test_pair_export_reloads(driver, load_quietly, tmp_path, logged_warnings):
    paths = [write_dicom_still(tmp_path / str(side), side, StudyInstanceUID="2.25.12") for side in range(2)]
    segment_pair(driver, *(load_quietly(still_paths, dicom_driver.SEQUENCE_PLUGIN) for still_paths in paths))
    report = set_psa(driver)
    logging.disable(logging.WARNING)  # The plugin warns of any SR that refers to two segmentations.
    try:
        assert export_and_reload(driver, paths[0][0], logged_warnings) == {"Prostate": get_expected_gland_row(report)}
    finally:
        logging.disable(logging.NOTSET)
    assert len(slicer.util.getNodesByClass("vtkMRMLSegmentationNode")) == 2


@requires_desktop
def test_mri_export_reloads_with_its_zones_and_a_lesion(driver, load_quietly, tmp_path, logged_warnings):
    paths = write_axial_series(tmp_path, create_pelvis_phantom()[0], **MR)
    node = driver.segment(load_quietly(paths, dicom_driver.VOLUME_PLUGIN))
    lesion = (driver.labels.array > 0) & (np.indices(driver.labels.shape)[2] < driver.labels.shape[2] // 2 - 10)
    lesion_ml = lesion.sum() * driver.labels.voxel_mm3 / 1000
    segment_id = node.GetSegmentation().AddEmptySegment("", "Lesion")
    node.GetSegmentation().SeparateSegmentLabelmap(segment_id)
    slicer.util.updateSegmentBinaryLabelmapFromArray(
        lesion.astype(np.uint8), node, segment_id, driver.parameters.volume
    )
    report = set_psa(driver)
    table = export_and_reload(driver, paths[0], logged_warnings)
    volumes_ml = {structure.name: structure.volume_ml for structure in (report.total, *report.structures)}
    expected_ml = pytest.approx(volumes_ml | {"Lesion": lesion_ml}, rel=1e-5)
    assert list(table) == ["Prostate", "Peripheral zone", "Transition zone", "Lesion"]
    assert table["Prostate"] == get_expected_gland_row(report)
    assert table["Transition zone"][DENSITY_HEADING] == pytest.approx(6.5 / volumes_ml["Transition zone"], rel=1e-5)
    assert {name: row["Volume [ml]"] for name, row in table.items()} == expected_ml
    assert measure_reloaded_segments() == expected_ml


@requires_desktop
def test_brain_export_reloads_and_slicer_can_export_the_result_too(driver, load_quietly, tmp_path, logged_warnings):
    from DICOMSegmentationPlugin import DICOMSegmentationExporter

    paths = write_axial_series(tmp_path / "MR", make_head()[0][0], **MR)
    node = driver.segment(volume := load_quietly(paths, dicom_driver.VOLUME_PLUGIN), tissues=True)
    assert driver.parameters.volume is volume
    DICOMSegmentationExporter(node).export(str(tmp_path), "seg.dcm", {"ContentCreatorName": "Test"})
    assert np.array_equal(files.read_labels(tmp_path / "seg.dcm")[0].array, driver.labels.array)
    (segment, *_) = pydicom.dcmread(tmp_path / "seg.dcm").SegmentSequence
    assert (segment.SegmentAlgorithmType, segment.SegmentAlgorithmName) == ("AUTOMATIC", "SpAEM")

    report = driver.logic.measure()
    table = export_and_reload(driver, paths[0], logged_warnings)
    expected_ml = pytest.approx({structure.name: structure.volume_ml for structure in report.structures}, rel=1e-5)
    assert {name: row["Volume [ml]"] for name, row in table.items()} == expected_ml
    assert measure_reloaded_segments() == expected_ml
    volumes_ml = {"Brain": report.brain_ml, "Intracranial": report.intracranial_ml}
    for region in report.regions:
        name = region.name.lower()
        volumes_ml |= {region.name: region.volume_ml, f"Left {name}": region.left_ml, f"Right {name}": region.right_ml}
    expected_cells = {f"{name} volume [ml]": volume for name, volume in volumes_ml.items() if volume is not None}
    assert len(expected_cells) > 30, report.flags
    assert {heading: table["CSF"][heading] for heading in expected_cells} == pytest.approx(expected_cells, rel=1e-5)


def test_spaem_prior_takes_a_directory_of_planning_exports(tmp_path):
    for radius in (7, 8, 9):
        directory, labels = tmp_path / f"p{radius}", make_ball(radius)
        dicom_driver.write_series(
            directory, make_scan(labels, radius).array, True, lambda index: {"ImagePositionPatient": [0, 0, 2 * index]},
            PixelSpacing=[0.9, 0.9], ImageOrientationPatient=[1, 0, 0, 0, 1, 0], FrameOfReferenceUID="2.25.3",
        )  # fmt: skip
        scan = files.read_image(directory)
        labels = scan.with_array(labels.array)
        files.export_dicom(scan, labels, measure(labels, {1: "Prostate"})).write(directory)
        next(directory.glob("seg-*")).unlink()
    driver = PriorPanelDriver()
    driver.add_directory(tmp_path)
    assert driver.cases == dict.fromkeys(["p7", "p8", "p9"], "Prostate")
    driver.select_case("p9")
    driver.click("showCase")
    entry = driver.parameters.entries[2]
    assert np.array_equal(nodes.imageFromVolume(entry.image).array, scan.array)
    assert np.array_equal(segments.labelsFromNode(entry.labels).array, labels.array)
    assert driver.cases["p9"] == "Prostate"

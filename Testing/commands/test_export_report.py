"""The measurements of an export: the SR and the Encapsulated PDF."""

from dataclasses import replace

import highdicom
import numpy as np
import pydicom
import pytest

from commands.exports import (
    VOXEL_ML,
    ExportedPhantom,
    ExportFiles,
    list_dciodvfy_errors,
    make_labels,
    read_table_as_slicer,
    run_tool,
    save_scan,
)
from spaem.core.errors import Flag
from spaem.files import export_dicom, read_image
from spaem.files.pdf import convert_html_to_pdf
from spaem.measure import Region, measure
from spaem.measure.approval import Approval

WARNING = Flag("truncated", "Vérifier la base (α ≥ 0.8).")
RANGE = {"range_factors": [0.8, 1.25]}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return read_image(save_scan(tmp_path_factory.mktemp("scan"), "sweep", InstitutionName="General"))


def measure_head(labels):
    report = measure(labels, {1: "CSF", 2: "Grey matter", 3: "White matter"}, tissue=True)
    structures = [replace(structure, fractional_ml=structure.volume_ml * 1.1) for structure in report.structures]
    regions = (Region("Thalamus", 15.5, 7.5, 8), Region("Brainstem", 21))
    totals = {"intracranial_ml": 1400, "lesion_ml": 3.25, "abnormal_ml": 27.5}
    return replace(report, structures=tuple(structures), regions=regions, **totals)


def list_sizes(value, key=""):
    """Return every size in a JSON report, which is every number under a key that names a unit or a density."""
    if isinstance(value, dict):
        return [size for key, item in value.items() if key != "details" for size in list_sizes(item, key)]
    if isinstance(value, list | tuple):
        return [size for item in value for size in list_sizes(item, key)]
    return [value] if value is not None and (key.endswith(("_ml", "_mm", "_mm2")) or "psa" in key) else []


def read_pdf_text(content, directory):
    (directory / "report.pdf").write_bytes(content)
    return run_tool("pdftotext", "-layout", directory / "report.pdf", "-")


@pytest.mark.parametrize("case", ["gland", "zones", "classes", "head"])
def test_every_size_of_the_report_is_in_slicers_table(scan, tmp_path, case):
    array = make_labels()
    array[:5][array[:5] == 1] = 3
    labels = scan.with_array({"gland": array == 1, "zones": array.clip(0, 2)}.get(case, array))
    classes = {
        "gland": {1: "Prostate"},
        "zones": {1: "Peripheral zone", 2: "Transition zone"},
        "classes": {1: "Anterior", 2: "Posterior", 3: "Tail"},
    }
    report = measure_head(labels) if case == "head" else measure(labels, classes[case], psa=6.5, details=RANGE)
    files = ExportFiles(export_dicom(scan, labels, report), tmp_path / "out")
    table = read_table_as_slicer(files.sr)
    # Slicer fails if a group has no segment.
    assert list(table) == [segment.SegmentLabel for segment in pydicom.dcmread(files.seg).SegmentSequence]
    values, sizes = [value for row in table.values() for value in row.values()], list_sizes(report.to_dict())
    assert len(sizes) > 10
    assert [size for size in sizes if not np.isclose(values, size, rtol=1e-5).any()] == []
    assert list_dciodvfy_errors(files.sr) == []


def test_gland_has_standard_codes_ranges_and_warnings(scan, tmp_path):
    labels = scan.with_array(make_labels() == 1)
    report = measure(labels, {1: "Prostate"}, [WARNING], psa=6, details=RANGE)
    files = ExportFiles(export_dicom(scan, labels, report), tmp_path)
    (group,) = highdicom.sr.srread(files.sr).content.get_volumetric_roi_measurement_groups()
    measurements = {item.name.value: (item.value, item.unit.value) for item in group.get_measurements()}
    volume_ml = labels.array.sum() * VOXEL_ML
    assert measurements["118565006"] == (pytest.approx(volume_ml, rel=1e-4), "ml")
    assert measurements["103355008"] == (pytest.approx(report.total.width_mm, rel=1e-4), "mm")
    assert measurements["121221"] == (pytest.approx(report.total.ellipsoid_ml, rel=1e-4), "ml")
    assert measurements["2857-1"] == (6, "ng/ml")
    assert measurements["15325-4"] == (pytest.approx(6 / volume_ml, rel=1e-4), "ng/ml/ml")
    assert measurements["upper_psa_densit"] == (pytest.approx(6 / (0.8 * volume_ml), rel=1e-4), "ng/ml/ml")
    assert [site.value.value for site in group.finding_sites] == ["41216001"]
    assert group[0].ContentSequence[-1].TextValue == f"Warning: {WARNING.message}"


def test_every_group_has_the_warnings_and_the_total_is_named(tmp_path):
    exported = ExportedPhantom(tmp_path, "axial", [WARNING])
    texts = [element.value for element in pydicom.dcmread(exported.sr).iterall() if element.keyword == "TextValue"]
    assert texts.count(f"Warning: {WARNING.message}") == 2
    density = read_table_as_slicer(exported.sr)["Prostate"]["Total PSA density [ng/ml/ml]"]
    assert density == pytest.approx(6 / (np.count_nonzero(make_labels()) * VOXEL_ML), rel=1e-4)


def test_brain_structures_have_finding_site_and_laterality(scan, tmp_path):
    labels = scan.with_array(make_labels())
    files = ExportFiles(export_dicom(scan, labels, measure_head(labels)), tmp_path)
    group = highdicom.sr.srread(files.sr).content.get_volumetric_roi_measurement_groups()[0]
    sites = {
        item.name.meaning: (item.value, site.value.value, site.laterality and site.laterality.meaning)
        for item in group.get_measurements()
        for site in item.finding_sites
    }
    assert sites["Left thalamus volume"] == (7.5, "42695009", "Left")
    assert sites["Right thalamus volume"] == (8, "42695009", "Right")
    assert sites["Brainstem volume"] == (21, "119238007", None)
    assert [item.name.value for item in group.get_measurements()].count("118565006") == 1


def test_diameters_have_their_ends_on_the_slices(scan, tmp_path):
    labels = scan.with_array(make_labels() == 1)
    report = measure(labels, {1: "Prostate"})
    files = ExportFiles(export_dicom(scan, labels, report), tmp_path)
    slice_indices = {header.SOPInstanceUID: header.InstanceNumber - 1 for header in map(pydicom.dcmread, files.copies)}
    (group,) = highdicom.sr.srread(files.sr).content.get_volumetric_roi_measurement_groups()
    ends = {
        item.name.meaning: [
            [slice_indices[graphic.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID], *point[::-1]]
            for graphic in item.referenced_coordinates
            for point in graphic.value
        ]
        for item in group.get_measurements()
    }
    assert [end[0] for end in ends["Length"]] == [1, 9]
    for name in ("Width", "Height"):
        expected = scan.to_index(report.diameters[name.lower()].ends) + np.array([0, 0.5, 0.5])
        assert np.array(ends[name]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("is_approved", [False, True])
def test_approval_makes_the_sr_final_and_the_pdf_shows_the_report(scan, tmp_path, is_approved):
    labels = scan.with_array(make_labels() == 1)
    approval = Approval("Ann Łącka", "2027-01-08T12:00:00+01:00") if is_approved else None
    report = replace(measure(labels, {1: "Prostate"}, [WARNING], psa=6), approval=approval)
    files = ExportFiles(export_dicom(scan, labels, report), tmp_path / "out")
    sr, document = pydicom.dcmread(files.sr), pydicom.dcmread(files.pdf)
    expected_flags = ("FINAL", "VERIFIED") if is_approved else ("PRELIMINARY", "UNVERIFIED")
    assert (sr.PreliminaryFlag, sr.VerificationFlag) == expected_flags
    assert [item.VerifyingOrganization for item in sr.get("VerifyingObserverSequence", [])] == ["General"] * is_approved
    assert (document.VerificationFlag, document.BurnedInAnnotation) == (expected_flags[1], "YES")
    assert list_dciodvfy_errors(files.pdf) == []
    text = read_pdf_text(document.EncapsulatedDocument[: document.EncapsulatedDocumentLength], tmp_path)
    status = "Approved by Ann Lacka on 2027-01-08 12:00" if is_approved else "Not approved"
    for expected in ("Phantom, Zoë", f"{labels.array.sum() * VOXEL_ML:.2f}", WARNING.message, status):
        assert expected in " ".join(text.split())
    assert "Error" not in text
    assert str(scan.name) not in text
    assert " jpeg " in run_tool("pdfimages", "-list", tmp_path / "report.pdf")


def test_long_report_continues_on_further_pages_and_loses_no_text(tmp_path):
    rows = "".join(f"<tr><td>Row (&lt;{index}\\)</td><td>{index}.5</td></tr>" for index in range(120))
    html = f"<style>p {{}}</style><p>{'word ' * 300}{'x' * 200}</p><table>{rows}</table>"
    text = read_pdf_text(convert_html_to_pdf(html), tmp_path)
    assert (text.count("word"), text.count("x"), text.count("\f")) == (300, 200, 3)
    assert all(f"Row (<{index}\\) {index}.5" in " ".join(text.split()) for index in range(120))

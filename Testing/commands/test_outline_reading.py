"""Structure sets and segmentations as other programs write them, and their pairing with scans."""

import json
import shutil
import zlib

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes

from commands.exports import CLASSES, SHAPE, ExportedPhantom, make_labels, run_tool, save_scan
from commands.support import compute_dice, make_dataset, make_rigid_transform, save_image
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files import find_cases, read_case, read_image, read_labels, read_mask

BALL_RADIUS_MM = 20
BALL_ML = 4 / 3 * np.pi * BALL_RADIUS_MM**3 / 1000


def save_structure_set(path, rois, scan=None, **attributes):
    """Write `rois`, lists of polygons by name, as a planning system would: in RAS, or as indices of `scan`."""

    def make_contour(polygon):
        points = ((np.asarray(polygon) if scan is None else scan.to_ras(polygon)) * [-1, -1, 1]).round(2)
        geometric_type = "CLOSED_PLANAR" if len(polygon) > 1 else "POINT"
        return make_dataset(
            ContourGeometricType=geometric_type, NumberOfContourPoints=len(polygon), ContourData=points.ravel().tolist()
        )

    header = make_dataset(
        SOPClassUID=pydicom.uid.RTStructureSetStorage, SOPInstanceUID=pydicom.uid.generate_uid(), Modality="RTSTRUCT",
        StructureSetROISequence=[make_dataset(ROINumber=number, ROIName=name) for number, name in enumerate(rois, 1)],
        ROIContourSequence=[
            make_dataset(ReferencedROINumber=number, ContourSequence=list(map(make_contour, polygons)))
            for number, polygons in enumerate(rois.values(), 1)
        ],
        **attributes,
    )  # fmt: skip
    if scan is not None:
        images = [make_dataset(ReferencedSOPInstanceUID=reference.uid) for reference in scan.source.slices]
        series = make_dataset(SeriesInstanceUID=scan.source.series["SeriesInstanceUID"], ContourImageSequence=images)
        header.ReferencedFrameOfReferenceSequence = [
            make_dataset(
                FrameOfReferenceUID=scan.source.series["FrameOfReferenceUID"],
                RTReferencedStudySequence=[make_dataset(RTReferencedSeriesSequence=[series])],
            )
        ]
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


def make_prism_contours(slice_indices, top, bottom, left, right):
    corners = np.array([(top, left), (top, right), (bottom, right), (bottom, left)]) - 0.5
    return [[(k, *corner) for corner in corners] for k in slice_indices]


def make_prism_mask(slice_indices, top, bottom, left, right):
    mask = np.zeros(SHAPE, bool)
    mask[list(slice_indices), top:bottom, left:right] = True
    return mask


def make_ball_contours(heights, radius=BALL_RADIUS_MM, rotation=None):
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    contours = [circle * np.sqrt(radius**2 - height**2) + [0, 0, height] for height in heights]
    return contours if rotation is None else [contour @ rotation.T for contour in contours]


GLAND, HOLE, BODY = (range(3, 9), 10, 40, 20, 50), (range(4, 6), 20, 25, 30, 36), (range(12), 2, 58, 2, 70)
GLAND_MASK = make_prism_mask(*GLAND) & ~make_prism_mask(*HOLE)
PLAN = {
    "BODY": make_prism_contours(*BODY),
    "PROSTATE": make_prism_contours(*GLAND) + make_prism_contours(*HOLE),
    "Marker": [[(3, 5, 5)]],
    "Unused": [],
}
MM_GRID = Image.from_ijk(np.zeros((50,) * 3), np.block([[np.eye(3), np.full((3, 1), -24.7)], [np.eye(4)[3]]]))
BALL_MASK = np.linalg.norm(MM_GRID.to_ras(np.moveaxis(np.indices(MM_GRID.shape), 0, -1)), axis=-1) < BALL_RADIUS_MM


@pytest.fixture
def plan(tmp_path):
    scan = read_image(save_scan(tmp_path / "p" / "MR", "oblique"))
    return save_structure_set(tmp_path / "p" / "RT" / "RS.1.dcm", PLAN, scan), scan


def test_plan_gives_its_prostate_or_the_named_structures(plan):
    path, scan = plan
    labels, names = read_labels(path)
    assert (names, labels.same_grid(scan)) == ({2: "PROSTATE"}, True)
    assert np.array_equal(labels.array != 0, GLAND_MASK)
    assert np.array_equal(read_mask(path, scan, ["body"]).array, make_prism_mask(*BODY))
    with pytest.raises(InputError, match="choose among 'BODY', 'PROSTATE'"):
        read_mask(path, scan)
    with pytest.raises(InputError, match="an RT structure set, not a scan; give it as labels"):
        read_image(path)


@pytest.mark.parametrize("grid_name", ["none", "thin", "coronal", "rotated"])
def test_contours_keep_their_volume_on_any_grid(plan, tmp_path, grid_name):
    path, scan = plan
    grid = {
        "none": None,
        "thin": Image(np.zeros((48, 61, 75)), scan.affine * [0.25, 1, 1, 1]),
        "coronal": Image(scan.array.transpose(1, 0, 2), scan.affine[:, [1, 0, 2, 3]]),
        "rotated": Image(np.zeros((120,) * 3), np.block([[np.eye(3) / 2, scan.centre[:, None] - 30], [np.eye(4)[3]]])),
    }[grid_name]
    (tmp_path / "far" / "away").mkdir(parents=True)
    labels, _ = read_labels(shutil.copy(path, tmp_path / "far" / "away"), scan=grid)
    expected_mm3 = GLAND_MASK.sum() * scan.voxel_mm3
    assert np.count_nonzero(labels.array) * labels.voxel_mm3 == pytest.approx(expected_mm3, rel=0.015)
    centre = labels.to_ras(np.argwhere(labels.array).mean(axis=0))
    assert np.linalg.norm(centre - scan.to_ras([5.5, 24.5, 34.5])) < 0.4


@pytest.mark.parametrize("degrees", [0, 3, 40, 90])
@pytest.mark.parametrize(
    "heights",
    [
        np.arange(-17.5, 20, 5), np.arange(-19.8, 20, 0.4), [-19.5, -18.5, *np.arange(-17.5, 20, 5)],
        [-18, -15, -10, -8, -1, 2, 8, 12, 18],
    ],
    ids=["coarse", "fine", "two_steps", "irregular"],
)  # fmt: skip
def test_roi_is_a_solid_at_any_spacing_and_angle(tmp_path, heights, degrees):
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    contours = make_ball_contours(heights, rotation=np.array([[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]]))
    mask = read_mask(save_structure_set(tmp_path / "RS.dcm", {"Prostate": contours}), MM_GRID).array
    assert compute_dice(mask, BALL_MASK) > 0.93
    assert mask.sum() / 1000 == pytest.approx(BALL_ML, rel=0.04)


@pytest.mark.parametrize("other", ["fine", "adjacent", "sagittal", "oblique", "not_parallel"])
def test_one_roi_never_changes_another(tmp_path, other):
    prostate = make_ball_contours(np.arange(-17.5, 20, 5))
    sagittal = make_ball_contours(range(-4, 5), 5, np.eye(3)[[2, 0, 1]])
    contours = {
        "fine": make_ball_contours(np.arange(-4.9, 5, 0.2), 5),
        "adjacent": make_ball_contours([0.3, 1.3, 2.3], 5),
        "sagittal": sagittal,
        "oblique": make_ball_contours(range(-4, 5), 5, make_rigid_transform(1, 30)[:3, :3]),
        "not_parallel": sagittal + make_ball_contours([0], 5),
    }[other]
    alone = save_structure_set(tmp_path / "alone.dcm", {"Prostate": prostate})
    together = save_structure_set(tmp_path / "both.dcm", {"Other": contours, "Prostate": prostate + prostate[3:5]})
    assert np.array_equal(read_mask(alone, MM_GRID).array, read_mask(together, MM_GRID, ["Prostate"]).array)
    masks = read_mask(alone), read_mask(together, segments=["Prostate"])
    assert masks[0].array.sum() * masks[0].voxel_mm3 == pytest.approx(masks[1].array.sum() * masks[1].voxel_mm3)
    if other == "not_parallel":
        with pytest.raises(InputError, match="ROI 'Other': its contours are not in parallel planes"):
            read_mask(together, MM_GRID, ["Other"])


def test_pieces_of_one_roi_stay_separate(plan, tmp_path):
    scan, prism = plan[1], ([0, 1, 2, 4, 5, 6, 11], 10, 20, 10, 20)
    path = save_structure_set(tmp_path / "RS.dcm", {"Lesions": make_prism_contours(*prism)}, scan)
    assert np.array_equal(read_mask(path, scan).array, make_prism_mask(*prism))


def test_truncated_outlines_and_those_of_another_frame_of_reference_are_refused(plan):
    path, scan = plan
    scan.source.series["FrameOfReferenceUID"] = "2.25.1"
    with pytest.raises(InputError, match="another frame of reference"):
        read_labels(path, scan=scan)
    content = path.read_bytes()
    for length in (len(content) - 30, len(content) // 2, 500):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"truncated|no closed contours"):
            read_labels(path)


def test_compare_counts_contours_beyond_the_results_edge(spaem, plan, tmp_path):
    path, scan = plan
    half = save_image(tmp_path / "half.nrrd", scan.with_array(GLAND_MASK.view(np.uint8)).cropped(np.s_[:6, :, :]))
    expected = 2 * GLAND_MASK[:6].sum() / (GLAND_MASK[:6].sum() + GLAND_MASK.sum())
    for paths in ((half, path), (path, half)):
        assert spaem("compare", *paths)["dice"] == pytest.approx(expected)


def create_highdicom_seg(directory, geometry, segmentation_type, labels, **options):
    """Return a scan that is saved in `directory`, and highdicom's segmentation of `labels` on it."""
    scan = read_image(save_scan(directory / "scan", geometry, labels + 1, PatientBirthDate="", AccessionNumber=""))
    uids = [reference.uid for reference in scan.source.slices]
    sources = sorted(map(pydicom.dcmread, scan.source.files), key=lambda header: uids.index(header.SOPInstanceUID))
    if geometry == "sweep":
        sources[0].SOPClassUID = pydicom.uid.UltrasoundImageStorage
    descriptions = [highdicom.seg.SegmentDescription(n, f"S{n}", *[codes.SCT.Tissue] * 2, "MANUAL") for n in CLASSES]
    if segmentation_type == "FRACTIONAL":
        labels = np.stack([0.2 + 0.6 * (labels == number) for number in CLASSES], axis=-1)
    return scan, highdicom.seg.Segmentation(
        sources, labels, segmentation_type, descriptions, "2.25.5", 2, "2.25.6", 1, "a", "b", "c", "d", **options
    )


@pytest.mark.parametrize(
    ("segmentation_type", "geometry", "options"),
    [
        ("FRACTIONAL", "flipped", {}),
        ("LABELMAP", "oblique", {"transfer_syntax_uid": pydicom.uid.RLELossless}),
        ("LABELMAP", "axial", {"transfer_syntax_uid": pydicom.uid.JPEGLSLossless, "is_palette": True}),
        ("LABELMAP", "axial", {"is_palette": True}),
        ("BINARY", "sweep", {}),
    ],
)
def test_highdicom_segmentations_are_read(tmp_path, segmentation_type, geometry, options):
    # Without a frame of reference, highdicom takes only one frame, and gives it no position.
    expected = make_labels()[5:6] if geometry == "sweep" else make_labels()
    if options.pop("is_palette", False):
        palette = highdicom.PaletteColorLUTTransformation.from_colors(["black", "red", "blue"])
        options["palette_color_lut_transformation"] = palette
    scan, seg = create_highdicom_seg(tmp_path, geometry, segmentation_type, expected, **options)
    seg.save_as(tmp_path / "seg.dcm")
    labels, names = read_labels(tmp_path / "seg.dcm")
    assert np.array_equal(labels.array, expected)
    assert (names, labels.same_grid(scan)) == ({1: "S1", 2: "S2"}, True)


@pytest.mark.parametrize("encoding", ["deflated", "big_endian", "deflated_frames", "rle", "cropped_frames"])
def test_binary_seg_is_read_in_any_encoding(tmp_path, encoding):
    scan, seg = create_highdicom_seg(tmp_path, "oblique", "BINARY", make_labels())
    seg.save_as(path := tmp_path / "seg.dcm")
    seg = pydicom.dcmread(path)
    frames = seg.pixel_array
    packed_frames = [np.packbits(frame, bitorder="little").tobytes() for frame in frames]
    if encoding == "deflated":
        seg.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    elif encoding == "big_endian":
        list(seg.iterall())
        seg.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRBigEndian
        seg.add_new("PixelData", "OW", np.frombuffer(seg.PixelData, "<u2").astype(">u2").tobytes())
    elif encoding == "cropped_frames":
        row_step, column_step = -scan.affine[:3, 1:3].T * [1, 1, -1]
        corners = [np.minimum(np.argwhere(frame).min(axis=0), [61 - 46, 75 - 52]) for frame in frames]
        for group, (row, column) in zip(seg.PerFrameFunctionalGroupsSequence, corners, strict=True):
            (item,) = group.PlanePositionSequence
            position = list(item.ImagePositionPatient) + row * row_step + column * column_step
            item.ImagePositionPatient = position.round(6).tolist()
        cropped = [
            frame[row : row + 46, column : column + 52] for frame, (row, column) in zip(frames, corners, strict=True)
        ]
        seg.update({"Rows": 46, "Columns": 52, "PixelData": pydicom.pixels.pack_bits(np.array(cropped))})
    else:
        # RLE has a byte for each pixel, here in literal runs of one.
        rle_header = np.array([1, 64, *[0] * 14], "<u4").tobytes()
        rle = [rle_header + frame.astype(">u2").tobytes() for frame in frames]
        deflated = [zlib.compress(frame, wbits=-zlib.MAX_WBITS) for frame in packed_frames]
        seg.add_new("PixelData", "OB", pydicom.encaps.encapsulate(rle if encoding == "rle" else deflated))
        seg["PixelData"].is_undefined_length = True
        seg.file_meta.TransferSyntaxUID = pydicom.uid.RLELossless if encoding == "rle" else "1.2.840.10008.1.2.8.1"
    forced = {"implicit_vr": False, "little_endian": encoding != "big_endian", "force_encoding": True}
    pydicom.dcmwrite(path, seg, **forced)
    assert np.array_equal(read_labels(path)[0].array, make_labels())


@pytest.mark.parametrize("geometry", ["axial", "oblique", "flipped"])
def test_dcmqi_segmentation_is_read(tmp_path, geometry):
    scan = read_image(save_scan(tmp_path / "scan", geometry))
    concept = {"CodeValue": "85756007", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Tissue"}
    properties = {f"SegmentedProperty{key}CodeSequence": concept for key in ("Category", "Type")}
    segments = [
        {"labelID": n, "SegmentLabel": f"S{n}", "SegmentAlgorithmType": "MANUAL", **properties} for n in CLASSES
    ]
    metadata = {"SeriesNumber": "3", "InstanceNumber": "1", "segmentAttributes": [segments]}
    (tmp_path / "meta.json").write_text(json.dumps(metadata))
    run_tool(
        "itkimage2segimage", "--inputDICOMDirectory", tmp_path / "scan", "--inputMetadata", tmp_path / "meta.json",
        "--inputImageList", save_image(tmp_path / "a.nrrd", scan, make_labels()), "--outputDICOM", tmp_path / "seg.dcm",
    )  # fmt: skip
    labels, names = read_labels(tmp_path / "seg.dcm")
    assert np.array_equal(labels.array, make_labels())
    assert names == {1: "S1", 2: "S2"}


@pytest.mark.parametrize("geometry", ["axial", "oblique", "flipped"])
def test_plastimatch_structure_set_is_read(tmp_path, geometry):
    scan = read_image(save_scan(tmp_path / "scan", geometry))
    save_image(tmp_path / "masks" / "Gland.mha", scan, (make_labels() == 1).view(np.uint8))
    run_tool(
        "plastimatch", "convert", "--input", save_image(tmp_path / "a.mha", scan), "--input-prefix", tmp_path / "masks",
        "--output-dicom", tmp_path / "plan",
    )  # fmt: skip
    labels, names = read_labels(next((tmp_path / "plan").glob("rtss*")))
    assert list(names.values()) == ["Gland"]
    assert labels.same_grid(scan)
    assert compute_dice(labels.array, make_labels() == 1) > 0.995


def test_directory_of_exports_is_paired_by_uid(tmp_path):
    scans, site = {}, tmp_path / "site"
    for name, scan_directory, outline_directory in (
        ("a", "a", "a"),
        ("b", "b/study/MR", "b/study/RT"),
        ("c", "pool", "c"),
    ):
        save_scan(tmp_path / "new", "oblique", np.random.default_rng(ord(name)).integers(0, 99, SHAPE))
        scans[name] = read_image(tmp_path / "new")
        save_structure_set(site / outline_directory / "RS.dcm", PLAN, scans[name])
        shutil.copytree(tmp_path / "new", site / scan_directory, dirs_exist_ok=True)
    for path in save_scan(tmp_path / "other", "axial").iterdir():
        path.rename(site / "pool" / f"CT{path.name}")
    ExportedPhantom(site / "d", "sweep")
    cases = {files.name: read_case(files, ["prostate"])[0] for files in find_cases(site)}
    assert list(cases) == ["a", "b", "c", "d"]
    for name, scan in scans.items():
        assert np.array_equal(cases[name].image.array, scan.array)
        assert np.array_equal(cases[name].labels.array != 0, GLAND_MASK)
    assert np.array_equal(cases["d"].labels.array != 0, make_labels() == 1)

    shutil.rmtree(site / "b" / "study" / "MR")
    last_uid = scans["a"].source.slices[-1].uid
    next(path for path in (site / "a").iterdir() if pydicom.dcmread(path).SOPInstanceUID == last_uid).unlink()
    case_a, case_b, *_ = find_cases(site)
    assert "the scan that it refers to is not in" in case_b.problem
    with pytest.raises(InputError, match="1 of the slices that it refers to are missing"):
        read_case(case_a)


@pytest.mark.parametrize("neighbour", ["none", "other_planes", "other_patient", "same_planes"])
def test_anonymised_export_is_paired_by_frame_of_reference(tmp_path, neighbour):
    original = read_image(save_scan(tmp_path / "private" / "MR", "oblique"))
    patient = tmp_path / "site" / "p"
    path = save_structure_set(patient / "RT" / "RS.dcm", PLAN, original, PatientID="P7")
    scan = read_image(save_scan(patient / "MR", "oblique"))  # The same slices under new UIDs.
    if neighbour != "none":
        geometry, patient_id = {"other_planes": ("axial", "P7"), "other_patient": ("oblique", "P8")}.get(
            neighbour, ("oblique", "P7")
        )
        save_scan(patient / "ADC", geometry, make_labels(), PatientID=patient_id)
    (case_files,) = find_cases(tmp_path / "site")
    if neighbour == "same_planes":
        assert case_files.image is None
    else:
        case = read_case(case_files)[0]
        assert np.array_equal(case.image.array, scan.array)
        assert np.array_equal(case.labels.array != 0, GLAND_MASK)
        assert read_labels(path)[0].same_grid(scan)

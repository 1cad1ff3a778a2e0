"""NIfTI-1 and NIfTI-2. ITK rejects NIfTI-2 and slightly skewed axes, and ignores the scale of the sform."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from spaem.core.calibration import NO_SPACING_MESSAGE, NO_STEP_MESSAGE, SPACING_TOLERANCE, AlternativeSpacing
from spaem.core.errors import InputError
from spaem.core.image import CoordinateSystem, Image
from spaem.files.geometry import (
    LPS_TO_RAS,
    UNCALIBRATED_NOTE,
    UNCALIBRATED_SOURCE_MESSAGE,
    Geometry,
    get_volume_shape,
    open_decompressed,
    read_raw_values,
)
from spaem.files.read_errors import CORRUPT_FILE_MESSAGE, WRONG_FORMAT_MESSAGE, check_voxel_count

DESCRIPTION_FIELD = "descrip"
# The dtype and offset of each field in NIfTI-1, then in NIfTI-2. `quatern` is b, c and d, then the offsets.
_FIELD_LAYOUTS = {
    "sizeof_hdr": (("i4", 0), ("i4", 0)), "magic": (("S4", 344), ("S4", 4)), "dim": (("8i2", 40), ("8i8", 16)),
    "intent_code": (("i2", 68), ("i4", 504)), "datatype": (("i2", 70), ("i2", 12)), "bitpix": (("i2", 72), ("i2", 14)),
    "pixdim": (("8f4", 76), ("8f8", 104)), "vox_offset": (("f4", 108), ("i8", 168)),
    "scl": (("2f4", 112), ("2f8", 176)), "xyzt_units": (("u1", 123), ("i4", 500)),
    "descrip": (("S80", 148), ("S80", 240)), "qform_code": (("i2", 252), ("i4", 344)),
    "sform_code": (("i2", 254), ("i4", 348)), "quatern": (("6f4", 256), ("6f8", 352)),
    "srow": (("(3,4)f4", 280), ("(3,4)f8", 400)),
}  # fmt: skip
_HEADER_DTYPES = [
    np.dtype({"names": list(_FIELD_LAYOUTS), "formats": dtypes, "offsets": offsets, "itemsize": size})
    for version, size in enumerate((348, 540))
    for dtypes, offsets in [zip(*(layout[version] for layout in _FIELD_LAYOUTS.values()), strict=True)]
]
_TRANSFORM_FIELDS = ("pixdim", "xyzt_units", "qform_code", "sform_code", "quatern", "srow")
_DTYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
_COLOUR_COUNTS = {128: 3, 2304: 4}
_COMPLEX_TYPE_CODES = (32, 1792, 2048)
_CIFTI_INTENT_CODES = range(3000, 3100)
_MILLIMETRE_UNIT_CODE, _SCANNER_FORM_CODE = 2, 1
_TEMPLATE_FORM_CODES = (3, 4, 5)  # Talairach, MNI 152 and any other template.
_MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}
_MAX_SKEW = 1e-3  # The cosine between two axes above which a qform cannot represent them.


@dataclass(frozen=True, eq=False)
class NiftiTransforms:
    """A file's qform, sform and their codes, which NIfTI outputs repeat.

    `fields` are the header's values by name. `ijk_to_ras` is the (4, 4) form that was used, and `qform` the qform.
    """

    fields: dict[str, Any]
    ijk_to_ras: np.ndarray
    qform: np.ndarray

    @property
    def sform(self) -> np.ndarray:
        """(4, 4) in millimetres; `ijk_to_ras` if the file has no sform."""
        if not self.fields["sform_code"] > 0:
            return self.ijk_to_ras
        scale = _MILLIMETRES_PER_UNIT.get(int(self.fields["xyzt_units"]) & 7, 1)
        sform = np.vstack([np.multiply(self.fields["srow"], scale, dtype=float), [0, 0, 0, 1]])
        return sform if np.linalg.det(sform) else self.ijk_to_ras

    @property
    def coordinate_system(self) -> CoordinateSystem:
        qform_code, sform_code = int(self.fields["qform_code"]), int(self.fields["sform_code"])
        if qform_code <= 0 and sform_code <= 0:
            return CoordinateSystem.UNKNOWN
        # A qform in scanner coordinates beside an sform in a template's means that the voxels were not resampled.
        uses_sform = sform_code > 0 and np.allclose(self.ijk_to_ras, self.sform, atol=1e-3)
        if (sform_code if uses_sform else qform_code) in _TEMPLATE_FORM_CODES:
            return CoordinateSystem.TEMPLATE
        is_mirrored = qform_code > 0 and np.linalg.det(self.qform) * np.linalg.det(self.sform) < 0
        return CoordinateSystem.UNKNOWN if is_mirrored else CoordinateSystem.PATIENT

    def to_dict(self) -> dict[str, Any]:
        fields = {name: np.asarray(self.fields[name]).tolist() for name in _TRANSFORM_FIELDS}
        return {"fields": fields, "ijk_to_ras": self.ijk_to_ras.tolist(), "qform": self.qform.tolist()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["fields"], np.array(stored["ijk_to_ras"]), np.array(stored["qform"]))

    def attach_to(self, image: Image) -> Image:
        """Return `image` with these transforms and the file's slice order, if it lies on the grid of either form.

        Slicer reverses the slices of a left-handed grid.
        """
        candidates = (image, image.cropped(np.s_[::-1, :, :]))
        for candidate, form in itertools.product(candidates, (self.ijk_to_ras, self.qform, self.sform)):
            if candidate.same_grid(Image.from_ijk(candidate.array, form)):
                return replace(
                    candidate,
                    affine=self.ijk_to_ras[:, [2, 1, 0, 3]],
                    source=self,
                    coordinate_system=self.coordinate_system,
                )
        return image


def read_geometry(path: Path) -> Geometry:
    return _get_geometry(path, _read_header(path))


def read_volume(path: Path) -> tuple[np.ndarray, Geometry]:
    """Return the voxels as (k, j, i, component) with the header's scaling applied, and their geometry."""
    header = _read_header(path)
    geometry, type_code = _get_geometry(path, header), int(header["datatype"])
    if type_code in _COMPLEX_TYPE_CODES:
        raise InputError(f"{path}: its voxels are complex numbers; save their magnitude")
    if type_code not in _DTYPES and type_code not in _COLOUR_COUNTS:
        raise InputError(f"{path}: its voxels are NIfTI type {type_code}, which is not supported")
    dtype = np.dtype(_DTYPES.get(type_code, "u1")).newbyteorder(header.dtype["sizeof_hdr"].byteorder)
    shape, component_count, colour_count = geometry.shape, _count_components(header), _COLOUR_COUNTS.get(type_code, 1)
    offset = max(int(header["vox_offset"]), header.dtype.itemsize + 4)
    values = read_raw_values(path, offset, dtype, math.prod(shape) * component_count * colour_count)
    array = np.moveaxis(values.reshape(component_count, *shape, colour_count), 0, 3).reshape(*shape, -1)
    slope, intercept = np.nan_to_num(header["scl"], posinf=0, neginf=0).tolist()
    if slope and (slope, intercept) != (1, 0) and colour_count == 1:
        array = (array * np.float64(slope) + intercept).astype(np.float64 if array.dtype == "f8" else np.float32)
    return array, geometry


def encode_header(path: Path, image: Image, description: str = "") -> bytes:
    """Return the bytes before the voxels. NIfTI-2, which Slicer cannot open, is used only if an axis needs it."""
    needs_nifti2 = max(image.shape) > np.iinfo(np.int16).max
    header = np.zeros((), _HEADER_DTYPES[needs_nifti2])
    source, dtype = image.source, image.array.dtype
    if isinstance(source, NiftiTransforms) and np.allclose(source.ijk_to_ras, image.ijk_to_ras, rtol=0, atol=1e-6):
        transform_fields = source.fields
    else:
        transform_fields = _build_transform_fields(path, image)
    fields = transform_fields | {
        "sizeof_hdr": header.itemsize,
        "magic": b"n+2" if needs_nifti2 else b"n+1",
        "dim": [3, *image.shape[::-1], 1, 1, 1, 1],
        "datatype": next(code for code, name in _DTYPES.items() if dtype == name),
        "bitpix": 8 * dtype.itemsize,
        "vox_offset": header.itemsize + 4,
        "scl": [1, 0],
        "descrip": description.encode(),
    }
    for name, value in fields.items():
        header[name] = value
    content = header.tobytes() + bytes(4)
    return content[:8] + b"\r\n\x1a\n" + content[12:] if needs_nifti2 else content


def _read_header(path: Path) -> np.ndarray:
    with open_decompressed(path) as file:
        content = file.read(_HEADER_DTYPES[1].itemsize)
    for dtype in (*_HEADER_DTYPES, *(native.newbyteorder() for native in _HEADER_DTYPES)):
        if len(content) >= dtype.itemsize:
            header = np.frombuffer(content, dtype, 1)[0]
            if header["sizeof_hdr"] == dtype.itemsize:
                return header
    raise InputError(f"{path}: {WRONG_FORMAT_MESSAGE}")


def _count_components(header: np.ndarray) -> int:
    return int(header["dim"][5]) if header["dim"][0] >= 5 else 1


def _get_geometry(path: Path, header: np.ndarray) -> Geometry:
    if header["intent_code"] in _CIFTI_INTENT_CODES:
        raise InputError(f"{path}: is CIFTI surface data, not a volume")
    if not 1 <= header["dim"][0] <= 7:
        raise InputError(f"{path}: {CORRUPT_FILE_MESSAGE}")
    sizes = header["dim"][1 : header["dim"][0] + 1].tolist()
    shape = get_volume_shape(path, sizes[:4] + sizes[5:])
    check_voxel_count(path, shape, _count_components(header))
    unit_mm = _MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1)
    pixdim = np.abs(np.nan_to_num(header["pixdim"][1:4].astype(float), posinf=0, neginf=0))
    spacing = np.where(pixdim > 0, pixdim, 1)
    qform = _decode_qform(header, spacing) if header["qform_code"] > 0 else LPS_TO_RAS * [*spacing, 1]
    qform[:3] *= unit_mm
    ijk_to_ras, missing_spacing, alternatives = qform, "", []
    if header["sform_code"] > 0:
        sform = np.vstack([header["srow"] * np.float64(unit_mm), [0, 0, 0, 1]])
        if shape[0] == 1 and not sform[:3, 2].any():
            sform[:3, 2] = np.cross(sform[:3, 0], sform[:3, 1])
        if pixdim[: 3 if shape[0] > 1 else 2].all() and not _agrees_with_pixdim(sform, pixdim * unit_mm, shape):
            ijk_to_ras = sform
            alternatives.append(AlternativeSpacing("pixdim", (pixdim[::-1] * unit_mm).tolist()))
        elif _is_sform_preferred(header, sform):
            ijk_to_ras = sform
    elif not pixdim[:2].all():
        missing_spacing = NO_SPACING_MESSAGE
    elif shape[0] > 1 and not pixdim[2]:
        missing_spacing = NO_STEP_MESSAGE if header["qform_code"] else NO_SPACING_MESSAGE
    description = header["descrip"].item().decode(errors="replace")
    if description.startswith(UNCALIBRATED_NOTE):
        missing_spacing = UNCALIBRATED_SOURCE_MESSAGE
    transforms = NiftiTransforms({name: header[name].copy() for name in _TRANSFORM_FIELDS}, ijk_to_ras, qform)
    fields = {DESCRIPTION_FIELD: description}
    return Geometry(
        shape, ijk_to_ras, missing_spacing, transforms, fields, tuple(alternatives), transforms.coordinate_system
    )


def _is_sform_preferred(header: np.ndarray, sform: np.ndarray) -> bool:
    """Return True if the sform places the image. The rule is ITK's, so that coordinates are those that Slicer shows.

    ITK takes the qform unless the sform is in scanner coordinates or is the only form. A sheared sform, which ITK
    cannot represent, is kept because it alone gives the true volume, and so is one whose pixdim is missing.
    """
    if header["qform_code"] <= 0 or header["sform_code"] == _SCANNER_FORM_CODE or not header["pixdim"][1:4].all():
        return True
    return _is_skewed(sform[:3, :3] / np.linalg.norm(sform[:3, :3], axis=0))


def _is_skewed(directions: np.ndarray) -> bool:
    return bool(np.abs(directions.T @ directions - np.eye(3)).max() > _MAX_SKEW)


def _agrees_with_pixdim(sform: np.ndarray, pixdim: np.ndarray, shape: tuple[int, ...]) -> bool:
    axis_count = 3 if shape[0] > 1 else 2
    axes = sform[:3, :axis_count]
    # pixdim cannot state a shear, so it may hold either the lengths of the axes or the distance between slices.
    candidates = np.linalg.norm(axes, axis=0), np.abs(np.diag(np.linalg.qr(axes, mode="r")))
    return any(np.allclose(lengths, pixdim[:axis_count], rtol=SPACING_TOLERANCE, atol=0) for lengths in candidates)


def _decode_qform(header: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    vector = header["quatern"][:3].astype(float)
    scalar_squared = 1 - vector @ vector
    if scalar_squared < 1e-7:  # The standard's threshold: below it the rotation is taken to be 180 degrees.
        scalar, (b, c, d) = 0.0, vector / np.linalg.norm(vector)
    else:
        scalar, (b, c, d) = math.sqrt(scalar_squared), vector
    cross = np.array([[0, -d, c], [d, 0, -b], [-c, b, 0]])
    qform = np.eye(4)
    qform[:3, :3] = (np.eye(3) + 2 * scalar * cross + 2 * cross @ cross) * spacing
    qform[:3, 2] *= -1 if header["pixdim"][0] < 0 else 1
    qform[:3, 3] = header["quatern"][3:]
    return qform


def _build_transform_fields(path: Path, image: Image) -> dict[str, Any]:
    """Return the forms for a grid that is not a NIfTI file's. A grid derived from one keeps its two spaces."""
    spacing = image.spacing[::-1]
    qform = sform = image.ijk_to_ras
    qform_code = sform_code = _SCANNER_FORM_CODE
    source = image.source
    if isinstance(source, NiftiTransforms) and (source.fields["qform_code"] or source.fields["sform_code"]):
        qform_code, sform_code = source.fields["qform_code"], source.fields["sform_code"]
        ijk_to_source_ijk = np.linalg.solve(source.ijk_to_ras, image.ijk_to_ras)
        qform, sform = (
            form if np.allclose(np.linalg.norm(form[:3, :3], axis=0), spacing, rtol=SPACING_TOLERANCE) else qform
            for form in (source.qform @ ijk_to_source_ijk, source.sform @ ijk_to_source_ijk)
        )
    directions = qform[:3, :3] / np.linalg.norm(qform[:3, :3], axis=0)
    if _is_skewed(directions):
        if not isinstance(source, NiftiTransforms):
            raise InputError(f"{path}: the image's axes are sheared, which Slicer cannot read from NIfTI; write .nrrd")
        qform_code, sform_code = 0, sform_code or _SCANNER_FORM_CODE
    handedness = np.sign(np.linalg.det(directions))
    return {
        "pixdim": [handedness, *spacing, 0, 0, 0, 0],
        "xyzt_units": _MILLIMETRE_UNIT_CODE,
        "qform_code": qform_code,
        "sform_code": sform_code,
        "quatern": [*_compute_quaternion_vector(directions * [1, 1, handedness]), *qform[:3, 3]],
        "srow": sform[:3],
    }


def _compute_quaternion_vector(rotation: np.ndarray) -> np.ndarray:
    """Return (b, c, d) of the unit quaternion with a >= 0: the leading eigenvector of Bar-Itzhack's matrix."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotation
    lower_triangle = [
        [xx - yy - zz, 0, 0, 0],
        [xy + yx, yy - xx - zz, 0, 0],
        [xz + zx, yz + zy, zz - xx - yy, 0],
        [zy - yz, xz - zx, yx - xy, xx + yy + zz],
    ]
    quaternion = np.linalg.eigh(np.array(lower_triangle))[1][:, -1]
    return quaternion[:3] * (-1 if quaternion[3] < 0 else 1)

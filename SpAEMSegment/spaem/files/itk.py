"""Reading through SimpleITK, with the checks that it lacks: it substitutes defaults for missing voxels and spacing."""

import locale
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from spaem.core.calibration import NO_SPACING_MESSAGE, NO_STEP_MESSAGE
from spaem.core.errors import InputError
from spaem.core.image import CoordinateSystem
from spaem.files.geometry import LPS_TO_RAS, UNCALIBRATED_NOTE, UNCALIBRATED_SOURCE_MESSAGE, Geometry, get_volume_shape
from spaem.files.names import FORMATS, get_image_suffix
from spaem.files.read_errors import CORRUPT_FILE_MESSAGE, check_voxel_count

if TYPE_CHECKING:
    from SimpleITK import ImageFileReader

RASTER_FORMATS = ("PNG", "JPEG", "TIFF")
NOTES_FIELD = "ITK_FileNotes"
_MAX_HEADER_BYTES = 2**16
_MILLIMETRE_UNITS = {"", "mm", "millimeter", "millimeters", "millimetre", "millimetres"}
_TIME_UNITS = {
    "s", "ms", "us", "sec", "msec", "second", "seconds", "millisecond", "milliseconds", "min", "frame", "frames",
}  # fmt: skip
_SPACING_FIELDS = {"space directions", "spacings", "elementspacing", "elementsize"}
_ORIENTATION_FIELDS = {"space", "transformmatrix", "orientation", "rotation", "anatomicalorientation"}
_DOMAIN_KINDS = ("domain", "space", "time", "none", "???")
_JPEG_START_OF_SCAN, _JPEG_END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


@contextmanager
def open_reader(path: Path, image_format: str) -> Iterator["ImageFileReader"]:
    """Yield a reader that has read only the header of `path`, and found it within the size limit."""
    import SimpleITK

    with _provide_utf8_name(path) as file_name:
        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO(f"{image_format}ImageIO")
        reader.SetFileName(file_name)
        try:
            reader.ReadImageInformation()
        except RuntimeError as error:
            if image_format == "Nrrd" and _is_cine_loop(_read_text_header(path)):
                cause = "is a cine loop, whose third axis is not a length"
                raise InputError(f"{path}: {cause}; save it as a volume") from error
            raise
        check_voxel_count(path, reader.GetSize(), reader.GetNumberOfComponents())
        yield reader


def read_geometry(path: Path) -> Geometry:
    with open_reader(path, FORMATS[get_image_suffix(path)]) as reader:
        return _get_geometry(path, reader)


def read_volume(path: Path) -> tuple[np.ndarray, Geometry]:
    """Return the voxels as (k, j, i, component), and their geometry."""
    image_format = FORMATS[get_image_suffix(path)]
    with open_reader(path, image_format) as reader:
        geometry = _get_geometry(path, reader)
        if image_format == "JPEG" and _JPEG_END_OF_IMAGE not in path.read_bytes().rpartition(_JPEG_START_OF_SCAN)[2]:
            raise InputError(f"{path}: {CORRUPT_FILE_MESSAGE}")
        array = read_voxels(reader)
    if image_format == "Meta":
        _check_metaimage_stream(path, array)
    return array, geometry


def read_voxels(reader: "ImageFileReader") -> np.ndarray:
    """Return the voxels as (k, j, i, component)."""
    import SimpleITK

    shape = (*(*reader.GetSize(), 1, 1)[2::-1], reader.GetNumberOfComponents())
    return SimpleITK.GetArrayFromImage(reader.Execute()).reshape(shape)


def read_dicom_slices(paths: Sequence[Path]) -> np.ndarray:
    """Return (k, j, i, component) in the first file's dtype. It opens each file less often than `open_reader`."""
    import SimpleITK

    with ExitStack() as stack:
        reader = SimpleITK.ImageSeriesReader()
        reader.SetImageIO("GDCMImageIO")
        reader.SetSpacingWarningRelThreshold(np.inf)  # `dicom.stack` computes the geometry.
        reader.SetFileNames([stack.enter_context(_provide_utf8_name(path)) for path in paths])
        volume = reader.Execute()
    return SimpleITK.GetArrayFromImage(volume).reshape(len(paths), volume.GetHeight(), volume.GetWidth(), -1)


def get_data_file(path: Path) -> Path:
    """Return the file that holds the voxels: `path` itself, unless it is a detached header."""
    header = _read_text_header(path) if get_image_suffix(path) in (".mhd", ".nhdr") else {}
    data_file = path.parent / (header.get("elementdatafile") or header.get("data file") or path.name)
    return data_file if data_file.is_file() else path


@contextmanager
def _provide_utf8_name(path: Path) -> Iterator[str]:
    """Yield a UTF-8 name for `path`, through a symbolic link if needed. ITK aborts the process on any other."""
    file_name = str(path)
    if sys.platform == "win32" and not file_name.isascii():
        with suppress(locale.Error):  # The C runtime decodes names in the locale's code page.
            locale.setlocale(locale.LC_CTYPE, ".UTF-8")
    with ExitStack() as stack:
        if os.fsencode(file_name) != file_name.encode(errors="replace"):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            file_name = str(directory / f"linked{get_image_suffix(path)}")
            Path(file_name).symlink_to(path.absolute())
            if (data_file := get_data_file(path)) != path:
                (directory / data_file.name).symlink_to(data_file.absolute())
        yield file_name


def _read_text_header(path: Path) -> dict[str, str]:
    """Return the standard NRRD or MetaImage fields by lower-case name. ITK does not report which were present."""
    with path.open("rb") as file:
        content = file.read(_MAX_HEADER_BYTES)
    match = re.match(rb"(?s).*?(\n\r?\n|\nElementDataFile[^\n]*|$)", content)
    text = match[0].decode(errors="surrogateescape") if match else ""
    return {name.lower(): value.strip() for name, value in re.findall(r"(?m)^(\w[\w ]*?)(?:: | ?= ?)(.*)$", text)}


def _is_cine_loop(header: dict[str, str]) -> bool:
    has_list_axis = header.get("kinds", "").split()[2:] in (["time"], ["list"])
    has_time_space = header.get("space", "").lower().endswith(("time", "st"))
    return header.get("dimension") == "3" and (has_list_axis or has_time_space)


def _get_geometry(path: Path, reader: "ImageFileReader") -> Geometry:
    shape, image_format = get_volume_shape(path, reader.GetSize()), FORMATS[get_image_suffix(path)]
    if image_format in RASTER_FORMATS:  # Any resolution in the file is that of a display or a printer.
        cause = f"a {image_format} file does not say how large its pixels are in the patient"
        return Geometry(shape, LPS_TO_RAS, cause, coordinate_system=CoordinateSystem.UNKNOWN)
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.isascii()}
    dimension = reader.GetDimension()
    axis_count = min(dimension, 3)
    axes = np.reshape(reader.GetDirection(), (dimension, -1)) * reader.GetSpacing()
    ijk_to_lps = np.eye(4)
    ijk_to_lps[:axis_count, :axis_count] = axes[:axis_count, :axis_count]
    ijk_to_lps[:axis_count, 3] = reader.GetOrigin()[:axis_count]
    header = _read_text_header(path)
    is_marked = fields.get(NOTES_FIELD) == UNCALIBRATED_NOTE
    missing_spacing = UNCALIBRATED_SOURCE_MESSAGE if is_marked else _find_missing_spacing(header, shape[0])
    system = CoordinateSystem.UNKNOWN if _ORIENTATION_FIELDS.isdisjoint(header) else CoordinateSystem.PATIENT
    return Geometry(shape, LPS_TO_RAS @ ijk_to_lps, missing_spacing, fields=fields, coordinate_system=system)


def _find_missing_spacing(header: dict[str, str], frame_count: int) -> str:
    """Return why the header gives no length in millimetres for some axis, or ""."""
    if _SPACING_FIELDS.isdisjoint(header):
        return NO_SPACING_MESSAGE
    units = re.findall(r'"([^"]*)"', header.get("space units", header.get("units", "")).lower())
    if other_units := set(units) - _MILLIMETRE_UNITS - _TIME_UNITS:
        return f"the file measures in {min(other_units)}, not in millimetres"
    # A colour axis has no spacing, and the spacing across a single frame is not used.
    kinds = header.get("kinds", "").lower().split()
    colour_axes = [axis for axis, kind in enumerate(kinds) if kind not in _DOMAIN_KINDS]
    axis_count = 3 if frame_count > 1 else 2

    def select_spatial(values: list[str]) -> list[str]:
        return [value for axis, value in enumerate(values) if axis not in colour_axes][:axis_count]

    units = units[:axis_count] if "space units" in header else select_spatial(units)
    time_axes = {axis for axis, unit in enumerate(units) if unit in _TIME_UNITS}
    time_axes |= {axis for axis, kind in enumerate(select_spatial(kinds)) if kind == "time"}
    if "elementspacing" in header:
        values = select_spatial(header["elementspacing"].split())
        unknown_axes = {axis for axis, value in enumerate(values) if not float(value)}
    else:
        text = header.get("spacings") or re.sub(r"\(.*?\)", "vector", header.get("space directions", ""))
        values = select_spatial(text.lower().split())
        unknown_axes = {axis for axis, value in enumerate(values) if value in ("nan", "none", "0")}
    if time_axes - {2}:
        return "an axis of its frames is a time, not a length"
    if unknown_axes - {2}:
        return NO_SPACING_MESSAGE
    if time_axes:
        return f"{NO_STEP_MESSAGE}: its third axis is a time"
    if unknown_axes:
        return NO_STEP_MESSAGE
    if frame_count > 1 and any(name.startswith("seq_frame") for name in header):  # Written by the PLUS toolkit.
        return "the frames are a recorded sequence, not a reconstructed volume"
    return ""


def _check_metaimage_stream(path: Path, array: np.ndarray) -> None:
    """Raise `InputError` if the compressed voxels are truncated or corrupt, which ITK does not report."""
    if _read_text_header(path).get("compresseddata", "").lower() != "true":
        return
    data_file = get_data_file(path)
    content = data_file.read_bytes()
    if content[-4:] == zlib.adler32(array.data).to_bytes(4):
        return  # The stream's checksum matches. It cannot if ITK swapped the byte order.
    start = content.index(b"\n", content.index(b"ElementDataFile")) + 1 if data_file == path else 0
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
    for offset in range(start, len(content), 2**16):
        decompressor.decompress(content[offset : offset + 2**16])
    if not decompressor.eof:
        raise InputError(f"{path}: {CORRUPT_FILE_MESSAGE}")

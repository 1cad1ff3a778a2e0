"""Reading an image from any supported file or DICOM directory, with the calibration of its spacing."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from spaem.core.calibration import SPACING_TOLERANCE, Calibration, format_spacing, lacks_only_step
from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.image import Image, SpacingSource
from spaem.files import dicom, itk, mgh, nifti
from spaem.files.geometry import Geometry
from spaem.files.names import FORMATS, UNSUPPORTED_FORMATS, get_image_suffix
from spaem.files.read_errors import translate_read_errors
from spaem.files.spacing import apply_spacing

_SUPPORTED_FORMAT_NAMES = "NRRD, NIfTI, MetaImage, MGH, DICOM, PNG, JPEG or TIFF"
_HEADER_SOURCES = (SpacingSource.HEADER,) * 3
_DEFAULT_SOURCES = (SpacingSource.DEFAULT,) * 3


class _VolumeReader(Protocol):
    def read_geometry(self, path: Path) -> Geometry: ...
    def read_volume(self, path: Path) -> tuple[np.ndarray, Geometry]: ...


def read_image(
    path: Path | str, spacing: Sequence[float] | None = None, pane: int | None = None, series: str | None = None
) -> Image:
    """Return the image in a file or a DICOM directory. Colour is converted to grey.

    `spacing`, in millimetres along i, j and k, replaces the file's. An ultrasound frame is black outside one of the
    panes that it declares: `pane`, counted from 0 in reading order, or else the first that is not frozen. `series`
    selects among the DICOM series in a directory, by number, UID or description.
    """
    path = Path(path)
    if _is_dicom(path):
        return apply_spacing(dicom.read_series(path, series=series).get_image(pane), spacing)
    if pane:
        raise InputError(f"{path}: has no pane {pane + 1}; only DICOM declares panes")
    image, components, _ = read_components(path)
    return apply_spacing(convert_to_grey(image, components), spacing)


def read_panes(path: Path | str) -> list[Image]:
    """Return each pane that the frames declare, in reading order, cropped and at its own spacing."""
    return dicom.read_series(Path(path)).get_pane_images() if _is_dicom(Path(path)) else [read_image(path)]


def get_split_screen_flags(image: Image) -> tuple[Flag, ...]:
    """Return the flag for an image that is one of several panes, for use when the user has not selected one."""
    source = image.source
    if not isinstance(source, dicom.DicomSource) or source.pane_count == 1:
        return ()
    count, number = source.pane_count, source.pane_index + 1
    message = f"Of the {count} pictures on the screen, number {number} in reading order was measured."
    return (Flag(FlagCode.SPLIT_SCREEN, message),)


def read_components(path: Path) -> tuple[Image, np.ndarray, dict[str, str]]:
    """Return the first component as an image, all components as (k, j, i, component), and the header's fields."""
    if _is_dicom(path):
        image = dicom.read_series(path).get_image()
        return image, image.array[..., None], {}
    with translate_read_errors(path):
        array, geometry = _get_reader(path).read_volume(path)
    return geometry.create_image(array[..., 0], str(path)), array, geometry.fields


def convert_to_grey(image: Image, components: np.ndarray) -> Image:
    """Return `image` with the luminance of its (k, j, i, component) `components`."""
    component_count = components.shape[3]
    is_raster = FORMATS.get(get_image_suffix(Path(image.name))) in itk.RASTER_FORMATS
    if component_count == 1 or (component_count == 2 and is_raster):  # The second component is then opacity.
        return image
    if component_count not in (3, 4):
        raise InputError(f"{image.name}: holds {component_count} values per voxel; save the one to use separately")
    return image.with_array(Image.from_ijk(components, image.ijk_to_ras, image.name).array)


def align_companion(companion: Image, original: Image, respaced: Image) -> Image:
    """Return `companion`, a mask or channel of `original`, moved with it to `respaced`, its grid at a stated spacing.

    A file with no geometry, such as a mask saved as PNG, takes the grid whose shape it has.
    """
    if companion.uncalibrated and companion.shape == respaced.shape:
        return replace(respaced, array=companion.array, name=companion.name)
    if companion.uncalibrated and not original.uncalibrated:
        cause = f"cannot be placed on {respaced.name}, whose size differs: {companion.uncalibrated}"
        raise InputError(f"{companion.name}: {cause}")
    companion = _align_nifti_spaces(companion, original)
    # A companion that was drawn after the spacing had been corrected is already in position.
    if respaced is original or np.allclose(companion.spacing, respaced.spacing, rtol=1e-3):
        return companion
    affine = respaced.affine @ np.linalg.solve(original.affine, companion.affine)
    return replace(
        companion, affine=affine, uncalibrated=respaced.uncalibrated, spacing_sources=respaced.spacing_sources
    )


def list_source_files(path: Path) -> list[Path]:
    """Return every file that reading `path` opens."""
    with translate_read_errors(path):
        return dicom.find_dicom_files(path) if path.is_dir() else sorted({path, itk.get_data_file(path)})


def find_loaded_calibration(files: Iterable[Path | str], spacing: Sequence[float]) -> Calibration:
    """Return the calibration of a volume that another program loaded from `files` and holds at `spacing` (i, j, k).

    A spacing that differs from a plain file's was entered by the user. DICOM loaders also make up spacings, such as
    a step from a cine loop's frame time, so there a difference is a problem. The problem never names a file.
    """
    paths = [path for path in map(Path, dict.fromkeys(files)) if path.is_file()]
    if not paths:
        return Calibration("", _HEADER_SOURCES)
    try:
        with translate_read_errors(paths[0]):
            if dicom.is_dicom(paths[0]):
                return _find_dicom_calibration(paths, spacing)
            if get_image_suffix(paths[0]) not in FORMATS:
                return Calibration("", _HEADER_SOURCES)
            return _find_file_calibration(paths, spacing)
    except InputError as error:
        cause = next((str(error).removeprefix(f"{path}: ") for path in paths if str(error).startswith(f"{path}: ")), "")
        return Calibration(cause or "its files cannot be read", _DEFAULT_SOURCES)


def _is_dicom(path: Path) -> bool:
    with translate_read_errors(path):
        return path.is_dir() or dicom.is_dicom(path)


def _get_reader(path: Path) -> _VolumeReader:
    suffix = get_image_suffix(path)
    if suffix in UNSUPPORTED_FORMATS:
        cause = f"is {UNSUPPORTED_FORMATS[suffix]}, which is not supported"
        raise InputError(f"{path}: {cause}; save it as {_SUPPORTED_FORMAT_NAMES}")
    if suffix not in FORMATS:
        raise InputError(f"{path}: not a supported format: {_SUPPORTED_FORMAT_NAMES}")
    readers: dict[str, _VolumeReader] = {"Nifti": nifti, "MGH": mgh}
    return readers.get(FORMATS[suffix], itk)


def _align_nifti_spaces(companion: Image, original: Image) -> Image:
    """Return `companion` in the space of `original`, if it is in the space of a NIfTI sform that is not used.

    Programs that follow the sform write their masks in its space, which can differ from that of the qform.
    """
    sform_grids = [_get_sform_grid(image) for image in (companion, original)]
    if companion.same_grid(original) or not sform_grids[0].same_grid(sform_grids[1]):
        return companion
    return replace(companion, affine=original.affine)


def _get_sform_grid(image: Image) -> Image:
    transforms = image.source
    if isinstance(transforms, nifti.NiftiTransforms) and np.allclose(transforms.ijk_to_ras, image.ijk_to_ras):
        return Image.from_ijk(image.array, transforms.sform)
    return image


def _find_file_calibration(paths: list[Path], spacing: Sequence[float]) -> Calibration:
    path, image_format = paths[0], FORMATS[get_image_suffix(paths[0])]
    geometry = _get_reader(path).read_geometry(path)
    shape = (len(paths), *geometry.shape[1:]) if geometry.shape[0] == 1 else geometry.shape
    image = geometry.create_image(np.broadcast_to(False, shape), str(path))
    file_spacings = [image.spacing[::-1]]
    if isinstance(geometry.source, nifti.NiftiTransforms):  # Slicer takes pixdim where it differs from the sform.
        file_spacings.append(np.abs(geometry.source.fields["pixdim"][1:4]))
    if image_format in itk.RASTER_FORMATS:  # Slicer takes the display resolution.
        with itk.open_reader(path, image_format) as reader:
            file_spacings.append(np.array((*reader.GetSpacing(), 1)[:3]))
    is_unchanged = np.asarray(np.isclose(spacing, file_spacings, rtol=1e-4).any(axis=0))
    if is_unchanged.all():
        return Calibration(image.uncalibrated, image.spacing_sources, image.coordinate_system, image.series_type)
    if is_unchanged[:2].all():
        image = apply_spacing(image, spacing[2:])
    else:
        image = apply_spacing(image, spacing[:2] if is_unchanged[2] else spacing)
    return Calibration(image.uncalibrated, image.spacing_sources, image.coordinate_system, image.series_type)


def _find_dicom_calibration(paths: list[Path], spacing: Sequence[float]) -> Calibration:
    image = dicom.read_series(paths[0], paths).get_image()
    file_spacing = image.spacing[::-1][: 3 if image.shape[0] > 1 else 2]
    is_preserved = np.isclose(file_spacing, spacing[: len(file_spacing)], rtol=SPACING_TOLERANCE)
    if lacks_only_step(image.uncalibrated) and not is_preserved[:2].all():
        problem = f"the file states no step, and its pixels of {format_spacing(file_spacing[:2])} were lost on loading"
        return Calibration(problem, _DEFAULT_SOURCES)
    if image.uncalibrated or is_preserved.all():
        return Calibration(image.uncalibrated, image.spacing_sources, image.coordinate_system, image.series_type)
    return Calibration(f"the file states {format_spacing(file_spacing)}, which was lost on loading", _DEFAULT_SOURCES)

"""Staging the files that are derived from a case's segmentation: thumbnails, DICOM and optional outputs."""

from collections.abc import Callable, Sequence
from pathlib import Path

from spaem.batch import bids
from spaem.batch.layout import DICOM_DIRECTORY, OutputPaths
from spaem.batch.records import CaseRecord
from spaem.batch.rows import ResultRow
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files.export import DicomExport
from spaem.files.names import derive_output_paths, get_image_suffix, get_stem
from spaem.files.ownership import is_spaem_output
from spaem.files.writing import OutputTransaction, stage_results
from spaem.measure import Report
from spaem.pipeline import CaseResult

BIDS_OUTPUT = "bids"
"""A name in `BatchTask.outputs`, beside those of the method's optional outputs."""
_THUMBNAIL_SIZE = 160


def get_output_directory_name(output_name: str) -> str:
    return output_name.removeprefix("save-")


def stage_thumbnails(
    transaction: OutputTransaction, output_paths: OutputPaths, views: Sequence[tuple[Image, Image]], report: Report
) -> None:
    """`views` has a scan and its labels: one such tuple, or two for a pair."""
    from spaem.pictures import get_class_colour, png_bytes, render_slice_strip, three_views
    from spaem.pictures.report import render_stills

    image, labels = views[0]
    colours = {
        structure.value: get_class_colour(index)
        for index, structure in enumerate(report.structures)
        if structure.value is not None
    }
    if report.tissue:
        thumbnail, overlay = render_slice_strip(image, labels, colours, _THUMBNAIL_SIZE)
        transaction.write_bytes(output_paths.overlay, png_bytes(overlay))
    elif report.views:
        thumbnail = render_stills(report, views, _THUMBNAIL_SIZE * 3 // 2, colours)
    else:
        thumbnail = three_views(image, labels, size=_THUMBNAIL_SIZE, colours=colours, redact=True)
    transaction.write_bytes(output_paths.thumbnail, png_bytes(thumbnail))


def stage_export(
    transaction: OutputTransaction,
    output_paths: OutputPaths,
    previous: CaseRecord | None,
    create_export: Callable[[], DicomExport],
) -> tuple[tuple[str, ...], ResultRow]:
    """Replace the case's DICOM export. Returns its file names and its cells; a scan not from DICOM gets a note."""
    try:
        export = create_export()
    except InputError as error:
        export = DicomExport({}, f"No DICOM is written: {error}.")
    directory = output_paths.dicom_directory
    stage_results(transaction, export.get_contents(directory), is_user_specified=False)
    names = tuple(name.as_posix() for name in export.files)
    for name in (previous.dicom_files if previous else None) or ():
        if name not in names and is_spaem_output(directory / name):
            transaction.remove(directory / name)
    return names, {"dicom": f"{DICOM_DIRECTORY}/{directory.name}" if names else None, "note": export.note}


def stage_optional_outputs(
    transaction: OutputTransaction,
    output_paths: OutputPaths,
    previous: CaseRecord | None,
    output_names: Sequence[str],
    result: CaseResult,
    report: Report,
) -> tuple[str, ...]:
    """Replace the files of `output_names`, omitting any that the case cannot have. Returns their relative paths."""
    directory, suffix = output_paths.directory, get_image_suffix(output_paths.segmentation).removeprefix(".seg")
    contents: dict[Path, Image | bytes] = {}
    for name in output_names:
        if name == BIDS_OUTPUT:
            files = bids.build_case_files(result.job, result.fit, report)
            contents |= {directory / path: content for path, content in files.items()}
        elif (output := result.method.optional_outputs[name]).is_available(result.fit):
            segmentations = output_paths.list_segmentations("".join(report.views[1:]))
            for segmentation, view in zip(segmentations, result.views, strict=True):
                path = directory / get_output_directory_name(name) / f"{get_stem(segmentation)}{suffix}"
                contents.update(derive_output_paths(path, output.get_images(view.fit)))
    previous_paths = release_optional_outputs(transaction, directory, previous) if previous else []
    for path in contents:
        transaction.stage(path, is_user_specified=path in previous_paths)
    stage_results(transaction, contents)
    for path in previous_paths:
        if path not in contents:
            transaction.remove(path)
    return tuple(path.relative_to(directory).as_posix() for path in contents)


def release_optional_outputs(transaction: OutputTransaction, directory: Path, record: CaseRecord) -> list[Path]:
    """Return the optional outputs in `record` for replacement or removal, after keeping a copy of any edited image."""
    paths = [directory / name for name in record.output_files]
    for path in paths:
        if record.format_version > 1 and get_image_suffix(path) and path.exists() and not is_spaem_output(path):
            transaction.keep_copy(path)
    return paths

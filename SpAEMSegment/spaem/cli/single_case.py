"""What `segment` and `tissue` share: running one case, and writing all of its files or none."""

import argparse
from pathlib import Path

from spaem.cli.console import print_report, show_progress
from spaem.cli.options import add_spacing, parse_settings
from spaem.core.calibration import NO_STEP_MESSAGE
from spaem.core.errors import Flag, FlagCode, InputError
from spaem.core.image import Image
from spaem.files import read_prior
from spaem.files.dicom import DicomSource
from spaem.files.dicom.identity import format_identity
from spaem.files.export import DicomExport
from spaem.files.images import list_source_files
from spaem.files.names import derive_output_paths
from spaem.files.stills import get_second_output_path
from spaem.files.writing import (
    IMAGE_SUFFIXES,
    LABEL_SUFFIXES,
    OutputTransaction,
    check_output,
    stage_labels,
    stage_results,
)
from spaem.measure import Report
from spaem.pipeline import CaseResult, Job, Method, run_job

_STEP_REMEDY = "Give the distance between frames with --step MM."
_REMEDIES: dict[str, str] = {
    FlagCode.UNCALIBRATED: "Give the pixel size in mm with --spacing WIDTH HEIGHT, and any step as a third number.",
    FlagCode.SPLIT_SCREEN: "Choose another with --pane. If a still shows the two views, give it as --sagittal too.",
}
_PAIR_REMEDIES: dict[str, str] = {
    FlagCode.UNCALIBRATED: "Give the size of each still's pixels with --spacing WIDTH HEIGHT and --sagittal-spacing.",
    FlagCode.SPLIT_SCREEN: "Choose another with --pane or --sagittal-pane.",
    FlagCode.SAME_VIEW: "--view states the view of the first picture.",
}
_SWAPPED_NOTE = "The first picture was taken for the sagittal one: --view transverse overrules that."


def add_outputs(parser: argparse.ArgumentParser, method: Method) -> None:
    add_spacing(parser)
    group = parser.add_argument_group("output")
    group.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT",
        help="a labelmap (.nrrd, .nii.gz, .nii, .mha) or a Slicer segmentation (.seg.nrrd)",
    )  # fmt: skip
    group.add_argument("--report", type=Path, metavar="HTML", help="a one-page report")
    group.add_argument(
        "--identify", action="store_true", help="name the scan, and its patient and study, in the report"
    )
    group.add_argument(
        "--dicom", type=Path, metavar="DIR", help="for a DICOM scan: a SEG, an RTSTRUCT and an SR, in the scan's study"
    )
    for name, output in method.optional_outputs.items():
        group.add_argument(f"--{name}", dest=f"output.{name}", type=Path, metavar="FILE", help=output.summary)


def run_case(arguments: argparse.Namespace, method: Method, job: Job) -> int:
    settings = parse_settings(arguments, method.settings)
    input_paths = [*job.get_source_files(), *(list_source_files(arguments.prior) if arguments.prior else [])]
    optional_paths = {name: path for name in method.optional_outputs if (path := getattr(arguments, f"output.{name}"))}
    _check_outputs(arguments, optional_paths, input_paths)
    prior = read_prior(arguments.prior) if arguments.prior else None
    with show_progress(arguments) as progress:
        result = run_job(method, job, settings, prior, progress, for_dicom=bool(arguments.dicom))
    labels = [view.fit.labels() for view in result.views]
    report = result.create_report(labels)
    export = result.create_dicom_export(labels, report) if arguments.dicom else DicomExport({})

    with OutputTransaction(input_paths) as transaction:
        for path, view, view_labels in zip(
            _list_view_paths(arguments.output, report), result.views, labels, strict=True
        ):
            provenance, is_user_specified = view.build_provenance(report), path == arguments.output
            stage_labels(
                transaction,
                path,
                view_labels,
                view.fit.classes,
                provenance,
                view.has_prompts,
                is_user_specified=is_user_specified,
            )
        if arguments.report:
            transaction.stage(arguments.report)
            transaction.write_bytes(arguments.report, _render_report(result, labels, report, arguments.identify))
        for name, path in optional_paths.items():  # One at a time, since each may be several times the scan's size.
            _stage_optional_output(transaction, result, report, name, path)
        stage_results(transaction, export.get_contents(arguments.dicom), is_user_specified=False)

    notes = [_SWAPPED_NOTE if report.details.get("swapped") else "", job.psa_note, export.note]
    notes += [_get_remedy(flag, is_pair=bool(report.views)) for flag in report.flags]
    notes = list(dict.fromkeys(filter(None, notes)))
    data = report.to_dict() | {"outputs": transaction.paths, "notes": notes}
    print_report(arguments, data, "\n".join([report.to_text(), *notes]))
    return 0


def _check_outputs(arguments: argparse.Namespace, optional_paths: dict[str, Path], input_paths: list[Path]) -> None:
    """Refuse an unusable output name before the work starts."""
    check_output(arguments.output, input_paths, LABEL_SUFFIXES)
    for path in optional_paths.values():
        check_output(path, input_paths, IMAGE_SUFFIXES)
    if arguments.report:
        check_output(arguments.report, input_paths, [".html", ".htm"])
    if arguments.dicom and arguments.dicom.is_file():
        raise InputError(f"{arguments.dicom}: is a file; name a directory")


def _list_view_paths(path: Path, report: Report) -> list[Path]:
    """Return `path` and, for a pair, the name that is derived from it for the second view."""
    return [path, *(get_second_output_path(path, view) for view in report.views[1:])]


def _stage_optional_output(
    transaction: OutputTransaction, result: CaseResult, report: Report, name: str, named_path: Path
) -> None:
    images: dict[Path, Image] = {}
    for path, view in zip(_list_view_paths(named_path, report), result.views, strict=True):
        images.update(derive_output_paths(path, result.method.optional_outputs[name].get_images(view.fit)))
    for path in images:
        transaction.stage(path, is_user_specified=path == named_path)
    stage_results(transaction, images)


def _render_report(result: CaseResult, labels: list[Image], report: Report, is_identified: bool) -> bytes:
    from spaem.pictures import report_page

    source = result.image.source
    identity = format_identity(source.study if isinstance(source, DicomSource) else {}) if is_identified else None
    page = report_page(
        report,
        result.image,
        labels[0],
        identity=identity,
        axes=result.method.get_axes(result.fit),
        defaults=result.method.settings().to_dict(),
        second=(result.second.image, labels[1]) if result.second else None,
    )
    return page.encode(errors="replace")


def _get_remedy(flag: Flag, is_pair: bool) -> str:
    """Return the sentence that names the option which resolves `flag`, or ""."""
    if flag.code == FlagCode.UNCALIBRATED and NO_STEP_MESSAGE in flag.message:
        return _STEP_REMEDY
    return (_PAIR_REMEDIES if is_pair else _REMEDIES).get(flag.code, "")

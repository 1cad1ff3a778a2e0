"""`spaem batch`: one method on a whole cohort."""

import argparse
from pathlib import Path

from spaem.batch import find_jobs, run_batch
from spaem.batch.case_outputs import BIDS_OUTPUT, get_output_directory_name
from spaem.cli.console import add_console_arguments, print_report, show_progress
from spaem.cli.options import add_prior, add_series, add_settings, add_spacing, get_specified_settings, parse_settings
from spaem.files import read_prior
from spaem.files.writing import LABEL_SUFFIXES, WriteError
from spaem.pipeline import InputType, Method, get_method, list_methods

EXIT_SOME_CASES_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="method", required=True)
    for method in list_methods():
        _add_method_arguments(subparsers.add_parser(method.command, help=method.summary), method)


def run(arguments: argparse.Namespace) -> int:
    settings_class = get_method(arguments.method).settings
    settings = parse_settings(arguments, settings_class)
    contrasts = get_specified_settings(arguments, settings_class).get("contrast", ())
    jobs = find_jobs(
        arguments.method, arguments.source, arguments.output, contrasts, arguments.boxes, arguments.psa,
        arguments.spacing, series=arguments.series, ages=arguments.ages,
    )  # fmt: skip
    prior = read_prior(arguments.prior) if arguments.prior else None
    with show_progress(arguments, log_delay_seconds=0) as progress:
        result = run_batch(
            arguments.method, jobs, arguments.output, settings, prior, suffix=f".{arguments.format}",
            dicom=arguments.dicom, outputs=arguments.outputs or (), workers=arguments.workers, progress=progress,
        )  # fmt: skip
    print_report(arguments, result.to_dict(), result.to_text())
    if result.write_errors:
        raise WriteError(result.write_errors[0])
    return EXIT_SOME_CASES_FAILED if result.failed else 0


def _add_method_arguments(parser: argparse.ArgumentParser, method: Method) -> None:
    parser.add_argument(
        "source", type=Path, metavar="DIR", help="a directory of scans or subjects (BIDS too), or a CSV file of cases"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT_DIR",
        help="receives a segmentation for each case, results.csv and outlines.html; run again to resume",
    )  # fmt: skip
    parser.add_argument(
        "--format", choices=[suffix[1:] for suffix in LABEL_SUFFIXES], default="seg.nrrd",
        help="the format of the segmentations (default seg.nrrd)",
    )  # fmt: skip
    parser.add_argument(
        "--dicom", action="store_true", help="also write each DICOM case's SEG, RTSTRUCT and SR, in OUT_DIR/dicom"
    )
    for name, output in method.optional_outputs.items():
        help_text = f"also write, in OUT_DIR/{get_output_directory_name(name)}, {output.summary}"
        parser.add_argument(f"--{name}", dest="outputs", action="append_const", const=name, help=help_text)
    parser.set_defaults(boxes=None, psa=None, ages=None)
    if InputType.CHANNELS in method.input_types:
        help_text = "for scans with BIDS names: make OUT_DIR a BIDS derivatives dataset"
        parser.add_argument("--bids", dest="outputs", action="append_const", const=BIDS_OUTPUT, help=help_text)
        help_text = "ages in years by case: case,age; by default from a BIDS participants.tsv"
        parser.add_argument("--ages", type=Path, metavar="AGES.csv", help=help_text)
    if InputType.BOX in method.input_types:
        parser.add_argument("--boxes", type=Path, metavar="BOXES.csv", help="boxes by case: case,r0,a0,s0,r1,a1,s1")
    if InputType.PSA in method.input_types:
        parser.add_argument("--psa", type=Path, metavar="PSA.csv", help="serum PSA in ng/mL by case: case,psa")
    parser.add_argument("-j", "--workers", type=int, metavar="N", help="the number of cores to use (default all)")
    add_series(parser)
    add_prior(parser, method.default_prior)
    add_spacing(parser)
    add_console_arguments(parser)
    add_settings(parser, method.settings)

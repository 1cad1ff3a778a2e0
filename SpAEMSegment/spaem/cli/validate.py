"""`spaem validate`: score each case with a prior built without it."""

import argparse
from dataclasses import replace
from pathlib import Path

from spaem.cli.console import print_report, show_progress
from spaem.cli.options import add_settings, parse_settings
from spaem.cli.training_cases import add_cases, read_cases
from spaem.core.errors import InputError
from spaem.files import check_output, find_cases, read_boxes, write_table
from spaem.outline import OutlineSettings
from spaem.prior import Box, Case, PriorSettings
from spaem.validation import ValidationSettings, validate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cases(parser, "needed unless they lie beside the labels")
    parser.add_argument("--boxes", type=Path, metavar="BOXES.csv", help="a box for each case: case,r0,a0,s0,r1,a1,s1")
    parser.add_argument("-o", "--output", type=Path, metavar="SCORES.csv", help="also write each case's scores")
    add_settings(parser, ValidationSettings, "validation")
    add_settings(parser, OutlineSettings, "settings of the outline")
    reserved_names = {*ValidationSettings.options(), *OutlineSettings.options()}
    add_settings(parser, PriorSettings, "settings of the prior", reserved_names)


def run(arguments: argparse.Namespace) -> int:
    prior_settings = parse_settings(arguments, PriorSettings)
    settings, validation = parse_settings(arguments, OutlineSettings), parse_settings(arguments, ValidationSettings)
    if arguments.output:
        check_output(arguments.output, filter(None, [arguments.boxes]), [".csv"])
    cases, _ = read_cases(arguments, find_cases(arguments.labels, arguments.images))
    if any(case.image is None for case in cases):
        raise InputError(f"{arguments.labels}: validation needs the scans too; give their directory with --images")
    if arguments.boxes:
        cases = _add_boxes(cases, arguments.boxes)
    with show_progress(arguments) as progress:
        result = validate(cases, prior_settings, settings, validation, progress)
    if arguments.output:
        write_table(arguments.output, result.to_rows())
    print_report(arguments, result.to_dict(), result.to_text())
    return 0


def _add_boxes(cases: list[Case], path: Path) -> list[Case]:
    corners = read_boxes(path, [case.name for case in cases])
    boxed_cases = []
    for case in cases:
        if case.name not in corners:
            raise InputError(f"{path}: has no box for {case.name}")
        try:
            boxed_cases.append(replace(case, box=Box.from_corners(corners[case.name][:3], corners[case.name][3:])))
        except InputError as error:
            raise InputError(f"{path}: {case.name}: {error}") from error
    return boxed_cases

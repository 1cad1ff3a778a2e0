"""`spaem experiments`: the paper's figures 2, 4, 5 and 6."""

import argparse
import json
from pathlib import Path

from spaem.cli.console import print_report, show_progress
from spaem.cli.options import add_settings, parse_settings
from spaem.cli.training_cases import add_cases, read_cases
from spaem.core.errors import InputError
from spaem.experiments import ExperimentSettings, compute_results, format_summary, render_plots
from spaem.files import find_cases
from spaem.files.writing import write_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cases(parser, "without any cases, phantoms are scored", is_optional=True)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="receives results.json and an SVG of each plot"
    )
    add_settings(parser, ExperimentSettings)


def run(arguments: argparse.Namespace) -> int:
    settings = parse_settings(arguments, ExperimentSettings)
    if arguments.images and not arguments.labels:
        raise InputError(f"{arguments.images}: the scans need their labels too; give that directory first")
    if arguments.output.is_file():
        raise InputError(f"{arguments.output}: is a file; name a directory")
    cases = read_cases(arguments, find_cases(arguments.labels, arguments.images))[0] if arguments.labels else None
    with show_progress(arguments) as progress:
        results = compute_results(cases, settings, progress)
    contents = {f"{name}.svg": svg.encode() for name, svg in render_plots(results).items()}
    write_directory(arguments.output, contents | {"results.json": json.dumps(results.to_dict(), indent=2).encode()})
    print_report(
        arguments, results.to_dict(), f"{format_summary(results)}\n\nThe plots and numbers are in {arguments.output}"
    )
    return 0

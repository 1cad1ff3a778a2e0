"""`spaem prior`: build a prior from outlined cases."""

import argparse
from pathlib import Path

from spaem.cli.console import print_report, show_progress
from spaem.cli.options import add_settings, parse_settings
from spaem.cli.training_cases import add_cases, read_cases
from spaem.files import check_output, find_cases
from spaem.files.names import derive_output_paths
from spaem.files.writing import IMAGE_SUFFIXES, OutputTransaction, stage_results
from spaem.prior import PriorSettings, build_prior


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cases(parser, "with them the prior also learns what the boundary looks like")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PRIOR.npz")
    parser.add_argument(
        "--volumes", type=Path, metavar="FILE",
        help="also write the probability volume; with several classes, each has its name put before the extension",
    )  # fmt: skip
    parser.add_argument(
        "--name", type=_parse_class_name, action="append", default=[], metavar="VALUE=NAME",
        help="name a label, as in 1=Prostate; segmentations bring their own names",
    )  # fmt: skip
    add_settings(parser, PriorSettings)


def run(arguments: argparse.Namespace) -> int:
    settings = parse_settings(arguments, PriorSettings)
    case_files = find_cases(arguments.labels, arguments.images)
    input_paths = [path for files in case_files for path in (files.labels, files.image) if path]
    check_output(arguments.output, input_paths, [".npz"])
    if arguments.volumes:
        check_output(arguments.volumes, input_paths, IMAGE_SUFFIXES)
    cases, names = read_cases(arguments, case_files)
    with show_progress(arguments) as progress:
        prior = build_prior(cases, settings, names | dict(arguments.name), progress)

    with OutputTransaction(input_paths) as transaction:
        transaction.write_bytes(arguments.output, prior.to_bytes())
        if arguments.volumes:
            volumes_by_name = {prior.classes[value]: volume for value, volume in prior.volumes().items()}
            volumes = dict(derive_output_paths(arguments.volumes, volumes_by_name))
            stage_results(transaction, volumes, is_user_specified=len(volumes) == 1)

    data = {
        "cases": prior.cases,
        "classes": prior.classes,
        "learned": prior.learned,
        "alpha": prior.alpha,
        "settings": settings.to_dict(),
        "outputs": transaction.paths,
    }
    lines = [
        f"Cases: {prior.cases}",
        f"Classes: {', '.join(f'{value} {name}' for value, name in prior.classes.items())}",
        f"Boundary model: {'learned from the images' if prior.learned else 'none'}",
    ]
    if prior.alpha is not None:
        lines.append(f"Default α: {prior.alpha:.3g}")
    print_report(arguments, data, "\n".join(lines))
    return 0


def _parse_class_name(text: str) -> tuple[int, str]:
    value, _, name = text.partition("=")
    if not (value.isdecimal() and name):
        raise argparse.ArgumentTypeError(f"write a label value and its name, as in 1=Prostate, not {text!r}")
    return int(value), name

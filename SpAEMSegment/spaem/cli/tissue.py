"""`spaem tissue`: classify brain tissue."""

import argparse
from pathlib import Path

from spaem.cli.options import add_prior, add_segments, add_series, add_settings
from spaem.cli.single_case import add_outputs, run_case
from spaem.core.errors import InputError
from spaem.files.names import get_stem
from spaem.pipeline import Job
from spaem.pipeline.tissue import METHOD


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="IMAGE", help="one or more channels; results lie on the first's grid"
    )
    add_series(parser, is_multichannel=True)
    parser.add_argument("--mask", type=Path, help="the brain, wherever it is not zero; by default it is found")
    add_segments(parser, "the mask")
    parser.add_argument(
        "--lesions", type=Path, metavar="MASK", help="kept out of the fit, and counted as --lesion-class"
    )
    add_prior(parser, METHOD.default_prior)
    add_outputs(parser, METHOD)
    add_settings(parser, METHOD.settings)


def run(arguments: argparse.Namespace) -> int:
    images, series = tuple(arguments.images), tuple(arguments.series)
    if len(images) == 1:  # One directory can hold all the channels.
        images *= max(1, len(series))
    if series and len(series) != len(images):
        raise InputError(f"give one --series for each of the {len(images)} images, not {len(series)}")
    job = Job(
        get_stem(images[0]),
        images,
        mask=arguments.mask,
        spacing=arguments.spacing,
        lesions=arguments.lesions,
        mask_segments=tuple(arguments.segment),
        series=series,
    )
    return run_case(arguments, METHOD, job)

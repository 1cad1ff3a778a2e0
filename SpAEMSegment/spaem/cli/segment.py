"""`spaem segment`: outline an organ with SpAEM."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from spaem.cli.options import SpacingAction, add_prior, add_series, add_settings, parse_finite_number
from spaem.cli.single_case import add_outputs, run_case
from spaem.core.errors import InputError
from spaem.files import read_points
from spaem.files.names import get_stem
from spaem.files.tables import format_psa_limit_note, is_psa_limit
from spaem.pipeline import Job
from spaem.pipeline.exam import resolve_exam
from spaem.pipeline.outline import METHOD


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "image", type=Path, metavar="IMAGE", help="an image file, or a DICOM directory with a series or two stills"
    )
    add_series(parser)
    add_prior(parser, METHOD.default_prior)
    _add_view_options(parser, "")
    parser.add_argument("--psa", type=parse_psa, metavar="NG_ML", help="serum PSA, for the PSA density")
    pair_group = parser.add_argument_group(
        "a volume from two stills",
        "IMAGE is the transverse one; --view states its view if they are not recognised. "
        "The second's labels go beside OUT, with its view put before the extension.",
    )
    pair_group.add_argument(
        "--sagittal", type=Path, metavar="STILL", help="the sagittal still; with the options below, by default IMAGE"
    )
    _add_view_options(pair_group, "sagittal-")
    pair_group.add_argument(
        "--sagittal-spacing", type=parse_finite_number, nargs="+", action=SpacingAction, metavar="MM",
        help="its true pixel width and height; a still that has none of its own takes --spacing",
    )  # fmt: skip
    add_outputs(parser, METHOD)
    add_settings(parser, METHOD.settings)


def parse_psa(text: str) -> float | str:
    """Return the value in ng/mL, or `text` if it is a limit such as <0.1."""
    return text if is_psa_limit(text) else parse_finite_number(text)


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.series) > 1:
        raise InputError("segment takes one --series")
    job = replace(_create_view_job(arguments, arguments.image, ""), series=tuple(arguments.series))
    if isinstance(arguments.psa, str):
        job = replace(job, psa_note=format_psa_limit_note(arguments.psa))
    else:
        job = replace(job, psa=arguments.psa)
    if not arguments.sagittal:
        job = resolve_exam(job, "name the transverse one as IMAGE and the sagittal one with --sagittal")
    second_path = arguments.sagittal or (job.second or job).images[0]
    second = _create_view_job(arguments, second_path, "sagittal_")
    has_second_options = second != Job(second.name, second.images, points=[])
    if arguments.sagittal or has_second_options:
        job = replace(job, second=second)
    return run_case(arguments, METHOD, job)


def _add_view_options(parser: argparse._ActionsContainer, prefix: str) -> None:
    """Add the options that each still of a pair has separately."""

    def add_option(name: str, help_text: str, **keywords: Any) -> None:
        parser.add_argument(f"--{prefix}{name}", help=f"as --{name}" if prefix else help_text, **keywords)

    add_option(
        "box", "two opposite corners of a box around the organ, in RAS millimetres",
        type=parse_finite_number, nargs=6, metavar=("R0", "A0", "S0", "R1", "A1", "S1"),
    )  # fmt: skip
    add_option(
        "point", "a point on the true boundary, through which the outline is made to pass; repeat for several",
        type=parse_finite_number, nargs=3, action="append", default=[], metavar=("R", "A", "S"),
    )  # fmt: skip
    add_option("points", "such points, as a Slicer .mrk.json or a CSV file", type=Path, metavar="FILE")
    add_option(
        "pane", "the pane of a split screen, from 1 in reading order; by default both of a still if they are the "
        "two views, or else the first that is not frozen", type=int, metavar="N",
    )  # fmt: skip
    add_option("frame", "the one frame of a cine loop to use, from 1", type=int, metavar="N")


def _create_view_job(arguments: argparse.Namespace, image_path: Path, prefix: str) -> Job:
    box, points, points_path, spacing, pane_number, frame_number = (
        getattr(arguments, prefix + name) for name in ("box", "point", "points", "spacing", "pane", "frame")
    )
    return Job(
        get_stem(image_path),
        (image_path,),
        box=box,
        points=points + (read_points(points_path).tolist() if points_path else []),
        spacing=spacing,
        pane=None if pane_number is None else pane_number - 1,
        frame=None if frame_number is None else frame_number - 1,
    )

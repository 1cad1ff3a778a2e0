"""What `prior`, `validate` and `experiments` share: reading a directory of outlined cases."""

import argparse
import sys
from pathlib import Path

from spaem.cli.options import add_segments, add_spacing
from spaem.core.errors import InputError
from spaem.core.execution import parallel_map
from spaem.files import CaseFiles, match_labels, read_case
from spaem.prior import Case
from spaem.prior.cases import describe_duplicates


def add_cases(parser: argparse.ArgumentParser, images_help: str, is_optional: bool = False) -> None:
    parser.add_argument(
        "labels", type=Path, nargs="?" if is_optional else None, metavar="LABELS_DIR",
        help="a labelmap or segmentation for each case, or DICOM exports with their RTSTRUCT or SEG",
    )  # fmt: skip
    parser.add_argument("--images", type=Path, metavar="DIR", help=f"the scans, paired by file name; {images_help}")
    parser.add_argument("--skip-unusable", action="store_true", help="leave out cases that cannot be used, and go on")
    add_segments(parser)
    add_spacing(parser, "for the files that state none")


def read_cases(arguments: argparse.Namespace, case_files: list[CaseFiles]) -> tuple[list[Case], dict[int, str]]:
    """Return the usable cases with one label value for each structure, and the structures' names."""

    def try_read_case(files: CaseFiles) -> tuple[Case, dict[int, str]] | str:
        try:
            return read_case(files, arguments.segment, arguments.spacing)
        except InputError as error:
            return str(error)

    results = parallel_map(try_read_case, case_files)
    problems = [result for result in results if isinstance(result, str)]
    usable = [result for result in results if not isinstance(result, str)]
    duplicates = describe_duplicates([case for case, _ in usable])
    problems += duplicates.values()
    usable = [result for index, result in enumerate(usable) if index not in duplicates]
    if not usable:
        raise InputError(problems[0])
    if problems and not arguments.skip_unusable:
        raise InputError(
            f"{problems[0]} ({len(problems)} of {len(case_files)} cases unusable; --skip-unusable leaves them out)"
        )
    for problem in problems:
        print(f"Left out {problem}", file=sys.stderr)
    return match_labels([case for case, _ in usable], [names for _, names in usable])

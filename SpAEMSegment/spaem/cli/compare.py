"""`spaem compare`: score a result against a reference."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from spaem.cli.console import print_report
from spaem.cli.options import add_segments, add_spacing
from spaem.core.image import Image
from spaem.files import dicom, read_labels
from spaem.files.cases import map_reference_values, map_values_by_name, remap_labels
from spaem.files.images import align_companion
from spaem.files.spacing import apply_spacing
from spaem.measure import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "result", type=Path, metavar="RESULT", help="a labelmap, a Slicer segmentation, a DICOM SEG or an RTSTRUCT"
    )
    parser.add_argument("reference", type=Path, metavar="REFERENCE", help="the same, on any grid")
    add_segments(parser)
    add_spacing(parser, "applies to both files")
    parser.add_argument("--swap-apex-base", action="store_true", help="the apex lies towards the scan's superior end")


def run(arguments: argparse.Namespace) -> int:
    # A structure set has no grid, so it is rasterised on that of the other file.
    if _is_structure_set(arguments.result) and not _is_structure_set(arguments.reference):
        reference, reference_names = read_labels(arguments.reference, arguments.segment)
        result, result_names = _read_labels_on_grid(arguments.result, (), reference)
    else:
        result, result_names = read_labels(arguments.result)
        reference, reference_names = _read_labels_on_grid(arguments.reference, arguments.segment, result)
    result, reference = apply_spacing(result, arguments.spacing), apply_spacing(reference, arguments.spacing)
    if result.uncalibrated and result.shape == reference.shape:
        result = align_companion(result, reference, reference)
    value_map = (map_values_by_name if arguments.segment else map_reference_values)(reference_names, result_names)
    reference = remap_labels(align_companion(reference, result, result), value_map)
    axes = result.to_canonical().directions * [-1, 1, 1] if arguments.swap_apex_base else None
    comparison = compare(result, reference, axes)
    print_report(arguments, comparison.to_dict(), comparison.to_text())
    return 0


def _is_structure_set(path: Path) -> bool:
    header = dicom.read_outlines_header(path)
    return header is not None and header.get("Modality") == "RTSTRUCT"


def _read_labels_on_grid(path: Path, segments: Sequence[str], grid: Image) -> tuple[Image, dict[int, str]]:
    if not _is_structure_set(path) or grid.uncalibrated:
        return read_labels(path, segments)
    return read_labels(path, segments, grid, whole=True)

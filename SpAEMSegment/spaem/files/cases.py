"""Training cases in directories: pairing labelmaps with images, and giving each structure one label value."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image, get_label_values
from spaem.files import dicom
from spaem.files.images import align_companion, read_image
from spaem.files.labels import read_labels
from spaem.files.names import (
    FORMATS,
    LABEL_WORDS,
    get_image_suffix,
    get_stem,
    has_label_name,
    list_visible_entries,
    split_words,
)
from spaem.files.read_errors import translate_read_errors
from spaem.files.spacing import apply_training_spacing

if TYPE_CHECKING:
    from spaem.prior import Case

_IMAGE_WORDS = frozenset({"image", "img", "volume", "vol", "scan", "us", "trus", "mr", "mri", "t1", "t1w", "t2", "t2w"})
_NNUNET_FIRST_CHANNEL = "0000"


@dataclass(frozen=True)
class CaseFiles:
    """The paths of one case. `problem` says why their names make it unusable, or is empty.

    With DICOM outlines, `image` may be any one file of the series.
    """

    name: str
    labels: Path
    image: Path | None = None
    problem: str = ""


def list_scans(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the scans in `directory`, and its subdirectories. It is a scan itself if it holds a DICOM series."""
    with translate_read_errors(directory):
        entries = list_visible_entries(directory)
        files = [entry for entry in entries if get_image_suffix(entry) not in ("", ".dcm") and not entry.is_dir()]
        dicom_scans = dicom.group_into_scans(directory, dicom.filter_dicom_files(entries))
        return files + dicom_scans, [entry for entry in entries if entry.is_dir()]


def match_images_by_name(labelmaps: Iterable[Path], images: Collection[Path]) -> dict[Path, list[Path]]:
    """Return, for each of `labelmaps`, the images whose names match best. Exactly one is an unambiguous match."""

    def get_key(path: Path, ignored_words: frozenset[str]) -> tuple[str, ...]:
        return tuple(word for word in split_words(get_stem(path)) if word not in ignored_words)

    matches: dict[Path, list[Path]] = {path: [] for path in labelmaps}
    for ignored_words in (frozenset(), LABEL_WORDS, LABEL_WORDS | _IMAGE_WORDS):
        images_by_key = defaultdict(list)
        for image in images:
            images_by_key[get_key(image, ignored_words)].append(image)
        for path, closer_matches in matches.items():
            key = get_key(path, ignored_words)
            matches[path] = closer_matches or images_by_key[key] or images_by_key[*key, _NNUNET_FIRST_CHANNEL]
    return matches


def exclude_labelmaps(scans: Sequence[Path]) -> list[Path]:
    """Return `scans` without segmentations. A word such as GT may be initials, so it counts only beside an image."""
    matches = match_images_by_name(filter(has_label_name, scans), [path for path in scans if not has_label_name(path)])
    return [path for path in scans if get_image_suffix(path) != ".seg.nrrd" and not matches.get(path)]


def find_cases(labels_dir: Path | str, images_dir: Path | str | None = None) -> list[CaseFiles]:
    """Return a case for each labelmap, without reading any. Images may lie beside labelmaps whose names mark them.

    In a directory with no labelmap, there is a case for each DICOM segmentation or structure set at any depth.
    """
    labels_directory, images_directory = Path(labels_dir), None if images_dir is None else Path(images_dir)
    labelmaps = _list_scans_and_series(labels_directory)
    is_all_dicom = all(
        path.is_dir() or get_image_suffix(path) not in FORMATS or dicom.is_dicom(path) for path in labelmaps
    )
    if is_all_dicom and (dicom_cases := _find_dicom_cases(labels_directory, images_directory)):
        return dicom_cases
    marked_paths = [path for path in labelmaps if has_label_name(path)]
    unmarked_paths = [path for path in labelmaps if not has_label_name(path)]
    is_one_directory = images_directory is not None and images_directory.resolve() == labels_directory.resolve()
    images = None if images_directory is None else _list_scans_and_series(images_directory)
    if is_one_directory or (images is None and any(match_images_by_name(marked_paths, unmarked_paths).values())):
        labelmaps, images = marked_paths, unmarked_paths
    if not labelmaps:
        example = ", named like case1_seg.nii.gz beside case1.nii.gz" if is_one_directory else ""
        raise InputError(f"{labels_directory}: holds no labelmaps{example}")
    if images is None:
        cases = [CaseFiles(get_stem(path), path) for path in labelmaps]
    else:
        matches = match_images_by_name(labelmaps, exclude_labelmaps(images))
        cases = [_create_case_files(path, matches[path], images_directory or labels_directory) for path in labelmaps]
    name_counts = Counter(split_words(case.name) for case in cases)
    return [
        replace(case, problem=f"{case.labels}: another labelmap is also for {case.name}; keep one")
        if name_counts[split_words(case.name)] > 1
        else case
        for case in cases
    ]


def read_case(
    files: CaseFiles, segments: Sequence[str] = (), spacing: Sequence[float] | None = None
) -> tuple["Case", dict[int, str]]:
    """Return the case and the names of its labels. `spacing` (mm) applies where the files have none."""
    if files.problem:
        raise InputError(files.problem)
    if files.image is None:
        labels, names = read_labels(files.labels, segments)
        return create_validated_case(files.name, apply_training_spacing(labels, spacing), None), names
    outlines_header = dicom.read_outlines_header(files.labels)
    with translate_read_errors(files.image):
        if outlines_header and dicom.is_dicom(files.image):
            original = dicom.read_scan_containing(outlines_header, files.image)
        else:
            original = read_image(files.image)
    image = apply_training_spacing(original, spacing)
    labels, names = read_labels(files.labels, segments, image)
    return create_validated_case(files.name, align_companion(labels, original, image), image), names


def create_validated_case(name: str, labels: Image, image: Image | None) -> "Case":
    """Return a `Case`, or raise an `InputError` that says why it cannot be used."""
    from spaem.prior import Case, case_problem  # Reading a scan must not pay for importing the methods.

    for volume in (image, labels):
        if volume is not None and volume.uncalibrated:
            raise InputError(f"{volume.name}: state the spacing: {volume.uncalibrated}")
    case = Case(name, labels, image)
    if problem := case_problem(case):
        raise InputError(f"{labels.name}: {problem}")
    return case


def match_labels(cases: Sequence["Case"], names: Sequence[Mapping[int, str]]) -> tuple[list["Case"], dict[int, str]]:
    """Return the cases with one value for each structure, and the structures' names. `names` has an entry per case.

    Segments with the same name are the same structure. So are single labels, whatever their values: 1 or 255.
    """
    values_by_case = [get_label_values(case.labels).astype(int).tolist() for case in cases]
    named_values = [
        (case_names[value], value)
        for case_names, values in zip(names, values_by_case, strict=True)
        for value in values
        if value in case_names
    ]
    if all(len(values) <= 1 for values in values_by_case):
        counts = Counter(itertools.chain.from_iterable(values_by_case))
        common_value = min(counts, key=lambda value: (-counts[value], value), default=1)
        classes = {common_value: statistics.mode(name for name, _ in named_values)} if named_values else {}
        value_maps = [dict.fromkeys(values, common_value) for values in values_by_case]
    else:
        classes = {}
        for (name, value), _ in Counter(named_values).most_common():
            if split_words(name) not in map(split_words, classes.values()):
                classes[next(candidate for candidate in itertools.count(value) if candidate not in classes)] = name
        value_maps = [map_values_by_name(case_names, classes) for case_names in names]
    matched_cases = [
        replace(case, labels=remap_labels(case.labels, value_map))
        for case, value_map in zip(cases, value_maps, strict=True)
    ]
    return matched_cases, dict(sorted(classes.items()))


def map_values_by_name(names: Mapping[int, str], target_names: Mapping[int, str]) -> dict[int, int]:
    """Map each value in `names` to that of its name in `target_names`, or to a new one. Empty if they share no name."""
    target_values = {split_words(name): value for value, name in target_names.items()}
    if target_values.keys().isdisjoint(map(split_words, names.values())):
        return {}
    unused_values = itertools.count(max(target_names) + 1)
    return {value: target_values.get(split_words(name)) or next(unused_values) for value, name in names.items()}


def map_reference_values(names: Mapping[int, str], classes: Mapping[int, str]) -> dict[int, int]:
    """As `map_values_by_name`, for a reference. If that has all `classes`, its other segments map to 0."""
    value_map = map_values_by_name(names, classes)
    has_all_classes = set(classes) <= set(value_map.values())
    return {old: new if new in classes or not has_all_classes else 0 for old, new in value_map.items()}


def remap_labels(labels: Image, value_map: Mapping[int, int]) -> Image:
    if all(old == new for old, new in value_map.items()):
        return labels
    array = labels.array.astype(np.promote_types(labels.array.dtype, np.min_scalar_type(max(value_map.values()))))
    for old, new in value_map.items():
        array[labels.array == old] = new
    return labels.with_array(array)


def _find_dicom_cases(directory: Path, images_directory: Path | None) -> list[CaseFiles]:
    """Pair each SEG or RTSTRUCT with its scan by UID or, if the scans have been converted since, by name."""
    with translate_read_errors(directory):
        pairings = dicom.find_outline_pairings(directory, images_directory)
    unpaired_paths = [pairing.outline_path for pairing in pairings if not pairing.scan_path]
    images = exclude_labelmaps(_list_scans_and_series(images_directory)) if images_directory and unpaired_paths else []
    name_matches = match_images_by_name(unpaired_paths, images)
    requires_scans = images_directory is not None or any(pairing.scan_path for pairing in pairings)
    names = _build_unique_names([pairing.outline_path for pairing in pairings], directory)
    cases = []
    for pairing, name in zip(pairings, names, strict=True):
        candidates = [pairing.scan_path] if pairing.scan_path else name_matches[pairing.outline_path]
        problem = pairing.problem
        if not problem and requires_scans and len(candidates) != 1:
            problem = f"{pairing.outline_path}: the scan that it refers to is not in {images_directory or directory}"
        cases.append(CaseFiles(name, pairing.outline_path, next(iter(candidates), None), problem))
    return cases


def _build_unique_names(paths: Sequence[Path], root: Path) -> list[str]:
    """Name each of `paths` by the shortest start of its path below `root` that no other shares."""
    all_parts = [(*path.relative_to(root).parent.parts, get_stem(path)) for path in paths]
    prefix_counts = Counter(parts[:depth] for parts in all_parts for depth in range(1, len(parts) + 1))
    return [
        "_".join(next((parts[:depth] for depth in range(1, len(parts)) if prefix_counts[parts[:depth]] == 1), parts))
        for parts in all_parts
    ]


def _list_scans_and_series(directory: Path) -> list[Path]:
    scans, subdirectories = list_scans(directory)
    return scans + [subdirectory for subdirectory in subdirectories if dicom.list_series_files(subdirectory)]


def _create_case_files(labelmap: Path, images: list[Path], images_directory: Path) -> CaseFiles:
    if len(images) == 1:
        return CaseFiles(get_stem(images[0]), labelmap, images[0])
    image_names = " and ".join(path.name for path in images)
    cause = f"{image_names} both match it" if images else f"no image in {images_directory} matches it"
    return CaseFiles(get_stem(labelmap), labelmap, problem=f"{labelmap}: {cause}")

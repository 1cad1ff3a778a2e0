"""Grouping the files of a directory that is not BIDS into brains, each with its channels and masks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from spaem.files.cases import exclude_labelmaps
from spaem.files.names import (
    CONTRAST_WORDS,
    LABEL_WORDS,
    get_stem,
    has_label_name,
    infer_contrast_from_name,
    split_words,
)
from spaem.pipeline import Job

type _SubjectKey = tuple[str, ...]

_LESION_WORDS = {"lesion", "lesions"}
_MASK_WORDS = {"mask", "brainmask"}
_NON_SUBJECT_WORDS = {*CONTRAST_WORDS, *LABEL_WORDS, *_LESION_WORDS, "brain", "desc"}
_CONTRAST_SUFFIX = re.compile(rf"(?i)[\s_.-]+({'|'.join(CONTRAST_WORDS)})$")


def find_brain_jobs(
    scans: Sequence[Path], shared_masks: Sequence[Path], contrasts: Sequence[str], is_subject_directory: bool
) -> Iterator[Job]:
    """Yield a job for each image of `contrasts[0]` or of no stated contrast, and a failed one for any other subject."""
    images, masks, lesion_masks = _classify_files(scans, is_subject_directory)
    references = [path for path in images if _get_contrast(path) == contrasts[0]]
    has_one_reference = is_subject_directory and len(references) == 1
    images_by_subject = _group_by_subject(images)
    mask_groups = _group_by_subject([*masks, *shared_masks]), _group_by_subject(lesion_masks)
    # A mask that names no subject belongs to the only one.
    has_one_subject = is_subject_directory or len(images_by_subject) == 1
    reported_subjects = set(map(_get_subject, references))
    for path in images:
        contrast, subject, name = _get_contrast(path), _get_subject(path), _CONTRAST_SUFFIX.sub("", get_stem(path))
        if contrast != contrasts[0] and (contrast or (references and path.parent.name == "anat")):
            if subject not in reported_subjects and not (is_subject_directory and references):
                reported_subjects.add(subject)
                problem = f"{path}: has no {contrasts[0]} image; --contrast chooses the channels"
                yield Job(name, (path,), problem=problem)
            continue
        channels, problem = [path], ""
        for other_contrast in contrasts[1:]:
            candidates = images if has_one_reference else images_by_subject[subject]
            matches = [candidate for candidate in candidates if _get_contrast(candidate) == other_contrast]
            channels += matches[:1]
            if len(matches) != 1:
                problem = f"{path}: has {len(matches) or 'no'} {other_contrast} images beside it, and needs one"
        selected_masks: list[Path | None] = []
        for group in mask_groups:
            matches = group[subject] or (group[()] if has_one_subject else [])
            selected_masks.append(matches[0] if matches else None)
            if len(matches) > 1:
                cause = f"{matches[0].name} and {matches[1].name} may both be its mask"
                problem = f"{path}: {cause}; list the cases in a CSV file"
        mask, lesions = selected_masks
        yield Job(name, tuple(channels), tuple(contrasts), mask, problem=problem, lesions=lesions)


def _classify_files(scans: Sequence[Path], is_subject_directory: bool) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the images, the brain masks and the lesion masks among `scans`."""
    lesion_masks = [path for path in scans if _has_word(path, _LESION_WORDS) and not _get_contrast(path)]
    masks = [path for path in scans if _has_word(path, _MASK_WORDS) and path not in lesion_masks]
    images = [path for path in exclude_labelmaps(scans) if path not in lesion_masks]
    subjects = {_get_subject(path) for path in images if not has_label_name(path)}
    images = [
        path
        for path in images
        if not has_label_name(path) or not (is_subject_directory or path in masks or _get_subject(path) in subjects)
    ]
    return images, masks, lesion_masks


def _group_by_subject(paths: Iterable[Path]) -> dict[_SubjectKey, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[_get_subject(path)].append(path)
    return groups


def _has_word(path: Path, words: set[str]) -> bool:
    return not words.isdisjoint(split_words(get_stem(path)))


def _get_contrast(path: Path) -> str:
    return infer_contrast_from_name(get_stem(path))


def _get_subject(path: Path) -> _SubjectKey:
    return tuple(word for word in split_words(get_stem(path)) if word not in _NON_SUBJECT_WORDS)

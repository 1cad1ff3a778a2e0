"""The outlined cases that a prior is built from."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from spaem.core.errors import InputError
from spaem.core.image import Image, find_bounding_region, get_label_values
from spaem.model.box import Box

MAX_CLASSES = 32


@dataclass(frozen=True, eq=False)
class Case:
    """An outlined scan. In validation, `box` simulates the user's box around the organ."""

    name: str
    labels: Image
    image: Image | None = None
    box: Box | None = None


def compute_image_digest(image: Image) -> tuple:
    """Return a value that is equal for two copies of an image."""
    geometry = (image.affine.round(3) + 0).ravel().tolist()
    return image.shape, *geometry, zlib.crc32(np.ascontiguousarray(image.array).data)


def compute_case_digests(case: Case) -> tuple:
    """Return the digests of a case's labels and, if it has one, of its image."""
    return tuple(compute_image_digest(part) for part in (case.labels, case.image) if part)


def find_duplicates(case_digests: Mapping[int, tuple]) -> dict[int, tuple[int, bool]]:
    """Map the index of each duplicate case to that of its counterpart, and to whether it is an exact copy.

    In tuning and validation, a scan that is listed twice would be scored by a model that was trained on it. The first
    of several copies is kept. Of different outlines of one scan none is kept, since only the user knows which is right.
    """
    duplicates: dict[int, tuple[int, bool]] = {}
    indices_by_scan = defaultdict(list)
    for index, digests in case_digests.items():
        indices_by_scan[digests[-1]].append(index)
    for first, *others in indices_by_scan.values():
        if all(case_digests[index] == case_digests[first] for index in others):
            duplicates |= dict.fromkeys(others, (first, True))
        else:
            duplicates |= {
                current: (other, False) for current, other in zip([first, *others], [*others, first], strict=True)
            }
    return duplicates


def describe_duplicates(cases: Sequence[Case]) -> dict[int, str]:
    """Return, by case index, why each case that `find_duplicates` reports cannot be used."""
    return {
        index: f"{cases[index].name}: {'a copy of' if is_copy else 'outlines the same scan as'} {cases[other].name}"
        for index, (other, is_copy) in find_duplicates(dict(enumerate(map(compute_case_digests, cases)))).items()
    }


def reject_duplicates(cases: Sequence[Case]) -> None:
    for problem in describe_duplicates(cases).values():
        raise InputError(f"{problem}, so each would be scored by a prior that has seen it")


def case_problem(case: Case) -> str:
    """Return why `case` cannot be used, or an empty string."""
    values = get_label_values(case.labels)
    if not len(values):
        return "the labels are empty"
    if len(values) > MAX_CLASSES or not np.all((values > 0) & (values < 2**16) & (values == np.rint(values * 1.0))):
        return f"not a labelmap, which holds at most {MAX_CLASSES} whole numbers from 1 to 65535"
    if case.image is None:
        return ""
    centre = case.image.to_index(case.labels.cropped(find_bounding_region(case.labels.array != 0)).centre)
    if (centre < -0.51).any() or (centre > np.array(case.image.shape) - 0.49).any():
        return "the labels lie outside the image in physical space"
    if not np.fmax.reduce(case.image.array, axis=None) > np.fmin.reduce(case.image.array, axis=None):
        return "the image is blank"
    return ""


def collect_class_values(cases: Sequence[Case]) -> list[int]:
    """Validate the cases and return their label values. Binary masks are one class, even if their values differ."""
    if not cases:
        raise InputError("There are no cases to build a prior from")
    for case in cases:
        if problem := case_problem(case):
            raise InputError(f"{case.name}: {problem}")
        if case.labels.is_2d != cases[0].labels.is_2d:
            raise InputError(f"{case.name}: single frames and volumes cannot go into one prior")
    values_by_case = [get_label_values(case.labels).astype(int) for case in cases]
    values, counts = np.unique(np.concatenate(values_by_case), return_counts=True)
    if all(len(case_values) == 1 for case_values in values_by_case):
        return [int(values[counts.argmax()])]
    if len(values) > MAX_CLASSES:
        raise InputError(f"The cases hold {len(values)} different labels; the limit is {MAX_CLASSES}")
    return values.tolist()


def assign_class_names(values: Sequence[int], names: Mapping[int, str] | None, is_ultrasound: bool) -> dict[int, str]:
    if len(values) == 1 and names and len(names) == 1:
        return {values[0]: next(iter(names.values()))}
    default_name = "Prostate" if is_ultrasound and len(values) == 1 else None
    return {value: (names or {}).get(value) or default_name or f"Label {value}" for value in values}


def to_class_indices(labels: Image, values: Sequence[int]) -> Image:
    """Return the labels as 0 for the background and 1, 2, ... for `values`."""
    if len(values) == 1:
        return labels.with_array((labels.array != 0).view(np.uint8))
    return labels.with_array(np.searchsorted([0, *values], labels.array).astype(np.uint8))

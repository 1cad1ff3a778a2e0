"""BIDS: the cases in an `anat` directory, and the files of a derivatives dataset."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from spaem import __version__
from spaem.batch.layout import CONTACT_SHEET_FILENAME, RESULTS_FILENAME
from spaem.core.calibration import format_spacing
from spaem.core.errors import InputError
from spaem.core.image import Image
from spaem.files.names import get_stem, is_template_space
from spaem.files.writing import OutputTransaction
from spaem.measure import Report
from spaem.pipeline import Job

if TYPE_CHECKING:
    from spaem.tissue import TissueFit

NON_ANATOMICAL_DIRECTORIES = {
    "beh", "dwi", "eeg", "emg", "fmap", "func", "ieeg", "meg", "micr", "motion", "mrs", "nirs", "perf", "pet",
    "code", "derivatives", "phenotype", "sourcedata", "stimuli",
}  # fmt: skip
DESCRIPTION_FILENAME = "dataset_description.json"
_BIDS_VERSION = "1.10.0"
_CONTRASTS_BY_SUFFIX = {"T1w": "t1", "T2w": "t2", "PDw": "pd", "PD": "pd", "FLAIR": "flair"}
_NAME_PATTERN = re.compile(r"(sub-[0-9a-zA-Z+]+(?:_[a-z]+-[0-9a-zA-Z+]+)*)_([0-9a-zA-Z]+)")
_CONTENT_ENTITIES = ("desc", "label", "part")
"""These say what a file holds, not which scan it belongs to."""
_TISSUE_LABELS = {"CSF": "CSF", "Grey matter": "GM", "White matter": "WM", "Abnormal tissue": "lesion"}


@dataclass(frozen=True)
class BidsName:
    path: Path
    entities: dict[str, str]
    suffix: str

    @classmethod
    def from_path(cls, path: Path) -> Self | None:
        match = _NAME_PATTERN.fullmatch(get_stem(path))
        return cls(path, dict(pair.split("-") for pair in match[1].split("_")), match[2]) if match else None

    @property
    def scan_entities(self) -> dict[str, str]:
        return {key: value for key, value in self.entities.items() if key not in _CONTENT_ENTITIES}

    @property
    def contrast(self) -> str:
        return _CONTRASTS_BY_SUFFIX.get(self.suffix, "") if self.entities.get("part", "mag") == "mag" else ""

    def is_mask_of(self, *structures: str) -> bool:
        """Return True for a mask of one of `structures`. A mask that names none is of the brain."""
        contents = {self.entities[key].lower() for key in ("desc", "label") if key in self.entities} or {"brain"}
        return self.suffix in ("mask", "roi") and not contents.isdisjoint(structures)


@dataclass(frozen=True)
class _Sidecar:
    """The schema of a derivative's JSON sidecar."""

    description: str
    settings: Mapping[str, object]
    warnings: Sequence[str]
    mask_type: str | None = None
    spatial_reference: str | None = None
    """Required with a `space` entity that is not a standard template."""
    resolution: str | None = None
    """Required with a `res` entity."""

    def to_bytes(self) -> bytes:
        fields = {
            "Description": self.description,
            "Type": self.mask_type,
            "SpatialReference": self.spatial_reference,
            "Resolution": self.resolution,
            "SpAEM": {"Version": __version__, "Settings": self.settings, "Warnings": self.warnings},
        }
        return json.dumps({key: value for key, value in fields.items() if value is not None}, indent=2).encode()


def is_anat_directory(directory: Path, scans: Sequence[Path]) -> bool:
    """Return True if `scans` are named by the specification, whose suffixes are in mixed case: T1w, T1map, FLAIR."""
    names = filter(None, map(BidsName.from_path, scans))
    pattern = "[A-Z].*[a-z]|FLAIR|MP2RAGE|defacemask"
    return directory.name == "anat" and any(re.search(pattern, name.suffix) for name in names)


def find_anat_jobs(scans: Sequence[Path], contrasts: Sequence[str]) -> Iterator[Job]:
    """Yield a job for each native-space image of `contrasts[0]`, or one with a problem if there is none."""
    names = list(filter(None, map(BidsName.from_path, scans)))
    native_names = [name for name in names if not is_template_space(name.entities.get("space", ""))]
    references = [name for name in native_names if name.contrast == contrasts[0]]
    misnamed_paths = [
        path
        for path in scans
        if not BidsName.from_path(path) and _CONTRASTS_BY_SUFFIX.get(get_stem(path).rpartition("_")[2]) == contrasts[0]
    ]
    for path in misnamed_paths:
        yield Job(get_stem(path), (path,), problem=f"{path}: not a BIDS name; labels take letters and digits only")
    if not references and not misnamed_paths:
        subject = _join_entities({key: value for key, value in names[0].entities.items() if key in ("sub", "ses")})
        qualifier = " in the subject's own space" if any(name.contrast == contrasts[0] for name in names) else ""
        problem = f"{scans[0].parent}: has no {contrasts[0]} image{qualifier}; --contrast chooses the channels"
        yield Job(subject, (names[0].path,), problem=problem)
    for reference in references:
        try:
            yield _create_anat_job(reference, native_names, contrasts)
        except InputError as error:
            yield Job(_join_entities(reference.scan_entities), (reference.path,), problem=str(error))


def check_dataset(jobs: Sequence[Job], output_directory: Path) -> None:
    """Raise `InputError` if a case has no BIDS name, or `output_directory` holds another program's dataset."""
    for job in jobs:
        if not (job.problem or BidsName.from_path(job.images[0])):
            raise InputError(f"{job.images[0]}: BIDS derivatives need scans with BIDS names, such as sub-01_T1w.nii.gz")
    _read_description(output_directory)


def write_dataset_files(output_directory: Path, ignore_patterns: Sequence[str]) -> None:
    """Write the description and `.bidsignore`, retaining the fields and lines that a user added to them."""
    generator = {"Name": "SpAEM", "Version": __version__, "Description": "Adaptive Bayesian tissue segmentation"}
    description = {"Name": "SpAEM"} | _read_description(output_directory)
    description |= {"BIDSVersion": _BIDS_VERSION, "DatasetType": "derivative"}
    description["GeneratedBy"] = [generator, *description.get("GeneratedBy", [])[1:]]
    ignore_path = output_directory / ".bidsignore"
    lines = ignore_path.read_bytes().splitlines() if ignore_path.exists() else []
    lines += map(str.encode, [RESULTS_FILENAME, "results.*.csv", CONTACT_SHEET_FILENAME, "*.kept-*", *ignore_patterns])
    with OutputTransaction() as transaction:
        transaction.write_bytes(output_directory / DESCRIPTION_FILENAME, json.dumps(description, indent=2).encode())
        transaction.write_bytes(ignore_path, b"".join(line + b"\n" for line in dict.fromkeys(lines)))


def build_case_files(job: Job, fit: "TissueFit", report: Report) -> dict[str, Image | bytes]:
    """Return one case's derivatives, by their paths in the dataset."""
    from spaem.networks.head.structures import STRUCTURE_NAMES_BY_LABEL

    source = BidsName.from_path(job.images[0])
    assert source is not None  # `check_dataset` has been called.
    directories = [f"{key}-{source.entities[key]}" for key in ("sub", "ses") if key in source.entities]
    prefix = "/".join([*directories, "anat", _join_entities(source.scan_entities)])
    warnings = [flag.message for flag in report.flags]
    # All derivatives are on the grid of the input, so any of them defines its space.
    spatial_reference = f"bids::{prefix}_desc-brain_mask.nii.gz" if "space" in source.entities else None
    files: dict[str, Image | bytes] = {}

    def add_image(name: str, image: Image, description: str, mask_type: str | None = None) -> None:
        resolution = f"Voxels of {format_spacing(image.spacing[::-1])}" if "res" in source.entities else None
        sidecar = _Sidecar(description, report.settings, warnings, mask_type, spatial_reference, resolution)
        files[f"{prefix}_{name}.nii.gz"], files[f"{prefix}_{name}.json"] = image, sidecar.to_bytes()

    add_image("dseg", fit.labels(), "Tissue classes")
    files[f"{prefix}_dseg.tsv"] = _encode_lookup_table(fit.classes.items())
    add_image("desc-brain_mask", fit.mask, "The voxels that were classified", "Brain")
    for value, image in fit.fractions().items():
        label = _TISSUE_LABELS.get(fit.classes[value], f"class{value}")
        add_image(f"label-{label}_probseg", image, "The fraction of each voxel that the tissue fills")
    if fit.has_structures:
        add_image("desc-structures_dseg", fit.structures(), "Structures, in FreeSurfer's numbers")
        files[f"{prefix}_desc-structures_dseg.tsv"] = _encode_lookup_table(STRUCTURE_NAMES_BY_LABEL.items())
    return files


def _read_description(output_directory: Path) -> dict[str, Any]:
    """Return the present description, or an empty one. Raises `InputError` if SpAEM did not generate the dataset."""
    path = output_directory / DESCRIPTION_FILENAME
    if not path.exists():
        return {}
    with suppress(ValueError, LookupError, TypeError):
        description = json.loads(path.read_bytes())
        if description["GeneratedBy"][0]["Name"] == "SpAEM":
            return description
    advice = "choose a separate directory, such as derivatives/spaem"
    raise InputError(f"{output_directory}: holds another dataset; {advice}")


def _create_anat_job(reference: BidsName, names: Sequence[BidsName], contrasts: Sequence[str]) -> Job:
    images = [reference.path]
    for contrast in contrasts[1:]:
        channel = _find_closest(reference, [name for name in names if name.contrast == contrast], f"{contrast} image")
        if not channel:
            raise InputError(f"{reference.path}: has no {contrast} images beside it, and needs one")
        images.append(channel)
    # A mask applies to every scan that has all of its entities, in any native space.
    applicable = [
        name
        for name in names
        if {item for item in name.scan_entities.items() if item[0] != "space"} <= reference.scan_entities.items()
    ]
    mask = _find_closest(reference, [name for name in applicable if name.is_mask_of("brain")], "mask")
    lesion_masks = [name for name in applicable if name.is_mask_of("lesion", "lesions", "l")]
    lesions = _find_closest(reference, lesion_masks, "lesion mask")
    return Job(_join_entities(reference.scan_entities), tuple(images), tuple(contrasts), mask, lesions=lesions)


def _find_closest(reference: BidsName, candidates: Sequence[BidsName], role: str) -> Path | None:
    """Return the candidate that shares the most entities with `reference` and, among those, has the fewest others."""
    ranks = [
        (len(name.scan_entities.items() & reference.scan_entities.items()), -len(name.scan_entities))
        for name in candidates
    ]
    best_paths = [name.path for name, rank in zip(candidates, ranks, strict=True) if rank == max(ranks)]
    if len(best_paths) > 1:
        cause = f"{best_paths[0].name} and {best_paths[1].name} may both be its {role}"
        raise InputError(f"{reference.path}: {cause}; list the cases in a CSV file")
    return best_paths[0] if best_paths else None


def _join_entities(entities: Mapping[str, str]) -> str:
    return "_".join(f"{key}-{value}" for key, value in entities.items())


def _encode_lookup_table(names_by_label: Iterable[tuple[int, str]]) -> bytes:
    return "".join(f"{label}\t{name}\n" for label, name in (("index", "name"), *names_by_label)).encode()

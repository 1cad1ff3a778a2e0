"""Export of a result as DICOM, in the study of its scan. pydicom is imported only when an export is made."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from spaem.core.errors import FlagCode, InputError
from spaem.core.image import Image
from spaem.core.rotational_sweep import RotationalSweep
from spaem.files.dicom.source import DicomSource
from spaem.files.read_errors import suppress_pydicom_warnings
from spaem.files.writing import write_files
from spaem.measure import Report

if TYPE_CHECKING:
    from spaem.editing.structures import OtherStructure

WITHHELD_MESSAGE = "No DICOM is written for a result whose sizes are withheld."
NO_HIGHDICOM_MESSAGE = "No SEG or SR is written: they need highdicom, which Slicer has from version 5.12."
_VERSIONED_PREFIXES = ("rtstruct-", "sr-", "pdf-")


@dataclass(frozen=True)
class DicomExport:
    """`files` maps relative paths to their content. `note` tells the user which objects are omitted, and why."""

    files: dict[Path, bytes]
    note: str = ""

    def get_contents(self, directory: Path | str, earlier_files: Iterable[Path] = ()) -> dict[Path, bytes]:
        """Return the content of each file by its path in `directory`.

        The RTSTRUCT, the SR and the PDF name their predecessors: the newest earlier export of the same scan in
        `directory` or among `earlier_files`, which may be any DICOM files of the study.
        """
        if not self.files:
            return {}
        from spaem.files.export.predecessors import add_predecessor, read_earlier_exports

        contents, others = {}, read_earlier_exports(earlier_files)
        for name, content in self.files.items():
            path, is_versioned = Path(directory, name), name.name.startswith(_VERSIONED_PREFIXES)
            contents[path] = add_predecessor(content, read_earlier_exports([path]), others) if is_versioned else content
        return contents

    def write(self, folder: Path | str, earlier_files: Iterable[Path] = ()) -> list[Path]:
        """Write all of `get_contents` or none, and return the paths. Only an export of the same scan is replaced."""
        contents = self.get_contents(folder, earlier_files)
        write_files(contents)
        return list(contents)


def check_source(scan: Image) -> DicomSource:
    """Return the DICOM source of `scan`, or raise `InputError`: an export never invents a patient or a study."""
    source = scan.source
    if not isinstance(source, DicomSource):
        raise InputError(f"{scan.name}: did not come from DICOM, so there is no patient and study to file a result in")
    has_instance_uids = all(reference.uid and reference.sop_class for reference in source.slices)
    if not (source.study["StudyInstanceUID"] and has_instance_uids):
        raise InputError(f"{scan.name}: its study or instance UIDs have been removed, so nothing can refer to it")
    if len(source.slices) != scan.shape[0]:
        raise InputError(f"{scan.name}: no longer has the slices of its DICOM series")
    return source


def export_dicom(
    scan: Image,
    labels: Image,
    report: Report,
    *,
    assisted: bool = False,
    other_structures: Sequence["OtherStructure"] = (),
) -> DicomExport:
    """Return an RTSTRUCT, a SEG, an SR and a PDF of `labels`, which `report` measures.

    `labels` and the masks of `other_structures` have the shape of `scan`. If the scan's files do not state its
    geometry, the export includes a calibrated copy of it, oriented by `report.axes`, for the others to refer to.
    `assisted` means that a person guided or edited the outline.
    """
    return _export([scan], [labels], report, other_structures, assisted)


def export_pair(
    scans: Sequence[Image], labels: Sequence[Image], report: Report, *, assisted: bool = False
) -> DicomExport:
    """As `export_dicom`, for the two stills that `report` measures: the outlines of each, with one SR and one PDF."""
    return _export(scans, [labelmap.with_array(labelmap.array != 0) for labelmap in labels], report, (), assisted)


def _export(
    scans: Sequence[Image],
    labelmaps: Sequence[Image],
    report: Report,
    other_structures: Sequence["OtherStructure"],
    assisted: bool,
) -> DicomExport:
    from spaem.files.export.objects import encode_objects, has_highdicom

    sourced_scans = [(scan, check_source(scan)) for scan in scans]
    for scan, labels in zip(scans, labelmaps, strict=True):
        if labels.shape != scan.shape:
            raise InputError(f"{labels.name}: does not lie on the voxels of {scan.name}")
    if any(flag.withholds or flag.code == FlagCode.ROTATION_UNKNOWN for flag in report.flags):
        return DicomExport({}, WITHHELD_MESSAGE)
    if "rotation" in report.details:  # Its frames are not parallel slices, so its reconstruction is exported.
        sweep = RotationalSweep.from_dict(report.details["rotation"])
        sourced_scans = [(_make_right_handed(sweep.reconstruct_image(scans[0])), sourced_scans[0][1])]
        labelmaps = [_make_right_handed(sweep.reconstruct_labels(labelmaps[0]))]
        other_structures = [
            replace(other, mask=_make_right_handed(sweep.reconstruct_labels(other.mask))) for other in other_structures
        ]
    elif any(scan.uncalibrated for scan in scans):
        return DicomExport({}, WITHHELD_MESSAGE)
    with suppress_pydicom_warnings:  # Nonconforming UIDs and patient IDs are copied, since a PACS matches on them.
        files = encode_objects(sourced_scans, labelmaps, report, other_structures, assisted)
    return DicomExport(files, "" if has_highdicom() else NO_HIGHDICOM_MESSAGE)


def _make_right_handed(image: Image) -> Image:
    """Return `image` with its columns reversed if necessary, so that its slices ascend along their normal."""
    return image if np.linalg.det(image.ijk_to_ras) > 0 else image.cropped(np.s_[:, :, ::-1])

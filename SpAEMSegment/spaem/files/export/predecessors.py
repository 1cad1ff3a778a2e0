"""References from a new export to the earlier export of the same scan that it supersedes."""

import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pydicom

from spaem.core.errors import InputError
from spaem.files.dicom.header import Header, read_header
from spaem.files.export.datasets import MANUFACTURER, create_item, encode_dataset
from spaem.files.read_errors import suppress_pydicom_warnings


def read_earlier_exports(paths: Iterable[Path]) -> list[Header]:
    """Return the headers of those of `paths` that SpAEM wrote."""
    headers = []
    for path in paths:
        with suppress(InputError):
            headers.append(read_header(path))
    return [header for header in headers if header.get("Manufacturer") == MANUFACTURER]


def add_predecessor(content: bytes, replaced: list[Header], others: list[Header]) -> bytes:
    """Return the RTSTRUCT, SR or PDF file `content`, with a reference to the newest earlier version if there is one.

    `replaced` is the file that it will overwrite. Of `others`, the earlier versions have the same series UID but for
    its last component, which is the export time.
    """
    if not (replaced or others):
        return content
    with suppress_pydicom_warnings:
        dataset = pydicom.dcmread(io.BytesIO(content))
        root = dataset.SeriesInstanceUID.rpartition(".")[0] + "."
        earlier = [
            header
            for header in (*replaced, *others)
            if header.get("SOPClassUID") == dataset.SOPClassUID
            and header.get("SOPInstanceUID") != dataset.SOPInstanceUID
        ]
        versions = [header for header in earlier if str(header.get("SeriesInstanceUID")).startswith(root)]
        # SpAEM 0.2 wrote random series UIDs, so its exports are recognised only by their file names.
        if not (candidates := versions or [header for header in earlier if header in replaced]):
            return content
        newest = max(candidates, key=lambda header: header.get("SeriesInstanceUID"))
        item = create_item(
            ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=newest.get("SOPInstanceUID")
        )
        if dataset.Modality == "RTSTRUCT":
            dataset.PredecessorStructureSetSequence = [item]
        else:
            series_item = create_item(SeriesInstanceUID=newest.get("SeriesInstanceUID"), ReferencedSOPSequence=[item])
            dataset.PredecessorDocumentsSequence = [
                create_item(StudyInstanceUID=newest.get("StudyInstanceUID"), ReferencedSeriesSequence=[series_item])
            ]
        return encode_dataset(dataset, dataset.file_meta.TransferSyntaxUID)

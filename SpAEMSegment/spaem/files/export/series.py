"""The image series that exported objects refer to, and the attributes that those objects share."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum
from typing import Self

import numpy as np
from pydicom.dataset import Dataset

from spaem import __version__
from spaem.core.image import Image
from spaem.files.dicom.source import DicomSource, SliceReference
from spaem.files.export.datasets import (
    MANUFACTURER,
    create_item,
    create_reference_item,
    derive_uid,
    format_decimals,
    set_attributes,
    truncate_text,
)
from spaem.files.export.study import conform_attributes, create_study_item
from spaem.files.geometry import LPS_TO_RAS


class SeriesNumber(IntEnum):
    """The numbers are high, so that a PACS lists these series after the acquired ones."""

    CALIBRATED_COPY = 901
    RTSTRUCT = 902
    SEG = 903
    SR = 904
    DOC = 905


@dataclass(frozen=True)
class ReferencedSeries:
    """The series that outlines lie on: the source itself, or a calibrated copy of it. `scan` has its geometry."""

    scan: Image
    source: DicomSource
    uid: str
    frame_of_reference_uid: str
    position_reference: str
    slices: tuple[SliceReference, ...]
    export_time: datetime

    @classmethod
    def from_source(cls, scan: Image, source: DicomSource, export_time: datetime) -> Self:
        series_uid, frame_uid, position_reference = (
            source.series.get(keyword, "")
            for keyword in ("SeriesInstanceUID", "FrameOfReferenceUID", "PositionReferenceIndicator")
        )
        return cls(scan, source, series_uid, frame_uid, truncate_text(position_reference), source.slices, export_time)

    @property
    def scan_uid(self) -> str:
        """A UID that is the same in every export of these source slices."""
        return derive_uid(f"({self.source.slice_key}, {self.source.pane_index})")

    @property
    def ijk_to_lps(self) -> np.ndarray:
        return LPS_TO_RAS @ self.scan.ijk_to_ras

    @property
    def original_instances(self) -> list[SliceReference]:
        """The instances that a calibrated copy was made from; empty if this is the source itself."""
        return [] if self.slices is self.source.slices else list_instances(self.source.slices)

    def get_pixel_measures(self) -> dict[str, object]:
        """Return the attributes of a Pixel Measures item. The step is measured along the slices' normal."""
        (step,) = format_decimals([self.scan.voxel_mm3 / float(np.prod(self.scan.spacing[1:]))])
        pixel_spacing = format_decimals(self.scan.spacing[1:])
        return {"PixelSpacing": pixel_spacing, "SliceThickness": step, "SpacingBetweenSlices": step}

    def get_orientation(self) -> list[str]:
        return format_decimals((self.ijk_to_lps[:3, :2] / self.scan.spacing[:0:-1]).T.ravel())

    def get_position(self, slice_index: int) -> list[str]:
        return format_decimals((self.ijk_to_lps @ [0, 0, slice_index, 1])[:3])

    def get_source_attributes(self, keywords: Iterable[str]) -> dict[str, str]:
        """Return those attributes of the source series among `keywords` that it has, in their standard notation."""
        series = self.source.series
        return conform_attributes({keyword: series[keyword] for keyword in keywords if keyword in series})

    def create_original_series_items(self) -> list[Dataset]:
        """Return the items of a Referenced Series Sequence for `original_instances`."""
        uid = self.source.series.get("SeriesInstanceUID")
        instances = list(map(create_reference_item, self.original_instances))
        return [create_item(SeriesInstanceUID=uid, ReferencedInstanceSequence=instances)] if uid and instances else []

    def set_common_attributes(self, dataset: Dataset, number: SeriesNumber, description: str) -> Dataset:
        """Set the patient, study, equipment and series of `dataset`, a new object in the source's study.

        The series UID is the scan's UID, `number` and the export time, so that a later export finds its predecessor.
        """
        dataset.update(create_study_item(self.source.study))
        microseconds = round(self.export_time.timestamp() * 1e6)
        return set_attributes(
            dataset, Manufacturer=MANUFACTURER, ManufacturerModelName=MANUFACTURER,
            SoftwareVersions=truncate_text(__version__), SeriesNumber=int(number),
            SeriesInstanceUID=f"{self.scan_uid}.{number % 10}.{microseconds}",
            SeriesDescription=truncate_text(description), SeriesDate=f"{self.export_time:%Y%m%d}",
            SeriesTime=f"{self.export_time:%H%M%S}",
        )  # fmt: skip


def list_instances(slices: Iterable[SliceReference]) -> list[SliceReference]:
    """Return the distinct instances of `slices`, without frame numbers."""
    return list(dict.fromkeys(SliceReference(reference.sop_class, reference.uid) for reference in slices))

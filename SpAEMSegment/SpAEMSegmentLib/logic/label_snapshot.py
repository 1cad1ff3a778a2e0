"""A result's labels at one moment, and the user's corrections that they include."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from spaem.core.image import Image
from spaem.editing import Corrections
from SpAEMSegmentLib.logic.scene_records import Checksums, computeChecksum


@dataclass(frozen=True, eq=False)
class LabelSnapshot:
    """Immutable, so any thread may read it.

    `hasSurface` is True for an organ and False for tissues. If the labels were painted after `earlierCorrections`,
    `labelsBeforePaint` has them without that. `untrackedChecksums` is set if the segments have edits that cannot be
    located: they were made while the result was not selected, or they extend beyond the scan.
    """

    labels: Image
    labelValues: tuple[int, ...]
    hasSurface: bool
    earlierCorrections: Corrections = field(default_factory=Corrections)
    labelsBeforePaint: Image | None = None
    untrackedChecksums: Checksums | None = None

    @property
    def isEdited(self) -> bool:
        return self.earlierCorrections.is_edited or bool(self.labelsBeforePaint) or self.untrackedChecksums is not None

    @cached_property
    def checksums(self) -> Checksums:
        if self.untrackedChecksums is not None:
            return self.untrackedChecksums
        array = np.ascontiguousarray(self.labels.array)
        return [computeChecksum(array == value) for value in self.labelValues]

    @cached_property
    def corrections(self) -> Corrections:
        if not self.labelsBeforePaint:
            return self.earlierCorrections
        return self.earlierCorrections.with_paint(self.labelsBeforePaint, self.labels, self.hasSurface)

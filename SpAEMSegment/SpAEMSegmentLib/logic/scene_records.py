"""The JSON schemas of a result's attributes. A batch stores the same records for its reviewed cases."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from spaem.core.image import Image
from spaem.editing import Corrections, Ends
from spaem.measure.approval import Approval
from spaem.pipeline import FitRecord
from SpAEMCommonLib.stored_values import SCENE_FORMAT_VERSION, checkFormat

type JsonObject = dict[str, Any]
type Checksums = list[int]
"""The CRC-32 of each class's bit-packed mask."""


def computeChecksum(mask: np.ndarray) -> int:
    return zlib.crc32(np.packbits(mask).data)


def encodeEnds(ends: Ends) -> list[int | None]:
    return [ends.axis, ends.first, ends.last] if ends.is_set else []


def decodeEnds(stored: list[int | None]) -> Ends:
    return Ends(stored[0] or 0, stored[1], stored[2]) if stored else Ends()


def encodeMask(mask: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(mask).data, 1)).decode()


def decodeMask(text: str, shape: tuple[int, ...]) -> np.ndarray:
    bits = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.unpackbits(bits, count=int(np.prod(shape))).reshape(shape).view(bool)


@dataclass(frozen=True)
class SignedInputs:
    """What an approval covers besides the labels and the spacing.

    `psa` is in ng/mL. `structures` has, by segment ID, the name and mask checksum of each other structure. The
    fields after `psa` are None in an approval made by version 0.2.0, which does not cover them.
    """

    psa: float | None
    classNames: list[str] | None = None
    scanChecksum: int | None = None
    structures: dict[str, list[str | int]] | None = None

    def toDict(self) -> JsonObject:
        return {"psa": self.psa, "names": self.classNames, "scan": self.scanChecksum, "structures": self.structures}

    @classmethod
    def fromDict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["psa"], stored["names"], stored["scan"], stored["structures"])


@dataclass(frozen=True)
class ApprovalRecord:
    """`inputs` is None in an approval made by version 0.2.0, until the scan's PSA is first changed."""

    approval: Approval
    checksums: Checksums
    inputs: SignedInputs | None

    def toDict(self) -> JsonObject:
        stored = {"by": self.approval.by, "at": self.approval.at, "fingerprint": self.checksums}
        return stored | ({"inputs": self.inputs.toDict()} if self.inputs else {})

    @classmethod
    def fromDict(cls, stored: Mapping[str, Any]) -> Self:
        inputs = SignedInputs.fromDict(stored["inputs"]) if "inputs" in stored else None
        return cls(Approval(stored["by"], stored["at"]), stored["fingerprint"], inputs)


@dataclass(frozen=True)
class ResultRecord:
    """How a result was made, and its approval.

    `checksums` are those of the labels as the fit gave them: empty if the labels had edits, and None until
    `Result.flushPendingUpdates` has computed them. `ends` has the fields of an `Ends`, or is empty.
    `leastCertainIndex` is a voxel index (k, j, i). `pairFlags` are a batch's stored flags for each still of a pair.
    """

    fit: FitRecord
    name: str = ""
    checksums: Checksums | None = None
    approval: ApprovalRecord | None = None
    ends: list[int | None] = field(default_factory=list)
    leastCertainIndex: list[float] | None = None
    pairFlags: list[list[JsonObject]] | None = None

    def toDict(self) -> JsonObject:
        stored = {
            "format": SCENE_FORMAT_VERSION,
            "name": self.name,
            "fingerprint": self.checksums,
            "approval": self.approval and self.approval.toDict(),
            "ends": self.ends,
            "leastSure": self.leastCertainIndex,
        }
        return self.fit.to_dict() | stored | ({} if self.pairFlags is None else {"doubts": self.pairFlags})

    @classmethod
    def fromDict(cls, stored: Mapping[str, Any], nodeName: str = "") -> Self:
        checkFormat(stored.get("format", SCENE_FORMAT_VERSION), nodeName)
        return cls(
            FitRecord.from_dict(stored),
            stored.get("name", ""),
            stored.get("fingerprint"),
            ApprovalRecord.fromDict(stored["approval"]) if stored.get("approval") else None,
            stored.get("ends", []),
            stored.get("leastSure"),
            stored.get("doubts"),
        )


@dataclass(frozen=True)
class EditRecord:
    """The user's corrections, valid for the labels that have `checksums`."""

    checksums: Checksums
    corrections: Corrections

    def toDict(self) -> JsonObject:
        return {"fingerprint": self.checksums, "corrections": self.corrections.to_dict()}

    @classmethod
    def fromDict(cls, stored: Mapping[str, Any], labels: Image, hasSurface: bool) -> Self:
        """Version 0.2.0 stored only a mask, within which `labels` are the user's."""
        if "corrections" in stored:
            return cls(stored["fingerprint"], Corrections.from_dict(stored["corrections"]))
        mask = decodeMask(stored["held"], labels.shape)
        return cls(stored["fingerprint"], Corrections().with_mask(labels, mask, hasSurface))

"""A reader's approval of a result, and the flags that it overrides."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from spaem.core.errors import Flag, InputError

_NON_OVERRIDABLE_FLAG_CODES = frozenset(
    {"uncalibrated", "implausible", "empty", "same-view", "same-picture", "rotation-unknown", "wrong-modality"}
)
"""Reviewing an outline cannot verify the spacing, the rotation or the modality.

An empty outline, or two stills of one view, has no volume.
"""


@dataclass(frozen=True)
class Approval:
    """The reader's name (`by`) and the local time of approval (`at`), in ISO 8601 with the UTC offset."""

    by: str
    at: str

    @classmethod
    def create_now(cls, reader: str, flags: Iterable[Flag]) -> Self:
        """Approve a result that has `flags`. Raise `InputError` if `reader` is blank or a flag prevents approval."""
        if not reader.strip():
            raise InputError("Type your name as the reader first")
        if reason := get_approval_blocker(flags):
            raise InputError(reason)
        return cls(" ".join(reader.split()), datetime.now().astimezone().isoformat(timespec="seconds"))

    @classmethod
    def from_dict(cls, record: Mapping[str, str]) -> Self:
        """Read the record that `to_dict` writes."""
        return cls(record["by"], record["at"])

    def to_dict(self) -> dict[str, str]:
        """Return the record kept in reports, scenes and batches. The keys are a released format."""
        return {"by": self.by, "at": self.at}

    @property
    def time(self) -> datetime:
        return datetime.fromisoformat(self.at)


def get_approval_blocker(flags: Iterable[Flag]) -> str:
    """Return the reason why a result with `flags` cannot be approved, or "" if it can be."""
    messages = [flag.message for flag in flags if flag.withholds and flag.code in _NON_OVERRIDABLE_FLAG_CODES]
    return f"This cannot be approved. {messages[0]}" if messages else ""


def override_flags(flags: Iterable[Flag]) -> list[Flag]:
    """Return the flags of an approved result. An overridable flag stays in the report but no longer withholds sizes."""
    return [
        replace(flag, message=f"Approved despite this doubt: {flag.message}", withholds=False)
        if flag.withholds and flag.code not in _NON_OVERRIDABLE_FLAG_CODES
        else flag
        for flag in flags
    ]


def format_approval_status(approval: Approval | None, named: bool = True) -> str:
    """Return the approval text for exports. It includes the reader's name only if `named` is true."""
    if not approval:
        return "Not approved"
    reader = f" by {approval.by}" if named else ""
    return f"Approved{reader} on {approval.time:%Y-%m-%d %H:%M}"

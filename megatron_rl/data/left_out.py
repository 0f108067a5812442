"""Count the SFT rows that cannot be trained as they are written, by reason."""

from collections.abc import Hashable, Iterator
from typing import Any

from megatron_rl.runtime.errors import UserError


class Unusable(UserError):
    """A row, or a part of it, would not reach the model."""

    reason = ""
    """The cause, in words that are the same for all rows that share it."""

    @classmethod
    def because(cls, reason: str, origin: str, detail: str = "") -> "Unusable":
        """Build the error. `detail` says what is particular to this row."""
        error = cls(f"{origin}: {reason}" + (f": {detail}" if detail else ""))
        error.reason = reason
        return error


def reason_of(error: UserError) -> str:
    """Return the reason under which a row that raised this error is counted."""
    return error.reason if isinstance(error, Unusable) else "the row cannot be read"


class LeftOutRows:
    """The rows that were left out so far. A row counts once, however often it is read."""

    def __init__(self) -> None:
        self._rows: set[Hashable] = set()
        self.by_reason: dict[str, dict[str, Any]] = {}
        """Maps each reason to its count of rows (`rows`) and its first row's error (`first`)."""

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: Hashable, error: UserError) -> None:
        if row not in self._rows:
            self._rows.add(row)
            entry = self.by_reason.setdefault(reason_of(error), {"rows": 0, "first": str(error)})
            entry["rows"] += 1


def describe_left_out(by_reason: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield a line for each reason of `LeftOutRows.by_reason`, the most frequent first."""
    for entry in sorted(by_reason.values(), key=lambda entry: -entry["rows"]):
        yield f"  {entry['rows']:,} like {entry['first']}"

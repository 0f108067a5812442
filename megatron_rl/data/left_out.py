"""Count the SFT rows that are left out because they cannot be trained as they are written."""

from collections.abc import Hashable, Iterator
from typing import Any

from megatron_rl.runtime.errors import UserError


class UnusableRow(UserError):
    """The error for a row that has nothing to train, or a part of which the model would not see.

    SFT catches this error, leaves the row out, and counts it under the error's `reason`.
    """

    reason = ""
    """The reason states the cause in words that are the same for all rows with that cause."""

    @classmethod
    def because(cls, reason: str, origin: str, detail: str = "") -> "UnusableRow":
        """Build the error for an unusable row, with the message "origin: reason: detail".

        Args:
            reason: The cause, without anything that is specific to this row.
            origin: The row's file and line.
            detail: What is specific to this row, or advice on how to fix it.
        """
        error = cls(f"{origin}: {reason}" + (f": {detail}" if detail else ""))
        error.reason = reason
        return error


def left_out_reason(error: UserError) -> str:
    """Return the reason under which a row that raised `error` is counted in `LeftOutRows`."""
    return error.reason if isinstance(error, UnusableRow) else "the row cannot be read"


class LeftOutRows:
    """A count, by reason, of the rows that have been left out of training. `len` is the total."""

    def __init__(self) -> None:
        self._rows: set[Hashable] = set()
        self.by_reason: dict[str, dict[str, Any]] = {}
        """This maps each reason to `{"rows": the count, "first": the first row's message}`."""

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: Hashable, error: UserError) -> None:
        """Count a row as left out, unless it has been counted before.

        Args:
            row: A key that identifies the row, and is the same in every pass over the data.
            error: The error that the row raised.
        """
        if row in self._rows:
            return
        self._rows.add(row)
        entry = self.by_reason.setdefault(left_out_reason(error), {"rows": 0, "first": str(error)})
        entry["rows"] += 1


def describe_left_out(by_reason: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield one line of text for each reason why rows were left out, the most frequent first.

    Args:
        by_reason: The counts, as in `LeftOutRows.by_reason`.
    """
    for entry in sorted(by_reason.values(), key=lambda entry: -entry["rows"]):
        yield f"  {entry['rows']:,} like {entry['first']}"

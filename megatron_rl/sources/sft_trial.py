"""Render some or all of the SFT data before training, to see how much of it is usable."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from megatron_rl.data.sample import Group, trajectories
from megatron_rl.runtime.errors import UserError
from megatron_rl.sources.sft_examples import token_count

# These bound the time of the start, whatever the number and the length of the rows.
MOST_GROUPS_TRIED = 2_000
MOST_TOKENS_TRIED = 4_000_000
LEAST_GROUPS_TRIED = 20


@dataclass
class Trial:
    """What was found in the groups that were tried."""

    rows: int = 0
    rows_left_out: int = 0
    empty_groups: set[int] = field(default_factory=set)
    """The indices of the groups whose rows are all left out."""
    is_complete: bool = True
    """Whether every group was tried."""
    is_mostly_left_out: bool = False


def try_groups(size: int, load: Callable[[int], tuple[Group, list[UserError]]]) -> Trial:
    """Load all groups, or an evenly spread sample of them if they are many or long.

    Args:
        size: The number of groups.
        load: Returns a group's usable samples, and an error for each row that is left out.
    """
    trial = Trial()
    index = tokens = groups = balance = 0
    least_stride = stride = math.ceil(size / MOST_GROUPS_TRIED)
    while index < size:
        group, errors = load(index)
        usable = len(trajectories(group))
        trial.rows += usable + len(errors)
        trial.rows_left_out += len(errors)
        # A group stands for the groups that were skipped before it.
        balance += stride * (len(errors) - usable)
        if group:
            groups += 1
            tokens += sum(map(token_count, group))
            affordable = math.ceil(size * tokens / groups / MOST_TOKENS_TRIED)
            stride = max(least_stride, min(affordable, size // LEAST_GROUPS_TRIED))
        else:
            trial.empty_groups.add(index)
        trial.is_complete &= stride == 1
        index += stride
    trial.is_mostly_left_out = balance > 0
    return trial

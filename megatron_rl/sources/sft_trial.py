"""Tokenize some or all of the SFT data before training, to estimate how much of it is usable."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from megatron_rl.data.sample import Group, trajectories
from megatron_rl.runtime.errors import UserError
from megatron_rl.sources.sft_examples import token_count

# These limits bound the start-up time, whatever the number and the length of the rows.
MAX_GROUPS_TRIED = 2_000
MAX_TOKENS_TRIED = 4_000_000
MIN_GROUPS_TRIED = 20


@dataclass
class Trial:
    """The result of tokenizing some or all groups of the SFT data before training."""

    rows: int = 0
    """This is the number of rows that were tokenized. A saved episode counts as one row."""
    rows_left_out: int = 0
    """This is the number of tokenized rows that cannot be trained as they are written."""
    empty_groups: set[int] = field(default_factory=set)
    """These are the indices of the tokenized groups whose rows are all left out."""
    is_complete: bool = True
    """This is true if every group was tokenized, and false if only a sample was."""
    is_mostly_left_out: bool = False
    """This is true if over half of all rows are estimated to be left out."""


def try_groups(
    size: int,
    load: Callable[[int], tuple[Group, list[UserError]]],
    may_sample: bool = True,
    pairs: bool = False,
) -> Trial:
    """Load all groups of the SFT data, or an evenly spread sample if they are many or long.

    Args:
        size: The number of groups.
        load: Takes a group's index. It returns the group's usable samples, and an error for each
            row that is left out.
        may_sample: False loads all groups, however many there are.
        pairs: Whether each row gives two samples, as a preference row does.

    Returns:
        How many of the loaded rows were left out, and whether that is most of the data.
    """
    trial = Trial()
    usable_groups = 0
    usable_tokens = 0
    left_out_minus_usable = 0
    min_stride = math.ceil(size / MAX_GROUPS_TRIED) if may_sample else 1
    stride = min_stride
    index = 0
    while index < size:
        group, errors = load(index)
        usable_rows = len(group) // 2 if pairs else len(trajectories(group))
        trial.rows += usable_rows + len(errors)
        trial.rows_left_out += len(errors)
        # The stride varies, so each group is weighted by the number of groups that it stands for.
        left_out_minus_usable += stride * (len(errors) - usable_rows)
        if not group:
            trial.empty_groups.add(index)
        elif may_sample:
            usable_groups += 1
            usable_tokens += sum(map(token_count, group))
            estimated_tokens = size * usable_tokens / usable_groups
            stride_within_budget = math.ceil(estimated_tokens / MAX_TOKENS_TRIED)
            stride = max(min_stride, min(stride_within_budget, size // MIN_GROUPS_TRIED))
        trial.is_complete &= stride == 1
        index += stride
    trial.is_mostly_left_out = left_out_minus_usable > 0
    return trial

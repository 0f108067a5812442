"""Filters take a group's samples and return those to keep.

Leaving a trajectory out drops it, baseline and all. Setting `remove_sample` masks it, and its
reward still counts in the baseline.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megatron_rl.config import Hook
from megatron_rl.data.sample import Group, Sample, trajectories
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hooks import metric_names, name_of, no_exit
from megatron_rl.runtime.time_limit import time_limit
from megatron_rl.runtime.worker import LEAST_SECONDS_TO_START

Filter = Callable[[Group], Group]

OUT_OF_TOKENS = ("BadRequestError", "ContextWindowExceededError", "OutputLengthExceededError")


def mask_truncated(group: Group) -> Group:
    """Mask each trajectory with a turn that ended on `length`."""
    return _mask(group, lambda turn: turn.truncated)


def mask_token_truncated(group: Group) -> Group:
    """Also mask each trajectory whose `metadata["exit_status"]` says that tokens ran out."""
    return _mask(
        group, lambda turn: turn.truncated or turn.metadata.get("exit_status") in OUT_OF_TOKENS
    )


def drop_truncated(group: Group, whole_group: bool = True) -> Group:
    """Drop a group that holds a truncated trajectory, or just that trajectory."""
    truncated = _turns_of_trajectories_with(group, lambda turn: turn.truncated)
    return [] if truncated and whole_group else [turn for turn in group if turn not in truncated]


def drop_zero_advantage(group: Group, min_std: float = 1e-6) -> Group:
    """Drop a group whose rewards do not differ."""
    rewards = np.array([trajectory.reward for trajectory in trajectories(group)])
    scored = rewards[~np.isnan(rewards)]
    return group if len(scored) > 1 and (scored - scored[0]).std(ddof=1) > min_std else []


def _mask(group: Group, condition: Callable[[Sample], bool]) -> Group:
    for turn in _turns_of_trajectories_with(group, condition):
        turn.remove_sample = True
    return group


def _turns_of_trajectories_with(group: Group, condition: Callable[[Sample], bool]) -> set[Sample]:
    episodes = (trajectory.turns for trajectory in trajectories(group))
    return {turn for turns in episodes if any(map(condition, turns)) for turn in turns}


BUILT_IN: dict[str, Callable[..., Group]] = {
    function.__name__: function
    for function in (mask_truncated, mask_token_truncated, drop_truncated, drop_zero_advantage)
}


class FilterCounts(NamedTuple):
    """What each filter masked or dropped."""

    trajectories: Counter[str]
    tokens: Counter[str]
    by_sample: dict[Sample, dict[str, np.ndarray]]
    """By sample and filter: which tokens."""


class FilterChain:
    """Runs filters in order. `timeout` holds for each one's import, and for each call."""

    def __init__(
        self, filters: Sequence[Hook | str | Filter], timeout: float | None = None
    ) -> None:
        self._timeout = timeout
        hooks = [Hook(name=each) if isinstance(each, str) else each for each in filters]
        names = metric_names(
            [hook.name if isinstance(hook, Hook) else name_of(hook) for hook in hooks]
        )
        self._filters: dict[str, Filter] = {}
        to_import = timeout and max(timeout, LEAST_SECONDS_TO_START)
        for name, hook in zip(names, hooks, strict=True):
            with time_limit(to_import, f"the import of the filter `{name}`"):
                self._filters[name] = _resolve(hook) if isinstance(hook, Hook) else hook

    def new_counts(self) -> FilterCounts:
        zeros = dict.fromkeys(self._filters, 0)
        return FilterCounts(Counter(zeros), Counter(zeros), {})

    def apply(self, groups: Iterable[Group], counts: FilterCounts) -> list[Group]:
        """The groups that are left."""
        survivors = []
        for group in groups:
            for name, function in self._filters.items():
                limit = None if name in BUILT_IN else self._timeout
                with time_limit(limit, f"the filter `{name}`"), no_exit():
                    group = group and _run(name, function, group, counts)
            if group:
                survivors.append(group)
        return survivors


def _run(name: str, function: Filter, group: Group, counts: FilterCounts) -> Group:
    before = {turn: turn.trainable.copy() for turn in group}
    episodes = [trajectory.turns for trajectory in trajectories(group)]
    result = function(list(group))
    if not isinstance(result, list) or not all(
        isinstance(s, Sample) and s in before for s in result
    ):
        raise UserError(
            f"the filter `{name}` must return a list of the samples to keep, from those that it "
            f"was given, and returned {result!r:.80}"
        )
    _check_lengths(result, name)
    kept = set(result)
    for turns in episodes:
        if 0 < sum(turn in kept for turn in turns) < len(turns):
            raise UserError(
                f"the filter `{name}` dropped only some turns of a trajectory, which would change "
                "its reward: drop all of them, or set remove_sample"
            )
        if all(s in kept and s.loss_mask is None and not s.remove_sample for s in turns):
            continue
        lost = {s: before[s] & ~s.trainable if s in kept else before[s] for s in turns}
        count = sum(int(np.count_nonzero(tokens)) for tokens in lost.values())
        counts.trajectories[name] += turns[0] not in kept or count > 0
        counts.tokens[name] += count
        for turn in turns if count else ():
            counts.by_sample.setdefault(turn, {})[name] = lost[turn]
    return [turn for turn in group if turn in kept]


def _check_lengths(samples: Group, name: str) -> None:
    for sample in samples:
        if sample.loss_mask is not None and len(sample.loss_mask) != len(sample.response_ids):
            raise UserError(f"the filter `{name}` changed the length of a loss_mask or a response")
        mask = sample.sampling_mask
        if mask is not None and len(mask) != len(sample.response_ids):
            raise UserError(f"the filter `{name}` left a response and its sampling_mask unequal")


def _resolve(hook: Hook) -> Filter:
    function = hook.find(BUILT_IN, "filter", own_process=False)
    signature = inspect.signature(function)
    try:
        signature.bind([], **hook.options)
    except TypeError as error:
        raise UserError(
            f"the filter `{hook.name}` cannot take a group and these options: {error}"
        ) from error
    for name, value in hook.options.items() if hook.name in BUILT_IN else ():
        default = signature.parameters[name].default
        if not isinstance(value, int | float) or isinstance(value, bool) != isinstance(
            default, bool
        ):
            raise UserError(
                f"the filter `{hook.name}`: {name} must be like {default}, not {value!r}"
            )
    return functools.partial(function, **hook.options)

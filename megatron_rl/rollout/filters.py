"""Filters take a group's samples and return those to keep.

Leaving a trajectory out drops it, baseline and all. Setting `remove_sample` masks it, and its
reward still votes.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megatron_rl.config import Hook
from megatron_rl.errors import UserError
from megatron_rl.rollout.hooks import find_function, metric_names
from megatron_rl.samples.record import Group, Sample, trajectories, trajectory_reward

Filter = Callable[[Group], Group]

OUT_OF_TOKENS = ("BadRequestError", "ContextWindowExceededError", "OutputLengthExceededError")


def mask_truncated(group: Group) -> Group:
    """Mask each trajectory with a step that ended on `length`."""
    return _mask(group, lambda step: step.truncated)


def mask_token_truncated(group: Group) -> Group:
    """Also mask each trajectory whose `metadata["exit_status"]` says that tokens ran out."""
    return _mask(
        group, lambda step: step.truncated or step.metadata.get("exit_status") in OUT_OF_TOKENS
    )


def drop_truncated(group: Group, whole_group: bool = True) -> Group:
    """Drop a group that holds a truncated trajectory, or just that trajectory."""
    truncated = _steps_of_trajectories_with(group, lambda step: step.truncated)
    return [] if truncated and whole_group else [step for step in group if step not in truncated]


def drop_zero_advantage(group: Group, min_std: float = 1e-6) -> Group:
    """Drop a group whose rewards do not differ."""
    rewards = np.array([trajectory_reward(steps) for steps in trajectories(group)])
    scored = rewards[~np.isnan(rewards)]
    return group if len(scored) > 1 and (scored - scored[0]).std(ddof=1) > min_std else []


def _mask(group: Group, condition: Callable[[Sample], bool]) -> Group:
    for step in _steps_of_trajectories_with(group, condition):
        step.remove_sample = True
    return group


def _steps_of_trajectories_with(group: Group, condition: Callable[[Sample], bool]) -> set[Sample]:
    return {step for steps in trajectories(group) if any(map(condition, steps)) for step in steps}


BUILT_IN: dict[str, Callable[..., Group]] = {
    function.__name__: function
    for function in (mask_truncated, mask_token_truncated, drop_truncated, drop_zero_advantage)
}


class Account(NamedTuple):
    """What each filter masked or dropped."""

    trajectories: Counter[str]
    tokens: Counter[str]
    removed: dict[Sample, dict[str, np.ndarray]]
    """By sample and filter: which tokens."""


class FilterChain:
    """Runs filters in order."""

    def __init__(self, filters: Sequence[Hook | str | Filter]) -> None:
        hooks = [Hook(name=each) if isinstance(each, str) else each for each in filters]
        names = metric_names(
            [hook.name if isinstance(hook, Hook) else _name_of(hook) for hook in hooks]
        )
        functions = (_resolve(hook) if isinstance(hook, Hook) else hook for hook in hooks)
        self._filters = dict(zip(names, functions, strict=True))

    def new_account(self) -> Account:
        zeros = dict.fromkeys(self._filters, 0)
        return Account(Counter(zeros), Counter(zeros), {})

    def apply(self, groups: Iterable[Group], account: Account) -> list[Group]:
        """The groups that are left."""
        survivors = []
        for group in groups:
            for name, function in self._filters.items():
                group = group and _run(name, function, group, account)
            if group:
                survivors.append(group)
        return survivors


def _run(name: str, function: Filter, group: Group, account: Account) -> Group:
    before = {step: step.trainable.copy() for step in group}
    episodes = trajectories(group)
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
    for steps in episodes:
        if 0 < sum(step in kept for step in steps) < len(steps):
            raise UserError(
                f"the filter `{name}` dropped only some steps of a trajectory, which would change "
                "its reward: drop all of them, or set remove_sample"
            )
        lost = {s: before[s] & ~s.trainable if s in kept else before[s] for s in steps}
        count = sum(int(np.count_nonzero(tokens)) for tokens in lost.values())
        account.trajectories[name] += steps[0] not in kept or count > 0
        account.tokens[name] += count
        for step in steps if count else ():
            account.removed.setdefault(step, {})[name] = lost[step]
    return [step for step in group if step in kept]


def _check_lengths(samples: Group, name: str) -> None:
    for sample in samples:
        if sample.loss_mask is not None and len(sample.loss_mask) != len(sample.response_ids):
            raise UserError(f"the filter `{name}` changed the length of a loss_mask or a response")


def _resolve(hook: Hook) -> Filter:
    function = find_function(hook.name, BUILT_IN, "filter")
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


def _name_of(function: Filter) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)

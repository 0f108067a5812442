"""The built-in filters, and the chain that runs filters and counts what they remove.

A filter takes a group (the samples for one prompt) and returns the samples to keep. A trajectory
that it leaves out is dropped, and no longer counts in the group's baseline. A sample on which it
sets `remove_sample` is masked: it is not trained on, but its reward still counts in the baseline.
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
from megatron_rl.runtime.hooks import exits_as_failures, function_name_of, metric_names
from megatron_rl.runtime.time_limit import time_limit
from megatron_rl.runtime.worker import LEAST_SECONDS_TO_START

Filter = Callable[[Group], Group]

OUT_OF_TOKENS = ("BadRequestError", "ContextWindowExceededError", "OutputLengthExceededError")


def mask_truncated(group: Group) -> Group:
    """Mask every trajectory that has a turn which was cut off at the token limit.

    A masked trajectory is not trained on, but its reward still counts in the group's baseline.

    Args:
        group: The samples for one prompt. A cut-off sample has the `finish_reason` `"length"`.

    Returns:
        The same list, with `remove_sample` set in place on all turns of those trajectories.

    Example:
        >>> group = [Sample([1], [2], 1.0), Sample([1], [3], 0.0, finish_reason="length")]
        >>> [sample.remove_sample for sample in mask_truncated(group)]
        [False, True]
    """
    return _mask(group, lambda turn: turn.truncated)


def mask_token_truncated(group: Group) -> Group:
    """Mask every trajectory that ran out of tokens, in a response or in its context window.

    This masks what `mask_truncated` masks. It also masks a trajectory whose
    `metadata["exit_status"]` is `BadRequestError`, `ContextWindowExceededError` or
    `OutputLengthExceededError`. Their rewards still count in the group's baseline.

    Args:
        group: The samples for one prompt.

    Returns:
        The same list, with `remove_sample` set in place on all turns of those trajectories.

    Example:
        >>> overflow = {"exit_status": "ContextWindowExceededError"}
        >>> group = [Sample([1], [2], 1.0), Sample([1], [3], 0.0, metadata=overflow)]
        >>> [sample.remove_sample for sample in mask_token_truncated(group)]
        [False, True]
    """
    return _mask(
        group, lambda turn: turn.truncated or turn.metadata.get("exit_status") in OUT_OF_TOKENS
    )


def drop_truncated(group: Group, whole_group: bool = True) -> Group:
    """Drop a group in which a response was cut off at the token limit.

    Unlike a masked trajectory, a dropped one does not count in the group's baseline.

    Args:
        group: The samples for one prompt.
        whole_group: If false, drop only the trajectories that have a cut-off turn.

    Returns:
        The samples to keep.

    Example:
        >>> group = [Sample([1], [2], 1.0), Sample([1], [3], 0.0, finish_reason="length")]
        >>> len(drop_truncated(group)), len(drop_truncated(group, whole_group=False))
        (0, 1)
    """
    truncated = _turns_of_trajectories_with(group, lambda turn: turn.truncated)
    return [] if truncated and whole_group else [turn for turn in group if turn not in truncated]


def drop_zero_advantage(group: Group, min_std: float = 1e-6) -> Group:
    """Drop a group whose trajectories all have the same reward, as DAPO does.

    Args:
        group: The samples for one prompt. Trajectories without a reward are not compared.
        min_std: The group is kept only if the standard deviation of its rewards is above this.

    Returns:
        The group, or an empty list if its rewards are equal or it has fewer than two of them.

    Example:
        >>> drop_zero_advantage([Sample([1], [2], 1.0), Sample([1], [3], 1.0)])
        []
    """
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
    """The trajectories and tokens that each filter has masked or dropped, by the filter's name."""

    trajectories: Counter[str]
    tokens: Counter[str]
    by_sample: dict[Sample, dict[str, np.ndarray]]
    """`by_sample[sample][name]` is true at the response tokens that the named filter removed."""


class FilterChain:
    """A sequence of filters that are applied to each group in order.

    Args:
        filters: Each filter as a function, a name, or a name with options.
        timeout: The limit in seconds on each call of a user's filter, or None for no limit.
            Importing a filter gets the same time, or `LEAST_SECONDS_TO_START` if that is longer.
        pairs: Whether the groups are preference pairs. A filter that drops or masks one response
            of a pair then drops both.
    """

    def __init__(
        self,
        filters: Sequence[Hook | str | Filter],
        timeout: float | None = None,
        pairs: bool = False,
    ) -> None:
        self._timeout = timeout
        self._pairs = pairs
        hooks = [Hook(name=entry) if isinstance(entry, str) else entry for entry in filters]
        names = metric_names(
            [hook.name if isinstance(hook, Hook) else function_name_of(hook) for hook in hooks]
        )
        self._filters: dict[str, Filter] = {}
        import_timeout = timeout and max(timeout, LEAST_SECONDS_TO_START)
        for name, hook in zip(names, hooks, strict=True):
            with time_limit(import_timeout, f"the import of the filter `{name}`"):
                self._filters[name] = _resolve(hook) if isinstance(hook, Hook) else hook

    def new_counts(self) -> FilterCounts:
        """Return counts that are 0 for every filter, to pass to `apply`."""
        zeros = dict.fromkeys(self._filters, 0)
        return FilterCounts(Counter(zeros), Counter(zeros), {})

    def apply(self, groups: Iterable[Group], counts: FilterCounts) -> list[Group]:
        """Run the filters on every group, and return the groups that still have samples.

        Args:
            groups: The groups to filter. Filters may change their samples in place.
            counts: What each filter removes is added to these counts.

        Raises:
            UserError: A filter returned something other than a list of its samples, dropped only
                some turns of a trajectory, or changed the length of a response or its mask.
        """
        survivors = []
        for group in groups:
            for name, function in self._filters.items():
                limit = None if name in BUILT_IN else self._timeout
                with time_limit(limit, f"the filter `{name}`"), exits_as_failures():
                    group = group and _apply_filter(name, function, group, counts, self._pairs)
            if group:
                survivors.append(group)
        return survivors


def _apply_filter(
    name: str, function: Filter, group: Group, counts: FilterCounts, is_pair: bool
) -> Group:
    """Apply one filter to one group, check its result, and count what it removed."""
    was_trainable = {turn: turn.trainable.copy() for turn in group}
    episodes = [trajectory.turns for trajectory in trajectories(group)]
    result = function(list(group))
    if not isinstance(result, list) or not all(
        isinstance(turn, Sample) and turn in was_trainable for turn in result
    ):
        raise UserError(
            f"the filter `{name}` must return a list of the samples to keep, from those that it "
            f"was given, and returned {result!r:.80}"
        )
    _check_lengths(result, name)
    kept = set(result)
    if is_pair and not all(
        turn in kept and turn.trainable.any() == was_trainable[turn].any() for turn in group
    ):
        kept.clear()
    for turns in episodes:
        if 0 < sum(turn in kept for turn in turns) < len(turns):
            raise UserError(
                f"the filter `{name}` dropped only some turns of a trajectory, which would change "
                "its reward: drop all of them, or set remove_sample"
            )
        if all(
            turn in kept and turn.loss_mask is None and not turn.remove_sample for turn in turns
        ):
            continue
        lost = {
            turn: was_trainable[turn] & ~turn.trainable if turn in kept else was_trainable[turn]
            for turn in turns
        }
        count = sum(int(np.count_nonzero(tokens)) for tokens in lost.values())
        counts.trajectories[name] += turns[0] not in kept or count > 0
        counts.tokens[name] += count
        if count:
            for turn in turns:
                counts.by_sample.setdefault(turn, {})[name] = lost[turn]
    return [turn for turn in group if turn in kept]


def _check_lengths(samples: Group, name: str) -> None:
    for sample in samples:
        if sample.loss_mask is not None and len(sample.loss_mask) != len(sample.response_ids):
            raise UserError(f"the filter `{name}` changed the length of a loss_mask or a response")
        mask = sample.sampling_mask
        if mask is not None and len(mask) != len(sample.response_ids):
            raise UserError(
                f"the filter `{name}` left a response and its sampling_mask unequal in length"
            )


def _resolve(hook: Hook) -> Filter:
    """Find the filter that a hook names, check its options, and bind them."""
    function = hook.find(BUILT_IN, "filter", in_worker=False)
    signature = inspect.signature(function)
    try:
        signature.bind([], **hook.options)
    except TypeError as error:
        raise UserError(
            f"the filter `{hook.name}` cannot take a group and these options: {error}"
        ) from error
    if hook.name in BUILT_IN:
        _check_option_types(hook, signature)
    return functools.partial(function, **hook.options)


def _check_option_types(hook: Hook, signature: inspect.Signature) -> None:
    """Check that a built-in filter gets a boolean or a number, whichever its default is."""
    for name, value in hook.options.items():
        wants_boolean = isinstance(signature.parameters[name].default, bool)
        if not isinstance(value, int | float) or isinstance(value, bool) != wants_boolean:
            expected = "true or false" if wants_boolean else "a number"
            raise UserError(f"the filter `{hook.name}`: {name} must be {expected}, not {value!r}")

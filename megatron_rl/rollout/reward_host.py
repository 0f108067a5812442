"""Call one reward function inside its worker process, with the arguments that TRL would pass.

Every reward's worker imports this module, so it avoids the config and the built-in graders.
"""

import asyncio
import contextlib
import functools
import inspect
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.rollout.tool_call_checks import looks_for_tool_calls
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hook_imports import HookSpec
from megatron_rl.runtime.hooks import accepted_arguments, exits_as_failures
from megatron_rl.runtime.randomness import seed_hooks
from megatron_rl.runtime.remote.constants import Constants
from megatron_rl.runtime.remote.proxies import borrow
from megatron_rl.runtime.remote.server import Handle

# Deeper parts of a value for `log_extra` become text. That also ends a value that contains itself.
DEEPEST_LOGGED_VALUE = 8
# We pass these arguments to reward functions, so no column of the data may have such a name.
RESERVED_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)
# We pass this argument too, unless the data has a column of that name.
TRANSCRIPTS = "transcripts"
# With `rollout.environment_factory`, this argument holds each episode's instance.
ENVIRONMENTS = "environments"


@dataclass
class Score:
    """The result of scoring one response, with one reward function or with all of them."""

    total: float = np.nan
    """The total is the weighted sum over all functions. It is NaN if the response is unscored."""
    parts: dict[str, float] = field(default_factory=dict)
    """The parts are the unweighted scores by function name, and the values for `log_metric`."""
    extra: dict[str, Any] = field(default_factory=dict)
    """These are the values that the functions passed to `log_extra` for this response."""
    failed: bool = False
    """This flag is set if a function could not score the response, even when it was retried."""
    retried: bool = False
    """This flag is set if a call that included the response failed, and had to be repeated."""
    not_finite: bool = False
    """This flag is set if a function returned NaN or infinity for the response."""


class CallResult(NamedTuple):
    """The scores from one call of a reward function, and the seconds that the call took."""

    scores: list[Score]
    seconds: float


class RewardHost:
    """The object in a worker process that holds one reward function.

    Args:
        name: The function's name in metrics and messages.
        spec: Says where to import the function from, and holds its options.
        built_in: The functions that can be named without a module or a file.
    """

    def __init__(
        self, name: str, spec: HookSpec, built_in: Mapping[str, Callable[..., Any]]
    ) -> None:
        self.name = name
        self.function = _apply_options(spec.load(built_in), spec)
        # All calls share one event loop, because an async client is tied to its first loop.
        self._async_runner = asyncio.Runner()

    def check_signature(self, columns: Sequence[str], origin: str) -> list[str]:
        """Check that the function can be called for a data set, and return the names it takes.

        Args:
            columns: The data set's columns, other than the prompt.
            origin: Names the data set in the error message.

        Raises:
            UserError: If the function needs an argument that we cannot supply.
        """
        standard_arguments = [*RESERVED_ARGUMENTS, TRANSCRIPTS]
        arguments = dict.fromkeys([*standard_arguments, *columns])
        try:
            bound = inspect.signature(self.function).bind(
                **accepted_arguments(self.function, arguments)
            )
        except (TypeError, ValueError) as error:
            column_list = ", ".join(f"`{column}`" for column in columns) or "no column"
            hint = f". `{ENVIRONMENTS}` needs rollout.environment_factory"
            hint = hint if f"'{ENVIRONMENTS}'" in str(error) else ""
            raise UserError(
                f"the reward `{self.name}` cannot be called ({error}). Apart from its prompts, "
                f"{origin} has {column_list}. A reward may name those columns, "
                f"and {', '.join(standard_arguments)}{hint}"
            ) from error
        return list(bound.arguments)

    def takes_environments(self) -> bool:
        """Return whether the function takes `environments`, by name or by `**kwargs`."""
        return bool(accepted_arguments(self.function, {ENVIRONMENTS: None}))

    def looks_for_tool_calls(self) -> bool:
        """Return whether the function's code seems to look for tool calls or their results."""
        return looks_for_tool_calls(self.function)

    def call(self, columns: dict[str, list[Any]], state: SimpleNamespace, seed: int) -> CallResult:
        """Call the reward function once, and return a score for each response.

        Args:
            columns: The function's list arguments by name, with one entry for each response.
            state: What the function gets as `trainer_state`.
            seed: The seed for `random`, `numpy.random` and torch during the call.

        Raises:
            UserError: If the function does not return a number or None for each response.
        """
        scores = [Score() for _ in columns["completions"]]
        logged_metrics: dict[str, list[float]] = defaultdict(list)

        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.extra[str(column)] = as_plain_data(value)

        def log_metric(metric: str, value: float) -> None:
            logged_metrics[f"{self.name}/{metric}"].append(float(value))

        helpers = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        seed_hooks(seed)
        started = time.monotonic()
        with self._borrowing_environments(columns) as arguments:
            with exits_as_failures(), _add_completion_type_hint(columns["completions"]):
                result = self.function(**accepted_arguments(self.function, arguments | helpers))
                if inspect.isawaitable(result):
                    result = self._async_runner.run(_as_coroutine(result))
            values = _as_numbers(result, self.name, len(scores))
        metric_means = {metric: fmean(logged) for metric, logged in logged_metrics.items()}
        for score, value in zip(scores, values, strict=True):
            score.parts = metric_means | {self.name: np.nan if value is None else value}
            score.not_finite = value is not None and not np.isfinite(value)
        return CallResult(scores, time.monotonic() - started)

    @contextlib.contextmanager
    def _borrowing_environments(
        self, columns: dict[str, list[Any]]
    ) -> Iterator[dict[str, list[Any]]]:
        """Yield the columns, with a proxy in the place of each environment's handle."""
        handles = columns.get(ENVIRONMENTS)
        if handles and isinstance(handles[0], Handle):  # The data may have a column of this name.
            with borrow(handles, "an environment", self._constants) as proxies:
                yield columns | {ENVIRONMENTS: proxies}
        else:
            yield columns

    @functools.cached_property
    def _constants(self) -> Constants:
        return Constants(self.function)


def _apply_options(function: Callable[..., Any], spec: HookSpec) -> functools.partial[Any]:
    """Bind the options to a reward function, or call a factory with them to get the function."""
    if not _is_factory(function, spec.options):
        return functools.partial(function, **spec.options)
    try:
        inspect.signature(function).bind(**spec.options)
    except TypeError as error:
        raise UserError(f"the reward `{spec.name}` cannot take its options: {error}") from error
    with exits_as_failures():
        product = function(**spec.options)
    if not callable(product):
        raise UserError(
            f"the reward `{spec.name}` takes no `completions`, and returned no function "
            f"that does: {product!r:.80}"
        )
    return functools.partial(product)


def _is_factory(function: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Return whether this is a class, or a function of options alone, as in `trl.rewards`."""
    if inspect.isclass(function):
        return True
    if accepted_arguments(
        function, dict.fromkeys([*RESERVED_ARGUMENTS, TRANSCRIPTS, ENVIRONMENTS])
    ):
        return False
    return all(
        parameter.name in options or parameter.default is not parameter.empty
        for parameter in inspect.signature(function).parameters.values()
    )


async def _as_coroutine(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@contextlib.contextmanager
def _add_completion_type_hint(completions: Sequence[Any]) -> Iterator[None]:
    """Add a note to the error of a function that expects chats and gets strings, or the reverse."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        are_strings = [isinstance(completion, str) for completion in completions]
        if any(are_strings) and re.search("string indices|'str' object has no", str(error)):
            error.add_note(
                "For a prompt that is a string, the completion is a string too, and not a list of "
                "messages. Set data.system_prompt to turn such prompts into chats."
            )
        elif not all(are_strings) and re.search("'list' object has no|got 'list'", str(error)):
            error.add_note(
                "For a chat prompt, the completion is a list of messages, and its text is "
                'completion[0]["content"].'
            )
        raise


def _as_numbers(result: Any, name: str, count: int) -> list[float | None]:
    """Convert a function's result to `count` numbers or Nones, or raise a `UserError`."""
    # These types can be iterated too, but what they yield is not a list of scores.
    scores = () if isinstance(result, Mapping | Set | str | bytes) else result
    try:
        numbers = [None if score is None else float(score) for score in scores]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count:
        raise UserError(
            f"the reward `{name}` must return a list with a number or None for each of its {count} "
            f"completions, and returned {result!r:.80}"
        )
    return numbers


def as_plain_data(value: Any, depth: int = 0) -> Any:
    """Copy a value into built-in types and arrays, turning every other object into its text.

    The trainer's process may be unable to import a class of the reward's file, and must not run
    its code. The copy can also be saved as JSON.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return np.array(value)[()]
    if value is None or isinstance(value, bool):
        return value
    for number_type in (int, float):
        if isinstance(value, number_type):
            return number_type(value)
    if depth < DEEPEST_LOGGED_VALUE:
        if isinstance(value, Mapping):
            return {
                key if type(key) is int else str(key): as_plain_data(item, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            items = [as_plain_data(item, depth + 1) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        if hasattr(type(value), "tolist"):  # This is a tensor, or an array of objects.
            return as_plain_data(value.tolist(), depth + 1)
    return f"{value!s}"

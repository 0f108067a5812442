"""Helpers for calling hooks, which are the functions and classes that users name in a config."""

import contextlib
import functools
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from megatron_rl.runtime.ending import is_lost_peer
from megatron_rl.runtime.errors import CallFailed, RunError, UserError

log = logging.getLogger(__name__)


def function_name_of(function: Callable[..., Any]) -> str:
    """Return a function's name, looking inside a `partial`. A callable object gives its class's."""
    unwrapped = getattr(function, "func", function)
    return getattr(unwrapped, "__name__", type(function).__name__)


@contextlib.contextmanager
def exits_as_failures() -> Iterator[None]:
    """Turn exceptions that would escape ordinary error handling into `CallFailed`.

    Put this around users' code. `sys.exit`, `asyncio.CancelledError` and `pytest.fail` would end
    more than the one call, and a future cannot carry `StopIteration`. Ordinary exceptions,
    `KeyboardInterrupt` and `GeneratorExit` pass through unchanged.
    """
    try:
        yield
    except BaseException as error:
        passes_through = isinstance(error, Exception | KeyboardInterrupt | GeneratorExit)
        if passes_through and not isinstance(error, StopIteration):
            raise
        raise CallFailed.from_exception(error) from None


class FailureTracker:
    """A record of a hook's failures, which tells a few bad rows from a hook that is broken.

    Args:
        hook: What messages call the hook, such as "the agent".
        unit: What the hook handles in one attempt: "response" or "episode".
        task: The name of the hook's task, if the run has `tasks`.
    """

    PROMPTS_TO_GIVE_UP = 4

    def __init__(self, hook: str, unit: str, task: str = "") -> None:
        self._hook = hook + of_task(task)
        self._unit = unit
        # A task's first batch is often a single prompt, which says little about the hook.
        self._is_trusted = bool(task)
        self._failed_prompts_in_a_row = 0

    def record(
        self, errors: Sequence[str], attempts: int, prompts: int, held_out: bool = False
    ) -> None:
        """Record how the hook did on one batch, and log a warning if any attempt failed.

        Args:
            errors: One message for each attempt that failed.
            attempts: The number of responses or episodes in the batch.
            prompts: The number of prompts in the batch.
            held_out: Whether the batch is from an evaluation. A held-out set may simply be too
                hard, so its failures never stop the run.

        Raises:
            RunError: If every attempt failed, and either this is the first batch of a run without
                `tasks`, or the hook has now failed on `PROMPTS_TO_GIVE_UP` prompts in a row.
        """
        if not held_out:
            if len(errors) == attempts:
                self._failed_prompts_in_a_row += prompts
            else:
                self._is_trusted = True
                self._failed_prompts_in_a_row = 0
            if not self._is_trusted or self._failed_prompts_in_a_row >= self.PROMPTS_TO_GIVE_UP:
                raise RunError(f"{self._hook} failed on every {self._unit}:\n{errors[0]}")
        if errors:
            log.warning(
                f"{self._hook} failed on {len(errors)} of {attempts} {self._unit}s, which stay "
                f"unscored. The first error was:\n{errors[0]}"
            )


def of_task(task: str) -> str:
    """Return the words that follow a hook's name in a message, if its task has a name."""
    return f" of the task `{task}`" if task else ""


def metric_names(names: list[str]) -> list[str]:
    """Return a short, unique name for each hook, for use in metrics.

    Example:
        metric_names(["a.py:score", "b.py:score", "math"]) == ["score", "score_2", "math"]
    """
    counts: Counter[str] = Counter()
    unique_names = []
    for name in names:
        short_name = name.rpartition(":")[2]
        counts[short_name] += 1
        count = counts[short_name]
        unique_names.append(short_name if count == 1 else f"{short_name}_{count}")
    return unique_names


def accepted_arguments(
    function: Callable[..., Any], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return those keyword arguments that a function can take.

    A function with `**kwargs` takes all of them. If the function is a `partial`, the keywords that
    it has bound are left out, so that a hook's options win over our arguments.
    """
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    bound_names = function.keywords if isinstance(function, functools.partial) else {}
    return {
        name: value
        for name, value in arguments.items()
        if (takes_all or name in parameters) and name not in bound_names
    }


class KeywordFunction:
    """A user's function that is called with its options and only the arguments that it names.

    Args:
        function: A function, or a class. A class is built once with the options, and its instance
            is what gets called.
        options: Keyword arguments from the config.
        offered: The names of all arguments that the caller can supply.
        description: What error messages call the function, such as "the loss `my_loss`".

    Raises:
        UserError: If the function needs an argument that is neither offered nor an option.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        offered: Sequence[str],
        description: str,
    ) -> None:
        self.description = description
        if inspect.isclass(function):
            with self.reporting_failures():
                function = cast(Any, function(**options))
            options = {}
        # The `__call__` of a torch module takes `**kwargs`. Only `forward` shows the real names.
        function = getattr(function, "forward", function)
        self._function = functools.partial(function, **options)
        try:
            self._accepted_names = list(accepted_arguments(self._function, dict.fromkeys(offered)))
            signature = inspect.signature(function)
            signature.bind(**dict.fromkeys(self._accepted_names), **options)
        except (TypeError, ValueError) as error:
            reason = error.__cause__ or error
            raise UserError(
                f"{description} cannot be called: {reason}. It may name its options, "
                f"and {', '.join(offered)}"
            ) from error
        self.names = {name for name in self._accepted_names if name in signature.parameters}
        """These offered arguments are named in the signature, and not just taken by `**kwargs`."""

    def __call__(self, **arguments: Any) -> Any:
        """Call the function with those of the arguments that it takes, and return its result."""
        return self._function(**{name: arguments[name] for name in self._accepted_names})

    def takes(self, *names: str) -> bool:
        """Return whether the function takes any of these arguments, by name or by `**kwargs`."""
        return not set(names).isdisjoint(self._accepted_names)

    @contextlib.contextmanager
    def reporting_failures(self, circumstance: str = "") -> Iterator[None]:
        """Turn an exception in the block into a `RunError` that names the user's function.

        A `UserError` passes through unchanged, and so does the loss of another rank.

        Args:
            circumstance: Text that follows "failed" in the message, with a leading space.
        """
        try:
            with exits_as_failures():
                yield
        except UserError:
            raise
        except Exception as error:
            if is_lost_peer(error):
                raise
            failure = error if isinstance(error, CallFailed) else CallFailed.from_exception(error)
            raise RunError(f"{self.description} failed{circumstance}:\n{failure}") from None

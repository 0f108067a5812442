"""Calling users' code: the arguments that it takes, its name in metrics, and its failures."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from megatron_rl.runtime.errors import CallFailed, RunError, UserError

log = logging.getLogger(__name__)


def name_of(function: Callable[..., Any]) -> str:
    """Also of a `partial`, or of an object that can be called."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


@contextlib.contextmanager
def no_exit() -> Iterator[None]:
    """For what would end more than the call, or could not be passed on to whoever awaits it."""
    try:
        yield
    except BaseException as error:  # such as `sys.exit`, a cancellation or `pytest.fail`
        passes_on = isinstance(error, Exception | KeyboardInterrupt | GeneratorExit)
        if passes_on and not isinstance(error, StopIteration):
            raise
        raise CallFailed.by(error) from None


class Failures:
    """Tells a hook that fails on a few bad rows from one that always fails."""

    PROMPTS_TO_GIVE_UP = 4

    def __init__(self, hook: str, unit: str) -> None:
        self._hook, self._unit = hook, unit
        self._has_worked, self._prompts_in_a_row = False, 0

    def note(
        self, errors: Sequence[str], attempts: int, prompts: int, held_out: bool = False
    ) -> None:
        """Warn of one call's errors, or end the run with the first.

        A held-out set may just be too hard, so it never ends the run.
        """
        if not held_out:
            all_failed = len(errors) == attempts
            self._has_worked |= not all_failed
            self._prompts_in_a_row = self._prompts_in_a_row + prompts if all_failed else 0
            if not self._has_worked or self._prompts_in_a_row >= self.PROMPTS_TO_GIVE_UP:
                raise RunError(f"{self._hook} failed on every {self._unit}:\n{errors[0]}")
        if errors:
            log.warning(
                f"{self._hook} failed on {len(errors)} of {attempts} {self._unit}s, which stay "
                f"unscored. The first:\n{errors[0]}"
            )


def metric_names(names: list[str]) -> list[str]:
    """Each function's own name, numbered where two have the same."""
    short = [name.rpartition(":")[2] for name in names]
    repeats = [short[:index].count(name) for index, name in enumerate(short)]
    return [f"{name}_{n + 1}" if n else name for name, n in zip(short, repeats, strict=True)]


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that the function takes, and that its options have not set."""
    is_partial = isinstance(function, functools.partial)
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    options = function.keywords if is_partial else ()  # type: ignore[attr-defined]
    return {
        name: value
        for name, value in arguments.items()
        if (takes_all or name in parameters) and name not in options
    }


class KeywordFunction:
    """A function with its options, which is called with whichever of the arguments it names."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        offered: Sequence[str],
        what: str,
    ) -> None:
        """`what` is how messages call it. A class gets the options, and its instance is called."""
        self.what = what
        if inspect.isclass(function):
            with self.failing_by_name():
                function, options = cast(Any, function(**options)), {}
        function = getattr(function, "forward", function)  # a torch module's call hides its names
        self._function = functools.partial(function, **options)
        try:
            self._taken = list(accepted(self._function, dict.fromkeys(offered)))
            signature = inspect.signature(function)
            signature.bind(**dict.fromkeys(self._taken), **options)
        except (TypeError, ValueError) as error:
            reason = error.__cause__ or error
            raise UserError(
                f"{what} cannot be called: {reason}. It may name its options, "
                f"and {', '.join(offered)}"
            ) from error
        self.names = {name for name in self._taken if name in signature.parameters}
        """What it asks for by name, and not by `**kwargs`."""

    def __call__(self, **arguments: Any) -> Any:
        return self._function(**{name: arguments[name] for name in self._taken})

    def takes(self, *names: str) -> bool:
        """Any of these."""
        return not set(names).isdisjoint(self._taken)

    @contextlib.contextmanager
    def failing_by_name(self, circumstance: str = "") -> Iterator[None]:
        try:
            with no_exit():
                yield
        except UserError:
            raise
        except Exception as error:
            trace = error if isinstance(error, CallFailed) else CallFailed.by(error)
            raise RunError(f"{self.what} failed{circumstance}:\n{trace}") from None

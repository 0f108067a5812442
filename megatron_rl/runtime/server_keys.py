"""Keep the API keys of inference servers and judges away from users' code.

No process that runs users' code has the keys in its environment, so no shell or program that such
code starts can inherit them. Ranks run users' filters and losses, so a run also moves the keys out
of the ranks' environment. Our HTTP clients get them from `server_keys`.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

# These are the environment variables that hold API keys.
VARIABLES = ("VLLM_API_KEY", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "TEACHER_API_KEY")

_hidden_keys: dict[str, str] = {}


def server_keys() -> dict[str, str]:
    """Return this process's API keys by variable name, including those that have been hidden."""
    return _hidden_keys | {name: os.environ[name] for name in VARIABLES if name in os.environ}


def environment_without_keys() -> dict[str, str]:
    """Return a copy of the environment without the API keys, for a process with users' code."""
    return {name: value for name, value in os.environ.items() if name not in VARIABLES}


def hold_keys(keys: Mapping[str, str]) -> None:
    """Make `server_keys` return these API keys, without putting them in the environment."""
    _hidden_keys.update(keys)


@contextlib.contextmanager
def hiding_server_keys(judge_variables: Iterable[str] = ()) -> Iterator[None]:
    """Remove the servers' API keys from the environment for the duration of a `with` block.

    `server_keys` still returns them. They are put back afterwards, so a second run finds them.

    Args:
        judge_variables: The variables that hold the keys of the run's judges. Without a built-in
            judge, such a variable belongs to the user's own code.
    """
    previously_hidden = dict(_hidden_keys)
    names = {*VARIABLES, *judge_variables}
    removed = {name: os.environ.pop(name) for name in names if name in os.environ}
    hold_keys(removed)
    try:
        yield
    finally:
        os.environ.update(removed)
        _hidden_keys.clear()
        hold_keys(previously_hidden)

"""Keeping the keys of inference servers away from users' code.

No process that runs users' code has these variables in its environment, so no shell or program
that such code starts can inherit them. Ranks run users' filters and losses, so a run moves the
keys out of its own environment too. Our clients get them from `server_keys`.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping

VARIABLES = ("VLLM_API_KEY", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "TEACHER_API_KEY")

_hidden: dict[str, str] = {}


def server_keys() -> dict[str, str]:
    """Return the keys that this process was given, by variable, whether or not they are hidden."""
    return _hidden | {name: os.environ[name] for name in VARIABLES if name in os.environ}


def environment_without_keys() -> dict[str, str]:
    """Return the environment for a new process that will run users' code."""
    return {name: value for name, value in os.environ.items() if name not in VARIABLES}


def hold_keys(keys: Mapping[str, str]) -> None:
    """Give these keys to this process's clients, without putting them in its environment."""
    _hidden.update(keys)


@contextlib.contextmanager
def hiding_server_keys() -> Iterator[None]:
    """Move the keys out of the environment, and put them back afterwards for a second run."""
    held_before = dict(_hidden)
    removed = {name: os.environ.pop(name) for name in VARIABLES if name in os.environ}
    hold_keys(removed)
    try:
        yield
    finally:
        os.environ.update(removed)
        _hidden.clear()
        hold_keys(held_before)

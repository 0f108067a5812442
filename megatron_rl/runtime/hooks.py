"""Finding and calling the users' code that a config names."""

import functools
import importlib
import importlib.util
import inspect
import logging
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from megatron_rl.runtime.errors import RunError, UserError

log = logging.getLogger(__name__)


def find_function(
    name: str, built_in: Mapping[str, Callable[..., Any]], kind: str
) -> Callable[..., Any]:
    """A built-in name, `package.module:function` or `file.py:function`."""
    if name in built_in:
        return built_in[name]
    place, _, attribute = name.rpartition(":")
    if not place:
        raise UserError(
            f"unknown {kind} `{name}`: use "
            + ", ".join([*built_in, "`module:function` or `file.py:function`"])
        )
    if place.endswith(".py"):
        if not (path := Path(place).expanduser()).is_file():
            raise UserError(f"the {kind} `{name}`: there is no file {place}")
        module = _import_file(path.resolve())
    else:
        module = _import_module(place, f"the {kind} `{name}`")
    if not callable(function := getattr(module, attribute, None)):
        raise UserError(f"the {kind} `{name}`: {place} has no function `{attribute}`")
    return function


class Failures:
    """Tells a hook that fails on a few bad rows from one that always fails."""

    PROMPTS_TO_GIVE_UP = 4

    def __init__(self, hook: str, unit: str) -> None:
        self._hook, self._unit = hook, unit
        self._has_worked, self._prompts_in_a_row = False, 0

    def note(self, errors: Sequence[str], attempts: int, prompts: int) -> None:
        """Warn of one call's errors, or end the run with the first."""
        all_failed = len(errors) == attempts
        self._has_worked |= not all_failed
        self._prompts_in_a_row = self._prompts_in_a_row + prompts if all_failed else 0
        if not self._has_worked or self._prompts_in_a_row >= self.PROMPTS_TO_GIVE_UP:
            raise RunError(f"{self._hook} failed on every {self._unit}:\n{errors[0]}")
        if errors:
            log.warning(
                f"{self._hook} failed on {len(errors)} of {attempts} {self._unit}s, which stay "
                f"unscored: {errors[0].splitlines()[-1]}"
            )


def metric_names(names: list[str]) -> list[str]:
    """Each function's own name, numbered where two have the same."""
    short = [name.rpartition(":")[2] for name in names]
    repeats = [short[:index].count(name) for index, name in enumerate(short)]
    return [f"{name}_{n + 1}" if n else name for name, n in zip(short, repeats, strict=True)]


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that the function takes, and that its options have not set."""
    parameters = inspect.signature(getattr(function, "func", function)).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {
        name: value
        for name, value in arguments.items()
        if (takes_all or name in parameters) and name not in getattr(function, "keywords", ())
    }


def seed_hooks(seed: int) -> None:
    """Seed the generators that users' code draws from, so that a resumed run repeats itself."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    _make_importable(path.parent)
    spec = importlib.util.spec_from_file_location(f"megatron_rl_hook_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str, what: str) -> ModuleType:
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"{what}: there is no module `{error.name}`") from error


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

"""The generators that users' code draws from: `random`, `numpy.random` and torch's."""

import contextvars
import functools
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

_own: contextvars.ContextVar[Callable[[ModuleType], Any]] = contextvars.ContextVar("generators")
_GENERATORS: dict[ModuleType, Any] = {random: random.Random, np.random: np.random.RandomState}


def seed_hooks(seed: int) -> None:
    """Seed the process's generators, so that a resumed run repeats itself."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def draw_by_context() -> None:
    """Let the modules' functions use the generators of `seed_this_context`, where it was called.

    Call it before users' code is imported, which may bind those functions to names of its own.
    """
    for module, kind in _GENERATORS.items():
        for name in filter(functools.partial(hasattr, kind), module.__all__):
            setattr(module, name, _Draw(module, name))


def seed_this_context(seed: int) -> None:
    """For this task or thread alone, whatever others draw meanwhile. Only torch's stays shared."""
    contextvars.Context().run(seed_hooks, seed)  # for threads that users' code starts itself
    # Made on first use, since most calls draw nothing.
    _own.set(functools.cache(lambda module: _GENERATORS[module](seed % 2**32)))


class _Draw:
    def __init__(self, module: ModuleType, name: str) -> None:
        self._module, self._name, self._shared = module, name, getattr(module, name)
        functools.update_wrapper(self, self._shared)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        own = _own.get(None)
        draw = self._shared if own is None else getattr(own(self._module), self._name)
        return draw(*arguments, **keywords)

    def __reduce__(self) -> Any:
        return self._shared.__reduce__()

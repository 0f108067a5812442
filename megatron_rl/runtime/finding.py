"""Finding the users' code that a config names: in a module, in a file, or given from Python."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hooks import name_of, no_exit

_INSTALLED = sysconfig.get_path("purelib")


class GivenFunction:
    """A function or a class that a script passed in place of a name.

    It reaches other processes pickled, and stays so in those that only pass it on.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Callable[..., Any] | bytes = function
        inner = getattr(function, "func", function)  # that of a `partial`
        self.name = f"{getattr(inner, '__module__', None)}:{name_of(function)}"

    def load(self) -> Callable[..., Any]:
        if isinstance(self._function, bytes):
            return pickle.loads(self._function)
        return self._function

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._function, bytes):
            return vars(self)
        if script := sys.modules.get("__mp_main__"):  # its name under `multiprocessing.spawn`
            cloudpickle.register_pickle_by_value(script)
        try:
            return vars(self) | {"_function": cloudpickle.dumps(self._function)}
        except Exception as error:  # an object's own `__reduce__` can raise anything
            raise UserError(
                f"`{self.name}` runs in a process of its own, and refers to something that "
                f"cannot be sent there ({error}): create that within the function, or put the "
                "function in a file and name it as file.py:function"
            ) from error


def find_function(
    name: str, built_in: Mapping[str, Callable[..., Any]], kind: str, own_process: bool = True
) -> Callable[..., Any]:
    """A built-in name, `package.module:function` or `file.py:function`.

    Only in a process of its own may a file's neighbours hide installed packages, as a script's do.
    """
    if name in built_in:
        return built_in[name]
    place, _, attribute = name.rpartition(":")
    if not place:
        raise UserError(
            f"unknown {kind} `{name}`: use "
            + ", ".join([*built_in, "`module:function` or `file.py:function`"])
        )
    with no_exit():
        if place.endswith(".py"):
            if not (path := Path(place).expanduser()).is_file():
                raise UserError(f"the {kind} `{name}`: there is no file {place}")
            module = _import_file(path.resolve(), own_process)
        else:
            module = _import_module(place, f"the {kind} `{name}`")
    with contextlib.suppress(AttributeError):
        if callable(function := operator.attrgetter(attribute)(module)):
            return function
    own = [
        key
        for key, value in vars(module).items()
        if (inspect.isfunction(value) or inspect.isclass(value))
        and value.__module__ == module.__name__
        and not key.startswith("_")
    ]
    hint = f"; it has {', '.join(own)}" if own else ""
    raise UserError(f"the {kind} `{name}`: {place} has no function `{attribute}`{hint}")


@functools.cache
def _import_file(path: Path, own_process: bool) -> ModuleType:
    """Under the name that Python would give it, so that relative imports and pickling work."""
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    if names and _is_free(names[0], root) and not any("." in name for name in names):
        _make_importable(root, before_installed=own_process)
        _make_importable(path.parent)
        return importlib.import_module(".".join(names))
    # Such as a `math.py`, or the second of two `reward.py`.
    _make_importable(path.parent, before_installed=own_process and not _is_installed(path.stem))
    name = f"megatron_rl_hook_{_import_file.cache_info().misses}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_free(name: str, folder: Path) -> bool:
    """Whether no other module has that name than the one in the folder."""
    try:
        spec = None if "." in name else importlib.util.find_spec(name)
    except ValueError:  # `__main__`
        return False
    own = (folder / f"{name}.py", folder / name / "__init__.py")
    return spec is None or (spec.origin is not None and Path(spec.origin).resolve() in own)


def _is_installed(name: str) -> bool:
    return importlib.machinery.PathFinder.find_spec(name, [_INSTALLED]) is not None


def _import_module(name: str, what: str) -> ModuleType:
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"{what}: there is no module `{error.name}`") from error


def _make_importable(folder: Path, before_installed: bool = False) -> None:
    """A file's own `utils.py` wins over an installed one, and never hides the standard library."""
    if str(folder) not in sys.path:
        goes_first = before_installed and _INSTALLED in sys.path
        sys.path.insert(sys.path.index(_INSTALLED) if goes_first else len(sys.path), str(folder))
        importlib.invalidate_caches()

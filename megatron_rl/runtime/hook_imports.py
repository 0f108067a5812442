"""Import the users' code that a config names: from a module, from a file, or given from Python."""

import contextlib
import copy
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hooks import exits_as_failures, function_name_of

_SITE_PACKAGES = sysconfig.get_path("purelib")


class _Parcel:
    """Functions that are sent to other processes in one pickle, and stay pickled until needed."""

    def __init__(self, functions: list[Callable[..., Any]], names: str) -> None:
        self._functions: list[Callable[..., Any]] | bytes = functions
        self._names = names

    def open(self) -> list[Callable[..., Any]]:
        if isinstance(self._functions, bytes):
            self._functions = list(pickle.loads(self._functions))
        return self._functions

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._functions, bytes):
            return vars(self)
        # Under multiprocessing's `spawn` the main script has this name, which workers lack.
        if script := sys.modules.get("__mp_main__"):
            cloudpickle.register_pickle_by_value(script)
        try:
            return vars(self) | {"_functions": cloudpickle.dumps(self._functions)}
        except Exception as error:  # An object's `__reduce__` can raise anything.
            raise UserError(
                f"`{self._names}` runs in a separate process, and refers to something that "
                f"cannot be sent there ({error}). Create that object inside the function, or put "
                "the function in a file and name it as file.py:function"
            ) from error


class GivenFunction:
    """A function or a class that a Python script passed in place of a name.

    It is sent to other processes with cloudpickle. It stays pickled there until `load` is called,
    so a process that only passes it on never imports what the function needs.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        unwrapped = getattr(function, "func", function)  # A `partial` has no module.
        self.name = f"{getattr(unwrapped, '__module__', None)}:{function_name_of(function)}"
        self._parcel = _Parcel([function], self.name)
        self._index = 0

    def load(self) -> Callable[..., Any]:
        """Return the function, unpickling it if it came from another process."""
        return self._parcel.open()[self._index]

    @staticmethod
    def together(functions: Sequence["GivenFunction"]) -> list["GivenFunction"]:
        """Return copies that share one pickle, and so keep sharing their globals and objects."""
        names = "` or `".join(function.name for function in functions)
        parcel = _Parcel([function.load() for function in functions], names)
        copies = list(map(copy.copy, functions))
        for index, function in enumerate(copies):
            function._parcel = parcel
            function._index = index
        return copies


class HookSpec(NamedTuple):
    """All that a process needs to import a hook, which is a function or class named in a config.

    Workers get this in place of the config's `Hook`. They then need not import pydantic and the
    config's schema, which would take most of their start-up time.
    """

    kind: str
    """The kind is what error messages call the hook, such as "reward" or "agent"."""
    name: str
    """The name is that of a built-in, or `package.module:function`, or `file.py:function`."""
    options: dict[str, Any]
    """The options are keyword arguments for the hook, from the config."""
    given: GivenFunction | None
    """This is the function itself, if a Python script passed it in place of a name."""

    def load(
        self, built_in: Mapping[str, Callable[..., Any]], in_worker: bool = True
    ) -> Callable[..., Any]:
        """Import the hook and return it, without applying its options.

        Args:
            built_in: The functions that can be named without a module or a file.
            in_worker: Whether this process runs nothing but the hook. Only then may the modules
                next to a user's file hide installed packages, as they would for a script.

        Raises:
            UserError: If the file, the module or the function does not exist.
        """
        if self.given is not None:
            return self.given.load()
        if self.name in built_in:
            return built_in[self.name]
        location, _, attribute = self.name.rpartition(":")
        description = f"the {self.kind} `{self.name}`"
        if not location:
            choices = ", ".join([*built_in, "`module:function` or `file.py:function`"])
            raise UserError(f"unknown {self.kind} `{self.name}`: use {choices}")
        with exits_as_failures():
            if location.endswith(".py"):
                path = Path(location).expanduser()
                if not path.is_file():
                    raise UserError(f"{description}: there is no file {location}")
                module = _import_file(path.resolve(), in_worker)
            else:
                module = _import_module(location, description)
        with contextlib.suppress(AttributeError):
            function = operator.attrgetter(attribute)(module)
            if callable(function):
                return function
        defined = _public_definitions(module)
        hint = f"; it has {', '.join(defined)}" if defined else ""
        raise UserError(f"{description}: {location} has no function `{attribute}`{hint}")


def module_of_file(name: str, file: str) -> ModuleType:
    """Return this process's module for a file that another process has imported as `name`.

    The name may differ here, because `_import_file` makes one up if a file's own is taken.
    """
    for module in [sys.modules.get(name), *sys.modules.values()]:
        if isinstance(module, ModuleType) and vars(module).get("__file__") == file:
            return module
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.origin == file:
            return importlib.import_module(name)
    return _import_file(Path(file), in_worker=True)


def _public_definitions(module: ModuleType) -> list[str]:
    """Return the names of the public functions and classes that a module defines itself."""
    return [
        name
        for name, value in vars(module).items()
        if (inspect.isfunction(value) or inspect.isclass(value))
        and value.__module__ == module.__name__
        and not name.startswith("_")
    ]


@functools.cache
def _import_file(path: Path, in_worker: bool) -> ModuleType:
    """Import a file under the name that Python would give it, if that name is available.

    Relative imports and pickling by reference only work under that name.
    """
    root = path.parent
    parts = [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        parts.insert(0, root.name)
        root = root.parent
    if parts and _is_name_available(parts[0], root) and not any("." in part for part in parts):
        _add_to_path(root, before_installed=in_worker)
        _add_to_path(path.parent)
        return importlib.import_module(".".join(parts))
    # The name is taken, as for a `math.py` or the second of two `reward.py`, so we make one up.
    _add_to_path(path.parent, before_installed=in_worker and not _is_installed(path.stem))
    name = f"megatron_rl_hook_{_import_file.cache_info().misses}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _is_name_available(name: str, folder: Path) -> bool:
    """Return whether `import name` would find either nothing or the module in this folder."""
    try:
        spec = None if "." in name else importlib.util.find_spec(name)
    except ValueError:  # `__main__` has no spec.
        return False
    if spec is None:
        return True
    candidates = (folder / f"{name}.py", folder / name / "__init__.py")
    return spec.origin is not None and Path(spec.origin).resolve() in candidates


def _is_installed(name: str) -> bool:
    return importlib.machinery.PathFinder.find_spec(name, [_SITE_PACKAGES]) is not None


def _import_module(name: str, description: str) -> ModuleType:
    _add_to_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"{description}: there is no module `{error.name}`") from error


def _add_to_path(folder: Path, before_installed: bool = False) -> None:
    """Add a folder to `sys.path`, always after the standard library.

    With `before_installed`, a user's `utils.py` wins over an installed package of that name.
    """
    if str(folder) in sys.path:
        return
    if before_installed and _SITE_PACKAGES in sys.path:
        sys.path.insert(sys.path.index(_SITE_PACKAGES), str(folder))
    else:
        sys.path.append(str(folder))
    importlib.invalidate_caches()

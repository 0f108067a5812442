"""Finding and calling the users' code that a config names."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import logging
import operator
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import cloudpickle

from megatron_rl.runtime.errors import CallFailed, RunError, UserError

log = logging.getLogger(__name__)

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


def name_of(function: Callable[..., Any]) -> str:
    """Also of a `partial`, or of an object that can be called."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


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
    raise UserError(f"the {kind} `{name}`: {place} has no function `{attribute}`")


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

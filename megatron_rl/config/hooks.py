"""How a config names users' code: by a name, or from Python as the function itself."""

import contextlib
import re
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import PurePath
from typing import Any, get_args

from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    SerializationInfo,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import to_jsonable_python

from megatron_rl.config.section import Section
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.finding import GivenFunction, find_function

# The text of an option with such a name is a credential, and is never written out.
_SECRET_NAME = re.compile(
    r"(^|[_-])(api[_-]?key|(access|secret)[_-]key|secret|password|authorization"
    r"|(access|api|auth|bearer|hf)[_-]token)$",
    re.IGNORECASE,
)
_HIDDEN = "<hidden>"


class Hook(Section):
    """A function by name: `name`, or `{name: {option: value}}`."""

    name: str
    options: dict[str, Any] = Field(default_factory=dict)
    given: InstanceOf[GivenFunction] | None = None
    """The function itself, if it stood in place of the name."""

    def find(
        self, built_in: Mapping[str, Callable[..., Any]], kind: str, own_process: bool = True
    ) -> Callable[..., Any]:
        """Import it. `kind` is what messages call it."""
        if _has_hidden_text(self.options):
            raise UserError(
                f"the {kind} {self.name} has an option that is `{_HIDDEN}`, since a run does not "
                "save credentials: give its value again, or use the config that the run began with"
            )
        if self.given is not None:
            return self.given.load()
        return find_function(self.name, built_in, kind, own_process)

    @model_validator(mode="before")
    @classmethod
    def _from_yaml(cls, value: Any) -> Any:
        if isinstance(value, str) or callable(value):
            fields = {"name": value}
        elif isinstance(value, dict) and "name" in value:
            fields = value
        elif isinstance(value, dict) and len(value) == 1:
            ((name, options),) = value.items()
            fields = {"name": name, **cls._fields_from(options or {})}
        else:
            raise ValueError("write `name`, or `{name: {option: value}}`")
        if not callable(fields["name"]):
            return fields
        given = GivenFunction(fields["name"])
        return fields | {"name": given.name, "given": given}

    @classmethod
    def _fields_from(cls, options: Any) -> dict[str, Any]:
        return {"options": options}

    @model_serializer
    def _to_yaml(self, info: SerializationInfo) -> Any:
        options = {**self.options, **{key: getattr(self, key) for key in self._own_keys()}}
        name: str | Callable[..., Any] = self.name
        if info.mode_is_json():
            options = _printable(options)
        elif self.given is not None:
            name = self.given.load()
        return {name: options} if options else name

    def _own_keys(self) -> list[str]:
        return []


class Reward(Hook):
    """A hook whose option `weight` scales its score."""

    weight: float = 1.0

    @classmethod
    def _fields_from(cls, options: Any) -> dict[str, Any]:
        if not isinstance(options, dict):
            raise ValueError("write a reward's weight as `{name: {weight: 0.5}}`")
        others = {key: value for key, value in options.items() if key != "weight"}
        return {"weight": options.get("weight", 1.0), "options": others}

    def _own_keys(self) -> list[str]:
        return self.changed("weight")


def or_own_function(names: Any) -> BeforeValidator:
    """For a setting that is one of a `Literal`'s names, or else a `Hook`."""

    def check(value: Any) -> Any:
        if isinstance(value, Hook) or value in get_args(names):
            return value
        with contextlib.suppress(ValidationError):
            if ":" in (hook := Hook.model_validate(value)).name:
                return hook
        raise ValueError(
            f"must be one of {', '.join(get_args(names))}, or your own function as "
            f"`file.py:function` or `{{file.py:function: {{option: value}}}}`, not {value!r:.80}"
        )

    return BeforeValidator(check)


def _is_secret(name: Any, value: Any) -> bool:
    return isinstance(value, str) and bool(_SECRET_NAME.search(str(name)))


def _has_hidden_text(value: Any) -> bool:
    if type(value) in (dict, list):
        return any(map(_has_hidden_text, value.values() if type(value) is dict else value))
    return isinstance(value, str) and value == _HIDDEN


def _printable(value: Any) -> Any:
    """From Python, an option may be any object. It could hold a key, so only its type is told."""
    if type(value) is dict:
        return {
            str(_printable(key)): _HIDDEN if _is_secret(key, item) else _printable(item)
            for key, item in value.items()
        }
    if type(value) in (list, tuple, set):
        return list(map(_printable, value))
    is_plain = isinstance(value, str | int | float | date | PurePath | None)
    return to_jsonable_python(value) if is_plain else f"<{type(value).__name__}>"

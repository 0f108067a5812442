"""The config entries for hooks, which are users' functions and classes such as rewards and agents.

A config gives a hook by name. A Python script may pass the function itself.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import PurePath
from typing import Any, Protocol, TypeVar, get_args

import cloudpickle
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

from megatron_rl.config.model_rewards import OPTIONS_BY_REWARD, BuiltInReward, JudgeOptions
from megatron_rl.config.section import Section
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hook_imports import GivenFunction, HookSpec

# A string option whose name matches this is taken for a credential, and is never written out.
_SECRET_NAME = re.compile(
    r"(^|[_-])(api[_-]?key|(access|secret)[_-]key|secret|password|authorization"
    r"|(access|api|auth|bearer|hf)[_-]token)$",
    re.IGNORECASE,
)
HIDDEN = "<hidden>"
# These options of a reward are settings for the trainer, and are not passed to the function.
_REWARD_SETTINGS = ("weight", "per_group")
# A function from one of these modules is a built-in reward, and is known by its short name.
_BUILT_IN_MODULE = re.compile(r"^megatron_rl\.(rewards|rollout\.builtin_rewards):")


class Hook(Section):
    """A function or class with its options, written as `name` or as `{name: {option: value}}`."""

    name: str
    """The hook's name is that of a built-in, or `module:function`, or `file.py:function`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The options are passed to the hook as keyword arguments."""
    given: InstanceOf[GivenFunction] | None = None
    """This holds the function itself, if a Python script passed it in place of a name."""

    def spec(self, kind: str) -> HookSpec:
        """Return a lightweight description from which a worker process can import the hook.

        Args:
            kind: What error messages call the hook, such as "reward".

        Raises:
            UserError: If an option is a credential that was hidden when the config was saved.
        """
        if _contains_hidden_value(self.options):
            raise UserError(
                f"the {kind} {self.name} has an option that is `{HIDDEN}`, since a run does not "
                "save credentials: give its value again, or use the config that the run began with"
            )
        return HookSpec(kind, self.name, self.options, self.given)

    def fingerprint(self) -> bytes:
        """Return bytes that are equal only for hooks with the same code and the same options."""
        return hashlib.sha256(cloudpickle.dumps((self.name, self.options, self.given))).digest()

    def find(
        self, built_in: Mapping[str, Callable[..., Any]], kind: str, in_worker: bool = True
    ) -> Callable[..., Any]:
        """Import the hook into this process and return it, without applying its options.

        Args:
            built_in: The functions that can be named without a module or a file.
            kind: What error messages call the hook, such as "filter".
            in_worker: Whether this process runs nothing but the hook. Only then may the modules
                next to a user's file hide installed packages.
        """
        return self.spec(kind).load(built_in, in_worker)

    @model_validator(mode="before")
    @classmethod
    def _from_yaml(cls, value: Any) -> Any:
        if isinstance(value, str) or callable(value):
            fields = {"name": value}
        elif isinstance(value, dict) and "name" in value:
            fields = value
        elif isinstance(value, dict) and len(value) == 1:
            ((name, options),) = value.items()
            fields = {"name": name, **cls._fields_from_options(options or {})}
        else:
            raise ValueError("write `name`, or `{name: {option: value}}`")
        return cls._resolve_name(fields)

    @classmethod
    def _resolve_name(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the fields with a string as the name, if a script gave a function there."""
        if not callable(fields["name"]):
            return fields
        given = GivenFunction(fields["name"])
        return fields | {"name": given.name, "given": given}

    @classmethod
    def _fields_from_options(cls, options: Any) -> dict[str, Any]:
        return {"options": options}

    @model_serializer
    def _to_yaml(self, info: SerializationInfo) -> Any:
        options = self.options | {key: getattr(self, key) for key in self._changed_settings()}
        name: str | Callable[..., Any] = self.name
        if info.mode_is_json():
            options = _safe_to_save(options)
        elif self.given is not None:
            name = self.given.load()
        return {name: options} if options else name

    def _changed_settings(self) -> list[str]:
        """Return the fields of a subclass that must be written among the options."""
        return []


class Reward(Hook):
    """A reward function, which takes the settings `weight` and `per_group` among its options."""

    weight: float = 1.0
    """The function's score is multiplied by this weight before the scores are summed."""
    per_group: bool = False
    """If true, the function is called for each group as soon as its episodes end, in a pool of
    processes. If false, it is called once with the whole step. Built-ins always work per group."""

    @property
    def judge(self) -> JudgeOptions | None:
        """Return the options of the built-in `judge`, or None for any other reward."""
        return JudgeOptions.parse(self.spec("reward").options) if self.name == "judge" else None

    @classmethod
    def _fields_from_options(cls, options: Any) -> dict[str, Any]:
        if not isinstance(options, dict):
            raise ValueError("write a reward's weight as `{name: {weight: 0.5}}`")
        settings = {key: value for key, value in options.items() if key in _REWARD_SETTINGS}
        function_options = {key: value for key, value in options.items() if key not in settings}
        return settings | {"options": function_options}

    @classmethod
    def _resolve_name(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a reward's fields with a string as its name.

        A built-in reward gets its short name, such as `math`, even if it was given as a function or
        by its module. A model's folder or its name on the Hub becomes the reward `reward_model`.
        """
        given = fields["name"]
        options = fields.get("options", {})
        if isinstance(given, BuiltInReward):
            return fields | {"name": given.__name__, "options": given.options | options}
        if hasattr(given, "save_pretrained"):
            raise ValueError(
                "a reward model is loaded in a process of its own: save it and its tokenizer with "
                "`save_pretrained`, and pass `megatron_rl.rewards.reward_model(FOLDER)`"
            )
        fields = super()._resolve_name(fields)
        name = str(fields["name"])
        if _BUILT_IN_MODULE.match(name):
            return fields | {"name": _BUILT_IN_MODULE.sub("", name), "given": None}
        # TRL takes a string for a model's folder, or for its name on the Hub.
        if "/" in name and ":" not in name and not name.endswith(".py"):
            return fields | {"name": "reward_model", "options": {"path": name} | options}
        return fields

    @model_validator(mode="after")
    def _check_options_of_built_in(self) -> "Reward":
        if self.name in OPTIONS_BY_REWARD:
            OPTIONS_BY_REWARD[self.name].parse(self.options)
        return self

    def _changed_settings(self) -> list[str]:
        return self.changed(*_REWARD_SETTINGS)


class _HasFingerprint(Protocol):
    def fingerprint(self) -> bytes: ...


AnyHook = TypeVar("AnyHook", bound=_HasFingerprint)


def index_of_variant(variants: dict[bytes, AnyHook], hook: AnyHook) -> int:
    """Add a hook to `variants` unless they have an equal one, and return its index among them."""
    fingerprint = hook.fingerprint()
    variants.setdefault(fingerprint, hook)
    return list(variants).index(fingerprint)


def built_in_name_or_hook(names: Any) -> BeforeValidator:
    """Return a validator for a setting that is either a built-in name or a user's `Hook`.

    Args:
        names: A `Literal` type that lists the built-in names.
    """

    def check(value: Any) -> Any:
        if isinstance(value, Hook) or value in get_args(names):
            return value
        with contextlib.suppress(ValidationError):
            hook = Hook.model_validate(value)
            if ":" in hook.name:
                return hook
        raise ValueError(
            f"must be one of {', '.join(get_args(names))}, or your own function as "
            f"`file.py:function` or `{{file.py:function: {{option: value}}}}`, not {value!r:.80}"
        )

    return BeforeValidator(check)


def _is_secret(name: Any, value: Any) -> bool:
    return isinstance(value, str) and bool(_SECRET_NAME.search(str(name)))


def _contains_hidden_value(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_contains_hidden_value, value.values()))
    if type(value) is list:
        return any(map(_contains_hidden_value, value))
    return isinstance(value, str) and value == HIDDEN


def _safe_to_save(value: Any) -> Any:
    """Convert options to JSON values, and hide credentials.

    A script may pass any object as an option. It could hold a key, so only its type is saved.
    """
    if type(value) is dict:
        return {
            str(_safe_to_save(key)): HIDDEN if _is_secret(key, item) else _safe_to_save(item)
            for key, item in value.items()
        }
    if type(value) in (list, tuple, set):
        return list(map(_safe_to_save, value))
    is_plain = isinstance(value, str | int | float | date | PurePath | None)
    return to_jsonable_python(value) if is_plain else f"<{type(value).__name__}>"

"""Look up what the schema says about a dotted config key, such as `optimizer.lr`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from megatron_rl.config.hooks import Hook
from megatron_rl.config.schema import Config
from megatron_rl.config.section import Section, types_in
from megatron_rl.config.tasks import TaskConfig


def _keys_and_types(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, set[Any]]]:
    """Yield the dotted name and the accepted types of each key in a section, at any depth."""
    for name, field in section.model_fields.items():
        types = types_in(field.annotation)
        if name == "tasks":  # The type `str` among these is that of the tasks' names.
            yield name, {dict}
            yield from _keys_and_types(TaskConfig, "tasks.NAME.")
            continue
        yield prefix + name, types
        for subsection in filter(is_section, types):
            yield from _keys_and_types(subsection, f"{prefix}{name}.")


def is_section(kind: Any) -> bool:
    """Return whether a type is a config section. A `Hook` counts as a value, not a section."""
    return isinstance(kind, type) and issubclass(kind, Section) and not issubclass(kind, Hook)


SETTINGS = dict(_keys_and_types(Config))
"""This maps each dotted key to the types that it accepts.

For a list or a mapping, those are the types of its items. The keys of every task are listed under
`tasks.NAME`.
"""

_TEXT_PREFIXES = tuple(
    f"{key}." for key, types in SETTINGS.items() if types & {str, Path} and Any not in types
)


def listed_key(key: str) -> str:
    """Return the key under which `SETTINGS` lists a key, which differs only within a task."""
    return re.sub(r"^tasks\.[^.]+", "tasks.NAME", key)


def is_heading(key: str) -> bool:
    """Return whether the key names a section that every config has, such as `optimizer`."""
    types = SETTINGS.get(listed_key(key), set())
    return len(types) == 1 and all(map(is_section, types))


def takes_hooks(key: str) -> bool:
    """Return whether the key takes functions, written as `name` or `{name: {option: value}}`."""
    types = SETTINGS.get(listed_key(key), ())
    return any(isinstance(kind, type) and issubclass(kind, Hook) for kind in types)


def takes_text(key: str) -> bool:
    """Return whether the key's value is text or a path, so YAML must not read it as a number.

    This also holds for an entry of such a key, such as `data.eval_path.gsm8k`.
    """
    return f"{listed_key(key)}.".startswith(_TEXT_PREFIXES)

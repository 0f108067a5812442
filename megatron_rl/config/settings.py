"""What the schema says about each dotted key, such as `optimizer.lr`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from megatron_rl.config.hooks import Hook
from megatron_rl.config.schema import Config
from megatron_rl.config.section import Section, types_in


def _settings(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, set[Any]]]:
    for name, field in section.model_fields.items():
        types = types_in(field.annotation)
        yield prefix + name, types
        for inner in filter(_is_section, types):
            yield from _settings(inner, f"{prefix}{name}.")


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section) and not issubclass(kind, Hook)


SETTINGS = dict(_settings(Config))
"""The types that each key accepts. For a list or a mapping, they are the types of its items."""

_TEXT_PREFIXES = tuple(
    f"{key}." for key, types in SETTINGS.items() if types & {str, Path} and Any not in types
)


def is_heading(key: str) -> bool:
    """Return whether the key names a section that every config has, such as `optimizer`."""
    types = SETTINGS.get(key, set())
    return len(types) == 1 and all(map(_is_section, types))


def takes_hooks(key: str) -> bool:
    """Return whether the key takes functions, written as `name` or `{name: {option: value}}`."""
    return any(isinstance(kind, type) and issubclass(kind, Hook) for kind in SETTINGS.get(key, ()))


def takes_text(key: str) -> bool:
    """Return whether the key takes only text or paths. It may also name an entry of such a key."""
    return f"{key}.".startswith(_TEXT_PREFIXES)

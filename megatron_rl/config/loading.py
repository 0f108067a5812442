"""From a YAML file and `key=value` overrides to a `Config`, or to one clear message."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from megatron_rl.config.schema import Config
from megatron_rl.config.settings import SETTINGS
from megatron_rl.config.yaml_text import parse_yaml
from megatron_rl.runtime.errors import UserError

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML config, apply overrides such as `optimizer.lr=1e-5`, and validate the whole.

    `quickstart` names the recipe that comes with the package.
    """
    return validated(read_config(path, overrides), str(path))


def read_config(path: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Read a YAML config and apply the overrides, without validating the result."""
    is_quickstart = str(path) == "quickstart" and not Path(path).is_file()
    try:
        text = (QUICKSTART if is_quickstart else Path(path)).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the config {path}: {error.strerror}") from error
    values, blanks = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` settings")
    for override in overrides:
        key, equals, value_text = override.partition("=")
        if not equals or not key:
            raise UserError(f"the override `{override}` must have the form key=value")
        parsed = parse_yaml(value_text, f"the override `{override}`", key)
        _assign(values, key, parsed.value, override)
        blanks = {blank: error for blank, error in blanks.items() if not _overlap(blank, key)}
        blanks |= parsed.blanks
    if blanks:
        raise UserError("\n".join(blanks.values()))
    return values


def validated(values: Mapping[str, Any], origin: str, context: str | None = None) -> Config:
    """Or one message that names every problem."""
    try:
        return Config.model_validate(values, context=context)
    except ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()]
        separator = "\n  " if len(problems) > 1 else " "
        raise UserError(separator.join([f"{origin}:", *problems])) from error


def _overlap(key: str, other: str) -> bool:
    """Return whether two dotted keys are equal, or one lies within the other."""
    return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")


def _assign(values: dict[str, Any], key: str, value: Any, override: str) -> None:
    *sections, name = key.split(".")
    for section in sections:
        inner = values.get(section) or {}
        if not isinstance(inner, dict):
            raise UserError(f"the override `{override}`: `{section}` is a value, set it as a whole")
        # Copied, since a YAML anchor may share the section with another.
        values[section] = dict(inner)
        values = values[section]
    values[name] = value


def _describe(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"unknown key `{key}`{_suggestion(key)}"
    if problem["type"] == "missing":
        return f"`{key}` is required"
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"{key}: {reason}" if key else reason
    if problem["type"] == "model_type":
        return f"`{key}` must be a section of `key: value` settings, not {problem['input']!r}"
    hint = ""
    if problem["type"] == "string_type" and isinstance(problem["input"], bool | dict):
        hint = "; if that was meant as text, put it in quotes"
    return f"{key}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}{hint}"


def _suggestion(key: str) -> str:
    section, _, name = key.rpartition(".")
    known = list(SETTINGS)
    siblings = {k.rpartition(".")[2]: k for k in known if k.rpartition(".")[0] == section}
    nearest = (
        [k for k in known if k.rpartition(".")[2] == name or k == key]
        or [siblings[near] for near in difflib.get_close_matches(name, siblings)]
        or difflib.get_close_matches(key, set(known) - {section}, cutoff=0.85)
    )
    if key in nearest:
        return "; in a file, write it nested rather than with dots"
    if nearest:
        return f"; did you mean `{nearest[0]}`?"
    return f"; the keys here are {', '.join(siblings)}" if siblings else ""

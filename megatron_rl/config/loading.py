"""From a YAML file and `key=value` overrides to a `Config`, or to one clear message."""

import difflib
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from megatron_rl.config.schema import Config
from megatron_rl.config.training import LoraConfig
from megatron_rl.runtime.errors import UserError

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


class _Loader(yaml.SafeLoader):
    """Reads `1e-6` as a number, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                problem = f"`{key.value}` is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML config, apply overrides such as `optimizer.lr=1e-5`, and validate the whole.

    `quickstart` names the recipe that comes with the package.
    """
    return validated(read_config(path, overrides), str(path))


def read_config(path: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Its settings, not yet validated."""
    is_quickstart = str(path) == "quickstart" and not Path(path).is_file()
    try:
        values = _parse((QUICKSTART if is_quickstart else Path(path)).read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"cannot read the config {path}: {error.strerror}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` settings")
    for override in overrides:
        _apply(override, values)
    return values


def validated(values: Mapping[str, Any], origin: str, context: str | None = None) -> Config:
    """Or one message that names every problem."""
    try:
        return Config.model_validate(values, context=context)
    except ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()]
        separator = "\n  " if len(problems) > 1 else " "
        raise UserError(separator.join([f"{origin}:", *problems])) from error


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        has_no_break_space = "\xa0".encode() in (
            text if isinstance(text, bytes) else os.fsencode(text)
        )
        hint = "; YAML does not take its no-break spaces for spaces" * has_no_break_space
        raise UserError(f"{origin}{line}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 text: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin} cannot be parsed: {error}") from error


def _apply(override: str, values: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"the override `{override}` must have the form key=value")
    *sections, name = key.split(".")
    for section in sections:
        inner = values.get(section) or {}
        if not isinstance(inner, dict):
            raise UserError(f"the override `{override}`: `{section}` is a value, set it as a whole")
        # Copied, since a YAML anchor may share the section with another.
        values[section] = dict(inner)
        values = values[section]
    values[name] = _parse(text, f"the override `{override}`")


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
    return f"{key}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"


def _suggestion(key: str) -> str:
    section, _, name = key.rpartition(".")
    known = list(_keys(Config))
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


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        kind = LoraConfig if field.annotation == LoraConfig | None else field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from _keys(kind, f"{prefix}{name}.")

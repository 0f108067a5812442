"""Write docs/configuration.md from the schema."""

import json
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from megatron_rl import Config
from megatron_rl.config import Hook
from megatron_rl.config.section import Section

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
INTRODUCTION = """\
# Configuration

<!-- Written by tools/config_docs.py. Edit megatron_rl/config/ instead. -->

A config is YAML. On the command line, `section.key=value` overrides it. All is validated before
any model loads: an unknown key, or settings that cannot work together, are refused with a reason.
Relative paths start at the working directory.

Values are read as they were typed, which differs from YAML 1.1 in these cases:

| you write | it means |
|---|---|
| `lora:`, `steps:` or `model.lora.path=` with no value | an error. Write a value or `null`, or leave the key out. Only a section's heading, such as `optimizer:`, and a function's name may stand alone |
| a key twice in one section, or `true` for a number | an error |
| `1e-6`, `010`, `None` | a number, ten, and null. `1:30` is not a number |
| `1.10` or `007` for a path or other text | exactly those characters |
| `"\\boxed{}"` in double quotes | an error, since YAML would read `\\b` as a backspace. Use single quotes |
| `'data.system_prompt=Rule #1: be brief'` as an override | the whole text. In a file, quote text that holds ` #` or `: ` |
"""  # noqa: E501


def page() -> str:
    return "\n".join([INTRODUCTION, *_section("", Config)])


def _section(path: str, model: type[BaseModel]) -> Iterator[str]:
    fields = model.model_fields
    inner = {name: each.annotation for name, each in fields.items() if _is_section(each.annotation)}
    yield f"## `{path}`\n" if path else "## Top level\n"
    if vars(model).get("__doc__"):
        yield f"{model.__doc__}\n"
    yield "| key | default | meaning |\n|---|---|---|"
    yield from (
        _row(name, field) for name, field in model.model_fields.items() if name not in inner
    )
    yield ""
    for name, section in inner.items():
        if path:
            yield f"`{path}.{name}` has the keys of `{name}`.\n"
        else:
            yield from _section(name, section)
    for name, field in fields.items():
        for optional in filter(_is_section, typing.get_args(field.annotation)):
            yield from _section(f"{path}.{name}", optional)


def _is_section(kind: typing.Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section) and not issubclass(kind, Hook)


def _row(name: str, field: FieldInfo) -> str:
    assert field.description, f"{name} has no docstring"
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    default = "required" if field.is_required() else f"`{json.dumps(value).strip(chr(34))}`"
    kinds = (field.annotation, *typing.get_args(field.annotation))
    choices = [
        f"`{c}`"
        for kind in kinds
        if typing.get_origin(kind) is typing.Literal
        for c in typing.get_args(kind)
    ]
    one_of = (
        f" One of {', '.join(choices)}." if not all(c in field.description for c in choices) else ""
    )
    description = " ".join(field.description.split())
    return f"| `{name}` | {default} | {description}{one_of} |"


if __name__ == "__main__":
    PAGE.write_text(page())

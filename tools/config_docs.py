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
`1e-6` is a number, and relative paths start at the working directory.
"""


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
    return f"| `{name}` | {default} | {field.description}{one_of} |"


if __name__ == "__main__":
    PAGE.write_text(page())

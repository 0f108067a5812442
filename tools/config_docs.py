"""Generate docs/configuration.md from the descriptions in the config's schema.

Run `python tools/config_docs.py` after changing anything in `megatron_rl/config/`.
"""

import json
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from megatron_rl import Config
from megatron_rl.config.section import types_in
from megatron_rl.config.settings import is_section

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
INTRODUCTION = r"""# Configuration

<!-- Written by tools/config_docs.py. Edit megatron_rl/config/ instead. -->

One YAML file describes a run, and this page lists every key that it can have. This is a complete
config. It trains with GRPO on a file that has the columns `prompt` and `answer`:

```yaml
output_dir: runs/math
model:
  path: Qwen/Qwen3-0.6B
data:
  path: prompts.jsonl
rewards: [math]
rollout:
  group_size: 8
  max_new_tokens: 1024
optimizer:
  lr: 1e-6
```

This page writes a nested key with dots, so `optimizer.lr` is the key `lr` in the section
`optimizer`. The same form overrides a key on the command line:

```bash
megatron-rl train math.yaml optimizer.lr=3e-6 train.steps=100
```

The whole config is validated before any model loads. An unknown key, or settings that cannot work
together, are refused with the reason. Relative paths start at the working directory.

## How values are read

A config value means what you typed. The loader therefore differs from YAML 1.1, which PyYAML
follows, in these cases:

- A key with no value, such as `lora:`, `steps:` or the override `model.lora.path=`, is an error.
  Write a value or `null`, or leave the key out. Only a section's heading, such as `optimizer:`, and
  a function's name may stand alone.
- A key that appears twice in one section is an error, and so is `true` where a number is expected.
- `1e-6` is a number, `010` is ten, and `None` is null. `1:30` is not a number.
- A key that takes a path or other text gets exactly the characters that you typed, so `1.10` and
  `007` stay as they are.
- `"\boxed{}"` in double quotes is an error, because YAML would read `\b` as a backspace. Use single
  quotes.
- An override of a text key takes all the text after the `=`, as in
  `'data.system_prompt=Rule #1: be brief'`. In a file, quote any text that contains ` #` or `: `.
"""


def page() -> str:
    """Return the Markdown text of the configuration page."""
    return "\n".join([INTRODUCTION, "## Top level\n", *_keys_and_sections(Config, "")])


def _keys_and_sections(section: type[BaseModel], prefix: str) -> Iterator[str]:
    """Yield a list item for each plain key of a section, and then each of its subsections."""
    fields = section.model_fields
    for field in fields.values():
        if not _section_of(field):
            yield f"- {_description(field)}{_choices(field)} {_default(field)}"
    yield ""
    for name, field in fields.items():
        if subsection := _section_of(field):
            yield f"## `{prefix}{name}`\n"
            default = f" {_default(field)}" if field.default is None else ""
            yield f"{_description(field)}{default}\n"
            # `critic.optimizer` has the keys of `optimizer`, which are listed only once.
            if name == "tasks":
                yield from (f"- {_description(key)}" for key in subsection.model_fields.values())
                yield ""
            elif prefix + name != "critic.optimizer":
                yield from _keys_and_sections(subsection, f"{prefix}{name}.")


def _section_of(field: FieldInfo) -> type[BaseModel] | None:
    """Return the class of the section that a field holds, or None for a plain key."""
    return next(filter(is_section, types_in(field.annotation)), None)


def _description(field: FieldInfo) -> str:
    """Return a field's docstring on one line."""
    return " ".join(str(field.description).split())


def _choices(field: FieldInfo) -> str:
    """Return a sentence that lists a key's named values, unless its description has them all."""
    choices = []
    for annotation in (field.annotation, *typing.get_args(field.annotation)):
        if typing.get_origin(annotation) is typing.Literal:
            choices += [f"`{choice}`" for choice in typing.get_args(annotation)]
    if all(choice in _description(field) for choice in choices):
        return ""
    return f" The built-in choices are {', '.join(choices)}."


def _default(field: FieldInfo) -> str:
    """Return the sentence that gives a key's default, or says that the key is required."""
    if field.is_required():
        return "**Required.**"
    value = json.dumps(field.get_default(call_default_factory=True)).strip('"')
    return f"**Default:** `{value}`."


if __name__ == "__main__":
    PAGE.write_text(page())
